//! Replicated state machines on raft-rs, raft-engine and redb.
#![allow(dead_code, unused_imports)]

mod config;
mod error;
mod frame;
mod log;
mod members;
mod output;
mod rows;
mod state;

pub use redb;

pub use self::config::{MAX_COMMAND_BYTES, MAX_MESSAGE_BYTES, ReplicaConfig, TICK};
pub use self::error::{Error, Result};
pub use self::log::{Log, LogEntry, LogWrite};
pub use self::members::Members;
pub use self::output::{Output, Refusal};
pub use self::rows::{Apply, MAX_ROW_BYTES, Rows, RowsMut};
pub use self::state::StateFiles;
