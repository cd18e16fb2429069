//! Starting and stopping `dev` and `mount`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use sluicefs_mount::{is_dead, is_mounted};

use crate::machine;
use crate::rig::{Rig, Running, descendants, has_ended, signal, wait_for};

#[test]
fn dev_runs_its_command_exits_with_its_status_and_serves_the_same_data_again() {
    let rig = Rig::new();
    fs::write(rig.path("note"), "kept").unwrap();
    let script = "sluicefs cp note default:/ && exit 7";
    let mut first = rig.command(&["dev", "--dir", "d", "--", "sh", "-c", script]);
    first.env_remove("SLUICEFS_CONFIG");
    assert_eq!(rig.output(first).status.code(), Some(7));

    let again = rig.say(&["dev", "--dir", "d", "--", "sluicefs", "cat", "default:/note"]);
    assert!(again.starts_with("ready") && again.ends_with("\nkept"), "{again}");
    for secret in ["client.toml", "node1/node.key", "node1/cluster.secret"] {
        let mode = fs::metadata(rig.path("d").join(secret)).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600, "{secret}");
    }
    assert_eq!(fs::metadata(rig.path("d/node3/device0")).unwrap().len(), 8 << 30);
}

#[test]
fn however_dev_ends_it_leaves_no_process_and_no_mount() {
    if !machine::can_mount() {
        return;
    }
    let mut rig = Rig::new();
    for how in [Signal::INT, Signal::TERM, Signal::KILL] {
        rig.start_with(rig.command(&["dev", "--dir", "d"]));
        assert!(is_mounted(&rig.path("d/mnt")));
        let listed = format!("{} fuse.sluicefs ", rig.path("d/mnt").display());
        assert!(fs::read_to_string("/proc/mounts").unwrap().contains(&listed));
        let started = descendants(rig.dev_pid());
        assert_eq!(started.len(), 5);
        assert_eq!(rig.stop_with(how).success(), how != Signal::KILL);
        wait_for("its children to end", || started.iter().copied().all(has_ended).then_some(()));
        assert!(!is_mounted(&rig.path("d/mnt")) && !is_dead(&rig.path("d/mnt")));
    }
}

#[test]
fn one_node_or_five_make_a_cluster() {
    for (nodes, protection) in [(1, "1x"), (5, "3x")] {
        let rig = Rig::started(&["--nodes", &nodes.to_string(), "--size", "1 gb"]);
        rig.put("file", b"bytes");
        assert_eq!(rig.get("file"), b"bytes");
        let status = rig.status();
        assert_eq!(status["nodes"].as_array().unwrap().len(), nodes);
        assert_eq!(status["filesystems"][0]["protection"], protection);
        assert_eq!((&status["healthy"], &status["degraded_chunks"]), (&true.into(), &0.into()));
    }
}

#[test]
fn a_cluster_that_is_bootstrapped_by_hand_takes_no_filesystem_until_every_node_has_joined() {
    let mut rig = Rig::new();
    rig.run(&["dev", "--dir", "d", "--", "true"]);
    for node in 1..=3 {
        fs::remove_file(rig.path(format!("d/node{node}/device0"))).unwrap();
        fs::remove_dir_all(rig.path(format!("d/node{node}/metadata"))).unwrap();
    }
    rig.start_nodes(&[1, 2], &["--bootstrap"]);
    wait_for("two to be up", || {
        rig.say(&["status"]).starts_with("NOT HEALTHY: 2 of 3").then_some(())
    });
    let shown = rig.say(&["status"]);
    assert!(shown.contains("not joined") && shown.contains("tcp://127."), "{shown}");
    rig.assert_refused(&["fs", "create", "default"], &["node 3", "has not joined"]);
    rig.start_nodes(&[3], &["--bootstrap"]);
    rig.wait_until_up();
    assert_eq!(rig.say(&["fs", "create", "default"]), "created default with protection 3x\n");
}

#[test]
fn a_filesystem_is_created_listed_mounted_as_a_daemon_and_kept_apart() {
    if !machine::can_mount() {
        return;
    }
    let rig = Rig::started(&[]);
    rig.run(&["fs", "create", "runs", "--quota", "1G", "--protection", "2x"]);
    let listed = rig.json(&["fs", "list"]);
    let runs = listed.as_array().unwrap().iter().find(|row| row["name"] == "runs").unwrap();
    assert_eq!((&runs["protection"], &runs["quota_bytes"]), (&"2x".into(), &(1 << 30).into()));

    fs::create_dir(rig.path("c")).unwrap();
    rig.run(&["mount", "runs", "c", "--daemon"]);
    fs::write(rig.path("c/only-here"), "x").unwrap();
    let space = rustix::fs::statvfs(rig.path("c")).unwrap();
    assert_eq!(space.f_blocks * space.f_frsize, 1 << 30);
    sluicefs_mount::detach(&rig.path("c")).unwrap();
    assert_eq!([rig.say(&["ls", "runs:/"]), rig.say(&["ls", "default:/"])], ["only-here\n", ""]);
}

#[test]
fn a_mount_replaces_one_whose_daemon_was_killed() {
    if !machine::can_mount() {
        return;
    }
    let (rig, mount) = (Rig::started(&[]), ["mount", "default", "c"]);
    let point = rig.path("c");
    fs::create_dir(&point).unwrap();
    let start = || {
        let daemon = rig.command(&mount).stdout(std::process::Stdio::null()).spawn().unwrap();
        let daemon = Running(daemon);
        wait_for("the mount", || is_mounted(&point).then_some(daemon.0.id()));
        daemon
    };
    let first = start();
    fs::write(point.join("file"), "closed").unwrap();
    let servers = descendants(first.0.id());
    drop(first);
    servers.iter().for_each(|&pid| signal(pid, Signal::KILL));
    wait_for("its server to end", || {
        (servers.iter().copied().all(has_ended) && is_dead(&point)).then_some(())
    });

    let mut second = start();
    assert_eq!(rig.text("c/file"), "closed");
    signal(second.0.id(), Signal::TERM);
    assert!(second.wait().success() && !is_mounted(&point) && !is_dead(&point));
}

#[test]
fn a_wait_for_health_does_not_go_by_the_last_report_of_a_node_that_has_just_died() {
    let mut rig = Rig::started(&[]);
    rig.run(&["status", "--wait", "1min"]);
    let leader = rig.status()["filesystems"][0]["leader"].as_u64().unwrap();
    rig.kill_nodes(&[leader % 3 + 1]);
    rig.assert_refused(&["status", "--wait", "1s"], &["has not healed"]);
}
