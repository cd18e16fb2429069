//! The ways in which a connection ends, at either end and on either transport.

use std::io;

use sluicefs_proto::nvme::tcp::{Fatal, FatalStatus};

/// Why a queue's connection ended.
#[derive(Debug, thiserror::Error)]
pub enum CloseReason {
    /// The peer closed it.
    #[error("the peer closed the connection")]
    PeerClosed,
    /// The socket reported an error.
    #[error("the connection failed: {0}")]
    Io(#[from] io::Error),
    /// The peer broke the protocol, and was sent a termination request.
    #[error("the peer broke the NVMe/TCP protocol: {0}")]
    Violation(#[from] Fatal),
    /// The peer sent a termination request.
    #[error("the peer ended the connection over a protocol error: {0}")]
    Terminated(Fatal),
    /// The peer broke the protocol, and was disconnected.
    #[error("the peer broke the NVMe/RDMA protocol: {0}")]
    RdmaViolation(&'static str),
}

impl From<FatalStatus> for CloseReason {
    fn from(status: FatalStatus) -> Self {
        Self::Violation(status.into())
    }
}
