//! Memory that the caller owns, for reads to land in with no copy.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::registration::Registrations;
use super::{Buffer, BufferPool, MAX_BUFFER_BYTES};
use crate::PciPlace;

/// The caller's memory, which [lends](Self::lend) buffers for gets and reads. Over RDMA only the NIC
/// touches such a buffer. Over TCP the socket fills it, so the CPU must be able to reach it.
pub struct CallerMemory {
    /// Before the owner, so that NICs lose their way to the memory before it is freed.
    pub(super) registrations: Registrations,
    pub(super) memory: NonNull<[u8]>,
    pub(crate) device: Option<DeviceMemory>,
    pool: BufferPool,
    _owner: Box<dyn Send + Sync>,
}

/// What a NIC must know of memory that is on a GPU.
pub struct DeviceMemory {
    /// All of it, exported. Without this, or if a NIC refuses it, that NIC is given the address.
    pub dma_buf: Option<OwnedFd>,
    /// Where the GPU is.
    pub place: PciPlace,
}

/// An RDMA device that has registered some memory.
#[derive(Clone, Debug)]
pub struct Nic {
    /// As in `rdma link`.
    pub name: String,
    /// Where it is.
    pub place: PciPlace,
    /// Whether it took the dma-buf, not the address.
    pub by_dma_buf: bool,
}

// SAFETY: the memory is reached only through lent buffers, which do not overlap.
unsafe impl Send for CallerMemory {}
// SAFETY: as above.
unsafe impl Sync for CallerMemory {}

/// The part that one buffer has.
pub(super) struct Loan {
    pub(super) lender: Arc<CallerMemory>,
    range: Range<usize>,
    /// After the lender, which may be the last owner of a registration.
    pub(super) receipt: Box<dyn Send + Sync>,
}

impl CallerMemory {
    /// `owner` is dropped once this and all its buffers have gone.
    ///
    /// # Safety
    /// `memory` is initialised, and stays mapped for as long as `owner` lives.
    pub unsafe fn new(memory: NonNull<[u8]>, owner: impl Send + Sync + 'static) -> Arc<Self> {
        Self::of(memory, None, Box::new(owner))
    }

    /// Memory that the CPU can't reach. A [`Host`](crate::Host) reads into it only through the NICs
    /// that [`register`](Self::register) has found, and prefers the nearest.
    ///
    /// # Safety
    /// `memory` is a range of that device's, and is allocated whenever a part of it is lent.
    pub unsafe fn on_device(memory: NonNull<[u8]>, device: DeviceMemory) -> Arc<Self> {
        Self::of(memory, Some(device), Box::new(()))
    }

    fn of(
        memory: NonNull<[u8]>,
        device: Option<DeviceMemory>,
        _owner: Box<dyn Send + Sync>,
    ) -> Arc<Self> {
        let (registrations, pool) = (Registrations::default(), BufferPool::new(0));
        Arc::new(Self { registrations, memory, device, pool, _owner })
    }

    /// Registers it with every RDMA device that will take it, and fails if none does. Host memory
    /// is otherwise registered by each at its first use.
    pub fn register(&self) -> io::Result<Vec<Nic>> {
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
    /// peer can reach the bytes, by the time that is reported. `receipt` is dropped with the
    /// buffer, which tells a caller that has stopped waiting when the bytes are its own again.
    ///
    /// # Safety
    /// Nothing else uses the range until the buffer is dropped. If the CPU can't reach the memory,
    /// the buffer is used only for reads over RDMA, and is not dereferenced.
    ///
    /// # Panics
    /// If the range is not within the memory, or exceeds [`MAX_BUFFER_BYTES`].
    pub unsafe fn lend(
        self: &Arc<Self>,
        range: Range<usize>,
        receipt: impl Send + Sync + 'static,
    ) -> Buffer {
        assert!(range.start <= range.end && range.end <= self.memory.len());
        assert!(range.len() <= MAX_BUFFER_BYTES, "no buffer holds {} bytes", range.len());
        let loan = Loan { lender: Arc::clone(self), range, receipt: Box::new(receipt) };
        Buffer::lent(loan, self.pool.clone())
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
