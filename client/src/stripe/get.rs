//! Reading part of a chunk from whichever copy gives it.

use std::sync::Arc;

use sluicefs_fabric::{Buffer, BufferPool, ShardOp, ShardOutput};
use sluicefs_proto::id::{DeviceId, StripeId};
use sluicefs_proto::message::Chunk;
use sluicefs_proto::shard::ShardError;

use super::StripeIo;
use crate::error::{Error, Result};

/// A range of one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub stripe: StripeId,
    pub index: u16,
    pub chunk: Chunk,
    pub offset: u32,
    pub length: u32,
}

impl StripeIo {
    pub(crate) async fn get(self: &Arc<Self>, span: Span, pool: &BufferPool) -> Result<Buffer> {
        self.get_into(span, || pool.take(span.length as usize)).await
    }

    /// Tries each copy once. If none serves, the cause is one that could pass, if there was one.
    pub(crate) async fn get_into(
        self: &Arc<Self>,
        span: Span,
        buffer: impl Fn() -> Buffer,
    ) -> Result<Buffer> {
        let shard = self.shard(span.stripe, span.index);
        let mut cause = ShardError::NotFound;
        for device in self.copies(span) {
            let get = ShardOp::Get { shard, offset: span.offset, into: buffer() };
            let error = match self.command(device, get).await {
                Ok(ShardOutput::Data(buffer)) => return Ok(buffer),
                Ok(_) => ShardError::Invalid,
                Err(error) => error,
            };
            if matches!(error, ShardError::Corrupt | ShardError::DeviceFailed) {
                tracing::error!("can't read shard {shard} on device {device}: {error}");
            }
            if !may_pass(cause) {
                cause = error;
            }
        }
        Err(Error::NotRead { shard, cause })
    }

    /// The devices that have the chunk. Successive chunks prefer different ones, which spreads one
    /// file's reads over all of them; those that are down come last.
    fn copies(&self, span: Span) -> Vec<DeviceId> {
        let placement = self.placement();
        let mut copies = placement.holders(span.chunk);
        // Sets are taken in turn too, so a plain count could pick the same place in each.
        let mixed =
            span.stripe.0.wrapping_add(u64::from(span.index) / placement.sets.len().max(1) as u64);
        let first = mixed.checked_rem(copies.len() as u64).unwrap_or(0);
        copies.rotate_left(first.try_into().unwrap_or(0));
        copies.sort_by_key(|&device| self.is_down(device));
        copies
    }
}

/// Whether asking the same device again later could succeed.
fn may_pass(error: ShardError) -> bool {
    matches!(error, ShardError::Unreachable | ShardError::Denied)
}

impl Error {
    /// Whether a read failed only because a device is out of reach for now.
    pub(crate) fn is_passing_read_failure(&self) -> bool {
        matches!(self, Self::NotRead { cause, .. } if may_pass(*cause))
    }
}
