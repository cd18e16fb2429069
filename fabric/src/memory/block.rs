//! One owned run of initialised, page-aligned memory.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::PAGE_BYTES;
use super::registration::{Entry, Registrations};

/// Blocks of this size or more are mappings of their own, so that freeing one shrinks the process.
pub(super) const MAPPED_BYTES: usize = 128 << 10;

const HUGE_PAGE_BYTES: usize = 2 << 20;

pub(crate) struct Block {
    start: NonNull<u8>,
    bytes: usize,
    pub(super) registrations: Registrations,
}

// SAFETY: a block is the only owner of its memory, as a `Box<[u8]>` is.
unsafe impl Send for Block {}
// SAFETY: a shared block hands out only shared slices.
unsafe impl Sync for Block {}

impl Block {
    pub(crate) fn zeroed(bytes: usize) -> Self {
        assert!(bytes > 0 && bytes.is_multiple_of(PAGE_BYTES));
        let start = if bytes < MAPPED_BYTES {
            // SAFETY: the layout's size is not zero.
            NonNull::new(unsafe { alloc::alloc_zeroed(layout(bytes)) })
        } else if bytes < HUGE_PAGE_BYTES {
            map(bytes)
        } else {
            map_huge(bytes)
        };
        let start = start.unwrap_or_else(|| alloc::handle_alloc_error(layout(bytes)));
        Self { start, bytes, registrations: Registrations::default() }
    }

    /// Asks that a new mapping's pages come from this NUMA node, whichever thread first touches them.
    /// A smaller block has been zeroed, and so placed, by the thread that made it.
    pub(super) fn prefer_numa_node(&self, node: u32) {
        let Some(mask) = 1u64.checked_shl(node).filter(|_| self.bytes >= MAPPED_BYTES) else {
            return;
        };
        let (start, policy) = (self.start.as_ptr(), libc::c_long::from(libc::MPOL_PREFERRED));
        // SAFETY: the range is ours, and only the mask is read. If it is refused, the first touch decides.
        unsafe {
            libc::syscall(
                libc::SYS_mbind,
                start,
                self.bytes,
                policy,
                &raw const mask,
                65usize,
                0usize,
            )
        };
    }

    /// How many blocks of `bytes` it takes to fill a huge page, or one if they are too small to map.
    pub(super) fn per_huge_page(bytes: usize) -> usize {
        let is_separable =
            bytes >= MAPPED_BYTES && bytes.is_multiple_of(rustix::param::page_size());
        if is_separable { HUGE_PAGE_BYTES.div_ceil(bytes) } else { 1 }
    }

    /// Parts a new mapping into two that can be freed apart.
    pub(super) fn split_off(&mut self, bytes: usize) -> Self {
        assert!(bytes >= MAPPED_BYTES && self.bytes >= bytes + MAPPED_BYTES);
        assert!([bytes, self.bytes].iter().all(|it| it.is_multiple_of(rustix::param::page_size())));
        self.bytes -= bytes;
        // SAFETY: the offset lies within the mapping, and `self` no longer covers what follows it.
        let start = unsafe { self.start.add(self.bytes) };
        Self { start, bytes, registrations: Registrations::default() }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the block owns this many bytes, which were zeroed when it was made.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.bytes) }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.bytes) }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes
    }

    pub(crate) fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.bytes)
    }

    pub(super) fn into_raw(self) -> (NonNull<u8>, *mut Entry) {
        let mut block = std::mem::ManuallyDrop::new(self);
        (block.start, std::mem::take(&mut block.registrations).into_raw())
    }

    /// # Safety
    /// The pointers came from [`Self::into_raw`] on a block of `bytes`, and are used only this once.
    pub(super) unsafe fn from_raw(start: NonNull<u8>, first: *mut Entry, bytes: usize) -> Self {
        // SAFETY: the caller's promise.
        Self { start, bytes, registrations: unsafe { Registrations::from_raw(first) } }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // Hardware must lose its way to the memory before anything else can be given it.
        self.registrations = Registrations::default();
        if self.bytes < MAPPED_BYTES {
            // SAFETY: `zeroed` allocated it with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout(self.bytes)) }
        } else {
            // SAFETY: the block owns the mapping, and no slice outlives the block.
            unsafe { unmap(self.start, self.bytes) }
        }
    }
}

/// The NUMA node that the calling thread runs on.
pub(super) fn numa_node() -> Option<u32> {
    let (mut node, unused) = (0u32, ptr::null_mut::<u32>());
    // SAFETY: it writes only the node.
    (unsafe { libc::syscall(libc::SYS_getcpu, unused, &raw mut node, unused) } == 0).then_some(node)
}

fn layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, PAGE_BYTES).expect("blocks are a few MiB at most")
}

fn map(bytes: usize) -> Option<NonNull<u8>> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks an address that overlaps nothing.
    let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) };
    NonNull::new(start.ok()?.cast())
}

/// The kernel gives huge pages only to aligned ranges, so this maps too much and trims both ends.
fn map_huge(bytes: usize) -> Option<NonNull<u8>> {
    let kept_bytes = bytes.next_multiple_of(rustix::param::page_size());
    let mapping = map(kept_bytes + HUGE_PAGE_BYTES)?;
    let lead_bytes = mapping.addr().get().wrapping_neg() % HUGE_PAGE_BYTES;
    // SAFETY: all three ranges lie inside the new mapping, to which nothing else refers.
    unsafe {
        let start = mapping.add(lead_bytes);
        unmap(mapping, lead_bytes);
        unmap(start.add(kept_bytes), HUGE_PAGE_BYTES - lead_bytes);
        // A kernel without huge pages refuses, and small ones serve as well.
        let _ = mm::madvise(start.as_ptr().cast(), kept_bytes, Advice::LinuxHugepage);
        Some(start)
    }
}

/// # Safety
/// The range is mapped, and nothing refers to it.
unsafe fn unmap(start: NonNull<u8>, bytes: usize) {
    if bytes > 0 {
        // SAFETY: the caller's promise. It fails only at the limit on mappings, and then leaks.
        let _ = unsafe { mm::munmap(start.as_ptr().cast(), bytes) };
    }
}
