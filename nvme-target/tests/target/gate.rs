//! A drive whose writes can be held up, and then land newest first.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use sluicefs_proto::id::DeviceId;
use sluicefs_target::device::{Device, Io, IoKind, Queue};
use sluicefs_target::{Drive, MemoryDevice};

#[derive(Default)]
pub struct Gate {
    is_shut: AtomicBool,
    held_count: AtomicUsize,
}

struct GatedDevice(MemoryDevice, Arc<Gate>);

struct GatedQueue {
    queue: Box<dyn Queue>,
    gate: Arc<Gate>,
    held: Vec<Io>,
}

impl Gate {
    pub fn on_a_drive(bytes: usize) -> (Drive, Arc<Self>) {
        let gate = Arc::default();
        let device = GatedDevice(MemoryDevice::new(bytes), Arc::clone(&gate));
        (Drive::format_device(device, DeviceId(1), 0).unwrap(), gate)
    }

    /// Until the result is dropped, which must be before the target is.
    pub fn hold_writes(&self) -> impl Drop {
        struct Shut<'a>(&'a Gate);
        impl Drop for Shut<'_> {
            fn drop(&mut self) {
                self.0.is_shut.store(false, SeqCst);
            }
        }
        self.is_shut.store(true, SeqCst);
        Shut(self)
    }

    /// How many writes have ever been held.
    pub fn held_count(&self) -> usize {
        self.held_count.load(SeqCst)
    }
}

impl Device for GatedDevice {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn blocks(&self) -> u64 {
        self.0.blocks()
    }

    fn queue(&self) -> io::Result<Box<dyn Queue>> {
        let (queue, gate) = (self.0.queue()?, Arc::clone(&self.1));
        Ok(Box::new(GatedQueue { queue, gate, held: Vec::new() }))
    }
}

impl Queue for GatedQueue {
    fn submit(&mut self, io: Io) {
        if io.kind == IoKind::Write && self.gate.is_shut.load(SeqCst) {
            self.gate.held_count.fetch_add(1, SeqCst);
            self.held.push(io);
        } else {
            self.queue.submit(io);
        }
    }

    fn poll(&mut self) -> Option<(Io, io::Result<()>)> {
        if !self.gate.is_shut.load(SeqCst) {
            self.held.drain(..).rev().for_each(|io| self.queue.submit(io));
        }
        self.queue.poll()
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
