//! What a replica asks of its host, and tells it.

use sluicefs_proto::id::NodeId;

use crate::LogWrite;

/// Something that `Replica::drive` produced. Every accepted token gets exactly one `Applied`,
/// `Readable` or `Aborted`.
#[derive(Debug)]
pub enum Output {
    /// Deliver this to the group's replica on another node. It may be lost, duplicated or
    /// reordered.
    Send {
        /// The receiving node.
        to: NodeId,
        /// Opaque, and at most [`MAX_MESSAGE_BYTES`](crate::MAX_MESSAGE_BYTES).
        message: Vec<u8>,
    },
    /// Pass this to [`Log::write`](crate::Log::write), in order and on another thread, then give
    /// its number to `Replica::handle_persisted`.
    Persist(LogWrite),
    /// A proposal is durable on a quorum and applied here.
    Applied {
        /// The proposal's token.
        token: u64,
        /// What the state machine returned.
        reply: Vec<u8>,
    },
    /// The rows now hold everything that was committed before the read was asked for.
    Readable {
        /// The read's token.
        token: u64,
    },
    /// Leadership was lost. A proposal may or may not take effect.
    Aborted {
        /// The proposal's or read's token.
        token: u64,
    },
}

/// Why a proposal or read was not accepted. Nothing was done, and its token gets no output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Ask the leader, which is named if it is known.
    NotLeader(Option<NodeId>),
    /// Too much is pending.
    Busy,
    /// The command is over [`MAX_COMMAND_BYTES`](crate::MAX_COMMAND_BYTES).
    TooLarge,
}
