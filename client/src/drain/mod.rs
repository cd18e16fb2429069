//! Write-back. A stripe is written to an `original` on this host (`spool`) and committed as a promise.
//! A task then stores it on the nodes, and tells the group (`delivery`).
//!
//! The group keeps the order in which changes land, and makes other hosts wait. This client only has
//! to hear when that order is cancelled (`turns`). The group's list of promises, and not any record
//! here, says what is left to drain after a restart.

mod delivery;
mod original;
mod spool;
mod turns;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;
use sluicefs_proto::checksum::crc64;
use sluicefs_proto::id::{InodeId, StripeId};
use sluicefs_proto::message::{Backlog, Caller, Drainer, Stripe};

pub use self::delivery::keep_draining;
pub use self::original::{Originals, Sealed};
pub use self::spool::{Spooled, Unpromised};
use self::turns::Turns;
use crate::lock::Mutex;

/// So many stripes fit in the limit, so that some can drain while others fill.
const STRIPES_IN_LIMIT: u64 = 8;
const MAX_NAMED_DAMAGE_BYTES: usize = 8 << 10;

/// How a client writes back.
#[derive(Clone)]
pub struct WriteBack {
    /// Where it keeps what has not drained.
    pub originals: Arc<dyn Originals>,
    /// A random number that stands for that place, for as long as anything is there. Not zero.
    pub drainer: u64,
    /// Those that name one group land their changes in one order. Empty is the filesystem's.
    pub group: String,
    /// What others call this host.
    pub host: String,
    /// For how long it may be silent before what waits for it is cancelled.
    pub grace: Duration,
    /// Writers wait while so much has not drained.
    pub limit_bytes: u64,
    /// The most that it drains in a second.
    pub bytes_per_second: Option<u64>,
    /// For a successor: the last cancellation that its programs have been told of.
    pub cancellation: Option<u64>,
}

pub struct Drain {
    settings: WriteBack,
    state: Mutex<State>,
    /// Fires when there may be something to drain.
    work: Event,
    /// Fires when originals have gone.
    moved: Event,
}

#[derive(Default)]
struct State {
    originals: BTreeMap<StripeId, Original>,
    /// The sum of theirs.
    bytes: u64,
    /// Whether `originals` has once been checked against the group's promises.
    is_known: bool,
    /// Whether that is due again.
    is_doubtful: bool,
    /// Those that are being tried again, and whose damage has been told of.
    told_damage: BTreeSet<StripeId>,
    /// A stripe that is being drained.
    draining: u64,
    drained_bytes: u64,
    fault: Option<String>,
    /// The same for keeping originals.
    spool_fault: Option<String>,
    /// When the cluster's room was last looked at, and what is left of it.
    room: Option<(Duration, u64)>,
    turns: Turns,
}

struct Original {
    bytes: u64,
    stage: Stage,
}

enum Stage {
    /// Its commit has not been answered.
    Filling,
    Promised(Stripe, InodeId),
    Damaged(Damage),
}

struct Damage {
    /// Its file's.
    path: Vec<u8>,
    owner: u32,
    /// Whether a `drain` has told of it.
    is_told: bool,
}

impl Damage {
    fn concerns(&self, caller: &Caller) -> bool {
        [0, self.owner].contains(&caller.uid)
    }
}

impl State {
    fn insert(&mut self, id: StripeId, original: Original) {
        self.remove(id);
        self.bytes += original.bytes;
        self.originals.insert(id, original);
    }

    fn remove(&mut self, id: StripeId) {
        self.bytes -= self.originals.remove(&id).map_or(0, |original| original.bytes);
    }

    /// Oldest first.
    fn promised(&self) -> impl Iterator<Item = (&Stripe, InodeId)> {
        self.originals.values().filter_map(|original| match &original.stage {
            Stage::Promised(stripe, inode) => Some((stripe, *inode)),
            _ => None,
        })
    }
}

/// As many different ones as an answer has room for.
fn some_paths<'a>(paths: impl Iterator<Item = &'a Vec<u8>>) -> Vec<Vec<u8>> {
    let (mut some, mut bytes) = (Vec::<Vec<u8>>::new(), 0);
    for path in paths {
        if bytes + path.len() <= MAX_NAMED_DAMAGE_BYTES && !some.contains(path) {
            bytes += path.len() + 4;
            some.push(path.clone());
        }
    }
    some
}

impl Drain {
    pub fn new(settings: WriteBack) -> Arc<Self> {
        let turns = Turns::new(settings.cancellation);
        let state = Mutex::new(State { is_doubtful: true, turns, ..State::default() });
        Arc::new(Self { settings, state, work: Event::new(), moved: Event::new() })
    }

    pub fn drainer(&self) -> Drainer {
        let WriteBack { drainer, host, grace, .. } = &self.settings;
        let grace_s = grace.as_secs().try_into().unwrap_or(u32::MAX);
        Drainer { token: 0, id: *drainer, session: 0, host: host.clone(), grace_s }
    }

    /// Two groups that met in one number would only wait for each other.
    pub fn order(&self) -> u64 {
        crc64(self.settings.group.as_bytes())
    }

    /// A stripe takes no further write once it has this much.
    pub fn stripe_bytes(&self) -> usize {
        (self.settings.limit_bytes / STRIPES_IN_LIMIT).try_into().unwrap_or(usize::MAX)
    }

    /// A stripe that is being drained, and all that has been.
    pub fn progress(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.draining, state.drained_bytes)
    }

    pub fn backlog(&self, caller: &Caller) -> Backlog {
        let state = self.state.lock();
        let damaged = state.originals.values().filter_map(|original| match &original.stage {
            Stage::Damaged(damage) if damage.concerns(caller) => Some(&damage.path),
            _ => None,
        });
        Backlog {
            bytes: state.bytes,
            limit_bytes: self.settings.limit_bytes,
            drained_bytes: state.drained_bytes,
            fault: state.fault.clone().or_else(|| state.spool_fault.clone()).unwrap_or_default(),
            damaged: some_paths(damaged),
        }
    }

    /// The caller's files with damaged originals that this has not returned before.
    pub fn take_damage(&self, caller: &Caller) -> Vec<Vec<u8>> {
        let mut state = self.state.lock();
        some_paths(state.originals.values_mut().filter_map(|original| match &mut original.stage {
            Stage::Damaged(damage) if damage.concerns(caller) => {
                (!std::mem::replace(&mut damage.is_told, true)).then_some(&damage.path)
            }
            _ => None,
        }))
    }

    /// No stripe that is promised now has a higher id.
    pub fn newest_original(&self) -> u64 {
        let state = self.state.lock();
        if state.is_known {
            state.originals.keys().next_back().map_or(0, |id| id.0)
        } else {
            u64::MAX
        }
    }

    /// Waits until no stripe through that id is left to drain.
    pub async fn wait_through(&self, id: u64) {
        loop {
            let moved = {
                let state = self.state.lock();
                if state.is_known && state.promised().next().is_none_or(|(it, _)| it.id > id) {
                    return;
                }
                self.moved.listen()
            };
            moved.await;
        }
    }
}
