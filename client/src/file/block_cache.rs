//! Blocks that have been read ahead. They are keyed by stripe, so they are never stale.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::Shared;
use sluicefs_fabric::{Buffer, BufferPool};
use sluicefs_proto::id::StripeId;

use crate::lock::Mutex;
use crate::stripe::Span;

/// Cancelled if the block could not be read.
pub type Block = Shared<oneshot::Receiver<Arc<Buffer>>>;

/// Where a block is sent once it has been read.
pub type Arrival = oneshot::Sender<Arc<Buffer>>;

/// With the length, since a chunk's blocks change when it is coded.
pub(super) type Key = (StripeId, u16, u32, u32);

pub struct BlockCache {
    limit_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    blocks: BTreeMap<Key, Entry>,
    by_age: BTreeMap<u64, Key>,
    inserted: u64,
    bytes: usize,
    /// The streams that read in this second and in the one before.
    second: u64,
    streams: [usize; 2],
}

struct Entry {
    block: Block,
    age: u64,
    bytes: usize,
    unread_bytes: u32,
}

pub(super) fn key(block: &Span) -> Key {
    (block.stripe, block.index, block.offset, block.length)
}

impl State {
    fn remove(&mut self, key: &Key) {
        if let Some(entry) = self.blocks.remove(key) {
            self.by_age.remove(&entry.age);
            self.bytes -= entry.bytes;
        }
    }
}

impl BlockCache {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, state: Mutex::default() }
    }

    /// The block, for a read of `bytes` of it. Dropping a block once all of it has been read keeps
    /// the same few buffers in the CPU's cache.
    pub fn take(&self, block: &Span, bytes: u32) -> Option<Block> {
        let mut state = self.state.lock();
        let entry = state.blocks.get_mut(&key(block))?;
        entry.unread_bytes = entry.unread_bytes.saturating_sub(bytes);
        let found = entry.block.clone();
        if entry.unread_bytes == 0 {
            state.remove(&key(block));
        }
        Some(found)
    }

    /// If the block is absent, makes a place for it and returns where its bytes must be sent.
    pub fn admit(&self, block: &Span) -> Option<Arrival> {
        let mut state = self.state.lock();
        if state.blocks.contains_key(&key(block)) {
            return None;
        }
        let bytes = BufferPool::capacity_for(block.length as usize);
        while state.bytes + bytes > self.limit_bytes
            && let Some((_, oldest)) = state.by_age.pop_first()
        {
            state.remove(&oldest);
        }
        let (sender, receiver) = oneshot::channel();
        state.inserted += 1;
        state.bytes += bytes;
        let age = state.inserted;
        state.by_age.insert(age, key(block));
        let (unread_bytes, arriving) = (block.length, futures::FutureExt::shared(receiver));
        state.blocks.insert(key(block), Entry { block: arriving, age, bytes, unread_bytes });
        Some(sender)
    }

    pub fn remove(&self, block: &Span) {
        self.state.lock().remove(&key(block));
    }

    /// How far one stream may read ahead without pushing out the others' blocks. `counted` is the
    /// stream's own note of the second in which it was last counted.
    pub fn share_bytes(&self, now: Duration, counted: &mut Option<u64>) -> u64 {
        let mut state = self.state.lock();
        let second = now.as_secs().max(state.second);
        match second - state.second {
            0 => {}
            1 => state.streams = [0, state.streams[0]],
            _ => state.streams = [0, 0],
        }
        state.second = second;
        if counted.replace(second) != Some(second) {
            state.streams[0] += 1;
        }
        (self.limit_bytes / 2 / state.streams[0].max(state.streams[1])) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(index: u16) -> Span {
        Span { stripe: StripeId(1), index, length: 4096, ..Span::default() }
    }

    #[test]
    fn the_oldest_block_makes_way_and_none_is_fetched_twice() {
        let cache = BlockCache::new(2 * BufferPool::capacity_for(4096));
        let admitted = [0, 1, 1, 2].map(|index| cache.admit(&block(index)).is_some());
        assert_eq!(admitted, [true, true, false, true]);
        assert_eq!(
            [0, 1, 2].map(|index| cache.take(&block(index), 1).is_some()),
            [false, true, true]
        );
    }

    #[test]
    fn a_block_stays_until_all_of_it_has_been_read() {
        let cache = BlockCache::new(1 << 20);
        let _arrival = cache.admit(&block(0));
        assert_eq!(
            [2048; 3].map(|bytes| cache.take(&block(0), bytes).is_some()),
            [true, true, false]
        );
    }

    #[test]
    fn streams_share_the_cache_until_they_go_quiet() {
        let cache = BlockCache::new(1000);
        let (mut one, mut other) = (None, None);
        let share =
            |seconds, stream: &mut _| cache.share_bytes(Duration::from_secs(seconds), stream);
        assert_eq!([share(0, &mut one), share(0, &mut other), share(0, &mut one)], [500, 250, 250]);
        assert_eq!([share(1, &mut one), share(2, &mut one)], [250, 500]);
    }
}
