//! Whether a reactor with nothing to do spins or sleeps.

use std::time::{Duration, Instant};

use crate::Poll;

/// About what a sleep and a wake-up add to a command. A longer spin can't pay for itself.
const SPIN: Duration = Duration::from_micros(80);

/// Beside the transfer of a larger get, or any write's flush, a wake-up is nothing.
const SMALL_GET_BYTES: usize = 64 << 10;

const MAX_CREDIT: u8 = 8;
const SPIN_CREDIT: u8 = 4;

pub(super) struct Pacer {
    poll: Poll,
    idle_since: Option<Instant>,
    /// Grows with each gap between work that a spin would have bridged, and halves with any other.
    credit: u8,
    after_small_get: bool,
}

impl Pacer {
    pub fn new(poll: Poll) -> Self {
        Self { poll, idle_since: None, credit: 0, after_small_get: false }
    }

    /// `read_bytes` is its length if it is a get or a read.
    pub fn note_command(&mut self, read_bytes: Option<usize>) {
        self.after_small_get = read_bytes.is_some_and(|bytes| bytes <= SMALL_GET_BYTES);
    }

    /// Notes that there was work at `now`.
    pub fn note_work(&mut self, now: Instant) {
        match self.idle_since.take() {
            Some(since) if now - since < SPIN => self.credit = MAX_CREDIT.min(self.credit + 1),
            Some(_) => self.credit /= 2,
            None => {}
        }
    }

    /// Whether to look for work again at once, having none at `now`.
    pub fn should_spin(&mut self, now: Instant) -> bool {
        let since = *self.idle_since.get_or_insert(now);
        self.poll == Poll::Always
            || (self.after_small_get && self.credit >= SPIN_CREDIT && now - since < SPIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the pacer spins at the start and at the end of the last of several gaps.
    fn spins(poll: Poll, length: usize, gap_micros: u64) -> (bool, bool) {
        let (mut pacer, mut now, mut spun) = (Pacer::new(poll), Instant::now(), (false, false));
        for _ in 0..10 {
            pacer.note_command(Some(length));
            let at_first = pacer.should_spin(now);
            now += Duration::from_micros(gap_micros);
            spun = (at_first, pacer.should_spin(now + SPIN));
            pacer.note_work(now);
        }
        spun
    }

    #[test]
    fn adaptive_polling_spins_only_briefly_and_only_between_small_gets_in_quick_succession() {
        assert_eq!(spins(Poll::Adaptive, 4096, 20), (true, false));
        assert_eq!(spins(Poll::Adaptive, 4096, 500), (false, false));
        assert_eq!(spins(Poll::Adaptive, 1 << 20, 20), (false, false));
        assert_eq!(spins(Poll::Always, 1 << 20, 500), (true, true));
    }
}
