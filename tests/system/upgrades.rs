//! A rolling upgrade. `feature_level` in a node's config makes it act as the older version.

use std::fs;

use serde_json::json;

use crate::rig::{Rig, wait_for};

const OLD: &str = "feature_level = 1";

fn restart(rig: &mut Rig, node: u64, from: &str, to: &str) {
    let file = format!("d/node{node}/node.toml");
    rig.kill_nodes(&[node]);
    fs::write(rig.path(&file), rig.text(&file).replace(from, to)).unwrap();
    rig.restart_nodes(&[node]);
}

#[test]
fn new_features_wait_for_finalize_which_waits_for_every_node() {
    let (mut rig, new) = (Rig::started(&[]), "# upgraded");
    for mount in ["a", "b"] {
        let _ = sluicefs_mount::detach(&rig.path(mount));
    }
    rig.kill_nodes(&[1, 2, 3]);
    for node in 1..=3 {
        fs::remove_dir_all(rig.path(format!("d/node{node}/metadata"))).unwrap();
        rig.configure(&format!("d/node{node}/node.toml"), OLD);
    }
    rig.start_nodes(&[1, 2, 3], &["--bootstrap", "--force"]);
    rig.wait_until_up();
    rig.run(&["fs", "create", "default"]);
    rig.put("file", b"kept");
    let wait_for_nodes = |rig: &Rig, nodes| {
        let status = || rig.json(&["upgrade", "status"]);
        wait_for("the versions", || (status()["waiting_for"] == nodes).then_some(()));
    };

    restart(&mut rig, 1, OLD, new);
    wait_for_nodes(&rig, json!([2, 3]));
    rig.assert_refused(&["upgrade", "finalize"], &["node 2"]);
    restart(&mut rig, 1, new, OLD);
    (1..=3).for_each(|node| restart(&mut rig, node, OLD, new));
    wait_for_nodes(&rig, json!([]));
    let features: [&[&str]; 2] =
        [&["token", "create", "default"], &["quota", "set", "default", "--uid=7", "--files=9"]];
    features.iter().for_each(|feature| rig.assert_refused(feature, &["finalize"]));

    assert_eq!(rig.json(&["upgrade", "finalize"])["feature_level"], 2);
    features.iter().for_each(|feature| drop(rig.run(feature)));
    assert_eq!(rig.get("file"), b"kept");
}
