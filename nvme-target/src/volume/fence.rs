//! Keeping a host's old writes from landing on its new ones.
//!
//! A host that gives a controller up sends its unanswered writes again, and then later ones, on a new
//! controller or on another path. So an ended controller starts no write, and no other starts one
//! until those that it had started are over.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;

const ENDED: usize = 1 << (usize::BITS - 1);

/// The writes that one controller has under way, from its start until it is stopped.
#[derive(Default)]
pub(crate) struct Writes(AtomicUsize);

#[derive(Default)]
pub(crate) struct Fence {
    /// A volume's ended controllers whose writes may be under way.
    ended: Mutex<Vec<Arc<Writes>>>,
    /// Whether there are any, so that writes take no lock while there are none.
    is_up: AtomicBool,
}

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
        let mut ended = self.ended.lock();
        if writes.0.fetch_or(ENDED, AcqRel) & !ENDED > 0 {
            ended.retain(|writes| writes.0.load(Acquire) != ENDED);
            ended.push(writes);
            self.is_up.store(true, Release);
        }
    }

    pub fn is_up(&self) -> bool {
        if !self.is_up.load(Acquire) {
            return false;
        }
        let ended = self.ended.lock();
        let is_up = ended.iter().any(|writes| writes.0.load(Acquire) != ENDED);
        self.is_up.store(is_up, Release);
        is_up
    }
}
