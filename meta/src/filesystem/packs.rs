//! Recording many small files at once, which were created or removed under write leases.

use std::collections::{BTreeMap, BTreeSet};

use sluicefs_proto::limits::{MAX_PACK_DIRECTORIES, MAX_PACK_FILES, SMALL_FILE_BYTES};
use sluicefs_proto::message::{
    Code, Entry, Inode, Outcome, Pack, PackedFile, PackedRemoval, Session, mode,
};
use sluicefs_proto::posix::{acl, attributes};

use super::edit::Edit;
use super::usage::Delta;
use super::{access, extents, keys, links, names, quotas, sessions, stripes, write_leases};
use crate::refusal::{Checked, require};

/// The files have been closed already, so a quota refuses them only past what their client was
/// allowed to have pending.
pub fn record(edit: &mut Edit, session: &mut Session, mut op: Pack) -> Checked<Outcome> {
    require(op.files.len() + op.removals.len() <= MAX_PACK_FILES, Code::Invalid)?;
    let mut directories = leased_directories(edit, session, &op)?;
    op.stripes.iter_mut().try_for_each(|stripe| stripes::admit(edit, stripe))?;
    check_files(edit, session, &op, &directories)?;
    let removed = op.removals.iter().map(|it| check_removal(edit, it, &directories[&it.parent]));
    let removed = removed.collect::<Checked<Vec<_>>>()?;
    let added_bytes: u64 = op.files.iter().map(|file| file.attributes().size).sum();
    let unreserved_bytes = added_bytes.saturating_sub(session.reserved_bytes);
    require(unreserved_bytes <= edit.free_quota_bytes()?, Code::QuotaExceeded)?;
    let is_late = is_late(edit, session, &op, added_bytes)?;
    let late_files = session.late_files as usize + if is_late { op.files.len() } else { 0 };
    require(
        !is_late || unreserved_bytes == 0 && late_files <= quotas::MAX_LATE_FILES,
        Code::QuotaExceeded,
    )?;

    op.stripes.iter().try_for_each(|stripe| stripes::add(edit, stripe))?;
    let mut newest_ns = BTreeMap::<u64, i64>::new();
    let created = op.files.iter().map(|file| (file.attributes().parent, file.created_ns));
    for (parent, then_ns) in created.chain(op.removals.iter().map(|it| (it.parent, it.removed_ns)))
    {
        newest_ns.entry(parent).and_modify(|it| *it = then_ns.max(*it)).or_insert(then_ns);
    }
    for (entry, inode) in removed {
        let parent = inode.parent;
        names::delete_entry(edit, parent, &entry)?;
        links::remove(edit, inode, parent)?;
        edit.saved.remove(&entry.inode);
    }
    for file in op.files {
        let (inode, extent) = file.recorded(edit.index);
        let directory = directories.get_mut(&inode.parent).expect("each has been checked");
        directory.last_cursor += 1;
        let entry = Entry { name: file.name, inode: inode.id, cursor: directory.last_cursor };
        names::store_entry(edit, inode.parent, &entry)?;
        edit.writer.put(&keys::inode(inode.id), &inode)?;
        extent.iter().try_for_each(|extent| extents::store(edit, inode.id, extent))?;
        edit.ledger.charge(&inode, Delta::of(&inode));
    }
    for directory in directories.values_mut() {
        attributes::mark_named(directory, newest_ns[&directory.id]);
        edit.save_as_it_is(directory)?;
    }
    write_leases::spend(edit, session, added_bytes);
    session.late_files = late_files.try_into().expect("they have been limited");
    if !is_late {
        write_leases::top_up(edit, session, op.reserve_bytes)?;
    }
    Ok(Outcome {
        reserved_bytes: Some(session.reserved_bytes),
        is_near_quota: is_late,
        ..Outcome::default()
    })
}

/// Whether the session has come near a quota, or would with this pack.
fn is_late(edit: &mut Edit, session: &Session, op: &Pack, added_bytes: u64) -> Checked<bool> {
    if edit.header.quotas > 0 {
        let files = op.files.iter().map(PackedFile::attributes);
        for (uid, parent) in BTreeSet::from_iter(files.map(|file| (file.uid, file.parent))) {
            if quotas::is_near(edit, uid, parent, added_bytes.max(op.reserve_bytes))? {
                return Ok(true);
            }
        }
    }
    Ok(session.late_files > 0)
}

fn leased_directories(edit: &Edit, session: &Session, op: &Pack) -> Checked<BTreeMap<u64, Inode>> {
    let created = op.files.iter().map(|file| (file.attributes().parent, &file.name));
    let names: BTreeSet<_> =
        created.chain(op.removals.iter().map(|it| (it.parent, &it.name))).collect();
    require(names.len() == op.files.len() + op.removals.len(), Code::Invalid)?;
    let parents: BTreeSet<u64> = names.into_iter().map(|(parent, _)| parent).collect();
    require(parents.len() <= MAX_PACK_DIRECTORIES, Code::Invalid)?;
    let read = |parent| {
        let lease = write_leases::held(edit, session.id, parent)?.ok_or(Code::Fenced)?;
        let gains = || op.files.iter().any(|file| file.attributes().parent == parent);
        require(!lease.only_removes || !gains(), Code::QuotaExceeded)?;
        Ok((parent, access::directory(edit.rows(), parent)?))
    };
    parents.into_iter().map(read).collect()
}

fn check_removal(edit: &Edit, op: &PackedRemoval, directory: &Inode) -> Checked<(Entry, Inode)> {
    let caller = op.caller.as_ref().ok_or(Code::Invalid)?;
    access::check_search(caller, directory, &op.name)?;
    let (entry, inode) = names::find(edit.rows(), op.parent, &op.name)?.ok_or(Code::NotFound)?;
    access::check_removal(caller, directory, &inode)?;
    // So the directory's lease is all that covers it.
    require(inode.id == op.inode && inode.cover() == op.parent, Code::Invalid)?;
    Ok((entry, inode))
}

fn check_files(
    edit: &Edit,
    session: &Session,
    op: &Pack,
    directories: &BTreeMap<u64, Inode>,
) -> Checked<()> {
    require(op.stripes.len() <= op.files.len(), Code::Invalid)?;
    let mut lengths = BTreeMap::new();
    for stripe in &op.stripes {
        require(sessions::may_commit(session, stripe.id), Code::Fenced)?;
        require(lengths.insert(stripe.id, stripe.length).is_none(), Code::Invalid)?;
    }
    let mut ids = BTreeSet::new();
    for file in &op.files {
        let &Inode { id, parent, size, .. } = file.attributes();
        check_attributes(file, &directories[&parent])?;
        require(ids.insert(id), Code::Invalid)?;
        names::check_free(edit.rows(), parent, &file.name)?;
        names::check_unused(edit.rows(), session, id)?;
        let holds = |&length: &u32| u64::from(file.stripe_offset) + size <= length.into();
        require(size == 0 || lengths.get(&file.stripe).is_some_and(holds), Code::Invalid)?;
    }
    Ok(())
}

/// They must be what its caller could have given a file of their own.
fn check_attributes(file: &PackedFile, directory: &Inode) -> Checked<()> {
    let (caller, inode) = (file.caller.as_ref().ok_or(Code::Invalid)?, file.attributes());
    access::check_search(caller, directory, &file.name)?;
    access::check(caller, directory, mode::WRITE)?;
    require(inode.size < SMALL_FILE_BYTES, Code::Invalid)?;
    if !inode.access_acl.is_empty() {
        acl::check(&inode.access_acl)?;
    }
    let inherited = directory.mode & mode::SETGID != 0 && inode.gid == directory.gid;
    let own = inode.uid == caller.uid && (inherited || access::in_group(caller, inode.gid));
    require(own || access::is_root(caller), Code::NotPermitted)
}
