//! `sluicefs bench PLACE`. No test here asserts a speed.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::rig::{Rig, Running, mounted, signal, wait_for};

const SMALL: [&str; 8] =
    ["--jobs", "3", "--size", "12MiB", "--files", "100", "--sample-size", "64KiB"];

fn assert_did(report: &Value, hosts: u64) {
    let (large, loose) = (12 << 20, 100 << 16);
    let expected = [
        ("checkpoint save", 3, large),
        ("checkpoint load", 3, large),
        ("shards stream", 12, large),
        ("shards sample", 24, 24 << 16),
        ("loose write", 100, loose),
        ("loose first epoch", 100, loose),
        ("loose second epoch", 100, loose),
        ("metadata create", 100, 0),
        ("metadata walk", 100, 0),
        ("metadata delete", 100, 0),
    ];
    let rows = report["rows"].as_array().unwrap().iter().map(|row| {
        assert!(row["items_per_second"].as_f64().unwrap() > 0.0);
        let [items, bytes] = ["items", "bytes"].map(|key| row[key].as_u64().unwrap() / hosts);
        (row["step"].as_str().unwrap(), items, bytes)
    });
    assert_eq!(Vec::from_iter(rows), expected);
}

#[test]
fn a_plain_folder_is_measured_and_left_as_it_was_even_after_an_interrupt() {
    let rig = Rig::new();
    fs::create_dir(rig.path("plain")).unwrap();
    assert_did(&rig.json(&[&["bench", "plain"], &SMALL[..]].concat()), 1);
    let said = rig.say(&[&["bench", "plain", "--only", "Checkpoint"], &SMALL[..]].concat());
    assert!(
        said.contains("saving a checkpoint of 100 GB takes") && !said.contains("loose"),
        "{said}"
    );
    rig.assert_refused(&["bench", "missing"], &["missing", "No such file"]);
    rig.assert_refused(&["bench", "plain", "--only", "all"], &["checkpoint, shards"]);

    let endless = ["bench", "plain", "--only", "metadata", "--files", "3000000"];
    let mut bench = Running(rig.command(&endless).spawn().unwrap());
    let entries = || fs::read_dir(rig.path("plain")).unwrap().count();
    wait_for("its folder", || (entries() == 1).then_some(()));
    signal(bench.0.id(), Signal::INT);
    assert_eq!((bench.wait().code(), entries()), (Some(1), 0));
}

#[test]
fn a_mount_and_the_library_read_each_others_files_in_one_run() {
    let Some(rig) = mounted() else { return };
    let fleet =
        |place, folder| [&["bench", place, "--fleet", folder, "--hosts", "2"], &SMALL[..]].concat();
    let other = |arguments: &[&str]| {
        Running(rig.command(arguments).stdout(std::process::Stdio::null()).spawn().unwrap())
    };
    let mut library = other(&fleet("default:/", "first"));
    assert_did(&rig.json(&fleet("a", "first")), 2);
    assert!(library.wait().success());

    let mut lost = other(&fleet("default:/missing", "second"));
    rig.assert_refused(&fleet("a", "second"), &["another host has failed", "missing"]);
    assert!(!lost.wait().success());
    assert_eq!(fs::read_dir(rig.path("b")).unwrap().count(), 0);
}

#[test]
fn a_run_that_would_not_fit_is_refused_before_it_writes() {
    let Some(rig) = mounted() else { return };
    rig.assert_refused(&["bench", "a", "--size", "1TiB"], &["free", "would write 2.0 TiB"]);
    fs::create_dir(rig.path("a/team")).unwrap();
    rig.run(&["quota", "set", "default:/team", "--size", "20MiB"]);
    let bench = [&["bench", "default:/team"], &SMALL[..]].concat();
    rig.assert_refused(&bench, &["has 20.0 MiB free", "would write 30.2 MiB"]);
    rig.run(&[&bench[..], &["--only", "checkpoint"]].concat());
}
