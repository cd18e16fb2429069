//! What keepers are told of the work that there is, and what they tell of the work that is done.

use std::collections::BTreeSet;

use sluicefs_proto::id::lot;
use sluicefs_proto::message::{
    Candidates, Code, FilesystemHeader, Garbage, Judge, ListCandidates, ListStripes, Pointer,
    Stripes, Upkeep, Verdicts,
};
use sluicefs_proto::shard::MAX_LIST_ENTRIES;
use sluicefs_raft::{Result, Rows};

use super::edit::Edit;
use super::snapshots::prune;
use super::{compaction, expiries, keys, orphans, policies, sessions, stripes};
use crate::refusal::{Checked, require};
use crate::table::Table;

const PAGE: usize = 256;
/// Index rows that one listing looks through for a keeper's share.
const SCANNED_ROWS: usize = 4096;

pub fn apply(edit: &mut Edit, upkeep: Upkeep) -> Result<()> {
    for stripe in upkeep.forget {
        edit.writer.delete(&keys::dead_stripes().number(stripe))?;
    }
    for seen in &upkeep.compacted_stripes {
        compaction::dismiss(edit, keys::thinned_stripes(), seen)?;
    }
    for seen in &upkeep.compacted_files {
        compaction::dismiss(edit, keys::fragmented_files(), seen)?;
    }
    if let Some(mark) = upkeep.scrubbed {
        edit.writer.put(&keys::scrub_mark(mark.device), &mark)?;
    }
    upkeep.void_expiries.iter().try_for_each(|seen| expiries::void(edit, seen))?;
    if let Some(report) = upkeep.report {
        policies::record(edit, *report, &upkeep.receipts)?;
    }
    if upkeep.reap { orphans::reap(edit).and_then(|()| prune::step(edit)) } else { Ok(()) }
}

pub fn garbage(rows: &dyn Rows, header: &FilesystemHeader) -> Result<Garbage> {
    let dead = rows.list(&keys::dead_stripes().all(), PAGE)?;
    let named: BTreeSet<u32> =
        dead.iter().flat_map(|it| &it.chunks).map(|chunk| chunk.set).collect();
    let read =
        |id: u32| Ok(rows.read_linked(&keys::sets().number(id.into()))?.set.unwrap_or_default());
    Ok(Garbage {
        reapable: prune::is_due(header)
            || rows.any(&keys::orphans().all())? && rows.any(&orphans::reapable(rows)?)?,
        sets: named.into_iter().map(read).collect::<Result<_>>()?,
        dead,
    })
}

pub fn judge(rows: &dyn Rows, header: &FilesystemHeader, ask: &Judge) -> Checked<Verdicts> {
    require(ask.shards.len() <= MAX_LIST_ENTRIES, Code::Invalid)?;
    let oldest_shift = sessions::oldest_shift(rows, header)?;
    let verdict = |shard| stripes::is_garbage(rows, header, oldest_shift, ask.device, shard);
    Ok(Verdicts { garbage: ask.shards.iter().map(verdict).collect::<Result<_>>()? })
}

pub fn list_stripes(rows: &dyn Rows, ask: &ListStripes) -> Result<Stripes> {
    let index =
        if ask.unsettled { keys::unsettled_stripes(ask.set) } else { keys::set_stripes(ask.set) };
    let limit = SCANNED_ROWS.min(PAGE * ask.keepers.max(1) as usize);
    let found = rows.list(&index.from(ask.after.saturating_add(1)), limit)?;
    let mut page = Stripes::default();
    for &Pointer { id } in &found {
        if lot(id).checked_rem(ask.keepers.into()).is_none_or(|keeper| keeper == ask.keeper.into())
        {
            page.stripes.push(rows.read_linked(&keys::stripes().number(id))?);
        }
        page.next = id;
        if page.stripes.len() == PAGE {
            return Ok(page);
        }
    }
    Ok(Stripes { next: if found.len() < limit { 0 } else { page.next }, ..page })
}

pub fn list_candidates(rows: &dyn Rows, ask: &ListCandidates) -> Result<Candidates> {
    let table = if ask.files { keys::fragmented_files() } else { keys::thinned_stripes() };
    Ok(Candidates { candidates: rows.list(&table.from(ask.after.saturating_add(1)), PAGE)? })
}
