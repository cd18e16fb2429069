//! The addresses by which drives know our memory.
//!
//! They can't be our own addresses: some IOMMUs have only 39 bits, and all reserve some ranges.

use std::collections::BTreeMap;
use std::ops::Range;

use super::HUGE_PAGE_BYTES;

const HUGE: u64 = HUGE_PAGE_BYTES as u64;

/// The free ranges: each one's end, by its start.
pub(super) struct IovaSpace(BTreeMap<u64, u64>);

impl IovaSpace {
    /// The lowest addresses stay unmapped, so that a null pointer in a command faults.
    pub fn new() -> Self {
        Self([(HUGE, 1 << 63)].into())
    }

    /// Gives up every free address outside `usable`.
    pub fn restrict(&mut self, usable: &[Range<u64>]) {
        let overlaps = |(&start, &end): (&u64, &u64)| {
            usable.iter().map(move |range| (start.max(range.start), end.min(range.end)))
        };
        self.0 = self.0.iter().flat_map(overlaps).filter(|(start, end)| start < end).collect();
    }

    /// Room for a huge page is aligned to one, so that the IOMMU can map it with one entry.
    pub fn take(&mut self, bytes: u64) -> Option<u64> {
        let alignment = if bytes >= HUGE { HUGE } else { sluicefs_fabric::PAGE_BYTES as u64 };
        let mut places =
            self.0.iter().map(|(&start, &end)| (start, start.next_multiple_of(alignment), end));
        let (start, taken, end) = places.find(|&(_, taken, end)| taken + bytes <= end)?;
        self.0.remove(&start);
        let rests = [(start, taken), (taken + bytes, end)];
        self.0.extend(rests.into_iter().filter(|(start, end)| start < end));
        Some(taken)
    }

    pub fn give_back(&mut self, start: u64, bytes: u64) {
        let end = self.0.remove(&(start + bytes)).unwrap_or(start + bytes);
        let before = self.0.range(..start).next_back().filter(|&(_, &end)| end == start);
        self.0.insert(before.map_or(start, |(&start, _)| start), end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_taken_is_usable_aligned_and_apart_and_all_of_it_comes_back() {
        let usable = [0..0x0ee0_0000, 0x0ef0_0000..0x2000_0000];
        let (mut space, mut rng) = (IovaSpace::new(), fastrand::Rng::with_seed(1));
        space.restrict(&usable);
        let (whole, mut held, mut refusals) = (space.0.clone(), Vec::<Range<u64>>::new(), 0);
        for _ in 0..3000 {
            if !held.is_empty() && rng.u8(..3) == 0 {
                let range = held.swap_remove(rng.usize(..held.len()));
                space.give_back(range.start, range.end - range.start);
                continue;
            }
            let bytes = rng.u64(1..1024) * 4096;
            let Some(start) = space.take(bytes) else {
                refusals += 1;
                continue;
            };
            let end = start + bytes;
            assert!(start > 0 && start % (if bytes >= HUGE { HUGE } else { 4096 }) == 0);
            assert!(usable.iter().any(|range| range.start <= start && end <= range.end));
            assert!(held.iter().all(|other| other.end <= start || end <= other.start));
            held.push(start..end);
        }
        held.into_iter().for_each(|range| space.give_back(range.start, range.end - range.start));
        assert!(refusals > 0 && space.0 == whole);
    }
}
