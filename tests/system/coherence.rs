//! What one mount does, the other sees at once.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::counts::used;
use crate::rig::{MIB, assert_same, mounted, pattern, wait_for};

fn with_mapping(file: &File, length: usize, work: impl FnOnce(&mut [u8])) {
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, lies within the file, and is used only until it is unmapped.
    unsafe {
        let start = mmap(std::ptr::null_mut(), length, rights, MapFlags::SHARED, file, 0).unwrap();
        work(std::slice::from_raw_parts_mut(start.cast(), length));
        munmap(start, length).unwrap();
    }
}

#[test]
fn names_and_attributes_are_never_stale() {
    let Some(rig) = mounted() else { return };
    assert!(!rig.path("b/folder").exists());
    fs::create_dir(rig.path("a/folder")).unwrap();
    fs::write(rig.path("a/folder/file"), "first").unwrap();
    symlink("folder/file", rig.path("a/link")).unwrap();
    assert_eq!(rig.text("b/link"), "first");

    // The same size and time as before, so nothing that the kernel compares has changed.
    let time = UNIX_EPOCH + Duration::new(1_600_000_000, 123_456_789);
    for text in ["again", "third"] {
        fs::write(rig.path("a/folder/file"), text).unwrap();
        File::open(rig.path("a/folder/file")).unwrap().set_modified(time).unwrap();
        assert_eq!(rig.text("b/folder/file"), text);
    }
    fs::set_permissions(rig.path("a/link"), fs::Permissions::from_mode(0o604)).unwrap();
    let seen = fs::metadata(rig.path("b/link")).unwrap();
    assert_eq!((seen.mode(), seen.len(), seen.modified().unwrap()), (0o100_604, 5, time));

    mknodat(CWD, rig.path("a/pipe"), FileType::Fifo, Mode::RUSR, 0).unwrap();
    assert_eq!(fs::metadata(rig.path("b/pipe")).unwrap().mode(), 0o010_400);

    let not_empty = fs::remove_dir(rig.path("b/folder")).unwrap_err();
    assert_eq!(not_empty.kind(), ErrorKind::DirectoryNotEmpty);
    fs::rename(rig.path("a/folder"), rig.path("a/moved")).unwrap();
    assert!(!rig.path("b/link").exists() && rig.path("b/moved/file").exists());
}

#[test]
fn random_writes_and_truncations_from_both_mounts_match_a_model() {
    let Some(rig) = mounted() else { return };
    let (mut rng, mut model) = (fastrand::Rng::with_seed(1), Vec::new());
    fs::write(rig.path("a/file"), "").unwrap();
    for step in 0..60 {
        let path = |rng: &mut fastrand::Rng| rig.path(rng.choice(["a/file", "b/file"]).unwrap());
        let reads = rng.bool();
        let file = File::options().write(true).read(reads).open(path(&mut rng)).unwrap();
        for _ in 0..rng.usize(1..5) {
            let at = rng.usize(..6 * MIB);
            let longest = rng.choice([10, 9000, 3 * MIB]).unwrap();
            let bytes = pattern(step, rng.usize(1..longest));
            let range = at..at + bytes.len();
            if rng.u8(..5) == 0 {
                file.set_len(at as u64).unwrap();
                model.resize(at, 0);
            } else if reads && range.end <= model.len() && rng.bool() {
                with_mapping(&file, model.len(), |map| map[range.clone()].copy_from_slice(&bytes));
                model[range].copy_from_slice(&bytes);
            } else {
                file.write_all_at(&bytes, at as u64).unwrap();
                model.resize(model.len().max(range.end), 0);
                model[range].copy_from_slice(&bytes);
            }
        }
        drop(file);
        assert_same(&fs::read(path(&mut rng)).unwrap(), &model);
    }
}

#[test]
fn neighbouring_bytes_and_appends_from_both_mounts_are_all_kept() {
    let Some(rig) = mounted() else { return };
    let paths = [("a", 0), ("b", 1)].map(|(mount, side)| (rig.path(mount), side));
    std::thread::scope(|scope| {
        for (mount, side) in &paths {
            scope.spawn(move || {
                let open = |options: &mut fs::OpenOptions, name| {
                    options.create(true).open(mount.join(name)).unwrap()
                };
                let shared = open(File::options().read(true).write(true), "shared");
                for turn in 0..100_u8 {
                    shared.write_all_at(&[turn], u64::from(turn) * 2 + side).unwrap();
                    let line = format!("{side} {turn}\n");
                    open(File::options().append(true), "log").write_all(line.as_bytes()).unwrap();
                }
            });
        }
    });
    let pairs: Vec<u8> = (0..100).flat_map(|turn| [turn; 2]).collect();
    assert_eq!(fs::read(rig.path("a/shared")).unwrap(), pairs);
    let log = rig.text("b/log");
    for side in ["0 ", "1 "] {
        let turns = log.lines().filter_map(|line| line.strip_prefix(side)?.parse::<u8>().ok());
        assert!(turns.eq(0..100), "{log}");
    }
}

#[test]
fn a_handle_that_writes_past_the_other_mounts_bytes_comes_to_read_them() {
    let Some(rig) = mounted() else { return };
    let open = |name| {
        File::options().read(true).write(true).create(true).truncate(false).open(rig.path(name))
    };
    let (a, b) = (open("a/file").unwrap(), open("b/file").unwrap());
    let mut found = [0; 9];
    for (file, at, bytes) in [(&a, 0, b"AAA"), (&b, 3, b"BBB"), (&a, 6, b"CCC")] {
        file.write_all_at(bytes, at).and_then(|()| file.sync_all()).unwrap();
        a.read_exact_at(&mut found[..3], 0).unwrap();
    }
    wait_for("the gap to fill", || {
        a.read_exact_at(&mut found, 0).unwrap();
        (found == *b"AAABBBCCC").then_some(())
    });
}

#[test]
fn a_reader_that_follows_a_log_beside_its_appenders_gets_exactly_the_log() {
    let Some(rig) = mounted() else { return };
    fs::write(rig.path("a/log"), "").unwrap();
    let (mut reader, mut followed) = (File::open(rig.path("a/log")).unwrap(), Vec::new());
    std::thread::scope(|scope| {
        let appenders = ["a", "b"].map(|mount| {
            let mut log = File::options().append(true).open(rig.path(mount).join("log")).unwrap();
            scope.spawn(move || {
                for turn in 0..200 {
                    log.write_all(format!("{mount} {turn}\n").as_bytes()).unwrap();
                    if turn % 3 == 0 {
                        log.sync_all().unwrap();
                    }
                }
            })
        });
        while !appenders.iter().all(|appender| appender.is_finished()) {
            reader.read_to_end(&mut followed).unwrap();
        }
    });
    reader.read_to_end(&mut followed).unwrap();
    assert_eq!(String::from_utf8(followed).unwrap(), rig.text("b/log"));
}

#[test]
fn an_open_file_outlives_its_name_on_the_other_mount() {
    let Some(rig) = mounted() else { return };
    let data = pattern(1, 3 * MIB);
    fs::write(rig.path("a/held"), &data).unwrap();
    let held = File::open(rig.path("b/held")).unwrap();
    fs::remove_file(rig.path("a/held")).unwrap();
    fs::create_dir(rig.path("a/folder")).unwrap();
    let folder = File::open(rig.path("b/folder")).unwrap();
    fs::remove_dir(rig.path("a/folder")).unwrap();

    // Once a file that was deleted later has been freed, the held one has had its chance to be.
    fs::write(rig.path("a/later"), pattern(2, 16 * MIB)).unwrap();
    rig.wait_for_status("it to be counted", |it| used(it) > 48 << 20);
    fs::remove_file(rig.path("a/later")).unwrap();
    rig.wait_for_status("it to be freed", |it| used(it) < 48 << 20);

    let mut found = vec![0; data.len()];
    held.read_exact_at(&mut found, 0).unwrap();
    assert_same(&found, &data);
    assert_eq!(folder.metadata().unwrap().nlink(), 0);
    drop(held);
    rig.wait_for_status("the held file to be freed", |it| used(it) == 0);
}

#[test]
fn a_listing_misses_nothing_while_the_other_mount_deletes_what_it_has_given() {
    let Some(rig) = mounted() else { return };
    let names: BTreeSet<String> = (0..400).map(|number| format!("{number:0>200}")).collect();
    names.iter().for_each(|name| drop(File::create(rig.path("a").join(name)).unwrap()));
    let mut listed = BTreeSet::new();
    for entry in fs::read_dir(rig.path("b")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        fs::remove_file(rig.path("a").join(&name)).unwrap();
        assert!(listed.insert(name));
    }
    assert_eq!(listed, names);
}
