//! What a call can fail with. Each error has its cause and its errno.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use sluicefs_proto::id::StripeId;
use sluicefs_proto::message::{Code, Failure};
use sluicefs_proto::shard::{ShardError, ShardId};

/// The result of a client call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The cluster said no, and nothing changed.
    #[error("{}", describe(.0))]
    Refused(Failure),
    /// No leader answered in time. A change may or may not have happened.
    #[error(
        "the cluster gave no answer in {} s ({cause}); check that most of its nodes are running",
        waited.as_secs()
    )]
    NoAnswer {
        /// For how long the call tried.
        waited: Duration,
        /// What the last try met, and any long wait for a lease before it.
        cause: String,
    },
    /// The session expired during the call. A change may or may not have happened.
    #[error("the client was cut off for so long that its session ended, with changes unsaved")]
    SessionLost,
    /// Small files that had been made in bulk and closed, or removals, were lost for this reason.
    #[error("files that had just been made or removed in bulk were not saved: {0}")]
    FilesLost(Box<Error>),
    /// A host of this mount's group lost what it had not drained, and the changes behind that were undone.
    #[error(
        "changes that had not drained were undone, since {host:?} could not drain; \
         what they wrote is in files named .NAME.recovered-N; to go on, run `sluicefs drain --accept-loss`"
    )]
    DrainCancelled {
        /// Its name.
        host: String,
    },
    /// The bytes are only on the local tier of a host that is lost or still draining, or are damaged there.
    #[error(
        "stripe {0} has not been drained by the host that wrote it; see `sluicefs cache status` there"
    )]
    Undrained(StripeId),
    /// No set has room.
    #[error("the cluster's devices are full; delete something")]
    NoSpace,
    /// Too few devices took a chunk.
    #[error("too few devices took shard {shard} ({cause}); see `sluicefs status`")]
    NotStored {
        /// The shard.
        shard: ShardId,
        /// What the last device said.
        cause: ShardError,
    },
    /// No copy could be read.
    #[error("no device gave shard {shard} ({cause}); see `sluicefs status`")]
    NotRead {
        /// The shard.
        shard: ShardId,
        /// What the most promising device said.
        cause: ShardError,
    },
    /// The file was not opened for that.
    #[error("the file is not open for that")]
    WrongAccess,
    /// The filesystem was opened for reading only.
    #[error("the filesystem is read-only here")]
    ReadOnly,
    /// The client has too many different files open.
    #[error("this client has too many files open")]
    TooManyOpen,
    /// A path leads through too many symbolic links.
    #[error("too many levels of symbolic links")]
    LinkLoop,
    /// The client can't be set up.
    #[error("{0}")]
    Setup(String),
    /// The caller stopped the call. Part of it may have happened.
    #[error("the call was cancelled")]
    Cancelled,
    /// The handle has been closed, or never was one.
    #[error("the handle is closed")]
    Closed,
    /// Something is wrong on this host: a file, a buffer or a GPU.
    #[error("{message}")]
    Local {
        /// As a system call would have it.
        errno: i32,
        /// The cause, and what to do.
        message: String,
    },
}

impl Error {
    /// An error of this host's.
    pub fn local(errno: i32, message: impl Display) -> Self {
        Self::Local { errno, message: message.to_string() }
    }

    pub(crate) fn of_system(what: impl Display, cause: &io::Error) -> Self {
        Self::local(cause.raw_os_error().unwrap_or(libc::EIO), format_args!("{what}: {cause}"))
    }

    /// What a library call should fail with. Unlike a mount's callers, a library's expect timeouts.
    pub fn library_errno(&self) -> i32 {
        if matches!(self, Self::NoAnswer { .. }) { libc::ETIMEDOUT } else { self.errno() }
    }

    /// The code, if the cluster refused the call.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused(failure) => Some(failure.code()),
            _ => None,
        }
    }

    /// What a system call should fail with.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Refused(failure) => errno(failure.code()),
            Self::FilesLost(cause) => cause.errno(),
            Self::NoSpace => libc::ENOSPC,
            Self::WrongAccess | Self::Closed => libc::EBADF,
            Self::ReadOnly => libc::EROFS,
            Self::Cancelled => libc::ECANCELED,
            Self::Local { errno, .. } => *errno,
            Self::TooManyOpen => libc::ENFILE,
            Self::LinkLoop => libc::ELOOP,
            Self::Setup(_) => libc::EINVAL,
            Self::NoAnswer { .. } | Self::SessionLost => libc::EIO,
            Self::NotStored { .. } | Self::NotRead { .. } => libc::EIO,
            Self::DrainCancelled { .. } | Self::Undrained(_) => libc::EIO,
        }
    }
}

fn errno(code: Code) -> i32 {
    match code {
        Code::Invalid => libc::EINVAL,
        Code::NotFound => libc::ENOENT,
        Code::Exists => libc::EEXIST,
        Code::NotDirectory => libc::ENOTDIR,
        Code::IsDirectory => libc::EISDIR,
        Code::NotEmpty => libc::ENOTEMPTY,
        Code::NameTooLong => libc::ENAMETOOLONG,
        Code::AccessDenied | Code::Unauthenticated => libc::EACCES,
        Code::NotPermitted => libc::EPERM,
        Code::Stale => libc::ESTALE,
        Code::FileTooLarge => libc::EFBIG,
        Code::QuotaExceeded => libc::EDQUOT,
        Code::TooManyLinks => libc::EMLINK,
        Code::Unsupported => libc::EOPNOTSUPP,
        Code::NoXattr => libc::ENODATA,
        Code::XattrTooLarge => libc::E2BIG,
        Code::XattrNameRange => libc::ERANGE,
        Code::XattrsFull | Code::NoSpace => libc::ENOSPC,
        Code::ReadOnly => libc::EROFS,
        Code::Locked => libc::EAGAIN,
        Code::TooManyLocks => libc::ENOLCK,
        Code::Unspecified | Code::NotLeader | Code::Busy | Code::SessionExpired => libc::EIO,
        Code::Fenced | Code::Recalling | Code::Contended | Code::Lost | Code::Draining => libc::EIO,
    }
}

fn describe(failure: &Failure) -> String {
    match errno(failure.code()) {
        _ if !failure.detail.is_empty() => failure.detail.clone(),
        libc::EIO => format!("the cluster answered {:?}", failure.code()),
        errno => io::Error::from_raw_os_error(errno).to_string(),
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure.code() {
            Code::SessionExpired => Self::SessionLost,
            _ => Self::Refused(failure),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.library_errno()).kind(), error)
    }
}

impl From<Code> for Error {
    fn from(code: Code) -> Self {
        Failure::from(code).into()
    }
}

/// For an answer that lacks what the protocol promises.
pub fn malformed(what: &str) -> Error {
    Failure::new(Code::Unspecified, format!("a node's answer has no valid {what}")).into()
}
