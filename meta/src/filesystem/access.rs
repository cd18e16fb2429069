//! Finding inodes, and whether a caller may use them. Library users have no kernel to check this.

use sluicefs_proto::limits::MAX_NAME_BYTES;
use sluicefs_proto::message::{Caller, Code, Inode, mode};
use sluicefs_raft::Rows;

use super::keys;
use crate::refusal::{Checked, require};
use crate::table::Table;

pub fn inode(rows: &dyn Rows, id: u64) -> Checked<Inode> {
    Ok(rows.read(&keys::inode(id))?.ok_or(Code::Stale)?)
}

pub fn file(rows: &dyn Rows, id: u64) -> Checked<Inode> {
    let file = inode(rows, id)?;
    require(!file.is_directory(), Code::IsDirectory)?;
    require(file.is_file(), Code::Invalid)?;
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
    check(caller, &parent, mode::EXECUTE)?;
    require(name.len() <= MAX_NAME_BYTES, Code::NameTooLong)?;
    let reserved = matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0);
    require(!reserved, Code::Invalid)?;
    Ok(parent)
}

pub fn is_root(caller: &Caller) -> bool {
    caller.uid == 0
}

pub fn owns(caller: &Caller, inode: &Inode) -> bool {
    is_root(caller) || caller.uid == inode.uid
}

pub fn in_group(caller: &Caller, gid: u32) -> bool {
    caller.gid == gid || caller.groups.contains(&gid)
}

pub fn allows(caller: &Caller, inode: &Inode, access: u32) -> bool {
    if is_root(caller) {
        return access & mode::EXECUTE == 0 || inode.is_directory() || inode.mode & 0o111 != 0;
    }
    let shift = if caller.uid == inode.uid {
        6
    } else if in_group(caller, inode.gid) {
        3
    } else {
        0
    };
    inode.mode >> shift & access == access
}

pub fn check(caller: &Caller, inode: &Inode, access: u32) -> Checked<()> {
    require(allows(caller, inode, access), Code::AccessDenied)
}

/// Access through an open file. Opens leave no record here, and a file may be created read-only
/// and then written, so its owner, who could change the mode anyway, always has access.
pub fn check_open(caller: &Caller, inode: &Inode, access: u32) -> Checked<()> {
    let runs = access == mode::READ && allows(caller, inode, mode::EXECUTE);
    require(owns(caller, inode) || runs || allows(caller, inode, access), Code::AccessDenied)
}

pub fn check_removal(caller: &Caller, parent: &Inode, child: &Inode) -> Checked<()> {
    check(caller, parent, mode::WRITE)?;
    let guarded = parent.mode & mode::STICKY != 0;
    require(!guarded || owns(caller, parent) || owns(caller, child), Code::NotPermitted)
}

/// The mode without the bits that make a program run as its owner or group.
pub fn without_privileges(mode: u32) -> u32 {
    let group_runs = mode & 0o010 != 0;
    mode & !(mode::SETUID | if group_runs { mode::SETGID } else { 0 })
}
