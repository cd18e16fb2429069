//! What a run leaves behind: a hash of all that happened, and counts of what matters.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hasher};

use super::World;

macro_rules! events {
    ($($name:ident),* $(,)?) => {
        /// Something that the default seeds must bring about, or they would prove little.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Event {
            $($name),*
        }

        impl Event {
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

events!(
    LeaderChanged,
    SnapshotInstalled,
    PowerCutMidWrite,
    BatchAnsweredAgain,
    BatchFenced,
    SessionExpired,
    DegradedCommit,
    PutLandedLate,
    PutSurvivedCrash,
    PutTornInCrash,
    SliceStored,
    GetFoundRot,
    ChunkRepaired,
    StripeRewritten,
    RequestRelayed,
    DeviceReplaced,
    NodeReplaced,
    NodeDrained,
    PutFoundNoSpace,
    GetFoundShardGone,
    ShardCollected,
    ShardSwept,
    ShardSpared,
    CallCancelled,
    CallCrashed,
    CallFailed,
    FileVerified,
    UnsyncedSuffixLost,
    CheckpointVerified,
    NameRaceWon,
    AppendsVerified,
    SharedFileVerified,
    OrphanVerified,
    BulkVerified,
    BulkSuffixLost,
    BulkRemovalVerified,
    LockedRecordVerified,
    HistoryVerified,
    SnapshotVerified,
    PreservedExtentRewritten,
    HostDestroyed,
    DrainCancelled,
    DrainedCheckpointVerified,
);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub hash: u64,
    pub counts: BTreeMap<Event, u64>,
}

#[derive(Default)]
pub struct Trace {
    hasher: DefaultHasher,
    counts: BTreeMap<Event, u64>,
}

impl World {
    /// Adds bytes that travel to the hash.
    pub fn absorb(&self, bytes: &[u8]) {
        self.trace.lock().hasher.write(bytes);
    }

    /// Prints a line, if this run is being watched.
    pub fn note(&self, line: fmt::Arguments) {
        if self.settings.is_verbose {
            eprintln!("{:11.6} {line}", self.now().as_secs_f64());
        }
    }

    pub fn count(&self, event: Event) {
        self.note(format_args!("{event:?}"));
        *self.trace.lock().counts.entry(event).or_default() += 1;
    }

    pub fn counted(&self, event: Event) -> u64 {
        self.trace.lock().counts.get(&event).copied().unwrap_or(0)
    }

    pub(super) fn report(&self) -> Report {
        let trace = self.trace.lock();
        let hash = trace.hasher.finish() ^ self.executor.schedule_hash();
        Report { hash, counts: trace.counts.clone() }
    }
}
