//! The table of a target's devices, which any thread reads with no lock.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};

use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::Traffic;
use sluicefs_proto::nvme::NamespaceList;

use crate::DeviceUsage;

/// It only grows, so a namespace's number never goes to a second device.
pub(crate) struct Devices {
    slots: Box<[OnceLock<Gauge>]>,
    count: AtomicU16,
}

/// A device's usage, which its reactor publishes for every other thread.
pub(crate) struct Gauge {
    pub id: DeviceId,
    /// The reactor that has its store.
    pub owner: u16,
    capacity_bytes: u64,
    used_bytes: AtomicU64,
    shards: AtomicU64,
    /// The fields of a `Traffic`, in order.
    traffic: [AtomicU64; 4],
    failed: AtomicBool,
    removed: AtomicBool,
    /// Only a node's ticket can take `used_bytes` past this.
    client_limit_bytes: AtomicU64,
}

impl Default for Devices {
    fn default() -> Self {
        Self {
            slots: (0..NamespaceList::CAPACITY).map(|_| OnceLock::new()).collect(),
            count: 0.into(),
        }
    }
}

impl Devices {
    /// Those that have been removed included.
    pub fn count(&self) -> u16 {
        self.count.load(Acquire)
    }

    pub fn is_full(&self) -> bool {
        usize::from(self.count()) == self.slots.len()
    }

    /// Fills the next slot, for the reactors. Hosts see it once it is `reveal`ed. One thread at a
    /// time adds devices.
    pub fn prepare(&self, usage: DeviceUsage, owner: u16) -> u16 {
        let gauge = Gauge {
            id: usage.id,
            owner,
            capacity_bytes: usage.capacity_bytes,
            used_bytes: usage.used_bytes.into(),
            shards: usage.shards.into(),
            traffic: Default::default(),
            failed: usage.failed.into(),
            removed: false.into(),
            client_limit_bytes: u64::MAX.into(),
        };
        assert!(self.slots[usize::from(self.count())].set(gauge).is_ok(), "the last was revealed");
        self.count()
    }

    pub fn reveal(&self) {
        self.count.fetch_add(1, Release);
    }

    pub fn get(&self, index: u16) -> &Gauge {
        self.slots[usize::from(index)].get().expect("an index is that of a device")
    }

    /// Those that are served, each with its index.
    pub fn present(&self) -> impl Iterator<Item = (u16, &Gauge)> {
        (0..self.count()).map(|index| (index, self.get(index))).filter(|(_, it)| !it.is_removed())
    }

    pub fn find(&self, id: DeviceId) -> Option<(u16, &Gauge)> {
        self.present().find(|(_, gauge)| gauge.id == id)
    }

    /// In the shard subsystem, namespace `n` is device `n - 1`.
    pub fn of_namespace(&self, nsid: u32) -> Option<u16> {
        let index = u16::try_from(nsid.checked_sub(1)?).ok()?;
        (index < self.count() && !self.get(index).is_removed()).then_some(index)
    }
}

impl Gauge {
    pub fn publish(&self, usage: DeviceUsage) {
        self.used_bytes.store(usage.used_bytes, Relaxed);
        self.shards.store(usage.shards, Relaxed);
        let Traffic { gets, read_bytes, get_ns, written_bytes } = usage.traffic;
        for (gauge, count) in self.traffic.iter().zip([gets, read_bytes, get_ns, written_bytes]) {
            gauge.store(count, Relaxed);
        }
        if usage.failed {
            self.mark_failed();
        }
    }

    pub fn mark_failed(&self) {
        self.failed.store(true, Relaxed);
    }

    pub fn mark_removed(&self) {
        self.mark_failed();
        self.removed.store(true, Relaxed);
    }

    pub fn is_removed(&self) -> bool {
        self.removed.load(Relaxed)
    }

    pub fn limit_clients(&self, bytes: u64) {
        self.client_limit_bytes.store(bytes, Relaxed);
    }

    pub fn has_room_for_clients(&self, bytes: u32) -> bool {
        self.used_bytes.load(Relaxed) + u64::from(bytes) <= self.client_limit_bytes.load(Relaxed)
    }

    pub fn read(&self) -> DeviceUsage {
        let [gets, read_bytes, get_ns, written_bytes] =
            self.traffic.each_ref().map(|it| it.load(Relaxed));
        DeviceUsage {
            traffic: Traffic { gets, read_bytes, get_ns, written_bytes },
            id: self.id,
            capacity_bytes: self.capacity_bytes,
            used_bytes: self.used_bytes.load(Relaxed),
            shards: self.shards.load(Relaxed),
            failed: self.failed.load(Relaxed),
        }
    }
}
