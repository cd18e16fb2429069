//! Keeping a new stripe on this host. If the host's drives or the cluster lack the room, it goes to
//! the nodes as it would without write-back, and the writer hears of any failure there.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::channel::mpsc;
use futures::{StreamExt, TryStreamExt, stream};
use sluicefs_proto::id::{InodeId, StripeId};
use sluicefs_proto::limits::MAX_STRIPE_CHUNKS;
use sluicefs_proto::message::{Chunk, Stripe};

use super::original::chunk_offset;
use super::{Drain, Original, Sealed, Stage};
use crate::error::{Error, Result};
use crate::file::{Outgoing, Prepared};
use crate::filesystem::Client;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// Devices set nothing aside, so one part in this many of the filesystem is never promised.
const FREE_FRACTION: u64 = 50;
const PARALLEL_PUTS: usize = 4;

pub enum Spooled {
    Kept(Unpromised),
    Put(Vec<Chunk>),
}

/// An original whose commit has not been answered. If it is dropped, the group is asked about it.
pub struct Unpromised {
    drain: Arc<Drain>,
    stripe: StripeId,
}

enum Placed {
    /// With its length.
    Here(usize),
    OnNodes(Chunk),
}

impl Unpromised {
    pub fn drainer(&self) -> u64 {
        self.drain.settings.drainer
    }

    /// Call it once it has been committed as this.
    pub fn queue(self, record: Stripe, inode: InodeId) {
        let original =
            Original { bytes: record.length.into(), stage: Stage::Promised(record, inode) };
        self.drain.state.lock().insert(self.stripe, original);
    }
}

impl Drop for Unpromised {
    fn drop(&mut self) {
        let mut state = self.drain.state.lock();
        if state.originals.get(&self.stripe).is_some_and(|it| matches!(it.stage, Stage::Filling)) {
            state.remove(self.stripe);
            state.is_doubtful = true;
            self.drain.moved.notify(usize::MAX);
        }
        self.drain.work.notify(1);
    }
}

impl Drain {
    pub async fn spool(
        self: &Arc<Self>,
        client: &Client,
        stripe: StripeId,
        chunks: mpsc::UnboundedReceiver<Outgoing>,
    ) -> Result<Spooled> {
        self.look_at_room(client).await?;
        self.state.lock().insert(stripe, Original { bytes: 0, stage: Stage::Filling });
        let (kept, gave_up) =
            (Unpromised { drain: Arc::clone(self), stripe }, &AtomicBool::new(false));
        let put = |chunk: Prepared, index| async move {
            client.stripes.put(stripe, index, &chunk.for_nodes(client)).await
        };
        let place = |chunk, index| async move {
            let chunk = match chunk {
                Prepared::ForHost(sealed) if !gave_up.load(Ordering::Relaxed) => {
                    let length = sealed.data_bytes;
                    match self.keep(client, (stripe, index), sealed).await {
                        Ok(()) => return Ok(Placed::Here(length)),
                        Err(sealed) => Prepared::ForHost(sealed),
                    }
                }
                chunk => chunk,
            };
            gave_up.store(true, Ordering::Relaxed);
            put(chunk, index).await.map(Placed::OnNodes)
        };
        let placings = chunks
            .zip(stream::iter(0..))
            .map(|(it, index)| it.spend(move |chunk| place(chunk, index)));
        // The memory account, not this number, bounds the writes in flight.
        let placed: Vec<Placed> = placings.buffered(MAX_STRIPE_CHUNKS).try_collect().await?;
        if !gave_up.load(Ordering::Relaxed)
            && self.note_spooling(self.settings.originals.sync(stripe).await)
        {
            return Ok(Spooled::Kept(kept));
        }

        let chunk_bytes = client.cluster.options().chunk_bytes;
        let finish = |(placed, index)| async move {
            let length = match placed {
                Placed::Here(length) => length,
                Placed::OnNodes(chunk) => return Ok(chunk),
            };
            let data = self.read_chunk((stripe, index), (chunk_bytes, length), &client.pool).await;
            let data = data.map_err(|cause| {
                Error::local(libc::EIO, format!("the local tier lost a write: {cause}"))
            })?;
            put(Prepared::ForHost(Sealed::new(data)), index).await
        };
        let puts = stream::iter(placed.into_iter().zip(0..)).map(finish).buffered(PARALLEL_PUTS);
        let chunks = puts.try_collect().await?;
        self.settings.originals.remove(stripe).await;
        self.state.lock().remove(stripe);
        self.moved.notify(usize::MAX);
        Ok(Spooled::Put(chunks))
    }

    async fn look_at_room(&self, client: &Client) -> Result<()> {
        let now = client.now();
        if self.state.lock().room.is_none_or(|(then, _)| then + LOOK_INTERVAL < now) {
            let space = client.space().await?;
            let mut state = self.state.lock();
            let filling = state.originals.values().filter(|it| matches!(it.stage, Stage::Filling));
            let taken_bytes =
                space.total_bytes / FREE_FRACTION + filling.map(|it| it.bytes).sum::<u64>();
            state.room = Some((now, space.free_bytes.saturating_sub(taken_bytes)));
        }
        Ok(())
    }

    /// Gives the chunk back if it can't be kept.
    async fn keep(
        &self,
        client: &Client,
        (stripe, index): (StripeId, u16),
        Sealed { buffer, data_bytes }: Sealed,
    ) -> std::result::Result<(), Sealed> {
        if !self.take_room(client, stripe, data_bytes as u64).await {
            return Err(Sealed { buffer, data_bytes });
        }
        let offset = chunk_offset(client.cluster.options().chunk_bytes, index);
        match self.settings.originals.write(stripe, offset, buffer).await {
            (_, Ok(())) => Ok(()),
            (buffer, failed) => {
                self.note_spooling(failed);
                Err(Sealed { buffer, data_bytes })
            }
        }
    }

    /// Waits at the limit, for as long as the drain moves.
    async fn take_room(&self, client: &Client, stripe: StripeId, bytes: u64) -> bool {
        loop {
            let (moved, drained_bytes) = {
                let state = &mut *self.state.lock();
                let Some((_, room_bytes)) = state.room.as_mut().filter(|room| room.1 >= bytes)
                else {
                    return false;
                };
                if state.is_known && state.bytes + bytes <= self.settings.limit_bytes {
                    *room_bytes -= bytes;
                    state.bytes += bytes;
                    state.originals.get_mut(&stripe).expect("it is being filled").bytes += bytes;
                    return true;
                }
                // Stripes that are still filling could all be waiting here.
                if state.is_known && state.promised().next().is_none() {
                    return false;
                }
                (self.moved.listen(), state.drained_bytes)
            };
            let waited =
                client.cluster.environment().within(client.cluster.options().timeout, moved).await;
            if waited.is_none() && self.state.lock().drained_bytes == drained_bytes {
                return false;
            }
        }
    }

    /// Returns whether it worked.
    fn note_spooling(&self, result: std::io::Result<()>) -> bool {
        let fault = result.err().map(|cause| format!("writes go straight to the nodes: {cause}"));
        let earlier = std::mem::replace(&mut self.state.lock().spool_fault, fault.clone());
        fault
            .inspect(|fault| {
                if earlier.is_none() {
                    tracing::warn!("{fault}");
                }
            })
            .is_none()
    }
}
