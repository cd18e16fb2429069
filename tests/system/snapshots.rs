//! Snapshots and clones, through mounts and commands.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

use crate::counts::used;
use crate::rig::{MIB, Rig, Running, assert_same, mounted, pattern, wait_for};
use crate::sync::{archive, as_root, shell};

fn names(rig: &Rig) -> Vec<String> {
    let all = rig.json(&["snapshot", "list", "default"]);
    all.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().into()).collect()
}

fn make_tree(rig: &Rig) {
    fs::create_dir_all(rig.path("a/set/many")).unwrap();
    fs::write(rig.path("a/set/large"), pattern(1, 24 * MIB)).unwrap();
    for number in 0..200 {
        fs::write(rig.path(format!("a/set/many/{number}")), pattern(number, 9000)).unwrap();
    }
    shell(rig, "cd a/set; ln large again; ln -s large link; mkfifo pipe; truncate -s 9M holes; echo end >> holes
                setfacl -m u:7:rw large; chown 7:8 many; chmod 750 many");
}

#[track_caller]
fn assert_no_data_is_added(rig: &Rig, before: u64) {
    let after = rig.used_bytes();
    assert!(after < before + MIB as u64, "{before} bytes were used, and now {after} are");
}

#[test]
fn a_snapshot_is_hidden_read_only_and_mountable_and_undoes_an_rm_rf() {
    let Some(rig) = as_root() else { return };
    make_tree(&rig);
    rig.run(&["snapshot", "create", "default", "one"]);
    let whole = archive(&rig, "a/set");
    assert_eq!(shell(&rig, "ls -A b; ls b/.snapshots"), b"set\none\n");
    shell(&rig, "rm -rf a/set");
    assert_same(&archive(&rig, "b/.snapshots/one/set"), &whole);
    let frozen = |name: &str| rig.path("a/.snapshots/one/set").join(name);
    for refused in [
        fs::write(frozen("large"), "x"),
        fs::remove_file(frozen("large")),
        fs::create_dir(frozen("new")),
        fs::rename(frozen("link"), frozen("moved")),
    ] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    }

    fs::create_dir(rig.path("c")).unwrap();
    let mut mount = Running(rig.command(&["mount", "default@one", "c"]).spawn().unwrap());
    wait_for("the snapshot's mount", || rig.path("c/set").exists().then_some(()));
    assert_same(&archive(&rig, "c/set"), &whole);
    assert_eq!(
        fs::write(rig.path("c/new"), "x").unwrap_err().kind(),
        ErrorKind::ReadOnlyFilesystem
    );
    shell(&rig, "umount c");
    assert!(mount.wait().success());

    let before = rig.used_bytes();
    rig.run(&["snapshot", "restore", "default", "one", "/set"]);
    assert_same(&archive(&rig, "b/set"), &whole);
    assert_no_data_is_added(&rig, before);
    // Neither its size nor its time gives this change away.
    shell(
        &rig,
        "cd a/set; echo x | dd of=many/7 conv=notrunc; touch -r ../.snapshots/one/set/many/7 many/7; echo y > extra",
    );
    rig.run(&["snapshot", "restore", "default", "one", "set/many/7", "--to", "/seven"]);
    assert_same(&rig.get("seven"), &pattern(7, 9000));
    rig.run(&["snapshot", "restore", "default", "one", "/set", "--delete", "--exclude", "/extra"]);
    assert!(rig.path("b/set/extra").exists());
    rig.run(&["snapshot", "restore", "default", "one", "/", "--delete"]);
    assert_same(&archive(&rig, "b/set"), &whole);
    assert!(!rig.path("b/seven").exists());

    for (arguments, words) in [
        (&["snapshot", "create", "default", "one"][..], "one"),
        (&["snapshot", "create", "default", "a/b"], "name"),
        (&["snapshot", "create", "default", ""], "name"),
        (&["snapshot", "delete", "default", "two"], "no snapshot named"),
        (&["snapshot", "restore", "default", "one", "/absent"], "No such file"),
        (&["snapshot", "schedule", "default", "s", "--every", "1h", "--keep", "0"], "keep from 1"),
        (&["mount", "default@two", "c"], "no snapshot named"),
        (&["clone", "default:/set", "default:/set/many"], "exists"),
        (&["clone", "a/set", "elsewhere"], "SluiceFS mount"),
    ] {
        rig.assert_refused(arguments, &[words]);
    }
}

#[test]
fn a_snapshot_stays_exact_through_overwrites_compaction_and_repair_and_then_gives_its_space_back() {
    if !crate::machine::can_mount() {
        return;
    }
    let mut rig = Rig::started(&["--nodes", "4", "--size", "1GiB"]);
    let (empty, mut bytes) = (rig.used_bytes(), pattern(1, 32 * MIB));
    fs::write(rig.path("a/file"), &bytes).unwrap();
    let (mut rng, mut states) = (fastrand::Rng::with_seed(1), Vec::new());
    for name in ["one", "two", "three"] {
        rig.run(&["snapshot", "create", "default", name]);
        states.push((format!("b/.snapshots/{name}/file"), bytes.clone()));
        let file = File::options().write(true).open(rig.path("a/file")).unwrap();
        for _ in 0..2000 {
            let (offset, block) = (rng.usize(..8192) * 4096, pattern(rng.u64(..), 4096));
            file.write_all_at(&block, offset as u64).unwrap();
            bytes[offset..][..4096].copy_from_slice(&block);
        }
    }
    states.push(("b/file".into(), bytes));
    wait_for("compaction", || {
        (rig.say(&["layout", "default:/file"]).lines().count() < 100).then_some(())
    });
    rig.kill_nodes(&[4]);
    rig.wait_for_status("the loss to show", |it| it["healthy"] == false);
    rig.wait_for_status("repair", |it| it["degraded_chunks"] == 0);
    rig.restart_nodes(&[4]);
    rig.run(&["snapshot", "delete", "default", "two"]);
    states.remove(1);
    for (path, bytes) in &states {
        assert_same(&fs::read(rig.path(path)).unwrap(), bytes);
    }
    rig.run(&["fsck", "default"]);

    let open = File::open(rig.path("a/.snapshots/one/file")).unwrap();
    fs::remove_file(rig.path("a/file")).unwrap();
    assert!(rig.used_bytes() > empty + 3 * 32 * MIB as u64);
    for name in ["one", "three"] {
        rig.run(&["snapshot", "delete", "default", name]);
    }
    rig.wait_for_status("the space", |it| used(it) < empty + MIB as u64);
    assert_eq!(Errno::from_io_error(&open.read_at(&mut [0], 0).unwrap_err()), Some(Errno::STALE));
}

#[test]
fn a_clone_moves_no_data_and_then_goes_its_own_way() {
    let Some(rig) = as_root() else { return };
    make_tree(&rig);
    rig.run(&["drain", "a"]);
    let (whole, before) = (archive(&rig, "b/set"), rig.used_bytes());
    rig.run(&["clone", "a/set", "a/copy"]);
    rig.run(&["clone", "default:/set/large", "default:/one"]);
    rig.run(&["clone", "default:/set/", "default:/set/inner"]);
    assert_no_data_is_added(&rig, before);
    assert_same(&archive(&rig, "b/set/inner"), &whole);
    shell(&rig, "echo x | dd of=a/set/large conv=notrunc; rm -r a/set");
    assert_same(&archive(&rig, "b/copy"), &whole);
    assert_same(&rig.get("one"), &pattern(1, 24 * MIB));
    assert_eq!(names(&rig), [""; 0]);
}

#[test]
fn a_schedule_keeps_its_newest_and_no_one_elses() {
    let Some(rig) = mounted() else { return };
    rig.run(&["snapshot", "create", "default", "mine"]);
    rig.run(&["snapshot", "schedule", "default", "often", "--every", "2s", "--keep", "2"]);
    let first = wait_for("a snapshot", || names(&rig).get(1).cloned());
    let kept = wait_for("it to go", || {
        Some(names(&rig)).filter(|all| all.len() == 3 && !all.contains(&first))
    });
    assert!(
        kept[0] == "mine" && kept[1..].iter().all(|it| it.starts_with("often-") && *it > first),
        "{kept:?}"
    );
    assert!(rig.say(&["policy", "list", "default"]).contains("every 2s, keep 2"));
    rig.run(&["policy", "remove", "default", "often"]);
    assert_eq!(rig.say(&["policy", "list", "default", "--json"]), "[]\n");
}
