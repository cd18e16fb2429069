//! What lies at a CUDA address.

use std::ffi::c_void;
use std::ops::Range;

use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute as Attribute, CUresult};

use super::Gpu;
use super::driver::{self, check};
use crate::error::{Error, Result};

/// The part of an allocation that has one piece of physical memory behind it. PyTorch's expandable
/// segments have many, and map and unmap them as they go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub addresses: Range<u64>,
    pub ordinal: u32,
    /// Neither id is ever used again, though the addresses are.
    pub(super) buffer_id: u64,
    pub(super) block_id: u64,
    /// Its pages move between the host and the GPU, so no NIC may have them.
    pub(super) is_managed: bool,
    allocation: u64,
}

pub enum Found {
    /// Memory that CUDA does not know, or knew and has freed.
    Nothing,
    PinnedHost,
    Device(Segment),
}

pub fn find(address: u64) -> Result<Found> {
    const ASKED: [Attribute; 6] = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    // A narrower value then fills the low bytes of its word.
    const { assert!(cfg!(target_endian = "little")) };
    driver::load()?;
    let (mut asked, mut values) = (ASKED, [0u64; 6]);
    let mut places = values.each_mut().map(|value| (&raw mut *value).cast::<c_void>());
    // SAFETY: no value is wider than its place.
    let result =
        unsafe { sys::cuPointerGetAttributes(6, asked.as_mut_ptr(), places.as_mut_ptr(), address) };
    if result == CUresult::CUDA_ERROR_NOT_INITIALIZED {
        return Ok(Found::Nothing);
    }
    check("describe the buffer", result)?;
    let [kind, ordinal, managed, buffer_id, allocation, bytes] = values;
    if kind == CUmemorytype::CU_MEMORYTYPE_HOST as u64 && managed == 0 {
        return Ok(Found::PinnedHost);
    } else if kind == 0 {
        return Ok(Found::Nothing);
    }
    // The call above is not documented to take these, and not all memory has them.
    let optional = |which| {
        let mut value = 0u64;
        // SAFETY: it writes only the value, and not if it fails.
        unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), which, address) };
        value
    };
    let block_id = optional(Attribute::CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID);
    let mapping = optional(Attribute::CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR);
    let mapped = optional(Attribute::CU_POINTER_ATTRIBUTE_MAPPING_SIZE);
    let mut addresses = allocation..allocation + bytes;
    if mapping > 0 && mapped > 0 {
        addresses = allocation.max(mapping)..addresses.end.min(mapping + mapped);
    }
    Ok(match u32::try_from(ordinal) {
        Ok(ordinal) if addresses.contains(&address) => {
            let is_managed = managed != 0;
            Found::Device(Segment {
                addresses,
                ordinal,
                buffer_id,
                block_id,
                is_managed,
                allocation,
            })
        }
        _ => Found::Nothing,
    })
}

/// Those that hold `length` bytes from `address` now. They must be of one allocation.
pub fn segments(address: u64, length: usize) -> Result<Vec<Segment>> {
    let (mut found, mut at) = (Vec::<Segment>::new(), address);
    while at - address < length as u64 {
        match find(at)? {
            Found::Device(next)
                if found.first().is_none_or(|first| {
                    (first.allocation, first.ordinal) == (next.allocation, next.ordinal)
                }) =>
            {
                at = next.addresses.end;
                found.push(next);
            }
            _ if found.is_empty() => {
                let why = "the buffer is not GPU memory of this process; it may have been freed";
                return Err(Error::local(libc::EFAULT, why));
            }
            _ => {
                let why = format!("the GPU buffer has {} bytes, not {length}", at - address);
                return Err(Error::local(libc::EFAULT, why));
            }
        }
    }
    Ok(found)
}

/// GPU memory that we own.
pub struct Allocation {
    gpu: &'static Gpu,
    pub address: u64,
}

impl Allocation {
    pub fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let (_current, mut address) = (gpu.enter()?, 0);
        // SAFETY: it writes only the address.
        check("allocate", unsafe { sys::cuMemAlloc_v2(&raw mut address, bytes) })?;
        Ok(Self { gpu, address })
    }

    /// Its first bytes, by a plain copy that shares nothing with a read's.
    pub fn copy_to(&self, bytes: &mut [u8]) -> Result<()> {
        let (_current, to) = (self.gpu.enter()?, bytes.as_mut_ptr().cast());
        // SAFETY: the driver checks its end, and ours has that length.
        check("copy", unsafe { sys::cuMemcpyDtoH_v2(to, self.address, bytes.len()) })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        super::forget_exports(self.address..self.address + 1);
        if let Ok(_current) = self.gpu.enter() {
            // SAFETY: it is ours, and no call that uses it outlives its borrow.
            unsafe { sys::cuMemFree_v2(self.address) };
        }
    }
}
