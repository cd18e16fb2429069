//! Operations that add, remove and move directory entries.

use sluicefs_proto::id::InodeId;
use sluicefs_proto::limits::{FIRST_CURSOR, MAX_TARGET_BYTES};
use sluicefs_proto::message::{Caller, Code, Create, Entry, Inode, Remove, Rename, Session, mode};
use sluicefs_raft::{Result, Rows};

use super::edit::Edit;
use super::usage::Delta;
use super::{access, keys, orphans, sessions};
use crate::refusal::{Checked, require};
use crate::table::Table;

pub fn find(rows: &dyn Rows, parent: u64, name: &[u8]) -> Result<Option<(Entry, Inode)>> {
    let Some(entry) = rows.read(&keys::entry(parent, name))? else { return Ok(None) };
    let inode = rows.read_linked(&keys::inode(entry.inode))?;
    Ok(Some((entry, inode)))
}

pub fn create(edit: &mut Edit, caller: &Caller, session: &Session, op: Create) -> Checked<Inode> {
    let rows = edit.rows();
    let parent = access::parent(rows, caller, op.parent, &op.name)?;
    require(rows.read(&keys::entry(parent.id, &op.name))?.is_none(), Code::Exists)?;
    access::check(caller, &parent, mode::WRITE)?;
    require(sessions::holds_inode(session, op.inode), Code::Fenced)?;
    require(rows.read(&keys::inode(op.inode))?.is_none(), Code::Fenced)?;

    let inherits = parent.mode & mode::SETGID != 0;
    let mut inode = Inode {
        id: op.inode,
        mode: op.mode & (mode::TYPE | mode::PERMISSIONS),
        uid: caller.uid,
        gid: if inherits { parent.gid } else { caller.gid },
        links: 1,
        atime_ns: edit.now_ns,
        mtime_ns: edit.now_ns,
        data_version: edit.index,
        parent: parent.id,
        ..Inode::default()
    };
    match op.mode & mode::TYPE {
        mode::FILE if access::is_root(caller) || access::in_group(caller, inode.gid) => {}
        mode::FILE => inode.mode &= !mode::SETGID,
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
            inode.mode = mode::SYMLINK | 0o777;
            inode.size = op.target.len() as u64;
            inode.target = op.target;
        }
        _ => return Err(Code::Unsupported.into()),
    }

    edit.save(&mut inode)?;
    edit.ledger.charge(&inode, Delta::of(&inode));
    Ok(add_entry(edit, parent.id, op.name, &inode, None).map(|()| inode)?)
}

pub fn remove(edit: &mut Edit, caller: &Caller, op: &Remove) -> Checked<()> {
    let parent = access::parent(edit.rows(), caller, op.parent, &op.name)?;
    let (entry, child) = find(edit.rows(), parent.id, &op.name)?.ok_or(Code::NotFound)?;
    access::check_removal(caller, &parent, &child)?;
    check_replaceable(edit.rows(), &child, op.directory)?;
    remove_entry(edit, parent.id, &entry, &child)?;
    Ok(drop_link(edit, child)?)
}

pub fn rename(edit: &mut Edit, caller: &Caller, op: Rename) -> Checked<()> {
    let rows = edit.rows();
    let from = access::parent(rows, caller, op.parent, &op.name)?;
    let to = access::parent(rows, caller, op.new_parent, &op.new_name)?;
    let (entry, mut moved) = find(rows, from.id, &op.name)?.ok_or(Code::NotFound)?;
    let replaced = find(rows, to.id, &op.new_name)?;
    require(replaced.is_none() || !op.no_replace, Code::Exists)?;
    if replaced.as_ref().is_some_and(|(_, inode)| inode.id == moved.id) {
        return Ok(());
    }
    access::check_removal(caller, &from, &moved)?;
    access::check(caller, &to, mode::WRITE)?;
    if moved.is_directory() && from.id != to.id {
        require(!is_within(rows, to.id, moved.id)?, Code::Invalid)?;
        require(to.links < u32::MAX, Code::TooManyLinks)?;
        access::check(caller, &moved, mode::WRITE)?;
    }
    if let Some((_, inode)) = &replaced {
        access::check_removal(caller, &to, inode)?;
        check_replaceable(rows, inode, moved.is_directory())?;
    }

    // A listing in progress sees a replaced name once, and doesn't meet a renamed file again.
    let mut cursor = (from.id == to.id).then_some(entry.cursor);
    if let Some((entry, inode)) = replaced {
        cursor = Some(entry.cursor);
        remove_entry(edit, to.id, &entry, &inode)?;
        drop_link(edit, inode)?;
    }
    remove_entry(edit, from.id, &entry, &moved)?;
    add_entry(edit, to.id, op.new_name, &moved, cursor)?;
    if from.id != to.id {
        edit.ledger.transfer(&mut edit.writer, &moved, to.id)?;
        moved.parent = to.id;
    }
    Ok(edit.save(&mut moved)?)
}

/// Whether `inode` can give way to a directory or, if not `by_directory`, to anything else.
fn check_replaceable(rows: &dyn Rows, inode: &Inode, by_directory: bool) -> Checked<()> {
    match (inode.is_directory(), by_directory) {
        (true, true) => require(!rows.any(&keys::listing(inode.id).all())?, Code::NotEmpty),
        (true, false) => Err(Code::IsDirectory.into()),
        (false, true) => Err(Code::NotDirectory.into()),
        (false, false) => Ok(()),
    }
}

fn is_within(rows: &dyn Rows, mut directory: u64, ancestor: u64) -> Result<bool> {
    while directory != ancestor && directory != InodeId::ROOT.0 {
        directory = rows.read_linked(&keys::inode(directory))?.parent;
    }
    Ok(directory == ancestor)
}

fn add_entry(
    edit: &mut Edit,
    parent: u64,
    name: Vec<u8>,
    child: &Inode,
    cursor: Option<u64>,
) -> Result<()> {
    let mut directory = edit.rows().read_linked(&keys::inode(parent))?;
    let cursor = cursor.unwrap_or_else(|| {
        directory.last_cursor += 1;
        directory.last_cursor
    });
    let entry = Entry { name, inode: child.id, cursor };
    edit.writer.put(&keys::entry(parent, &entry.name), &entry)?;
    edit.writer.put(&keys::listing(parent).number(cursor), &entry)?;
    directory.links += u32::from(child.is_directory());
    directory.mtime_ns = edit.now_ns;
    edit.save(&mut directory)
}

fn remove_entry(edit: &mut Edit, parent: u64, entry: &Entry, child: &Inode) -> Result<()> {
    edit.writer.delete(&keys::entry(parent, &entry.name))?;
    edit.writer.delete(&keys::listing(parent).number(entry.cursor))?;
    let mut directory = edit.rows().read_linked(&keys::inode(parent))?;
    directory.links -= u32::from(child.is_directory());
    directory.mtime_ns = edit.now_ns;
    edit.save(&mut directory)
}

fn drop_link(edit: &mut Edit, mut inode: Inode) -> Result<()> {
    inode.links = if inode.is_directory() { 0 } else { inode.links - 1 };
    if inode.links == 0 {
        orphans::abandon(edit, &mut inode)?;
    }
    edit.save(&mut inode)
}
