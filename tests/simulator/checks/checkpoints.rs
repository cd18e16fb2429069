//! A checkpoint that is published by a rename is whole, and a name's version never goes back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::join;
use sluicefs_client::{File, Filesystem, InodeId, OpenOptions, Result};
use sluicefs_proto::message::Code;

use super::{create, next_round, pattern, unless};
use crate::world::{Client, Event, USER, World};

const ROOT: InodeId = InodeId::ROOT;
const LATEST: &[u8] = b"latest";
const SHARDS: u64 = 2;

/// Its tag, and then bytes that follow from the tag.
fn contents(tag: u64) -> Vec<u8> {
    let length = fastrand::Rng::with_seed(tag).usize(..70_000);
    [&tag.to_le_bytes()[..], &pattern(tag, length)].concat()
}

fn shard_tag(version: u64, shard: u64) -> u64 {
    (shard + 1) << 32 | version
}

fn name(kind: &str, version: u64) -> Vec<u8> {
    format!("{kind}-{version}").into_bytes()
}

pub async fn check(world: Arc<World>) {
    // The newest version that has been acknowledged or seen under `LATEST`.
    let newest = AtomicU64::new(0);
    let reading = async {
        while next_round(&world).await {
            verify_latest(&world.either_client().await, &newest).await;
        }
    };
    let (folders, ()) = join!(keep_publishing(&world, &newest), reading);
    while verify_latest(&world.either_client().await, &newest).await.is_none() {}
    for (version, is_acknowledged) in folders {
        while verify_folder(&world.either_client().await, version, is_acknowledged).await.is_none()
        {
        }
    }
}

/// Returns the versions that were published as folders, and whether each was acknowledged.
async fn keep_publishing(world: &Arc<World>, newest: &AtomicU64) -> Vec<(u64, bool)> {
    let (mut folders, mut version) = (Vec::new(), 0);
    while next_round(world).await {
        version += 1;
        let (writer, closes) = (world.either_client().await, world.chance(50));
        if world.chance(20) {
            let publish = |fs| publish_folder(fs, version, closes);
            let is_acknowledged = writer.call("publish a folder", publish).await.is_some();
            verify_folder(&world.client(1 - writer.side).await, version, is_acknowledged).await;
            folders.push((version, is_acknowledged));
        } else if writer.call("publish", |fs| publish(fs, version, closes)).await.is_some() {
            newest.fetch_max(version, Ordering::Relaxed);
        } else {
            // Its rename may be on its way, and must not land after that of a later version.
            let withdraw = |fs: Filesystem| async move {
                unless(Code::NotFound, fs.unlink(&USER, ROOT, &name("draft", version)).await)
            };
            while world.either_client().await.call("withdraw", withdraw).await.is_none() {}
        }
    }
    folders
}

async fn publish(fs: Filesystem, version: u64, closes: bool) -> Result<()> {
    let draft = name("draft", version);
    let file = create(&fs, ROOT, &draft, &contents(version)).await?;
    let _open = close_or_keep(file, closes).await?;
    fs.rename(&USER, (ROOT, &draft), (ROOT, LATEST), true).await
}

async fn publish_folder(fs: Filesystem, version: u64, closes: bool) -> Result<()> {
    let draft = name("draft", version);
    let folder = InodeId(fs.make_directory(&USER, ROOT, &draft, 0o755).await?.id);
    let mut open = Vec::new();
    for shard in 0..SHARDS {
        let bytes = contents(shard_tag(version, shard));
        let file = create(&fs, folder, &name("shard", shard), &bytes).await?;
        open.push(close_or_keep(file, closes).await?);
    }
    fs.rename(&USER, (ROOT, &draft), (ROOT, &name("step", version)), false).await
}

/// A rename must save what is still open and unsynced.
async fn close_or_keep(file: File, closes: bool) -> Result<Option<File>> {
    if closes { file.close().await.map(|()| None) } else { Ok(Some(file)) }
}

/// Reads in small steps, as a loader does, which starts read-ahead.
async fn read_in_steps(file: &File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        let step = file.read(bytes.len() as u64, 9000).await?;
        if step.is_empty() {
            return Ok(bytes);
        }
        bytes.extend_from_slice(&step.bytes());
    }
}

async fn verify_latest(reader: &Client, newest: &AtomicU64) -> Option<()> {
    let floor = newest.load(Ordering::Relaxed);
    let load = |fs: Filesystem| async move {
        let mut replaced = None;
        while let Some(inode) = unless(Code::NotFound, fs.lookup(&USER, ROOT, LATEST).await)? {
            assert_ne!(replaced, Some(inode.id), "a name leads to a file that is gone");
            let opened = fs.open_file(&USER, InodeId(inode.id), OpenOptions::READ).await;
            match unless(Code::Stale, opened)? {
                Some(file) => return read_in_steps(&file).await.map(Some),
                None => replaced = Some(inode.id),
            }
        }
        Ok(None)
    };
    let Some(found) = reader.call("load the latest checkpoint", load).await? else {
        assert_eq!(floor, 0, "the checkpoint's name is gone");
        return Some(());
    };
    let version = u64::from_le_bytes(*found.first_chunk().expect("a checkpoint is never empty"));
    assert!(found == contents(version), "checkpoint {version} is not whole");
    assert!(version >= floor, "the checkpoint went back from {floor} to {version}");
    newest.fetch_max(version, Ordering::Relaxed);
    reader.world.count(Event::CheckpointVerified);
    Some(())
}

async fn verify_folder(reader: &Client, version: u64, is_acknowledged: bool) -> Option<()> {
    let load = |fs: Filesystem| async move {
        let found = fs.lookup(&USER, ROOT, &name("step", version)).await;
        let Some(folder) = unless(Code::NotFound, found)? else {
            assert!(!is_acknowledged, "checkpoint folder {version} is gone");
            return Ok(());
        };
        for shard in 0..SHARDS {
            let inode = fs.lookup(&USER, InodeId(folder.id), &name("shard", shard)).await?;
            let file = fs.open_file(&USER, InodeId(inode.id), OpenOptions::READ).await?;
            let is_whole = read_in_steps(&file).await? == contents(shard_tag(version, shard));
            assert!(is_whole, "shard {shard} of checkpoint folder {version} is not whole");
        }
        Ok(())
    };
    reader.call("load a checkpoint folder", load).await
}
