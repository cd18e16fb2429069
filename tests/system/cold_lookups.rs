//! Lookups whose rows the leader must read from its disk.

use std::fs::{self, File};

use rustix::fs::Advice;
use rustix::process::Signal;

use crate::machine;
use crate::rig::{Rig, mounted, proc_field};

const FOLDERS: usize = 1500;
const READERS: usize = 8;

/// What the nodes' prefetching threads have read from files.
fn prefetched_bytes(rig: &Rig) -> u64 {
    let tasks = |node| fs::read_dir(format!("/proc/{}/task", rig.node_pid(node))).unwrap();
    let is_prefetch = |task: &String| {
        fs::read_to_string(format!("{task}/comm")).is_ok_and(|name| name == "prefetch\n")
    };
    let bytes = |task| proc_field(&format!("{task}/io"), "rchar");
    let tasks = (1..=3).flat_map(tasks).map(|task| task.unwrap().path().display().to_string());
    tasks.filter(is_prefetch).map(|task| bytes(task).parse::<u64>().unwrap()).sum()
}

#[test]
fn they_are_prefetched_from_old_rows_and_answered_from_the_newest() {
    let Some(mut rig) = machine::counts_disk_reads().then(mounted).flatten() else { return };
    let name = |mount, folder| format!("{mount}/{}/{folder}/{}", folder % 30, "n".repeat(200));
    for folder in 0..FOLDERS {
        let path = rig.path(name("a", folder));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        File::create(path).unwrap();
    }
    // A node that is stopped puts all its rows in its state file.
    rig.stop_with(Signal::TERM);
    for node in 1..=3 {
        // Else the group's thread might always be first to a page, and leave it in this cache.
        rig.configure(&format!("d/node{node}/node.toml"), "metadata_cache = \"16KiB\"");
    }
    rig.start(&[]);

    let is_removed = |folder: usize| folder.is_multiple_of(300);
    for folder in (0..FOLDERS).filter(|&folder| is_removed(folder)) {
        fs::remove_file(rig.path(name("a", folder))).unwrap();
    }
    for node in 1..=3 {
        let state = File::open(rig.path(format!("d/node{node}/metadata/state/1.redb"))).unwrap();
        rustix::fs::fadvise(&state, 0, None, Advice::DontNeed).unwrap();
    }
    let top = rig.path("");
    let mut folders = Vec::from_iter(0..FOLDERS);
    fastrand::Rng::with_seed(1).shuffle(&mut folders);
    std::thread::scope(|scope| {
        for share in folders.chunks(FOLDERS / READERS) {
            let exists = |&folder: &usize| fs::exists(top.join(name("b", folder))).unwrap();
            scope.spawn(move || {
                share.iter().for_each(|it| assert_eq!(exists(it), !is_removed(*it)))
            });
        }
    });
    let bytes = prefetched_bytes(&rig);
    assert!(bytes >= 64 * 4096, "{bytes} bytes were prefetched");
}
