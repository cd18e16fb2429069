//! The speed of links and drives, as NVMe-oF hosts see it.

pub mod baseline;
mod findings;
pub mod load;
pub mod node;
pub mod survey;

use std::fmt;

use serde::Serialize;
use sluicefs_fabric::BlockError;
use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::{Load, Measurement};

pub use self::findings::{Finding, findings};

/// Why there is no measurement.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The load is impossible.
    #[error("{0}")]
    Load(String),
    /// The target could not be reached, or failed a command.
    #[error(transparent)]
    Target(#[from] BlockError),
    /// A node said no, or nothing.
    #[error("node {node}: {why}")]
    Node {
        /// Which.
        node: u64,
        /// What it said.
        why: String,
    },
    /// The cluster said no, or nothing.
    #[error(transparent)]
    Cluster(#[from] sluicefs_client::Error),
    /// A socket of the baseline failed.
    #[error("the bare socket failed: {0}")]
    Socket(#[from] std::io::Error),
}

/// One end of a measurement.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    /// The machine that runs the benchmark.
    Client,
    /// A node of the cluster.
    Node(u64),
    /// Anything else, by name.
    Other(String),
}

/// One load from one host on one target.
#[derive(Clone, Debug)]
pub struct Row {
    /// The host.
    pub from: End,
    /// The target.
    pub to: End,
    /// The node's device, unless it served from RAM.
    pub device: Option<DeviceId>,
    /// What carried it.
    pub transport: String,
    /// What was asked.
    pub load: Load,
    /// What came of it, or why nothing did.
    pub outcome: Result<Measurement, String>,
}

/// The largest loads by this measure are the ones that nodes run, and that findings judge by.
fn outstanding_bytes(load: &Load) -> u64 {
    u64::from(load.block_bytes) * u64::from(load.depth)
}

impl Row {
    /// Commands a second; zero if it failed.
    pub fn iops(&self) -> f64 {
        let rate = |it: &Measurement| it.commands as f64 * 1e9 / it.elapsed_ns.max(1) as f64;
        self.outcome.as_ref().map_or(0.0, rate)
    }

    /// Bytes a second.
    pub fn throughput(&self) -> f64 {
        self.iops() * f64::from(self.load.block_bytes)
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Client => f.write_str("client"),
            Self::Node(id) => write!(f, "node {id}"),
            Self::Other(name) => f.write_str(name),
        }
    }
}

impl Serialize for End {
    fn serialize<S: serde::Serializer>(&self, sink: S) -> Result<S::Ok, S::Error> {
        sink.collect_str(self)
    }
}
