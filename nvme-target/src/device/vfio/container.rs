//! The one address space that all of a process's drives share, so that a buffer is mapped, and
//! counted as locked memory, once. It is global because an IOMMU group can be opened only once.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sluicefs_fabric::Buffer;
use sluicefs_fabric::memory::Registrar;

use super::iova::IovaSpace;
use super::{PciAddress, sys};
use crate::device::BLOCK_BYTES;

static OPEN: Mutex<Option<Open>> = Mutex::new(None);

/// The kernel forgets a container's mappings when its last group leaves, so the two end together.
struct Open {
    container: Arc<Container>,
    groups: BTreeMap<u32, (File, BTreeSet<PciAddress>)>,
}

pub(super) struct Container {
    file: File,
    space: Mutex<IovaSpace>,
    registrar: Registrar,
}

/// A process's sole right to one drive.
pub(super) struct Claim {
    pub container: Arc<Container>,
    group: u32,
    address: PciAddress,
}

/// Memory that drives can reach, until this is dropped.
pub(super) struct Mapping {
    container: Weak<Container>,
    pub iova: u64,
    bytes: u64,
}

/// Fails with `ResourceBusy` while anything else has the group.
pub(super) fn open_group(group: u32) -> io::Result<File> {
    open_node(&format!("/dev/vfio/{group}"))
}

fn open_node(path: &str) -> io::Result<File> {
    let opened = File::options().read(true).write(true).open(path);
    opened.map_err(|error| io::Error::new(error.kind(), format!("{path}: {error}")))
}

impl Claim {
    /// Also returns the drive's descriptor, which must be closed first. Fails with `ResourceBusy`
    /// if the drive is taken.
    pub fn new(address: PciAddress, group: u32) -> io::Result<(Self, File)> {
        let mut slot = OPEN.lock();
        let mut open = slot.take().map_or_else(Open::new, Ok)?;
        let device = open.add(address, group);
        let claimed = device
            .map(|file| (Self { container: Arc::clone(&open.container), group, address }, file));
        *slot = open.without_idle_groups();
        claimed
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut slot = OPEN.lock();
        let mut open = slot.take().expect("a claim keeps the container open");
        open.groups.get_mut(&self.group).expect("and its group").1.remove(&self.address);
        *slot = open.without_idle_groups();
    }
}

impl Open {
    fn new() -> io::Result<Self> {
        let (file, space) = (open_node("/dev/vfio/vfio")?, IovaSpace::new().into());
        let container = Arc::new(Container { file, space, registrar: Registrar::default() });
        Ok(Self { container, groups: BTreeMap::new() })
    }

    fn add(&mut self, address: PciAddress, group: u32) -> io::Result<File> {
        let is_first = self.groups.is_empty();
        let (file, members) = match self.groups.entry(group) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert((self.container.admit(group, is_first)?, [].into())),
        };
        if members.contains(&address) {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let device = sys::open_device(file, address)?;
        members.insert(address);
        Ok(device)
    }

    fn without_idle_groups(mut self) -> Option<Self> {
        self.groups.retain(|_, (_, members)| !members.is_empty());
        (!self.groups.is_empty()).then_some(self)
    }
}

impl Container {
    fn admit(&self, group: u32, is_first: bool) -> io::Result<File> {
        let file = open_group(group)?;
        if !sys::is_viable(&file)? {
            let cause = format!("the kernel drives another member of its IOMMU group {group}");
            return Err(io::Error::other(cause));
        }
        // A group can bring reserved ranges, in which nothing may be mapped meanwhile.
        let mut space = self.space.lock();
        sys::join(&file, &self.file)?;
        if is_first {
            sys::start_iommu(&self.file)?;
        }
        space.restrict(&sys::usable_ranges(&self.file)?);
        Ok(file)
    }

    /// # Safety
    /// The memory outlives the mapping, and no command names a part that is borrowed.
    pub unsafe fn map(self: &Arc<Self>, memory: NonNull<[u8]>) -> io::Result<Mapping> {
        let (mut space, bytes) = (self.space.lock(), memory.len() as u64);
        let iova = space.take(bytes).ok_or_else(|| io::Error::other("the IOMMU is full"))?;
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { sys::map(&self.file, memory, iova) } {
            space.give_back(iova, bytes);
            // The kind is dropped: a store takes `StorageFull` to be about the drive.
            return Err(io::Error::other(match error.kind() {
                io::ErrorKind::OutOfMemory => "memory can't be pinned (raise `ulimit -l`)".into(),
                io::ErrorKind::StorageFull => {
                    "too many buffers are mapped (raise vfio_iommu_type1's dma_entry_limit)".into()
                }
                _ => format!("the IOMMU can't map a buffer ({error})"),
            }));
        }
        Ok(Mapping { container: Arc::downgrade(self), iova, bytes })
    }

    /// Where drives find `buffer`. It is mapped the first time that its memory is used.
    pub fn iova_of(self: &Arc<Self>, buffer: &Buffer) -> io::Result<u64> {
        // SAFETY: a registration is dropped before its memory is freed, and a queue owns each
        // buffer for as long as a command names it.
        let map = |memory: NonNull<[u8]>| unsafe { Ok((self.map(memory)?, memory.addr().get())) };
        let mapped: io::Result<&(Mapping, usize)> = buffer.registration(&self.registrar, map);
        let (mapping, start) = mapped?;
        // Only a buffer that is lent from a caller's memory starts elsewhere.
        match buffer.address() - start {
            offset if offset.is_multiple_of(BLOCK_BYTES) => Ok(mapping.iova + offset as u64),
            _ => Err(io::Error::other("the buffer does not start on a page")),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // If it can't be unmapped, the kernel keeps the pages and the address stays taken.
        if let Some(container) = self.container.upgrade()
            && sys::unmap(&container.file, self.iova, self.bytes).is_ok()
        {
            container.space.lock().give_back(self.iova, self.bytes);
        }
    }
}
