//! A file's map from ranges to stripes, and the commits that change it.

use std::collections::BTreeSet;

use sluicefs_proto::limits::{MAX_COMMIT_WRITES, MAX_FILE_BYTES};
use sluicefs_proto::message::{
    Caller, Code, Commit, Extent, FileWrites, Inode, Session, Stripe, mode,
};
use sluicefs_raft::Result;

use super::edit::Edit;
use super::usage::Delta;
use super::{access, keys, sessions, stripes};
use crate::refusal::{Checked, require};
use crate::table::{Key, Stored, Table};

/// An overwrite usually meets one or two extents, and a truncate any number.
const SCAN_EXTENTS: usize = 8;

pub fn commit(
    edit: &mut Edit,
    caller: &Caller,
    session: &Session,
    op: Commit,
) -> Checked<Vec<Inode>> {
    let stripe = op.stripe.ok_or(Code::Invalid)?;
    require(sessions::may_commit(session, stripe.id), Code::Fenced)?;
    stripes::check_new(edit, &stripe)?;
    let writes = || op.files.iter().flat_map(|file| &file.writes);
    let distinct: BTreeSet<u64> = op.files.iter().map(|file| file.inode).collect();
    require(distinct.len() == op.files.len(), Code::Invalid)?;
    require(writes().count().max(op.files.len()) <= MAX_COMMIT_WRITES, Code::Invalid)?;
    let checked = op.files.iter().map(|file| check_writes(edit, caller, &stripe, file));
    let mut inodes = checked.collect::<Checked<Vec<Inode>>>()?;
    // Overwritten bytes hold their space until they are collected, so they give no credit.
    let added_bytes: u64 = writes().map(|write| u64::from(write.length)).sum();
    let quota_bytes = edit.header.quota_bytes;
    let fits =
        quota_bytes == 0 || edit.ledger.total_bytes(edit.rows())? + added_bytes <= quota_bytes;
    require(fits, Code::QuotaExceeded)?;

    stripes::add(&mut edit.writer, &stripe)?;
    edit.released.insert(stripe.id);
    for (file, inode) in op.files.iter().zip(&mut inodes) {
        for write in &file.writes {
            let extent = Extent {
                offset: write.offset.unwrap_or(inode.size),
                length: write.length,
                stripe: stripe.id,
                stripe_offset: write.stripe_offset,
            };
            punch(edit, inode, extent.offset, extent.end())?;
            insert(edit, inode, &extent)?;
            inode.size = inode.size.max(extent.end());
        }
        mark_written(edit, caller, inode, file.mtime_ns);
        edit.save(inode)?;
    }
    Ok(inodes)
}

fn check_writes(
    edit: &Edit,
    caller: &Caller,
    stripe: &Stripe,
    file: &FileWrites,
) -> Checked<Inode> {
    let inode = access::file(edit.rows(), file.inode)?;
    access::check_open(caller, &inode, mode::WRITE)?;
    let mut size = inode.size;
    for write in &file.writes {
        let stripe_end = write.stripe_offset.checked_add(write.length);
        let inside = stripe_end.is_some_and(|end| end <= stripe.length);
        require(write.length > 0 && inside, Code::Invalid)?;
        size = size.max(write.offset.unwrap_or(size).saturating_add(write.length.into()));
        require(size <= MAX_FILE_BYTES, Code::FileTooLarge)?;
    }
    Ok(inode)
}

pub fn mark_written(edit: &Edit, caller: &Caller, inode: &mut Inode, mtime_ns: i64) {
    inode.mtime_ns = mtime_ns;
    inode.previous_data_version = std::mem::replace(&mut inode.data_version, edit.index);
    if !access::is_root(caller) {
        inode.mode = access::without_privileges(inode.mode);
    }
}

/// Makes `start..end` a hole.
pub fn punch(edit: &mut Edit, inode: &mut Inode, start: u64, end: u64) -> Result<()> {
    while start < inode.size {
        let found =
            edit.rows().list_stored(&keys::extents(inode.id).from(start + 1), SCAN_EXTENTS)?;
        let mut removed = 0;
        for stored in found.iter().take_while(|stored| stored.record.offset < end) {
            let extent = stored.record;
            remove(edit, inode.id, stored)?;
            inode.stored_bytes -= u64::from(extent.length);
            edit.ledger.charge(inode, -Delta::bytes(extent.length));
            for kept in [extent.clip(0, start), extent.clip(end, u64::MAX)].iter().flatten() {
                insert(edit, inode, kept)?;
            }
            removed += 1;
        }
        if removed < SCAN_EXTENTS {
            break;
        }
    }
    Ok(())
}

fn insert(edit: &mut Edit, inode: &mut Inode, extent: &Extent) -> Result<()> {
    edit.writer.put(&keys::extents(inode.id).number(extent.end()), extent)?;
    edit.writer.put(&reference(inode.id, extent, edit.header.epoch), &())?;
    inode.stored_bytes += u64::from(extent.length);
    edit.ledger.charge(inode, Delta::bytes(extent.length));
    Ok(())
}

/// Removes an extent. If a snapshot preserves it, its stripe stays referred to.
pub fn remove(edit: &mut Edit, inode: u64, stored: &Stored<Extent>) -> Result<()> {
    let extent = &stored.record;
    edit.writer.delete(&keys::extents(inode).number(extent.end()))?;
    if !edit.writer.preserves(stored.born) {
        edit.writer.delete(&reference(inode, extent, stored.born))?;
        edit.released.insert(extent.stripe);
    }
    Ok(())
}

pub fn reference(inode: u64, extent: &Extent, born: u64) -> Key<()> {
    keys::references(extent.stripe).number(inode).number(extent.end()).number(born)
}
