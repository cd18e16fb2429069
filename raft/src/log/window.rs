//! The log as raft-rs sees it: stored entries, and those still on their way to the disk.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use raft::eraftpb::{ConfState, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use super::{Head, Log, LogEntry};
use crate::{Error, Result};

/// Bytes of entries that are read, or sent, at a time.
pub(crate) const BATCH_BYTES: usize = 1 << 20;

/// Bytes of durable entries that stay in memory, for applying and for followers just behind.
const CACHE_BYTES: usize = 2 << 20;

/// About what an entry takes in memory. It is more than it takes in a message.
pub(crate) fn entry_bytes(entry: &LogEntry) -> usize {
    size_of::<LogEntry>() + entry.data.len() + entry.context.len()
}

struct Slot {
    term: u64,
    /// Bytes in all entries before this one, from an arbitrary start.
    offset_bytes: usize,
    bytes: usize,
}

pub(crate) struct Window {
    log: Arc<dyn Log>,
    /// The head as it will be once every write that was handed out is durable.
    head: Head,
    members: ConfState,
    /// One for each entry after `head.trimmed_index`.
    slots: VecDeque<Slot>,
    /// The last entries, which include all that are not yet durable.
    cache: VecDeque<LogEntry>,
    cache_bytes: usize,
    /// raft-rs panics when a read fails, so the failure waits here for the replica.
    failure: RefCell<Option<Error>>,
}

impl Window {
    /// Reads the whole log once, for its terms and to find damage before the replica votes.
    pub fn load(log: Arc<dyn Log>, head: Head, members: ConfState) -> Result<Self> {
        let last_index = head.last_index;
        let mut window = Self {
            log,
            head: Head { last_index: head.trimmed_index, ..head },
            members,
            slots: VecDeque::new(),
            cache: VecDeque::new(),
            cache_bytes: 0,
            failure: RefCell::new(None),
        };
        while window.head.last_index < last_index {
            let from = window.head.last_index + 1;
            window.append(&window.read_stored(from, last_index + 1, BATCH_BYTES)?);
            window.evict(last_index);
        }
        Ok(window)
    }

    pub fn head(&self) -> &Head {
        &self.head
    }

    pub fn set_hard_state(&mut self, term: u64, vote: u64, commit: u64) {
        (self.head.term, self.head.vote, self.head.commit) = (term, vote, commit);
    }

    /// Whether every read that raft-rs made succeeded.
    pub fn check(&self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    pub fn term_at(&self, index: u64) -> Option<u64> {
        match index.checked_sub(self.head.trimmed_index)? {
            0 => Some(self.head.trimmed_term),
            after => Some(self.slots.get(usize::try_from(after - 1).ok()?)?.term),
        }
    }

    /// Adds entries, replacing any from the first one's index on.
    pub fn append(&mut self, entries: &[LogEntry]) {
        let Some(first) = entries.first() else { return };
        assert!(self.head.trimmed_index < first.index && first.index <= self.head.last_index + 1);
        for _ in first.index..=self.head.last_index {
            self.slots.pop_back();
            self.cache_bytes -= self.cache.pop_back().as_ref().map_or(0, entry_bytes);
        }
        for entry in entries {
            let bytes = entry_bytes(entry);
            let offset_bytes = self.slots.back().map_or(0, |slot| slot.offset_bytes + slot.bytes);
            self.slots.push_back(Slot { term: entry.term, offset_bytes, bytes });
            self.cache.push_back(entry.clone());
            self.cache_bytes += bytes;
            self.head.last_index = entry.index;
        }
    }

    /// Empties the log, which goes on after a snapshot's entry.
    pub fn reset(&mut self, index: u64, term: u64) {
        (self.head.trimmed_index, self.head.trimmed_term) = (index, term);
        self.head.last_index = index;
        self.slots.clear();
        self.cache.clear();
        self.cache_bytes = 0;
    }

    pub fn trim_through(&mut self, index: u64) {
        self.head.trimmed_term = self.term_at(index).expect("only held entries are trimmed");
        self.slots.drain(..self.slots_through(index));
        self.head.trimmed_index = index;
        while let Some(entry) = self.cache.pop_front_if(|entry| entry.index <= index) {
            self.cache_bytes -= entry_bytes(&entry);
        }
    }

    /// The index to trim through so that at most `entries` and `bytes` stay up to `index`.
    pub fn trim_point(&self, index: u64, entries: u64, bytes: usize) -> u64 {
        let Some(last) = self.slots_through(index).checked_sub(1) else {
            return self.head.trimmed_index;
        };
        let end_bytes = self.slots[last].offset_bytes + self.slots[last].bytes;
        let keep_from_bytes = end_bytes.saturating_sub(bytes);
        let too_far_back = self.slots.partition_point(|slot| slot.offset_bytes < keep_from_bytes);
        index.saturating_sub(entries).max(self.head.trimmed_index + too_far_back as u64)
    }

    /// Shrinks the cache, given that the disk has the log as it is here up to `durable_index`.
    pub fn evict(&mut self, durable_index: u64) {
        while self.cache_bytes > CACHE_BYTES
            && let Some(entry) = self.cache.pop_front_if(|entry| entry.index <= durable_index)
        {
            self.cache_bytes -= entry_bytes(&entry);
        }
    }

    /// Entries from `from`, ending before `to` or at about `max_bytes`, but at least one.
    pub fn read(&self, from: u64, to: u64, max_bytes: usize) -> Result<Vec<LogEntry>> {
        assert!(self.head.trimmed_index < from && from < to && to <= self.head.last_index + 1);
        let mut bytes = 0;
        let wanted = self.slots.range(self.slots_through(from - 1)..self.slots_through(to - 1));
        let fitting = wanted.take_while(|slot| {
            bytes += slot.bytes;
            bytes <= max_bytes
        });
        let to = from + fitting.count().max(1) as u64;

        let cached_from = self.cache.front().map_or(u64::MAX, |entry| entry.index);
        if from >= cached_from {
            let position = |index| self.cache.partition_point(|entry| entry.index < index);
            return Ok(self.cache.range(position(from)..position(to)).cloned().collect());
        }
        let entries = self.read_stored(from, to.min(cached_from), max_bytes)?;
        if entries.iter().any(|entry| self.term_at(entry.index) != Some(entry.term)) {
            return Err(self.damaged(from));
        }
        Ok(entries)
    }

    fn read_stored(&self, from: u64, to: u64, max_bytes: usize) -> Result<Vec<LogEntry>> {
        let entries = self.log.entries(from, to, max_bytes)?;
        let in_place = entries.iter().zip(from..to).filter(|(entry, index)| entry.index == *index);
        if entries.is_empty() || in_place.count() != entries.len() {
            return Err(self.damaged(from));
        }
        Ok(entries)
    }

    fn damaged(&self, from: u64) -> Error {
        let group = self.head.group;
        Error::Corrupt(format!("the log of group {group} has wrong entries from index {from}"))
    }

    /// How many held entries have an index up to `index`.
    fn slots_through(&self, index: u64) -> usize {
        let count = index.saturating_sub(self.head.trimmed_index);
        usize::try_from(count).unwrap_or(usize::MAX).min(self.slots.len())
    }
}

impl raft::Storage for Window {
    fn initial_state(&self) -> raft::Result<RaftState> {
        let Head { term, vote, commit, .. } = self.head;
        let hard_state = HardState { term, vote, commit, ..HardState::default() };
        Ok(RaftState::new(hard_state, self.members.clone()))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _context: GetEntriesContext,
    ) -> raft::Result<Vec<LogEntry>> {
        if low <= self.head.trimmed_index {
            return Err(StorageError::Compacted.into());
        }
        let max_bytes = max_size.into().and_then(|max| max.try_into().ok()).unwrap_or(usize::MAX);
        Ok(self.read(low, high, max_bytes).unwrap_or_else(|error| {
            self.failure.replace(Some(error));
            Vec::new()
        }))
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match self.term_at(index) {
            Some(term) => Ok(term),
            None if index < self.head.trimmed_index => Err(StorageError::Compacted.into()),
            None => Err(StorageError::Unavailable.into()),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.head.trimmed_index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.head.last_index)
    }

    /// Names only the least that the follower must reach. The message is never sent: the replica
    /// takes it as the order to start a transfer.
    fn snapshot(&self, _request_index: u64, _to: u64) -> raft::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        snapshot.mut_metadata().index = self.head.trimmed_index;
        snapshot.mut_metadata().term = self.head.trimmed_term;
        Ok(snapshot)
    }
}
