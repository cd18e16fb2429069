//! What the two ends of a connection have in common.

use std::io;
use std::net::Shutdown;

use mio::net::TcpStream;
use sluicefs_proto::nvme::tcp::{Framing, Head, Pdu, Sender};

use super::TURN_BYTES;
use super::inbox::{Inbox, Verdict};
use super::outbox::Outbox;
use super::socket::Socket;
use crate::CloseReason;

pub(super) struct Link {
    pub(super) socket: Socket,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
    pub(super) framing: Framing,
    peer: Sender,
}

impl Link {
    pub(super) fn new(stream: TcpStream, peer: Sender) -> io::Result<Self> {
        let (inbox, outbox, framing) = (Inbox::new(), Outbox::default(), Framing::default());
        Ok(Self { socket: Socket::new(stream)?, inbox, outbox, framing, peer })
    }

    pub(super) fn read_head(&mut self) -> Result<Option<Head>, CloseReason> {
        let head = self.inbox.read_head(&mut self.socket, self.framing, self.peer)?;
        match head.as_ref().map(|head| &head.pdu) {
            Some(&(Pdu::H2CTermReq(why) | Pdu::C2HTermReq(why))) => {
                Err(CloseReason::Terminated(why.into()))
            }
            _ => Ok(head),
        }
    }

    pub(super) fn read_data(&mut self, data: &mut [u8]) -> Result<Option<Verdict>, CloseReason> {
        self.inbox.read_data(&mut self.socket, data)
    }

    pub(super) fn push(&mut self, pdu: &Pdu) {
        self.outbox.push(self.framing, pdu, &[]);
    }

    /// Writes up to one turn's share.
    pub(super) fn flush(&mut self) -> Result<(), CloseReason> {
        let mut share_bytes = TURN_BYTES;
        while share_bytes > 0 {
            match self.outbox.write(&mut self.socket, share_bytes)? {
                0 => break,
                bytes => share_bytes = share_bytes.saturating_sub(bytes),
            }
        }
        Ok(())
    }

    /// Where the stream will stand once all that is queued has been written.
    pub(super) fn queued_position(&self) -> u64 {
        self.socket.written_bytes + self.outbox.unsent_bytes() as u64
    }

    pub(super) fn has_work(&self) -> bool {
        self.socket.readable
            || self.inbox.has_work()
            || self.socket.writable && self.outbox.unsent_bytes() > 0
    }

    /// Tells a peer that broke the protocol why, if its socket has room: such a peer is not waited
    /// for. Then drops all that is unsent.
    pub(super) fn close(&mut self, reason: &CloseReason) {
        if let CloseReason::Violation(fatal) = *reason {
            let pdu = match self.peer {
                Sender::Host => Pdu::C2HTermReq(fatal.into()),
                Sender::Controller => Pdu::H2CTermReq(fatal.into()),
            };
            self.outbox.push(self.framing, &pdu, self.inbox.latest_header());
            let _ = self.flush();
        }
        let _ = self.socket.stream.shutdown(Shutdown::Write);
        self.outbox = Outbox::default();
    }
}

/// Makes a queue with a `link` a `mio` source that takes its own events.
macro_rules! event_source {
    ($queue:ident $(<$context:ident>)?) => {
        impl$(<$context>)? $queue$(<$context>)? {
            /// Takes note of the socket's readiness. It does no I/O.
            pub fn handle_event(&mut self, event: &mio::event::Event) {
                self.link.socket.handle_event(event);
            }

            /// Reads a few times without waiting for an event, which saves a caller that spins a
            /// system call on each arrival. If it returns true, the queue is due a turn.
            pub fn peek(&mut self) -> bool {
                (0..super::PEEKS).any(|_| self.link.inbox.peek(&mut self.link.socket))
            }

            /// Has the next turn try the socket whatever events have said.
            pub fn assume_ready(&mut self) {
                (self.link.socket.readable, self.link.socket.writable) = (true, true);
            }
        }

        impl$(<$context>)? mio::event::Source for $queue$(<$context>)? {
            fn register(
                &mut self,
                registry: &mio::Registry,
                token: mio::Token,
                interests: mio::Interest,
            ) -> std::io::Result<()> {
                self.link.socket.stream.register(registry, token, interests)
            }

            fn reregister(
                &mut self,
                registry: &mio::Registry,
                token: mio::Token,
                interests: mio::Interest,
            ) -> std::io::Result<()> {
                self.link.socket.stream.reregister(registry, token, interests)
            }

            fn deregister(&mut self, registry: &mio::Registry) -> std::io::Result<()> {
                self.link.socket.stream.deregister(registry)
            }
        }
    };
}

pub(super) use event_source;
