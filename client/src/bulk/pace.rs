//! Whether a client is creating or removing files in bulk.

use std::collections::VecDeque;
use std::time::Duration;

/// It is once it has done so to this many files within a second.
const BULK_FILES: usize = 32;
const BULK_WITHIN: Duration = Duration::from_secs(1);
/// It stops being so, and a lease is returned, after this long with none.
pub(super) const IDLE: Duration = Duration::from_secs(2);
/// How old a look at the free space can be.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Creating,
    Removing,
}

#[derive(Default)]
pub(super) struct Pace {
    /// For each kind of work.
    recent: [VecDeque<Duration>; 2],
    bulk_until: [Duration; 2],
    looked: Option<Duration>,
    pub has_space: bool,
}

impl Pace {
    /// Counts a file. Returns whether it is time to look at the free space.
    pub fn count(&mut self, work: Work, now: Duration) -> bool {
        let (recent, until) =
            (&mut self.recent[work as usize], &mut self.bulk_until[work as usize]);
        recent.push_back(now);
        let first = (recent.len() >= BULK_FILES).then(|| recent.pop_front()).flatten();
        if now < *until || first.is_some_and(|first| now <= first + BULK_WITHIN) {
            *until = now + IDLE;
        }
        let is_old = self.looked.is_none_or(|then| now > then + LOOK_AGAIN);
        let must_look = work == Work::Creating && now < *until && is_old;
        self.looked = if must_look { Some(now) } else { self.looked };
        must_look
    }

    pub fn is_bulk(&self, work: Work, now: Duration) -> bool {
        now < self.bulk_until[work as usize] && (self.has_space || work == Work::Removing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_dozens_of_files_in_quick_succession_are_bulk_and_only_until_a_pause() {
        let run = |pace: &mut Pace, from_ms: u64, step_ms: u64, count: u64| {
            let times = (0..count).map(|n| Duration::from_millis(from_ms + n * step_ms));
            times
                .filter(|&now| {
                    (pace.count(Work::Creating, now), pace.is_bulk(Work::Creating, now)).1
                })
                .count()
        };
        let mut pace = Pace { has_space: true, ..Pace::default() };
        assert_eq!(run(&mut pace, 0, 100, 100), 0);
        assert_eq!(run(&mut pace, 20_000, 1, 40), 9);
        assert!(!pace.is_bulk(Work::Removing, Duration::from_secs(21)));
        assert_eq!(run(&mut pace, 21_000, 1000, 5), 5);
        assert_eq!(run(&mut pace, 30_000, 1, 31), 0);
    }
}
