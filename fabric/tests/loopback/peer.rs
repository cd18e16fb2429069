//! The far end of a connection, played PDU by PDU by a test.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use sluicefs_proto::checksum::crc32c;
use sluicefs_proto::nvme::tcp::{Digests, Fatal, Framing, Head, Pdu, Sender};

pub const DIGESTS: Digests = Digests { header: true, data: true };

pub struct Peer {
    pub framing: Framing,
    stream: TcpStream,
    other_end: Sender,
    received: Vec<u8>,
}

impl Peer {
    pub fn new(stream: TcpStream, other_end: Sender) -> Self {
        stream.set_nodelay(true).unwrap();
        let framing = Framing { digests: DIGESTS, peer_alignment: 0 };
        Self { framing, stream, other_end, received: Vec::new() }
    }

    pub fn encode(&self, pdu: &Pdu, data: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.framing.write_head(pdu, data.len().try_into().unwrap(), &mut bytes);
        bytes.extend(data);
        if !data.is_empty() {
            bytes.extend(crc32c(data).to_le_bytes());
        }
        bytes
    }

    pub fn send(&mut self, pdu: &Pdu, data: &[u8]) {
        self.send_bytes(&self.encode(pdu, data));
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.stream.set_nonblocking(false).unwrap();
        self.stream.write_all(bytes).unwrap();
    }

    /// The next PDU and its data, if all of it has come.
    pub fn try_receive(&mut self) -> Option<(Head, Vec<u8>)> {
        self.stream.set_nonblocking(true).unwrap();
        if let Err(error) = self.stream.read_to_end(&mut self.received) {
            assert!(matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionReset));
        }
        let head = self.framing.parse(&self.received, self.other_end).unwrap()?;
        let data_end = head.head_bytes + head.data_bytes;
        let end = data_end + 4 * usize::from(head.data_digest);
        let data = self.received.get(..end)?[head.head_bytes..data_end].to_vec();
        assert!(!head.data_digest || self.received[data_end..end] == crc32c(&data).to_le_bytes());
        self.received.drain(..end);
        Some((head, data))
    }

    /// Skips to the termination request. Returns its error and the header that it quotes.
    pub fn termination(&mut self) -> (Fatal, Vec<u8>) {
        crate::rig::wait_for(|| match self.try_receive()? {
            (Head { pdu: Pdu::C2HTermReq(why) | Pdu::H2CTermReq(why), .. }, quoted) => {
                Some((why.into(), quoted))
            }
            _ => None,
        })
    }
}
