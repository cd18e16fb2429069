//! Running a request's client call, and giving it up when its process is told to stop.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use fuser::{Errno, Request, RequestId};
use futures::FutureExt;
use futures::future::{AbortHandle, BoxFuture, abortable};
use parking_lot::Mutex;
use sluicefs_client::{Clock, Error};

use crate::caller::Process;

/// Programs don't expect EINTR from files, so a call is given this long to end by itself. It covers
/// an election.
const INTERRUPT_GRACE: Duration = Duration::from_secs(3);

pub struct Dispatcher {
    clock: Arc<dyn Clock>,
    waiting: Arc<Mutex<HashMap<RequestId, Waiting>>>,
}

#[derive(Clone)]
struct Waiting {
    since: Instant,
    process: Process,
    abort: AbortHandle,
    /// For a call that any signal should end, where it can.
    nudge: Option<AbortHandle>,
}

pub fn errno(error: Error) -> Errno {
    if error.errno() == libc::EIO {
        tracing::warn!("a call fails with EIO: {error}");
    }
    Errno::from_i32(error.errno())
}

impl Dispatcher {
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        Self { clock, waiting: Arc::default() }
    }

    /// Calls `answer` once: on this thread if `call` needn't wait, and later on another if it must.
    pub fn run<T: Send + 'static>(
        &self,
        request: &Request,
        call: impl Future<Output = Result<T, Error>> + Send + 'static,
        answer: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        self.start(request, None, call, answer);
    }

    /// The same for a call that may wait for ever. It is given a future that ends at any signal.
    pub fn run_until_signal<F: Future<Output = Result<(), Error>> + Send + 'static>(
        &self,
        request: &Request,
        call: impl FnOnce(BoxFuture<'static, ()>) -> F,
        answer: impl FnOnce(Result<(), Errno>) + Send + 'static,
    ) {
        let (signalled, nudge) = abortable(std::future::pending::<()>());
        self.start(request, Some(nudge), call(signalled.map(drop).boxed()), answer);
    }

    fn start<T: Send + 'static>(
        &self,
        request: &Request,
        nudge: Option<AbortHandle>,
        call: impl Future<Output = Result<T, Error>> + Send + 'static,
        answer: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        let mut call = Box::pin(call);
        if let Poll::Ready(result) = call.poll_unpin(&mut Context::from_waker(Waker::noop())) {
            return answer(result.map_err(errno));
        }
        let (call, abort) = abortable(call);
        let (id, waiting) = (request.request_id(), Arc::clone(&self.waiting));
        waiting.lock().insert(
            id,
            Waiting { since: Instant::now(), process: Process::of(request), abort, nudge },
        );
        let task = call.map(move |result| {
            waiting.lock().remove(&id);
            answer(result.map_or(Err(Errno::EINTR), |result| result.map_err(errno)));
        });
        self.clock.spawn(task.boxed());
    }

    /// EAGAIN makes fuser ask again for as long as the request is unanswered.
    pub fn interrupt(&self, id: RequestId) -> Result<(), Errno> {
        let waiting = self.waiting.lock().get(&id).cloned().ok_or(Errno::EAGAIN)?;
        if let Some(nudge) = &waiting.nudge {
            nudge.abort();
            // The call may have been waiting for long, and is about to end by itself.
            self.waiting
                .lock()
                .entry(id)
                .and_modify(|it| (it.since, it.nudge) = (Instant::now(), None));
            return Err(Errno::EAGAIN);
        }
        if waiting.since.elapsed() < INTERRUPT_GRACE || !waiting.process.is_being_stopped() {
            return Err(Errno::EAGAIN);
        }
        waiting.abort.abort();
        Ok(())
    }
}
