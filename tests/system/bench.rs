//! `sluicefs bench fabric`. No test here asserts a speed, but for that of a link that it throttles.

use serde_json::Value;

use crate::counts::used;
use crate::machine;
use crate::rig::{BINARY, MIB, Rig, assert_same, pattern};
use crate::volumes::{self, HOST};

const BRIEFLY: [&str; 5] = ["bench", "fabric", "--json", "--duration", "30ms"];

/// Each row as "from > to, operation", with a star if it is on a device.
fn rows(rig: &Rig, flags: &[&str]) -> Vec<String> {
    let report: Value = serde_json::from_slice(&rig.run(&[&BRIEFLY, flags].concat())).unwrap();
    let describe = |row: &Value| {
        let number = |value: &Value| value.as_f64().unwrap();
        let latencies = ["p50", "p99", "p999", "max"].map(|name| number(&row["latency_us"][name]));
        assert!(number(&row["iops"]) > 0.0 && latencies[0] > 0.0 && latencies.is_sorted(), "{row}");
        let [from, to, operation] =
            ["from", "to", "operation"].map(|key| row[key].as_str().unwrap());
        format!("{from} > {to}{}, {operation}", if row["device"].is_null() { "" } else { "*" })
    };
    report["rows"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn a_survey_covers_every_link_and_drive_and_leaves_the_data_as_it_was() {
    let rig = Rig::started(&["--nodes", "2", "--size", "64M"]);
    let (address, nqn) = volumes::create(&rig, "disk", &[]);
    let (mut host, data) = (volumes::connect(address, &nqn).unwrap(), pattern(1, 8 * MIB));
    host.write(0, &data).unwrap();
    rig.put("file", &data);
    let before = rig.used_bytes();
    assert!(before > 24 << 20, "{before}");

    let found = rows(&rig, &["--block-size", "64K", "--depth", "4", "--devices", "8M"]);
    let of_node = |node, other| {
        [
            format!("client > node {node}, read"),
            format!("client > node {node}, write"),
            format!("node {other} > node {node}, read"),
            format!("client > node {node}*, read"),
            format!("client > node {node}*, write"),
            format!("node {node} > node {node}*, read"),
            format!("node {node} > node {node}*, write"),
        ]
    };
    assert_eq!(found, [of_node(1, 2), of_node(2, 1)].concat());
    assert_same(&rig.get("file"), &data);
    assert_same(&volumes::contents(&mut volumes::connect(address, &nqn).unwrap()), &data);

    for (flags, words) in [
        (&["--block-size", "5000"][..], &["5000", "multiple of 4096"][..]),
        (&["--node", "7"], &["node 7"]),
    ] {
        rig.assert_refused(&[&BRIEFLY, flags].concat(), words);
    }
    let flags = ["--block-size", "64K", "--depth", "1", "--devices"];
    assert_eq!(rows(&rig, &[&flags[..], &["512K"]].concat()).len(), 14);
    let output = rig.output(rig.command(&[&BRIEFLY[..], &flags, &["1G"]].concat()));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let is_full = |row: &Value| row["error"].as_str().is_some_and(|error| error.contains("full"));
    let failed: Vec<bool> = report["rows"].as_array().unwrap().iter().map(is_full).collect();
    assert_eq!((output.status.code(), failed), (Some(1), [false, false, false, true].repeat(2)));
    rig.wait_for_status("the scratch space to be free", |it| used(it) == before);
}

#[test]
fn another_target_is_written_to_only_when_told() {
    let mut rig = Rig::new();
    let flags = ["--memory", "32M", "--volume", "disk=8M", "--allow-host", HOST];
    let (address, nqn) = volumes::start_target(&mut rig, &flags);
    let target = ["--target", &address.to_string(), "--nqn", &nqn, "--host-nqn", HOST];
    let is_blank =
        || volumes::contents(&mut volumes::connect(address, &nqn).unwrap()) == [0; MIB].repeat(8);
    assert_eq!(rows(&rig, &target), vec![format!("client > {address}, read"); 3]);
    assert!(is_blank());
    assert_eq!(rows(&rig, &[&target[..], &["--overwrite"]].concat()).len(), 6);
    assert!(!is_blank());
    rig.assert_refused(
        &[&BRIEFLY[..], &target[..4]].concat(),
        &[&address.to_string(), "invalid host"],
    );
    rig.assert_refused(
        &[&BRIEFLY[..], &target[..3], &[&nqn[..nqn.len() - 1]]].concat(),
        &["no subsystem with that NQN"],
    );
}

#[test]
fn with_no_cluster_a_ram_volume_is_shown_beside_a_bare_socket() {
    let found = rows(&Rig::new(), &["--loopback", "--block-size", "4K", "--depth", "2"]);
    assert_eq!(found, ["client > bare socket, read", "client > RAM volume, read"]);
}

#[test]
fn a_throttled_link_is_named() {
    if !(machine::is_root()
        && machine::can_run(&[
            "unshare", "--net", "tc", "qdisc", "add", "dev", "lo", "root", "htb",
        ]))
    {
        return;
    }
    let rig = Rig::new();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/throttled.sh");
    let mut isolated = rig.program("unshare", &["--net", "--mount", "bash", script]);
    isolated.env("SLUICEFS", BINARY);
    let output = rig.output(isolated);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let worst = report["slow"].as_array().unwrap().iter().filter(|it| it["at"] == "node 2");
    let texts: Vec<&str> = worst.map(|finding| finding["text"].as_str().unwrap()).collect();
    assert!(texts.iter().any(|text| text.starts_with("node 2's link sends")), "{report}");
}
