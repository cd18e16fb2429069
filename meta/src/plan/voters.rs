//! Which nodes should vote in a group.

use sluicefs_proto::message::{Duty, NodeStatus, Protection};

const FEWEST: usize = 3;

/// Enough that the metadata outlives as many lost nodes as the data does.
pub fn count_for(protection: Protection) -> usize {
    FEWEST.max(2 * protection.spare_shards() as usize + 1)
}

/// Up to `most` of the nodes, and an odd number where the cluster allows. Those that vote `now`
/// stay unless they are lost, draining or full and can be done without. `first` is kept or chosen
/// before its equals, and they follow it in turn.
pub fn choose(nodes: &[NodeStatus], now: &[u64], most: usize, first: u64) -> Vec<u64> {
    let votes = |status: &NodeStatus| now.contains(&status.record().id);
    let is_fit = |status: &NodeStatus| {
        !status.lost && !status.is_metadata_full() && status.record().duty() == Duty::Serving
    };
    let mut left: Vec<&NodeStatus> =
        nodes.iter().filter(|it| votes(it) || is_fit(it) && it.is_up()).collect();
    let fit = left.iter().filter(|it| is_fit(it)).count();
    let count = (fit.min(most).saturating_sub(1) | 1).max(FEWEST).min(left.len());

    let mut chosen = Vec::<&NodeStatus>::new();
    while chosen.len() < count {
        let rank = |&at: &usize| {
            let (status, node) = (left[at], left[at].record());
            let mates =
                chosen.iter().filter(|it| !node.rack.is_empty() && it.record().rack == node.rack);
            (
                !is_fit(status),
                !votes(status),
                !status.is_up(),
                mates.count(),
                node.id.wrapping_sub(first),
            )
        };
        let best = (0..left.len()).min_by_key(rank).expect("there are enough");
        chosen.push(left.swap_remove(best));
    }
    chosen.iter().map(|status| status.record().id).collect()
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::Presence;

    use super::*;
    use crate::plan::tests::{lose, nodes};

    #[test]
    fn the_count_is_odd_and_matches_the_protection_as_far_as_the_cluster_allows() {
        let count = |size, protection| choose(&nodes(size, 1), &[], count_for(protection), 1).len();
        assert_eq!(
            [1, 2, 3, 4, 5, 9].map(|size| count(size, Protection::copies(3))),
            [1, 2, 3, 3, 5, 5]
        );
        assert_eq!(
            [Protection::copies(1), Protection::code(16, 4)].map(|it| count(20, it)),
            [3, 9]
        );
    }

    #[test]
    fn a_voter_is_replaced_once_it_is_lost_and_only_if_there_is_another() {
        let mut nodes = nodes(4, 1);
        nodes[1].set_presence(Presence::Down);
        assert_eq!(choose(&nodes, &[1, 2, 3], 5, 3), [3, 1, 2]);
        lose(&mut nodes[1]);
        assert_eq!(choose(&nodes[..3], &[1, 2, 3], 5, 3), [3, 1, 2]);
        assert_eq!(choose(&nodes, &[1, 2, 3], 5, 3), [3, 1, 4]);
        assert_eq!(choose(&nodes, &[1, 2, 3, 4], 5, 3), [3, 4, 1]);
    }

    #[test]
    fn new_voters_are_in_different_racks() {
        let mut nodes = nodes(6, 1);
        for node in nodes.iter_mut().flat_map(|status| &mut status.node) {
            node.rack = format!("r{}", (node.id - 1) / 2);
        }
        assert_eq!(choose(&nodes, &[], 3, 1), [1, 3, 5]);
    }
}
