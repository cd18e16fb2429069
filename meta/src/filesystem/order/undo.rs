//! Cancelling an order: its turns are undone, newest first, and what they wrote is kept under
//! recovery names. Holds and pins see to it that every step finds things as its turn left them.

use sluicefs_proto::limits::MAX_NAME_BYTES;
use sluicefs_proto::message::{Cancellation, Entry, Hold, Inode, OldBytes, Order, Turn};
use sluicefs_raft::{Error, Result, Rows};

use super::super::edit::Edit;
use super::super::usage::Delta;
use super::super::{extents, keys, links, names, sessions, snapshots, write_leases};
use super::{STEP_TURNS, bars, holds, retire};
use crate::table::Table;

const MAX_DIRECTORIES: usize = 1024;
/// An inode does not know its name. So many entries of its directory are searched for it.
const SEARCHED_ENTRIES: usize = 4096;

/// `lost` is the first turn that is not ready.
pub fn begin(edit: &Edit, order: &mut Order, lost: &Turn) -> Result<()> {
    let host = edit.rows().read(&keys::drainer(lost.drainer))?.unwrap_or_default().host;
    order.cancelling = true;
    order.cancellation = Some(Cancellation { host, ..Cancellation::default() });
    Ok(())
}

pub fn step(edit: &mut Edit, order: &mut Order) -> Result<()> {
    let (mut report, mut oldest) = (order.cancellation.take().unwrap_or_default(), u64::MAX);
    for _ in 0..order.turns.min(STEP_TURNS as u64) {
        let turn = edit.rows().read_linked(&keys::turns(order.id).number(order.last))?;
        if let Some(old) = &turn.bytes {
            undo_bytes(edit, old, turn.number, order.safe)?;
        }
        undo_names(edit, &turn)?;
        let written = turn.bytes.iter().map(|old| old.directory).filter(|&it| it != 0);
        for directory in turn.names.iter().map(|old| old.directory).chain(written) {
            if !report.directories.contains(&directory) {
                let has_room = report.directories.len() < MAX_DIRECTORIES;
                report.directories.extend(has_room.then_some(directory));
                write_leases::mark_cancelled(edit, directory)?;
            }
        }
        bars::impose(edit, order.id, turn.uid, &report.host)?;
        retire(edit, order, &turn)?;
        (order.last, oldest) = (turn.previous, turn.number);
    }
    snapshots::discard_all(edit, |snapshot| snapshot.last_turn >= oldest)?;
    edit.header.undone_at = edit.index;
    if order.turns == 0 {
        (order.cancelling, order.needed, report.index) = (false, 0, edit.index);
    }
    order.cancellation = Some(report);
    Ok(())
}

/// Hidden, and with an ending of its own, so that no pattern for checkpoints matches it.
fn recovery_name(rows: &dyn Rows, directory: u64, name: &[u8], turn: u64) -> Result<Vec<u8>> {
    let mut number = turn;
    loop {
        let ending = format!(".recovered-{number}");
        let kept = &name[..name.len().min(MAX_NAME_BYTES - 1 - ending.len())];
        let new = [b".", kept, ending.as_bytes()].concat();
        if rows.read(&keys::entry(directory, &new))?.is_none()
            && holds::of_name(rows, directory, &new)?.is_none()
        {
            return Ok(new);
        }
        number += 1;
    }
}

fn undo_names(edit: &mut Edit, turn: &Turn) -> Result<()> {
    let old_names =
        || turn.names.iter().filter_map(|old| Some((old.directory, old.entry.as_ref()?)));
    let mut taken = Vec::<(u64, Entry)>::new();
    for (directory, old) in old_names() {
        if let Some((entry, inode)) = names::find(edit.rows(), directory, &old.name)? {
            names::remove_entry(edit, directory, &entry, &inode)?;
            taken.push((directory, entry));
        }
    }
    for (directory, old) in old_names().filter(|(_, old)| old.inode != 0) {
        let mut inode = edit.rows().read_linked(&keys::inode(old.inode))?;
        names::add_entry(edit, directory, old.name.clone(), &inode, Some(old.cursor))?;
        match taken.iter().position(|(_, entry)| entry.inode == old.inode) {
            Some(at) => links::shift(edit, &mut inode, taken.remove(at).0, directory)?,
            None => links::restore(edit, inode, directory)?,
        }
    }
    for (directory, entry) in taken {
        let inode = edit.rows().read_linked(&keys::inode(entry.inode))?;
        if inode.id == turn.created {
            let name = recovery_name(edit.rows(), directory, &entry.name, turn.number)?;
            names::add_entry(edit, directory, name, &inode, None)?;
        } else {
            links::remove(edit, inode, directory)?;
        }
    }
    Ok(())
}

/// A file that was made after the turn `safe` keeps its bytes, and will lose only its name.
fn undo_bytes(edit: &mut Edit, old: &OldBytes, turn: u64, safe: u64) -> Result<()> {
    let hold = holds::of_file(edit.rows(), old.inode)?;
    let hold = hold.ok_or_else(|| Error::Corrupt(format!("turn {turn} has no hold")))?;
    if hold.born > safe {
        return Ok(());
    }
    let mut file = edit.rows().read_linked(&keys::inode(old.inode))?;
    if !hold.is_kept && file.links > 0 {
        keep_copy(edit, &file, turn)?;
        edit.writer.put(&keys::file_holds().number(file.id), &Hold { is_kept: true, ..hold })?;
    }
    extents::punch(edit, &mut file, old.size, u64::MAX)?;
    old.spans.iter().try_for_each(|span| extents::punch(edit, &mut file, span.start, span.end))?;
    for extent in extents::within(edit.rows(), old.shadow, 0, u64::MAX)? {
        extents::insert(edit, &mut file, &extent)?;
    }
    (file.size, file.mtime_ns) = (old.size, old.mtime_ns);
    file.previous_data_version = std::mem::replace(&mut file.data_version, edit.index);
    edit.save(&mut file)
}

/// Makes a file beside it that shares its stripes.
fn keep_copy(edit: &mut Edit, file: &Inode, turn: u64) -> Result<()> {
    let entries = edit.rows().list(&keys::listing(file.parent).all(), SEARCHED_ENTRIES)?;
    let own = entries.into_iter().find(|entry| entry.inode == file.id);
    let name = own.map_or_else(|| format!("inode-{}", file.id).into(), |entry| entry.name);
    let mut copy = Inode {
        id: sessions::take_own_inode(&mut edit.header),
        links: 1,
        stored_bytes: 0,
        extents: 0,
        xattrs: 0,
        xattr_bytes: 0,
        ..file.clone()
    };
    edit.ledger.charge(&copy, Delta::of(&copy));
    for extent in extents::within(edit.rows(), file.id, 0, u64::MAX)? {
        extents::insert(edit, &mut copy, &extent)?;
    }
    edit.save(&mut copy)?;
    let name = recovery_name(edit.rows(), file.parent, &name, turn)?;
    names::add_entry(edit, file.parent, name, &copy, None)
}
