//! What can be done to a file before it has landed.

use std::sync::Arc;
use std::time::Duration;

use sluicefs_proto::limits::SMALL_FILE_BYTES;
use sluicefs_proto::message::{Caller, Create, Inode, Remove, SetAttributes, mode};
use sluicefs_proto::posix::{access, attributes};

use super::{Bulk, State, Work};
use crate::cache::Cache;
use crate::error::Result;
use crate::file::Position;
use crate::session::Session;

#[derive(Default)]
pub(super) struct Pending {
    pub name: Vec<u8>,
    /// Who last set its owner.
    pub caller: Arc<Caller>,
    pub inode: Inode,
    pub data: Vec<u8>,
    /// When its name was made or removed.
    pub named_ns: i64,
    /// Of its inode, only the id and the parent count then.
    pub is_removal: bool,
    /// It lands as it is. What is done to it from now on takes the usual way, and so waits for that.
    pub is_sealed: bool,
}

impl Pending {
    fn created(&self) -> Option<Inode> {
        (!self.is_removal).then(|| self.inode.clone())
    }
}

impl State {
    /// Gives the file a new size, or seals it if it can't have that one.
    fn resize(&mut self, id: u64, size: u64, now: Duration) -> Option<&mut Pending> {
        let file = self.files.get_mut(&id).filter(|file| !file.is_sealed)?;
        let old = file.inode.size;
        if size >= SMALL_FILE_BYTES || self.pending_bytes - old + size > self.reserved_bytes {
            file.is_sealed = true;
            self.enqueue(id, now);
            return None;
        }
        self.pending_bytes = self.pending_bytes - old + size;
        if !self.open.contains_key(&id) {
            self.queued_bytes = self.queued_bytes - old + size;
        }
        let file = self.files.get_mut(&id)?;
        (file.inode.size, file.inode.stored_bytes) = (size, size);
        Some(file)
    }
}

fn index(offset: u64) -> usize {
    offset.try_into().expect("the file is small")
}

impl Bulk {
    /// Makes the file here, if the session has its directory's lease and the name is known to be free.
    pub fn create(
        &self,
        cache: &Cache,
        session: &Session,
        caller: &Arc<Caller>,
        op: &Create,
    ) -> Result<Option<Inode>> {
        let (now, mut state) = (self.clock.now(), self.state.lock());
        state.losses.report(now)?;
        let lease = state.lease_for(session, (op.parent, &op.name), Work::Creating, now);
        // Under this lock, so that a change which the cache hears of later finds the file pending.
        let found =
            lease.and_then(|lease| Some((lease, cache.lookup_to_change(op.parent, &op.name)?)));
        let Some((lease, (directory, None))) = found else { return Ok(None) };
        access::check_search(caller, &directory, &op.name)?;
        let named_ns = self.clock.unix_ns();
        let inode = Inode {
            lease: directory.lease,
            ..attributes::new_inode(caller, &directory, op, named_ns)?
        };
        let (name, caller) = (op.name.clone(), Arc::clone(caller));
        let file = Pending { name, caller, inode: inode.clone(), named_ns, ..Pending::default() };
        lease.add(&file, now);
        state.files.insert(inode.id, file);
        state.open.insert(inode.id, now);
        Ok(Some(inode))
    }

    /// Removes a file's only name here, on the same terms. False if it must go the usual way.
    pub fn remove(
        &self,
        cache: &Cache,
        session: &Session,
        caller: &Caller,
        op: &Remove,
    ) -> Result<bool> {
        let (now, mut state) = (self.clock.now(), self.state.lock());
        state.losses.report(now)?;
        let lease = state.lease_for(session, (op.parent, &op.name), Work::Removing, now);
        let found =
            lease.and_then(|lease| Some((lease, cache.lookup_to_change(op.parent, &op.name)?)));
        let Some((lease, (directory, Some(inode)))) = found else { return Ok(false) };
        // No lease stops another client from changing the file's owner.
        let is_guarded = directory.mode & mode::STICKY != 0 && !access::owns(caller, &directory);
        if is_guarded || inode.cover() != op.parent {
            return Ok(false);
        }
        access::check_search(caller, &directory, &op.name)?;
        access::check_removal(caller, &directory, &inode)?;
        let file = Pending {
            name: op.name.clone(),
            caller: Arc::new(caller.clone()),
            inode: Inode { id: inode.id, parent: op.parent, ..Inode::default() },
            named_ns: self.clock.unix_ns(),
            is_removal: true,
            is_sealed: true,
            data: Vec::new(),
        };
        lease.add(&file, now);
        state.files.insert(inode.id, file);
        state.open.insert(inode.id, now);
        state.enqueue(inode.id, now);
        self.prompt(&state);
        Ok(true)
    }

    /// False if the write must take the usual way.
    pub fn write(&self, id: u64, caller: &Caller, position: Position, data: &[u8]) -> bool {
        let mut state = self.state.lock();
        let Some(size) = state.files.get(&id).map(|file| file.inode.size) else { return false };
        let start = match position {
            Position::At(offset) => offset,
            Position::End => size,
        };
        let end = start + data.len() as u64;
        let Some(file) = state.resize(id, size.max(end), self.clock.now()) else { return false };
        if start >= size {
            file.data.resize(index(start), 0);
            file.data.extend_from_slice(data);
        } else {
            file.data.resize(index(size.max(end)), 0);
            file.data[index(start)..index(end)].copy_from_slice(data);
        }
        attributes::mark_written(caller, &mut file.inode, self.clock.unix_ns());
        self.prompt(&state);
        true
    }

    /// `None` if the change must take the usual way.
    pub fn set_attributes(&self, caller: &Caller, op: &SetAttributes) -> Result<Option<Inode>> {
        let mut state = self.state.lock();
        let Some(file) = state.files.get(&op.inode).filter(|it| !it.is_sealed) else {
            return Ok(None);
        };
        attributes::check(caller, &file.inode, op)?;
        // A pack names one caller for each file, who must be able both to make it and to own it.
        let sets_owner = op.uid.is_some() || op.gid.is_some();
        if sets_owner && !access::is_root(caller) {
            return Ok(None);
        }
        let (size, now_ns) = (op.size.unwrap_or(file.inode.size), self.clock.unix_ns());
        let Some(file) = state.resize(op.inode, size, self.clock.now()) else { return Ok(None) };
        if op.size.is_some() {
            file.data.resize(index(size), 0);
            attributes::mark_written(caller, &mut file.inode, now_ns);
        }
        if sets_owner {
            file.caller = Arc::new(caller.clone());
        }
        attributes::change(caller, &mut file.inode, op, now_ns);
        Ok(Some(file.inode.clone()))
    }

    /// Gives the file its place among those that are to land, if it is pending.
    pub fn close(&self, id: u64) {
        let mut state = self.state.lock();
        state.enqueue(id, self.clock.now());
        self.prompt(&state);
    }

    pub fn inode(&self, id: u64) -> Option<Inode> {
        self.state.lock().files.get(&id)?.created()
    }

    /// `None` if nothing is pending for the name, and `Some(None)` if it is being removed.
    pub fn lookup(&self, parent: u64, name: &[u8]) -> Option<Option<Inode>> {
        let state = self.state.lock();
        Some(state.files[state.leases.get(&parent)?.names.get(name)?].created())
    }

    /// Gives a directory the times that its pending files will.
    pub fn overlay(&self, directory: &mut Inode) {
        let state = self.state.lock();
        if let Some(lease) = state.leases.get(&directory.id).filter(|it| !it.names.is_empty()) {
            attributes::mark_named(directory, lease.changed_ns);
        }
    }
}
