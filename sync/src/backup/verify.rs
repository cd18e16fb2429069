//! Reading all of a backup and checking it, with no cluster.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use sluicefs_proto::message::{BackupIndex, BackupPiece};

use super::contents::{load_entries, place_in_blob};
use super::shelf::Shelf;
use super::{BackupEnd, damaged, sha256};
use crate::job::Job;
use crate::original::index;
use crate::s3::bucket::Bucket;
use crate::{Error, Observer, Options};

/// Returns the backup's index, and how many files could not be restored. The observer is told of each.
pub fn verify(
    end: &BackupEnd,
    options: &Options,
    observer: &dyn Observer,
    interrupt: &Arc<AtomicBool>,
) -> Result<(BackupIndex, u64), Error> {
    let job = Job::new(options, observer, interrupt);
    let connected = Bucket::connect(&end.store, interrupt).map_err(Error::Source)?;
    let shelf = Shelf(&connected.bucket);
    let backup = shelf.find(end.id.as_deref()).map_err(Error::Source)?;
    let entries = load_entries(shelf, &backup).map_err(Error::Source)?;
    let mut blobs =
        Vec::from_iter(backup.blobs.iter().map(|blob| (blob, Vec::<(&[u8], &BackupPiece)>::new())));
    for entry in &entries {
        entry
            .pieces
            .iter()
            .for_each(|piece| blobs[piece.blob as usize].1.push((&entry.path, piece)));
    }
    observer.will_read(backup.blobs.iter().fold(0, |sum, blob| sum.saturating_add(blob.size)));
    let lost = parking_lot::Mutex::new(BTreeSet::new());
    job.each(&blobs, |(blob, pieces)| {
        let fetched = job.wait_to_read(blob.size).and_then(|()| shelf.fetch(&blob.key, blob.size));
        for &(path, piece) in pieces {
            let place = place_in_blob(piece);
            let fault = match &fetched {
                Ok(bytes)
                    if sha256(&bytes[index(place.start)..index(place.end)]) == piece.sha256 =>
                {
                    continue;
                }
                Ok(_) => damaged(&blob.key, "is damaged"),
                Err(error) => io::Error::new(error.kind(), error.to_string()),
            };
            if lost.lock().insert(path) {
                job.check::<()>("restore", path, Err(fault));
            }
        }
        observer.has_read(blob.size);
    });
    job.check_running()?;
    Ok((backup, job.summary().failed))
}
