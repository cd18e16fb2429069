//! A reactor's buffer memory.
//!
//! A command takes one buffer, once, and gives it back without waiting for another, so waiting for
//! buffers cannot deadlock.

use sluicefs_fabric::{BufferPool, MAX_BUFFER_BYTES};

/// Enough that one connection's half of what is lent holds the largest buffer.
pub(crate) const MIN_BUFFER_BYTES: usize = 16 << 20;

const _: () = assert!(MIN_BUFFER_BYTES * 3 / 8 >= MAX_BUFFER_BYTES);

pub(super) struct Buffers {
    pub pool: BufferPool,
    /// Buffers that commands waited for, until they are written or sent.
    pub lent_bytes: usize,
    /// Data that came unasked, in its command's capsule, until it is written.
    pub capsule_bytes: usize,
    lend_limit_bytes: usize,
    capsule_limit_bytes: usize,
}

impl Buffers {
    pub fn new(limit_bytes: usize, is_pinned: bool) -> Self {
        Self {
            pool: if is_pinned {
                BufferPool::local(limit_bytes)
            } else {
                BufferPool::new(limit_bytes)
            },
            lent_bytes: 0,
            capsule_bytes: 0,
            lend_limit_bytes: limit_bytes - limit_bytes / 4,
            capsule_limit_bytes: limit_bytes / 4,
        }
    }

    pub fn can_lend(&self, bytes: usize) -> bool {
        self.lent_bytes + bytes <= self.lend_limit_bytes
    }

    /// The most for one connection, so that one stalled host holds up no other.
    pub fn share_bytes(&self) -> usize {
        self.lend_limit_bytes / 2
    }

    /// Whether I/O queues must go unread for now. Devices alone end this state, not hosts.
    pub fn capsules_are_full(&self) -> bool {
        self.capsule_bytes >= self.capsule_limit_bytes
    }
}
