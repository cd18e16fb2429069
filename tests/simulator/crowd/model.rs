//! The machines, and what has been counted of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use sluicefs_keeper::{Keeper, Settings};
use sluicefs_meta::{Addresses, Role, Sender, Start};
use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_proto::limits::FEATURE_LEVEL;
use sluicefs_proto::message::{self, Device, DeviceLoad, NodeProgram, NodeReport, Traffic};
use sluicefs_proto::ticket::TicketKey;
use sluicefs_raft::Members;

use crate::conventions::{address_of, id_of};
use crate::executor::{Executor, Process};
use crate::link::Link;
use crate::member::Inbox;

/// A byte of file data here stands for so many. A chunk is then 4 KiB, and costs little to make.
pub const SHRINK: usize = 512;
/// One way, between any two machines.
pub const LATENCY: Duration = Duration::from_micros(50);
pub const REPAIR_AFTER: Duration = Duration::from_secs(10);
const DRIVE_BYTES: u64 = 15 << 40;
const FIRST_VOTERS: usize = 5;

/// Rates are in bytes a second.
#[derive(Clone, Copy)]
pub struct Shape {
    pub nodes: usize,
    pub drives_each: usize,
    pub clients: usize,
    pub copies: u32,
    pub node_link_rate: f64,
    pub client_link_rate: f64,
    pub drive_rate: f64,
}

/// A drive, or one direction of a link. It serves one transfer at a time, in order.
pub struct Pipe {
    rate: f64,
    free_at: Mutex<Duration>,
}

pub struct Port {
    pub sending: Pipe,
    pub receiving: Pipe,
}

pub struct Drive {
    pub pipe: Pipe,
    pub put_bytes: Mutex<u64>,
}

pub struct Node {
    /// `None` once it has died.
    pub process: Mutex<Option<Process>>,
    pub port: Arc<Port>,
    pub drives: Vec<Drive>,
    pub groups: Mutex<BTreeMap<GroupId, Inbox>>,
}

/// What a group's leaders have done.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub busy: Duration,
    pub answered_bytes: usize,
    pub term: u64,
}

pub struct Model {
    pub shape: Shape,
    pub executor: Executor,
    pub nodes: Vec<Node>,
    pub addresses: Addresses,
    pub ticket_key: TicketKey,
    pub loads: Mutex<BTreeMap<GroupId, Load>>,
    /// How many requests of each kind have been sent in this stage.
    pub asked: Mutex<BTreeMap<String, u64>>,
    pub rng: Mutex<fastrand::Rng>,
}

impl Pipe {
    fn new(rate: f64) -> Self {
        Self { rate, free_at: Mutex::default() }
    }

    /// When a transfer that comes `now` will be through.
    pub fn take(&self, now: Duration, bytes: usize) -> Duration {
        let mut free_at = self.free_at.lock();
        *free_at = now.max(*free_at) + Duration::from_secs_f64(bytes as f64 / self.rate);
        *free_at
    }
}

impl Port {
    pub fn new(rate: f64) -> Arc<Self> {
        Arc::new(Self { sending: Pipe::new(rate), receiving: Pipe::new(rate) })
    }
}

/// Its low byte is its slot.
fn device_id(node: usize, slot: usize) -> u64 {
    (node as u64 + 1) << 48 | slot as u64
}

impl Model {
    /// Starts the nodes, and runs `script` to its end.
    pub fn run<F>(shape: Shape, script: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let executor = Executor::new(fastrand::Rng::with_seed(1));
        let drive = |_| Drive { pipe: Pipe::new(shape.drive_rate), put_bytes: Mutex::default() };
        let node = |_| Node {
            process: Mutex::new(Some(executor.new_process())),
            port: Port::new(shape.node_link_rate),
            drives: (0..shape.drives_each).map(drive).collect(),
            groups: Mutex::default(),
        };
        let model = Arc::new(Self {
            shape,
            nodes: (0..shape.nodes).map(node).collect(),
            executor,
            addresses: Addresses::default(),
            ticket_key: TicketKey::derive(b"modelled"),
            loads: Mutex::default(),
            asked: Mutex::default(),
            rng: Mutex::new(fastrand::Rng::with_seed(2)),
        });
        (0..shape.nodes).for_each(|node| model.addresses.set(id_of(node), address_of(node)));
        (0..shape.nodes).for_each(|node| model.start_node(node));
        let mut finished = model.executor.start(Process::HARNESS, script(Arc::clone(&model)));
        while (&mut finished).now_or_never().is_none() {
            model.executor.step();
        }
        model.executor.clear();
    }

    fn start_node(self: &Arc<Self>, node: usize) {
        let mut voters: Vec<NodeId> = (0..self.shape.nodes).map(id_of).collect();
        let learners = voters.split_off(FIRST_VOTERS.min(voters.len()));
        let start = Start::Found(Members { voters, learners });
        let role = Role::Cluster { start, repair_after: REPAIR_AFTER };
        self.start_member(node, GroupId::CLUSTER, role);

        let process = self.nodes[node].process.lock().unwrap();
        let port = Arc::clone(&self.nodes[node].port);
        let cluster = Link::connect(self, Sender::Node, process, port);
        let mut settings = Settings::default();
        settings.repair_bytes_per_second /= SHRINK as u64;
        let report = self.report(node);
        let keeper =
            Keeper::new(cluster, self.ticket_key.clone(), settings, move || report.clone());
        self.executor.spawn(process, async move { keeper.run().await }.boxed());
    }

    /// Its figures are fixed, and as long as a busy node's.
    fn report(&self, node: usize) -> NodeReport {
        let ids = (0..self.shape.drives_each).map(|slot| device_id(node, slot));
        let path = "/dev/disk/by-id/nvme-eui.0025385b21b1a2c4";
        let device =
            |id| Device { id, capacity_bytes: DRIVE_BYTES, path: path.into(), ..Device::default() };
        let (half, gets) = (DRIVE_BYTES / 2, DRIVE_BYTES >> 20);
        let traffic = Some(Traffic { gets, read_bytes: half, get_ns: half, written_bytes: half });
        let load = |id| DeviceLoad {
            id,
            used_bytes: half,
            free_bytes: half,
            traffic,
            ..Default::default()
        };
        let record = message::Node {
            id: id_of(node).0,
            control_address: address_of(node).to_string(),
            fabric_address: address_of(node).to_string(),
            devices: ids.clone().map(device).collect(),
            ..message::Node::default()
        };
        NodeReport {
            node: Some(record),
            loads: ids.map(load).collect(),
            program: Some(NodeProgram { feature_level: FEATURE_LEVEL, ..NodeProgram::default() }),
            ..NodeReport::default()
        }
    }

    pub fn kill(&self, node: usize) {
        self.nodes[node].groups.lock().clear();
        self.nodes[node].process.lock().take().inspect(|&process| self.executor.kill(process));
    }

    pub fn now(&self) -> Duration {
        self.executor.now()
    }
}
