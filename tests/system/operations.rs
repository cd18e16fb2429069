//! The commands of `docs/operations.md`, as they stand there.

use std::collections::BTreeSet;
use std::fs;

use crate::machine;
use crate::rig::{BINARY, MIB, Rig, Running, pattern};

const PAGE: &str = include_str!("../../docs/operations.md");
const BEFORE: &str = "sluicefs cp data default:/data\n";
const AFTER: &str = "sluicefs cat default:/data | cmp - data\nsluicefs fsck default\n";

/// Each heading that has commands under it, with those.
fn sections() -> Vec<(&'static str, String)> {
    let commands = |text: &str| {
        text.split("```sh\n").skip(1).map(|block| block.split_once("```").unwrap().0).collect()
    };
    let all =
        PAGE.split("\n## ").skip(1).map(|text| (text.lines().next().unwrap(), commands(text)));
    all.filter(|(_, commands): &(_, String)| !commands.is_empty()).collect()
}

/// Runs them on the cluster that the page begins with, in namespaces whose end ends all that they started.
fn rehearse(heading: &str) {
    if !machine::can_mount() || !machine::is_root() {
        return;
    }
    let (_, commands) = sections().into_iter().find(|(found, _)| *found == heading).unwrap();
    let rig = Rig::new();
    fs::write(rig.path("data"), pattern(1, 21 * MIB)).unwrap();
    fs::write(rig.path("script"), [BEFORE, &commands, AFTER].concat()).unwrap();
    let dev = r#"ip link set lo up && exec "$0" dev --dir c --nodes 4 --size 1GiB -- timeout 150 bash -eux script"#;
    let mut command = rig.program(
        "unshare",
        &["--net", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", dev, BINARY],
    );
    let log = fs::File::create(rig.path("log")).unwrap();
    let status = Running(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap())
        .0
        .wait()
        .unwrap();
    assert!(status.success(), "{}", rig.text("log"));
}

macro_rules! rehearsals {
    ($($test:ident: $heading:literal,)*) => {
        $(#[test]
        fn $test() {
            rehearse($heading);
        })*

        #[test]
        fn every_section_with_commands_is_rehearsed() {
            let headings: BTreeSet<_> = sections().into_iter().map(|(heading, _)| heading).collect();
            assert_eq!(headings, [$($heading),*].into());
        }
    };
}

rehearsals! {
    planned_outage: "Restart a node, or take it down for a while",
    adding_and_removing_nodes: "Add, drain and remove nodes",
    lost_node: "Replace a node that is gone or was wiped",
    adding_and_removing_drives: "Add, drain and remove devices",
    dead_drive: "Replace a dead drive",
    damage: "Check for damage",
    mounts: "Upgrade a mount",
    lost_quorum: "Recover from a lost quorum",
}
