//! Calls that work on a file's map and move no data.

use sluicefs_proto::id::{DeviceId, StripeId};
use sluicefs_proto::limits::MAX_FILE_BYTES;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{Allocate, Caller, CopyRange};

use super::File;
use crate::error::{Error, Result};
use crate::filesystem::only_inode;

/// What [`File::seek`] looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sought {
    /// A stored byte.
    Data,
    /// A byte that is not stored, or the end of the file.
    Hole,
}

/// A part of a file that lies in one chunk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placed {
    /// Where it starts in the file.
    pub offset: u64,
    /// In bytes.
    pub length: u32,
    /// The stripe.
    pub stripe: StripeId,
    /// The chunk's place in that.
    pub chunk: u16,
    /// Where it starts in the chunk.
    pub chunk_offset: u32,
    /// Those that have these bytes: each copy, or the one slice.
    pub devices: Vec<DeviceId>,
}

impl File {
    async fn commit_writes(&self) -> Result<()> {
        self.client.bulk.settle_file(self.id().0).await;
        self.inode.settle().await;
        self.check().await
    }

    /// Makes the file longer or makes a hole in it; the inode in `op` is ignored. Every write goes
    /// to new space, so this sets none aside, and only checks that there is enough now.
    pub async fn allocate(&self, op: Allocate) -> Result<()> {
        if !self.options.write {
            return Err(Error::WrongAccess);
        }
        self.commit_writes().await?;
        let wanted_bytes = op.length.saturating_sub(self.attributes().stored_bytes);
        let is_in_range = op.offset.saturating_add(op.length) <= MAX_FILE_BYTES;
        if !op.punch && is_in_range && wanted_bytes > self.client.space().await?.free_bytes {
            return Err(Error::NoSpace);
        }
        let allocate = Kind::Allocate(Allocate { inode: self.id().0, ..op });
        let inode = only_inode(self.client.submit(&self.caller, allocate).await?)?;
        self.inode.state.lock().map.learn_own(&inode);
        Ok(())
    }

    /// Makes a range of this file share the stripes of a range of `source`. Returns how many bytes
    /// now do, which is zero only at the end of the source.
    pub async fn copy_from(&self, source: &Self, from: u64, to: u64, length: u64) -> Result<u64> {
        if !self.options.write || !source.options.read {
            return Err(Error::WrongAccess);
        }
        futures::try_join!(source.commit_writes(), self.commit_writes())?;
        // A mount names a caller's groups only where an open needed them.
        let groups = [&self.caller, &source.caller].map(|it| it.groups.as_slice()).concat();
        let caller = Caller { groups, ..*self.caller };
        let (snapshot_epoch, _) = source.frozen.unwrap_or_default();
        let (source, target) = (source.id().0, self.id().0);
        let copy = CopyRange {
            source,
            source_offset: from,
            target,
            target_offset: to,
            length,
            snapshot_epoch,
        };
        let outcome = self.client.submit(&caller, Kind::CopyRange(copy)).await?;
        let copied_bytes = outcome.copied_bytes;
        self.inode.state.lock().map.learn_own(&only_inode(outcome)?);
        Ok(copied_bytes)
    }

    /// The first such offset from this one on. `None` if there is none within the file.
    pub async fn seek(&self, offset: u64, sought: Sought) -> Result<Option<u64>> {
        self.commit_writes().await?;
        self.refresh().await?;
        let mut at = offset;
        loop {
            let page = self.page(at).await?;
            if at >= page.file_bytes {
                return Ok(
                    (sought == Sought::Hole && offset < page.file_bytes).then_some(page.file_bytes)
                );
            }
            at = page.seek(at, sought);
            if at < page.range.end.min(page.file_bytes) {
                return Ok(Some(at));
            }
            at = at.min(page.file_bytes);
        }
    }

    /// Where the bytes from `offset` on are, as far as one page of the map says, and where the
    /// next page starts.
    pub async fn layout(&self, offset: u64) -> Result<(Vec<Placed>, Option<u64>)> {
        self.commit_writes().await?;
        let (page, stripes) = (self.page(offset).await?, &self.client.stripes);
        let pieces = page.pieces(offset..page.range.end);
        let stored = pieces.iter().filter(|piece| !piece.span.is_promised);
        let chunks: Vec<_> = stored.map(|piece| piece.span.chunk).collect();
        let placement = stripes.placement_of(chunks).await?;
        let mut layout = Vec::<Placed>::new();
        for piece in pieces {
            let (offset, span) = (piece.file_offset, piece.span);
            let holders = placement.holders(span.chunk);
            let holders =
                holders.filter(|(place, _)| span.slice_place().is_none_or(|it| it == *place));
            let devices: Vec<DeviceId> = holders.map(|(_, device)| device).collect();
            if let Some(last) = layout.last_mut()
                && last.devices == devices
                && (last.stripe, last.chunk) == (span.stripe, span.index)
                && (last.offset + u64::from(last.length), last.chunk_offset + last.length)
                    == (offset, span.offset)
            {
                last.length += span.length;
                continue;
            }
            layout.push(Placed {
                offset,
                length: span.length,
                stripe: span.stripe,
                chunk: span.index,
                chunk_offset: span.offset,
                devices,
            });
        }
        Ok((layout, (page.range.end < page.file_bytes).then_some(page.range.end)))
    }
}
