//! Runs of blocks, and the list of them that holds one shard.

use std::ops::Range;
use std::sync::Arc;

use crate::device::{Span, Spans};

pub(super) const PIECES_PER_RECORD: usize = 4;

const BLOCK_BITS: u32 = 38;
const LENGTH_BITS: u32 = 23;

/// Consecutive blocks of a device, no more than one shard takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Extent {
    pub start: u64,
    pub blocks: u32,
}

/// A shard's blocks, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Extents {
    Whole(Extent),
    /// Only when no free run was long enough.
    Pieces(Arc<[Extent]>),
}

/// Three bits of kind, a length and a block number in one word, for records and index entries.
pub(super) fn pack(kind: u8, length: u32, block: u64) -> u64 {
    assert!(kind < 8 && length >> LENGTH_BITS == 0 && block >> BLOCK_BITS == 0);
    (u64::from(kind) << LENGTH_BITS | u64::from(length)) << BLOCK_BITS | block
}

pub(super) fn unpack(word: u64) -> (u8, u32, u64) {
    let kind = (word >> (BLOCK_BITS + LENGTH_BITS)) as u8;
    (kind, (word >> BLOCK_BITS) as u32 % (1 << LENGTH_BITS), word % (1 << BLOCK_BITS))
}

impl Extent {
    pub fn end(self) -> u64 {
        self.start + u64::from(self.blocks)
    }
}

impl Extents {
    pub fn as_slice(&self) -> &[Extent] {
        match self {
            Self::Whole(extent) => std::slice::from_ref(extent),
            Self::Pieces(pieces) => pieces,
        }
    }

    /// No two shards on a device have the same one.
    pub fn first_block(&self) -> u64 {
        self.as_slice()[0].start
    }

    /// Adds the spans that map the shard's own `blocks` to a buffer, from `buffer_block` on.
    pub fn map(&self, blocks: Range<usize>, buffer_block: usize, spans: &mut Spans) {
        let mut extent_first = 0;
        for extent in self.as_slice() {
            let extent_end = extent_first + extent.blocks as usize;
            let (first, end) = (blocks.start.max(extent_first), blocks.end.min(extent_end));
            if first < end {
                spans.push(Span {
                    device_block: extent.start + (first - extent_first) as u64,
                    buffer_block: buffer_block + first - blocks.start,
                    blocks: end - first,
                });
            }
            extent_first = extent_end;
        }
    }
}
