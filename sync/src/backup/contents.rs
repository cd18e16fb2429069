//! A backup as a source. Nothing in the bucket is trusted before it has been checked.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;

use bytes::Bytes;
use sluicefs_proto::message::{BackupEntry, BackupIndex, BackupObject, BackupPiece};
use tokio::task::JoinHandle;

use super::shelf::Shelf;
use super::take::PIECE_BYTES;
use super::{damaged, sha256};
use crate::node::Node;
use crate::original::index;
use crate::path::split;
use crate::s3::bucket::{Bucket, Object};
use crate::s3::check_path;
use crate::tree::{Entries, Source, SourceFile, XattrChoice};

const PIECES_AHEAD: usize = 4;

fn end_of(piece: &BackupPiece) -> u64 {
    piece.offset.saturating_add(piece.length.into())
}

pub fn place_in_blob(piece: &BackupPiece) -> Range<u64> {
    u64::from(piece.blob_offset)..u64::from(piece.blob_offset) + u64::from(piece.length)
}

/// Whether it can be restored without harm: its pieces are in order, in its file and in their blobs.
fn is_sound(entry: &BackupEntry, blobs: &[BackupObject]) -> bool {
    let Some(inode) = &entry.inode else { return false };
    let fits = |piece: &BackupPiece| {
        (1..=PIECE_BYTES).contains(&piece.length.into())
            && end_of(piece) <= inode.size
            && blobs
                .get(piece.blob as usize)
                .is_some_and(|blob| place_in_blob(piece).end <= blob.size)
    };
    (if entry.path.is_empty() { inode.is_directory() } else { check_path(&entry.path).is_ok() })
        && entry.pieces.iter().all(fits)
        && entry.pieces.is_sorted_by(|one, next| end_of(one) <= next.offset)
}

/// In the order of their paths. Each is in a folder that is among them.
pub fn load_entries(shelf: Shelf, backup: &BackupIndex) -> Result<Vec<BackupEntry>> {
    let mut all: Vec<BackupEntry> = Vec::new();
    for catalog in &backup.catalogs {
        for entry in shelf.catalog(catalog)?.entries {
            let folder = all.binary_search_by(|it| it.path[..].cmp(split(&entry.path).0)).ok();
            let is_placed = all.last().map_or(entry.path.is_empty(), |last| {
                last.path < entry.path
                    && folder
                        .and_then(|it| all[it].inode.as_ref())
                        .is_some_and(|it| it.is_directory())
            });
            if !is_placed || !is_sound(&entry, &backup.blobs) {
                return Err(damaged(&catalog.key, "is malformed"));
            }
            all.push(entry);
        }
    }
    Ok(all)
}

pub struct Contents<'a> {
    bucket: &'a Bucket,
    blobs: Vec<BackupObject>,
    /// By their folder and their name.
    entries: BTreeMap<(Vec<u8>, Vec<u8>), BackupEntry>,
}

fn key_of(path: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let (folder, name) = split(path);
    (folder.to_vec(), name.to_vec())
}

fn describe(entry: &BackupEntry, choice: XattrChoice) -> Node {
    let kept = entry.xattrs.iter().filter(|it| choice.is_some_and(|is_kept| is_kept(&it.name)));
    Node::of(
        entry.inode.clone().unwrap_or_default(),
        kept.map(|it| (it.name.clone(), it.value.clone())).collect(),
    )
}

impl<'a> Contents<'a> {
    /// That backup, or else the newest.
    pub fn load(bucket: &'a Bucket, id: Option<&str>) -> Result<Self> {
        let backup = Shelf(bucket).find(id)?;
        let keyed = |mut entry: BackupEntry| (key_of(&std::mem::take(&mut entry.path)), entry);
        let entries = load_entries(Shelf(bucket), &backup)?.into_iter().map(keyed).collect();
        Ok(Self { bucket, blobs: backup.blobs, entries })
    }

    fn entry(&self, path: &[u8]) -> Result<&BackupEntry> {
        self.entries.get(&key_of(path)).ok_or_else(|| Error::from_raw_os_error(libc::ENOENT))
    }

    fn fetch(&self, piece: &BackupPiece) -> JoinHandle<Result<Bytes>> {
        let (BackupObject { key, size, .. }, piece) =
            (self.blobs[piece.blob as usize].clone(), piece.clone());
        let (bucket, blob) = (self.bucket.clone(), Object { key, size, ..Object::default() });
        self.bucket.runtime.spawn(async move {
            match bucket.get(&blob, place_in_blob(&piece)).await {
                Ok((_, bytes)) if sha256(&bytes) == piece.sha256 => Ok(bytes),
                Ok(_) => Err(damaged(&blob.key, "is damaged")),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    Err(damaged(&blob.key, "is missing"))
                }
                Err(error) => Err(error),
            }
        })
    }
}

impl Source for Contents<'_> {
    fn stat(&self, path: &[u8], xattrs: XattrChoice) -> Result<Node> {
        Ok(describe(self.entry(path)?, xattrs))
    }

    fn list(&self, folder: &[u8], xattrs: XattrChoice) -> Result<Entries> {
        // No name is lower, and the root has the empty one.
        let inside = self
            .entries
            .range((folder.to_vec(), vec![0])..)
            .take_while(|((it, _), _)| it == folder);
        Ok(inside.map(|((_, name), entry)| (name.clone(), Ok(describe(entry, xattrs)))).collect())
    }

    fn read(&self, path: &[u8]) -> Result<Box<dyn SourceFile + '_>> {
        Ok(Box::new(Open { contents: self, entry: self.entry(path)?, state: RefCell::default() }))
    }
}

struct Open<'a> {
    contents: &'a Contents<'a>,
    entry: &'a BackupEntry,
    state: RefCell<State>,
}

/// Pieces are known by their places in the entry.
#[derive(Default)]
struct State {
    last: Option<(usize, Bytes)>,
    coming: VecDeque<(usize, JoinHandle<Result<Bytes>>)>,
}

impl Open<'_> {
    fn first_piece_from(&self, offset: u64) -> usize {
        self.entry.pieces.partition_point(|piece| end_of(piece) <= offset)
    }

    fn piece(&self, number: usize) -> Result<Bytes> {
        let State { last, coming } = &mut *self.state.borrow_mut();
        if let Some((_, bytes)) = last.as_ref().filter(|(held, _)| *held == number) {
            return Ok(bytes.clone());
        }
        if coming.front().is_some_and(|(next, _)| *next != number) {
            coming.clear();
        }
        let ahead = number + coming.len()..self.entry.pieces.len().min(number + PIECES_AHEAD);
        coming.extend(ahead.map(|it| (it, self.contents.fetch(&self.entry.pieces[it]))));
        let (_, task) = coming.pop_front().expect("it has been asked for");
        Ok(last.insert((number, self.contents.bucket.runtime.block_on(task)??)).1.clone())
    }
}

impl SourceFile for Open<'_> {
    fn stat(&self, xattrs: XattrChoice) -> Result<Node> {
        Ok(describe(self.entry, xattrs))
    }

    fn data_from(&self, offset: u64) -> Result<Option<Range<u64>>> {
        let piece = self.entry.pieces.get(self.first_piece_from(offset));
        Ok(piece.map(|piece| piece.offset.max(offset)..end_of(piece)))
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        into.fill(0);
        let (pieces, end) = (self.entry.pieces.iter().enumerate(), offset + into.len() as u64);
        for (number, piece) in
            pieces.skip(self.first_piece_from(offset)).take_while(|(_, it)| it.offset < end)
        {
            let (start, stop) = (piece.offset.max(offset), end_of(piece).min(end));
            let bytes =
                &self.piece(number)?[index(start - piece.offset)..index(stop - piece.offset)];
            into[index(start - offset)..index(stop - offset)].copy_from_slice(bytes);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::{Inode, mode};

    use super::*;

    #[test]
    fn an_entry_that_leads_out_of_its_folder_file_or_blob_is_refused() {
        let blobs = [BackupObject { size: 10, ..BackupObject::default() }];
        let piece = |offset, blob, blob_offset| BackupPiece {
            offset,
            length: 4,
            blob,
            blob_offset,
            sha256: Vec::new(),
        };
        let is_taken = |path: &str, pieces: &[BackupPiece]| {
            let inode = Some(Inode { mode: mode::FILE, size: 9, ..Inode::default() });
            is_sound(
                &BackupEntry {
                    path: path.into(),
                    inode,
                    xattrs: Vec::new(),
                    pieces: pieces.to_vec(),
                },
                &blobs,
            )
        };
        assert!(is_taken("a/b", &[piece(0, 0, 0), piece(5, 0, 6)]));
        assert_eq!(["", "../b", "/b", "a//b"].map(|path| is_taken(path, &[])), [false; 4]);
        for bad in
            [piece(3, 0, 0), piece(6, 0, 0), piece(u64::MAX, 0, 0), piece(5, 1, 0), piece(5, 0, 7)]
        {
            assert!(!is_taken("a", &[piece(0, 0, 0), bad]));
        }
    }
}
