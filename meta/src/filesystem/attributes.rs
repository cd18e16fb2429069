//! chmod, chown, truncate and utimes.

use sluicefs_proto::limits::MAX_FILE_BYTES;
use sluicefs_proto::message::{Caller, Code, Inode, NewTime, SetAttributes, mode};

use super::edit::Edit;
use super::{access, extents};
use crate::refusal::{Checked, require};

pub fn set(edit: &mut Edit, caller: &Caller, op: &SetAttributes) -> Checked<Inode> {
    let mut inode = access::inode(edit.rows(), op.inode)?;
    check(caller, &inode, op)?;

    if let Some(size) = op.size {
        extents::punch(edit, &mut inode, size, u64::MAX)?;
        inode.size = size;
        extents::mark_written(edit, caller, &mut inode, edit.now_ns);
    }
    if let Some(uid) = op.uid {
        edit.ledger.change_owner(&inode, uid);
        inode.uid = uid;
    }
    inode.gid = op.gid.unwrap_or(inode.gid);
    if (op.uid.is_some() || op.gid.is_some()) && !inode.is_directory() {
        inode.mode = access::without_privileges(inode.mode);
    }
    if let Some(permissions) = op.mode {
        inode.mode = inode.mode & mode::TYPE | permissions & mode::PERMISSIONS;
        if !access::is_root(caller) && !access::in_group(caller, inode.gid) {
            inode.mode &= !mode::SETGID;
        }
    }
    let resolve = |time: NewTime| time.unix_ns.unwrap_or(edit.now_ns);
    inode.atime_ns = op.atime.map_or(inode.atime_ns, resolve);
    inode.mtime_ns = op.mtime.map_or(inode.mtime_ns, resolve);
    edit.save(&mut inode)?;
    Ok(inode)
}

fn check(caller: &Caller, inode: &Inode, op: &SetAttributes) -> Checked<()> {
    let (root, owner) = (access::is_root(caller), access::owns(caller, inode));
    let writer = access::allows(caller, inode, mode::WRITE);
    if let Some(size) = op.size {
        require(!inode.is_directory(), Code::IsDirectory)?;
        require(inode.is_file(), Code::Invalid)?;
        require(writer || owner && op.through_handle, Code::AccessDenied)?;
        require(size <= MAX_FILE_BYTES, Code::FileTooLarge)?;
    }
    if let Some(uid) = op.uid {
        require(root || owner && uid == inode.uid, Code::NotPermitted)?;
    }
    if let Some(gid) = op.gid {
        let member = gid == inode.gid || access::in_group(caller, gid);
        require(root || owner && member, Code::NotPermitted)?;
    }
    if let Some(permissions) = op.mode {
        // The kernel drops set-id bits in the name of whoever writes to the file.
        let changed = (permissions ^ inode.mode) & mode::PERMISSIONS;
        let drops = changed & !(inode.mode & (mode::SETUID | mode::SETGID)) == 0 && changed != 0;
        require(owner || writer && drops && inode.is_file(), Code::NotPermitted)?;
    }
    for time in [op.atime, op.mtime].into_iter().flatten() {
        match time.unix_ns {
            Some(_) => require(owner, Code::NotPermitted)?,
            None => require(owner || writer, Code::AccessDenied)?,
        }
    }
    Ok(())
}
