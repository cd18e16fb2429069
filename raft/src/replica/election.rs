//! When to stand for election. raft-rs would draw its timeout from an unseeded generator, so its
//! timer is set never to fire and this one runs instead.

use crate::ReplicaConfig;

/// A vote takes two syncs in turn, the candidate's and a voter's. Each tick that ours takes
/// extends the timeout by this much, or a saturated disk would end every election unfinished.
const GRACE_PER_WRITING_TICK: usize = 3;

/// The most grace, in multiples of `election_ticks`.
const MAX_GRACE_ELECTIONS: usize = 16;

pub(super) struct ElectionTimer {
    election_ticks: usize,
    timeout_ticks: usize,
    grace_ticks: usize,
    /// The term that the timeout was drawn in.
    term: u64,
    rng: fastrand::Rng,
}

impl ElectionTimer {
    pub fn new(config: &ReplicaConfig, term: u64) -> Self {
        let mut timer = Self {
            election_ticks: config.election_ticks,
            timeout_ticks: 0,
            grace_ticks: 0,
            term,
            rng: config.rng(!term),
        };
        timer.restart();
        timer
    }

    pub fn restart(&mut self) {
        self.timeout_ticks = self.rng.usize(self.election_ticks..2 * self.election_ticks);
        self.grace_ticks = 0;
    }

    /// Lets every other voter stand first.
    pub fn hold_back(&mut self) {
        self.timeout_ticks = 4 * self.election_ticks;
    }

    pub fn tick(&mut self, term: u64, has_leader: bool, is_writing: bool) {
        if self.term != term {
            self.term = term;
            self.restart();
        }
        if has_leader {
            self.grace_ticks = 0;
        } else if is_writing {
            let most = MAX_GRACE_ELECTIONS * self.election_ticks;
            self.grace_ticks = most.min(self.grace_ticks + GRACE_PER_WRITING_TICK);
        }
    }

    pub fn has_expired(&self, elapsed_ticks: usize) -> bool {
        elapsed_ticks >= self.timeout_ticks + self.grace_ticks
    }
}
