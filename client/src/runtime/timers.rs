//! Sleeps, woken by the first I/O thread.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use super::thread::Mailbox;
use crate::lock::Mutex;

#[derive(Default)]
pub struct Timers {
    waiting: Mutex<BTreeMap<(Instant, u64), Waker>>,
    made: AtomicU64,
}

pub struct Sleep {
    timers: Arc<Timers>,
    key: (Instant, u64),
    thread: Arc<Mailbox>,
}

impl Timers {
    pub fn sleep_until(self: &Arc<Self>, deadline: Instant, thread: Arc<Mailbox>) -> Sleep {
        let key = (deadline, self.made.fetch_add(1, Ordering::Relaxed));
        Sleep { timers: Arc::clone(self), key, thread }
    }

    /// Wakes those that are due, and returns when the next one is.
    pub fn fire(&self, now: Instant) -> Option<Instant> {
        loop {
            let mut waiting = self.waiting.lock();
            let first = waiting.first_entry()?;
            if first.key().0 > now {
                return Some(first.key().0);
            }
            let waker = first.remove();
            drop(waiting);
            waker.wake();
        }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if Instant::now() >= self.key.0 {
            return Poll::Ready(());
        }
        let mut waiting = self.timers.waiting.lock();
        let replaced = waiting.insert(self.key, context.waker().clone());
        let is_next = waiting.first_key_value().is_some_and(|(first, _)| *first == self.key);
        // Dropping a waker can drop a task, and with it other sleeps.
        drop(waiting);
        if replaced.is_none() && is_next {
            self.thread.wake_by_ref();
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let waker = self.timers.waiting.lock().remove(&self.key);
        drop(waker);
    }
}
