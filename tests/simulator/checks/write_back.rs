//! Two hosts that write back each save a shard. One publishes them, and deletes the checkpoints
//! before. Whichever is lost, a third always finds a whole one, and never an older one than it has.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::join;
use sluicefs_client::{Filesystem, InodeId, Result};
use sluicefs_proto::message::{Code, GetOrder, OrderState, TakeSnapshot, query};

use super::{create, next_round, open_and_read, pattern, unless};
use crate::world::{Client, Event, FILESYSTEM_GROUP, FILESYSTEM_NAME, USER, World};

const ROOT: InodeId = InodeId::ROOT;

fn shard(version: u64, rank: usize) -> Vec<u8> {
    let tag = version * 2 + rank as u64;
    pattern(tag, fastrand::Rng::with_seed(tag).usize(1..40_000))
}

/// Even versions are published by a marker file, and odd ones by renaming their folder.
fn has_marker(version: u64) -> bool {
    version.is_multiple_of(2)
}

fn published_name(version: u64) -> Vec<u8> {
    format!("step-{version}").into_bytes()
}

fn folder_name(version: u64) -> Vec<u8> {
    format!("folder-{version}").into_bytes()
}

pub async fn check(world: Arc<World>) {
    let begun = AtomicU64::new(0);
    let mut reader = Reader::new(&world).await;
    let writing = async {
        let (mut kept, mut acknowledged) = (Vec::new(), 0);
        while next_round(&world).await {
            let version = begun.fetch_add(1, Ordering::Relaxed) + 1;
            let (first, second) = (world.either_client().await, world.either_client().await);
            // Each round is a job that starts afresh.
            for rank in [&first, &second] {
                rank.call("accept any loss", |fs| async move { fs.accept_loss(&USER).await }).await;
            }
            if save([&first, &second], version).await.is_some() {
                acknowledged = version;
                while let Some(&old) = kept.last()
                    && first.call("delete", |fs| delete(fs, old)).await.is_some()
                {
                    kept.pop();
                }
            }
            kept.push(version);
        }
        acknowledged
    };
    let reading = async {
        while next_round(&world).await {
            if world.settings.takes_snapshots() && world.chance(50) {
                reader.verify_snapshot(&begun).await;
            }
            reader.verify(&begun).await;
            world.sleep(world.millis(0..4000)).await;
        }
    };
    let (acknowledged, ()) = join!(writing, reading);
    while reader.verify(&begun).await.is_none() {}
    let ask = query::Kind::GetOrder(GetOrder { through: 0 });
    let order: OrderState = world.observer().query(FILESYSTEM_GROUP, &USER, ask).await.unwrap();
    match order.cancellation {
        Some(_) => world.count(Event::DrainCancelled),
        None => assert!(reader.newest >= acknowledged, "checkpoint {acknowledged} is lost"),
    }
}

/// Like a job, it gives up at any rank's first error.
pub async fn save(ranks: [&Client; 2], version: u64) -> Option<()> {
    let make = |fs: Filesystem| async move {
        fs.make_directory(&USER, ROOT, &folder_name(version), 0o755).await
    };
    let folder = InodeId(ranks[0].call("make a folder", make).await?.id);
    let write = |rank: usize| {
        ranks[rank].call("save a shard", move |fs| async move {
            create(&fs, folder, rank.to_string().as_bytes(), &shard(version, rank))
                .await?
                .close()
                .await
        })
    };
    let (first, second) = join!(write(0), write(1));
    first.and(second)?;
    let publish = |fs: Filesystem| async move {
        let name = published_name(version);
        if has_marker(version) {
            create(&fs, ROOT, &name, b"done").await?.close().await
        } else {
            fs.rename(&USER, (ROOT, &folder_name(version)), (ROOT, &name), false).await
        }
    };
    ranks[0].call("publish", publish).await
}

pub async fn delete(fs: Filesystem, version: u64) -> Result<()> {
    let (name, folder) = (published_name(version), folder_name(version));
    let withdrawn = if has_marker(version) {
        fs.unlink(&USER, ROOT, &name).await
    } else {
        fs.rename(&USER, (ROOT, &name), (ROOT, &folder), false).await
    };
    // It may never have been published, and a cancellation may undo its withdrawal.
    let emptied = async {
        withdrawn?;
        let id = InodeId(fs.lookup(&USER, ROOT, &folder).await?.id);
        fs.unlink(&USER, id, b"0").await?;
        fs.unlink(&USER, id, b"1").await?;
        fs.remove_directory(&USER, ROOT, &folder).await
    };
    unless(Code::NotFound, emptied.await).map(drop)
}

/// A host with a plain mount.
pub struct Reader {
    world: Arc<World>,
    fs: Filesystem,
    /// The filesystem's, or a snapshot's.
    root: InodeId,
    /// The newest version that it has found.
    pub newest: u64,
}

impl Reader {
    pub async fn new(world: &Arc<World>) -> Self {
        let fs = Filesystem::open(&world.observer(), FILESYSTEM_NAME).await.unwrap();
        Self { world: Arc::clone(world), fs, root: ROOT, newest: 0 }
    }

    async fn find(&self, parent: InodeId, name: &[u8]) -> Result<Option<InodeId>> {
        let found = unless(
            Code::Stale,
            self.fs
                .lookup(&USER, parent, name)
                .await
                .map(Some)
                .or_else(|error| unless(Code::NotFound, Err(error))),
        )?;
        Ok(found.flatten().map(|inode| InodeId(inode.id)))
    }

    /// Returns whether it is published.
    async fn verify_version(&self, version: u64) -> Result<bool> {
        let name = published_name(version);
        let Some(published) = self.find(self.root, &name).await? else { return Ok(false) };
        let folder = if has_marker(version) {
            self.find(self.root, &folder_name(version)).await?
        } else {
            Some(published)
        };
        for rank in 0..2 {
            let mut bytes = None;
            if let Some(folder) = folder
                && let Some(file) = self.find(folder, rank.to_string().as_bytes()).await?
            {
                bytes = unless(Code::Stale, open_and_read(self.fs.clone(), file).await)?;
            }
            if bytes != Some(shard(version, rank)) {
                let is_withdrawn = self.find(self.root, &name).await?.is_none();
                assert!(is_withdrawn && bytes.is_none(), "checkpoint {version} is not whole");
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// What a snapshot shows has drained, and is never undone, just as what a lookup finds.
    pub async fn verify_snapshot(&mut self, begun: &AtomicU64) {
        let take = TakeSnapshot {
            name: format!("at-{:x}", self.world.pick(0..u64::MAX)),
            policy: String::new(),
        };
        // It waits for a host that has been destroyed until somebody else does.
        let (environment, taking) =
            (self.fs.cluster().environment(), self.fs.take_snapshot(&USER, take));
        let snapshot = match environment.within(Duration::from_secs(20), taking).await {
            None | Some(Err(sluicefs_client::Error::SessionLost)) => return,
            Some(taken) => taken.unwrap(),
        };
        self.root = snapshot.root();
        self.verify(begun).await.inspect(|()| self.world.count(Event::SnapshotVerified));
        self.root = ROOT;
    }

    /// A version goes only once a later one is published, so a search upward must find one.
    pub async fn verify(&mut self, begun: &AtomicU64) -> Option<()> {
        let (mut version, mut found) = (self.newest, 0);
        while version <= begun.load(Ordering::Relaxed) {
            match self.verify_version(version).await {
                Ok(is_published) => found = if is_published { version } else { found },
                Err(sluicefs_client::Error::SessionLost) => return None,
                Err(error) => panic!("checkpoint {version} can't be read: {error}"),
            }
            version += 1;
        }
        assert!(
            found >= self.newest,
            "checkpoint {} is gone, and no later one is there",
            self.newest
        );
        if std::mem::replace(&mut self.newest, found) < found {
            self.world.count(Event::DrainedCheckpointVerified);
        }
        Some(())
    }
}
