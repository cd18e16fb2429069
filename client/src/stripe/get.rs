//! Reading part of a chunk: from whichever copy gives it first, or from its slice, or from the
//! other slices.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::channel::oneshot;
use futures::future::{BoxFuture, Either, select};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use sluicefs_fabric::{Buffer, BufferPool, ShardOp, ShardOutput};
use sluicefs_proto::checksum;
use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::{Protection, Stripe};
use sluicefs_proto::shard::ShardError;

use super::health::STALL;
use super::{Span, StripeIo, code};
use crate::error::{Error, Result};

const PARALLEL_SPANS: usize = 8;

type Got<T> = std::result::Result<T, ShardError>;
/// A place in a set, and its device.
type Holder = (usize, DeviceId);

/// The one of two failures that gives more hope.
fn more_hopeful(one: ShardError, other: ShardError) -> ShardError {
    std::cmp::max_by_key(one, other, |&error| (may_pass(error), error == ShardError::Corrupt))
}

impl StripeIo {
    /// A range of a sound stripe, in pieces.
    pub async fn get_range(
        self: &Arc<Self>,
        stripe: &Stripe,
        start: u32,
        length: u32,
        pool: &BufferPool,
    ) -> Result<Vec<Buffer>> {
        let gets: Vec<_> =
            Span::cut(stripe, start, length).map(|(span, _)| self.get(span, pool)).collect();
        stream::iter(gets).buffered(PARALLEL_SPANS).try_collect().await
    }

    /// If too few shards serve, the cause is one that could pass, if there was one.
    pub(crate) async fn get(self: &Arc<Self>, span: Span, pool: &BufferPool) -> Result<Buffer> {
        self.pace(span.length.into()).await;
        let got = match self.get_whole(span, pool).await {
            Err(ShardError::Corrupt) => self.get_halves(span, pool).await,
            got => got,
        };
        got.map_err(|cause| self.not_read(span, cause))
    }

    /// The same into the caller's memory, which only one device at a time can be given. Each gets
    /// a new `buffer`, and all have been dropped when this ends.
    pub(crate) async fn get_into(
        self: &Arc<Self>,
        span: Span,
        buffer: impl Fn() -> Buffer,
        pool: &BufferPool,
    ) -> Result<()> {
        self.pace(span.length.into()).await;
        let (direct, others) = self.holders(span);
        let mut cause = ShardError::NotFound;
        for (turn, &holder) in direct.iter().enumerate() {
            let has_others = turn + 1 < direct.len() || self.can_rebuild(span, &others);
            if has_others && self.health.lock().is_silent(self.now(), holder.1)
                || self.rebuilds_faster(span, holder, &others)
            {
                continue;
            }
            match self.get_lent(span, holder, buffer(), has_others).await {
                Ok(()) => return Ok(()),
                Err(error) => cause = more_hopeful(cause, error),
            }
        }
        if !span.chunk.is_coded() && cause != ShardError::Corrupt {
            return Err(self.not_read(span, cause));
        }
        if buffer().is_on_device() {
            return Err(self.not_read(span, ShardError::NoDirectPath));
        }
        let rebuilt = self.get(span, pool).await?;
        buffer().copy_from_slice(&rebuilt);
        Ok(())
    }

    /// Taking memory back from a device costs its node's connection, so this waits for a stall.
    async fn get_lent(
        self: &Arc<Self>,
        span: Span,
        holder: Holder,
        mut into: Buffer,
        may_give_up: bool,
    ) -> Got<()> {
        let environment = self.cluster.environment();
        let (receipt, returned) = oneshot::channel::<()>();
        into.add_receipt(receipt);
        {
            let mut get = pin!(self.get_shard(span, holder, span.shard_offset(), into));
            let mut patience = self.health.lock().hedge_delay();
            loop {
                if let Some(got) = environment.within(patience, &mut get).await {
                    return got.map(drop);
                }
                // This get can't be raced, but the next can go elsewhere.
                self.health.lock().note_slow(self.now(), holder.1);
                patience = STALL / 4;
                if may_give_up && self.health.lock().is_silent(self.now(), holder.1) {
                    break;
                }
            }
        }
        environment.shards.withdraw();
        _ = returned.await;
        Err(ShardError::Unreachable)
    }

    async fn get_whole(self: &Arc<Self>, span: Span, pool: &BufferPool) -> Got<Buffer> {
        let (direct, others) = self.holders(span);
        let straight = || {
            let got = self.gather(span, &direct, 1, (span.shard_offset(), span.length), pool);
            got.map(|got| got.map(|mut one| one.remove(0).1))
        };
        if !self.can_rebuild(span, &others) {
            return straight().await;
        }
        let way = |rebuilds: bool| {
            let get = if rebuilds {
                self.rebuild(span, &others, pool).boxed()
            } else {
                straight().boxed()
            };
            get.map(move |got| (rebuilds, got))
        };
        let prefers_rebuilding = direct.iter().all(|&own| self.rebuilds_faster(span, own, &others));
        let (mut first, second) = (way(prefers_rebuilding), way(!prefers_rebuilding));
        let (environment, delay) = (self.cluster.environment(), self.health.lock().hedge_delay());
        let ((ended, got), other) = match environment.within(delay, &mut first).await {
            Some(got) => (got, second),
            None => {
                for own in direct.iter().filter(|_| !prefers_rebuilding) {
                    self.health.lock().note_slow(self.now(), own.1);
                }
                select(first, second).await.into_inner()
            }
        };
        let Err(cause) = got else { return got };
        // A device that was out of reach may be back long before a stalled one is.
        let again = async {
            loop {
                environment.clock.sleep(STALL / 2).await;
                if may_pass(cause)
                    && let (_, Ok(buffer)) = way(ended).await
                {
                    return buffer;
                }
            }
        };
        match select(other, pin!(again)).await {
            Either::Left(((_, got), _)) => got.map_err(|error| more_hopeful(cause, error)),
            Either::Right((buffer, _)) => Ok(buffer),
        }
    }

    /// Every shard has failed its checksum somewhere in the span, but perhaps in different blocks.
    fn get_halves<'a>(
        self: &'a Arc<Self>,
        span: Span,
        pool: &'a BufferPool,
    ) -> BoxFuture<'a, Got<Buffer>> {
        let halves = async move {
            let block = u32::try_from(checksum::BLOCK_BYTES).expect("a block is short");
            let (first, last) =
                (span.shard_offset() / block, (span.shard_offset() + span.length - 1) / block);
            if first == last {
                return Err(ShardError::Corrupt);
            }
            let cut = (first + last).div_ceil(2) * block - span.shard_offset();
            let mut whole = pool.take(span.length as usize);
            for (start, length) in [(0, cut), (cut, span.length - cut)] {
                let half = Span { offset: span.offset + start, length, ..span };
                let got = match self.get_whole(half, pool).await {
                    Err(ShardError::Corrupt) => self.get_halves(half, pool).await,
                    got => got,
                };
                whole[start as usize..][..length as usize].copy_from_slice(&got?);
            }
            Ok(whole)
        };
        halves.boxed()
    }

    fn can_rebuild(&self, span: Span, others: &[Holder]) -> bool {
        span.chunk.is_coded() && others.len() >= span.protection.data_shards as usize
    }

    fn rebuilds_faster(&self, span: Span, own: Holder, others: &[Holder]) -> bool {
        let worst = || others[span.protection.data_shards as usize - 1];
        self.can_rebuild(span, others) && self.aversion(worst()) < self.aversion(own)
    }

    fn aversion(&self, (_, device): Holder) -> u8 {
        let is_suspect = self.cluster.suspects(device);
        self.health.lock().aversion(self.now(), device).max(is_suspect.into())
    }

    async fn rebuild(
        self: &Arc<Self>,
        span: Span,
        others: &[Holder],
        pool: &BufferPool,
    ) -> Got<Buffer> {
        self.detours.fetch_add(1, Ordering::Relaxed);
        let lead = span.shard_offset() % Protection::CODE_RUN_BYTES;
        let runs = (
            span.shard_offset() - lead,
            (lead + span.length).next_multiple_of(Protection::CODE_RUN_BYTES),
        );
        let slices =
            self.gather(span, others, span.protection.data_shards as usize, runs, pool).await?;
        let wanted = span.slice_place().expect("only a coded chunk is rebuilt");
        let mut rebuilt = code::rebuild(span.protection, &slices, wanted, pool);
        rebuilt.copy_within(lead as usize.., 0);
        rebuilt.set_len(span.length as usize);
        Ok(rebuilt)
    }

    /// The same range of `count` shards. It asks one more holder for each that fails or is late.
    async fn gather(
        self: &Arc<Self>,
        span: Span,
        holders: &[Holder],
        count: usize,
        (offset, length): (u32, u32),
        pool: &BufferPool,
    ) -> Got<Vec<(usize, Buffer)>> {
        let (mut rest, mut asked, mut waiting) =
            (holders.iter(), FuturesUnordered::new(), Vec::new());
        let (mut got, mut cause, mut due) =
            (Vec::with_capacity(count), ShardError::NotFound, count);
        while got.len() < count {
            for &holder in rest.by_ref().take(std::mem::take(&mut due)) {
                waiting.push(holder);
                let get = self.get_shard(span, holder, offset, pool.take(length as usize));
                asked.push(get.map(move |result| (holder, result)));
            }
            let next = if rest.len() == 0 {
                Some(asked.next().await)
            } else {
                let delay = self.health.lock().hedge_delay();
                self.cluster.environment().within(delay, asked.next()).await
            };
            let Some(next) = next else {
                waiting.iter().for_each(|it| self.health.lock().note_slow(self.now(), it.1));
                due = count - got.len();
                continue;
            };
            let (holder, result) = next.ok_or(cause)?;
            waiting.retain(|other| *other != holder);
            match result {
                Ok(buffer) => got.push((holder.0, buffer)),
                Err(error) => (cause, due) = (more_hopeful(cause, error), 1),
            }
        }
        Ok(got)
    }

    async fn get_shard(
        self: &Arc<Self>,
        span: Span,
        (place, device): Holder,
        offset: u32,
        into: Buffer,
    ) -> Got<Buffer> {
        let (shard, began) =
            (self.shard(span.stripe, span.index, span.chunk.slice_at(place)), self.now());
        let error = match self.command(device, ShardOp::Get { shard, offset, into }).await {
            Ok(ShardOutput::Data(buffer)) => {
                self.health.lock().note_get(self.now() - began, buffer.len());
                return Ok(buffer);
            }
            Ok(_) => ShardError::Invalid,
            Err(error) => error,
        };
        if matches!(error, ShardError::Corrupt | ShardError::DeviceFailed) {
            tracing::error!("can't read shard {shard} on device {device}: {error}");
        }
        // A shard that is not found has usually been moved or compacted. The keeper can tell.
        if matches!(error, ShardError::Corrupt | ShardError::DeviceFailed | ShardError::NotFound) {
            self.detours.fetch_add(1, Ordering::Relaxed);
            self.report_damage(span.stripe, span.index);
        }
        Err(error)
    }

    /// Those that have the span's bytes, and those that have the chunk's other slices, each with
    /// the best first. Successive chunks prefer different copies, which spreads a file's reads.
    fn holders(&self, span: Span) -> (Vec<Holder>, Vec<Holder>) {
        let mut holders: Vec<Holder> = self.placement().holders(span.chunk).collect();
        if holders.is_empty() {
            self.set_misses.fetch_add(1, Ordering::Relaxed);
        }
        holders.sort_by_key(|holder| holder.1);
        let first = span.stripe.0.wrapping_add(span.index.into()).checked_rem(holders.len() as u64);
        holders.rotate_left(first.and_then(|first| first.try_into().ok()).unwrap_or(0));
        holders.sort_by_cached_key(|&holder| self.aversion(holder));
        holders
            .into_iter()
            .partition(|holder| span.slice_place().is_none_or(|place| place == holder.0))
    }

    fn not_read(&self, span: Span, cause: ShardError) -> Error {
        let slice = span.slice_place().map_or(0, |place| span.chunk.slice_at(place));
        Error::NotRead { shard: self.shard(span.stripe, span.index, slice), cause }
    }
}

/// Whether asking the same device again later could succeed.
fn may_pass(error: ShardError) -> bool {
    matches!(error, ShardError::Unreachable | ShardError::Denied | ShardError::Throttled)
}

impl Error {
    /// Whether a read failed only because a device is out of reach for now.
    pub(crate) fn is_passing_read_failure(&self) -> bool {
        matches!(self, Self::NotRead { cause, .. } if may_pass(*cause))
    }
}
