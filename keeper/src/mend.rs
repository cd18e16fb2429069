//! Carrying out remedies, and checking the chunks that readers have complained of.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use sluicefs_client::{Buffer, Encoded, Payload, Result, ShardOp, ShardOutput, StripeIo};
use sluicefs_proto::id::{DeviceId, FilesystemId, Generation, StripeId, lot};
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{ChunkMove, Relocate, Stripe};
use sluicefs_proto::shard::ShardError;

use crate::remedy::{Findings, Remedy, Situation};
use crate::shift::Shift;
use crate::{IDLE, Keeper, MAX_REPORTS};

const PARALLEL_CHUNKS: usize = 16;
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// A chunk that needs something.
#[derive(Clone)]
pub struct Patient<'a> {
    pub stripe: &'a Stripe,
    pub index: u16,
    pub findings: Findings,
}

impl Patient<'_> {
    pub fn remedy(&self, situation: &Situation) -> Option<Remedy> {
        let lot = lot(self.stripe.id ^ u64::from(self.index) << 40);
        situation.remedy(self.stripe.chunks[usize::from(self.index)], lot, &self.findings)
    }
}

/// Whether a get's failure shows that the shard is bad, and not just out of reach.
pub fn is_damage(error: ShardError) -> bool {
    matches!(
        error,
        ShardError::Corrupt | ShardError::NotFound | ShardError::DeviceFailed | ShardError::Invalid
    )
}

impl Keeper {
    /// Does what can be done for them, in one shift. Returns how many it helped, and the bytes put.
    pub(crate) async fn treat(
        &self,
        filesystem: FilesystemId,
        situation: &Situation<'_>,
        patients: Vec<Patient<'_>>,
    ) -> Result<(usize, u64)> {
        let io = self.stripe_io(filesystem).await?;
        let shift = Shift::begin(&self.cluster, filesystem).await?;
        let treatments: Vec<_> = patients
            .into_iter()
            .map(|it| self.treat_one(&io, shift.generation(), situation, it))
            .collect();
        let done: Vec<_> =
            shift.during(stream::iter(treatments).buffered(PARALLEL_CHUNKS).collect()).await;
        let (moves, bytes): (Vec<ChunkMove>, Vec<u64>) = done.into_iter().flatten().unzip();
        let outcome = (moves.len(), bytes.iter().sum());
        shift.end(Some(Kind::Relocate(Relocate { moves }))).await?;
        self.state.lock().vitals.repaired_bytes += outcome.1;
        Ok(outcome)
    }

    async fn treat_one(
        &self,
        io: &Arc<StripeIo>,
        generation: Generation,
        situation: &Situation<'_>,
        mut patient: Patient<'_>,
    ) -> Option<(ChunkMove, u64)> {
        let (stripe, index) = (patient.stripe, patient.index);
        // Each round that fails rules a device out.
        loop {
            let remedy = patient.remedy(situation)?;
            let payloads = self.payloads(io, situation, &patient, &remedy).await;
            let payloads = payloads
                .inspect_err(|error| tracing::warn!("a chunk can't be repaired for now: {error}"))
                .ok()?;
            let bytes = payloads.iter().map(|payload| payload.data().len() as u64).sum();
            let puts = remedy.puts.iter().zip(payloads).map(|(&(place, device), payload)| {
                let shard = io.shard(StripeId(stripe.id), index, remedy.to.slice_at(place));
                io.command(DeviceId(device), ShardOp::Put { shard, generation, payload })
            });
            let results = join_all(puts).await;
            if results.iter().all(|result| result.is_ok()) {
                let from = Some(stripe.chunks[usize::from(index)]);
                return Some((
                    ChunkMove { stripe: stripe.id, index: index.into(), from, to: Some(remedy.to) },
                    bytes,
                ));
            }
            let failed = remedy.puts.iter().zip(results).filter(|(_, result)| result.is_err());
            patient.findings.refusing.extend(failed.map(|(put, _)| put.1));
        }
    }

    /// The shard for each of the remedy's puts. Even with none, a chunk that is to lose a shard is
    /// read first: what is called bad may be all that there is.
    async fn payloads(
        &self,
        io: &Arc<StripeIo>,
        situation: &Situation<'_>,
        patient: &Patient<'_>,
        remedy: &Remedy,
    ) -> Result<Vec<Arc<Payload>>> {
        let (stripe, index) = (patient.stripe, patient.index);
        let chunk = stripe.chunks[usize::from(index)];
        if remedy.puts.is_empty() && patient.findings.bad == 0 {
            return Ok(Vec::new());
        }
        // A slice that only changes device is read from the old one, which saves reading all.
        if let [(place, _)] = remedy.puts[..]
            && chunk.is_coded()
            && chunk.is_stored_on(place)
            && let Some(&old) = situation.devices(chunk.set).get(place)
            && situation.standings.is(old, |it| it.is_readable)
            && let Ok(slice) = self.get_shard(io, stripe, index, (place, old)).await
        {
            return Ok(vec![Arc::new(Payload::seal(slice))]);
        }
        let length = stripe.chunk_length(index);
        let mut whole = self.pool.take(length as usize);
        let mut at = 0;
        for piece in
            io.get_range(stripe, u32::from(index) * stripe.chunk_bytes, length, &self.pool).await?
        {
            whole[at..][..piece.len()].copy_from_slice(&piece);
            at += piece.len();
        }
        let encoded =
            Encoded::in_form(situation.protection, whole, remedy.to.is_coded(), &self.pool);
        Ok(remedy.puts.iter().map(|&(place, _)| encoded.shard(remedy.to.slice_at(place))).collect())
    }

    pub(crate) async fn get_shard(
        &self,
        io: &Arc<StripeIo>,
        stripe: &Stripe,
        index: u16,
        (place, device): (usize, u64),
    ) -> std::result::Result<Buffer, ShardError> {
        let shard =
            io.shard(StripeId(stripe.id), index, stripe.chunks[usize::from(index)].slice_at(place));
        let into = self.pool.take(stripe.shard_length(index) as usize);
        match io.command(DeviceId(device), ShardOp::Get { shard, offset: 0, into }).await? {
            ShardOutput::Data(buffer) => Ok(buffer),
            _ => Err(ShardError::Unreachable),
        }
    }

    pub(crate) async fn keep_mending(&self) {
        let mut retry_at = Duration::ZERO;
        loop {
            let next = {
                let state = &mut *self.state.lock();
                if self.clock().now() >= retry_at {
                    retry_at = self.clock().now() + RETRY_INTERVAL;
                    state.reported.append(&mut state.postponed);
                }
                state.reported.pop_first()
            };
            match next {
                Some((filesystem, stripe, index)) => self.mend(filesystem, stripe, index).await,
                None => self.clock().sleep(IDLE).await,
            }
        }
    }

    /// If it can't be done for now, it is tried again later.
    pub(crate) async fn mend(&self, filesystem: FilesystemId, stripe: u64, index: u32) {
        let tried = self.try_to_mend(filesystem, stripe, index).await;
        let is_done = tried.inspect_err(|error| {
            tracing::warn!("can't check stripe {}: {error}", StripeId(stripe))
        });
        let postponed = &mut self.state.lock().postponed;
        if is_done != Ok(true) && postponed.len() < MAX_REPORTS {
            postponed.insert((filesystem, stripe, index));
        }
    }

    /// Reads every shard of the chunk that is within reach, and puts the bad ones again. Returns
    /// false if a device that is down, or a summary that is old, may be why that failed.
    async fn try_to_mend(&self, filesystem: FilesystemId, stripe: u64, index: u32) -> Result<bool> {
        let found = self.find_stripe(filesystem, stripe).await?;
        let Some((stripe, index)) = found.as_ref().zip(u16::try_from(index).ok()) else {
            return Ok(true);
        };
        let Some(&chunk) = stripe.chunks.get(usize::from(index)) else { return Ok(true) };
        let io = self.stripe_io(filesystem).await?;
        let (summary, survey, began) =
            (self.summary(filesystem).await?, self.survey(), self.clock().now());
        let situation = Situation::new(&summary, &survey.standings);
        if situation.devices(chunk.set).is_empty() {
            return Ok(false);
        }
        let mut findings = Findings::default();
        for holder @ (place, device) in chunk.holders(situation.devices(chunk.set)) {
            if survey.standings.is(device, |it| it.is_working)
                && let Err(error) = self.get_shard(&io, stripe, index, holder).await
                && is_damage(error)
            {
                let shard = io.shard(StripeId(stripe.id), index, chunk.slice_at(place));
                tracing::warn!("mending shard {shard} on device {}: {error}", DeviceId(device));
                findings.bad |= 1 << place;
            }
        }
        let bad = findings.bad.count_ones();
        if bad > 0 {
            match self
                .treat(filesystem, &situation, vec![Patient { stripe, index, findings }])
                .await?
            {
                (0, _)
                    if survey.standings.0.values().any(|it| it.is_expected && !it.is_working) =>
                {
                    return Ok(false);
                }
                (0, _) => tracing::error!(
                    "stripe {} can't be mended; `sluicefs fsck` names its files",
                    StripeId(stripe.id)
                ),
                _ => self.state.lock().vitals.mended_shards += u64::from(bad),
            }
        }
        let read_bytes = u64::from(stripe.shard_length(index) * chunk.stored_on.count_ones());
        self.throttle(began, read_bytes, self.settings.repair_bytes_per_second).await;
        Ok(true)
    }
}
