//! Where a new filesystem's metadata and data go.

use std::collections::BTreeSet;

use sluicefs_proto::message::{Node, Set};

const VOTERS: usize = 3;

/// A device shares sets with the devices of a few other nodes only. More would speed its repair,
/// but would also let more combinations of failures lose data.
const STRIDES: usize = 4;

/// Filesystems start at different nodes, which spreads their leaders.
pub fn voters(nodes: &[Node], filesystem: u32) -> Vec<u64> {
    let ring = nodes.iter().map(|node| node.id).cycle();
    ring.skip(filesystem as usize - 1).take(VOTERS.min(nodes.len())).collect()
}

/// Sets of `width` devices on different nodes, which use every device about equally.
pub fn sets(nodes: &[&Node], width: usize) -> Vec<Set> {
    let rounds = nodes.iter().map(|node| node.devices.len()).max().unwrap_or(0);
    let mut distinct = BTreeSet::new();
    for stride in 1..=STRIDES {
        for first in 0..nodes.len() {
            let places: BTreeSet<usize> =
                (0..width).map(|step| (first + step * stride) % nodes.len()).collect();
            if places.len() < width {
                continue;
            }
            for round in 0..rounds {
                let device = |node: &Node| node.devices[round % node.devices.len()].id;
                distinct.insert(places.iter().map(|&at| device(nodes[at])).collect::<Vec<_>>());
            }
        }
    }
    (1..).zip(distinct).map(|(id, devices)| Set { id, devices }).collect()
}

#[cfg(test)]
pub mod tests {
    use std::collections::BTreeMap;

    use sluicefs_proto::message::Device;

    use super::*;

    /// A device's id is its node's times 100, plus its slot.
    pub fn nodes(count: u64, devices_each: u64) -> Vec<Node> {
        let device = |id| Device { id, capacity_bytes: 1 << 30 };
        let node = |id| Node {
            id,
            devices: (0..devices_each).map(|slot| device(id * 100 + slot)).collect(),
            ..Node::default()
        };
        (1..=count).map(node).collect()
    }

    #[test]
    fn sets_span_different_nodes_and_load_all_devices_equally() {
        for (count, devices_each, width) in
            [(1, 1, 1), (3, 1, 3), (3, 1, 2), (4, 2, 3), (6, 1, 3), (7, 3, 2), (200, 12, 3)]
        {
            let nodes = nodes(count, devices_each);
            let mut load = BTreeMap::<u64, usize>::new();
            for set in sets(&nodes.iter().collect::<Vec<_>>(), width) {
                let owners: BTreeSet<_> = set.devices.iter().map(|device| device / 100).collect();
                assert_eq!((set.devices.len(), owners.len()), (width, width));
                set.devices.iter().for_each(|&device| *load.entry(device).or_default() += 1);
            }
            assert_eq!(load.len() as u64, count * devices_each);
            assert_eq!(load.values().min(), load.values().max(), "{count} nodes, width {width}");
        }
    }
}
