//! Page-aligned buffers that sockets and devices fill and drain with no copy in between.

mod block;
mod caller;
mod free_list;
mod payload;
mod pool;
mod registration;

#[cfg(feature = "rdma")]
pub(crate) use block::Block;
pub use caller::{CallerMemory, DeviceMemory, Nic};
pub use payload::Payload;
pub use pool::{Buffer, BufferPool, MAX_BUFFER_BYTES};
pub use registration::Registrar;

/// The alignment of every buffer's address and capacity.
pub const PAGE_BYTES: usize = 4096;
