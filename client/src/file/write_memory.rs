//! The memory that written data holds until it is on the devices.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use event_listener::Event;

/// Two accounts. A writer can wait for chunks that are being put, but waiting for chunks that
/// other files are still filling would stall it, so past that limit it sends its own off instead.
#[derive(Clone)]
pub struct WriteMemory {
    pub(super) filling: Arc<Account>,
    pub(super) putting: Arc<Account>,
}

pub(super) struct Account {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
    released: Event,
}

/// Counts against its account until it is dropped.
pub(super) struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

impl WriteMemory {
    pub fn new(limit_bytes: usize) -> Self {
        let account = || {
            Arc::new(Account {
                limit_bytes,
                used_bytes: AtomicUsize::new(0),
                released: Event::new(),
            })
        };
        Self { filling: account(), putting: account() }
    }

    pub fn unused_bytes(&self) -> usize {
        let unused =
            |it: &Account| it.limit_bytes.saturating_sub(it.used_bytes.load(Ordering::SeqCst));
        unused(&self.filling) + unused(&self.putting)
    }
}

impl Account {
    /// Never waits, so each writer can overdraw by what one call holds.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.used_bytes.fetch_add(bytes, Ordering::SeqCst);
        Charge { account: Arc::clone(self), bytes }
    }

    pub fn is_overdrawn(&self) -> bool {
        self.used_bytes.load(Ordering::SeqCst) > self.limit_bytes
    }

    pub async fn wait_for_room(&self) {
        while self.is_overdrawn() {
            let released = self.released.listen();
            if self.is_overdrawn() {
                released.await;
            }
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.used_bytes.fetch_sub(self.bytes, Ordering::SeqCst);
        self.account.released.notify(usize::MAX);
    }
}
