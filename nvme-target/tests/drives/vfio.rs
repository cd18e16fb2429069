//! The userspace driver on the bound `DRIVES`, and on a `SLOW_DRIVE` whose writes never end.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use sluicefs_fabric::BufferPool;
use sluicefs_target::device::vfio::{COMMAND_TIMEOUT, PciAddress, VfioDevice};
use sluicefs_target::device::{BLOCK_BYTES, Device, Io, IoKind, Span};
use sluicefs_target::{Drive, Error, FormatOptions};

use crate::counting::ALLOCATIONS;
use crate::rig::*;

fn drives() -> Vec<PciAddress> {
    named("DRIVES").iter().map(|text| text.parse().unwrap()).collect()
}

fn open(address: PciAddress) -> VfioDevice {
    VfioDevice::open(address, COMMAND_TIMEOUT).unwrap()
}

fn resets(device: &VfioDevice) -> u32 {
    device.monitor().unwrap().report().resets
}

/// Has the kernel reset the function, so that the drive forgets its queues as if it had crashed.
fn crash(address: PciAddress) {
    fs::write(format!("/sys/bus/pci/devices/{address}/reset"), "1").unwrap();
}

fn number_in(path: &str, label: &str) -> u64 {
    let text = fs::read_to_string(path).unwrap();
    let rest = text.lines().find_map(|line| line.strip_prefix(label)).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

fn pinned_kib() -> u64 {
    number_in("/proc/self/status", "VmLck:")
}

#[test]
fn every_operation_works_on_every_kind_of_drive() {
    for device in drives().into_iter().map(open) {
        assert_eq!(device.blocks(), (1 << 30) / BLOCK_BYTES as u64);
        check_everything(&device);
        assert_eq!(resets(&device), 0);
    }
}

#[test]
fn a_buffer_is_mapped_once_for_all_drives_until_its_pool_frees_it_and_io_allocates_nothing() {
    let devices: Vec<_> = drives().into_iter().map(open).collect();
    let mut queues: Vec<_> = devices.iter().map(|device| device.queue().unwrap()).collect();
    let (before, pool) = (pinned_kib(), BufferPool::new(1 << 20));
    let mut round = || {
        for (queue, kind) in queues.iter_mut().zip([IoKind::Write, IoKind::Read].iter().cycle()) {
            transfer(&mut **queue, *kind, 0, pool.take(16 * BLOCK_BYTES));
            attempt(&mut **queue, Io::flush(0)).unwrap();
        }
    };
    round();
    let allocations = ALLOCATIONS.get();
    (0..20).for_each(|_| round());
    assert_eq!(ALLOCATIONS.get(), allocations);
    assert_eq!(pinned_kib() - before, BufferPool::capacity_for(16 * BLOCK_BYTES) as u64 >> 10);
    drop(pool);
    assert_eq!(pinned_kib(), before);
}

#[test]
fn a_pool_outlives_its_drives_and_serves_the_next_ones() {
    let pool = BufferPool::new(1 << 20);
    for seed in 0..2 {
        let mut queue = open(drives()[0]).queue().unwrap();
        let written = transfer(&mut *queue, IoKind::Write, 0, noise(&pool, 3, seed));
        assert!(*read(&mut *queue, 0, 3) == *written);
    }
    assert_eq!(pinned_kib(), 0);
}

#[test]
fn queues_take_huge_pages_while_there_are_any_and_run_out_only_when_the_drive_does() {
    let free_pages = || number_in("/proc/meminfo", "HugePages_Free:");
    fs::write("/proc/sys/vm/nr_hugepages", "2").unwrap();
    assert_eq!(free_pages(), 2);
    let device = open(drives()[0]);
    let mut queues: Vec<_> = (0..64).map(|_| device.queue().unwrap()).collect();
    assert!(device.queue().is_err_and(|error| error.to_string().contains("64 queue pairs")));
    assert_eq!(free_pages(), 0);

    // This one is dropped with commands under way.
    let (mut busy, pool) = (queues.swap_remove(5), BufferPool::new(0));
    (0..50).for_each(|at| busy.submit(whole(IoKind::Read, at, pool.take(8 * BLOCK_BYTES))));
    busy.poll();
    drop(busy);
    queues.push(device.queue().unwrap());
    let written = write(&mut *queues[0], 0, 3, 4);
    assert!(queues.iter_mut().all(|queue| *read(&mut **queue, 0, 3) == *written));
    assert_eq!(resets(&device), 0);
    drop((queues, device));
    assert_eq!(free_pages(), 2);
    fs::write("/proc/sys/vm/nr_hugepages", "0").unwrap();
}

#[test]
fn a_crashed_drive_is_reset_and_every_queue_sends_its_commands_again() {
    let address = drives()[1];
    let device = open(address);
    let mut queues = [device.queue().unwrap(), device.queue().unwrap()];
    let old = write(&mut *queues[0], 0, 40, 1);
    attempt(&mut *queues[1], Io::flush(0)).unwrap();
    crash(address);
    let [reader, writer] = &mut queues;
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(*read(&mut **reader, 0, 40) == *old));
        let new = write(&mut **writer, 40, 300, 2);
        attempt(&mut **writer, Io::flush(0)).unwrap();
        assert!(*read(&mut **writer, 40, 300) == *new);
    });
    assert!(resets(&device) > 0);
}

#[test]
fn no_flush_or_read_vouches_for_a_write_that_a_reset_may_have_lost() {
    let address = drives()[0];
    let device = open(address);
    let (mut writer, mut flusher) = (device.queue().unwrap(), device.queue().unwrap());
    write(&mut *writer, 0, 1, 1);
    crash(address);
    for _ in 0..2 {
        let refusal = attempt(&mut *flusher, Io::flush(0)).unwrap_err();
        assert!(refusal.to_string().contains("may have lost"), "{refusal}");
        let (block, buffer) =
            (Span { device_block: 0, buffer_block: 0, blocks: 1 }, BufferPool::new(0).take(4096));
        let read = Io::transfer(0, IoKind::Read, buffer, [block].into_iter().collect());
        assert!(attempt(&mut *flusher, read).is_err());
    }
    drop((writer, flusher, device));
    attempt(&mut *open(address).queue().unwrap(), Io::flush(0)).unwrap();
}

#[test]
fn a_command_that_keeps_timing_out_fails_after_three_resets_and_the_drive_goes_on() {
    let address = named("SLOW_DRIVE")[0].parse().unwrap();
    let device = VfioDevice::open(address, Duration::from_secs(2)).unwrap();
    let mut queue = device.queue().unwrap();
    // The first command uses up many minutes of the drive's allowance, and the second waits.
    let endless = whole(IoKind::Write, 0, noise(&BufferPool::new(0), 256, 1));
    assert_eq!(attempt(&mut *queue, endless).unwrap_err().kind(), io::ErrorKind::TimedOut);
    assert!(resets(&device) >= 3);
    assert!(read(&mut *queue, 1000, 2).iter().all(|&byte| byte == 0));
}

#[test]
fn a_drive_is_formatted_only_if_it_is_blank_and_free() {
    let address = drives()[2];
    let (name, options) = (address.device_name(), FormatOptions::default());
    let path = Path::new(&name);
    let mut queue = open(address).queue().unwrap();
    let spans = [Span { device_block: 0, buffer_block: 0, blocks: 1 << 18 }].into_iter().collect();
    attempt(&mut *queue, Io { tag: 0, kind: IoKind::Zero, buffer: None, spans }).unwrap();
    let forced = FormatOptions { force: true, create_bytes: Some(1 << 30), ..options };
    assert!(matches!(Drive::format(path, &forced), Err(Error::InUse { .. })));
    drop(queue);
    assert!(matches!(Drive::open(path, 0), Err(Error::Blank { .. })) && !path.exists());

    let data = write(&mut *open(address).queue().unwrap(), 256, 1, 5);
    assert!(matches!(Drive::format(path, &options), Err(Error::Occupied { .. })));
    assert!(matches!(Drive::open(path, 0), Err(Error::Occupied { .. })));
    let mut queue = open(address).queue().unwrap();
    let head = read(&mut *queue, 0, 257);
    assert!(head.strip_suffix(&*data).unwrap().iter().all(|&byte| byte == 0));
    drop(queue);

    let id = Drive::format(path, &forced).unwrap().id();
    assert!(matches!(Drive::open(path, 7), Err(Error::OtherCluster { .. })));
    assert_eq!(Drive::open(path, 0).unwrap().id(), id);
}
