//! CUDA memory as the end of a read or the source of a write. `docs/gpu.md` describes the paths.
//!
//! Every call of the driver is made on the caller's thread or a batch's, never on an I/O thread,
//! and leaves that thread's current context as it was.

mod allocation;
mod device;
mod driver;
mod exports;
mod staging;

pub use self::allocation::{Allocation, Found, Segment, find, segments};
pub use self::device::Gpu;
pub use self::driver::{is_loaded, wait_for_stream};
pub use self::exports::{Export, export, forget_exports};
pub use self::staging::{SLOT_BYTES, Slot};
