//! Where things lie on a device, and the sizes that keep its journal from ever filling.

use std::ops::Range;

use super::page::PAGE_RECORDS;

/// The two copies of the superblock.
pub(crate) const SUPERBLOCK_BLOCKS: [u64; 2] = [0, 31];

const JOURNAL_BLOCK: u64 = 32;

/// A record has 38 bits for a block number: 1 PiB.
pub(super) const MAX_BLOCKS: u64 = 1 << 38;

/// Below this length a journal is replayed in a few milliseconds, and needs no checkpoint.
const SHORT_JOURNAL_PAGES: u64 = 1024;

/// The sizes that a store was formatted with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Geometry {
    /// The blocks of the device that the store uses.
    pub blocks: u64,
    /// The length of each of the two copies of the journal's ring.
    pub journal_pages: u64,
    /// The most records that the whole index may take to write out.
    pub index_records: u64,
    /// The most records of puts and deletes in one commit, and so the most for one shard.
    pub commit_records: u32,
    /// The least records of the index that each commit copies while a checkpoint runs.
    pub sweep_records: u32,
}

impl Geometry {
    /// The usual geometry: the index has room for a record a block up to a million, and for one
    /// every 128 KiB on devices where that is more.
    pub fn for_device(blocks: u64) -> Self {
        let blocks = blocks.min(MAX_BLOCKS);
        Self::new(blocks, blocks.min(1 << 20).max(blocks / 32), 504, 4032)
    }

    pub fn new(blocks: u64, index_records: u64, commit_records: u32, sweep_records: u32) -> Self {
        let unsized_ring =
            Self { blocks, journal_pages: 0, index_records, commit_records, sweep_records };
        Self { journal_pages: unsized_ring.least_journal_pages(), ..unsized_ring }
    }

    /// Whether the numbers, which came from a device, fit together.
    pub fn is_sound(&self) -> bool {
        self.blocks <= MAX_BLOCKS
            && self.index_records <= self.blocks
            && self.journal_pages <= self.blocks
            && (1..self.sweep_records).contains(&self.commit_records)
            && self.sweep_records <= 1 << 14
            && self.journal_pages >= self.least_journal_pages()
            && !self.data().is_empty()
    }

    /// The most pages in one commit: its own records, its share of a checkpoint, and the shard
    /// that the share ends in.
    pub fn commit_pages(&self) -> usize {
        (2 * self.commit_records as usize + self.sweep_records as usize).div_ceil(PAGE_RECORDS)
    }

    /// The most pages written while one checkpoint runs. Each commit copies `sweep_records` and
    /// may add `commit_records` to what is still to be copied.
    fn checkpoint_pages(&self) -> u64 {
        let progress = u64::from(self.sweep_records - self.commit_records);
        (self.index_records / progress + 2) * self.commit_pages() as u64
    }

    /// The last checkpoint, the next, and some way between them.
    fn least_journal_pages(&self) -> u64 {
        self.checkpoint_pages() * 5 / 2 + 4 * self.commit_pages() as u64
    }

    /// The length at which the journal of an index of `records` is due for a checkpoint: when most
    /// of it is history, or at the latest while the longest checkpoint still fits in the ring.
    pub fn checkpoint_due_pages(&self, records: u64) -> u64 {
        let latest = self.journal_pages - self.checkpoint_pages() - 2 * self.commit_pages() as u64;
        (3 * records / PAGE_RECORDS as u64).max(SHORT_JOURNAL_PAGES).min(latest)
    }

    /// The block that holds `copy` (0 or 1) of the page with number `sequence`.
    pub fn journal_block(&self, copy: usize, sequence: u64) -> u64 {
        JOURNAL_BLOCK + copy as u64 * self.journal_pages + sequence % self.journal_pages
    }

    /// How many of `pages` from `sequence` on lie before the end of the ring.
    pub fn pages_before_wrap(&self, sequence: u64, pages: usize) -> usize {
        let left = self.journal_pages - sequence % self.journal_pages;
        usize::try_from(left).map_or(pages, |left| left.min(pages))
    }

    /// The blocks, and the records of the index, that only volumes' labels may take. There is room
    /// for two pairs of the longest: that of a volume that filled the device, and one being changed.
    /// A store that is smaller than any device keeps none.
    pub fn label_room(&self) -> u64 {
        if self.index_records < 4096 { 0 } else { 64 }
    }

    /// The blocks that hold shards.
    pub fn data(&self) -> Range<u64> {
        JOURNAL_BLOCK + 2 * self.journal_pages..self.blocks
    }
}
