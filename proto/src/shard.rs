//! How a shard is named, and what can go wrong with a command on one.

use std::fmt;

use crate::id::{FilesystemId, Generation, StripeId};

/// The most data in one shard, and so in one put or get.
pub const MAX_SHARD_BYTES: usize = 4 << 20;

/// The most entries that one list command returns.
pub const MAX_LIST_ENTRIES: usize = 1024;

/// One device's part of a chunk. The order of ids is that of their [`key`](Self::key)s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId {
    /// The filesystem that owns the stripe.
    pub filesystem: FilesystemId,
    /// The stripe that the chunk belongs to.
    pub stripe: StripeId,
    /// The chunk's place in the stripe.
    pub chunk: u16,
    /// Zero for a full copy; from one, the place of an erasure-coded slice.
    pub slice: u16,
}

impl ShardId {
    /// Keys from here up are a target's own. No command reaches or lists them.
    pub const RESERVED_KEYS: u128 = (u32::MAX as u128) << 96;

    /// The 128-bit id that commands and devices use.
    pub fn key(self) -> u128 {
        u128::from(self.filesystem.0) << 96
            | u128::from(self.stripe.0) << 32
            | u128::from(self.chunk) << 16
            | u128::from(self.slice)
    }

    /// The inverse of [`key`](Self::key).
    #[expect(clippy::cast_possible_truncation, reason = "each cast picks out one field")]
    pub fn from_key(key: u128) -> Self {
        Self {
            filesystem: FilesystemId((key >> 96) as u32),
            stripe: StripeId((key >> 32) as u64),
            chunk: (key >> 16) as u16,
            slice: key as u16,
        }
    }
}

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}.{}.{}", self.filesystem, self.stripe, self.chunk, self.slice)
    }
}

/// One shard in a device's listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardEntry {
    /// Its name.
    pub id: ShardId,
    /// The highest generation that it was put under.
    pub generation: Generation,
    /// The length of its data.
    pub data_bytes: u32,
}

/// Why a shard command failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ShardError {
    /// The device holds no such shard.
    #[error("the device has no such shard")]
    NotFound,
    /// A put named an existing shard but carried other bytes.
    #[error("the device holds different bytes under that id")]
    Conflict,
    /// The device has no room for the put.
    #[error("the device is full")]
    NoSpace,
    /// Data failed its checksum, on arrival or when read back.
    #[error("the data does not match its checksum")]
    Corrupt,
    /// No unexpired ticket on the connection allows the command.
    #[error("no valid ticket allows it")]
    Denied,
    /// The ticket's token has had its share of the node's bandwidth for now.
    #[error("the token is over its bandwidth limit")]
    Throttled,
    /// The length or range is impossible, or lies outside the shard.
    #[error("the range or length is invalid")]
    Invalid,
    /// The target does not have the device, or the device reported an error.
    #[error("the device is missing or has failed")]
    DeviceFailed,
    /// The connection could not be made, broke or timed out. A put or delete may yet take effect.
    #[error("the node is unreachable")]
    Unreachable,
    /// The get's buffer is on a GPU, and no RDMA path that works can reach it. No target says this.
    #[error("no RDMA path leads from the node to the GPU")]
    NoDirectPath,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_round_trip_and_keep_the_order_of_ids() {
        let id = |filesystem, stripe, chunk, slice| ShardId {
            filesystem: FilesystemId(filesystem),
            stripe: StripeId(stripe),
            chunk,
            slice,
        };
        let ids = [id(1, 5, 0, u16::MAX), id(1, 5, 1, 0), id(1, u64::MAX, 0, 0), id(2, 0, 0, 0)];
        assert!(ids.is_sorted() && ids.map(ShardId::key).is_sorted());
        assert_eq!(ids.map(|id| ShardId::from_key(id.key())), ids);
    }
}
