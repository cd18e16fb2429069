//! Telling callers that files were lost after their `close` had returned.
//!
//! Nobody knows which program will go on to vouch for them, with a marker or by deleting what they
//! replace. So every change fails for a while, and at least one does. After that, the next change
//! in each directory that lost a file, and in each above it, fails too.

use std::collections::BTreeSet;
use std::time::Duration;

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::Code;

use super::Bulk;
use crate::error::{Error, Result};
use crate::filesystem::Client;

const REFUSE_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Losses {
    last: Option<Error>,
    count: u64,
    is_reported: bool,
    refuses_until: Duration,
    /// The directories that have yet to report one, and those of them whose parents are not known.
    marked: BTreeSet<u64>,
    untraced: BTreeSet<u64>,
}

impl Losses {
    pub fn record(&mut self, now: Duration, error: Error, directories: Vec<u64>) {
        (self.last, self.is_reported, self.refuses_until) = (Some(error), false, now + REFUSE_FOR);
        self.count += 1;
        self.marked.extend(&directories);
        self.untraced.extend(directories);
    }

    pub fn report(&mut self, now: Duration) -> Result<()> {
        let is_news = !std::mem::replace(&mut self.is_reported, true);
        self.last.clone().filter(|_| is_news || now < self.refuses_until).map_or(Ok(()), Err)
    }
}

impl Bulk {
    /// Settles, for a change that must not land without the files before it.
    pub async fn flush(&self) -> Result<()> {
        let losses_before = self.count_losses();
        self.settle().await;
        self.check_no_loss_since(losses_before).and(self.report_loss())
    }

    pub fn inherit_loss(&self, error: Error, directories: Vec<u64>) {
        self.state.lock().losses.record(self.clock.now(), error, directories);
    }

    /// Has the next change in the directory fail, and no other.
    pub fn inherit_mark(&self, error: Error, directory: u64) {
        let losses = &mut self.state.lock().losses;
        if losses.last.replace(error).is_none() {
            losses.is_reported = true;
        }
        losses.marked.insert(directory);
        losses.untraced.insert(directory);
    }

    pub fn has_pending(&self) -> bool {
        !self.state.lock().files.is_empty()
    }

    /// Whether no caller has been told of the last loss, and the directories that have yet to report one.
    pub fn unreported(&self) -> (bool, BTreeSet<u64>) {
        let losses = &self.state.lock().losses;
        (losses.last.is_some() && !losses.is_reported, losses.marked.clone())
    }

    pub fn forget_losses(&self) {
        let losses = &mut self.state.lock().losses;
        *losses = Losses {
            count: losses.count,
            last: losses.last.take(),
            is_reported: true,
            ..Losses::default()
        };
    }

    pub fn count_losses(&self) -> u64 {
        self.state.lock().losses.count
    }

    pub fn check_no_loss_since(&self, count: u64) -> Result<()> {
        let losses = &self.state.lock().losses;
        losses.last.clone().filter(|_| losses.count != count).map_or(Ok(()), Err)
    }

    /// Fails if files have just been lost, or were with no caller told.
    pub fn report_loss(&self) -> Result<()> {
        self.state.lock().losses.report(self.clock.now())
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
        losses.report(self.clock.now())
    }
}
