//! The fallback for io_uring: a few threads that make blocking calls on the reactors' behalf.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crossbeam::channel::{Receiver, Sender, unbounded};
use crossbeam::queue::ArrayQueue;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::fallocate;

use super::file::PUNCH_HOLE;
use super::{Io, IoKind, Queue};

const THREADS: usize = 8;

/// Operations that one queue has with the threads at once. This bounds their channel.
const DEPTH: usize = 2 * THREADS;

type Work = (Io, Arc<Outbox>);

/// The threads of one device.
pub(super) struct Workers {
    work: Option<Sender<Work>>,
    threads: Vec<JoinHandle<()>>,
}

struct Outbox {
    finished: ArrayQueue<(Io, io::Result<()>)>,
    signal: OwnedFd,
}

pub(super) struct ThreadQueue {
    workers: Arc<Workers>,
    outbox: Arc<Outbox>,
    started: usize,
    backlog: VecDeque<Io>,
}

impl Workers {
    pub(super) fn start(file: &Arc<File>) -> io::Result<Arc<Self>> {
        let (work, inbox) = unbounded();
        let mut workers = Self { work: Some(work), threads: Vec::new() };
        for _ in 0..THREADS {
            let (file, inbox) = (Arc::clone(file), inbox.clone());
            let builder = thread::Builder::new().name("device-io".into());
            workers.threads.push(builder.spawn(move || serve(&file, &inbox))?);
        }
        Ok(Arc::new(workers))
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // The device's lock must outlast every write, and be free when the device is gone.
        self.work = None;
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn serve(file: &File, inbox: &Receiver<Work>) {
    for (mut io, outbox) in inbox {
        let result = carry_out(file, &mut io);
        let pushed = outbox.finished.push((io, result));
        assert!(pushed.is_ok(), "the outbox has a slot for every started operation");
        // This fails only when the counter is full, and then it is readable already.
        let _ = rustix::io::write(&outbox.signal, &1u64.to_ne_bytes());
    }
}

fn carry_out(file: &File, io: &mut Io) -> io::Result<()> {
    let kind = io.kind;
    let (spans, buffer) = io.parts();
    match kind {
        IoKind::Read => spans.iter().try_for_each(|span| {
            file.read_exact_at(&mut buffer[span.buffer_range()], span.device_offset())
        }),
        IoKind::Write => spans.iter().try_for_each(|span| {
            file.write_all_at(&buffer[span.buffer_range()], span.device_offset())
        }),
        IoKind::Zero => spans.iter().try_for_each(|span| {
            let bytes = span.buffer_range().len() as u64;
            Ok(fallocate(file, PUNCH_HOLE, span.device_offset(), bytes)?)
        }),
        IoKind::Flush => file.sync_data(),
    }
}

impl ThreadQueue {
    pub(super) fn new(workers: Arc<Workers>) -> io::Result<Self> {
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let outbox = Arc::new(Outbox { finished: ArrayQueue::new(DEPTH), signal });
        Ok(Self { workers, outbox, started: 0, backlog: VecDeque::new() })
    }
}

impl Queue for ThreadQueue {
    fn submit(&mut self, io: Io) {
        self.backlog.push_back(io);
    }

    fn poll(&mut self) -> Option<(Io, io::Result<()>)> {
        while self.started < DEPTH
            && let Some(io) = self.backlog.pop_front()
        {
            let work = self.workers.work.as_ref().expect("the threads outlive their queues");
            let sent = work.send((io, Arc::clone(&self.outbox)));
            assert!(sent.is_ok(), "the threads outlive their queues");
            self.started += 1;
        }
        if self.started == 0 {
            return None;
        }
        let finished = self.outbox.finished.pop().or_else(|| {
            // Clear the signal before the last look, so that a later completion raises it anew.
            let _ = rustix::io::read(&self.outbox.signal, &mut [0; 8]);
            self.outbox.finished.pop()
        })?;
        self.started -= 1;
        Some(finished)
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        Some(self.outbox.signal.as_fd())
    }
}
