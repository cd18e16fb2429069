//! What recent searches have proved about one table, whose rows never change.
//!
//! A command mostly writes rows that it has just read, and adds rows next to those that it added
//! last. Each write needs the row that it replaces, and finds it here without another search.
//! Nothing is allocated for a row, since that costs about as much as the search that it saves.

use std::collections::HashMap;
use std::hash::BuildHasher;

/// Several times what the largest pack reads before it writes.
const MAX_BYTES: usize = 2 << 20;
const MAX_ROWS: usize = 14_000;
/// Copying a longer one costs more than searching for it.
const MAX_KEPT_ROW_BYTES: usize = 4096;
/// Few, since each is compared with the keys that are asked for.
const GAPS: usize = 8;

/// A value and its checksum.
type Row<'a> = (&'a [u8], u64);

/// A range of keys that holds no row. It is empty until it has been set.
#[derive(Default)]
struct Gap {
    from: Vec<u8>,
    to: Vec<u8>,
    is_endless: bool,
}

/// Where a row's key and value are in `Proofs::bytes`.
struct Place {
    key: usize,
    value: usize,
    end: usize,
    checksum: u64,
}

#[derive(Default)]
pub(super) struct Proofs {
    /// By the key's hash.
    rows: HashMap<u64, Place>,
    bytes: Vec<u8>,
    /// The most recently used comes first.
    gaps: [Gap; GAPS],
}

impl Proofs {
    /// Notes a search for `from`, which ended between these rows. Both must have been verified.
    pub fn add(&mut self, from: &[u8], previous: Option<&[u8]>, next: Option<(&[u8], Row)>) {
        if next.is_none_or(|(key, _)| key != from) {
            self.add_gap(previous, next.map(|(key, _)| key));
        }
        if let Some((key, row)) = next {
            self.add_row(key, row);
        }
    }

    fn add_gap(&mut self, previous: Option<&[u8]>, next: Option<&[u8]>) {
        self.gaps.rotate_right(1);
        let gap = &mut self.gaps[0];
        previous.unwrap_or_default().clone_into(&mut gap.from);
        gap.from.extend(previous.map(|_| 0));
        next.unwrap_or_default().clone_into(&mut gap.to);
        gap.is_endless = next.is_none();
    }

    fn add_row(&mut self, key: &[u8], (value, checksum): Row) {
        let length = key.len() + value.len();
        if length > MAX_KEPT_ROW_BYTES {
            return;
        }
        if self.bytes.len() + length > MAX_BYTES || self.rows.len() == MAX_ROWS {
            self.rows.clear();
            self.bytes.clear();
        }
        let start = self.bytes.len();
        self.bytes.extend_from_slice(key);
        self.bytes.extend_from_slice(value);
        let place = Place { key: start, value: start + key.len(), end: self.bytes.len(), checksum };
        self.rows.insert(self.rows.hasher().hash_one(key), place);
    }

    /// `None` if nothing is known of the key, and `Some(None)` if it has no row.
    pub fn get(&mut self, key: &[u8]) -> Option<Option<Row<'_>>> {
        match self.rows.get(&self.rows.hasher().hash_one(key)) {
            Some(place) if self.bytes[place.key..place.value] == *key => {
                Some(Some((&self.bytes[place.value..place.end], place.checksum)))
            }
            _ => use_gap(&mut self.gaps, key, |end| key < end).then_some(None),
        }
    }

    /// Whether `from..to` is known to hold no row.
    pub fn is_empty(&mut self, from: &[u8], to: &[u8]) -> bool {
        use_gap(&mut self.gaps, from, |end| to <= end)
    }
}

/// Whether a gap runs from `from` to an end that is far enough. That one moves to the front.
fn use_gap(gaps: &mut [Gap], from: &[u8], is_far_enough: impl Fn(&[u8]) -> bool) -> bool {
    let fits = |gap: &Gap| *gap.from <= *from && (gap.is_endless || is_far_enough(&gap.to));
    gaps.iter().position(fits).map(|at| gaps[..=at].rotate_right(1)).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_holds_neither_of_its_neighbours() {
        let mut proofs = Proofs::default();
        proofs.add(b"c", Some(b"b"), Some((b"d", (b"value", 7))));
        assert_eq!(proofs.get(b"b"), None);
        assert_eq!(proofs.get(b"b\0"), Some(None));
        assert_eq!(proofs.get(b"d"), Some(Some((&b"value"[..], 7))));
        assert_eq!(proofs.get(b"d\0"), None);
        assert!(proofs.is_empty(b"b\0", b"d"));
        assert!(!proofs.is_empty(b"b", b"d"));
        assert!(!proofs.is_empty(b"c", b"d\0"));
    }

    #[test]
    fn memory_is_bounded_and_a_gap_in_use_stays() {
        let mut proofs = Proofs::default();
        proofs.add(b"long", None, Some((b"long", (&[0; MAX_KEPT_ROW_BYTES], 0))));
        assert_eq!(proofs.get(b"long"), None);
        proofs.add(b"z", Some(b"y"), None);
        for number in (0..120_000_u32).step_by(3) {
            let [previous, from, next] = [0, 1, 2].map(|step| (number + step).to_be_bytes());
            proofs.add(&from, Some(&previous), Some((&next, (&vec![0; number as usize / 200], 0))));
            assert_eq!(proofs.get(b"zz"), Some(None));
            assert!(proofs.rows.len() <= MAX_ROWS && proofs.bytes.len() <= MAX_BYTES);
        }
    }
}
