//! What pjdfstest and fsx leave out: limits, holes, shared copies and read-only mounts.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink};

use rustix::fs::{CWD, FallocateFlags, FileType, Mode, SeekFrom, XattrFlags};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use sluicefs_proto::limits::{MAX_FILE_BYTES, MAX_XATTR_BYTES, MAX_XATTRS};

use crate::rig::{MIB, assert_same, mounted, pattern};

fn errno<T>(result: io::Result<T>) -> Option<Errno> {
    Errno::from_io_error(&result.err()?)
}

#[test]
fn holes_are_found_punched_and_read_as_zeros() {
    let Some(rig) = mounted() else { return };
    let file = File::create(rig.path("a/sparse")).unwrap();
    // More extents than one page of the map has, end to end, in no order.
    (0..300).rev().for_each(|n| file.write_all_at(&[1; 10], 1000 + n * 10).unwrap());
    file.write_all_at(b"tail", 1 << 40).and_then(|()| file.set_len(1 << 41)).unwrap();
    rustix::fs::fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 1005, 2)
        .unwrap();

    let other = File::open(rig.path("b/sparse")).unwrap();
    let (mut runs, mut at) = (Vec::new(), 0);
    while let Ok(start) = rustix::fs::seek(&other, SeekFrom::Data(at)) {
        at = rustix::fs::seek(&other, SeekFrom::Hole(start)).unwrap();
        runs.push(start..at);
    }
    assert_eq!(runs, [1000..1005, 1007..4000, 1 << 40..(1 << 40) + 4]);
    assert_eq!(rustix::fs::seek(&other, SeekFrom::Hole(1 << 41)), Err(Errno::NXIO));
    assert_eq!(other.metadata().unwrap().blocks(), 6);
    let mut found = [9; 4];
    other.read_exact_at(&mut found, 1004).unwrap();
    assert_eq!(found, [1, 0, 0, 1]);
}

#[test]
fn a_range_is_zeroed_xattrs_are_listed_and_a_read_leaves_the_access_time() {
    let Some(rig) = mounted() else { return };
    let (mut file, other) = (File::create(rig.path("a/file")).unwrap(), rig.path("b/file"));
    io::Write::write_all(&mut file, b"abcdef").unwrap();
    rustix::fs::fallocate(&file, FallocateFlags::ZERO_RANGE, 4, 4).unwrap();
    for name in ["user.one", "user.two"] {
        rustix::fs::fsetxattr(&file, name, b"", XattrFlags::empty()).unwrap();
    }
    file.set_times(fs::FileTimes::new().set_accessed(std::time::UNIX_EPOCH)).unwrap();
    drop(file);
    assert_eq!(fs::read(&other).unwrap(), b"abcd\0\0\0\0");
    let mut names = [0; 18];
    assert_eq!(rustix::fs::listxattr(&other, &mut names), Ok(18));
    assert_eq!(&names, b"user.one\0user.two\0");
    assert_eq!([other, rig.path("a/file")].map(|it| it.metadata().unwrap().atime()), [0, 0]);
}

#[test]
fn a_copy_shares_its_sources_stripes_and_outlives_it() {
    let Some(rig) = mounted() else { return };
    let data = pattern(1, 5 * MIB);
    fs::write(rig.path("a/source"), &data).unwrap();
    fs::copy(rig.path("b/source"), rig.path("b/copy")).unwrap();
    let extents =
        |path| rig.say(&["layout", path]).lines().skip(2).map(String::from).collect::<Vec<_>>();
    let shared = extents("a/copy");
    assert_eq!(shared, extents("default:/source"));
    assert!(shared.len() >= 3 && shared[0].matches(':').count() == 3, "{shared:?}");
    fs::write(rig.path("a/source"), "other").unwrap();
    assert_same(&fs::read(rig.path("a/copy")).unwrap(), &data);
    rig.assert_refused(&["layout", "out"], &["out", "not in a SluiceFS mount"]);
    rig.assert_refused(&["layout", "a"], &["a", "directory"]);
}

#[test]
fn direct_io_and_a_mapping_that_outlives_its_descriptor_reach_the_other_mount() {
    let Some(rig) = mounted() else { return };
    let open = |name, flags| {
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .custom_flags(flags)
            .open(rig.path(name))
            .unwrap()
    };
    let mut data = pattern(1, MIB);
    open("a/file", libc::O_DIRECT).write_all_at(&data, 0).unwrap();
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, lies within the file, and is used only until it is unmapped.
    unsafe {
        let start = mmap(std::ptr::null_mut(), MIB, rights, MapFlags::SHARED, open("a/file", 0), 0)
            .unwrap();
        start.cast::<u8>().add(5000).write(!data[5000]);
        munmap(start, MIB).unwrap();
    }
    data[5000] = !data[5000];
    let mut found = vec![0; MIB];
    open("b/file", libc::O_DIRECT).read_exact_at(&mut found, 0).unwrap();
    assert_same(&found, &data);
}

#[test]
fn each_limit_gives_its_errno() {
    let Some(rig) = mounted() else { return };
    let named = |length| File::create(rig.path("a").join(OsStr::from_bytes(&vec![0xff; length])));
    assert_eq!([errno(named(255)), errno(named(256))], [None, Some(Errno::NAMETOOLONG)]);
    assert_eq!(errno(symlink("x".repeat(4095), rig.path("a/link"))), None);
    assert_eq!(fs::read_link(rig.path("b/link")).unwrap().as_os_str().len(), 4095);

    let file = File::create(rig.path("a/file")).unwrap();
    assert_eq!(errno(file.write_all_at(b"xy", MAX_FILE_BYTES - 1)), Some(Errno::FBIG));
    assert_eq!(errno(file.set_len(MAX_FILE_BYTES + 1)), Some(Errno::FBIG));
    let allocate = |mode, length| rustix::fs::fallocate(&file, mode, 0, length).err();
    assert_eq!(allocate(FallocateFlags::empty(), MAX_FILE_BYTES + 1), Some(Errno::FBIG));
    assert_eq!(allocate(FallocateFlags::empty(), 1 << 45), Some(Errno::NOSPC));
    assert_eq!(allocate(FallocateFlags::COLLAPSE_RANGE, 4096), Some(Errno::OPNOTSUPP));

    let set = |name: &str, length| {
        rustix::fs::fsetxattr(&file, name, &vec![7; length], XattrFlags::empty()).err()
    };
    assert_eq!(
        [set("user.a", MAX_XATTR_BYTES), set("user.a", MAX_XATTR_BYTES + 1)],
        [None, Some(Errno::TOOBIG)]
    );
    assert_eq!(set(&format!("user.{}", "n".repeat(251)), 1), Some(Errno::RANGE));
    assert_eq!(set("other.a", 1), Some(Errno::OPNOTSUPP));
    assert_eq!(rustix::fs::getxattr(rig.path("b/file"), "user.a", &mut [0; 10]), Err(Errno::RANGE));
    let fill = |length| (0..).find_map(|n| Some(n).zip(set(&format!("user.{n}"), length)));
    assert_eq!(
        [fill(MAX_XATTR_BYTES), fill(0)],
        [Some((2, Errno::NOSPC)), Some((MAX_XATTRS - 1, Errno::NOSPC))]
    );
}

#[test]
fn a_read_only_mount_refuses_every_kind_of_change() {
    let Some(rig) = mounted() else { return };
    fs::write(rig.path("a/file"), "kept")
        .and_then(|()| fs::create_dir(rig.path("a/folder")))
        .unwrap();
    fs::create_dir(rig.path("r")).unwrap();
    rig.run(&["mount", "default", "r", "--read-only", "--daemon"]);
    let [file, folder, new] = ["r/file", "r/folder", "r/new"].map(|name| rig.path(name));
    let check = || {
        let changes = [
            File::create(&new).map(drop),
            File::create(&file).map(drop),
            File::options().append(true).open(&file).map(drop),
            fs::create_dir(&new),
            fs::remove_dir(&folder),
            fs::remove_file(&file),
            fs::rename(&file, &new),
            fs::hard_link(&file, &new),
            symlink("file", &new),
            fs::set_permissions(&file, fs::Permissions::from_mode(0o600)),
            chown(&file, None, Some(rustix::process::getegid().as_raw())),
            File::open(&file).unwrap().set_modified(std::time::UNIX_EPOCH),
            rustix::fs::mknodat(CWD, &new, FileType::Fifo, Mode::RUSR, 0).map_err(Into::into),
            rustix::fs::setxattr(&file, "user.a", b"", XattrFlags::empty()).map_err(Into::into),
            rustix::fs::removexattr(&file, "user.a").map_err(Into::into),
        ];
        assert_eq!(changes.map(errno), [Some(Errno::ROFS); 15]);
    };
    check();
    // The daemon refuses too, if root tells the kernel not to.
    if rustix::mount::mount_remount(rig.path("r"), rustix::mount::MountFlags::empty(), "").is_ok() {
        check();
    }
    File::open(&file).unwrap().lock_shared().unwrap();
    fs::write(rig.path("a/file"), "changed").unwrap();
    assert_eq!(rig.text("r/file"), "changed");
    sluicefs_mount::detach(&rig.path("r")).unwrap();
}

#[test]
fn a_synchronous_write_is_committed_when_it_returns() {
    let Some(rig) = mounted() else { return };
    for (flags, name) in [(libc::O_SYNC, "one"), (libc::O_DSYNC | libc::O_APPEND, "two")] {
        let file = File::options()
            .write(true)
            .create(true)
            .custom_flags(flags)
            .open(rig.path("a").join(name));
        let file = file.unwrap();
        file.write_all_at(b"bytes", 0).unwrap();
        assert_eq!(fs::read(rig.path("b").join(name)).unwrap(), b"bytes");
    }
}
