//! The data path of one reactor on one device: it reads, writes and verifies the blocks that the
//! store has given to a job, and carries volumes' I/O. It needs no index, so every reactor has one.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use slab::Slab;
use sluicefs_fabric::Buffer;
use sluicefs_proto::nvme::ShardCommand;
use sluicefs_proto::shard::{ShardError, ShardId};

use super::checksum_cache::ChecksumCache;
use super::job::{Comparison, Job, Reply, Step};
use super::own_buffer;
use super::shard::stored_bytes;
use crate::device::{BLOCK_BYTES, Device, Gone, Io, IoKind, Queue, Span, Spans};

/// Zeros that a device must be sent are written this many blocks at a time.
const ZERO_BLOCKS: usize = 256;

/// I/O on the blocks of a volume.
pub(crate) struct BlockIo {
    /// The submitter's own mark.
    pub tag: u64,
    pub kind: IoKind,
    pub buffer: Option<Buffer>,
    pub spans: Spans,
    /// A zeroing that may be left undone if the device has no quick way to do it.
    pub is_advice: bool,
}

/// What a lane gives back.
pub(crate) enum Finished {
    Job(Job),
    Block { tag: u64, kind: IoKind, buffer: Option<Buffer>, result: io::Result<()> },
}

#[expect(clippy::large_enum_variant, reason = "a box would cost an allocation for each job")]
enum Owner {
    Job(Job),
    Block { tag: u64, is_advice: bool },
}

pub(crate) struct Lane {
    name: String,
    queue: Box<dyn Queue>,
    /// Whose each operation on the device is, by its tag.
    owners: Slab<Owner>,
    /// A comparison needs a second buffer. They are rare, so they take turns, which bounds that
    /// memory with no second wait for the reactor's buffers, and so no deadlock.
    comparing: bool,
    to_compare: VecDeque<Job>,
    /// Zeroings that must be written out take turns for the same reason. The first is under way.
    to_zero: VecDeque<(usize, Spans)>,
    /// Follows the get that was returned last.
    unpin: Option<Job>,
}

fn wanted(job: &Job) -> Range<usize> {
    let ShardCommand::Get { offset, length, .. } = job.command else { panic!("only gets read") };
    offset as usize..offset as usize + length as usize
}

/// Puts a get's checksums in its buffer. Returns whether that saves a read.
fn recall_checksums(job: &mut Job, cache: &ChecksumCache) -> bool {
    let (key, digest, mut is_recalled) = (job.key(), job.shard().digest, false);
    for (block, place) in job.shard().plan(wanted(job)).distant_checksums() {
        let Some(cached) = cache.get((key, digest, block)) else { return false };
        job.bytes_mut()[place].copy_from_slice(cached);
        is_recalled = true;
    }
    is_recalled
}

/// Every piece is written from the same zeros.
fn write_of_zeros(tag: usize, spans: &Spans) -> Io {
    let pieces = spans.iter().flat_map(|span| {
        (0..span.blocks).step_by(ZERO_BLOCKS).map(|done| Span {
            device_block: span.device_block + done as u64,
            buffer_block: 0,
            blocks: ZERO_BLOCKS.min(span.blocks - done),
        })
    });
    let mut zeros = own_buffer(ZERO_BLOCKS * BLOCK_BYTES);
    zeros.fill(0);
    Io::transfer(tag, IoKind::Write, zeros, pieces.collect())
}

impl Lane {
    pub fn new(device: &dyn Device) -> io::Result<Self> {
        Ok(Self {
            name: device.name().to_owned(),
            queue: device.queue()?,
            owners: Slab::new(),
            comparing: false,
            to_compare: VecDeque::new(),
            to_zero: VecDeque::new(),
            unpin: None,
        })
    }

    pub fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.queue.readiness()
    }

    pub fn disconnect_if_idle(&mut self) {
        if self.is_idle() {
            self.queue = Box::new(Gone::default());
        }
    }

    pub fn is_idle(&self) -> bool {
        self.owners.is_empty() && self.unpin.is_none()
    }

    /// Takes a job whose next stop is a lane.
    pub fn submit(&mut self, mut job: Job, cache: &ChecksumCache) {
        if matches!(job.step, Step::Read) && recall_checksums(&mut job, cache) {
            job.step = Step::ReadData;
        }
        self.start(job);
    }

    fn start(&mut self, mut job: Job) {
        let shard = job.shard();
        let (kind, spans, buffer) = match job.step {
            Step::Write if job.is_reservation => (IoKind::Zero, shard.spans(), None),
            Step::Write | Step::Mend => (IoKind::Write, shard.spans(), job.buffer.take()),
            Step::Read => (IoKind::Read, shard.plan(wanted(&job)).spans(shard), job.buffer.take()),
            Step::ReadData => {
                (IoKind::Read, shard.plan(wanted(&job)).data_spans(shard), job.buffer.take())
            }
            Step::Compare if self.comparing => return self.to_compare.push_back(job),
            Step::Compare => {
                self.comparing = true;
                let stored = own_buffer(stored_bytes(shard.data_bytes as usize));
                (IoKind::Read, shard.spans(), Some(stored))
            }
            _ => panic!("the job's next stop is not a lane"),
        };
        self.queue.submit(Io { tag: self.owners.insert(Owner::Job(job)), kind, buffer, spans });
    }

    /// Takes I/O that has at least one span.
    pub fn submit_block(&mut self, BlockIo { tag, kind, buffer, spans, is_advice }: BlockIo) {
        let tag = self.owners.insert(Owner::Block { tag, is_advice });
        self.queue.submit(Io { tag, kind, buffer, spans });
    }

    /// Returns a job that is ready for its next stop, or a volume's I/O that has ended.
    pub fn poll(&mut self, cache: &mut ChecksumCache) -> Option<Finished> {
        if let Some(unpin) = self.unpin.take() {
            return Some(Finished::Job(unpin));
        }
        loop {
            let (Io { tag, kind, buffer, spans }, mut result) = self.queue.poll()?;
            let is_unsupported = |error: &io::Error| error.kind() == io::ErrorKind::Unsupported;
            if kind == IoKind::Zero && result.as_ref().is_err_and(is_unsupported) {
                if !matches!(self.owners[tag], Owner::Block { is_advice: true, .. }) {
                    if self.to_zero.is_empty() {
                        self.queue.submit(write_of_zeros(tag, &spans));
                    }
                    self.to_zero.push_back((tag, spans));
                    continue;
                }
                result = Ok(());
            }
            if self.to_zero.pop_front_if(|(first, _)| *first == tag).is_some()
                && let Some((next, spans)) = self.to_zero.front()
            {
                self.queue.submit(write_of_zeros(*next, spans));
            }
            let mut job = match self.owners.remove(tag) {
                Owner::Block { tag, .. } => {
                    return Some(Finished::Block { tag, kind, buffer, result });
                }
                Owner::Job(job) => job,
            };
            if let Step::Compare = job.step {
                let buffer = buffer.expect("a read has a buffer");
                self.comparing = false;
                if let Some(next) = self.to_compare.pop_front() {
                    self.start(next);
                }
                match self.compare(&job, result.map(|()| &*buffer)) {
                    Some(comparison) => {
                        return Some(Finished::Job(job.then(Step::Compared(comparison))));
                    }
                    None => self.start(job.then(Step::Mend)),
                }
                continue;
            }
            job.buffer = buffer.filter(|_| !job.is_reservation);
            let finished = match job.step {
                Step::Write => Some(job.then(Step::Written(result))),
                Step::Mend => Some(job.then(Step::Compared(Comparison::Mended(result)))),
                _ => self.finish_get(job, result, cache),
            };
            if let Some(job) = finished {
                return Some(Finished::Job(job));
            }
        }
    }

    /// Returns nothing if the get has gone back to the device for its stored checksums.
    fn finish_get(
        &mut self,
        mut job: Job,
        read: io::Result<()>,
        cache: &mut ChecksumCache,
    ) -> Option<Job> {
        let (key, plan) = (job.key(), job.shard().plan(wanted(&job)));
        let shard = job.shard.take().expect("a get has pinned a shard");
        let result = match read {
            Ok(()) if plan.verify(key, &shard, job.bytes_mut()) => {
                if let Step::Read = job.step {
                    for (block, place) in plan.distant_checksums() {
                        cache.insert((key, shard.digest, block), &job.bytes_mut()[place]);
                    }
                }
                let crc32c = plan.wanted_crc(key, &shard, job.bytes_mut());
                Ok(Reply { data: plan.wanted, crc32c, ..Reply::default() })
            }
            Ok(()) if matches!(job.step, Step::ReadData) => {
                self.start(Job { shard: Some(shard), step: Step::Read, ..job });
                return None;
            }
            Ok(()) => {
                let id = ShardId::from_key(key);
                tracing::error!("shard {id} on {} fails its checksum; check the drive", self.name);
                Err(ShardError::Corrupt)
            }
            Err(error) => {
                let id = ShardId::from_key(key);
                tracing::error!(
                    "shard {id} on {} is unreadable ({error}); check the drive",
                    self.name
                );
                Err(ShardError::DeviceFailed)
            }
        };
        self.unpin = Some(Job { buffer: None, shard: Some(shard), step: Step::Unpin, ..job });
        Some(job.then(Step::Done(result)))
    }

    /// Compares the bytes themselves, since different data can share every CRC. Returns nothing if
    /// the stored copy is damaged and agrees with the put wherever it is not: mending it in place
    /// then changes no good byte, so it is safe beside readers and power cuts.
    fn compare(&self, job: &Job, stored: io::Result<&[u8]>) -> Option<Comparison> {
        let put = job.buffer.as_ref().expect("a put has a buffer");
        let mut damaged = stored.is_err();
        if let Ok(stored) = stored {
            let (shard, data) = (job.shard(), &put[..job.shard().data_bytes as usize]);
            let blocks = shard.plan_all().blocks(job.key(), shard, stored);
            for ((old, intact), new) in blocks.zip(data.chunks(BLOCK_BYTES)) {
                if intact && old != new {
                    return Some(Comparison::Different);
                }
                damaged |= !intact;
            }
        }
        if damaged {
            let id = ShardId::from_key(job.key());
            tracing::warn!("shard {id} on {} was damaged; a put is mending it", self.name);
        }
        (!damaged).then_some(Comparison::Same)
    }
}
