//! The client as a library: blocking calls by path, and batches, with no mount.
//!
//! A [`Connection`] opens [`Handle`]s, which read and write at offsets. A read lands in the caller's
//! [`Memory`], on the host or a GPU. Whenever a call returns, even with an error, nothing touches
//! that memory any more. All of these may be shared between threads, and a forked child may go on
//! using them: it makes a session of its own.
//!
//! These two programs are in `examples/`, and the tests run them against a cluster.
//!
//! ```no_run
#![doc = include_str!("../../examples/files.rs")]
//! ```
//!
//! ```no_run
#![doc = include_str!("../../examples/batch.rs")]
//! ```

mod batch;
mod connection;
mod counters;
mod exit;
#[doc(hidden)]
pub mod foreign;
mod gpu_check;
mod gpu_transfer;
mod handle;
mod host_transfer;
mod lazy;
mod many;
mod memory;
mod pointer;
mod wait;

pub use self::batch::{Batch, Completion, Direction, Request};
pub use self::connection::Connection;
pub use self::counters::Counters;
pub(crate) use self::counters::count;
pub use self::exit::save_writes;
pub use self::gpu_check::GpuReport;
pub use self::handle::Handle;
pub use self::many::read_many;
pub use self::memory::{Memory, Use};
pub use self::wait::interruptible;
