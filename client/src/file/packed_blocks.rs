//! Blocks that hold many small files, fetched whole once several of those have been read.
//!
//! An epoch reads each file once, in any order. So a block is dropped when all of it has been read,
//! and never for a newcomer while it is in use: a dataset that doesn't fit wastes no fetch.
//! Beside their own share of memory, the blocks have whatever writes leave of theirs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use sluicefs_fabric::BufferPool;

use super::WriteMemory;
use super::block_cache::{Arrival, Block, Key, key};
use crate::lock::Mutex;
use crate::stripe::Span;

/// The read that fetches its block.
const FETCHING_READ: u32 = 3;
/// A block that has not been read for this long makes way.
const IDLE: Duration = Duration::from_secs(10);
const MAX_COUNTED_BLOCKS: usize = 1 << 16;

pub struct PackedBlocks {
    share_bytes: usize,
    writes: WriteMemory,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The reads of blocks that are not here, and their bytes.
    counted: BTreeMap<Key, (u32, u32)>,
    blocks: BTreeMap<Key, Entry>,
    by_use: BTreeSet<(Duration, Key)>,
    bytes: usize,
}

struct Entry {
    block: Block,
    used: Duration,
    bytes: usize,
    unread_bytes: u32,
}

impl State {
    fn take(&mut self, key: Key) -> Option<Entry> {
        let entry = self.blocks.remove(&key)?;
        self.by_use.remove(&(entry.used, key));
        self.bytes -= entry.bytes;
        Some(entry)
    }

    /// Counts a read of a block that is not here. Returns its unread bytes, if it is time to fetch it.
    fn count(&mut self, block: &Span, length: u32) -> Option<u32> {
        if self.counted.len() >= MAX_COUNTED_BLOCKS {
            self.counted.clear();
        }
        let (reads, bytes) = self.counted.entry(key(block)).or_default();
        // The next epoch has begun.
        if *bytes >= block.length {
            (*reads, *bytes) = (0, 0);
        }
        let unread_bytes = block.length - *bytes;
        (*reads, *bytes) = (*reads + 1, *bytes + length);
        (*reads >= FETCHING_READ && unread_bytes > block.length / 2).then_some(unread_bytes)
    }
}

impl PackedBlocks {
    pub fn new(share_bytes: usize, writes: WriteMemory) -> Self {
        Self { share_bytes, writes, state: Mutex::default() }
    }

    fn limit_bytes(&self) -> usize {
        self.share_bytes + self.writes.unused_bytes()
    }

    /// Gives back the memory that writes have come to need.
    pub fn make_way(&self) {
        let mut state = self.state.lock();
        while state.bytes > self.limit_bytes()
            && let Some(&(_, oldest)) = state.by_use.first()
        {
            state.take(oldest);
        }
    }

    /// The block, for a read of `length` bytes in it, if it is here or worth a `fetch`.
    pub fn read(
        &self,
        now: Duration,
        block: &Span,
        length: u32,
        fetch: impl FnOnce(Arrival),
    ) -> Option<Block> {
        let (mut state, mut arrival) = (self.state.lock(), None);
        let mut entry = match state.take(key(block)) {
            Some(entry) => entry,
            None => {
                let unread_bytes = state.count(block, length)?;
                let bytes = BufferPool::capacity_for(block.length as usize);
                while state.bytes + bytes > self.limit_bytes() {
                    let &(_, idle) =
                        state.by_use.first().filter(|(used, _)| *used + IDLE <= now)?;
                    state.take(idle);
                }
                state.counted.remove(&key(block));
                let (sender, receiver) = oneshot::channel();
                arrival = Some(sender);
                Entry { block: receiver.shared(), used: now, bytes, unread_bytes }
            }
        };
        let found = entry.block.clone();
        (entry.used, entry.unread_bytes) = (now, entry.unread_bytes.saturating_sub(length));
        if entry.unread_bytes > 0 {
            state.bytes += entry.bytes;
            state.by_use.insert((now, key(block)));
            state.blocks.insert(key(block), entry);
        }
        drop(state);
        if let Some(arrival) = arrival {
            fetch(arrival);
        }
        Some(found)
    }

    pub fn remove(&self, block: &Span) {
        self.state.lock().take(key(block));
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::id::StripeId;

    use super::*;

    const FILES: u32 = 16;

    /// Reads some files of a block. Returns how many were served from it, and how often it was fetched.
    fn read(cache: &PackedBlocks, seconds: u64, index: u16, files: u32) -> (usize, u32) {
        let block = Span { stripe: StripeId(1), index, length: FILES << 12, ..Span::default() };
        let (now, mut fetches) = (Duration::from_secs(seconds), 0);
        let served =
            (0..files).filter_map(|_| cache.read(now, &block, 1 << 12, |_| fetches += 1)).count();
        (served, fetches)
    }

    #[test]
    fn a_block_is_fetched_once_it_pays_and_makes_way_only_when_spent_or_idle() {
        let cache = PackedBlocks::new(BufferPool::capacity_for(16 << 12), WriteMemory::new(0));
        assert_eq!(read(&cache, 0, 0, 2), (0, 0));
        assert_eq!(read(&cache, 0, 0, 5), (5, 1));
        assert_eq!(read(&cache, 1, 1, FILES), (0, 0));
        assert_eq!(read(&cache, 2, 0, FILES - 7), (9, 0));
        assert_eq!(read(&cache, 3, 1, 4), (2, 1));
        assert_eq!([12, 13].map(|seconds| read(&cache, seconds, 2, 3)), [(0, 0), (3, 1)]);
    }

    #[test]
    fn blocks_have_the_memory_of_writes_until_those_need_it() {
        let share_bytes = BufferPool::capacity_for(16 << 12);
        let writes = WriteMemory::new(share_bytes);
        let cache = PackedBlocks::new(share_bytes, writes.clone());
        assert_eq!([0, 1, 2, 3].map(|index| read(&cache, 0, index, 3).0), [1, 1, 1, 0]);
        let charge = writes.putting.charge(1);
        cache.make_way();
        assert_eq!([0, 1, 2].map(|index| read(&cache, 1, index, 3).0), [0, 3, 3]);
        drop(charge);
        assert_eq!(read(&cache, 2, 0, 1), (1, 1));
    }
}
