//! Why a replica or its storage can't go on.

use std::path::PathBuf;

/// A storage failure, corruption or bad setting. Any error from a replica is fatal to it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The group was never founded on this storage, and no founders were given.
    #[error("this node holds nothing of the Raft group; found the group, or use its old folder")]
    Empty,
    /// Stored bytes are damaged or missing. The text names which.
    #[error("metadata is damaged: {0}; keep this node stopped and check its metadata disk")]
    Corrupt(String),
    /// Stored bytes come from a later release. The text names which.
    #[error("{0} was written by a newer release of SluiceFS; upgrade this node")]
    NewerFormat(String),
    /// Another process has the metadata folder open.
    #[error("{} is in use by another process; stop it, or choose another folder", .0.display())]
    InUse(PathBuf),
    /// Reading or writing failed. The text names what, and the cause.
    #[error("{0}; check the metadata disk's health, free space and permissions")]
    Io(String),
    /// The caller passed something that can't work. The text names it and the fix.
    #[error("{0}")]
    Invalid(String),
}

/// The result of anything that touches storage.
pub type Result<T> = std::result::Result<T, Error>;
