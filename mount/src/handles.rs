//! The files and directories that the kernel has open.

use std::collections::HashMap;
use std::sync::Arc;

use fuser::{Errno, FileHandle, FopenFlags};
use sluicefs_client::File;

use crate::page_cache::{Mode, PageCache};

pub struct Handles {
    last: u64,
    files: HashMap<u64, (Arc<File>, Mode)>,
    /// The last cursor that each directory had when its listing began. Stopping there ends a
    /// listing whose reader keeps adding entries.
    listings: HashMap<u64, u64>,
    pub page_cache: PageCache,
}

impl Handles {
    pub fn new() -> Self {
        Self {
            last: 0,
            files: HashMap::new(),
            listings: HashMap::new(),
            page_cache: PageCache::new(),
        }
    }

    pub fn issue(&mut self) -> FileHandle {
        self.last += 1;
        FileHandle(self.last)
    }

    pub fn add_file(&mut self, file: File, flags: i32) -> (FileHandle, FopenFlags) {
        let (handle, mode) = (self.issue(), self.page_cache.open(&file.attributes(), flags));
        self.files.insert(handle.0, (Arc::new(file), mode));
        (handle, mode.flags())
    }

    pub fn file(&mut self, handle: FileHandle) -> Result<Arc<File>, Errno> {
        let (file, mode) = self.files.get(&handle.0).ok_or(Errno::EBADF)?;
        self.page_cache.used(file.id().0, *mode);
        Ok(Arc::clone(file))
    }

    pub fn remove_file(&mut self, handle: FileHandle) -> Option<Arc<File>> {
        let (file, mode) = self.files.remove(&handle.0)?;
        self.page_cache.release(file.id().0, mode);
        Some(file)
    }

    /// Where a listing ends, given where the directory ends now.
    pub fn listing_end(&mut self, handle: FileHandle, offset: u64, last_cursor: u64) -> u64 {
        let end = self.listings.entry(handle.0).or_insert(last_cursor);
        if offset == 0 {
            *end = last_cursor;
        }
        *end
    }

    pub fn remove_directory(&mut self, handle: FileHandle) {
        self.listings.remove(&handle.0);
    }
}
