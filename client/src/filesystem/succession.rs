//! Taking over from a process that had the same [lineage](crate::Manner::lineage), and is gone.

use std::collections::BTreeSet;

use futures::future::join_all;
use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{Applied, Caller, Succeed, Succession};

use super::Filesystem;
use crate::error::{Error, Result, malformed};
use crate::file::{File, OpenOptions};
use crate::session::Kept;

/// What the earlier sessions left.
pub struct Inheritance {
    /// Which they were, and what they held.
    pub succession: Succession,
    /// The changes of theirs that had a [number](Caller::request), and whose outcomes were kept.
    pub applied: Vec<Applied>,
    /// Keeps all this for a further successor.
    pub kept: Kept,
}

/// What has been lost, and will fail a later call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    /// Writes to this file.
    Writes(InodeId),
    /// Files that were made in bulk.
    Files,
    /// The same, in or beneath this directory.
    FilesIn(InodeId),
}

fn lost_files() -> Error {
    Error::FilesLost(Error::SessionLost.into())
}

impl Filesystem {
    /// Ends the earlier sessions. First [hold](Self::hold) the files that they had open, and wait
    /// until nothing is cached under their leases.
    pub async fn succeed(&self, op: Succeed) -> Result<Inheritance> {
        let client = &self.0;
        client.claim_orphans().await?;
        let (session, kept) = (client.current_session()?, self.keep_outcomes()?);
        let may_have_lost_files = op.may_have_lost_files;
        let outcome = session.submit(&Caller::default(), Kind::Succeed(op)).await?;
        let succession = outcome.succession.ok_or_else(|| malformed("succession"))?;
        // A session that has expired has left no word of its leases.
        if may_have_lost_files && (succession.sessions.is_empty() || !succession.leased.is_empty())
        {
            client.bulk.inherit_loss(lost_files(), succession.leased.clone());
        }
        Ok(Inheritance { succession, applied: outcome.applied, kept })
    }

    /// Hold this from before a numbered change until its caller has been answered.
    pub fn keep_outcomes(&self) -> Result<Kept> {
        Ok(self.0.current_session()?.keep_outcomes())
    }

    /// The id of its session, for as long as it has that one.
    pub fn session(&self) -> u64 {
        self.0.current_session().map_or(0, |session| session.id())
    }

    /// Whether it has taken changes in bulk that have not landed.
    pub fn has_pending_files(&self) -> bool {
        self.0.bulk.has_pending()
    }

    /// Commits what has been written. A loss is kept for whoever is to be told of it.
    pub async fn settle(&self) {
        join_all(self.0.files.all().iter().map(|file| file.settle())).await;
        self.0.bulk.settle().await;
    }

    /// What a successor must be told, if this process were to end now.
    pub fn unreported_losses(&self) -> BTreeSet<Loss> {
        let (is_unreported, directories) = self.0.bulk.unreported();
        let files = self.0.losses.all().into_iter().map(|(id, _)| Loss::Writes(id));
        let directories = directories.into_iter().map(|id| Loss::FilesIn(InodeId(id)));
        files.chain(directories).chain(is_unreported.then_some(Loss::Files)).collect()
    }

    /// With write-back: the last cancellation that [`unreported_losses`](Self::unreported_losses) allows
    /// for, which a successor is [given](crate::WriteBack::cancellation).
    pub fn known_cancellation(&self) -> Option<u64> {
        self.0.drain.as_ref().map(|drain| drain.told_cancellation())
    }

    /// Takes on the duty to report it.
    pub fn inherit_loss(&self, loss: Loss) {
        match loss {
            Loss::Writes(id) => self.0.losses.record(id, Error::SessionLost),
            Loss::Files => self.0.bulk.inherit_loss(lost_files(), Vec::new()),
            Loss::FilesIn(directory) => self.0.bulk.inherit_mark(lost_files(), directory.0),
        }
    }

    /// Opens a file again that `caller` had been allowed to open, and that is being held.
    pub async fn reopen(&self, caller: &Caller, id: InodeId, options: OpenOptions) -> Result<File> {
        File::reopen(&self.0, caller, id, options).await
    }
}
