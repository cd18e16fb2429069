//! A submission queue and its completion queue, in memory and at the doorbells.

use std::sync::Arc;

use sluicefs_fabric::PAGE_BYTES;
use sluicefs_proto::nvme::{Cqe, PHASE_BIT, Sqe, register};
use zerocopy::FromBytes;

use super::arena::{AREA_BYTES, Area, barrier};
use super::function::Function;

pub(super) const MAX_ENTRIES: u16 = 256;

/// The most pages in one command. Its list then lies within one page, and needs no chaining.
pub(super) const MAX_COMMAND_PAGES: usize = 128;

/// An area holds the submissions, the completions, a page for an admin command's data, and a list
/// of pages for each command id.
const COMPLETIONS: usize = MAX_ENTRIES as usize * size_of::<Sqe>();
const DATA: usize = COMPLETIONS + MAX_ENTRIES as usize * size_of::<Cqe>();
const LISTS: usize = DATA + PAGE_BYTES;
const LIST_BYTES: usize = MAX_COMMAND_PAGES * size_of::<u64>();

const _: () = {
    assert!(COMPLETIONS.is_multiple_of(PAGE_BYTES) && DATA.is_multiple_of(PAGE_BYTES));
    assert!(PAGE_BYTES.is_multiple_of(LIST_BYTES) && AREA_BYTES.is_multiple_of(PAGE_BYTES));
    assert!(LISTS + MAX_ENTRIES as usize * LIST_BYTES <= AREA_BYTES);
};

/// Its user keeps fewer commands outstanding than it has entries, so neither queue can overflow.
pub(super) struct Ring {
    pub id: u16,
    pub entries: u16,
    function: Arc<Function>,
    area: Area,
    doorbell_stride: usize,
    tail: u16,
    head: u16,
    /// The phase bit of a completion that is new.
    phase: u32,
    /// The tail and the head as the drive was last told them.
    announced: [u16; 2],
}

impl Ring {
    pub fn new(
        function: Arc<Function>,
        area: Area,
        id: u16,
        entries: u16,
        doorbell_stride: usize,
    ) -> Self {
        assert!((2..=MAX_ENTRIES).contains(&entries));
        let (tail, head, phase, announced) = (0, 0, PHASE_BIT, [0; 2]);
        Self { id, entries, function, area, doorbell_stride, tail, head, phase, announced }
    }

    /// Empties both queues. It comes before each time that the drive is told of them.
    pub fn clear(&mut self) {
        (COMPLETIONS..DATA).step_by(8).for_each(|offset| self.area.write(offset, 0u64));
        (self.tail, self.head, self.phase, self.announced) = (0, 0, PHASE_BIT, [0; 2]);
        barrier();
    }

    pub fn into_area(self) -> Area {
        self.area
    }

    pub fn submissions_iova(&self) -> u64 {
        self.area.iova(0)
    }

    pub fn completions_iova(&self) -> u64 {
        self.area.iova(COMPLETIONS)
    }

    pub fn data_iova(&self) -> u64 {
        self.area.iova(DATA)
    }

    pub fn data<T: FromBytes>(&self) -> T {
        self.area.read(DATA)
    }

    /// Queues a command whose data is `pages` whole pages from `iova`.
    pub fn push(&mut self, sqe: Sqe, command_id: u16, iova: u64, pages: usize) {
        assert!(pages <= MAX_COMMAND_PAGES);
        let page = |index: usize| iova + (index * PAGE_BYTES) as u64;
        let second = match pages {
            0 | 1 => 0,
            2 => page(1),
            _ => {
                let list = LISTS + usize::from(command_id) * LIST_BYTES;
                (1..pages).for_each(|at| self.area.write(list + (at - 1) * 8, page(at).to_le()));
                self.area.iova(list)
            }
        };
        self.push_entry(sqe.with_pages(iova, second), command_id);
    }

    /// Queues a command that has its pointers already.
    pub fn push_entry(&mut self, sqe: Sqe, command_id: u16) {
        let words: [u64; 8] = zerocopy::transmute!(Sqe { command_id: command_id.into(), ..sqe });
        self.area.write(usize::from(self.tail) * size_of::<Sqe>(), words);
        self.tail = if self.tail + 1 == self.entries { 0 } else { self.tail + 1 };
    }

    pub fn pop(&mut self) -> Option<Cqe> {
        let offset = COMPLETIONS + usize::from(self.head) * size_of::<Cqe>();
        if u32::from_le(self.area.read(offset + 12)) & PHASE_BIT != self.phase {
            return None;
        }
        // The rest of the entry, and the command's data, are whole only once the phase shows.
        barrier();
        self.head += 1;
        if self.head == self.entries {
            (self.head, self.phase) = (0, self.phase ^ PHASE_BIT);
        }
        Some(zerocopy::transmute!(self.area.read::<[u64; 2]>(offset)))
    }

    /// Tells the drive of everything pushed and popped, with at most one write for each.
    pub fn announce(&mut self) {
        for (queue, position) in [(1, self.head), (0, self.tail)] {
            if std::mem::replace(&mut self.announced[queue], position) != position {
                barrier();
                let doorbell = 2 * usize::from(self.id) + queue;
                let offset = register::DOORBELLS + doorbell * self.doorbell_stride;
                self.function.write(offset, position.into());
            }
        }
    }
}
