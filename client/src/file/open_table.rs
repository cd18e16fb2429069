//! The inodes that a client has open, which is what keeps them alive after their names go.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use event_listener::Event;
use sluicefs_proto::id::InodeId;
use sluicefs_proto::limits::MAX_OPEN_INODES;
use sluicefs_proto::message::Inode;

use super::locks::Holders;
use super::map::{ExtentMap, Watcher};
use super::write::WriteBehind;
use crate::error::{Error, Result};
use crate::lock::Mutex;

#[derive(Default)]
pub struct OpenTable(Mutex<Table>);

#[derive(Default)]
struct Table {
    open: BTreeMap<InodeId, Weak<OpenInode>>,
    /// The group may free orphans up to this log index that were not open when it was reached.
    passed: u64,
    watcher: Option<Watcher>,
}

pub struct OpenInode {
    pub id: InodeId,
    pub(super) state: Mutex<State>,
    /// Fires when a stripe has been committed or has failed.
    pub(super) settled: Event,
    /// Held while a lock is taken or freed, so that `holders` and the group see them in one order.
    pub(super) locking: futures::lock::Mutex<()>,
    /// Held while an old map is checked.
    pub(super) rechecking: futures::lock::Mutex<()>,
    table: Arc<OpenTable>,
    passed_before: u64,
}

#[derive(Default)]
pub(super) struct State {
    pub map: ExtentMap,
    pub writes: WriteBehind,
    pub holders: Holders,
}

impl OpenTable {
    pub fn register(self: &Arc<Self>, id: InodeId) -> Result<Arc<OpenInode>> {
        let mut table = self.0.lock();
        if let Some(open) = table.open.get(&id).and_then(Weak::upgrade) {
            return Ok(open);
        }
        if table.open.len() >= MAX_OPEN_INODES {
            return Err(Error::TooManyOpen);
        }
        let mut state = State::default();
        state.map.watcher.clone_from(&table.watcher);
        let open = Arc::new(OpenInode {
            id,
            state: Mutex::new(state),
            settled: Event::new(),
            locking: futures::lock::Mutex::default(),
            rechecking: futures::lock::Mutex::default(),
            table: Arc::clone(self),
            passed_before: table.passed,
        });
        table.open.insert(id, Arc::downgrade(&open));
        Ok(open)
    }

    pub fn watch(&self, watcher: Watcher) {
        self.0.lock().watcher = Some(watcher);
    }

    pub fn get(&self, id: InodeId) -> Option<Arc<OpenInode>> {
        self.0.lock().open.get(&id)?.upgrade()
    }

    pub fn all(&self) -> Vec<Arc<OpenInode>> {
        self.0.lock().open.values().filter_map(Weak::upgrade).collect()
    }

    pub fn holds_all(&self, ids: &[u64]) -> bool {
        let table = self.0.lock();
        ids.iter().all(|&id| table.open.contains_key(&InodeId(id)))
    }

    /// The last index given to [`pass`](Self::pass).
    pub fn passed(&self) -> u64 {
        self.0.lock().passed
    }

    /// Promises to open no more orphans made up to `index`, and returns what is open now.
    pub fn pass(&self, index: u64) -> Vec<u64> {
        let mut table = self.0.lock();
        table.passed = table.passed.max(index);
        table.open.keys().map(|id| id.0).collect()
    }
}

impl OpenInode {
    /// Whether it is an orphan that this client had already let go when it began to open it.
    pub fn may_be_freed(&self, inode: &Inode) -> bool {
        (1..=self.passed_before).contains(&inode.orphaned_at)
    }

    /// Whether every claim that went beyond `passed` has included it.
    pub fn was_open_since(&self, passed: u64) -> bool {
        self.passed_before <= passed
    }

    /// For a file that was pending.
    pub fn landed(&self, inode: &Inode) {
        self.state.lock().map.learn_own(inode);
    }

    /// The same, if it never will.
    pub fn lose(&self, cause: Error) {
        self.state.lock().writes.fail(cause);
        self.settled.notify(usize::MAX);
    }

    /// Takes note of attributes from the cluster, and returns them as this client's writes left them.
    pub async fn observe(&self, inode: Inode) -> Inode {
        self.state.lock().map.learn(&inode);
        // Where appended bytes land is known only once they are committed.
        if self.state.lock().writes.has_appends() {
            self.settle().await;
        }
        let state = self.state.lock();
        let known = state.map.inode();
        state.writes.overlay(if known.data_version > inode.data_version {
            known.clone()
        } else {
            inode
        })
    }
}

impl Drop for OpenInode {
    fn drop(&mut self) {
        // The inode may have been registered anew since the last handle went.
        let mut table = self.table.0.lock();
        if table.open.get(&self.id).is_some_and(|entry| entry.strong_count() == 0) {
            table.open.remove(&self.id);
        }
    }
}
