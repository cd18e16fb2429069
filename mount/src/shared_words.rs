//! A file's first bytes, mapped as words that other processes see at once.

use std::io;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::ptr;
use std::sync::atomic::AtomicU64;

use rustix::mm::{self, MapFlags, ProtFlags};

/// Using a word in a page past the file's end raises SIGBUS.
pub struct SharedWords {
    start: *const AtomicU64,
    bytes: usize,
}

// SAFETY: it owns its mapping, which holds only atomics.
unsafe impl Send for SharedWords {}

impl SharedWords {
    pub fn map(file: impl AsFd, bytes: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0) }?;
        Ok(Self { start: start.cast(), bytes })
    }
}

impl Deref for SharedWords {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and lasts as long as `self`, and others may change atomics.
        unsafe { std::slice::from_raw_parts(self.start, self.bytes / size_of::<AtomicU64>()) }
    }
}

impl Drop for SharedWords {
    fn drop(&mut self) {
        // SAFETY: it is the whole mapping, and no borrow of it is left.
        _ = unsafe { mm::munmap(self.start.cast_mut().cast(), self.bytes) };
    }
}
