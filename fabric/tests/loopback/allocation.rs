//! Neither end of a queue allocates in steady state.

use sluicefs_fabric::ShardOp;
use sluicefs_proto::id::Generation;

use crate::counting::ALLOCATIONS;
use crate::rig::{Rig, shard};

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
