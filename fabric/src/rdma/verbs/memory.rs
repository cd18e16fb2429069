//! Registered memory. No region is open to peers: they reach it only through a window.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::{io, slice};

use rdma_sys::{ibv_access_flags, ibv_mr};

use super::Device;
use super::library::{loaded, register_dma_buf};
use crate::memory::Block;
use crate::{Buffer, DeviceMemory, PAGE_BYTES};

/// One device's registration of some memory, which must outlive it.
pub(super) struct Region {
    raw: NonNull<ibv_mr>,
    pub(super) by_dma_buf: bool,
}

// SAFETY: a region is never changed, and any thread may deregister it.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

/// Registered bytes, as a work request names them. It does not keep them alive.
#[derive(Clone, Copy)]
pub(in crate::rdma) struct Segment {
    pub(in crate::rdma) address: u64,
    pub(in crate::rdma) bytes: u32,
    pub(super) region: NonNull<ibv_mr>,
}

fn access(device: &Device) -> u32 {
    let binds = if device.has_windows { ibv_access_flags::IBV_ACCESS_MW_BIND.0 } else { 0 };
    ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 | binds
}

impl Region {
    pub(super) fn new(device: &Device, memory: NonNull<[u8]>) -> io::Result<Self> {
        let access = access(device);
        let (domain, start, bytes) = (device.domain.as_ptr(), memory.as_ptr().cast(), memory.len());
        // SAFETY: registering only pins the range, and the kernel checks that it is mapped.
        let raw = NonNull::new(unsafe { (loaded().ibv_reg_mr)(domain, start, bytes, access) });
        let raw = raw.ok_or_else(|| {
            let cause = io::Error::last_os_error();
            io::Error::other(format!("can't register {bytes} bytes: {cause}; check `ulimit -l`"))
        })?;
        Ok(Self { raw, by_dma_buf: false })
    }

    /// By its dma-buf or else, as `nvidia-peermem` allows, by its address.
    pub(super) fn of_gpu(
        device: &Device,
        memory: NonNull<[u8]>,
        gpu: &DeviceMemory,
    ) -> io::Result<Self> {
        let (domain, address) = (device.domain.as_ptr(), memory.addr().get() as u64);
        let raw = gpu.dma_buf.as_ref().zip(register_dma_buf()).and_then(|(fd, register)| {
            // SAFETY: the descriptor is open. Work requests will name its bytes by their addresses.
            NonNull::new(unsafe {
                register(domain, 0, memory.len(), address, fd.as_raw_fd(), access(device))
            })
        });
        match raw {
            Some(raw) => Ok(Self { raw, by_dma_buf: true }),
            None => Self::new(device, memory).map_err(|_| {
                io::Error::other(
                    "no RDMA device takes this GPU memory; use NVIDIA's open kernel module with \
                     Linux 5.12 or later, or load nvidia-peermem, and check that BAR1 has room",
                )
            }),
        }
    }

    fn segment(&self, address: usize, bytes: usize) -> Segment {
        let bytes = u32::try_from(bytes).expect("buffers are a few MiB at most");
        Segment { address: address as u64, bytes, region: self.raw }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is ours. No window is bound to it, since a queue holds a buffer until then.
        unsafe { (loaded().ibv_dereg_mr)(self.raw.as_ptr()) };
    }
}

impl Device {
    /// Registers the buffer's memory the first time, for as long as that lasts. It touches none of
    /// the buffer's bytes.
    pub(in crate::rdma) fn segment(
        &'static self,
        buffer: &Buffer,
        range: Range<usize>,
    ) -> io::Result<Segment> {
        assert!(range.start <= range.end && range.end <= buffer.len());
        let region = buffer.registration(&self.registrar, |memory| match buffer.device() {
            None => Region::new(self, memory),
            Some(_) => {
                Err(io::Error::other("this RDMA device has not registered the GPU's memory"))
            }
        })?;
        Ok(region.segment(buffer.address() + range.start, range.len()))
    }
}

/// Registered memory in equal slots, each of which is either the device's or ours.
pub(in crate::rdma) struct Slots {
    region: Region,
    block: Block,
    slot_bytes: usize,
    count: usize,
}

impl Slots {
    pub(in crate::rdma) fn new(
        device: &'static Device,
        count: usize,
        slot_bytes: usize,
    ) -> io::Result<Self> {
        let block = Block::zeroed((count * slot_bytes).next_multiple_of(PAGE_BYTES));
        let region = Region::new(device, block.memory())?;
        Ok(Self { region, block, slot_bytes, count })
    }

    fn start(&self, slot: usize) -> *mut u8 {
        assert!(slot < self.count);
        self.block.memory().as_ptr().cast::<u8>().wrapping_add(slot * self.slot_bytes)
    }

    pub(super) fn segment(&self, slot: usize) -> Segment {
        self.region.segment(self.start(slot).addr(), self.slot_bytes)
    }

    /// # Safety
    /// No receive is posted on the slot while the slice lives.
    pub(in crate::rdma) unsafe fn get(&self, slot: usize) -> &[u8] {
        // SAFETY: it lies within the block, and the device is not writing to it.
        unsafe { slice::from_raw_parts(self.start(slot), self.slot_bytes) }
    }

    /// Fills a slot that is used for sending.
    pub(in crate::rdma) fn fill(&mut self, slot: usize, bytes: &[u8]) -> Segment {
        // SAFETY: it lies within the block, which is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(slot), self.slot_bytes) }
            .copy_from_slice(bytes);
        self.segment(slot)
    }
}
