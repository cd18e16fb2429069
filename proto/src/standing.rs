//! How each device stands, going by a description of the cluster, and so how safe data is.

use std::collections::BTreeMap;

use crate::message::{Chunk, Duty, Node, NodeStatus, Presence, Protection, Summary};

impl NodeStatus {
    /// Its record.
    pub fn record(&self) -> &Node {
        static NONE: std::sync::LazyLock<Node> = std::sync::LazyLock::new(Node::default);
        self.node.as_ref().unwrap_or_else(|| &NONE)
    }

    /// Whether it is reporting.
    pub fn is_up(&self) -> bool {
        self.presence() == Presence::Up
    }

    /// Whether the disk under its metadata has only the reserve left.
    pub fn is_metadata_full(&self) -> bool {
        self.vitals.is_some_and(|vitals| vitals.metadata_full)
    }
}

/// What is known of one device. The default is for one that the cluster does not have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// Its node.
    pub node: u64,
    /// That node's rack, if it names one.
    pub rack: String,
    /// Its size.
    pub capacity_bytes: u64,
    /// Its node is up, and has it.
    pub is_readable: bool,
    /// And it has not failed.
    pub is_working: bool,
    /// It is up, or worth waiting for.
    pub is_expected: bool,
    /// It, or its node, is being drained.
    pub is_draining: bool,
}

impl Standing {
    /// Whether it is neither lost nor being drained.
    pub fn is_staying(&self) -> bool {
        self.is_expected && !self.is_draining
    }
}

/// The standing of every device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Standings(pub BTreeMap<u64, Standing>);

/// How well a filesystem's data is protected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Safety {
    /// Chunks with a shard that is missing, or on a device that is not working.
    pub degraded_chunks: u64,
    /// Those of them that have too few shards within reach to be read.
    pub unreadable_chunks: u64,
    /// Chunks that are waiting to move to other devices, or to be coded.
    pub misplaced_chunks: u64,
    /// How many more nodes can be lost, whichever they are, with every chunk still readable.
    pub spare_nodes: u32,
}

impl Standings {
    /// From a description's nodes.
    pub fn new(nodes: &[NodeStatus]) -> Self {
        let mut all = BTreeMap::new();
        for status in nodes {
            let node = status.record();
            for device in &node.devices {
                let load = status.loads.iter().find(|load| load.id == device.id && status.is_up());
                let standing = Standing {
                    node: node.id,
                    rack: node.rack.clone(),
                    capacity_bytes: device.capacity_bytes,
                    is_readable: load.is_some(),
                    is_working: load.is_some_and(|load| !load.failed),
                    is_expected: !status.lost_devices.contains(&device.id),
                    is_draining: [node.duty(), device.duty()] != [Duty::Serving; 2],
                };
                all.insert(device.id, standing);
            }
        }
        Self(all)
    }

    /// Whether the cluster has the device, and `test` holds of it.
    pub fn is(&self, device: u64, test: impl Fn(&Standing) -> bool) -> bool {
        self.0.get(&device).is_some_and(test)
    }

    /// How many of a chunk's shards are on devices of which `test` holds.
    pub fn count(&self, chunk: Chunk, set: &[u64], test: fn(&Standing) -> bool) -> u32 {
        chunk.holders(set).map(|(_, device)| u32::from(self.is(device, test))).sum()
    }

    /// How well that filesystem's data is protected.
    pub fn safety(&self, summary: &Summary) -> Safety {
        let protection: Protection = summary.protection.unwrap_or_default();
        let mut safety = Safety { spare_nodes: protection.spare_shards(), ..Safety::default() };
        for state in &summary.sets {
            for (chunk, count) in state.shapes() {
                let working = self.count(chunk, state.devices(), |it| it.is_working);
                let needed = protection.needed_shards(chunk.form());
                safety.spare_nodes = safety.spare_nodes.min(working.saturating_sub(needed));
                if self.count(chunk, state.devices(), |it| it.is_readable) < needed {
                    safety.unreadable_chunks += count;
                }
                if working < protection.wanted_shards(chunk.form()) {
                    safety.degraded_chunks += count;
                } else if !state.is_open() || !chunk.is_settled(protection) {
                    safety.misplaced_chunks += count;
                }
            }
        }
        safety
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{Form, Set, SetState, Tally};

    #[test]
    fn safety_is_that_of_the_worst_chunk() {
        let tally = |stored_on, form: Form, chunks| Tally { stored_on, form: form.into(), chunks };
        let tallies = vec![
            tally(0b1111, Form::Coded, 100),
            tally(0b0111, Form::Coded, 10),
            tally(0b0111, Form::Stopgap, 1),
        ];
        let set = Some(Set { id: 1, devices: vec![1, 2, 3, 4] });
        let summary = Summary {
            protection: Some(Protection::code(2, 2)),
            sets: vec![SetState { set, tallies, successors: Vec::new() }],
            ..Summary::default()
        };
        let with = |up: &[u64]| {
            let working = Standing { is_readable: true, is_working: true, ..Standing::default() };
            let it =
                Standings(up.iter().map(|&id| (id, working.clone())).collect()).safety(&summary);
            (it.degraded_chunks, it.unreadable_chunks, it.misplaced_chunks, it.spare_nodes)
        };
        assert_eq!(with(&[1, 2, 3, 4]), (10, 0, 1, 1));
        assert_eq!(with(&[1, 2, 3]), (110, 0, 1, 1));
        assert_eq!(with(&[3, 4]), (111, 10, 0, 0));
    }
}
