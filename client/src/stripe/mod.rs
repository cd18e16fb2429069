//! Stripe I/O: which devices a chunk goes to and comes from, and what to do when they fail.

mod code;
mod get;
mod health;
mod pacer;
mod put;
mod span;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use sluicefs_fabric::{BufferPool, ShardOp, ShardOutput};
use sluicefs_proto::id::{DeviceId, FilesystemId, SetId, StripeId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Chunk, Damage, Done, Protection, SetDetail, Summary, Traffic};
use sluicefs_proto::shard::{ShardError, ShardId};

pub use self::code::Encoded;
use self::health::Health;
use self::pacer::Pacer;
pub use self::span::{BLOCK_BYTES, PAGE_BYTES, Span};
use crate::cluster::Cluster;
use crate::error::Result;
use crate::lock::Mutex;

const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// A client reports no more damage than one chunk in this time.
const REPORT_INTERVAL: Duration = Duration::from_millis(20);

/// What a client knows of a filesystem's sets.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// Grows when sets open or close.
    pub version: u64,
    /// How new stripes are protected.
    pub protection: Protection,
    /// Each set's devices, in order. They never change, so a set that has closed stays here.
    pub sets: BTreeMap<SetId, Vec<u64>>,
    /// Those that take new chunks.
    pub open: Vec<SetId>,
}

impl Placement {
    /// The places and devices that have the chunk. None if its set is not known.
    pub fn holders(&self, chunk: Chunk) -> impl Iterator<Item = (usize, DeviceId)> {
        let set = self.sets.get(&SetId(chunk.set)).map_or(&[][..], Vec::as_slice);
        chunk.holders(set).map(|(place, device)| (place, DeviceId(device)))
    }

    fn learn(&mut self, summary: &Summary) {
        self.sets.extend(summary.sets.iter().map(|set| (SetId(set.id()), set.devices().to_vec())));
        if summary.placement_version > self.version {
            self.version = summary.placement_version;
            self.protection = summary.protection.unwrap_or_default();
            self.open = summary
                .sets
                .iter()
                .filter(|set| set.is_open())
                .map(|set| SetId(set.id()))
                .collect();
        }
    }
}

impl From<&Summary> for Placement {
    fn from(summary: &Summary) -> Self {
        let mut placement = Self::default();
        placement.learn(summary);
        placement
    }
}

/// One filesystem's way to its shards. Its owner presents the tickets.
pub struct StripeIo {
    cluster: Cluster,
    filesystem: FilesystemId,
    placement: Mutex<Arc<Placement>>,
    health: Mutex<Health>,
    pacer: Pacer,
    next_set: AtomicUsize,
    /// Counts the reads that a newer map might have served better.
    detours: AtomicU64,
    /// How many reads have met a set that the placement lacked, and how many of them came before
    /// the last counted summary was asked for.
    set_misses: AtomicU64,
    met_misses: AtomicU64,
    is_following: AtomicBool,
    is_reporting: AtomicBool,
}

/// A command that a device's health counts as under way.
struct Running {
    io: Arc<StripeIo>,
    device: DeviceId,
    answered: Option<Duration>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.io.health.lock().end(self.answered, self.device);
    }
}

impl StripeIo {
    /// Loads the filesystem's placement.
    pub async fn open(cluster: &Cluster, filesystem: FilesystemId) -> Result<Arc<Self>> {
        let summary = cluster.summarize_with(filesystem.into(), SetDetail::Placed).await?;
        // Clients start at different sets, so that they don't all load the same devices.
        let first_set = cluster.environment().random() % summary.sets.len().max(1) as u64;
        let (health, pacer, detours, set_misses, met_misses, is_following, is_reporting) =
            Default::default();
        Ok(Arc::new(Self {
            cluster: cluster.clone(),
            filesystem,
            placement: Mutex::new(Arc::new(Placement::from(&summary))),
            health,
            pacer,
            next_set: AtomicUsize::new(first_set.try_into().unwrap_or_default()),
            detours,
            set_misses,
            met_misses,
            is_following,
            is_reporting,
        }))
    }

    pub(crate) fn filesystem(&self) -> FilesystemId {
        self.filesystem
    }

    /// The newest placement that it has seen.
    pub fn placement(&self) -> Arc<Placement> {
        Arc::clone(&self.placement.lock())
    }

    /// Loads the placement again if it has changed, and where the devices are. The summary may
    /// have no sets.
    pub async fn refresh(&self) -> Result<Summary> {
        // Only a counted summary is sure to have every set that holds a chunk.
        if self.set_misses.load(Ordering::Relaxed) > self.met_misses.load(Ordering::Relaxed) {
            return self.count_chunks().await;
        }
        let brief = self.cluster.summarize_with(self.filesystem.into(), SetDetail::Omitted).await?;
        if brief.placement_version > self.placement().version {
            return self.load(SetDetail::Placed).await;
        }
        self.cluster.refresh_map().await.map(|()| brief)
    }

    /// The same whether it has changed or not, with every set's count of chunks.
    pub async fn count_chunks(&self) -> Result<Summary> {
        let misses = self.set_misses.load(Ordering::Relaxed);
        let summary = self.load(SetDetail::Counted).await?;
        self.met_misses.fetch_max(misses, Ordering::Relaxed);
        Ok(summary)
    }

    /// A placement that has these chunks' sets, unless they are gone. The newest may lack a closed
    /// set, if a late commit gave it its only chunks.
    pub async fn placement_of(
        &self,
        chunks: impl IntoIterator<Item = Chunk>,
    ) -> Result<Arc<Placement>> {
        let known = self.placement();
        if chunks.into_iter().all(|chunk| known.holders(chunk).next().is_some()) {
            return Ok(known);
        }
        self.count_chunks().await?;
        Ok(self.placement())
    }

    async fn load(&self, sets: SetDetail) -> Result<Summary> {
        let summary = self.cluster.summarize_with(self.filesystem.into(), sets).await?;
        if summary.placement_version > self.placement().version {
            self.cluster.describe_briefly().await?;
        } else {
            self.cluster.refresh_map().await?;
        }
        Arc::make_mut(&mut self.placement.lock()).learn(&summary);
        Ok(summary)
    }

    /// Refreshes in the background, if the group has a newer version.
    pub(crate) fn follow(self: &Arc<Self>, version: u64) {
        if version > self.placement().version && !self.is_following.swap(true, Ordering::Relaxed) {
            let this = Arc::clone(self);
            self.cluster.spawn(async move {
                // The next renewal tries again.
                _ = this.refresh().await;
                this.is_following.store(false, Ordering::Relaxed);
            });
        }
    }

    /// Has the keeper check the chunk, and mend it. The scrub finds what goes unreported.
    pub fn report_damage(self: &Arc<Self>, stripe: StripeId, chunk: u16) {
        if !self.is_reporting.swap(true, Ordering::Relaxed) {
            let (this, damage) =
                (Arc::clone(self), Damage { stripe: stripe.0, chunk: chunk.into() });
            self.cluster.spawn(async move {
                _ = this.cluster.call::<Done>(this.filesystem.into(), Ask::Damage(damage)).await;
                this.cluster.environment().clock.sleep(REPORT_INTERVAL).await;
                this.is_reporting.store(false, Ordering::Relaxed);
            });
        }
    }

    /// Zero: no limit.
    pub(crate) fn limit_rate(&self, bytes_per_second: u64) {
        self.pacer.set_rate(bytes_per_second);
    }

    async fn pace(&self, bytes: u64) {
        self.pacer.admit(self.cluster.environment().clock.as_ref(), bytes).await;
    }

    pub(crate) fn detours(&self) -> u64 {
        self.detours.load(Ordering::Relaxed)
    }

    pub(crate) fn traffic(&self) -> Traffic {
        self.health.lock().traffic
    }

    /// The name of a chunk's shard. Slice zero is a full copy.
    pub fn shard(&self, stripe: StripeId, chunk: u16, slice: u16) -> ShardId {
        ShardId { filesystem: self.filesystem, stripe, chunk, slice }
    }

    /// Whether the device failed to answer, and has not answered since.
    pub fn is_down(&self, device: DeviceId) -> bool {
        self.health.lock().is_down(device)
    }

    /// Starts one command on one device, and notes how the device does.
    pub fn command(
        self: &Arc<Self>,
        device: DeviceId,
        op: ShardOp,
    ) -> impl Future<Output = std::result::Result<ShardOutput, ShardError>> + Send + use<> {
        self.health.lock().begin(self.now(), device);
        Running { io: Arc::clone(self), device, answered: None }.run(op)
    }

    fn now(&self) -> Duration {
        self.cluster.now()
    }
}

impl Running {
    async fn run(mut self, op: ShardOp) -> std::result::Result<ShardOutput, ShardError> {
        let (io, device) = (&self.io, self.device);
        let result = submit(&io.cluster, device, op).await;
        if matches!(result, Err(ShardError::Unreachable)) && io.health.lock().set_down(device, true)
        {
            tracing::warn!("device {device} does not answer; working around it");
            io.cluster.spawn(probe(Arc::downgrade(io), device));
        }
        self.answered = Some(io.now());
        result
    }
}

async fn submit(
    cluster: &Cluster,
    device: DeviceId,
    op: ShardOp,
) -> std::result::Result<ShardOutput, ShardError> {
    if matches!(op, ShardOp::Get { .. }) && cluster.has_removed(device) {
        return Err(ShardError::NotFound);
    }
    let address = cluster.locate(device).ok_or(ShardError::Unreachable)?;
    cluster.environment().shards.submit(address, op).await
}

async fn probe(io: Weak<StripeIo>, device: DeviceId) {
    let pool = BufferPool::new(0);
    // No stripe has id zero, so a working device says that it lacks this shard.
    let state = |io: Arc<StripeIo>| (io.cluster.clone(), io.shard(StripeId(0), 0, 0));
    while let Some((cluster, shard)) = io.upgrade().map(state) {
        cluster.environment().clock.sleep(PROBE_INTERVAL).await;
        let get = ShardOp::Get { shard, offset: 0, into: pool.take(1) };
        if !matches!(submit(&cluster, device, get).await, Err(ShardError::Unreachable)) {
            tracing::info!("device {device} answers again");
            break;
        }
        // It may have moved, or have been removed. Without a quorum, keep probing where it was.
        cluster.environment().within(PROBE_INTERVAL, cluster.refresh_map()).await;
        if cluster.has_removed(device) {
            break;
        }
    }
    io.upgrade().inspect(|io| _ = io.health.lock().set_down(device, false));
}
