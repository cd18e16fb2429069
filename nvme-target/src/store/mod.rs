//! The shard store. It has no thread: jobs go in, and polling brings them out. Only
//! [`Store::time_reads`] reads a clock, and nothing but a statistic depends on that.
//!
//! A device has one [`Store`], which owns its index, allocator and journal and moves no shard data,
//! and any number of [`Lane`]s, which move data and own nothing. A [`Job`] travels between them.
//!
//! The index always matches what has been appended to the journal, durable or not. So no put,
//! delete or list is answered before everything appended ahead of it is durable.

mod allocator;
mod checksum_cache;
mod extent;
mod geometry;
mod index;
mod inline;
mod job;
mod journal;
mod lane;
mod page;
mod recovery;
mod replay;
mod shard;
mod superblock;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use sluicefs_fabric::{Buffer, BufferPool};
use sluicefs_proto::id::{DeviceId, Generation};
use sluicefs_proto::message::Traffic;
use sluicefs_proto::nvme::{LIST_BYTES, ShardCommand, encode_entries};
use sluicefs_proto::shard::{MAX_LIST_ENTRIES, ShardEntry, ShardError, ShardId};

use self::allocator::Allocator;
pub(crate) use self::checksum_cache::ChecksumCache;
use self::extent::Extents;
use self::index::Index;
pub use self::inline::InlineStore;
pub use self::job::Reply;
use self::job::{Comparison, Step};
pub(crate) use self::job::{Job, Stop};
use self::journal::{CommitNumber, Journal};
pub(crate) use self::lane::{BlockIo, Finished, Lane};
use self::page::Change;
pub use self::recovery::Recovery;
use self::shard::Shard;
pub(crate) use self::shard::stored_bytes;
pub(crate) use self::superblock::{FORMAT_VERSION, has_magic};
use crate::device::BLOCK_BYTES;

/// How full a device is, and whether it works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceUsage {
    /// Which device.
    pub id: DeviceId,
    /// Its room for shards.
    pub capacity_bytes: u64,
    /// How much of that is taken, by whole blocks, checksums included.
    pub used_bytes: u64,
    /// How many shards it holds.
    pub shards: u64,
    /// Whether it has failed, and so serves only gets.
    pub failed: bool,
    /// Its gets and puts since the target started. A get's time is that of the device alone.
    pub traffic: Traffic,
}

pub(crate) struct Store {
    name: String,
    index: Index,
    allocator: Allocator,
    journal: Journal,
    failed: bool,
    /// Whether the last commit holds a put, which a restart would drop as torn if it had rotted.
    unsettled: bool,
    /// The room in the index that is promised to puts whose data is being written.
    promised_records: u64,
    /// The shards that lanes are reading, by first block.
    pins: HashMap<u64, Pin>,
    /// Jobs that wait for a commit with room for their records.
    crowded_out: VecDeque<Job>,
    /// Answers, and the space of deleted shards, that wait for a commit to be durable.
    uncommitted: VecDeque<(CommitNumber, Job)>,
    ready: VecDeque<Job>,
    listing: Vec<ShardEntry>,
    traffic: Traffic,
    /// How many reads the lanes have, and since when they have had so many.
    reading: u64,
    timed: Option<(u64, Instant)>,
}

#[derive(Default)]
struct Pin {
    readers: u32,
    /// The shard's delete is durable, so the last reader frees its space.
    deleted: bool,
}

/// A buffer from no reactor's pool.
fn own_buffer(bytes: usize) -> Buffer {
    BufferPool::new(0).take(bytes)
}

fn entry((key, Shard { generation, data_bytes, .. }): (u128, Shard)) -> ShardEntry {
    ShardEntry { id: ShardId::from_key(key), generation, data_bytes }
}

impl Store {
    fn new(name: &str, index: Index, allocator: Allocator, journal: Journal) -> Self {
        Self {
            name: name.to_owned(),
            index,
            allocator,
            journal,
            failed: false,
            unsettled: false,
            promised_records: 0,
            pins: HashMap::new(),
            crowded_out: VecDeque::new(),
            uncommitted: VecDeque::new(),
            ready: VecDeque::new(),
            listing: Vec::with_capacity(MAX_LIST_ENTRIES),
            traffic: Traffic::default(),
            reading: 0,
            timed: None,
        }
    }

    pub fn usage(&self) -> DeviceUsage {
        let superblock = self.journal.superblock();
        let data = superblock.geometry.data();
        let blocks = data.end - data.start;
        let capacity = blocks.saturating_sub(superblock.geometry.label_room());
        DeviceUsage {
            id: superblock.device,
            capacity_bytes: capacity * BLOCK_BYTES as u64,
            used_bytes: capacity.min(blocks - self.allocator.free_blocks()) * BLOCK_BYTES as u64,
            shards: self.index.shards(),
            failed: self.failed,
            traffic: self.traffic,
        }
    }

    /// Adds up the time that reads take. Call it whenever jobs have come or gone.
    pub fn time_reads(&mut self) {
        if self.timed.map_or(0, |(reading, _)| reading) != self.reading {
            let now = Instant::now();
            if let Some((reading, since)) = self.timed.replace((self.reading, now)) {
                let each_ns = u64::try_from((now - since).as_nanos()).unwrap_or(0);
                self.traffic.get_ns =
                    self.traffic.get_ns.wrapping_add(reading.wrapping_mul(each_ns));
            }
        }
    }

    /// The index from `first` on, reserved keys included.
    pub fn entries_from(&self, first: ShardId) -> impl Iterator<Item = ShardEntry> {
        self.index.from(first.key()).map(entry)
    }

    /// The same entries, each with the first block and the length of its parts on the device.
    pub fn extents_from(&self, first: ShardId) -> impl Iterator<Item = (ShardId, Vec<(u64, u64)>)> {
        self.index.from(first.key()).map(|(key, shard)| {
            let parts = shard.extents.as_slice().iter().map(|it| (it.start, it.blocks.into()));
            (ShardId::from_key(key), parts.collect())
        })
    }

    pub fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.journal.readiness()
    }

    /// Whether polling can bring nothing more.
    pub fn is_idle(&self) -> bool {
        self.ready.is_empty() && (self.failed || self.journal.is_idle())
    }

    /// Lets go of the device, and serves nothing more.
    pub fn disconnect_if_idle(&mut self) {
        if self.is_idle() {
            self.failed = true;
            self.journal.disconnect();
        }
    }

    /// Commits once more if the last commit holds a put. A restart then knows that the put was
    /// durable, and keeps it even if it has rotted. Call it when puts have paused.
    pub fn settle(&mut self) {
        if self.is_idle() && std::mem::take(&mut self.unsettled) {
            self.journal.want_commit();
        }
    }

    /// Settles, and waits for that. Commands under way may take effect, and are not answered.
    pub fn close(mut self) {
        // The last commit must hold no put, so one that does is not shared with the settling.
        for settling in [false, self.unsettled] {
            if settling {
                self.journal.want_commit();
            }
            if !self.failed
                && let Err(error) = self.journal.finish(&self.index)
            {
                self.fail(&error);
            }
        }
    }

    /// Takes a job whose next stop is the store.
    pub fn submit(&mut self, job: Job) {
        let records = match (&job.step, job.command) {
            (Step::Written(_) | Step::Compared(_), _) => job.shard().records(),
            (Step::Begin, ShardCommand::Delete { .. }) => 1,
            _ => return self.handle(job),
        };
        if self.failed || (self.crowded_out.is_empty() && self.journal.has_room(records)) {
            self.handle(job);
        } else {
            self.crowded_out.push_back(job);
        }
    }

    /// Returns a job that is ready for its next stop. A commit starts only here, so everything
    /// submitted between two polls can share it.
    pub fn poll(&mut self) -> Option<Job> {
        while self.ready.is_empty() && !self.failed {
            let durable = self.journal.durable();
            if let Err(error) = self.journal.advance(&self.index) {
                self.fail(&error);
            }
            while let Some((_, job)) =
                self.uncommitted.pop_front_if(|(commit, _)| *commit <= self.journal.durable())
            {
                self.answer(job);
            }
            // A device that is polled anyway may answer at once. Going on to the next commit would
            // then run a whole checkpoint in this one call.
            let must_start_next = self.journal.durable() > durable && self.readiness().is_some();
            if !self.admit_crowded_out() && !must_start_next {
                break;
            }
        }
        self.ready.pop_front()
    }

    /// Returns whether there was room for any.
    fn admit_crowded_out(&mut self) -> bool {
        let waiting = self.crowded_out.len();
        while let Some(job) = self.crowded_out.pop_front_if(|job| {
            self.failed || self.journal.has_room(job.shard.as_ref().map_or(1, Shard::records))
        }) {
            self.handle(job);
        }
        self.crowded_out.len() < waiting
    }

    fn handle(&mut self, mut job: Job) {
        match (std::mem::replace(&mut job.step, Step::Begin), job.command) {
            (Step::Unpin, _) => self.unpin(&job.shard().extents),
            (Step::Written(result), _) => self.enter(job, result),
            (Step::Compared(comparison), ShardCommand::Put { generation, .. }) => {
                self.confirm(job, generation, comparison);
            }
            (Step::Begin, ShardCommand::Get { offset, length, .. }) => {
                self.traffic.gets += 1;
                self.traffic.read_bytes += u64::from(length);
                self.begin_get(job, offset + length);
            }
            (Step::Begin | Step::Flush, _) if self.failed => {
                self.refuse(job, ShardError::DeviceFailed)
            }
            (Step::Flush, _) => {
                self.journal.want_commit();
                let data = 0..job.buffer.as_ref().map_or(0, |buffer| buffer.len());
                self.answer_when_durable(
                    job.then(Step::Done(Ok(Reply { data, ..Reply::default() }))),
                );
            }
            (Step::Begin, ShardCommand::Put { generation, data_bytes, .. }) => {
                self.traffic.written_bytes += u64::from(data_bytes);
                self.begin_put(job, generation, data_bytes);
            }
            (Step::Begin, ShardCommand::Delete { generation, .. }) => self.delete(job, generation),
            (Step::Begin, ShardCommand::List { .. }) => self.list(job),
            _ => panic!("the job's next stop is not the store"),
        }
    }

    fn begin_get(&mut self, job: Job, end: u32) {
        match self.index.get(job.key()) {
            Some(shard) if end <= shard.data_bytes => self.pin(job, shard, Step::Read),
            Some(_) => self.refuse(job, ShardError::Invalid),
            // A failed store's index may lack shards, so it does not claim that one is absent.
            None if self.failed => self.refuse(job, ShardError::DeviceFailed),
            None => self.refuse(job, ShardError::NotFound),
        }
    }

    fn begin_put(&mut self, mut job: Job, generation: Generation, data_bytes: u32) {
        if let Some(known) = self.index.get(job.key()) {
            if job.is_reservation || (known.data_bytes, known.digest) != (data_bytes, job.digest) {
                return self.refuse(job, ShardError::Conflict);
            }
            return self.pin(job, known, Step::Compare);
        }
        let Some(extents) = self.allocator.allocate(Shard::blocks_for(data_bytes)) else {
            return self.refuse(job, ShardError::NoSpace);
        };
        let shard = Shard { data_bytes, digest: job.digest, generation, extents };
        let geometry = self.journal.superblock().geometry;
        let is_label = job.key() >= ShardId::RESERVED_KEYS && !job.is_reservation;
        let spared = if is_label { 0 } else { geometry.label_room() };
        if shard.records() > geometry.commit_records.into()
            || self.allocator.free_blocks() < spared
            || self.index.records() + self.promised_records + shard.records() + spared
                > geometry.index_records
        {
            self.allocator.free(&shard.extents);
            return self.refuse(job, ShardError::NoSpace);
        }
        self.promised_records += shard.records();
        job.shard = Some(shard);
        self.ready.push_back(job.then(Step::Write));
    }

    /// Enters a new shard whose data has been written.
    fn enter(&mut self, mut job: Job, written: io::Result<()>) {
        let shard = job.shard.take().expect("a put has allocated a shard");
        self.promised_records -= shard.records();
        if written.is_ok() && !self.failed && self.index.get(job.key()).is_none() {
            if job.is_reservation {
                // Recovery has no checksum to hold a volume's blocks to.
                self.record(Change::Keep(job.key(), shard));
                return self.answer_when_durable(job.succeed());
            }
            self.record(Change::Put(job.key(), shard));
            self.unsettled = true;
            let buffer = job.buffer.take();
            self.ready.push_back(Job { buffer, shard: None, step: Step::Release, ..job });
            return self.answer_when_durable(job.succeed());
        }
        // No record names these blocks, so they are free at once.
        self.allocator.free(&shard.extents);
        match written {
            // Another put of the id came first, or the store has failed. Starting over covers both.
            Ok(()) => self.handle(job),
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                tracing::warn!("the disk under {} is full; free some space on it", self.name);
                self.refuse(job, ShardError::NoSpace);
            }
            Err(error) => {
                self.fail(&error);
                self.refuse(job, ShardError::DeviceFailed);
            }
        }
    }

    /// Concludes a put that was compared with the shard of the same id.
    fn confirm(&mut self, mut job: Job, generation: Generation, comparison: Comparison) {
        let compared = job.shard.take().expect("the put has pinned a shard");
        // The pin kept these blocks from every other shard, so they tell that it is the same one.
        let current = self.index.get(job.key()).filter(|shard| shard.extents == compared.extents);
        self.unpin(&compared.extents);
        match &comparison {
            Comparison::Mended(Ok(())) => self.journal.want_commit(),
            Comparison::Mended(Err(error)) => self.fail(error),
            Comparison::Same | Comparison::Different => {}
        }
        match (current, comparison) {
            _ if self.failed => self.refuse(job, ShardError::DeviceFailed),
            (None, _) => self.handle(job),
            (Some(_), Comparison::Different) => self.refuse(job, ShardError::Conflict),
            (Some(shard), _) => {
                if generation > shard.generation {
                    self.record(Change::Keep(job.key(), Shard { generation, ..shard }));
                }
                self.answer_when_durable(job.succeed());
            }
        }
    }

    fn delete(&mut self, mut job: Job, generation: Generation) {
        job.shard = self.index.get(job.key()).filter(|shard| shard.generation <= generation);
        if job.shard.is_some() {
            self.record(Change::Delete(job.key()));
        }
        self.answer_when_durable(job.succeed());
    }

    fn list(&mut self, mut job: Job) {
        let shards =
            self.index.from(job.key()).take_while(|(key, _)| *key < ShardId::RESERVED_KEYS);
        self.listing.clear();
        self.listing.extend(shards.take(MAX_LIST_ENTRIES).map(entry));
        encode_entries(&self.listing, job.bytes_mut());
        let entries = u32::try_from(self.listing.len()).expect("a listing is short");
        let reply = Reply { data: 0..LIST_BYTES, entries, ..Reply::default() };
        self.answer_when_durable(job.then(Step::Done(Ok(reply))));
    }

    fn record(&mut self, change: Change) {
        self.journal.append(&change);
        self.index.apply(change);
    }

    fn refuse(&mut self, job: Job, error: ShardError) {
        self.ready.push_back(job.fail(error));
    }

    fn answer_when_durable(&mut self, job: Job) {
        match self.journal.latest() {
            commit if commit <= self.journal.durable() => self.answer(job),
            commit => self.uncommitted.push_back((commit, job)),
        }
    }

    /// Releases an answer that is durable. A job that still has a shard has deleted it.
    fn answer(&mut self, mut job: Job) {
        if let Some(deleted) = job.shard.take() {
            match self.pins.get_mut(&deleted.extents.first_block()) {
                Some(pin) => pin.deleted = true,
                None => self.allocator.free(&deleted.extents),
            }
        }
        self.ready.push_back(job);
    }

    fn pin(&mut self, mut job: Job, shard: Shard, step: Step) {
        self.pins.entry(shard.extents.first_block()).or_default().readers += 1;
        self.reading += 1;
        job.shard = Some(shard);
        self.ready.push_back(job.then(step));
    }

    fn unpin(&mut self, extents: &Extents) {
        let pin = self.pins.get_mut(&extents.first_block()).expect("the shard is pinned");
        pin.readers -= 1;
        self.reading -= 1;
        if pin.readers == 0 && self.pins.remove(&extents.first_block()).is_some_and(|p| p.deleted) {
            self.allocator.free(extents);
        }
    }

    /// Stops all writing. After a failed flush nobody knows what the device has kept, and a second
    /// flush could succeed without the data.
    fn fail(&mut self, error: &io::Error) {
        if !std::mem::replace(&mut self.failed, true) {
            tracing::error!(
                "{} failed a write or flush ({error}) and now serves only gets; replace the \
                 drive, or check it and restart the node",
                self.name
            );
        }
        let unanswered = self.uncommitted.drain(..);
        self.ready.extend(unanswered.map(|(_, job)| job.fail(ShardError::DeviceFailed)));
        self.admit_crowded_out();
    }
}

#[cfg(test)]
mod tests;
