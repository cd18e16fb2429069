//! Makes one folder like another. Each is local, or in a filesystem that needs no mount.
//!
//! [`run`] takes a `listing` of each [`End`], through its `tree`. The `plan` is what differs, and the
//! `transfer` carries it out: folders, then each file's `copy`, then links, then deletions, and last the
//! folders' own attributes. It keeps no state but the destination itself, where a `draft` holds what a
//! run that was cut short had saved of a large file.

mod attributes;
mod copy;
mod draft;
mod end;
mod filter;
mod job;
mod listing;
mod node;
mod path;
mod plan;
mod shard;
#[cfg(test)]
mod tests;
mod transfer;
mod tree;

use std::collections::BTreeSet;
use std::io;
use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::atomic::AtomicBool;

pub use self::end::{ClusterEnd, End};
pub use self::filter::{Filter, Pattern};
use self::job::Job;
use self::listing::Listing;
pub use self::plan::Action;
use self::plan::Plan;
pub use self::shard::Shard;
use self::transfer::Transfer;

/// What to sync, and how.
pub struct Options {
    /// The paths that count, at both ends.
    pub filter: Filter,
    /// This host's part of them.
    pub shard: Shard,
    /// Delete what the source lacks.
    pub deletes: bool,
    /// Read both files when they have the same size and time, to tell whether they differ.
    pub compares_bytes: bool,
    /// Only tell of the actions.
    pub is_dry: bool,
    /// Give copies their originals' users and groups, as far as this process may.
    pub keeps_owners: bool,
    /// The same for extended attributes and ACLs.
    pub keeps_xattrs: bool,
    /// The most that is read from the source.
    pub bytes_per_second: Option<NonZeroU64>,
    /// How many files or folders are worked on at once.
    pub threads: NonZeroUsize,
}

/// Hears how a sync goes, from any of its threads. Paths are relative to the two folders.
pub trait Observer: Sync {
    /// A stage begins that will read this much of the source: first to compare it, then to copy it.
    fn will_read(&self, bytes: u64);
    /// That much more has been read, or has turned out not to need it.
    fn has_read(&self, bytes: u64);
    /// It has been done, or in a dry run would be.
    fn acted(&self, action: Action, path: &[u8]);
    /// It could not be done. The rest goes on.
    fn failed(&self, verb: &str, path: &[u8], cause: &io::Error);
}

/// What a sync did, or in a dry run would do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Files, links and folders that were made or replaced.
    pub copied: u64,
    /// What was written to them.
    pub copied_bytes: u64,
    /// Those of which only attributes changed.
    pub updated: u64,
    /// Those that the source lacks.
    pub deleted: u64,
    /// Those that were right already.
    pub unchanged: u64,
    /// Each was told to the observer.
    pub failed: u64,
    /// Deletions that were left undone, because something had failed.
    pub withheld: u64,
}

/// Why a sync as a whole did not start, or did not end.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Its folder can't be opened.
    #[error("can't open the source")]
    Source(#[source] io::Error),
    /// Its folder can't be opened or made.
    #[error("can't use the destination")]
    Destination(#[source] io::Error),
    /// The ends overlap.
    #[error("one folder is in the other; give two that are apart")]
    Overlap,
    /// As when a share has failed to mount.
    #[error(
        "the source is empty, so --delete would empty the destination; check that it is mounted"
    )]
    EmptySource,
    /// Every later step would have failed as this one did.
    #[error("it stopped, and the same command will go on from there")]
    Halted(#[source] io::Error),
    /// The caller asked it to stop.
    #[error("it was interrupted, and the same command will go on from there")]
    Interrupted,
}

/// Makes what `destination` holds like what `source` holds. It stops soon after `interrupt` is set.
pub fn run(
    (source, destination): (&End, &End),
    options: &Options,
    observer: &dyn Observer,
    interrupt: &AtomicBool,
) -> Result<Summary, Error> {
    let from = source.open().map_err(Error::Source)?;
    let (nearest, exists) = destination.open_nearest().map_err(Error::Destination)?;
    if nearest.is_in(from.as_ref()) || exists && from.is_in(nearest.as_ref()) {
        return Err(Error::Overlap);
    }
    let job = Job::new(options, observer, interrupt);
    let wanted = Listing::of(from.as_ref(), &job).map_err(Error::Source)?;
    let found = exists.then(|| Listing::of(nearest.as_ref(), &job)).transpose();
    let found = found.map_err(Error::Destination)?.unwrap_or_default();
    job.check_running()?;
    if options.deletes && wanted.is_bare && !found.nodes.is_empty() {
        return Err(Error::EmptySource);
    }

    let mut plan = Plan::new(&job, &wanted, &found, &BTreeSet::new());
    if options.compares_bytes {
        let differing = copy::compare_all(&job, (from.as_ref(), nearest.as_ref()), &plan.alike);
        job.check_running()?;
        plan = Plan::new(&job, &wanted, &found, &differing);
    }
    plan.report_conflicts(&job);
    if options.is_dry {
        plan.tell(&job);
    } else {
        let to =
            if exists { Ok(nearest) } else { destination.make_like(from.as_ref(), &job.keeping) };
        let to = to.map_err(Error::Destination)?;
        Transfer::new(&job, (from.as_ref(), to.as_ref()), &plan).run();
    }
    job.check_running()?;
    Ok(Summary { unchanged: plan.unchanged, ..job.summary() })
}
