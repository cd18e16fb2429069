//! An RDMA device and its one protection domain.
//!
//! librdmacm opens each device once for the whole process, so these are process-wide too. That lets
//! a buffer be registered once, whichever thread and queue then move it.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};
use std::{io, mem, slice};

use rdma_sys::{
    ibv_async_event, ibv_context, ibv_device_attr, ibv_device_cap_flags, ibv_event_type, ibv_pd,
};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::library::{load, loaded};
use super::memory::Region;
use super::{done, made, never_block};
use crate::PciPlace;
use crate::memory::{CallerMemory, Nic, Registrar};

/// With less than this, registering a host's or a target's usual buffers would fail under load.
const LEAST_LOCKED_BYTES: u64 = 1 << 30;

pub(in crate::rdma) struct Device {
    name: String,
    pub(in crate::rdma) place: PciPlace,
    pub(super) context: NonNull<ibv_context>,
    pub(super) domain: NonNull<ibv_pd>,
    pub(super) has_windows: bool,
    pub(super) registrar: Registrar,
    /// The RDMA reads that one queue pair may have under way, as their source and as their asker.
    pub(super) reads_served: u8,
    pub(super) reads_asked: u8,
    /// The queue pairs that have failed, and will take nothing more from their shared receive queue.
    drained: Mutex<BTreeSet<u32>>,
}

// SAFETY: verbs may be called on a context and a domain from any thread, and both live for ever.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// # Safety
    /// `context` is one of librdmacm's.
    pub(super) unsafe fn of(context: NonNull<ibv_context>) -> io::Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.iter().find(|device| device.context == context) {
            return Ok(device);
        }
        // The list holds every device open. It is never freed, so nor is this context.
        // SAFETY: the count is optional.
        unsafe { (loaded().rdma_get_devices)(std::ptr::null_mut()) };
        // SAFETY: the context is open, and the attributes are plain numbers.
        let (limits, domain) = unsafe {
            let mut limits: ibv_device_attr = mem::zeroed();
            let code = (loaded().ibv_query_device)(context.as_ptr(), &raw mut limits);
            done("query the RDMA device", code)?;
            never_block(context.as_ref().async_fd)?;
            (limits, made("make a protection domain", (loaded().ibv_alloc_pd)(context.as_ptr()))?)
        };
        let windows = ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2A
            | ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        // librdmacm gives 255 a meaning of its own.
        let depth = |most: i32| u8::try_from(most.min(128)).unwrap_or(0);
        // SAFETY: an open context has a device, whose names end in NULs.
        let (name, folder) = unsafe {
            let text =
                |name: &[c_char]| CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned();
            let device = &*context.as_ref().device;
            (text(&device.name), text(&device.ibdev_path))
        };
        let device = Box::leak(Box::new(Self {
            name,
            place: PciPlace::of(&Path::new(&folder).join("device")),
            context,
            domain,
            has_windows: limits.device_cap_flags & windows.0 != 0,
            reads_served: depth(limits.max_qp_rd_atom),
            reads_asked: depth(limits.max_qp_init_rd_atom),
            drained: Mutex::default(),
            registrar: Registrar::default(),
        }));
        open.push(device);
        Ok(device)
    }

    /// Whether the device has said, since the last call that returned true, that this failed queue
    /// pair has taken its last shared receive.
    pub(in crate::rdma) fn take_drained(&self, pair_number: u32) -> bool {
        let mut drained = self.drained.lock().unwrap_or_else(PoisonError::into_inner);
        let mut event = mem::MaybeUninit::<ibv_async_event>::zeroed();
        // SAFETY: the context is open. An event's queue pair can't be destroyed before the event is
        // acknowledged. The type is read as a number, since a kernel may have more than the enum.
        unsafe {
            let event = event.as_mut_ptr();
            while (loaded().ibv_get_async_event)(self.context.as_ptr(), event) == 0 {
                let kind = (&raw const (*event).event_type).cast::<u32>().read();
                if kind == ibv_event_type::IBV_EVENT_QP_LAST_WQE_REACHED as u32 {
                    drained.insert((*(*event).element.qp).qp_num);
                }
                (loaded().ibv_ack_async_event)(event);
            }
        }
        drained.remove(&pair_number)
    }
}

fn with_contexts<T>(look: impl FnOnce(&[*mut ibv_context]) -> io::Result<T>) -> io::Result<T> {
    let (library, mut count) = (load()?, 0);
    // SAFETY: it writes only the count.
    let list = unsafe { (library.rdma_get_devices)(&raw mut count) };
    if list.is_null() {
        return Err(no_device());
    }
    // SAFETY: the list has that many entries until it is freed.
    let contexts = unsafe { slice::from_raw_parts(list, count.try_into().unwrap_or(0)) };
    let result = if contexts.is_empty() { Err(no_device()) } else { look(contexts) };
    // SAFETY: the slice is no longer used.
    unsafe { (library.rdma_free_devices)(list) };
    result
}

pub(super) fn no_device() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "there is no RDMA device; see `rdma link`")
}

/// Whether this process has the libraries, a device, and the right to pin its buffers.
pub(crate) fn check_available() -> io::Result<()> {
    with_contexts(|_| Ok(()))?;
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    match getrlimit(Resource::Memlock).current {
        Some(bytes) if bytes < LEAST_LOCKED_BYTES && !is_exempt => Err(io::Error::other(format!(
            "only {} KiB of memory may be locked; set `ulimit -l unlimited`",
            bytes >> 10
        ))),
        _ => Ok(()),
    }
}

pub(crate) fn register_everywhere(memory: &CallerMemory) -> io::Result<Vec<Nic>> {
    let register = |context| {
        // SAFETY: librdmacm listed it.
        let device = unsafe { Device::of(context) }?;
        let region = memory.registration(&device.registrar, |whole| match &memory.device {
            Some(gpu) => Region::of_gpu(device, whole, gpu),
            None => Region::new(device, whole),
        })?;
        let (name, place) = (device.name.clone(), device.place.clone());
        Ok(Nic { name, place, by_dma_buf: region.by_dma_buf })
    };
    with_contexts(|contexts| {
        let tried = contexts.iter().copied().filter_map(NonNull::new).map(register);
        let (taken, refused): (Vec<_>, Vec<_>) = tried.partition(Result::is_ok);
        if taken.is_empty() { refused } else { taken }.into_iter().collect()
    })
}
