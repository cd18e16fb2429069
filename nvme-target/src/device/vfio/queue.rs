//! One thread's queue pair, behind the [`Queue`] interface.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::pair::Pair;
use super::supervisor::Supervisor;
use crate::device::{Io, IoKind, Queue};

const DRAIN_NAP: Duration = Duration::from_micros(200);

pub(super) struct VfioQueue {
    supervisor: Arc<Supervisor>,
    /// Only a reset ever shares this lock, and polling never waits for it. `None` only while the
    /// queue is dropped.
    pair: Option<Arc<Mutex<Pair>>>,
    submitted: VecDeque<Io>,
    /// Operations that have not been given back.
    held: usize,
    checked_tick: u64,
}

impl VfioQueue {
    pub fn new(supervisor: Arc<Supervisor>) -> io::Result<Self> {
        let pair = Some(supervisor.shared.add_pair()?);
        Ok(Self { supervisor, pair, submitted: VecDeque::new(), held: 0, checked_tick: 0 })
    }
}

/// Takes the drive's answers, and once in each tick asks for a reset if one is overdue.
fn collect(supervisor: &Supervisor, pair: &mut Pair, checked_tick: &mut u64) {
    // The tick is read first, so that a thread which stalls here blames nobody.
    let (shared, tick) = (&supervisor.shared, supervisor.shared.tick());
    if !pair.reap(&shared.cache) {
        supervisor.ask_for_reset("answered a command that it did not have");
    } else if std::mem::replace(checked_tick, tick) != tick
        && pair.oldest_tick().is_some_and(|sent| tick > sent + shared.timeout_ticks)
    {
        supervisor.ask_for_reset("let a command time out");
    }
}

impl Queue for VfioQueue {
    fn submit(&mut self, io: Io) {
        let buffer_bytes = io.buffer.as_ref().map_or(0, |buffer| buffer.len());
        let inside = io.spans.iter().all(|span| {
            span.blocks > 0 && (io.kind == IoKind::Zero || span.buffer_range().end <= buffer_bytes)
        });
        let has_spans = io.kind == IoKind::Flush || !io.spans.is_empty();
        assert!(inside && has_spans, "spans must hold blocks and lie inside their buffer");
        self.submitted.push_back(io);
        self.held += 1;
    }

    fn poll(&mut self) -> Option<(Io, io::Result<()>)> {
        if self.held == 0 {
            return None;
        }
        let (mut pair, shared) = (self.pair.as_ref()?.try_lock()?, &self.supervisor.shared);
        for io in self.submitted.drain(..) {
            let iova = io.buffer.as_ref().map_or(Ok(0), |it| shared.container.iova_of(it));
            pair.accept(io, iova);
        }
        collect(&self.supervisor, &mut pair, &mut self.checked_tick);
        pair.send(&shared.cache, shared.tick());
        pair.ring.announce();
        pair.take_finished().inspect(|_| self.held -= 1)
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

impl Drop for VfioQueue {
    /// Buffers are freed only once the drive has answered, or has been reset.
    fn drop(&mut self) {
        let shared_pair = self.pair.take().expect("it is dropped once");
        loop {
            let mut pair = shared_pair.lock();
            collect(&self.supervisor, &mut pair, &mut self.checked_tick);
            pair.ring.announce();
            if pair.oldest_tick().is_none() {
                break;
            }
            drop(pair);
            std::thread::sleep(DRAIN_NAP);
        }
        self.supervisor.shared.remove_pair(shared_pair);
    }
}
