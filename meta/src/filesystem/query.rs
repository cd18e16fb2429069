//! Answers that change nothing.

use std::collections::BTreeSet;

use sluicefs_proto::id::{InodeId, NodeId};
use sluicefs_proto::limits::{MAX_LISTING_ENTRIES, SMALL_FILE_BYTES};
use sluicefs_proto::message::query::Kind;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    Caller, Code, Extent, FileMap, FilesystemHeader, Found, Garbage, Inode, Judge, List, Listed,
    Listing, Lock, Locks, Query, Summary, Verdicts, mode,
};
use sluicefs_proto::shard::MAX_LIST_ENTRIES;
use sluicefs_raft::{Result, Rows};

use super::{access, keys, locks, names, orphans, stripes, xattrs};
use crate::refusal::{Checked, require};
use crate::table::Table;

const MAP_EXTENTS: usize = 128;
/// A listing carries the maps of small files with up to this many extents.
const LISTED_EXTENTS: u32 = 2;
const GARBAGE_STRIPES: usize = 256;

pub fn answer(rows: &dyn Rows, leader: NodeId, query: Query) -> Checked<Answer> {
    let header = rows.read(&keys::header())?.ok_or(Code::Busy)?;
    let caller = &query.caller.ok_or(Code::Invalid)?;
    Ok(match query.kind.ok_or(Code::Unsupported)? {
        Kind::Lookup(lookup) => {
            let parent = access::parent(rows, caller, lookup.parent, &lookup.name)?;
            let (entry, inode) = names::find(rows, parent.id, &lookup.name)?.unzip();
            let map = inode.map(|inode| with_small_map(rows, caller, inode)).transpose()?;
            Answer::Found(Box::new(Found { directory: Some(parent), entry, map }))
        }
        Kind::GetXattrs(request) => Answer::Xattrs(xattrs::get(rows, caller, &request)?),
        Kind::TestLock(test) => {
            let wanted = Lock { session: query.session, ..test.lock.ok_or(Code::Invalid)? };
            let rival = locks::rival(rows, test.inode, &wanted)?;
            Answer::Locks(Locks { locks: rival.into_iter().collect() })
        }
        Kind::GetInode(get) => Answer::Inode(access::inode(rows, get.inode)?),
        Kind::Open(open) => {
            let file = access::file(rows, open.inode)?;
            access::check(caller, &file, open.access & 0o7)?;
            Answer::Map(map(rows, file, 0, MAP_EXTENTS)?)
        }
        Kind::GetMap(get) => {
            let file = access::open_file(rows, caller, get.inode, mode::READ)?;
            Answer::Map(map(rows, file, get.offset, MAP_EXTENTS)?)
        }
        Kind::List(request) => Answer::Listing(list(rows, caller, request)?),
        Kind::GetSummary(_) => Answer::Summary(Summary {
            leader: leader.0,
            protection: header.protection,
            quota_bytes: header.quota_bytes,
            usage: Some(rows.read(&keys::tree_usage(InodeId::ROOT.0))?.unwrap_or_default()),
            generation: header.generation,
            sets: rows.list(&keys::sets().all(), usize::MAX)?,
            freeing: rows.any(&keys::orphans().all())? || rows.any(&keys::dead_stripes().all())?,
        }),
        Kind::GetGarbage(_) => Answer::Garbage(Garbage {
            reapable: rows.any(&keys::orphans().all())? && rows.any(&orphans::reapable(rows)?)?,
            dead: rows.list(&keys::dead_stripes().all(), GARBAGE_STRIPES)?,
        }),
        Kind::Judge(request) => Answer::Verdicts(judge(rows, &header, &request)?),
    })
}

fn map(rows: &dyn Rows, file: Inode, start: u64, limit: usize) -> Result<FileMap> {
    let span = keys::extents(file.id).from(start.saturating_add(1));
    let mut extents: Vec<Extent> = rows.list(&span, (limit + 1).min(file.extents as usize))?;
    let end = extents.get(limit).map_or(u64::MAX, |next| next.offset);
    extents.truncate(limit);
    let ids: BTreeSet<u64> = extents.iter().map(|extent| extent.stripe).collect();
    let stripes = ids.into_iter().map(|id| rows.read_linked(&keys::stripes().number(id)));
    Ok(FileMap { inode: Some(file), start, end, extents, stripes: stripes.collect::<Result<_>>()? })
}

fn with_small_map(rows: &dyn Rows, caller: &Caller, inode: Inode) -> Result<FileMap> {
    let is_small =
        inode.is_file() && inode.size <= SMALL_FILE_BYTES && inode.extents <= LISTED_EXTENTS;
    if is_small && access::allows(caller, &inode, mode::READ) {
        map(rows, inode, 0, MAP_EXTENTS)
    } else {
        Ok(FileMap { inode: Some(inode), ..FileMap::default() })
    }
}

fn list(rows: &dyn Rows, caller: &Caller, request: List) -> Checked<Listing> {
    let directory = access::directory(rows, request.directory)?;
    access::check(caller, &directory, mode::READ)?;
    let searchable = access::allows(caller, &directory, mode::EXECUTE);
    let limit = request.limit.clamp(1, MAX_LISTING_ENTRIES) as usize;
    let span = keys::listing(directory.id).from(request.after.saturating_add(1));
    let mut found = rows.list(&span, limit + 1)?;
    let complete = found.len() <= limit;
    found.truncate(limit);

    let mut entries = Vec::with_capacity(found.len());
    for entry in found {
        let mut inode = rows.read_linked(&keys::inode(entry.inode))?;
        if !searchable {
            inode = Inode { id: inode.id, mode: inode.mode & mode::TYPE, ..Inode::default() };
        }
        let map = if request.with_maps && searchable {
            with_small_map(rows, caller, inode)?
        } else {
            FileMap { inode: Some(inode), ..FileMap::default() }
        };
        entries.push(Listed { entry: Some(entry), map: Some(map) });
    }
    Ok(Listing { directory: Some(directory), entries, complete })
}

fn judge(rows: &dyn Rows, header: &FilesystemHeader, request: &Judge) -> Checked<Verdicts> {
    require(request.shards.len() <= MAX_LIST_ENTRIES, Code::Invalid)?;
    let verdict = |shard| stripes::is_garbage(rows, header, request.device, shard);
    Ok(Verdicts { garbage: request.shards.iter().map(verdict).collect::<Result<_>>()? })
}
