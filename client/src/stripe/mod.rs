//! Stripe I/O: which devices a chunk goes to and comes from, and what to do when they fail.

mod get;
mod put;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use sluicefs_fabric::{BufferPool, ShardOp, ShardOutput};
use sluicefs_proto::id::{DeviceId, FilesystemId, Generation, SetId, StripeId};
use sluicefs_proto::message::{Chunk, Protection, Summary};
use sluicefs_proto::shard::{ShardError, ShardId};

pub use self::get::Span;
use crate::cluster::Cluster;
use crate::error::Result;
use crate::lock::Mutex;

const PROBE_INTERVAL: Duration = Duration::from_millis(500);

/// A filesystem's sets, at one generation.
#[derive(Debug)]
pub struct Placement {
    /// Puts and deletes name it.
    pub generation: Generation,
    /// How new stripes are protected.
    pub protection: Protection,
    /// Each set's devices, in order.
    pub sets: BTreeMap<SetId, Vec<DeviceId>>,
}

impl Placement {
    /// The devices that have the chunk.
    pub(crate) fn holders(&self, chunk: Chunk) -> Vec<DeviceId> {
        let set = self.sets.get(&SetId(chunk.set)).into_iter().flatten().enumerate();
        set.filter(|(place, _)| chunk.is_stored_on(*place)).map(|(_, device)| *device).collect()
    }
}

impl From<&Summary> for Placement {
    fn from(summary: &Summary) -> Self {
        let sets = summary.sets.iter().filter_map(|state| state.set.as_ref());
        let devices = |ids: &[u64]| ids.iter().copied().map(DeviceId).collect();
        Self {
            generation: Generation(summary.generation),
            protection: summary.protection.unwrap_or_default(),
            sets: sets.map(|set| (SetId(set.id), devices(&set.devices))).collect(),
        }
    }
}

/// One filesystem's way to its shards. Its owner presents the tickets.
pub struct StripeIo {
    cluster: Cluster,
    filesystem: FilesystemId,
    placement: Mutex<Arc<Placement>>,
    /// Devices that have stopped answering. A probe, not a caller, finds out when they are back.
    down: Mutex<BTreeSet<DeviceId>>,
    next_set: AtomicUsize,
}

impl StripeIo {
    /// Loads the filesystem's placement.
    pub async fn open(cluster: &Cluster, filesystem: FilesystemId) -> Result<Arc<Self>> {
        let summary = cluster.summarize(filesystem.into()).await?;
        // Clients start at different sets, so that they don't all load the same devices.
        let first_set = cluster.environment().random() % summary.sets.len().max(1) as u64;
        Ok(Arc::new(Self {
            cluster: cluster.clone(),
            filesystem,
            placement: Mutex::new(Arc::new(Placement::from(&summary))),
            down: Mutex::default(),
            next_set: AtomicUsize::new(first_set.try_into().unwrap_or_default()),
        }))
    }

    /// The newest placement that it has seen.
    pub fn placement(&self) -> Arc<Placement> {
        Arc::clone(&self.placement.lock())
    }

    /// Loads the placement again, and where the devices are.
    pub async fn refresh(&self) -> Result<Summary> {
        self.cluster.refresh_map().await?;
        let summary = self.cluster.summarize(self.filesystem.into()).await?;
        let mut placement = self.placement.lock();
        if summary.generation > placement.generation.0 {
            *placement = Arc::new(Placement::from(&summary));
        }
        Ok(summary)
    }

    /// The name of a chunk's full copy.
    pub fn shard(&self, stripe: StripeId, chunk: u16) -> ShardId {
        ShardId { filesystem: self.filesystem, stripe, chunk, slice: 0 }
    }

    /// Whether the device failed to answer, and has not answered since.
    pub fn is_down(&self, device: DeviceId) -> bool {
        self.down.lock().contains(&device)
    }

    /// Runs one command on one device, and notes if the device is down.
    pub async fn command(
        self: &Arc<Self>,
        device: DeviceId,
        op: ShardOp,
    ) -> std::result::Result<ShardOutput, ShardError> {
        let result = submit(&self.cluster, device, op).await;
        if matches!(result, Err(ShardError::Unreachable)) && self.down.lock().insert(device) {
            tracing::warn!("device {device} does not answer; working around it");
            self.cluster.environment().clock.spawn(probe(Arc::downgrade(self), device).boxed());
        }
        result
    }
}

async fn submit(
    cluster: &Cluster,
    device: DeviceId,
    op: ShardOp,
) -> std::result::Result<ShardOutput, ShardError> {
    let address = cluster.locate(device).ok_or(ShardError::Unreachable)?;
    cluster.environment().shards.submit(address, op).await
}

async fn probe(io: Weak<StripeIo>, device: DeviceId) {
    let pool = BufferPool::new(0);
    // No stripe has id zero, so a working device says that it lacks this shard.
    let state = |io: Arc<StripeIo>| (io.cluster.clone(), io.shard(StripeId(0), 0));
    while let Some((cluster, shard)) = io.upgrade().map(state) {
        cluster.environment().clock.sleep(PROBE_INTERVAL).await;
        let get = ShardOp::Get { shard, offset: 0, into: pool.take(1) };
        if !matches!(submit(&cluster, device, get).await, Err(ShardError::Unreachable)) {
            tracing::info!("device {device} answers again");
            io.upgrade().inspect(|io| _ = io.down.lock().remove(&device));
            return;
        }
        // It may have moved. Without a quorum, keep probing where it was.
        cluster.environment().within(PROBE_INTERVAL, cluster.refresh_map()).await;
    }
}
