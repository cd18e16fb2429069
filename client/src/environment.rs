//! All that the client's logic knows of the world.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, Either, select};
use sluicefs_fabric::{DeviceAddress, ShardOp, ShardOutput};
use sluicefs_proto::id::GroupId;
use sluicefs_proto::message::Failure;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::nvme::Port;
use sluicefs_proto::shard::ShardError;
use sluicefs_proto::ticket::SignedTicket;

use crate::lock::Mutex;

/// Why a request got no answer.
#[derive(Clone, Debug)]
pub enum LinkError {
    /// The connection failed. The request may have arrived.
    Broken(String),
    /// The node won't serve this client, and nor will the others.
    Refused(Failure),
}

/// Carries requests to metadata nodes.
pub trait Metadata: Send + Sync {
    /// Sends one request, once. The future may never end.
    fn call(
        &self,
        node: SocketAddr,
        group: GroupId,
        ask: Ask,
    ) -> BoxFuture<'static, Result<Answer, LinkError>>;
}

/// Carries shard commands to targets.
pub trait Shards: Send + Sync {
    /// Makes a ticket apply to all later commands.
    fn present(&self, ticket: SignedTicket);

    /// Names all the ports of the node at `target`, for an environment that has several paths.
    fn route(&self, _target: SocketAddr, _ports: &[Port]) {}

    /// Takes back the caller's memory from commands whose futures have been dropped, however slow
    /// their targets are.
    fn withdraw(&self) {}

    /// Starts one command. The future always ends, with `Unreachable` if the target stalls.
    fn submit(
        &self,
        to: DeviceAddress,
        op: ShardOp,
    ) -> BoxFuture<'static, Result<ShardOutput, ShardError>>;
}

/// Time, and work that goes on in the background.
pub trait Clock: Send + Sync {
    /// Time since some fixed moment. It never goes back.
    fn now(&self) -> Duration;

    /// Time since the Unix epoch.
    fn unix_time(&self) -> Duration;

    /// The same as inodes have it.
    fn unix_ns(&self) -> i64 {
        self.unix_time().as_nanos().try_into().unwrap_or(i64::MAX)
    }

    /// Ends after `duration`.
    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()>;

    /// Runs `task` to its end.
    fn spawn(&self, task: BoxFuture<'static, ()>);
}

/// The world as one client sees it.
pub struct Environment {
    /// The way to metadata.
    pub metadata: Arc<dyn Metadata>,
    /// The way to data.
    pub shards: Arc<dyn Shards>,
    /// Time and tasks.
    pub clock: Arc<dyn Clock>,
    random: Mutex<fastrand::Rng>,
}

impl Environment {
    /// No two clients of a cluster may have the same `seed`.
    pub fn new(
        metadata: Arc<dyn Metadata>,
        shards: Arc<dyn Shards>,
        clock: Arc<dyn Clock>,
        seed: u64,
    ) -> Self {
        Self { metadata, shards, clock, random: Mutex::new(fastrand::Rng::with_seed(seed)) }
    }

    pub(crate) fn share(&self) -> Self {
        Self::new(self.metadata.clone(), self.shards.clone(), self.clock.clone(), self.random())
    }

    /// A seeded number.
    pub fn random(&self) -> u64 {
        self.random.lock().u64(..)
    }

    /// What `work` gives, or `None` if `limit` passes first.
    pub async fn within<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        match select(pin!(work), self.clock.sleep(limit)).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
        }
    }
}

/// Spaces out the tries of one call, and says when to give up.
pub struct Retry<'a> {
    clock: &'a dyn Clock,
    deadline: Duration,
    delay: Duration,
}

impl<'a> Retry<'a> {
    const FIRST_DELAY: Duration = Duration::from_millis(2);
    const LONGEST_DELAY: Duration = Duration::from_millis(100);

    pub fn new(clock: &'a dyn Clock, timeout: Duration) -> Self {
        Self { clock, deadline: clock.now() + timeout, delay: Self::FIRST_DELAY }
    }

    /// Waits until the next try is due. False if there is no time left for one.
    pub async fn pause(&mut self) -> bool {
        if self.clock.now() >= self.deadline {
            return false;
        }
        self.clock.sleep(self.delay).await;
        self.delay = Self::LONGEST_DELAY.min(self.delay * 2);
        true
    }
}
