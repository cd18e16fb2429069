//! Lost nodes, rotten devices and fragmented files are put right with nobody's help.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use serde_json::Value;

use crate::counts::{nodes, used};
use crate::machine;
use crate::rig::{MIB, Rig, assert_same, pattern, wait_for};

fn total(status: &Value, field: &str) -> u64 {
    nodes(status).map(|node| node[field].as_u64().unwrap()).sum()
}

fn destroy(rig: &mut Rig, node: u64) {
    rig.kill_nodes(&[node]);
    fs::remove_dir_all(rig.path(format!("d/node{node}"))).unwrap();
}

fn lose_two_of_four_nodes(protection: &str) {
    let mut rig = Rig::started(&["--nodes", "4", "--size", "256M", "--protection", protection]);
    let files = [("large", pattern(1, 41 * MIB + 7)), ("small", pattern(2, 5000))];
    files.iter().for_each(|(name, bytes)| rig.put(name, bytes));
    let leader = |status: &Value| status["filesystems"][0]["leader"].as_u64().unwrap();
    let first = leader(&rig.status());
    destroy(&mut rig, first);
    let status = rig.wait_for_status("the loss to show", |it| it["degraded_chunks"] != 0);
    assert_eq!(status["filesystems"][0]["spare_failures"], 0);
    files.iter().for_each(|(name, bytes)| assert_same(&rig.get(name), bytes));

    let is_protected =
        |it: &Value| it["degraded_chunks"] == 0 && it["filesystems"][0]["spare_failures"] == 1;
    let second = leader(&rig.wait_for_status("full protection", is_protected));
    destroy(&mut rig, second);
    files.iter().for_each(|(name, bytes)| assert_same(&rig.get(name), bytes));
    rig.put("later", &files[0].1);
    assert_same(&rig.get("later"), &files[0].1);
}

#[test]
fn copies_are_rebuilt_after_a_loss_and_outlive_a_second() {
    lose_two_of_four_nodes("3x");
}

#[test]
fn slices_are_rebuilt_after_a_loss_and_outlive_a_second() {
    lose_two_of_four_nodes("2+1");
}

#[test]
fn a_node_that_comes_back_is_sent_only_what_it_missed() {
    let mut rig = Rig::started(&["--size", "256M"]);
    rig.put("before", &pattern(1, 30 * MIB));
    rig.kill_nodes(&[3]);
    rig.put("meanwhile", &pattern(2, 5 * MIB));
    rig.restart_nodes(&[3]);
    rig.run(&["status", "--wait", "50s"]);
    rig.wait_for_status("the keepers' counts", |it| total(it, "repaired_bytes") >= 5 * MIB as u64);
    let status = rig.fresh_status();
    assert!(total(&status, "repaired_bytes") <= 10 * MIB as u64, "{status}");
}

/// Flips a byte of the block that holds `bytes` on the node's device.
fn rot(rig: &Rig, node: u64, bytes: &[u8]) {
    let path = rig.path(format!("d/node{node}/device0"));
    let block = fs::read(&path).unwrap().chunks(4096).position(|block| block == bytes).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(&[!bytes[0]], block as u64 * 4096).unwrap();
    file.sync_all().unwrap();
}

#[test]
fn rot_is_read_around_and_mended_and_fsck_names_a_file_that_is_beyond_that() {
    let rig = Rig::started(&["--size", "32M"]);
    let (data, other) = (pattern(1, MIB), pattern(2, MIB));
    rig.put("line\nbreak", &data);
    rig.put("other", &other);
    rot(&rig, 1, &data[8192..12_288]);
    rot(&rig, 2, &data[8192..12_288]);
    rot(&rig, 3, &data[..4096]);
    assert_same(&rig.get("line\nbreak"), &data);
    wait_for("the mending", || {
        rig.say(&["fsck", "default"]).contains(": 0 bad shards").then_some(())
    });

    (1..=3).for_each(|node| rot(&rig, node, &data[40_960..45_056]));
    rig.assert_refused(&["cat", "default:/line\nbreak"], &["default:/line", "checksum"]);
    let found = rig.output(rig.command(&["fsck", "default"]));
    let said = String::from_utf8(found.stdout).unwrap();
    assert_eq!((found.status.code(), said.lines().count()), (Some(1), 2), "{said}");
    assert!(said.starts_with("default:/line\\nbreak: damaged"), "{said}");
    assert_same(&rig.get("other"), &other);
    rig.assert_refused(&["fsck", "missing"], &["no filesystem named"]);
}

#[test]
fn the_scrub_mends_what_nobody_reads() {
    let mut rig = Rig::started(&["--size", "32M", "--protection", "2+1"]);
    let data = pattern(1, MIB);
    rig.put("file", &data);
    let holds = |node: &u64| {
        fs::read(rig.path(format!("d/node{node}/device0")))
            .unwrap()
            .chunks(4096)
            .any(|it| it == &data[..4096])
    };
    let node = (1..=3).find(holds).unwrap();
    rot(&rig, node, &data[..4096]);
    rig.reconfigure(&[node], |_| "scrub_interval = \"2s\"".into());
    rig.wait_for_status("the mending", |it| total(it, "mended_shards") > 0);
    assert!(rig.say(&["fsck", "default"]).contains(": 0 bad shards"));
}

#[test]
fn compaction_joins_overwrites_and_frees_what_they_and_deleted_small_files_left() {
    if !machine::can_mount() {
        return;
    }
    let rig = Rig::started(&["--size", "2G"]);
    let (mut data, mut random) = (pattern(1, 8 * MIB), fastrand::Rng::with_seed(1));
    fs::write(rig.path("a/file"), &data).unwrap();
    let file = File::options().write(true).open(rig.path("a/file")).unwrap();
    for round in 0..1500 {
        let (offset, block) = (random.usize(..2048) * 4096, pattern(round, 4096));
        file.write_all_at(&block, offset as u64).unwrap();
        data[offset..][..4096].copy_from_slice(&block);
    }
    drop(file);
    let small = |number: u64| (format!("a/small/{number}"), pattern(number, 20_000));
    fs::create_dir(rig.path("a/small")).unwrap();
    (0..500).map(small).for_each(|(name, bytes)| fs::write(rig.path(name), bytes).unwrap());
    File::open(rig.path("a/small")).unwrap().sync_all().unwrap();
    (0..500)
        .filter(|number| number % 10 != 0)
        .for_each(|number| fs::remove_file(rig.path(small(number).0)).unwrap());

    let early = File::open(rig.path("b/file")).unwrap();
    rig.wait_for_status("the space", |it| {
        used(it) < 3 * 10 * MIB as u64 && total(it, "compacted_bytes") > 8 * MIB as u64
    });
    assert!(rig.say(&["layout", "a/file"]).lines().count() < 50);
    let mut found = vec![0; data.len()];
    early.read_exact_at(&mut found, 0).unwrap();
    assert_same(&found, &data);
    (0..500)
        .step_by(10)
        .map(small)
        .for_each(|(name, bytes)| assert_same(&fs::read(rig.path(name)).unwrap(), &bytes));
}

#[test]
fn what_would_leave_too_few_nodes_is_refused_or_warned_of() {
    let rig = Rig::started(&["--size", "32M"]);
    rig.assert_refused(&["fs", "create", "wide", "--protection", "4+2"], &["needs 6 nodes"]);
    rig.assert_refused(&["fs", "create", "wide", "--protection", "17+1"], &["16+4"]);
    let warning = |name, protection| {
        rig.output(rig.command(&["fs", "create", name, "--protection", protection])).stderr
    };
    assert!(String::from_utf8(warning("coded", "2+1")).unwrap().contains("none is spare"));
    assert_eq!(warning("pair", "2x"), b"");
    rig.assert_refused(&["node", "remove", "2"], &["too few", "add another"]);
    rig.assert_refused(&["node", "remove", "2", "--force"], &["is working"]);
    rig.assert_refused(&["node", "drain", "9"], &["no node 9"]);
    rig.assert_refused(&["device", "remove", "123"], &["no device"]);
    rig.assert_refused(
        &[
            "node",
            "recover",
            "--config",
            "d/node1/node.toml",
            "--lost",
            "2,3",
            "--accept-data-loss",
        ],
        &["metadata"],
    );
}

#[test]
fn a_filesystem_that_is_made_while_nodes_are_down_gets_voters_that_are_up() {
    let mut rig = Rig::started(&["--nodes", "5", "--size", "32M"]);
    rig.kill_nodes(&[2, 3]);
    rig.wait_for_status("the loss to show", |it| {
        it["nodes"][1]["up"] == false && it["nodes"][2]["up"] == false
    });
    rig.run(&["fs", "create", "coded", "--protection", "2+1"]);
    assert_eq!(rig.status()["filesystems"][1]["voters"], serde_json::json!([1, 4, 5]));
}

#[test]
fn repair_keeps_to_its_rate() {
    let mut rig = Rig::started(&["--size", "64M"]);
    rig.reconfigure(&[1, 2, 3], |_| "repair_rate = \"1MiB\"".into());
    rig.kill_nodes(&[3]);
    // Each is a stripe, and a keeper rests after each second's worth.
    fs::create_dir(rig.path("set")).unwrap();
    (0..24).for_each(|n| fs::write(rig.path(format!("set/{n}")), pattern(n, MIB)).unwrap());
    rig.run(&["cp", "-r", "set", "default:/"]);
    let began = Instant::now();
    rig.restart_nodes(&[3]);
    let repaired = |status: &Value| total(status, "repaired_bytes");
    let status = rig.wait_for_status("repair", |it| repaired(it) >= 18 * MIB as u64);
    assert!(repaired(&status) <= 3 * (began.elapsed().as_secs() + 2) * MIB as u64, "{status}");
}

#[test]
fn copies_go_to_different_racks_and_fsck_tells_out_of_reach_from_lost() {
    let mut rig = Rig::started(&["--nodes", "5", "--size", "64M"]);
    rig.reconfigure(&[1, 2, 3, 4, 5], |node| format!("rack = \"r{}\"", node.min(2)));
    fs::write(rig.path("data"), pattern(1, 20 * MIB)).unwrap();
    for (name, protection) in [("pair", "2x"), ("single", "1x")] {
        rig.run(&["fs", "create", name, "--protection", protection]);
        rig.run(&["cp", "data", &format!("{name}:/data")]);
    }
    let layout = rig.say(&["layout", "pair:/data"]);
    assert!(layout.lines().skip(2).all(|line| line.contains(" 1:")), "{layout}");

    let layout = rig.say(&["layout", "single:/data"]);
    rig.kill_nodes(&[(1..=5).find(|node| layout.contains(&format!(" {node}:"))).unwrap()]);
    let found = rig.output(rig.command(&["fsck", "single"]));
    assert!(found.stdout.starts_with(b"single:/data: unreadable"), "{found:?}");
}
