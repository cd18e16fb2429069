//! A node's background work: repair, scrub, collection and compaction. It decides nothing about
//! where data should be. A filesystem's leader does, and the keepers carry that out.
//!
//! Each keeper reports its node to the cluster, and tells the filesystems that its node leads how the
//! cluster stands (`tend`). When one of them closes a set, or has chunks that lack a shard, every
//! keeper takes a share of those (`repair`), works out what each needs (`remedy`), puts the shards and
//! has the group record them, all within a `shift`. Shards that readers or the `scrub` find bad are put
//! again in the same way (`mend`).
//!
//! The keeper on a filesystem's leader deletes dead stripes' shards (`collect`), and copies what is left
//! of half-dead stripes and fragmented files (`compact`). Shards that no record names are found when
//! each keeper lists its own devices (`sweep`). The leader's keeper also deletes the directories whose
//! time is up (`expire`), and takes snapshots by `schedule`.
//!
//! The keeper stores nothing and every step is safe to repeat, so it can die at any moment. Like
//! the client, it is plain `async` Rust over a client environment.
//!
//! Two things here are no part of a [`Keeper`]: [`keep_volumes`], which blocks and so has a thread of
//! its own, and [`fsck`], which a client runs.

mod collect;
mod compact;
mod expire;
pub mod fsck;
mod mend;
mod remedy;
mod repair;
mod rewrite;
mod schedule;
mod scrub;
mod shift;
mod sweep;
mod tend;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sluicefs_client::{BufferPool, Caller, Clock, Cluster, Result, StripeIo};
use sluicefs_proto::id::FilesystemId;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    self, Done, Failure, GetStripe, LedFilesystem, NodeReport, NodeVitals, Stripe, Stripes,
    Summary, Upkeep, query,
};
use sluicefs_proto::standing::Standings;
use sluicefs_proto::ticket::TicketKey;

pub use self::volumes::keep_volumes;

/// How often a job that has found nothing to do looks again.
const IDLE: Duration = Duration::from_secs(1);
/// Deletes that one job has in flight.
const PARALLEL_DELETES: usize = 256;
/// Chunks that wait to be mended. The scrub finds any more.
const MAX_REPORTS: usize = 4096;
/// A summary serves this long for each of its sets and each node. That is about ten times what a
/// set costs the leader, so keepers take a tenth of its time at most, however many there are.
const SUMMARY_LIFE: Duration = Duration::from_micros(5);
const FREE_BUFFER_BYTES: usize = 32 << 20;

/// How often, and how fast, a keeper works.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Between looks for deleted files and dead stripes.
    pub collect_interval: Duration,
    /// Between sweeps of the node's devices.
    pub sweep_interval: Duration,
    /// How long a stripe or a file is left alone before it is compacted.
    pub compact_after: Duration,
    /// From the end of a device's scrub to the start of its next.
    pub scrub_interval: Duration,
    /// The most that repair puts in a second. Compaction may copy as much again.
    pub repair_bytes_per_second: u64,
    /// The most that the scrub reads in a second.
    pub scrub_bytes_per_second: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            collect_interval: Duration::from_secs(1),
            sweep_interval: Duration::from_secs(600),
            compact_after: Duration::from_secs(60),
            scrub_interval: Duration::from_secs(7 * 24 * 3600),
            repair_bytes_per_second: 400 << 20,
            scrub_bytes_per_second: 100 << 20,
        }
    }
}

/// One node's keeper.
pub struct Keeper {
    cluster: Cluster,
    ticket_key: TicketKey,
    describe_node: Box<dyn Fn() -> NodeReport + Send + Sync>,
    settings: Settings,
    pool: BufferPool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    survey: Arc<Survey>,
    /// The filesystems that this node led when it last asked.
    led: BTreeMap<FilesystemId, LedFilesystem>,
    /// Chunks that readers have complained of.
    reported: BTreeSet<(FilesystemId, u64, u32)>,
    /// Those that could not be mended while a device was down.
    postponed: BTreeSet<(FilesystemId, u64, u32)>,
    vitals: NodeVitals,
    stripe_ios: BTreeMap<FilesystemId, Arc<StripeIo>>,
    /// Each with when it must be fetched again.
    summaries: BTreeMap<FilesystemId, (Arc<Summary>, Duration)>,
}

/// The cluster as it was last described.
#[derive(Default)]
struct Survey {
    cluster: Arc<message::Cluster>,
    standings: Standings,
    /// When it was asked for.
    asked: Duration,
}

impl Keeper {
    /// `cluster` must hold a node's credential. `describe_node` gives the node as it is now.
    pub fn new(
        cluster: Cluster,
        ticket_key: TicketKey,
        settings: Settings,
        describe_node: impl Fn() -> NodeReport + Send + Sync + 'static,
    ) -> Self {
        let (describe_node, pool) = (Box::new(describe_node), BufferPool::new(FREE_BUFFER_BYTES));
        Self { cluster, ticket_key, describe_node, settings, pool, state: Mutex::default() }
    }

    /// Works until it is dropped.
    pub async fn run(&self) {
        self.present_ticket();
        futures::join!(
            self.keep_reporting(),
            self.keep_surveying(),
            self.keep_tending(),
            self.keep_repairing(),
            self.keep_mending(),
            self.keep_scrubbing(),
            self.keep_collecting(),
            self.keep_compacting(),
            self.keep_sweeping(),
            self.keep_expiring(),
            self.keep_scheduling(),
        );
    }

    /// The cluster as it last heard of it, and how long ago it asked. `None` until it has heard.
    pub fn last_heard(&self) -> Option<(Arc<message::Cluster>, Duration)> {
        let survey = Some(self.survey()).filter(|survey| survey.cluster.leader != 0)?;
        Some((Arc::clone(&survey.cluster), self.clock().now().saturating_sub(survey.asked)))
    }

    /// Its node as it is now, with this keeper's work since it started.
    pub fn report(&self) -> NodeReport {
        let (report, state) = ((self.describe_node)(), self.state.lock());
        let NodeVitals { metadata_full, cpu_ns, uptime_ms, .. } = report.vitals.unwrap_or_default();
        let vitals = Some(NodeVitals { metadata_full, cpu_ns, uptime_ms, ..state.vitals });
        NodeReport { led: state.led.values().cloned().collect(), vitals, ..report }
    }

    fn clock(&self) -> &dyn Clock {
        self.cluster.environment().clock.as_ref()
    }

    fn survey(&self) -> Arc<Survey> {
        Arc::clone(&self.state.lock().survey)
    }

    /// The filesystems that its node led a moment ago.
    pub fn led(&self) -> Vec<FilesystemId> {
        self.state.lock().led.keys().copied().collect()
    }

    async fn stripe_io(&self, filesystem: FilesystemId) -> Result<Arc<StripeIo>> {
        let known = self.state.lock().stripe_ios.get(&filesystem).cloned();
        if let Some(io) = known {
            return Ok(io);
        }
        let opened = StripeIo::open(&self.cluster, filesystem).await?;
        Ok(Arc::clone(self.state.lock().stripe_ios.entry(filesystem).or_insert(opened)))
    }

    /// Its open sets are those of now. In a large cluster, what they hold may be some seconds old.
    async fn summary(&self, filesystem: FilesystemId) -> Result<Arc<Summary>> {
        let io = self.stripe_io(filesystem).await?;
        let known = self.state.lock().summaries.get(&filesystem).cloned();
        if let Some((summary, _)) = known.filter(|(_, stale)| self.clock().now() < *stale)
            && io.refresh().await?.placement_version == summary.placement_version
        {
            return Ok(summary);
        }
        let (asked, summary) = (self.clock().now(), Arc::new(io.count_chunks().await?));
        let size = summary.sets.len() * self.survey().cluster.nodes.len();
        let stale = asked + SUMMARY_LIFE * size.try_into().unwrap_or(u32::MAX);
        self.state.lock().summaries.insert(filesystem, (Arc::clone(&summary), stale));
        Ok(summary)
    }

    async fn query<T>(&self, filesystem: FilesystemId, kind: query::Kind) -> Result<T>
    where
        T: TryFrom<Answer, Error = Failure>,
    {
        self.cluster.query(filesystem.into(), &Caller::default(), kind).await
    }

    /// `None` if it is not live.
    async fn find_stripe(&self, filesystem: FilesystemId, stripe: u64) -> Result<Option<Stripe>> {
        let found: Stripes =
            self.query(filesystem, query::Kind::GetStripe(GetStripe { stripe })).await?;
        Ok(found.stripes.into_iter().next())
    }

    async fn record(&self, filesystem: FilesystemId, upkeep: Upkeep) -> Result<()> {
        self.cluster.call::<Done>(filesystem.into(), Ask::Upkeep(upkeep)).await.map(drop)
    }

    /// Waits until `bytes` since `began` are within the rate.
    async fn throttle(&self, began: Duration, bytes: u64, bytes_per_second: u64) {
        let due = began
            + Duration::from_micros(bytes.saturating_mul(1_000_000) / bytes_per_second.max(1));
        if let Some(early) = due.checked_sub(self.clock().now()) {
            self.clock().sleep(early).await;
        }
    }
}
