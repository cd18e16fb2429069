//! What a device holds, found out by reading only.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::SeekFrom;
use sluicefs_fabric::BufferPool;

use crate::device::{self, BLOCK_BYTES, Device, Io, IoKind, Span};
use crate::store::has_magic;

/// How much is read at once, and so how much of each end is always looked at.
const SAMPLE_BYTES: u64 = 1 << 20;

/// How many more samples are spread over the rest.
const SAMPLES: u64 = 64;

/// The offset and bytes by which each format marks a device.
const SIGNATURES: &[(usize, &[u8], &str)] = &[
    (0, b"XFSB", "an XFS file system"),
    (0, b"LUKS\xba\xbe", "a LUKS volume"),
    (0, b"bluestore block device", "a Ceph OSD"),
    (3, b"NTFS    ", "an NTFS file system"),
    (0, b"LABELONE", "an LVM physical volume"),
    (512, b"LABELONE", "an LVM physical volume"),
    (1024, b"LABELONE", "an LVM physical volume"),
    (1536, b"LABELONE", "an LVM physical volume"),
    (0, b"\xfc\x4e\x2b\xa9", "a member of a RAID array"),
    (4096, b"\xfc\x4e\x2b\xa9", "a member of a RAID array"),
    (512, b"EFI PART", "a GPT partition table"),
    (4096, b"EFI PART", "a GPT partition table"),
    (4086, b"SWAPSPACE2", "swap space"),
    (0x10040, b"_BHRfS_M", "a Btrfs file system"),
    (1080, b"\x53\xef", "an ext4 (or ext2 or ext3) file system"),
    (510, b"\x55\xaa", "a partition table or a FAT file system"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contents {
    Blank,
    /// It starts as a store does.
    Store,
    /// A format that is known by its signature.
    Foreign(&'static str),
    Unknown,
}

impl Contents {
    /// Samples skip a sparse file's holes.
    pub fn of_file(file: &File, size_bytes: u64) -> io::Result<Self> {
        let next_data = |offset| match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Ok(data) => data,
            Err(rustix::io::Errno::NXIO) => size_bytes,
            // It can't tell where its holes are.
            Err(_) => offset,
        };
        Self::of(size_bytes, |bytes, offset| file.read_exact_at(bytes, offset), next_data)
    }

    pub fn of_device(device: &dyn Device) -> io::Result<Self> {
        let (mut queue, pool) = (device.queue()?, BufferPool::new(4 << 20));
        let read = |bytes: &mut [u8], offset: u64| {
            let (device_block, blocks) = (offset / BLOCK_BYTES as u64, bytes.len() / BLOCK_BYTES);
            let spans = [Span { device_block, buffer_block: 0, blocks }].into_iter().collect();
            let io = Io::transfer(0, IoKind::Read, pool.take(bytes.len()), spans);
            let (io, result) = device::run(&mut *queue, io);
            result.map(|()| bytes.copy_from_slice(io.buffer.as_deref().unwrap_or_default()))
        };
        match device.blocks() * BLOCK_BYTES as u64 {
            0 => Ok(Self::Blank),
            size_bytes => Self::of(size_bytes, read, |at| at.next_multiple_of(BLOCK_BYTES as u64)),
        }
    }

    /// Reads both ends, and samples between them at the places that `next_data` moves on to.
    fn of(
        size_bytes: u64,
        mut read: impl FnMut(&mut [u8], u64) -> io::Result<()>,
        next_data: impl Fn(u64) -> u64,
    ) -> io::Result<Self> {
        let mut sample = |offset: u64| {
            let length = (size_bytes - offset).min(SAMPLE_BYTES);
            let mut bytes = vec![0; usize::try_from(length).expect("a sample is small")];
            read(&mut bytes, offset).map(|()| bytes)
        };
        let is_blank = |bytes: &[u8]| bytes.iter().fold(0, |bits, byte| bits | byte) == 0;

        let head = sample(0)?;
        let marked =
            |&&(at, mark, _): &&(usize, &[u8], _)| head.get(at..at + mark.len()) == Some(mark);
        // A partition table may leave the first bytes as they were, so signatures come first.
        if let Some(&(_, _, name)) = SIGNATURES.iter().find(marked) {
            return Ok(Self::Foreign(name));
        }
        if has_magic(&head) {
            return Ok(Self::Store);
        }
        if !is_blank(&head) || !is_blank(&sample(size_bytes.saturating_sub(SAMPLE_BYTES))?) {
            return Ok(Self::Unknown);
        }
        let mut offset = SAMPLE_BYTES;
        while offset < size_bytes {
            let data = next_data(offset);
            if data >= size_bytes {
                break;
            }
            if !is_blank(&sample(data)?) {
                return Ok(Self::Unknown);
            }
            offset = data + SAMPLE_BYTES.max(size_bytes / SAMPLES);
        }
        Ok(Self::Blank)
    }

    /// What to call it, unless it is nothing.
    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::Blank => None,
            Self::Store => Some("a SluiceFS store"),
            Self::Foreign(name) => Some(name),
            Self::Unknown => Some("other data"),
        }
    }
}
