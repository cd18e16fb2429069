//! Whether a drive's volatile cache holds writes that were reported as finished.
//!
//! A reset may empty the cache. A later flush would succeed all the same, and so vouch for writes
//! that are gone, and a read would give older bytes. Flushes are numbered as they are sent, and a
//! write needs the next number, so writes share these words and only the first after each flush
//! changes one.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

#[derive(Default)]
pub(super) struct Cache {
    sent: AtomicU64,
    needed: AtomicU64,
    finished: AtomicU64,
    lost: AtomicBool,
}

impl Cache {
    pub fn note_write(&self) {
        let needed = self.sent.load(SeqCst) + 1;
        if self.needed.load(SeqCst) < needed {
            self.needed.fetch_max(needed, SeqCst);
        }
    }

    pub fn has_lost_writes(&self) -> bool {
        self.lost.load(SeqCst)
    }

    /// The number of a flush that is about to be sent.
    pub fn begin_flush(&self) -> u64 {
        self.sent.fetch_add(1, SeqCst) + 1
    }

    pub fn finish_flush(&self, number: u64) {
        self.finished.fetch_max(number, SeqCst);
    }

    /// Returns whether writes may have been lost. No queue may run meanwhile.
    pub fn note_reset(&self) -> bool {
        let is_dirty = self.needed.load(SeqCst) > self.finished.load(SeqCst);
        self.lost.fetch_or(is_dirty, SeqCst) || is_dirty
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_flush_sent_after_a_write_and_finished_before_the_reset_saves_it() {
        let flush_works_after = |steps: &str| {
            let (cache, mut number) = (Cache::default(), 0);
            for step in steps.split(' ') {
                match step {
                    "write" => cache.note_write(),
                    "send" => number = cache.begin_flush(),
                    "finish" => cache.finish_flush(number),
                    _ => drop(cache.note_reset()),
                }
            }
            !cache.has_lost_writes()
        };
        assert!(flush_works_after("send reset write"));
        assert!(flush_works_after("write write send finish reset"));
        assert!(!flush_works_after("write send reset"));
        assert!(!flush_works_after("send write finish reset"));
        assert!(!flush_works_after("write send finish write reset reset"));
    }
}
