//! A node: its disks, which last, and its process, which doesn't.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sluicefs_client::{LinkError, Options};
use sluicefs_keeper::{Keeper, Settings};
use sluicefs_meta::{Addresses, Role, Sender, Start};
use sluicefs_proto::id::{DeviceId, GroupId};
use sluicefs_proto::limits::FEATURE_LEVEL;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    self, Code, Device, DeviceLoad, Filesystem, NodeProgram, NodeReport,
};
use sluicefs_raft::{Members, Replica};

use super::conventions::{address_of, id_of};
use super::group::{Hosted, Input};
use super::link::Link;
use super::target::Target;
use super::{Event, GROUPS, Machine, Process, World};
use crate::doubles::Disk;

pub const SWEEP_INTERVAL: Duration = Duration::from_secs(3);
pub const SCRUB_INTERVAL: Duration = Duration::from_secs(20);
const COMPACT_AFTER: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// It has yet to join.
    Spare,
    Member,
    Gone,
}

pub struct Node {
    pub life: Mutex<Life>,
    /// One for each of [`GROUPS`].
    disks: [Disk; 2],
    pub target: Mutex<Target>,
    /// How many faults are slowing its disks.
    pub slowdowns: Mutex<u32>,
    pub(super) running: Mutex<Option<Running>>,
}

pub(super) struct Running {
    pub process: Process,
    pub groups: BTreeMap<GroupId, Hosted>,
    pub addresses: Addresses,
    keeper: Arc<Link>,
    /// The filesystem, until its group sends this node a message.
    pub unopened: Option<Filesystem>,
    power_cuts_before: u64,
}

impl Node {
    pub fn new(is_founder: bool, rng: &mut fastrand::Rng) -> Self {
        let (life, (disks, slowdowns, running)) =
            (if is_founder { Life::Member } else { Life::Spare }, Default::default());
        let target = Mutex::new(Target::format(DeviceId(rng.u64(1..)), rng.u64(..)));
        Self { life: Mutex::new(life), disks, target, slowdowns, running }
    }

    /// `None` while it is down.
    pub fn process(&self) -> Option<Process> {
        self.running.lock().as_ref().map(|running| running.process)
    }

    pub fn keeper(&self) -> Option<Arc<Link>> {
        self.running.lock().as_ref().map(|running| Arc::clone(&running.keeper))
    }

    pub fn disk(&self, group: GroupId) -> &Disk {
        &self.disks[GROUPS.iter().position(|known| *known == group).expect("there are two groups")]
    }

    /// Looks at its member of the group, if it is running one.
    pub fn inspect<T>(&self, group: GroupId, look: impl FnOnce(&Replica) -> T) -> Option<T> {
        let hosted = self.hosted(group)?;
        Some(look(hosted.group.lock().replica()))
    }

    pub(super) fn hosted(&self, group: GroupId) -> Option<Hosted> {
        self.running.lock().as_ref()?.groups.get(&group).cloned()
    }

    fn power_cuts(&self) -> u64 {
        self.disks.iter().map(Disk::power_cuts).sum()
    }
}

impl World {
    /// Does nothing if it is running, or is no member.
    pub fn start_node(self: &Arc<Self>, node: usize) {
        if self.nodes[node].process().is_some() || *self.nodes[node].life.lock() != Life::Member {
            return;
        }
        self.note(format_args!("node {node} starts"));
        let process = self.executor.new_process();
        let power_cuts_before = self.nodes[node].power_cuts();
        let (addresses, link) =
            (Addresses::default(), Link::new(self, Machine::Node(node), process));
        (0..self.nodes.len()).for_each(|node| addresses.set(id_of(node), address_of(node)));
        *self.nodes[node].running.lock() = Some(Running {
            process,
            groups: BTreeMap::new(),
            addresses,
            keeper: Arc::clone(&link),
            unopened: None,
            power_cuts_before,
        });
        self.nodes[node].target.lock().power_on();
        let start = match self.nodes[node].disk(GroupId::CLUSTER).installs() {
            1.. => Start::Resume,
            0 if node >= self.settings.nodes => Start::Join,
            0 => Start::Found(Members {
                voters: (0..self.settings.nodes).map(id_of).collect(),
                learners: Vec::new(),
            }),
        };
        self.start_group(
            node,
            GroupId::CLUSTER,
            Role::Cluster { start, repair_after: self.settings.repair_after },
        );

        let options = Options {
            chunk_bytes: self.settings.chunk_bytes[0],
            timeout: Duration::from_secs(30),
            ..Options::default()
        };
        let cluster = link.cluster(options);
        let world = Arc::clone(self);
        let settings = Settings {
            sweep_interval: SWEEP_INTERVAL,
            scrub_interval: SCRUB_INTERVAL,
            compact_after: COMPACT_AFTER,
            ..Settings::default()
        };
        let keeper = Keeper::new(cluster, self.ticket_key.clone(), settings, move || {
            world.node_report(node)
        });
        self.spawn(process, async move { keeper.run().await });
    }

    /// Cuts its power. Does nothing if it is down.
    pub fn crash_node(&self, node: usize) {
        let Some(running) = self.nodes[node].running.lock().take() else { return };
        self.note(format_args!("node {node} crashes"));
        self.nodes[node].disks.iter().for_each(|disk| disk.cut_power(self.pick(0..u64::MAX)));
        self.nodes[node].target.lock().cut_power(self);
        self.executor.kill(running.process);
    }

    /// A group may fail only because its disk lost power under it.
    pub(super) fn handle_failure(&self, node: usize, error: &sluicefs_raft::Error) {
        let before = self.nodes[node].running.lock().as_ref().map(|up| up.power_cuts_before);
        assert!(Some(self.nodes[node].power_cuts()) > before, "node {node} failed: {error}");
        self.count(Event::PowerCutMidWrite);
        self.crash_node(node);
    }

    /// The running node that leads the group in the highest term.
    pub fn leader(&self, group: GroupId) -> Option<usize> {
        let led = |node: &Node| node.inspect(group, |it| it.is_leader().then(|| it.term()))?;
        let terms = self.nodes.iter().enumerate().filter_map(|(at, node)| Some((led(node)?, at)));
        terms.max().map(|(_, node)| node)
    }

    pub(super) fn disk_delay(&self, node: usize) -> Duration {
        if *self.nodes[node].slowdowns.lock() > 0 {
            self.millis(20..600)
        } else {
            Duration::from_micros(self.pick(50..3000))
        }
    }

    /// Takes a request that has reached `node`. If the node crashes meanwhile, it has no answer.
    pub(super) fn serve_request(
        &self,
        node: usize,
        group: GroupId,
        sender: Sender,
        ask: Ask,
        respond: impl FnOnce(Result<Answer, LinkError>) + Send + 'static,
    ) {
        match self.nodes[node].hosted(group) {
            Some(hosted) => {
                hosted.give(Input::Request(
                    sender,
                    Box::new(ask),
                    Box::new(|answer| respond(Ok(answer))),
                ));
            }
            None if self.nodes[node].process().is_some() => respond(Ok(Code::NotLeader.into())),
            None => respond(Err(LinkError::Broken("it is down".into()))),
        }
    }

    fn node_report(&self, node: usize) -> NodeReport {
        let usage = self.nodes[node].target.lock().usage;
        let (id, capacity_bytes) = (usage.id.0, *self.capacity_bytes.lock());
        let node = message::Node {
            id: id_of(node).0,
            control_address: address_of(node).to_string(),
            fabric_address: address_of(node).to_string(),
            devices: vec![Device { id, capacity_bytes, ..Device::default() }],
            ..message::Node::default()
        };
        let load = DeviceLoad {
            id,
            used_bytes: usage.used_bytes,
            free_bytes: self.free_bytes(usage),
            failed: usage.failed,
            ..DeviceLoad::default()
        };
        let program = Some(NodeProgram { feature_level: FEATURE_LEVEL, ..NodeProgram::default() });
        NodeReport { node: Some(node), loads: vec![load], program, ..NodeReport::default() }
    }
}
