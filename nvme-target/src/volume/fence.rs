//! Keeping a host's old writes from landing on its new ones.
//!
//! A host that gives a controller up sends its unanswered writes again, and then later ones. So an
//! ended controller starts no write, and no I/O queue opens until those that it had started are over.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use parking_lot::Mutex;

const ENDED: usize = 1 << (usize::BITS - 1);

/// The writes that one controller has under way, from its start until it is stopped.
#[derive(Default)]
pub(crate) struct Writes(AtomicUsize);

/// A volume's ended controllers whose writes may be under way.
#[derive(Default)]
pub(crate) struct Fence(Mutex<Vec<Arc<Writes>>>);

impl Writes {
    /// False if the controller has ended. Otherwise call [`finish`](Self::finish) once.
    pub fn begin(&self) -> bool {
        self.0.fetch_update(AcqRel, Acquire, |count| (count < ENDED).then_some(count + 1)).is_ok()
    }

    pub fn finish(&self) {
        self.0.fetch_sub(1, AcqRel);
    }
}

impl Fence {
    pub fn end(&self, writes: Arc<Writes>) {
        let mut ended = self.0.lock();
        if writes.0.fetch_or(ENDED, AcqRel) & !ENDED > 0 {
            ended.push(writes);
        }
    }

    pub fn is_clear(&self) -> bool {
        let mut ended = self.0.lock();
        ended.retain(|writes| writes.0.load(Acquire) != ENDED);
        ended.is_empty()
    }
}
