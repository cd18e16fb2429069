//! The state file: a redb database with the rows, and a header that says which entry they reflect.

use std::ops::{Bound, ControlFlow};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crc_fast::{CrcAlgorithm, Digest};
use redb::{
    Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction,
};

use crate::members::Roster;
use crate::{Error, Result, frame};

/// Each value is followed by its row's [`checksum`], little-endian.
const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");
const HEADER: TableDefinition<(), &[u8]> = TableDefinition::new("header");

/// Describes a set of rows.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Header {
    #[prost(uint64, tag = "1")]
    pub group: u64,
    /// The last entry that was applied to the rows.
    #[prost(uint64, tag = "2")]
    pub index: u64,
    #[prost(uint64, tag = "3")]
    pub term: u64,
    #[prost(message, required, tag = "4")]
    pub members: Roster,
    /// The wrapping sum of every row's [`digest_part`].
    #[prost(fixed64, tag = "5")]
    pub digest: u64,
    /// This node's log was durable up to here when the file was written, so a shorter log has
    /// lost entries.
    #[prost(uint64, tag = "6")]
    pub logged_index: u64,
}

/// The CRC-64/NVME of the key's length, the key and the value.
pub(crate) fn checksum(key: &[u8], value: &[u8]) -> u64 {
    let mut crc = Digest::new(CrcAlgorithm::Crc64Nvme);
    crc.update(&(key.len() as u64).to_le_bytes());
    crc.update(key);
    crc.update(value);
    crc.finalize()
}

/// A row's share of the digest. A CRC is linear, so related changes to two rows could cancel out
/// if it were not scrambled first, here by SplitMix64's finalizer.
pub(crate) fn digest_part(checksum: u64) -> u64 {
    let mixed = (checksum ^ (checksum >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

pub(crate) fn failure(cause: impl Into<redb::Error>) -> Error {
    match cause.into() {
        cause @ (redb::Error::Corrupted(_) | redb::Error::TableDoesNotExist(_)) => {
            Error::Corrupt(format!("a state file is not whole ({cause})"))
        }
        cause => Error::Io(format!("a state file can't be used: {cause}")),
    }
}

/// redb trusts the pages that it reads, and may panic on a damaged one.
pub(crate) fn contain_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::Corrupt("a state file has a malformed page".to_owned())))
}

/// The rows of one read transaction.
pub(crate) struct Table(ReadOnlyTable<&'static [u8], &'static [u8]>);

impl Table {
    pub fn open(database: &Database) -> Result<(Self, Header)> {
        contain_panic(|| {
            let transaction = database.begin_read().map_err(failure)?;
            let headers = transaction.open_table(HEADER).map_err(failure)?;
            let stored = headers.get(()).map_err(failure)?;
            let stored = stored.as_ref().map_or(&[][..], |stored| stored.value());
            let header = frame::unseal(stored, "a state file's header")?;
            Ok((Self(transaction.open_table(ROWS).map_err(failure)?), header))
        })
    }

    /// Passes the value and checksum of the row at `key`, if there is one, to `read`.
    pub fn get<T>(&self, key: &[u8], read: impl Fn(&[u8], u64) -> T) -> Result<Option<T>> {
        let mut found = None;
        self.visit(key, |row_key, value, checksum| {
            found = (row_key == key).then(|| read(value, checksum));
            ControlFlow::Break(())
        })?;
        Ok(found)
    }

    /// Shows `visitor` each row from the key `from` on, in order, until it breaks.
    ///
    /// A damaged key misleads the search that ends next to it. So the row before the first is
    /// checked too: two sound neighbours prove that no row belongs between them.
    pub fn visit(
        &self,
        from: &[u8],
        mut visitor: impl FnMut(&[u8], &[u8], u64) -> ControlFlow<()>,
    ) -> Result<()> {
        contain_panic(|| {
            let mut cursor = self.0.lower_bound(Bound::Included(from)).map_err(failure)?;
            if let Some((key, stored)) = cursor.peek_prev().map_err(failure)? {
                verify(key.value(), stored.value(), key.value() < from)?;
            }
            let mut previous = None::<redb::AccessGuard<'_, &[u8]>>;
            while let Some((guard, stored)) = cursor.next().map_err(failure)? {
                let key = guard.value();
                let in_order = previous.as_ref().map_or(from <= key, |last| last.value() < key);
                let (value, checksum) = verify(key, stored.value(), in_order)?;
                if visitor(key, value, checksum).is_break() {
                    break;
                }
                previous = Some(guard);
            }
            Ok(())
        })
    }
}

fn verify<'a>(key: &[u8], stored: &'a [u8], in_order: bool) -> Result<(&'a [u8], u64)> {
    let row = stored.split_last_chunk().map(|(value, sum)| (value, u64::from_le_bytes(*sum)));
    row.filter(|(value, sum)| in_order && checksum(key, value) == *sum).ok_or_else(|| {
        let key = key[..key.len().min(32)].escape_ascii();
        Error::Corrupt(format!("the row \"{key}\" fails its checksum or is out of order"))
    })
}

/// A change to a state file, of which a crash keeps all or nothing.
pub(crate) struct TableWriter(WriteTransaction);

impl TableWriter {
    pub fn begin(database: &Database) -> Result<Self> {
        let mut transaction = contain_panic(|| database.begin_write().map_err(failure))?;
        transaction.set_quick_repair(true);
        Ok(Self(transaction))
    }

    /// Stores each key's value and checksum, or removes the key if it has none.
    pub fn write<'a>(
        &mut self,
        rows: impl Iterator<Item = (&'a [u8], Option<(&'a [u8], u64)>)>,
    ) -> Result<()> {
        contain_panic(|| {
            let mut table = self.0.open_table(ROWS).map_err(failure)?;
            let mut stored = Vec::new();
            for (key, row) in rows {
                let Some((value, checksum)) = row else {
                    table.remove(key).map_err(failure)?;
                    continue;
                };
                stored.clear();
                stored.extend_from_slice(value);
                stored.extend(checksum.to_le_bytes());
                table.insert(key, stored.as_slice()).map_err(failure)?;
            }
            Ok(())
        })
    }

    /// Returns once the rows and `header` are durable.
    pub fn commit(self, header: &Header) -> Result<()> {
        contain_panic(|| {
            // Opening creates the table in a file that has no rows yet.
            self.0.open_table(ROWS).map_err(failure)?;
            let mut headers = self.0.open_table(HEADER).map_err(failure)?;
            headers.insert((), frame::seal(header).as_slice()).map_err(failure)?;
            drop(headers);
            self.0.commit().map_err(failure)
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_rows_checksum_is_what_stored_rows_have() {
        assert_eq!(super::checksum(b"key", b"value"), 0x33fd_7295_9f9c_4c42);
    }
}
