//! NVMe-oF queue pairs, both ends, and the memory that their data moves through.

pub mod digest;
pub mod memory;
pub mod target;
pub mod tcp;

pub use memory::{Buffer, BufferPool, MAX_BUFFER_BYTES, PAGE_BYTES, Payload};
pub use tcp::CloseReason;
