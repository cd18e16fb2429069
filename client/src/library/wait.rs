//! Blocking on a call, stopping it, and getting the caller's memory back from it.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::process;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Either, Shared, maybe_done, select};

use crate::environment::Environment;
use crate::error::{Error, Result};

const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// How long a stopped call's gets may take to end by themselves, which spares their connections.
const GRACE: Duration = Duration::from_millis(100);

type Check = Rc<dyn Fn() -> bool>;

thread_local! {
    static CHECK: RefCell<Option<Check>> = const { RefCell::new(None) };
    static SUSPENDED: Cell<Option<Suspended>> = const { Cell::new(None) };
}

/// Runs `calls`, and asks `should_stop` every 50 ms while any of them waits on this thread. If it
/// says so, that call fails with [`Error::Cancelled`].
pub fn interruptible<T>(should_stop: impl Fn() -> bool + 'static, calls: impl FnOnce() -> T) -> T {
    struct Restore(Option<Check>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CHECK.set(self.0.take());
        }
    }
    let _outer = Restore(CHECK.replace(Some(Rc::new(should_stop))));
    calls()
}

/// Tells calls to stop, once its sender has been dropped.
#[derive(Clone)]
pub struct Stop(Shared<oneshot::Receiver<()>>);

/// Everything that can touch the caller's memory holds one.
#[derive(Clone)]
pub struct Receipt {
    _returned: Arc<oneshot::Sender<()>>,
}

impl Stop {
    pub fn new() -> (oneshot::Sender<()>, Self) {
        let (stopper, stop) = oneshot::channel();
        (stopper, Self(stop.shared()))
    }

    /// For work that can simply be dropped.
    pub async fn race<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match select(self.0.clone(), pin!(AssertUnwindSafe(work).catch_unwind())).await {
            Either::Left(_) => Err(Error::Cancelled),
            Either::Right((Ok(result), _)) => result,
            Either::Right((Err(_), _)) => Err(bug()),
        }
    }

    /// For work that lends the caller's memory. However that ends, this waits for every receipt.
    pub async fn race_lending<T>(
        &self,
        environment: &Environment,
        work: impl AsyncFnOnce(Receipt) -> Result<T>,
    ) -> Result<T> {
        let (receipt, mut returned) = oneshot::channel();
        let result = self.race(work(Receipt { _returned: Arc::new(receipt) })).await;
        if environment.within(GRACE, &mut returned).await.is_none() {
            environment.shards.withdraw();
            let _ = returned.await;
        }
        result
    }
}

/// For a panic, which has had its message.
pub fn bug() -> Error {
    Error::local(libc::EIO, "the SluiceFS client met a bug of its own; see standard error")
}

struct Parked {
    thread: Thread,
    /// The thread's own token could be taken by a call that is made within this one.
    woken: AtomicBool,
}

impl Wake for Parked {
    fn wake(self: Arc<Self>) {
        if !self.woken.swap(true, Ordering::SeqCst) {
            self.thread.unpark();
        }
    }
}

/// The calls that wait beneath a check, in the process that made them. A check may run a signal
/// handler that makes a call of its own, which could need a lock or a slot that they hold. So it
/// keeps them going.
struct Suspended(u32, *mut dyn FnMut());

/// Sets [`SUSPENDED`] when it is dropped.
struct Leave(Option<Suspended>);

impl Drop for Leave {
    fn drop(&mut self) {
        SUSPENDED.set(self.0.take());
    }
}

/// Runs `work` on this thread to its end. An interruption only tells it to stop.
pub fn block<T>(work: impl AsyncFnOnce(Stop) -> T) -> T {
    let parked = Arc::new(Parked { thread: thread::current(), woken: AtomicBool::new(true) });
    let waker = Waker::from(Arc::clone(&parked));
    let (stopper, stop) = Stop::new();
    let mut stopper = Some(stopper);
    let mut check = CHECK.try_with(|check| check.borrow().clone()).ok().flatten();
    let outer = Leave(SUSPENDED.take());
    let (mut work, mut due) = (pin!(maybe_done(work(stop))), Instant::now() + CHECK_INTERVAL);
    loop {
        let mut drive = || {
            if let Some(Suspended(_, drive)) = outer.0.as_ref().filter(|it| it.0 == process::id()) {
                // SAFETY: its owner is in its check, further up this stack, and this has taken the
                // only pointer to it.
                unsafe { (**drive)() };
            }
            if parked.woken.swap(false, Ordering::SeqCst) {
                let _ = work.as_mut().poll(&mut Context::from_waker(&waker));
            }
        };
        drive();
        if let Some(should_stop) = check.as_ref().filter(|_| due <= Instant::now()) {
            let lent: *mut (dyn FnMut() + '_) = &raw mut drive;
            // SAFETY: only the lifetime changes, and `_lending` takes the pointer back.
            let lent: *mut dyn FnMut() = unsafe { std::mem::transmute(lent) };
            let _lending = Leave(SUSPENDED.replace(Some(Suspended(process::id(), lent))));
            if catch_unwind(AssertUnwindSafe(|| should_stop())).unwrap_or(true) {
                drop((stopper.take(), check.take()));
            }
            due = Instant::now() + CHECK_INTERVAL;
        }
        if let Some(output) = work.as_mut().take_output() {
            return output;
        }
        match check {
            _ if parked.woken.load(Ordering::SeqCst) => {}
            Some(_) => thread::park_timeout(due.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}

/// Blocks on work that lends nothing.
pub fn call<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    block(async |stop| stop.race(work).await)
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    #[test]
    fn only_calls_within_the_scope_are_interrupted_and_a_panic_is_an_error() {
        let inner = interruptible(
            || true,
            || {
                assert_eq!(interruptible(|| false, || call(async { Ok(1) })), Ok(1));
                call(pending::<Result<()>>())
            },
        );
        assert_eq!(inner, Err(Error::Cancelled));
        assert!(CHECK.with_borrow(Option::is_none));
        assert_eq!(call::<()>(async { panic!("on purpose") }), Err(bug()));
    }

    #[test]
    fn a_call_from_a_check_gets_a_lock_that_the_interrupted_call_holds() {
        let lock = Arc::new(futures::lock::Mutex::new(0));
        let (release, released) = oneshot::channel();
        let (inner, release) = (Arc::clone(&lock), Cell::new(Some(release)));
        let handler = move || {
            release.take().unwrap().send(()).unwrap();
            interruptible(|| true, || call(async { Ok(*inner.lock().await) })) != Ok(1)
        };
        let outer = async {
            let mut held = lock.lock().await;
            released.await.unwrap();
            *held += 1;
            Ok(())
        };
        assert_eq!(interruptible(handler, || call(outer)), Ok(()));
    }
}
