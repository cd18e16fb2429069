//! What the cluster's leader has heard in its term, and so who is up, down or lost.

use std::collections::BTreeMap;
use std::time::Duration;

use sluicefs_proto::limits::REPORT_INTERVAL;
use sluicefs_proto::message::{Duty, LedFilesystem, Node, NodeReport, NodeStatus, Presence};

use super::nodes::merged;
use crate::service::View;

/// A node is down after this long without a report.
const SILENCE: Duration = REPORT_INTERVAL.saturating_mul(3);

/// Times are the leader's tenure, so a new leader waits afresh for whoever is silent.
#[derive(Default)]
pub struct Reports {
    nodes: BTreeMap<u64, (Duration, NodeReport)>,
    /// When each device was last reported.
    devices: BTreeMap<u64, Duration>,
    filesystems: BTreeMap<u32, LedFilesystem>,
}

impl Reports {
    pub fn take(&mut self, view: &View, node: u64, mut report: NodeReport) {
        self.devices.extend(report.loads.iter().map(|load| (load.id, view.tenure)));
        self.filesystems.extend(report.led.drain(..).map(|led| (led.id, led)));
        self.nodes.insert(node, (view.tenure, report));
    }

    pub fn filesystem(&self, id: u32) -> Option<&LedFilesystem> {
        self.filesystems.get(&id)
    }

    pub fn status(&self, view: &View, mut node: Node, repair_after: Duration) -> NodeStatus {
        // A node is up only once its stored addresses are the ones that it listens on.
        let is_stored =
            |report: &NodeReport| report.node.iter().all(|it| merged(Some(&node), it) == node);
        let last = self.nodes.get(&node.id);
        let presence = match last.filter(|(_, report)| is_stored(report)) {
            Some((heard, _)) if view.tenure - *heard <= SILENCE => Presence::Up,
            None if view.tenure <= SILENCE => Presence::Unknown,
            _ => Presence::Down,
        };
        let is_excused = view.now.as_secs() < node.maintenance_until;
        let is_overdue = |heard: Option<&Duration>| {
            !is_excused
                && view.tenure - heard.copied().unwrap_or_default() > repair_after.max(SILENCE)
        };
        node.devices.retain(|device| device.duty() != Duty::Removed);
        let mut loads = last.map(|(_, report)| report.loads.clone()).unwrap_or_default();
        loads.retain(|load| node.devices.iter().any(|device| device.id == load.id));
        let is_lost = |id: &u64| {
            is_overdue(self.devices.get(id))
                || loads.iter().any(|load| load.id == *id && load.failed)
        };
        NodeStatus {
            presence: presence.into(),
            vitals: last.and_then(|(_, report)| report.vitals),
            program: last.and_then(|(_, report)| report.program.clone()),
            lost: is_overdue(last.map(|(heard, _)| heard)),
            lost_devices: node.devices.iter().map(|device| device.id).filter(is_lost).collect(),
            loads,
            node: Some(node),
        }
    }
}
