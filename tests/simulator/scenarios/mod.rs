//! Races that are too narrow to leave to chance, each staged step by step in fair weather.

mod appends;
mod bulk;
mod fsck;
mod full_cluster;
mod healing;
mod leaders;
mod leases;
mod locks;
mod lost_writes;
mod orphans;
mod sessions;
mod snapshots;
mod succession;
mod sweeps;
mod write_back;

use std::sync::Arc;
use std::time::Duration;

use sluicefs_client::{File, Filesystem, InodeId, OpenOptions, Position, Result};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Protection, Query, operation, query};

use crate::checks::{convergence, create, open_and_read};
use crate::losses::Loss;
use crate::world::{Client, SWEEP_INTERVAL, Settings, USER, World};

const ROOT: InodeId = InodeId::ROOT;
/// The seeds vary the chunk sizes, the delays and the order of tasks.
const SEEDS: u64 = 5;
/// Enough for every session to pass an orphan, and for every keeper to collect and sweep.
const UPKEEP: Duration = SWEEP_INTERVAL.saturating_mul(4);

fn play<F>(script: impl Fn(Arc<World>, [Client; 2]) -> F + Copy + Send + 'static)
where
    F: Future<Output = ()> + Send + 'static,
{
    play_with(|settings| settings, script);
}

fn play_with_capacity<F>(
    capacity_bytes: u64,
    script: impl Fn(Arc<World>, [Client; 2]) -> F + Copy + Send + 'static,
) where
    F: Future<Output = ()> + Send + 'static,
{
    play_with(|settings| Settings { capacity_bytes, ..settings }, script);
}

/// Runs `script`, by default on three nodes, and then checks that they agree and that nothing has leaked.
fn play_with<F>(
    adjust: impl Fn(Settings) -> Settings,
    script: impl Fn(Arc<World>, [Client; 2]) -> F + Copy + Send + 'static,
) where
    F: Future<Output = ()> + Send + 'static,
{
    for seed in 0..SEEDS {
        let settings = adjust(Settings {
            is_verbose: true,
            nodes: 3,
            protection: Protection::copies(3),
            loss: Loss::None,
            writes_back: false,
            loses_hosts: false,
            capacity_bytes: 1 << 30,
            clock_drift: 0,
            timeout: Duration::from_secs(120),
            // With less, a file's stripes would commit before a scenario is ready for them.
            memory_bytes: 32 << 20,
            ..Settings::drawn(seed)
        });
        World::run(settings, move |world| async move {
            world.end_faults();
            let clients = [world.client(0).await, world.client(1).await];
            script(Arc::clone(&world), clients).await;
            convergence::check(&world).await;
        });
    }
}

fn has_operation(ask: &Ask, test: fn(&operation::Kind) -> bool) -> bool {
    matches!(ask, Ask::Batch(batch) if batch.operations.iter().flat_map(|it| &it.kind).any(test))
}

fn is_commit(ask: &Ask) -> bool {
    has_operation(ask, |kind| matches!(kind, operation::Kind::Commit(_)))
}

fn is_for_placement(ask: &Ask) -> bool {
    matches!(ask, Ask::Query(Query { kind: Some(query::Kind::GetSummary(_)), .. }))
}

fn is_rewrite(ask: &Ask) -> bool {
    has_operation(ask, |kind| matches!(kind, operation::Kind::Rewrite(_)))
}

impl Client {
    /// Starts `work` at once, in a client that must outlive it.
    fn run<F, W>(&self, work: W) -> impl Future<Output = F::Output> + use<F, W>
    where
        W: FnOnce(Filesystem) -> F,
        F: Future<Output: Send> + Send + 'static,
    {
        let running = self.start(work);
        async { running.await.expect("the client is alive") }
    }

    /// Makes a file in the root, and leaves it open and unsynced.
    async fn begin(&self, name: &str, bytes: &[u8]) -> Result<File> {
        let (name, bytes) = (name.to_owned(), bytes.to_vec());
        self.run(|fs| async move { create(&fs, ROOT, name.as_bytes(), &bytes).await }).await
    }

    async fn save(&self, name: &str, bytes: &[u8]) -> Result<InodeId> {
        let file = self.begin(name, bytes).await?;
        let id = file.id();
        self.run(|_| file.close()).await.map(|()| id)
    }

    async fn open(&self, id: InodeId) -> Result<File> {
        self.run(|fs| async move { fs.open_file(&USER, id, OpenOptions::UPDATE).await }).await
    }

    /// Opens the file and writes to it, and leaves it unsynced.
    async fn change(&self, id: InodeId, position: Position, bytes: &'static [u8]) -> File {
        let file = self.open(id).await.unwrap();
        self.run(|_| async move { file.write(position, bytes).await.map(|()| file) }).await.unwrap()
    }

    /// Writes at the start of the file, and closes it.
    async fn overwrite(&self, id: InodeId, bytes: &'static [u8]) {
        let file = self.change(id, Position::At(0), bytes).await;
        self.run(|_| file.close()).await.unwrap();
    }

    async fn load(&self, name: &str) -> Result<Vec<u8>> {
        let name = name.to_owned();
        self.run(|fs| async move {
            let id = InodeId(fs.resolve(&USER, name.as_bytes(), true).await?.id);
            open_and_read(fs, id).await
        })
        .await
    }

    async fn unlink(&self, name: &str) {
        let name = name.to_owned();
        self.run(|fs| async move { fs.unlink(&USER, ROOT, name.as_bytes()).await }).await.unwrap();
    }

    async fn rename(&self, from: &'static str, to: &'static str) -> Result<()> {
        let (from, to) = ((ROOT, from.as_bytes()), (ROOT, to.as_bytes()));
        self.run(|fs| async move { fs.rename(&USER, from, to, true).await }).await
    }

    /// Starts to close the file, and returns once its shards are stored and its commit is held up.
    async fn close_slowly(&self, file: File) -> impl Future<Output = Option<Result<()>>> + use<> {
        self.link.hold.lock().catches = Some(is_commit);
        let closing = self.start(|_| file.close());
        self.link.wait_for_catch("a commit").await;
        closing
    }
}

impl World {
    async fn wait_for_empty_devices(&self, limit: Duration) {
        self.wait_for("every shard to be freed", limit, || self.shard_count() == 0).await;
    }
}
