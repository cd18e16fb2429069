//! The one interface to storage: a [`Device`] hands each reactor a [`Queue`] of its own, which
//! takes reads, writes, zeroings and flushes and gives them back, in any order, when polled.

mod file;
mod gone;
mod memory;
mod threads;
mod uring;
pub mod vfio;

use std::io;
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags};
use sluicefs_fabric::Buffer;
use smallvec::SmallVec;

pub use file::{FileDevice, FileIo};
pub(crate) use gone::Gone;
pub use memory::MemoryDevice;

/// The unit of every offset and length that a device is given, and of the store's allocation.
pub const BLOCK_BYTES: usize = 4096;

/// Something that stores blocks.
pub trait Device: Send + Sync {
    /// What to call it in errors and logs.
    fn name(&self) -> &str;

    /// Its size in whole blocks.
    fn blocks(&self) -> u64;

    /// Opens a queue, for use by one thread at a time.
    fn queue(&self) -> io::Result<Box<dyn Queue>>;

    /// Its health, if it is a drive that the system's own tools can't see.
    fn monitor(&self) -> Option<vfio::Monitor> {
        None
    }

    /// Makes sure that its first blocks can be written, if it is a sparse file on a disk that fills.
    fn allocate(&self, _blocks: u64) -> io::Result<()> {
        Ok(())
    }
}

/// One thread's way to a device. Neither method waits for the device.
pub trait Queue: Send {
    /// Accepts `io`. It may not start before the next [`poll`](Self::poll).
    fn submit(&mut self, io: Io);

    /// Starts what was submitted, and returns one finished operation if there is any.
    fn poll(&mut self) -> Option<(Io, io::Result<()>)>;

    /// A descriptor that becomes readable when an operation finishes after `poll` returned `None`.
    /// While a queue gives none, it must be polled for as long as it has work. If it ever gives
    /// one, it gives that same one whenever it is idle.
    fn readiness(&self) -> Option<BorrowedFd<'_>>;
}

/// What an [`Io`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoKind {
    /// Fills the spans of the buffer.
    Read,
    /// Writes the spans of the buffer. They may be lost or torn until a flush covers them.
    Write,
    /// Makes durable every write, of any queue, that had finished when the flush was submitted.
    Flush,
    /// Makes the spans read as zeros, and lets the device drop what they held. It is a write as far
    /// as flushes go. It fails with `Unsupported` on a device that could only write the zeros out.
    Zero,
}

/// Consecutive blocks of a device, and where they lie in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first block on the device.
    pub device_block: u64,
    /// The first block in the buffer.
    pub buffer_block: usize,
    /// How many.
    pub blocks: usize,
}

/// The spans of one operation. Only a shard that is stored in pieces has more than two.
pub type Spans = SmallVec<[Span; 2]>;

/// One operation. It owns its buffer until it is polled back, and its spans run side by side.
pub struct Io {
    /// The submitter's own mark.
    pub tag: usize,
    /// What to do.
    pub kind: IoKind,
    /// The memory to fill or write. A flush and a zeroing have none.
    pub buffer: Option<Buffer>,
    /// Which blocks. A flush has none.
    pub spans: Spans,
}

impl Span {
    fn device_offset(self) -> u64 {
        self.device_block * BLOCK_BYTES as u64
    }

    fn buffer_range(self) -> std::ops::Range<usize> {
        self.buffer_block * BLOCK_BYTES..(self.buffer_block + self.blocks) * BLOCK_BYTES
    }
}

impl Io {
    /// A flush.
    pub fn flush(tag: usize) -> Self {
        Self { tag, kind: IoKind::Flush, buffer: None, spans: Spans::new() }
    }

    /// A read or a write.
    pub fn transfer(tag: usize, kind: IoKind, buffer: Buffer, spans: Spans) -> Self {
        Self { tag, kind, buffer: Some(buffer), spans }
    }

    /// Splits the operation into what a back end needs to carry it out.
    fn parts(&mut self) -> (&Spans, &mut [u8]) {
        (&self.spans, self.buffer.as_deref_mut().unwrap_or_default())
    }
}

/// Blocks until `queue`, which has work, is worth polling again. Reactors never call this.
pub(crate) fn wait(queue: &dyn Queue) {
    if let Some(fd) = queue.readiness() {
        // A failed or interrupted wait only brings the next poll sooner.
        let _ = rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], None);
    }
}

/// Carries out `io` on an otherwise idle queue, and waits for it.
pub(crate) fn run(queue: &mut dyn Queue, io: Io) -> (Io, io::Result<()>) {
    queue.submit(io);
    loop {
        match queue.poll() {
            Some(finished) => return finished,
            None => wait(queue),
        }
    }
}

#[cfg(test)]
mod tests;
