//! The records of nodes: what each reports of itself, and what operators want of it.

use std::net::SocketAddr;

use sluicefs_proto::id::DeviceId;
use sluicefs_proto::limits::SHARING_LEVEL;
use sluicefs_proto::message::{
    ChangeDuty, ClusterHeader, Code, Device, DeviceLoad, Duty, Failure, Join, Node, NodeStatus,
    Presence,
};
use sluicefs_raft::{Result, Rows};

use super::{invalid, nodes, volumes};
use crate::refusal::{Checked, require};
use crate::table::{Table, Writer};

/// The record that a report leaves. A device that it lacks stays, since it may come back.
pub fn merged(stored: Option<&Node>, reported: &Node) -> Node {
    let Some(stored) = stored else { return reported.clone() };
    let mut devices = stored.devices.clone();
    for device in &reported.devices {
        match devices.iter_mut().find(|known| known.id == device.id) {
            Some(known) => *known = Device { duty: known.duty, ..device.clone() },
            None => devices.push(device.clone()),
        }
    }
    Node {
        devices,
        duty: stored.duty,
        maintenance_until: stored.maintenance_until,
        ..reported.clone()
    }
}

pub fn register(writer: &mut Writer, reported: Node) -> Checked<()> {
    let all = writer.rows().list(&nodes().all(), usize::MAX)?;
    // Sets keep their devices on different nodes, which a drive that moved would undo.
    for other in all.iter().filter(|other| other.id != reported.id) {
        let is_reported = |theirs: &&Device| reported.devices.iter().any(|it| it.id == theirs.id);
        if let Some(device) = other.devices.iter().find(is_reported) {
            let (device, owner) = (DeviceId(device.id), other.id);
            return Err(invalid(format!(
                "device {device} is node {owner}'s; erase it before using it in another"
            )));
        }
    }
    let node = merged(all.iter().find(|stored| stored.id == reported.id), &reported);
    Ok(writer.put(&nodes().number(node.id), &node)?)
}

pub fn id_in_use(node: u64) -> Failure {
    let detail = format!(
        "node {node} has been in this cluster, and a node that has lost its metadata must not vote \
         again; give it a new id with `sluicefs node add`"
    );
    Failure::new(Code::Exists, detail)
}

/// A node that has joined and never reported has never voted either, so it may try again.
pub fn join(writer: &mut Writer, header: &ClusterHeader, join: Join) -> Checked<()> {
    let Join { node: id, control_address, is_exclusive } = join;
    require(id != 0 && control_address.parse::<SocketAddr>().is_ok(), Code::Invalid)?;
    let stored = writer.rows().read(&nodes().number(id))?;
    let is_exclusive = is_exclusive && header.feature_level >= SHARING_LEVEL;
    let is_taken = |node: Node| {
        !node.fabric_address.is_empty()
            || node.duty() == Duty::Removed
            || is_exclusive && node.control_address != control_address
    };
    if stored.is_some_and(is_taken) {
        return Err(id_in_use(id).into());
    }
    Ok(writer.put(&nodes().number(id), &Node { id, control_address, ..Node::default() })?)
}

pub fn change_duty(writer: &mut Writer, change: ChangeDuty) -> Checked<()> {
    let missing = |what: String| {
        Failure::new(Code::NotFound, format!("the cluster has no {what}; see `sluicefs status`"))
    };
    let what = match change.device {
        0 => format!("node {}", change.node),
        device => format!("device {}", DeviceId(device)),
    };
    require(change.duty.is_none_or(|duty| Duty::try_from(duty).is_ok()), Code::Invalid)?;
    let removes = change.duty() == Duty::Removed;
    let mut node = match writer.rows().read(&nodes().number(change.node))? {
        Some(node) => node,
        // A founder that never started has no record.
        None if removes && change.node != 0 => Node { id: change.node, ..Node::default() },
        None => return Err(missing(what).into()),
    };
    let duty = match change.device {
        0 => Some(&mut node.duty),
        id => node.devices.iter_mut().find(|device| device.id == id).map(|device| &mut device.duty),
    };
    let duty = duty.filter(|duty| removes || **duty != i32::from(Duty::Removed));
    let duty = duty.ok_or_else(|| missing(what))?;
    *duty = change.duty.unwrap_or(*duty);
    node.maintenance_until = change.maintenance_until.unwrap_or(node.maintenance_until);
    if removes {
        volumes::forget_on(writer, change.node, change.device)?;
    }
    Ok(writer.put(&nodes().number(node.id), &node)?)
}

/// The state machine can't know who is up. A new filesystem's leader makes up for that.
pub fn as_if_all_were_up(rows: &dyn Rows) -> Result<Vec<NodeStatus>> {
    let mut all = rows.list(&nodes().all(), usize::MAX)?;
    all.retain(|node| node.duty() == Duty::Serving && !node.fabric_address.is_empty());
    let up = |node: Node| NodeStatus {
        loads: node
            .devices
            .iter()
            .map(|it| DeviceLoad { id: it.id, ..DeviceLoad::default() })
            .collect(),
        presence: Presence::Up.into(),
        node: Some(node),
        ..NodeStatus::default()
    };
    Ok(all.into_iter().map(up).collect())
}
