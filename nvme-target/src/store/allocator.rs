//! Free space. A shard takes the lowest free run that holds it, so that a sparse file stays small;
//! if there is none, it takes the longest runs, so that free space is never unusable.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::extent::{Extent, Extents};
use super::shard::MAX_SHARD_BLOCKS;

const NONE: u64 = u64::MAX;

pub(super) struct Allocator {
    /// The start and length of each free run. No two touch.
    runs: BTreeMap<u64, u64>,
    /// The class and start of each. A class is a length; runs that hold any shard share the last.
    by_class: BTreeSet<(usize, u64)>,
    /// The lowest start in each class.
    lowest: Vec<u64>,
    free_blocks: u64,
}

fn class(blocks: u64) -> usize {
    usize::try_from(blocks).map_or(MAX_SHARD_BLOCKS, |blocks| blocks.min(MAX_SHARD_BLOCKS))
}

impl Allocator {
    /// The space that `used` leaves of `area`, unless those extents overlap or lie outside it.
    pub fn new(area: Range<u64>, mut used: Vec<Extent>) -> Option<Self> {
        let mut allocator = Self::full();
        used.sort_unstable();
        let mut at = area.start;
        for extent in used.into_iter().chain([Extent { start: area.end, blocks: 0 }]) {
            allocator.insert(at, extent.start.checked_sub(at)?);
            at = extent.end();
        }
        Some(allocator)
    }

    /// An allocator with nothing to give.
    pub fn full() -> Self {
        let lowest = vec![NONE; MAX_SHARD_BLOCKS + 1];
        Self { runs: BTreeMap::new(), by_class: BTreeSet::new(), lowest, free_blocks: 0 }
    }

    pub fn free_blocks(&self) -> u64 {
        self.free_blocks
    }

    /// Fails only if fewer than `blocks` are free.
    pub fn allocate(&mut self, blocks: u32) -> Option<Extents> {
        if u64::from(blocks) > self.free_blocks {
            return None;
        }
        let mut pieces = Vec::new();
        let mut left = blocks;
        let last = loop {
            let fitting = self.lowest[left as usize..].iter().copied().fold(NONE, u64::min);
            if fitting != NONE {
                break self.take(fitting, left);
            }
            let &(longest, _) = self.by_class.last().expect("enough blocks are free");
            let piece = self.take(self.lowest[longest], left);
            left -= piece.blocks;
            pieces.push(piece);
        };
        if pieces.is_empty() {
            return Some(Extents::Whole(last));
        }
        pieces.push(last);
        Some(Extents::Pieces(pieces.into()))
    }

    pub fn free(&mut self, extents: &Extents) {
        for extent in extents.as_slice() {
            let (mut start, mut end) = (extent.start, extent.end());
            if let Some((&before, &blocks)) = self.runs.range(..end).next_back() {
                assert!(before + blocks <= start, "{extent:?} was free already");
                if before + blocks == start {
                    start -= self.remove(before);
                }
            }
            if self.runs.contains_key(&end) {
                end += self.remove(end);
            }
            self.insert(start, end - start);
        }
    }

    /// Takes up to `most` blocks from the front of the run at `start`.
    fn take(&mut self, start: u64, most: u32) -> Extent {
        let run = self.remove(start);
        let extent = Extent { start, blocks: u32::try_from(run).map_or(most, |run| run.min(most)) };
        self.insert(extent.end(), run - u64::from(extent.blocks));
        extent
    }

    fn insert(&mut self, start: u64, blocks: u64) {
        if blocks > 0 {
            let class = class(blocks);
            self.runs.insert(start, blocks);
            self.by_class.insert((class, start));
            self.lowest[class] = self.lowest[class].min(start);
            self.free_blocks += blocks;
        }
    }

    fn remove(&mut self, start: u64) -> u64 {
        let blocks = self.runs.remove(&start).expect("a free run starts there");
        let class = class(blocks);
        self.by_class.remove(&(class, start));
        let next = self.by_class.range((class, 0)..(class + 1, 0)).next();
        self.lowest[class] = next.map_or(NONE, |&(_, start)| start);
        self.free_blocks -= blocks;
        blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_lowest_run_that_fits_and_fails_only_when_too_little_is_free() {
        const BLOCKS: usize = 6000;
        let mut random = fastrand::Rng::with_seed(1);
        let mut allocator = Allocator::new(0..BLOCKS as u64, Vec::new()).unwrap();
        let (mut used, mut held, mut scattered) = ([false; BLOCKS], Vec::new(), 0);
        let mark = |used: &mut [bool], extents: &Extents, to: bool| {
            for block in extents.as_slice().iter().flat_map(|run| run.start..run.end()) {
                assert_ne!(std::mem::replace(&mut used[usize::try_from(block).unwrap()], to), to);
            }
        };
        for _ in 0..4000 {
            if random.u8(..5) < 2 && !held.is_empty() {
                let extents = held.swap_remove(random.usize(..held.len()));
                allocator.free(&extents);
                mark(&mut used, &extents, false);
                continue;
            }
            let blocks = [1, 2, 9, 257, 1025, random.u32(1..=1025)][random.usize(..6)];
            let free = used.iter().filter(|used| !**used).count();
            let lowest = used.windows(blocks as usize).position(|run| !run.contains(&true));
            let Some(extents) = allocator.allocate(blocks) else {
                assert!(free < blocks as usize);
                continue;
            };
            match &extents {
                Extents::Whole(extent) => assert_eq!(usize::try_from(extent.start).ok(), lowest),
                Extents::Pieces(_) => {
                    assert_eq!(lowest, None);
                    scattered += 1;
                }
            }
            assert_eq!(extents.as_slice().iter().map(|run| run.blocks).sum::<u32>(), blocks);
            mark(&mut used, &extents, true);
            held.push(extents);
        }
        assert!(scattered > 10);
        held.iter().for_each(|extents| allocator.free(extents));
        assert_eq!(allocator.runs, BTreeMap::from([(0, BLOCKS as u64)]));
    }

    #[test]
    fn extents_that_overlap_or_lie_outside_the_area_are_refused() {
        let run = |start, blocks| Extent { start, blocks };
        assert_eq!(Allocator::new(10..20, vec![run(18, 2), run(10, 3)]).unwrap().free_blocks(), 5);
        for used in [vec![run(9, 2)], vec![run(19, 2)], vec![run(12, 3), run(14, 1)]] {
            assert!(Allocator::new(10..20, used).is_none());
        }
    }
}
