//! Finding the inodes that an operation names, for a caller that may use them.

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::{Caller, Code, Inode};
pub use sluicefs_proto::posix::access::*;
use sluicefs_raft::{Result, Rows};

use super::keys;
use crate::refusal::{Checked, require};
use crate::table::Table;

pub fn inode(rows: &dyn Rows, id: u64) -> Checked<Inode> {
    Ok(rows.read(&keys::inode(id))?.ok_or(Code::Stale)?)
}

pub fn file(rows: &dyn Rows, id: u64) -> Checked<Inode> {
    let file = inode(rows, id)?;
    check_file(&file)?;
    Ok(file)
}

/// A file that the caller has open, for `access`.
pub fn open_file(rows: &dyn Rows, caller: &Caller, id: u64, access: u32) -> Checked<Inode> {
    let file = file(rows, id)?;
    check_open(caller, &file, access)?;
    Ok(file)
}

/// A directory that has not been removed.
pub fn directory(rows: &dyn Rows, id: u64) -> Checked<Inode> {
    let directory = rows.read(&keys::inode(id))?.ok_or(Code::NotFound)?;
    require(directory.is_directory(), Code::NotDirectory)?;
    require(directory.links > 0, Code::NotFound)?;
    Ok(directory)
}

/// The directory in which `caller` wants to find, add or remove `name`.
pub fn parent(rows: &dyn Rows, caller: &Caller, id: u64, name: &[u8]) -> Checked<Inode> {
    let parent = directory(rows, id)?;
    check_search(caller, &parent, name)?;
    Ok(parent)
}

/// Whether `directory`, which has a name, is `ancestor` or lies beneath it.
pub fn is_within(rows: &dyn Rows, mut directory: u64, ancestor: u64) -> Result<bool> {
    while directory != ancestor && directory != InodeId::ROOT.0 {
        directory = rows.read_linked(&keys::inode(directory))?.parent;
    }
    Ok(directory == ancestor)
}
