//! Keeping to a share of a token's bandwidth. Nodes refuse a client that does not.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::environment::Clock;

/// The most that is saved up while idle.
const BURST: Duration = Duration::from_millis(250);
/// A new share takes effect within a step.
const STEPS_A_SECOND: u64 = 5;

#[derive(Default)]
pub struct Pacer {
    /// Zero: no limit.
    bytes_per_second: AtomicU64,
    /// The time by which all that has been let through is paid for. Callers queue for it.
    paid: async_lock::Mutex<Duration>,
}

impl Pacer {
    pub fn set_rate(&self, bytes_per_second: u64) {
        self.bytes_per_second.store(bytes_per_second, Relaxed);
    }

    /// Returns when it is the turn of these bytes.
    pub async fn admit(&self, clock: &dyn Clock, mut bytes: u64) {
        if self.bytes_per_second.load(Relaxed) == 0 {
            return;
        }
        let mut paid = self.paid.lock().await;
        while let rate @ 1.. = self.bytes_per_second.load(Relaxed)
            && bytes > 0
        {
            let part = bytes.min(rate.div_ceil(STEPS_A_SECOND));
            let now = clock.now();
            *paid = (*paid).max(now.saturating_sub(BURST))
                + Duration::from_nanos(part * 1_000_000_000 / rate);
            if *paid > now {
                clock.sleep(*paid - now).await;
            }
            bytes -= part;
        }
    }
}
