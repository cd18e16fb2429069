//! Storing pieces. Each is known by its digest and stored once, in a blob with many others.

use std::collections::HashMap;
use std::io::{Error, Result};

use parking_lot::Mutex;
use sluicefs_proto::message::{BackupEntry, BackupObject, BackupPiece};

use super::sha256;
use super::shelf::{BLOBS, Shelf};

/// A blob is closed once it has this much.
const BLOB_BYTES: usize = 16 << 20;

pub struct Blobs<'a> {
    shelf: Shelf<'a>,
    id: &'a str,
    state: Mutex<State>,
}

struct State {
    /// The last one is being filled.
    all: Vec<BackupObject>,
    filling: Vec<u8>,
    /// By digest. Their offsets in files mean nothing.
    known: HashMap<Vec<u8>, BackupPiece>,
    uploaded_bytes: u64,
}

fn narrow(number: usize) -> u32 {
    number.try_into().expect("blobs are small and not so many")
}

impl<'a> Blobs<'a> {
    /// Goes on from the last backup's. A blob that is gone is not counted on, nor is one of which under half
    /// is in use, so that it can go.
    pub fn new(
        shelf: Shelf<'a>,
        id: &'a str,
        mut all: Vec<BackupObject>,
        entries: &[BackupEntry],
    ) -> Result<Self> {
        let pieces = entries.iter().flat_map(|entry| &entry.pieces);
        let mut known: HashMap<_, _> =
            pieces.map(|piece| (piece.sha256.clone(), piece.clone())).collect();
        let (present, mut used_bytes) = (shelf.blobs()?, vec![0; all.len()]);
        known.values().for_each(|piece| used_bytes[piece.blob as usize] += u64::from(piece.length));
        known.retain(|_, piece| {
            let blob = &all[piece.blob as usize];
            present.get(&blob.key) == Some(&blob.size)
                && used_bytes[piece.blob as usize] * 2 >= blob.size
        });
        all.push(BackupObject::default());
        Ok(Self {
            shelf,
            id,
            state: Mutex::new(State { all, filling: Vec::new(), known, uploaded_bytes: 0 }),
        })
    }

    /// The same pieces for the new backup, unless some must be stored again.
    pub fn reuse(&self, pieces: &[BackupPiece]) -> Option<Vec<BackupPiece>> {
        let state = self.state.lock();
        pieces
            .iter()
            .map(|old| {
                Some(BackupPiece { offset: old.offset, ..state.known.get(&old.sha256)?.clone() })
            })
            .collect()
    }

    /// If this fails, pieces that were added earlier are lost too.
    pub fn add(&self, offset: u64, bytes: &[u8]) -> Result<BackupPiece> {
        let (sha256, mut state) = (sha256(bytes), self.state.lock());
        if let Some(known) = state.known.get(&sha256) {
            return Ok(BackupPiece { offset, ..known.clone() });
        }
        let (blob, blob_offset) = (narrow(state.all.len() - 1), narrow(state.filling.len()));
        let piece = BackupPiece { offset, length: narrow(bytes.len()), blob, blob_offset, sha256 };
        state.filling.extend_from_slice(bytes);
        state.known.insert(piece.sha256.clone(), piece.clone());
        if state.filling.len() >= BLOB_BYTES {
            let (key, body) = state.close(self.id);
            drop(state);
            self.shelf.put(&key, body)?;
        }
        Ok(piece)
    }

    /// Stores the last blob. Returns those that the pieces are in, which it numbers anew, and what was uploaded.
    pub fn finish<'b>(
        self,
        pieces: impl Iterator<Item = &'b mut BackupPiece>,
    ) -> Result<(Vec<BackupObject>, u64)> {
        let mut state = self.state.into_inner();
        if !state.filling.is_empty() {
            let (key, body) = state.close(self.id);
            self.shelf.put(&key, body)?;
        }
        let (mut used, mut numbers) = (Vec::new(), HashMap::new());
        for piece in pieces {
            piece.blob = *numbers.entry(piece.blob).or_insert_with_key(|&old| {
                used.push(state.all[old as usize].clone());
                narrow(used.len() - 1)
            });
        }
        let present = self.shelf.blobs()?;
        match used.iter().find(|blob| present.get(&blob.key) != Some(&blob.size)) {
            Some(lost) => {
                Err(Error::other(format!("{} has gone from the bucket meanwhile", lost.key)))
            }
            None => Ok((used, state.uploaded_bytes)),
        }
    }
}

impl State {
    fn close(&mut self, id: &str) -> (String, Vec<u8>) {
        let (number, body) = (self.all.len() - 1, std::mem::take(&mut self.filling));
        let (key, size) = (format!("{BLOBS}{id}/{number}"), body.len() as u64);
        self.all.insert(number, BackupObject { key: key.clone(), size, sha256: Vec::new() });
        self.uploaded_bytes += size;
        (key, body)
    }
}
