//! What lies under which key of a prefix that holds backups, and in which order it comes and goes.
//!
//! Two runs can overlap when a filesystem's leader changes, and a bucket has no locks. So a run first puts
//! a mark. Whoever clears up removes older marks, and only then looks at what is in use; and it stops at a
//! newer mark, whose run may be counting on anything. A run that has lost its mark withdraws its index.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Error, ErrorKind, Result};
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use prost::Message;
use sluicefs_proto::message::{BackupCatalog, BackupIndex, BackupObject, Snapshot};

use super::{damaged, sha256};
use crate::job::Job;
use crate::s3::bucket::{Bucket, Metadata, Object};

const INDEXES: &str = "index/";
const MARKS: &str = "started/";
pub const CATALOGS: &str = "catalogs/";
pub const BLOBS: &str = "blobs/";
/// An index is this, a byte for the version of the whole format, the message, and the digest of all those.
const MAGIC: &[u8] = b"SluiceFS backup\n";
const VERSION: u8 = 1;
const DIGEST_BYTES: usize = 32;
/// No index or catalog of ours is near this.
const MAX_RECORD_BYTES: u64 = 2 << 30;

#[derive(Clone, Copy)]
pub struct Shelf<'a>(pub &'a Bucket);

/// Backups are ordered by the epoch at its end, which no clock can turn back.
pub fn id_of(snapshot: &Snapshot) -> String {
    let taken = UNIX_EPOCH + Duration::from_nanos(snapshot.taken_ns.unsigned_abs());
    let stamp = humantime::format_rfc3339_seconds(taken).to_string().replace(['-', ':'], "");
    format!("{stamp}-{}", snapshot.epoch)
}

/// `None` for a key of any other form, which is left alone.
fn epoch_in(key: &str) -> Option<u64> {
    let id = key.split('/').nth(1).unwrap_or(key);
    let (_, epoch) =
        id.split_once("Z-").filter(|(stamp, _)| stamp.len() == "20260101T000000".len())?;
    epoch.parse().ok()
}

fn mark_of(id: &str, nonce: u64) -> String {
    format!("{MARKS}{id}/{nonce:x}")
}

pub fn taken() -> Error {
    Error::other("that prefix holds the backups of another filesystem; give a new one")
}

fn encode(index: &BackupIndex) -> Vec<u8> {
    let body = [MAGIC, &[VERSION], &index.encode_to_vec()].concat();
    [&body[..], &sha256(&body)].concat()
}

fn decode(key: &str, bytes: &[u8]) -> Result<BackupIndex> {
    let (body, digest) = bytes.split_at(bytes.len().saturating_sub(DIGEST_BYTES));
    match body.strip_prefix(MAGIC).filter(|_| sha256(body) == digest) {
        Some([VERSION, message @ ..]) => {
            BackupIndex::decode(message).map_err(|_| damaged(key, "is malformed"))
        }
        Some([version, ..]) => Err(Error::new(
            ErrorKind::Unsupported,
            format!("{key} has format {version}; use a newer sluicefs"),
        )),
        _ => Err(damaged(key, "is damaged")),
    }
}

impl Shelf<'_> {
    /// Ours, among the keys that start so.
    fn list(self, kind: &str) -> Result<Vec<Object>> {
        Ok(self.0.list(kind)?.into_iter().filter(|it| epoch_in(&it.key).is_some()).collect())
    }

    /// Oldest first.
    pub fn ids(self) -> Result<Vec<String>> {
        let mut ids: Vec<String> =
            self.list(INDEXES)?.iter().map(|it| it.key[INDEXES.len()..].into()).collect();
        ids.sort_by_key(|id| epoch_in(id));
        Ok(ids)
    }

    pub fn fetch(self, key: &str, size: u64) -> Result<Bytes> {
        if size > MAX_RECORD_BYTES {
            return Err(damaged(key, "is too long"));
        }
        let object = Object { key: key.into(), size, ..Object::default() };
        match self.0.runtime.block_on(self.0.get(&object, 0..size)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(damaged(key, "is missing")),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                Err(damaged(key, "has another length"))
            }
            fetched => Ok(fetched?.1),
        }
    }

    pub fn index(self, id: &str) -> Result<BackupIndex> {
        let key = format!("{INDEXES}{id}");
        decode(&key, &self.fetch(&key, self.0.head(&key, None, None)?.size)?)
    }

    /// That one, or else the newest.
    pub fn find(self, id: Option<&str>) -> Result<BackupIndex> {
        let missing = |why| Error::new(ErrorKind::NotFound, why);
        let ids = self.ids()?;
        let found = ids.iter().rfind(|it| id.is_none_or(|id| id == *it));
        self.index(found.ok_or_else(|| match id {
            Some(id) if !ids.is_empty() => {
                missing(format!("there is no backup {id:?}; see `sluicefs backup list`"))
            }
            _ => missing("there is no backup under that prefix".into()),
        })?)
    }

    pub fn catalog(self, object: &BackupObject) -> Result<BackupCatalog> {
        let bytes =
            Some(self.fetch(&object.key, object.size)?).filter(|it| sha256(it) == object.sha256);
        bytes
            .and_then(|it| BackupCatalog::decode(it).ok())
            .ok_or_else(|| damaged(&object.key, "is damaged"))
    }

    pub fn put(self, key: &str, body: impl Into<Bytes>) -> Result<()> {
        self.0.put(key, &body.into(), Metadata::new(), None).map(drop)
    }

    /// Fails if another filesystem has a mark there. Of two that start together, at least one sees the other's.
    pub fn mark(self, id: &str, nonce: u64) -> Result<()> {
        let (mark, ours) = (mark_of(id, nonce), format!("/{nonce:x}"));
        self.put(&mark, Bytes::new())?;
        if self.list(MARKS)?.iter().all(|it| it.key.ends_with(&ours)) {
            return Ok(());
        }
        self.0.delete(&mark).and(Err(taken()))
    }

    /// The blobs that are there, with their sizes.
    pub fn blobs(self) -> Result<BTreeMap<String, u64>> {
        Ok(self.list(BLOBS)?.into_iter().map(|it| (it.key, it.size)).collect())
    }

    pub fn publish(self, index: &BackupIndex) -> Result<()> {
        let (key, mark) = (format!("{INDEXES}{}", index.id), mark_of(&index.id, index.nonce));
        let check_mark = || match self.0.head(&mark, None, None) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(Error::other("a later backup has overtaken this one"))
            }
            found => found.map(drop),
        };
        check_mark()?;
        self.put(&key, encode(index))?;
        check_mark().inspect_err(|_| drop(self.0.delete(&key)))
    }

    /// Only its index goes now. The newest is what the next backup builds on, so it stays.
    pub fn delete(self, id: &str) -> Result<()> {
        let ids = self.ids()?;
        match ids.iter().position(|it| it == id) {
            None => Err(Error::new(ErrorKind::NotFound, format!("there is no backup {id:?}"))),
            Some(at) if at + 1 == ids.len() => Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{id} is the newest backup; take another first"),
            )),
            Some(_) => self.0.delete(&format!("{INDEXES}{id}")),
        }
    }

    /// For the run that has just published `id`: drops all but the newest backups, and what only they need.
    pub fn clear_up(self, job: &Job, id: &str, keep: usize) -> Result<()> {
        let is_older = |key: &str| epoch_in(key) < epoch_in(id);
        let mut sound = 1;
        for old in self.ids()?.iter().rev().filter(|it| is_older(it)) {
            if sound < keep {
                sound += usize::from(self.index(old).is_ok());
            } else {
                self.0.delete(&format!("{INDEXES}{old}"))?;
            }
        }
        let marks = self.list(MARKS)?;
        if marks.iter().any(|mark| epoch_in(&mark.key) > epoch_in(id)) {
            return Ok(());
        }
        marks
            .iter()
            .filter(|mark| is_older(&mark.key))
            .try_for_each(|mark| self.0.delete(&mark.key))?;
        let mut needed = BTreeSet::new();
        for kept in self.ids()? {
            let BackupIndex { catalogs, blobs, .. } = self.index(&kept)?;
            needed.extend(catalogs.into_iter().chain(blobs).map(|it| it.key));
        }
        let all = [self.list(CATALOGS)?, self.list(BLOBS)?].into_iter().flatten();
        let spent: Vec<Object> =
            all.filter(|it| is_older(&it.key) && !needed.contains(&it.key)).collect();
        job.each(&spent, |it| _ = job.check("delete", it.key.as_bytes(), self.0.delete(&it.key)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_with_any_byte_changed_or_cut_off_is_refused() {
        let index = BackupIndex { id: "x".into(), nonce: 7, ..BackupIndex::default() };
        let good = encode(&index);
        assert_eq!(decode("k", &good).unwrap(), index);
        for place in 0..good.len() {
            let mut bad = good.clone();
            bad[place] ^= 1;
            assert!(decode("k", &bad).is_err() && decode("k", &good[..place]).is_err());
        }
    }

    #[test]
    fn only_our_own_keys_have_an_epoch() {
        let id =
            id_of(&Snapshot { epoch: 12, taken_ns: 86_400_000_000_000, ..Snapshot::default() });
        assert_eq!(id, "19700102T000000Z-12");
        assert_eq!(
            [id.clone(), format!("index/{id}"), format!("blobs/{id}/3")].map(|it| epoch_in(&it)),
            [Some(12); 3]
        );
        assert_eq!(["index/notes", "blobs/Z-1/a", "blobs/"].map(epoch_in), [None; 3]);
    }
}
