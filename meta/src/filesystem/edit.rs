//! The context of one log entry while it is applied.

use std::collections::BTreeSet;

use sluicefs_proto::message::{FilesystemHeader, Inode};
use sluicefs_raft::{Result, Rows, RowsMut};

use super::usage::Ledger;
use super::{keys, stripes};
use crate::table::Writer;

pub struct Edit<'a> {
    pub writer: Writer<'a>,
    pub header: FilesystemHeader,
    pub index: u64,
    /// The leader's time, from the entry.
    pub now_ns: i64,
    pub ledger: Ledger,
    /// Stripes that may have lost their last extent.
    pub released: BTreeSet<u64>,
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
            released: BTreeSet::new(),
            stored_header: header,
        }
    }

    pub fn rows(&self) -> &dyn Rows {
        self.writer.rows()
    }

    /// Stores a changed inode, with a new ctime.
    pub fn save(&mut self, inode: &mut Inode) -> Result<()> {
        inode.ctime_ns = self.now_ns;
        self.writer.put(&keys::inode(inode.id), inode)
    }

    /// Does what is done once an entry, however many operations it has.
    pub fn finish(mut self) -> Result<()> {
        self.ledger.post(&mut self.writer)?;
        for stripe in std::mem::take(&mut self.released) {
            stripes::bury_if_unreferenced(&mut self.writer, stripe)?;
        }
        if self.header != self.stored_header {
            self.writer.put(&keys::header(), &self.header)?;
        }
        Ok(())
    }
}
