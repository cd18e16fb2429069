//! The two ways for an operation to stop.

use sluicefs_proto::limits::{FEATURE_LEVEL, SHARING_LEVEL};
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Code, Failure};

#[derive(Debug)]
pub enum Stop {
    /// The caller is told. An operation refuses before it changes anything.
    Refused(Failure),
    /// This member's storage is at fault, so it must not go on.
    Fatal(sluicefs_raft::Error),
}

pub type Checked<T> = Result<T, Stop>;

impl From<Code> for Stop {
    fn from(code: Code) -> Self {
        Self::Refused(code.into())
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Refused(failure)
    }
}

impl From<sluicefs_raft::Error> for Stop {
    fn from(error: sluicefs_raft::Error) -> Self {
        Self::Fatal(error)
    }
}

pub fn require(condition: bool, otherwise: Code) -> Checked<()> {
    if condition { Ok(()) } else { Err(otherwise.into()) }
}

/// Separates a refusal, which is a result like any other, from a fatal error.
pub fn settle<T>(checked: Checked<T>) -> sluicefs_raft::Result<Result<T, Failure>> {
    match checked {
        Ok(value) => Ok(Ok(value)),
        Err(Stop::Refused(failure)) => Ok(Err(failure)),
        Err(Stop::Fatal(error)) => Err(error),
    }
}

pub fn into_answer(checked: Checked<Answer>) -> sluicefs_raft::Result<Answer> {
    Ok(settle(checked)?.unwrap_or_else(Answer::Failure))
}

/// Refuses what a node of the version before could not apply, while one may yet be started.
pub fn require_sharing_level(level: u32) -> Checked<()> {
    let detail =
        "that needs an upgrade which has not been finalized; see `sluicefs upgrade status`";
    if level >= SHARING_LEVEL {
        Ok(())
    } else {
        Err(Failure::new(Code::Unsupported, detail).into())
    }
}

/// Applying entries of a level that we don't know would make this member differ from the others.
pub fn check_feature_level(level: u32) -> sluicefs_raft::Result<()> {
    if level <= FEATURE_LEVEL {
        return Ok(());
    }
    Err(sluicefs_raft::Error::Corrupt(format!(
        "the metadata is at feature level {level} and this version stops at {FEATURE_LEVEL}; \
         upgrade this node"
    )))
}
