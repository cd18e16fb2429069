//! What the crowd does, and the figures of each stage.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, join_all, select};
use futures::{FutureExt, StreamExt, stream};
use sluicefs_client::{Caller, Cluster, Filesystem, InodeId, Manner, OpenOptions, Position};
use sluicefs_meta::Sender;
use sluicefs_proto::id::GroupId;
use sluicefs_proto::message::{Code, CreateFilesystem, NodeStatus, Protection};
use sluicefs_proto::standing::Standings;

use crate::executor::Process;
use crate::link::Link;
use crate::model::{Model, Port, REPAIR_AFTER, SHRINK};

const NAME: &str = "default";
const GROUP: GroupId = GroupId(1);
static ROOT_USER: Caller = Caller { uid: 0, gid: 0, groups: Vec::new(), request: 0 };
const POLL: Duration = Duration::from_millis(500);
/// No stage lasts this long in virtual time unless the cluster has broken down.
const LONGEST_STAGE: Duration = Duration::from_secs(120);
const MIB: usize = 1 << 20;
/// Each is one whole stripe.
const FILE_MIBS: usize = 256;
/// A client's own read-ahead is off with so little memory, so calls stand in for it.
const READ_AHEAD_MIBS: usize = 16;
const KINDS_SHOWN: usize = 6;
const RANKS: usize = 4;
const SMALL_FILES: usize = 50;
const LOOKUPS: usize = 100;

/// A host that has the filesystem mounted, and a folder of its own.
#[derive(Clone)]
struct Host {
    fs: Filesystem,
    folder: InodeId,
}

impl Host {
    async fn write(&self, name: &str, bytes: usize) {
        let options = OpenOptions { exclusive: true, ..OpenOptions::UPDATE };
        let file = self.fs.create_file(&ROOT_USER, self.folder, name.as_bytes(), 0o644, options);
        let (file, call) = (file.await.unwrap(), [7; MIB / SHRINK]);
        for at in (0..bytes / SHRINK).step_by(call.len()) {
            let part = &call[..call.len().min(bytes / SHRINK - at)];
            file.write(Position::At(at as u64), part).await.unwrap();
        }
        file.flush().await.unwrap();
    }

    async fn read(&self, name: &str) {
        let file = self.fs.open_entry(&ROOT_USER, self.folder, name.as_bytes()).await.unwrap();
        let file = file.expect("it is no link");
        let offsets = (0..file.attributes().size).step_by(MIB / SHRINK);
        let read = |at| file.read(at, MIB / SHRINK).map(|data| drop(data.unwrap()));
        stream::iter(offsets).for_each_concurrent(READ_AHEAD_MIBS, read).await;
    }
}

impl Model {
    fn connect(self: &Arc<Self>) -> Cluster {
        let port = Port::new(self.shape.client_link_rate);
        Link::connect(self, Sender::administrator(), Process::HARNESS, port)
    }

    async fn found(self: &Arc<Self>) -> Cluster {
        let cluster = self.connect();
        while !cluster.describe().await.unwrap().nodes.iter().all(NodeStatus::is_up) {
            self.executor.sleep(POLL).await;
        }
        let protection = Some(Protection::copies(self.shape.copies));
        let create = CreateFilesystem { name: NAME.into(), protection, ..Default::default() };
        cluster.create_filesystem(create).await.unwrap();
        cluster.summarize(GROUP).await.unwrap();
        cluster
    }

    async fn mount(self: Arc<Self>, number: usize) -> Host {
        let manner = Manner { leases: true, ..Manner::default() };
        let fs = Filesystem::open_with(&self.connect(), NAME, manner).await.unwrap();
        let name = number.to_string();
        let made = fs.make_directory(&ROOT_USER, InodeId::ROOT, name.as_bytes(), 0o755).await;
        Host { folder: InodeId(made.unwrap().id), fs }
    }

    /// Runs all the tasks at once, and prints a row. `amount` is how much they do, in `unit`.
    async fn stage<F>(
        &self,
        (title, amount, unit): (&str, f64, &str),
        tasks: impl Iterator<Item = F>,
    ) -> Vec<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (began, before) = (self.now(), self.loads.lock().clone());
        let tasks = join_all(tasks.map(|task| self.executor.start(Process::HARNESS, task)));
        let limit = Box::pin(self.executor.sleep(LONGEST_STAGE));
        let outputs = match select(tasks, limit).await {
            Either::Left((outputs, _)) => Some(outputs),
            Either::Right(_) => None,
        };
        let seconds = (self.now() - began).as_secs_f64();
        print!("{title:28} {seconds:7.2} s {:10.0} {unit:9}", amount / seconds);
        for (group, whose) in [(GROUP, "filesystem"), (GroupId::CLUSTER, "cluster")] {
            let (old, new) = (before[&group], self.loads.lock()[&group]);
            print!(
                " | {whose}'s leader {:3.0}% busy, {:5.0} MB/s, {} elections",
                (new.busy - old.busy).as_secs_f64() / seconds * 100.0,
                (new.answered_bytes - old.answered_bytes) as f64 / seconds / 1e6,
                new.term - old.term,
            );
        }
        let mut asked = Vec::from_iter(std::mem::take(&mut *self.asked.lock()));
        asked.sort_by_key(|(_, count)| Reverse(*count));
        let most = asked.iter().take(KINDS_SHOWN).map(|(kind, count)| format!("{count} {kind}"));
        println!("\n  asked: {}", Vec::from_iter(most).join(", "));
        assert!(outputs.is_some(), "{title}: not done in time");
        outputs.into_iter().flatten().flatten().collect()
    }

    fn print_balance(&self) {
        let drives = self.nodes.iter().flat_map(|node| &node.drives);
        let puts: Vec<u64> = drives.map(|drive| *drive.put_bytes.lock()).collect();
        let mean = puts.iter().sum::<u64>() as f64 / puts.len() as f64;
        let [least, most] = [puts.iter().min(), puts.iter().max()].map(|it| *it.unwrap() as f64);
        println!("  drives hold {:.2} to {:.2} of the mean", least / mean, most / mean);
    }

    async fn lose_a_node(self: &Arc<Self>, observer: Cluster, hosts: &[Host]) {
        let last = self.nodes.len() - 1;
        let lost_bytes: u64 = self.nodes[last].drives.iter().map(|it| *it.put_bytes.lock()).sum();
        let lost_at = self.now() + REPAIR_AFTER;
        println!("  a node with {} GB dies", lost_bytes / 1_000_000_000);
        self.kill(last);
        let gigabytes = (hosts.len() * FILE_MIBS * MIB) as f64 / 1e9;
        let saves = hosts.iter().cloned();
        let saves = saves.map(|host| async move { host.write("again", FILE_MIBS * MIB).await });
        self.stage(("save with a node dead", gigabytes, "GB/s"), saves).await;
        assert!(self.now() < lost_at, "repair has begun before it could be timed");
        let wait = self.executor.sleep(lost_at.saturating_sub(self.now()));
        self.stage(("wait to give it up", 0.0, ""), [wait].into_iter()).await;
        // The first half also bears the cost of telling everyone of the new sets.
        let chunks = degraded_chunks(&observer).await;
        for (title, left) in [("repair half", chunks / 2), ("repair the rest", 0)] {
            let (model, observer) = (Arc::clone(self), observer.clone());
            let before = degraded_chunks(&observer).await;
            let repaired = async move {
                while degraded_chunks(&observer).await > left {
                    model.executor.sleep(POLL).await;
                }
            };
            let share = before.saturating_sub(left) as f64 / chunks as f64;
            let megabytes = lost_bytes as f64 * share / 1e6;
            self.stage((title, megabytes, "MB/s"), [repaired].into_iter()).await;
        }
    }
}

async fn degraded_chunks(observer: &Cluster) -> u64 {
    let standings = Standings::new(&observer.describe().await.unwrap().nodes);
    standings.safety(&observer.summarize(GROUP).await.unwrap()).degraded_chunks
}

pub async fn all(model: Arc<Model>) {
    let (observer, clients) = (model.found().await, model.shape.clients);
    let mounts = (0..clients).map(|number| Arc::clone(&model).mount(number));
    let hosts = model.stage(("mount at once", clients as f64, "mounts/s"), mounts).await;
    model.stage(("idle", 0.0, ""), [model.executor.sleep(POLL * 10)].into_iter()).await;

    let gigabytes = (clients * RANKS * FILE_MIBS * MIB) as f64 / 1e9;
    let ranks =
        || hosts.iter().flat_map(|host| (0..RANKS).map(|it| (host.clone(), it.to_string())));
    let saves = ranks().map(|(host, name)| async move { host.write(&name, FILE_MIBS * MIB).await });
    model.stage(("save a checkpoint", gigabytes, "GB/s"), saves).await;
    model.print_balance();
    let loads = ranks().enumerate().map(|(rank, (host, name))| {
        let next = Host { folder: hosts[(rank / RANKS + 1) % clients].folder, ..host };
        async move { next.read(&name).await }
    });
    model.stage(("load another host's", gigabytes, "GB/s"), loads).await;
    model.lose_a_node(observer, &hosts).await;

    let lookups = hosts.iter().cloned().map(|host| async move {
        let plain = Filesystem::open(host.fs.cluster(), NAME).await.unwrap();
        Host { fs: plain, ..host }
    });
    let plain = model.stage(("open a library's session", clients as f64, "opens/s"), lookups).await;
    let lookups = plain.into_iter().map(|host| async move {
        for _ in 0..LOOKUPS {
            host.fs.lookup(&ROOT_USER, host.folder, b"0").await.unwrap();
        }
        let missing = host.fs.lookup(&ROOT_USER, host.folder, b"none").await;
        assert_eq!(missing.unwrap_err().code(), Some(Code::NotFound));
    });
    model.stage(("look up, with no cache", (clients * LOOKUPS) as f64, "names/s"), lookups).await;
    let creates = hosts.iter().cloned().map(|host| async move {
        for number in 0..SMALL_FILES {
            host.write(&format!("sample{number}"), 100 << 10).await;
        }
        host.fs.sync(host.folder).await.unwrap();
    });
    model.stage(("make small files", (clients * SMALL_FILES) as f64, "files/s"), creates).await;
}

/// As `benches/scale.py` does on real nodes.
pub async fn one_file(model: Arc<Model>) {
    model.found().await;
    let (host, nodes) = (Arc::clone(&model).mount(0).await, model.shape.nodes);
    let (bytes, reader) = (nodes * 128 * MIB, host.clone());
    let write = async move { host.write("one", bytes).await };
    let read = async move { reader.read("one").await };
    let title = format!("write to {nodes} nodes");
    model.stage((&title, bytes as f64 / 1e6, "MB/s"), [write].into_iter()).await;
    model.stage(("read it", bytes as f64 / 1e6, "MB/s"), [read].into_iter()).await;
}
