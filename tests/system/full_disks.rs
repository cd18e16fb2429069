//! The disk under the device files and the metadata fills.

use std::fs::{self, File};
use std::io::{self, Write};

use rustix::mount::MountFlags;

use crate::counts::{nodes, used};
use crate::machine;
use crate::rig::{MIB, Rig, assert_same, pattern, save, wait_for};

/// A cluster whose devices are far larger than the disk that they are on.
fn on_a_small_disk() -> Option<Rig> {
    if !machine::can_mount() || !machine::is_root() {
        return None;
    }
    let mut rig = Rig::new();
    fs::create_dir(rig.path("d")).unwrap();
    rustix::mount::mount("tmpfs", rig.path("d"), "tmpfs", MountFlags::empty(), c"size=1200m")
        .unwrap();
    rig.start(&["--size", "1G"]);
    fs::write(rig.path("a/early"), pattern(1, 9 * MIB)).unwrap();
    Some(rig)
}

fn assert_full(error: &io::Error) {
    assert_eq!(error.raw_os_error(), Some(libc::ENOSPC), "{error}");
}

#[test]
fn a_sparse_device_that_cant_grow_refuses_writes_until_files_are_deleted() {
    let Some(rig) = on_a_small_disk() else { return };
    let data = pattern(2, 16 * MIB);
    let save = |number: usize| save(&rig.path(format!("a/{number}")), &data);
    let (saved, error) = (0..40).find_map(|number| Some((number, save(number).err()?))).unwrap();
    assert_full(&error);
    assert!(saved >= 3);
    for number in 0..saved {
        assert_same(&fs::read(rig.path(format!("b/{number}"))).unwrap(), &data);
    }
    (0..=saved).for_each(|number| fs::remove_file(rig.path(format!("b/{number}"))).unwrap());
    (0..saved - 1).for_each(|number| save(number).unwrap());
    assert_same(&fs::read(rig.path("b/early")).unwrap(), &pattern(1, 9 * MIB));
    assert_eq!(rig.status()["healthy"], true);
}

#[test]
fn full_metadata_disks_refuse_new_files_and_still_record_deletes() {
    let Some(rig) = on_a_small_disk() else { return };
    fs::write(rig.path("a/doomed"), pattern(2, 20 * MIB)).unwrap();
    let mut junk = File::create(rig.path("d/junk")).unwrap();
    let is_full = |status: &serde_json::Value| nodes(status).all(|it| it["metadata_full"] == true);
    // Each node that finds the disk full gives up a reserve, which the others must not see.
    wait_for("the nodes to be full", || {
        while rustix::fs::statvfs(rig.path("d"))
            .is_ok_and(|disk| disk.f_bavail * disk.f_frsize > 16 * MIB as u64)
        {
            junk.write_all(&vec![1; 4 * MIB]).unwrap();
        }
        is_full(&rig.status()).then_some(())
    });
    let mut number = 0;
    assert_full(&wait_for("a refusal", || {
        number += 1;
        fs::create_dir(rig.path(format!("a/{number}"))).err()
    }));
    assert_same(&fs::read(rig.path("b/early")).unwrap(), &pattern(1, 9 * MIB));
    fs::remove_file(rig.path("a/doomed")).unwrap();
    rig.wait_for_status("the space", |it| used(it) < 30 * MIB as u64);

    // Not a byte is left, so the next write to a log fails.
    while junk.write_all(&[1; 4096]).is_ok() {}
    let path = rig.path("a/early");
    let renaming = std::thread::spawn(move || {
        (0..200).try_for_each(|_| {
            fs::rename(&path, path.with_extension("old"))
                .and_then(|()| fs::rename(path.with_extension("old"), &path))
        })
    });
    let has_stopped = |node| rig.text(&format!("d/node{node}/log")).contains("waits for room");
    let began = std::time::Instant::now();
    wait_for("the renames or a stop", || {
        (renaming.is_finished() || (1..=3).any(has_stopped) || began.elapsed().as_secs() > 5)
            .then_some(())
    });
    junk.set_len(0).unwrap();
    renaming.join().unwrap().unwrap();
    wait_for("room", || fs::write(rig.path("a/later"), b"bytes").ok());
    assert_same(&fs::read(rig.path("b/early")).unwrap(), &pattern(1, 9 * MIB));
}
