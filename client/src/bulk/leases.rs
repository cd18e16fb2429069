//! When to ask for a write lease, and giving it back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_proto::limits::MAX_WRITE_LEASES;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{Caller, Outcome, ReturnWriteLeases, TakeWriteLease};

use super::pace::{IDLE, Pace, Work};
use super::pending::Pending;
use super::{Bulk, State};
use crate::error::{Error, Result};
use crate::filesystem::Client;
use crate::session::Session;

/// A lease that was refused is not asked for again for this long.
const REFUSED_FOR: Duration = Duration::from_secs(5);
/// Devices set nothing aside, so files are left pending only while the filesystem has this many
/// reserves free, and this fraction of its size.
const FREE_RESERVES: u64 = 8;
const FREE_FRACTION: u64 = 50;
/// Removals are worth a lease only in a directory that has had this many entries.
const WORTH_EMPTYING: u64 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Asked,
    Refused,
    Held,
    /// It goes back once its files have landed.
    Leaving {
        lost: bool,
    },
}

pub(super) struct Lease {
    pub stage: Stage,
    pub used: Duration,
    /// It was taken near a quota.
    only_removes: bool,
    /// Its pending files.
    pub names: BTreeMap<Vec<u8>, u64>,
    /// When the last of them was made or removed.
    pub changed_ns: i64,
}

/// A lease that has been asked for. If this is dropped with no answer, the lease is given back.
pub struct Asking<'a> {
    bulk: &'a Bulk,
    directory: u64,
    pub reserve_bytes: u64,
}

impl Asking<'_> {
    pub fn answer(self, outcome: &Result<Outcome>) {
        let reserved_bytes = match outcome {
            Ok(outcome) => outcome.reserved_bytes,
            Err(Error::Refused(_)) => None,
            Err(_) => return,
        };
        let mut state = self.bulk.state.lock();
        if state.advance(
            self.directory,
            if reserved_bytes.is_some() { Stage::Held } else { Stage::Refused },
        ) {
            state.reserved_bytes = reserved_bytes.unwrap_or(state.reserved_bytes);
            let only_removes = outcome.as_ref().is_ok_and(|outcome| outcome.is_near_quota);
            state
                .leases
                .entry(self.directory)
                .and_modify(|lease| lease.only_removes = only_removes);
        }
    }
}

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        self.bulk.state.lock().advance(self.directory, Stage::Leaving { lost: false });
        self.bulk.work.notify(1);
    }
}

impl State {
    fn is_of(&self, session: &Session) -> bool {
        self.session.as_ref().is_some_and(|own| own.id() == session.id())
    }

    /// The directory's lease, if it allows this now.
    pub(super) fn lease_for(
        &mut self,
        session: &Session,
        (directory, name): (u64, &[u8]),
        work: Work,
        now: Duration,
    ) -> Option<&mut Lease> {
        let is_allowed = self.is_of(session) && self.pace.is_bulk(work, now);
        let lease = self
            .leases
            .get_mut(&directory)
            .filter(|it| !it.only_removes || work == Work::Removing)?;
        (is_allowed && lease.stage == Stage::Held && !lease.names.contains_key(name))
            .then_some(lease)
    }

    /// Has each lease go back once its files have landed.
    pub(super) fn leave_all(&mut self) {
        let held = self.leases.values_mut().filter(|lease| lease.stage == Stage::Held);
        held.for_each(|lease| lease.stage = Stage::Leaving { lost: false });
    }

    /// Makes these the leases of `session`, unless an earlier one still has some.
    fn adopt(&mut self, session: &Arc<Session>) -> bool {
        if self.leases.is_empty() {
            self.session = Some(Arc::clone(session));
        }
        self.is_of(session)
    }

    fn advance(&mut self, directory: u64, stage: Stage) -> bool {
        let asked = self.leases.get_mut(&directory).filter(|lease| lease.stage == Stage::Asked);
        asked.map(|lease| lease.stage = stage).is_some()
    }

    /// Starts the return of the leases that are idle. Returns those that can go now.
    pub(super) fn leaving(&mut self, now: Duration) -> Option<ReturnWriteLeases> {
        self.leases.retain(|_, it| it.stage != Stage::Refused || now < it.used + REFUSED_FOR);
        let mut all = [false, true].map(|lost| ReturnWriteLeases { directories: Vec::new(), lost });
        for (&id, lease) in self.leases.iter_mut().filter(|(_, lease)| lease.names.is_empty()) {
            if lease.stage == Stage::Held && now >= lease.used + IDLE {
                lease.stage = Stage::Leaving { lost: false };
            }
            if let Stage::Leaving { lost } = lease.stage {
                all[usize::from(lost)].directories.push(id);
            }
        }
        all.into_iter().find(|leases| !leases.directories.is_empty())
    }
}

impl Lease {
    pub fn add(&mut self, file: &Pending, now: Duration) {
        self.names.insert(file.name.clone(), file.inode.id);
        (self.used, self.changed_ns) = (now, file.named_ns);
    }
}

fn lease(stage: Stage, used: Duration) -> Lease {
    Lease { stage, used, only_removes: false, names: BTreeMap::new(), changed_ns: 0 }
}

impl Bulk {
    /// Counts a file that is about to be made or removed. Once they come in bulk, it gets the directory's lease.
    pub async fn prepare(
        &self,
        client: &Client,
        session: &Arc<Session>,
        caller: &Caller,
        directory: u64,
        work: Work,
    ) -> Result<()> {
        let must_look = self.state.lock().pace.count(work, self.clock.now());
        if must_look {
            let space = client.space().await?;
            let plenty =
                (FREE_RESERVES * self.reserve_bytes).max(space.total_bytes / FREE_FRACTION);
            self.state.lock().pace.has_space = space.free_bytes >= plenty;
        }
        let is_large =
            || client.cache.map(directory)?.inode.filter(|it| it.last_cursor > WORTH_EMPTYING);
        if (work == Work::Creating || is_large().is_some())
            && let Some(asking) = self.ask(session, directory, work)
        {
            let take = TakeWriteLease { directory, reserve_bytes: asking.reserve_bytes };
            asking.answer(&session.submit(caller, Kind::TakeWriteLease(take)).await);
        }
        self.wait_for_room().await;
        Ok(())
    }

    /// `None` unless the directory's lease is worth asking for.
    pub fn ask(&self, session: &Arc<Session>, directory: u64, work: Work) -> Option<Asking<'_>> {
        let (now, mut state) = (self.clock.now(), self.state.lock());
        let is_wanted = state.pace.is_bulk(work, now)
            && !state.leases.contains_key(&directory)
            && state.leases.len() < MAX_WRITE_LEASES
            && state.adopt(session);
        is_wanted.then(|| {
            state.leases.insert(directory, lease(Stage::Asked, now));
            let reserve_bytes = if work == Work::Creating { self.reserve_bytes } else { 0 };
            Asking { bulk: self, directory, reserve_bytes }
        })
    }

    /// A lease that is still being asked for will be recalled again.
    pub fn recall(&self, session: &Arc<Session>, directory: u64) {
        let (now, mut state) = (self.clock.now(), self.state.lock());
        if state.adopt(session) {
            let lease = state.leases.entry(directory).or_insert_with(|| lease(Stage::Held, now));
            if matches!(lease.stage, Stage::Held | Stage::Refused) {
                lease.stage = Stage::Leaving { lost: false };
            }
            state.enqueue_all(now);
            state.awaited = state.queued;
            self.work.notify(1);
        }
    }

    /// Lands every file and returns every lease.
    pub async fn finish(&self) -> Result<()> {
        {
            let mut state = self.state.lock();
            state.pace = Pace::default();
            state.leave_all();
        }
        self.work.notify(1);
        let flushed = self.flush().await;
        let is_leaving = |lease: &Lease| matches!(lease.stage, Stage::Leaving { .. });
        self.wait_until(|state| !state.leases.values().any(is_leaving)).await;
        flushed
    }

    /// If there is no answer, they stay to be returned again.
    pub(super) async fn give_back(&self, session: &Arc<Session>, leases: ReturnWriteLeases) {
        let directories = leases.directories.clone();
        let outcome = session.submit(&Caller::default(), Kind::ReturnWriteLeases(leases)).await;
        if !matches!(outcome, Err(Error::NoAnswer { .. })) {
            let mut state = self.state.lock();
            directories.iter().for_each(|directory| _ = state.leases.remove(directory));
            self.settled.notify(usize::MAX);
        }
    }
}
