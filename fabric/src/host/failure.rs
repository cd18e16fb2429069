//! Why a host gives a controller up.

use std::io;

use sluicefs_proto::nvme::Status;

use crate::CloseReason;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Closed(#[from] CloseReason),
    #[error("the controller did not come up within the connect timeout")]
    ConnectTimeout,
    #[error("commands made no progress within the stall timeout")]
    Stalled,
    #[error("the target answered {command} with {status}")]
    Refused { command: &'static str, status: Status },
    #[error("the target has no subsystem with that NQN; `nvme discover` lists those that it has")]
    NoSubsystem,
    #[error("the target {0}")]
    Faulty(&'static str),
}

impl Failure {
    /// Whether the connection was simply gone, as it is once its node has restarted.
    pub(super) fn is_disconnection(&self) -> bool {
        matches!(self, Self::Closed(CloseReason::PeerClosed | CloseReason::Io(_)))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Closed(error.into())
    }
}
