//! What a client knows of a file's committed extents. It loads by range, and never goes back.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::{Extent, FileMap, Inode, Stripe};

use super::ranges::Sought;
use crate::error::{Result, malformed};
use crate::stripe::{BLOCK_BYTES, Span};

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
    /// The client's count of detours when the pages were last checked against it.
    detours: Option<u64>,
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

    /// Repair and compaction move bytes without changing a file's version.
    pub fn forget_pages(&mut self) {
        self.pages.clear();
    }

    /// Does so if any of the client's reads has made a detour since the last call.
    pub fn note_detours(&mut self, count: u64) {
        if self.detours.replace(count).unwrap_or(0) != count {
            self.forget_pages();
        }
    }

    /// Whether it has the first page of that version.
    pub fn has_page_of(&self, inode: &Inode) -> bool {
        inode.data_version == self.inode.data_version && self.pages.contains_key(&0)
    }

    pub fn page(&self, offset: u64) -> Option<Arc<Page>> {
        let (_, page) = self.pages.range(..=offset).next_back()?;
        page.range.contains(&offset).then(|| Arc::clone(page))
    }
}

impl Page {
    fn is_sound(&self) -> bool {
        let holds = |stripe: &Stripe, extent: &Extent| {
            extent.stripe_offset.checked_add(extent.length).is_some_and(|end| end <= stripe.length)
        };
        let placed = |extent: &Extent| {
            self.stripes.get(&extent.stripe).is_some_and(|stripe| holds(stripe, extent))
        };
        !self.range.is_empty()
            && self.stripes.values().all(Stripe::is_sound)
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
            let Some(part) = extent.clip(range.start, range.end) else { break };
            let stripe = &self.stripes[&extent.stripe];
            let is_dense = extent.length >= stripe.length.min(BLOCK_BYTES) / 4;
            let mut file_offset = part.offset;
            for (span, block) in Span::cut(stripe, part.stripe_offset, part.length) {
                pieces.push(Piece { file_offset, span, block, is_dense });
                file_offset += u64::from(span.length);
            }
        }
        pieces
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::{Chunk, Form, Protection};

    use super::*;

    const MIB: u32 = 1 << 20;

    /// A 10-byte hole, then all but the first 100 bytes of a stripe of 3 MiB in 2 MiB chunks.
    fn file_map(data_version: u64) -> FileMap {
        let chunks = vec![Chunk { stored_on: 1, ..Chunk::default() }; 2];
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
                protection: Some(Protection::copies(1)),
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
    fn pieces_of_a_coded_chunk_end_with_its_slices() {
        let mut map = file_map(1);
        map.stripes[0].protection = Some(Protection::code(3, 1));
        map.stripes[0].chunks[1] = Chunk { set: 0, stored_on: 0b1111, form: Form::Coded.into() };
        let page = ExtentMap::default().add(map, Duration::ZERO).unwrap();
        let describe = |it: &Piece| (it.span.slice_place(), it.span.shard_offset(), it.span.length);
        assert_eq!(
            page.pieces(2 << 20..4 << 20).iter().map(describe).collect::<Vec<_>>(),
            [(Some(0), 90, 349_478), (Some(1), 0, 349_568), (Some(2), 0, 349_440)]
        );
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
