//! Storing a chunk: on all of a set's devices at once, and elsewhere if one of them fails.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
use sluicefs_fabric::{Payload, ShardOp};
use sluicefs_proto::id::{DeviceId, Generation, SetId};
use sluicefs_proto::limits::SESSION_TERM;
use sluicefs_proto::message::Chunk;
use sluicefs_proto::shard::{ShardError, ShardId};

use super::{Placement, StripeIo};
use crate::error::{Error, Result};

/// How long a put waits for room when nothing is known to be on its way to being freed: enough for
/// a sweep of what failed writes left behind.
const SPACE_GRACE: Duration = Duration::from_secs(4);
/// How long it waits while something is: enough for a dead client's session to let go of it.
const SPACE_WAIT: Duration = SESSION_TERM.saturating_add(Duration::from_secs(10));

/// What the devices have said to one chunk.
#[derive(Default)]
struct Replies {
    stored: BTreeSet<DeviceId>,
    failed: BTreeMap<DeviceId, ShardError>,
}

impl Replies {
    fn is_full(&self, device: &DeviceId) -> bool {
        self.failed.get(device) == Some(&ShardError::NoSpace)
    }
}

impl StripeIo {
    /// Returns once the chunk is durable on a whole set or, if none is up, on enough of one.
    /// The generation is that of the placement which chose the set.
    pub(crate) async fn put(
        self: &Arc<Self>,
        shard: ShardId,
        payload: Arc<Payload>,
    ) -> Result<(Chunk, Generation)> {
        let clock = &self.cluster.environment().clock;
        let turn = self.next_set.fetch_add(1, Ordering::Relaxed);
        let (mut retry, mut replies) = (self.cluster.retry(), Replies::default());
        // When the devices were first found full, and when space was last seen being freed.
        let mut full: Option<(Duration, Duration)> = None;
        let mut shun_down = true;
        loop {
            let placement = self.placement();
            let round = self.put_round(&placement, turn, shun_down, shard, &payload, &mut replies);
            if let Some(chunk) = round.await {
                return Ok((chunk, placement.generation));
            }
            let no_space = replies.failed.keys().any(|device| replies.is_full(device));
            let cause = replies.failed.values().min_by_key(|error| **error != ShardError::Conflict);
            let cause = cause.copied().unwrap_or(ShardError::Unreachable);
            if cause == ShardError::Conflict || !retry.pause().await {
                return Err(if no_space {
                    Error::NoSpace
                } else {
                    Error::NotStored { shard, cause }
                });
            }
            let freeing = self.refresh().await?.freeing;
            if no_space {
                let now = clock.now();
                let (since, hope) = full.get_or_insert((now, now));
                if freeing {
                    *hope = now;
                }
                if now > (*hope + SPACE_GRACE).min(*since + SPACE_WAIT) {
                    return Err(Error::NoSpace);
                }
            }
            replies.failed.clear();
            shun_down = false;
        }
    }

    /// Tries each device at most once.
    async fn put_round(
        self: &Arc<Self>,
        placement: &Placement,
        turn: usize,
        shun_down: bool,
        shard: ShardId,
        payload: &Arc<Payload>,
        replies: &mut Replies,
    ) -> Option<Chunk> {
        loop {
            let usable = |device: &DeviceId| {
                replies.stored.contains(device)
                    || !(replies.failed.contains_key(device) || shun_down && self.is_down(*device))
            };
            let (set, devices) = best_set(placement, turn, replies, usable)?;
            let minimum = placement.protection.minimum_shards() as usize;
            let mut wanted: Vec<DeviceId> = devices.iter().copied().filter(usable).collect();
            if wanted.len() < minimum {
                return None;
            }
            wanted.retain(|device| !replies.stored.contains(device));
            if wanted.is_empty() {
                let places = devices.iter().zip(0..).filter(|(id, _)| replies.stored.contains(id));
                return Some(Chunk { set: set.0, stored_on: places.map(|(_, at)| 1 << at).sum() });
            }
            let puts = wanted.iter().map(|&device| {
                let (generation, payload) = (placement.generation, Arc::clone(payload));
                self.command(device, ShardOp::Put { shard, generation, payload })
            });
            for (&device, result) in wanted.iter().zip(join_all(puts).await) {
                match result {
                    Ok(_) => _ = replies.stored.insert(device),
                    Err(error) => _ = replies.failed.insert(device, error),
                }
            }
        }
    }
}

/// The set with the most usable devices; of those, the one that needs the fewest puts; of those,
/// the first from `turn` on. A full device rules its sets out, rather than lower the protection.
fn best_set<'a>(
    placement: &'a Placement,
    turn: usize,
    replies: &Replies,
    usable: impl Fn(&DeviceId) -> bool,
) -> Option<(SetId, &'a [DeviceId])> {
    let count = placement.sets.len();
    let mut best = None;
    for (&set, devices) in placement.sets.iter().cycle().skip(turn.checked_rem(count)?).take(count)
    {
        if devices.iter().any(|device| replies.is_full(device)) {
            continue;
        }
        let stored = devices.iter().filter(|device| replies.stored.contains(device)).count();
        let score = (devices.iter().filter(|device| usable(device)).count(), stored);
        if score == (devices.len(), replies.stored.len()) {
            return Some((set, devices));
        }
        if best.is_none_or(|(highest, _)| score > highest) {
            best = Some((score, (set, devices.as_slice())));
        }
    }
    best.map(|(_, choice)| choice)
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::Protection;

    use super::*;

    fn choose(turn: usize, stored: &[u64], failed: &[(u64, ShardError)]) -> Option<u32> {
        let sets = [[1, 2, 3], [2, 3, 4], [3, 4, 5]].map(|set| set.map(DeviceId).to_vec());
        let placement = Placement {
            generation: Generation(1),
            protection: Protection::copies(3),
            sets: (0..).map(SetId).zip(sets).collect(),
        };
        let replies = Replies {
            stored: stored.iter().copied().map(DeviceId).collect(),
            failed: failed.iter().map(|&(device, error)| (DeviceId(device), error)).collect(),
        };
        let usable = |device: &DeviceId| !replies.failed.contains_key(device);
        best_set(&placement, turn, &replies, usable).map(|(set, _)| set.0)
    }

    #[test]
    fn chunks_take_turns_and_move_to_the_whole_set_that_needs_fewest_puts() {
        assert_eq!([0, 1, 2, 3].map(|turn| choose(turn, &[], &[])), [0, 1, 2, 0].map(Some));
        assert_eq!(choose(2, &[2, 3], &[(1, ShardError::Unreachable)]), Some(1));
    }

    #[test]
    fn a_dead_device_in_every_set_is_borne_but_a_full_one_is_not() {
        assert_eq!(choose(0, &[1, 2], &[(3, ShardError::Unreachable)]), Some(0));
        assert_eq!(choose(0, &[1, 2], &[(3, ShardError::NoSpace)]), None);
    }
}
