//! Clients that write different ranges of one file never lose each other's bytes.
//!
//! The file is a row of slots that are far smaller than a page, and neighbours belong to different
//! clients. There are enough of them for its map to take several pages.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use sluicefs_client::{Filesystem, InodeId, OpenOptions, Position, Result};

use super::{create_empty, next_round, open_and_read, pattern};
use crate::world::{Client, Event, USER, World};

const SLOTS: usize = 300;
const SLOT_BYTES: usize = 37;

/// What a slot may hold, by round. Round zero leaves zeros.
#[derive(Clone, Default)]
struct Slot {
    acknowledged: u64,
    /// Writes that failed. Each may land at any time.
    doubtful: Vec<u64>,
}

fn contents(slot: usize, round: u64) -> Vec<u8> {
    if round == 0 { vec![0; SLOT_BYTES] } else { pattern(round << 32 | slot as u64, SLOT_BYTES) }
}

pub async fn check(world: Arc<World>) {
    let id = create_empty(&world, "shared").await;
    let (mut slots, mut round) = (vec![Slot::default(); SLOTS], 0);
    while next_round(&world).await {
        round += 1;
        let writers = [0, 1].map(|side| {
            let world = &world;
            let choose = |_| world.index(SLOTS / 2) * 2 + side;
            let chosen: BTreeSet<usize> = (0..world.pick(1..20)).map(choose).collect();
            async move {
                let write = |fs| write(fs, id, chosen.clone(), round);
                (world.client(side).await.call("write slots", write).await, chosen)
            }
        });
        for (outcome, chosen) in join_all(writers).await {
            for slot in chosen {
                match outcome {
                    Some(()) => slots[slot].acknowledged = round,
                    None => slots[slot].doubtful.push(round),
                }
            }
        }
        if world.chance(30) {
            verify(&world.either_client().await, id, &slots).await;
        }
    }
    while verify(&world.either_client().await, id, &slots).await.is_none() {}
}

async fn write(fs: Filesystem, id: InodeId, slots: BTreeSet<usize>, round: u64) -> Result<()> {
    let file = fs.open_file(&USER, id, OpenOptions::UPDATE).await?;
    for slot in slots {
        file.write(Position::At((slot * SLOT_BYTES) as u64), &contents(slot, round)).await?;
    }
    file.close().await
}

async fn verify(reader: &Client, id: InodeId, slots: &[Slot]) -> Option<()> {
    let mut found = reader.call("read slots", |fs| open_and_read(fs, id)).await?;
    assert!(found.len() <= SLOTS * SLOT_BYTES && found.len() % SLOT_BYTES == 0, "a wrong size");
    found.resize(SLOTS * SLOT_BYTES, 0);
    for (at, (slot, bytes)) in slots.iter().zip(found.chunks(SLOT_BYTES)).enumerate() {
        let mut rounds = [&slot.acknowledged].into_iter().chain(&slot.doubtful);
        let is_allowed = rounds.any(|&round| bytes == contents(at, round));
        assert!(is_allowed, "slot {at} has lost the write of round {}", slot.acknowledged);
    }
    reader.world.count(Event::SharedFileVerified);
    Some(())
}
