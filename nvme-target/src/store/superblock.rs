//! The superblock: whose store this is, its geometry, and where replay starts.

use sluicefs_proto::checksum::crc32c;
use sluicefs_proto::id::DeviceId;
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::geometry::Geometry;
use crate::device::BLOCK_BYTES;

const MAGIC: [u8; 16] = *b"SluiceFS shards\0";

/// The version of everything on the device.
pub(crate) const FORMAT_VERSION: u32 = 1;

/// Far above any real count, and far enough below the end of `u64` that sums cannot overflow.
const MAX_COUNT: u64 = 1 << 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Superblock {
    pub device: DeviceId,
    pub cluster: u128,
    pub geometry: Geometry,
    /// How often the store has been opened.
    pub run: u64,
    /// The first page to replay.
    pub replay_from: u64,
    /// Pages before this one are durable. Pages from here on count only if `run` wrote them.
    pub durable_until: u64,
}

/// Why a block is not a superblock that this code can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unusable {
    Invalid,
    Version(u32),
}

/// The start of the block. The rest is zero. Every version keeps the first three fields, and a
/// checksum of all that follows the checksum.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Stored {
    magic: [u8; 16],
    checksum: U32,
    version: U32,
    device: U64,
    cluster: U128,
    blocks: U64,
    journal_pages: U64,
    index_records: U64,
    commit_records: U32,
    sweep_records: U32,
    run: U64,
    replay_from: U64,
    durable_until: U64,
}

const CHECKED_FROM: usize = std::mem::offset_of!(Stored, version);

fn fields(block: &[u8]) -> &Stored {
    Stored::ref_from_prefix(block).expect("a block is longer than a superblock's fields").0
}

/// Whether `block` starts as a superblock does, be it whole or not.
pub(crate) fn has_magic(block: &[u8]) -> bool {
    block.starts_with(&MAGIC)
}

impl Superblock {
    pub fn encode(&self, block: &mut [u8]) {
        let block = &mut block[..BLOCK_BYTES];
        let stored = Stored {
            magic: MAGIC,
            checksum: 0.into(),
            version: FORMAT_VERSION.into(),
            device: self.device.0.into(),
            cluster: self.cluster.into(),
            blocks: self.geometry.blocks.into(),
            journal_pages: self.geometry.journal_pages.into(),
            index_records: self.geometry.index_records.into(),
            commit_records: self.geometry.commit_records.into(),
            sweep_records: self.geometry.sweep_records.into(),
            run: self.run.into(),
            replay_from: self.replay_from.into(),
            durable_until: self.durable_until.into(),
        };
        block.fill(0);
        block[..size_of::<Stored>()].copy_from_slice(stored.as_bytes());
        let checksum = crc32c(&block[CHECKED_FROM..]);
        block[MAGIC.len()..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
    }

    pub fn decode(block: &[u8]) -> Result<Self, Unusable> {
        let stored = fields(block);
        if !has_magic(block) || stored.checksum.get() != crc32c(&block[CHECKED_FROM..BLOCK_BYTES]) {
            return Err(Unusable::Invalid);
        }
        if stored.version.get() != FORMAT_VERSION {
            return Err(Unusable::Version(stored.version.get()));
        }
        let superblock = Self {
            device: DeviceId(stored.device.get()),
            cluster: stored.cluster.get(),
            geometry: Geometry {
                blocks: stored.blocks.get(),
                journal_pages: stored.journal_pages.get(),
                index_records: stored.index_records.get(),
                commit_records: stored.commit_records.get(),
                sweep_records: stored.sweep_records.get(),
            },
            run: stored.run.get(),
            replay_from: stored.replay_from.get(),
            durable_until: stored.durable_until.get(),
        };
        let Self { geometry, run, replay_from, durable_until, .. } = superblock;
        let sound = geometry.is_sound()
            && run.max(durable_until) < MAX_COUNT
            && (replay_from..=replay_from.saturating_add(geometry.journal_pages))
                .contains(&durable_until);
        sound.then_some(superblock).ok_or(Unusable::Invalid)
    }

    /// Whether `block`, which does not decode, is a damaged copy of this superblock. If not, the
    /// device was given to something else that happened to spare the other copy.
    pub fn resembles(&self, block: &[u8]) -> bool {
        has_magic(block) || fields(block).device.get() == self.device.0
    }
}
