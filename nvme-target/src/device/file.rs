//! The `uring` device: a block device or a file, with the page cache bypassed.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{Advice, FallocateFlags, OFlags, fadvise, fcntl_getfl, fcntl_setfl};

use super::threads::{ThreadQueue, Workers};
use super::uring::{self, UringQueue};
use super::{BLOCK_BYTES, Device, Queue};

/// On a block device too, this leaves zeros or fails.
pub(super) const PUNCH_HOLE: FallocateFlags =
    FallocateFlags::PUNCH_HOLE.union(FallocateFlags::KEEP_SIZE);

/// How a [`FileDevice`] reaches its file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FileIo {
    /// io_uring with `O_DIRECT`, or the first of the others that works.
    #[default]
    Uring,
    /// Blocking calls on a few threads, with `O_DIRECT` if it works.
    Threads,
    /// Blocking calls on a few threads, through the page cache.
    BufferedThreads,
}

/// A block device or a file.
pub struct FileDevice {
    name: String,
    file: Arc<File>,
    blocks: u64,
    io: FileIo,
    workers: Option<Arc<Workers>>,
}

impl FileDevice {
    /// Takes over `file`, which is open for reading and writing. Logs a warning if it cannot be
    /// driven as `wanted`.
    pub fn new(name: String, file: File, size_bytes: u64, wanted: FileIo) -> io::Result<Self> {
        let mut io = wanted;
        if io != FileIo::BufferedThreads
            && let Err(error) = bypass_page_cache(&file)
        {
            tracing::warn!(
                "{name} refuses O_DIRECT ({error}); falling back to threads and the page cache, \
                 which is slower: use a block device, or a file on ext4 or XFS"
            );
            io = FileIo::BufferedThreads;
        }
        if io == FileIo::Uring
            && let Err(error) = uring::check_available()
        {
            tracing::warn!(
                "io_uring is unavailable ({error}); {name} falls back to threads, which is \
                 slower: allow io_uring in the container's seccomp profile"
            );
            io = FileIo::Threads;
        }
        let file = Arc::new(file);
        let workers = (io != FileIo::Uring).then(|| Workers::start(&file)).transpose()?;
        Ok(Self { name, file, blocks: size_bytes / BLOCK_BYTES as u64, io, workers })
    }

    /// How the file is really driven.
    pub fn io(&self) -> FileIo {
        self.io
    }
}

/// Turns `O_DIRECT` on, unless reading a block that way fails.
fn bypass_page_cache(file: &File) -> io::Result<()> {
    #[repr(align(4096))]
    struct Block([u8; BLOCK_BYTES]);

    // Pages that earlier reads have cached would push direct writes onto a slow path.
    let _ = fadvise(file, 0, None, Advice::DontNeed);
    let flags = fcntl_getfl(file)?;
    fcntl_setfl(file, flags | OFlags::DIRECT)?;
    match file.read_at(&mut Block([0; BLOCK_BYTES]).0, BLOCK_BYTES as u64) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            fcntl_setfl(file, flags)?;
            Err(error)
        }
        _ => Ok(()),
    }
}

impl Device for FileDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn blocks(&self) -> u64 {
        self.blocks
    }

    fn queue(&self) -> io::Result<Box<dyn Queue>> {
        Ok(match &self.workers {
            Some(workers) => Box::new(ThreadQueue::new(Arc::clone(workers))?),
            None => Box::new(UringQueue::new(Arc::clone(&self.file))?),
        })
    }
}
