//! Backups of whole filesystems in a bucket.
//!
//! To `take` one is to cut a snapshot's files into pieces, store those that the last backup lacks in
//! `blobs`, and describe the tree in catalogs. The `shelf` says what lies under which key, and removes
//! what no backup needs any more. A backup's `contents` are a source for a sync, and `verify` reads
//! all of them.

mod blobs;
mod contents;
mod shelf;
mod take;
mod verify;

use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;

use sluicefs_proto::message::{BackupIndex, Store};

pub(crate) use self::contents::Contents;
use self::shelf::Shelf;
pub(crate) use self::take::take;
pub use self::verify::verify;
use crate::s3::bucket::Bucket;

/// One of the backups under a prefix.
#[derive(Clone, Debug)]
pub struct BackupEnd {
    /// Where they are.
    pub store: Store,
    /// `None` for the newest.
    pub id: Option<String>,
}

/// The ids of the backups there, oldest first, each with its index or why that can't be read.
pub fn list(store: &Store) -> Result<Vec<(String, Result<BackupIndex>)>> {
    let connected = Bucket::connect(store, &Arc::default())?;
    let shelf = Shelf(&connected.bucket);
    let described = |id: String| {
        let index = shelf.index(&id).map(|index| BackupIndex { blobs: Vec::new(), ..index });
        (id, index)
    };
    let mut all = Vec::from_iter(shelf.ids()?.into_iter().map(described));
    if all.iter().any(|(_, index)| index.is_err()) {
        // Old ones go while this looks.
        let left = shelf.ids()?;
        all.retain(|(id, _)| left.contains(id));
    }
    Ok(all)
}

/// Deletes a backup other than the newest. What only it needs goes with the next backup.
pub fn delete(store: &Store, id: &str) -> Result<()> {
    Shelf(&Bucket::connect(store, &Arc::default())?.bucket).delete(id)
}

fn sha256(bytes: &[u8]) -> Vec<u8> {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().to_vec()
}

fn damaged(key: &str, why: &str) -> Error {
    Error::new(ErrorKind::InvalidData, format!("{key} in the backup {why}"))
}
