//! A command that moves data, and the work that it becomes once it has its buffer.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use sluicefs_fabric::{Buffer, BufferPool};
use sluicefs_proto::nvme::{BlockCommand, Blocks, ShardCommand, Status};

use super::Tag;
use crate::device::{BLOCK_BYTES, IoKind, Spans};
use crate::store::{BlockIo, Job};
use crate::volume::{MAX_DISCARD_BLOCKS, Namespace, listed};

/// A deallocation is advice, so one that names more pieces than this is carried out only in part.
const MAX_DISCARD_SPANS: usize = 4096;

#[derive(Clone, Copy)]
pub(super) enum Command {
    Shard(ShardCommand),
    Block(BlockCommand),
}

/// What a connection hands to its reactor.
pub(super) enum Work {
    Job(Job),
    Block(BlockIo),
}

impl Command {
    /// The bytes that it moves over the fabric.
    pub fn transfer_bytes(&self) -> usize {
        match self {
            Self::Shard(command) => command.transfer_bytes(),
            Self::Block(command) => command.transfer_bytes(BLOCK_BYTES),
        }
    }

    /// The length of the buffer that it needs.
    pub fn buffer_bytes(&self) -> usize {
        match self {
            Self::Shard(command) => Job::buffer_bytes(command),
            Self::Block(_) => self.transfer_bytes(),
        }
    }

    /// The capacity of that buffer.
    pub fn capacity(&self) -> usize {
        BufferPool::capacity_for(self.buffer_bytes())
    }

    /// Whether it writes or zeroes blocks of a volume.
    pub fn changes_blocks(&self) -> bool {
        use BlockCommand::{Manage, Write, WriteZeroes};
        matches!(self, Self::Block(Write { .. } | WriteZeroes { .. } | Manage { .. }))
    }

    /// Whether the host fills that buffer.
    pub fn receives(&self) -> bool {
        matches!(
            self,
            Self::Shard(ShardCommand::Put { .. }) | Self::Block(BlockCommand::Write { .. })
        )
    }
}

/// `buffer` is a read's, or holds a write's data or a deallocation's ranges.
pub(super) fn block_work(
    tag: Tag,
    namespace: &Namespace,
    command: BlockCommand,
    mut buffer: Option<Buffer>,
) -> Work {
    let (mut spans, mut is_advice) = (Spans::new(), false);
    let kind = match command {
        BlockCommand::Flush => return Work::Job(Job::flush(tag.into(), None)),
        BlockCommand::Read { blocks, .. } => {
            namespace.reads.count(blocks);
            namespace.map(blocks, &mut spans);
            // No device will overwrite what the buffer last held.
            buffer.iter_mut().filter(|_| spans.is_empty()).for_each(|buffer| buffer.fill(0));
            IoKind::Read
        }
        BlockCommand::Write { blocks, .. } => {
            namespace.writes.count(blocks);
            namespace.map(blocks, &mut spans);
            IoKind::Write
        }
        BlockCommand::WriteZeroes { blocks, .. } => {
            namespace.map(blocks, &mut spans);
            IoKind::Zero
        }
        BlockCommand::Manage { ranges, deallocate } => {
            let data = buffer.take().expect("its ranges were checked");
            let mut left = MAX_DISCARD_BLOCKS;
            for blocks in listed(&data, if deallocate { ranges } else { 0 }) {
                if spans.len() < MAX_DISCARD_SPANS {
                    let count = blocks.count.min(left);
                    left -= count;
                    namespace.map(Blocks { count, ..blocks }, &mut spans);
                }
            }
            spans.truncate(MAX_DISCARD_SPANS);
            is_advice = true;
            IoKind::Zero
        }
    };
    Work::Block(BlockIo { tag: tag.into(), kind, buffer, spans, is_advice })
}

/// Whether the command, once its I/O is done, is answered only after a flush.
pub(super) fn is_durable(command: BlockCommand) -> bool {
    match command {
        BlockCommand::Read { durable, .. }
        | BlockCommand::Write { durable, .. }
        | BlockCommand::WriteZeroes { durable, .. } => durable,
        BlockCommand::Flush | BlockCommand::Manage { .. } => false,
    }
}

/// Logs the first failure of each volume, and counts them all.
pub(super) fn failure(namespace: &Namespace, kind: IoKind, error: &io::Error) -> Status {
    if namespace.media_errors.fetch_add(1, Relaxed) == 0 {
        tracing::error!("volume {} had an I/O error ({error}); check its drive", namespace.name);
    }
    match (kind, error.kind()) {
        (IoKind::Read, _) => Status::UNRECOVERED_READ_ERROR,
        (_, io::ErrorKind::StorageFull) => Status::CAPACITY_EXCEEDED,
        _ => Status::WRITE_FAULT,
    }
}
