//! What a sync's threads share: its counts, its pace, and whether it goes on.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::attributes::Keeping;
use crate::{Action, Error, Observer, Options, Summary};

/// A thread that waits for its turn at the rate looks this often whether to stop.
const NAP: Duration = Duration::from_millis(100);

pub struct Job<'a> {
    pub options: &'a Options,
    pub observer: &'a dyn Observer,
    pub keeping: Keeping,
    /// Both ends are in one filesystem.
    pub shares_stripes: bool,
    pub interrupt: &'a Arc<AtomicBool>,
    is_halted: AtomicBool,
    state: Mutex<State>,
}

struct State {
    summary: Summary,
    halt: Option<io::Error>,
    /// When the rate will have allowed all that has been asked for.
    paid_until: Instant,
}

/// Whether every other file would fail in the same way.
fn is_general(error: &io::Error) -> bool {
    use ErrorKind::{NotConnected, QuotaExceeded, ReadOnlyFilesystem, StorageFull, TimedOut};
    matches!(
        error.kind(),
        NotConnected | QuotaExceeded | ReadOnlyFilesystem | StorageFull | TimedOut
    )
}

impl<'a> Job<'a> {
    pub fn new(
        options: &'a Options,
        observer: &'a dyn Observer,
        interrupt: &'a Arc<AtomicBool>,
    ) -> Self {
        let state = Mutex::new(State {
            summary: Summary::default(),
            halt: None,
            paid_until: Instant::now(),
        });
        Self {
            options,
            observer,
            keeping: Keeping::new(options),
            shares_stripes: false,
            interrupt,
            is_halted: false.into(),
            state,
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.interrupt.load(Ordering::Relaxed) || self.is_halted.load(Ordering::Relaxed)
    }

    pub fn check_running(&self) -> Result<(), Error> {
        match self.state.lock().halt.take() {
            Some(cause) => Err(Error::Halted(cause)),
            None if self.is_stopping() => Err(Error::Interrupted),
            None => Ok(()),
        }
    }

    /// Starts on the items in order, several at a time, until the job stops.
    pub fn each<T: Sync>(&self, items: &[T], work: impl Fn(&T) + Sync) {
        let next = AtomicUsize::new(0);
        let take =
            || items.get(next.fetch_add(1, Ordering::Relaxed)).filter(|_| !self.is_stopping());
        let run = || std::iter::from_fn(take).for_each(&work);
        std::thread::scope(|scope| {
            (1..self.options.threads.get().min(items.len())).for_each(|_| drop(scope.spawn(run)));
            run();
        });
    }

    /// Reports a failure, or halts the job for one that is general.
    pub fn check<T>(&self, verb: &str, path: &[u8], result: io::Result<T>) -> Option<T> {
        let Err(cause) = result else { return result.ok() };
        self.count(|summary| summary.failed += 1);
        if is_general(&cause) {
            self.state.lock().halt.get_or_insert(cause);
            self.is_halted.store(true, Ordering::Relaxed);
        } else if !self.is_stopping() {
            self.observer.failed(verb, path, &cause);
        }
        None
    }

    pub fn record(&self, action: Action, path: &[u8]) {
        self.count(|summary| match action {
            Action::MakeFolder | Action::Copy | Action::Link => summary.copied += 1,
            Action::Update => summary.updated += 1,
            Action::Delete => summary.deleted += 1,
        });
        self.observer.acted(action, path);
    }

    pub fn count(&self, change: impl FnOnce(&mut Summary)) {
        change(&mut self.state.lock().summary);
    }

    pub fn summary(&self) -> Summary {
        self.state.lock().summary
    }

    /// Returns when the rate allows these bytes to be read, or fails if the job stops.
    pub fn wait_to_read(&self, bytes: u64) -> io::Result<()> {
        if let Some(rate) = self.options.bytes_per_second {
            let mut state = self.state.lock();
            let cost = Duration::from_secs_f64(bytes as f64 / rate.get() as f64);
            // A pause earns a short burst, which makes up for late wake-ups.
            let due = state.paid_until.max(Instant::now() - NAP) + cost;
            state.paid_until = due;
            drop(state);
            while let Some(left) =
                due.checked_duration_since(Instant::now()).filter(|_| !self.is_stopping())
            {
                std::thread::sleep(left.min(NAP));
            }
        }
        if self.is_stopping() { Err(ErrorKind::Interrupted.into()) } else { Ok(()) }
    }
}
