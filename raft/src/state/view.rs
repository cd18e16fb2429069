//! The applied rows: recent changes in memory, laid over the state file.

use std::collections::BTreeMap;
use std::iter;
use std::ops::{Bound, ControlFlow};
use std::sync::Arc;

use super::table::{Table, checksum, digest_part};
use crate::{Error, MAX_ROW_BYTES, Result, Rows, RowsMut};

/// About what a changed row takes in memory, besides its key and value.
const CHANGE_OVERHEAD_BYTES: usize = 96;

#[derive(Clone)]
pub(super) struct Change {
    /// The value and checksum, or `None` if the row was deleted.
    row: Option<(Box<[u8]>, u64)>,
    /// Whether the layers beneath have the key. If not, deleting it need leave no trace.
    shadows: bool,
}

impl Change {
    pub fn row(&self) -> Option<(&[u8], u64)> {
        self.row.as_ref().map(|(value, checksum)| (&**value, *checksum))
    }

    fn bytes(&self, key: &[u8]) -> usize {
        CHANGE_OVERHEAD_BYTES + key.len() + self.row().map_or(0, |(value, _)| value.len())
    }
}

pub(super) type Changes = BTreeMap<Box<[u8]>, Change>;

/// Three layers, of which the newest that has a key decides. A clone never changes with the
/// original.
#[derive(Clone)]
pub(crate) struct View {
    /// Changes since the last checkpoint began.
    recent: Changes,
    recent_bytes: usize,
    /// Changes that a checkpoint is writing.
    frozen: Arc<Changes>,
    table: Arc<Table>,
    digest: u64,
}

impl View {
    pub(super) fn new(table: Table, digest: u64) -> Self {
        let table = Arc::new(table);
        Self { recent: Changes::new(), recent_bytes: 0, frozen: Arc::default(), table, digest }
    }

    /// The rows as they were when the last checkpoint began, at no cost. Its digest means nothing.
    pub fn without_recent(&self) -> Self {
        let (frozen, table) = (Arc::clone(&self.frozen), Arc::clone(&self.table));
        Self { recent: Changes::new(), recent_bytes: 0, frozen, table, digest: 0 }
    }

    pub fn digest(&self) -> u64 {
        self.digest
    }

    pub(super) fn recent_bytes(&self) -> usize {
        self.recent_bytes
    }

    /// Sets the recent changes aside for a checkpoint.
    pub(super) fn freeze(&mut self) -> Arc<Changes> {
        assert!(self.frozen.is_empty(), "one checkpoint runs at a time");
        self.frozen = Arc::new(std::mem::take(&mut self.recent));
        self.recent_bytes = 0;
        Arc::clone(&self.frozen)
    }

    /// Moves on to a table that holds the frozen changes.
    pub(super) fn thaw(&mut self, table: Table) {
        self.table = Arc::new(table);
        self.frozen = Arc::default();
    }

    /// Shows `visitor` each row's key, value and checksum, in order from the key `from`, until it
    /// breaks or the key `to` is reached.
    pub fn visit(
        &self,
        from: &[u8],
        to: Option<&[u8]>,
        mut visitor: impl FnMut(&[u8], &[u8], u64) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut changes = self.changes(from, to).peekable();
        let mut show = |key: &[u8], row: Option<(&[u8], u64)>| match row {
            Some((value, checksum)) => visitor(key, value, checksum),
            None => ControlFlow::Continue(()),
        };
        let mut flow = ControlFlow::Continue(());
        self.table.visit(from, |key, value, checksum| {
            if to.is_some_and(|to| key >= to) {
                return ControlFlow::Break(());
            }
            while let Some((earlier, change)) = changes.next_if(|(changed, _)| *changed < key) {
                flow = show(earlier, change.row());
                flow?;
            }
            let change = changes.next_if(|(changed, _)| *changed == key);
            flow = show(key, change.map_or(Some((value, checksum)), |(_, change)| change.row()));
            flow
        })?;
        if flow.is_continue() {
            let _ = changes.try_for_each(|(key, change)| show(key, change.row()));
        }
        Ok(())
    }

    /// Both layers of changes as one, in order.
    fn changes<'a>(
        &'a self,
        from: &[u8],
        to: Option<&[u8]>,
    ) -> impl Iterator<Item = (&'a [u8], &'a Change)> {
        let range = (Bound::Included(from), to.map_or(Bound::Unbounded, Bound::Excluded));
        let mut recent = self.recent.range::<[u8], _>(range).peekable();
        let mut frozen = self.frozen.range::<[u8], _>(range).peekable();
        let merged = iter::from_fn(move || {
            let Some((next, _)) = recent.peek().copied() else { return frozen.next() };
            frozen.next_if(|(key, _)| *key < next).or_else(|| {
                frozen.next_if(|(key, _)| *key == next);
                recent.next()
            })
        });
        merged.map(|(key, change)| (&**key, change))
    }

    fn get_beneath<T>(&self, key: &[u8], read: impl Fn(&[u8], u64) -> T) -> Result<Option<T>> {
        match self.frozen.get(key) {
            Some(change) => Ok(change.row().map(|(value, checksum)| read(value, checksum))),
            None => self.table.get(key, read),
        }
    }

    fn set(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        let (key, old_checksum, shadows) = match self.recent.remove_entry(key) {
            Some((key, old)) => {
                self.recent_bytes -= old.bytes(&key);
                (key, old.row().map(|(_, checksum)| checksum), old.shadows)
            }
            None => {
                let old_checksum = self.get_beneath(key, |_, checksum| checksum)?;
                (key.into(), old_checksum, old_checksum.is_some())
            }
        };
        let row = value.map(|value| (value.into(), checksum(&key, value)));
        let added = row.as_ref().map_or(0, |(_, checksum)| digest_part(*checksum));
        let removed = old_checksum.map_or(0, digest_part);
        self.digest = self.digest.wrapping_add(added).wrapping_sub(removed);
        if row.is_some() || shadows {
            let change = Change { row, shadows };
            self.recent_bytes += change.bytes(&key);
            self.recent.insert(key, change);
        }
        Ok(())
    }
}

impl Rows for View {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.recent.get(key) {
            Some(change) => Ok(change.row().map(|(value, _)| value.to_vec())),
            None => self.get_beneath(key, |value, _| value.to_vec()),
        }
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let mut rows = Vec::new();
        if from < to && limit > 0 {
            self.visit(from, Some(to), |key, value, _| {
                rows.push((key.to_vec(), value.to_vec()));
                if rows.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })?;
        }
        Ok(rows)
    }
}

impl RowsMut for View {
    fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let bytes = key.len() + value.len();
        if bytes > MAX_ROW_BYTES {
            return Err(Error::Invalid(format!(
                "a row of {bytes} bytes is over the limit of {MAX_ROW_BYTES}; split it"
            )));
        }
        self.set(key, Some(value))
    }

    fn delete(&mut self, key: &[u8]) -> Result<()> {
        self.set(key, None)
    }
}
