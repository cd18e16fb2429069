//! Who leads, and when.

use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_raft::{Error, Members, Output, Refusal, Replica, ReplicaConfig};

use crate::doubles::Disk;
use crate::harness::{Cluster, Outcome, STEPS_PER_TICK, id};
use crate::machine;

#[test]
fn a_campaign_makes_a_new_group_ready_before_any_timeout() {
    let mut cluster = Cluster::new(1, 3, |_| {});
    cluster.replica(2).campaign();
    cluster.commit(b"a=1");
    assert_eq!(cluster.leader(), Some(2));
    assert!(cluster.now < 3 * STEPS_PER_TICK);
    assert_eq!(cluster.propose(0, Vec::new()), Err(Refusal::NotLeader(Some(id(2)))));
    assert_eq!(cluster.read(1), Err(Refusal::NotLeader(Some(id(2)))));
}

#[test]
fn a_dead_leader_is_replaced_within_fifty_ticks() {
    for seed in 0..50 {
        let mut cluster = Cluster::new(seed, 3, |_| {});
        cluster.commit(b"a=1");
        let (leader, died) = (cluster.await_leader(), cluster.now);
        cluster.crash(leader);
        cluster.commit(b"a=2");
        assert!(cluster.now - died < 50 * STEPS_PER_TICK, "seed {seed}");
    }
}

#[test]
fn a_returning_or_campaigning_follower_leaves_the_leader_alone() {
    let mut cluster = Cluster::new(2, 3, |_| {});
    cluster.commit(b"a=1");
    let leader = cluster.await_leader();
    let (follower, term) = ((leader + 1) % 3, cluster.replica(leader).term());
    cluster.nodes[follower].is_isolated = true;
    cluster.run_ticks(100);
    cluster.nodes[follower].is_isolated = false;
    cluster.replica(follower).campaign();
    cluster.run_ticks(30);
    assert_eq!((cluster.leader(), cluster.replica(leader).term()), (Some(leader), term));
}

#[test]
fn an_election_finishes_when_each_sync_outlasts_the_timeout() {
    let mut cluster = Cluster::new(3, 3, |_| {});
    while cluster.leader().is_none() {
        assert!(cluster.now < 600 * STEPS_PER_TICK, "no leader");
        for node in cluster.nodes.iter_mut().filter(|node| node.writes.is_empty()) {
            node.disk_busy_until = cluster.now + 25 * STEPS_PER_TICK;
        }
        cluster.step();
    }
    cluster.heal_and_compare();
}

#[test]
fn a_leader_whose_disk_falls_far_behind_hands_over() {
    let mut cluster = Cluster::new(4, 3, |config| config.max_pending_bytes = 2 << 20);
    cluster.commit(b"a=1");
    let slow = cluster.await_leader();
    cluster.nodes[slow].disk_busy_until = u64::MAX;
    while let Ok(token) = cluster.propose(slow, machine::put("big", vec![0; 1 << 20])) {
        assert!(cluster.seen_count < 12, "unwritten entries are bounded");
        cluster.await_outcome(token);
    }
    cluster.run_until("a new leader", |cluster| cluster.leader().is_some_and(|new| new != slow));
    cluster.heal_and_compare();
}

#[test]
fn a_learner_follows_and_never_leads() {
    let mut cluster = Cluster::with_learners(5, 1, 1, |_| {});
    cluster.commit(b"a=1");
    cluster.crash(0);
    cluster.replica(1).campaign();
    cluster.run_ticks(50);
    assert_eq!(cluster.leader(), None);
    let members = Members { voters: vec![id(0)], learners: vec![id(1)] };
    assert_eq!(cluster.replica(1).members(), members);
    cluster.heal_and_compare();
}

#[test]
fn a_restarted_learner_finds_a_leader_whose_reads_never_pause() {
    let mut cluster = Cluster::with_learners(9, 3, 1, |_| {});
    cluster.commit(b"a=1");
    cluster.heal_and_compare();
    let leader = cluster.await_leader();
    let read_for_ten_ticks = |cluster: &mut Cluster| {
        for _ in 0..10 * STEPS_PER_TICK {
            cluster.read(leader).unwrap();
            cluster.step();
        }
    };
    cluster.crash(3);
    read_for_ten_ticks(&mut cluster);
    cluster.start(3);
    assert_eq!(cluster.replica(3).leader(), None);
    read_for_ten_ticks(&mut cluster);
    assert_eq!(cluster.replica(3).leader(), Some(id(leader)));
}

#[test]
fn a_member_founded_again_on_wiped_storage_stops_when_it_hears_the_leader() {
    let mut cluster = Cluster::new(6, 3, |_| {});
    cluster.commit(b"a=1");
    cluster.heal_and_compare();
    let leader = cluster.await_leader();
    let victim = id((leader + 1) % 3);
    let mut wiped = found(7, victim, cluster.replica(leader).members().voters);
    let mut out = Vec::new();
    (0..2).for_each(|_| cluster.replica(leader).tick());
    cluster.replica(leader).drive(&mut out).unwrap();
    let error = wiped.handle_message(id(leader), &message_to(victim, out)).unwrap_err();
    assert!(matches!(error, Error::Corrupt(_)), "{error}");
}

fn found(group: u64, node: NodeId, voters: Vec<NodeId>) -> Replica {
    let (mut config, disk) = (ReplicaConfig::new(GroupId(group), node, 0), Disk::default());
    config.written_off.extend((node == id(0)).then_some(id(5)));
    let founders = Members { voters, learners: Vec::new() };
    Replica::open(config, disk.log(), disk.state(), machine::apply, Some(founders)).unwrap()
}

fn message_to(node: NodeId, out: Vec<Output>) -> Vec<u8> {
    let mut messages = out.into_iter().filter_map(|output| match output {
        Output::Send { to, message } if to == node => Some(message),
        _ => None,
    });
    messages.next().expect("a message")
}

#[test]
fn damaged_misaddressed_and_written_off_nodes_messages_are_dropped() {
    let request = |group, from, to| {
        let (mut sender, mut out) = (found(group, id(from), vec![id(from), id(to)]), Vec::new());
        sender.campaign();
        sender.drive(&mut out).unwrap();
        message_to(id(to), out)
    };
    let mut receiver = found(7, id(0), vec![id(0), id(1), id(2)]);
    let mut answers = |from, message: &[u8]| {
        let mut out = Vec::new();
        receiver.handle_message(id(from), message).unwrap();
        receiver.drive(&mut out).unwrap();
        !out.is_empty()
    };
    let good = request(7, 1, 0);
    for at in 0..good.len() {
        let mut flipped = good.clone();
        flipped[at] ^= 0x10;
        assert!(!answers(1, &flipped) && !answers(1, &good[..at]));
    }
    assert!(!answers(2, &good), "from another sender");
    assert!(!answers(1, &request(8, 1, 0)), "for another group");
    assert!(!answers(1, &request(7, 1, 2)), "for another node");
    assert!(!answers(5, &request(7, 5, 0)), "from a node that was written off");
    assert!(answers(6, &request(7, 6, 0)), "from one that may have joined since");
    assert!(answers(1, &good));
}

#[test]
fn a_deposed_leader_serves_no_read_and_aborts_what_it_holds() {
    let mut cluster = Cluster::new(7, 3, |_| {});
    cluster.nodes[0].config.election_ticks = 100;
    cluster.crash(0);
    cluster.start(0);
    cluster.replica(0).campaign();
    cluster.commit(b"a=old");
    cluster.nodes[0].is_isolated = true;
    cluster.commit(b"a=new");
    assert!(cluster.replica(0).is_leader(), "it has not noticed yet");
    let tokens = [cluster.read(0).unwrap(), cluster.propose(0, b"a=lost".to_vec()).unwrap()];
    for token in tokens {
        assert_eq!(cluster.await_outcome(token), Outcome::Aborted);
    }
    cluster.heal_and_compare();
    assert_eq!(cluster.replica(0).with_rows(|rows| rows.get(b"a")).unwrap().unwrap(), b"new");
}

#[test]
fn a_sole_voter_tells_nobody_of_a_term_that_it_could_still_forget() {
    let mut cluster = Cluster::with_learners(8, 1, 1, |_| {});
    cluster.nodes[0].disk_busy_until = u64::MAX;
    cluster.replica(0).campaign();
    cluster.propose(0, b"a=forgotten".to_vec()).unwrap();
    cluster.run_ticks(10);
    assert_eq!(cluster.messages_sent, 0);
    cluster.crash(0);
    cluster.heal_and_compare();
}
