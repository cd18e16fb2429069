//! The bytes of a stripe that has not drained.
//!
//! Each chunk is followed by the checksums of its pages, as in a put, and by zeros to the end of a
//! page. All take the room of a full one.

use std::io;

use futures::future::BoxFuture;
use sluicefs_fabric::{Buffer, BufferPool};
use sluicefs_proto::checksum::{self, fill_trailer, trailer_bytes, trailer_matches};
use sluicefs_proto::id::StripeId;

use super::Drain;
use crate::stripe::Span;

const PAGE_BYTES: usize = checksum::BLOCK_BYTES;

/// A place on this host that outlives the process and a power cut. Offsets and lengths are whole pages.
pub trait Originals: Send + Sync {
    /// Makes the stripe's original if it is missing. The buffer comes back in any case.
    fn write(
        &self,
        stripe: StripeId,
        offset: u64,
        bytes: Buffer,
    ) -> BoxFuture<'static, (Buffer, io::Result<()>)>;

    /// Makes all that has been written to it durable.
    fn sync(&self, stripe: StripeId) -> BoxFuture<'static, io::Result<()>>;

    /// Fills the buffer, or fails.
    fn read(
        &self,
        stripe: StripeId,
        offset: u64,
        into: Buffer,
    ) -> BoxFuture<'static, io::Result<Buffer>>;

    /// It may not exist.
    fn remove(&self, stripe: StripeId) -> BoxFuture<'static, ()>;

    /// Those that can be found now.
    fn list(&self) -> BoxFuture<'static, Vec<StripeId>>;
}

/// A chunk as it is stored.
pub struct Sealed {
    pub(super) buffer: Buffer,
    pub(super) data_bytes: usize,
}

fn stored_bytes(data_bytes: usize) -> usize {
    (data_bytes + trailer_bytes(data_bytes)).next_multiple_of(PAGE_BYTES)
}

pub(super) fn chunk_offset(chunk_bytes: usize, index: u16) -> u64 {
    stored_bytes(chunk_bytes) as u64 * u64::from(index)
}

impl Sealed {
    pub fn new(mut buffer: Buffer) -> Self {
        let data_bytes = buffer.len();
        buffer.set_len(stored_bytes(data_bytes));
        let (data, rest) = buffer.split_at_mut(data_bytes);
        let (trailer, padding) = rest.split_at_mut(trailer_bytes(data_bytes));
        fill_trailer(data, trailer);
        padding.fill(0);
        Self { buffer, data_bytes }
    }

    pub fn into_data(mut self) -> Buffer {
        self.buffer.set_len(self.data_bytes);
        self.buffer
    }
}

fn verify(data: &[u8], trailer: &[u8]) -> io::Result<()> {
    let wrong = || io::Error::new(io::ErrorKind::InvalidData, "its checksum is wrong");
    trailer_matches(data, trailer).then_some(()).ok_or_else(wrong)
}

impl Drain {
    pub(super) async fn read_chunk(
        &self,
        (stripe, index): (StripeId, u16),
        (chunk_bytes, data_bytes): (usize, usize),
        pool: &BufferPool,
    ) -> io::Result<Buffer> {
        let mut into = pool.take(data_bytes);
        into.set_len(stored_bytes(data_bytes));
        let buffer =
            self.settings.originals.read(stripe, chunk_offset(chunk_bytes, index), into).await?;
        let (data, rest) = buffer.split_at(data_bytes);
        verify(data, &rest[..trailer_bytes(data_bytes)])?;
        Ok(Sealed { buffer, data_bytes }.into_data())
    }

    /// Whole [pages](Span::pages) of a promised stripe.
    pub async fn read_pages(&self, span: &Span, pool: &BufferPool) -> io::Result<Buffer> {
        let chunk_start = chunk_offset(span.chunk_bytes as usize, span.index);
        let read = |start: usize, end: usize| {
            let first = start - start % PAGE_BYTES;
            let into = pool.take(end.next_multiple_of(PAGE_BYTES) - first);
            self.settings.originals.read(span.stripe, chunk_start + first as u64, into)
        };
        let (start, length) = (span.offset as usize, span.length as usize);
        let (sums, sums_bytes) =
            (span.chunk_length() as usize + trailer_bytes(start), trailer_bytes(length));
        let (mut data, trailer) =
            futures::try_join!(read(start, start + length), read(sums, sums + sums_bytes))?;
        data.set_len(length);
        verify(&data, &trailer[sums % PAGE_BYTES..][..sums_bytes]).map(|()| data)
    }
}
