//! Where a volume is in its device's index. It is entries under reserved keys, so the journal,
//! checkpoints and recovery treat it as they do shards.
//!
//! | key, after the reserved bits | entry |
//! | --- | --- |
//! | 1, id, revision | a **label**: a shard that holds a version byte and a `Volume` |
//! | 2, id, number | a **segment**: up to 1,024 blocks, which have no checksums |
//!
//! A volume exists while it has a label. Its segments are durable before its first label is put,
//! and outlive its last.

use sluicefs_proto::shard::ShardId;

pub(super) const SEGMENT_BLOCKS: u64 = 1024;
const NUMBER_BITS: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Label = 1,
    Segment = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key {
    pub kind: Kind,
    pub volume: u64,
    pub number: u32,
}

impl Key {
    /// The first key of a volume's labels or segments.
    pub fn first(kind: Kind, volume: u64) -> Self {
        Self { kind, volume, number: 0 }
    }

    pub fn id(self) -> ShardId {
        assert!(self.number >> NUMBER_BITS == 0, "no device has that many segments");
        let owner = (self.kind as u128) << u64::BITS | u128::from(self.volume);
        ShardId::from_key(ShardId::RESERVED_KEYS | owner << NUMBER_BITS | u128::from(self.number))
    }

    #[expect(clippy::cast_possible_truncation, reason = "each cast picks out one field")]
    pub fn of(id: ShardId) -> Option<Self> {
        let key = id.key().checked_sub(ShardId::RESERVED_KEYS)?;
        let kind = [Kind::Label, Kind::Segment]
            .into_iter()
            .find(|kind| *kind as u128 == key >> (u64::BITS + NUMBER_BITS))?;
        Some(Self {
            kind,
            volume: (key >> NUMBER_BITS) as u64,
            number: key as u32 % (1 << NUMBER_BITS),
        })
    }
}
