//! Shard operations between a sound host and a sound target.

use std::time::Duration;

use sluicefs_fabric::{HostOptions, ShardOp, ShardOutput};
use sluicefs_proto::id::{DeviceId, Generation};
use sluicefs_proto::shard::{MAX_LIST_ENTRIES, MAX_SHARD_BYTES, ShardError};
use sluicefs_proto::ticket::{Rights, SignedTicket, TICKET_BYTES};

use crate::controller::DEVICE;
use crate::rig::{Rig, content, data, shard, ticket};

#[test]
fn shards_of_every_size_read_back_at_any_alignment() {
    for digests in [true, false] {
        let mut rig = Rig::new(digests);
        for bytes in [1, 3, 4096, 4097, 32 << 10, (32 << 10) + 1, 1 << 20, MAX_SHARD_BYTES] {
            let (stripe, expected) = (bytes as u64, content(bytes as u64, bytes));
            assert!(matches!(rig.run(rig.put(stripe, bytes)), Ok(ShardOutput::Done)));
            assert!(data(rig.run(rig.get(stripe, 0, bytes))) == expected);
            let (start, length) = (bytes / 3, bytes.div_ceil(2));
            let part = data(rig.run(rig.get(stripe, start.try_into().unwrap(), length)));
            assert!(part == expected[start..start + length]);
        }
        assert_eq!(rig.controller_count(), 1);
    }
}

#[test]
fn pdus_split_at_every_byte_arrive_whole() {
    for digests in [true, false] {
        let mut rig = Rig::relayed(digests, 1);
        rig.target.options.in_capsule_bytes = 8192;
        for (stripe, bytes) in [(1, 101), (2, 8200)] {
            rig.run(rig.put(stripe, bytes)).unwrap();
            assert_eq!(data(rig.run(rig.get(stripe, 0, bytes))), content(stripe, bytes));
        }
    }
}

#[test]
fn a_mix_far_beyond_the_queue_depth_completes_once_each_with_the_right_bytes() {
    let (mut rig, mut random) = (Rig::new(true), fastrand::Rng::with_seed(3));
    rig.target.options.queue_entries = 17;
    let mut size = || {
        let most_bytes = 1 << random.u32(4..=21);
        random.usize(1..most_bytes)
    };
    let sizes: Vec<_> = (0..400).map(|_| size()).collect();
    for (stripe, &bytes) in (0..).zip(&sizes) {
        rig.submit(rig.put(stripe, bytes), stripe);
    }
    let mut completions = vec![0; sizes.len()];
    for _ in 0..2 * sizes.len() {
        let (stripe, outcome) = rig.next_completion();
        let index = usize::try_from(stripe).unwrap();
        completions[index] += 1;
        match outcome {
            Ok(ShardOutput::Done) => rig.submit(rig.get(stripe, 0, sizes[index]), stripe),
            outcome => assert!(data(outcome) == content(stripe, sizes[index])),
        }
    }
    assert!(completions.iter().all(|&count| count == 2) && rig.controller_count() == 1);
}

#[test]
fn operations_beyond_the_queue_depth_are_sent_in_order() {
    let mut rig = Rig::new(true);
    (rig.target.options.queue_entries, rig.target.log) = (4, Some(Vec::new()));
    (0..100).for_each(|stripe| rig.submit(rig.get(stripe, 0, 1), stripe));
    (0..100).for_each(|_| drop(rig.next_completion()));
    assert_eq!(rig.target.log, Some((0..100).map(shard).collect()));
}

#[test]
fn refusals_come_back_as_their_errors_and_leave_the_connection_up() {
    let mut rig = Rig::new(true);
    rig.run(rig.put(1, 100)).unwrap();
    assert_eq!(rig.run(rig.put(1, 100_000)).unwrap_err(), ShardError::Conflict);
    assert_eq!(rig.run(rig.get(2, 0, 1)).unwrap_err(), ShardError::NotFound);
    for op in [rig.get(1, 99, 2), rig.get(1, 0, 0), rig.get(1, u32::MAX, 1), rig.put(3, 0)] {
        assert_eq!(rig.run(op).unwrap_err(), ShardError::Invalid);
    }
    assert_eq!(rig.controller_count(), 1);
}

#[test]
fn listings_page_and_deletes_name_a_generation() {
    let mut rig = Rig::new(true);
    let stored = (0..1030).map(|stripe| ((5, shard(stripe)), (Generation(2), vec![0; 3])));
    rig.target.shards.extend(stored);
    for (stripe, generation) in [(1028, 1), (1029, 2)] {
        let generation = Generation(generation);
        rig.run(ShardOp::Delete { shard: shard(stripe), generation }).unwrap();
    }
    for (from, count) in [(0, MAX_LIST_ENTRIES), (1024, 5), (2000, 0)] {
        let Ok(ShardOutput::Entries(entries)) = rig.run(ShardOp::List { from: shard(from) }) else {
            panic!("the listing from {from} failed");
        };
        let found = entries.iter().map(|entry| (entry.id, entry.generation.0, entry.data_bytes));
        assert!(found.eq((from..).take(count).map(|stripe| (shard(stripe), 2, 3))));
    }
}

#[test]
fn an_operation_never_overtakes_the_ticket_presented_before_it() {
    let mut rig = Rig::without_ticket(HostOptions::default());
    rig.host.present(SignedTicket([0; TICKET_BYTES]));
    assert_eq!(rig.run(rig.put(0, 100_000)).unwrap_err(), ShardError::Denied);
    for stripe in 0..12 {
        rig.host.present(ticket(Rights::Write, stripe, 1));
        rig.submit(rig.put(stripe, 10), stripe);
        rig.turn();
    }
    (0..12).for_each(|_| drop(rig.next_completion().1.unwrap()));
}

#[test]
fn a_new_controller_gets_the_latest_ticket_of_the_newest_sixteen_grants() {
    let mut rig = Rig::without_ticket(HostOptions::default());
    (0..20).for_each(|stripe| rig.host.present(ticket(Rights::Write, stripe, 1)));
    rig.host.present(ticket(Rights::Write, 10, 2));
    rig.run(rig.put(4, 10)).unwrap();
    let held =
        rig.target.tickets[1].iter().map(|held| (held.stripes.start.0, held.expires_unix_ms));
    assert!(held.eq((4..20).filter(|&n| n != 10).map(|n| (n, 1)).chain([(10, 2)])));
}

#[test]
fn devices_are_found_by_identity_as_they_come_move_and_go() {
    let mut rig = Rig::new(true);
    rig.run(rig.put(1, 10)).unwrap();
    rig.target.devices = [(6, DEVICE)].into();
    rig.run(rig.put(2, 100_000)).unwrap();
    rig.to.device = DeviceId(99);
    assert_eq!(rig.run(rig.put(3, 10)).unwrap_err(), ShardError::DeviceFailed);
    rig.target.devices = [(7, DeviceId(99))].into();
    rig.run(rig.put(3, 10)).unwrap();
    rig.target.devices.clear();
    assert_eq!(rig.run(rig.put(4, 10)).unwrap_err(), ShardError::DeviceFailed);
    assert!(rig.target.shards.keys().eq(&[(5, shard(1)), (6, shard(2)), (7, shard(3))]));
}

#[test]
fn an_idle_host_wakes_only_to_send_keep_alive() {
    let mut rig = Rig::new(true);
    rig.run(rig.put(1, 10)).unwrap();
    for count in 1..=3 {
        rig.turn_until(|rig| rig.due == Some(rig.now + Duration::from_secs(10)));
        rig.now += Duration::from_secs(10);
        rig.turn_until(|rig| rig.target.keep_alive_count == count);
        // The answer, which starts the next interval, is read before the clock moves on.
        rig.run(rig.get(1, 0, 1)).unwrap();
    }
    assert_eq!(rig.controller_count(), 1);
}
