//! The follower's end of one transfer.

use bytes::Bytes;
use redb::Database;

use crate::state::table::{Header, TableWriter, checksum, digest_part};
use crate::wire::Piece;
use crate::{Result, StateFiles};

/// A staged state file that is being filled. It stays one transaction, which redb spills to the
/// file as its cache fills, so nothing is synced before the end.
pub(crate) struct Incoming {
    /// The leader's term and its number for the transfer, so a later transfer compares greater.
    pub id: (u64, u64),
    pub next_sequence: u64,
    pub idle_ticks: usize,
    header: Header,
    last_key: Option<Bytes>,
    digest: u64,
    writer: TableWriter,
    database: Database,
}

impl Incoming {
    pub fn begin(id: (u64, u64), header: &Header, files: &mut dyn StateFiles) -> Result<Self> {
        let database = files.stage()?;
        Ok(Self {
            id,
            next_sequence: 0,
            idle_ticks: 0,
            header: header.clone(),
            last_key: None,
            digest: 0,
            writer: TableWriter::begin(&database)?,
            database,
        })
    }

    /// Writes the next piece. Returns false if it does not belong with the earlier ones, or is the
    /// last and the rows fail their digest.
    pub fn write(&mut self, piece: &Piece) -> Result<bool> {
        let keys = self.last_key.iter().chain(piece.rows.iter().map(|row| &row.key));
        if piece.header != self.header || !keys.is_sorted_by(|earlier, later| earlier < later) {
            return Ok(false);
        }
        self.writer.write(piece.rows.iter().map(|row| {
            let checksum = checksum(&row.key, &row.value);
            self.digest = self.digest.wrapping_add(digest_part(checksum));
            (&row.key[..], Some((&row.value[..], checksum)))
        }))?;
        if let Some(row) = piece.rows.last() {
            self.last_key = Some(row.key.clone());
        }
        self.next_sequence += 1;
        self.idle_ticks = 0;
        Ok(!piece.is_last || self.digest == self.header.digest)
    }

    /// Makes the staged file durable.
    pub fn finish(self) -> Result<Database> {
        self.writer.commit(&Header { logged_index: 0, ..self.header })?;
        Ok(self.database)
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::id::GroupId;

    use super::*;
    use crate::Storage;
    use crate::wire::Row;

    /// Whether pieces of one row each pass as a snapshot of the rows `a=1` and `b=2`.
    fn accepts(rows: &[(&'static str, &'static str)]) -> bool {
        let digest =
            digest_part(checksum(b"a", b"1")).wrapping_add(digest_part(checksum(b"b", b"2")));
        let header = Header { digest, ..Header::default() };
        let dir = tempfile::tempdir().unwrap();
        let mut files = Storage::open(dir.path(), 1 << 20).unwrap().state(GroupId(1));
        let mut incoming = Incoming::begin((1, 1), &header, &mut *files).unwrap();
        rows.iter().enumerate().all(|(at, &(key, value))| {
            let piece = Piece {
                header: header.clone(),
                rows: vec![Row { key: key.into(), value: value.into() }],
                is_last: at + 1 == rows.len(),
                ..Piece::default()
            };
            incoming.write(&piece).unwrap()
        })
    }

    #[test]
    fn a_snapshot_with_a_changed_missing_or_misplaced_row_is_refused() {
        assert!(accepts(&[("a", "1"), ("b", "2")]));
        assert!(!accepts(&[("a", "1"), ("b", "3")]));
        assert!(!accepts(&[("a", "1")]));
        assert!(!accepts(&[("b", "2"), ("a", "1")]));
    }
}
