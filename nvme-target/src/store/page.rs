//! The journal's pages and the records in them.

use sluicefs_proto::checksum::crc32c;
use sluicefs_proto::id::{DeviceId, Generation};
use zerocopy::little_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::extent::{Extent, Extents, PIECES_PER_RECORD, pack, unpack};
use super::shard::Shard;
use super::superblock::FORMAT_VERSION;
use crate::device::BLOCK_BYTES;

pub(super) const PAGE_RECORDS: usize = (BLOCK_BYTES - size_of::<Header>()) / size_of::<Record>();

const PUT: u8 = 1;
const KEEP: u8 = 2;
const DELETE: u8 = 3;
const PIECES: u8 = 4;

/// One change to the index. Each states a key's whole entry, so replay may start anywhere.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Change {
    /// A shard whose data becomes durable with the same flush as this record.
    Put(u128, Shard),
    /// A shard that an earlier record brought: its generation rose, or a checkpoint copied it.
    Keep(u128, Shard),
    Delete(u128),
}

/// Four little-endian words. The first is a [`pack`]ed kind, data length and first block; then
/// come the key's halves, and the generation beside the digest. A shard that is stored in pieces
/// follows records whose words are all [`PIECES`], each with one extent or none.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(transparent)]
pub(super) struct Record([U64; 4]);

/// How far a checkpoint has come with a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Checkpoint {
    None,
    /// Every key below `next_key` has been copied, on or after page `from`.
    Running {
        from: u64,
        next_key: u128,
    },
    /// The pages from `from` on hold the whole index.
    Complete {
        from: u64,
    },
}

/// What each page of a commit says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PageLabel {
    pub device: DeviceId,
    pub run: u64,
    pub sequence: u64,
    /// The page's place in its commit, and how many pages that has.
    pub place: u16,
    pub pages: u16,
    pub checkpoint: Checkpoint,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    checksum: U32,
    version: U32,
    device: U64,
    run: U64,
    sequence: U64,
    place: U16,
    pages: U16,
    records: U16,
    checkpoint_state: U16,
    checkpoint_from: U64,
    checkpoint_next_key: U128,
}

const CHECKED_FROM: usize = size_of::<U32>();

#[expect(clippy::cast_possible_truncation, reason = "the casts pick out halves")]
impl Change {
    /// Appends [`Shard::records`] records, or one for a delete.
    pub fn encode(&self, records: &mut Vec<Record>) {
        let (key, first, last) = match self {
            Self::Delete(key) => (*key, pack(DELETE, 0, 0), 0),
            Self::Put(key, shard) | Self::Keep(key, shard) => {
                let kind = if matches!(self, Self::Put(..)) { PUT } else { KEEP };
                if let Extents::Pieces(pieces) = &shard.extents {
                    records.extend(pieces.chunks(PIECES_PER_RECORD).map(|pieces| {
                        Record(std::array::from_fn(|at| {
                            let piece = pieces.get(at).copied().unwrap_or_default();
                            pack(PIECES, piece.blocks, piece.start).into()
                        }))
                    }));
                }
                let first = pack(kind, shard.data_bytes, shard.extents.first_block());
                (*key, first, u64::from(shard.digest) << 32 | u64::from(shard.generation.0))
            }
        };
        records.push(Record([first, key as u64, (key >> 64) as u64, last].map(U64::new)));
    }

    /// The changes in the records of one commit, unless they make no sense.
    pub fn decode(records: &[Record]) -> Option<Vec<Self>> {
        let mut changes = Vec::with_capacity(records.len());
        let mut pieces = Vec::new();
        for record in records {
            let words = record.0.map(U64::get);
            let (kind, data_bytes, start) = unpack(words[0]);
            let key = u128::from(words[2]) << 64 | u128::from(words[1]);
            match kind {
                PIECES => {
                    pieces.extend(words.into_iter().map(unpack).filter_map(|(_, blocks, start)| {
                        (blocks > 0).then_some(Extent { start, blocks })
                    }))
                }
                DELETE if pieces.is_empty() => changes.push(Self::Delete(key)),
                PUT | KEEP => {
                    let extents = if pieces.is_empty() {
                        Extents::Whole(Extent { start, blocks: Shard::blocks_for(data_bytes) })
                    } else {
                        Extents::Pieces(pieces.drain(..).collect())
                    };
                    let (generation, digest) =
                        (Generation(words[3] as u32), (words[3] >> 32) as u32);
                    let shard = Shard { data_bytes, digest, generation, extents };
                    if !shard.is_sound() {
                        return None;
                    }
                    changes.push(if kind == PUT {
                        Self::Put(key, shard)
                    } else {
                        Self::Keep(key, shard)
                    });
                }
                _ => return None,
            }
        }
        pieces.is_empty().then_some(changes)
    }
}

/// Fills `page` with at most [`PAGE_RECORDS`] records.
pub(super) fn encode(label: &PageLabel, records: &[Record], page: &mut [u8]) {
    let (checkpoint_state, from, next_key) = match label.checkpoint {
        Checkpoint::None => (0, 0, 0),
        Checkpoint::Running { from, next_key } => (1, from, next_key),
        Checkpoint::Complete { from } => (2, from, 0),
    };
    let header = Header {
        checksum: U32::new_zeroed(),
        version: FORMAT_VERSION.into(),
        device: label.device.0.into(),
        run: label.run.into(),
        sequence: label.sequence.into(),
        place: label.place.into(),
        pages: label.pages.into(),
        records: u16::try_from(records.len()).expect("a page holds few records").into(),
        checkpoint_state: checkpoint_state.into(),
        checkpoint_from: from.into(),
        checkpoint_next_key: next_key.into(),
    };
    let (head, body) = page.split_at_mut(size_of::<Header>());
    head.copy_from_slice(header.as_bytes());
    let (used, padding) = body.split_at_mut(size_of_val(records));
    used.copy_from_slice(records.as_bytes());
    padding.fill(0);
    let checksum = crc32c(&page[CHECKED_FROM..]);
    page[..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
}

/// The label and records of `page`, if it is whole.
pub(super) fn decode(page: &[u8]) -> Option<(PageLabel, &[Record])> {
    let (header, body) = Header::ref_from_prefix(page).ok()?;
    if header.version.get() != FORMAT_VERSION
        || header.checksum.get() != crc32c(&page[CHECKED_FROM..])
    {
        return None;
    }
    let (sequence, from) = (header.sequence.get(), header.checkpoint_from.get());
    let checkpoint = match header.checkpoint_state.get() {
        0 => Checkpoint::None,
        1 => Checkpoint::Running { from, next_key: header.checkpoint_next_key.get() },
        2 => Checkpoint::Complete { from },
        _ => return None,
    };
    let (place, pages) = (header.place.get(), header.pages.get());
    let (device, run) = (DeviceId(header.device.get()), header.run.get());
    let label = PageLabel { device, run, sequence, place, pages, checkpoint };
    let (records, _) =
        <[Record]>::ref_from_prefix_with_elems(body, header.records.get().into()).ok()?;
    (place < pages && from <= sequence.checked_sub(place.into())?).then_some((label, records))
}
