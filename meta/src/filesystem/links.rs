//! Which directories hold an inode's names.
//!
//! `Inode.parent` stands for one name, and the inode counts toward that directory's tree. Only
//! further names have records, from which another parent is picked when that name goes.

use sluicefs_proto::message::{Inode, MoreNames};
use sluicefs_raft::{Error, Result};

use super::edit::Edit;
use super::{expiries, keys, orphans, quotas, write_leases};
use crate::table::Table;

/// Counts another name. The caller saves the inode.
pub fn add(edit: &mut Edit, inode: &mut Inode, directory: u64) -> Result<()> {
    inode.links += 1;
    add_record(edit, inode.id, directory)
}

/// Takes away one of its names in `directory`, and saves it.
pub fn remove(edit: &mut Edit, mut inode: Inode, directory: u64) -> Result<()> {
    if inode.is_directory() {
        inode.links = 1;
        write_leases::forget(edit, inode.id)?;
        quotas::forget(edit, inode.id)?;
        expiries::forget(edit, inode.id)?;
    }
    inode.links -= 1;
    if inode.links == 0 {
        orphans::abandon(edit, &mut inode)?;
    } else if !take_record(edit, inode.id, directory)? {
        let heir = edit.rows().list(&keys::more_names(inode.id).all(), 1)?.pop();
        let heir =
            heir.ok_or_else(|| Error::Corrupt(format!("inode {} lacks a name", inode.id)))?;
        take_record(edit, inode.id, heir.directory)?;
        set_parent(edit, &mut inode, heir.directory)?;
    }
    edit.save(&mut inode)
}

/// Gives back a name that [`remove`] took, and saves it. It must have been pinned since.
pub fn restore(edit: &mut Edit, mut inode: Inode, directory: u64) -> Result<()> {
    if inode.links > 0 {
        add(edit, &mut inode, directory)?;
    } else {
        (inode.links, inode.parent) = (1 + u32::from(inode.is_directory()), directory);
        inode.orphaned_at = 0;
        edit.ledger.enter_tree(&inode);
    }
    edit.save(&mut inode)
}

/// Moves one of its names, and saves it.
pub fn shift(edit: &mut Edit, inode: &mut Inode, from: u64, to: u64) -> Result<()> {
    if inode.is_directory() {
        expiries::forget(edit, inode.id)?;
    }
    if from != to && from == inode.parent {
        set_parent(edit, inode, to)?;
    } else if from != to {
        take_record(edit, inode.id, from)?;
        add_record(edit, inode.id, to)?;
    }
    edit.save(inode)
}

fn set_parent(edit: &mut Edit, inode: &mut Inode, directory: u64) -> Result<()> {
    edit.ledger.transfer(&mut edit.writer, inode, directory)?;
    inode.parent = directory;
    Ok(())
}

fn add_record(edit: &mut Edit, inode: u64, directory: u64) -> Result<()> {
    let key = keys::more_names(inode).number(directory);
    let count = edit.rows().read(&key)?.map_or(0, |more| more.count) + 1;
    edit.writer.put(&key, &MoreNames { directory, count })
}

/// False if it has no further name there.
fn take_record(edit: &mut Edit, inode: u64, directory: u64) -> Result<bool> {
    let key = keys::more_names(inode).number(directory);
    match edit.rows().read(&key)? {
        None => return Ok(false),
        Some(MoreNames { count: ..=1, .. }) => edit.writer.delete(&key)?,
        Some(more) => edit.writer.put(&key, &MoreNames { count: more.count - 1, ..more })?,
    }
    Ok(true)
}
