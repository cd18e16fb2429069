//! One GPU: its primary context, our stream on it, and what it can do.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;

use cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUflushGPUDirectRDMAWritesScope as Scope,
    CUflushGPUDirectRDMAWritesTarget as Target, CUresult, CUstream,
};
use futures::channel::oneshot;
use sluicefs_fabric::PciPlace;

use super::driver::{self, check};
use super::staging::Staging;
use crate::error::{Error, Result};
use crate::fork::PerProcess;
use crate::lock::Mutex;

/// `CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER` and `CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST`.
const ORDERED_FOR_OWNER: c_int = 100;
const FLUSHES_FROM_HOST: c_int = 1;

/// It lasts as long as the process.
pub struct Gpu {
    pub name: String,
    pub pci_address: String,
    pub place: PciPlace,
    pub(super) exports_dma_buf: bool,
    /// Why no NIC may write to it, if none may.
    pub(super) no_rdma: Option<&'static str>,
    pub(super) staging: Staging,
    needs_flush: bool,
    context: sys::CUcontext,
    stream: CUstream,
}

// SAFETY: the driver lets any thread use a context and a stream.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

/// A context is current on this thread until this is dropped. It is never held across an `await`.
pub(super) struct Current(sys::CUcontext);

impl Current {
    fn push(context: sys::CUcontext) -> Result<Self> {
        // SAFETY: the context has been retained for good.
        check("enter the GPU's context", unsafe { sys::cuCtxPushCurrent_v2(context) })?;
        Ok(Self(context))
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this thread pushed it.
        unsafe { sys::cuCtxPopCurrent_v2(&raw mut self.0) };
    }
}

/// Work on our stream, and what must last until it ends.
struct Pending {
    _kept: Box<dyn Send>,
    done: oneshot::Sender<CUresult>,
}

unsafe extern "C" fn finish(_: CUstream, result: CUresult, pending: *mut c_void) {
    // SAFETY: `enqueue` boxed it, and the driver calls back exactly once, even after an error.
    let Pending { _kept, done } = *unsafe { Box::from_raw(pending.cast()) };
    drop(_kept);
    let _ = done.send(result);
}

impl Gpu {
    /// How many the process can see. This initialises CUDA.
    pub fn count() -> Result<u32> {
        driver::load()?;
        let mut count = 0;
        // SAFETY: they write only the count.
        unsafe {
            check("start", sys::cuInit(0))?;
            check("count the GPUs", sys::cuDeviceGetCount(&raw mut count))?;
        }
        Ok(count.cast_unsigned())
    }

    /// CUDA has been initialised.
    pub fn get(ordinal: u32) -> Result<&'static Self> {
        static OPEN: PerProcess<Mutex<BTreeMap<u32, &'static Gpu>>> = PerProcess::new();
        let mut open = OPEN.get().lock();
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self::open(ordinal)?));
        Ok(open.entry(ordinal).or_insert(gpu))
    }

    fn open(ordinal: u32) -> Result<Self> {
        let (mut device, mut context, mut stream) = (0, ptr::null_mut(), ptr::null_mut());
        // SAFETY: each call writes only its result.
        let _current = unsafe {
            check("find the GPU", sys::cuDeviceGet(&raw mut device, ordinal.cast_signed()))?;
            check("open the GPU", sys::cuDevicePrimaryCtxRetain(&raw mut context, device))?;
            let current = Current::push(context)?;
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            check("make a stream", sys::cuStreamCreate(&raw mut stream, flags))?;
            current
        };
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: it writes only the value, which stays zero if it is unknown.
            unsafe { sys::cuDeviceGetAttribute(&raw mut value, which, device) };
            value
        };
        let text = |ask: unsafe fn(*mut c_char, c_int, sys::CUdevice) -> CUresult| {
            let mut bytes = [0u8; 128];
            // SAFETY: it writes no more than it is told, which spares the last NUL.
            unsafe { ask(bytes.as_mut_ptr().cast(), 127, device) };
            CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
        };
        let pci_address = text(sys::cuDeviceGetPCIBusId).to_lowercase();
        let needs_flush = attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
            < ORDERED_FOR_OWNER;
        let flushes =
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
        let no_rdma = if attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) == 0 {
            Some("this GPU lacks GPUDirect RDMA, which data-centre models have")
        } else if needs_flush && flushes & FLUSHES_FROM_HOST == 0 {
            Some("this GPU can neither order nor flush a NIC's writes, which newer models do")
        } else {
            None
        };
        Ok(Self {
            name: text(sys::cuDeviceGetName),
            place: PciPlace::of(&Path::new("/sys/bus/pci/devices").join(&pci_address)),
            pci_address,
            exports_dma_buf: attribute(Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
            no_rdma,
            staging: Staging::new(&_current)?,
            needs_flush,
            context,
            stream,
        })
    }

    pub(super) fn enter(&self) -> Result<Current> {
        Current::push(self.context)
    }

    /// Starts `work` on our stream at once. `kept` is dropped when the GPU has done with it,
    /// whatever becomes of the future.
    pub(super) fn enqueue<K: Send + 'static>(
        &self,
        kept: K,
        work: &dyn Fn(CUstream) -> CUresult,
    ) -> Result<impl Future<Output = Result<()>> + use<K>> {
        let _current = self.enter()?;
        check("start a copy", work(self.stream))?;
        let (done, outcome) = oneshot::channel();
        let pending = Box::into_raw(Box::new(Pending { _kept: Box::new(kept), done })).cast();
        // SAFETY: `finish` takes the box exactly once, and only after the work has ended.
        unsafe {
            let queued = sys::cuStreamAddCallback(self.stream, Some(finish), pending, 0);
            if queued != CUresult::CUDA_SUCCESS {
                finish(self.stream, sys::cuStreamSynchronize(self.stream), pending);
            }
        }
        Ok(async { check("copy", outcome.await.map_err(|_| Error::Cancelled)?) })
    }

    /// Sets bytes to zero.
    ///
    /// # Safety
    /// They are this GPU's, and stay allocated until `kept` is dropped.
    pub async unsafe fn zero(
        &self,
        address: u64,
        bytes: usize,
        kept: impl Send + 'static,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        self.enqueue(kept, &|stream| unsafe { sys::cuMemsetD8Async(address, 0, bytes, stream) })?
            .await
    }

    /// Makes what NICs have written visible to the GPU's kernels.
    pub fn flush_rdma_writes(&self) -> Result<()> {
        if !self.needs_flush {
            return Ok(());
        }
        let _current = self.enter()?;
        let target = Target::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        let scope = Scope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
        // SAFETY: it takes no pointer.
        check("flush a NIC's writes", unsafe { sys::cuFlushGPUDirectRDMAWrites(target, scope) })
    }

    /// Waits for the work that is queued on one of the caller's streams.
    ///
    /// # Safety
    /// `stream` is a live `CUstream`, or the number of a default one.
    pub unsafe fn wait_for(&self, stream: usize) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe { driver::wait_for_stream(stream) }
    }
}
