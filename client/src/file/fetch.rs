//! Where a span's bytes come from: an original that has not drained, a copy on the local tier, or
//! the nodes.

use std::ops::Range;
use std::sync::Arc;

use sluicefs_fabric::Buffer;

use crate::error::{Error, Result};
use crate::filesystem::Client;
use crate::stripe::Span;
use crate::tier::Look;

/// A span's bytes, in a buffer that may hold the rest of their pages too.
pub struct Fetched {
    pub buffer: Arc<Buffer>,
    pub range: Range<usize>,
}

impl Fetched {
    /// `buffer` holds `around`.
    pub fn part(buffer: Arc<Buffer>, around: &Span, span: &Span) -> Self {
        let start = (span.offset - around.offset) as usize;
        Self { buffer, range: start..start + span.length as usize }
    }
}

impl Client {
    pub async fn fetch(&self, span: Span) -> Result<Fetched> {
        match self.fetch_here(span).await? {
            Some(fetched) => Ok(fetched),
            None => {
                Ok(Fetched::part(self.stripes.get(span, &self.pool).await?.into(), &span, &span))
            }
        }
    }

    /// `None` if this host neither has the bytes nor wants a copy.
    pub async fn fetch_here(&self, span: Span) -> Result<Option<Fetched>> {
        let look = match &self.tier {
            _ if span.is_promised => {
                let drain = self.drain.as_ref().ok_or(Error::Undrained(span.stripe))?;
                let (pages, began) = (span.pages(), self.now());
                let read = drain.read_pages(&pages, &self.pool).await;
                (pages, began, Look::Found(read.map_err(|_| Error::Undrained(span.stripe))?))
            }
            Some(tier) => (span.pages(), self.now(), tier.look(span.pages(), &self.pool).await),
            None => return Ok(None),
        };
        let (pages, buffer) = match look {
            (pages, began, Look::Found(buffer)) => {
                self.meter.note_local_read(self.now() - began, buffer.len());
                (pages, Arc::new(buffer))
            }
            (pages, _, Look::Wanted(offer)) => {
                let buffer = Arc::new(self.stripes.get(pages, &self.pool).await?);
                offer.make(Arc::clone(&buffer));
                (pages, buffer)
            }
            (.., Look::Unwanted) => return Ok(None),
        };
        Ok(Some(Fetched::part(buffer, &pages, &span)))
    }
}
