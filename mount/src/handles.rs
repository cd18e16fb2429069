//! The files and directories that the kernel has open.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use fuser::{Errno, FileHandle, FopenFlags};
use sluicefs_client::{File, Held};

use crate::page_cache::{Mode, PageCache};

pub struct Handles {
    last: u64,
    files: HashMap<u64, (Arc<File>, Mode)>,
    /// The files that have had a FLUSH, and so may get no other.
    flushed: HashSet<u64>,
    /// Each with the last cursor that it had when its listing began. Stopping there ends a listing
    /// whose reader keeps adding entries.
    directories: HashMap<u64, (Held, Option<u64>)>,
    pub page_cache: PageCache,
}

impl Handles {
    pub fn new() -> Self {
        Self {
            last: 0,
            files: HashMap::new(),
            flushed: HashSet::new(),
            directories: HashMap::new(),
            page_cache: PageCache::new(),
        }
    }

    fn issue(&mut self) -> FileHandle {
        self.last += 1;
        FileHandle(self.last)
    }

    pub fn add_file(&mut self, file: File, flags: i32) -> (FileHandle, FopenFlags) {
        let (handle, mode) = (self.issue(), self.page_cache.open(&file.attributes(), flags));
        // Closing any descriptor of a file frees its process's locks, which only FLUSH tells us.
        let mut flags = mode.flags();
        flags.set(FopenFlags::FOPEN_NOFLUSH, !file.options().write && !file.has_locks());
        self.files.insert(handle.0, (Arc::new(file), mode));
        (handle, flags)
    }

    pub fn file(&mut self, handle: FileHandle) -> Result<Arc<File>, Errno> {
        let (file, mode) = self.files.get(&handle.0).ok_or(Errno::EBADF)?;
        self.page_cache.used(file.id().0, *mode);
        Ok(Arc::clone(file))
    }

    pub fn mark_flushed(&mut self, handle: FileHandle) {
        self.flushed.insert(handle.0);
    }

    pub fn was_flushed(&self, handle: FileHandle) -> bool {
        self.flushed.contains(&handle.0)
    }

    /// Whether the handle is direct while others of its inode use the page cache.
    pub fn bypasses_readers(&self, handle: FileHandle) -> bool {
        let open = self.files.get(&handle.0);
        open.is_some_and(|(file, mode)| mode.direct && self.page_cache.is_in_use(file.id().0))
    }

    pub fn remove_file(&mut self, handle: FileHandle) -> Option<Arc<File>> {
        self.flushed.remove(&handle.0);
        let (file, mode) = self.files.remove(&handle.0)?;
        self.page_cache.release(file.id().0, mode);
        Some(file)
    }

    pub fn add_directory(&mut self, directory: Held) -> FileHandle {
        let handle = self.issue();
        self.directories.insert(handle.0, (directory, None));
        handle
    }

    /// Where a listing ends, given where the directory ends now.
    pub fn listing_end(&mut self, handle: FileHandle, offset: u64, last_cursor: u64) -> u64 {
        let Some((_, end)) = self.directories.get_mut(&handle.0) else { return last_cursor };
        end.take_if(|_| offset == 0);
        *end.get_or_insert(last_cursor)
    }

    pub fn remove_directory(&mut self, handle: FileHandle) {
        self.directories.remove(&handle.0);
    }
}
