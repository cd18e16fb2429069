//! Typed records on a group's rows, and the one function that changes them.
//!
//! A row's value is the epoch of the record's birth, as a varint, and then the record as protobuf.

pub mod history;

use std::marker::PhantomData;
use std::ops::Range;

use prost::Message;
use prost::encoding::{decode_varint, encode_varint};
use sluicefs_raft::{Error, Result, Rows, RowsMut};

use self::history::Life;

/// The first byte of the keys that snapshots preserve.
pub const TREE_SPACE: u8 = b'i';

pub trait Record: Message + Default {}
impl<T: Message + Default> Record for T {}

/// The key of a `V`, or the start of one. Numbers are big-endian, so keys sort as their parts do.
pub struct Key<V> {
    bytes: Vec<u8>,
    record: PhantomData<V>,
}

/// A range of keys of `V`s.
pub struct Span<V> {
    from: Key<V>,
    to: Vec<u8>,
}

pub struct Stored<V> {
    pub born: u64,
    pub record: V,
}

impl<V> Key<V> {
    pub fn new(space: u8) -> Self {
        Self { bytes: Vec::with_capacity(40), record: PhantomData }.tag(space)
    }

    pub fn tag(self, tag: u8) -> Self {
        self.bytes(&[tag])
    }

    pub fn number(self, number: u64) -> Self {
        self.bytes(&number.to_be_bytes())
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    /// Every key that starts with this one.
    pub fn all(self) -> Span<V> {
        let mut to = self.bytes.clone();
        while to.pop_if(|byte| *byte == u8::MAX).is_some() {}
        *to.last_mut().expect("a key starts with an ASCII space byte") += 1;
        Span { from: self, to }
    }

    /// The keys that go on from this one with a number of at least `first`.
    pub fn from(self, first: u64) -> Span<V> {
        let Span { from, to } = self.all();
        Span { from: from.number(first), to }
    }

    /// The keys that go on from this one with something that sorts after `bytes`.
    pub fn after(self, bytes: &[u8]) -> Span<V> {
        let Span { from, to } = self.all();
        Span { from: from.bytes(bytes).tag(0), to }
    }

    /// The keys that go on from this one with a number below `end`.
    pub fn below(self, end: u64) -> Span<V> {
        Span { to: [&self.bytes[..], &end.to_be_bytes()].concat(), from: self }
    }

    /// The keys that go on from this one with a number in the range.
    pub fn within(self, numbers: Range<u64>) -> Span<V> {
        let Span { from, to } = self.below(numbers.end);
        Span { from: from.number(numbers.start), to }
    }
}

fn encode<V: Record>(born: u64, record: &V) -> Vec<u8> {
    let mut value = Vec::with_capacity(10 + record.encoded_len());
    encode_varint(born, &mut value);
    record.encode(&mut value).expect("a Vec grows as needed");
    value
}

fn decode<V: Record>(key: &[u8], mut value: &[u8]) -> Result<Stored<V>> {
    decode_varint(&mut value)
        .and_then(|born| Ok(Stored { born, record: V::decode(value)? }))
        .map_err(|error| Error::Corrupt(format!("record {key:02x?} is unreadable: {error}")))
}

fn gone<V>(key: &Key<V>) -> Error {
    Error::Corrupt(format!("record {:02x?} is gone", key.bytes))
}

/// Typed reads.
pub trait Table: Rows {
    fn read<V: Record>(&self, key: &Key<V>) -> Result<Option<V>> {
        self.get(&key.bytes)?.map(|value| Ok(decode(&key.bytes, &value)?.record)).transpose()
    }

    /// Reads a record that another one refers to.
    fn read_linked<V: Record>(&self, key: &Key<V>) -> Result<V> {
        self.read(key)?.ok_or_else(|| gone(key))
    }

    /// The same, and in the same search those of the next `rows` records that are in `span`.
    fn read_linked_with<V: Record, W: Record>(
        &self,
        key: &Key<V>,
        span: &Span<W>,
        rows: usize,
    ) -> Result<(V, Vec<W>)> {
        let found = self.scan(&key.bytes, &span.to, rows + 1)?;
        let first = found.first().filter(|(first, _)| *first == key.bytes);
        let (_, value) = first.ok_or_else(|| gone(key))?;
        let others = found.iter().filter(|(key, _)| *key >= span.from.bytes);
        let others = others.map(|(key, value)| Ok(decode(key, value)?.record));
        Ok((decode(&key.bytes, value)?.record, others.collect::<Result<_>>()?))
    }

    fn list_stored<V: Record>(&self, span: &Span<V>, limit: usize) -> Result<Vec<Stored<V>>> {
        let rows = self.scan(&span.from.bytes, &span.to, limit)?;
        rows.iter().map(|(key, value)| decode(key, value)).collect()
    }

    fn list<V: Record>(&self, span: &Span<V>, limit: usize) -> Result<Vec<V>> {
        Ok(self.list_stored(span, limit)?.into_iter().map(|stored| stored.record).collect())
    }

    /// What follows `prefix` in the keys that sort after `prefix` and then `after`.
    fn list_tails<V>(&self, prefix: Key<V>, after: &[u8], limit: usize) -> Result<Vec<Vec<u8>>> {
        let (length, span) = (prefix.bytes.len(), prefix.after(after));
        let rows = self.scan(&span.from.bytes, &span.to, limit)?;
        Ok(rows.into_iter().map(|(key, _)| key[length..].to_vec()).collect())
    }

    fn any<V>(&self, span: &Span<V>) -> Result<bool> {
        Ok(!self.scan(&span.from.bytes, &span.to, 1)?.is_empty())
    }
}

impl<R: Rows + ?Sized> Table for R {}

/// Changes records, preserving those that a snapshot can see.
pub struct Writer<'a> {
    rows: &'a mut dyn RowsMut,
    epoch: u64,
    snapshot_epoch: u64,
}

impl<'a> Writer<'a> {
    /// Epochs start at one. `snapshot_epoch` is that of the newest snapshot, or zero.
    pub fn new(rows: &'a mut dyn RowsMut, epoch: u64, snapshot_epoch: u64) -> Self {
        Self { rows, epoch, snapshot_epoch }
    }

    pub fn rows(&self) -> &dyn Rows {
        self.rows
    }

    /// As in [`new`](Self::new).
    pub fn set_epochs(&mut self, epoch: u64, snapshot_epoch: u64) {
        (self.epoch, self.snapshot_epoch) = (epoch, snapshot_epoch);
    }

    /// Whether a tree record of that birth goes to history when it changes.
    pub fn preserves(&self, born: u64) -> bool {
        born <= self.snapshot_epoch
    }

    pub fn put<V: Record>(&mut self, key: &Key<V>, record: &V) -> Result<()> {
        self.change(&key.bytes, Some(&encode(self.epoch, record)))
    }

    pub fn delete<V>(&mut self, key: &Key<V>) -> Result<()> {
        self.change(&key.bytes, None)
    }

    pub fn delete_all<V>(&mut self, span: &Span<V>) -> Result<()> {
        let rows = self.rows.scan(&span.from.bytes, &span.to, usize::MAX)?;
        rows.iter().try_for_each(|(key, _)| self.change(key, None))
    }

    fn change(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        if key[0] == TREE_SPACE
            && self.snapshot_epoch > 0
            && let Some(old) = self.rows.get(key)?
            && let born = decode::<()>(key, &old)?.born
            && self.preserves(born)
        {
            self.store(key, Life { born, died: Some(self.snapshot_epoch + 1) }, Some(&old))?;
        }
        match value {
            Some(value) => self.rows.put(key, value),
            None => self.rows.delete(key),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use std::collections::BTreeMap;

    use sluicefs_proto::message::Pointer;
    use sluicefs_raft::MAX_ROW_BYTES;

    use super::*;

    #[derive(Clone, Debug, Default, PartialEq)]
    pub struct MemoryRows(pub BTreeMap<Vec<u8>, Vec<u8>>);

    impl Rows for MemoryRows {
        fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
            Ok(self.0.get(key).cloned())
        }

        fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
            let rows = self.0.range(from.to_vec()..).take_while(|(key, _)| key.as_slice() < to);
            Ok(rows.take(limit).map(|(key, value)| (key.clone(), value.clone())).collect())
        }
    }

    impl RowsMut for MemoryRows {
        fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
            assert!(key.len() + value.len() <= MAX_ROW_BYTES, "a replica would stop at this row");
            self.0.insert(key.to_vec(), value.to_vec());
            Ok(())
        }

        fn delete(&mut self, key: &[u8]) -> Result<()> {
            self.0.remove(key);
            Ok(())
        }
    }

    fn ids(rows: &MemoryRows, span: &Span<Pointer>) -> Vec<u64> {
        rows.list(span, 100).unwrap().iter().map(|pointer| pointer.id).collect()
    }

    #[test]
    fn spans_stop_at_their_prefix_even_after_ff_bytes() {
        let mut rows = MemoryRows::default();
        let under = |owner| Key::<Pointer>::new(b'x').number(owner);
        for (id, (owner, n)) in (0..).zip([(0xfe, 9), (0xff, 1), (0xff, u64::MAX), (0x100, 0)]) {
            Writer::new(&mut rows, 1, 0).put(&under(owner).number(n), &Pointer { id }).unwrap();
        }
        assert_eq!(ids(&rows, &under(0xff).all()), [1, 2]);
        assert_eq!(ids(&rows, &under(0xff).from(2)), [2]);
        assert_eq!(ids(&rows, &under(0xff).below(2)), [1]);
    }
}
