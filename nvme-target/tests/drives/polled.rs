//! The `uring` device on `POLLED_DISKS`, whose driver has poll queues.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};

use sluicefs_target::FileIo;
use sluicefs_target::device::{Device, FileDevice};

use crate::rig::*;

fn open(path: &str) -> FileDevice {
    let mut file = File::options().read(true).write(true).open(path).unwrap();
    let size_bytes = file.seek(SeekFrom::End(0)).unwrap();
    let device = FileDevice::new(path.into(), file, size_bytes, FileIo::Uring).unwrap();
    assert!(device.is_polled(), "{path}");
    device
}

fn interrupts() -> u64 {
    let table = fs::read_to_string("/proc/interrupts").unwrap();
    let words = table.lines().filter(|line| line.contains("nvme")).flat_map(str::split_whitespace);
    words.filter_map(|word| word.parse::<u64>().ok()).sum()
}

#[test]
fn every_operation_works() {
    named("POLLED_DISKS").iter().for_each(|path| check_everything(&open(path)));
}

#[test]
fn reads_and_writes_raise_no_interrupt_and_an_idle_queue_lets_its_thread_sleep() {
    let mut queue = open(&named("POLLED_DISKS")[0]).queue().unwrap();
    let before = interrupts();
    for block in 0..200 {
        let written = write(&mut *queue, block, 1, block);
        assert!(*read(&mut *queue, block, 1) == *written && queue.readiness().is_some());
    }
    let raised = interrupts() - before;
    assert!(before > 0 && raised < 20, "{raised} interrupts for 400 commands");
}
