//! Acknowledged data is never lost, and a read never gives wrong bytes.
//!
//! The clients take turns to change a file, while both read it. The model is the list of contents
//! that the file has after each write. A read must give one of them, and none older than the newest
//! that was acknowledged or seen before the file was opened. So a writer that fails or dies may lose
//! a suffix of its unsynced writes, and nothing else.

use std::sync::Arc;

use futures::join;
use parking_lot::Mutex;
use sluicefs_client::{
    File, Filesystem, InodeId, NewTime, OpenOptions, Position, Result, SetAttributes,
};

use super::{create_empty, next_round, open_and_read, pattern};
use crate::world::{Client, Event, USER, World};

/// Keeps a file's extents to one page of its map, so that one read sees one version.
const MAX_VERSIONS: usize = 48;
const MAX_OFFSET: usize = 48 << 10;

struct Model {
    id: InodeId,
    history: Mutex<History>,
}

struct History {
    versions: Vec<Vec<u8>>,
    /// No later read may give a version before this one.
    floor: usize,
}

impl Model {
    fn latest(&self) -> Vec<u8> {
        self.history.lock().versions.last().unwrap().clone()
    }

    fn change(&self, change: impl FnOnce(&mut Vec<u8>)) {
        let mut contents = self.latest();
        change(&mut contents);
        self.history.lock().versions.push(contents);
    }

    fn acknowledge(&self) {
        let mut history = self.history.lock();
        history.floor = history.versions.len() - 1;
    }
}

pub async fn check(world: Arc<World>) {
    let models = Mutex::new(Vec::new());
    join!(keep_writing(&world, &models), keep_reading(&world, &models));
    for model in models.into_inner() {
        for side in 0..2 {
            while verify(&world.client(side).await, &model).await.is_none() {}
        }
    }
}

async fn keep_writing(world: &Arc<World>, models: &Mutex<Vec<Arc<Model>>>) {
    while next_round(world).await {
        let history = Mutex::new(History { versions: vec![Vec::new()], floor: 0 });
        let model = Arc::new(Model { id: create_empty(world, "data").await, history });
        models.lock().push(Arc::clone(&model));
        while model.history.lock().versions.len() < MAX_VERSIONS && next_round(world).await {
            let writer = world.either_client().await;
            let turn = |fs| take_turn(writer.clone(), fs, Arc::clone(&model));
            if writer.call("change a file", turn).await.is_none()
                && recover(&writer, &model).await.is_none()
            {
                // What it left unsaved may land at any time, so from now on it is only read.
                break;
            }
            verify(&world.client(1 - writer.side).await, &model).await;
        }
    }
}

async fn keep_reading(world: &Arc<World>, models: &Mutex<Vec<Arc<Model>>>) {
    while next_round(world).await {
        let newest = models.lock().last().cloned();
        if let Some(model) = newest {
            verify(&world.either_client().await, &model).await;
        }
    }
}

async fn take_turn(writer: Client, fs: Filesystem, model: Arc<Model>) -> Result<()> {
    let world = &writer.world;
    let file = fs.open_file(&USER, model.id, OpenOptions::UPDATE).await?;
    for _ in 0..world.pick(1..7) {
        match world.pick(0..12) {
            0..6 => write(&writer, &file, &model).await?,
            6 => {
                file.sync().await?;
                model.acknowledge();
            }
            7 => {
                file.sync().await?;
                let size = world.index(MAX_OFFSET);
                model.change(|contents| contents.resize(size, 0));
                let (inode, size) = (model.id.0, Some(size as u64));
                let truncate = SetAttributes { inode, size, ..SetAttributes::default() };
                fs.set_attributes(&USER, truncate).await?;
                model.acknowledge();
            }
            8 | 9 => {
                let (offset, length) = (world.index(MAX_OFFSET), world.index(MAX_OFFSET));
                let read = file.read(offset as u64, length).await?;
                let latest = model.latest();
                let expected = &latest[offset.min(latest.len())..latest.len().min(offset + length)];
                assert!(
                    *read.bytes() == *expected,
                    "inode {} hides a write from its writer",
                    model.id
                );
            }
            10 => {
                let size = fs.stat(model.id).await?.size;
                if size != model.latest().len() as u64 {
                    // Only a lost write, which a sync must report, can leave another size.
                    file.sync().await?;
                    panic!("inode {} shows its writer a size of {size}", model.id);
                }
            }
            _ => world.sleep(world.millis(0..1500)).await,
        }
    }
    file.close().await?;
    model.acknowledge();
    Ok(())
}

async fn write(writer: &Client, file: &File, model: &Model) -> Result<()> {
    let world = &writer.world;
    let longest = [100, 5000, 40_000][world.index(3)];
    let data = pattern(world.pick(0..u64::MAX), 1 + world.index(longest));
    let (size, offset) = (model.latest().len(), world.index(MAX_OFFSET));
    let (position, mut offset) = if size < MAX_OFFSET && world.chance(25) {
        (Position::End, size)
    } else {
        (Position::At(offset as u64), offset)
    };
    // A write that is longer than a chunk can be cut short between chunks.
    for part in data.chunks(world.settings.chunk_bytes[writer.side]) {
        model.change(|contents| {
            contents.resize(contents.len().max(offset + part.len()), 0);
            contents[offset..][..part.len()].copy_from_slice(part);
        });
        offset += part.len();
    }
    file.write(position, &data).await
}

/// Once a later change by the same client is acknowledged, what it gave up can't land any more, so
/// the file can be written again from whatever it holds.
async fn recover(writer: &Client, model: &Arc<Model>) -> Option<()> {
    let (inode, mtime) = (model.id.0, Some(NewTime { unix_ns: None }));
    let touch = SetAttributes { inode, mtime, ..SetAttributes::default() };
    writer.call("touch", |fs| async move { fs.set_attributes(&USER, touch).await }).await?;
    let found = verify(writer, model).await?;
    model.change(|contents| *contents = found);
    model.acknowledge();
    Some(())
}

async fn verify(reader: &Client, model: &Model) -> Option<Vec<u8>> {
    let (id, floor) = (model.id, model.history.lock().floor);
    let found = reader.call("read a file", |fs| open_and_read(fs, id)).await?;
    let mut history = model.history.lock();
    let Some(ahead) = history.versions[floor..].iter().position(|version| *version == found) else {
        let older = history.versions.iter().rposition(|version| *version == found);
        panic!("inode {id} must be at version {floor} or later, and is at {older:?}");
    };
    history.floor = history.floor.max(floor + ahead);
    reader.world.count(Event::FileVerified);
    if reader.world.faults_ended().is_some() && history.versions.last() != Some(&found) {
        reader.world.count(Event::UnsyncedSuffixLost);
    }
    Some(found)
}
