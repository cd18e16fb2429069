//! A shard operation: what the caller asks, the command that it becomes, and what comes back.

use std::net::SocketAddr;
use std::sync::Arc;

use sluicefs_proto::id::{DeviceId, Generation};
use sluicefs_proto::nvme::{Completion, ShardCommand, decode_entries};
use sluicefs_proto::shard::{ShardEntry, ShardError, ShardId};

use crate::{Buffer, Payload, Transfer};

/// A device, and where its node's target listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceAddress {
    /// The target's address, which also stands for any others in its [route](super::Host::route).
    pub target: SocketAddr,
    /// The device.
    pub device: DeviceId,
}

/// Something to do on one device. Doing any of them twice is harmless.
#[derive(Debug)]
pub enum ShardOp {
    /// Stores a shard, which is not empty. Gives [`ShardOutput::Done`].
    Put {
        /// Its name.
        shard: ShardId,
        /// The placement that it is put under.
        generation: Generation,
        /// Its bytes.
        payload: Arc<Payload>,
    },
    /// Reads a range of a shard. Gives [`ShardOutput::Data`].
    Get {
        /// Its name.
        shard: ShardId,
        /// The first byte.
        offset: u32,
        /// Filled by the socket or the NIC. Its length, which is not zero, is that of the range.
        into: Buffer,
    },
    /// Removes a shard unless it was put under a later generation. Gives [`ShardOutput::Done`].
    Delete {
        /// Its name.
        shard: ShardId,
        /// The latest generation to remove.
        generation: Generation,
    },
    /// Lists shards in ascending order. Gives [`ShardOutput::Entries`].
    List {
        /// The lowest id to list.
        from: ShardId,
    },
}

/// What an operation gives when it works.
#[derive(Debug)]
pub enum ShardOutput {
    /// The put or delete has taken effect.
    Done,
    /// The get's buffer, filled.
    Data(Buffer),
    /// The listing. Fewer than [`MAX_LIST_ENTRIES`](sluicefs_proto::shard::MAX_LIST_ENTRIES) means
    /// that there are no more.
    Entries(Vec<ShardEntry>),
}

/// An operation that has not completed, without its data.
pub(super) struct Operation<C> {
    pub(super) context: C,
    pub(super) device: DeviceId,
    /// The index of its route, and a bit for each path of that which it has been given to.
    pub(super) route: usize,
    pub(super) tried: u32,
    pub(super) command: ShardCommand,
    /// The newest ticket when it was submitted.
    pub(super) ticket_serial: u64,
    /// If it came to a controller that was already up, that controller's progress at the time.
    pub(super) progress_at_submit: Option<u64>,
    /// Whether a scan that began after it was submitted has looked for its device.
    pub(super) rescanned: bool,
}

impl ShardOp {
    /// A listing gets its buffer only when it is sent.
    pub(super) fn into_command(self) -> (ShardCommand, Transfer) {
        let length = |bytes: usize| u32::try_from(bytes).expect("buffers are a few MiB at most");
        match self {
            Self::Put { shard, generation, payload } => {
                let data_bytes = length(payload.data().len());
                (
                    ShardCommand::Put { shard, generation, data_bytes },
                    Transfer::WritePayload(payload),
                )
            }
            Self::Get { shard, offset, into } => (
                ShardCommand::Get { shard, offset, length: length(into.len()) },
                Transfer::Read(into),
            ),
            Self::Delete { shard, generation } => {
                (ShardCommand::Delete { shard, generation }, Transfer::None)
            }
            Self::List { from } => (ShardCommand::List { from }, Transfer::None),
        }
    }
}

/// What the target's answer to `command` comes to. Success without the data is not believed.
pub(super) fn output(
    command: ShardCommand,
    completion: Completion,
    transfer: Transfer,
    read_bytes: usize,
) -> Result<ShardOutput, ShardError> {
    completion.status.shard_result()?;
    match (command, transfer) {
        (ShardCommand::List { from }, Transfer::Read(buffer)) => {
            let count = (completion.result & 0xffff_ffff) as usize;
            let entries = decode_entries(&buffer[..read_bytes], count, from);
            entries.map(ShardOutput::Entries).ok_or(ShardError::Corrupt)
        }
        (_, Transfer::Read(buffer)) if read_bytes == buffer.len() => Ok(ShardOutput::Data(buffer)),
        (_, Transfer::Read(_)) => Err(ShardError::Corrupt),
        _ => Ok(ShardOutput::Done),
    }
}
