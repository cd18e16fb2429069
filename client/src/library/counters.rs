//! How many bytes took each path.

use crate::fork::PerProcess;
use crate::lock::Mutex;

static COUNTERS: PerProcess<Mutex<Counters>> = PerProcess::new();

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What this process's library calls have moved. A forked child starts from zero.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            /// Each with the name of its field.
            pub fn named(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($name), self.$name)),*]
            }
        }
    };
}

counters! {
    /// Read into host memory by the socket or the NIC.
    host_direct_bytes,
    /// Copied to host memory from blocks that were read ahead, or by way of the local tier.
    host_copied_bytes,
    /// Read into GPU memory by the NIC.
    gpu_direct_bytes,
    /// Read into pinned host memory, and copied to the GPU.
    gpu_bounced_bytes,
    /// Set to zero for holes in files.
    hole_bytes,
    /// Written from host memory.
    host_written_bytes,
    /// Written from GPU memory.
    gpu_written_bytes,
    /// How often GPU memory has been registered with the NICs.
    gpu_registrations,
}

impl Counters {
    /// As they are now.
    pub fn read() -> Self {
        *COUNTERS.get().lock()
    }
}

pub fn count(change: impl FnOnce(&mut Counters)) {
    change(&mut COUNTERS.get().lock());
}
