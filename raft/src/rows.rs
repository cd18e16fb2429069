//! What a state machine sees: ordered rows of bytes.

use crate::Result;

/// The most bytes in one row, key and value together. A row must fit in a snapshot's piece.
pub const MAX_ROW_BYTES: usize = 4 << 20;

/// Ordered byte rows. Key and value are checksummed together; a mismatch is an error, never a
/// missing row.
pub trait Rows {
    /// The value stored under `key`.
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>>;

    /// Up to `limit` rows with `from <= key < to`, ascending. Empty if `from >= to`.
    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Vec<u8>, Vec<u8>)>>;
}

/// Rows that a command may change. Reads see the changes at once.
pub trait RowsMut: Rows {
    /// Adds or replaces a row of at most [`MAX_ROW_BYTES`].
    fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()>;

    /// Removes a row, if it exists.
    fn delete(&mut self, key: &[u8]) -> Result<()>;
}

/// A state machine: applies the command at log `index` and returns the reply for the proposer.
///
/// It is pure: all its state is in the rows. An error stops the replica, so a command that is
/// merely refused must say so in its reply.
pub type Apply = fn(rows: &mut dyn RowsMut, index: u64, command: &[u8]) -> Result<Vec<u8>>;
