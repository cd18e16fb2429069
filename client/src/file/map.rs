//! What a client knows of a file's committed extents. It loads by range, and never goes back.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_proto::id::{InodeId, StripeId};
use sluicefs_proto::limits::MAX_STRIPE_CHUNKS;
use sluicefs_proto::message::{Extent, FileMap, Inode, Stripe};
use sluicefs_proto::shard::MAX_SHARD_BYTES;

use super::ranges::Sought;
use crate::error::{Result, malformed};
use crate::stripe::Span;

/// The unit of read-ahead. Blocks start at multiples of it within a chunk.
pub const BLOCK_BYTES: u32 = 1 << 20;
const MAX_PAGES: usize = 256;

/// Is told of an open file whose bytes have changed in a way that this client did not foresee.
pub type Watcher = Arc<dyn Fn(InodeId) + Send + Sync>;

#[derive(Default)]
pub struct ExtentMap {
    pub watcher: Option<Watcher>,
    inode: Inode,
    /// When the last call that vouched for this version was made.
    confirmed: Option<Duration>,
    pages: BTreeMap<u64, Arc<Page>>,
}

/// All the extents that touch one range of one version of the file.
pub struct Page {
    pub range: Range<u64>,
    pub file_bytes: u64,
    extents: Vec<Extent>,
    stripes: BTreeMap<u64, Stripe>,
}

/// A part of a file that lies in one block.
#[derive(Debug, PartialEq)]
pub struct Piece {
    pub file_offset: u64,
    pub span: Span,
    /// The block around it.
    pub block: Span,
    /// Whether the file has enough of the stripe for the block to be worth fetching for it alone.
    pub is_dense: bool,
}

impl ExtentMap {
    pub fn inode(&self) -> &Inode {
        &self.inode
    }

    pub fn is_older_than(&self, moment: Duration) -> bool {
        self.confirmed.is_none_or(|confirmed| confirmed < moment)
    }

    pub fn learn(&mut self, inode: &Inode) {
        if let Some(watcher) = &self.watcher
            && (1..inode.data_version).contains(&self.inode.data_version)
        {
            watcher(InodeId(inode.id));
        }
        self.adopt(inode);
    }

    /// Takes the outcome of this client's own writes at offsets that it chose.
    pub fn learn_own(&mut self, inode: &Inode) {
        if inode.previous_data_version == self.inode.data_version {
            self.adopt(inode);
        } else {
            self.learn(inode);
        }
    }

    fn adopt(&mut self, inode: &Inode) {
        if inode.data_version > self.inode.data_version {
            self.pages.clear();
        }
        if inode.data_version >= self.inode.data_version {
            self.inode.clone_from(inode);
        }
    }

    /// Takes the answer to a call that was made at `asked`.
    pub fn confirm(&mut self, inode: &Inode, asked: Duration) {
        self.learn(inode);
        self.confirmed = self.confirmed.max(Some(asked));
    }

    pub fn add(&mut self, map: FileMap, asked: Duration) -> Result<Arc<Page>> {
        let FileMap { inode, start, end, extents, stripes } = map;
        let inode = inode.ok_or_else(|| malformed("inode"))?;
        let stripes = stripes.into_iter().map(|stripe| (stripe.id, stripe)).collect();
        let page = Arc::new(Page { range: start..end, file_bytes: inode.size, extents, stripes });
        if !page.is_sound() {
            return Err(malformed("extent map"));
        }
        self.confirm(&inode, asked);
        if inode.data_version == self.inode.data_version {
            if self.pages.len() >= MAX_PAGES {
                self.pages.clear();
            }
            self.pages.insert(start, Arc::clone(&page));
        }
        Ok(page)
    }

    pub fn page(&self, offset: u64) -> Option<Arc<Page>> {
        let (_, page) = self.pages.range(..=offset).next_back()?;
        page.range.contains(&offset).then(|| Arc::clone(page))
    }
}

impl Page {
    fn is_sound(&self) -> bool {
        let holds = |stripe: &Stripe, extent: &Extent| {
            (1..=MAX_SHARD_BYTES).contains(&(stripe.chunk_bytes as usize))
                && stripe.chunks.len() == stripe.length.div_ceil(stripe.chunk_bytes) as usize
                && stripe.chunks.len() <= MAX_STRIPE_CHUNKS
                && extent
                    .stripe_offset
                    .checked_add(extent.length)
                    .is_some_and(|end| end <= stripe.length)
        };
        let placed = |extent: &Extent| {
            self.stripes.get(&extent.stripe).is_some_and(|stripe| holds(stripe, extent))
        };
        !self.range.is_empty()
            && self.extents.iter().all(placed)
            && self.extents.is_sorted_by(|one, next| one.end() <= next.offset)
    }

    /// The first such offset from `at` on. One at or past the page's end only says where to go on.
    pub fn seek(&self, mut at: u64, sought: Sought) -> u64 {
        let rest = &self.extents[self.extents.partition_point(|extent| extent.end() <= at)..];
        if sought == Sought::Data {
            return rest.first().map_or(self.range.end, |next| next.offset.max(at));
        }
        for extent in rest {
            if extent.offset > at {
                break;
            }
            at = extent.end();
        }
        at
    }

    /// The stored parts of `range`, in order. What lies between them is a hole.
    pub fn pieces(&self, range: Range<u64>) -> Vec<Piece> {
        let first = self.extents.partition_point(|extent| extent.end() <= range.start);
        let mut pieces = Vec::new();
        for extent in &self.extents[first..] {
            let Some(mut rest) = extent.clip(range.start, range.end) else { break };
            let stripe = &self.stripes[&extent.stripe];
            let is_dense = extent.length >= stripe.length.min(BLOCK_BYTES) / 4;
            while rest.length > 0 {
                let block = block_at(stripe, rest.stripe_offset);
                let offset = rest.stripe_offset % stripe.chunk_bytes;
                let length = rest.length.min(block.offset + block.length - offset);
                let span = Span { offset, length, ..block };
                pieces.push(Piece { file_offset: rest.offset, span, block, is_dense });
                rest.offset += u64::from(length);
                rest.stripe_offset += length;
                rest.length -= length;
            }
        }
        pieces
    }
}

fn block_at(stripe: &Stripe, stripe_offset: u32) -> Span {
    let index = stripe_offset / stripe.chunk_bytes;
    let chunk_bytes = stripe.chunk_bytes.min(stripe.length - index * stripe.chunk_bytes);
    let offset = stripe_offset % stripe.chunk_bytes / BLOCK_BYTES * BLOCK_BYTES;
    Span {
        stripe: StripeId(stripe.id),
        index: index.try_into().expect("a sound stripe has few chunks"),
        chunk: stripe.chunks[index as usize],
        offset,
        length: BLOCK_BYTES.min(chunk_bytes - offset),
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::Chunk;

    use super::*;

    const MIB: u32 = 1 << 20;

    /// A 10-byte hole, then all but the first 100 bytes of a stripe of 3 MiB in 2 MiB chunks.
    fn file_map(data_version: u64) -> FileMap {
        let chunks = vec![Chunk::default(); 2];
        FileMap {
            inode: Some(Inode { size: 4 << 20, data_version, ..Inode::default() }),
            start: 0,
            end: u64::MAX,
            extents: vec![Extent {
                offset: 10,
                length: 3 * MIB - 100,
                stripe: 7,
                stripe_offset: 100,
            }],
            stripes: vec![Stripe {
                id: 7,
                length: 3 * MIB,
                chunk_bytes: 2 * MIB,
                chunks,
                ..Stripe::default()
            }],
        }
    }

    #[test]
    fn pieces_split_at_blocks_and_chunks_and_skip_holes() {
        let page = ExtentMap::default().add(file_map(1), Duration::ZERO).unwrap();
        let describe = |piece: &Piece| {
            (piece.file_offset, piece.span.index, piece.span.offset, piece.span.length)
        };
        assert_eq!(
            page.pieces(0..4 << 20).iter().map(describe).collect::<Vec<_>>(),
            [(10, 0, 100, MIB - 100), ((1 << 20) - 90, 0, MIB, MIB), ((2 << 20) - 90, 1, 0, MIB)]
        );
        assert_eq!(page.pieces(0..10), []);
    }

    #[test]
    fn a_newer_version_drops_the_pages_and_a_late_older_one_is_not_kept() {
        let mut map = ExtentMap::default();
        map.add(file_map(1), Duration::ZERO).unwrap();
        assert!(map.page(5).is_some());
        map.learn(&file_map(2).inode.unwrap());
        map.add(file_map(1), Duration::ZERO).unwrap();
        assert!(map.page(5).is_none());
        assert_eq!(map.inode().data_version, 2);
    }

    #[test]
    fn a_map_whose_extents_leave_their_stripes_is_refused() {
        let damages: [fn(&mut FileMap); 4] = [
            |map| map.stripes.clear(),
            |map| map.stripes[0].chunk_bytes = 0,
            |map| map.extents[0].stripe_offset += 1,
            |map| map.extents.push(map.extents[0]),
        ];
        for damage in damages {
            let mut map = file_map(1);
            damage(&mut map);
            assert!(ExtentMap::default().add(map, Duration::ZERO).is_err());
        }
    }
}
