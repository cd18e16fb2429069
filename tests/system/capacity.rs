//! Space comes back, and running out of it harms nothing.

use std::fs::{self, File};
use std::io::{self, Write};

use rustix::process::Signal;

use crate::machine;
use crate::rig::{MIB, Rig, assert_same, mounted, pattern, proc_field, save, wait_for};
use crate::takeover::replace_server;

fn wait_until_empty(rig: &Rig) {
    wait_for("the devices to empty", || (rig.status()["used_bytes"] == 0).then_some(()));
}

#[test]
fn three_times_the_raw_capacity_can_be_written_and_deleted() {
    if !machine::can_mount() {
        return;
    }
    let rig = Rig::started(&["--size", "64M"]);
    for round in 0..3 * 3 * 64 / 16 {
        let data = pattern(round, 16 * MIB);
        save(&rig.path("a/draft"), &data).unwrap();
        fs::rename(rig.path("a/draft"), rig.path("a/latest")).unwrap();
        assert_same(&fs::read(rig.path("b/latest")).unwrap(), &data);
    }
    fs::remove_file(rig.path("b/latest")).unwrap();
    wait_until_empty(&rig);
}

#[test]
fn a_full_cluster_says_so_publishes_nothing_and_recovers_by_deleting() {
    if !machine::can_mount() {
        return;
    }
    let rig = Rig::started(&["--size", "64M"]);
    let (old, new) = (pattern(1, 40 * MIB), pattern(2, 40 * MIB));
    save(&rig.path("a/latest"), &old).unwrap();

    let full = save(&rig.path("a/draft"), &new).unwrap_err();
    assert_eq!(full.raw_os_error(), Some(libc::ENOSPC));
    assert!(fs::rename(rig.path("a/draft"), rig.path("a/latest")).is_err());
    assert_same(&fs::read(rig.path("b/latest")).unwrap(), &old);

    ["b/draft", "b/latest"].into_iter().for_each(|name| fs::remove_file(rig.path(name)).unwrap());
    save(&rig.path("a/again"), &new).unwrap();
    assert_same(&fs::read(rig.path("b/again")).unwrap(), &new);
    fs::remove_file(rig.path("a/again")).unwrap();
    wait_until_empty(&rig);
}

#[test]
fn a_mount_streams_many_times_its_memory() {
    let Some(rig) = mounted() else { return };
    rig.configure("d/client.toml", "memory = \"32MiB\"");
    replace_server(&rig, Signal::USR2);
    let (mut file, block) = (File::create(rig.path("a/large")).unwrap(), pattern(1, 8 * MIB));
    (0..64).for_each(|_| file.write_all(&block).unwrap());
    drop(file);
    let mut file = File::open(rig.path("a/large")).unwrap();
    assert_eq!(io::copy(&mut file, &mut io::sink()).unwrap(), 512 * MIB as u64);
    let peak = proc_field(&format!("/proc/{}/status", rig.mount_pid("a")), "VmHWM");
    assert!(peak.trim_end_matches(" kB").parse::<usize>().unwrap() < 128 << 10, "{peak}");
}
