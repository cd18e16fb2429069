//! The `uring` device: a block device or a file, with the page cache bypassed.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::sync::Arc;

use rustix::fs::{
    Advice, FallocateFlags, OFlags, fadvise, fallocate, fcntl_getfl, fcntl_setfl, major, minor,
};
use rustix::io::Errno;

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
    is_polled: bool,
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
        let is_polled = io == FileIo::Uring && has_poll_queues(&file);
        let file = Arc::new(file);
        let workers = (io != FileIo::Uring).then(|| Workers::start(&file)).transpose()?;
        Ok(Self { name, file, blocks: size_bytes / BLOCK_BYTES as u64, io, is_polled, workers })
    }

    /// How the file is really driven.
    pub fn io(&self) -> FileIo {
        self.io
    }

    /// Whether reads and writes are polled for, with no interrupt.
    pub fn is_polled(&self) -> bool {
        self.is_polled
    }
}

/// Whether it is a block device whose driver keeps queues that raise no interrupt.
fn has_poll_queues(file: &File) -> bool {
    let Some(node) = file.metadata().ok().filter(|it| it.file_type().is_block_device()) else {
        return false;
    };
    let folder = format!("/sys/dev/block/{}:{}", major(node.rdev()), minor(node.rdev()));
    // A partition uses the queues of its disk.
    let says = |queue| fs::read(format!("{folder}/{queue}/io_poll")).is_ok_and(|it| it == b"1\n");
    says("queue") || says("../queue")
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

    fn allocate(&self, blocks: u64) -> io::Result<()> {
        if !self.file.metadata()?.is_file() {
            return Ok(());
        }
        match fallocate(&self.file, FallocateFlags::KEEP_SIZE, 0, blocks * BLOCK_BYTES as u64) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            result => Ok(result?),
        }
    }

    fn queue(&self) -> io::Result<Box<dyn Queue>> {
        Ok(match &self.workers {
            Some(workers) => Box::new(ThreadQueue::new(Arc::clone(workers))?),
            None => Box::new(UringQueue::new(Arc::clone(&self.file), self.is_polled)?),
        })
    }
}
