//! The shard subsystem: its namespaces, its limits and its table of controllers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use sluicefs_fabric::target::TargetOptions;
use sluicefs_proto::id::DeviceId;
use sluicefs_proto::nvme::MAX_CONTROLLER_ID;
use sluicefs_proto::ticket::TicketKey;

use super::shared::{Controller, HostName};
use crate::DeviceUsage;

pub(crate) struct Subsystem {
    pub ticket_key: TicketKey,
    pub queue: TargetOptions,
    pub stall_timeout: Duration,
    /// Namespace `n` is device `n - 1`.
    pub devices: Vec<Gauge>,
    /// Locked only to connect and to disconnect.
    controllers: Mutex<Controllers>,
}

#[derive(Default)]
struct Controllers {
    by_id: BTreeMap<u16, Arc<Controller>>,
    last_id: u16,
}

/// A device's usage, which its reactor publishes for every other thread.
pub(crate) struct Gauge {
    id: DeviceId,
    capacity_bytes: u64,
    used_bytes: AtomicU64,
    shards: AtomicU64,
    failed: AtomicBool,
}

impl Gauge {
    pub fn new(usage: DeviceUsage) -> Self {
        Self {
            id: usage.id,
            capacity_bytes: usage.capacity_bytes,
            used_bytes: usage.used_bytes.into(),
            shards: usage.shards.into(),
            failed: usage.failed.into(),
        }
    }

    pub fn publish(&self, usage: DeviceUsage) {
        self.used_bytes.store(usage.used_bytes, Relaxed);
        self.shards.store(usage.shards, Relaxed);
        if usage.failed {
            self.mark_failed();
        }
    }

    pub fn mark_failed(&self) {
        self.failed.store(true, Relaxed);
    }

    pub fn read(&self) -> DeviceUsage {
        DeviceUsage {
            id: self.id,
            capacity_bytes: self.capacity_bytes,
            used_bytes: self.used_bytes.load(Relaxed),
            shards: self.shards.load(Relaxed),
            failed: self.failed.load(Relaxed),
        }
    }
}

impl Subsystem {
    pub fn new(ticket_key: TicketKey, stall_timeout: Duration, devices: Vec<Gauge>) -> Self {
        let (queue, controllers) = (TargetOptions::default(), Mutex::default());
        Self { ticket_key, queue, stall_timeout, devices, controllers }
    }

    pub(super) fn namespaces(&self) -> u32 {
        u32::try_from(self.devices.len()).expect("a target has few devices")
    }

    pub(super) fn device_index(&self, nsid: u32) -> Option<u16> {
        let index = u16::try_from(nsid.checked_sub(1)?).ok()?;
        (usize::from(index) < self.devices.len()).then_some(index)
    }

    /// Ids go round, so that one is reused as late as possible.
    pub(super) fn add_controller(&self, host: HostName) -> Option<Arc<Controller>> {
        let controllers = &mut *self.controllers.lock();
        let mut ids = (controllers.last_id + 1..=MAX_CONTROLLER_ID).chain(1..=controllers.last_id);
        let id = ids.find(|id| !controllers.by_id.contains_key(id))?;
        let controller = Arc::new(Controller::new(id, host));
        controllers.by_id.insert(id, Arc::clone(&controller));
        controllers.last_id = id;
        Some(controller)
    }

    pub(super) fn controller(&self, id: u16) -> Option<Arc<Controller>> {
        self.controllers.lock().by_id.get(&id).cloned()
    }

    pub(super) fn remove_controller(&self, id: u16) {
        self.controllers.lock().by_id.remove(&id);
    }
}
