//! Storing a chunk: on all of a set's devices at once, and elsewhere if one fails or stalls.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use sluicefs_fabric::ShardOp;
use sluicefs_proto::id::{DeviceId, Generation, StripeId, lot};
use sluicefs_proto::limits::SESSION_TERM;
use sluicefs_proto::message::{Chunk, Form};
use sluicefs_proto::shard::ShardError;

use super::health::STALL;
use super::{Encoded, Placement, StripeIo};
use crate::error::{Error, Result};

/// How long a put waits for room when nothing is known to be on its way to being freed: enough for
/// a sweep of what failed writes left behind.
const SPACE_GRACE: Duration = Duration::from_secs(4);
/// How long it waits while something is: enough for a dead client's session to let go of it.
const SPACE_WAIT: Duration = SESSION_TERM.saturating_add(Duration::from_secs(10));

/// The group indexes a stripe once for each of its sets, and in a large cluster that is most of what
/// a commit costs. There, a stripe keeps to a few sets, which are still faster than any client's link.
const MANY_SETS: usize = 1024;
const SETS_PER_STRIPE: u16 = 16;

/// A device, and the slice in a shard's id.
type Slot = (DeviceId, u16);

/// What has been asked of the devices for one chunk, and what they have said.
#[derive(Default)]
struct Attempt {
    /// Where the search of the open sets starts.
    turn: usize,
    stored: BTreeSet<Slot>,
    /// Those that are stored or under way.
    asked: BTreeSet<Slot>,
    failed: BTreeMap<DeviceId, ShardError>,
}

impl StripeIo {
    /// Returns once the chunk is durable on a whole set or, if none is up, on enough of one.
    pub async fn put(
        self: &Arc<Self>,
        stripe: StripeId,
        index: u16,
        encoded: &Encoded,
    ) -> Result<Chunk> {
        self.pace(encoded.len() as u64).await;
        let mut attempt = Attempt { turn: self.turn_of(stripe, index), ..Attempt::default() };
        let (mut retry, mut shuns_silent) = (self.cluster.retry(), true);
        // When the devices were first found full, and when space was last seen being freed.
        let mut full: Option<(Duration, Duration)> = None;
        loop {
            if let Some(chunk) =
                self.put_round(stripe, index, encoded, shuns_silent, &mut attempt).await
            {
                self.health.lock().traffic.written_bytes += encoded.len() as u64;
                return Ok(chunk);
            }
            let no_space = attempt.failed.values().any(|error| *error == ShardError::NoSpace);
            let cause = attempt.cause();
            if cause == ShardError::Conflict || !retry.pause().await {
                let shard = self.shard(stripe, index, 0);
                return Err(if no_space || full.is_some() && cause != ShardError::Conflict {
                    Error::NoSpace
                } else {
                    Error::NotStored { shard, cause }
                });
            }
            let freeing = self.refresh().await?.freeing;
            if no_space {
                let now = self.now();
                let (since, hope) = full.get_or_insert((now, now));
                if freeing {
                    *hope = now;
                }
                if now > (*hope + SPACE_GRACE).min(*since + SPACE_WAIT) {
                    return Err(Error::NoSpace);
                }
            }
            attempt.failed.clear();
            shuns_silent = false;
        }
    }

    fn turn_of(&self, stripe: StripeId, index: u16) -> usize {
        if self.placement().open.len() <= MANY_SETS {
            return self.next_set.fetch_add(1, Ordering::Relaxed);
        }
        usize::try_from(lot(stripe.0) + u64::from(index % SETS_PER_STRIPE)).unwrap_or_default()
    }

    /// Gives each device at most one try. A device that is silent already gets it only if it
    /// can't be done without, and not even then while the round `shuns_silent` ones.
    async fn put_round(
        self: &Arc<Self>,
        stripe: StripeId,
        index: u16,
        encoded: &Encoded,
        shuns_silent: bool,
        attempt: &mut Attempt,
    ) -> Option<Chunk> {
        let forms: &[Form] =
            if encoded.is_coded() { &[Form::Coded, Form::Stopgap] } else { &[Form::Copied] };
        let (placement, mut running) = (self.placement(), FuturesUnordered::new());
        loop {
            let choice = {
                let (health, now) = (self.health.lock(), self.now());
                let mut best = |is_shunned: &dyn Fn(DeviceId) -> bool| {
                    forms.iter().find_map(|&form| attempt.choose(&placement, form, is_shunned))
                };
                best(&|device| health.is_silent(now, device) || self.cluster.suspects(device))
                    .or_else(|| best(&|_| false).filter(|_| !shuns_silent))
            };
            match choice {
                Some((chunk, slots)) if slots.iter().all(|slot| attempt.stored.contains(slot)) => {
                    // Until a stalled device ends these, other chunks know to avoid it.
                    if !running.is_empty() {
                        self.cluster.spawn(running.for_each(|_| std::future::ready(())));
                    }
                    return Some(chunk);
                }
                Some((_, slots)) => {
                    for slot @ (device, slice) in
                        slots.into_iter().filter(|&slot| attempt.asked.insert(slot))
                    {
                        let (shard, payload) =
                            (self.shard(stripe, index, slice), encoded.shard(slice));
                        let put = ShardOp::Put { shard, generation: Generation(0), payload };
                        running.push(self.command(device, put).map(move |result| (slot, result)));
                    }
                }
                None => {}
            }
            match self.cluster.environment().within(STALL / 8, running.next()).await {
                Some(Some((slot, Ok(_)))) => _ = attempt.stored.insert(slot),
                Some(Some((slot, Err(error)))) => {
                    attempt.asked.remove(&slot);
                    attempt.failed.insert(slot.0, error);
                }
                Some(None) => return None,
                None => {}
            }
        }
    }
}

impl Attempt {
    /// A set can bear a device that has failed, so that is blamed last.
    fn cause(&self) -> ShardError {
        let rank = |error: &ShardError| {
            (*error != ShardError::Conflict, *error == ShardError::DeviceFailed)
        };
        self.failed.values().copied().min_by_key(rank).unwrap_or(ShardError::Unreachable)
    }

    /// The open set that can take the most shards; of those, the one that needs the fewest new
    /// puts; of those, the first in turn. A full device rules its sets out, rather than lower the
    /// protection. So does one that holds the token to its limit.
    fn choose(
        &mut self,
        placement: &Placement,
        form: Form,
        is_shunned: &dyn Fn(DeviceId) -> bool,
    ) -> Option<(Chunk, Vec<Slot>)> {
        let wanted = placement.protection.wanted_shards(form) as usize;
        let is_full = |device: &u64| {
            matches!(
                self.failed.get(&DeviceId(*device)),
                Some(ShardError::NoSpace | ShardError::Throttled)
            )
        };
        let (count, mut best) = (placement.open.len(), None::<((usize, usize), _, _, _)>);
        for turn in (0..count).map(|step| (self.turn % count + step) % count) {
            let mut chunk = Chunk { set: placement.open[turn].0, stored_on: 0, form: form.into() };
            let devices = &placement.sets[&placement.open[turn]];
            if devices.iter().any(is_full) {
                continue;
            }
            let slots = devices
                .iter()
                .enumerate()
                .map(|(at, &id)| (at, (DeviceId(id), chunk.slice_at(at))));
            let is_usable = |slot: &Slot| {
                self.stored.contains(slot)
                    || !self.failed.contains_key(&slot.0) && !is_shunned(slot.0)
            };
            let mut usable: Vec<(usize, Slot)> =
                slots.filter(|(_, slot)| is_usable(slot)).collect();
            usable
                .sort_by_key(|(_, slot)| (!self.stored.contains(slot), !self.asked.contains(slot)));
            usable.truncate(wanted);
            chunk.stored_on = usable.iter().map(|(place, _)| 1 << place).sum();
            let score =
                (usable.len(), usable.iter().filter(|(_, slot)| self.asked.contains(slot)).count());
            if best.as_ref().is_none_or(|(highest, ..)| score > *highest) {
                best = Some((score, turn, chunk, usable));
            }
            if score == (wanted, wanted.min(self.asked.len())) {
                break;
            }
        }
        let minimum = placement.protection.minimum_shards(form) as usize;
        let (_, turn, chunk, usable) = best.filter(|((usable, _), ..)| *usable >= minimum)?;
        self.turn = turn;
        Some((chunk, usable.into_iter().map(|(_, slot)| slot).collect()))
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::id::SetId;
    use sluicefs_proto::message::Protection;

    use super::*;

    const COPIES: (Protection, Form) = (Protection::copies(3), Form::Copied);

    /// Returns the set, and its places.
    fn choose(
        (protection, form): (Protection, Form),
        turn: usize,
        stored: &[u64],
        failed: &[(u64, ShardError)],
    ) -> Option<(u32, u32)> {
        let sets = (0..).map(SetId).zip([[1, 2, 3], [2, 3, 4], [3, 4, 5]].map(Vec::from)).collect();
        let placement =
            Placement { version: 1, protection, sets, open: [0, 1, 2].map(SetId).into() };
        let stored: BTreeSet<Slot> = stored.iter().map(|&device| (DeviceId(device), 0)).collect();
        let failed = failed.iter().map(|&(device, error)| (DeviceId(device), error)).collect();
        let mut attempt = Attempt { turn, asked: stored.clone(), stored, failed };
        attempt.choose(&placement, form, &|_| false).map(|(chunk, _)| (chunk.set, chunk.stored_on))
    }

    #[test]
    fn chunks_take_turns_and_move_to_the_whole_set_that_needs_fewest_puts() {
        assert_eq!(
            [0, 1, 2, 3].map(|turn| choose(COPIES, turn, &[], &[])),
            [0, 1, 2, 0].map(|set| Some((set, 0b111)))
        );
        assert_eq!(choose(COPIES, 2, &[2, 3], &[(1, ShardError::Unreachable)]), Some((1, 0b111)));
    }

    #[test]
    fn a_dead_device_in_every_set_is_borne_but_a_full_one_is_not() {
        assert_eq!(choose(COPIES, 0, &[1, 2], &[(3, ShardError::Unreachable)]), Some((0, 0b011)));
        assert_eq!(choose(COPIES, 0, &[1, 2], &[(3, ShardError::NoSpace)]), None);
        assert_eq!(choose(COPIES, 0, &[1, 2], &[(3, ShardError::Throttled)]), None);
    }

    #[test]
    fn a_put_that_is_cut_off_does_not_blame_the_one_device_that_has_failed() {
        let failed =
            (1..).map(DeviceId).zip([ShardError::DeviceFailed, ShardError::Unreachable]).collect();
        assert_eq!(Attempt { failed, ..Attempt::default() }.cause(), ShardError::Unreachable);
    }

    #[test]
    fn a_chunk_that_could_lose_no_slice_is_copied_instead() {
        let with =
            |form| choose((Protection::code(2, 1), form), 1, &[], &[(3, ShardError::Unreachable)]);
        assert_eq!([Form::Coded, Form::Stopgap].map(with), [None, Some((1, 0b101))]);
    }
}
