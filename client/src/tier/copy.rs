//! The file that holds some of a stripe's pages: a table with a checksum for each, and then the pages.
//!
//! Each shard starts at a new page, so that what one get brings is whole pages. A checksum covers the
//! page's stripe and place too, and zero stands for a page that is not here.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime};

use rustix::fs::{Advice, OFlags, Timespec, Timestamps, UTIME_NOW};
use sluicefs_fabric::Buffer;
use sluicefs_proto::checksum::{self, CHECKSUM_BYTES, block_checksums, crc32c, crc64};

use super::folder::{Folder, go_direct, unless_missing};
use crate::stripe::{PAGE_BYTES, Span};

/// A copy's time of change is that of its last use, to within this.
pub const TOUCH_INTERVAL: Duration = Duration::from_secs(1);
/// From this length, the page cache would only be a second copy of what the reader's kernel keeps.
const DIRECT_BYTES: usize = 128 << 10;
const PAGE: usize = PAGE_BYTES as usize;
const _: () = assert!(PAGE == checksum::BLOCK_BYTES);

/// Where some pages are.
#[derive(Clone, Copy)]
pub struct Place {
    /// The hash that the file is named by.
    pub name: u64,
    pub stripe_bytes: u32,
    pub length: u32,
    pub table_bytes: u64,
    file_bytes: u64,
    first_page: u64,
    salt: u32,
}

pub enum Found {
    Whole,
    Absent,
    Corrupt,
}

pub fn path_of(name: u64) -> String {
    format!("{:02x}/{name:016x}", name >> 56)
}

impl Place {
    pub fn of(filesystem: u64, pages: &Span) -> Self {
        let identity =
            [filesystem, pages.stripe.0, pages.written_ns.cast_unsigned()].map(u64::to_le_bytes);
        let count = |bytes: u32| u64::from(bytes.div_ceil(PAGE_BYTES));
        let slices = u64::from(pages.protection.data_shards);
        let chunk_pages = slices * count(pages.protection.slice_bytes(pages.chunk_bytes));
        let last_chunk = (pages.stripe_bytes - 1) / pages.chunk_bytes;
        let last_pages = slices
            * count(
                pages.protection.slice_bytes(pages.stripe_bytes - last_chunk * pages.chunk_bytes),
            );
        let all_pages = u64::from(last_chunk) * chunk_pages + last_pages;
        let table_bytes = (all_pages * CHECKSUM_BYTES as u64).next_multiple_of(PAGE_BYTES.into());
        let shard = u64::from(pages.offset / pages.shard_bytes);
        let stripe_offset = u32::from(pages.index) * pages.chunk_bytes + pages.offset;
        Self {
            name: crc64(identity.as_flattened()),
            stripe_bytes: pages.stripe_bytes,
            length: pages.length,
            table_bytes,
            file_bytes: table_bytes + all_pages * u64::from(PAGE_BYTES),
            first_page: u64::from(pages.index) * chunk_pages
                + shard * count(pages.shard_bytes)
                + count(pages.shard_offset()),
            salt: crc32c(identity.as_flattened()).wrapping_add(stripe_offset),
        }
    }

    /// What the pages take on a drive.
    pub fn room_bytes(&self) -> u64 {
        self.length.next_multiple_of(PAGE_BYTES).into()
    }

    fn data_offset(&self) -> u64 {
        self.table_bytes + self.first_page * u64::from(PAGE_BYTES)
    }

    fn table_of(&self, bytes: &[u8]) -> Vec<[u8; CHECKSUM_BYTES]> {
        let salted = |(sum, offset): (u32, u32)| (sum ^ self.salt.wrapping_add(offset)).max(1);
        block_checksums(bytes).zip((0..).step_by(PAGE)).map(salted).map(u32::to_le_bytes).collect()
    }

    /// What lies past the end of a file that was cut short is zero.
    fn stored_table(&self, file: &File) -> io::Result<Vec<[u8; CHECKSUM_BYTES]>> {
        let mut table = vec![[0; CHECKSUM_BYTES]; self.length.div_ceil(PAGE_BYTES) as usize];
        _ = rustix::fs::fadvise(file, 0, None, Advice::Random);
        file.read_at(table.as_flattened_mut(), self.first_page * CHECKSUM_BYTES as u64)?;
        Ok(table)
    }

    /// `into` has the pages' length.
    pub fn read(&self, folder: &Folder, into: &mut Buffer) -> io::Result<Found> {
        let Some(file) = unless_missing(folder.open(&path_of(self.name), OFlags::RDONLY))? else {
            return Ok(Found::Absent);
        };
        let (table, length) = (self.stored_table(&file)?, into.len());
        if table.contains(&[0; CHECKSUM_BYTES]) {
            return Ok(Found::Absent);
        }
        if length >= DIRECT_BYTES {
            go_direct(&file, true);
            into.set_len(length.next_multiple_of(PAGE));
        }
        let count = file.read_at(into, self.data_offset());
        into.set_len(length);
        if count? < length || self.table_of(into) != table {
            return Ok(Found::Corrupt);
        }
        let used = file.metadata()?.modified()?;
        if !SystemTime::now().duration_since(used).is_ok_and(|idle| idle < TOUCH_INTERVAL) {
            // The present time is all that a group's other members may set.
            let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
            _ = rustix::fs::futimens(
                &file,
                &Timestamps { last_access: now, last_modification: now },
            );
        }
        Ok(Found::Whole)
    }

    /// The room that writing them would add.
    pub fn missing_bytes(&self, folder: &Folder) -> io::Result<u64> {
        let Some(file) = unless_missing(folder.open(&path_of(self.name), OFlags::RDONLY))? else {
            return Ok(self.room_bytes() + self.table_bytes);
        };
        let absent =
            self.stored_table(&file)?.into_iter().filter(|sum| *sum == [0; CHECKSUM_BYTES]);
        Ok(absent.count() as u64 * u64::from(PAGE_BYTES))
    }

    /// `bytes` start at a page of memory. Whoever writes the same pages meanwhile writes the same bytes.
    pub fn write(&self, folder: &Folder, bytes: &[u8]) -> io::Result<()> {
        let path = path_of(self.name);
        let (file, _) = match unless_missing(folder.open_or_make(&path))? {
            Some(opened) => opened,
            None => folder.make(&path[..2]).and_then(|()| folder.open_or_make(&path))?,
        };
        // A file that grew by writes would have room set aside past its end.
        if file.metadata()?.size() != self.file_bytes {
            file.set_len(self.file_bytes)?;
        }
        let whole = if bytes.len() >= DIRECT_BYTES { bytes.len() - bytes.len() % PAGE } else { 0 };
        if whole > 0 {
            go_direct(&file, true);
            file.write_all_at(&bytes[..whole], self.data_offset())?;
            go_direct(&file, false);
        }
        file.write_all_at(&bytes[whole..], self.data_offset() + whole as u64)?;
        file.write_all_at(
            self.table_of(bytes).as_flattened(),
            self.first_page * CHECKSUM_BYTES as u64,
        )
    }
}
