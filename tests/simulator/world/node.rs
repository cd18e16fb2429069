//! A node: its disks, which last, and its process, which doesn't.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sluicefs_client::{LinkError, Options};
use sluicefs_keeper::Keeper;
use sluicefs_meta::{Role, Sender};
use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{self, Code, Device, DeviceLoad, NodeReport};
use sluicefs_raft::{Members, Replica};

use super::group::{Hosted, Input};
use super::link::Link;
use super::network::address_of;
use super::target::{Target, device_of};
use super::{Event, GROUPS, Machine, Process, World};
use crate::doubles::Disk;

pub const SWEEP_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Node {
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
    power_cuts_before: u64,
}

pub fn id_of(node: usize) -> NodeId {
    NodeId(node as u64 + 1)
}

impl Node {
    /// `None` while it is down.
    pub fn process(&self) -> Option<Process> {
        self.running.lock().as_ref().map(|running| running.process)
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
    /// Does nothing if it is running.
    pub fn start_node(self: &Arc<Self>, node: usize) {
        if self.nodes[node].process().is_some() {
            return;
        }
        self.note(format_args!("node {node} starts"));
        let process = self.executor.new_process();
        let power_cuts_before = self.nodes[node].power_cuts();
        *self.nodes[node].running.lock() =
            Some(Running { process, groups: BTreeMap::new(), power_cuts_before });
        let is_new = self.nodes[node].disk(GroupId::CLUSTER).installs() == 0;
        let voters = (0..self.nodes.len()).map(id_of).collect();
        let founders = is_new.then_some(Members { voters, learners: Vec::new() });
        self.start_group(node, GroupId::CLUSTER, Role::Cluster { founders });

        let cluster = Link::new(self, Machine::Node(node), process).cluster(Options::default());
        let world = Arc::clone(self);
        let report = move || world.node_report(node);
        let keeper = Keeper::new(cluster, self.ticket_key.clone(), SWEEP_INTERVAL, report);
        self.spawn(process, keeper.run());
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
                hosted.give(Input::Request(sender, ask, Box::new(|answer| respond(Ok(answer)))));
            }
            None if self.nodes[node].process().is_some() => respond(Ok(Code::NotLeader.into())),
            None => respond(Err(LinkError::Broken("it is down".into()))),
        }
    }

    fn node_report(&self, node: usize) -> NodeReport {
        let (id, used_bytes) = (device_of(node).0, self.nodes[node].target.lock().used_bytes);
        let node = message::Node {
            id: id_of(node).0,
            control_address: address_of(node).to_string(),
            fabric_address: address_of(node).to_string(),
            ports: Vec::new(),
            devices: vec![Device { id, capacity_bytes: self.settings.capacity_bytes }],
        };
        NodeReport {
            node: Some(node),
            loads: vec![DeviceLoad { id, used_bytes, ..DeviceLoad::default() }],
        }
    }
}
