//! Pinned host memory that bytes pass through when no NIC can reach the GPU.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use cudarc::driver::sys;
use event_listener::Event;
use sluicefs_fabric::{Buffer, CallerMemory};

use super::Gpu;
use super::device::Current;
use super::driver::check;
use crate::error::Result;
use crate::file::BLOCK_BYTES;
use crate::lock::Mutex;

pub const SLOT_BYTES: usize = BLOCK_BYTES as usize;
const SLOTS: usize = 32;

pub(super) struct Staging {
    start: NonNull<u8>,
    memory: Arc<CallerMemory>,
    free: Mutex<Vec<usize>>,
    freed: Event,
}

/// It is free again once its holder, the network and the GPU have all let go of it. They must take
/// turns at its bytes.
pub struct Slot {
    gpu: &'static Gpu,
    offset: usize,
}

impl Staging {
    pub(super) fn new(_: &Current) -> Result<Self> {
        let (mut start, bytes) = (ptr::null_mut(), SLOTS * SLOT_BYTES);
        // SAFETY: it writes only the address.
        check("pin host memory", unsafe { sys::cuMemHostAlloc(&raw mut start, bytes, 0) })?;
        let start = NonNull::new(start.cast::<u8>()).expect("it succeeded");
        // SAFETY: the memory is ours, and is never freed.
        let memory = unsafe {
            start.write_bytes(0, bytes);
            CallerMemory::new(NonNull::slice_from_raw_parts(start, bytes), ())
        };
        let free = Mutex::new((0..bytes).step_by(SLOT_BYTES).collect());
        Ok(Self { start, memory, free, freed: Event::new() })
    }
}

impl Slot {
    pub fn try_take(gpu: &'static Gpu) -> Option<Arc<Self>> {
        let offset = gpu.staging.free.lock().pop()?;
        Some(Arc::new(Self { gpu, offset }))
    }

    /// A caller that holds a slot must not wait for another, unless it can free the first meanwhile.
    pub async fn take(gpu: &'static Gpu) -> Arc<Self> {
        loop {
            let freed = gpu.staging.freed.listen();
            match Self::try_take(gpu) {
                Some(slot) => return slot,
                None => freed.await,
            }
        }
    }

    fn start(&self, length: usize) -> *mut u8 {
        assert!(length <= SLOT_BYTES);
        self.gpu.staging.start.as_ptr().wrapping_add(self.offset)
    }

    /// # Safety
    /// No other loan or copy of it is under way.
    pub unsafe fn lend(
        self: &Arc<Self>,
        length: usize,
        receipt: impl Send + Sync + 'static,
    ) -> Buffer {
        assert!(length <= SLOT_BYTES);
        // SAFETY: the caller's promise, and the buffer keeps the slot from being taken again.
        unsafe {
            self.gpu
                .staging
                .memory
                .lend(self.offset..self.offset + length, (Arc::clone(self), receipt))
        }
    }

    /// # Safety
    /// As for [`lend`](Self::lend).
    pub unsafe fn bytes(&self, length: usize) -> &[u8] {
        // SAFETY: the caller's promise, and it lies within the slot.
        unsafe { std::slice::from_raw_parts(self.start(length), length) }
    }

    /// Starts to copy its first bytes to the GPU.
    ///
    /// # Safety
    /// As for [`lend`](Self::lend), and the GPU's bytes stay allocated until `kept` is dropped.
    pub unsafe fn upload<K: Send + 'static>(
        self: &Arc<Self>,
        to: u64,
        length: usize,
        kept: K,
    ) -> Result<impl Future<Output = Result<()>> + use<K>> {
        let from = self.start(length).cast_const().cast();
        // SAFETY: the caller's promise.
        let copy = |stream| unsafe { sys::cuMemcpyHtoDAsync_v2(to, from, length, stream) };
        self.gpu.enqueue((Arc::clone(self), kept), &copy)
    }

    /// Starts to fill its first bytes from the GPU.
    ///
    /// # Safety
    /// As for [`upload`](Self::upload).
    pub unsafe fn download<K: Send + 'static>(
        self: &Arc<Self>,
        from: u64,
        length: usize,
        kept: K,
    ) -> Result<impl Future<Output = Result<()>> + use<K>> {
        let to = self.start(length).cast();
        // SAFETY: the caller's promise.
        let copy = |stream| unsafe { sys::cuMemcpyDtoHAsync_v2(to, from, length, stream) };
        self.gpu.enqueue((Arc::clone(self), kept), &copy)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.gpu.staging.free.lock().push(self.offset);
        self.gpu.staging.freed.notify(usize::MAX);
    }
}
