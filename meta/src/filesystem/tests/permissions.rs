use super::*;

fn open(rig: &Rig, inode: u64, access: u32) -> Answered<()> {
    rig.ask::<FileMap>(Question::Open(Open { inode, access })).map(drop)
}

fn permissions(inode: Answered<Inode>) -> Answered<u32> {
    inode.map(|inode| inode.mode & mode::PERMISSIONS)
}

#[test]
fn only_the_first_class_that_matches_the_caller_counts() {
    let mut rig = Rig::new();
    let file = rig.create(ROOT, "f", mode::FILE | 0o064).unwrap().id;
    let guest = Caller { groups: vec![7, ALICE.gid], ..CAROL.clone() };
    for (caller, expected) in [
        (&ALICE, [false, false, false]),
        (&BOB, [true, true, false]),
        (&guest, [true, true, false]),
        (&CAROL, [true, false, false]),
        (&SUPERUSER, [true, true, false]),
    ] {
        rig.by(caller);
        let granted = [mode::READ, mode::WRITE, mode::EXECUTE].map(|to| open(&rig, file, to));
        assert_eq!(granted, expected.map(|is| is.then_some(()).ok_or(Code::AccessDenied)));
    }
}

#[test]
fn names_change_only_with_write_and_search_permission() {
    let mut rig = Rig::new();
    let directory = rig.directory(ROOT, "d");
    rig.file(directory, "f");
    rig.by(&BOB);
    assert_eq!(rig.create(directory, "g", mode::FILE), Err(Code::AccessDenied));
    assert_eq!(rig.unlink(directory, "f"), Err(Code::AccessDenied));
    assert_eq!(rig.rename((directory, "f"), (directory, "g")), Err(Code::AccessDenied));
    rig.by(&ALICE).chmod(directory, 0o762).unwrap();
    assert_eq!(rig.by(&BOB).lookup(directory, "f"), Err(Code::AccessDenied));
    assert_eq!(rig.unlink(directory, "f"), Err(Code::AccessDenied));
    rig.by(&ALICE).chmod(directory, 0o730).unwrap();
    assert_eq!(rig.by(&BOB).list(directory, 0, 10), Err(Code::AccessDenied));
    assert_eq!(rig.rename((directory, "f"), (ROOT, "f")), Err(Code::AccessDenied));
    assert_eq!(rig.unlink(directory, "f"), Ok(()));
}

#[test]
fn a_sticky_directory_guards_names_from_all_but_the_owners() {
    let mut rig = Rig::new();
    rig.chmod(ROOT, mode::STICKY | 0o777).unwrap();
    for name in ["one", "two"] {
        rig.by(&BOB).file(ROOT, name);
    }
    rig.by(&CAROL).file(ROOT, "own");
    assert_eq!(rig.unlink(ROOT, "one"), Err(Code::NotPermitted));
    assert_eq!(rig.rename((ROOT, "one"), (ROOT, "mine")), Err(Code::NotPermitted));
    assert_eq!(rig.rename((ROOT, "own"), (ROOT, "one")), Err(Code::NotPermitted));
    assert_eq!(rig.by(&BOB).unlink(ROOT, "one"), Ok(()));
    assert_eq!(rig.by(&ALICE).unlink(ROOT, "two"), Ok(()));
}

#[test]
fn a_set_group_id_directory_hands_its_group_down() {
    let mut rig = Rig::new();
    rig.chmod(ROOT, mode::SETGID | 0o777).unwrap();
    let directory = rig.by(&CAROL).create(ROOT, "d", mode::DIRECTORY | 0o755).unwrap();
    let file = rig.create(ROOT, "f", mode::FILE | mode::SETGID | 0o755).unwrap();
    assert_eq!((directory.gid, permissions(Ok(directory))), (ALICE.gid, Ok(0o2755)));
    assert_eq!((file.gid, permissions(Ok(file))), (ALICE.gid, Ok(0o755)));
}

#[test]
fn the_owner_changes_the_mode_and_group_and_only_root_the_owner() {
    let mut rig = Rig::new();
    let file = rig.create(ROOT, "f", mode::FILE | 0o666).unwrap().id;
    assert_eq!(rig.by(&BOB).chmod(file, 0o777), Err(Code::NotPermitted));
    assert_eq!(permissions(rig.by(&ALICE).chmod(file, 0o6755)), Ok(0o6755));
    assert_eq!(rig.set(file, |set| set.uid = Some(BOB.uid)), Err(Code::NotPermitted));
    assert_eq!(rig.set(file, |set| set.gid = Some(CAROL.gid)), Err(Code::NotPermitted));
    rig.by(&Caller { groups: vec![CAROL.gid], ..ALICE.clone() });
    assert_eq!(permissions(rig.set(file, |set| set.gid = Some(CAROL.gid))), Ok(0o755));
    let given = rig.by(&SUPERUSER).set(file, |set| set.uid = Some(BOB.uid)).unwrap();
    assert_eq!((given.uid, given.gid), (BOB.uid, CAROL.gid));
}

#[test]
fn a_writer_may_touch_a_file_but_only_its_owner_may_date_it() {
    let mut rig = Rig::new();
    let file = rig.create(ROOT, "f", mode::FILE | 0o664).unwrap().id;
    let mut date = |caller, unix_ns| {
        let dated = rig.by(caller).set(file, |set| set.mtime = Some(NewTime { unix_ns }));
        dated.map(|inode| (inode.mtime_ns, inode.ctime_ns))
    };
    assert_eq!(date(&CAROL, None), Err(Code::AccessDenied));
    assert_eq!(date(&BOB, Some(-5)), Err(Code::NotPermitted));
    assert!(date(&BOB, None).is_ok_and(|(mtime_ns, ctime_ns)| mtime_ns == ctime_ns));
    assert_eq!(date(&ALICE, Some(-5)), Ok((-5, rig.now_ns())));
}

#[test]
fn an_owner_writes_a_read_only_file_through_its_handle_and_others_never() {
    let mut rig = Rig::new();
    let file = rig.create(ROOT, "f", mode::FILE | 0o444).unwrap().id;
    let cut = |set: &mut SetAttributes| (set.size, set.through_handle) = (Some(1), true);
    assert!(rig.write(file, 0, 10).is_ok());
    assert_eq!(rig.truncate(file, 1), Err(Code::AccessDenied));
    assert_eq!(rig.set(file, cut).unwrap().size, 1);
    assert_eq!(rig.by(&BOB).write(file, 0, 10), Err(Code::AccessDenied));
    assert_eq!(rig.set(file, cut), Err(Code::AccessDenied));
}

#[test]
fn a_write_by_anyone_but_root_drops_the_set_id_bits() {
    let mut rig = Rig::new();
    let file = rig.create(ROOT, "f", mode::FILE | 0o6775).unwrap().id;
    rig.by(&SUPERUSER).write(file, 0, 1).unwrap();
    assert_eq!(permissions(rig.stat(file)), Ok(0o6775));
    rig.by(&BOB).write(file, 0, 1).unwrap();
    assert_eq!(permissions(rig.stat(file)), Ok(0o775));
}
