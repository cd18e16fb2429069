//! What a host's queue takes with a command and gives back, on either transport.

use std::sync::Arc;

use sluicefs_proto::nvme::Completion;

use crate::{Buffer, Payload};

/// A command's data.
#[derive(Debug)]
pub enum Transfer {
    /// There is none.
    None,
    /// The target fills the buffer.
    Read(Buffer),
    /// The target takes the buffer's bytes.
    Write(Arc<Buffer>),
    /// The target takes the payload's data and trailer.
    WritePayload(Arc<Payload>),
}

/// A command that the target has answered.
#[derive(Debug)]
pub struct Finished<C> {
    /// What it was submitted with.
    pub context: C,
    /// Its data.
    pub transfer: Transfer,
    /// The answer. Data that failed its digest gives
    /// [`TRANSIENT_TRANSPORT_ERROR`](sluicefs_proto::nvme::Status::TRANSIENT_TRANSPORT_ERROR).
    pub completion: Completion,
    /// How much of a [`Transfer::Read`] was filled. A target may report success with less than all.
    pub read_bytes: usize,
}

impl Transfer {
    /// The bytes that the command moves.
    pub fn bytes(&self) -> usize {
        self.buffer().map_or(0, Buffer::len)
    }

    pub(crate) fn buffer(&self) -> Option<&Buffer> {
        match self {
            Self::None => None,
            Self::Read(buffer) => Some(buffer),
            Self::Write(buffer) => Some(buffer),
            Self::WritePayload(payload) => Some(payload.buffer()),
        }
    }

    /// The buffer, if it is the caller's own memory.
    pub(crate) fn loan(&self) -> Option<&Buffer> {
        self.buffer().filter(|buffer| buffer.is_lent())
    }
}
