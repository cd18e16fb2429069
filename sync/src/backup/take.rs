//! Taking a backup.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::ops::Range;

use parking_lot::Mutex;
use prost::Message;
use sluicefs_proto::message::{
    BackupCatalog, BackupEntry, BackupIndex, BackupObject, BackupPiece, BackupRule, Filesystem,
    Usage, Xattr,
};

use super::blobs::Blobs;
use super::contents::load_entries;
use super::sha256;
use super::shelf::{CATALOGS, Shelf, id_of, taken};
use crate::job::Job;
use crate::listing::Listing;
use crate::node::{Kind, Node};
use crate::original::{Original, pieces};
use crate::s3::bucket::Bucket;
use crate::tree::Source;
use crate::tree::cluster::Moment;
use crate::{ClusterEnd, Error};

/// Files are cut at its multiples, so an overwrite costs only the pieces that it touches.
pub const PIECE_BYTES: u64 = 4 << 20;
/// What one thread reads of a file in a go.
const SPAN_BYTES: u64 = 64 << 20;
const CATALOG_BYTES: usize = 8 << 20;

/// By inode.
type Pieces = HashMap<u64, Vec<BackupPiece>>;

/// Returns its index, or `None` if something has failed, which the observer was told.
pub fn take(
    job: &Job,
    end: &ClusterEnd,
    record: &Filesystem,
    rule: &BackupRule,
) -> Result<Option<BackupIndex>, Error> {
    let connected = Bucket::connect(&rule.store.clone().unwrap_or_default(), job.interrupt)
        .map_err(Error::Destination)?;
    let shelf = Shelf(&connected.bucket);
    let moment = Moment::take(end).map_err(Error::Source)?;
    let (id, from) = (id_of(&moment.snapshot), moment.open(b"").map_err(Error::Source)?);
    let (blobs, last) = begin(shelf, &id, record).map_err(Error::Destination)?;

    let mut nodes = Listing::of(&from, job).map_err(Error::Source)?.nodes;
    nodes.insert(Vec::new(), from.stat(b"", job.keeping.xattrs).map_err(Error::Source)?);
    let mut stored = store_files(job, &from, &nodes, &blobs, last);
    job.check_running()?;
    if job.summary().failed > 0 {
        return Ok(None);
    }
    let (blobs, uploaded_bytes) =
        blobs.finish(stored.values_mut().flatten()).map_err(Error::Destination)?;
    let bytes = stored.values().flatten().map(|piece| u64::from(piece.length)).sum();
    let index = BackupIndex {
        usage: Some(Usage { bytes, files: nodes.len() as u64 - 1 }),
        catalogs: store_catalogs(shelf, &id, nodes, &stored).map_err(Error::Destination)?,
        id,
        taken_ns: moment.snapshot.taken_ns,
        filesystem: record.name.clone(),
        nonce: record.nonce,
        blobs,
        uploaded_bytes,
    };
    shelf.publish(&index).map_err(Error::Destination)?;
    drop(moment);
    let keep = rule.schedule.unwrap_or_default().keep as usize;
    job.check("drop old backups from", b"", shelf.clear_up(job, &index.id, keep));
    Ok(Some(index))
}

/// A damaged one must not keep sound ones from being taken.
fn unless_damaged<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read {
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            tracing::warn!("{error}, so the next backup does not build on that one");
            Ok(None)
        }
        read => read.map(Some),
    }
}

fn last_index(shelf: Shelf, record: &Filesystem) -> io::Result<Option<BackupIndex>> {
    for id in shelf.ids()?.iter().rev() {
        match unless_damaged(shelf.index(id))? {
            Some(index) if index.nonce != record.nonce => return Err(taken()),
            Some(index) => return Ok(Some(index)),
            None => {}
        }
    }
    Ok(None)
}

/// Returns the blobs to go on from, and the last backup's entries.
fn begin<'a>(
    shelf: Shelf<'a>,
    id: &'a str,
    record: &Filesystem,
) -> io::Result<(Blobs<'a>, Vec<BackupEntry>)> {
    shelf.mark(id, record.nonce)?;
    let last = last_index(shelf, record)?.unwrap_or_default();
    let entries = unless_damaged(load_entries(shelf, &last))?.unwrap_or_default();
    Ok((Blobs::new(shelf, id, last.blobs, &entries)?, entries))
}

fn store_files(
    job: &Job,
    from: &dyn Source,
    nodes: &BTreeMap<Vec<u8>, Node>,
    blobs: &Blobs,
    last: Vec<BackupEntry>,
) -> Pieces {
    let earlier =
        |BackupEntry { inode, pieces, .. }| inode.map(|it| ((it.id, it.data_version), pieces));
    let last: HashMap<_, _> = last.into_iter().filter_map(earlier).collect();
    let (mut stored, mut tasks) = (Pieces::new(), Vec::new());
    for (path, node) in nodes.iter().filter(|(_, node)| node.kind == Kind::File) {
        let inode = node.identity.inode;
        stored.entry(inode).or_insert_with(|| {
            let unchanged = node.content.and_then(|it| last.get(&(inode, it.data_version)));
            unchanged.and_then(|pieces| blobs.reuse(pieces)).unwrap_or_else(|| {
                let spans =
                    job.check("read", path, spans(job, from, path, node)).unwrap_or_default();
                tasks.extend(spans.into_iter().map(|span| (path, inode, span)));
                Vec::new()
            })
        });
    }
    drop(last);
    let stored = Mutex::new(stored);
    job.each(&tasks, |(path, inode, span)| {
        // One failure spoils it, and the next try starts afresh.
        if job.summary().failed == 0 {
            let pieces = job.check("back up", path, store_span(job, from, path, span, blobs));
            stored.lock().entry(*inode).or_default().extend(pieces.into_iter().flatten());
        }
    });
    let mut stored = stored.into_inner();
    stored.values_mut().for_each(|pieces| pieces.sort_by_key(|piece| piece.offset));
    stored
}

/// Those that hold any bytes.
fn spans(job: &Job, from: &dyn Source, path: &[u8], node: &Node) -> io::Result<Vec<Range<u64>>> {
    if !node.is_sparse || node.size <= SPAN_BYTES {
        return Ok(pieces(0..node.size, SPAN_BYTES).collect());
    }
    let mut all = Vec::new();
    Original::open_for(job, from, path, 0..0)?.each_run(None, 0..node.size, |run| {
        all.extend(pieces(
            run.start / SPAN_BYTES * SPAN_BYTES..run.end.next_multiple_of(SPAN_BYTES),
            SPAN_BYTES,
        ));
        Ok(())
    })?;
    all.dedup();
    Ok(all)
}

fn store_span(
    job: &Job,
    from: &dyn Source,
    path: &[u8],
    span: &Range<u64>,
    blobs: &Blobs,
) -> io::Result<Vec<BackupPiece>> {
    let (original, mut bytes, mut all) =
        (Original::open_for(job, from, path, span.clone())?, Vec::new(), Vec::new());
    original.each_run(None, span.clone(), |run| {
        for piece in pieces(run, PIECE_BYTES) {
            original.read(piece.clone(), &mut bytes)?;
            all.push(blobs.add(piece.start, &bytes)?);
        }
        Ok(())
    })?;
    Ok(all)
}

fn store_catalogs(
    shelf: Shelf,
    id: &str,
    nodes: BTreeMap<Vec<u8>, Node>,
    stored: &Pieces,
) -> io::Result<Vec<BackupObject>> {
    let (mut all, mut body, count) = (Vec::new(), Vec::new(), nodes.len());
    for (number, (path, node)) in (1..).zip(nodes) {
        let (inode, pieces) =
            (Some(node.to_inode()), stored.get(&node.identity.inode).cloned().unwrap_or_default());
        let xattrs = node.xattrs.into_iter().map(|(name, value)| Xattr { name, value }).collect();
        // Messages that follow each other read as one.
        body.extend(
            BackupCatalog { entries: vec![BackupEntry { path, inode, xattrs, pieces }] }
                .encode_to_vec(),
        );
        if body.len() >= CATALOG_BYTES || number == count {
            let key = format!("{CATALOGS}{id}/{}", all.len());
            all.push(BackupObject {
                key: key.clone(),
                size: body.len() as u64,
                sha256: sha256(&body),
            });
            shelf.put(&key, std::mem::take(&mut body))?;
        }
    }
    Ok(all)
}
