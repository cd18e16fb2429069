use super::*;
use crate::table::Writer;

fn owner_usage(rig: &Rig, owner: &Caller) -> (u64, u64) {
    let key = keys::owner_usage().number(owner.uid.into());
    let usage = rig.rows.read(&key).unwrap().unwrap_or_default();
    (usage.bytes, usage.files)
}

#[test]
fn stored_bytes_count_in_every_directory_above_and_move_with_a_rename() {
    let mut rig = Rig::new();
    let (left, right) = (rig.directory(ROOT, "left"), rig.directory(ROOT, "right"));
    let inner = rig.directory(left, "inner");
    let file = rig.file(inner, "f");
    rig.write(file, 1 << 30, 100).unwrap();
    rig.write(file, (1 << 30) + 50, 100).unwrap();
    let usages = |rig: &Rig| [ROOT, left, right, inner].map(|tree| rig.tree_usage(tree));
    assert_eq!(usages(&rig), [(150, 4), (150, 2), (0, 0), (150, 1)]);
    rig.rename((left, "inner"), (right, "inner")).unwrap();
    assert_eq!(usages(&rig), [(150, 4), (0, 0), (150, 2), (150, 1)]);
}

#[test]
fn one_batch_can_write_beneath_a_directory_and_move_it() {
    let mut rig = Rig::new();
    let (from, to) = (rig.directory(ROOT, "from"), rig.directory(ROOT, "to"));
    let moved = rig.directory(from, "moved");
    let file = rig.file(moved, "f");
    let [before, after] = [10, 20].map(|length| Kind::Commit(rig.commit(file, &[(None, length)])));
    let batch = rig.batch([before, Kind::Rename(rename((from, "moved"), (to, "moved"))), after]);
    rig.submit(&batch).unwrap();
    assert_eq!([from, to].map(|tree| rig.tree_usage(tree)), [(0, 0), (30, 2)]);
}

#[test]
fn a_file_counts_for_its_current_owner_until_it_is_freed() {
    let mut rig = Rig::new();
    let file = rig.file(ROOT, "f");
    rig.write(file, 0, 100).unwrap();
    rig.by(&SUPERUSER).set(file, |set| set.uid = Some(BOB.uid)).unwrap();
    assert_eq!([&ALICE, &BOB].map(|owner| owner_usage(&rig, owner)), [(0, 0), (100, 1)]);
    rig.unlink(ROOT, "f").unwrap();
    rig.write(file, 100, 1).unwrap();
    assert_eq!((rig.tree_usage(ROOT), owner_usage(&rig, &BOB)), ((0, 0), (101, 1)));
    rig.claim(rig.session.id, &[]);
    rig.reap();
    assert_eq!(owner_usage(&rig, &BOB), (0, 0));
}

#[test]
fn a_quota_counts_earlier_commits_of_the_same_batch_and_a_delete_makes_room() {
    let mut rig = Rig::with_quota(100);
    let (one, other) = (rig.file(ROOT, "one"), rig.file(ROOT, "other"));
    let commits = [60, 41, 40].map(|length| Kind::Commit(rig.commit(one, &[(None, length)])));
    let batch = rig.batch(commits);
    let refusals: Vec<_> = rig.submit(&batch).unwrap().into_iter().map(Result::err).collect();
    assert_eq!(refusals, [None, Some(Code::QuotaExceeded), None]);
    assert_eq!(rig.write(other, 0, 1), Err(Code::QuotaExceeded));
    rig.unlink(ROOT, "one").unwrap();
    assert!(rig.write(other, 0, 100).is_ok());
}

#[test]
fn the_audit_notices_a_wrong_count_and_any_lost_record_of_a_file() {
    let mut rig = Rig::new();
    let empty = rig.rows.clone();
    let file = rig.file(ROOT, "f");
    rig.write(file, 0, 100).unwrap();
    for key in rig.contents().0.keys().filter(|key| !empty.0.contains_key(*key)) {
        let mut damaged = rig.rows.clone();
        damaged.0.remove(key);
        assert!(audit(&damaged).is_err(), "{key:02x?}");
    }
    let wrong = Usage { bytes: 99, files: 1 };
    Writer::new(&mut rig.rows, 1, 0).put(&keys::tree_usage(ROOT), &wrong).unwrap();
    assert!(audit(&rig.rows).is_err());
}
