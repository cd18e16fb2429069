//! Checks a filesystem's records against each other, by walking all of them.

use std::collections::{BTreeMap, BTreeSet};

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::{Inode, Orphan, Usage};
use sluicefs_raft::{Error, Result, Rows};

use super::usage::Delta;
use super::{extents, keys, stripes};
use crate::table::Table;

/// Returns an error that names the first record of a filesystem group that disagrees with the
/// others. It takes time and memory in proportion to the filesystem.
pub fn audit(rows: &dyn Rows) -> Result<()> {
    let mut walk = Walk { rows, owners: BTreeMap::new(), stripes: BTreeSet::new() };
    walk.directory(&rows.read_linked(&keys::inode(InodeId::ROOT.0))?)?;
    walk.orphans()?;
    walk.check_owners()?;
    walk.check_stripes()
}

struct Walk<'a> {
    rows: &'a dyn Rows,
    owners: BTreeMap<u32, Delta>,
    /// Those that the extents seen so far refer to.
    stripes: BTreeSet<u64>,
}

fn expect(holds: bool, what: &str, id: u64) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Corrupt(format!("wrong {what} of {id}"))) }
}

impl Walk<'_> {
    /// Returns the usage beneath it.
    fn directory(&mut self, directory: &Inode) -> Result<Delta> {
        let (mut usage, mut links) = (Delta::default(), 2);
        for entry in self.rows.list(&keys::listing(directory.id).all(), usize::MAX)? {
            let named = self.rows.read(&keys::entry(directory.id, &entry.name))?;
            expect(named.as_ref() == Some(&entry), "entry", entry.inode)?;
            let child = self.rows.read_linked(&keys::inode(entry.inode))?;
            expect(child.parent == directory.id && child.orphaned_at == 0, "parent", child.id)?;
            self.inode(&child)?;
            usage += Delta::of(&child);
            if child.is_directory() {
                usage += self.directory(&child)?;
                links += 1;
            }
        }
        let stored = self.rows.read(&keys::tree_usage(directory.id))?.unwrap_or_default();
        expect(usage == stored.into(), "tree usage", directory.id)?;
        expect(links == directory.links, "link count", directory.id)?;
        Ok(usage)
    }

    fn inode(&mut self, inode: &Inode) -> Result<()> {
        *self.owners.entry(inode.uid).or_default() += Delta::of(inode);
        let (stored_bytes, end) = self.extents(inode.id)?;
        expect(stored_bytes == inode.stored_bytes && end <= inode.size, "size", inode.id)
    }

    /// Returns their total length and their end.
    fn extents(&mut self, inode: u64) -> Result<(u64, u64)> {
        let (mut stored_bytes, mut end) = (0, 0);
        for stored in self.rows.list_stored(&keys::extents(inode).all(), usize::MAX)? {
            let extent = stored.record;
            self.rows.read_linked(&extents::reference(inode, &extent, stored.born))?;
            let stripe = self.rows.read_linked(&keys::stripes().number(extent.stripe))?;
            let inside = extent.stripe_offset + extent.length <= stripe.length;
            expect(inside && extent.offset >= end, "extents", inode)?;
            self.stripes.insert(stripe.id);
            stored_bytes += u64::from(extent.length);
            end = extent.end();
        }
        Ok((stored_bytes, end))
    }

    fn orphans(&mut self) -> Result<()> {
        let mut orphans = self.rows.list(&keys::orphans().all(), usize::MAX)?;
        for session in self.rows.list(&keys::sessions().all(), usize::MAX)? {
            orphans.extend(self.rows.list(&keys::session_claims(session.id).all(), usize::MAX)?);
        }
        for id in orphans.iter().map(|&Orphan { inode, .. }| inode).collect::<BTreeSet<_>>() {
            match self.rows.read(&keys::inode(id))? {
                Some(inode) => {
                    expect(inode.links == 0, "link count", id)?;
                    self.inode(&inode)?;
                }
                None => self.extents(id).map(drop)?,
            }
        }
        Ok(())
    }

    fn check_owners(&self) -> Result<()> {
        for (&uid, &usage) in &self.owners {
            let stored: Usage = self.rows.read_linked(&keys::owner_usage().number(uid.into()))?;
            expect(usage == stored.into(), "owner usage", uid.into())?;
        }
        let stored = self.rows.list(&keys::owner_usage().all(), usize::MAX)?;
        expect(stored.len() == self.owners.len(), "count of owners", stored.len() as u64)
    }

    fn check_stripes(&self) -> Result<()> {
        let snapshots = self.rows.read_linked(&keys::header())?.snapshot_epoch > 0;
        let mut sets = BTreeMap::<u32, (u64, u64)>::new();
        for stripe in self.rows.list(&keys::stripes().all(), usize::MAX)? {
            let preserved = snapshots && self.rows.any(&keys::references(stripe.id).all())?;
            expect(self.stripes.contains(&stripe.id) || preserved, "references", stripe.id)?;
            for (set, (chunks, incomplete)) in stripes::chunks_by_set(&stripe) {
                self.rows.read_linked(&keys::set_stripes(set).number(stripe.id))?;
                let counts = sets.entry(set).or_default();
                *counts = (counts.0 + chunks, counts.1 + incomplete);
            }
        }
        for state in self.rows.list(&keys::sets().all(), usize::MAX)? {
            let id = state.set.unwrap_or_default().id;
            let counts = sets.get(&id).copied().unwrap_or_default();
            expect(counts == (state.chunks, state.incomplete_chunks), "chunk count", id.into())?;
        }
        Ok(())
    }
}
