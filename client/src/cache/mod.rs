//! Names, attributes and small files' maps, kept under read leases.
//!
//! Other clients' changes arrive as `recalls`, before they happen. This client's own arrive as
//! outcomes, afterwards, so what they name is not answered from here while they are under way.
//! Answers can be overtaken by both, which `intake` watches for.

mod intake;
mod recalls;
mod store;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{FileMap, Inode, Listing};

use self::intake::Disturbances;
use self::recalls::{Listener, Progress};
pub use self::recalls::{Receipt, watch};
use self::store::{Cached, Store};
use crate::environment::Clock;
use crate::lock::Mutex;

/// About what one file's name, attributes and map take.
const FILE_BYTES: usize = 400;
/// Stands for a directory that an operation may remove, and knows only by name.
const SOME_DIRECTORY: u64 = 0;

pub struct Cache {
    clock: Arc<dyn Clock>,
    limit_files: usize,
    state: Mutex<State>,
    listeners: Mutex<Vec<Listener>>,
    /// Fires when a recall has been carried out.
    recall_done: Event,
}

#[derive(Default)]
struct State {
    store: Store,
    valid_until: Duration,
    progress: Progress,
    disturbances: Disturbances,
    /// How many of this client's operations that are under way name each inode.
    changing: BTreeMap<u64, usize>,
    /// An operation that was given up may yet apply, and no outcome would say so.
    suspended: bool,
}

/// Keeps what an operation names from being answered from the cache.
pub struct Changing {
    cache: Arc<Cache>,
    inodes: Vec<u64>,
}

impl State {
    fn usable(&self, id: u64) -> Option<&Cached> {
        let is_changing =
            |kept: &&Cached| [id, kept.cover].iter().any(|id| self.changing.contains_key(id));
        self.store.get(id).filter(|kept| !is_changing(kept))
    }

    fn clear(&mut self) {
        self.store = Store::default();
        self.disturbances.everything();
    }
}

impl Cache {
    pub fn new(clock: Arc<dyn Clock>, memory_bytes: usize) -> Arc<Self> {
        let (state, listeners, recall_done) = Default::default();
        Arc::new(Self {
            clock,
            limit_files: memory_bytes / FILE_BYTES,
            state,
            listeners,
            recall_done,
        })
    }

    /// Gives `read` the state and the time left, if the leases are in force.
    fn read<T>(&self, read: impl FnOnce(&mut State, Duration) -> Option<T>) -> Option<T> {
        let mut state = self.state.lock();
        let left = state.valid_until.saturating_sub(self.clock.now());
        if left.is_zero() { None } else { read(&mut state, left) }
    }

    /// Its `end` is zero if only the attributes are known.
    pub fn map(&self, id: u64) -> Option<FileMap> {
        self.read(|state, _| state.usable(id).map(Cached::map))
    }

    /// The directory, and what the name in it is, if anything.
    pub fn lookup(&self, parent: u64, name: &[u8]) -> Option<(Inode, Option<Inode>)> {
        self.read(|state, _| {
            let directory = state.usable(parent)?.inode();
            let found = match state.store.find(parent, name)? {
                0 => None,
                id => Some(state.usable(id)?.inode()),
            };
            // Every path goes through directories, so finding them shows nothing.
            if found.as_ref().is_some_and(|inode| !inode.is_directory()) {
                state.store.count_hit();
            }
            Some((directory, found))
        })
    }

    /// The same, if nothing that is under way could remove the directory.
    pub fn lookup_to_change(&self, parent: u64, name: &[u8]) -> Option<(Inode, Option<Inode>)> {
        let stays = !self.state.lock().changing.contains_key(&SOME_DIRECTORY);
        self.lookup(parent, name).filter(|_| stays)
    }

    pub fn list(&self, id: u64, after: u64, limit: usize) -> Option<Listing> {
        self.read(|state, _| {
            let directory = Some(state.usable(id)?.inode());
            let inode = |id| state.usable(id).map(Cached::inode);
            let (entries, complete) = state.store.list(id, (after, limit), inode)?;
            Some(Listing { directory, entries, complete })
        })
    }

    /// Whether a long page from this cursor on is likely to be kept.
    pub fn wants_page(&self, directory: u64, after: u64) -> bool {
        self.read(|state, _| Some(state.store.would_extend(directory, after))) == Some(true)
    }

    /// The pages that whoever is given this one will probably want next: each a directory and a
    /// cursor.
    pub fn pages_ahead(&self, directory: &Inode, after: u64) -> Vec<(u64, u64)> {
        self.read(|state, _| Some(state.store.pages_ahead(directory, after))).unwrap_or_default()
    }

    /// Counts a lookup that missed. Once a page would pay, it returns the cursor to list from.
    pub fn count_miss(&self, directory: u64) -> Option<u64> {
        self.read(|state, _| {
            let directory = state.usable(directory)?.inode();
            state.store.count_miss(&directory)
        })
    }

    /// How long this version of the inode, or any, stays true unless it is recalled.
    pub fn inode_left(&self, id: u64, version: Option<u64>) -> Option<Duration> {
        let matches = |kept: &&Cached| version.is_none_or(|version| version == kept.version);
        self.read(|state, left| state.usable(id).filter(matches).map(|_| left))
    }

    /// The same for a name.
    pub fn name_left(&self, parent: u64, name: &[u8], id: u64) -> Option<Duration> {
        self.read(|state, left| {
            state.usable(parent)?;
            (state.store.find(parent, name)? == id).then_some(left)
        })
    }

    pub fn begin(self: &Arc<Self>, kind: &Kind) -> Changing {
        let inodes = match kind {
            Kind::Create(op) => vec![op.parent],
            Kind::Link(op) => vec![op.parent, op.inode],
            Kind::Remove(op) if op.directory => vec![op.parent, SOME_DIRECTORY],
            Kind::Remove(op) => vec![op.parent],
            Kind::Rename(op) => vec![op.parent, op.new_parent, SOME_DIRECTORY],
            Kind::SetAttributes(op) => vec![op.inode],
            Kind::SetXattr(op) => vec![op.inode],
            Kind::Allocate(op) => vec![op.inode],
            Kind::CopyRange(op) => vec![op.target],
            Kind::Commit(op) => op.files.iter().map(|file| file.inode).collect(),
            // A pack's files are answered for by `bulk` until its outcome is in.
            _ => Vec::new(),
        };
        let mut state = self.state.lock();
        inodes.iter().for_each(|&id| *state.changing.entry(id).or_default() += 1);
        Changing { cache: Arc::clone(self), inodes }
    }

    /// Empties it, and keeps it empty while `suspended`.
    pub fn reset(&self, suspended: bool) {
        let mut state = self.state.lock();
        state.clear();
        state.suspended = suspended;
    }
}

impl Drop for Changing {
    fn drop(&mut self) {
        let mut state = self.cache.state.lock();
        for id in &self.inodes {
            match state.changing.get_mut(id) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = state.changing.remove(id),
            }
        }
    }
}
