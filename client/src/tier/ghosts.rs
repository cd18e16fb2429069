//! When stripes were last missed, which says what they may take the place of.
//!
//! An epoch reads everything once, so a copy that is evicted for a newcomer is the next to be missed.
//! Keeping any part of the dataset does better. So a newcomer takes the place only of a copy that has
//! been idle for two whole passes over the newcomer, which no order of epochs brings about, or, in its
//! first pass, of one that has been idle for long.
//!
//! The file is a table with a slot for many stripes each. A race or a collision only forgets one.

use std::io;
use std::os::unix::fs::FileExt;

use super::copy::Place;
use super::folder::Folder;

const NAME: &str = "ghosts";
const SLOT_BYTES: u64 = 64;
/// The table has a slot for so much of the drive's room.
const ROOM_FOR_A_SLOT: u64 = 256 << 10;
const IDLE_MS: u64 = 10 * 60 * 1000;
/// A pass that began so long ago is another job's.
const FORGOTTEN_MS: u64 = 24 * 3600 * 1000;

#[derive(Clone, Copy, Default)]
pub struct Ghost {
    name: u64,
    /// Of the pass that is under way.
    missed_bytes: u64,
    /// When that began, and the two before it.
    began_ms: [u64; 3],
}

impl Ghost {
    /// Counts a miss. Returns the time since which a copy must have been idle to make way.
    pub fn miss(&mut self, name: u64, (bytes, stripe_bytes): (u32, u32), now_ms: u64) -> u64 {
        if self.name != name || self.began_ms[0].abs_diff(now_ms) > FORGOTTEN_MS {
            *self = Self { name, missed_bytes: 0, began_ms: [now_ms, 0, 0] };
        } else if self.missed_bytes >= stripe_bytes.into() {
            (self.missed_bytes, self.began_ms) = (0, [now_ms, self.began_ms[0], self.began_ms[1]]);
        }
        self.missed_bytes += u64::from(bytes);
        match self.began_ms {
            [_, 0, _] => now_ms.saturating_sub(IDLE_MS),
            [.., before_last] => before_last.min(now_ms),
        }
    }
}

/// [`Ghost::miss`], on a drive whose copies may take up to `most_bytes`.
pub fn miss(folder: &Folder, place: &Place, most_bytes: u64, now_ms: u64) -> io::Result<u64> {
    let slots = (most_bytes / ROOM_FOR_A_SLOT).clamp(1 << 10, 1 << 24);
    let (offset, (file, _)) = (place.name % slots * SLOT_BYTES, folder.open_or_make(NAME)?);
    let mut words = [[0; 8]; 5];
    file.read_at(words.as_flattened_mut(), offset)?;
    let [name, missed_bytes, began_ms @ ..] = words.map(u64::from_le_bytes);
    let mut ghost = Ghost { name, missed_bytes, began_ms };
    let idle_since_ms = ghost.miss(place.name, (place.length, place.stripe_bytes), now_ms);
    let Ghost { name, missed_bytes, began_ms: [now, last, before_last] } = ghost;
    let words = [name, missed_bytes, now, last, before_last].map(u64::to_le_bytes);
    file.write_all_at(words.as_flattened(), offset).map(|()| idle_since_ms)
}
