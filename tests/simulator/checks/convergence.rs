//! Once the faults stop, replicas agree, their records are consistent, full protection comes back
//! by itself, every recorded shard is whole, and deleting everything leaves nothing behind.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_client::{Filesystem, Inode, InodeId, Placement, Result};
use sluicefs_keeper::fsck::{self, Depth, Fault};
use sluicefs_proto::id::{GroupId, StripeId};
use sluicefs_proto::limits::SESSION_TERM;
use sluicefs_proto::message::{FileMap, GetMap, ListSnapshots, Snapshot, Snapshots, Usage, query};
use sluicefs_proto::nvme::ShardCommand;
use sluicefs_proto::shard::ShardId;
use sluicefs_proto::standing::Standings;

use crate::losses::Loss;
use crate::world::{
    FILESYSTEM, FILESYSTEM_GROUP, GROUPS, MAX_LATENESS_MS, SCRUB_INTERVAL, USER, World, id_of,
};

const AGREE_WITHIN: Duration = Duration::from_secs(20);
/// A dead client's session, which a new leader gives a whole term, holds its space until it ends.
const FREE_WITHIN: Duration = SESSION_TERM.saturating_add(Duration::from_secs(20));
/// A dead keeper's shift holds nothing up, but a pass that has failed rests before the next.
const HEAL_WITHIN: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A name, the directory that it is in, and its inode.
type Found = (InodeId, Vec<u8>, Inode);

pub async fn check(world: &Arc<World>) {
    // Let the last stragglers land.
    let quiet = world.faults_ended().unwrap_or_default() + Duration::from_millis(MAX_LATENESS_MS);
    world.sleep(quiet.saturating_sub(world.now())).await;
    let is_drained = || (0..2).all(|side| world.originals(side) == 0);
    world.wait_for("the originals to go", HEAL_WITHIN, is_drained).await;
    check_protection(world).await;
    check_replicas(world).await;

    let everything = loop {
        if let Some(found) = world.either_client().await.call("walk the tree", walk).await {
            break found;
        }
    };
    let deadline = world.now()
        + if world.settings.loss == Loss::Rot { SCRUB_INTERVAL * 3 } else { Duration::ZERO };
    while let Some(fault) = find_bad_shard(world, &everything).await {
        assert!(world.now() < deadline, "{fault}");
        world.sleep(SCRUB_INTERVAL / 4).await;
    }
    let found = |path: &[u8], fault| {
        let path = String::from_utf8_lossy(path);
        let is_leftover = matches!(fault, Fault::Undrained(_)) && path.contains(".recovered-");
        assert!(is_leftover && world.settings.loses_hosts, "fsck finds {fault:?} in {path}");
    };
    let list = query::Kind::ListSnapshots(ListSnapshots {});
    let Snapshots { snapshots } =
        world.observer().query(FILESYSTEM_GROUP, &USER, list).await.unwrap();
    for root in snapshots.iter().map(Snapshot::root).chain([InodeId::ROOT]) {
        fsck::check(&world.observer(), (FILESYSTEM, root), Depth::Quick, found).await.unwrap();
    }
    let delete = |fs: Filesystem| async move {
        fs.accept_loss(&USER).await?;
        delete(&fs, walk(fs.clone()).await?).await?;
        for snapshot in fs.snapshots().await? {
            fs.delete_snapshot(&USER, &snapshot).await?;
        }
        Ok(())
    };
    while world.either_client().await.call("delete everything", delete).await.is_none() {}

    let (observer, deadline) = (world.observer(), world.now() + FREE_WITHIN);
    loop {
        let summary = observer.summarize(FILESYSTEM_GROUP).await.unwrap();
        assert_eq!(summary.usage, Some(Usage::default()), "an empty filesystem has a usage");
        let chunks: u64 = summary.sets.iter().map(|set| set.chunks()).sum();
        let left = (world.shard_count(), chunks, summary.promised_bytes, summary.freeing);
        if left == (0, 0, 0, false) {
            break;
        }
        assert!(world.now() < deadline, "shards, chunks, promises and garbage are left: {left:?}");
        world.sleep(POLL_INTERVAL).await;
    }
    check_replicas(world).await;
}

async fn check_protection(world: &Arc<World>) {
    let (observer, deadline) = (world.observer(), world.now() + HEAL_WITHIN);
    loop {
        let standings = Standings::new(&observer.describe().await.unwrap().nodes);
        let safety = standings.safety(&observer.summarize(FILESYSTEM_GROUP).await.unwrap());
        if safety.degraded_chunks + safety.misplaced_chunks == 0 {
            return;
        }
        assert!(world.now() < deadline, "protection does not come back: {safety:?}");
        world.sleep(POLL_INTERVAL).await;
    }
}

async fn check_replicas(world: &World) {
    for group in GROUPS {
        let agree = || {
            let members = world
                .leader(group)
                .and_then(|leader| world.nodes[leader].inspect(group, |it| it.members()));
            let Some(members) = members.filter(|it| it.voters.len() >= 3) else { return false };
            let nodes = (0..world.nodes.len()).filter(|&node| {
                members.voters.contains(&id_of(node))
                    || group == GroupId::CLUSTER && world.members().any(|it| it == node)
            });
            let digests = BTreeSet::from_iter(
                nodes.map(|node| world.nodes[node].inspect(group, |it| it.digest().unwrap())),
            );
            digests.len() == 1
        };
        world.wait_for("the replicas to agree", AGREE_WITHIN, agree).await;
    }
    let leader = &world.nodes[world.leader(FILESYSTEM_GROUP).unwrap()];
    leader.inspect(FILESYSTEM_GROUP, |replica| replica.with_rows(sluicefs_meta::audit).unwrap());
}

/// Reads need only some shards, so they would not notice the loss of the others. This tells no
/// keeper what it finds.
async fn find_bad_shard(world: &Arc<World>, everything: &[Found]) -> Option<String> {
    let observer = world.observer();
    let placement = Placement::from(&observer.summarize(FILESYSTEM_GROUP).await.unwrap());
    for (_, _, inode) in everything.iter().filter(|(_, _, inode)| inode.is_file()) {
        let mut offset = 0;
        while offset < inode.size {
            let ask = || query::Kind::GetMap(GetMap { inode: inode.id, offset });
            let map: FileMap = observer.query(FILESYSTEM_GROUP, &USER, ask()).await.unwrap();
            let mut fault = None;
            for stripe in &map.stripes {
                for (&chunk, index) in stripe.chunks.iter().zip(0..) {
                    for (place, device) in placement.holders(chunk) {
                        let shard = ShardId {
                            filesystem: FILESYSTEM,
                            stripe: StripeId(stripe.id),
                            chunk: index,
                            slice: chunk.slice_at(place),
                        };
                        let get = ShardCommand::Get {
                            shard,
                            offset: 0,
                            length: stripe.shard_length(index),
                        };
                        let mut targets =
                            world.members().map(|node| world.nodes[node].target.lock());
                        let got = targets
                            .find(|target| target.usage.id == device)
                            .map(|mut target| target.execute(get).map(drop));
                        fault = fault.or((got != Some(Ok(())))
                            .then(|| format!("shard {shard} on device {device} gives {got:?}")));
                    }
                }
            }
            // Compaction may have overtaken the map.
            if fault.is_none() {
                offset = map.end;
            } else if observer.query(FILESYSTEM_GROUP, &USER, ask()).await == Ok(map) {
                return fault;
            }
        }
    }
    None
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
    fs.sync(InodeId::ROOT).await
}
