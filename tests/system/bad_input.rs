//! A mistake gets one line that names it, and harms nothing.

use std::fs;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::process::Signal;

use crate::rig::{MIB, Rig, assert_same, pattern};

#[test]
fn a_wrong_flag_is_named_and_nothing_is_written() {
    let rig = Rig::new();
    for (arguments, words) in [
        (&["dev", "--nodse", "3"][..], &["--nodse", "--nodes"][..]),
        (&["dev", "--nodes", "0"], &["--nodes", "1..=32"]),
        (&["dev", "--size", "lots"], &["--size", "lots", "8G"]),
        (&["dev", "--size", "1M"], &["1MiB", "16MiB"]),
        (&["dev", "--protection", "9x"], &["9x", "3x"]),
        (&["dev", "--nodes", "2", "--protection", "3x"], &["3x", "--nodes"]),
        (&["staus"], &["staus", "status"]),
        (&["mount", "default"], &["<PATH>"]),
        (&["status", "--config", "no\nwhere"], &[r"no\nwhere", "No such file"]),
        (&["ls", "/tmp"], &["FILESYSTEM:/path"]),
    ] {
        rig.assert_refused(arguments, words);
    }
    assert!(!rig.path("sluicefs-dev").exists());
}

#[test]
fn a_running_cluster_refuses_what_makes_no_sense_and_goes_on() {
    let rig = Rig::started(&[]);
    rig.put("file", b"bytes");
    for (arguments, words) in [
        (&["fs", "create", "default"][..], &["default", "exists"][..]),
        (&["fs", "create", "a/b"], &["a/b", "letters"]),
        (&["cat", "nowhere:/file"], &["nowhere", "fs list"]),
        (&["cat", "default:/missing"], &["default:/missing", "No such file"]),
        (&["cat", "default:/"], &["default:/", "directory"]),
        (&["cp", "missing", "default:/"], &["missing", "No such file"]),
        (&["cp", "default:/file", "default:/no/folder"], &["default:/no/folder", "not exist"]),
        (&["cp", "d/node1/pid", "d/node2/pid", "default:/"], &["two sources", "pid"]),
        (&["dev", "--dir", "d"], &["dev.pid", "still running"]),
        (&["node", "--config", "d/node1/node.toml"], &["pid", "still running"]),
    ] {
        rig.assert_refused(arguments, words);
    }
    assert_eq!(rig.get("file"), b"bytes");
}

#[test]
fn a_config_works_as_windows_saves_it_and_a_fault_in_it_is_named() {
    let rig = Rig::started(&[]);
    let config = rig.text("d/client.toml");
    let list = |text: String| {
        fs::write(rig.path("typed.toml"), text).unwrap();
        ["fs", "list", "--config", "typed.toml"]
    };
    let windows = format!("\u{feff}{config}memory = \"1 gb\"\n").replace('\n', "\r\n");
    assert!(rig.say(&list(windows)).contains("default"));

    let wrong_token = config.replace("token = \"", "token = \"0");
    rig.assert_refused(&list(wrong_token), &["refused the token"]);
    rig.assert_refused(&list(config.replace("token =", "tokn =")), &["typed.toml:2", "`token`"]);
    rig.assert_refused(&list(config.replacen("127.0.0.1:", "", 1)), &["`nodes`", "HOST:PORT"]);
}

#[test]
fn another_clusters_certificates_are_refused_by_either_end() {
    let rig = Rig::started(&["--size", "32M"]);
    rig.run(&["dev", "--dir", "other", "--nodes", "1", "--size", "32M", "--", "true"]);
    // Only a node's certificate lets `node add` in.
    let add = ["node", "add", "new", "--control", "127.0.0.1:1", "--fabric", "127.0.0.1:2"];
    let add = [&add[..], &["--config", "d/node1/node.toml"]].concat();
    for files in [&["ca.pem"][..], &["node.pem", "node.key"]] {
        let path = |cluster, file| rig.path(format!("{cluster}/node1/{file}"));
        let exchange = |file| {
            renameat_with(CWD, path("d", file), CWD, path("other", file), RenameFlags::EXCHANGE)
                .unwrap()
        };
        files.iter().for_each(exchange);
        rig.assert_refused(&add, &["no answer"]);
        files.iter().for_each(exchange);
    }
    rig.run(&add);
}

#[test]
fn a_cluster_that_is_down_or_differs_from_the_flags_is_reported() {
    let mut rig = Rig::started(&["--size", "1G"]);
    rig.stop_with(Signal::TERM);
    rig.assert_refused(&["status"], &["no answer", "nodes are running"]);
    rig.assert_refused(&["dev", "--dir", "d", "--nodes", "4"], &["3 nodes", "--nodes"]);
    rig.assert_refused(&["dev", "--dir", "d", "--size", "2G"], &["1GiB", "--size"]);
    rig.assert_refused(&["dev", "--dir", "d", "--protection", "1x"], &["3x", "--protection"]);
}

#[test]
fn a_device_that_is_someone_elses_is_refused_untouched() {
    let mut rig = Rig::started(&["--size", "32M"]);
    rig.kill_nodes(&[3]);
    let (config, foreign) = (rig.text("d/node3/node.toml"), pattern(1, 32 * MIB));
    fs::write(rig.path("d/node3/foreign"), &foreign).unwrap();
    let node = |text: String, flags: &[&'static str]| {
        fs::write(rig.path("d/node3/other.toml"), text).unwrap();
        [&["node", "--config", "d/node3/other.toml"], flags].concat()
    };
    let on = |device| config.replace("device0", device);
    let new_on = |device| on(device).replace("\"metadata\"", "\"new\"");

    rig.assert_refused(&node(on("foreign"), &[]), &["foreign", "holds"]);
    rig.assert_refused(&node(new_on("foreign"), &["--bootstrap"]), &["foreign", "--force"]);
    assert_same(&fs::read(rig.path("d/node3/foreign")).unwrap(), &foreign);

    let taken = "../node1/device0";
    rig.assert_refused(&node(on(taken), &[]), &[taken, "another process"]);
    rig.assert_refused(
        &node(new_on(taken), &["--bootstrap", "--force"]),
        &[taken, "another process"],
    );
    rig.assert_refused(&node(config.clone(), &["--bootstrap", "--force"]), &["already holds"]);
    rig.assert_refused(&node(new_on("device0"), &[]), &["holds no metadata"]);

    rig.restart_nodes(&[3]);
    assert_eq!(rig.status()["healthy"], true);
}
