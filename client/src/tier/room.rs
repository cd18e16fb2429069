//! Finding room on a drive for more pages, by evicting the copies that have been idle for longest.

use std::collections::{BTreeMap, BinaryHeap};
use std::io;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::Stat;

use super::copy::{TOUCH_INTERVAL, path_of};
use super::folder::{Folder, Space, taken_bytes};
use super::ledger::Ledger;
use super::pins;
use crate::lock::Mutex;

/// For one who may evict any copy that has no pin.
pub const ANY_TIME: u64 = u64::MAX;
/// A full drive is scanned this often while it has misses, which puts its count right.
const RESCAN_MS: u64 = 10 * 60 * 1000;
/// A process spends at most one part in this many of its time on scans that only a read asks for.
const SCAN_SHARE: u32 = 20;
const MAX_VICTIMS: usize = 1 << 16;

#[derive(Default)]
pub struct Room(Mutex<Victims>);

#[derive(Default)]
struct Victims {
    /// When each was last used, and its name. The idlest is last.
    idle: Vec<(u64, u64)>,
    /// The ledger's count when they were found.
    pins: u64,
    rests_until: Option<Instant>,
}

pub fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |time| time.as_millis().try_into().unwrap_or(u64::MAX))
}

fn used_ms(stat: &Stat) -> u64 {
    u64::try_from(stat.st_mtime).unwrap_or(0) * 1000 + stat.st_mtime_nsec / 1_000_000
}

/// Whether a copy with that time of change has not been used since `since_ms`.
fn is_idle(used_ms: u64, since_ms: u64) -> bool {
    Duration::from_millis(used_ms) + TOUCH_INTERVAL < Duration::from_millis(since_ms)
}

impl Ledger {
    /// The most that copies can take now.
    pub fn room_bytes(&self, space: &Space) -> u64 {
        let on_drive = (self.used_bytes + space.free_bytes).saturating_sub(space.reserve_bytes());
        if self.limit_bytes == 0 { on_drive } else { on_drive.min(self.limit_bytes) }
    }

    fn is_due_a_scan(&self, since_ms: u64) -> bool {
        is_idle(self.oldest_ms, since_ms) || self.scanned_ms.abs_diff(now_ms()) > RESCAN_MS
    }

    /// Whether [`Room::take`] is worth trying.
    pub fn may_have_room(&self, space: &Space, bytes: u64, since_ms: u64) -> bool {
        let room_bytes = self.room_bytes(space);
        self.used_bytes + bytes <= room_bytes
            || self.used_bytes > room_bytes
            || self.is_due_a_scan(since_ms)
    }
}

fn pinned(folder: &Folder) -> io::Result<Vec<u64>> {
    let mut names: Vec<u64> =
        pins::load(folder, now_ms())?.into_iter().flat_map(|pin| pin.copies).collect();
    names.sort_unstable();
    Ok(names)
}

/// Tells `found` of each copy, and whether it has a pin.
fn walk(folder: &Folder, mut found: impl FnMut(u64, &Stat, bool)) -> io::Result<()> {
    let pinned = pinned(folder)?;
    for part in folder.list(".")?.into_iter().filter(|name| name.len() == 2) {
        for name in folder.list(&part)?.iter().filter_map(|name| u64::from_str_radix(name, 16).ok())
        {
            if let Some(stat) = folder.stat(&path_of(name))? {
                found(name, &stat, pinned.binary_search(&name).is_ok());
            }
        }
    }
    Ok(())
}

impl Victims {
    /// Returns what the copies with pins take, leaving out those in `except`.
    fn scan(&mut self, folder: &Folder, except: &BTreeMap<u64, u64>) -> io::Result<u64> {
        let (began, began_ms) = (Instant::now(), now_ms());
        // Other processes then leave the scanning to this one.
        let before = Ledger::change(folder, |ledger| {
            (ledger.scanned_ms, ledger.oldest_ms) = (began_ms, began_ms);
            *ledger
        })?;
        let (mut idle, mut found_bytes, mut pinned_bytes) = (BinaryHeap::new(), 0, 0);
        walk(folder, |name, stat, is_pinned| {
            found_bytes += taken_bytes(stat);
            if !is_pinned {
                idle.push((used_ms(stat), name));
                if idle.len() > MAX_VICTIMS {
                    idle.pop();
                }
            } else if !except.contains_key(&name) {
                pinned_bytes += taken_bytes(stat);
            }
        })?;
        (self.idle, self.pins) = (idle.into_sorted_vec(), before.pins);
        self.idle.reverse();
        self.rests_until = Some(Instant::now() + TOUCH_INTERVAL.max(began.elapsed() * SCAN_SHARE));
        Ledger::change(folder, |ledger| {
            ledger.used_bytes = (found_bytes + ledger.used_bytes).saturating_sub(before.used_bytes);
            ledger.oldest_ms = ledger.oldest_ms.min(self.idle.last().map_or(began_ms, |it| it.0));
        })?;
        Ok(pinned_bytes)
    }

    /// Returns whether that freed anything.
    fn evict(
        &mut self,
        folder: &Folder,
        (seen_ms, name): (u64, u64),
        since_ms: u64,
    ) -> io::Result<bool> {
        let is_unused = |stat: &Stat| since_ms == ANY_TIME || used_ms(stat) == seen_ms;
        let freed_bytes = match folder.stat(&path_of(name))?.filter(is_unused) {
            Some(stat) if folder.remove(&path_of(name))? => taken_bytes(&stat),
            _ => 0,
        };
        Ledger::change(folder, |ledger| {
            ledger.used_bytes = ledger.used_bytes.saturating_sub(freed_bytes);
            if ledger.pins == self.pins {
                ledger.oldest_ms = self.idle.last().map_or(seen_ms, |next| next.0);
            }
            freed_bytes > 0
        })
    }
}

impl Room {
    /// Counts `bytes` as taken, if copies that have been idle since `since_ms` can make way for them.
    pub fn take(&self, folder: &Folder, bytes: u64, since_ms: u64) -> io::Result<bool> {
        let (mut victims, mut has_scanned) = (self.0.lock(), false);
        loop {
            let space = folder.space()?;
            let (fits, ledger) = Ledger::change(folder, |ledger| {
                let fits = ledger.scanned_ms != 0
                    && ledger.used_bytes + bytes <= ledger.room_bytes(&space);
                ledger.used_bytes += if fits { bytes } else { 0 };
                (fits, *ledger)
            })?;
            if fits {
                return Ok(true);
            }
            let may_scan = since_ms == ANY_TIME
                || ledger.scanned_ms == 0
                || victims.rests_until.is_none_or(|until| until <= Instant::now());
            // The limit has been lowered, or something else needs the drive.
            let since_ms =
                if ledger.used_bytes > ledger.room_bytes(&space) { ANY_TIME } else { since_ms };
            let is_current = ledger.scanned_ms != 0 && ledger.pins == victims.pins;
            if let Some(victim) = victims.idle.pop_if(|it| is_current && is_idle(it.0, since_ms)) {
                // Only a scan that has freed something is worth another.
                has_scanned &= !victims.evict(folder, victim, since_ms)?;
            } else if may_scan && ledger.is_due_a_scan(since_ms) && !(has_scanned && is_current) {
                victims.scan(folder, &BTreeMap::new())?;
                has_scanned = true;
            } else {
                return Ok(false);
            }
        }
    }

    /// What these copies, each with its size, could have if every copy with no pin made way, and
    /// how full the drive was.
    pub fn measure_for(
        &self,
        folder: &Folder,
        wanted: &BTreeMap<u64, u64>,
    ) -> io::Result<(u64, Space)> {
        let pinned_bytes = self.0.lock().scan(folder, wanted)?;
        let (ledger, space) = (Ledger::peek(folder)?, folder.space()?);
        Ok((ledger.room_bytes(&space).saturating_sub(pinned_bytes), space))
    }

    /// Evicts those of these copies that have no pin.
    pub fn evict(&self, folder: &Folder, names: impl Iterator<Item = u64>) -> io::Result<()> {
        let (pinned, mut freed_bytes) = (pinned(folder)?, 0);
        for path in names.filter(|name| pinned.binary_search(name).is_err()).map(path_of) {
            let bytes = folder.stat(&path)?.as_ref().map_or(0, taken_bytes);
            freed_bytes += if folder.remove(&path)? { bytes } else { 0 };
        }
        Ledger::change(folder, |ledger| {
            ledger.used_bytes = ledger.used_bytes.saturating_sub(freed_bytes)
        })
    }
}
