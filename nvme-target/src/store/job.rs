//! One shard command on its way between a [`Lane`](super::Lane) and the [`Store`](super::Store).
//!
//! | command | path |
//! | --- | --- |
//! | put | store: allocate → lane: write → store: commit |
//! | put of a known id | store: pin → lane: compare, and mend if rotten → store: commit |
//! | put with no data | store: allocate → lane: zero → store: commit |
//! | get | store: pin → lane: read and verify; then store: unpin |
//! | delete, list, flush | store: commit |

use std::io;
use std::ops::Range;

use sluicefs_fabric::Buffer;
use sluicefs_proto::id::Generation;
use sluicefs_proto::nvme::{LIST_BYTES, ShardCommand};
use sluicefs_proto::shard::{ShardError, ShardId};

use super::shard::{self, Shard};

/// A shard command with its buffer. Whoever holds it passes it on to [`Job::next_stop`].
pub(crate) struct Job {
    /// The submitter's own mark.
    pub tag: u64,
    pub command: ShardCommand,
    pub(super) buffer: Option<Buffer>,
    /// A put that has no data, and zeroes its blocks.
    pub(super) is_reservation: bool,
    /// A put's digest.
    pub(super) digest: u32,
    /// The shard that the job has allocated or pinned.
    pub(super) shard: Option<Shard>,
    pub(super) step: Step,
}

/// Where a job goes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Store,
    Lane,
    /// Its submitter, who drops it. It only brings back a put's buffer, ahead of the answer.
    Pool,
    /// Its submitter, who calls [`Job::into_result`].
    Submitter,
}

/// What is to be done next.
pub(super) enum Step {
    Begin,
    /// Answer after the next flush of the device. The job's command means nothing.
    Flush,
    /// Write a new shard.
    Write,
    /// Enter it in the index.
    Written(io::Result<()>),
    /// Read a pinned shard.
    Read,
    /// The same for its data alone. Its checksums came from the cache, and are in the buffer.
    ReadData,
    /// Release the pin of a finished get. Nobody waits for this.
    Unpin,
    /// Compare a put with the pinned shard of the same id.
    Compare,
    /// Overwrite that shard, which has rotted, with the put.
    Mend,
    /// Conclude a put of a known id.
    Compared(Comparison),
    /// Give back the buffer of a put that now waits only for its commit.
    Release,
    /// Answer. The reply gets the job's buffer on the way out.
    Done(Result<Reply, ShardError>),
}

pub(super) enum Comparison {
    Same,
    Different,
    Mended(io::Result<()>),
}

/// What a shard command that succeeded gives back.
#[derive(Debug, Default)]
pub struct Reply {
    /// The buffer of a get or a list.
    pub buffer: Option<Buffer>,
    /// Where in it a get's bytes or a list's entries are.
    pub data: Range<usize>,
    /// The CRC32C of those bytes, where it came at no cost.
    pub crc32c: Option<u32>,
    /// How many entries a list found.
    pub entries: u32,
}

impl Job {
    /// The capacity that the buffer of `command`, which is valid, must have.
    pub fn buffer_bytes(command: &ShardCommand) -> usize {
        match *command {
            ShardCommand::Put { data_bytes, .. } => shard::stored_bytes(data_bytes as usize),
            ShardCommand::Get { offset, length, .. } => {
                shard::read_buffer_bytes(offset as usize, length as usize)
            }
            ShardCommand::Delete { .. } => 0,
            ShardCommand::List { .. } => LIST_BYTES,
        }
    }

    /// Starts `command`, which is valid. A put's buffer holds its data and trailer, which are
    /// checked here, on the submitter's thread. `wire_crc` is their CRC32C, if that is known.
    pub fn new(
        tag: u64,
        command: ShardCommand,
        mut buffer: Option<Buffer>,
        wire_crc: Option<u32>,
    ) -> Self {
        assert!(command.is_valid());
        if let Some(buffer) = &mut buffer {
            buffer.set_len(Self::buffer_bytes(&command));
        }
        let mut job = Self::begin(tag, command, buffer);
        if let ShardCommand::Put { shard, data_bytes, .. } = command {
            match shard::prepare(shard.key(), data_bytes as usize, job.bytes_mut(), wire_crc) {
                Some(digest) => job.digest = digest,
                None => return job.fail(ShardError::Corrupt),
            }
        }
        job
    }

    /// Takes `blocks` for a volume, zeroed and with no checksums, as the entry `shard`.
    pub fn reserve(shard: ShardId, blocks: u32) -> Self {
        let data_bytes = Shard::data_bytes_for(blocks);
        let command = ShardCommand::Put { shard, generation: Generation(0), data_bytes };
        Self { is_reservation: true, ..Self::begin(0, command, None) }
    }

    /// Makes every finished write durable, and then replies with `data`. It goes through the store
    /// so that flushes are shared, and so that one that fails, fails the device.
    pub fn flush(tag: u64, data: Option<Buffer>) -> Self {
        Self::begin(tag, ShardCommand::List { from: ShardId::default() }, data).then(Step::Flush)
    }

    fn begin(tag: u64, command: ShardCommand, buffer: Option<Buffer>) -> Self {
        let (shard, step) = (None, Step::Begin);
        Self { tag, command, buffer, is_reservation: false, digest: 0, shard, step }
    }

    pub fn next_stop(&self) -> Stop {
        match self.step {
            Step::Begin | Step::Flush | Step::Written(_) | Step::Unpin | Step::Compared(_) => {
                Stop::Store
            }
            Step::Write | Step::Read | Step::ReadData | Step::Compare | Step::Mend => Stop::Lane,
            Step::Release => Stop::Pool,
            Step::Done(_) => Stop::Submitter,
        }
    }

    pub fn into_result(self) -> Result<Reply, ShardError> {
        let Step::Done(result) = self.step else { panic!("the job is not done") };
        result.map(|reply| Reply { buffer: self.buffer, ..reply })
    }

    pub(super) fn key(&self) -> u128 {
        self.command.shard().key()
    }

    pub(super) fn shard(&self) -> &Shard {
        self.shard.as_ref().expect("the store gave the job a shard")
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        self.buffer.as_mut().expect("a command that moves data has a buffer")
    }

    pub(super) fn then(self, step: Step) -> Self {
        Self { step, ..self }
    }

    pub(super) fn succeed(self) -> Self {
        self.then(Step::Done(Ok(Reply::default())))
    }

    pub(super) fn fail(self, error: ShardError) -> Self {
        self.then(Step::Done(Err(error)))
    }
}
