//! Whether a caller may use an inode.

use super::{Ruling, acl, require};
use crate::limits::MAX_NAME_BYTES;
use crate::message::{Caller, Code, Inode, mode};

/// Whether the caller is the superuser.
pub fn is_root(caller: &Caller) -> bool {
    caller.uid == 0
}

/// Whether the caller has an owner's rights.
pub fn owns(caller: &Caller, inode: &Inode) -> bool {
    is_root(caller) || caller.uid == inode.uid
}

/// Whether the caller is a member of the group.
pub fn in_group(caller: &Caller, gid: u32) -> bool {
    caller.gid == gid || caller.groups.contains(&gid)
}

/// Whether the caller has all of `access`, which is made of [`mode::READ`] and its like.
pub fn allows(caller: &Caller, inode: &Inode, access: u32) -> bool {
    if is_root(caller) {
        return access & mode::EXECUTE == 0 || inode.is_directory() || inode.mode & 0o111 != 0;
    }
    let shift = if caller.uid == inode.uid {
        6
    } else if !inode.access_acl.is_empty() && inode.mode & 0o070 != 0 {
        return acl::allows(caller, inode, access);
    } else if in_group(caller, inode.gid) {
        3
    } else {
        0
    };
    inode.mode >> shift & access == access
}

/// Refuses a caller that lacks some of `access`.
pub fn check(caller: &Caller, inode: &Inode, access: u32) -> Ruling<()> {
    require(allows(caller, inode, access), Code::AccessDenied)
}

/// Access through an open file. Opens leave no record, and a file may be created read-only and
/// then written, so its owner, who could change the mode anyway, always has access.
pub fn check_open(caller: &Caller, inode: &Inode, access: u32) -> Ruling<()> {
    let runs = access == mode::READ && allows(caller, inode, mode::EXECUTE);
    require(owns(caller, inode) || runs || allows(caller, inode, access), Code::AccessDenied)
}

/// Whether the caller may find, add or remove `name` in the directory, as far as searching goes.
pub fn check_search(caller: &Caller, directory: &Inode, name: &[u8]) -> Ruling<()> {
    require(directory.is_directory(), Code::NotDirectory)?;
    require(directory.links > 0, Code::NotFound)?;
    check(caller, directory, mode::EXECUTE)?;
    require(name.len() <= MAX_NAME_BYTES, Code::NameTooLong)?;
    let reserved = matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0);
    require(!reserved, Code::Invalid)
}

/// Whether the caller may take the child's name out of the parent.
pub fn check_removal(caller: &Caller, parent: &Inode, child: &Inode) -> Ruling<()> {
    check(caller, parent, mode::WRITE)?;
    let guarded = parent.mode & mode::STICKY != 0;
    require(!guarded || owns(caller, parent) || owns(caller, child), Code::NotPermitted)
}

/// Only regular files have data.
pub fn check_file(inode: &Inode) -> Ruling<()> {
    require(!inode.is_directory(), Code::IsDirectory)?;
    require(inode.is_file(), Code::Invalid)
}
