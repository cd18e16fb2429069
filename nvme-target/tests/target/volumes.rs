//! Volumes, through a host on loopback.

use std::io::ErrorKind;
use std::time::Duration;

use sluicefs_fabric::{BlockError, BlockHost, BufferPool, HostOptions, Objects, Transfer};
use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::{Access, Backing, Volume};
use sluicefs_proto::nvme::{BlockCommand, BlockRange, Blocks, Nqn, Status};
use sluicefs_proto::shard::{ShardError, ShardId};
use sluicefs_proto::volume::MAX_ALLOWED_HOSTS;
use sluicefs_target::device::IoKind;
use sluicefs_target::{Drive, MemoryDevice, Target, TargetConfig};
use zerocopy::IntoBytes;

use crate::gate::Gate;
use crate::rig::{
    CLUSTER, Client, DEADLINE, address, config, data, delete, file_drive, memory_drive, put, shard,
    wait_until,
};

const MIB: usize = 1 << 20;
const BLOCK: usize = 4096;
const HOST: &str = "nqn.2026-01.org.example:allowed";

pub fn volume(id: u64, mib: u64) -> Volume {
    let access = Some(Access { hosts: vec![HOST.into()], ..Access::default() });
    Volume { id, name: format!("v{id}"), size_bytes: mib << 20, access, ..Volume::default() }
}

fn options(host: &str) -> HostOptions {
    let (connect_timeout, stall_timeout) = (DEADLINE, DEADLINE);
    HostOptions { host_nqn: Nqn::new(host), connect_timeout, stall_timeout, ..Default::default() }
}

fn connect(target: &Target, volume: &Volume) -> Result<BlockHost, BlockError> {
    BlockHost::connect(target.local_addr(), &volume.nqn(), 1, options(HOST))
}

pub fn make(target: &Target, volume: &Volume) -> BlockHost {
    target.put_volume(target.usage()[0].id, volume).unwrap();
    connect(target, volume).unwrap()
}

fn contents(host: &mut BlockHost) -> Vec<u8> {
    let mut bytes = vec![1; usize::try_from(host.blocks()).unwrap() * BLOCK];
    host.read(0, &mut bytes).unwrap();
    bytes
}

fn carrying(bytes: &[u8]) -> Transfer {
    let mut buffer = BufferPool::new(0).take(bytes.len());
    buffer.copy_from_slice(bytes);
    Transfer::Write(buffer.into())
}

fn status(result: Result<Transfer, BlockError>) -> Status {
    match result {
        Ok(_) => Status::SUCCESS,
        Err(BlockError::Command(status)) => status,
        Err(error) => panic!("{error}"),
    }
}

fn serve(device: &MemoryDevice, is_new: bool) -> Target {
    let drive = match is_new {
        true => Drive::format_device(device.clone(), DeviceId(1), CLUSTER),
        false => Drive::open_device(device.clone(), CLUSTER),
    };
    Target::start(config(), vec![drive.unwrap()]).unwrap()
}

#[test]
fn random_commands_match_a_model_on_a_fragmented_file_and_after_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("device");
    let two = TargetConfig { reactors: 2, ..config() };
    let target = Target::start(two, vec![file_drive(&path, 32)]).unwrap();
    // Every other shard goes, so the volume lies in their gaps, on blocks that held data.
    let (mut client, to) = (Client::node(), address(&target, 0));
    let puts = client.run((0..60).map(|stripe| (to, put(shard(stripe), &data(stripe, 500_000)))));
    let stored = puts.iter().filter(|answer| answer.is_ok()).count() as u64;
    client.run((0..stored).step_by(2).map(|stripe| (to, delete(shard(stripe)))));
    let kept = client.list(to, ShardId::default());

    let (mut host, mut model) = (make(&target, &volume(1, 9)), vec![0; 9 * MIB]);
    assert!(contents(&mut host) == model);
    let mut rng = fastrand::Rng::with_seed(1);
    for step in 0..200 {
        let longest = rng.choice([1, 9, 256]).unwrap();
        let count = rng.usize(1..=longest);
        let first = rng.usize(..=model.len() / BLOCK - count);
        let blocks = Blocks { first: first as u64, count: count.try_into().unwrap() };
        let (place, durable) = (&mut model[first * BLOCK..][..count * BLOCK], rng.bool());
        let (command, transfer) = match rng.u8(..6) {
            0 => (BlockCommand::WriteZeroes { blocks, durable, deallocate: true }, Transfer::None),
            1 => (
                BlockCommand::Manage { ranges: 1, deallocate: true },
                carrying(BlockRange::from(blocks).as_bytes()),
            ),
            2 => (
                BlockCommand::Read { blocks, durable },
                Transfer::Read(BufferPool::new(0).take(place.len())),
            ),
            _ => (BlockCommand::Write { blocks, durable }, carrying(&data(step, place.len()))),
        };
        match (command, host.call(command, transfer).unwrap()) {
            (BlockCommand::Write { .. }, _) => place.copy_from_slice(&data(step, place.len())),
            (_, Transfer::Read(buffer)) => assert!(*buffer == *place, "step {step}"),
            _ => place.fill(0),
        }
    }
    host.flush().unwrap();
    drop(target);

    let target = Target::start(config(), vec![Drive::open(&path, CLUSTER).unwrap()]).unwrap();
    assert_eq!(target.volumes()[0].volume, volume(1, 9));
    assert!(contents(&mut connect(&target, &volume(1, 9)).unwrap()) == model);
    let (mut client, to) = (Client::node(), address(&target, 0));
    assert_eq!(client.list(to, ShardId::default()), kept);
    kept.iter().for_each(|entry| client.check_round_trip(to, entry.id.stripe.0, 500_000));
}

#[test]
fn a_new_volume_holds_nothing_of_the_last_even_on_a_device_that_cannot_deallocate() {
    let device = MemoryDevice::new(32 * MIB);
    device.fail(IoKind::Zero, Some(ErrorKind::Unsupported));
    let target = serve(&device, true);
    let mut old = make(&target, &volume(1, 20));
    old.write(0, &data(1, 20 * MIB)).unwrap();
    let blocks = Blocks { first: 1, count: 700 };
    old.call(
        BlockCommand::WriteZeroes { blocks, durable: false, deallocate: false },
        Transfer::None,
    )
    .unwrap();
    assert!(contents(&mut old)[BLOCK..701 * BLOCK].iter().all(|&byte| byte == 0));

    let too_large = target.put_volume(DeviceId(1), &volume(2, 20)).unwrap_err();
    assert_eq!(too_large.to_string(), "volume v2: the device is full");
    target.delete_volume(1).unwrap();
    assert_eq!((target.usage()[0].used_bytes, target.volumes()), (0, vec![]));
    assert!(matches!(old.write(0, &[1; BLOCK]), Err(BlockError::Connection(_))));
    assert!(contents(&mut make(&target, &volume(2, 20))) == vec![0; 20 * MIB]);
}

#[test]
fn a_power_cut_at_any_step_leaves_a_whole_volume_of_zeros_or_all_its_space() {
    for cut in 0.. {
        let device = MemoryDevice::with_write_cache(16 * MIB, cut);
        let target = serve(&device, true);
        let mut old = make(&target, &volume(1, 9));
        old.write(0, &[7; MIB].repeat(9)).and_then(|()| old.flush()).unwrap();
        drop(old);
        device.cut_power_after(cut);
        let deleted = target.delete_volume(1).is_ok();
        let made = deleted && target.put_volume(DeviceId(1), &volume(2, 9)).is_ok();
        drop(target);
        device.power_cycle();

        let target = serve(&device, false);
        match &target.volumes()[..] {
            [] => assert!(!made && target.usage()[0].used_bytes == 0, "cut {cut}"),
            [only] => {
                let expected = if only.volume.id == 1 { 7 } else { 0 };
                let found = contents(&mut connect(&target, &only.volume).unwrap());
                assert!(
                    found == vec![expected; 9 * MIB] && !(deleted && expected == 7),
                    "cut {cut}"
                );
            }
            _ => panic!("cut {cut} left both volumes"),
        }
        if made {
            return assert!(cut > 8, "hardly any step was cut");
        }
    }
}

#[test]
fn flushed_and_forced_writes_survive_a_power_cut_that_loses_others() {
    let mut lost_any = false;
    for seed in 0..12 {
        let device = MemoryDevice::with_write_cache(16 * MIB, seed);
        let target = serve(&device, true);
        let mut host = make(&target, &volume(1, 1));
        let (blocks, durable) = (Blocks { first: 0, count: 1 }, seed % 2 == 0);
        host.call(BlockCommand::Write { blocks, durable }, carrying(&[1; BLOCK])).unwrap();
        if !durable {
            host.flush().unwrap();
        }
        host.write(1, &[2; BLOCK]).unwrap();
        device.power_cycle();
        assert!(host.flush().is_err() && target.usage()[0].failed);
        let read = host.read(0, &mut [0; BLOCK]);
        assert!(matches!(read, Err(BlockError::Command(Status::INTERNAL_ERROR))), "{read:?}");
        drop(target);

        let target = serve(&device, false);
        let found = contents(&mut connect(&target, &volume(1, 1)).unwrap());
        assert!(found[..BLOCK] == [1; BLOCK], "seed {seed}");
        lost_any |= found[BLOCK..2 * BLOCK] != [2; BLOCK];
    }
    assert!(lost_any);
}

#[test]
fn a_write_that_was_given_up_never_lands_on_a_later_one_from_any_path() {
    let (drive, gate) = Gate::on_a_drive(16 * MIB);
    let target = Target::start(config(), vec![drive]).unwrap();
    let mut second_path = make(&target, &volume(1, 1));
    let hasty = HostOptions { stall_timeout: Duration::from_secs(3), ..options(HOST) };
    let mut old = BlockHost::connect(target.local_addr(), &volume(1, 1).nqn(), 1, hasty).unwrap();

    let shut = gate.hold_writes();
    assert!(matches!(old.write(0, &[1; 2 * BLOCK]), Err(BlockError::Connection(_))));
    assert!(matches!(old.flush(), Err(BlockError::Connection(_))));
    let mut reconnected = connect(&target, &volume(1, 1)).unwrap();
    let held_before = gate.held_count();
    let mut hosts = [&mut second_path, &mut reconnected];
    for (first, host) in (0..).zip(&mut hosts) {
        let write = BlockCommand::Write { blocks: Blocks { first, count: 1 }, durable: false };
        host.submit(write, carrying(&[2; BLOCK]), ());
        // The read follows the write on its queue, so the target has had both by then.
        host.read(9, &mut [0; BLOCK]).unwrap();
    }
    assert_eq!(gate.held_count(), held_before);
    drop(shut);
    for host in hosts {
        let answer = std::iter::repeat_with(|| host.poll(true).unwrap()).flatten().next();
        assert_eq!(answer.unwrap().completion.status, Status::SUCCESS);
    }
    assert!(contents(&mut second_path)[..2 * BLOCK] == [2; 2 * BLOCK]);
}

#[test]
fn a_volume_can_fill_its_device_and_still_have_its_hosts_changed() {
    let naming = |hosts: usize, letter: &str| {
        let name = |host| format!("nqn.{host:03}{}", letter.repeat(Nqn::MAX_BYTES - 7));
        Some(Access { hosts: (0..hosts).map(name).collect(), ..Access::default() })
    };
    for hosts in [1, MAX_ALLOWED_HOSTS] {
        let device = MemoryDevice::new(16 * MIB);
        let target = serve(&device, true);
        let size_bytes = target.usage()[0].capacity_bytes;
        let whole = |access| Volume { size_bytes, access, ..volume(1, 0) };
        for letter in ["a", "b", "c"] {
            target.put_volume(DeviceId(1), &whole(naming(hosts, letter))).unwrap();
            assert_eq!(target.usage()[0].used_bytes, size_bytes);
        }
        let error = Client::node().error(address(&target, 0), put(shard(1), b"x"));
        assert_eq!(error, Some(ShardError::NoSpace));
        target.put_volume(DeviceId(1), &whole(naming(0, ""))).unwrap();
        // Lists that grew would use up the room in which others are changed.
        assert!(target.put_volume(DeviceId(1), &whole(naming(100, "d"))).is_err());
        drop(target);
        assert_eq!(serve(&device, false).volumes()[0].volume, whole(naming(0, "")));
    }
}

#[test]
fn one_deallocation_does_a_bounded_amount_of_work() {
    let folder = tempfile::tempdir().unwrap();
    let target = Target::start(config(), vec![file_drive(&folder.path().join("device"), 1200)]);
    let target = target.unwrap();
    let (mut host, limit) = (make(&target, &volume(1, 1100)), 1 << 18);
    host.write(limit - 1, &[7; 2 * BLOCK]).unwrap();
    let ranges = [Blocks { first: 0, count: 9 }, Blocks { first: 9, count: 280_000 }];
    let discard = BlockCommand::Manage { ranges: 2, deallocate: true };
    host.call(discard, carrying(ranges.map(BlockRange::from).as_bytes())).unwrap();
    let mut found = [1; 2 * BLOCK];
    host.read(limit - 1, &mut found).unwrap();
    assert!(found[..BLOCK] == [0; BLOCK] && found[BLOCK..] == [7; BLOCK]);
}

#[test]
fn bad_commands_and_bad_media_get_their_status_and_the_queue_goes_on() {
    let device = MemoryDevice::new(16 * MIB);
    let target = serve(&device, true);
    let mut host = make(&target, &volume(1, 4));
    let read =
        |first, count| BlockCommand::Read { blocks: Blocks { first, count }, durable: false };
    let write =
        |first, count| BlockCommand::Write { blocks: Blocks { first, count }, durable: false };
    let into = |bytes| Transfer::Read(BufferPool::new(0).take(bytes));
    let discard = |ranges| BlockCommand::Manage { ranges, deallocate: true };
    let past = BlockRange::from(Blocks { first: 1023, count: 2 });
    let nothing = BlockRange::from(Blocks { first: 5, count: 0 });
    for (command, transfer, expected) in [
        (read(1023, 2), into(2 * BLOCK), Status::LBA_OUT_OF_RANGE),
        (write(u64::MAX, 2), carrying(&[0; 2 * BLOCK]), Status::LBA_OUT_OF_RANGE),
        (discard(1), carrying(past.as_bytes()), Status::LBA_OUT_OF_RANGE),
        (read(0, 2), into(BLOCK), Status::SGL_LENGTH_INVALID),
        (read(0, 1), Transfer::None, Status::SGL_LENGTH_INVALID),
        (write(0, 1), carrying(&[0; 100_000]), Status::SGL_LENGTH_INVALID),
        (discard(2), carrying(nothing.as_bytes()), Status::SGL_LENGTH_INVALID),
        (read(0, 257), into(257 * BLOCK), Status::INVALID_FIELD),
        (discard(1), carrying(nothing.as_bytes()), Status::SUCCESS),
    ] {
        assert_eq!(status(host.call(command, transfer)), expected, "{command:?}");
    }
    device.fail(IoKind::Read, Some(ErrorKind::Other));
    device.fail(IoKind::Write, Some(ErrorKind::StorageFull));
    assert_eq!(status(host.call(read(0, 1), into(BLOCK))), Status::UNRECOVERED_READ_ERROR);
    assert_eq!(status(host.call(write(0, 1), carrying(&[0; BLOCK]))), Status::CAPACITY_EXCEEDED);
    device.fail(IoKind::Read, None);
    assert!(contents(&mut host) == vec![0; 4 * MIB]);
}

#[test]
fn only_allowed_hosts_get_in_and_one_that_is_shut_out_is_dropped() {
    let target = Target::start(config(), vec![memory_drive(16)]).unwrap();
    let (mut host, nqn) = (make(&target, &volume(1, 1)), volume(1, 1).nqn());
    host.write(0, &[9; BLOCK]).unwrap();
    let other = "nqn.2026-01.org.example:other";
    let as_other = || BlockHost::<()>::connect(target.local_addr(), &nqn, 1, options(other));
    assert!(as_other().err().unwrap().to_string().contains("invalid host"));

    let access = Some(Access { hosts: vec![other.into()], ..Access::default() });
    target.put_volume(target.usage()[0].id, &Volume { access, ..volume(1, 1) }).unwrap();
    wait_until("the first host is dropped", || host.flush().is_err());
    assert!(contents(&mut as_other().unwrap())[..BLOCK] == [9; BLOCK]);

    let host_secret = Some("DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:".into());
    let access = Some(Access { any_host: true, host_secret, ..Access::default() });
    target.put_volume(target.usage()[0].id, &Volume { access, ..volume(1, 1) }).unwrap();
    assert!(as_other().err().unwrap().to_string().contains("authentication required"));
    for changed in [volume(1, 2), Volume { id: 2, ..volume(1, 1) }] {
        assert!(target.put_volume(target.usage()[0].id, &changed).is_err());
    }
}

#[test]
fn volumes_that_are_not_stored_show_no_old_bytes_and_end_with_the_target() {
    let device = MemoryDevice::new(16 * MIB);
    let target = serve(&device, true);
    for (backing, expected) in [(Backing::Scratch, 5), (Backing::Nothing, 0)] {
        let mut host =
            make(&target, &Volume { backing: backing.into(), ..volume(backing as u64, 2) });
        host.write(0, &[5; MIB].repeat(2)).unwrap();
        assert!(contents(&mut host) == vec![expected; 2 * MIB]);
    }
    assert_eq!(target.usage()[0].used_bytes, 2 << 20);
    drop(target);
    let target = serve(&device, false);
    assert_eq!((target.usage()[0].used_bytes, target.volumes()), (0, vec![]));
}

#[test]
fn no_ticket_reaches_a_volumes_label_or_blocks() {
    let target = Target::start(config(), vec![memory_drive(16)]).unwrap();
    make(&target, &volume(0, 1));
    let mut objects =
        Objects::new(address(&target, 0), b"the cluster's secret", options(HOST)).unwrap();
    objects.put(ShardId::RESERVED_KEYS - 1, b"last").unwrap();
    assert_eq!(objects.list(0).unwrap(), [(ShardId::RESERVED_KEYS - 1, 4)]);
    assert_eq!(objects.list(ShardId::RESERVED_KEYS).unwrap(), []);
    let label = ShardId::RESERVED_KEYS | 1 << 94;
    assert_eq!(objects.get(label, 0..1), Err(ShardError::Invalid));
    assert_eq!(
        [objects.delete(label), objects.put(label + 9, b"x")],
        [Err(ShardError::Invalid); 2]
    );
}
