//! What a mount's next server must know, in a file in memory that outlives each of them.
//!
//! It is an array of slots of five little-endian words, of which the first says the kind. A process
//! that is killed leaves no slot half made: a change is one write within one page, or else ends with the
//! store that sets or clears the kind.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::MemfdFlags;
use sluicefs_client::{InodeId, Loss};

use crate::shared_words::SharedWords;

/// It also stands for the FUSE features that a server asks for, which can't change under a mount.
const FORMAT: u64 = u64::from_le_bytes(*b"sluice\0\x01");
/// Leaves room for more words.
const SLOT_BYTES: usize = 64;
/// These are taken and freed through a mapping, which spares each open and close a system call.
const MAPPED_SLOTS: usize = 1 << 14;
const TERMS: Slot = Slot(0);
const STATE: Slot = Slot(1);

pub const GROUPS_PER_SLOT: usize = 6;

type Words = [u64; 5];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(u64);

/// What was settled when the filesystem was mounted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub lineage: u64,
    /// As the kernel's INIT had them.
    pub capabilities: u64,
    pub minor_version: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct State {
    pub was_served: bool,
    /// Changes that were made in bulk may not have landed.
    pub has_pending_files: bool,
    /// The last server left in good order, so its locks stand.
    pub was_handed_over: bool,
    /// With write-back: the last cancellation whose losses are here.
    pub cancellation: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileRecord {
    pub handle: u64,
    pub inode: u64,
    pub flags: i32,
    pub uid: u32,
    pub gid: u32,
    pub is_direct: bool,
    pub is_unsaved: bool,
}

/// An owner that has asked for a lock through a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LockRecord {
    pub handle: u64,
    pub owner: u64,
    pub whole_file: bool,
    /// The one in which it was first granted one. Zero until then.
    pub session: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    File(FileRecord),
    Directory {
        handle: u64,
        inode: u64,
    },
    Lock(LockRecord),
    /// Some of the further groups of a file's opener.
    Groups {
        handle: u64,
        groups: [u32; GROUPS_PER_SLOT],
    },
    Loss(Loss),
}

pub struct Ledger {
    file: File,
    mapping: SharedWords,
    free: Vec<Slot>,
    end: u64,
}

fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

pub fn split(word: u64) -> [u32; 2] {
    [word & u64::from(u32::MAX), word >> 32].map(|half| half.try_into().expect("it has 32 bits"))
}

impl Record {
    fn encode(self) -> Words {
        match self {
            Self::File(it) => {
                let marks = u32::from(it.is_direct) | u32::from(it.is_unsaved) << 1;
                [
                    1,
                    it.handle,
                    it.inode,
                    join(it.flags.cast_unsigned(), marks),
                    join(it.uid, it.gid),
                ]
            }
            Self::Directory { handle, inode } => [2, handle, inode, 0, 0],
            Self::Lock(it) => [3, it.handle, it.owner, it.whole_file.into(), it.session],
            Self::Groups { handle, groups: [a, b, c, d, e, f] } => {
                [4, handle, join(a, b), join(c, d), join(e, f)]
            }
            Self::Loss(Loss::Writes(inode)) => [5, inode.0, 0, 0, 0],
            Self::Loss(Loss::Files) => [6, 0, 0, 0, 0],
            Self::Loss(Loss::FilesIn(inode)) => [7, inode.0, 0, 0, 0],
        }
    }

    fn decode(words: Words) -> Option<Self> {
        Some(match words {
            [1, handle, inode, marks, caller] => {
                let ([flags, marks], [uid, gid]) = (split(marks), split(caller));
                let (flags, is_direct, is_unsaved) =
                    (flags.cast_signed(), marks & 1 != 0, marks & 2 != 0);
                Self::File(FileRecord { handle, inode, flags, uid, gid, is_direct, is_unsaved })
            }
            [2, handle, inode, ..] => Self::Directory { handle, inode },
            [3, handle, owner, whole, session] => {
                Self::Lock(LockRecord { handle, owner, whole_file: whole != 0, session })
            }
            [4, handle, pairs @ ..] => {
                Self::Groups { handle, groups: pairs.map(split).as_flattened().try_into().ok()? }
            }
            [5, inode, ..] => Self::Loss(Loss::Writes(InodeId(inode))),
            [6, ..] => Self::Loss(Loss::Files),
            [7, inode, ..] => Self::Loss(Loss::FilesIn(InodeId(inode))),
            _ => return None,
        })
    }
}

impl Ledger {
    pub fn create(terms: Terms) -> io::Result<OwnedFd> {
        let mut ledger =
            Self::of(rustix::fs::memfd_create("sluicefs-ledger", MemfdFlags::CLOEXEC)?)?;
        ledger.write(
            TERMS,
            [FORMAT, terms.lineage, terms.capabilities, terms.minor_version.into(), 0],
        );
        ledger.set_state(State::default());
        Ok(ledger.file.into())
    }

    fn of(file: OwnedFd) -> io::Result<Self> {
        let mapping = SharedWords::map(&file, MAPPED_SLOTS * SLOT_BYTES)?;
        Ok(Self { file: file.into(), mapping, free: Vec::new(), end: STATE.0 + 1 })
    }

    /// Another server may still be writing to it.
    pub fn open(file: OwnedFd) -> io::Result<(Self, Terms)> {
        let ledger = Self::of(file)?;
        let [FORMAT, lineage, capabilities, minor, _] = ledger.read(TERMS)? else {
            return Err(io::Error::other(
                "this version can't take that mount over; unmount it and mount it again",
            ));
        };
        Ok((ledger, Terms { lineage, capabilities, minor_version: split(minor)[0] }))
    }

    /// Call it once no other server is.
    pub fn load(&mut self) -> io::Result<(State, Vec<(Slot, Record)>)> {
        let words = self.read(STATE)?;
        let [_, was_served, has_pending_files, was_handed_over, _] = words.map(|word| word != 0);
        let cancellation = words[4].checked_sub(1);
        self.end = self.file.metadata()?.len().div_ceil(SLOT_BYTES as u64);
        let mut records = Vec::new();
        for slot in (STATE.0 + 1..self.end).map(Slot) {
            match Record::decode(self.read(slot)?) {
                Some(record) => records.push((slot, record)),
                None => self.free.push(slot),
            }
        }
        Ok((State { was_served, has_pending_files, was_handed_over, cancellation }, records))
    }

    pub fn set_state(&mut self, state: State) {
        let mut words =
            [false, state.was_served, state.has_pending_files, state.was_handed_over, false]
                .map(u64::from);
        words[4] = state.cancellation.map_or(0, |index| index + 1);
        self.write(STATE, words);
    }

    pub fn add(&mut self, record: Record) -> Slot {
        let slot = self.free.pop().unwrap_or(Slot(self.end));
        match self.mapped(slot) {
            Some(cells) => {
                for (cell, word) in cells.iter().zip(record.encode()).rev() {
                    cell.store(word.to_le(), Ordering::Release);
                }
            }
            None => self.update(slot, record),
        }
        self.end = self.end.max(slot.0 + 1);
        slot
    }

    pub fn update(&mut self, slot: Slot, record: Record) {
        self.write(slot, record.encode());
    }

    pub fn remove(&mut self, slot: Slot) {
        match self.mapped(slot) {
            Some([kind, ..]) => kind.store(0, Ordering::Release),
            None => self.write(slot, Words::default()),
        }
        self.free.push(slot);
    }

    /// The slot's words, if they are in both the file and the mapping.
    fn mapped(&self, Slot(index): Slot) -> Option<&[AtomicU64; 5]> {
        let index = usize::try_from(index).ok().filter(|_| index < self.end)?;
        self.mapping.get(index * SLOT_BYTES / size_of::<u64>()..)?.first_chunk()
    }

    fn read(&self, slot: Slot) -> io::Result<Words> {
        let mut bytes = [[0; 8]; 5];
        self.file.read_exact_at(bytes.as_flattened_mut(), slot.0 * SLOT_BYTES as u64)?;
        Ok(bytes.map(u64::from_le_bytes))
    }

    fn write(&mut self, slot: Slot, words: Words) {
        let written = self
            .file
            .write_all_at(words.map(u64::to_le_bytes).as_flattened(), slot.0 * SLOT_BYTES as u64);
        written.expect("a server can't go on without memory for its ledger");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_server_finds_what_is_open_and_reuses_the_slots_of_what_is_not() {
        let terms = Terms { lineage: u64::MAX, capabilities: 1 << 39, minor_version: 45 };
        let file = Ledger::create(terms).unwrap();
        let (mut first, _) = Ledger::open(file.try_clone().unwrap()).unwrap();
        let records = [
            Record::Directory { handle: 2, inode: 1 },
            Record::File(FileRecord {
                handle: 4,
                inode: 9,
                flags: -1,
                uid: u32::MAX,
                gid: 7,
                is_direct: false,
                is_unsaved: true,
            }),
            Record::Lock(LockRecord { handle: 4, owner: u64::MAX, whole_file: true, session: 3 }),
        ];
        let slots = records.map(|record| first.add(record));
        first.remove(slots[0]);
        let state = State {
            was_served: true,
            has_pending_files: false,
            was_handed_over: true,
            cancellation: Some(0),
        };
        first.set_state(state);

        let (mut next, found) = Ledger::open(file).unwrap();
        assert_eq!(
            (found, next.load().unwrap()),
            (terms, (state, vec![(slots[1], records[1]), (slots[2], records[2])]))
        );
        assert_eq!(next.add(records[0]), slots[0]);
        assert!(!slots.contains(&next.add(records[0])));
    }

    #[test]
    fn slots_are_freed_and_reused_alike_on_both_sides_of_the_mappings_end() {
        let file = Ledger::create(Terms::default()).unwrap();
        let (mut first, _) = Ledger::open(file.try_clone().unwrap()).unwrap();
        let folder = |handle| Record::Directory { handle, inode: 1 };
        let lock = Record::Lock(LockRecord { handle: 1, owner: 2, whole_file: true, session: 3 });
        let slots = Vec::from_iter((0..MAPPED_SLOTS + 9).map(|_| first.add(lock)));
        slots.into_iter().for_each(|slot| first.remove(slot));
        let mut kept = Vec::from_iter((0..20).map(|it| (first.add(folder(it)), folder(it))));
        kept.reverse();
        assert_eq!(Ledger::open(file).unwrap().0.load().unwrap().1, kept);
    }
}
