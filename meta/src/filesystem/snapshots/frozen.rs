//! What clients see of snapshots: their directory, which has no records of its own, and their trees.

use sluicefs_proto::id::InodeId;
use sluicefs_proto::limits::{FIRST_CURSOR, MAX_LISTING_ENTRIES};
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::query::Kind as Question;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    Code, Entry, Failure, FileMap, FilesystemHeader, Found, Inode, List, Listed, Listing, Snapshot,
    Xattrs, mode,
};
use sluicefs_raft::{Result, Rows};

use super::super::{access, keys, order};
use super::{all, entry, named, with_tag};
use crate::access::rooting;
use crate::refusal::{Checked, require};
use crate::table::Table;
use crate::table::history::Past;

pub fn directory(header: &FilesystemHeader) -> Inode {
    let changed_ns = header.snapshots_changed_ns;
    Inode {
        id: InodeId::SNAPSHOTS.0,
        mode: mode::DIRECTORY | 0o555,
        links: 2 + header.named_snapshots,
        atime_ns: changed_ns,
        mtime_ns: changed_ns,
        ctime_ns: changed_ns,
        parent: InodeId::ROOT.0,
        last_cursor: FIRST_CURSOR + header.epoch,
        version: header.snapshots_changed_at,
        ..Inode::default()
    }
}

/// The inode that a question is about, if a snapshot can answer it. Locks and quotas are in none.
pub fn subject(question: &mut Question) -> Option<&mut u64> {
    match question {
        Question::TestLock(_) | Question::GetUsage(_) | Question::GetQuotas(_) => None,
        question => rooting::subject(question),
    }
}

/// The order whose turns the snapshot has yet to see land, if there is one.
fn awaited(rows: &dyn Rows, header: &FilesystemHeader, snapshot: &Snapshot) -> Result<Option<u64>> {
    if header.turns == 0 { Ok(None) } else { order::with_turn_through(rows, snapshot.last_turn) }
}

/// The same for any snapshot that the answer would show.
pub fn awaited_by(
    rows: &dyn Rows,
    header: &FilesystemHeader,
    question: &Question,
) -> Result<Option<u64>> {
    if header.turns == 0 || header.snapshot_epoch == 0 {
        return Ok(None);
    }
    let id = InodeId(subject(&mut question.clone()).map_or(0, |id| *id));
    let newest = match (question, id.tag()) {
        (_, Some(tag)) => with_tag(rows, tag)?,
        (Question::Lookup(lookup), _) if id == InodeId::SNAPSHOTS => named(rows, &lookup.name)?,
        (Question::List(_), _) if id == InodeId::SNAPSHOTS => {
            all(rows)?.into_iter().rfind(|it| it.session == 0)
        }
        _ => None,
    };
    newest.map_or(Ok(None), |snapshot| awaited(rows, header, &snapshot))
}

/// All of them, each saying whether it can be read yet.
pub fn list(rows: &dyn Rows, header: &FilesystemHeader) -> Result<Vec<Snapshot>> {
    let described =
        |it: Snapshot| Ok(Snapshot { is_pending: awaited(rows, header, &it)?.is_some(), ..it });
    all(rows)?.into_iter().map(described).collect()
}

/// The snapshot that an inode is in, if it has a tag. Unless `epoch` is zero, it must be that one.
pub fn snapshot_of(rows: &dyn Rows, id: u64, epoch: u64) -> Checked<Option<Snapshot>> {
    let Some(tag) = InodeId(id).tag() else { return Ok(None) };
    let found = with_tag(rows, tag)?.filter(|it| [0, it.epoch].contains(&epoch));
    Ok(Some(found.ok_or_else(|| Failure::new(Code::Stale, "its snapshot has been deleted"))?))
}

/// Calls `read` with the rows that an inode is in, and its number there.
pub fn read<T>(
    rows: &dyn Rows,
    id: u64,
    read: impl FnOnce(&dyn Rows, u64) -> Checked<T>,
) -> Checked<T> {
    let Some(snapshot) = snapshot_of(rows, id, 0)? else { return read(rows, id) };
    require(
        awaited(rows, &rows.read_linked(&keys::header())?, &snapshot)?.is_none(),
        Code::Recalling,
    )?;
    read(&Past { rows, epoch: snapshot.epoch }, InodeId(id).live().0)
}

/// An inode of any tree.
pub fn inode(rows: &dyn Rows, id: u64) -> Checked<Inode> {
    let mut inode = read(rows, id, access::inode)?;
    snapshot_of(rows, id, 0)?.iter().for_each(|snapshot| mark_inode(&mut inode, snapshot));
    Ok(inode)
}

fn mark_inode(inode: &mut Inode, &Snapshot { tag, epoch, .. }: &Snapshot) {
    inode.snapshot_epoch = epoch;
    inode.parent = match InodeId(inode.id) {
        InodeId::ROOT => InodeId::SNAPSHOTS.0,
        _ => InodeId(inode.parent).in_snapshot(tag).0,
    };
    inode.id = InodeId(inode.id).in_snapshot(tag).0;
}

/// Puts a snapshot's tag on every inode number in an answer.
pub fn mark(answer: &mut Answer, snapshot: &Snapshot) {
    let both = |entry: Option<&mut Entry>, inode: Option<&mut Inode>| {
        entry.into_iter().for_each(|it| it.inode = InodeId(it.inode).in_snapshot(snapshot.tag).0);
        inode.into_iter().for_each(|it| mark_inode(it, snapshot));
    };
    let named = |entry: &mut Option<Entry>, map: &mut Option<FileMap>| {
        both(entry.as_mut(), map.as_mut().and_then(|map| map.inode.as_mut()));
    };
    match answer {
        Answer::Inode(inode) => both(None, Some(inode)),
        Answer::Map(map) => both(None, map.inode.as_mut()),
        Answer::Found(found) => {
            both(None, found.directory.as_mut());
            named(&mut found.entry, &mut found.map);
        }
        Answer::Listing(listing) => {
            both(None, listing.directory.as_mut());
            listing.entries.iter_mut().for_each(|it| named(&mut it.entry, &mut it.map));
        }
        Answer::Examination(page) => {
            page.entries.iter_mut().for_each(|it| both(it.entry.as_mut(), it.inode.as_mut()));
        }
        _ => {}
    }
}

fn listed(rows: &dyn Rows, snapshot: &Snapshot) -> Checked<Listed> {
    let map = FileMap { inode: Some(inode(rows, snapshot.root().0)?), ..FileMap::default() };
    Ok(Listed { entry: Some(entry(snapshot)), map: Some(map) })
}

/// For a question about their directory.
pub fn answer(rows: &dyn Rows, header: &FilesystemHeader, question: &Question) -> Checked<Answer> {
    let directory = directory(header);
    Ok(match *question {
        Question::GetInode(_) => Answer::Inode(directory),
        Question::GetXattrs(_) => Answer::Xattrs(Xattrs::default()),
        Question::Lookup(ref lookup) => {
            let found = named(rows, &lookup.name)?.map(|it| listed(rows, &it)).transpose()?;
            let Listed { entry, map } = found.unwrap_or_default();
            Answer::Found(Box::new(Found { directory: Some(directory), entry, map }))
        }
        Question::List(List { after, limit, .. }) => {
            let mut rest =
                all(rows)?.into_iter().filter(|it| it.session == 0 && entry(it).cursor > after);
            let page = rest.by_ref().take(limit.clamp(1, MAX_LISTING_ENTRIES) as usize);
            let entries = page.map(|it| listed(rows, &it)).collect::<Checked<_>>()?;
            Answer::Listing(Listing {
                directory: Some(directory),
                entries,
                complete: rest.next().is_none(),
            })
        }
        _ => return Err(Code::IsDirectory.into()),
    })
}

/// Refuses an operation that would change a snapshot, or take their directory's name.
pub fn check_spared(kind: &Kind) -> Checked<()> {
    let mut changed = match kind {
        Kind::Link(op) => vec![op.inode],
        Kind::SetAttributes(op) => vec![op.inode],
        Kind::SetXattr(op) => vec![op.inode],
        Kind::Allocate(op) => vec![op.inode],
        Kind::CopyRange(op) => vec![op.target],
        Kind::TakeWriteLease(op) => vec![op.directory],
        Kind::Commit(op) => op.files.iter().map(|file| file.inode).collect(),
        _ => Vec::new(),
    };
    for (parent, name) in order::holds::names_in(kind) {
        let refusal = if matches!(kind, Kind::Create(_) | Kind::Link(_)) {
            Code::Exists
        } else {
            Code::ReadOnly
        };
        require(!InodeId(parent).hides(name), refusal)?;
        changed.push(parent);
    }
    require(!changed.into_iter().any(|id| InodeId(id).is_frozen()), Code::ReadOnly)
}
