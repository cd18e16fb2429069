//! Replicas on raft-engine and redb, in temporary folders.

mod machine;

use std::fs;
use std::path::Path;
use std::sync::Arc;

use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_raft::{
    Error, Log, LogWrite, Members, Output, Replica, ReplicaConfig, Result, Storage,
};
use tempfile::tempdir;

const GROUP: GroupId = GroupId(3);
const CACHE_BYTES: usize = 1 << 20;

struct Member {
    node: NodeId,
    replica: Replica,
    log: Arc<dyn Log>,
}

fn open_in(storage: &Storage, group: GroupId, node: u64, voters: Option<u64>) -> Result<Member> {
    let node = NodeId(node);
    let config = ReplicaConfig {
        checkpoint_entries: 20,
        retained_entries: 5,
        snapshot_piece_bytes: 1000,
        ..ReplicaConfig::new(group, node, 1)
    };
    let founders = voters
        .map(|voters| Members { voters: (1..=voters).map(NodeId).collect(), learners: Vec::new() });
    let log = storage.log(group);
    let replica =
        Replica::open(config, Arc::clone(&log), storage.state(group), machine::apply, founders)?;
    Ok(Member { node, replica, log })
}

fn open(dir: &Path, node: u64, voters: Option<u64>) -> Result<Member> {
    open_in(&Storage::open(dir, CACHE_BYTES)?, GROUP, node, voters)
}

/// Drives the members until none has anything to do. Returns the replies' counts.
fn settle(members: &mut [Member]) -> Vec<u64> {
    let mut counts = Vec::new();
    for _ in 0..10_000 {
        let mut is_quiet = true;
        for at in 0..members.len() {
            let (from, mut out, mut writes) = (members[at].node, Vec::new(), Vec::new());
            members[at].replica.drive(&mut out).unwrap();
            is_quiet &= out.is_empty() && !members[at].replica.has_work();
            for output in out {
                match output {
                    Output::Send { to, message } => {
                        for member in members.iter_mut().filter(|member| member.node == to) {
                            member.replica.handle_message(from, &message).unwrap();
                        }
                    }
                    Output::Persist(write) => writes.push(write),
                    Output::Applied { reply, .. } => counts.push(machine::decode_count(&reply)),
                    other => panic!("{other:?}"),
                }
            }
            if let Some(last) = writes.last() {
                members[at].log.write_all(&writes).unwrap();
                members[at].replica.handle_persisted(last.number());
            }
        }
        if is_quiet {
            return counts;
        }
    }
    panic!("the group never goes quiet");
}

/// Commits through the first member, electing it if need be.
fn commit(members: &mut [Member], commands: impl IntoIterator<Item = Vec<u8>>) {
    members[0].replica.campaign();
    settle(members);
    let accepted = commands.into_iter().map(|c| members[0].replica.propose(0, c).unwrap()).count();
    assert_eq!(settle(members).len(), accepted);
}

fn rows(range: std::ops::Range<u32>) -> impl Iterator<Item = Vec<u8>> {
    range.map(|row| machine::put(&format!("key{row:04}"), format!("value{row:04}{:100}", "")))
}

/// A stopped group of one in `dir`, with 300 checkpointed rows.
fn fill(dir: &Path) {
    let mut members = [open(dir, 1, Some(1)).unwrap()];
    commit(&mut members, rows(0..300));
    members[0].replica.checkpoint().unwrap();
}

#[test]
fn a_restart_replays_the_log_after_the_checkpoint() {
    let dir = tempdir().unwrap();
    fill(dir.path());
    let mut members = [open(dir.path(), 1, None).unwrap()];
    assert_eq!(machine::count(&members[0].replica), 300);
    commit(&mut members, rows(300..305));
    let (digest, term) = (members[0].replica.digest().unwrap().1, members[0].replica.term());
    drop(members);

    let mut members = [open(dir.path(), 1, None).unwrap()];
    assert_eq!((machine::count(&members[0].replica), members[0].replica.term()), (300, term));
    commit(&mut members, []);
    assert_eq!(members[0].replica.digest().unwrap().1, digest);
    assert_eq!(machine::all_rows(&members[0].replica).len(), 306);
}

#[test]
fn log_files_are_freed_even_beside_an_idle_group() {
    let dir = tempdir().unwrap();
    let storage = Storage::open(dir.path(), CACHE_BYTES).unwrap();
    let mut idle = [open_in(&storage, GroupId::CLUSTER, 1, Some(1)).unwrap()];
    commit(&mut idle, rows(0..3));
    let mut busy = [open_in(&storage, GROUP, 1, Some(1)).unwrap()];
    let mut noise = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    for _ in 0..50 {
        commit(&mut busy, (0..4).map(|_| machine::put("big", &noise)));
    }
    let files = fs::read_dir(dir.path().join("log")).unwrap();
    let bytes: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!(bytes < 128 << 20, "{bytes} bytes remain of 200 MiB");
    drop((storage, idle, busy));

    let storage = Storage::open(dir.path(), CACHE_BYTES).unwrap();
    assert_eq!(storage.groups().unwrap(), [GroupId::CLUSTER, GROUP]);
    for (group, count) in [(GroupId::CLUSTER, 3), (GROUP, 200)] {
        let mut members = [open_in(&storage, group, 1, None).unwrap()];
        commit(&mut members, []);
        assert_eq!(machine::count(&members[0].replica), count);
    }
}

#[test]
fn a_snapshot_replaces_a_diverged_log_and_survives_restarts() {
    let dirs = [(); 3].map(|()| tempdir().unwrap());
    let open_all = |voters| {
        let members = dirs.iter().zip(1..).map(|(dir, node)| open(dir.path(), node, voters));
        members.collect::<Result<Vec<_>>>().unwrap()
    };
    let mut members = open_all(Some(3));
    commit(&mut members, rows(0..3));
    // Node 1 alone logs entries, past the index of the snapshot that it will get.
    for _ in 0..500 {
        members[0].replica.propose(0, b"lost=1".to_vec()).unwrap();
    }
    settle(&mut members[..1]);
    drop(members);

    let mut members = open_all(None);
    members.rotate_left(1);
    commit(&mut members[..2], rows(3..200));
    (0..2).for_each(|_| members[0].replica.tick());
    settle(&mut members);
    let digest = members[0].replica.digest().unwrap();
    assert_eq!(members[2].replica.digest().unwrap(), digest);
    assert_eq!(fs::read_dir(dirs[0].path().join("state")).unwrap().count(), 1);
    drop(members);

    for count in [202, 204] {
        let mut members = open_all(None);
        assert!(members[0].replica.applied_index() >= digest.0);
        commit(&mut members, rows(0..2));
        assert_eq!(machine::count(&members[0].replica), count);
        assert_eq!(machine::all_rows(&members[0].replica), machine::all_rows(&members[1].replica));
    }
}

/// Replaces every copy of `old` in a file.
fn damage(path: &Path, old: &[u8], new: &[u8]) {
    let mut bytes = fs::read(path).unwrap();
    let places: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(old)).collect();
    assert!(!places.is_empty());
    places.into_iter().for_each(|at| bytes[at..at + new.len()].copy_from_slice(new));
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_damaged_value_or_key_is_an_error_and_never_a_missing_row() {
    let damages: [(&[u8], &[u8]); 3] =
        [(b"value0150", b"valve0150"), (b"key0150", b"kez0150"), (b"key0150", b"kex0150")];
    for (old, new) in damages {
        let dir = tempdir().unwrap();
        fill(dir.path());
        damage(&dir.path().join("state/3.redb"), old, new);
        let replica = open(dir.path(), 1, None).unwrap().replica;
        let get = |row| replica.with_rows(|rows| rows.get(format!("key{row:04}").as_bytes()));
        assert!(matches!(get(150), Err(Error::Corrupt(_))));
        assert!((0..300).all(|row| !matches!(get(row), Ok(None))));
        assert!(get(0).is_ok() && matches!(get(150), Err(Error::Corrupt(_))));
        let scanned = replica.with_rows(|rows| rows.scan(b"key0140", b"key0160", 100));
        assert!(matches!(scanned, Err(Error::Corrupt(_))));
    }
}

#[test]
fn a_lost_or_ruined_log_or_state_file_is_reported() {
    let losses: [fn(&Path) -> std::io::Result<()>; 5] = [
        |dir| fs::remove_dir_all(dir.join("log")),
        |dir| fs::remove_file(dir.join("state/3.redb")),
        |dir| fs::write(dir.join("state/3.redb"), ""),
        |dir| fs::write(dir.join("state/3.redb"), [7; 8192]),
        |dir| fs::File::options().write(true).open(dir.join("state/3.redb"))?.set_len(8192),
    ];
    for lose in losses {
        let dir = tempdir().unwrap();
        fill(dir.path());
        lose(dir.path()).unwrap();
        let storage = Storage::open(dir.path(), CACHE_BYTES).unwrap();
        assert_eq!(storage.groups().unwrap(), [GROUP]);
        let error = open_in(&storage, GROUP, 1, Some(1)).err().unwrap();
        assert!(matches!(error, Error::Corrupt(_)), "{error}");
    }
}

#[test]
fn a_folder_is_locked_while_anything_uses_it() {
    let dir = tempdir().unwrap();
    let folder = dir.path().join("made/on/demand");
    let member = open(&folder, 1, Some(1)).unwrap();
    let error = Storage::open(&folder, CACHE_BYTES).err().unwrap().to_string();
    assert!(error.starts_with(&format!("{} is in use", folder.display())), "{error}");
    drop(member);
    assert!(open(&folder, 1, None).is_ok());
}

#[test]
fn a_folder_of_a_newer_or_unknown_format_is_refused() {
    let dir = tempdir().unwrap();
    assert_eq!(Storage::open(dir.path(), CACHE_BYTES).unwrap().groups().unwrap(), []);
    let (format, refusal) = (dir.path().join("format"), || open(dir.path(), 1, Some(1)).err());
    fs::write(&format, "sluicefs metadata format 2\n").unwrap();
    assert!(matches!(refusal(), Some(Error::NewerFormat(_))));
    fs::write(&format, [0xff; 9]).unwrap();
    assert!(matches!(refusal(), Some(Error::Corrupt(_))));
    fs::remove_file(&format).unwrap();
    assert!(matches!(refusal(), Some(Error::Corrupt(_))));
}

#[test]
fn a_replica_works_while_another_thread_writes() {
    let dir = tempdir().unwrap();
    let storage = Storage::open(dir.path(), CACHE_BYTES).unwrap();
    let Member { mut replica, log, .. } = std::thread::scope(|scope| {
        scope.spawn(|| open_in(&storage, GROUP, 1, Some(1))).join().unwrap().unwrap()
    });
    replica.campaign();
    let (mut counts, mut writer) = (Vec::new(), None::<std::thread::JoinHandle<u64>>);
    let (mut commands, mut queued) = (rows(0..300), Vec::new());
    for _ in 0..2000 {
        // Commands are proposed, and rows read, while the other thread writes checkpoints.
        commands.by_ref().take(7).for_each(|command| replica.propose(0, command).unwrap());
        assert_eq!(machine::count(&replica), counts.len() as u64);
        if let Some(writer) = writer.take() {
            replica.handle_persisted(writer.join().unwrap());
        }
        let writes: Vec<LogWrite> = std::mem::take(&mut queued);
        if let Some(number) = writes.last().map(LogWrite::number) {
            let log = Arc::clone(&log);
            writer =
                Some(std::thread::spawn(move || log.write_all(&writes).map(|()| number).unwrap()));
        }
        let mut out = Vec::new();
        replica.drive(&mut out).unwrap();
        for output in out {
            match output {
                Output::Persist(write) => queued.push(write),
                Output::Applied { reply, .. } => counts.push(machine::decode_count(&reply)),
                other => panic!("{other:?}"),
            }
        }
    }
    assert_eq!(counts, (1..=300).collect::<Vec<_>>());
}
