use sluicefs_proto::limits::{MAX_COMMIT_WRITES, MAX_FILE_BYTES, STRIPE_RANGE};

use super::*;

fn rig_with_file() -> (Rig, u64) {
    let mut rig = Rig::new();
    let file = rig.file(ROOT, "f");
    (rig, file)
}

fn extent(offset: u64, length: u32, stripe: u64, stripe_offset: u32) -> Extent {
    Extent { offset, length, stripe, stripe_offset }
}

#[test]
fn an_overwrite_splits_an_extent_and_a_stripe_dies_with_its_last_one() {
    let (mut rig, file) = rig_with_file();
    let (old, new) = (rig.write(file, 0, 100).unwrap(), rig.write(file, 40, 20).unwrap());
    assert_eq!(
        rig.extents(file),
        [extent(0, 40, old, 0), extent(40, 20, new, 0), extent(60, 40, old, 60)]
    );
    rig.write(file, 0, 40).unwrap();
    assert_eq!(rig.dead_stripes(), []);
    rig.write(file, 59, 41).unwrap();
    assert_eq!(rig.dead_stripes(), [old]);
    rig.apply(Change::Upkeep(Upkeep { forget: vec![old, new], ..Upkeep::default() }));
    assert_eq!((rig.dead_stripes(), rig.extents(file)[1].stripe), (vec![], new));
}

#[test]
fn appends_land_at_the_size_that_the_file_has_when_they_commit() {
    let (mut rig, file) = rig_with_file();
    let append = rig.commit(file, &[(None, 5), (None, 7)]);
    let stripe = rig.last_stripe;
    rig.truncate(file, 1000).unwrap();
    let inode = rig.run(Kind::Commit(append)).unwrap().inodes.remove(0);
    assert_eq!((inode.size, inode.stored_bytes, inode.data_version), (1012, 12, rig.index));
    assert_eq!(rig.extents(file), [extent(1000, 5, stripe, 0), extent(1005, 7, stripe, 5)]);
}

#[test]
fn bytes_that_were_truncated_do_not_come_back_when_the_file_grows() {
    let (mut rig, file) = rig_with_file();
    let stripes: Vec<u64> = (0..20).map(|at| rig.write(file, at * 10, 10).unwrap()).collect();
    rig.truncate(file, 4).unwrap();
    let grown = rig.truncate(file, 500).unwrap();
    assert_eq!((grown.size, grown.stored_bytes), (500, 4));
    assert_eq!(rig.extents(file), [extent(0, 4, stripes[0], 0)]);
    assert_eq!(rig.dead_stripes(), stripes[1..]);
}

#[test]
fn a_long_map_loads_by_range() {
    let (mut rig, file) = rig_with_file();
    let ranges: Vec<_> = (0..300).map(|at| (Some(at * 10), 5)).collect();
    let commit = rig.commit(file, &ranges);
    rig.run(Kind::Commit(commit)).unwrap();
    let page: FileMap = rig.ask(Question::GetMap(GetMap { inode: file, offset: 104 })).unwrap();
    assert_eq!((page.extents[0].offset, page.stripes.len()), (100, 1));
    assert_eq!(page.end, page.extents.last().unwrap().offset + 10);
    assert_eq!(rig.extents(file).len(), 300);
}

#[test]
fn a_packed_stripe_commits_for_all_its_files_or_none_and_lives_while_one_does() {
    let (mut rig, one) = rig_with_file();
    let other = rig.file(ROOT, "g");
    let mut packed = rig.commit(one, &[(None, 10), (None, 20)]);
    let writes = packed.files[0].writes.split_off(1);
    packed.files.push(FileWrites { inode: ROOT, writes, mtime_ns: 0 });
    assert_eq!(rig.run(Kind::Commit(packed.clone())), Err(Code::IsDirectory));
    packed.files[1].inode = other;
    rig.run(Kind::Commit(packed.clone())).unwrap();
    rig.truncate(one, 0).unwrap();
    assert_eq!(rig.dead_stripes(), []);
    rig.truncate(other, 0).unwrap();
    assert_eq!(rig.dead_stripes(), [rig.last_stripe]);
    assert_eq!(rig.run(Kind::Commit(packed)), Err(Code::Fenced));
}

#[test]
fn a_malformed_commit_is_refused() {
    type Damage = fn(&mut Stripe, &mut Vec<Write>);
    let (mut rig, file) = rig_with_file();
    let damages: [(Damage, Code); 12] = [
        (|stripe, _| stripe.id += STRIPE_RANGE, Code::Fenced),
        (|stripe, _| stripe.chunk_bytes = 0, Code::Invalid),
        (|stripe, _| stripe.chunks.clear(), Code::Invalid),
        (|stripe, _| stripe.chunks[0].set = 2, Code::Invalid),
        (|stripe, _| stripe.chunks[0].stored_on = 0b010, Code::Invalid),
        (|stripe, _| stripe.chunks[0].stored_on = 0b1001, Code::Invalid),
        (|stripe, _| stripe.protection = Some(Protection::copies(2)), Code::Invalid),
        (|stripe, _| stripe.chunks[0].set_form(Form::Coded), Code::Invalid),
        (|_, writes| writes[0].stripe_offset = u32::MAX, Code::Invalid),
        (|_, writes| writes[0].length = 0, Code::Invalid),
        (|_, writes| *writes = vec![writes[0]; MAX_COMMIT_WRITES + 1], Code::Invalid),
        (|_, writes| writes[0].offset = Some(u64::MAX), Code::FileTooLarge),
    ];
    for (at, (damage, code)) in damages.into_iter().enumerate() {
        let mut commit = rig.commit(file, &[(Some(0), 10)]);
        damage(commit.stripe.as_mut().unwrap(), &mut commit.files[0].writes);
        assert_eq!(rig.run(Kind::Commit(commit)), Err(code), "damage {at}");
    }
}

#[test]
fn a_file_grows_to_the_limit_and_no_further() {
    let (mut rig, file) = rig_with_file();
    assert!(rig.write(file, MAX_FILE_BYTES - 1, 1).is_ok());
    let append = rig.commit(file, &[(None, 1)]);
    assert_eq!(rig.run(Kind::Commit(append)), Err(Code::FileTooLarge));
    assert_eq!(rig.truncate(file, MAX_FILE_BYTES + 1), Err(Code::FileTooLarge));
    assert_eq!(rig.truncate(ROOT, 0), Err(Code::IsDirectory));
}

#[test]
fn a_set_counts_its_chunks_and_those_that_lack_a_copy() {
    let (mut rig, file) = rig_with_file();
    let counts = |rig: &Rig| {
        let summary: Summary = rig.ask(Question::GetSummary(GetSummary::default())).unwrap();
        let lacking = summary.sets[0].shapes().filter(|(chunk, _)| !chunk.is_settled(PROTECTION));
        (summary.sets[0].chunks(), lacking.map(|(_, count)| count).sum::<u64>())
    };
    let mut commit = rig.commit(file, &[(Some(0), 2 * CHUNK_BYTES + 1)]);
    commit.stripe.as_mut().unwrap().chunks[1].stored_on = 0b101;
    rig.run(Kind::Commit(commit)).unwrap();
    assert_eq!(counts(&rig), (3, 1));
    rig.truncate(file, 0).unwrap();
    assert_eq!(counts(&rig), (0, 0));
}
