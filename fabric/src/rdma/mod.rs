//! Queue pairs over NVMe/RDMA. `docs/rdma.md` describes them.
//!
//! The rule of this module: memory that a work request names stays owned here until that request
//! has completed, its key has been invalidated, or its queue pair has been destroyed.

mod host;
mod hub;
mod listener;
mod target;
mod verbs;

pub use host::RdmaHostQueue;
pub(crate) use hub::Hub;
pub(crate) use listener::{Incoming, Listener};
pub use target::RdmaTargetQueue;
pub(crate) use verbs::{check_available, register_everywhere};

/// What a work request is for. A failed completion carries only the request's id, so that says it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    Receive,
    Send,
    Read,
    Invalidate,
    /// It is followed by a send, and has a completion only if it fails.
    Silent,
}

impl Purpose {
    const ALL: [Self; 5] = [Self::Receive, Self::Send, Self::Read, Self::Invalidate, Self::Silent];

    fn id(self, slot: usize) -> u64 {
        (self as u64) << 32 | slot as u64
    }

    fn of(id: u64) -> (Self, usize) {
        (Self::ALL[(id >> 32) as usize], (id & 0xffff_ffff) as usize)
    }
}
