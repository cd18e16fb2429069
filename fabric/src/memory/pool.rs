//! Size classes, and the buffers that are lent from them.

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use sluicefs_proto::checksum::trailer_bytes;
use sluicefs_proto::shard::MAX_SHARD_BYTES;

use super::block::{self, Block, MAPPED_BYTES};
use super::caller::Loan;
use super::free_list::FreeList;
use super::{DeviceMemory, PAGE_BYTES, Registrar};

const CLASSES: usize = (MAX_SHARD_BYTES / PAGE_BYTES).ilog2() as usize + 1;

/// The largest buffer: a whole shard, its trailer, and three more pages.
pub const MAX_BUFFER_BYTES: usize = class_bytes(CLASSES - 1);

/// Mapped classes get spare pages, which cost nothing until touched, so that a power of two with
/// its trailer, rounded out to device blocks, doesn't spill into a class twice the size.
const fn class_bytes(class: usize) -> usize {
    let data_bytes = PAGE_BYTES << class;
    let spare_bytes = if data_bytes < MAPPED_BYTES { 0 } else { 3 * PAGE_BYTES };
    data_bytes + trailer_bytes(data_bytes).next_multiple_of(PAGE_BYTES) + spare_bytes
}

fn class_for(len: usize) -> usize {
    let sealed_bytes = len + trailer_bytes(len);
    (0..CLASSES).find(|&class| sealed_bytes <= class_bytes(class)).unwrap_or(CLASSES - 1)
}

/// Lends page-aligned buffers and keeps returned ones for reuse, the latest first. Clones share
/// one pool. It bounds only the free memory: callers bound what they have out on loan.
#[derive(Clone)]
pub struct BufferPool(Arc<Classes>);

struct Classes {
    free: [FreeList; CLASSES],
    free_bytes: AtomicUsize,
    retain_bytes: usize,
    numa_node: Option<u32>,
}

/// Initialised, page-aligned bytes at a stable address. Dropping it returns it to its pool.
/// One that [`CallerMemory`](super::CallerMemory) lends has the alignment that its caller chose.
pub struct Buffer {
    /// `None` if it is a loan, and while it is being dropped.
    block: Option<Block>,
    loan: Option<Box<Loan>>,
    len: usize,
    class: usize,
    pool: BufferPool,
}

impl BufferPool {
    /// A pool that keeps at most `retain_bytes` of free buffers.
    pub fn new(retain_bytes: usize) -> Self {
        Self::on(None, retain_bytes)
    }

    /// The same, with its memory on the NUMA node of the calling thread, which is pinned.
    pub fn local(retain_bytes: usize) -> Self {
        Self::on(block::numa_node(), retain_bytes)
    }

    fn on(numa_node: Option<u32>, retain_bytes: usize) -> Self {
        let list = |class| FreeList::new(class_bytes(class), retain_bytes / class_bytes(class));
        let free = std::array::from_fn(list);
        Self(Arc::new(Classes { free, free_bytes: AtomicUsize::new(0), retain_bytes, numa_node }))
    }

    /// A buffer of `len` bytes, which may hold an earlier user's data. Up to [`MAX_SHARD_BYTES`],
    /// its capacity has room for the checksum trailer of that many bytes.
    ///
    /// # Panics
    /// If `len` exceeds [`MAX_BUFFER_BYTES`].
    pub fn take(&self, len: usize) -> Buffer {
        assert!(len <= MAX_BUFFER_BYTES, "no buffer holds {len} bytes");
        let class = class_for(len);
        let block = self.0.pop(class).unwrap_or_else(|| self.0.make(class));
        Buffer { block: Some(block), loan: None, len, class, pool: self.clone() }
    }

    /// The capacity of the buffer that [`take`](Self::take) gives for `len`.
    pub fn capacity_for(len: usize) -> usize {
        class_bytes(class_for(len))
    }

    /// The capacity of the free buffers that the pool holds now.
    pub fn free_bytes(&self) -> usize {
        self.0.free_bytes.load(Relaxed)
    }
}

impl Classes {
    fn pop(&self, class: usize) -> Option<Block> {
        let block = self.free[class].pop()?;
        self.free_bytes.fetch_sub(block.len(), Relaxed);
        Some(block)
    }

    /// Cuts a huge page into blocks where there is room to keep the others. A device then moves a
    /// block as one or two segments, not hundreds, and the kernel pins one page.
    fn make(&self, class: usize) -> Block {
        let bytes = class_bytes(class);
        let others = Block::per_huge_page(bytes) - 1;
        if self.free_bytes.load(Relaxed) + others * bytes > self.retain_bytes {
            return self.zeroed(bytes);
        }
        let mut block = self.zeroed((others + 1) * bytes);
        (0..others).for_each(|_| self.give_back(class, block.split_off(bytes)));
        block
    }

    fn zeroed(&self, bytes: usize) -> Block {
        let block = Block::zeroed(bytes);
        if let Some(node) = self.numa_node {
            block.prefer_numa_node(node);
        }
        block
    }

    /// A full pool frees blocks of other sizes first. Otherwise a size that is no longer used would
    /// hold the whole allowance, and the size in use would be mapped afresh for every I/O.
    fn give_back(&self, class: usize, block: Block) {
        let bytes = block.len();
        if bytes > self.retain_bytes {
            return;
        }
        let grow = |free: usize| Some(free + bytes).filter(|&free| free <= self.retain_bytes);
        let mut evictions_left = bytes / PAGE_BYTES;
        while self.free_bytes.fetch_update(Relaxed, Relaxed, grow).is_err() {
            let mut others = (0..CLASSES).rev().filter(|&other| other != class);
            if evictions_left == 0 || others.find_map(|other| self.pop(other)).is_none() {
                return;
            }
            evictions_left -= 1;
        }
        if self.free[class].push(block).is_err() {
            self.free_bytes.fetch_sub(bytes, Relaxed);
        }
    }
}

impl Buffer {
    pub(super) fn lent(loan: Loan, pool: BufferPool) -> Self {
        Self { block: None, len: loan.memory().len(), loan: Some(Box::new(loan)), class: 0, pool }
    }

    fn loan(&self) -> &Loan {
        self.loan.as_ref().expect("a live buffer has a block or a loan")
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.loan.is_some()
    }

    /// Whether it is on a GPU, where it must not be dereferenced.
    pub fn is_on_device(&self) -> bool {
        self.device().is_some()
    }

    /// Has `receipt` dropped once a lent buffer's bytes are its lender's again. A pool's buffer
    /// drops it at once.
    pub fn add_receipt(&mut self, receipt: impl Send + Sync + 'static) {
        if let Some(loan) = &mut self.loan {
            let earlier = std::mem::replace(&mut loan.receipt, Box::new(()));
            loan.receipt = Box::new((earlier, receipt));
        }
    }

    pub(crate) fn device(&self) -> Option<&DeviceMemory> {
        self.loan.as_ref()?.lender.device.as_ref()
    }

    /// Its length. Like [`address`](Self::address), it makes no reference to the bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where its bytes are.
    pub fn address(&self) -> usize {
        self.block.as_ref().map_or_else(|| self.loan().memory(), Block::memory).addr().get()
    }

    /// The most that [`set_len`](Self::set_len) accepts. From a pool, a whole number of pages.
    pub fn capacity(&self) -> usize {
        self.loan.as_ref().map_or(class_bytes(self.class), |loan| loan.memory().len())
    }

    /// Changes the length, and neither the address nor any byte.
    ///
    /// # Panics
    /// If `len` exceeds the capacity.
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity(), "{len} bytes exceed the capacity of {}", self.capacity());
        self.len = len;
    }

    /// What `registrar` has recorded about this buffer's memory, such as a NIC's key for it. The
    /// first time, `make` is given the whole capacity to register. The result stays with the memory
    /// through every trip to the pool, and is dropped, on any thread, before the memory is freed.
    /// Finding it again takes no lock and no allocation. If threads race, one result is kept.
    pub fn registration<R: Any + Send + Sync, E>(
        &self,
        registrar: &Registrar,
        make: impl FnOnce(NonNull<[u8]>) -> Result<R, E>,
    ) -> Result<&R, E> {
        let (registrations, memory) = match &self.block {
            Some(block) => (&block.registrations, block.memory()),
            None => (&self.loan().lender.registrations, self.loan().lender.memory),
        };
        registrations.get_or_make(registrar, || make(memory))
    }

    pub(super) fn pool(&self) -> &BufferPool {
        &self.pool
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.block.as_ref().map_or_else(|| self.loan().bytes(), Block::bytes)[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let bytes = match &mut self.block {
            Some(block) => block.bytes_mut(),
            None => self.loan.as_mut().expect("a live buffer has a block or a loan").bytes_mut(),
        };
        &mut bytes[..self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(mut block) = self.block.take() {
            block.registrations.prune();
            self.pool.0.give_back(self.class, block);
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len, self.capacity())
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferPool({} of {} bytes free)", self.free_bytes(), self.0.retain_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_gets_aligned_memory_with_room_for_its_trailer() {
        let pool = BufferPool::new(0);
        let near = |len: usize| [len - 1, len, len + 1, len + PAGE_BYTES, len + 4 * PAGE_BYTES];
        let lens = (0..CLASSES).flat_map(|class| near(PAGE_BYTES << class)).chain([0]);
        for len in lens {
            let mut buffer = pool.take(len);
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % PAGE_BYTES), (len, 0));
            assert!(len > MAX_SHARD_BYTES || buffer.capacity() >= len + trailer_bytes(len));
            buffer.set_len(buffer.capacity());
            buffer.fill(1);
        }
        let stored_bytes = (2 << 20) + 2 * PAGE_BYTES;
        assert_eq!(BufferPool::capacity_for(stored_bytes), BufferPool::capacity_for(2 << 20));
    }

    #[test]
    fn a_local_pool_asks_for_its_numa_node() {
        const OF_ADDRESS: usize = 2;
        let pool = BufferPool::local(0);
        let (buffer, mut policy, mut nodes) = (pool.take(1 << 20), 0, [0u64; 16]);
        // SAFETY: it writes only the policy and the 1,024 bits of the mask.
        let code = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut policy,
                &raw mut nodes,
                1024usize,
                buffer.address(),
                OF_ADDRESS,
            )
        };
        // Kernels without NUMA, and some containers, refuse both calls.
        let wanted = (libc::MPOL_PREFERRED, 1 << pool.0.numa_node.unwrap());
        assert!(code != 0 || (policy, nodes[0]) == wanted);
    }

    #[test]
    fn the_buffer_returned_last_is_lent_first() {
        let pool = BufferPool::new(1 << 20);
        let (first, second) = (pool.take(100), pool.take(100));
        let address = second.as_ptr();
        drop((first, second));
        assert_eq!(pool.take(200).as_ptr(), address);
    }

    #[test]
    fn a_full_pool_stays_within_its_bound_and_makes_room_for_the_size_in_use() {
        let pool = BufferPool::new(3 << 20);
        drop((0..1000).map(|_| pool.take(100)).collect::<Vec<_>>());
        assert_eq!(pool.free_bytes(), 3 << 20);
        pool.take(1 << 20)[0] = 7;
        assert!(pool.free_bytes() <= 3 << 20);
        assert_eq!(pool.take(1 << 20)[0], 7);
    }

    #[test]
    fn blocks_cut_from_one_huge_page_are_apart_and_outlive_each_other() {
        let pool = BufferPool::new(2 << 20);
        let mut buffers: Vec<_> = (0..40).map(|_| pool.take(MAPPED_BYTES)).collect();
        for (buffer, mark) in buffers.iter_mut().zip(0..) {
            buffer.set_len(buffer.capacity());
            buffer.fill(mark);
        }
        assert_eq!(buffers[1].as_ptr().addr(), buffers[0].as_ptr().addr() + buffers[0].capacity());
        for (buffer, mark) in buffers.into_iter().zip(0..) {
            assert!(buffer.iter().all(|&byte| byte == mark));
        }
    }

    #[test]
    fn threads_never_share_a_buffer() {
        let pool = BufferPool::new(5 * class_bytes(0));
        std::thread::scope(|scope| {
            for mark in 1..=4 {
                let pool = &pool;
                scope.spawn(move || {
                    for _ in 0..50_000 {
                        let mut pair = [pool.take(64), pool.take(64)];
                        pair[0].fill(mark);
                        pair[1].fill(!mark);
                        assert!(*pair[0] == [mark; 64] && *pair[1] == [!mark; 64]);
                    }
                });
            }
        });
        let held = std::iter::from_fn(|| pool.0.pop(0)).count();
        assert!(held <= 5 && pool.free_bytes() == 0);
    }
}
