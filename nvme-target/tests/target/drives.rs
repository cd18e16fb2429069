//! Formatting and opening files.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sluicefs_proto::checksum::crc32c;
use sluicefs_target::{Drive, Error, FormatOptions, MIN_DEVICE_BYTES, Target};
use tempfile::TempDir;

use crate::rig::*;

const FORCE: FormatOptions = FormatOptions { cluster: CLUSTER, create_bytes: None, force: true };

fn new_path() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("device");
    (folder, path)
}

fn writable(path: &Path) -> File {
    File::options().write(true).create(true).truncate(false).open(path).unwrap()
}

/// The message with which `attempt` refuses the file, having changed none of it.
fn refusal(path: &Path, attempt: impl FnOnce() -> Result<Drive, Error>) -> String {
    let before = fs::read(path).unwrap();
    let message = attempt().unwrap_err().to_string();
    assert!(fs::read(path).unwrap() == before, "the file was changed: {message}");
    assert!(message.contains(path.to_str().unwrap()) && !message.contains('\n'), "{message}");
    message
}

fn refusals(path: &Path) -> [String; 2] {
    [
        refusal(path, || Drive::format(path, &creating(MIN_DEVICE_BYTES))),
        refusal(path, || Drive::open(path, CLUSTER)),
    ]
}

#[test]
fn a_device_that_holds_anything_is_named_and_left_untouched_unless_forced() {
    for (offset, mark, name) in [
        (0, &b"XFSB"[..], "XFS"),
        (1080, b"\x53\xef", "ext4"),
        (510, b"\x55\xaaEFI PART", "GPT partition table"),
        (510, b"\x55\xaa", "partition table"),
        (512, b"LABELONE", "LVM"),
        (0, b"a thesis", "other data"),
        (MIN_DEVICE_BYTES / 2 + 12_345, b"only here", "other data"),
        (MIN_DEVICE_BYTES - 1, b"!", "other data"),
    ] {
        let (_folder, path) = new_path();
        writable(&path).set_len(MIN_DEVICE_BYTES).unwrap();
        writable(&path).write_all_at(mark, offset).unwrap();
        for message in refusals(&path) {
            assert!(message.contains(name) && message.contains("--force"), "{message}");
        }
        let id = Drive::format(&path, &FORCE).unwrap().id();
        assert_eq!(Drive::open(&path, CLUSTER).unwrap().id(), id);
    }
}

#[test]
fn a_small_file_of_something_else_is_not_taken_for_a_device() {
    let (_folder, path) = new_path();
    fs::write(&path, "listen = 1").unwrap();
    assert!(refusals(&path).iter().all(|message| message.contains("other data")));
    assert!(refusal(&path, || Drive::format(&path, &FORCE)).contains("at least 16 MiB"));
}

#[test]
fn missing_blank_and_tiny_devices_are_told_apart() {
    let (folder, path) = new_path();
    assert!(matches!(Drive::open(&path, CLUSTER), Err(Error::Missing { .. })));
    assert!(matches!(Drive::format(&path, &FORCE), Err(Error::Missing { .. })));
    assert!(matches!(
        Drive::format(&path, &creating(MIN_DEVICE_BYTES - 1)),
        Err(Error::TooSmall { .. })
    ));
    assert!(!path.exists());
    assert!(matches!(Drive::open(folder.path(), CLUSTER), Err(Error::NotADevice { .. })));
    for size in [0, MIN_DEVICE_BYTES + 1] {
        writable(&path).set_len(size).unwrap();
        assert!(matches!(Drive::open(&path, CLUSTER), Err(Error::Blank { .. })));
        let drive = Drive::format(&path, &creating(2 * MIN_DEVICE_BYTES)).unwrap();
        assert_eq!(drive.usage().capacity_bytes > MIN_DEVICE_BYTES, size == 0);
        fs::remove_file(&path).unwrap();
    }
}

#[test]
fn a_store_that_is_not_ours_to_open_is_left_untouched() {
    let (_folder, path) = new_path();
    let id = file_drive(&path, 20).id();
    assert!(
        refusal(&path, || Drive::format(&path, &creating(20 << 20))).contains("a SluiceFS store")
    );
    assert!(refusal(&path, || Drive::open(&path, CLUSTER + 1)).contains("belongs to cluster"));
    let open = || Drive::open(&path, CLUSTER);

    for size in [19 << 20, 8192] {
        writable(&path).set_len(size).unwrap();
        assert!(refusal(&path, open).contains("was formatted with"));
    }
    writable(&path).set_len(21 << 20).unwrap();
    assert_eq!(open().unwrap().id(), id);

    let mut superblock = fs::read(&path).unwrap()[..4096].to_vec();
    superblock[20] = 2;
    let checksum = crc32c(&superblock[20..]);
    superblock[16..20].copy_from_slice(&checksum.to_le_bytes());
    writable(&path).write_all_at(&superblock, 0).unwrap();
    assert!(refusal(&path, open).contains("store format 2"));

    // Another program has taken the device, and happened to spare the second superblock.
    writable(&path).write_all_at(&data(1, 4096)[..500], 0).unwrap();
    assert!(refusal(&path, open).contains("other data"));
    assert_ne!(Drive::format(&path, &FORCE).unwrap().id(), id);
}

#[test]
fn a_device_in_use_is_refused_even_with_force_but_a_lock_that_is_ending_is_waited_for() {
    let (_folder, path) = new_path();
    let target = Target::start(config(), vec![file_drive(&path, 16)]).unwrap();
    std::thread::scope(|scope| {
        let forced = scope.spawn(|| refusal(&path, || Drive::format(&path, &FORCE)));
        assert!(refusal(&path, || Drive::open(&path, CLUSTER)).contains("another process"));
        assert!(forced.join().unwrap().contains("another process"));

        let waiting = scope.spawn(|| Drive::open(&path, CLUSTER).unwrap());
        Client::node().check_round_trip(address(&target, 0), 1, 10);
        drop(target);
        assert_eq!(waiting.join().unwrap().usage().shards, 1);
    });
}

#[test]
fn a_copy_of_a_device_cannot_be_served_beside_it() {
    let (folder, path) = new_path();
    let (drive, copy) = (file_drive(&path, 16), folder.path().join("copy"));
    fs::copy(&path, &copy).unwrap();
    let refused = Target::start(config(), vec![drive, Drive::open(&copy, CLUSTER).unwrap()]);
    assert!(refused.unwrap_err().to_string().contains("a copy of the other"));
}
