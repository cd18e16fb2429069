//! A cluster and two clients in one thread, with every choice drawn from one seed.

mod client;
mod conventions;
mod executor;
mod group;
mod link;
mod network;
mod node;
mod originals;
mod target;
mod trace;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use sluicefs_client::{Caller, Cluster, Options, Shards};
use sluicefs_proto::id::{FilesystemId, GroupId};
use sluicefs_proto::message::{CreateFilesystem, Presence, Protection};
use sluicefs_proto::ticket::{Ticket, TicketKey};

pub use self::client::{Client, DRAIN_GRACE};
use self::conventions::UNIX_TIME_AT_START;
pub use self::conventions::{address_of, id_of};
use self::executor::Executor;
pub use self::executor::Process;
use self::link::Link;
pub use self::network::{MAX_LATENESS_MS, Machine, Weather};
pub use self::node::{Life, SCRUB_INTERVAL, SWEEP_INTERVAL};
pub use self::target::{Reply, Target};
pub use self::trace::{Event, Report};
use crate::faults::Faults;
use crate::losses::Loss;

pub const FILESYSTEM: FilesystemId = FilesystemId(1);
pub const FILESYSTEM_GROUP: GroupId = GroupId(1);
pub const GROUPS: [GroupId; 2] = [GroupId::CLUSTER, FILESYSTEM_GROUP];
pub const FILESYSTEM_NAME: &str = "default";

/// Makes every call, and owns the root directory.
pub static USER: Caller = Caller { uid: 1000, gid: 1000, groups: Vec::new(), request: 0 };

/// No run lasts this long in virtual time unless something is stuck.
const MAX_RUN: Duration = Duration::from_secs(1200);

#[derive(Clone, Debug)]
pub struct Settings {
    pub seed: u64,
    pub is_verbose: bool,
    /// The founders.
    pub nodes: usize,
    pub protection: Protection,
    pub loss: Loss,
    pub repair_after: Duration,
    /// What clients may fill of each node's device.
    pub capacity_bytes: u64,
    pub checkpoint_entries: u64,
    pub retained_entries: u64,
    /// How far each node's or client's clock is from the next one's.
    pub clock_skew: Duration,
    /// The most by which a clock runs fast or slow, in thousandths.
    pub clock_drift: u32,
    pub timeout: Duration,
    pub memory_bytes: usize,
    pub chunk_bytes: [usize; 2],
    /// Both clients write back, in one group.
    pub writes_back: bool,
    /// And are destroyed now and then, or given up for lost. Otherwise they are waited for.
    pub loses_hosts: bool,
    pub drain_rate: Option<u64>,
}

impl Settings {
    /// A client that creates in bulk promises less of each `close`, so that has seeds of its own.
    pub fn is_bulk(&self) -> bool {
        self.seed % 5 == 4
    }

    /// Snapshots hold space, and full devices need the room for their own checks.
    pub fn takes_snapshots(&self) -> bool {
        self.seed % 3 == 1 && self.capacity_bytes == 1 << 30
    }

    pub fn drawn(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(!seed);
        let chunk_sizes = [4 << 10, 5000, 8 << 10, 16 << 10, 64 << 10];
        let (nodes, is_small) = (rng.u32(3..=5), rng.u8(..8) == 0);
        let shards = [(1, 2), (1, 3), (1, 3), (1, 3), (2, 3), (2, 3), (2, 4), (3, 5)];
        let fitting: Vec<_> = shards.into_iter().filter(|&(_, total)| total <= nodes).collect();
        let (data_shards, total_shards) = rng.choice(fitting).unwrap();
        Self {
            seed,
            is_verbose: false,
            nodes: nodes as usize,
            protection: Protection { data_shards, total_shards },
            loss: rng.choice(Loss::DRAWN).unwrap(),
            repair_after: Duration::from_secs(rng.choice([4, 10, 30]).unwrap()),
            clock_drift: rng.choice([0, 1, 20]).unwrap(),
            capacity_bytes: if is_small { rng.u64(300 << 10..900 << 10) } else { 1 << 30 },
            checkpoint_entries: rng.u64(20..120),
            retained_entries: rng.u64(2..40),
            clock_skew: Duration::from_millis(rng.u64(..10_000)),
            timeout: Duration::from_secs(rng.choice([20, 20, 120]).unwrap()),
            // Only the largest has room to read ahead.
            memory_bytes: rng.choice([64 << 10, 512 << 10, 32 << 20]).unwrap(),
            chunk_bytes: [0, 1].map(|_| rng.choice(chunk_sizes).unwrap()),
            writes_back: seed % 5 == 3,
            loses_hosts: seed % 10 == 3,
            drain_rate: (seed % 10 == 3 && rng.bool()).then_some(100_000),
        }
    }
}

pub struct World {
    pub settings: Settings,
    pub executor: Executor,
    pub nodes: Vec<node::Node>,
    pub network: Mutex<network::Network>,
    pub faults: Mutex<Faults>,
    /// Of each device. It starts as the settings say.
    pub capacity_bytes: Mutex<u64>,
    clients: [Mutex<client::Slot>; 2],
    drives: [Mutex<Option<Arc<originals::LocalDrive>>>; 2],
    ticket_key: TicketKey,
    rng: Mutex<fastrand::Rng>,
    history: Mutex<group::History>,
    trace: Mutex<trace::Trace>,
}

impl World {
    /// Brings up a cluster with one filesystem and two clients, and runs `script` to its end.
    pub fn run<F>(settings: Settings, script: impl FnOnce(Arc<Self>) -> F) -> Report
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut rng = fastrand::Rng::with_seed(settings.seed);
        let world = Arc::new(Self {
            executor: Executor::new(rng.fork()),
            nodes: (0..settings.nodes + usize::from(settings.loss.needs_spare()))
                .map(|node| node::Node::new(node < settings.nodes, &mut rng))
                .collect(),
            network: Mutex::default(),
            faults: Mutex::default(),
            capacity_bytes: Mutex::new(settings.capacity_bytes),
            clients: Default::default(),
            drives: Default::default(),
            ticket_key: TicketKey::derive(b"simulated"),
            rng: Mutex::new(rng),
            history: Mutex::default(),
            trace: Mutex::default(),
            settings,
        });
        world.note(format_args!("{:?}", world.settings));
        let script = script(Arc::clone(&world));
        let whole = Arc::clone(&world).found().then(|()| script);
        let mut finished = world.executor.start(Process::HARNESS, whole);
        while (&mut finished).now_or_never().is_none() {
            assert!(world.now() < MAX_RUN, "the run is stuck");
            world.executor.step();
        }
        let report = world.report();
        (0..world.nodes.len()).for_each(|node| world.crash_node(node));
        (0..2).for_each(|side| world.crash_client(side));
        world.executor.clear();
        report
    }

    async fn found(self: Arc<Self>) {
        (0..self.nodes.len()).for_each(|node| self.start_node(node));
        let observer = self.observer();
        while observer
            .describe()
            .await
            .unwrap()
            .nodes
            .iter()
            .any(|it| it.presence() != Presence::Up)
        {
            self.sleep(Duration::from_millis(50)).await;
        }
        let create = CreateFilesystem {
            name: FILESYSTEM_NAME.into(),
            protection: Some(self.settings.protection),
            root_uid: USER.uid,
            root_gid: USER.gid,
            ..CreateFilesystem::default()
        };
        assert_eq!(observer.create_filesystem(create).await.unwrap().id, FILESYSTEM.0);
        (0..2).for_each(|side| self.start_client(side));
    }

    /// A node's view of the cluster that waits out any fault.
    pub fn observer(self: &Arc<Self>) -> Cluster {
        let options = Options { timeout: MAX_RUN, ..Options::default() };
        let link = Link::new(self, Machine::Observer, Process::HARNESS);
        link.present(self.ticket_key.sign(&Ticket::for_a_node(UNIX_TIME_AT_START + MAX_RUN * 2)));
        link.cluster(options)
    }

    pub fn now(&self) -> Duration {
        self.executor.now()
    }

    /// Thousandths of a second that pass on its clock in a second.
    fn clock_rate(&self, machine: Machine) -> u32 {
        let drift = self.settings.clock_drift;
        match machine {
            Machine::Node(place) => 1000 - drift + drift * u32::try_from(place % 3).unwrap(),
            Machine::Client(side) => [1000 - drift, 1000 + drift][side],
            Machine::Observer => 1000,
        }
    }

    fn clock_of(&self, machine: Machine) -> Duration {
        self.now() * self.clock_rate(machine) / 1000
    }

    fn sleep_on(
        &self,
        machine: Machine,
        duration: Duration,
    ) -> impl Future<Output = ()> + Send + use<> {
        self.sleep(duration * 1000 / self.clock_rate(machine) + Duration::from_nanos(2))
    }

    fn unix_time(&self, machine: Machine) -> Duration {
        let place = match machine {
            Machine::Node(place) | Machine::Client(place) => place.try_into().unwrap(),
            Machine::Observer => 0,
        };
        UNIX_TIME_AT_START + self.clock_of(machine) + self.settings.clock_skew * place
    }

    pub fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + Send + use<> {
        self.executor.sleep(duration)
    }

    pub fn spawn(&self, process: Process, task: impl Future<Output = ()> + Send + 'static) {
        self.executor.spawn(process, task.boxed());
    }

    pub async fn wait_for(&self, what: &str, limit: Duration, holds: impl Fn() -> bool) {
        let deadline = self.now() + limit;
        while !holds() {
            assert!(self.now() < deadline, "waited {limit:?} for {what}");
            self.sleep(Duration::from_millis(50)).await;
        }
    }

    pub fn shard_count(&self) -> u64 {
        self.members().map(|node| self.nodes[node].target.lock().usage.shards).sum()
    }

    pub fn members(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(|&node| *self.nodes[node].life.lock() == Life::Member)
    }

    pub fn pick(&self, range: Range<u64>) -> u64 {
        self.rng.lock().u64(range)
    }

    /// A number below `count`.
    pub fn index(&self, count: usize) -> usize {
        self.rng.lock().usize(..count)
    }

    pub fn chance(&self, percent: u64) -> bool {
        self.pick(0..100) < percent
    }

    pub fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_micros(self.pick(range.start * 1000..range.end * 1000))
    }
}
