//! Snapshots show one moment, can't be changed, and hold only what they show.

use sluicefs_proto::id::LAST_SNAPSHOT_TAG;

use super::model::{Model, collect_for};
use super::*;

const SNAPSHOTS: u64 = InodeId::SNAPSHOTS.0;

pub fn take(name: &str) -> Kind {
    Kind::TakeSnapshot(TakeSnapshot { name: name.into(), policy: String::new() })
}

impl Rig {
    pub fn freeze(&mut self, name: &str) -> Answered<Snapshot> {
        Ok(self.run(take(name))?.snapshot.unwrap())
    }

    fn thaw(&mut self, snapshot: &Snapshot) -> Answered<()> {
        self.run(Kind::DeleteSnapshot(DeleteSnapshot { epoch: snapshot.epoch })).map(drop)
    }

    /// Moves all that refers to the stripe to a new one, as a keeper would, in parts of `step` bytes.
    /// Returns that.
    fn compact(&mut self, old: &Stripe, step: usize) -> u64 {
        let open = OpenSession { nonce: 100 + self.index, shift: true, ..OpenSession::default() };
        let shift: Session = typed(self.apply(Change::OpenSession(open))).unwrap();
        let list = ListReferences { stripe: old.id, after: Vec::new() };
        let References { references, .. } = self.ask(Question::ListReferences(list)).unwrap();
        let mut moves = Vec::new();
        for whole in references {
            let extent = whole.extent.unwrap();
            for start in (extent.offset..extent.end()).step_by(step) {
                let part = extent.clip(start, start + step as u64).unwrap();
                let from = Some(Reference { extent: Some(part), ..whole });
                moves.push(ExtentMove { from, stripe_offset: part.stripe_offset });
            }
        }
        let id = shift.stripe_ranges[0];
        let rewrite = Kind::Rewrite(Rewrite { stripe: Some(Stripe { id, ..old.clone() }), moves });
        let batch = Batch {
            session: shift.id,
            ..self.batch([rewrite, Kind::CloseSession(CloseSession {})])
        };
        assert!(self.submit(&batch).unwrap().iter().all(Result::is_ok));
        id
    }
}

#[test]
fn snapshots_stay_exact_through_random_changes_deletions_and_compaction_and_leave_nothing() {
    for seed in 0..25 {
        println!("seed {seed}");
        let (mut rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let (mut live, mut frozen) = (Model::read(&rig), Vec::<(Snapshot, Model)>::new());
        for step in 0..120 {
            match rng.u8(..12) {
                0 | 1 => frozen.push((rig.freeze(&format!("s{step}")).unwrap(), Model::read(&rig))),
                2 if !frozen.is_empty() => {
                    rig.thaw(&frozen.remove(rng.usize(..frozen.len())).0).unwrap()
                }
                3 => rig.reap(),
                4 => {
                    let Some(old) = rng.choice(rig.rows.list(&keys::stripes().all(), 99).unwrap())
                    else {
                        continue;
                    };
                    let new = rig.compact(&old, rng.usize(20..200));
                    assert!(rig.dead_stripes().contains(&old.id));
                    let models = frozen.iter_mut().map(|(_, model)| model).chain([&mut live]);
                    let bytes = models
                        .flat_map(|it| it.0.values_mut())
                        .flat_map(|it| &mut it.bytes)
                        .flatten()
                        .flatten();
                    bytes.filter(|it| it.0 == old.id).for_each(|it| it.0 = new);
                }
                _ => {
                    rig.claim(rig.session.id, &[]);
                    let kinds = Vec::from_iter((0..3).map(|_| live.draw(&mut rig, &mut rng).0));
                    let batch = rig.batch(kinds);
                    rig.submit(&batch).unwrap();
                }
            }
            assert_eq!(Model::read(&rig).0, live.0);
            for (snapshot, then) in &frozen {
                assert_eq!(Model::read_from(&rig, snapshot.root()).0, then.0, "{}", snapshot.name);
            }
        }
        while let Some(at) = rng.choice(0..frozen.len()) {
            collect_for(&mut rig, frozen.iter().map(|(_, model)| model).chain([&live]));
            rig.thaw(&frozen.remove(at).0).unwrap();
        }
        collect_for(&mut rig, [&live]);
        assert!(!rig.rows.0.keys().any(|key| b"hHSM".contains(&key[0])));
    }
}

#[test]
fn a_snapshot_within_a_batch_has_what_came_before_it_and_changes_a_few_rows() {
    let mut rig = Rig::new();
    let [before, after] =
        ["before", "after"].map(|name| Kind::Create(rig.creation(ROOT, name, mode::FILE)));
    let batch = rig.batch([before, take("middle"), after]);
    let snapshot = rig.submit(&batch).unwrap().remove(1).unwrap().snapshot.unwrap();
    assert_eq!(
        (rig.names(snapshot.root().0), snapshot.usage.unwrap().files),
        (vec!["before".into()], 1)
    );

    (0..50).for_each(|number| _ = rig.file(ROOT, &number.to_string()));
    let rows = rig.contents();
    rig.freeze("large").unwrap();
    assert_eq!(
        rig.contents().0.iter().filter(|(key, value)| rows.0.get(*key) != Some(value)).count(),
        4
    );
}

#[test]
fn nothing_in_a_snapshot_can_be_changed_but_its_files_can_be_locked_and_shared() {
    let mut rig = Rig::new();
    let file = rig.file(ROOT, "file");
    let stripe = rig.write(file, 0, 100).unwrap();
    let root = rig.freeze("s").unwrap().root().0;
    let old = rig.lookup(root, "file").unwrap();
    rig.truncate(file, 0).unwrap();
    assert_eq!((rig.lookup(SNAPSHOTS, "s"), rig.stat(root).unwrap().parent), (Ok(root), SNAPSHOTS));
    let refusals = [
        rig.create(root, "new", mode::FILE).err(),
        rig.create(SNAPSHOTS, "new", mode::DIRECTORY).err(),
        rig.unlink(root, "file").err(),
        rig.rmdir(SNAPSHOTS, "s").err(),
        rig.rmdir(ROOT, ".snapshots").err(),
        rig.rename((root, "file"), (ROOT, "taken")).err(),
        rig.rename((ROOT, "file"), (ROOT, ".snapshots")).err(),
        rig.run(Kind::Link(Link { inode: old, parent: ROOT, name: "link".into() })).err(),
        rig.chmod(old, 0o777).err(),
        rig.write(old, 0, 1).err(),
    ];
    assert_eq!(refusals, [Some(Code::ReadOnly); 10]);
    assert_eq!(rig.create(ROOT, ".snapshots", mode::DIRECTORY), Err(Code::Exists));

    let lock = SetLock { inode: old, lock: Some(Lock::default()), unlock: false };
    assert_eq!(
        rig.run(Kind::SetLock(lock)).unwrap().locked.map(|it| (it.id, it.size)),
        Some((old, 100))
    );
    rig.run(Kind::CopyRange(CopyRange {
        source: old,
        target: file,
        length: 999,
        ..CopyRange::default()
    }))
    .unwrap();
    assert_eq!(rig.extents(file), [Extent { offset: 0, length: 100, stripe, stripe_offset: 0 }]);
}

#[test]
fn anyone_may_take_a_transient_snapshot_which_keeps_permissions_and_ends_with_its_session() {
    let mut rig = Rig::new();
    let private = rig.create(ROOT, "private", mode::DIRECTORY | 0o700).unwrap().id;
    let named = rig.freeze("named").unwrap();
    assert_eq!(
        ["named", "a/b", ".."].map(|it| rig.freeze(it).err()),
        [Code::Exists, Code::Invalid, Code::Invalid].map(Some)
    );
    assert_eq!(
        (rig.by(&BOB).freeze("his").err(), rig.thaw(&named)),
        (Some(Code::NotPermitted), Err(Code::NotPermitted))
    );
    let transient = rig.freeze("").unwrap();
    assert_eq!(
        rig.lookup(InodeId(private).in_snapshot(transient.tag).0, "x"),
        Err(Code::AccessDenied)
    );
    assert_eq!(rig.names(SNAPSHOTS), ["named"]);
    rig.apply(Change::ExpireSession(rig.session.id));
    assert_eq!(
        [&transient, &named].map(|it| rig.stat(it.root().0).err()),
        [Some(Code::Stale), None]
    );
}

#[test]
fn a_file_that_was_deleted_just_before_a_snapshot_is_freed_all_the_same() {
    let mut rig = Rig::new();
    let file = rig.file(ROOT, "file");
    let stripe = rig.write(file, 0, 100).unwrap();
    rig.unlink(ROOT, "file").unwrap();
    rig.freeze("after").unwrap();
    rig.claim(rig.session.id, &[]);
    rig.reap();
    assert_eq!(rig.dead_stripes(), [stripe]);
}

#[test]
fn a_tag_is_used_again_only_after_all_the_others_and_a_rest() {
    let mut rig = Rig::new();
    let kept = rig.freeze("kept").unwrap();
    for first in (2..=u64::from(LAST_SNAPSHOT_TAG)).step_by(93) {
        let cycle = |epoch| [take(""), Kind::DeleteSnapshot(DeleteSnapshot { epoch })];
        let batch = rig.batch((first..first + 93).flat_map(cycle));
        assert!(rig.submit(&batch).unwrap().iter().all(Result::is_ok));
    }
    assert_eq!(rig.freeze("soon"), Err(Code::TooManyLinks));
    // Each entry takes a microsecond.
    rig.index += 60_000_000;
    let file = rig.file(ROOT, "file");
    let later = rig.freeze("later").unwrap();
    assert_eq!((kept.tag, later.tag), (1, 2));
    // A handle from the tag's first snapshot must not reach its second.
    let source = InodeId(file).in_snapshot(2).0;
    assert_eq!(rig.stat(source).unwrap().snapshot_epoch, later.epoch);
    let copy = CopyRange { source, target: file, snapshot_epoch: 2, ..CopyRange::default() };
    assert_eq!(rig.run(Kind::CopyRange(copy)).err(), Some(Code::Stale));
}
