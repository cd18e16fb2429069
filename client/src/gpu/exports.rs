//! GPU memory that NICs have registered, kept from one read to the next.
//!
//! An entry serves only the segment that it was made for, which CUDA's ids tell from a later one
//! at the same address. A registration holds its memory even after the program frees it, so a
//! thread drops those of freed memory each second.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUmemRangeHandleType, CUpointer_attribute, CUresult};
use sluicefs_fabric::{CallerMemory, DeviceMemory, Nic};

use super::device::Current;
use super::driver::check;
use super::{Found, Gpu, Segment, find};
use crate::error::{Error, Result};
use crate::fork::PerProcess;
use crate::library::count;
use crate::lock::Mutex;

/// Beyond this, the one that was used longest ago makes way.
const MAX_ENTRIES: usize = 4096;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A segment, widened to whole host pages, as NICs have it.
pub struct Export {
    pub memory: Arc<CallerMemory>,
    pub address: u64,
    pub nics: Vec<Nic>,
}

#[derive(Default)]
struct Cache {
    /// By the segment's first address.
    entries: BTreeMap<u64, Entry>,
    uses: u64,
    is_swept: bool,
}

struct Entry {
    segment: Segment,
    /// A refusal is kept too, so that each read doesn't meet it again.
    export: Result<Arc<Export>>,
    last_use: u64,
}

static CACHE: PerProcess<Mutex<Cache>> = PerProcess::new();

/// The segment's registration, or why it can have none.
pub fn export(segment: &Segment) -> Result<Arc<Export>> {
    let mut cache = CACHE.get().lock();
    let Cache { entries, uses, is_swept } = &mut *cache;
    *uses += 1;
    let start = segment.addresses.start;
    if let Some(entry) = entries.get_mut(&start).filter(|entry| entry.segment == *segment) {
        entry.last_use = *uses;
        return entry.export.clone();
    }
    entries.remove(&start);
    if entries.len() >= MAX_ENTRIES {
        let oldest = entries.values().map(|entry| entry.last_use).min();
        entries.retain(|_, entry| Some(entry.last_use) != oldest);
    }
    let export = register(segment).map(Arc::new);
    if !*is_swept {
        *is_swept = std::thread::Builder::new().name("gpu-sweep".into()).spawn(sweep).is_ok();
    }
    entries
        .insert(start, Entry { segment: segment.clone(), export: export.clone(), last_use: *uses });
    export
}

/// Drops the registrations that touch these addresses, once no read is using them.
pub fn forget_exports(addresses: Range<u64>) {
    let is_apart = |it: &Range<u64>| it.end <= addresses.start || addresses.end <= it.start;
    CACHE.get().lock().entries.retain(|_, entry| is_apart(&entry.segment.addresses));
}

fn sweep() {
    loop {
        std::thread::sleep(SWEEP_INTERVAL);
        let mut cache = CACHE.get().lock();
        cache.entries.retain(
            |&start, entry| matches!(find(start), Ok(Found::Device(now)) if now == entry.segment),
        );
        if cache.entries.is_empty() {
            cache.is_swept = false;
            return;
        }
    }
}

fn register(segment: &Segment) -> Result<Export> {
    let gpu = Gpu::get(segment.ordinal)?;
    let managed =
        segment.is_managed.then_some("no NIC can write to managed memory; use cudaMalloc");
    if let Some(why) = gpu.no_rdma.or(managed) {
        return Err(Error::local(libc::EOPNOTSUPP, why));
    }
    let page = rustix::param::page_size() as u64;
    let address = segment.addresses.start / page * page;
    let bytes = usize::try_from(segment.addresses.end.next_multiple_of(page) - address);
    let bytes = bytes.expect("it lies in this address space");
    let current = gpu.enter()?;
    order_copies(&current, segment.addresses.start)?;
    let dma_buf = gpu.exports_dma_buf.then(|| dma_buf(&current, address, bytes)).flatten();
    let start = ptr::without_provenance_mut(address.try_into().expect("as above"));
    let whole = NonNull::slice_from_raw_parts(NonNull::new(start).expect("it is allocated"), bytes);
    // SAFETY: a read lends only bytes of segments that it has just found.
    let memory = unsafe {
        CallerMemory::on_device(whole, DeviceMemory { dma_buf, place: gpu.place.clone() })
    };
    let nics = memory.register().map_err(|why| Error::local(libc::EOPNOTSUPP, why))?;
    count(|counters| counters.gpu_registrations += 1);
    Ok(Export { memory, address, nics })
}

/// Has the program's plain copies end before they return, or one could land on top of a NIC's write.
fn order_copies(_: &Current, address: u64) -> Result<()> {
    let (on, mut flags) = (1u32, 0);
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
    // SAFETY: the calls touch only those two numbers.
    unsafe {
        if sys::cuPointerSetAttribute((&raw const on).cast(), attribute, address)
            == CUresult::CUDA_SUCCESS
        {
            return Ok(());
        }
        // Memory from `cuMemMap` has no such attribute, but its context has.
        check("read the context's flags", sys::cuCtxGetFlags(&raw mut flags))?;
        check(
            "order copies",
            sys::cuCtxSetFlags(flags | sys::CUctx_flags::CU_CTX_SYNC_MEMOPS as u32),
        )
    }
}

fn dma_buf(_: &Current, address: u64, bytes: usize) -> Option<OwnedFd> {
    let (mut fd, kind): (c_int, _) =
        (-1, CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
    // SAFETY: it writes only the descriptor, which is then ours.
    unsafe {
        let result =
            sys::cuMemGetHandleForAddressRange((&raw mut fd).cast(), address, bytes, kind, 0);
        (result == CUresult::CUDA_SUCCESS).then(|| OwnedFd::from_raw_fd(fd))
    }
}
