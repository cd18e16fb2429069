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
    /// A token: the log index that made it, or zero for the one that derives from the cluster's secret.
    TokenId(u64), "{}"
}
id! {
    /// An inode. Bits 52 to 62 are the tag of the snapshot that it is seen in, or zero.
    InodeId(u64), "{}"
}
id! {
    /// An immutable run of file data. Never reused.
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

/// A filesystem's inode numbers stay below this. The next 6 bits are reserved, to name the group that
/// owns one once a filesystem spans several.
pub const INODE_LIMIT: u64 = 1 << 46;
/// The same for stripe ids, which reserve their top 10 bits.
pub const STRIPE_LIMIT: u64 = 1 << 54;
/// Snapshots' tags run from one to this.
pub const LAST_SNAPSHOT_TAG: u32 = (1 << 11) - 1;
const TAG_SHIFT: u32 = 52;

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
    /// The directory of its snapshots.
    pub const SNAPSHOTS: Self = Self(2);

    /// Whether the name stands for [`SNAPSHOTS`](Self::SNAPSHOTS) in this directory. No listing shows it.
    pub fn hides(self, name: &[u8]) -> bool {
        self == Self::ROOT && name == b".snapshots"
    }

    /// The same inode in the snapshot with that tag.
    pub fn in_snapshot(self, tag: u32) -> Self {
        Self(self.live().0 | u64::from(tag) << TAG_SHIFT)
    }

    /// The same inode as it is now.
    pub fn live(self) -> Self {
        Self(self.0 & ((1 << TAG_SHIFT) - 1))
    }

    /// That of the snapshot which it is seen in.
    pub fn tag(self) -> Option<u32> {
        Some((self.0 >> TAG_SHIFT) as u32).filter(|&tag| tag != 0)
    }

    /// Whether it is in a snapshot, or is their directory.
    pub fn is_frozen(self) -> bool {
        self == Self::SNAPSHOTS || self.tag().is_some()
    }
}

/// An even draw that is always the same for an id. Ids themselves come in steps, which a count of
/// sets or keepers might share a factor with.
pub fn lot(id: u64) -> u64 {
    id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
}
