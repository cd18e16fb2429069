//! Freeing what a filesystem's group knows to be garbage. The node that leads the group does it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use sluicefs_client::{Caller, Result, ShardOp, StripeIo};
use sluicefs_proto::id::{FilesystemId, Generation, SetId, StripeId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Done, Garbage, GetGarbage, Query, Stripe, Upkeep, query};

use crate::{Keeper, PARALLEL_DELETES};

const INTERVAL: Duration = Duration::from_secs(1);
/// The list of filesystems is fetched again after this many rounds.
const LIST_ROUNDS: u64 = 3;
/// One filesystem gets this many steps before the others have their turn.
const ROUND_STEPS: usize = 64;
/// A dead stripe never lives again, so its shards go whatever generation they were put under.
const ANY_GENERATION: Generation = Generation(u32::MAX);

impl Keeper {
    pub(crate) async fn keep_collecting(&self) {
        let node = (self.report)().node.unwrap_or_default();
        let own: SocketAddr = node.control_address.parse().expect("a node knows its own address");
        let mut hosted = Vec::new();
        for round in 0_u64.. {
            if (hosted.is_empty() || round.is_multiple_of(LIST_ROUNDS))
                && let Ok(cluster) = self.cluster.describe().await
            {
                let voting = cluster.filesystems.iter().filter(|fs| fs.voters.contains(&node.id));
                hosted = voting.map(|filesystem| FilesystemId(filesystem.id)).collect();
            }
            let mut more = false;
            for &filesystem in &hosted {
                match self.collect(own, filesystem).await {
                    Ok(unfinished) => more |= unfinished,
                    Err(error) => tracing::warn!("can't collect filesystem {filesystem}: {error}"),
                }
            }
            if !more {
                self.clock().sleep(INTERVAL).await;
            }
        }
    }

    /// Returns whether there may be more to do.
    async fn collect(&self, own: SocketAddr, filesystem: FilesystemId) -> Result<bool> {
        for _ in 0..ROUND_STEPS {
            let Some(Garbage { reapable, dead }) = self.garbage_if_leading(own, filesystem).await
            else {
                return Ok(false);
            };
            if !reapable && dead.is_empty() {
                return Ok(false);
            }
            delete_shards(&self.stripes(filesystem).await?, &dead).await;
            let upkeep =
                Upkeep { reap: reapable, forget: dead.iter().map(|stripe| stripe.id).collect() };
            self.cluster.call::<Done>(filesystem.into(), Ask::Upkeep(upkeep)).await?;
        }
        Ok(true)
    }

    async fn garbage_if_leading(
        &self,
        own: SocketAddr,
        filesystem: FilesystemId,
    ) -> Option<Garbage> {
        let kind = Some(query::Kind::GetGarbage(GetGarbage {}));
        let ask = Ask::Query(Query { caller: Some(Caller::default()), kind, session: 0 });
        let environment = self.cluster.environment();
        let call = environment.metadata.call(own, filesystem.into(), ask);
        environment.within(INTERVAL * 5, call).await?.ok()?.try_into().ok()
    }
}

/// A delete that fails is left to the device's sweep, so that a dead node holds nothing up.
async fn delete_shards(stripes: &Arc<StripeIo>, dead: &[Stripe]) {
    let placement = stripes.placement();
    let mut shards = Vec::new();
    for stripe in dead {
        for (chunk, index) in stripe.chunks.iter().zip(0..) {
            let shard = stripes.shard(StripeId(stripe.id), index);
            let devices = placement.sets.get(&SetId(chunk.set)).into_iter().flatten();
            shards.extend(devices.map(|&device| (device, shard)));
        }
    }
    let delete = |(device, shard)| async move {
        let delete = ShardOp::Delete { shard, generation: ANY_GENERATION };
        if !stripes.is_down(device)
            && let Err(error) = stripes.command(device, delete).await
        {
            tracing::debug!("can't delete shard {shard} on device {device}: {error}");
        }
    };
    stream::iter(shards).for_each_concurrent(PARALLEL_DELETES, delete).await;
}
