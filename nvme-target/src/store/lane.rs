//! The data path of one reactor on one device: it reads, writes and verifies the blocks that the
//! store has given to a job. It needs no index, so every reactor has its own.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use slab::Slab;
use sluicefs_proto::nvme::ShardCommand;
use sluicefs_proto::shard::{ShardError, ShardId};

use super::job::{Comparison, Job, Reply, Step};
use super::own_buffer;
use super::shard::stored_bytes;
use crate::device::{BLOCK_BYTES, Device, Io, IoKind, Queue};

pub(crate) struct Lane {
    name: String,
    queue: Box<dyn Queue>,
    /// The jobs that have an operation on the device, by its tag.
    jobs: Slab<Job>,
    /// A comparison needs a second buffer. They are rare, so they take turns, which bounds that
    /// memory with no second wait for the reactor's buffers, and so no deadlock.
    comparing: bool,
    to_compare: VecDeque<Job>,
    /// Follows the get that was returned last.
    unpin: Option<Job>,
}

fn wanted(job: &Job) -> Range<usize> {
    let ShardCommand::Get { offset, length, .. } = job.command else { panic!("only gets read") };
    offset as usize..offset as usize + length as usize
}

impl Lane {
    pub fn new(device: &dyn Device) -> io::Result<Self> {
        Ok(Self {
            name: device.name().to_owned(),
            queue: device.queue()?,
            jobs: Slab::new(),
            comparing: false,
            to_compare: VecDeque::new(),
            unpin: None,
        })
    }

    pub fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.queue.readiness()
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.unpin.is_none()
    }

    /// Takes a job whose next stop is a lane.
    pub fn submit(&mut self, mut job: Job) {
        let shard = job.shard();
        let (kind, spans, buffer) = match job.step {
            Step::Write | Step::Mend => (IoKind::Write, shard.spans(), job.buffer.take()),
            Step::Read => (IoKind::Read, shard.plan(wanted(&job)).spans(shard), job.buffer.take()),
            Step::Compare if self.comparing => return self.to_compare.push_back(job),
            Step::Compare => {
                self.comparing = true;
                let stored = own_buffer(stored_bytes(shard.data_bytes as usize));
                (IoKind::Read, shard.spans(), Some(stored))
            }
            _ => panic!("the job's next stop is not a lane"),
        };
        self.queue.submit(Io { tag: self.jobs.insert(job), kind, buffer, spans });
    }

    /// Returns a job that is ready for its next stop.
    pub fn poll(&mut self) -> Option<Job> {
        if let Some(unpin) = self.unpin.take() {
            return Some(unpin);
        }
        loop {
            let (io, result) = self.queue.poll()?;
            let mut job = self.jobs.remove(io.tag);
            let buffer = io.buffer.expect("reads and writes have buffers");
            if let Step::Compare = job.step {
                self.comparing = false;
                if let Some(next) = self.to_compare.pop_front() {
                    self.submit(next);
                }
                match self.compare(&job, result.map(|()| &*buffer)) {
                    Some(comparison) => return Some(job.then(Step::Compared(comparison))),
                    None => self.submit(job.then(Step::Mend)),
                }
                continue;
            }
            job.buffer = Some(buffer);
            return Some(match job.step {
                Step::Write => job.then(Step::Written(result)),
                Step::Mend => job.then(Step::Compared(Comparison::Mended(result))),
                _ => self.finish_get(job, result),
            });
        }
    }

    fn finish_get(&mut self, mut job: Job, read: io::Result<()>) -> Job {
        let (key, plan) = (job.key(), job.shard().plan(wanted(&job)));
        let shard = job.shard.take().expect("a get has pinned a shard");
        let result = match read {
            Ok(()) if plan.verify(key, &shard, job.bytes_mut()) => {
                let crc32c = plan.wanted_crc(key, &shard, job.bytes_mut());
                Ok(Reply { data: plan.wanted, crc32c, ..Reply::default() })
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
        job.then(Step::Done(result))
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
