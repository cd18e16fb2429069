//! Small files that are made in bulk. Under a write lease on its directory, such a file is created,
//! written and closed in memory. It is `pending` until it lands, with many others, in a pack.
//! Files that are removed in bulk go the same way.
//!
//! Packs land in the order that their files were closed, and every other change that this client
//! makes waits for the files before it. Reading a pending file lands it first.

mod landing;
mod leases;
mod losses;
mod pace;
mod pending;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use event_listener::Event;
use sluicefs_proto::limits::MAX_PENDING_FILES;

pub use self::landing::land_packs;
use self::leases::Lease;
use self::losses::Losses;
use self::pace::Pace;
pub use self::pace::Work;
use self::pending::Pending;
use crate::environment::Clock;
use crate::lock::Mutex;
use crate::session::Session;

/// The quota that a client sets aside, which bounds the bytes that are pending.
const MAX_RESERVE_BYTES: u64 = 64 << 20;

pub struct Bulk {
    clock: Arc<dyn Clock>,
    reserve_bytes: u64,
    /// Its share of its token's bandwidth. Zero: no limit.
    bytes_per_second: AtomicU64,
    state: Mutex<State>,
    /// Fires when the task that lands packs may have something to do.
    work: Event,
    /// Fires when a pack has landed or been lost.
    settled: Event,
}

#[derive(Default)]
struct State {
    /// The one that holds the leases.
    session: Option<Arc<Session>>,
    leases: BTreeMap<u64, Lease>,
    pace: Pace,
    /// What is left of the session's reserve, with the pending files' share in it.
    reserved_bytes: u64,
    files: BTreeMap<u64, Pending>,
    pending_bytes: u64,
    /// The files that have no place in the queue yet, each with the time of its creation.
    open: BTreeMap<u64, Duration>,
    /// The files that are next to land, each with the time that it was queued.
    queue: VecDeque<(u64, Duration)>,
    queued_bytes: u64,
    /// How many files have ever been queued, how many of those have landed or been lost, and how
    /// many somebody is waiting for.
    queued: u64,
    settled: u64,
    awaited: u64,
    losses: Losses,
}

impl State {
    fn enqueue(&mut self, id: u64, now: Duration) {
        if self.open.remove(&id).is_some() {
            self.queue.push_back((id, now));
            self.queued += 1;
            self.queued_bytes += self.files[&id].inode.size;
        }
    }

    fn enqueue_all(&mut self, now: Duration) {
        while let Some((&id, _)) = self.open.first_key_value() {
            self.enqueue(id, now);
        }
    }
}

impl Bulk {
    pub fn new(clock: Arc<dyn Clock>, memory_bytes: usize) -> Arc<Self> {
        let reserve_bytes = MAX_RESERVE_BYTES.min(memory_bytes as u64 / 8);
        let (bytes_per_second, state, work, settled) = Default::default();
        Arc::new(Self { clock, reserve_bytes, bytes_per_second, state, work, settled })
    }

    pub fn set_rate(&self, bytes_per_second: u64) {
        self.bytes_per_second.store(bytes_per_second, Relaxed);
    }

    /// What is pending must be able to land within about a second.
    fn window_bytes(&self) -> u64 {
        match self.bytes_per_second.load(Relaxed) {
            0 => self.reserve_bytes,
            rate => rate.max(8).min(self.reserve_bytes),
        }
    }

    async fn wait_until(&self, holds: impl Fn(&State) -> bool) {
        loop {
            let settled = {
                let state = self.state.lock();
                if holds(&state) {
                    return;
                }
                self.settled.listen()
            };
            settled.await;
        }
    }

    /// Waits until every file that is pending now has landed or been lost.
    pub async fn settle(&self) {
        let last = {
            let mut state = self.state.lock();
            if state.files.is_empty() {
                return;
            }
            state.enqueue_all(self.clock.now());
            state.awaited = state.queued;
            state.queued
        };
        self.work.notify(1);
        self.wait_until(|state| state.settled >= last).await;
    }

    /// The same, if this file is pending.
    pub async fn settle_file(&self, id: u64) {
        if self.state.lock().files.contains_key(&id) {
            self.settle().await;
        }
    }

    /// The same, if a file in this directory is.
    pub async fn settle_directory(&self, id: u64) {
        if self.state.lock().leases.get(&id).is_some_and(|lease| !lease.names.is_empty()) {
            self.settle().await;
        }
    }

    /// Waits while too much is pending.
    pub async fn wait_for_room(&self) {
        let limit_bytes = self.window_bytes() / 4 * 3;
        let has_room = |state: &State| {
            state.pending_bytes <= limit_bytes && state.files.len() < MAX_PENDING_FILES
        };
        self.wait_until(has_room).await;
    }
}
