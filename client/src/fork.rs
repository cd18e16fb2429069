//! What a forked child may use of its parent's state, and what it must leave alone.
//!
//! A child has only the thread that forked. Any lock may be held for ever, and a destructor could
//! edit the parent's epoll set or end its session. So state is of two kinds: [`PerProcess`], which a
//! child makes afresh and never drops, and [`Inherited`], which no thread is using during a fork.

use std::cell::Cell;
use std::marker::PhantomData;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use crate::lock::Mutex;

/// How many forks lie between this process and the first.
static GENERATION: AtomicU64 = AtomicU64::new(0);
/// A fork holds it alone.
static GATE: RwLock<()> = RwLock::new(());
static OWNERS: Mutex<Vec<Owner>> = Mutex::new(Vec::new());

/// Lists the descriptors of something, or gives `None` once that has gone.
type Owner = Box<dyn Fn() -> Option<Vec<RawFd>> + Send>;

thread_local! {
    static FORKING: Cell<Option<RwLockWriteGuard<'static, ()>>> = const { Cell::new(None) };
}

/// Threads that race here may each add the handlers, so the handlers bear being run twice.
fn watch_forks() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(Ordering::Acquire) {
        // SAFETY: the handlers are plain functions, and glibc removes them with this library.
        let code = unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
        assert_eq!(code, 0, "there is memory for a fork handler");
        WATCHING.store(true, Ordering::Release);
    }
}

extern "C" fn prepare() {
    let lock = || GATE.write().unwrap_or_else(PoisonError::into_inner);
    FORKING.set(Some(FORKING.take().unwrap_or_else(lock)));
}

extern "C" fn in_parent() {
    FORKING.take();
}

/// The child's copy of a socket would keep the connection open after the parent has closed it.
extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    for owner in OWNERS.lock().drain(..) {
        for fd in owner().unwrap_or_default() {
            // SAFETY: what owns it belongs to a thread that this process lacks, so it is never used.
            unsafe { libc::close(fd) };
        }
    }
    FORKING.take();
}

/// Holds off forks while `work` runs. It must be brief, and must not come here again.
pub(crate) fn between_forks<T>(work: impl FnOnce() -> T) -> T {
    watch_forks();
    let _gate = GATE.read().unwrap_or_else(PoisonError::into_inner);
    work()
}

/// Has children close what `descriptors` lists. Call this, and change that list, only
/// [`between_forks`].
pub(crate) fn close_in_children(descriptors: impl Fn() -> Option<Vec<RawFd>> + Send + 'static) {
    let mut owners = OWNERS.lock();
    owners.retain(|owner| owner().is_some());
    owners.push(Box::new(descriptors));
}

/// A value that a child finds whole and unlocked.
pub(crate) struct Inherited<T>(Mutex<T>);

impl<T> Inherited<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// `work` runs [`between_forks`], so it returns what must be dropped.
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        between_forks(|| work(&mut self.0.lock()))
    }
}

/// A value that each process makes for itself on first use.
pub(crate) struct PerProcess<T> {
    slot: AtomicPtr<(u64, T)>,
    _owns: PhantomData<T>,
}

impl<T> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self { slot: AtomicPtr::new(ptr::null_mut()), _owns: PhantomData }
    }

    fn own(&self, slot: *mut (u64, T)) -> Option<&T> {
        // SAFETY: a slot that has been published is freed only with `self`.
        let (generation, value) = unsafe { slot.as_ref() }?;
        (*generation == GENERATION.load(Ordering::Relaxed)).then_some(value)
    }
}

impl<T: Default + Send + Sync> PerProcess<T> {
    pub(crate) fn get(&self) -> &T {
        loop {
            let old = self.slot.load(Ordering::Acquire);
            if let Some(value) = self.own(old) {
                return value;
            }
            watch_forks();
            let new = Box::into_raw(Box::new((GENERATION.load(Ordering::Relaxed), T::default())));
            if self.slot.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let slot = *self.slot.get_mut();
        if self.own(slot).is_some() {
            // SAFETY: `get` boxed it in this process, and no borrow outlives `self`.
            drop(unsafe { Box::from_raw(slot) });
        }
    }
}
