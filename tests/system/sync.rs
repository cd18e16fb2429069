//! `sluicefs sync` with a filesystem at one end or both. GNU tar, through a mount, is the judge.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use rustix::process::Signal;

use crate::machine;
use crate::mounts::files_in;
use crate::rig::{BINARY, MIB, Rig, Running, assert_same, mounted, pattern, signal, wait_for};

pub fn as_root() -> Option<Rig> {
    let needs = [["setpriv", "--version"], ["setfacl", "--version"], ["tar", "--version"]];
    (machine::is_root() && needs.iter().all(|it| machine::can_run(it))).then(mounted)?
}

#[track_caller]
pub fn shell(rig: &Rig, script: &str) -> Vec<u8> {
    let output = rig.output(rig.program("sh", &["-ec", script]));
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// Names, bytes, owners, modes, times, links, ACLs and extended attributes.
pub fn archive(rig: &Rig, folder: &str) -> Vec<u8> {
    let flags = "--sort=name --numeric-owner --acls --xattrs --xattrs-include='user.*' \
                 --pax-option=exthdr.name=%d/%f,delete=atime,delete=ctime";
    shell(rig, &format!("cd {folder}; LC_ALL=C tar -c {flags} -- *"))
}

#[test]
fn a_tree_goes_in_across_and_out_with_all_that_it_has_and_then_nothing_moves() {
    let Some(rig) = as_root() else { return };
    fs::create_dir_all(rig.path("tree/many")).unwrap();
    for number in 0..1500 {
        fs::write(rig.path(format!("tree/many/{number}")), pattern(number, 3000)).unwrap();
    }
    fs::write(rig.path("tree/large"), pattern(1, 9 * MIB + 1)).unwrap();
    shell(
        &rig,
        r"cd tree; mkdir -p 'a b/+%/é' locked; : > empty; echo x > 'a b/+%/é/x'; echo y > $(printf 'no\377utf')
          ln large 'a b/again'; ln -s ../large locked/link; mkfifo pipe; mknod null c 1 3; echo z > program
          truncate -s 30M holes; echo middle >> holes; truncate -s 40M holes
          setfacl -m u:7:rw large; setfacl -m d:u:7:rwx 'a b'; chown -hR 7:8 locked program; chmod 4755 program
          chmod 555 locked; touch -d 1960-01-01 empty",
    );
    rustix::fs::setxattr(
        rig.path("tree/empty"),
        "user.tag",
        b"\0\xff",
        rustix::fs::XattrFlags::empty(),
    )
    .unwrap();
    let whole = archive(&rig, "tree");
    for (from, to, seen) in [
        ("tree", "default:/in/one", "a/in/one"),
        ("default:/in/one", "default:/two/", "b/two"),
        ("default:/two", "back", "back"),
    ] {
        assert!(rig.say(&["sync", from, to]).starts_with("copied 1515 "));
        assert_same(&archive(&rig, seen), &whole);
        assert!(rig.path(seen).join("holes").metadata().unwrap().blocks() * 512 < 1 << 20);
        assert!(
            rig.say(&["sync", from, to, "--delete"])
                .starts_with("copied 0 (0 B), updated 0 and deleted 0")
        );
        assert_eq!(
            rig.say(&["sync", from, to, "--verify"]),
            "the ends are the same: 1515 compared\n"
        );
    }
    // A file that is packed starts part of the way into its stripe.
    let is_packed = |number: &u32| {
        let layout = rig.say(&["layout", &format!("default:/in/one/many/{number}")]);
        layout.lines().nth(2).unwrap().split_whitespace().nth(4).unwrap() != "0"
    };
    assert!((500..520).filter(is_packed).count() > 10);

    shell(
        &rig,
        "cd tree; rm -r many; echo new > empty; chmod 600 large; setfacl -k 'a b'; mv pipe locked",
    );
    rig.assert_refused(&["sync", "tree", "default:/in/one", "--verify"], &["differ in 5 "]);
    rig.run(&["sync", "tree", "default:/in/one", "--delete"]);
    assert_same(&archive(&rig, "b/in/one"), &archive(&rig, "tree"));
}

#[test]
fn a_large_file_goes_on_from_where_a_signal_or_a_kill_left_it() {
    let Some(rig) = mounted() else { return };
    let bytes = pattern(1, 100 * MIB);
    fs::create_dir(rig.path("tree")).and_then(|()| fs::create_dir(rig.path("a/copy"))).unwrap();
    fs::write(rig.path("tree/large"), &bytes).unwrap();
    // A draft's name ends with how much of it is saved.
    let saved = || {
        let draft = files_in(rig.path("a/copy")).pop()?;
        usize::from_str_radix(draft.to_str()?.rsplit('-').next()?, 16).ok()
    };
    let start = || {
        Running(rig.command(&["sync", "tree", "default:/copy", "--rate", "1MiB"]).spawn().unwrap())
    };
    let killed = start();
    let first = wait_for("a part to be saved", || saved().filter(|&bytes| bytes > 0));
    drop(killed);
    let (draft, mut stopped) = (files_in(rig.path("a/copy")), start());
    wait_for("the draft to be taken over", || {
        (files_in(rig.path("a/copy")) != draft).then_some(())
    });
    signal(stopped.0.id(), Signal::INT);
    assert_eq!(stopped.wait().code(), Some(1));
    let left_mib = 100 - saved().filter(|&bytes| bytes >= first).unwrap() / MIB;
    assert!(
        rig.say(&["sync", "tree", "default:/copy"])
            .starts_with(&format!("copied 1 ({left_mib}.0 MiB)"))
    );
    assert_eq!(files_in(rig.path("b/copy")), [rig.path("b/copy/large")]);
    assert_same(&fs::read(rig.path("b/copy/large")).unwrap(), &bytes);

    let copy = File::options().write(true).open(rig.path("b/copy/large")).unwrap();
    let time = copy.metadata().unwrap().modified().unwrap();
    copy.write_all_at(b"rot", 77 << 20).and_then(|()| copy.set_modified(time)).unwrap();
    drop(copy);
    rig.assert_refused(&["sync", "tree", "default:/copy", "--verify"], &["differ in 1 "]);
}

#[test]
fn an_ordinary_user_fills_read_only_folders_and_a_failed_listing_deletes_nothing() {
    let Some(rig) = as_root() else { return };
    // The build folder may be closed to other users.
    fs::copy(BINARY, rig.path("sluicefs")).unwrap();
    for (path, mode) in [("", 0o777), ("d", 0o755), ("d/client.toml", 0o644), ("a", 0o777)] {
        fs::set_permissions(rig.path(path), fs::Permissions::from_mode(mode)).unwrap();
    }
    let sync = |from: &str, to: &str| {
        let user = [
            "--reuid=7",
            "--regid=7",
            "--clear-groups",
            "./sluicefs",
            "sync",
            "--delete",
            from,
            to,
        ];
        let output = rig.output(rig.program("setpriv", &user));
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    shell(
        &rig,
        "mkdir -p tree/locked tree/private; cd tree; echo 1 | tee locked/1 private/1 old; chmod 4555 old locked",
    );
    for (from, to, seen) in [("tree", "default:/copy", "a/copy"), ("default:/copy", "back", "back")]
    {
        assert_eq!(sync(from, to), (true, String::new()));
        let program = rig.path(seen).join("old").metadata().unwrap();
        assert_eq!((program.uid(), program.mode() & 0o7777), (7, 0o555));
    }
    shell(&rig, "cd tree; echo 2 > locked/2; rm old; chmod 700 private");
    let (succeeded, said) = sync("tree", "default:/copy");
    assert!(
        !succeeded && said.contains("can't list private") && said.contains("not deleted"),
        "{said}"
    );
    shell(&rig, "chown 0 a/copy/private; chmod 700 a/copy/private; rm a/copy/old");
    assert!(!sync("default:/copy", "back").0);
    let kept = ["locked/1", "locked/2", "old", "private/1"].map(|name| rig.path("back").join(name));
    assert_eq!(files_in(rig.path("back")), kept);
}

#[test]
fn ends_that_make_no_sense_and_a_full_quota_get_one_line() {
    let Some(rig) = mounted() else { return };
    fs::create_dir_all(rig.path("a/set/inner")).unwrap();
    fs::write(rig.path("a/set/file"), pattern(1, 3 * MIB)).unwrap();
    rig.run(&["fs", "create", "tiny", "--quota", "1MiB"]);
    for (arguments, words) in [
        (&["default:/set/inner", "a/set", "--delete"][..], "one folder is in the other"),
        (&["a/set", "b/set/new"], "one folder is in the other"),
        (&["default:/set/inner", "tiny:/", "--rate", "5"], "--rate"),
        (&["default:/absent", "back"], "source"),
        (&["default:/set/file", "back"], "Not a directory"),
        (&["a/set", "default:/set/file/below"], "destination"),
        (&["a/set", "gs://bucket/prefix"], "gs:// is not known"),
        (&["a/set", "back", "--retain", "1d"], "s3://"),
        (&["s3://one", "s3://other"], "both ends"),
        (&["a/set", "back", "--exclude", "[a"], "--exclude"),
        (&["a/set", "tiny:/"], "quota"),
    ] {
        rig.assert_refused(&[&["sync"], arguments].concat(), &[words]);
    }
    assert!(!rig.path("back").exists());
}
