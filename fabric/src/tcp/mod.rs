//! Queue pairs over NVMe/TCP, on non-blocking sockets.
//!
//! Each end is a `mio` source. Register it once, for both reading and writing, and pass it its
//! events.

mod host;
mod inbox;
mod link;
mod outbox;
mod socket;
mod target;
mod tuning;

pub use host::TcpHostQueue;
pub use target::TcpTargetQueue;
pub use tuning::tune;

/// About how much one queue reads, and how much it writes, before others get their turn.
const TURN_BYTES: usize = 2 << 20;

/// How often a spinning caller tries one socket before it looks at everything else.
const PEEKS: usize = 8;

/// A length within a buffer, as PDUs hold it.
fn wire_length(bytes: usize) -> u32 {
    u32::try_from(bytes).expect("buffers are a few MiB at most")
}
