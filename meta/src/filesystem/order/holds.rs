//! What keeps a turn from being seen, and undoing it possible: nobody but its member reads or changes
//! the names and the file that it has changed.

use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::query::Kind as Question;
use sluicefs_proto::message::{
    FilesystemHeader, GetInode, GetMap, GetXattrs, Hold, Listing, Member, Open, Turn,
};
use sluicefs_raft::{Result, Rows};

use super::super::edit::Edit;
use super::super::reach::Reach;
use super::super::{access, keys};
use crate::table::{Key, Table};

fn name_key(directory: u64, name: &[u8]) -> Key<Hold> {
    keys::name_holds().number(directory).bytes(name)
}

pub fn of_name(rows: &dyn Rows, directory: u64, name: &[u8]) -> Result<Option<Hold>> {
    rows.read(&name_key(directory, name))
}

pub fn of_file(rows: &dyn Rows, inode: u64) -> Result<Option<Hold>> {
    rows.read(&keys::file_holds().number(inode))
}

/// The holds that a turn has a part in, each with the inode that it is on or in.
pub fn keys_of(member: Member, turn: &Turn) -> Vec<(Key<Hold>, u64)> {
    let mut all = Vec::new();
    for old in &turn.names {
        let name = old.entry.as_ref().map_or(&[][..], |entry| &entry.name);
        all.push((name_key(old.directory, name), old.directory));
    }
    all.extend(turn.bytes.iter().map(|old| (keys::file_holds().number(old.inode), old.inode)));
    let directories = turn.names.iter().map(|old| old.directory);
    let directories = directories.chain(turn.bytes.iter().map(|old| old.directory));
    let named = directories.filter(|&directory| directory != 0);
    all.extend(named.map(|directory| (keys::directory_hold(directory, member), directory)));
    all
}

pub(super) fn take(edit: &mut Edit, member: Member, turn: &Turn) -> Result<()> {
    for (key, inode) in keys_of(member, turn) {
        let new = Hold { member: Some(member), inode, ..Hold::default() };
        let mut hold = edit.rows().read(&key)?.unwrap_or(new);
        hold.turns += 1;
        if turn.bytes.as_ref().is_some_and(|old| old.inode == inode) {
            hold.born = if turn.created == inode { turn.number } else { hold.born };
            hold.open = if turn.open_until_ns == 0 { 0 } else { turn.number };
        }
        edit.writer.put(&key, &hold)?;
    }
    Ok(())
}

pub(super) fn release(edit: &mut Edit, order: u64, turn: &Turn) -> Result<()> {
    for (key, _) in keys_of(Member { drainer: turn.drainer, order }, turn) {
        match edit.rows().read_linked(&key)? {
            Hold { turns: ..=1, .. } => edit.writer.delete(&key)?,
            hold => edit.writer.put(&key, &Hold { turns: hold.turns - 1, ..hold })?,
        }
    }
    Ok(())
}

/// The names that an operation adds or removes.
pub fn names_in(kind: &Kind) -> Vec<(u64, &[u8])> {
    match kind {
        Kind::Create(op) => vec![(op.parent, &op.name)],
        Kind::Link(op) => vec![(op.parent, &op.name)],
        Kind::Remove(op) => vec![(op.parent, &op.name)],
        Kind::Rename(op) => vec![(op.parent, &op.name), (op.new_parent, &op.new_name)],
        Kind::SetExpiry(op) => vec![(op.parent, &op.name)],
        Kind::Pack(op) => {
            let made = op.files.iter().map(|file| (file.attributes().parent, &file.name[..]));
            made.chain(op.removals.iter().map(|it| (it.parent, &it.name[..]))).collect()
        }
        _ => Vec::new(),
    }
}

/// Looks for holds that are not those of one session.
pub struct Rivals<'a> {
    rows: &'a dyn Rows,
    /// `None` unless the session writes back.
    own: Option<Member>,
}

impl<'a> Rivals<'a> {
    /// `None` if nobody holds anything.
    pub fn of(rows: &'a dyn Rows, header: &FilesystemHeader, own: Option<Member>) -> Option<Self> {
        (header.turns > 0).then_some(Self { rows, own })
    }

    fn among(&self, holds: impl IntoIterator<Item = Hold>) -> Option<Hold> {
        holds.into_iter().find(|hold| hold.member != self.own)
    }

    fn on_file(&self, inode: u64) -> Result<Option<Hold>> {
        Ok(self.among(of_file(self.rows, inode)?))
    }

    /// One of any two is a rival's.
    fn in_directory(&self, directory: u64) -> Result<Option<Hold>> {
        Ok(self.among(self.rows.list(&keys::directory_holds().number(directory).all(), 2)?))
    }

    /// The session's own group may move a tree, since that lands behind what is in it.
    fn beneath(&self, tree: u64) -> Result<Option<Hold>> {
        let order = |member: Option<Member>| member.map(|member| member.order);
        for hold in self.rows.list(&keys::directory_holds().all(), usize::MAX)? {
            if order(hold.member) != order(self.own)
                && access::is_within(self.rows, hold.inode, tree)?
            {
                return Ok(Some(hold));
            }
        }
        Ok(None)
    }

    pub fn of_change(&self, kind: &Kind, reach: &Reach) -> Result<Option<Hold>> {
        let names = names_in(kind).into_iter();
        let names = names.map(|(parent, name)| Ok(self.among(of_name(self.rows, parent, name)?)));
        let read = match kind {
            Kind::CopyRange(op) => Some(op.source),
            // A grant shows the file.
            Kind::SetLock(op) if !op.unlock => Some(op.inode),
            _ => None,
        };
        let files = reach.touches.iter().filter(|touch| touch.directory.is_some());
        let files = files.map(|touch| touch.inode).chain(read).map(|inode| self.on_file(inode));
        let emptied = reach.removed.map(|directory| self.in_directory(directory));
        let trees = reach.trees.iter().map(|&tree| self.beneath(tree));
        names.chain(files).chain(emptied).chain(trees).find_map(Result::transpose).transpose()
    }

    pub fn of_question(&self, question: &Question) -> Result<Option<Hold>> {
        match *question {
            Question::Lookup(ref lookup) => {
                let on_name = self.among(of_name(self.rows, lookup.parent, &lookup.name)?);
                match self.rows.read(&keys::entry(lookup.parent, &lookup.name))? {
                    Some(entry) if on_name.is_none() => self.on_file(entry.inode),
                    _ => Ok(on_name),
                }
            }
            Question::GetInode(GetInode { inode })
            | Question::Open(Open { inode, .. })
            | Question::GetMap(GetMap { inode, .. })
            | Question::GetXattrs(GetXattrs { inode, .. }) => self.on_file(inode),
            Question::List(list) => self.in_directory(list.directory),
            _ => Ok(None),
        }
    }

    /// A file's hold counts toward only one of the directories that name it.
    pub fn of_listing(&self, listing: &Listing) -> Result<Option<Hold>> {
        let files = listing.entries.iter().filter_map(|it| it.map.as_ref()?.inode.as_ref());
        files.map(|file| self.on_file(file.id)).find_map(Result::transpose).transpose()
    }
}
