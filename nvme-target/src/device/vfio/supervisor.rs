//! The thread that does a drive's slow work, so that no reactor waits for it: it keeps the time for
//! commands, reads the health page, and resets the controller.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cache::Cache;
use super::container::Container;
use super::controller::{Controller, Shape};
use super::health::{Health, Identity, Monitor};
use super::pair::{Pair, out_of_service};

/// Commands are timed in ticks, not by the clock, so a process that was paused blames no drive.
const TICK: Duration = Duration::from_millis(500);
const HEALTH_TICKS: u64 = 20;

/// Dropping it shuts the drive down.
pub(super) struct Supervisor {
    pub shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

pub(super) struct Shared {
    pub name: String,
    pub shape: Shape,
    pub cache: Cache,
    pub monitor: Monitor,
    pub timeout_ticks: u64,
    pub container: Arc<Container>,
    tick: AtomicU64,
    stopping: AtomicBool,
    /// Why a queue wants a reset. It is set under that queue's lock, and cleared under all of them.
    complaint: Mutex<Option<&'static str>>,
    /// It is locked before any pair.
    control: Mutex<Control>,
}

struct Control {
    pairs: BTreeMap<u16, Arc<Mutex<Pair>>>,
    controller: Controller,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running,
    Stopped,
    /// It may still be using our memory, so none that it knows of is ever freed.
    Unstoppable,
}

impl Supervisor {
    pub fn start(
        name: String,
        mut controller: Controller,
        monitor: Monitor,
        timeout: Duration,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            name,
            shape: controller.prepare()?,
            cache: Cache::default(),
            monitor,
            timeout_ticks: timeout.as_millis().div_ceil(TICK.as_millis()).try_into().unwrap_or(1),
            container: Arc::clone(controller.function().container()),
            tick: AtomicU64::new(0),
            stopping: AtomicBool::new(false),
            complaint: Mutex::new(None),
            control: Control { pairs: BTreeMap::new(), controller, state: State::Running }.into(),
        });
        shared.read_health(&mut shared.control.lock().controller);
        let watched = Arc::clone(&shared);
        let thread = thread::Builder::new().name("drive".into()).spawn(move || watched.watch())?;
        Ok(Self { shared, thread: Some(thread) })
    }

    pub fn ask_for_reset(&self, why: &'static str) {
        *self.shared.complaint.lock() = Some(why);
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // A panic has been printed already.
            let _ = thread.join();
        }
        if self.shared.control.lock().state == State::Unstoppable {
            std::mem::forget(Arc::clone(&self.shared));
        }
    }
}

impl Shared {
    pub fn tick(&self) -> u64 {
        self.tick.load(Relaxed)
    }

    fn watch(&self) {
        let mut next_tick = Instant::now() + TICK;
        loop {
            thread::park_timeout(next_tick.saturating_duration_since(Instant::now()));
            let mut control = self.control.lock();
            if self.stopping.load(Relaxed) || control.state != State::Running {
                return;
            }
            let complaint = *self.complaint.lock();
            if let Some(why) = complaint.or_else(|| control.controller.fault()) {
                self.reset(&mut control, why);
            } else if Instant::now() >= next_tick {
                next_tick = Instant::now() + TICK;
                if (self.tick.fetch_add(1, Relaxed) + 1).is_multiple_of(HEALTH_TICKS) {
                    self.read_health(&mut control.controller);
                }
            }
        }
    }

    fn read_health(&self, controller: &mut Controller) {
        let health = controller.health().ok().map(|log| Health::from(&log));
        let before = self.monitor.update(|report| std::mem::replace(&mut report.health, health));
        let (Some(now), before) = (health, before.unwrap_or_default()) else { return };
        if now.critical_warning & !before.critical_warning != 0 {
            let warnings = now.warnings().join(", ");
            tracing::warn!("{} warns: {warnings}; check the drive", self.name);
        }
        if now.media_errors > before.media_errors {
            tracing::warn!(
                "{} counts {} media errors; check the drive",
                self.name,
                now.media_errors
            );
        }
    }

    fn reset(&self, control: &mut Control, why: &str) {
        let (Control { pairs, controller, state }, name) = (control, &self.name);
        tracing::warn!("{name} {why}, so it is being reset; check the drive");
        let mut pairs: Vec<_> = pairs.values().map(|pair| pair.lock()).collect();
        *self.complaint.lock() = None;
        self.monitor.update(|report| report.resets += 1);
        // Answers that have not been taken are dropped, and those commands are sent again.
        let stopped = controller.stop();
        let has_stopped = stopped.is_ok();
        let restarted = stopped.and_then(|()| {
            pairs.iter_mut().for_each(|pair| pair.restart());
            controller.start()?;
            let identity = Identity::from(&controller.identify()?);
            if identity != self.monitor.report().identity || controller.prepare()? != self.shape {
                return Err(io::Error::other("it is not the drive that it was"));
            }
            pairs.iter_mut().try_for_each(|pair| controller.create_queues(&mut pair.ring))
        });
        if let Err(error) = restarted {
            tracing::error!("{name} is out of service, since {error}; replace the drive");
            let is_quiet = has_stopped && controller.stop().is_ok();
            *state = if is_quiet { State::Stopped } else { State::Unstoppable };
            pairs.iter_mut().for_each(|pair| pair.close(has_stopped));
            self.monitor.update(|report| report.health = None);
        } else if self.shape.has_write_cache && self.cache.note_reset() {
            tracing::error!(
                "{name} may have lost the writes in its cache, so all its I/O now fails; restart \
                 what serves it"
            );
        }
    }

    pub fn add_pair(&self) -> io::Result<Arc<Mutex<Pair>>> {
        let (mut control, most) = (self.control.lock(), self.shape.queue_pairs);
        if control.state != State::Running {
            return Err(out_of_service());
        }
        let id = (1..=most).find(|id| !control.pairs.contains_key(id)).ok_or_else(|| {
            io::Error::other(format!("its {most} queue pairs allow only {} reactors", most - 1))
        })?;
        let mut ring = control.controller.new_ring(id)?;
        let created = control.controller.create_queues(&mut ring);
        let pair = Arc::new(Mutex::new(Pair::new(ring, self.shape)));
        control.pairs.insert(id, Arc::clone(&pair));
        if let Err(error) = created {
            // Half of it may exist.
            drop(control);
            self.remove_pair(pair);
            return Err(error);
        }
        Ok(pair)
    }

    /// The drive must have none of its commands.
    pub fn remove_pair(&self, pair: Arc<Mutex<Pair>>) {
        let mut control = self.control.lock();
        let id = pair.lock().ring.id;
        control.pairs.remove(&id);
        if control.state == State::Running && control.controller.delete_queues(id).is_err() {
            self.reset(&mut control, "did not delete a queue");
        }
        let pair = Arc::into_inner(pair).expect("only its queue had it").into_inner();
        control.controller.recycle(pair.ring);
    }
}
