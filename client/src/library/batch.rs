//! Submit and complete.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use event_listener::{Event, Listener};
use futures::StreamExt;
use futures::channel::{mpsc, oneshot};

use super::wait::{Stop, block};
use super::{Handle, Memory};
use crate::error::{Error, Result};
use crate::file::Position;
use crate::fork::PerProcess;
use crate::lock::Mutex;

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Direction {
    /// As [`Handle::read_into`].
    Read,
    /// As [`Handle::write_from`].
    Write,
    /// A write, and then [`Handle::sync`].
    WriteAndSync,
}

/// One read or write. Those of a batch run in any order.
pub struct Request<T> {
    /// The file.
    pub handle: Handle,
    /// Read or write.
    pub direction: Direction,
    /// Where in the file.
    pub offset: u64,
    /// All of it is filled, or written.
    pub memory: Memory,
    /// The caller's own.
    pub tag: T,
}

/// A request that has ended.
pub struct Completion<T> {
    /// The request's.
    pub tag: T,
    /// The request's. Nothing touches it any more.
    pub memory: Memory,
    /// The bytes moved.
    pub result: Result<usize>,
}

/// Requests that run on a thread of the batch's own. Dropping it cancels them. A forked child finds
/// it empty.
pub struct Batch<T: Send + 'static> {
    depth: usize,
    worker: PerProcess<Worker<T>>,
}

struct Worker<T> {
    /// Locked throughout a cancellation, so that nothing starts meanwhile.
    intake: Mutex<Intake<T>>,
    board: Arc<Board<T>>,
}

struct Intake<T> {
    /// The thread starts with the first request, and ends once this has been dropped.
    thread: Option<mpsc::UnboundedSender<(Request<T>, Stop)>>,
    stop: (oneshot::Sender<()>, Stop),
}

struct Board<T> {
    /// How many are running, and those that have ended.
    requests: Mutex<(usize, VecDeque<Completion<T>>)>,
    ended: Event,
}

impl<T> Default for Worker<T> {
    fn default() -> Self {
        let board = Arc::new(Board { requests: Mutex::default(), ended: Event::new() });
        Self { intake: Mutex::new(Intake { thread: None, stop: Stop::new() }), board }
    }
}

impl<T> Request<T> {
    pub(super) async fn run(&self, stop: &Stop) -> Result<usize> {
        let Self { handle, direction, offset, memory, .. } = self;
        if *direction == Direction::Read {
            return handle.read_until(stop, *offset, memory).await;
        }
        let sync = *direction == Direction::WriteAndSync;
        handle.write_until(stop, Position::At(*offset), memory, sync).await.map(|()| memory.len())
    }
}

impl<T> Board<T> {
    async fn run(&self, request: Request<T>, stop: Stop) {
        let result = request.run(&stop).await;
        let Request { handle, memory, tag, .. } = request;
        drop(handle);
        let mut requests = self.requests.lock();
        requests.0 -= 1;
        requests.1.push_back(Completion { tag, memory, result });
        drop(requests);
        self.ended.notify(usize::MAX);
    }

    /// Waits until `least` have ended, none is running, or the deadline has passed.
    fn wait(&self, least: usize, deadline: Option<Instant>) {
        loop {
            let ended = self.ended.listen();
            let requests = self.requests.lock();
            let is_late = deadline.is_some_and(|deadline| deadline <= Instant::now());
            if requests.0 == 0 || requests.1.len() >= least || is_late {
                return;
            }
            drop(requests);
            match deadline {
                Some(deadline) => _ = ended.wait_deadline(deadline),
                None => ended.wait(),
            }
        }
    }
}

impl<T: Send + 'static> Batch<T> {
    /// The greatest depth.
    pub const MAX_DEPTH: usize = 1 << 16;

    /// For up to `depth` requests that have been submitted and not yet returned by [`wait`](Self::wait).
    pub fn new(depth: usize) -> Result<Self> {
        if !(1..=Self::MAX_DEPTH).contains(&depth) {
            let why = format!("a batch's depth is from 1 to {}, not {depth}", Self::MAX_DEPTH);
            return Err(Error::local(libc::EINVAL, why));
        }
        Ok(Self { depth, worker: PerProcess::new() })
    }

    /// Starts all of `requests` and empties the list, or starts none.
    pub fn submit(&self, requests: &mut Vec<Request<T>>) -> Result<()> {
        let Worker { intake, board } = self.worker.get();
        let Intake { thread, stop } = &mut *intake.lock();
        let thread = match thread {
            Some(thread) => thread,
            None => thread.insert(start(Arc::clone(board))?),
        };
        let (running, ended) = &mut *board.requests.lock();
        let room = self.depth - *running - ended.len();
        if requests.len() > room {
            let why = format!("the batch has room for {room} more requests; wait for some first");
            return Err(Error::local(libc::EAGAIN, why));
        }
        *running += requests.len();
        for request in requests.drain(..) {
            thread.unbounded_send((request, stop.1.clone())).expect("the thread outlives this");
        }
        Ok(())
    }

    /// Returns up to `most` completions, once there are `least`, nothing else is running, or
    /// `timeout` has passed. A timeout cancels nothing.
    pub fn wait(&self, least: usize, most: usize, timeout: Option<Duration>) -> Vec<Completion<T>> {
        let board = &self.worker.get().board;
        board.wait(least.min(most), timeout.and_then(|limit| Instant::now().checked_add(limit)));
        let (_, ended) = &mut *board.requests.lock();
        ended.drain(..most.min(ended.len())).collect()
    }

    /// How many requests [`wait`](Self::wait) has yet to return.
    pub fn outstanding(&self) -> usize {
        let (running, ended) = &*self.worker.get().board.requests.lock();
        running + ended.len()
    }

    /// Ends every running request, with [`Error::Cancelled`] unless it finishes first. On return
    /// nothing touches their memory, and [`wait`](Self::wait) has their completions.
    pub fn cancel(&self) {
        let Worker { intake, board } = self.worker.get();
        let mut intake = intake.lock();
        intake.stop = Stop::new();
        board.wait(usize::MAX, None);
    }
}

impl<T: Send + 'static> Drop for Batch<T> {
    fn drop(&mut self) {
        self.cancel();
    }
}

fn start<T: Send + 'static>(
    board: Arc<Board<T>>,
) -> Result<mpsc::UnboundedSender<(Request<T>, Stop)>> {
    let (sender, requests) = mpsc::unbounded();
    let serve = move || {
        block(async |_| {
            requests.for_each_concurrent(None, |(request, stop)| board.run(request, stop)).await
        })
    };
    let spawned = std::thread::Builder::new().name("client-batch".into()).spawn(serve);
    spawned.map_err(|cause| Error::of_system("can't start the batch's thread", &cause))?;
    Ok(sender)
}
