//! The task that takes one stripe from its first byte to its commit.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc;
use futures::future::{Either, select};
use futures::{StreamExt, TryStreamExt, stream};
use sluicefs_proto::limits::MAX_STRIPE_CHUNKS;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{Chunk, Commit, FileWrites, Inode, Stripe};

use super::chunker::Outgoing;
use super::queue::Started;
use crate::drain::{Spooled, Unpromised};
use crate::error::{Error, Result};
use crate::file::open_table::OpenInode;
use crate::filesystem::{Client, only_inode};
use crate::session::{Reservation, Session};

/// How long a stripe stays open. It bounds what a client that dies loses, and how far behind a
/// reader elsewhere can be.
const OPEN_FOR: Duration = Duration::from_secs(1);

/// A stripe whose shards are on the devices or, with write-back, whose original is on this host.
pub struct Stored {
    pub reservation: Reservation,
    chunks: Vec<Chunk>,
    original: Option<Unpromised>,
}

impl Stored {
    pub fn record(&self, client: &Client, length: u32) -> Stripe {
        Stripe {
            id: self.reservation.stripe.0,
            length,
            chunk_bytes: client.cluster.options().chunk_bytes.try_into().expect("it was checked"),
            protection: Some(client.stripes.placement().protection),
            chunks: self.chunks.clone(),
            written_ns: client.cluster.environment().clock.unix_ns(),
            drainer: self.original.as_ref().map_or(0, Unpromised::drainer),
        }
    }
}

pub async fn carry(
    client: Arc<Client>,
    inode: Arc<OpenInode>,
    Started { number, losses_before, chunks }: Started,
) {
    let timer = client.cluster.environment().clock.sleep(OPEN_FOR);
    let storing = async { store_stripe(&client, client.session().await?, chunks).await };
    let stored = match select(pin!(storing), timer).await {
        Either::Left((stored, _)) => stored,
        Either::Right(((), storing)) => {
            inode.state.lock().writes.seal_if_last(number);
            storing.await
        }
    };
    // Even a failure waits its turn, since the stripes before it are still good.
    inode.wait_until(|writes| writes.is_settled_through(number - 1)).await;
    // The file itself may be pending, and its close must not land before theirs.
    client.bulk.settle().await;
    if inode.state.lock().writes.oldest(number).is_none() {
        return;
    }
    let committed = match client.bulk.check_no_loss_since(losses_before).and(stored) {
        Ok(stored) => commit(&client, &inode, number, stored).await,
        Err(error) => Err(error),
    };
    let mut state = inode.state.lock();
    match committed {
        Ok(attributes) => {
            if state.writes.has_appends() {
                state.map.learn(&attributes);
            } else {
                state.map.learn_own(&attributes);
            }
            state.writes.committed(number);
        }
        Err(error) => {
            tracing::error!("writes to inode {} were not saved: {error}", inode.id);
            client.losses.record(inode.id, error.clone());
            state.writes.fail(error);
        }
    }
    drop(state);
    inode.settled.notify(usize::MAX);
}

pub async fn store_stripe(
    client: &Client,
    session: Arc<Session>,
    chunks: mpsc::UnboundedReceiver<Outgoing>,
) -> Result<Stored> {
    let reservation = session.reserve_stripe().await?;
    let stripe = reservation.stripe;
    if let Some(drain) = &client.drain {
        return Ok(match drain.spool(client, stripe, chunks).await? {
            Spooled::Kept(kept) => Stored { reservation, chunks: Vec::new(), original: Some(kept) },
            Spooled::Put(chunks) => Stored { reservation, chunks, original: None },
        });
    }
    let puts = chunks.zip(stream::iter(0..)).map(|(outgoing, index)| {
        outgoing.spend(move |chunk| async move {
            client.stripes.put(stripe, index, &chunk.for_nodes(client)).await
        })
    });
    // The memory account, not this number, bounds the puts in flight.
    let chunks = puts.buffered(MAX_STRIPE_CHUNKS).try_collect().await?;
    Ok(Stored { reservation, chunks, original: None })
}

async fn commit(
    client: &Client,
    inode: &OpenInode,
    number: u64,
    mut stored: Stored,
) -> Result<Inode> {
    let (caller, commit) = {
        let state = inode.state.lock();
        if number <= state.holders.lost_through {
            return Err(Error::SessionLost);
        }
        let sealed = state.writes.oldest(number).expect("only its own task settles the oldest");
        let writes = sealed.writes.clone();
        let files = vec![FileWrites { inode: inode.id.0, writes, mtime_ns: sealed.mtime_ns }];
        (
            Arc::clone(&sealed.caller),
            Commit { stripe: Some(stored.record(client, sealed.length)), files },
        )
    };
    let promised = stored.original.take().zip(commit.stripe.clone());
    let outcome = stored.reservation.session.submit(&caller, Kind::Commit(commit)).await?;
    stored.reservation.committed = true;
    if let Some((original, stripe)) = promised {
        original.queue(stripe, inode.id);
    }
    client.note_turn(&outcome);
    only_inode(outcome)
}
