//! The kernel's calls for VFIO, and for a drive that its own driver has.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::{self, NonNull};

use sluicefs_proto::nvme::{AdminCommand, HealthLog, log_page};
use vfio_bindings::bindings::vfio::{
    VFIO_BASE, VFIO_DMA_MAP_FLAG_READ, VFIO_DMA_MAP_FLAG_WRITE, VFIO_GROUP_FLAGS_VIABLE,
    VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE, VFIO_TYPE, VFIO_TYPE1v2_IOMMU, vfio_group_status,
    vfio_info_cap_header, vfio_iommu_type1_dma_map, vfio_iommu_type1_dma_unmap,
    vfio_iommu_type1_info, vfio_iommu_type1_info_cap_iova_range, vfio_iova_range, vfio_region_info,
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::PciAddress;

const fn vfio(number: u32) -> libc::Ioctl {
    libc::_IO(VFIO_TYPE as u32, VFIO_BASE + number)
}

const SET_IOMMU: libc::Ioctl = vfio(2);
const GROUP_GET_STATUS: libc::Ioctl = vfio(3);
const GROUP_SET_CONTAINER: libc::Ioctl = vfio(4);
const GROUP_GET_DEVICE_FD: libc::Ioctl = vfio(6);
const DEVICE_GET_REGION_INFO: libc::Ioctl = vfio(8);
const DEVICE_RESET: libc::Ioctl = vfio(11);
const IOMMU_GET_INFO: libc::Ioctl = vfio(12);
const IOMMU_MAP_DMA: libc::Ioctl = vfio(13);
const IOMMU_UNMAP_DMA: libc::Ioctl = vfio(14);

/// `nvme_passthru_cmd` is a submission entry with the data's address and length in place of its
/// pointers, then a timeout and the result.
type Passthrough = [u32; 18];
const NVME_ADMIN_COMMAND: libc::Ioctl = libc::_IOWR::<Passthrough>(b'N' as u32, 0x41);

/// # Safety
/// `argument` is what `request` takes.
unsafe fn call<T>(file: &File, request: libc::Ioctl, argument: *mut T) -> io::Result<i32> {
    // SAFETY: the caller's promise.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request, argument) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn argsz<T>() -> u32 {
    u32::try_from(size_of::<T>()).expect("arguments are small")
}

/// Whether no other driver has a member of the group.
pub(super) fn is_viable(group: &File) -> io::Result<bool> {
    let mut status = vfio_group_status { argsz: argsz::<vfio_group_status>(), flags: 0 };
    // SAFETY: it fills this structure.
    unsafe { call(group, GROUP_GET_STATUS, &raw mut status) }?;
    Ok(status.flags & VFIO_GROUP_FLAGS_VIABLE != 0)
}

pub(super) fn join(group: &File, container: &File) -> io::Result<()> {
    let mut descriptor = container.as_raw_fd();
    // SAFETY: it reads a descriptor.
    unsafe { call(group, GROUP_SET_CONTAINER, &raw mut descriptor) }.map(drop)
}

pub(super) fn start_iommu(container: &File) -> io::Result<()> {
    let kind = ptr::without_provenance_mut::<u8>(VFIO_TYPE1v2_IOMMU as usize);
    // SAFETY: it takes a number.
    unsafe { call(container, SET_IOMMU, kind) }.map(drop)
}

pub(super) fn open_device(group: &File, address: PciAddress) -> io::Result<File> {
    let name = CString::new(address.to_string())?;
    // SAFETY: it reads a string, and returns a new descriptor that nothing else owns.
    unsafe { Ok(File::from_raw_fd(call(group, GROUP_GET_DEVICE_FD, name.as_ptr().cast_mut())?)) }
}

pub(super) fn region(device: &File, index: u32) -> io::Result<vfio_region_info> {
    let mut info = vfio_region_info { argsz: argsz::<vfio_region_info>(), index, ..<_>::default() };
    // SAFETY: it fills no more than `argsz` bytes.
    unsafe { call(device, DEVICE_GET_REGION_INFO, &raw mut info) }?;
    Ok(info)
}

pub(super) fn reset(device: &File) -> io::Result<()> {
    // SAFETY: it takes nothing.
    unsafe { call(device, DEVICE_RESET, ptr::null_mut::<u8>()) }.map(drop)
}

/// The addresses that the container's IOMMUs can map.
pub(super) fn usable_ranges(container: &File) -> io::Result<Vec<Range<u64>>> {
    type Ranges = vfio_iommu_type1_info_cap_iova_range;
    type Info = [u8; 16 << 10];
    fn field<T: FromBytes>(info: &[u8], at: usize) -> Option<T> {
        T::read_from_prefix(info.get(at..)?).ok().map(|(value, _)| value)
    }

    let mut info: Info = [0; _];
    info[..4].copy_from_slice(&argsz::<Info>().to_ne_bytes());
    // SAFETY: it fills no more bytes than the first field allows.
    unsafe { call(container, IOMMU_GET_INFO, &raw mut info) }?;
    let size = |at| field::<u32>(&info, at).map(|size| size as usize);
    let page_sizes = field::<u64>(&info, offset_of!(vfio_iommu_type1_info, iova_pgsizes));
    if page_sizes.is_none_or(|sizes| sizes.trailing_zeros() > 12) {
        return Err(io::Error::other("the IOMMU can't map pages of 4 KiB"));
    }
    let find = || {
        let mut at = size(offset_of!(vfio_iommu_type1_info, cap_offset)).filter(|&at| at > 0)?;
        while u32::from(field::<u16>(&info, at)?) != VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE {
            at = size(at + offset_of!(vfio_info_cap_header, next)).filter(|&next| next > at)?;
        }
        let range = |index: usize| {
            let at = at + offset_of!(Ranges, iova_ranges) + index * size_of::<vfio_iova_range>();
            field::<[u64; 2]>(&info, at).map(|[first, last]| first..last.saturating_add(1))
        };
        (0..size(at + offset_of!(Ranges, nr_iovas))?).map(range).collect::<Option<_>>()
    };
    find().ok_or_else(|| io::Error::other("the kernel doesn't list the IOMMU's ranges"))
}

/// Pins `memory` and lets the container's drives reach it at `iova`.
///
/// # Safety
/// The memory stays allocated until it is unmapped, and no command names a part that is borrowed.
pub(super) unsafe fn map(container: &File, memory: NonNull<[u8]>, iova: u64) -> io::Result<()> {
    let mut map = vfio_iommu_type1_dma_map {
        argsz: argsz::<vfio_iommu_type1_dma_map>(),
        flags: VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
        vaddr: memory.cast::<u8>().expose_provenance().get() as u64,
        iova,
        size: memory.len() as u64,
    };
    // SAFETY: it reads this structure, and the caller answers for the memory.
    unsafe { call(container, IOMMU_MAP_DMA, &raw mut map) }.map(drop)
}

pub(super) fn unmap(container: &File, iova: u64, size: u64) -> io::Result<()> {
    let argsz = argsz::<vfio_iommu_type1_dma_unmap>();
    let mut unmap = vfio_iommu_type1_dma_unmap { argsz, iova, size, ..<_>::default() };
    // SAFETY: with no flag, it reads and fills only this structure.
    unsafe { call(container, IOMMU_UNMAP_DMA, &raw mut unmap) }.map(drop)
}

pub(super) fn health_command() -> AdminCommand {
    let bytes = size_of::<HealthLog>() as u64;
    AdminCommand::GetLogPage { page: log_page::HEALTH, offset: 0, bytes }
}

/// Reads the health page through the kernel's driver. `controller` is such as `/dev/nvme0`.
pub(super) fn kernel_health(controller: &File) -> io::Result<HealthLog> {
    let (sqe, mut log) = (health_command().encode(), HealthLog::new_zeroed());
    let address = (&raw mut log).expose_provenance() as u64;
    let mut command: Passthrough = [0; _];
    command.as_mut_bytes()[0] = sqe.opcode;
    command[6..8].as_mut_bytes().copy_from_slice(&address.to_ne_bytes());
    [command[1], command[9], command[10]] = [sqe.nsid.get(), argsz::<HealthLog>(), sqe.cdw10.get()];
    // SAFETY: it reads the command, and fills its result and the page, whose length it is given.
    match unsafe { call(controller, NVME_ADMIN_COMMAND, &raw mut command) }? {
        0 => Ok(log),
        status => Err(io::Error::other(format!("it answered with status {status:#x}"))),
    }
}
