use sluicefs_proto::limits::{INODE_RANGE, MAX_BATCH_OPERATIONS, MAX_TARGET_BYTES, STRIPE_RANGE};

use super::*;
use crate::table::Writer;

fn new_file(rig: &mut Rig, name: &str) -> Kind {
    Kind::Create(rig.creation(ROOT, name, mode::FILE | 0o644))
}

fn is_garbage(rig: &Rig, device: u64, stripe: u64, chunk: u32) -> bool {
    let shards = vec![Suspect { stripe, chunk, generation: 0, slice: 0 }];
    rig.ask::<Verdicts>(Question::Judge(Judge { device, shards })).unwrap().garbage[0]
}

#[test]
fn a_repeated_batch_gets_its_first_answer_and_changes_nothing() {
    let mut rig = Rig::new();
    let file = rig.file(ROOT, "journal");
    let append = Kind::Commit(rig.commit(file, &[(None, 10)]));
    let kinds = [new_file(&mut rig, "a"), remove(ROOT, "b", false), append];
    let batch = rig.batch(kinds);
    let first = rig.submit(&batch).unwrap();
    assert_eq!(first.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, false, true]);

    // After this, applying the batch again would give other outcomes.
    let swap = rig.batch([Kind::Rename(rename((ROOT, "a"), (ROOT, "b")))]);
    rig.submit(&Batch { settled_below: batch.sequence, ..swap }).unwrap();
    let before = rig.rows.clone();
    assert_eq!(rig.submit(&batch), Ok(first));
    assert_eq!(rig.rows, before);
}

#[test]
fn batches_may_arrive_in_any_order_until_they_are_settled() {
    let mut rig = Rig::new();
    let [late, lost, early] = ["late", "lost", "early"].map(|name| {
        let create = new_file(&mut rig, name);
        Batch { settled_below: 0, ..rig.batch([create]) }
    });
    assert!(rig.submit(&early).is_ok() && rig.submit(&late).is_ok());
    rig.file(ROOT, "settles");
    assert_eq!([&late, &lost].map(|batch| rig.submit(batch).err()), [Some(Code::Fenced); 2]);
    assert_eq!(rig.names(ROOT), ["early", "late", "settles"]);
    assert_eq!(rig.rows.list(&keys::replies(rig.session.id).all(), 10).unwrap().len(), 1);
}

#[test]
fn an_oversized_batch_is_refused_whole() {
    let mut rig = Rig::new();
    let create = new_file(&mut rig, "a");
    let batch = rig.batch(vec![create; MAX_BATCH_OPERATIONS + 1]);
    assert_eq!((rig.submit(&batch), rig.names(ROOT)), (Err(Code::Invalid), vec![]));
}

#[test]
fn a_batch_whose_outcomes_would_overflow_their_row_is_cut_short() {
    let mut rig = Rig::new();
    let target = vec![b'x'; MAX_TARGET_BYTES];
    let link = Create { target, ..rig.creation(ROOT, "link", mode::SYMLINK) };
    let touch = Kind::SetAttributes(SetAttributes { inode: link.inode, ..Default::default() });
    rig.run(Kind::Create(link)).unwrap();
    let mut kinds = vec![touch; MAX_BATCH_OPERATIONS - 1];
    kinds.push(remove(ROOT, "link", false));
    let batch = rig.batch(kinds);
    let outcomes = rig.submit(&batch).unwrap();
    assert!(outcomes[0].is_ok() && outcomes.is_sorted_by_key(Result::is_err));
    assert_eq!((outcomes.last(), rig.names(ROOT).len()), (Some(&Err(Code::Busy)), 1));
}

#[test]
fn a_retried_open_finds_its_session_and_no_ids_are_shared() {
    let mut rig = Rig::new();
    let second = rig.open_session(2);
    assert_eq!(rig.open_session(2), second);
    let grant = Kind::Grant(Grant { inodes: true, stripes: true });
    let first = rig.run(grant).unwrap().session.unwrap();
    assert_eq!(first.inode_ranges, [INODE_RANGE, 3 * INODE_RANGE]);
    assert_eq!(first.stripe_ranges, [STRIPE_RANGE, 3 * STRIPE_RANGE]);
    assert_eq!(second.inode_ranges, [2 * INODE_RANGE]);
    assert_eq!(second.stripe_ranges, [2 * STRIPE_RANGE]);
}

#[test]
fn an_ended_session_changes_nothing_more_and_leaves_no_record() {
    for expires in [false, true] {
        let mut rig = Rig::new();
        rig.chmod(ROOT, 0o700).unwrap();
        if expires {
            rig.apply(Change::ExpireSession(rig.session.id));
        } else {
            rig.run(Kind::CloseSession(CloseSession {})).unwrap();
        }
        assert_eq!(rig.create(ROOT, "a", mode::FILE), Err(Code::SessionExpired));
        assert_eq!(rig.rows.0.keys().map(|key| key[0]).collect::<Vec<_>>(), b"fip");
    }
}

#[test]
fn an_unrecorded_stripe_is_garbage_only_once_it_can_never_be_committed() {
    let mut rig = Rig::new();
    let file = rig.file(ROOT, "f");
    let given_up = rig.commit(file, &[(None, 1)]);
    let stripes = [0, 1, STRIPE_RANGE].map(|ahead| rig.last_stripe + ahead);
    let verdicts = |rig: &Rig| stripes.map(|stripe| is_garbage(rig, DEVICES[0], stripe, 0));
    assert_eq!(verdicts(&rig), [false, false, false]);

    let raise = Batch { stripe_floor: stripes[1], ..rig.batch([]) };
    rig.submit(&raise).unwrap();
    assert_eq!(verdicts(&rig), [true, false, false]);
    assert_eq!(rig.run(Kind::Commit(given_up)), Err(Code::Fenced));

    // The last one lies in a range that a later session may get.
    rig.apply(Change::ExpireSession(rig.session.id));
    assert_eq!(verdicts(&rig), [true, true, false]);
}

#[test]
fn a_shard_of_a_live_stripe_is_garbage_only_outside_its_set_or_its_chunks() {
    let mut rig = Rig::new();
    let file = rig.file(ROOT, "f");
    let stripe = rig.write(file, 0, 10).unwrap();
    rig.apply(Change::ExpireSession(rig.session.id));
    assert_eq!(DEVICES.map(|device| is_garbage(&rig, device, stripe, 0)), [false; 3]);
    assert!(is_garbage(&rig, 99, stripe, 0) && is_garbage(&rig, DEVICES[0], stripe, 1));
}

#[test]
fn a_member_stops_at_a_feature_level_that_it_does_not_know() {
    let mut rig = Rig::new();
    let mut header = rig.rows.read_linked(&keys::header()).unwrap();
    header.feature_level += 1;
    Writer::new(&mut rig.rows, 1, 0).put(&keys::header(), &header).unwrap();
    let command = FilesystemCommand { unix_ns: 0, change: Some(Change::ExpireSession(1)) };
    let error = apply(&mut rig.rows, rig.index + 1, &command.encode_to_vec()).unwrap_err();
    assert!(error.to_string().contains("upgrade this node"), "{error}");
}
