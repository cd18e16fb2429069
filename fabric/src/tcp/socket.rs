//! A non-blocking socket that remembers its readiness, since `mio` reports only changes.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};

use mio::event::Event;
use mio::net::TcpStream;
use socket2::SockRef;

use crate::CloseReason;

pub(super) struct Socket {
    pub(super) stream: TcpStream,
    pub(super) readable: bool,
    pub(super) writable: bool,
    /// The end of the stream is behind the data, and will raise no event of its own.
    hung_up: bool,
    pub(super) read_bytes: u64,
    pub(super) written_bytes: u64,
}

impl Socket {
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        super::tune(&stream)?;
        let (read_bytes, written_bytes) = (0, 0);
        Ok(Self {
            stream,
            readable: true,
            writable: true,
            hung_up: false,
            read_bytes,
            written_bytes,
        })
    }

    pub(super) fn handle_event(&mut self, event: &Event) {
        self.hung_up |= event.is_read_closed() || event.is_error();
        self.readable |= event.is_readable() || self.hung_up;
        self.writable |= event.is_writable() || self.hung_up;
    }

    /// Fills `first` and then `second`, as far as it can. Zero means that nothing has come.
    pub(super) fn read(
        &mut self,
        first: &mut [u8],
        second: &mut [u8],
    ) -> Result<usize, CloseReason> {
        if !self.readable {
            return Ok(0);
        }
        let room_bytes = first.len() + second.len();
        let read = if second.is_empty() {
            self.stream.read(first)
        } else {
            self.stream.read_vectored(&mut [IoSliceMut::new(first), IoSliceMut::new(second)])
        };
        let bytes = match read {
            Ok(0) => return Err(CloseReason::PeerClosed),
            Ok(bytes) => bytes,
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(0),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.readable = false;
                return Ok(0);
            }
            Err(error) => return Err(error.into()),
        };
        // A short read emptied the socket, and more data will raise an event: that saves the call
        // which would only say so.
        self.readable = bytes == room_bytes || self.hung_up;
        self.read_bytes += bytes as u64;
        Ok(bytes)
    }

    /// Zero means that the socket took nothing.
    pub(super) fn write(&mut self, slices: &[IoSlice<'_>]) -> Result<usize, CloseReason> {
        // The client is a library, and the program around it may not ignore SIGPIPE.
        match SockRef::from(&self.stream).send_vectored_with_flags(slices, libc::MSG_NOSIGNAL) {
            Ok(bytes) => {
                self.written_bytes += bytes as u64;
                Ok(bytes)
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(0),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.writable = false;
                Ok(0)
            }
            Err(error) => Err(error.into()),
        }
    }
}
