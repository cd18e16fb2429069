//! Appends from both clients land once each, unbroken, and in each handle's order.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use futures::future::join_all;
use sluicefs_client::{Filesystem, InodeId, OpenOptions, Position, Result};

use super::{create_empty, next_round, open_and_read, pattern};
use crate::world::{Client, Event, USER, World};

const NUMBER_BYTES: usize = size_of::<u64>();
/// The numbers set aside for one handle's records.
const RUN_RECORDS: u64 = 8;

#[derive(Default)]
struct Model {
    next_number: u64,
    acknowledged: BTreeSet<u64>,
    /// What the last read gave. The file only grows from there.
    seen: Vec<u8>,
}

/// Its number, and then bytes that follow from the number. It fits in the smallest chunk.
fn record(number: u64) -> Vec<u8> {
    let length = fastrand::Rng::with_seed(number).usize(..700);
    [&number.to_le_bytes()[..], &pattern(number, length)].concat()
}

pub async fn check(world: Arc<World>) {
    let (id, mut model) = (create_empty(&world, "journal").await, Model::default());
    while next_round(&world).await {
        let runs = [0, 1, world.index(2)].map(|side| {
            let (world, first) = (&world, model.next_number);
            let run = first..first + world.pick(1..RUN_RECORDS);
            model.next_number += RUN_RECORDS;
            async move {
                let append = |fs| append(Arc::clone(world), fs, id, run.clone());
                world.client(side).await.call("append", append).await.map(|()| run)
            }
        });
        model.acknowledged.extend(join_all(runs).await.into_iter().flatten().flatten());
        if world.chance(30) {
            verify(&world.either_client().await, id, &mut model).await;
        }
    }
    while verify(&world.either_client().await, id, &mut model).await.is_none() {}
}

async fn append(world: Arc<World>, fs: Filesystem, id: InodeId, run: Range<u64>) -> Result<()> {
    let file = fs.open_file(&USER, id, OpenOptions::UPDATE).await?;
    for number in run {
        file.write(Position::End, &record(number)).await?;
        if world.chance(15) {
            file.sync().await?;
        }
    }
    file.close().await
}

async fn verify(reader: &Client, id: InodeId, model: &mut Model) -> Option<()> {
    let found = reader.call("read the appends", |fs| open_and_read(fs, id)).await?;
    assert!(found.starts_with(&model.seen), "appends that had been seen have changed");
    let (mut numbers, mut rest) = (BTreeSet::new(), &found[..]);
    while !rest.is_empty() {
        let number = rest.first_chunk::<NUMBER_BYTES>().expect("the last append is cut short");
        let number = u64::from_le_bytes(*number);
        let after = rest.strip_prefix(&record(number)[..]);
        rest = after.unwrap_or_else(|| panic!("append {number} is broken"));
        let follows = number % RUN_RECORDS == 0 || numbers.contains(&(number - 1));
        assert!(follows, "append {number} landed without the one before it");
        assert!(numbers.insert(number), "append {number} landed twice");
    }
    let lost = model.acknowledged.difference(&numbers).next();
    assert_eq!(lost, None, "an acknowledged append is lost");
    model.seen = found;
    reader.world.count(Event::AppendsVerified);
    Some(())
}
