//! Tasks and timers on one thread. Time moves only when no task can run.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use parking_lot::Mutex;

/// More steps than this at one instant are a busy loop.
const MAX_STEPS_AT_ONCE: u32 = 1_000_000;

/// Tasks that are paused, and that die, together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(usize);

impl Process {
    /// The test's own tasks.
    pub const HARNESS: Self = Self(0);
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Alive { pauses: u32 },
    Dead,
}

struct Task {
    process: Process,
    future: BoxFuture<'static, ()>,
    bell: Arc<Bell>,
}

struct Bell {
    task: u64,
    has_rung: AtomicBool,
    ready: Arc<Mutex<Vec<u64>>>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        if !self.has_rung.swap(true, Ordering::Relaxed) {
            self.ready.lock().push(self.task);
        }
    }
}

/// No task or timer runs, or is dropped, while `state` is locked.
pub struct Executor {
    state: Mutex<State>,
    ready: Arc<Mutex<Vec<u64>>>,
}

struct State {
    now: Duration,
    last_id: u64,
    rng: fastrand::Rng,
    processes: Vec<Status>,
    tasks: BTreeMap<u64, Box<Task>>,
    /// Tasks that were woken while their process was paused.
    parked: Vec<u64>,
    timers: BTreeMap<(Duration, u64), Box<dyn FnOnce() + Send>>,
    steps_at_once: u32,
    schedule: DefaultHasher,
}

impl Executor {
    pub fn new(rng: fastrand::Rng) -> Self {
        let state = State {
            now: Duration::ZERO,
            last_id: 0,
            rng,
            processes: vec![Status::Alive { pauses: 0 }],
            tasks: BTreeMap::new(),
            parked: Vec::new(),
            timers: BTreeMap::new(),
            steps_at_once: 0,
            schedule: DefaultHasher::new(),
        };
        Self { state: Mutex::new(state), ready: Arc::default() }
    }

    pub fn now(&self) -> Duration {
        self.state.lock().now
    }

    /// A hash of which task ran when.
    pub fn schedule_hash(&self) -> u64 {
        self.state.lock().schedule.finish()
    }

    pub fn after(&self, delay: Duration, action: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        state.last_id += 1;
        let key = (state.now + delay, state.last_id);
        state.timers.insert(key, Box::new(action));
    }

    pub fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + Send + use<> {
        let (ring, rung) = oneshot::channel();
        self.after(duration, move || _ = ring.send(()));
        rung.map(drop)
    }

    pub fn new_process(&self) -> Process {
        let mut state = self.state.lock();
        state.processes.push(Status::Alive { pauses: 0 });
        Process(state.processes.len() - 1)
    }

    pub fn spawn(&self, process: Process, future: BoxFuture<'static, ()>) {
        let mut state = self.state.lock();
        if state.processes[process.0] != Status::Dead {
            state.last_id += 1;
            let (task, ready) = (state.last_id, Arc::clone(&self.ready));
            let bell = Arc::new(Bell { task, has_rung: AtomicBool::new(false), ready });
            Arc::clone(&bell).wake();
            state.tasks.insert(task, Box::new(Task { process, future, bell }));
        }
    }

    /// Starts `work` at once. What is returned gives its output, or `None` if the process dies.
    pub fn start<F>(
        &self,
        process: Process,
        work: F,
    ) -> impl Future<Output = Option<F::Output>> + Send + use<F>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (finish, finished) = oneshot::channel();
        self.spawn(process, work.map(|output| drop(finish.send(output))).boxed());
        finished.map(Result::ok)
    }

    pub fn kill(&self, process: Process) {
        let mut state = self.state.lock();
        state.processes[process.0] = Status::Dead;
        let tasks: Vec<_> = state.tasks.extract_if(.., |_, task| task.process == process).collect();
        drop(state);
        drop(tasks);
    }

    /// Pauses nest.
    pub async fn pause(&self, process: Process, duration: Duration) {
        if let Status::Alive { pauses } = &mut self.state.lock().processes[process.0] {
            *pauses += 1;
        }
        self.sleep(duration).await;
        let mut state = self.state.lock();
        if let Status::Alive { pauses } = &mut state.processes[process.0] {
            *pauses -= 1;
        }
        self.ready.lock().append(&mut state.parked);
    }

    /// Polls one task, drawn from those that are ready, or else fires the next timer.
    pub fn step(&self) {
        let mut state = self.state.lock();
        state.steps_at_once += 1;
        assert!(state.steps_at_once < MAX_STEPS_AT_ONCE, "a task spins without waiting");
        let mut ready = self.ready.lock();
        let count = ready.len();
        let next = (count > 0).then(|| ready.swap_remove(state.rng.usize(..count)));
        drop(ready);
        let Some(id) = next else {
            let ((due, _), action) = state.timers.pop_first().expect("nodes always tick");
            if due > state.now {
                (state.now, state.steps_at_once) = (due, 0);
            }
            drop(state);
            return action();
        };
        let Some(process) = state.tasks.get(&id).map(|task| task.process) else { return };
        if state.processes[process.0] != (Status::Alive { pauses: 0 }) {
            return state.parked.push(id);
        }
        (state.now, id).hash(&mut state.schedule);
        let mut task = state.tasks.remove(&id).expect("it was just found");
        drop(state);

        task.bell.has_rung.store(false, Ordering::Relaxed);
        let waker = Waker::from(Arc::clone(&task.bell));
        if task.future.poll_unpin(&mut Context::from_waker(&waker)).is_pending() {
            let mut state = self.state.lock();
            if state.processes[process.0] != Status::Dead {
                state.tasks.insert(id, task);
            }
        }
    }

    /// Drops every task and timer, since they keep the world alive.
    pub fn clear(&self) {
        let processes = self.state.lock().processes.len();
        (0..processes).for_each(|process| self.kill(Process(process)));
        let timers = std::mem::take(&mut self.state.lock().timers);
        drop(timers);
    }
}
