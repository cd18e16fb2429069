//! The local tier: what a host keeps on its own drives. `docs/tier.md` has the layout.
//!
//! A `copy` is a sparse file of some of a stripe's pages. Stripes never change, so a copy is never
//! stale, and all the host's processes share them through nothing but the files. Each page is
//! checked as it is read, so nothing is ever synced. A `drive`'s own `workers` make the system calls,
//! and whatever goes wrong there is a miss.
//!
//! A drive's `ledger` counts what its copies take. When that is all the `room` that they have, a
//! stripe's `ghosts` say whether it is worth more than the copy that has been idle for longest and has
//! none of the `pins`. The `originals` of write-back lie beside the copies, and take room from them.

mod copy;
mod drive;
mod folder;
mod ghosts;
mod ledger;
mod originals;
mod pins;
mod room;
#[cfg(test)]
mod tests;
mod workers;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join_all;
use sluicefs_fabric::{Buffer, BufferPool};
use sluicefs_proto::id::lot;
use sluicefs_proto::message::{Caller, Pin, TierState, Unstage};

use self::copy::Place;
use self::drive::Drive;
pub use self::drive::Look;
pub use self::originals::{Claim, OriginalFiles};
use crate::cluster::Cluster;
use crate::environment::Clock;
use crate::error::{Error, Result};
use crate::options::TierOptions;
use crate::stripe::Span;

/// What one answer has room for.
const PAGE_OF_PINS_BYTES: usize = 10 << 10;

/// One filesystem's use of the drives.
pub struct Tier {
    drives: Vec<Arc<Drive>>,
    clock: Arc<dyn Clock>,
    /// The nonce of its record, which no filesystem of another cluster has.
    filesystem: u64,
}

fn drives_of(options: &TierOptions) -> Vec<Arc<Drive>> {
    let limit_bytes = options.size_bytes.map(|bytes| bytes / options.folders.len().max(1) as u64);
    options.folders.iter().map(|path| Drive::new(path.clone(), limit_bytes)).collect()
}

/// What the drives hold, with the pins that `uid` may see after the first `skipped`. It needs no cluster.
pub async fn describe_tier(options: &TierOptions, uid: u32, skipped: u32) -> TierState {
    describe(&drives_of(options), uid, skipped).await
}

async fn describe(drives: &[Arc<Drive>], uid: u32, skipped: u32) -> TierState {
    let (mut state, mut pins) = (TierState::default(), BTreeMap::new());
    for drive in drives {
        let (row, found) = drive.describe().await;
        state.drives.push(row);
        let own = found.into_iter().filter(|pin| uid == 0 || pin.uid == uid);
        pins.extend(own.map(|pin| ((pin.path.clone(), pins::name_of(&pin)), pin)));
    }
    let mut bytes = 0;
    for pin in pins.into_values().skip(skipped as usize) {
        bytes += prost::Message::encoded_len(&pin) + 4;
        state.has_more_pins = bytes > PAGE_OF_PINS_BYTES;
        if state.has_more_pins {
            break;
        }
        state.pins.push(pin);
    }
    state
}

impl Tier {
    /// `None` if no folder is given. It touches none until it is used.
    pub fn new(cluster: &Cluster, options: &TierOptions, filesystem: u64) -> Option<Self> {
        let (drives, clock) = (drives_of(options), Arc::clone(&cluster.environment().clock));
        (!drives.is_empty()).then_some(Self { drives, clock, filesystem })
    }

    /// A drive that is added to the end takes its share from each of the others, and no other copy moves.
    fn drive_of(&self, place: &Place) -> usize {
        let draw = |number: &usize| {
            lot(lot(place.name) << 32 | lot(place.name.rotate_left(29) ^ lot(*number as u64 + 1)))
        };
        (0..self.drives.len()).max_by_key(draw).expect("a tier has a drive")
    }

    fn place(&self, pages: &Span) -> (&Arc<Drive>, Place) {
        let place = Place::of(self.filesystem, pages);
        (&self.drives[self.drive_of(&place)], place)
    }

    /// For whole [pages](Span::pages).
    pub async fn look(&self, pages: Span, pool: &BufferPool) -> Look {
        let (drive, place) = self.place(&pages);
        drive.look(self.clock.as_ref(), place, pool.take(pages.length as usize)).await
    }

    /// Whether the pages are here and whole.
    pub async fn has(&self, pages: Span, pool: &BufferPool) -> Result<bool> {
        let (drive, place) = self.place(&pages);
        drive.has(place, pool.take(pages.length as usize)).await
    }

    /// Stores them, in place of any copy that has no pin.
    pub async fn insist(&self, pages: Span, bytes: Buffer) -> Result<()> {
        let (drive, place) = self.place(&pages);
        drive.insist(place, bytes).await
    }

    /// Pins the copies of these pages, if the drives have room for them all.
    pub async fn pin(&self, pin: &Pin, all: impl Iterator<Item = Span>) -> Result<()> {
        let mut shares = vec![BTreeMap::<u64, u64>::new(); self.drives.len()];
        for place in all.map(|pages| Place::of(self.filesystem, &pages)) {
            let bytes =
                shares[self.drive_of(&place)].entry(place.name).or_insert(place.table_bytes);
            *bytes += place.room_bytes();
        }
        let parts = || self.drives.iter().zip(&shares);
        try_join_all(parts().map(|(drive, share)| drive.check_room(share.clone()))).await?;
        let pin_of = |share: &BTreeMap<u64, u64>| Pin {
            filesystem: self.filesystem,
            copies: share.keys().copied().collect(),
            ..pin.clone()
        };
        try_join_all(parts().map(|(drive, share)| drive.pin(pin_of(share)))).await.map(drop)
    }

    /// Returns how many pins it released. A drive that doesn't work holds up no other.
    pub async fn release(&self, caller: &Caller, which: Unstage) -> Result<u64> {
        let (filesystem, uid, evicts) = (self.filesystem, caller.uid, which.evict);
        let matches = Arc::new(move |pin: &Pin| {
            pin.filesystem == filesystem
                && (uid == 0 || pin.uid == uid)
                && [0, pin.inode].contains(&which.inode)
                && (which.job.is_empty() || which.job == pin.job)
        });
        let (mut most, mut failure) = (0, None::<Error>);
        for drive in &self.drives {
            let matches = Arc::clone(&matches);
            match drive.release(move |pin| matches(pin), evicts).await {
                Ok(count) => most = most.max(count),
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(most), Err)
    }

    pub async fn describe(&self, uid: u32, skipped: u32) -> TierState {
        describe(&self.drives, uid, skipped).await
    }
}
