//! The cluster leader's service: it hears nodes' reports, and says who is up.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use sluicefs_proto::id::NodeId;
use sluicefs_proto::limits::REPORT_INTERVAL;
use sluicefs_proto::message::change_volume;
use sluicefs_proto::message::cluster_command::Change;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    Cluster, ClusterCommand, Code, Done, Node, NodeReport, NodeStatus, Presence,
};
use sluicefs_raft::Result;

use super::{filesystems, invalid, nodes, volumes};
use crate::refusal::Checked;
use crate::service::{Plan, Sender, Service, View, nodes_only, wrong_group};
use crate::table::Table;

/// A node is down after this long without a report.
const SILENCE: Duration = REPORT_INTERVAL.saturating_mul(3);

pub struct ClusterService {
    /// The control address of every node that the config names.
    configured: Arc<BTreeMap<NodeId, SocketAddr>>,
    /// Each node's last report, and when in this term it came.
    reports: BTreeMap<u64, (Duration, NodeReport)>,
}

impl ClusterService {
    pub fn new(configured: Arc<BTreeMap<NodeId, SocketAddr>>) -> Self {
        Self { configured, reports: BTreeMap::new() }
    }

    /// The nodes that the config names and that have never reported.
    fn unborn(&self, view: &View) -> Result<Vec<Node>> {
        let mut unborn = Vec::new();
        for (&NodeId(id), address) in self.configured.iter() {
            if view.rows.read(&nodes().number(id))?.is_none() {
                unborn.push(Node { id, control_address: address.to_string(), ..Node::default() });
            }
        }
        Ok(unborn)
    }

    fn status(&self, view: &View, node: Node) -> NodeStatus {
        // A node is up only once its stored addresses are the ones that it listens on.
        let last = self.reports.get(&node.id).filter(|(_, last)| last.node.as_ref() == Some(&node));
        let presence = match last {
            Some((heard, _)) if view.tenure - *heard <= SILENCE => Presence::Up,
            None if view.tenure <= SILENCE => Presence::Unknown,
            _ => Presence::Down,
        };
        let loads = last.map(|(_, report)| report.loads.clone()).unwrap_or_default();
        NodeStatus { node: Some(node), presence: presence.into(), loads }
    }
}

fn propose(change: Change) -> Plan {
    Plan::Propose(ClusterCommand { change: Some(change) }.encode_to_vec())
}

impl Service for ClusterService {
    fn begin_term(&mut self, _: u64) {
        self.reports.clear();
    }

    fn plan(&mut self, view: &View, sender: Sender, ask: Ask) -> Checked<Plan> {
        match ask {
            Ask::GetCluster(_) => Ok(Plan::Read(ask)),
            // A filesystem's voters and sets are drawn from the nodes that are known by then.
            Ask::CreateFilesystem(create) => match self.unborn(view)?.first() {
                Some(Node { id, control_address, .. }) => Err(invalid(format!(
                    "node {id} at {control_address} has not joined yet; start it first"
                ))),
                None => Ok(propose(Change::CreateFilesystem(create))),
            },
            Ask::ListVolumes(ref list) => {
                if list.waiting_for != 0 {
                    nodes_only(sender)?;
                }
                Ok(Plan::Read(ask))
            }
            Ask::ChangeVolume(change) => {
                if let Some(change_volume::Change::Settle(_)) = change.change {
                    nodes_only(sender)?;
                }
                Ok(propose(Change::ChangeVolume(change)))
            }
            Ask::NodeReport(report) => {
                nodes_only(sender)?;
                let node = report.node.clone().ok_or(Code::Invalid)?;
                self.reports.insert(node.id, (view.tenure, report));
                if view.rows.read(&nodes().number(node.id))?.as_ref() == Some(&node) {
                    Ok(Plan::Answer(Answer::Done(Done {})))
                } else {
                    Ok(propose(Change::RegisterNode(node)))
                }
            }
            _ => Err(wrong_group()),
        }
    }

    fn read(&mut self, view: &View, ask: Ask) -> Checked<Plan> {
        if let Ask::ListVolumes(list) = ask {
            return volumes::list(view.rows, &list).map(Answer::Volumes).map(Plan::Answer);
        }
        let mut nodes = view.rows.list(&nodes().all(), usize::MAX)?;
        nodes.extend(self.unborn(view)?);
        nodes.sort_by_key(|node| node.id);
        let mut filesystems = view.rows.list(&filesystems().all(), usize::MAX)?;
        filesystems.iter_mut().for_each(|filesystem| filesystem.first_sets.clear());
        Ok(Plan::Answer(Answer::Cluster(Cluster {
            leader: view.leader.0,
            nodes: nodes.into_iter().map(|node| self.status(view, node)).collect(),
            filesystems,
        })))
    }

    fn chores(&mut self, _: &View) -> Result<Vec<Vec<u8>>> {
        Ok(Vec::new())
    }
}
