//! Which sets a filesystem should have open.
//!
//! New chunks take the open sets in turn, so a device's share of the data is its share of their
//! places. Repair, draining and rebalancing are one thing: a set gives way to a successor that
//! differs in a place or two, and its chunks follow.

use std::collections::{BTreeMap, BTreeSet};

use sluicefs_proto::message::{NewSet, Set};
use sluicefs_proto::standing::{Standing, Standings};

/// More would spread a device's repair wider and balance finer, but would also let more
/// combinations of failures lose data.
const SETS_PER_DEVICE: usize = 12;

struct Planner<'a> {
    standings: &'a Standings,
    /// The most devices of a set that one rack need have.
    rack_limit: usize,
    places: BTreeMap<u64, u64>,
    /// The devices that can take a place, by how loaded that would leave them.
    takers: BTreeSet<(u128, u64, u64)>,
}

fn can_take(standing: &Standing) -> bool {
    standing.is_working && !standing.is_draining
}

/// Fixed for good, since creating a filesystem is a step of the cluster's state machine.
fn scramble(mut word: u64) -> u64 {
    for _ in 0..3 {
        word = (word ^ word >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }
    word
}

impl<'a> Planner<'a> {
    fn new(standings: &'a Standings, width: usize, sets: &[NewSet]) -> Self {
        let staying = standings.0.values().filter(|it| it.is_staying());
        let racks: BTreeSet<_> =
            staying.map(|it| (&it.rack, if it.rack.is_empty() { it.node } else { 0 })).collect();
        let rack_limit = width.div_ceil(racks.len().max(1));
        let mut planner =
            Self { standings, rack_limit, places: BTreeMap::new(), takers: BTreeSet::new() };
        standings.0.keys().for_each(|&device| planner.count(device, 0));
        sets.iter().flat_map(|set| &set.devices).for_each(|&device| planner.count(device, 1));
        planner
    }

    fn load(&self, device: u64, places: u64) -> u128 {
        let capacity_bytes = self.standings.0.get(&device).map_or(0, |it| it.capacity_bytes);
        (u128::from(places) << 64) / u128::from(capacity_bytes.max(1))
    }

    fn count(&mut self, device: u64, change: i64) {
        let before = self.places.get(&device).copied().unwrap_or(0);
        let after = before.strict_add_signed(change);
        self.places.insert(device, after);
        if self.standings.is(device, can_take) {
            // Equals come in a new order at each load, so that a device meets many others.
            let [old, new] = [before, after].map(|places| {
                (self.load(device, places + 1), scramble(device ^ scramble(places)), device)
            });
            self.takers.remove(&old);
            self.takers.insert(new);
        }
    }

    /// Whether the device's rack has its share of the set without it.
    fn would_crowd(&self, device: u64, others: &[u64]) -> bool {
        let rack = self.standings.0.get(&device).map_or("", |it| &it.rack);
        let mates = others.iter().filter(|&&other| self.standings.is(other, |it| it.rack == rack));
        !rack.is_empty() && mates.count() >= self.rack_limit
    }

    /// The least loaded device that can join these: in a rack with room, if there is one.
    fn best_beside(&self, others: &[u64]) -> Option<u64> {
        let nodes: Vec<u64> =
            others.iter().filter_map(|other| Some(self.standings.0.get(other)?.node)).collect();
        let takers = self.takers.iter().map(|&(.., device)| device);
        let mut apart =
            takers.filter(|&device| self.standings.is(device, |it| !nodes.contains(&it.node)));
        apart.clone().find(|&device| !self.would_crowd(device, others)).or_else(|| apart.next())
    }

    /// Gives each place to the best other device where `is_better` says so. Returns whether any was.
    fn swap(
        &mut self,
        sets: &mut [NewSet],
        is_better: impl Fn(&Self, u64, u64, &[u64]) -> bool,
    ) -> bool {
        let mut swapped = false;
        for place in 0..sets.first().map_or(0, |set| set.devices.len()) {
            for set in sets.iter_mut() {
                let mut others = set.devices.clone();
                let old = others.remove(place);
                if let Some(new) = self.best_beside(&others).filter(|&new| new != old)
                    && is_better(self, old, new, &others)
                {
                    set.devices[place] = new;
                    self.count(old, -1);
                    self.count(new, 1);
                    swapped = true;
                }
            }
        }
        swapped
    }

    /// Each swap lessens the crowding, or keeps that and evens the load, so this ends.
    fn balance(&mut self, sets: &mut [NewSet]) {
        let is_better = |planner: &Self, old, new, others: &[u64]| {
            let cost = |device, more| {
                (
                    planner.would_crowd(device, others),
                    planner.load(device, planner.places[&device] + more),
                )
            };
            planner.standings.is(old, can_take) && cost(new, 1) < cost(old, 0)
        };
        while self.swap(sets, is_better) {}
    }
}

/// Sets of `width` devices on different nodes for a new filesystem. None if there are too few nodes.
pub fn first(standings: &Standings, width: usize) -> Vec<Set> {
    let mut planner = Planner::new(standings, width, &[]);
    let mut sets = Vec::new();
    for number in 0..(planner.takers.len() * SETS_PER_DEVICE).div_ceil(width) {
        let mut devices = Vec::new();
        while devices.len() < width {
            let Some(device) = planner.best_beside(&devices) else { return Vec::new() };
            planner.count(device, 1);
            devices.push(device);
        }
        // Reads never touch parity, so each device should have as much of it as the others.
        devices.sort_unstable();
        devices.rotate_left(number % width);
        sets.push(NewSet { predecessor: 0, devices });
    }
    planner.balance(&mut sets);
    (1..).zip(sets).map(|(id, set)| Set { id, devices: set.devices }).collect()
}

/// The successors that open sets should give way to. A lost or draining device keeps its place
/// while no other can take it. Nothing moves for balance unless the filesystem `is_at_rest`, and
/// every device that is staying is up.
pub fn successors(standings: &Standings, open: &[Set], is_at_rest: bool) -> Vec<NewSet> {
    let width = open.first().map_or(1, |set| set.devices.len());
    let draft = |set: &Set| NewSet { predecessor: set.id, devices: set.devices.clone() };
    let mut sets: Vec<NewSet> = open.iter().map(draft).collect();
    let staying = || standings.0.values().filter(|it| it.is_staying());
    let may_balance = is_at_rest && staying().all(can_take);
    let splits = may_balance && 2 * sets.len() * width <= staying().count() * SETS_PER_DEVICE;
    if splits {
        sets.extend_from_within(..);
    }
    let mut planner = Planner::new(standings, width, &sets);
    planner.swap(&mut sets, |_, old, _, _| !standings.is(old, Standing::is_staying));
    if may_balance {
        planner.balance(&mut sets);
    }
    let mut old = open.iter();
    sets.retain(|set| splits || old.next().is_some_and(|old| old.devices != set.devices));
    sets
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::{Duty, NodeStatus, Presence};

    use super::*;
    use crate::plan::tests::{lose, nodes};

    /// Replans until nothing changes. Returns how many places changed hands.
    fn settle(sets: &mut Vec<Set>, nodes: &[NodeStatus]) -> usize {
        let mut moved = 0;
        for _ in 0..10 {
            let new = successors(&Standings::new(nodes), sets, true);
            if new.is_empty() {
                return moved;
            }
            let (old, last) = (sets.clone(), sets.iter().map(|set| set.id).max().unwrap());
            sets.retain(|set| new.iter().all(|new| new.predecessor != set.id));
            for (NewSet { predecessor, devices }, id) in new.into_iter().zip(last + 1..) {
                let before = &old.iter().find(|set| set.id == predecessor).unwrap().devices;
                moved += before.iter().zip(&devices).filter(|(old, new)| old != new).count();
                sets.push(Set { id, devices });
            }
        }
        panic!("the plan never comes to rest");
    }

    fn places(sets: &[Set]) -> BTreeMap<u64, usize> {
        let mut places = BTreeMap::new();
        for set in sets {
            let owners: BTreeSet<_> = set.devices.iter().map(|device| device / 100).collect();
            assert_eq!(owners.len(), set.devices.len(), "{set:?} has a node twice");
            set.devices.iter().for_each(|&device| *places.entry(device).or_default() += 1);
        }
        places
    }

    fn assert_even(sets: &[Set], devices: u64) {
        let places = places(sets);
        assert_eq!(places.len() as u64, devices);
        assert!(places.values().max().unwrap() - places.values().min().unwrap() <= 1, "{places:?}");
    }

    #[test]
    fn first_sets_span_different_nodes_load_all_devices_equally_and_are_at_rest() {
        for (count, each, width) in [
            (1, 1, 1),
            (3, 1, 3),
            (3, 1, 2),
            (4, 2, 3),
            (6, 1, 3),
            (7, 3, 2),
            (21, 2, 20),
            (200, 12, 3),
        ] {
            let nodes = nodes(count, each);
            let mut sets = first(&Standings::new(&nodes), width);
            assert_even(&sets, count * each);
            assert_eq!(settle(&mut sets, &nodes), 0);
        }
        assert_eq!(first(&Standings::new(&nodes(2, 4)), 3), []);
    }

    #[test]
    fn a_lost_nodes_places_go_to_many_others_and_nothing_else_moves() {
        let mut nodes = nodes(10, 1);
        let mut sets = first(&Standings::new(&nodes), 3);
        nodes[0].set_presence(Presence::Down);
        assert_eq!(settle(&mut sets, &nodes), 0);
        lose(&mut nodes[0]);
        assert_eq!(settle(&mut sets, &nodes), SETS_PER_DEVICE);
        assert_even(&sets, 9);
    }

    #[test]
    fn with_no_spare_a_lost_device_keeps_its_places_until_a_node_is_added() {
        let mut nodes = nodes(4, 1);
        let mut sets = first(&Standings::new(&nodes[..3]), 3);
        lose(&mut nodes[1]);
        assert_eq!(settle(&mut sets, &nodes[..3]), 0);
        assert_eq!(settle(&mut sets, &nodes), SETS_PER_DEVICE);
        assert!(!places(&sets).contains_key(&200));
    }

    #[test]
    fn a_cluster_that_grows_and_shrinks_stays_even_and_moves_little() {
        let mut nodes = nodes(40, 2);
        let mut sets = first(&Standings::new(&nodes[..3]), 3);
        // The two new devices are due nine places each.
        assert!((18..=20).contains(&settle(&mut sets, &nodes[..4])));
        settle(&mut sets, &nodes);
        assert_even(&sets, 80);
        for node in &mut nodes[..30] {
            node.node.as_mut().unwrap().set_duty(Duty::Draining);
        }
        settle(&mut sets, &nodes);
        assert_even(&sets, 20);
    }

    #[test]
    fn a_larger_device_gets_more_and_no_rack_gets_two_of_a_set() {
        let mut nodes = nodes(9, 1);
        let mut sets = first(&Standings::new(&nodes), 3);
        for node in nodes.iter_mut().flat_map(|status| &mut status.node) {
            node.rack = format!("r{}", node.id % 3);
            node.devices[0].capacity_bytes <<= u32::from(node.id <= 3);
        }
        settle(&mut sets, &nodes);
        for set in &sets {
            assert_eq!(set.devices.iter().map(|id| id / 100 % 3).collect::<BTreeSet<_>>().len(), 3);
        }
        assert_eq!([100, 400, 700].map(|device| places(&sets)[&device]), [18, 9, 9]);
    }
}
