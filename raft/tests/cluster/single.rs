//! A group of one: founding, recovery and rows.

use std::collections::BTreeMap;

use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_raft::{Error, Members, Output, Replica, ReplicaConfig, Result};

use crate::doubles::Disk;
use crate::harness::{Cluster, Outcome, id, tiny};
use crate::machine;

fn config() -> ReplicaConfig {
    ReplicaConfig::new(GroupId(7), id(0), 0)
}

fn voters(ids: &[u64]) -> Option<Members> {
    Some(Members { voters: ids.iter().copied().map(NodeId).collect(), learners: Vec::new() })
}

fn open(log: &Disk, state: &Disk, founders: Option<Members>) -> Result<Replica> {
    Replica::open(config(), log.log(), state.state(), machine::apply, founders)
}

/// The stopped disk of a group that has committed `rows` rows.
fn disk_after(rows: usize) -> Disk {
    let mut cluster = Cluster::new(1, 1, tiny);
    cluster.commit_rows(rows);
    cluster.crash(0);
    cluster.nodes[0].disk.clone()
}

#[test]
fn a_sole_voter_answers_only_after_its_own_sync() {
    let mut cluster = Cluster::new(1, 1, |_| {});
    cluster.nodes[0].disk_busy_until = u64::MAX;
    cluster.replica(0).campaign();
    let tokens = [cluster.propose(0, b"a=1".to_vec()).unwrap(), cluster.read(0).unwrap()];
    cluster.run_ticks(50);
    assert!(cluster.outcomes.is_empty());
    cluster.nodes[0].disk_busy_until = 0;
    assert_eq!(tokens.map(|token| cluster.await_outcome(token)), [Outcome::Done(1); 2]);
    assert_eq!(cluster.messages_sent, 0);
}

#[test]
fn checkpointed_rows_lack_later_changes_and_never_change() {
    let mut cluster = Cluster::new(1, 1, |_| {});
    let mut counts = Vec::new();
    for _ in 0..2 {
        cluster.commit_rows(3);
        counts.push(cluster.replica(0).checkpointed_rows());
        cluster.replica(0).checkpoint().unwrap();
        counts.push(cluster.replica(0).checkpointed_rows());
    }
    let counts = Vec::from_iter(counts.iter().map(|rows| machine::count_in(&**rows).unwrap()));
    assert_eq!(counts, [0, 3, 3, 6]);
}

#[test]
fn founding_is_explicit_and_happens_once() {
    let disk = Disk::default();
    assert!(matches!(open(&disk, &disk, None), Err(Error::Empty)));
    for bad in [&[][..], &[2, 3], &[1, 1], &[0, 1]] {
        assert!(matches!(open(&disk, &disk, voters(bad)), Err(Error::Invalid(_))), "{bad:?}");
    }
    drop(open(&disk, &disk, voters(&[3, 1, 2])).unwrap());
    assert_eq!(Some(open(&disk, &disk, voters(&[1])).unwrap().members()), voters(&[1, 2, 3]));
}

#[test]
fn founding_survives_a_power_cut_at_every_write() {
    for steps in 0.. {
        let disk = Disk::default();
        disk.cut_power_after(steps, steps);
        if open(&disk, &disk, voters(&[1, 2])).is_ok() {
            assert!(steps > 5);
            break;
        }
        match open(&disk, &disk, None) {
            Ok(replica) => assert_eq!(Some(replica.members()), voters(&[1, 2])),
            Err(error) => assert!(matches!(error, Error::Empty) && steps < 2, "{steps}: {error}"),
        }
    }
}

#[test]
fn acknowledged_commands_survive_a_power_cut_at_every_write() {
    for steps in 0..200 {
        let mut cluster = Cluster::new(steps, 1, tiny);
        cluster.replica(0).campaign();
        cluster.nodes[0].disk.cut_power_after(steps, steps);
        while cluster.nodes[0].replica.is_some() {
            assert!(cluster.now < 1000, "the power is cut");
            cluster.propose(0, machine::put(&format!("k{}", cluster.now), [7; 300])).unwrap();
            cluster.step();
        }
        let acknowledged = cluster.seen_count;
        cluster.heal_and_compare();
        assert!(machine::all_rows(cluster.replica(0)).len() as u64 > acknowledged);
    }
}

#[test]
fn a_missing_or_outdated_log_or_state_file_is_noticed() {
    let (blank, old, new) = (Disk::default(), disk_after(3), disk_after(60));
    for (log, state) in [(&blank, &old), (&old, &blank), (&old, &new), (&new, &old)] {
        assert!(matches!(open(log, state, voters(&[1])), Err(Error::Corrupt(_))));
    }
    assert!(open(&new, &new, None).is_ok());
}

#[test]
fn another_nodes_storage_and_bad_settings_are_refused() {
    let disk = disk_after(1);
    let stranger = ReplicaConfig { node: id(1), ..config() };
    let hasty = ReplicaConfig { election_ticks: 2, ..config() };
    for (config, named) in [(stranger, "node 1's log"), (hasty, "election_ticks")] {
        let opened = Replica::open(config, disk.log(), disk.state(), machine::apply, None);
        assert!(opened.err().unwrap().to_string().contains(named));
    }
}

#[test]
fn a_half_applied_command_is_never_read_or_stored() {
    let disk = Disk::default();
    let (mut replica, mut out) = (open(&disk, &disk, voters(&[1])).unwrap(), Vec::new());
    replica.campaign();
    replica.propose(1, b"!".to_vec()).unwrap();
    replica.drive(&mut out).unwrap();
    let [Output::Persist(write)] = &out[..] else { panic!("{out:?}") };
    disk.log().write(write).unwrap();
    replica.handle_persisted(write.number());
    assert!(matches!(replica.drive(&mut out), Err(Error::Corrupt(_))));
    assert!(replica.with_rows(|_| Ok(())).is_err() && replica.checkpoint().is_err());
    drop(replica);
    assert_eq!(machine::count(&open(&disk, &disk, None).unwrap()), 0);
}

#[test]
fn rows_match_a_model_before_during_and_after_checkpoints() {
    let (mut cluster, mut model) = (Cluster::new(2, 1, tiny), BTreeMap::new());
    let mut rng = fastrand::Rng::with_seed(2);
    let key = |rng: &mut fastrand::Rng| format!("k{}", rng.u8(..40)).into_bytes();
    cluster.await_leader();
    for _ in 0..1000 {
        let mut token = 0;
        for _ in 0..rng.u8(1..16) {
            let (key, value) = (key(&mut rng), vec![rng.u8(..); rng.usize(..300)]);
            let command = if rng.u8(..3) == 0 {
                model.remove(&key);
                key
            } else {
                model.insert(key.clone(), value.clone());
                [key, value].join(&b'=')
            };
            token = cluster.propose(0, command).unwrap();
        }
        cluster.await_outcome(token);
        let (from, to, limit) = (key(&mut rng), key(&mut rng), rng.usize(..30));
        let in_range = model.iter().filter(|(key, _)| from <= **key && **key < to);
        let expected: Vec<_> = in_range.take(limit).map(|(k, v)| (k.clone(), v.clone())).collect();
        let replica = cluster.replica(0);
        let found = replica.with_rows(|rows| Ok((rows.scan(&from, &to, limit)?, rows.get(&to)?)));
        assert_eq!(found.unwrap(), (expected, model.get(&to).cloned()));
    }
}

#[test]
fn the_digest_depends_on_the_rows_and_not_on_their_history() {
    let digest = |commands: [&str; 4]| {
        let mut cluster = Cluster::new(3, 1, |config| config.checkpoint_entries = 2);
        commands.iter().for_each(|command| cluster.commit(command.as_bytes()));
        cluster.replica(0).digest().unwrap()
    };
    let plain = digest(["a=1", "b=2", "", ""]);
    assert_eq!(plain, digest(["b=9", "b=2", "", "a=1"]));
    assert_eq!(plain, digest(["c=3", "b=2", "a=1", "c"]));
    assert_ne!(plain, digest(["a=2", "b=1", "", ""]));
}
