//! The context of one log entry while it is applied.

use std::collections::BTreeMap;

use sluicefs_proto::message::{FilesystemHeader, Inode, Naming};
use sluicefs_raft::{Result, Rows, RowsMut};

use super::usage::Ledger;
use super::{compaction, keys, stripes};
use crate::table::Writer;

pub struct Edit<'a> {
    pub writer: Writer<'a>,
    pub header: FilesystemHeader,
    pub index: u64,
    /// The leader's time, from the entry.
    pub now_ns: i64,
    pub ledger: Ledger,
    /// Stripes that may have no extent, and whether each has lost one.
    pub released: BTreeMap<u64, bool>,
    /// The inodes and names that the current operation has changed, for its outcome.
    pub saved: BTreeMap<u64, Inode>,
    pub named: Vec<Naming>,
    /// The write leases that it has ended, by removing their directories.
    pub ended_write_leases: u32,
    stored_header: FilesystemHeader,
}

impl<'a> Edit<'a> {
    pub fn new(
        rows: &'a mut dyn RowsMut,
        header: FilesystemHeader,
        index: u64,
        now_ns: i64,
    ) -> Self {
        Self {
            writer: Writer::new(rows, header.epoch, header.snapshot_epoch),
            header,
            index,
            now_ns,
            ledger: Ledger::default(),
            released: BTreeMap::new(),
            saved: BTreeMap::new(),
            named: Vec::new(),
            ended_write_leases: 0,
            stored_header: header,
        }
    }

    pub fn rows(&self) -> &dyn Rows {
        self.writer.rows()
    }

    /// Has the writer preserve records for the snapshots up to that one.
    pub fn set_snapshot_epoch(&mut self, epoch: u64) {
        self.header.snapshot_epoch = epoch;
        self.writer.set_epochs(self.header.epoch, epoch);
    }

    /// Stores a changed inode, with a new ctime.
    pub fn save(&mut self, inode: &mut Inode) -> Result<()> {
        inode.ctime_ns = self.now_ns;
        self.save_as_it_is(inode)
    }

    pub fn save_as_it_is(&mut self, inode: &mut Inode) -> Result<()> {
        inode.version = self.index;
        self.saved.insert(inode.id, inode.clone());
        self.writer.put(&keys::inode(inode.id), inode)
    }

    /// The quota that is neither used nor set aside. Overwritten bytes hold their space until they
    /// are collected, so a write gets no credit for them.
    pub fn free_quota_bytes(&self) -> Result<u64> {
        if self.header.quota_bytes == 0 {
            return Ok(u64::MAX);
        }
        let taken_bytes = self.ledger.total_bytes(self.rows())? + self.header.reserved_bytes;
        Ok(self.header.quota_bytes.saturating_sub(taken_bytes))
    }

    /// Does what is done once an entry, however many operations it has.
    pub fn finish(mut self) -> Result<()> {
        self.ledger.post(&mut self.writer)?;
        for (stripe, is_thinned) in std::mem::take(&mut self.released) {
            if stripes::bury_if_unreferenced(&mut self, stripe)? {
                self.writer.delete(&keys::thinned_stripes().number(stripe))?;
            } else if is_thinned {
                compaction::nominate(&mut self, keys::thinned_stripes(), stripe)?;
            }
        }
        if self.header != self.stored_header {
            self.writer.put(&keys::header(), &self.header)?;
        }
        Ok(())
    }
}
