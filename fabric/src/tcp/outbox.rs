//! The sending half of a connection: heads packed together, data left where it lies.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use sluicefs_proto::checksum::crc32c;
use sluicefs_proto::nvme::tcp::{Framing, Pdu};

use super::socket::Socket;
use super::wire_length;
use crate::{Buffer, CloseReason, Payload};

/// The most slices in one write: enough for the replies to 64 reads.
const MAX_SLICES: usize = 129;
/// How many sent bytes may sit at the front of `packed` while it never quite empties.
const MAX_SPENT_BYTES: usize = 16 << 10;

/// Memory that is kept alive until it has been sent.
pub(super) enum Source {
    Owned(Buffer),
    Shared(Arc<Buffer>),
    Payload(Arc<Payload>),
}

impl Source {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(buffer) => buffer,
            Self::Shared(buffer) => buffer,
            Self::Payload(payload) => payload.wire_bytes(),
        }
    }

    fn owned_bytes(&self) -> usize {
        if let Self::Owned(buffer) = self { buffer.capacity() } else { 0 }
    }
}

enum Segment {
    /// This many of the next bytes in `packed`.
    Packed(usize),
    Data(Source, Range<usize>),
}

#[derive(Default)]
pub(super) struct Outbox {
    segments: VecDeque<Segment>,
    /// Heads and digests, of which the first `spent_bytes` have been sent.
    packed: Vec<u8>,
    spent_bytes: usize,
    unsent_bytes: usize,
    owned_bytes: usize,
}

impl Outbox {
    /// Queues a PDU that has no data, or a termination request with the header that it quotes.
    pub(super) fn push(&mut self, framing: Framing, pdu: &Pdu, quoted: &[u8]) {
        self.pack(|packed| {
            framing.write_head(pdu, wire_length(quoted.len()), packed);
            packed.extend_from_slice(quoted);
        });
    }

    /// Queues a PDU whose data is `source[range]`, and has the CRC32C `digest` if that is known.
    pub(super) fn push_data(
        &mut self,
        framing: Framing,
        pdu: &Pdu,
        source: Source,
        range: Range<usize>,
        digest: Option<u32>,
    ) {
        let data = &source.bytes()[range.clone()];
        assert!(!data.is_empty());
        let digest = framing.digests.data.then(|| digest.unwrap_or_else(|| crc32c(data)));
        self.pack(|packed| framing.write_head(pdu, wire_length(data.len()), packed));
        self.unsent_bytes += range.len();
        self.owned_bytes += source.owned_bytes();
        self.segments.push_back(Segment::Data(source, range));
        if let Some(digest) = digest {
            self.pack(|packed| packed.extend_from_slice(&digest.to_le_bytes()));
        }
    }

    fn pack(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let before = self.packed.len();
        write(&mut self.packed);
        let bytes = self.packed.len() - before;
        self.unsent_bytes += bytes;
        match self.segments.back_mut() {
            Some(Segment::Packed(run_bytes)) => *run_bytes += bytes,
            _ => self.segments.push_back(Segment::Packed(bytes)),
        }
    }

    /// Makes at most one write, of at most `data_limit_bytes` of data and the heads around it.
    /// Returns the bytes written.
    pub(super) fn write(
        &mut self,
        socket: &mut Socket,
        mut data_limit_bytes: usize,
    ) -> Result<usize, CloseReason> {
        if self.segments.is_empty() || !socket.writable {
            return Ok(0);
        }
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        let mut count = 0;
        let mut packed = &self.packed[self.spent_bytes..];
        for (slice, segment) in slices.iter_mut().zip(&self.segments) {
            count += 1;
            match segment {
                Segment::Packed(bytes) => {
                    *slice = IoSlice::new(&packed[..*bytes]);
                    packed = &packed[*bytes..];
                }
                Segment::Data(source, range) => {
                    let bytes = range.len().min(data_limit_bytes);
                    *slice = IoSlice::new(&source.bytes()[range.start..][..bytes]);
                    data_limit_bytes -= bytes;
                    if bytes < range.len() {
                        break;
                    }
                }
            }
        }
        let bytes = socket.write(&slices[..count])?;
        self.advance(bytes);
        Ok(bytes)
    }

    fn advance(&mut self, mut bytes: usize) {
        self.unsent_bytes -= bytes;
        while bytes > 0 {
            let (sent, left) = match self.segments.front_mut().expect("sent bytes were queued") {
                Segment::Packed(left) => {
                    let sent = bytes.min(*left);
                    self.spent_bytes += sent;
                    *left -= sent;
                    (sent, *left)
                }
                Segment::Data(_, range) => {
                    let sent = bytes.min(range.len());
                    range.start += sent;
                    (sent, range.len())
                }
            };
            bytes -= sent;
            if left == 0
                && let Some(Segment::Data(source, _)) = self.segments.pop_front()
            {
                self.owned_bytes -= source.owned_bytes();
            }
        }
        if self.spent_bytes == self.packed.len() || self.spent_bytes > MAX_SPENT_BYTES {
            self.packed.drain(..std::mem::take(&mut self.spent_bytes));
        }
    }

    pub(super) fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    /// The capacity of the buffers that only this outbox keeps alive.
    pub(super) fn owned_bytes(&self) -> usize {
        self.owned_bytes
    }
}
