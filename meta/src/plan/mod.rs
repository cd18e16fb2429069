//! Where a filesystem's data and a group's votes should be. These are pure functions of how the
//! cluster stands, and change as little as they can.

pub mod sets;
pub mod voters;

#[cfg(test)]
pub mod tests {
    use sluicefs_proto::message::{Device, DeviceLoad, Node, NodeStatus, Presence};

    /// All up. A device's id is its node's times 100, plus its slot.
    pub fn nodes(count: u64, devices_each: u64) -> Vec<NodeStatus> {
        let node = |id| {
            let ids = (0..devices_each).map(|slot| id * 100 + slot);
            let device = |id| Device { id, capacity_bytes: 1 << 30, ..Device::default() };
            let (devices, fabric_address) = (ids.clone().map(device).collect(), "there".into());
            NodeStatus {
                node: Some(Node { id, devices, fabric_address, ..Node::default() }),
                presence: Presence::Up.into(),
                loads: ids.map(|id| DeviceLoad { id, ..DeviceLoad::default() }).collect(),
                ..NodeStatus::default()
            }
        };
        (1..=count).map(node).collect()
    }

    pub fn lose(node: &mut NodeStatus) {
        node.set_presence(Presence::Down);
        node.lost = true;
        node.lost_devices = node.loads.iter().map(|load| load.id).collect();
    }
}
