//! The files and directories that the kernel has open, with the ledger kept in step.
//!
//! The ledger hears of a write or a lock before the client does, and hears that it is saved or freed
//! after. A handle is the number of the request that opened it, so one that comes again finds it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use fuser::{Errno, FileHandle, FopenFlags};
use sluicefs_client::{File, Filesystem, Held, Lock, Loss};

use crate::caller::Process;
use crate::ledger::{FileRecord, GROUPS_PER_SLOT, Ledger, LockRecord, Record, Slot, State};
use crate::page_cache::{Mode, PageCache};

/// A handle, an owner, and whether its locks are flock's.
type Locker = (u64, u64, bool);

pub struct Handles {
    filesystem: Filesystem,
    ledger: Ledger,
    state: State,
    files: HashMap<u64, OpenFile>,
    /// Those of them that the ledger has as unsaved.
    unsaved: HashSet<u64>,
    /// Handles whose files were lost with an earlier server.
    lost: HashMap<u64, Slot>,
    /// Each with how many of its calls are under way.
    lockers: BTreeMap<Locker, (Slot, LockRecord, usize)>,
    directories: HashMap<u64, OpenDirectory>,
    /// By handle.
    groups: HashMap<u64, Vec<Slot>>,
    losses: BTreeMap<Loss, Slot>,
    changes_under_way: usize,
    takes_changes: bool,
    pub page_cache: PageCache,
}

struct OpenFile {
    file: Arc<File>,
    mode: Mode,
    slot: Slot,
    record: FileRecord,
    /// It has had a FLUSH, and so may get no other.
    was_flushed: bool,
    writes_under_way: usize,
}

struct OpenDirectory {
    _held: Held,
    slot: Slot,
    /// The last cursor that it had when its listing began. Stopping there ends a listing whose reader
    /// keeps adding entries.
    end: Option<u64>,
}

/// What a request may leave unsaved, or held.
#[derive(Clone, Copy)]
pub enum Work {
    /// A change of names or attributes.
    Change,
    Write(FileHandle),
    Lock(FileHandle, Lock),
}

fn locker(handle: FileHandle, lock: Lock) -> Locker {
    (handle.0, lock.owner, lock.whole_file)
}

impl Handles {
    pub fn new(filesystem: Filesystem, ledger: Ledger, state: State) -> Self {
        let (files, unsaved, lost, lockers, directories, groups, losses) = Default::default();
        let page_cache = PageCache::new();
        Self {
            filesystem,
            groups,
            losses,
            ledger,
            state,
            files,
            unsaved,
            lost,
            lockers,
            directories,
            changes_under_way: 0,
            takes_changes: false,
            page_cache,
        }
    }

    fn set_state(&mut self, state: State) {
        if std::mem::replace(&mut self.state, state) != state {
            self.ledger.set_state(state);
        }
    }

    pub fn begin_serving(&mut self) {
        self.takes_changes = true;
        self.set_state(State { was_served: true, was_handed_over: false, ..self.state });
    }

    pub fn stop_changes(&mut self) {
        self.takes_changes = false;
    }

    pub fn is_quiet(&self) -> bool {
        self.changes_under_way == 0 && self.files.values().all(|open| open.writes_under_way == 0)
    }

    pub fn mark_handed_over(&mut self) {
        self.review();
        self.set_state(State { was_handed_over: true, ..self.state });
    }

    pub fn add_file(
        &mut self,
        opener: Process,
        file: File,
        flags: i32,
    ) -> (FileHandle, FopenFlags) {
        let handle = FileHandle(opener.request);
        self.remove_file(handle);
        let mode = self.page_cache.open(opener.thread, &file.attributes(), flags);
        let (Process { uid, gid, .. }, is_unsaved) =
            (opener, file.options().write && !file.is_saved());
        let record = FileRecord {
            handle: handle.0,
            inode: file.id().0,
            flags,
            uid,
            gid,
            is_direct: mode.direct,
            is_unsaved,
        };
        // Closing any descriptor of a file frees its process's locks, which only FLUSH tells us.
        let mut flags = mode.flags();
        flags.set(FopenFlags::FOPEN_NOFLUSH, !file.options().write && !file.has_locks());
        for some in file.caller().groups.chunks(GROUPS_PER_SLOT) {
            let groups = std::array::from_fn(|at| some.get(at).copied().unwrap_or(gid));
            let slot = self.ledger.add(Record::Groups { handle: handle.0, groups });
            self.restore_groups(slot, handle.0);
        }
        let slot = self.ledger.add(Record::File(record));
        self.insert(OpenFile {
            file: Arc::new(file),
            mode,
            slot,
            record,
            was_flushed: false,
            writes_under_way: 0,
        });
        (handle, flags)
    }

    pub fn restore_file(&mut self, slot: Slot, record: FileRecord, file: File) {
        let mode = self.page_cache.restore(record.inode, record.flags, record.is_direct);
        self.insert(OpenFile {
            file: Arc::new(file),
            mode,
            slot,
            record,
            was_flushed: true,
            writes_under_way: 0,
        });
    }

    fn insert(&mut self, open: OpenFile) {
        self.unsaved.extend(open.record.is_unsaved.then_some(open.record.handle));
        self.files.insert(open.record.handle, open);
    }

    pub fn restore_groups(&mut self, slot: Slot, handle: u64) {
        self.groups.entry(handle).or_default().push(slot);
    }

    pub fn restore_loss(&mut self, slot: Slot, loss: Loss) {
        self.filesystem.inherit_loss(loss);
        self.losses.insert(loss, slot);
    }

    pub fn restore_lost(&mut self, slot: Slot, handle: u64) {
        self.lost.insert(handle, slot);
    }

    pub fn restore_lock(&mut self, slot: Slot, record: Option<LockRecord>) {
        let Some(record) = record else { return self.ledger.remove(slot) };
        self.ledger.update(slot, Record::Lock(record));
        self.lockers.insert((record.handle, record.owner, record.whole_file), (slot, record, 0));
    }

    pub fn open_inodes(&self) -> HashSet<u64> {
        self.files.values().map(|open| open.record.inode).collect()
    }

    pub fn file(&mut self, handle: FileHandle) -> Result<Arc<File>, Errno> {
        let Some(open) = self.files.get(&handle.0) else {
            return Err(if self.lost.contains_key(&handle.0) { Errno::EIO } else { Errno::EBADF });
        };
        self.page_cache.used(open.record.inode, open.mode);
        Ok(Arc::clone(&open.file))
    }

    /// The same, for a read that is about to be made.
    pub fn file_to_read(
        &mut self,
        handle: FileHandle,
        offset: u64,
        bytes: u32,
    ) -> Result<Arc<File>, Errno> {
        if let Some(open) = self.files.get_mut(&handle.0) {
            self.page_cache.note_read(open.record.inode, &mut open.mode, offset, bytes);
        }
        self.file(handle)
    }

    /// Returns false, and notes nothing, if the work is to be left to the next server.
    pub fn begin(&mut self, work: Work) -> bool {
        match work {
            _ if !self.takes_changes => return false,
            Work::Change => {
                self.changes_under_way += 1;
                self.set_state(State { has_pending_files: true, ..self.state });
            }
            Work::Write(handle) => {
                if let Some(open) = self.files.get_mut(&handle.0) {
                    open.writes_under_way += 1;
                    if !std::mem::replace(&mut open.record.is_unsaved, true) {
                        self.ledger.update(open.slot, Record::File(open.record));
                        self.unsaved.insert(handle.0);
                    }
                }
            }
            Work::Lock(handle, lock) => {
                let record = LockRecord {
                    handle: handle.0,
                    owner: lock.owner,
                    whole_file: lock.whole_file,
                    session: 0,
                };
                let add = || (self.ledger.add(Record::Lock(record)), record, 0);
                self.lockers.entry(locker(handle, lock)).or_insert_with(add).2 += 1;
            }
        }
        true
    }

    /// Call it before the kernel is told of the lock.
    pub fn note_granted(&mut self, handle: FileHandle, lock: Lock, session: u64) {
        if let Some((slot, record @ LockRecord { session: 0, .. }, _)) =
            self.lockers.get_mut(&locker(handle, lock))
        {
            record.session = session;
            self.ledger.update(*slot, Record::Lock(*record));
        }
    }

    /// Call it once the kernel has had its answer.
    pub fn end(&mut self, work: Work) {
        match work {
            Work::Change => self.changes_under_way -= 1,
            Work::Write(handle) => {
                _ = self.files.entry(handle.0).and_modify(|open| open.writes_under_way -= 1)
            }
            Work::Lock(handle, lock) => {
                self.lockers
                    .entry(locker(handle, lock))
                    .and_modify(|(.., under_way)| *under_way -= 1);
                self.review_file(handle);
            }
        }
    }

    /// Strikes from the ledger what the handle has saved and freed.
    pub fn review_file(&mut self, FileHandle(handle): FileHandle) {
        if let Some(open) = self.files.get_mut(&handle)
            && open.record.is_unsaved
            && open.writes_under_way == 0
            && open.file.is_saved()
        {
            open.record.is_unsaved = false;
            self.ledger.update(open.slot, Record::File(open.record));
            self.unsaved.remove(&handle);
        }
        let file = self.files.get(&handle).map(|open| &open.file);
        let is_over = |&(_, owner, whole_file): &Locker,
                       (.., under_way): &mut (Slot, LockRecord, usize)| {
            file.is_none_or(|file| {
                *under_way == 0 && !file.may_hold(Lock { owner, whole_file, ..Lock::default() })
            })
        };
        for (_, (slot, ..)) in
            self.lockers.extract_if((handle, 0, false)..=(handle, u64::MAX, true), is_over)
        {
            self.ledger.remove(slot);
        }
    }

    /// The same for all that was written.
    pub fn review(&mut self) {
        Vec::from_iter(self.unsaved.iter().copied())
            .into_iter()
            .for_each(|handle| self.review_file(FileHandle(handle)));
        let has_pending_files = self.changes_under_way > 0 || self.filesystem.has_pending_files();
        let cancellation = self.filesystem.known_cancellation();
        // What is no longer pending may have been lost, so this goes between.
        self.note_losses();
        self.set_state(State { has_pending_files, cancellation, ..self.state });
    }

    pub fn note_losses(&mut self) {
        let unreported = self.filesystem.unreported_losses();
        for &loss in &unreported {
            self.losses.entry(loss).or_insert_with(|| self.ledger.add(Record::Loss(loss)));
        }
        for (_, slot) in self.losses.extract_if(.., |loss, _| !unreported.contains(loss)) {
            self.ledger.remove(slot);
        }
    }

    pub fn mark_flushed(&mut self, handle: FileHandle) {
        self.files.entry(handle.0).and_modify(|open| open.was_flushed = true);
    }

    pub fn was_flushed(&self, handle: FileHandle) -> bool {
        self.files.get(&handle.0).is_some_and(|open| open.was_flushed)
    }

    /// Whether the handle is direct while others of its inode use the page cache.
    pub fn bypasses_readers(&self, handle: FileHandle) -> bool {
        self.files
            .get(&handle.0)
            .is_some_and(|open| open.mode.direct && self.page_cache.is_in_use(open.record.inode))
    }

    /// Returns the file, so that it can be dropped with no lock held.
    pub fn remove_file(&mut self, handle: FileHandle) -> Option<Arc<File>> {
        self.lost.remove(&handle.0).into_iter().for_each(|slot| self.ledger.remove(slot));
        self.groups
            .remove(&handle.0)
            .into_iter()
            .flatten()
            .for_each(|slot| self.ledger.remove(slot));
        let open = self.files.remove(&handle.0)?;
        if open.record.is_unsaved {
            self.note_losses();
        }
        self.review_file(handle);
        self.unsaved.remove(&handle.0);
        self.ledger.remove(open.slot);
        self.page_cache.release(open.record.inode, open.mode);
        Some(open.file)
    }

    pub fn add_directory(&mut self, opener: Process, inode: u64, held: Held) -> FileHandle {
        let handle = opener.request;
        self.remove_directory(FileHandle(handle));
        let slot = self.ledger.add(Record::Directory { handle, inode });
        self.restore_directory(slot, handle, held);
        FileHandle(handle)
    }

    pub fn restore_directory(&mut self, slot: Slot, handle: u64, _held: Held) {
        self.directories.insert(handle, OpenDirectory { _held, slot, end: None });
    }

    /// Where a listing ends, given where the directory ends now.
    pub fn listing_end(&mut self, handle: FileHandle, offset: u64, last_cursor: u64) -> u64 {
        let Some(OpenDirectory { end, .. }) = self.directories.get_mut(&handle.0) else {
            return last_cursor;
        };
        end.take_if(|_| offset == 0);
        *end.get_or_insert(last_cursor)
    }

    pub fn remove_directory(&mut self, handle: FileHandle) {
        self.directories
            .remove(&handle.0)
            .into_iter()
            .for_each(|open| self.ledger.remove(open.slot));
    }
}
