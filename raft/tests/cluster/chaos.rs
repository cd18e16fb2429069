//! Every fault at once, from a seed.

use crate::harness::{Cluster, Faults, Outcome, STEPS_PER_TICK, tiny};
use crate::machine;

fn inject_fault(cluster: &mut Cluster) {
    let leader = cluster.leader().filter(|_| cluster.rng.bool());
    let node = leader.unwrap_or_else(|| cluster.rng.usize(..cluster.nodes.len()));
    match cluster.rng.u8(..11) {
        0 => cluster.crash(node),
        1 | 2 => cluster.nodes[node].disk.cut_power_after(cluster.rng.u64(..60), cluster.now),
        3 => cluster.nodes[node].is_isolated = true,
        4 => cluster.nodes[node].disk_busy_until = cluster.now + cluster.rng.u64(..300),
        5 => {
            if let Some(replica) = &mut cluster.nodes[node].replica {
                replica.campaign();
                // An error here is a power cut, which the next step checks.
                let _ = replica.checkpoint();
            }
        }
        6 | 7 => cluster.nodes.iter_mut().for_each(|node| node.is_isolated = false),
        _ => (0..cluster.nodes.len()).for_each(|node| cluster.start(node)),
    }
}

fn make_request(cluster: &mut Cluster) {
    let node = cluster.rng.usize(..cluster.nodes.len());
    if cluster.nodes[node].replica.is_some() {
        let key = format!("key{}", cluster.rng.u8(..60));
        let value = vec![cluster.rng.u8(b'a'..=b'z'); cluster.rng.usize(..120)];
        // Followers refuse, and an isolated leader accepts what it can't finish.
        let _ = match cluster.rng.u8(..5) {
            0 | 1 => cluster.read(node),
            2 => cluster.propose(node, key.into_bytes()),
            _ => cluster.propose(node, machine::put(&key, value)),
        };
    }
}

fn run(seed: u64) -> Cluster {
    let (voters, learners) = [(3, 0), (3, 0), (3, 0), (5, 0), (1, 1)][(seed % 5) as usize];
    let mut cluster = Cluster::with_learners(seed, voters, learners, |config| {
        tiny(config);
        config.announce_commits = seed.is_multiple_of(2);
    });
    cluster.faults = Faults {
        loss_percent: cluster.rng.u8(..15),
        duplicate_percent: cluster.rng.u8(..15),
        max_delay_steps: cluster.rng.u64(..8),
        max_write_steps: cluster.rng.u64(..6),
    };
    for _ in 0..400 * STEPS_PER_TICK {
        if cluster.rng.u8(..50) == 0 {
            inject_fault(&mut cluster);
        }
        if cluster.rng.bool() {
            make_request(&mut cluster);
        }
        cluster.step();
    }
    for node in 0..cluster.nodes.len() {
        if seed.is_multiple_of(3) {
            cluster.crash(node);
        }
        cluster.nodes[node].disk.cut_power_after(u64::MAX, 0);
    }
    cluster.step();
    cluster.heal_and_compare();
    cluster
}

/// `SLUICEFS_RAFT_SEEDS` sets how many seeds run.
#[test]
fn nothing_acknowledged_is_lost_under_seeded_faults() {
    let seeds = std::env::var("SLUICEFS_RAFT_SEEDS").map_or(100, |seeds| seeds.parse().unwrap());
    let (mut commands, mut snapshots, mut aborts) = (0, 0, 0);
    for seed in 0..seeds {
        let cluster = run(seed);
        commands += cluster.seen_count;
        snapshots += cluster.nodes.iter().map(|node| node.disk.installs() - 1).sum::<u64>();
        aborts += cluster.outcomes.values().filter(|o| **o == Outcome::Aborted).count() as u64;
    }
    println!("{seeds} seeds: {commands} commands, {snapshots} snapshots, {aborts} aborts");
    assert!(commands > 50 * seeds && snapshots > seeds && aborts > seeds, "the runs were too tame");
}

#[test]
fn a_seed_replays_exactly() {
    let traces = || (0..10).map(|seed| run(seed).trace()).collect::<Vec<_>>();
    let first = traces();
    assert_eq!(first, traces());
    assert!(first[1..].iter().all(|trace| *trace != first[0]));
}
