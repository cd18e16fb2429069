//! A range of a stripe that one get can fetch.

use sluicefs_proto::id::StripeId;
use sluicefs_proto::message::{Chunk, Protection, Stripe};

/// The unit of read-ahead. Blocks start at multiples of it within a shard.
pub const BLOCK_BYTES: u32 = 1 << 20;

/// A range of one chunk. If that is coded, it lies in one slice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub stripe: StripeId,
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
            chunk: stripe.chunks[usize::from(index)],
            protection: stripe.protection.unwrap_or_default(),
            shard_bytes,
            offset,
            length: end - offset,
        }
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
