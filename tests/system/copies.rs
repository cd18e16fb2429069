//! `cp`, `ls` and `cat`, which need no mount.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::machine;
use crate::rig::{BINARY, MIB, Rig, assert_same, pattern};

/// Each path beneath `root`, with its mode, its time and what it holds.
fn describe(root: &Path) -> BTreeMap<PathBuf, (u32, i64, Vec<u8>)> {
    let (mut found, mut folders) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let metadata = path.symlink_metadata().unwrap();
            let (time, content) = match fs::read_link(&path) {
                Ok(target) => (0, target.as_os_str().as_bytes().to_vec()),
                Err(_) => (metadata.mtime_nsec(), fs::read(&path).unwrap_or_default()),
            };
            found.insert(path.strip_prefix(root).unwrap().into(), (metadata.mode(), time, content));
            folders.extend(metadata.is_dir().then_some(path));
        }
    }
    found
}

#[test]
fn a_tree_goes_in_across_and_out_unchanged() {
    let rig = Rig::started(&[]);
    let tree = rig.path("tree");
    fs::create_dir_all(tree.join("deep/er/empty")).unwrap();
    for number in 0..40 {
        let bytes = pattern(number, usize::try_from(number * 997).unwrap());
        fs::write(tree.join(format!("deep/módulo {number}")), bytes).unwrap();
    }
    fs::write(tree.join("large"), pattern(99, 9 * MIB + 1)).unwrap();
    fs::write(tree.join(OsStr::from_bytes(b"new\nline \xff")), "odd").unwrap();
    fs::set_permissions(tree.join("large"), fs::Permissions::from_mode(0o751)).unwrap();
    symlink("../nowhere", tree.join("deep/link")).unwrap();

    rig.run(&["fs", "create", "other"]);
    rig.run(&["cp", "tree", "default:/"]);
    rig.run(&["cp", "default:/tree", "other:/renamed"]);
    rig.run(&["cp", "other:/renamed", "back"]);
    assert!(describe(&rig.path("back")) == describe(&tree));

    assert_eq!(rig.say(&["ls", "default:/tree"]), "deep/\nlarge\nnew\\nline \\xff\n");
    assert_eq!(rig.say(&["ls", "-R", "default:/tree"]).lines().count(), describe(&tree).len());
    let long = rig.say(&["ls", "-l", "default:/tree/large"]);
    assert!(long.starts_with("-rwxr-x--x") && long.contains(" 9437185 "), "{long}");
    assert_same(&rig.get("tree/deep/../large"), &pattern(99, 9 * MIB + 1));
}

#[test]
fn a_copy_that_fails_leaves_the_old_file_and_no_draft() {
    let rig = Rig::started(&[]);
    rig.run(&["fs", "create", "small", "--quota", "1M"]);
    fs::write(rig.path("old"), "old").unwrap();
    fs::write(rig.path("new"), pattern(1, 2 * MIB)).unwrap();
    rig.run(&["cp", "old", "small:/file"]);
    rig.assert_refused(&["cp", "new", "small:/file"], &["file", "quota"]);
    assert_eq!([rig.say(&["ls", "small:/"]), rig.say(&["cat", "small:/file"])], ["file\n", "old"]);
}

#[test]
fn progress_shows_on_a_terminal_and_nowhere_else() {
    if !machine::can_run(&["script", "-qec", "true", "/dev/null"]) {
        return;
    }
    let rig = Rig::started(&[]);
    fs::write(rig.path("file"), pattern(1, 32 * MIB)).unwrap();
    let quiet = rig.output(rig.command(&["cp", "file", "default:/"]));
    assert!(quiet.status.success() && quiet.stdout.is_empty() && quiet.stderr.is_empty());

    let mut script = rig.program("script", &["-qec", "\"$SLUICEFS\" cp file default:/", "shown"]);
    script.env("SLUICEFS", BINARY).env("TERM", "xterm").env("SHELL", "/bin/sh");
    assert!(rig.output(script).status.success());
    assert!(rig.text("shown").contains("/32.00 MiB"), "{:?}", rig.text("shown"));
}
