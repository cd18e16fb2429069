//! Reads that land in the caller's memory, with no buffer of ours on the way unless the local tier
//! has a part in them.

use std::ops::Range;

use sluicefs_fabric::Buffer;

use super::File;
use super::arrivals::Arrivals;
use super::fetch::Fetched;
use super::map::Piece;
use super::read::distance;
use crate::error::{Error, Result};
use crate::filesystem::Client;
use crate::stripe::Span;

/// A long read is planned, and if need be tried again, this much at a time.
const WINDOW_BYTES: usize = 256 << 20;

/// Where a read's bytes go. No two calls that are under way overlap.
pub trait Destination {
    /// Places the source's bytes at this offset.
    async fn fill(&self, at: usize, source: Source<'_>) -> Result<()>;

    /// For a hole in the file.
    async fn zero(&self, range: Range<usize>) -> Result<()>;
}

/// Up to a block of stored bytes.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    client: &'a Client,
    span: Span,
    here: Option<&'a Fetched>,
}

impl Source<'_> {
    pub fn len(self) -> usize {
        self.span.length as usize
    }

    /// Whether the bytes are in this host's memory already, and so can't go straight to a GPU.
    pub fn is_here(self) -> bool {
        self.here.is_some()
    }

    /// Each copy that is tried gets a new `buffer`, and all have been dropped when this ends.
    pub async fn get(self, buffer: impl Fn() -> Buffer) -> Result<()> {
        let Some(here) = self.here else {
            return self.client.stripes.get_into(self.span, buffer, &self.client.pool).await;
        };
        buffer().copy_from_slice(&here.buffer[here.range.clone()]);
        Ok(())
    }
}

impl File {
    /// Returns the count, which is short only at the end of the file. Dropping the future leaves
    /// lent buffers with the I/O threads.
    pub(crate) async fn read_into(
        &self,
        offset: u64,
        length: usize,
        to: &impl Destination,
    ) -> Result<usize> {
        if !self.options.read {
            return Err(Error::WrongAccess);
        }
        let mut done = 0;
        while done < length {
            let (start, wanted) = (offset + done as u64, WINDOW_BYTES.min(length - done));
            let range = start..start.saturating_add(wanted as u64);
            self.catch_up(&range).await?;
            let arrivals = Arrivals::new();
            let attempt = || self.fill_window(offset, range.clone(), to, &arrivals);
            let count = self.persevere(start, &arrivals, attempt).await?;
            self.meter.note_read(count);
            done += count;
            if count < wanted {
                break;
            }
        }
        Ok(done)
    }

    async fn fill_window(
        &self,
        origin: u64,
        range: Range<u64>,
        to: &impl Destination,
        arrivals: &Arrivals<()>,
    ) -> Result<usize> {
        let (pieces, end) = self.plan(range.clone(), None).await?;
        let stored =
            pieces.iter().map(|it| it.file_offset..it.file_offset + u64::from(it.span.length));
        let mut at = range.start;
        for next in stored.chain(std::iter::once(end..end)) {
            if at < next.start {
                to.zero(distance(origin, at)..distance(origin, next.start)).await?;
            }
            at = next.end;
        }
        let client = &*self.client;
        let fill = |Piece { file_offset, span, .. }| async move {
            let here = client.fetch_here(span).await?;
            to.fill(distance(origin, file_offset), Source { client, span, here: here.as_ref() })
                .await
        };
        arrivals.gather(pieces, fill).await?;
        Ok(distance(range.start, end))
    }
}
