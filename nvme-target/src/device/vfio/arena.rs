//! The driver's own memory, which it shares with the drive: an area for each queue pair.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};
use zerocopy::{FromBytes, IntoBytes};

use super::HUGE_PAGE_BYTES;
use super::container::{Container, Mapping};

pub(super) const AREA_BYTES: usize = 288 << 10;

/// Areas are cut from huge pages and reused.
#[derive(Default)]
pub(super) struct Arena {
    free: Vec<Area>,
}

/// Page-aligned memory that the drive may change at any time, so it is never borrowed.
pub(super) struct Area {
    slab: Arc<Slab>,
    offset: usize,
}

struct Slab {
    /// It ends before the memory does.
    mapping: Mapping,
    memory: Memory,
}

struct Memory(NonNull<u8>);

// SAFETY: areas don't overlap, and each is written only through an exclusive reference.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Arena {
    pub fn take(&mut self, container: &Arc<Container>) -> io::Result<Area> {
        if self.free.is_empty() {
            let memory = Memory::new()?;
            let whole = NonNull::slice_from_raw_parts(memory.0, HUGE_PAGE_BYTES);
            // SAFETY: a slab drops its mapping first, and its memory is never borrowed.
            let slab = Arc::new(Slab { mapping: unsafe { container.map(whole) }?, memory });
            let area = |index| Area { slab: Arc::clone(&slab), offset: index * AREA_BYTES };
            self.free.extend((0..HUGE_PAGE_BYTES / AREA_BYTES).map(area));
        }
        Ok(self.free.pop().expect("a slab holds an area"))
    }

    /// The drive must know of no queue in it.
    pub fn give_back(&mut self, area: Area) {
        self.free.push(area);
    }
}

impl Area {
    pub fn iova(&self, offset: usize) -> u64 {
        self.slab.mapping.iova + (self.offset + offset) as u64
    }

    fn place<T>(&self, offset: usize) -> NonNull<T> {
        assert!(offset + size_of::<T>() <= AREA_BYTES && offset.is_multiple_of(align_of::<T>()));
        // SAFETY: the offset lies within the slab.
        unsafe { self.slab.memory.0.add(self.offset + offset).cast() }
    }

    pub fn read<T: FromBytes>(&self, offset: usize) -> T {
        // SAFETY: it is in bounds and aligned, and any bytes make a `T`.
        unsafe { self.place::<T>(offset).read_volatile() }
    }

    pub fn write<T: IntoBytes>(&mut self, offset: usize, value: T) {
        // SAFETY: it is in bounds and aligned, and nothing borrows it.
        unsafe { self.place::<T>(offset).write_volatile(value) }
    }
}

impl Memory {
    /// A reserved huge page if the system has one to spare, and otherwise small pages.
    fn new() -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that overlaps nothing.
        let map = |flags| unsafe {
            mm::mmap_anonymous(ptr::null_mut(), HUGE_PAGE_BYTES, access, MapFlags::SHARED | flags)
        };
        let start = map(MapFlags::HUGETLB | MapFlags::HUGE_2MB).or_else(|_| map(MapFlags::empty()));
        Ok(Self(NonNull::new(start?.cast()).expect("a mapping is not at zero")))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its last area is gone.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), HUGE_PAGE_BYTES) };
    }
}

/// Keeps accesses to memory and to registers in order, as a drive sees them.
pub(super) fn barrier() {
    use std::sync::atomic::{self, Ordering::SeqCst};
    if cfg!(target_arch = "x86_64") {
        // Its stores pass no store, and its loads no load.
        atomic::compiler_fence(SeqCst);
    } else {
        atomic::fence(SeqCst);
    }
    // A fence there orders only the processors, and a drive lies outside their domain.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction changes no register and no memory.
    unsafe {
        std::arch::asm!("dmb osh", options(nostack, preserves_flags));
    }
}
