//! Bytes and files per owner and per directory tree, kept as they change so that nothing walks.
//!
//! An orphan counts for its owner until it is freed, but in no tree.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Neg};

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::{Inode, Usage};
use sluicefs_raft::{Error, Result, Rows};

use super::keys;
use crate::table::{Key, Table, Writer};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delta {
    bytes: i128,
    files: i128,
}

impl Delta {
    pub fn bytes(bytes: u32) -> Self {
        Self { bytes: bytes.into(), files: 0 }
    }

    /// All that one inode counts for.
    pub fn of(inode: &Inode) -> Self {
        Self { bytes: inode.stored_bytes.into(), files: 1 }
    }

    fn added_to(self, usage: Option<Usage>) -> Result<Usage> {
        let Usage { bytes, files } = usage.unwrap_or_default();
        let add = |count: u64, change: i128| {
            u64::try_from(i128::from(count) + change)
                .map_err(|_| Error::Corrupt(format!("a usage of {count} can't change by {change}")))
        };
        Ok(Usage { bytes: add(bytes, self.bytes)?, files: add(files, self.files)? })
    }
}

impl From<Usage> for Delta {
    fn from(usage: Usage) -> Self {
        Self { bytes: usage.bytes.into(), files: usage.files.into() }
    }
}

impl AddAssign for Delta {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.files += other.files;
    }
}

impl Neg for Delta {
    type Output = Self;

    fn neg(self) -> Self {
        Self { bytes: -self.bytes, files: -self.files }
    }
}

/// The changes of one entry, summed before they are carried up the tree.
#[derive(Default)]
pub struct Ledger {
    owners: BTreeMap<u32, Delta>,
    directories: BTreeMap<u64, Delta>,
}

impl Ledger {
    pub fn charge(&mut self, inode: &Inode, delta: Delta) {
        *self.owners.entry(inode.uid).or_default() += delta;
        if inode.orphaned_at == 0 {
            *self.directories.entry(inode.parent).or_default() += delta;
        }
    }

    pub fn change_owner(&mut self, inode: &Inode, uid: u32) {
        // The root directory comes with the filesystem, and counts for nobody.
        if inode.id != InodeId::ROOT.0 {
            *self.owners.entry(inode.uid).or_default() += -Delta::of(inode);
            *self.owners.entry(uid).or_default() += Delta::of(inode);
        }
    }

    pub fn enter_tree(&mut self, inode: &Inode) {
        *self.directories.entry(inode.parent).or_default() += Delta::of(inode);
    }

    pub fn leave_tree(&mut self, inode: &Inode) {
        *self.directories.entry(inode.parent).or_default() += -Delta::of(inode);
    }

    /// Moves an inode and all beneath it to another directory. Call before its `parent` changes.
    pub fn transfer(&mut self, writer: &mut Writer, inode: &Inode, to: u64) -> Result<()> {
        let mut moved = Delta::of(inode);
        if inode.is_directory() {
            // What is pending beneath it must climb the ancestors that it had at the time.
            self.post(writer)?;
            moved += writer.rows().read(&keys::tree_usage(inode.id))?.unwrap_or_default().into();
        }
        *self.directories.entry(inode.parent).or_default() += -moved;
        *self.directories.entry(to).or_default() += moved;
        Ok(())
    }

    /// The bytes in the whole tree, pending changes included.
    pub fn total_bytes(&self, rows: &dyn Rows) -> Result<u64> {
        let mut pending = Delta::default();
        self.directories.values().for_each(|&delta| pending += delta);
        Ok(pending.added_to(rows.read(&keys::tree_usage(InodeId::ROOT.0))?)?.bytes)
    }

    pub fn post(&mut self, writer: &mut Writer) -> Result<()> {
        let mut trees = BTreeMap::<u64, Delta>::new();
        for (mut directory, delta) in std::mem::take(&mut self.directories) {
            *trees.entry(directory).or_default() += delta;
            while directory != InodeId::ROOT.0 {
                directory = writer.rows().read_linked(&keys::inode(directory))?.parent;
                *trees.entry(directory).or_default() += delta;
            }
        }
        for (directory, delta) in trees {
            add(writer, &keys::tree_usage(directory), delta)?;
        }
        let mut owners = std::mem::take(&mut self.owners).into_iter();
        owners.try_for_each(|(uid, delta)| {
            add(writer, &keys::owner_usage().number(uid.into()), delta)
        })
    }
}

fn add(writer: &mut Writer, key: &Key<Usage>, delta: Delta) -> Result<()> {
    if delta == Delta::default() {
        return Ok(());
    }
    match delta.added_to(writer.rows().read(key)?)? {
        Usage { bytes: 0, files: 0 } => writer.delete(key),
        usage => writer.put(key, &usage),
    }
}
