//! Finding, on this node's own devices, the shards that can never be live.
//!
//! Sweeps recur, since a put can arrive long after its stripe was given up.

use std::time::Duration;

use futures::{StreamExt, stream};
use sluicefs_client::{Caller, DeviceAddress, Result, ShardOp, ShardOutput};
use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::{Judge, NodeReport, Suspect, Verdicts, query};
use sluicefs_proto::shard::{MAX_LIST_ENTRIES, ShardEntry, ShardId};

use crate::{Keeper, PARALLEL_DELETES};

/// How soon a sweep follows a start or a failure, and recurs while a device is nearly full.
const SHORT_INTERVAL: Duration = Duration::from_secs(1);
const NEARLY_FULL_PERCENT: u64 = 85;
/// Sweeps load the leaders, so each is followed by a rest this many times as long.
const REST_RATIO: u32 = 10;

fn is_nearly_full(report: &NodeReport) -> bool {
    let devices = report.node.iter().flat_map(|node| &node.devices);
    devices
        .zip(&report.loads)
        .any(|(device, load)| load.used_bytes > device.capacity_bytes / 100 * NEARLY_FULL_PERCENT)
}

impl Keeper {
    pub(crate) async fn keep_sweeping(&self) {
        let (mut due, mut rested) = (Duration::ZERO, Duration::ZERO);
        loop {
            self.clock().sleep(SHORT_INTERVAL).await;
            let (report, began) = ((self.report)(), self.clock().now());
            if began < rested || began < due && !is_nearly_full(&report) {
                continue;
            }
            let swept = self.sweep(report).await;
            let now = self.clock().now();
            match swept {
                Ok(()) => {
                    (due, rested) = (now + self.sweep_interval, now + (now - began) * REST_RATIO);
                    rested = rested.min(due);
                }
                Err(error) => tracing::debug!("a sweep will be tried again: {error}"),
            }
        }
    }

    async fn sweep(&self, report: NodeReport) -> Result<()> {
        let node = report.node.unwrap_or_default();
        let target = node.fabric_address.parse().expect("a node knows its own address");
        for load in report.loads.iter().filter(|load| !load.failed) {
            self.sweep_device(DeviceAddress { target, device: DeviceId(load.id) }).await?;
        }
        Ok(())
    }

    async fn sweep_device(&self, at: DeviceAddress) -> Result<()> {
        let shards = &self.cluster.environment().shards;
        let mut next = Some(ShardId::default());
        while let Some(from) = next {
            let entries = match shards.submit(at, ShardOp::List { from }).await {
                Ok(ShardOutput::Entries(entries)) => entries,
                other => {
                    tracing::warn!("can't list device {}: {:?}", at.device, other.err());
                    break;
                }
            };
            for entries in entries.chunk_by(|one, next| one.id.filesystem == next.id.filesystem) {
                self.delete_garbage(at, entries).await?;
            }
            let last = entries.last().filter(|_| entries.len() == MAX_LIST_ENTRIES);
            next = last.and_then(|last| last.id.key().checked_add(1)).map(ShardId::from_key);
        }
        Ok(())
    }

    /// `entries` are all of one filesystem.
    async fn delete_garbage(&self, at: DeviceAddress, entries: &[ShardEntry]) -> Result<()> {
        let suspect = |entry: &ShardEntry| Suspect {
            stripe: entry.id.stripe.0,
            chunk: entry.id.chunk.into(),
            generation: entry.generation.0,
        };
        let judge = Judge { device: at.device.0, shards: entries.iter().map(suspect).collect() };
        let group = entries[0].id.filesystem.into();
        let verdicts: Verdicts =
            self.cluster.query(group, &Caller::default(), query::Kind::Judge(judge)).await?;

        let judged = entries.iter().zip(verdicts.garbage);
        let garbage: Vec<ShardEntry> =
            judged.filter_map(|(entry, dead)| dead.then_some(*entry)).collect();
        // Naming the generation spares a shard that has been put again since it was listed.
        let delete = |ShardEntry { id: shard, generation, .. }| async move {
            let delete = ShardOp::Delete { shard, generation };
            if let Err(error) = self.cluster.environment().shards.submit(at, delete).await {
                tracing::debug!("can't delete shard {shard} on device {}: {error}", at.device);
            }
        };
        stream::iter(garbage).for_each_concurrent(PARALLEL_DELETES, delete).await;
        Ok(())
    }
}
