//! A bounded, lock-free, last-in-first-out list of blocks of one size.
//!
//! The links live in a fixed table, not in the blocks: a thread that loses a race may still read
//! the link of a block that another thread has since unmapped.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU64};

use super::block::Block;
use super::registration::Entry;

/// The index that ends a stack, and so the most blocks in a list.
const END: u16 = u16::MAX;

pub(super) struct FreeList {
    block_bytes: usize,
    slots: Box<[Slot]>,
    filled: Stack,
    vacant: Stack,
}

struct Slot {
    below: AtomicU16,
    block: AtomicPtr<u8>,
    registrations: AtomicPtr<Entry>,
}

/// The top slot's index in the low 16 bits. The rest counts changes, so that a top which was
/// popped and pushed again is not taken for an unchanged stack.
struct Stack(AtomicU64);

impl FreeList {
    pub(super) fn new(block_bytes: usize, most_blocks: usize) -> Self {
        let count = u16::try_from(most_blocks).unwrap_or(END);
        let slot = |index: u16| Slot {
            below: AtomicU16::new(if index + 1 == count { END } else { index + 1 }),
            block: AtomicPtr::new(ptr::null_mut()),
            registrations: AtomicPtr::new(ptr::null_mut()),
        };
        Self {
            block_bytes,
            slots: (0..count).map(slot).collect(),
            filled: Stack(AtomicU64::new(END.into())),
            vacant: Stack(AtomicU64::new(if count == 0 { END.into() } else { 0 })),
        }
    }

    /// Gives the block back if the list is full.
    pub(super) fn push(&self, block: Block) -> Result<(), Block> {
        assert_eq!(block.len(), self.block_bytes);
        let Some(index) = self.vacant.pop(&self.slots) else { return Err(block) };
        let (slot, (start, registrations)) = (&self.slots[usize::from(index)], block.into_raw());
        slot.block.store(start.as_ptr(), Relaxed);
        slot.registrations.store(registrations, Relaxed);
        self.filled.push(&self.slots, index);
        Ok(())
    }

    pub(super) fn pop(&self) -> Option<Block> {
        let index = self.filled.pop(&self.slots)?;
        let slot = &self.slots[usize::from(index)];
        let start = slot.block.swap(ptr::null_mut(), Relaxed);
        let registrations = slot.registrations.load(Relaxed);
        self.vacant.push(&self.slots, index);
        let start = NonNull::new(start).expect("a filled slot holds a block");
        // SAFETY: `push` stored both from a block of this size, and popping took them exactly once.
        Some(unsafe { Block::from_raw(start, registrations, self.block_bytes) })
    }
}

impl Drop for FreeList {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

impl Stack {
    fn push(&self, slots: &[Slot], index: u16) {
        let _ = self.0.fetch_update(AcqRel, Acquire, |word| {
            slots[usize::from(index)].below.store(top(word), Relaxed);
            Some(with_top(word, index))
        });
    }

    fn pop(&self, slots: &[Slot]) -> Option<u16> {
        let popped = self.0.fetch_update(AcqRel, Acquire, |word| {
            Some(with_top(word, slots.get(usize::from(top(word)))?.below.load(Relaxed)))
        });
        popped.ok().map(top)
    }
}

fn top(word: u64) -> u16 {
    (word & 0xffff) as u16
}

fn with_top(word: u64, index: u16) -> u64 {
    (word | 0xffff).wrapping_add(1) | u64::from(index)
}
