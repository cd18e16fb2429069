//! The cluster leader's service: it hears nodes' reports, says who is up, and picks its own voters.

use std::time::Duration;

use prost::Message;
use sluicefs_proto::id::NodeId;
use sluicefs_proto::message::cluster_command::Change;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    ChangeDuty, Cluster, ClusterCommand, Code, CreateFilesystem, Done, Duty, Node, Presence,
    change_volume,
};
use sluicefs_raft::{Members, Result};

use super::nodes::{id_in_use, merged};
use super::reports::Reports;
use super::{filesystems, invalid, nodes, volumes};
use crate::addresses::Addresses;
use crate::plan::voters;
use crate::refusal::Checked;
use crate::service::{Plan, Sender, Service, View, nodes_only, wrong_group};
use crate::table::Table;

/// More vote if a filesystem's protection calls for it. The other nodes are learners.
pub const VOTERS: usize = 5;

pub struct ClusterService {
    addresses: Addresses,
    repair_after: Duration,
    written_off: Vec<NodeId>,
    reports: Reports,
}

impl ClusterService {
    pub fn new(addresses: Addresses, repair_after: Duration, written_off: Vec<NodeId>) -> Self {
        Self { addresses, repair_after, written_off, reports: Reports::default() }
    }

    /// The founders that have never reported.
    fn unborn(&self, view: &View) -> Result<Vec<Node>> {
        let mut unborn = Vec::new();
        for &member in view.members.voters.iter().chain(&view.members.learners) {
            if view.rows.read(&nodes().number(member.0))?.is_none() {
                let control_address =
                    self.addresses.get(member).map(|it| it.to_string()).unwrap_or_default();
                unborn.push(Node { id: member.0, control_address, ..Node::default() });
            }
        }
        Ok(unborn)
    }

    fn describe(&self, view: &View) -> Result<Cluster> {
        let mut cluster = Cluster {
            leader: view.leader.0,
            index: view.applied_index,
            voters: view.voters(),
            filesystems: view.rows.list(&filesystems().all(), usize::MAX)?,
            ..Cluster::default()
        };
        let mut nodes = view.rows.list(&nodes().all(), usize::MAX)?;
        nodes.extend(self.unborn(view)?);
        nodes.sort_by_key(|node| node.id);
        for node in nodes {
            let removed = node
                .devices
                .iter()
                .filter(|device| [device.duty(), node.duty()].contains(&Duty::Removed));
            cluster.removed_devices.extend(removed.map(|device| device.id));
            if node.duty() == Duty::Removed {
                cluster.removed_nodes.push(node.id);
            } else {
                cluster.nodes.push(self.reports.status(view, node, self.repair_after));
            }
        }
        for filesystem in &mut cluster.filesystems {
            filesystem.first_sets.clear();
            if let Some(led) = self.reports.filesystem(filesystem.id) {
                filesystem.voters.clone_from(&led.voters);
                cluster.needing_repair.extend(led.needs_repair.then_some(filesystem.id));
            }
        }
        Ok(cluster)
    }
}

fn command(change: Change) -> Vec<u8> {
    ClusterCommand { change: Some(change) }.encode_to_vec()
}

impl Service for ClusterService {
    fn begin_term(&mut self, _: u64) {
        self.reports = Reports::default();
    }

    fn plan(&mut self, view: &View, sender: Sender, ask: Ask) -> Checked<Plan> {
        let change = match ask {
            Ask::GetCluster(_) => return Ok(Plan::Read(ask)),
            // A filesystem's first voters and sets are drawn from the nodes that are known by then.
            Ask::CreateFilesystem(create) => match self.unborn(view)?.first() {
                Some(Node { id, control_address, .. }) => {
                    return Err(invalid(format!(
                        "node {id} at {control_address} has not joined yet; start it first"
                    )));
                }
                None => {
                    let down = self
                        .describe(view)?
                        .nodes
                        .into_iter()
                        .filter(|it| it.presence() == Presence::Down);
                    Change::CreateFilesystem(CreateFilesystem {
                        down: down.map(|it| it.record().id).collect(),
                        ..create
                    })
                }
            },
            Ask::ListVolumes(ref list) => {
                if list.waiting_for != 0 {
                    nodes_only(sender)?;
                }
                return Ok(Plan::Read(ask));
            }
            Ask::ChangeVolume(change) => {
                if let Some(change_volume::Change::Settle(_)) = change.change {
                    nodes_only(sender)?;
                }
                Change::ChangeVolume(change)
            }
            Ask::NodeReport(report) => {
                nodes_only(sender)?;
                let node = report.node.clone().ok_or(Code::Invalid)?;
                self.reports.take(view, node.id, report);
                let stored = view.rows.read(&nodes().number(node.id))?;
                if stored == Some(merged(stored.as_ref(), &node)) {
                    return Ok(Plan::Answer(Answer::Done(Done {})));
                }
                Change::RegisterNode(node)
            }
            Ask::Join(join) => {
                nodes_only(sender)?;
                // A founder votes before its first report.
                let is_founder = self.unborn(view)?.iter().any(|node| node.id == join.node);
                if is_founder || self.written_off.contains(&NodeId(join.node)) {
                    return Err(id_in_use(join.node).into());
                }
                if let Ok(address) = join.control_address.parse()
                    && view
                        .rows
                        .read(&nodes().number(join.node))?
                        .is_none_or(|it| it.fabric_address.is_empty())
                {
                    self.addresses.set(NodeId(join.node), address);
                }
                Change::Join(join)
            }
            Ask::ChangeDuty(change) => {
                if (change.duty(), change.device, change.node) == (Duty::Removed, 0, view.leader.0)
                {
                    // It may have been deposed without knowing.
                    return Ok(Plan::Read(ask));
                }
                Change::ChangeDuty(change)
            }
            _ => return Err(wrong_group()),
        };
        Ok(Plan::Propose(command(change)))
    }

    fn read(&mut self, view: &View, ask: Ask) -> Checked<Plan> {
        Ok(Plan::Answer(match ask {
            Ask::ListVolumes(list) => Answer::Volumes(volumes::list(view.rows, &list)?),
            Ask::ChangeDuty(ChangeDuty { node, .. }) => {
                return Err(invalid(format!("node {node} leads the cluster; drain it first")));
            }
            _ => Answer::Cluster(self.describe(view)?),
        }))
    }

    fn chores(&mut self, view: &View) -> Result<Vec<Vec<u8>>> {
        let mut commands = Vec::new();
        for &NodeId(node) in &self.written_off {
            if view.rows.read(&nodes().number(node))?.is_none_or(|it| it.duty() != Duty::Removed) {
                let remove =
                    ChangeDuty { node, duty: Some(Duty::Removed.into()), ..ChangeDuty::default() };
                commands.push(command(Change::ChangeDuty(remove)));
            }
        }
        Ok(commands)
    }

    fn wanted_members(&mut self, view: &View) -> Result<Option<Members>> {
        let cluster = self.describe(view)?;
        if cluster.nodes.iter().any(|node| node.presence() == Presence::Unknown) {
            return Ok(None);
        }
        let protections = cluster.filesystems.iter().filter_map(|filesystem| filesystem.protection);
        let most = protections.map(voters::count_for).fold(VOTERS, usize::max);
        let voters = voters::choose(&cluster.nodes, &cluster.voters, most, cluster.leader);
        let all = cluster.nodes.iter().map(|node| node.record().id);
        let learners = all.filter(|id| !voters.contains(id)).map(NodeId).collect();
        Ok(Some(Members { voters: voters.into_iter().map(NodeId).collect(), learners }))
    }
}
