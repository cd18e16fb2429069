//! Counting what a client does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sluicefs_proto::limits::MAX_METERED_USERS;
use sluicefs_proto::message::{Effort, Statistics, UserEffort};

use crate::lock::Mutex;

/// The last is for reads of over two minutes.
const TIME_CLASSES: usize = 28;

#[derive(Default)]
pub struct Meter {
    client: u64,
    read_bytes: AtomicU64,
    read_ns: AtomicU64,
    read_times: [AtomicU64; TIME_CLASSES],
    written_bytes: AtomicU64,
    local_bytes: AtomicU64,
    local: Timed,
    queries: Timed,
    users: Mutex<BTreeMap<u32, Arc<UserMeter>>>,
}

/// The bytes that one user's programs have read and written.
#[derive(Default)]
pub struct UserMeter {
    read_bytes: AtomicU64,
    written_bytes: AtomicU64,
}

impl UserMeter {
    pub fn note_read(&self, bytes: usize) {
        self.read_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub fn note_write(&self, bytes: usize) {
        self.written_bytes.fetch_add(bytes as u64, Relaxed);
    }
}

#[derive(Default)]
struct Timed {
    count: AtomicU64,
    ns: AtomicU64,
}

impl Timed {
    fn add(&self, took: Duration) {
        self.count.fetch_add(1, Relaxed);
        self.ns.fetch_add(took.as_nanos().try_into().unwrap_or(0), Relaxed);
    }
}

impl Meter {
    pub fn new(client: u64) -> Self {
        Self { client, ..Self::default() }
    }

    pub fn note_read(&self, took: Duration, bytes: usize) {
        let class = took.as_micros().checked_ilog2().unwrap_or(0) as usize;
        self.read_times[class.min(TIME_CLASSES - 1)].fetch_add(1, Relaxed);
        self.read_bytes.fetch_add(bytes as u64, Relaxed);
        self.read_ns.fetch_add(took.as_nanos().try_into().unwrap_or(0), Relaxed);
    }

    pub fn note_write(&self, bytes: usize) {
        self.written_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub fn note_local_read(&self, took: Duration, bytes: usize) {
        self.local.add(took);
        self.local_bytes.fetch_add(bytes as u64, Relaxed);
    }

    /// When there are too many, one with no open file makes way.
    pub fn user(&self, uid: u32) -> Arc<UserMeter> {
        let mut users = self.users.lock();
        if users.len() >= MAX_METERED_USERS && !users.contains_key(&uid) {
            let idle =
                users.iter().find(|(_, meter)| Arc::strong_count(meter) == 1).map(|(&uid, _)| uid);
            let Some(idle) = idle else { return Arc::default() };
            users.remove(&idle);
        }
        Arc::clone(users.entry(uid).or_default())
    }

    pub fn users(&self) -> Vec<UserEffort> {
        let effort = |(&uid, meter): (&u32, &Arc<UserMeter>)| {
            let (read_bytes, written_bytes) =
                (meter.read_bytes.load(Relaxed), meter.written_bytes.load(Relaxed));
            UserEffort { uid, effort: Some(Effort { read_bytes, written_bytes, operations: 0 }) }
        };
        self.users.lock().iter().map(effort).collect()
    }

    pub fn note_query(&self, took: Duration) {
        self.queries.add(took);
    }

    pub fn read(&self) -> Statistics {
        let read_times: Vec<u64> =
            self.read_times.iter().map(|count| count.load(Relaxed)).collect();
        Statistics {
            client: self.client,
            reads: read_times.iter().sum(),
            read_bytes: self.read_bytes.load(Relaxed),
            read_times,
            read_ns: self.read_ns.load(Relaxed),
            written_bytes: self.written_bytes.load(Relaxed),
            local_bytes: self.local_bytes.load(Relaxed),
            local_reads: self.local.count.load(Relaxed),
            local_ns: self.local.ns.load(Relaxed),
            queries: self.queries.count.load(Relaxed),
            query_ns: self.queries.ns.load(Relaxed),
            ..Statistics::default()
        }
    }
}
