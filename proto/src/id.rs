//! Identifiers. Each is its own type, so that one can't be passed for another.

use std::fmt;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($int:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $int);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

id! {
    /// A storage server process, and its member id in every Raft group. Never zero.
    NodeId(u64), "{}"
}
id! {
    /// A device. It is drawn at random when the device is formatted, so a wiped drive is a new one.
    DeviceId(u64), "{:016x}"
}
id! {
    /// A filesystem. Never zero and never reused.
    FilesystemId(u32), "{}"
}
id! {
    /// A Raft group: the cluster's, or one filesystem's.
    GroupId(u64), "{}"
}
id! {
    /// A client's presence in one filesystem: the log index that opened it.
    SessionId(u64), "{}"
}
id! {
    /// An inode. The top [`PARTITION_BITS`] are reserved.
    InodeId(u64), "{}"
}
id! {
    /// An immutable run of file data. Never reused. The top [`PARTITION_BITS`] are reserved.
    StripeId(u64), "{:x}"
}
id! {
    /// An ordered list of devices on different nodes, within one filesystem.
    SetId(u32), "{}"
}
id! {
    /// The number of the keeper's shift that put a shard. Clients put under zero.
    Generation(u32), "{}"
}

/// High bits of inode numbers and stripe ids that name the group which owns them. They are zero
/// while a filesystem has one group.
pub const PARTITION_BITS: u32 = 10;

impl GroupId {
    /// The group that holds nodes, devices and the list of filesystems.
    pub const CLUSTER: Self = Self(0);
}

impl From<FilesystemId> for GroupId {
    fn from(filesystem: FilesystemId) -> Self {
        Self(filesystem.0.into())
    }
}

impl InodeId {
    /// The root directory of every filesystem.
    pub const ROOT: Self = Self(1);
}

/// An even draw that is always the same for an id. Ids themselves come in steps, which a count of
/// sets or keepers might share a factor with.
pub fn lot(id: u64) -> u64 {
    id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
}
