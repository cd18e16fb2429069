//! The threads that wait for one drive, so that none of the client's own ever does.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;

use crate::lock::Mutex;

const MAX_THREADS: usize = 32;
/// The others are kept for work that somebody is waiting for.
const MAX_SPARE_THREADS: usize = 4;
const IDLE: Duration = Duration::from_secs(10);

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone, Default)]
pub struct Workers(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    work: Condvar,
}

/// Each job has a caller that waits for it, or memory that is counted, which bounds the queues.
#[derive(Default)]
struct State {
    awaited: VecDeque<Job>,
    spare: VecDeque<Job>,
    threads: usize,
    idle_threads: usize,
    spare_threads: usize,
}

impl Workers {
    /// It starts at once, and goes on if the future is dropped.
    pub fn run<T: Send + 'static, W: FnOnce() -> T + Send + 'static>(
        &self,
        work: W,
    ) -> impl Future<Output = T> + Send + use<T, W> {
        let (finish, finished) = oneshot::channel();
        self.add(|state| state.awaited.push_back(Box::new(move || drop(finish.send(work())))));
        finished.map(|output| output.expect("a job is never dropped"))
    }

    /// For work that nobody waits for.
    pub fn run_spare(&self, work: impl FnOnce() + Send + 'static) {
        self.add(|state| state.spare.push_back(Box::new(work)));
    }

    fn add(&self, add: impl FnOnce(&mut State)) {
        let mut state = self.0.state.lock();
        add(&mut state);
        let runnable =
            state.awaited.len() + state.spare.len().min(MAX_SPARE_THREADS - state.spare_threads);
        if runnable > state.idle_threads && state.threads < MAX_THREADS {
            // Were there none at all, the next job would try again.
            state.threads += usize::from(self.spawn().is_ok());
        }
        drop(state);
        self.0.work.notify_one();
    }

    fn spawn(&self) -> io::Result<()> {
        let shared = Arc::clone(&self.0);
        std::thread::Builder::new().name("tier".into()).spawn(move || shared.serve()).map(drop)
    }
}

impl Shared {
    fn serve(&self) {
        let (mut state, mut is_tired) = (self.state.lock(), false);
        loop {
            let is_spare = state.awaited.is_empty();
            let job = match state.awaited.pop_front() {
                None if state.spare_threads < MAX_SPARE_THREADS => state.spare.pop_front(),
                job => job,
            };
            if let Some(job) = job {
                state.spare_threads += usize::from(is_spare);
                drop(state);
                job();
                (state, is_tired) = (self.state.lock(), false);
                state.spare_threads -= usize::from(is_spare);
            } else if is_tired {
                state.threads -= 1;
                return;
            } else {
                state.idle_threads += 1;
                let woken = self
                    .work
                    .wait_timeout(state, IDLE)
                    .unwrap_or_else(std::sync::PoisonError::into_inner);
                (state, is_tired) = (woken.0, woken.1.timed_out());
                state.idle_threads -= 1;
            }
        }
    }
}
