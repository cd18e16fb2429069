//! NVMe-oF queue pairs, both ends, and the memory that their data moves through.
//!
//! This crate owns sockets but no thread, and keeps no global state but the open RDMA devices. Its
//! callers poll it and tell it the time; only the blocking hosts, [`BlockHost`] and [`Objects`], wait
//! and read the clock themselves. It stores nothing and checks no ticket. What a command means is for
//! the controller behind a [`target::TargetQueue`] to say.
//!
//! The path of one put:
//!
//! 1. The client fills a [`Buffer`] from a [`BufferPool`], seals it into a [`Payload`], and submits
//!    that to its [`Host`], once for each copy.
//! 2. The host brings up a controller on the node if it has none, finds the device's namespace,
//!    presents its tickets, and gives the command to a [`tcp::TcpHostQueue`].
//! 3. The node's [`tcp::TcpTargetQueue`] hands the command to its controller, which answers with a
//!    buffer. The queue sends R2T.
//! 4. The data goes from the payload to one socket, and from the other into that buffer, where its
//!    digest is checked piece by piece.
//! 5. The controller completes the request, and [`Host::poll_completion`] returns the put.
//!
//! `docs/fabric.md` and `docs/rdma.md` describe what travels on the wire.

mod close;
pub mod digest;
mod host;
pub mod memory;
mod objects;
mod pci;
#[cfg(feature = "rdma")]
pub mod rdma;
pub mod target;
pub mod tcp;
mod transfer;
pub mod transport;

pub use close::CloseReason;
pub use host::{BlockError, BlockHost, DeviceAddress, Host, HostOptions, ShardOp, ShardOutput};
pub use memory::{
    Buffer, BufferPool, CallerMemory, DeviceMemory, MAX_BUFFER_BYTES, Nic, PAGE_BYTES, Payload,
};
pub use objects::Objects;
pub use pci::PciPlace;
pub use transfer::{Finished, Transfer};
pub use transport::TransportChoice;
