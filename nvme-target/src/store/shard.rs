//! One shard as it is stored: its data, then a checksum for each block, then zeros to the end of
//! the last block.
//!
//! Each stored checksum is the writer's, XORed with a salt made from the shard's key and digest.
//! So another shard's blocks, left by a lost write or put here by a misdirected one, don't verify.

use std::ops::Range;

use sluicefs_fabric::digest;
use sluicefs_proto::checksum::{
    self, CHECKSUM_BYTES, block_checksums, crc32c, trailer_bytes, trailer_matches,
};
use sluicefs_proto::id::Generation;
use sluicefs_proto::shard::MAX_SHARD_BYTES;

use super::extent::{Extents, PIECES_PER_RECORD};
use crate::device::{BLOCK_BYTES, Spans};

const _: () = assert!(checksum::BLOCK_BYTES == BLOCK_BYTES);

/// The blocks of the largest shard.
pub(super) const MAX_SHARD_BLOCKS: usize = stored_bytes(MAX_SHARD_BYTES) / BLOCK_BYTES;

/// What the index knows of a shard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Shard {
    pub data_bytes: u32,
    /// The CRC32C of the writer's checksums.
    pub digest: u32,
    pub generation: Generation,
    pub extents: Extents,
}

/// Which of a shard's blocks a read of some of its bytes needs, and where they go in the buffer:
/// first the blocks of data, then those of their checksums.
pub(super) struct ReadPlan {
    data_blocks: Range<usize>,
    /// Leaves out any that are among `data_blocks`.
    checksum_blocks: Range<usize>,
    /// Where in the buffer the whole blocks of data end, and their checksums begin.
    data_end: usize,
    checksums_at: usize,
    /// Where in the buffer the bytes that were asked for are.
    pub wanted: Range<usize>,
}

/// The room that a shard takes on a device, and in the buffer of its put.
pub(crate) const fn stored_bytes(data_bytes: usize) -> usize {
    (data_bytes + trailer_bytes(data_bytes)).next_multiple_of(BLOCK_BYTES)
}

/// The buffer that a read of `bytes` at `offset` may need. Checksums can straddle two blocks.
pub(super) fn read_buffer_bytes(offset: usize, bytes: usize) -> usize {
    let data_blocks = (offset + bytes).div_ceil(BLOCK_BYTES) - offset / BLOCK_BYTES;
    (data_blocks + 2).min(MAX_SHARD_BLOCKS) * BLOCK_BYTES
}

fn salt(key: u128, digest: u32) -> u32 {
    let mut name = [0; 20];
    name[..16].copy_from_slice(&key.to_le_bytes());
    name[16..].copy_from_slice(&digest.to_le_bytes());
    crc32c(&name)
}

fn toggle_salt(checksums: &mut [u8], salt: u32) {
    for checksum in checksums.as_chunks_mut::<CHECKSUM_BYTES>().0 {
        *checksum = (u32::from_le_bytes(*checksum) ^ salt).to_le_bytes();
    }
}

/// Checks a put's data against the trailer that follows it in `buffer`, and turns the buffer into
/// what is stored. Returns the shard's digest, or nothing if the data is corrupt.
///
/// `wire_crc` is the CRC32C of both, if the transport has worked it out from the bytes that came.
/// The checksums of whole blocks then need only add up to it, which saves a pass over the data.
pub(super) fn prepare(
    key: u128,
    data_bytes: usize,
    buffer: &mut [u8],
    wire_crc: Option<u32>,
) -> Option<u32> {
    let sent = &buffer[..data_bytes + trailer_bytes(data_bytes)];
    let proven_blocks = match wire_crc {
        Some(crc) if crc == digest::of_sealed(sent, data_bytes) => data_bytes / BLOCK_BYTES,
        _ => 0,
    };
    let (data, rest) = buffer[..stored_bytes(data_bytes)].split_at_mut(data_bytes);
    let (trailer, padding) = rest.split_at_mut(trailer_bytes(data_bytes));
    if !trailer_matches(
        &data[proven_blocks * BLOCK_BYTES..],
        &trailer[proven_blocks * CHECKSUM_BYTES..],
    ) {
        return None;
    }
    let digest = crc32c(trailer);
    toggle_salt(trailer, salt(key, digest));
    padding.fill(0);
    Some(digest)
}

impl Shard {
    pub fn blocks_for(data_bytes: u32) -> u32 {
        u32::try_from(stored_bytes(data_bytes as usize) / BLOCK_BYTES).expect("fewer than bytes")
    }

    /// A length of data that takes exactly `blocks`, from 1 to 1,024.
    pub fn data_bytes_for(blocks: u32) -> u32 {
        let data_bytes = u32::try_from((blocks as usize - 1) * BLOCK_BYTES).unwrap_or(0).max(1);
        assert_eq!(Self::blocks_for(data_bytes), blocks);
        data_bytes
    }

    /// How many journal records describe it.
    pub fn records(&self) -> u64 {
        match &self.extents {
            Extents::Whole(_) => 1,
            Extents::Pieces(pieces) => 1 + pieces.len().div_ceil(PIECES_PER_RECORD) as u64,
        }
    }

    /// Whether a description that came from a device is of a shard that could exist.
    pub fn is_sound(&self) -> bool {
        let blocks: u64 = self.extents.as_slice().iter().map(|run| u64::from(run.blocks)).sum();
        (1..=MAX_SHARD_BYTES).contains(&(self.data_bytes as usize))
            && blocks == u64::from(Self::blocks_for(self.data_bytes))
    }

    /// All its blocks, mapped to the start of a buffer.
    pub fn spans(&self) -> Spans {
        let mut spans = Spans::new();
        self.extents.map(0..Self::blocks_for(self.data_bytes) as usize, 0, &mut spans);
        spans
    }

    /// Plans a read of `range`, which is not empty and lies within the data.
    pub fn plan(&self, range: Range<usize>) -> ReadPlan {
        let data_bytes = self.data_bytes as usize;
        let data_blocks = range.start / BLOCK_BYTES..range.end.div_ceil(BLOCK_BYTES);
        let checksums_start = data_bytes + data_blocks.start * CHECKSUM_BYTES;
        let checksums_end = data_bytes + data_blocks.end * CHECKSUM_BYTES;
        let checksum_blocks = (checksums_start / BLOCK_BYTES).max(data_blocks.end)
            ..checksums_end.div_ceil(BLOCK_BYTES);
        let skipped = data_blocks.start * BLOCK_BYTES;
        let gap = (checksum_blocks.start - data_blocks.end) * BLOCK_BYTES;
        ReadPlan {
            data_end: (data_blocks.end * BLOCK_BYTES).min(data_bytes) - skipped,
            checksums_at: checksums_start - skipped - gap,
            wanted: range.start - skipped..range.end - skipped,
            data_blocks,
            checksum_blocks,
        }
    }

    /// Plans a read of everything, which leaves the buffer as a put's was.
    pub fn plan_all(&self) -> ReadPlan {
        self.plan(0..self.data_bytes as usize)
    }
}

impl ReadPlan {
    pub fn spans(&self, shard: &Shard) -> Spans {
        if self.data_blocks.end == self.checksum_blocks.start {
            let mut spans = Spans::new();
            shard.extents.map(self.data_blocks.start..self.checksum_blocks.end, 0, &mut spans);
            return spans;
        }
        let mut spans = self.data_spans(shard);
        shard.extents.map(self.checksum_blocks.clone(), self.data_blocks.len(), &mut spans);
        spans
    }

    pub fn data_spans(&self, shard: &Shard) -> Spans {
        let mut spans = Spans::new();
        shard.extents.map(self.data_blocks.clone(), 0, &mut spans);
        spans
    }

    /// The blocks of checksums that need a read of their own, each with its place in the buffer.
    /// A read of a whole shard has none, so a scrub always sees the stored checksums.
    pub fn distant_checksums(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let is_distant = self.data_blocks.end < self.checksum_blocks.start;
        let places = (self.data_blocks.len()..).map(|at| at * BLOCK_BYTES..(at + 1) * BLOCK_BYTES);
        self.checksum_blocks.clone().filter(move |_| is_distant).zip(places)
    }

    /// Each block of data that was read into `buffer`, and whether it matches its checksum.
    pub fn blocks<'a>(
        &self,
        key: u128,
        shard: &Shard,
        buffer: &'a [u8],
    ) -> impl Iterator<Item = (&'a [u8], bool)> + use<'a> {
        let salt = salt(key, shard.digest);
        let checksums = buffer[self.checksums_at..].as_chunks::<CHECKSUM_BYTES>().0;
        assert!(checksums.len() >= self.data_blocks.len());
        let data = &buffer[..self.data_end];
        let sums = block_checksums(data).zip(checksums);
        let are_intact = sums.map(move |(sum, stored)| sum ^ salt == u32::from_le_bytes(*stored));
        data.chunks(BLOCK_BYTES).zip(are_intact)
    }

    pub fn verify(&self, key: u128, shard: &Shard, buffer: &[u8]) -> bool {
        self.blocks(key, shard, buffer).all(|(_, intact)| intact)
    }

    /// The CRC32C of the wanted bytes, if it follows from the checksums, which this uses up.
    pub fn wanted_crc(&self, key: u128, shard: &Shard, buffer: &mut [u8]) -> Option<u32> {
        (self.wanted.start == 0).then(|| {
            let blocks = self.wanted.end / BLOCK_BYTES;
            let (data, checksums) = buffer.split_at_mut(self.checksums_at);
            let checksums = &mut checksums[..blocks * CHECKSUM_BYTES];
            toggle_salt(checksums, salt(key, shard.digest));
            digest::of_blocks(checksums, &data[blocks * BLOCK_BYTES..self.wanted.end])
        })
    }
}
