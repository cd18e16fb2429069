//! A reactor in steady state neither allocates nor, when idle, runs.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use sluicefs_fabric::{BufferPool, Transfer};
use sluicefs_proto::nvme::{BlockCommand, Blocks};
use sluicefs_target::device::{Device, FileDevice, Io, Queue};
use sluicefs_target::{Drive, FileIo, Target};

use crate::counting::ALLOCATIONS;
use crate::rig::*;
use crate::volumes;

/// What the reactor's thread has done, as seen from inside its device.
#[derive(Default)]
struct Counts {
    polls: AtomicU64,
    allocations: AtomicU64,
}

struct Watched<T>(T, Arc<Counts>);

impl Device for Watched<FileDevice> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn blocks(&self) -> u64 {
        self.0.blocks()
    }

    fn queue(&self) -> io::Result<Box<dyn Queue>> {
        Ok(Box::new(Watched(self.0.queue()?, Arc::clone(&self.1))))
    }
}

impl Queue for Watched<Box<dyn Queue>> {
    fn submit(&mut self, io: Io) {
        self.0.submit(io);
    }

    fn poll(&mut self) -> Option<(Io, io::Result<()>)> {
        self.1.polls.fetch_add(1, Relaxed);
        self.1.allocations.store(ALLOCATIONS.get(), Relaxed);
        self.0.poll()
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.0.readiness()
    }
}

fn watched_target() -> (Target, Arc<Counts>, FileIo) {
    let (file, counts) = (tempfile::tempfile().unwrap(), Arc::new(Counts::default()));
    file.set_len(64 << 20).unwrap();
    let device = FileDevice::new("a file".into(), file, 64 << 20, FileIo::Uring).unwrap();
    let io = device.io();
    let drive =
        Drive::format_device(Watched(device, Arc::clone(&counts)), Default::default(), CLUSTER);
    (Target::start(config(), vec![drive.unwrap()]).unwrap(), counts, io)
}

#[test]
fn puts_gets_and_deletes_allocate_nothing_once_warm() {
    let (target, counts, io) = watched_target();
    let (to, mut client) = (address(&target, 0), Client::node());
    let mut round = || {
        for (stripe, bytes) in [(1, 4096), (2, 200_000)] {
            client.check_round_trip(to, stripe, bytes);
            client.call(to, delete(shard(stripe))).unwrap();
        }
        counts.allocations.load(Relaxed)
    };
    let warm = (0..5).map(|_| round()).last().unwrap();
    let allocations = (0..100).map(|_| round()).last().unwrap() - warm;
    // The fallback's channel takes a block now and then.
    let most = if io == FileIo::Uring { 0 } else { 60 };
    assert!(allocations <= most, "{allocations} allocations in 600 commands");
}

#[test]
fn a_volumes_reads_and_writes_allocate_nothing_at_either_end_once_warm() {
    let (target, counts, io) = watched_target();
    let (mut host, mut bytes) =
        (volumes::make(&target, &volumes::volume(1, 8)), vec![0; 128 << 10]);
    let mut shared = BufferPool::new(0).take(bytes.len());
    shared.fill(1);
    let shared = Arc::new(shared);
    let mut round = || {
        let write = BlockCommand::Write { blocks: Blocks { first: 0, count: 32 }, durable: true };
        host.call(write, Transfer::Write(Arc::clone(&shared))).unwrap();
        host.read(0, &mut bytes).and_then(|()| host.read(3, &mut bytes[..4096])).unwrap();
        [counts.allocations.load(Relaxed), ALLOCATIONS.get()]
    };
    let warm = (0..5).map(|_| round()).last().unwrap();
    let later = (0..100).map(|_| round()).last().unwrap();
    let most = if io == FileIo::Uring { 0 } else { 60 };
    assert!(later[0] - warm[0] <= most && later[1] == warm[1], "from {warm:?} to {later:?}");
}

#[test]
fn an_idle_reactor_sleeps() {
    let (target, counts, _) = watched_target();
    let mut client = Client::node();
    client.check_round_trip(address(&target, 0), 1, 4096);
    let (mut since, mut polls) = (Instant::now(), 0);
    wait_until("half a second passes with next to no polling", || {
        if counts.polls.load(Relaxed) > polls + 8 {
            (since, polls) = (Instant::now(), counts.polls.load(Relaxed));
        }
        since.elapsed() > Duration::from_millis(500)
    });
}
