//! The `memory` device: RAM that can be told to fail as drives do.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use parking_lot::RwLock;
use rustix::mm::{Advice, madvise};

use super::{BLOCK_BYTES, Device, Io, IoKind, Queue, Span};

/// What a power cut leaves whole or not at all.
const SECTOR_BYTES: usize = 512;

/// A device in RAM. Clones are handles to the same bytes, so a test keeps one to inject faults.
#[derive(Clone)]
pub struct MemoryDevice {
    state: Arc<RwLock<State>>,
    blocks: u64,
}

struct State {
    /// What a read sees.
    bytes: Vec<u8>,
    cache: Option<WriteCache>,
    /// Queues opened before the last power cut stay dead.
    boot: u64,
    powered: bool,
    /// Writes and flushes carried out so far.
    changes: u64,
    cut_at_change: Option<u64>,
    /// The error of every read, write, flush and zeroing, in that order, while it is set.
    failures: [Option<io::ErrorKind>; 4],
    unreadable: Range<u64>,
}

/// What a power cut works from.
struct WriteCache {
    random: fastrand::Rng,
    durable: Vec<u8>,
    unflushed: VecDeque<CachedWrite>,
}

struct CachedWrite {
    change: u64,
    offset: usize,
    bytes: Vec<u8>,
}

struct MemoryQueue {
    state: Arc<RwLock<State>>,
    boot: u64,
    /// Picks which operation finishes next. Without it they finish in order.
    order: Option<fastrand::Rng>,
    /// Each with the count of changes at its submission, which is what a flush covers.
    submitted: VecDeque<(Io, u64)>,
}

/// With small pages, each random read also misses in the TLB.
fn prefer_huge_pages(bytes: &mut [u8]) {
    let lead_bytes = bytes.as_ptr().align_offset(rustix::param::page_size()).min(bytes.len());
    let pages = &mut bytes[lead_bytes..];
    // SAFETY: the advice changes no byte. A kernel without huge pages refuses, which is harmless.
    let _ = unsafe { madvise(pages.as_mut_ptr().cast(), pages.len(), Advice::LinuxHugepage) };
}

impl MemoryDevice {
    /// A zeroed device on which every write is durable at once. It takes RAM as it is written.
    pub fn new(size_bytes: usize) -> Self {
        let mut bytes = vec![0; size_bytes];
        prefer_huge_pages(&mut bytes);
        let state = State {
            bytes,
            cache: None,
            boot: 0,
            powered: true,
            changes: 0,
            cut_at_change: None,
            failures: [None; 4],
            unreadable: 0..0,
        };
        Self { state: Arc::new(RwLock::new(state)), blocks: (size_bytes / BLOCK_BYTES) as u64 }
    }

    /// A zeroed device with a volatile write cache. `seed` decides in which order operations
    /// finish, and what each power cut leaves of the unflushed writes.
    pub fn with_write_cache(size_bytes: usize, seed: u64) -> Self {
        let device = Self::new(size_bytes);
        device.state.write().cache = Some(WriteCache {
            random: fastrand::Rng::with_seed(seed),
            durable: vec![0; size_bytes],
            unflushed: VecDeque::new(),
        });
        device
    }

    /// How many writes and flushes the device has carried out.
    pub fn changes(&self) -> u64 {
        self.state.read().changes
    }

    /// Lets `count` more writes and flushes succeed, and cuts the power during the next. From then
    /// on everything fails, until [`power_cycle`](Self::power_cycle).
    pub fn cut_power_after(&self, count: u64) {
        let mut state = self.state.write();
        state.cut_at_change = Some(state.changes + count);
    }

    /// Whether the power is on.
    pub fn is_powered(&self) -> bool {
        self.state.read().powered
    }

    /// Turns the power off and on. Unflushed writes land in any order, each whole, in part or not
    /// at all. Only queues opened after this work.
    pub fn power_cycle(&self) {
        let state = &mut *self.state.write();
        (state.boot, state.powered, state.cut_at_change) = (state.boot + 1, true, None);
        let Some(WriteCache { random, durable, unflushed }) = &mut state.cache else { return };
        random.shuffle(unflushed.make_contiguous());
        for write in &*unflushed {
            let landing_odds = [0.0, 0.5, 0.95, 1.0, 1.0][random.usize(..5)];
            let sectors = durable[write.offset..].chunks_mut(SECTOR_BYTES);
            for (sector, new) in sectors.zip(write.bytes.chunks(SECTOR_BYTES)) {
                if random.f32() < landing_odds {
                    sector.copy_from_slice(new);
                }
            }
        }
        for write in unflushed.drain(..) {
            let range = write.offset..write.offset + write.bytes.len();
            state.bytes[range.clone()].copy_from_slice(&durable[range]);
        }
    }

    /// Makes every operation of `kind` fail with `error`, or work again if that is `None`.
    pub fn fail(&self, kind: IoKind, error: Option<io::ErrorKind>) {
        self.state.write().failures[kind as usize] = error;
    }

    /// Makes reads that touch `blocks` fail, in place of any named before.
    pub fn make_unreadable(&self, blocks: Range<u64>) {
        self.state.write().unreadable = blocks;
    }

    /// Inverts the byte at `offset`.
    pub fn flip_byte(&self, offset: usize) {
        self.overwrite(offset, &[!self.contents(offset..offset + 1)[0]]);
    }

    /// A copy of the bytes in `range`, as a read would see them.
    pub fn contents(&self, range: Range<usize>) -> Vec<u8> {
        self.state.read().bytes[range].to_vec()
    }

    /// Changes the medium behind its user's back, as a lost or misdirected write does.
    pub fn overwrite(&self, offset: usize, bytes: &[u8]) {
        let state = &mut *self.state.write();
        state.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        if let Some(cache) = &mut state.cache {
            cache.durable[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }
}

impl Device for MemoryDevice {
    fn name(&self) -> &str {
        "the memory device"
    }

    fn blocks(&self) -> u64 {
        self.blocks
    }

    fn queue(&self) -> io::Result<Box<dyn Queue>> {
        let mut state = self.state.write();
        Ok(Box::new(MemoryQueue {
            state: Arc::clone(&self.state),
            boot: state.boot,
            order: state.cache.as_mut().map(|cache| cache.random.fork()),
            submitted: VecDeque::new(),
        }))
    }
}

impl State {
    fn admit(&self, boot: u64, kind: IoKind) -> io::Result<()> {
        if !self.powered || boot != self.boot {
            return Err(io::Error::other("the power is off"));
        }
        self.failures[kind as usize].map_or(Ok(()), |error| Err(error.into()))
    }

    fn range(&self, span: Span) -> io::Result<Range<usize>> {
        let start = usize::try_from(span.device_offset()).unwrap_or(usize::MAX);
        let range = start..start.saturating_add(span.blocks * BLOCK_BYTES);
        if range.end > self.bytes.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(range)
    }

    /// Starts a read's first block on its way to the cache, as a drive would start its DMA. The
    /// reactor parses other commands meanwhile.
    fn prefetch(&self, io: &Io) {
        let range = io.spans.first().and_then(|&span| self.range(span).ok()).unwrap_or_default();
        for _line in self.bytes[range].chunks(64).take(BLOCK_BYTES / 64) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: it is only a hint, and every x86-64 processor has it.
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(
                    _line.as_ptr().cast(),
                );
            }
        }
    }

    fn read(&self, io: &mut Io) -> io::Result<()> {
        let (spans, buffer) = io.parts();
        for span in spans {
            let end = span.device_block + span.blocks as u64;
            if span.device_block < self.unreadable.end && self.unreadable.start < end {
                return Err(io::Error::other("the medium is unreadable"));
            }
            buffer[span.buffer_range()].copy_from_slice(&self.bytes[self.range(*span)?]);
        }
        Ok(())
    }

    fn write(&mut self, io: &mut Io) -> io::Result<()> {
        let (spans, buffer) = io.parts();
        for span in spans {
            let (range, bytes) = (self.range(*span)?, &buffer[span.buffer_range()]);
            if let Some(cache) = &mut self.cache {
                let (change, offset) = (self.changes, range.start);
                cache.unflushed.push_back(CachedWrite { change, offset, bytes: bytes.to_vec() });
            }
            self.bytes[range].copy_from_slice(bytes);
        }
        self.count_change()
    }

    fn zero(&mut self, io: &Io) -> io::Result<()> {
        for span in &io.spans {
            let range = self.range(*span)?;
            if let Some(cache) = &mut self.cache {
                let (change, offset) = (self.changes, range.start);
                cache.unflushed.push_back(CachedWrite {
                    change,
                    offset,
                    bytes: vec![0; range.len()],
                });
            }
            // Blocks that were never written are left alone, so that they still take no RAM.
            let blocks = self.bytes[range].chunks_mut(BLOCK_BYTES);
            blocks.filter(|block| **block != [0; BLOCK_BYTES]).for_each(|block| block.fill(0));
        }
        self.count_change()
    }

    fn flush(&mut self, covered_changes: u64) -> io::Result<()> {
        self.count_change()?;
        if let Some(WriteCache { durable, unflushed, .. }) = &mut self.cache {
            while let Some(write) = unflushed.pop_front_if(|write| write.change < covered_changes) {
                durable[write.offset..][..write.bytes.len()].copy_from_slice(&write.bytes);
            }
        }
        Ok(())
    }

    fn count_change(&mut self) -> io::Result<()> {
        if self.cut_at_change == Some(self.changes) {
            self.powered = false;
            return Err(io::Error::other("the power was cut"));
        }
        self.changes += 1;
        Ok(())
    }
}

impl Queue for MemoryQueue {
    fn submit(&mut self, io: Io) {
        let changes = if io.kind == IoKind::Flush { self.state.read().changes } else { 0 };
        if io.kind == IoKind::Read {
            self.state.read().prefetch(&io);
        }
        self.submitted.push_back((io, changes));
    }

    fn poll(&mut self) -> Option<(Io, io::Result<()>)> {
        let waiting = self.submitted.len();
        // The index past the end stands for a device that has finished nothing yet.
        let next = self.order.as_mut().filter(|_| waiting > 0).map_or(0, |o| o.usize(..=waiting));
        let (mut io, covered_changes) = self.submitted.remove(next)?;
        let result = if io.kind == IoKind::Read {
            let state = self.state.read();
            state.admit(self.boot, io.kind).and_then(|()| state.read(&mut io))
        } else {
            let mut state = self.state.write();
            state.admit(self.boot, io.kind).and_then(|()| match io.kind {
                IoKind::Flush => state.flush(covered_changes),
                IoKind::Zero => state.zero(&io),
                _ => state.write(&mut io),
            })
        };
        Some((io, result))
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
