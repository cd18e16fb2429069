//! Recording many small files at once, which were created under write leases.

use std::collections::{BTreeMap, BTreeSet, btree_map};

use sluicefs_proto::limits::{MAX_PACK_DIRECTORIES, MAX_PACK_FILES, SMALL_FILE_BYTES};
use sluicefs_proto::message::{Code, Entry, Inode, Pack, PackedFile, Session, mode};
use sluicefs_proto::posix::{acl, attributes};

use super::edit::Edit;
use super::usage::Delta;
use super::{access, extents, keys, names, sessions, stripes, write_leases};
use crate::refusal::{Checked, require};

/// Returns the session's reserve.
pub fn record(edit: &mut Edit, session: &mut Session, op: Pack) -> Checked<u64> {
    let mut directories = check(edit, session, &op)?;
    let added_bytes: u64 = op.files.iter().map(|file| file.attributes().size).sum();
    let unreserved_bytes = added_bytes.saturating_sub(session.reserved_bytes);
    require(unreserved_bytes <= edit.free_quota_bytes()?, Code::QuotaExceeded)?;

    for stripe in &op.stripes {
        stripes::add(&mut edit.writer, stripe)?;
        edit.released.insert(stripe.id);
    }
    let mut newest_ns = BTreeMap::<u64, i64>::new();
    for file in op.files {
        let (inode, extent) = file.recorded(edit.index);
        let directory = directories.get_mut(&inode.parent).expect("each has been checked");
        directory.last_cursor += 1;
        newest_ns
            .entry(inode.parent)
            .and_modify(|it| *it = file.created_ns.max(*it))
            .or_insert(file.created_ns);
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
    write_leases::top_up(edit, session, op.reserve_bytes)?;
    Ok(session.reserved_bytes)
}

/// Returns the files' directories.
fn check(edit: &Edit, session: &Session, op: &Pack) -> Checked<BTreeMap<u64, Inode>> {
    require(op.files.len() <= MAX_PACK_FILES && op.stripes.len() <= op.files.len(), Code::Invalid)?;
    let mut lengths = BTreeMap::new();
    for stripe in &op.stripes {
        require(sessions::may_commit(session, stripe.id), Code::Fenced)?;
        stripes::check_new(edit, stripe)?;
        require(lengths.insert(stripe.id, stripe.length).is_none(), Code::Invalid)?;
    }
    let (mut directories, mut ids, mut taken) = (BTreeMap::new(), BTreeSet::new(), BTreeSet::new());
    for file in &op.files {
        let &Inode { id, parent, size, .. } = file.attributes();
        let directory = match directories.entry(parent) {
            btree_map::Entry::Occupied(known) => known.into_mut(),
            btree_map::Entry::Vacant(new) => {
                require(write_leases::is_held(edit, session.id, parent)?, Code::Fenced)?;
                new.insert(access::directory(edit.rows(), parent)?)
            }
        };
        check_attributes(file, directory)?;
        require(ids.insert(id) && taken.insert((parent, &file.name)), Code::Invalid)?;
        names::check_free(edit.rows(), parent, &file.name)?;
        names::check_unused(edit.rows(), session, id)?;
        let holds = |&length: &u32| u64::from(file.stripe_offset) + size <= length.into();
        require(size == 0 || lengths.get(&file.stripe).is_some_and(holds), Code::Invalid)?;
    }
    require(directories.len() <= MAX_PACK_DIRECTORIES, Code::Invalid)?;
    Ok(directories)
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
