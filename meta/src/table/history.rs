//! The versions of tree records that snapshots preserve.
//!
//! Each is stored under its key and the epoch of its death, and is indexed by that epoch and the one of
//! its birth. So a snapshot finds its version of a record in one search, and what its deletion frees
//! lies together.

use std::collections::VecDeque;

use sluicefs_raft::{Error, Result, Rows};

use super::{Key, Record, TREE_SPACE, Writer, decode, encode};

const HISTORY_SPACE: u8 = b'h';
const DEATHS_SPACE: u8 = b'H';
/// A zero, and the epoch of death.
const SUFFIX_BYTES: usize = 9;
const MAX_PAGE_ROWS: usize = 1024;

type Row = (Vec<u8>, Vec<u8>);

/// The epochs whose snapshots show a version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Life {
    pub born: u64,
    /// `None` for the version that is live.
    pub died: Option<u64>,
}

impl Life {
    pub fn includes(self, epoch: u64) -> bool {
        self.born <= epoch && self.died.is_none_or(|died| epoch < died)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.includes(other.born) || other.includes(self.born)
    }
}

/// Names hold no zero, so the versions of one key stay together, and keys keep their order.
fn versions_of(key: &[u8]) -> Key<()> {
    Key::new(HISTORY_SPACE).bytes(key).tag(0)
}

fn deaths(died: u64) -> Key<()> {
    Key::new(DEATHS_SPACE).number(died)
}

fn number_at(key: &[u8], at: usize) -> Result<u64> {
    let bytes = key.get(at..).and_then(<[u8]>::first_chunk).copied();
    bytes.map(u64::from_be_bytes).ok_or_else(|| Error::Corrupt(format!("key {key:02x?} is short")))
}

/// A row of either kind, as a version of a tree record.
struct Version {
    key: Vec<u8>,
    value: Vec<u8>,
    life: Life,
}

impl Version {
    fn of((mut key, value): Row) -> Result<Self> {
        let (born, mut died) = (decode::<()>(&key, &value)?.born, None);
        if key[0] == HISTORY_SPACE {
            let end = key.len().saturating_sub(SUFFIX_BYTES).max(1);
            died = Some(number_at(&key, end + 1)?);
            key = key[1..end].to_vec();
        }
        Ok(Self { key, value, life: Life { born, died } })
    }
}

/// Up to `limit` versions of a key that were still there in `epoch`, oldest first.
fn versions(rows: &dyn Rows, key: &[u8], epoch: u64, limit: usize) -> Result<Vec<Version>> {
    let span = versions_of(key).from(epoch.saturating_add(1));
    let mut found = rows.scan(&span.from.bytes, &span.to, limit)?;
    if found.len() < limit {
        found.extend(rows.get(key)?.map(|value| (key.to_vec(), value)));
    }
    let mut found = found.into_iter().map(Version::of).collect::<Result<Vec<_>>>()?;
    // A name that is asked for may hold a zero, and so reach into a shorter one's versions.
    found.retain(|it| it.key == key);
    Ok(found)
}

/// A record as it was in that epoch.
pub fn version_at<V: Record>(
    rows: &dyn Rows,
    key: &Key<V>,
    epoch: u64,
) -> Result<Option<(Life, V)>> {
    Ok(versions_during(rows, key, Life { born: epoch, died: Some(epoch + 1) })?.pop())
}

/// All its versions that there have been in those epochs.
pub fn versions_during<V: Record>(
    rows: &dyn Rows,
    key: &Key<V>,
    life: Life,
) -> Result<Vec<(Life, V)>> {
    let most = life.died.and_then(|died| (died - life.born).try_into().ok()).unwrap_or(usize::MAX);
    let found = versions(rows, &key.bytes, life.born, most)?.into_iter();
    let decoded = |it: Version| Ok((it.life, decode(&it.key, &it.value)?.record));
    found.filter(|it| it.life.overlaps(life)).map(decoded).collect()
}

/// The rows as a snapshot shows them. Those outside the tree are as they are now.
pub struct Past<'a> {
    pub rows: &'a dyn Rows,
    pub epoch: u64,
}

/// Reads a range a page at a time, since how much of it a snapshot hides is not known beforehand.
struct Cursor<'a> {
    rows: &'a dyn Rows,
    /// `None` once the last page has been read.
    from: Option<Vec<u8>>,
    to: Vec<u8>,
    page_rows: usize,
    page: VecDeque<Version>,
}

impl<'a> Cursor<'a> {
    fn new(rows: &'a dyn Rows, [from, to]: [Vec<u8>; 2], limit: usize) -> Self {
        Self {
            rows,
            from: Some(from),
            to,
            page_rows: limit.clamp(1, MAX_PAGE_ROWS),
            page: VecDeque::new(),
        }
    }

    fn next_key(&mut self) -> Result<Option<&[u8]>> {
        if let Some(from) = self.from.take_if(|_| self.page.is_empty()) {
            let found = self.rows.scan(&from, &self.to, self.page_rows)?;
            self.from = found.get(self.page_rows - 1).map(|(last, _)| [last, &[0][..]].concat());
            self.page = found.into_iter().map(Version::of).collect::<Result<_>>()?;
            self.page_rows = MAX_PAGE_ROWS.min(self.page_rows * 2);
        }
        Ok(self.page.front().map(|version| &version.key[..]))
    }
}

impl Rows for Past<'_> {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.rows.get(key)? {
            live if key[0] != TREE_SPACE => Ok(live),
            Some(live) if decode::<()>(key, &live)?.born <= self.epoch => Ok(Some(live)),
            _ => {
                let first = versions(self.rows, key, self.epoch, 1)?.pop();
                Ok(first.filter(|it| it.life.includes(self.epoch)).map(|it| it.value))
            }
        }
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<Row>> {
        if from[0] != TREE_SPACE {
            return self.rows.scan(from, to, limit);
        }
        let mut live = Cursor::new(self.rows, [from, to].map(<[u8]>::to_vec), limit);
        let mut old =
            Cursor::new(self.rows, [from, to].map(|it| [&[HISTORY_SPACE], it].concat()), limit);
        let mut found = Vec::new();
        while found.len() < limit {
            let is_live_next = match (live.next_key()?, old.next_key()?) {
                (Some(live), Some(old)) => live < old,
                (live, _) => live.is_some(),
            };
            let cursor = if is_live_next { &mut live } else { &mut old };
            let Some(Version { key, value, life }) = cursor.page.pop_front() else { break };
            found.extend((life.includes(self.epoch) && *key >= *from).then_some((key, value)));
        }
        Ok(found)
    }
}

/// A version in history.
pub struct Preserved {
    key: Vec<u8>,
    pub born: u64,
    pub died: u64,
}

impl Preserved {
    fn life(&self) -> Life {
        Life { born: self.born, died: Some(self.died) }
    }

    /// The inode that it is a record of.
    pub fn inode(&self) -> Result<u64> {
        number_at(&self.key, 1)
    }

    /// `None` unless its key starts with `prefix`.
    pub fn read_as<V: Record>(&self, rows: &dyn Rows, prefix: &Key<V>) -> Result<Option<V>> {
        if !self.key.starts_with(&prefix.bytes) {
            return Ok(None);
        }
        let key = versions_of(&self.key).number(self.died);
        let value = rows.get(&key.bytes)?.ok_or_else(|| super::gone(&key))?;
        Ok(Some(decode(&key.bytes, &value)?.record))
    }
}

/// Those from these epochs on, in the order of their deaths and then of their births.
pub fn preserved(
    rows: &dyn Rows,
    (died, born): (u64, u64),
    limit: usize,
) -> Result<Vec<Preserved>> {
    let found = rows.scan(&deaths(died).number(born).bytes, &[DEATHS_SPACE + 1], limit)?;
    let parse = |(key, _): Row| {
        Ok(Preserved {
            died: number_at(&key, 1)?,
            born: number_at(&key, 9)?,
            key: key[17..].to_vec(),
        })
    };
    found.into_iter().map(parse).collect()
}

/// Whether each version is in the index, and nothing else is. It reads them all.
pub fn is_indexed(rows: &dyn Rows) -> Result<bool> {
    let mut stored = Vec::new();
    for row in rows.scan(&[HISTORY_SPACE], &[HISTORY_SPACE + 1], usize::MAX)? {
        let Version { key, life, .. } = Version::of(row)?;
        stored.push((life.died, life.born, key));
    }
    stored.sort();
    let indexed = preserved(rows, (0, 0), usize::MAX)?.into_iter();
    Ok(indexed.map(|it| (Some(it.died), it.born, it.key)).eq(stored))
}

impl Writer<'_> {
    /// Replaces or removes one version, and preserves nothing. To its readers it must mean what it did.
    pub fn amend<V: Record>(&mut self, key: &Key<V>, life: Life, record: Option<&V>) -> Result<()> {
        self.store(&key.bytes, life, record.map(|it| encode(life.born, it)).as_deref())
    }

    pub fn discard(&mut self, version: &Preserved) -> Result<()> {
        self.store(&version.key, version.life(), None)
    }

    pub(super) fn store(&mut self, key: &[u8], life: Life, value: Option<&[u8]>) -> Result<()> {
        let mut set = |key: &[u8], value| match value {
            Some(value) => self.rows.put(key, value),
            None => self.rows.delete(key),
        };
        let Some(died) = life.died else { return set(key, value) };
        set(&versions_of(key).number(died).bytes, value)?;
        set(&deaths(died).number(life.born).bytes(key).bytes, value.map(|_| &[][..]))
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::Pointer;

    use super::*;
    use crate::table::tests::MemoryRows;

    #[test]
    fn every_epoch_reads_as_it_was_with_keys_that_start_alike() {
        let names: [&[u8]; 6] = [b"a", b"a\x01", b"aa", b"ab", b"a\xff", b"b"];
        let key = |name| Key::<Pointer>::new(TREE_SPACE).bytes(name);
        for seed in 0..20 {
            let (mut rng, mut rows) = (fastrand::Rng::with_seed(seed), MemoryRows::default());
            let mut frozen = Vec::new();
            for epoch in 1..12 {
                let mut writer = Writer::new(&mut rows, epoch, epoch - 1);
                for id in 0..rng.u64(..6) {
                    let key = key(rng.choice(names).unwrap());
                    if rng.bool() {
                        writer.put(&key, &Pointer { id })
                    } else {
                        writer.delete(&key)
                    }
                    .unwrap();
                }
                frozen.push((epoch, rows.clone()));
            }
            assert!(is_indexed(&rows).unwrap());
            for (epoch, then) in frozen {
                let past = Past { rows: &rows, epoch };
                for from in names
                    .map(key)
                    .iter()
                    .flat_map(|it| [it.bytes.clone(), [&it.bytes[..], &[0]].concat()])
                {
                    assert_eq!(past.get(&from).unwrap(), then.get(&from).unwrap());
                    for (to, limit) in [(&b"iab"[..], 9), (b"j", 1), (b"j", 2), (b"j", usize::MAX)]
                    {
                        assert_eq!(
                            past.scan(&from, to, limit).unwrap(),
                            then.scan(&from, to, limit).unwrap()
                        );
                    }
                }
            }
        }
    }

    #[test]
    fn only_the_first_change_after_a_snapshot_copies_a_tree_record_to_history() {
        let mut rows = MemoryRows::default();
        let keys = [Key::new(TREE_SPACE).number(1), Key::new(b's').number(1)];
        for (epoch, snapshot_epoch, id) in [(1, 0, 10), (1, 0, 11), (2, 1, 12), (2, 1, 13)] {
            for key in &keys {
                Writer::new(&mut rows, epoch, snapshot_epoch).put(key, &Pointer { id }).unwrap();
            }
        }
        Writer::new(&mut rows, 3, 2).delete(&keys[0]).unwrap();
        let kept = |key: &Key<Pointer>| {
            let all = versions_during(&rows, key, Life { born: 0, died: None }).unwrap();
            Vec::from_iter(all.into_iter().map(|(life, record)| (life.died, record.id)))
        };
        assert_eq!(
            keys.each_ref().map(kept),
            [vec![(Some(2), 11), (Some(3), 13)], vec![(None, 13)]]
        );
    }
}
