//! One checker for each invariant. Most give the clients work in rounds for as long as there are
//! faults, judge each round against a model, and judge everything once more at the end.

mod appends;
mod bulk;
mod checkpoints;
pub mod convergence;
mod durability;
mod linearizability;
mod locks;
mod names;
mod open_files;
mod progress;
mod shared_file;
mod snapshots;
pub mod write_back;

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{join, join_all};
use sluicefs_client::{File, Filesystem, InodeId, OpenOptions, Position, Result};
use sluicefs_proto::message::Code;

use crate::world::{Process, USER, World};
use crate::{faults, losses};

/// More than any file of the checks holds.
const WHOLE_BYTES: usize = 16 << 20;
const NEW_FILE: OpenOptions = OpenOptions { exclusive: true, ..OpenOptions::UPDATE };

/// The script of every seed.
pub async fn run_all(world: Arc<World>) {
    let mut checks = if world.settings.is_bulk() {
        vec![bulk::check(world.clone()).boxed(), bulk::check(world.clone()).boxed()]
    } else if world.settings.loses_hosts {
        vec![write_back::check(world.clone()).boxed()]
    } else {
        vec![
            durability::check(world.clone()).boxed(),
            durability::check(world.clone()).boxed(),
            checkpoints::check(world.clone()).boxed(),
            names::check(world.clone()).boxed(),
            appends::check(world.clone()).boxed(),
            shared_file::check(world.clone()).boxed(),
            open_files::check(world.clone()).boxed(),
            open_files::check(world.clone()).boxed(),
            locks::check(world.clone()).boxed(),
            linearizability::check(world.clone()).boxed(),
        ]
    };
    if world.settings.takes_snapshots() && !world.settings.loses_hosts {
        checks.push(snapshots::check(world.clone()).boxed());
    }
    let running =
        join_all(checks.into_iter().map(|check| world.executor.start(Process::HARNESS, check)));
    let loss = world.executor.start(Process::HARNESS, losses::inflict(world.clone()));
    faults::inflict(&world).await;
    if world.settings.writes_back {
        world.spawn(Process::HARNESS, progress::give_drains_room(world.clone()));
    }
    progress::check_finishes(&world, join(running, loss)).await;
    convergence::check(&world).await;
}

/// Waits a little, and says whether another round is due.
async fn next_round(world: &World) -> bool {
    if world.chance(60) {
        world.sleep(world.millis(0..1200)).await;
    }
    world.faults_ended().is_none()
}

/// Bytes that differ for each `tag`.
pub fn pattern(tag: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(tag).fill(&mut bytes);
    bytes
}

/// A name that nothing else has, so that a call which lands late can't disturb another round.
fn new_name(world: &World, kind: &str) -> Vec<u8> {
    format!("{kind}-{:x}", world.pick(0..u64::MAX)).into_bytes()
}

/// `None` if the call was refused with `expected`.
fn unless<T>(expected: Code, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == Some(expected) => Ok(None),
        result => result.map(Some),
    }
}

/// Makes a file and writes `bytes` to it, and leaves it open and unsynced.
pub async fn create(fs: &Filesystem, parent: InodeId, name: &[u8], bytes: &[u8]) -> Result<File> {
    let file = fs.create_file(&USER, parent, name, 0o644, NEW_FILE).await?;
    file.write(Position::At(0), bytes).await?;
    Ok(file)
}

/// Makes an empty file in the root, trying until that is acknowledged.
async fn create_empty(world: &Arc<World>, kind: &str) -> InodeId {
    loop {
        let name = new_name(world, kind);
        let make = |fs| async move { Ok(create(&fs, InodeId::ROOT, &name, &[]).await?.id()) };
        if let Some(id) = world.either_client().await.call("create", make).await {
            return id;
        }
    }
}

pub async fn read_all(file: &File) -> Result<Vec<u8>> {
    Ok(file.read(0, WHOLE_BYTES).await?.bytes().into_owned())
}

pub async fn open_and_read(fs: Filesystem, id: InodeId) -> Result<Vec<u8>> {
    read_all(&fs.open_file(&USER, id, OpenOptions::READ).await?).await
}
