//! What each command means on a healthy device.

use sluicefs_proto::shard::MAX_SHARD_BYTES;

use super::*;

#[test]
fn any_range_of_any_size_of_shard_reads_back() {
    let (mut bench, mut random) = (Bench::of_mib(32), fastrand::Rng::with_seed(1));
    let sizes =
        [1, 4092, 4093, 4096, 4097, 8186, 12_282, 1 << 20, MAX_SHARD_BYTES - 2, MAX_SHARD_BYTES];
    for (key, size) in (0..).zip(sizes) {
        let bytes = data(size as u64, size);
        bench.put(key, 1, &bytes).unwrap();
        let ends = [0..size, 0..1, size - 1..size, size / 2..size];
        let others = (0..60).map(|_| {
            let start = random.usize(..size);
            start..random.usize(start + 1..=size.min(start + 20_000))
        });
        for range in ends.into_iter().chain(others) {
            let read = bench.get(key, range.start, range.len());
            assert!(read.as_deref() == Ok(&bytes[range.clone()]), "{range:?} of {size}");
        }
        for (offset, length) in [(0, 0), (size, 1), (1, size)] {
            assert_eq!(bench.get(key, offset, length), Err(ShardError::Invalid));
        }
    }
    assert_eq!(bench.get(99, 0, 1), Err(ShardError::NotFound));
}

#[test]
fn a_put_that_does_not_match_its_trailer_is_refused_and_stores_nothing() {
    let mut bench = Bench::new(tiny_geometry(), 1);
    for at in [0, 4999, 5007] {
        let (command, mut sent) = put_of(1, 1, &data(1, 5000));
        sent[at] ^= 1;
        assert_eq!(bench.call(command, &sent).err(), Some(ShardError::Corrupt));
    }
    assert_eq!(bench.store.usage().used_bytes, 0);
}

#[test]
fn a_wrong_trailer_is_refused_also_when_the_transport_vouches_for_the_bytes() {
    for flipped in [None, Some(0), Some(8191), Some(8999), Some(9000), Some(9007), Some(9011)] {
        let (command, mut sent) = put_of(1, 1, &data(1, 9000));
        flipped.into_iter().for_each(|at: usize| sent[at] ^= 1);
        let mut buffer = own_buffer(sent.len());
        buffer.copy_from_slice(&sent);
        let job = Job::new(0, command, Some(buffer), Some(crc32c(&sent)));
        assert_eq!(job.next_stop() == Stop::Store, flipped.is_none(), "{flipped:?}");
    }
}

#[test]
fn the_same_bytes_raise_the_generation_durably_and_a_delete_must_name_it() {
    let mut bench = Bench::new(tiny_geometry(), 1);
    [3, 5, 4].into_iter().for_each(|generation| bench.put(1, generation, b"same").unwrap());
    assert_eq!(bench.put(1, 9, b"else"), Err(ShardError::Conflict));
    assert_eq!(bench.put(1, 9, b"same and more"), Err(ShardError::Conflict));
    let mut bench = bench.after_power_cut();
    bench.delete(1, 4).unwrap();
    assert_eq!(bench.list(), [(1, 5, 4)]);
    assert_eq!((bench.delete(1, 5), bench.delete(1, 5)), (Ok(()), Ok(())));
    assert_eq!(bench.after_power_cut().list(), []);
}

#[test]
fn different_bytes_conflict_even_when_their_checksums_agree() {
    // Every block that ends in the CRC of the rest has the same CRC, as some databases' pages do.
    let [first, second] = [1, 2].map(|seed| {
        let body = data(seed, 4092);
        [&body[..], &crc32c(&body).to_le_bytes()].concat()
    });
    assert_eq!(crc32c(&first), crc32c(&second));
    let mut bench = Bench::new(tiny_geometry(), 1);
    bench.put(1, 1, &first).unwrap();
    assert_eq!(bench.put(1, 1, &second), Err(ShardError::Conflict));
    assert!(bench.get(1, 0, 4096) == Ok(first));
}

#[test]
fn of_concurrent_puts_of_one_id_those_with_the_winners_bytes_succeed() {
    for seed in 0..50 {
        let mut bench = Bench::new(tiny_geometry(), seed);
        for tag in 0..6 {
            let (command, sent) = put_of(1, tag, &data((tag % 2).into(), 9000));
            bench.store.submit(tag.into(), command, &sent);
        }
        let answers = bench.drain();
        assert_eq!(bench.store.usage().used_bytes, 3 * 4096);
        let mut bench = bench.after_power_cut();
        let winner = u32::from(bench.get(1, 0, 9000).unwrap() == data(1, 9000));
        for tag in 0..6 {
            let expected = (tag % 2 != winner).then_some(&ShardError::Conflict);
            assert_eq!(answers[&tag.into()].as_ref().err(), expected);
        }
        assert_eq!(bench.list(), [(1, 4 + winner, 9000)]);
    }
}

#[test]
fn a_second_delete_is_not_answered_before_the_first_is_durable() {
    let mut bench = Bench::new(tiny_geometry(), 1);
    bench.put(1, 1, b"bytes").unwrap();
    bench.device.cut_power_after(1);
    (0..2).for_each(|tag| bench.store.submit(tag, delete_of(1, 1), &[]));
    assert_eq!(bench.drain().values().filter(|answer| answer.is_err()).count(), 2);
}

#[test]
fn a_get_keeps_its_blocks_from_reuse_until_it_has_read_them() {
    let device = MemoryDevice::new(bytes_of(tiny_geometry()));
    let mut store = Store::format_with(&device, DeviceId(1), CLUSTER, tiny_geometry()).unwrap();
    let mut lane = Lane::new(&device).unwrap();
    let start = |(command, sent): (ShardCommand, Vec<u8>)| {
        let mut buffer = own_buffer(Job::buffer_bytes(&command));
        buffer[..sent.len()].copy_from_slice(&sent);
        Job::new(0, command, Some(buffer), None)
    };
    let mut finish = |store: &mut Store, job| {
        let (mut next, mut answer) = (Some(job), None);
        let moved = |lane: &mut Lane| match lane.poll(&mut ChecksumCache::new(0))? {
            crate::store::Finished::Job(job) => Some(job),
            crate::store::Finished::Block { .. } => panic!("no volume has I/O"),
        };
        while let Some(job) = next.take().or_else(|| moved(&mut lane)).or_else(|| store.poll()) {
            match Job::next_stop(&job) {
                Stop::Store => store.submit(job),
                Stop::Lane => lane.submit(job, &ChecksumCache::new(0)),
                Stop::Pool => drop(job),
                Stop::Submitter => answer = Some(job.into_result().unwrap()),
            }
        }
        answer.unwrap()
    };

    finish(&mut store, start(put_of(1, 1, b"first")));
    store.submit(start((get_of(1, 0, 5), Vec::new())));
    let slow_get = store.poll().unwrap();
    finish(&mut store, start((delete_of(1, 1), Vec::new())));
    finish(&mut store, start(put_of(2, 1, b"other")));
    assert_eq!(store.usage().used_bytes, 2 * 4096);
    assert_eq!(bytes_in(finish(&mut store, slow_get)), b"first");
    assert_eq!(store.usage().used_bytes, 4096);
}

#[test]
fn a_device_riddled_with_small_holes_still_takes_the_largest_shards() {
    let mut bench = Bench::of_mib(32);
    let blocks = bench.store.usage().capacity_bytes / 4096;
    for tag in 0..=blocks {
        let (command, sent) = put_of(tag.into(), 1, b"small");
        bench.store.submit(tag, command, &sent);
    }
    let answers = bench.drain();
    assert_eq!(answers.values().filter(|answer| answer.is_ok()).count() as u64, blocks);
    assert_eq!(bench.put(1 << 20, 1, b"more"), Err(ShardError::NoSpace));
    assert_eq!(bench.put(0, 2, b"small"), Ok(()));

    (0..blocks).step_by(2).for_each(|tag| bench.store.submit(tag, delete_of(tag.into(), 2), &[]));
    assert!(bench.drain().values().all(Result::is_ok));
    let large = blocks.div_ceil(2) / 1025;
    for seed in 0..large {
        bench.put(u128::from(seed + 1) << 64, 1, &data(seed, MAX_SHARD_BYTES)).unwrap();
    }
    let usage = bench.store.usage();
    assert!(large >= 3 && usage.capacity_bytes - usage.used_bytes < 1025 * 4096);

    let mut bench = bench.after_power_cut();
    assert_eq!(bench.store.usage(), crate::DeviceUsage { traffic: Default::default(), ..usage });
    assert!(
        bench.get(1 << 64, 5000, 3 << 20).unwrap() == data(0, MAX_SHARD_BYTES)[5000..][..3 << 20]
    );
    let listed = bench.list();
    assert!(listed.len() as u64 == usage.shards && listed.is_sorted());
}

#[test]
fn a_full_index_refuses_puts_and_survives_endless_churn() {
    let mut bench = Bench::new(tiny_geometry(), 1);
    (0..64).for_each(|key| bench.put(key, 1, b"x").unwrap());
    assert_eq!(bench.put(64, 1, b"x"), Err(ShardError::NoSpace));
    // New keys always lie ahead of a checkpoint's cursor, which is its longest case.
    for key in (0..3000).step_by(3) {
        for (tag, key) in (0..3).zip(key..) {
            bench.store.submit(tag, delete_of(key, 1), &[]);
            let (command, sent) = put_of(key + 64, 1, b"x");
            bench.store.submit(tag + 3, command, &sent);
        }
        let answers = std::iter::repeat_with(|| bench.store.poll()).take(MAX_POLLS).flatten();
        assert_eq!(answers.take(6).filter(|(_, answer)| answer.is_ok()).count(), 6);
    }
    assert!(bench.after_power_cut().list().iter().map(|entry| entry.0).eq(3000..3064));
}

#[test]
fn a_checkpoint_of_a_large_index_is_spread_over_many_polls() {
    let geometry = Geometry::new(3000, 2000, 6, 120);
    let mut bench = Bench::format(MemoryDevice::new(bytes_of(geometry)), geometry, 1);
    (0..2000).for_each(|key| bench.put(key, 1, b"x").unwrap());
    let (checkpointed, mut most_changes) = (bench.superblock().replay_from, 0);
    for generation in 2..200 {
        let (command, sent) = put_of(0, generation, b"x");
        bench.store.submit(0, command, &sent);
        while !bench.store.is_idle() {
            let before = bench.device.changes();
            bench.store.poll();
            most_changes = most_changes.max(bench.device.changes() - before);
        }
    }
    assert!(bench.superblock().replay_from > checkpointed && most_changes <= 6, "{most_changes}");
}

#[test]
fn one_flush_covers_many_puts() {
    let mut bench = Bench::of_mib(16);
    let before = bench.device.changes();
    for tag in 0..200 {
        let (command, sent) = put_of(tag.into(), 1, b"bytes");
        bench.store.submit(tag, command, &sent);
    }
    assert_eq!(bench.drain().len(), 200);
    let commits = (bench.device.changes() - before - 200) / 2;
    assert!(commits < 40, "{commits} commits");
}
