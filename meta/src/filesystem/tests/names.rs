use sluicefs_proto::limits::{INODE_RANGE, MAX_NAME_BYTES, MAX_TARGET_BYTES};

use super::*;

#[test]
fn a_name_leads_to_its_inode_until_it_is_removed() {
    let mut rig = Rig::new();
    let file = rig.file(ROOT, "a");
    assert_eq!(rig.lookup(ROOT, "a"), Ok(file));
    assert_eq!(rig.stat(ROOT).unwrap().mtime_ns, rig.now_ns());
    assert_eq!(rig.create(ROOT, "a", mode::DIRECTORY), Err(Code::Exists));
    assert_eq!(rig.unlink(ROOT, "a"), Ok(()));
    assert_eq!(rig.lookup(ROOT, "a"), Err(Code::NotFound));
    assert_eq!(rig.unlink(ROOT, "a"), Err(Code::NotFound));
}

#[test]
fn bad_names_parents_and_types_are_refused() {
    let mut rig = Rig::new();
    for name in ["", ".", "..", "a/b", "a\0"] {
        assert_eq!(rig.create(ROOT, name, mode::FILE), Err(Code::Invalid), "{name:?}");
    }
    let file = rig.file(ROOT, &"n".repeat(MAX_NAME_BYTES));
    let too_long = "n".repeat(MAX_NAME_BYTES + 1);
    assert_eq!(rig.create(ROOT, &too_long, mode::FILE), Err(Code::NameTooLong));
    assert_eq!(rig.create(file, "a", mode::FILE), Err(Code::NotDirectory));
    assert_eq!(rig.create(1 << 45, "a", mode::FILE), Err(Code::NotFound));
    assert_eq!(rig.create(ROOT, "typeless", 0o644), Err(Code::Invalid));
    assert_eq!(rig.create(ROOT, "device", mode::BLOCK_DEVICE), Err(Code::NotPermitted));
}

#[test]
fn a_session_creates_only_unused_inodes_of_its_own_ranges() {
    let mut rig = Rig::new();
    let taken = rig.file(ROOT, "a");
    for inode in [ROOT, taken, taken + INODE_RANGE, u64::MAX] {
        let create = Create { inode, ..rig.creation(ROOT, "b", mode::FILE) };
        assert_eq!(rig.run(Kind::Create(create)), Err(Code::Fenced), "{inode}");
    }
}

#[test]
fn a_symbolic_link_keeps_its_target() {
    let mut rig = Rig::new();
    let mut link = |target: &[u8]| {
        let create = Create { target: target.into(), ..rig.creation(ROOT, "l", mode::SYMLINK) };
        rig.run(Kind::Create(create)).map(|mut outcome| outcome.inodes.remove(0))
    };
    assert_eq!(link(b""), Err(Code::NotFound));
    assert_eq!(link(b"a\0b"), Err(Code::Invalid));
    assert_eq!(link(&[b'x'; MAX_TARGET_BYTES + 1]), Err(Code::NameTooLong));
    let made = link(b"../there").unwrap();
    assert_eq!((made.mode, made.size), (mode::SYMLINK | 0o777, 8));
    assert_eq!(rig.stat(made.id).unwrap().target, b"../there");
}

#[test]
fn only_rmdir_removes_a_directory_and_only_an_empty_one() {
    let mut rig = Rig::new();
    let directory = rig.directory(ROOT, "d");
    rig.file(directory, "f");
    assert_eq!(rig.stat(ROOT).unwrap().links, 3);
    assert_eq!(rig.unlink(ROOT, "d"), Err(Code::IsDirectory));
    assert_eq!(rig.rmdir(ROOT, "d"), Err(Code::NotEmpty));
    assert_eq!(rig.rmdir(directory, "f"), Err(Code::NotDirectory));
    assert_eq!((rig.unlink(directory, "f"), rig.rmdir(ROOT, "d")), (Ok(()), Ok(())));
    assert_eq!(rig.stat(ROOT).unwrap().links, 2);
    assert_eq!(rig.create(directory, "late", mode::FILE), Err(Code::NotFound));
}

#[test]
fn a_rename_replaces_a_file_unless_told_not_to() {
    let mut rig = Rig::new();
    let (new, old) = (rig.file(ROOT, "draft"), rig.file(ROOT, "final"));
    let careful = Rename { no_replace: true, ..rename((ROOT, "draft"), (ROOT, "final")) };
    assert_eq!(rig.run(Kind::Rename(careful)), Err(Code::Exists));
    assert_eq!(rig.rename((ROOT, "draft"), (ROOT, "final")), Ok(()));
    assert_eq!((rig.names(ROOT), rig.lookup(ROOT, "final")), (vec!["final".into()], Ok(new)));
    assert_eq!(rig.stat(old).unwrap().links, 0);
    assert_eq!(rig.rename((ROOT, "draft"), (ROOT, "final")), Err(Code::NotFound));
}

#[test]
fn a_rename_onto_itself_changes_nothing() {
    let mut rig = Rig::new();
    rig.file(ROOT, "a");
    let before = rig.contents();
    assert_eq!(rig.rename((ROOT, "a"), (ROOT, "a")), Ok(()));
    assert_eq!(rig.contents(), before);
}

#[test]
fn a_directory_replaces_only_an_empty_directory() {
    let mut rig = Rig::new();
    let (full, _empty) = (rig.directory(ROOT, "full"), rig.directory(ROOT, "empty"));
    rig.file(full, "inside");
    rig.file(ROOT, "file");
    assert_eq!(rig.rename((ROOT, "empty"), (ROOT, "full")), Err(Code::NotEmpty));
    assert_eq!(rig.rename((ROOT, "empty"), (ROOT, "file")), Err(Code::NotDirectory));
    assert_eq!(rig.rename((ROOT, "file"), (ROOT, "empty")), Err(Code::IsDirectory));
    assert_eq!(rig.rename((ROOT, "full"), (ROOT, "empty")), Ok(()));
    assert_eq!((rig.lookup(ROOT, "empty"), rig.stat(ROOT).unwrap().links), (Ok(full), 3));
}

#[test]
fn a_directory_never_moves_beneath_itself() {
    let mut rig = Rig::new();
    let outer = rig.directory(ROOT, "outer");
    let inner = rig.directory(outer, "inner");
    for parent in [outer, inner] {
        assert_eq!(rig.rename((ROOT, "outer"), (parent, "x")), Err(Code::Invalid));
    }
    assert_eq!(rig.rename((outer, "inner"), (ROOT, "inner")), Ok(()));
    assert_eq!(rig.rename((ROOT, "outer"), (inner, "x")), Ok(()));
    assert_eq!(rig.stat(outer).unwrap().parent, inner);
}
