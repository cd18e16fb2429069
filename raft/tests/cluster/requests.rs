//! What proposals and reads wait for, and what they cost.

use sluicefs_raft::{MAX_COMMAND_BYTES, Refusal};

use crate::harness::{Cluster, Outcome, tiny};
use crate::machine;

/// A quiet group that has applied two commands, and its leader.
fn settled(mut cluster: Cluster) -> (Cluster, usize) {
    cluster.commit(b"a=1");
    cluster.heal_and_compare();
    let leader = cluster.await_leader();
    (cluster, leader)
}

fn log_syncs(cluster: &Cluster) -> Vec<u64> {
    cluster.nodes.iter().map(|node| node.disk.log_syncs()).collect()
}

#[test]
fn a_read_right_after_an_election_waits_and_sees_the_old_leaders_writes() {
    let (mut cluster, old) = settled(Cluster::new(1, 3, |config| config.announce_commits = false));
    cluster.commit(b"a=2");
    cluster.crash(old);
    let new = cluster.await_leader();
    let token = cluster.read(new).unwrap();
    assert_eq!(cluster.await_outcome(token), Outcome::Done(3));
}

#[test]
fn many_reads_share_one_round_and_write_nothing() {
    let (mut cluster, leader) = settled(Cluster::new(2, 3, |_| {}));
    let (messages, syncs) = (cluster.messages_sent, log_syncs(&cluster));
    let tokens: Vec<_> = (0..1000).map(|_| cluster.read(leader).unwrap()).collect();
    for token in tokens {
        assert_eq!(cluster.await_outcome(token), Outcome::Done(2));
    }
    assert!(cluster.messages_sent - messages <= 8, "one round, and perhaps a heartbeat");
    assert_eq!(log_syncs(&cluster), syncs);
}

#[test]
fn proposals_made_together_cost_each_node_one_sync() {
    let (mut cluster, leader) = settled(Cluster::new(3, 3, |_| {}));
    let expected: Vec<_> = log_syncs(&cluster).iter().map(|syncs| syncs + 1).collect();
    let tokens: Vec<_> = (0..50).map(|_| cluster.propose(leader, Vec::new()).unwrap()).collect();
    cluster.run_ticks(10);
    for (token, count) in tokens.into_iter().zip(3..) {
        assert_eq!(cluster.outcomes[&token], Outcome::Done(count));
    }
    assert_eq!(log_syncs(&cluster), expected);
}

#[test]
fn an_idle_group_checkpoints_once_and_then_writes_nothing() {
    let (mut cluster, _) = settled(Cluster::new(4, 3, |config| config.checkpoint_ticks = 20));
    cluster.run_ticks(25);
    let syncs = log_syncs(&cluster);
    cluster.run_ticks(200);
    assert_eq!(log_syncs(&cluster), syncs);
    cluster.crash(0);
    cluster.start(0);
    assert_eq!(machine::count(cluster.replica(0)), 2, "with nothing replayed");
}

#[test]
fn heartbeats_and_reads_go_on_while_every_disk_is_stalled() {
    let (mut cluster, leader) = settled(Cluster::new(5, 3, |_| {}));
    cluster.nodes.iter_mut().for_each(|node| node.disk_busy_until = u64::MAX);
    let proposal = cluster.propose(leader, b"a=2".to_vec()).unwrap();
    cluster.run_ticks(100);
    assert!(cluster.nodes.iter().all(|node| !node.writes.is_empty()), "appends go out at once");
    let read = cluster.read(leader).unwrap();
    assert_eq!(cluster.await_outcome(read), Outcome::Done(2));
    assert!(!cluster.outcomes.contains_key(&proposal));
    cluster.heal_and_compare();
    assert_eq!(cluster.outcomes[&proposal], Outcome::Done(3));
}

#[test]
fn a_proposal_waits_for_a_quorum_of_disks_whichever_they_are() {
    let (mut cluster, leader) = settled(Cluster::new(6, 3, |_| {}));
    let follower = (leader + 1) % 3;
    cluster.nodes[leader].disk_busy_until = u64::MAX;
    cluster.nodes[follower].disk_busy_until = u64::MAX;
    let token = cluster.propose(leader, b"a=2".to_vec()).unwrap();
    cluster.run_ticks(20);
    assert!(!cluster.outcomes.contains_key(&token));
    cluster.nodes[follower].disk_busy_until = 0;
    assert_eq!(cluster.await_outcome(token), Outcome::Done(3));
    (0..3).for_each(|node| cluster.crash(node));
    cluster.heal_and_compare();
    assert_eq!(machine::count(cluster.replica(leader)), 4);
}

#[test]
fn a_last_checkpoint_ahead_of_the_log_reopens() {
    let (mut cluster, leader) = settled(Cluster::new(7, 3, tiny));
    cluster.nodes[leader].disk_busy_until = u64::MAX;
    cluster.commit_rows(30);
    cluster.replica(leader).checkpoint().unwrap();
    cluster.crash(leader);
    cluster.start(leader);
    assert_eq!(machine::count(cluster.replica(leader)), 32);
    cluster.heal_and_compare();
}

#[test]
fn pending_requests_are_bounded() {
    let (mut cluster, leader) = settled(Cluster::new(8, 3, |config| {
        (config.max_pending_proposals, config.max_pending_reads) = (3, 2);
        config.max_pending_bytes = MAX_COMMAND_BYTES;
    }));
    assert_eq!(cluster.propose(leader, vec![0; MAX_COMMAND_BYTES + 1]), Err(Refusal::TooLarge));
    for _ in 0..2 {
        cluster.propose(leader, machine::put("k", vec![0; MAX_COMMAND_BYTES - 2])).unwrap();
        assert_eq!(cluster.propose(leader, vec![0]), Err(Refusal::Busy));
        for _ in 0..2 {
            cluster.propose(leader, Vec::new()).unwrap();
            cluster.read(leader).unwrap();
        }
        assert_eq!(cluster.propose(leader, Vec::new()), Err(Refusal::Busy));
        assert_eq!(cluster.read(leader), Err(Refusal::Busy));
        cluster.run_ticks(2);
    }
    cluster.heal_and_compare();
}
