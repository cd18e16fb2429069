//! Telling callers that files were lost after their `close` had returned.
//!
//! The client's next change fails, but that may be another program's. So the next new name in each
//! directory that lost a file, and in each above it, fails too: it may be the marker that says that
//! the files are whole.

use std::collections::BTreeSet;

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::Code;

use super::Bulk;
use crate::error::{Error, Result};
use crate::filesystem::Client;

#[derive(Default)]
pub(super) struct Losses {
    last: Option<Error>,
    count: u64,
    is_reported: bool,
    /// The directories that have yet to report one, and those of them whose parents are not known.
    marked: BTreeSet<u64>,
    untraced: BTreeSet<u64>,
}

impl Losses {
    pub fn record(&mut self, error: Error, directories: Vec<u64>) {
        (self.last, self.is_reported) = (Some(error), false);
        self.count += 1;
        self.marked.extend(&directories);
        self.untraced.extend(directories);
    }

    pub fn report(&mut self) -> Result<()> {
        let is_news = !std::mem::replace(&mut self.is_reported, true);
        self.last.clone().filter(|_| is_news).map_or(Ok(()), Err)
    }
}

impl Bulk {
    /// Settles, for a change that must not land without the files before it. It fails if some are
    /// lost meanwhile, or were lost with no caller told.
    pub async fn flush(&self) -> Result<()> {
        let count_before = self.state.lock().losses.count;
        self.settle().await;
        let losses = &mut self.state.lock().losses;
        losses.is_reported &= losses.count == count_before;
        losses.report()
    }

    /// Fails if files were lost with no caller told.
    pub fn report_loss(&self) -> Result<()> {
        self.state.lock().losses.report()
    }

    /// Fails once if files were lost in or beneath the directory.
    pub async fn report_loss_in(&self, client: &Client, directory: InodeId) -> Result<()> {
        let next = || self.state.lock().losses.untraced.first().copied();
        while let Some(child) = next() {
            let parent = match client.get_inode(InodeId(child)).await {
                Err(error) if error.code() == Some(Code::Stale) => child,
                inode => inode?.parent,
            };
            let losses = &mut self.state.lock().losses;
            if losses.untraced.remove(&child) && parent != child {
                losses.marked.insert(parent);
                losses.untraced.insert(parent);
            }
        }
        let losses = &mut self.state.lock().losses;
        if !losses.marked.remove(&directory.0) {
            return Ok(());
        }
        losses.is_reported = false;
        losses.report()
    }
}
