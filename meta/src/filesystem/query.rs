//! Answers that change nothing.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use sluicefs_proto::id::InodeId;
use sluicefs_proto::limits::{MAX_LISTING_ENTRIES, SMALL_FILE_BYTES};
use sluicefs_proto::message::query::Kind;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    Caller, Code, Extent, FileMap, FilesystemHeader, Found, Inode, List, Listed, Listing, Lock,
    Locks, Query, SetDetail, Snapshots, Stripe, Stripes, Summary, mode,
};
use sluicefs_raft::{Result, Rows};

use super::order::{self, promises};
use super::snapshots::{frozen, prune};
use super::{
    access, accounts, compaction, examine, expiries, extents, keys, locks, names, policies, quotas,
    sets, upkeep, xattrs,
};
use crate::refusal::Checked;
use crate::table::Table;

const MAP_EXTENTS: usize = 128;
/// A listing carries the maps of small files with up to this many extents.
const LISTED_EXTENTS: u32 = 2;

/// A summary is left for the service to add the group's members to.
pub fn answer(rows: &dyn Rows, query: Query) -> Checked<Answer> {
    let header = rows.read(&keys::header())?.ok_or(Code::Busy)?;
    let asker = (&query.caller.ok_or(Code::Invalid)?, query.session);
    let mut kind = query.kind.ok_or(Code::Unsupported)?;
    let mut none = 0;
    let subject = frozen::subject(&mut kind).unwrap_or(&mut none);
    let id = InodeId(std::mem::replace(subject, InodeId(*subject).live().0));
    match frozen::snapshot_of(rows, id.0, query.snapshot_epoch)? {
        _ if id == InodeId::SNAPSHOTS => frozen::answer(rows, &header, &kind),
        None => answer_from(rows, header, asker, kind),
        Some(snapshot) => {
            let mut answer =
                frozen::read(rows, id.0, |past, _| answer_from(past, header, asker, kind))?;
            frozen::mark(&mut answer, &snapshot);
            Ok(answer)
        }
    }
}

fn answer_from(
    rows: &dyn Rows,
    header: FilesystemHeader,
    (caller, session): (&Caller, u64),
    kind: Kind,
) -> Checked<Answer> {
    Ok(match kind {
        Kind::Lookup(lookup) => {
            let parent = access::parent(rows, caller, lookup.parent, &lookup.name)?;
            let (entry, inode) = names::find(rows, parent.id, &lookup.name)?.unzip();
            let map = inode.map(|inode| with_small_map(rows, caller, inode)).transpose()?;
            Answer::Found(Box::new(Found { directory: Some(parent), entry, map }))
        }
        Kind::GetXattrs(request) => Answer::Xattrs(xattrs::get(rows, caller, &request)?),
        Kind::TestLock(test) => {
            let wanted = Lock { session, ..test.lock.ok_or(Code::Invalid)? };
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
        Kind::GetSummary(ask) => Answer::Summary(Summary {
            protection: header.protection,
            quota_bytes: header.quota_bytes,
            usage: Some(rows.read(&keys::tree_usage(InodeId::ROOT.0))?.unwrap_or_default()),
            placement_version: header.placement_version,
            sets: if ask.sets() == SetDetail::Counted { sets::in_use(rows)? } else { Vec::new() },
            retired_devices: sets::retired(rows)?,
            promised_bytes: header.promised_bytes,
            quota_files: quotas::account(rows, &header, InodeId::ROOT.0, 0)?.limits().files,
            has_quotas: header.quotas > 0,
            feature_level: header.feature_level,
            freeing: prune::is_due(&header)
                || rows.any(&keys::orphans().all())?
                || rows.any(&keys::dead_stripes().all())?
                || rows.any(&keys::thinned_stripes().all())?,
            ..Summary::default()
        }),
        Kind::GetUsage(ask) => {
            Answer::Accounts(accounts::of_directory(rows, &header, caller, ask)?)
        }
        Kind::ListOwners(ask) => Answer::Accounts(accounts::of_owners(rows, &header, ask.from)?),
        Kind::ListQuotas(_) => Answer::Accounts(accounts::with_quotas(rows, &header)?),
        Kind::GetQuotas(ask) => Answer::Accounts(accounts::applying(rows, caller, ask.inode)?),
        Kind::Examine(ask) => Answer::Examination(examine::page(rows, caller, &ask)?),
        Kind::ListPromises(ask) => Answer::Promises(promises::list(rows, session, ask)?),
        Kind::GetOrder(_) => {
            let member = rows.read(&keys::sessions().number(session))?.and_then(|it| it.member);
            let id = member.unwrap_or_default().order;
            let (mut state, bar) =
                (order::state(rows, &header, id)?, order::bars::of(rows, id, caller.uid)?);
            state.bar = member.and(bar);
            Answer::OrderState(state)
        }
        Kind::ListExpiries(ask) => Answer::Expiries(expiries::list(rows, caller, ask)?),
        Kind::GetGarbage(_) => Answer::Garbage(upkeep::garbage(rows, &header)?),
        Kind::ListSnapshots(_) => {
            Answer::Snapshots(Snapshots { snapshots: frozen::list(rows, &header)? })
        }
        Kind::ListPolicies(_) => Answer::Policies(policies::list(rows)?),
        Kind::ListReceipts(ask) => Answer::Receipts(policies::receipts(rows, &ask)?),
        Kind::Judge(ask) => Answer::Verdicts(upkeep::judge(rows, &header, &ask)?),
        Kind::ListStripes(ask) => Answer::Stripes(upkeep::list_stripes(rows, &ask)?),
        Kind::GetStripe(ask) => {
            let stripes = rows.read(&keys::stripes().number(ask.stripe))?.into_iter().collect();
            Answer::Stripes(Stripes { stripes, next: 0 })
        }
        Kind::ListCandidates(ask) => Answer::Candidates(upkeep::list_candidates(rows, &ask)?),
        Kind::ListReferences(ask) => {
            Answer::References(compaction::references(rows, &header, &ask)?)
        }
        Kind::GetScrubMark(ask) => {
            Answer::ScrubMark(rows.read(&keys::scrub_mark(ask.device))?.unwrap_or_default())
        }
    })
}

fn map(rows: &dyn Rows, file: Inode, start: u64, limit: usize) -> Result<FileMap> {
    let span = extents::from(&file, start);
    let mut extents: Vec<Extent> = rows.list(&span, (limit + 1).min(file.extents as usize))?;
    let end = extents.get(limit).map_or(u64::MAX, |next| next.offset);
    extents.truncate(limit);
    let ids: BTreeSet<u64> = extents.iter().map(|extent| extent.stripe).collect();
    let stripes = ids.into_iter().map(|id| rows.read_linked(&keys::stripes().number(id)));
    Ok(FileMap { inode: Some(file), start, end, extents, stripes: stripes.collect::<Result<_>>()? })
}

fn without_map(inode: Inode) -> FileMap {
    FileMap { inode: Some(inode), ..FileMap::default() }
}

fn gets_small_map(caller: &Caller, inode: &Inode) -> bool {
    let is_small =
        inode.is_file() && inode.size <= SMALL_FILE_BYTES && inode.extents <= LISTED_EXTENTS;
    is_small && access::allows(caller, inode, mode::READ)
}

fn with_small_map(rows: &dyn Rows, caller: &Caller, inode: Inode) -> Result<FileMap> {
    if gets_small_map(caller, &inode) {
        map(rows, inode, 0, MAP_EXTENTS)
    } else {
        Ok(without_map(inode))
    }
}

/// The same in one search for most files, since a directory's files share a few `stripes`.
fn listed_map(
    rows: &dyn Rows,
    caller: &Caller,
    id: u64,
    stripes: &mut BTreeMap<u64, Stripe>,
) -> Result<FileMap> {
    let (inode, extents) = rows.read_linked_with(&keys::inode(id), &keys::extents(id).all(), 1)?;
    let ([extent], 1, true) = (&extents[..], inode.extents, gets_small_map(caller, &inode)) else {
        return with_small_map(rows, caller, inode);
    };
    let stripe = match stripes.entry(extent.stripe) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => new.insert(rows.read_linked(&keys::stripes().number(extent.stripe))?),
    };
    Ok(FileMap { end: u64::MAX, extents, stripes: vec![stripe.clone()], ..without_map(inode) })
}

fn list(rows: &dyn Rows, caller: &Caller, request: List) -> Checked<Listing> {
    let directory = access::directory(rows, request.directory)?;
    access::check(caller, &directory, mode::READ)?;
    let searchable = access::allows(caller, &directory, mode::EXECUTE);
    let limit = request.limit.clamp(1, MAX_LISTING_ENTRIES) as usize;
    // In a snapshot, this spares it the entries that have come since.
    let span = keys::listing(directory.id)
        .within(request.after.saturating_add(1)..directory.last_cursor + 1);
    let mut found = rows.list(&span, limit + 1)?;
    let complete = found.len() <= limit;
    found.truncate(limit);

    let (mut entries, mut stripes) = (Vec::with_capacity(found.len()), BTreeMap::new());
    for entry in found {
        let map = if request.with_maps && searchable {
            listed_map(rows, caller, entry.inode, &mut stripes)?
        } else {
            let mut inode = rows.read_linked(&keys::inode(entry.inode))?;
            if !searchable {
                inode = Inode { id: inode.id, mode: inode.mode & mode::TYPE, ..Inode::default() };
            }
            without_map(inode)
        };
        entries.push(Listed { entry: Some(entry), map: Some(map) });
    }
    Ok(Listing { directory: Some(directory), entries, complete })
}
