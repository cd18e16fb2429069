//! The cluster leader's service: it hears nodes' reports, says who is up, and picks its own voters.

use std::time::Duration;

use prost::Message;
use sluicefs_proto::id::NodeId;
use sluicefs_proto::limits::FEATURE_LEVEL;
use sluicefs_proto::message::cluster_command::Change;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    ChangeDuty, Cluster, ClusterCommand, Code, CreateFilesystem, Done, Duty, Finalize, GetCluster,
    Node, NodeStatus, Presence, Token, change_token,
};
use sluicefs_proto::standing::Standings;
use sluicefs_raft::{Members, Result};

use super::nodes::{id_in_use, merged};
use super::reports::Reports;
use super::{actions, filesystems, header, invalid, nodes, tokens, volumes};
use crate::access::Sender;
use crate::addresses::Addresses;
use crate::audit_log;
use crate::plan::voters;
use crate::refusal::Checked;
use crate::service::{Plan, Service, View, wrong_group};
use crate::table::Table;

/// More vote if a filesystem's protection calls for it. The other nodes are learners.
pub const VOTERS: usize = 5;

pub struct ClusterService {
    addresses: Addresses,
    repair_after: Duration,
    written_off: Vec<NodeId>,
    reports: Reports,
    /// Serves all who ask within one tick, unless an entry is applied.
    description: Option<Description>,
}

struct Description {
    made: Duration,
    /// It has no nodes.
    brief: Cluster,
    nodes: Vec<NodeStatus>,
}

impl ClusterService {
    pub fn new(addresses: Addresses, repair_after: Duration, written_off: Vec<NodeId>) -> Self {
        Self {
            addresses,
            repair_after,
            written_off,
            reports: Reports::default(),
            description: None,
        }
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
        let header = header(view.rows)?;
        let mut cluster = Cluster {
            feature_level: header.feature_level,
            last_filesystem: header.last_filesystem,
            access_index: header.access_index,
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

    fn tell(&mut self, view: &View, ask: GetCluster) -> Result<Cluster> {
        let is_fresh =
            |it: &Description| (it.made, it.brief.index) == (view.tenure, view.applied_index);
        let description = match self.description.take().filter(is_fresh) {
            Some(description) => description,
            None => {
                let mut brief = self.describe(view)?;
                add_up_space(&mut brief);
                Description { made: view.tenure, nodes: std::mem::take(&mut brief.nodes), brief }
            }
        };
        let Description { brief, nodes, .. } = self.description.insert(description);
        let nodes = if ask.without_nodes { Vec::new() } else { nodes.clone() };
        Ok(Cluster { nodes, ..brief.clone() })
    }

    /// A node that lacks the level would stop at the entry, and one that is down may be such a node.
    fn check_all_have(&self, view: &View, Finalize { feature_level }: Finalize) -> Checked<()> {
        for status in self.describe(view)?.nodes {
            let (id, level) =
                (status.record().id, status.program.as_ref().map_or(1, |it| it.feature_level));
            if !status.is_up() {
                return Err(invalid(format!("node {id} is not up; start it, or remove it")));
            } else if level.min(FEATURE_LEVEL) < feature_level {
                return Err(invalid(format!(
                    "node {id} stops at feature level {level}; upgrade it first"
                )));
            }
        }
        Ok(())
    }
}

fn command(
    view: &View,
    sender: &Sender,
    change: Change,
    first_feature_level: u32,
) -> Result<Vec<u8>> {
    let audit =
        actions::describe(view.rows, &change)?.map(|it| sender.audit_entry(view.unix_ns(), it));
    Ok(ClusterCommand { change: Some(change), audit, first_feature_level }.encode_to_vec())
}

/// The holder of a filesystem's token learns nothing of any other.
fn as_seen_with(token: &Token, mut cluster: Cluster) -> Cluster {
    if !token.is_administrators() {
        cluster.filesystems.retain(|filesystem| filesystem.id == token.filesystem);
        cluster.needing_repair.retain(|&id| id == token.filesystem);
        cluster.last_filesystem = 0;
    }
    Cluster { token: Some(token.clone().into()), ..cluster }
}

/// Fills in the size and the free space of the devices that are staying.
fn add_up_space(cluster: &mut Cluster) {
    let standings = Standings::new(&cluster.nodes);
    let staying = |device| standings.0.get(&device).filter(|it| it.is_staying());
    let loads = cluster.nodes.iter().flat_map(|node| &node.loads);
    let taken = loads
        .filter_map(|load| Some(staying(load.id)?.capacity_bytes.saturating_sub(load.free_bytes)));
    let sizes = standings.0.keys().filter_map(|&it| Some(staying(it)?.capacity_bytes));
    cluster.capacity_bytes = sizes.fold(0, u64::saturating_add);
    cluster.free_bytes = taken.fold(cluster.capacity_bytes, u64::saturating_sub);
}

impl Service for ClusterService {
    fn begin_term(&mut self, _: u64) {
        (self.reports, self.description) = Default::default();
    }

    fn plan(&mut self, view: &View, sender: &Sender, ask: Ask) -> Checked<Plan> {
        let mut first_feature_level = 0;
        let change = match ask {
            Ask::GetCluster(_) | Ask::ListVolumes(_) | Ask::ListTokens(_) | Ask::ListAudit(_) => {
                return Ok(Plan::Read(ask));
            }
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
            Ask::DeleteFilesystem(delete) => Change::DeleteFilesystem(delete),
            Ask::ChangeVolume(change) => Change::ChangeVolume(change),
            Ask::ChangeToken(mut ask) => {
                if let Some(change_token::Change::Create(token)) = &mut ask.change {
                    token.created = view.now.as_secs();
                }
                Change::ChangeToken(*ask)
            }
            Ask::Finalize(finalize) => {
                self.check_all_have(view, finalize).map(|()| Change::Finalize(finalize))?
            }
            Ask::NodeReport(report) => {
                first_feature_level =
                    report.program.as_ref().map_or(0, |it| it.feature_level.min(FEATURE_LEVEL));
                let node = report.node.clone().ok_or(Code::Invalid)?;
                self.reports.take(view, node.id, *report);
                let stored = view.rows.read(&nodes().number(node.id))?;
                if stored == Some(merged(stored.as_ref(), &node)) {
                    return Ok(Plan::Answer(Answer::Done(Done {})));
                }
                Change::RegisterNode(node)
            }
            Ask::Join(join) => {
                // A founder votes before its first report.
                let is_founder = self.unborn(view)?.iter().any(|node| node.id == join.node);
                if is_founder || self.written_off.contains(&NodeId(join.node)) {
                    return Err(id_in_use(join.node).into());
                }
                if let Ok(address) = join.control_address.parse()
                    && view
                        .rows
                        .read(&nodes().number(join.node))?
                        .is_none_or(|it| it.fabric_address.is_empty() && !join.is_exclusive)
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
        Ok(Plan::Propose(command(view, sender, change, first_feature_level)?))
    }

    fn read(&mut self, view: &View, sender: &Sender, ask: Ask) -> Checked<Plan> {
        Ok(Plan::Answer(match ask {
            Ask::ListVolumes(list) => Answer::Volumes(volumes::list(view.rows, &list)?),
            Ask::ChangeDuty(ChangeDuty { node, .. }) => {
                return Err(invalid(format!("node {node} leads the cluster; drain it first")));
            }
            Ask::ListTokens(list) => Answer::Tokens(tokens::list(view.rows, &list)?),
            Ask::ListAudit(list) => Answer::AuditEntries(audit_log::list(
                view.rows,
                header(view.rows)?.audit_entries,
                list,
            )?),
            Ask::GetCluster(ask) => Answer::Cluster(match sender.token() {
                Some(token) => as_seen_with(token, self.tell(view, ask)?),
                None => self.tell(view, ask)?,
            }),
            _ => return Err(wrong_group()),
        }))
    }

    fn chores(&mut self, view: &View) -> Result<Vec<Vec<u8>>> {
        let mut commands = Vec::new();
        for &NodeId(node) in &self.written_off {
            if view.rows.read(&nodes().number(node))?.is_none_or(|it| it.duty() != Duty::Removed) {
                let remove =
                    ChangeDuty { node, duty: Some(Duty::Removed.into()), ..ChangeDuty::default() };
                commands.push(command(view, &Sender::Node, Change::ChangeDuty(remove), 0)?);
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
