//! One group's log: the storage behind it, and the writes that a replica hands to its host.

pub(crate) mod queue;
pub(crate) mod window;

use std::fmt;
use std::sync::Arc;

use crate::Result;
use crate::members::Roster;
use crate::state::Checkpoint;

/// An entry of the log. A [`Log`] needs only its `index`, and the length of its `data`.
pub type LogEntry = raft::eraftpb::Entry;

/// One group's durable log: a run of entries, and one opaque record, the head.
///
/// Hosts call [`write`](Log::write) or [`write_all`](Log::write_all). A back end supplies the
/// other three methods, and must allow reads while it stores.
pub trait Log: Send + Sync {
    /// The head of the latest stored write, or `None` if there has been none.
    fn head(&self) -> Result<Option<Vec<u8>>>;

    /// Stored entries from index `from`, ending before `to` or at about `max_bytes`, but at least
    /// one. It is an error if they are missing.
    fn entries(&self, from: u64, to: u64, max_bytes: usize) -> Result<Vec<LogEntry>>;

    /// Stores each write's trim, entries and head, and returns once they are durable. A crash may
    /// keep any prefix of `writes`, but no part of one.
    fn store(&self, writes: &[LogWrite]) -> Result<()>;

    /// Carries out a write, and returns once it is durable. An error is fatal to the replica.
    fn write(&self, write: &LogWrite) -> Result<()> {
        self.write_all(std::slice::from_ref(write))
    }

    /// Carries out consecutive writes with one sync of the log.
    fn write_all(&self, writes: &[LogWrite]) -> Result<()> {
        self.store(writes)?;
        // After the log, so that the state file holds no entry that the log lacks.
        writes.iter().filter_map(|write| write.checkpoint.as_deref()).try_for_each(Checkpoint::run)
    }
}

/// Disk work that a replica hands to its host, so that it never waits for a sync itself: a change
/// to the log and, now and then, a checkpoint of the state.
pub struct LogWrite {
    pub(crate) number: u64,
    pub(crate) head: Vec<u8>,
    pub(crate) trim_through: Option<u64>,
    pub(crate) entries: Vec<LogEntry>,
    pub(crate) checkpoint: Option<Arc<Checkpoint>>,
}

impl LogWrite {
    /// Its place among the writes of one open replica, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The record that [`Log::head`] returns from now on.
    pub fn head(&self) -> &[u8] {
        &self.head
    }

    /// Entries up to and including this index are dropped, before any are added.
    pub fn trim_through(&self) -> Option<u64> {
        self.trim_through
    }

    /// Consecutive entries, which replace all that are stored from the first one's index on.
    pub fn entries(&self) -> &[LogEntry] {
        &self.entries
    }
}

impl fmt::Debug for LogWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LogWrite")
            .field("number", &self.number)
            .field("trim_through", &self.trim_through)
            .field("first_index", &self.entries.first().map(|entry| entry.index))
            .field("entries", &self.entries.len())
            .field("checkpoint", &self.checkpoint.is_some())
            .finish_non_exhaustive()
    }
}

/// What the log holds besides entries. It is rewritten by every write.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Head {
    #[prost(uint64, tag = "1")]
    pub group: u64,
    #[prost(uint64, tag = "2")]
    pub node: u64,
    #[prost(uint64, tag = "3")]
    pub term: u64,
    #[prost(uint64, tag = "4")]
    pub vote: u64,
    /// A lower bound, since a change of it alone is not written.
    #[prost(uint64, tag = "5")]
    pub commit: u64,
    /// The entry before the first that the log holds.
    #[prost(uint64, tag = "6")]
    pub trimmed_index: u64,
    #[prost(uint64, tag = "7")]
    pub trimmed_term: u64,
    /// Stored entries beyond this are left from before a snapshot, and are ignored.
    #[prost(uint64, tag = "8")]
    pub last_index: u64,
    /// Present until founding has made the state file.
    #[prost(message, optional, tag = "9")]
    pub founders: Option<Roster>,
}
