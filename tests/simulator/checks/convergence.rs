//! Once the faults stop, replicas agree, their records are consistent, every recorded copy exists,
//! and deleting everything leaves nothing behind.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_client::{Filesystem, Inode, InodeId, Placement, Result};
use sluicefs_proto::id::{SetId, StripeId};
use sluicefs_proto::limits::SESSION_TERM;
use sluicefs_proto::message::{FileMap, GetMap, Usage, query};
use sluicefs_proto::shard::ShardId;

use crate::world::{FILESYSTEM, FILESYSTEM_GROUP, GROUPS, MAX_LATENESS_MS, USER, World, device_of};

const AGREE_WITHIN: Duration = Duration::from_secs(20);
/// A dead client's session, which a new leader gives a whole term, holds its space until it ends.
const FREE_WITHIN: Duration = SESSION_TERM.saturating_add(Duration::from_secs(20));
const FILESYSTEM_VOTERS: usize = 3;

/// A name, the directory that it is in, and its inode.
type Found = (InodeId, Vec<u8>, Inode);

pub async fn check(world: &Arc<World>) {
    // Let the last stragglers land.
    let quiet = world.faults_ended().unwrap_or_default() + Duration::from_millis(MAX_LATENESS_MS);
    world.sleep(quiet.saturating_sub(world.now())).await;
    check_replicas(world).await;

    let everything = loop {
        if let Some(found) = world.either_client().await.call("walk the tree", walk).await {
            break found;
        }
    };
    check_copies(world, &everything).await;
    let delete = |fs| async move { delete(&fs, walk(fs.clone()).await?).await };
    while world.either_client().await.call("delete everything", delete).await.is_none() {}

    let (observer, deadline) = (world.observer(), world.now() + FREE_WITHIN);
    loop {
        let summary = observer.summarize(FILESYSTEM_GROUP).await.unwrap();
        assert_eq!(summary.usage, Some(Usage::default()), "an empty filesystem has a usage");
        let chunks: u64 = summary.sets.iter().map(|set| set.chunks).sum();
        let left = (world.shard_count(), chunks, summary.freeing);
        if left == (0, 0, false) {
            break;
        }
        assert!(world.now() < deadline, "shards, chunks and garbage are left: {left:?}");
        world.sleep(Duration::from_millis(500)).await;
    }
    check_replicas(world).await;
}

async fn check_replicas(world: &World) {
    for (group, members) in GROUPS.into_iter().zip([world.nodes.len(), FILESYSTEM_VOTERS]) {
        let agree = || {
            let nodes = world.nodes.iter();
            let digests = nodes.filter_map(|node| node.inspect(group, |it| it.digest().unwrap()));
            let digests: Vec<_> = digests.collect();
            digests.len() == members && BTreeSet::from_iter(digests).len() == 1
        };
        world.wait_for("the replicas to agree", AGREE_WITHIN, agree).await;
    }
    for node in &world.nodes {
        node.inspect(FILESYSTEM_GROUP, |replica| replica.with_rows(sluicefs_meta::audit).unwrap());
    }
}

/// Reads need only one copy, so they would not notice the loss of the others.
async fn check_copies(world: &Arc<World>, everything: &[Found]) {
    let observer = world.observer();
    let placement = Placement::from(&observer.summarize(FILESYSTEM_GROUP).await.unwrap());
    for (_, _, inode) in everything.iter().filter(|(_, _, inode)| inode.is_file()) {
        let mut offset = 0;
        while offset < inode.size {
            let ask = query::Kind::GetMap(GetMap { inode: inode.id, offset });
            let map: FileMap = observer.query(FILESYSTEM_GROUP, &USER, ask).await.unwrap();
            offset = map.end;
            for stripe in map.stripes {
                for (chunk, index) in stripe.chunks.iter().zip(0..) {
                    let stripe = StripeId(stripe.id);
                    let shard = ShardId { filesystem: FILESYSTEM, stripe, chunk: index, slice: 0 };
                    let set = &placement.sets[&SetId(chunk.set)];
                    for (at, node) in world.nodes.iter().enumerate() {
                        let place = set.iter().position(|device| *device == device_of(at));
                        let is_recorded = place.is_some_and(|place| chunk.is_stored_on(place));
                        let is_lost = is_recorded && !node.target.lock().holds(shard);
                        assert!(!is_lost, "node {at} has lost shard {shard}");
                    }
                }
            }
        }
    }
}

/// Everything that has a name. A directory comes before what is in it.
async fn walk(fs: Filesystem) -> Result<Vec<Found>> {
    let (mut found, mut directories) = (Vec::new(), vec![InodeId::ROOT]);
    while let Some(directory) = directories.pop() {
        for (name, inode) in fs.list_all(&USER, directory).await? {
            directories.extend(inode.is_directory().then_some(InodeId(inode.id)));
            found.push((directory, name, inode));
        }
    }
    Ok(found)
}

async fn delete(fs: &Filesystem, everything: Vec<Found>) -> Result<()> {
    for (parent, name, inode) in everything.into_iter().rev() {
        if inode.is_directory() {
            fs.remove_directory(&USER, parent, &name).await?;
        } else {
            fs.unlink(&USER, parent, &name).await?;
        }
    }
    // So many removals are made in bulk.
    fs.sync(InodeId::ROOT).await
}
