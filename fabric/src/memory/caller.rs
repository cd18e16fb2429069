//! Memory that the caller owns, for reads to land in with no copy.

use std::io;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::registration::Registrations;
use super::{Buffer, BufferPool, MAX_BUFFER_BYTES};

/// The caller's memory, which [lends](Self::lend) buffers for gets and reads. Over RDMA only the NIC
/// touches such a buffer. Over TCP the socket fills it, so the CPU must be able to reach it.
pub struct CallerMemory {
    /// Before the owner, so that NICs lose their way to the memory before it is freed.
    pub(super) registrations: Registrations,
    pub(super) memory: NonNull<[u8]>,
    pool: BufferPool,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: the memory is reached only through lent buffers, which do not overlap.
unsafe impl Send for CallerMemory {}
// SAFETY: as above.
unsafe impl Sync for CallerMemory {}

/// The part that one buffer has.
pub(super) struct Loan {
    pub(super) lender: Arc<CallerMemory>,
    range: Range<usize>,
}

impl CallerMemory {
    /// `owner` is dropped once this and all its buffers have gone.
    ///
    /// # Safety
    /// `memory` is initialised, and stays mapped for as long as `owner` lives.
    pub unsafe fn new(memory: NonNull<[u8]>, owner: impl Send + Sync + 'static) -> Arc<Self> {
        let (registrations, pool) = (Registrations::default(), BufferPool::new(0));
        Arc::new(Self { registrations, memory, pool, _owner: Box::new(owner) })
    }

    /// Registers it with every RDMA device now. Otherwise each does so at its first use.
    pub fn register(&self) -> io::Result<()> {
        crate::transport::register(self)
    }

    #[cfg(feature = "rdma")]
    pub(crate) fn registration<R: std::any::Any + Send + Sync>(
        &self,
        registrar: &super::Registrar,
        make: impl FnOnce(NonNull<[u8]>) -> io::Result<R>,
    ) -> io::Result<&R> {
        self.registrations.get_or_make(registrar, || make(self.memory))
    }

    /// A buffer that is these bytes. If its operation fails, the buffer has been dropped, and no
    /// peer can reach the bytes, by the time that is reported.
    ///
    /// # Safety
    /// Nothing else uses the range until the buffer is dropped. If the CPU can't reach the memory,
    /// the buffer is used only for reads over RDMA, and is not dereferenced.
    ///
    /// # Panics
    /// If the range is not within the memory, or exceeds [`MAX_BUFFER_BYTES`].
    pub unsafe fn lend(self: &Arc<Self>, range: Range<usize>) -> Buffer {
        assert!(range.start <= range.end && range.end <= self.memory.len());
        assert!(range.len() <= MAX_BUFFER_BYTES, "no buffer holds {} bytes", range.len());
        Buffer::lent(Loan { lender: Arc::clone(self), range }, self.pool.clone())
    }
}

impl Loan {
    pub(super) fn memory(&self) -> NonNull<[u8]> {
        // SAFETY: the range lies within the memory.
        let start = unsafe { self.lender.memory.cast::<u8>().add(self.range.start) };
        NonNull::slice_from_raw_parts(start, self.range.len())
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: `lend` was promised that the range is this loan's alone.
        unsafe { self.memory().as_ref() }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `self` is borrowed exclusively.
        unsafe { self.memory().as_mut() }
    }
}
