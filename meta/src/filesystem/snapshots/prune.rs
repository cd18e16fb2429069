//! Freeing the versions that no snapshot shows any more, a step at a time.

use sluicefs_proto::message::FilesystemHeader;
use sluicefs_raft::Result;

use super::super::edit::Edit;
use super::super::{extents, keys};
use crate::table::history::{Preserved, preserved};

/// The most records that one entry frees or passes over, so that it delays other calls little.
const STEP_RECORDS: usize = 1024;

pub fn is_due(header: &FilesystemHeader) -> bool {
    header.prune_from != 0
}

/// Has it look at the versions that died in these epochs.
pub fn add(header: &mut FilesystemHeader, from: u64, through: u64) {
    header.prune_from = if is_due(header) { header.prune_from.min(from) } else { from };
    header.prune_through = header.prune_through.max(through);
}

pub fn step(edit: &mut Edit) -> Result<()> {
    let snapshots = if is_due(&edit.header) { super::all(edit.rows())? } else { Vec::new() };
    let mut budget = STEP_RECORDS;
    while is_due(&edit.header) && budget > 0 {
        let next = preserved(edit.rows(), (edit.header.prune_from, 0), 1)?.pop().map(|it| it.died);
        let Some(died) = next.filter(|&died| died <= edit.header.prune_through) else {
            (edit.header.prune_from, edit.header.prune_through) = (0, 0);
            break;
        };
        // Of those that died then, the last snapshot before it shows all that any does.
        let last = snapshots.iter().rfind(|it| it.epoch < died).map_or(0, |it| it.epoch);
        let unseen = |limit| {
            let found = preserved(edit.rows(), (died, last + 1), limit)?.into_iter();
            Result::Ok(Vec::from_iter(found.take_while(|it| it.died == died)))
        };
        // Most epochs have none, and their neighbours' versions needn't be read.
        let unseen = if unseen(1)?.is_empty() { Vec::new() } else { unseen(budget)? };
        edit.header.prune_from = died + u64::from(unseen.len() < budget);
        budget -= unseen.len().max(1);
        unseen.iter().try_for_each(|version| discard(edit, version))?;
    }
    Ok(())
}

fn discard(edit: &mut Edit, version: &Preserved) -> Result<()> {
    let inode = version.inode()?;
    if let Some(extent) = version.read_as(edit.rows(), &keys::extents(inode))? {
        extents::release(edit, inode, &extent, version.born)?;
    }
    edit.writer.discard(version)
}
