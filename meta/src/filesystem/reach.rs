//! Which inodes an operation changes, and so which leases stand in its way.

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{Inode, Outcome};
use sluicefs_raft::{Result, Rows};

use super::{keys, names};
use crate::table::Table;

const SNAPSHOTS: Touch = Touch { inode: InodeId::SNAPSHOTS.0, directory: None };

/// A change to an inode's attributes, its map or its entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Touch {
    pub inode: u64,
    /// Unless it is a directory itself: the one whose lease may cover it.
    pub directory: Option<u64>,
}

impl Touch {
    pub fn of(inode: &Inode) -> Self {
        Self { inode: inode.id, directory: (!inode.is_directory()).then_some(inode.parent) }
    }

    pub fn of_directory(inode: u64) -> Self {
        Self { inode, directory: None }
    }

    /// What an operation did change.
    pub fn all_in(outcome: &Outcome) -> impl Iterator<Item = Self> {
        outcome.inodes.iter().chain(&outcome.changed).map(Self::of)
    }
}

/// What an operation would change if it were applied to the rows as they are.
#[derive(Default)]
pub struct Reach {
    pub touches: Vec<Touch>,
    /// The directories that it would move, with all beneath them.
    pub trees: Vec<u64>,
    /// One that it would remove or replace.
    pub removed: Option<u64>,
    /// A directory that it would leave alone, but whose names it relies on.
    pub source: Option<u64>,
    /// It relies on the names of every directory.
    pub reads_all: bool,
}

impl Reach {
    pub fn of(rows: &dyn Rows, kind: &Kind) -> Result<Self> {
        let mut reach = Self::default();
        match kind {
            Kind::Create(op) => reach.directory(op.parent),
            Kind::TakeWriteLease(op) => reach.directory(op.directory),
            Kind::Link(op) => {
                reach.directory(op.parent);
                // Its only name may have been removed under a write lease.
                if let Some(inode) = rows.read(&keys::inode(op.inode))? {
                    reach.touches.push(Touch::of(&inode));
                    reach.source = Some(inode.parent);
                }
            }
            Kind::Remove(op) => reach.name(rows, op.parent, &op.name, false)?,
            Kind::Rename(op) => {
                reach.name(rows, op.parent, &op.name, true)?;
                reach.name(rows, op.new_parent, &op.new_name, op.exchange)?;
            }
            Kind::SetAttributes(op) => reach.inode(rows, op.inode)?,
            Kind::SetXattr(op) => reach.inode(rows, op.inode)?,
            Kind::Allocate(op) => reach.inode(rows, op.inode)?,
            Kind::CopyRange(op) => reach.inode(rows, op.target)?,
            Kind::Commit(op) => op.files.iter().try_for_each(|it| reach.inode(rows, it.inode))?,
            // Nobody else has a lease where a pack's files go.
            Kind::Pack(_) | Kind::ReturnWriteLeases(_) | Kind::SetLock(_) => {}
            // A map that names the old shards fails its reader, who then asks for the new one.
            Kind::Relocate(_) | Kind::Rewrite(_) => {}
            // No lease covers an expiry, and a map with a promised stripe fails its reader too.
            Kind::SetExpiry(_) | Kind::Deliver(_) | Kind::Forfeit(_) | Kind::Seal(_) => {}
            Kind::AcceptLoss(_) | Kind::SetPolicy(_) => {}
            // Files that are pending must count before a limit does.
            Kind::SetQuota(_) => reach.reads_all = true,
            Kind::TakeSnapshot(op) => {
                reach.reads_all = true;
                reach.touches.extend((!op.name.is_empty()).then_some(SNAPSHOTS));
            }
            Kind::DeleteSnapshot(op) => {
                let named =
                    rows.read(&keys::snapshots().number(op.epoch))?.filter(|it| it.session == 0);
                reach.touches.extend(named.map(|_| SNAPSHOTS));
            }
            Kind::Grant(_)
            | Kind::Succeed(_)
            | Kind::Claim(_)
            | Kind::CloseSession(_)
            | Kind::Withheld(_) => {}
        }
        Ok(reach)
    }

    fn directory(&mut self, id: u64) {
        self.touches.push(Touch::of_directory(id));
    }

    fn inode(&mut self, rows: &dyn Rows, id: u64) -> Result<()> {
        self.touches.extend(rows.read(&keys::inode(id))?.as_ref().map(Touch::of));
        Ok(())
    }

    fn name(&mut self, rows: &dyn Rows, parent: u64, name: &[u8], moves: bool) -> Result<()> {
        self.directory(parent);
        if let Some((_, child)) = names::find(rows, parent, name)? {
            self.touches.push(Touch::of(&child));
            match (child.is_directory(), moves) {
                (true, true) => self.trees.push(child.id),
                (true, false) => self.removed = Some(child.id),
                (false, _) => {}
            }
        }
        Ok(())
    }
}
