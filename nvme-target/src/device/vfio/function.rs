//! A PCI function that we have to ourselves: its registers, its right to DMA, and its reset.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};
use sluicefs_proto::nvme::register;
use vfio_bindings::bindings::vfio::{
    VFIO_PCI_BAR0_REGION_INDEX, VFIO_PCI_CONFIG_REGION_INDEX, VFIO_REGION_INFO_FLAG_MMAP,
};

use super::container::{Claim, Container};
use super::{PciAddress, sys};

/// The command register of the configuration space, and its bits.
const COMMAND: u64 = 4;
const MEMORY_SPACE: u16 = 1 << 1;
const BUS_MASTER: u16 = 1 << 2;
const NO_PIN_INTERRUPT: u16 = 1 << 10;

pub(super) struct Function {
    registers: NonNull<[u8]>,
    config_offset: u64,
    file: File,
    claim: Claim,
}

// SAFETY: the registers are reached only by single volatile accesses, which any thread may make.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// Fails with `ResourceBusy` if it is taken.
    pub fn open(address: PciAddress, group: u32) -> io::Result<Self> {
        let (claim, file) = Claim::new(address, group)?;
        let config_offset = sys::region(&file, VFIO_PCI_CONFIG_REGION_INDEX)?.offset;
        let bar = sys::region(&file, VFIO_PCI_BAR0_REGION_INDEX)?;
        let bytes = usize::try_from(bar.size).unwrap_or(0);
        if bar.flags & VFIO_REGION_INFO_FLAG_MMAP == 0 || bytes <= register::DOORBELLS {
            return Err(io::Error::other("its registers can't be mapped"));
        }
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // SAFETY: the kernel picks an address that overlaps nothing.
        let start = unsafe { mm::mmap(ptr::null_mut(), bytes, access, flags, &file, bar.offset) }?;
        let start = NonNull::new(start.cast()).expect("a mapping is not at zero");
        let registers = NonNull::slice_from_raw_parts(start, bytes);
        let function = Self { registers, config_offset, file, claim };
        // The registers fault until the function decodes its memory space.
        function.allow_dma(false)?;
        Ok(function)
    }

    pub fn container(&self) -> &Arc<Container> {
        &self.claim.container
    }

    pub fn register_bytes(&self) -> usize {
        self.registers.len()
    }

    fn register(&self, offset: usize) -> NonNull<u32> {
        assert!(offset.is_multiple_of(4) && offset < self.registers.len());
        // SAFETY: the offset lies within the mapping.
        unsafe { self.registers.cast::<u32>().byte_add(offset) }
    }

    pub fn read(&self, offset: usize) -> u32 {
        // SAFETY: it is mapped and aligned.
        u32::from_le(unsafe { self.register(offset).read_volatile() })
    }

    pub fn write(&self, offset: usize, value: u32) {
        // SAFETY: it is mapped and aligned.
        unsafe { self.register(offset).write_volatile(value.to_le()) }
    }

    /// In two halves, the lower first, since some drives take nothing wider.
    pub fn read_wide(&self, offset: usize) -> u64 {
        u64::from(self.read(offset)) | u64::from(self.read(offset + 4)) << 32
    }

    pub fn write_wide(&self, offset: usize, value: u64) {
        self.write(offset, (value & 0xffff_ffff) as u32);
        self.write(offset + 4, (value >> 32) as u32);
    }

    pub fn allow_dma(&self, allowed: bool) -> io::Result<()> {
        let (mut bytes, at) = ([0; 2], self.config_offset + COMMAND);
        self.file.read_exact_at(&mut bytes, at)?;
        let others = u16::from_le_bytes(bytes) & !BUS_MASTER | MEMORY_SPACE | NO_PIN_INTERRUPT;
        let command = if allowed { others | BUS_MASTER } else { others };
        self.file.write_all_at(&command.to_le_bytes(), at)
    }

    /// Resets the whole function, by whichever means the kernel has for it.
    pub fn reset(&self) -> io::Result<()> {
        sys::reset(&self.file)
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no pointer into it outlives a call.
        let _ = unsafe { mm::munmap(self.registers.as_ptr().cast(), self.registers.len()) };
    }
}
