//! What a new inode starts with, and what chmod, chown, truncate and utimes do to one.

use super::{Ruling, access, acl, require};
use crate::limits::{FIRST_CURSOR, MAX_FILE_BYTES, MAX_TARGET_BYTES};
use crate::message::{Caller, Code, Create, Inode, NewTime, SetAttributes, mode};

/// The inode that `op` makes in `parent`, where its name is free.
pub fn new_inode(caller: &Caller, parent: &Inode, op: &Create, now_ns: i64) -> Ruling<Inode> {
    access::check(caller, parent, mode::WRITE)?;
    let mut inode = Inode {
        id: op.inode,
        mode: op.mode & (mode::TYPE | mode::PERMISSIONS),
        uid: caller.uid,
        gid: if parent.mode & mode::SETGID != 0 { parent.gid } else { caller.gid },
        links: 1,
        atime_ns: now_ns,
        mtime_ns: now_ns,
        ctime_ns: now_ns,
        parent: parent.id,
        ..Inode::default()
    };
    drop_foreign_setgid(caller, &mut inode);
    match op.mode & mode::TYPE {
        mode::FILE | mode::FIFO | mode::SOCKET => {}
        mode::BLOCK_DEVICE | mode::CHARACTER_DEVICE => {
            require(access::is_root(caller), Code::NotPermitted)?;
            inode.device = op.device;
        }
        mode::DIRECTORY => {
            require(parent.links < u32::MAX, Code::TooManyLinks)?;
            inode.mode |= parent.mode & mode::SETGID;
            inode.links = 2;
            inode.last_cursor = FIRST_CURSOR - 1;
        }
        mode::SYMLINK => {
            require(op.target.len() <= MAX_TARGET_BYTES, Code::NameTooLong)?;
            require(!op.target.is_empty(), Code::NotFound)?;
            require(!op.target.contains(&0), Code::Invalid)?;
            let (size, target) = (op.target.len() as u64, op.target.clone());
            return Ok(Inode { mode: mode::SYMLINK | 0o777, size, target, ..inode });
        }
        _ => return Err(Code::Invalid),
    }
    if parent.default_acl.is_empty() {
        inode.mode &= !(op.umask & 0o777);
    } else {
        acl::inherit(&mut inode, &parent.default_acl);
    }
    Ok(inode)
}

/// Whether the caller may make all the changes.
pub fn check(caller: &Caller, inode: &Inode, op: &SetAttributes) -> Ruling<()> {
    let (root, owner) = (access::is_root(caller), access::owns(caller, inode));
    let writer = access::allows(caller, inode, mode::WRITE);
    if let Some(size) = op.size {
        access::check_file(inode)?;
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

/// Makes the changes that [`check`] has allowed, all but that of the size.
pub fn change(caller: &Caller, inode: &mut Inode, op: &SetAttributes, now_ns: i64) {
    inode.uid = op.uid.unwrap_or(inode.uid);
    inode.gid = op.gid.unwrap_or(inode.gid);
    if (op.uid.is_some() || op.gid.is_some()) && !inode.is_directory() {
        drop_privileges(inode);
    }
    if let Some(permissions) = op.mode {
        inode.mode = inode.mode & mode::TYPE | permissions & mode::PERMISSIONS;
        drop_foreign_setgid(caller, inode);
        acl::follow_mode(inode);
    }
    let resolve = |time: NewTime| time.unix_ns.unwrap_or(now_ns);
    inode.atime_ns = op.atime.map_or(inode.atime_ns, resolve);
    inode.mtime_ns = op.mtime.map_or(inode.mtime_ns, resolve);
    inode.ctime_ns = now_ns;
}

/// What a change to a file's data does to its attributes.
pub fn mark_written(caller: &Caller, inode: &mut Inode, now_ns: i64) {
    (inode.mtime_ns, inode.ctime_ns) = (now_ns, now_ns);
    if !access::is_root(caller) {
        drop_privileges(inode);
    }
}

/// What a file that was created or removed under a write lease does to its directory's times.
pub fn mark_named(directory: &mut Inode, then_ns: i64) {
    (directory.mtime_ns, directory.ctime_ns) = (then_ns, directory.ctime_ns.max(then_ns));
}

/// Only root and the members of an inode's group may leave it set-group-id.
pub(super) fn drop_foreign_setgid(caller: &Caller, inode: &mut Inode) {
    if !access::is_root(caller) && !access::in_group(caller, inode.gid) {
        inode.mode &= !mode::SETGID;
    }
}

/// Clears the bits that make a program run as its owner or group.
fn drop_privileges(inode: &mut Inode) {
    let group_runs = inode.mode & 0o010 != 0;
    inode.mode &= !(mode::SETUID | if group_runs { mode::SETGID } else { 0 });
}
