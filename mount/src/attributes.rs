//! Attributes, times and open flags, between the kernel's form and the client's.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{FileAttr, FileType, INodeNo, TimeOrNow};
use sluicefs_client::{Inode, NewTime, OpenOptions};
use sluicefs_proto::message::mode;

/// Programs size their buffers by it, so that Python reads a whole image in one call.
const PREFERRED_IO_BYTES: u32 = 1 << 20;
const STAT_BLOCK_BYTES: u64 = 512;
/// The kernel's own open flag for `execve`.
const FMODE_EXEC: i32 = 0x20;

fn kind(inode: &Inode) -> FileType {
    match inode.mode & mode::TYPE {
        mode::DIRECTORY => FileType::Directory,
        mode::SYMLINK => FileType::Symlink,
        mode::FIFO => FileType::NamedPipe,
        mode::SOCKET => FileType::Socket,
        mode::BLOCK_DEVICE => FileType::BlockDevice,
        mode::CHARACTER_DEVICE => FileType::CharDevice,
        _ => FileType::RegularFile,
    }
}

pub fn file_attr(inode: &Inode) -> FileAttr {
    FileAttr {
        ino: INodeNo(inode.id),
        size: inode.size,
        blocks: inode.stored_bytes.div_ceil(STAT_BLOCK_BYTES),
        atime: system_time(inode.atime_ns),
        mtime: system_time(inode.mtime_ns),
        ctime: system_time(inode.ctime_ns),
        crtime: UNIX_EPOCH,
        kind: kind(inode),
        perm: (inode.mode & mode::PERMISSIONS).try_into().expect("twelve bits fit"),
        nlink: inode.links,
        uid: inode.uid,
        gid: inode.gid,
        rdev: inode.device,
        blksize: PREFERRED_IO_BYTES,
        flags: 0,
    }
}

fn system_time(unix_ns: i64) -> SystemTime {
    let distance = Duration::from_nanos(unix_ns.unsigned_abs());
    if unix_ns < 0 { UNIX_EPOCH - distance } else { UNIX_EPOCH + distance }
}

/// A time outside the years 1678 to 2262 becomes the nearest inside, as on other file systems.
pub fn new_time(time: TimeOrNow) -> NewTime {
    let TimeOrNow::SpecificTime(time) = time else { return NewTime { unix_ns: None } };
    let nanoseconds = |distance: Duration| i64::try_from(distance.as_nanos()).unwrap_or(i64::MAX);
    let unix_ns = time
        .duration_since(UNIX_EPOCH)
        .map_or_else(|before| -nanoseconds(before.duration()), nanoseconds);
    NewTime { unix_ns: Some(unix_ns) }
}

pub fn open_options(flags: i32) -> OpenOptions {
    OpenOptions { execute: flags & FMODE_EXEC != 0, ..OpenOptions::of_flags(flags) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_round_trip_on_both_sides_of_1970_and_clamp_far_from_it() {
        let convert = |time| new_time(TimeOrNow::SpecificTime(time)).unix_ns;
        for unix_ns in [-1_500_000_001, 0, 1_600_000_000_123_456_789] {
            assert_eq!(convert(system_time(unix_ns)), Some(unix_ns));
        }
        assert_eq!(convert(UNIX_EPOCH + Duration::from_secs(1 << 40)), Some(i64::MAX));
    }
}
