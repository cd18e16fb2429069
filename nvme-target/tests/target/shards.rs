//! Shard commands from a host, on every back end and arrangement of reactors.

use sluicefs_fabric::ShardOp;
use sluicefs_proto::id::Generation;
use sluicefs_proto::shard::{MAX_LIST_ENTRIES, MAX_SHARD_BYTES, ShardError};
use sluicefs_proto::ticket::Rights;
use sluicefs_target::device::IoKind;
use sluicefs_target::{Drive, FileIo, MemoryDevice, Poll, Target, TargetConfig};

use crate::rig::*;

const SIZES: [usize; 8] =
    [1, 4096, 4097, 32 << 10, (32 << 10) + 1, 700_001, 1 << 20, MAX_SHARD_BYTES];

/// Three hosts at once put, read and delete shards of every size on every device.
fn exercise(target: &Target) {
    let devices = target.usage().len();
    std::thread::scope(|scope| {
        for host in 0..3_u64 {
            scope.spawn(move || {
                let mut client = Client::stranger(host != 0);
                client.host.present(key().sign(&ticket(Rights::Node)));
                let shards: Vec<_> = (0..devices)
                    .flat_map(|device| SIZES.map(|size| (address(target, device), size)))
                    .zip(100 * host..)
                    .map(|((to, size), stripe)| (to, shard(stripe), data(stripe, size)))
                    .collect();
                let puts = || shards.iter().map(|(to, id, data)| (*to, put(*id, data)));
                client.run(puts().chain(puts())).into_iter().for_each(|done| drop(done.unwrap()));
                for part in [|n| 0..n, |n| n / 3..n - n / 5, |n| n / 8192 * 4096..n - n / 9] {
                    let range: fn(usize) -> std::ops::Range<usize> = part;
                    let gets = shards.iter().map(|(to, id, data)| {
                        (*to, get(*id, range(data.len()).start, range(data.len()).len()))
                    });
                    for (answer, (_, id, data)) in client.run(gets).into_iter().zip(&shards) {
                        assert!(bytes_of(answer).unwrap() == data[range(data.len())], "{id}");
                    }
                }
                let deletes = client.run(shards.iter().map(|(to, id, _)| (*to, delete(*id))));
                assert!(deletes.iter().all(Result::is_ok));
                let (to, id, _) = shards[0];
                assert_eq!(client.error(to, get(id, 0, 1)), Some(ShardError::NotFound));
            });
        }
    });
    wait_until("all space is free", || {
        target
            .usage()
            .iter()
            .all(|usage| (usage.shards, usage.used_bytes, usage.failed) == (0, 0, false))
    });
}

#[test]
fn shards_round_trip_on_memory_with_one_or_several_reactors_and_devices() {
    for (reactors, devices, poll) in [
        (1, 1, Poll::Adaptive),
        (1, 2, Poll::Always),
        (3, 1, Poll::Adaptive),
        (2, 3, Poll::Adaptive),
    ] {
        let drives = (0..devices).map(|_| memory_drive(64)).collect();
        exercise(&Target::start(TargetConfig { reactors, poll, ..config() }, drives).unwrap());
    }
}

#[test]
fn shards_round_trip_on_files_through_io_uring_and_both_fallbacks() {
    for (reactors, ios) in [
        (1, &[FileIo::Uring][..]),
        (1, &[FileIo::Threads]),
        (2, &[FileIo::Uring, FileIo::Threads, FileIo::BufferedThreads]),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let drives = ios.iter().map(|&io| {
            let path = folder.path().join(format!("{io:?}"));
            drop(file_drive(&path, 64));
            Drive::open_with(&path, CLUSTER, io).unwrap()
        });
        exercise(&Target::start(TargetConfig { reactors, ..config() }, drives.collect()).unwrap());
    }
}

#[test]
fn a_restarted_target_serves_the_same_shards_on_the_same_port() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("device");
    let target = Target::start(config(), vec![file_drive(&path, 16 << 10)]).unwrap();
    let (to, mut client) = (address(&target, 0), Client::node());
    (1..4).for_each(|stripe| client.check_round_trip(to, stripe, 1 << 20));
    client.call(to, delete(shard(2))).unwrap();
    let mut usage = target.usage();
    let traffic = std::mem::take(&mut usage[0].traffic);
    assert_eq!((traffic.gets, traffic.read_bytes, traffic.written_bytes), (3, 3 << 20, 3 << 20));
    drop(target);

    let drives = vec![Drive::open(&path, CLUSTER).unwrap()];
    let target = Target::start(TargetConfig { listen: to.target, ..config() }, drives).unwrap();
    assert_eq!(target.usage(), usage);
    assert!(bytes_of(client.call(to, get(shard(3), 0, 1 << 20))).unwrap() == data(3, 1 << 20));
    assert_eq!(client.error(to, get(shard(2), 0, 1)), Some(ShardError::NotFound));
    let allocated_bytes = std::os::unix::fs::MetadataExt::blocks(&path.metadata().unwrap()) * 512;
    // The journal has its room from the start, so that a full disk can't stop a delete.
    let journal_bytes = path.metadata().unwrap().len() - usage[0].capacity_bytes;
    assert!(allocated_bytes < journal_bytes + (16 << 20), "the file is no longer sparse");
}

#[test]
fn what_a_host_was_told_is_stored_survives_a_power_cut_in_mid_stream() {
    for seed in 0..10 {
        let device = MemoryDevice::with_write_cache(32 << 20, seed);
        let drive = Drive::format_device(device.clone(), Default::default(), CLUSTER).unwrap();
        let target = Target::start(TargetConfig { reactors: 2, ..config() }, vec![drive]).unwrap();
        let (to, mut client) = (address(&target, 0), Client::node());
        client.check_round_trip(to, 0, 100_000);
        device.cut_power_after(5 + 5 * seed);
        let answers =
            client.run((0..60).map(|stripe| (to, put(shard(stripe), &data(stripe, 100_000)))));
        assert!(target.usage()[0].failed && answers.iter().any(Result::is_err));
        drop(target);

        device.power_cycle();
        let target =
            Target::start(config(), vec![Drive::open_device(device, CLUSTER).unwrap()]).unwrap();
        for (stripe, answer) in (0..).zip(answers) {
            match bytes_of(client.call(address(&target, 0), get(shard(stripe), 0, 100_000))) {
                Ok(read) => assert!(read == data(stripe, 100_000)),
                Err(error) => {
                    assert!(error == ShardError::NotFound && answer.is_err() && stripe > 0)
                }
            }
        }
    }
}

#[test]
fn each_refusal_reaches_the_host_and_a_failed_device_spares_the_others() {
    let device = MemoryDevice::new(16 << 20);
    let drive = Drive::format_device(device.clone(), Default::default(), CLUSTER).unwrap();
    let target = Target::start(config(), vec![drive, memory_drive(16)]).unwrap();
    let (to, mut client) = (address(&target, 0), Client::node());
    let largest = data(1, MAX_SHARD_BYTES);
    let answers = client.run((0..4).map(|stripe| (to, put(shard(stripe), &largest))));
    let errors: Vec<_> = answers.into_iter().map(Result::err).collect();
    assert_eq!(errors, [None, None, None, Some(ShardError::NoSpace)]);
    assert_eq!(client.error(to, put(shard(0), b"other")), Some(ShardError::Conflict));
    client.check_round_trip(to, 9, 10);
    assert_eq!(client.error(to, get(shard(9), 5, 6)), Some(ShardError::Invalid));

    device.flip_byte(4 << 20);
    assert_eq!(client.error(to, get(shard(0), 0, MAX_SHARD_BYTES)), Some(ShardError::Corrupt));
    device.fail(IoKind::Flush, Some(std::io::ErrorKind::Other));
    assert_eq!(client.error(to, put(shard(10), b"lost")), Some(ShardError::DeviceFailed));
    assert_eq!(target.usage().iter().map(|usage| usage.failed).collect::<Vec<_>>(), [true, false]);
    client.check_round_trip(address(&target, 1), 10, 10);
}

#[test]
fn listing_pages_in_key_order_with_generations() {
    let target =
        Target::start(TargetConfig { reactors: 2, ..config() }, vec![memory_drive(32)]).unwrap();
    let (to, mut client, payload) = (address(&target, 0), Client::node(), payload(b"bytes"));
    let puts = (0..1500_u32).rev().map(|n| {
        (
            to,
            ShardOp::Put {
                shard: shard(n.into()),
                generation: Generation(n),
                payload: payload.clone(),
            },
        )
    });
    assert!(client.run(puts).iter().all(Result::is_ok));
    let mut entries = client.list(to, shard(0));
    assert_eq!(entries.len(), MAX_LIST_ENTRIES);
    entries.extend(client.list(to, shard(MAX_LIST_ENTRIES as u64)));
    let listed = entries.iter().map(|entry| (entry.id, entry.generation.0, entry.data_bytes));
    assert!(listed.eq((0..1500).map(|n| (shard(n.into()), n, 5))));
    assert_eq!(client.list(to, shard(1500)), []);
}

#[test]
fn gets_that_race_deletes_and_reuse_give_the_right_bytes_or_not_found() {
    let folder = tempfile::tempdir().unwrap();
    let drives = vec![file_drive(&folder.path().join("device"), 16)];
    let target = Target::start(TargetConfig { reactors: 2, ..config() }, drives).unwrap();
    let (to, size) = (address(&target, 0), 300_000);
    let shards: Vec<_> = (0..4).map(|stripe| data(stripe, size)).collect();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut client = Client::node();
            for (stripe, data) in (0..).zip(&shards).cycle().take(100) {
                let both = [(to, put(shard(stripe), data)), (to, delete(shard((stripe + 3) % 4)))];
                assert!(client.run(both).iter().all(Result::is_ok));
            }
        });
        let mut client = Client::node();
        while !writer.is_finished() {
            let answers = client.run((0..16).map(|n| (to, get(shard(n % 4), 0, size))));
            for (answer, data) in answers.into_iter().zip(shards.iter().cycle()) {
                match bytes_of(answer) {
                    Ok(read) => assert!(read == *data),
                    Err(error) => assert_eq!(error, ShardError::NotFound),
                }
            }
        }
    });
}
