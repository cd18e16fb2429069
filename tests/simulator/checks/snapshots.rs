//! A snapshot shows one moment, and goes on showing it through overwrites, compaction and repair.
//!
//! A writer gives each of a folder's files its next version, one after another. So at any moment they
//! hold the results of one prefix of its steps, which a snapshot must too: of no fewer steps than had
//! been acknowledged when it was asked for.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::join;
use parking_lot::Mutex;
use sluicefs_client::{Filesystem, InodeId, OpenOptions, Position, Result};
use sluicefs_proto::message::{Code, TakeSnapshot};

use super::{create, new_name, next_round, open_and_read, pattern, unless};
use crate::world::{Client, Event, USER, World};

const NAMES: [&[u8]; 3] = [b"a", b"b", b"c"];
const KEPT: usize = 3;
/// Small enough for one stripe, so that a step lands whole.
const WRITE_BYTES: usize = 4000;

type Contents = BTreeMap<Vec<u8>, Vec<u8>>;

struct Folder {
    name: Vec<u8>,
    /// What it has held, in order. The last may not have landed.
    states: Vec<Contents>,
    acknowledged: usize,
}

struct Taken {
    name: String,
    folder: usize,
    /// The first state that it may show.
    floor: usize,
    /// What it showed when it was first read.
    shown: Option<Contents>,
}

pub async fn check(world: Arc<World>) {
    let folders = Mutex::new(Vec::new());
    let ((), mut kept) = join!(keep_writing(&world, &folders), keep_taking(&world, &folders));
    for taken in &mut kept {
        while verify(&world.either_client().await, taken, &folders).await.is_none() {}
    }
}

async fn keep_writing(world: &Arc<World>, folders: &Mutex<Vec<Folder>>) {
    while next_round(world).await {
        let name = new_name(world, "frozen");
        let made = name.clone();
        let make = |fs: Filesystem| async move {
            fs.make_directory(&USER, InodeId::ROOT, &made, 0o755).await
        };
        let Some(made) = world.either_client().await.call("make a folder", make).await else {
            continue;
        };
        folders.lock().push(Folder { name, states: vec![Contents::new()], acknowledged: 0 });
        // A step that fails may land at any time, so the folder gets no more.
        while next_round(world).await && step(world, InodeId(made.id), folders).await.is_some() {
            let mut folders = folders.lock();
            let folder = folders.last_mut().unwrap();
            folder.acknowledged = folder.states.len() - 1;
        }
    }
}

async fn step(world: &Arc<World>, folder: InodeId, folders: &Mutex<Vec<Folder>>) -> Option<()> {
    let (writer, name) = (world.either_client().await, NAMES[world.index(NAMES.len())]);
    let mut state = folders.lock().last().unwrap().states.last().unwrap().clone();
    let record = |state| folders.lock().last_mut().unwrap().states.push(state);
    let Some(bytes) = state.get_mut(name) else {
        state.insert(name.to_vec(), Vec::new());
        record(state);
        return writer
            .call("create", |fs| async move { create(&fs, folder, name, &[]).await?.sync().await })
            .await;
    };
    if world.chance(8) {
        state.remove(name);
        record(state);
        let unlink = |fs: Filesystem| async move {
            fs.unlink(&USER, folder, name).await.and(fs.sync(folder).await)
        };
        return writer.call("unlink", unlink).await;
    }
    let (offset, data) = (
        world.index(4 * WRITE_BYTES),
        pattern(world.pick(0..u64::MAX), 1 + world.index(WRITE_BYTES)),
    );
    bytes.resize(bytes.len().max(offset + data.len()), 0);
    bytes[offset..][..data.len()].copy_from_slice(&data);
    record(state);
    let overwrite = |fs: Filesystem| async move {
        let id = InodeId(fs.lookup(&USER, folder, name).await?.id);
        let file = fs.open_file(&USER, id, OpenOptions::UPDATE).await?;
        file.write(Position::At(offset as u64), &data).await?;
        file.close().await
    };
    writer.call("overwrite", overwrite).await
}

async fn keep_taking(world: &Arc<World>, folders: &Mutex<Vec<Folder>>) -> Vec<Taken> {
    let mut kept = Vec::new();
    while next_round(world).await {
        world.sleep(world.millis(0..3000)).await;
        let newest = folders.lock().iter().map(|it| it.acknowledged).enumerate().next_back();
        let Some((folder, floor)) = newest else { continue };
        let name = String::from_utf8(new_name(world, "snapshot")).unwrap();
        let take = TakeSnapshot { name: name.clone(), policy: String::new() };
        let take = |fs: Filesystem| async move { fs.take_snapshot(&USER, take).await };
        if world.either_client().await.call("take a snapshot", take).await.is_some() {
            kept.push(Taken { name, folder, floor, shown: None });
        }
        for taken in &mut kept {
            verify(&world.either_client().await, taken, folders).await;
        }
        if kept.len() > KEPT {
            let name = kept.remove(world.index(kept.len())).name;
            let (deleter, path) = (world.either_client().await, format!(".snapshots/{name}"));
            let delete = |fs: Filesystem| async move {
                fs.delete_snapshot(&USER, &fs.snapshot(&name).await?).await
            };
            if deleter.call("delete a snapshot", delete).await.is_some() {
                let find = |fs: Filesystem| async move {
                    unless(Code::NotFound, fs.resolve(&USER, path.as_bytes(), true).await)
                };
                let found =
                    world.client(1 - deleter.side).await.call("look for a snapshot", find).await;
                assert!(found.flatten().is_none(), "a snapshot is still seen after its deletion");
            }
        }
    }
    kept
}

async fn read(fs: Filesystem, path: Vec<u8>) -> Result<Contents> {
    let (folder, mut contents) =
        (InodeId(fs.resolve(&USER, &path, true).await?.id), Contents::new());
    for (name, inode) in fs.list_all(&USER, folder).await? {
        contents.insert(name, open_and_read(fs.clone(), InodeId(inode.id)).await?);
    }
    Ok(contents)
}

async fn verify(reader: &Client, taken: &mut Taken, folders: &Mutex<Vec<Folder>>) -> Option<()> {
    let Taken { name, folder, floor, shown } = taken;
    let path = [b".snapshots/", name.as_bytes(), b"/", &folders.lock()[*folder].name].concat();
    let found = reader.call("read a snapshot", |fs| read(fs, path)).await?;
    let is_a_state = folders.lock()[*folder].states[*floor..].contains(&found);
    assert!(is_a_state, "snapshot {name} shows no state from {floor} on");
    assert!(*shown.get_or_insert_with(|| found.clone()) == found, "snapshot {name} has changed");
    reader.world.count(Event::SnapshotVerified);
    Some(())
}
