//! When a policy is next looked at, and when what has failed is tried again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// After a failure it waits this long, and twice as long after each further one.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

pub struct Pace {
    pub rest_until: Instant,
    /// By a checkpoint's path, so that one can't hold up the others. A backup has the empty one.
    pub failures: BTreeMap<Vec<u8>, Failure>,
}

pub struct Failure {
    pub fault: String,
    until: Instant,
    pause: Duration,
}

impl Pace {
    pub fn new() -> Self {
        Self { rest_until: Instant::now(), failures: BTreeMap::new() }
    }

    pub fn may_try(&self, path: &[u8]) -> bool {
        self.failures.get(path).is_none_or(|it| Instant::now() >= it.until)
    }

    /// Records how a try went. Returns when the next may be.
    pub fn note(&mut self, path: &[u8], fault: Option<&String>) -> Instant {
        let pause =
            self.failures.remove(path).map_or(FIRST_PAUSE, |it| LONGEST_PAUSE.min(it.pause * 2));
        let Some(fault) = fault.cloned() else { return Instant::now() };
        let until = Instant::now() + pause;
        self.failures.insert(path.to_vec(), Failure { fault, until, pause });
        until
    }
}
