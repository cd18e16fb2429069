//! A store and its lane on the caller's own thread.

use std::collections::VecDeque;

use sluicefs_fabric::BufferPool;
use sluicefs_proto::checksum::trailer_bytes;
use sluicefs_proto::nvme::ShardCommand;
use sluicefs_proto::shard::ShardError;

use super::{ChecksumCache, DeviceUsage, Finished, Job, Lane, Reply, Stop, Store};
use crate::{Drive, Error};

const RETAINED_BUFFER_BYTES: usize = 16 << 20;
const CHECKSUM_CACHE_BYTES: usize = 64 << 10;

/// A drive's store with no target around it: no thread, clock, socket or ticket. On a
/// [`MemoryDevice`](crate::MemoryDevice), the same calls give the same answers in the same order.
pub struct InlineStore {
    store: Store,
    lane: Lane,
    checksums: ChecksumCache,
    pool: BufferPool,
    done: VecDeque<(u64, Result<Reply, ShardError>)>,
}

impl InlineStore {
    /// Takes over `drive`.
    pub fn new(drive: Drive) -> Result<Self, Error> {
        let lane = drive.lane()?;
        let pool = BufferPool::new(RETAINED_BUFFER_BYTES);
        let checksums = ChecksumCache::new(CHECKSUM_CACHE_BYTES);
        Ok(Self { store: drive.into_store(), lane, checksums, pool, done: VecDeque::new() })
    }

    /// Starts `command`, whose answer will carry `tag`. `sent` is a put's data and trailer.
    pub fn submit(&mut self, tag: u64, command: ShardCommand, sent: &[u8]) {
        let expected = match command {
            ShardCommand::Put { data_bytes, .. } => {
                data_bytes as usize + trailer_bytes(data_bytes as usize)
            }
            _ => 0,
        };
        if !command.is_valid() || sent.len() != expected {
            return self.done.push_back((tag, Err(ShardError::Invalid)));
        }
        let mut buffer = self.pool.take(Job::buffer_bytes(&command));
        buffer[..sent.len()].copy_from_slice(sent);
        self.route(Job::new(tag, command, Some(buffer), None));
    }

    /// Does a little work, and returns an answer if one is ready.
    pub fn poll(&mut self) -> Option<(u64, Result<Reply, ShardError>)> {
        if let Some(Finished::Job(job)) = self.lane.poll(&mut self.checksums) {
            self.route(job);
        }
        if let Some(job) = self.store.poll() {
            self.route(job);
        }
        self.done.pop_front()
    }

    /// Whether polling can bring nothing more.
    pub fn is_idle(&self) -> bool {
        self.done.is_empty() && self.lane.is_idle() && self.store.is_idle()
    }

    /// Records that the latest puts are durable, as a target does when it has been idle a while.
    pub fn settle(&mut self) {
        self.store.settle();
    }

    /// How full the device is.
    pub fn usage(&self) -> DeviceUsage {
        self.store.usage()
    }

    fn route(&mut self, job: Job) {
        match job.next_stop() {
            Stop::Store => self.store.submit(job),
            Stop::Lane => self.lane.submit(job, &self.checksums),
            Stop::Pool => drop(job),
            Stop::Submitter => self.done.push_back((job.tag, job.into_result())),
        }
    }
}
