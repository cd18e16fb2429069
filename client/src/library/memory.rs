//! The caller's memory, on the host or a GPU.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use sluicefs_fabric::CallerMemory;
use sluicefs_fabric::transport::check_rdma;

use super::pointer;
use crate::error::{Error, Result};
use crate::fork::PerProcess;
use crate::gpu::{self, Found, Gpu, Segment};

/// A run of bytes that a read fills or a write takes. No two of them overlap.
pub struct Memory {
    start: *mut u8,
    len: usize,
    is_on_gpu: bool,
    /// Before the owner, so that NICs lose their way to the bytes before those are freed.
    registered: Option<Arc<Registered>>,
    owner: Option<Arc<Vec<u8>>>,
}

// SAFETY: it has its bytes to itself, as a `Box<[u8]>` has.
unsafe impl Send for Memory {}
// SAFETY: a shared one is only read.
unsafe impl Sync for Memory {}

/// What a pointer's bytes are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Reads fill them, so they must be writable.
    Destination,
    /// Only writes take them.
    Source,
}

/// The whole of some memory that was registered, which all its parts share.
struct Registered {
    addresses: Range<usize>,
    is_on_gpu: bool,
    lender: PerProcess<OnceLock<Arc<CallerMemory>>>,
}

impl Drop for Registered {
    fn drop(&mut self) {
        if self.is_on_gpu {
            gpu::forget_exports(self.addresses.start as u64..self.addresses.end as u64);
        }
    }
}

impl From<Vec<u8>> for Memory {
    fn from(mut bytes: Vec<u8>) -> Self {
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        Self { start, len, is_on_gpu: false, registered: None, owner: Some(Arc::new(bytes)) }
    }
}

impl Memory {
    /// New host memory.
    pub fn zeroed(len: usize) -> Self {
        vec![0; len].into()
    }

    /// Host memory that the caller owns.
    ///
    /// # Safety
    /// The bytes stay valid, and nothing else changes them, for as long as this or a part of it
    /// lives. If a read fills them, they are writable and nothing else uses them meanwhile.
    pub unsafe fn on_host(start: *mut u8, len: usize) -> Self {
        let start = if len == 0 { ptr::dangling_mut() } else { start };
        Self { start, len, is_on_gpu: false, registered: None, owner: None }
    }

    /// Whatever is at a pointer: host memory, or any kind that CUDA gives. It refuses a null
    /// pointer, memory that is not there or is too short, and a read-only destination.
    ///
    /// # Safety
    /// As for [`on_host`](Self::on_host).
    pub unsafe fn at(start: *mut u8, len: usize, purpose: Use) -> Result<Self> {
        if start.is_null() && len > 0 {
            return Err(Error::local(libc::EFAULT, "the buffer is a null pointer"));
        }
        // SAFETY: the caller's promise.
        let mut memory = unsafe { Self::on_host(start, len) };
        // Looking for the driver is slow, and needless if the CPU can reach the bytes.
        if len == 0 || !gpu::is_loaded() && pointer::is_plainly_usable(start, len, purpose) {
            return Ok(memory);
        }
        match gpu::find(memory.address()) {
            Ok(Found::Device(_)) => {
                memory.is_on_gpu = true;
                memory.find_on_gpu()?;
            }
            Err(why) if gpu::is_loaded() => pointer::check(start, len, purpose).map_err(|_| why)?,
            _ => pointer::check(start, len, purpose)?,
        }
        Ok(memory)
    }

    /// Its length.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it is a GPU's.
    pub fn is_on_gpu(&self) -> bool {
        self.is_on_gpu
    }

    /// Its bytes, unless they are on a GPU.
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: they are this one's, and a read needs it exclusively.
        (!self.is_on_gpu).then(|| unsafe { std::slice::from_raw_parts(self.start, self.len) })
    }

    /// Its bytes, unless they are on a GPU.
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: they are this one's, and it is borrowed exclusively.
        (!self.is_on_gpu).then(|| unsafe { std::slice::from_raw_parts_mut(self.start, self.len) })
    }

    /// Registers it with the RDMA devices once, for as long as it or a part of it lives, and not for
    /// each read. Memory that they refuse is read into by another path.
    pub fn register(&mut self) {
        if self.is_empty() || self.registered.is_some() {
            return;
        }
        let (addresses, is_on_gpu) =
            (self.start.addr()..self.start.addr() + self.len, self.is_on_gpu);
        self.registered =
            Some(Arc::new(Registered { addresses, is_on_gpu, lender: PerProcess::new() }));
        if check_rdma().is_err() {
        } else if is_on_gpu {
            let segments = gpu::segments(self.address(), self.len).unwrap_or_default();
            segments.iter().for_each(|segment| drop(gpu::export(segment)));
        } else {
            drop(self.lender(0..0).0.register());
        }
    }

    /// Keeps the bytes before `at`, and returns the rest.
    ///
    /// # Panics
    /// If `at` exceeds its length.
    pub fn split_off(&mut self, at: usize) -> Self {
        // SAFETY: `self` gives those bytes up.
        let rest = unsafe { self.part(at..self.len) }.expect("it splits within its length");
        (self.len, self.is_on_gpu) = (at, self.is_on_gpu && at > 0);
        rest
    }

    /// # Safety
    /// Nothing else uses these bytes while the part does.
    pub(super) unsafe fn part(&self, range: Range<usize>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.len).then(|| Self {
            start: self.pointer(&range),
            len: range.len(),
            is_on_gpu: self.is_on_gpu && !range.is_empty(),
            registered: self.registered.clone(),
            owner: self.owner.clone(),
        })
    }

    /// For GPU memory: waits for the work that is queued on a stream. The library's own copies and
    /// the NICs wait for none.
    ///
    /// # Safety
    /// `stream` is a live `CUstream` of the GPU's primary context, or the number of a default one.
    pub unsafe fn wait_for_stream(&self, stream: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        if self.is_on_gpu { unsafe { self.find_on_gpu()?.0.wait_for(stream) } } else { Ok(()) }
    }

    pub(super) fn address(&self) -> u64 {
        self.start.addr() as u64
    }

    pub(super) fn pointer(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.end <= self.len);
        self.start.wrapping_add(range.start)
    }

    /// Asks CUDA each time, since the program may have freed it.
    pub(super) fn find_on_gpu(&self) -> Result<(&'static Gpu, Vec<Segment>)> {
        let segments = gpu::segments(self.address(), self.len)?;
        Ok((Gpu::get(segments[0].ordinal)?, segments))
    }

    /// What lends a range of host memory, and where that lies in it. Unless this was registered,
    /// a NIC registers just the range, and only until the loan ends.
    pub(super) fn lender(&self, range: Range<usize>) -> (Arc<CallerMemory>, Range<usize>) {
        let start = self.pointer(&range);
        let lender = |start: *mut u8, len| {
            let start = NonNull::new(start).expect("host memory is never null");
            // SAFETY: the bytes outlive this, and each loan ends within a call that borrows this.
            unsafe { CallerMemory::new(NonNull::slice_from_raw_parts(start, len), ()) }
        };
        let Some(Registered { addresses, lender: kept, .. }) = self.registered.as_deref() else {
            return (lender(start, range.len()), 0..range.len());
        };
        let whole =
            kept.get().get_or_init(|| lender(start.with_addr(addresses.start), addresses.len()));
        let offset = start.addr() - addresses.start;
        (Arc::clone(whole), offset..offset + range.len())
    }
}
