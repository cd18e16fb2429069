//! Copying extents into a new stripe, one after another.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use sluicefs_client::{Buffer, Encoded, Error, Result, StripeIo};
use sluicefs_proto::id::{FilesystemId, StripeId};
use sluicefs_proto::limits::{MAX_COMMIT_WRITES, MAX_STRIPE_CHUNKS};
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{
    Code, Extent, ExtentMove, Failure, Reference, Rewrite, SetState, Stripe,
};

use crate::Keeper;
use crate::shift::Shift;

const STRIPE_BYTES: u64 = 32 << 20;
const PARALLEL_READS: usize = 64;
const PARALLEL_PUTS: usize = 8;

/// Gathers extents, and copies them whenever it has a stripe's worth.
pub struct Rewriter<'a> {
    keeper: &'a Keeper,
    filesystem: FilesystemId,
    /// Space is so short that the copy may have fewer shards than the original.
    is_urgent: bool,
    limit_bytes: u32,
    sources: Vec<Source>,
    /// The stripe of every source.
    stripes: BTreeMap<u64, Stripe>,
    bytes: u32,
    extents: usize,
    /// Whether some bytes could not be read or stored, and so stay where they are.
    pub has_skipped: bool,
}

/// A range of an old stripe, and the extents that lie in it. Files that shared bytes go on sharing.
struct Source {
    stripe: u64,
    range: Range<u32>,
    users: Vec<Reference>,
}

/// For a leader's answer in which an extent's stripe is missing, or is not the one asked about.
pub fn unknown_stripe(extent: Extent) -> Error {
    let detail = format!("the leader names stripe {} without its record", StripeId(extent.stripe));
    Failure::new(Code::Unspecified, detail).into()
}

/// Cuts an extent at each multiple of `step` in its stripe.
pub fn cut(extent: Extent, step: u32) -> impl Iterator<Item = Extent> {
    let mut rest = Some(extent);
    std::iter::from_fn(move || {
        let whole = rest?;
        let cut = whole.offset + u64::from(step - whole.stripe_offset % step);
        rest = whole.clip(cut, u64::MAX);
        whole.clip(0, cut)
    })
}

impl<'a> Rewriter<'a> {
    pub fn new(keeper: &'a Keeper, filesystem: FilesystemId, is_urgent: bool) -> Self {
        // On a full cluster it has only the room that clients may not use.
        let smallest =
            keeper.survey().standings.0.values().map(|it| it.capacity_bytes).min().unwrap_or(0);
        let chunk_bytes = keeper.cluster.options().chunk_bytes as u64;
        let limit_bytes = (smallest / 128)
            .clamp(4096, STRIPE_BYTES)
            .min(chunk_bytes * MAX_STRIPE_CHUNKS as u64 / 2);
        let limit_bytes = limit_bytes.try_into().expect("it has been bounded");
        let (sources, stripes) = Default::default();
        Self {
            keeper,
            filesystem,
            is_urgent,
            limit_bytes,
            sources,
            stripes,
            bytes: 0,
            extents: 0,
            has_skipped: false,
        }
    }

    /// The parts of an extent that must each go into one stripe.
    pub fn cut(&self, whole: Reference) -> impl Iterator<Item = Reference> + use<> {
        let parts = cut(whole.extent.unwrap_or_default(), self.limit_bytes);
        parts.map(move |part| Reference { extent: Some(part), ..whole })
    }

    pub async fn push(&mut self, user: Reference, stripe: &Stripe) -> Result<()> {
        let part = user.extent.unwrap_or_default();
        if part.stripe != stripe.id {
            return Err(unknown_stripe(part));
        }
        let (start, end) = (part.stripe_offset, part.stripe_offset + part.length);
        let joins = |last: &Source| last.stripe == part.stripe && last.range.contains(&start);
        let is_shared = self.sources.last().is_some_and(joins);
        if self.extents == MAX_COMMIT_WRITES
            || !is_shared && self.bytes + part.length > self.limit_bytes
        {
            self.flush().await?;
        }
        if !self.sources.last().is_some_and(|last| {
            joins(last) || (last.stripe, last.range.end) == (part.stripe, start)
        }) {
            self.sources.push(Source {
                stripe: part.stripe,
                range: start..start,
                users: Vec::new(),
            });
            self.stripes.entry(stripe.id).or_insert_with(|| stripe.clone());
        }
        let source = self.sources.last_mut().expect("there is one by now");
        self.bytes += end.saturating_sub(source.range.end);
        source.range.end = source.range.end.max(end);
        source.users.push(user);
        self.extents += 1;
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<()> {
        let (sources, stripes) =
            (std::mem::take(&mut self.sources), std::mem::take(&mut self.stripes));
        (self.bytes, self.extents) = (0, 0);
        if sources.is_empty() {
            return Ok(());
        }
        let keeper = self.keeper;
        let (io, began) = (keeper.stripe_io(self.filesystem).await?, keeper.clock().now());
        let (summary, survey) = (keeper.summary(self.filesystem).await?, keeper.survey());
        let is_whole = |set: &SetState| {
            set.is_open()
                && set.devices().iter().all(|&it| survey.standings.is(it, |it| it.is_working))
        };
        if !self.is_urgent && !summary.sets.iter().any(is_whole) {
            self.has_skipped = true;
            return Ok(());
        }
        let (chunks, moves, length) = self.read(&io, sources, &stripes).await;
        if moves.is_empty() {
            return Ok(());
        }
        let shift = Shift::begin(&keeper.cluster, self.filesystem).await?;
        let stored = shift.during(self.store(&io, shift.stripe(), chunks, length)).await;
        let is_settled = |stripe: &Stripe| {
            stripe.chunks.iter().all(|chunk| chunk.is_settled(io.placement().protection))
        };
        let stripe = stored.clone().ok().filter(|stripe| self.is_urgent || is_settled(stripe));
        self.has_skipped |= stripe.is_none();
        let rewrite = stripe.map(|stripe| Kind::Rewrite(Rewrite { stripe: Some(stripe), moves }));
        shift.end(rewrite).await.and(stored)?;
        keeper.state.lock().vitals.compacted_bytes += u64::from(length);
        keeper.throttle(began, length.into(), keeper.settings.repair_bytes_per_second).await;
        Ok(())
    }

    /// Returns the new stripe's chunks, what lies where in it, and its length.
    async fn read(
        &mut self,
        io: &Arc<StripeIo>,
        sources: Vec<Source>,
        stripes: &BTreeMap<u64, Stripe>,
    ) -> (Vec<Buffer>, Vec<ExtentMove>, u32) {
        let (pool, chunk_bytes) = (&self.keeper.pool, self.keeper.cluster.options().chunk_bytes);
        let gets: Vec<_> = sources
            .iter()
            .map(|it| {
                io.get_range(
                    &stripes[&it.stripe],
                    it.range.start,
                    it.range.end - it.range.start,
                    pool,
                )
            })
            .collect();
        let mut reads = stream::iter(gets).buffered(PARALLEL_READS);
        let (mut chunks, mut moves, mut length) = (Vec::<Buffer>::new(), Vec::new(), 0);
        for source in &sources {
            let Some(Ok(pieces)) = reads.next().await else {
                self.has_skipped = true;
                continue;
            };
            moves.extend(source.users.iter().map(|&user| ExtentMove {
                from: Some(user),
                stripe_offset: length
                    + (user.extent.unwrap_or_default().stripe_offset - source.range.start),
            }));
            length += source.range.end - source.range.start;
            for piece in pieces {
                let mut rest = &piece[..];
                while !rest.is_empty() {
                    if chunks.last().is_none_or(|chunk| chunk.len() == chunk_bytes) {
                        chunks.push_mut(pool.take(chunk_bytes)).set_len(0);
                    }
                    let chunk = chunks.last_mut().expect("there is one by now");
                    let (filled, part) = (chunk.len(), rest.len().min(chunk_bytes - chunk.len()));
                    chunk.set_len(filled + part);
                    chunk[filled..].copy_from_slice(&rest[..part]);
                    rest = &rest[part..];
                }
            }
        }
        (chunks, moves, length)
    }

    async fn store(
        &self,
        io: &Arc<StripeIo>,
        id: StripeId,
        chunks: Vec<Buffer>,
        length: u32,
    ) -> Result<Stripe> {
        let (protection, chunk_bytes) =
            (io.placement().protection, self.keeper.cluster.options().chunk_bytes);
        let put = |(chunk, index)| async move {
            io.put(id, index, &Encoded::new(protection, chunk, chunk_bytes, &self.keeper.pool))
                .await
        };
        let puts: Vec<_> = chunks.into_iter().zip(0..).map(put).collect();
        Ok(Stripe {
            id: id.0,
            length,
            chunk_bytes: chunk_bytes.try_into().expect("it was checked"),
            protection: Some(protection),
            written_ns: self.keeper.clock().unix_ns(),
            drainer: 0,
            chunks: stream::iter(puts).buffered(PARALLEL_PUTS).try_collect().await?,
        })
    }
}
