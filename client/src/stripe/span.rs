//! A range of a stripe that one get can fetch.

use sluicefs_proto::id::StripeId;
use sluicefs_proto::message::{Chunk, Protection, Stripe};

/// The unit of read-ahead. Blocks start at multiples of it within a shard.
pub const BLOCK_BYTES: u32 = 1 << 20;

/// The bytes under one checksum. Pages, too, start at multiples of it within a shard.
pub const PAGE_BYTES: u32 = 4096;

/// A range of one chunk. If that is coded, it lies in one slice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub stripe: StripeId,
    /// These four are as in the stripe's record.
    pub stripe_bytes: u32,
    pub chunk_bytes: u32,
    pub written_ns: i64,
    pub is_promised: bool,
    pub index: u16,
    pub chunk: Chunk,
    pub protection: Protection,
    /// The length of each of the chunk's shards.
    pub shard_bytes: u32,
    /// In the chunk.
    pub offset: u32,
    pub length: u32,
}

impl Span {
    /// The parts of a range of a sound stripe, each with the block around it.
    pub fn cut(stripe: &Stripe, mut start: u32, length: u32) -> impl Iterator<Item = (Self, Self)> {
        let end = start + length;
        std::iter::from_fn(move || {
            let block = (start < end).then(|| Self::block_at(stripe, start))?;
            let offset = start % stripe.chunk_bytes;
            let length = (end - start).min(block.offset + block.length - offset);
            start += length;
            Some((Self { offset, length, ..block }, block))
        })
    }

    fn block_at(stripe: &Stripe, stripe_offset: u32) -> Self {
        let index = u16::try_from(stripe_offset / stripe.chunk_bytes)
            .expect("a sound stripe has few chunks");
        let (at, shard_bytes) = (stripe_offset % stripe.chunk_bytes, stripe.shard_length(index));
        let shard_start = at - at % shard_bytes;
        let offset = at - (at - shard_start) % BLOCK_BYTES;
        let end =
            (offset + BLOCK_BYTES).min(shard_start + shard_bytes).min(stripe.chunk_length(index));
        Self {
            stripe: StripeId(stripe.id),
            index,
            stripe_bytes: stripe.length,
            chunk_bytes: stripe.chunk_bytes,
            written_ns: stripe.written_ns,
            is_promised: stripe.is_promised(),
            chunk: stripe.chunks.get(usize::from(index)).copied().unwrap_or_default(),
            protection: stripe.protection.unwrap_or_default(),
            shard_bytes,
            offset,
            length: end - offset,
        }
    }

    /// The length of its chunk.
    pub fn chunk_length(&self) -> u32 {
        self.chunk_bytes.min(self.stripe_bytes - u32::from(self.index) * self.chunk_bytes)
    }

    /// The pages that it touches. A shard's last may be short.
    pub fn pages(&self) -> Self {
        let (start, end) = (self.shard_offset(), self.shard_offset() + self.length);
        let (shard_start, offset) = (self.offset - start, self.offset - start % PAGE_BYTES);
        let end = shard_start + end.next_multiple_of(PAGE_BYTES).min(self.shard_bytes);
        Self { offset, length: end.min(self.chunk_length()) - offset, ..*self }
    }

    /// The place of the slice that it lies in, if the chunk is coded.
    pub fn slice_place(&self) -> Option<usize> {
        self.chunk.is_coded().then_some((self.offset / self.shard_bytes) as usize)
    }

    /// Where it starts in its shard.
    pub fn shard_offset(&self) -> u32 {
        self.offset % self.shard_bytes
    }
}
