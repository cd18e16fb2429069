//! Counts each thread's allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use sluicefs_fabric::ShardOp;
use sluicefs_proto::id::Generation;

use crate::rig::{Rig, shard};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are those that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are those that this needs.
        unsafe { System.dealloc(start, layout) }
    }
}

#[test]
fn neither_end_allocates_for_a_put_or_a_get_once_warm() {
    let mut rig = Rig::new(true);
    let payloads = [(1, rig.payload(1, 4096)), (2, rig.payload(2, 300_000))];
    let mut round = || {
        for (stripe, payload) in &payloads {
            let (shard, payload, bytes) = (shard(*stripe), payload.clone(), payload.data().len());
            rig.run(ShardOp::Put { shard, generation: Generation(1), payload }).unwrap();
            rig.run(rig.get(*stripe, 0, bytes)).unwrap();
        }
    };
    (0..3).for_each(|_| round());
    let before = ALLOCATIONS.get();
    (0..50).for_each(|_| round());
    assert_eq!(ALLOCATIONS.get(), before);
}
