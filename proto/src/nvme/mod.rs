//! NVMe and NVMe-oF structures, NVMe/TCP's PDUs, and the vendor commands that carry shards.
//!
//! A command is an [`Sqe`]. [`FabricsCommand`], [`AdminCommand`], [`BlockCommand`] and
//! [`ShardCommand`] each encode into one, and decode from one or give the [`Status`] that refuses
//! it. Structures that travel are `zerocopy` types with no alignment, so they are read from and
//! written to bytes in place.

/// Declares a structure that travels, with its size and each field's offset as the specification
/// tabulates them. The compiler checks both.
macro_rules! wire_struct {
    (
        $(#[$doc:meta])* $visibility:vis struct $name:ident[$bytes:literal] {
            $($(#[$field_doc:meta])* $offset:literal => $access:vis $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_doc])* $access $field: $type,)*
        }

        const _: () = {
            assert!(size_of::<$name>() == $bytes);
            $(assert!(std::mem::offset_of!($name, $field) == $offset);)*
        };
    };
}

mod admin;
mod block;
pub mod chap;
mod command;
mod fabrics;
mod identify;
mod log;
mod pcie;
pub mod rdma;
mod status;
pub mod tcp;
mod vendor;

pub use admin::{AdminCommand, Identify, QueueCounts, feature};
pub use block::{BlockCommand, BlockRange, Blocks, MAX_COMMAND_BLOCKS, nvm_opcode};
pub use command::{Completion, Cqe, Direction, FABRICS_OPCODE, Sgl, Sqe, admin_opcode};
pub use fabrics::{
    ADMIN_IN_CAPSULE_BYTES, ADMIN_QUEUE_ENTRIES, Capabilities, Configuration, Connect, ConnectData,
    ConnectParameter, ControllerStatus, DYNAMIC_CONTROLLER_ID, FabricsCommand, MAX_CONTROLLER_ID,
    Nqn, Property, VERSION_1_3,
};
pub use identify::{
    BlockLimits, DescriptorList, IDENTIFY_BYTES, IdentifyController, IdentifyNamespace, LbaFormat,
    NamespaceList, ascii_field,
};
pub use log::{
    DISCOVERY_NQN, DiscoveryEntry, DiscoveryHeader, HealthLog, Port, Transport, log_page,
};
pub use pcie::{PHASE_BIT, QueueCommand, register};
pub use status::Status;
pub use vendor::{
    LIST_BYTES, MAX_TICKETS, MAX_TRANSFER_BYTES, SHARD_SUBSYSTEM_NQN, ShardCommand, decode_entries,
    device_of_uuid, device_uuid, encode_entries,
};
