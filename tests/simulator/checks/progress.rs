//! Calls fail only when the faults justify it, and nothing is stuck.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, pending, select};
use sluicefs_client::{Error, Filesystem, InodeId, Result};
use sluicefs_proto::limits::SESSION_TERM;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Code, HostRequest, RenewSession, Renewal, host_request};
use sluicefs_proto::shard::ShardError;

use crate::world::{Client, DRAIN_GRACE, Event, FILESYSTEM_GROUP, USER, World};

/// From the end of the faults to the end of every check's last round. It leaves room for a write
/// to full devices, which waits until a dead client's session has let go of its space.
const FINISH_WITHIN: Duration = Duration::from_secs(120);
const CANCEL_PERCENT: u64 = 4;
/// An error gives a wait in tenths of a second.
const ROUNDING: Duration = Duration::from_millis(50);

pub async fn check_finishes(world: &World, checks: impl Future) {
    let finished =
        matches!(select(pin!(checks), world.sleep(FINISH_WITHIN)).await, Either::Left(_));
    assert!(finished, "calls are still waiting {FINISH_WITHIN:?} after the last fault");
}

/// A drain that has no room holds up its group's deletions, so it asks its operator for some.
pub async fn give_drains_room(world: Arc<World>) {
    loop {
        world.sleep(Duration::from_secs(1)).await;
        for side in 0..2 {
            if world.client(side).await.lacks_room_to_drain().await {
                world.note(format_args!("client {side} can't drain, and the devices grow"));
                return *world.capacity_bytes.lock() = 1 << 30;
            }
        }
    }
}

/// For how long a call says that it waited for another client, before its last try met something else.
fn stated_wait(cause: &str) -> Option<Duration> {
    let seconds = cause.split_once(" s of waiting for ")?.0.rsplit_once(' ')?.1;
    Some(Duration::from_secs_f64(seconds.parse().unwrap()))
}

impl Client {
    pub async fn lacks_room_to_drain(&self) -> bool {
        let request =
            HostRequest { kind: Some(host_request::Kind::GetStatistics(Default::default())) };
        let answer =
            self.start(|fs| async move { fs.serve(&USER, InodeId::ROOT, request).await }).await;
        let backlog = answer.and_then(|it| it.unwrap().statistics?.backlog);
        backlog.is_some_and(|it| it.fault.contains("devices are full"))
    }

    /// Runs `work` in the client, and now and then drops it half-way. `None` means that any part of
    /// it may have happened, or may yet. An error that the faults don't justify fails the run.
    pub async fn call<T, F>(&self, what: &str, work: impl FnOnce(Filesystem) -> F) -> Option<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (world, side) = (&self.world, self.side);
        world.note(format_args!("client {side} begins: {what}"));
        let cancels = world.faults_ended().is_none() && world.chance(CANCEL_PERCENT);
        let cancel = if cancels {
            let latest_ms = [5, 50, 2000][world.index(3)];
            Either::Left(world.sleep(world.millis(0..latest_ms)))
        } else {
            Either::Right(pending())
        };
        let outcome = self.start(|fs| {
            let work = work(fs);
            async move {
                match select(pin!(work), cancel).await {
                    Either::Left((result, _)) => Some(result),
                    Either::Right(_) => None,
                }
            }
        });
        let event = match outcome.await {
            Some(Some(Ok(output))) => {
                world.note(format_args!("client {side} has done: {what}"));
                return Some(output);
            }
            Some(Some(Err(error))) => {
                world.note(format_args!("client {side} fails: {what}: {error}"));
                let is_justified = self.justifies(&error).await;
                assert!(is_justified, "client {side} failed for no reason: {what}: {error:?}");
                Event::CallFailed
            }
            Some(None) => Event::CallCancelled,
            None => Event::CallCrashed,
        };
        world.count(event);
        None
    }

    async fn justifies(&self, error: &Error) -> bool {
        let world = &self.world;
        // A call can inherit the failure of a write-behind, or of a renewal, that began before it.
        let hindered_for_half = |limit: Duration| {
            world.hindered(self.side, self.picked.saturating_sub(limit * 2)) >= limit / 2
        };
        let either_hindered =
            |since, least| (0..2).any(|side| world.hindered(side, since) >= least);
        // A short wait for another client is no excuse by itself, but it does use up time.
        let (held_up, was_mostly_held) = match error {
            Error::NoAnswer { waited, cause } => stated_wait(cause)
                .map_or((Duration::ZERO, true), |held| (held, held + ROUNDING >= *waited / 3)),
            _ => (Duration::ZERO, true),
        };
        match error {
            _ if matches!(error, Error::DrainCancelled { .. })
                || error.code() == Some(Code::Lost) =>
            {
                world.settings.loses_hosts
                    && (world.counted(Event::HostDestroyed) > 0
                        || either_hindered(Duration::ZERO, DRAIN_GRACE / 2))
            }
            // It may have had to wait for the other's drain, or for room for that.
            Error::NoAnswer { .. } | Error::Refused(_)
                if world.settings.writes_back
                    && was_mostly_held
                    && error.to_string().contains("to drain") =>
            {
                let timeout = world.settings.timeout;
                either_hindered(self.picked.saturating_sub(timeout * 2), timeout / 2)
                    || world.nodes.iter().any(|node| node.target.lock().last_full.is_some())
            }
            // A write lease whose holder has died is in the way for a session's term.
            Error::NoAnswer { waited, cause }
                if world.settings.is_bulk() && was_mostly_held && cause.contains("lease") =>
            {
                *waited < SESSION_TERM || hindered_for_half(*waited)
            }
            Error::NoAnswer { waited, .. } => {
                let since = self.picked.saturating_sub(*waited / 4);
                let for_leases = if world.settings.is_bulk() { held_up } else { Duration::ZERO };
                hindered_for_half(world.settings.timeout)
                    || world.hindered(self.side, since)
                        + world.cost_of_depositions(since)
                        + for_leases
                        >= *waited
            }
            // A pause can use up a put's time after a try that met only a failed device.
            Error::NotStored {
                cause: ShardError::Unreachable | ShardError::DeviceFailed, ..
            }
            | Error::NotRead { cause: ShardError::Unreachable, .. } => {
                hindered_for_half(world.settings.timeout)
            }
            // These are kept until a call can be told of them.
            Error::FilesLost(cause) if **cause == Error::NoSpace => {
                world.nodes.iter().any(|node| node.target.lock().last_full.is_some())
            }
            Error::FilesLost(cause) => {
                let limit = world.settings.timeout.min(SESSION_TERM);
                cause.code().is_none() && world.hindered(self.side, Duration::ZERO) >= limit / 2
            }
            Error::NoSpace => {
                world.nodes.iter().any(|node| node.target.lock().last_full >= Some(self.picked))
            }
            // An open file is sure to last only as long as its holder's session.
            _ if *error == Error::SessionLost || error.code() == Some(Code::Stale) => {
                hindered_for_half(SESSION_TERM) && self.has_lost_its_session().await
            }
            _ => false,
        }
    }

    /// Whether the faults since it was picked could have cost it files that it had closed in bulk.
    pub async fn may_have_lost_files(&self) -> bool {
        let timed_out =
            Error::NoAnswer { waited: self.world.settings.timeout, cause: String::new() };
        self.has_lost_its_session().await
            || self.justifies(&timed_out).await
            || self.justifies(&Error::NoSpace).await
    }

    /// Asks the group, since the client may not know yet.
    pub async fn has_lost_its_session(&self) -> bool {
        let renew =
            Ask::RenewSession(RenewSession { session: self.session, ..RenewSession::default() });
        let renewal = self.world.observer().call::<Renewal>(FILESYSTEM_GROUP, renew).await;
        renewal == Err(Error::SessionLost)
    }
}
