//! Operations that add, remove and move directory entries.

use sluicefs_proto::limits::MAX_LINKS;
use sluicefs_proto::message::{
    Caller, Code, Create, Entry, Inode, Link, Naming, Remove, Rename, Session, Usage, mode,
};
use sluicefs_proto::posix::attributes;
use sluicefs_raft::{Result, Rows};

use super::edit::Edit;
use super::usage::Delta;
use super::{access, keys, links, quotas, sessions, write_leases};
use crate::refusal::{Checked, require};
use crate::table::Table;

pub fn find(rows: &dyn Rows, parent: u64, name: &[u8]) -> Result<Option<(Entry, Inode)>> {
    let Some(entry) = rows.read(&keys::entry(parent, name))? else { return Ok(None) };
    let inode = rows.read_linked(&keys::inode(entry.inode))?;
    Ok(Some((entry, inode)))
}

pub fn check_free(rows: &dyn Rows, parent: u64, name: &[u8]) -> Checked<()> {
    require(rows.read(&keys::entry(parent, name))?.is_none(), Code::Exists)
}

pub fn check_unused(rows: &dyn Rows, session: &Session, inode: u64) -> Checked<()> {
    require(sessions::holds_inode(session, inode), Code::Fenced)?;
    require(rows.read(&keys::inode(inode))?.is_none(), Code::Fenced)
}

pub fn create(edit: &mut Edit, caller: &Caller, session: &Session, op: Create) -> Checked<Inode> {
    let rows = edit.rows();
    let parent = access::parent(rows, caller, op.parent, &op.name)?;
    check_free(rows, parent.id, &op.name)?;
    let mut inode = attributes::new_inode(caller, &parent, &op, edit.now_ns)?;
    check_unused(rows, session, op.inode)?;
    quotas::check(edit, std::slice::from_ref(&inode), Usage { bytes: 0, files: 1 })?;

    inode.data_version = edit.index;
    edit.save(&mut inode)?;
    edit.ledger.charge(&inode, Delta::of(&inode));
    Ok(add_entry(edit, parent.id, op.name, &inode, None).map(|()| inode)?)
}

pub fn link(edit: &mut Edit, caller: &Caller, op: Link) -> Checked<Inode> {
    let rows = edit.rows();
    let parent = access::parent(rows, caller, op.parent, &op.name)?;
    let mut inode = rows.read(&keys::inode(op.inode))?.ok_or(Code::NotFound)?;
    check_free(rows, parent.id, &op.name)?;
    access::check(caller, &parent, mode::WRITE)?;
    require(!inode.is_directory(), Code::NotPermitted)?;
    require(inode.links > 0, Code::NotFound)?;
    require(inode.links < MAX_LINKS, Code::TooManyLinks)?;
    // It counts there as soon as its first name goes.
    quotas::check_move(edit, &inode, parent.id)?;

    links::add(edit, &mut inode, parent.id)?;
    edit.save(&mut inode)?;
    Ok(add_entry(edit, parent.id, op.name, &inode, None).map(|()| inode)?)
}

pub fn remove(edit: &mut Edit, caller: &Caller, op: &Remove) -> Checked<()> {
    let parent = access::parent(edit.rows(), caller, op.parent, &op.name)?;
    let (entry, child) = find(edit.rows(), parent.id, &op.name)?.ok_or(Code::NotFound)?;
    access::check_removal(caller, &parent, &child)?;
    check_replaceable(edit.rows(), &child, op.directory)?;
    remove_entry(edit, parent.id, &entry, &child)?;
    Ok(links::remove(edit, child, parent.id)?)
}

/// Returns the inodes that it moved.
pub fn rename(edit: &mut Edit, caller: &Caller, op: Rename) -> Checked<Vec<Inode>> {
    let rows = edit.rows();
    require(!(op.exchange && op.no_replace), Code::Invalid)?;
    let from = access::parent(rows, caller, op.parent, &op.name)?;
    let to = access::parent(rows, caller, op.new_parent, &op.new_name)?;
    let (entry, mut moved) = find(rows, from.id, &op.name)?.ok_or(Code::NotFound)?;
    let other = find(rows, to.id, &op.new_name)?;
    require(other.is_none() || !op.no_replace, Code::Exists)?;
    require(other.is_some() || !op.exchange, Code::NotFound)?;
    if other.as_ref().is_some_and(|(_, inode)| inode.id == moved.id) {
        return Ok(Vec::new());
    }
    check_move(rows, caller, &moved, &from, &to)?;
    let mut published = vec![&moved];
    match &other {
        Some((_, inode)) if op.exchange => {
            check_move(rows, caller, inode, &to, &from)?;
            published.push(inode);
        }
        Some((_, inode)) => {
            access::check_removal(caller, &to, inode)?;
            check_replaceable(rows, inode, moved.is_directory())?;
        }
        None => {}
    }
    for (inode, directory) in published.iter().zip([to.id, from.id]) {
        quotas::check_move(edit, inode, directory)?;
    }
    write_leases::report_losses(edit, [from.id, to.id], &published)?;

    // A listing in progress sees a replaced name once, and doesn't meet a renamed file again.
    let (mut cursor, mut results) = ((from.id == to.id).then_some(entry.cursor), Vec::new());
    remove_entry(edit, from.id, &entry, &moved)?;
    if let Some((other_entry, mut inode)) = other {
        cursor = Some(other_entry.cursor);
        remove_entry(edit, to.id, &other_entry, &inode)?;
        if op.exchange {
            add_entry(edit, from.id, op.name, &inode, Some(entry.cursor))?;
            links::shift(edit, &mut inode, to.id, from.id)?;
            results.push(inode);
        } else {
            links::remove(edit, inode, to.id)?;
        }
    }
    add_entry(edit, to.id, op.new_name, &moved, cursor)?;
    links::shift(edit, &mut moved, from.id, to.id)?;
    results.push(moved);
    Ok(results)
}

fn check_move(
    rows: &dyn Rows,
    caller: &Caller,
    moved: &Inode,
    from: &Inode,
    to: &Inode,
) -> Checked<()> {
    access::check_removal(caller, from, moved)?;
    access::check(caller, to, mode::WRITE)?;
    if moved.is_directory() && from.id != to.id {
        require(!access::is_within(rows, to.id, moved.id)?, Code::Invalid)?;
        require(to.links < u32::MAX, Code::TooManyLinks)?;
        access::check(caller, moved, mode::WRITE)?;
    }
    Ok(())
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

pub fn store_entry(edit: &mut Edit, parent: u64, entry: &Entry) -> Result<()> {
    edit.writer.put(&keys::entry(parent, &entry.name), entry)?;
    edit.writer.put(&keys::listing(parent).number(entry.cursor), entry)
}

pub fn delete_entry(edit: &mut Edit, parent: u64, entry: &Entry) -> Result<()> {
    edit.writer.delete(&keys::entry(parent, &entry.name))?;
    edit.writer.delete(&keys::listing(parent).number(entry.cursor))
}

pub fn add_entry(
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
    store_entry(edit, parent, &entry)?;
    edit.named.push(Naming { directory: parent, entry: Some(entry) });
    directory.links += u32::from(child.is_directory());
    directory.mtime_ns = edit.now_ns;
    edit.save(&mut directory)
}

pub fn remove_entry(edit: &mut Edit, parent: u64, entry: &Entry, child: &Inode) -> Result<()> {
    delete_entry(edit, parent, entry)?;
    edit.named.push(Naming { directory: parent, entry: Some(Entry { inode: 0, ..entry.clone() }) });
    let mut directory = edit.rows().read_linked(&keys::inode(parent))?;
    directory.links -= u32::from(child.is_directory());
    directory.mtime_ns = edit.now_ns;
    edit.save(&mut directory)
}
