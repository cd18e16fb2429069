use super::*;

/// Makes the files, and lists the first two. Returns the cursor to go on from.
fn begin_listing(rig: &mut Rig, names: &[&str]) -> u64 {
    names.iter().for_each(|name| _ = rig.file(ROOT, name));
    let page = rig.list(ROOT, 0, 2).unwrap();
    assert_eq!(names_in(&page), names[..2]);
    assert!(!page.complete);
    page.entries[1].entry.as_ref().unwrap().cursor
}

#[test]
fn a_cursor_survives_the_deletion_of_its_entry_and_those_around_it() {
    let mut rig = Rig::new();
    let cursor = begin_listing(&mut rig, &["e", "d", "c", "b", "a"]);
    for name in ["e", "d", "c"] {
        rig.unlink(ROOT, name).unwrap();
    }
    let rest = rig.list(ROOT, cursor, 2).unwrap();
    assert_eq!((names_in(&rest), rest.complete), (vec!["b".into(), "a".into()], true));
    assert_eq!(rig.list(ROOT, u64::MAX, 2).unwrap().entries, []);
}

#[test]
fn a_listing_meets_a_replaced_name_once_and_a_renamed_file_not_again() {
    let mut rig = Rig::new();
    let cursor = begin_listing(&mut rig, &["seen", "renamed", "ahead", "one", "other"]);
    rig.rename((ROOT, "renamed"), (ROOT, "z")).unwrap();
    rig.rename((ROOT, "one"), (ROOT, "seen")).unwrap();
    rig.rename((ROOT, "other"), (ROOT, "ahead")).unwrap();
    assert_eq!(names_in(&rig.list(ROOT, cursor, 10).unwrap()), ["ahead"]);
}

#[test]
fn a_listing_carries_the_maps_of_small_files_that_the_caller_may_read() {
    let mut rig = Rig::new();
    for (name, permissions, offset) in [("a", 0o644, 0), ("b", 0o644, 1 << 20), ("c", 0o600, 0)] {
        let file = rig.create(ROOT, name, mode::FILE | permissions).unwrap().id;
        rig.write(file, offset, 10).unwrap();
    }
    let shown = |rig: &Rig| -> Vec<(u64, usize)> {
        let maps = rig.list(ROOT, 0, 10).unwrap().entries.into_iter().flat_map(|listed| listed.map);
        maps.map(|map| (map.inode.unwrap().size, map.extents.len())).collect()
    };
    assert_eq!(shown(rig.by(&BOB)), [(10, 1), ((1 << 20) + 10, 0), (10, 0)]);
    rig.by(&ALICE).chmod(ROOT, 0o744).unwrap();
    assert_eq!(shown(rig.by(&BOB)), [(0, 0); 3]);
}

#[test]
fn a_listed_map_is_the_one_that_a_lookup_gives() {
    let mut rig = Rig::new();
    let [_, plain, neighbour, split, tagged, sparse] =
        ["empty", "plain", "neighbour", "split", "tagged", "sparse"].map(|it| rig.file(ROOT, it));
    rig.directory(ROOT, "folder");
    let mut shared = rig.commit(plain, &[(Some(0), 10), (Some(0), 20)]);
    let writes = shared.files[0].writes.split_off(1);
    shared.files.push(FileWrites { inode: neighbour, writes, mtime_ns: 7 });
    rig.run(Kind::Commit(shared)).unwrap();
    for (file, offset) in [(split, 0), (split, 100), (tagged, 0), (sparse, 500)] {
        rig.write(file, offset, 10).unwrap();
    }
    let (name, value) = (b"user.label".to_vec(), Some(b"cat".to_vec()));
    let tag = SetXattr { inode: tagged, name, value, ..SetXattr::default() };
    rig.run(Kind::SetXattr(tag)).unwrap();

    let mut extents = Vec::new();
    for listed in rig.list(ROOT, 0, 10).unwrap().entries {
        let lookup = Lookup { parent: ROOT, name: listed.entry.unwrap().name };
        let found: Box<Found> = rig.ask(Question::Lookup(lookup)).unwrap();
        assert_eq!(listed.map, found.map);
        extents.push(listed.map.unwrap().extents.len());
    }
    assert_eq!(extents, [0, 1, 1, 2, 1, 1, 0]);
}
