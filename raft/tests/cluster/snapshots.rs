//! Trimming, and catching up from the log or by snapshot.

use sluicefs_raft::MAX_COMMAND_BYTES;

use crate::harness::{Cluster, Faults, tiny};
use crate::machine;

/// A group whose node 2 has just returned, too far behind for the log. Node 0 leads.
fn with_laggard(seed: u64) -> Cluster {
    let mut cluster = Cluster::new(seed, 3, tiny);
    cluster.replica(0).campaign();
    cluster.commit(b"stale=1");
    cluster.run_ticks(1);
    cluster.replica(2).checkpoint().unwrap();
    cluster.crash(2);
    cluster.commit(b"stale");
    cluster.commit_rows(60);
    cluster.start(2);
    cluster
}

fn mid_transfer(seed: u64) -> Cluster {
    let mut cluster = with_laggard(seed);
    cluster.run_until("a transfer", |cluster| cluster.nodes[2].disk.is_staging());
    (0..4).for_each(|_| cluster.step());
    assert!(cluster.nodes[2].disk.is_staging());
    cluster
}

fn snapshots(cluster: &Cluster) -> u64 {
    cluster.nodes[2].disk.installs() - 1
}

#[test]
fn the_log_is_trimmed_to_a_margin_that_serves_a_short_absence() {
    let mut cluster = Cluster::new(1, 3, |config| {
        tiny(config);
        config.retained_entries = 30;
    });
    cluster.replica(0).campaign();
    cluster.commit_rows(200);
    cluster.run_ticks(1);
    assert!(cluster.nodes.iter().all(|node| (30..=42).contains(&node.disk.log_entries())));
    cluster.crash(2);
    cluster.commit_rows(25);
    cluster.heal_and_compare();
    assert_eq!(snapshots(&cluster), 0);
}

#[test]
fn the_largest_commands_are_trimmed_by_bytes_and_fit_in_pieces() {
    let mut cluster = Cluster::new(2, 3, |config| config.retained_bytes = 3 << 20);
    cluster.crash(2);
    for row in 0..8 {
        cluster.commit(&machine::put(&row.to_string(), vec![row; MAX_COMMAND_BYTES - 2]));
    }
    cluster.run_ticks(1);
    assert!(cluster.nodes[0].disk.log_entries() <= 3);
    cluster.heal_and_compare();
    assert_eq!(snapshots(&cluster), 1);
}

#[test]
fn a_snapshot_crosses_a_network_that_loses_duplicates_and_reorders() {
    for seed in 0..10 {
        let mut cluster = with_laggard(seed);
        cluster.faults = Faults {
            loss_percent: 20,
            duplicate_percent: 30,
            max_delay_steps: 9,
            ..cluster.faults
        };
        cluster.run_until("a snapshot", |cluster| snapshots(cluster) == 1);
        cluster.heal_and_compare();
    }
}

#[test]
fn writes_during_a_transfer_do_not_cause_a_second_one() {
    let mut cluster = mid_transfer(3);
    cluster.nodes[2].is_isolated = true;
    cluster.commit_rows(50);
    assert!(cluster.nodes[0].disk.log_entries() >= 50, "trimming is held off");
    cluster.heal_and_compare();
    assert_eq!(snapshots(&cluster), 1);
    cluster.run_ticks(2);
    assert!(cluster.nodes[0].disk.log_entries() <= 17, "and then goes on");
}

#[test]
fn both_ends_give_up_a_transfer_that_has_stalled() {
    let mut cluster = mid_transfer(4);
    cluster.nodes[2].is_isolated = true;
    cluster.commit_rows(50);
    cluster.run_ticks(35);
    assert!(cluster.nodes[0].disk.log_entries() <= 17);
    assert!(!cluster.nodes[2].disk.is_staging());
    cluster.heal_and_compare();
}

#[test]
fn the_receiver_survives_a_power_cut_at_every_write_of_a_transfer() {
    let mut cuts_after_install = 0;
    for steps in 0.. {
        let mut cluster = with_laggard(5);
        let cuts = cluster.nodes[2].disk.power_cuts();
        cluster.nodes[2].disk.cut_power_after(steps, steps);
        cluster.run_ticks(12);
        if cluster.nodes[2].disk.power_cuts() == cuts {
            assert_eq!(snapshots(&cluster), 1);
            break;
        }
        cuts_after_install += snapshots(&cluster);
        cluster.heal_and_compare();
        assert_eq!(snapshots(&cluster), 1, "an installed snapshot is kept");
    }
    assert!(cuts_after_install >= 2);
}

#[test]
fn a_new_leader_takes_over_a_transfer_cut_off_at_any_step() {
    for steps in 0..25 {
        let mut cluster = mid_transfer(6);
        (0..steps).for_each(|_| cluster.step());
        cluster.crash(0);
        // The only quorum left includes the laggard.
        cluster.commit(b"after=1");
        cluster.heal_and_compare();
    }
}

#[test]
fn a_follower_catches_up_from_entries_that_have_left_memory() {
    let mut cluster = Cluster::new(7, 3, |_| {});
    cluster.crash(2);
    for row in 0..30 {
        cluster.commit(&machine::put(&row.to_string(), vec![row; 300 << 10]));
    }
    cluster.heal_and_compare();
    assert_eq!(snapshots(&cluster), 0);
}
