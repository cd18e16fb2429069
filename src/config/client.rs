//! `client.toml`: all that a client needs, in one file.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::executor::block_on;
use serde::{Deserialize, Serialize};
use sluicefs_client::{Access, Cluster, Credential, Options};

use super::{Address, Interval, Size, TransportMode};

/// How long a command waits for a cluster that it has not yet heard from. It covers an election.
const FIRST_CONTACT: Duration = Duration::from_secs(8);
const MIN_MEMORY: Size = Size(32 << 20);
const MAX_IO_THREADS: usize = 64;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientConfig {
    pub nodes: Vec<Address>,
    pub token: String,
    pub ca: String,
    pub memory: Option<Size>,
    pub timeout: Option<Interval>,
    pub io_threads: Option<usize>,
    pub digests: Option<bool>,
    pub transport: Option<TransportMode>,
    pub traffic_class: Option<u8>,
}

impl ClientConfig {
    pub fn new(nodes: Vec<Address>, token: String, ca: String) -> Self {
        Self {
            nodes,
            token,
            ca,
            memory: None,
            timeout: None,
            io_threads: None,
            digests: None,
            transport: None,
            traffic_class: None,
        }
    }

    pub fn load(path: &Path) -> Result<Self> {
        let config: Self = super::load(path)?;
        let path = path.display();
        ensure!(
            !config.nodes.is_empty(),
            "{path}: `nodes` is empty; give a node's control address"
        );
        ensure!(
            config.memory.is_none_or(|memory| memory.0 >= MIN_MEMORY.0),
            "{path}: `memory` is too small; give at least {MIN_MEMORY}"
        );
        ensure!(
            config.io_threads.is_none_or(|threads| (1..=MAX_IO_THREADS).contains(&threads)),
            "{path}: `io_threads` is out of range; give 1 to {MAX_IO_THREADS}"
        );
        Ok(config)
    }

    fn options(&self) -> Options {
        let defaults = Options::default();
        Options {
            memory_bytes: self.memory.map_or(defaults.memory_bytes, Size::saturating_usize),
            timeout: self.timeout.map_or(defaults.timeout, |timeout| timeout.0),
            io_threads: self.io_threads.unwrap_or(defaults.io_threads),
            digests: self.digests.unwrap_or(defaults.digests),
            transport: self.transport.map_or(defaults.transport, Into::into),
            traffic_class: self.traffic_class,
            ..defaults
        }
    }

    fn access(&self) -> Access {
        Access {
            nodes: self.nodes.iter().map(|address| address.0).collect(),
            ca: self.ca.clone(),
            credential: Credential::Token(self.token.clone()),
        }
    }

    /// A client whose calls give up after `timeout`, or the configured time if that is shorter.
    pub fn connect_within(&self, timeout: Duration) -> Result<Cluster> {
        let options = self.options();
        Ok(Cluster::connect(
            &self.access(),
            Options { timeout: timeout.min(options.timeout), ..options },
        )?)
    }

    /// A client for a few questions, which should not hang if the cluster is down.
    pub fn connect_briefly(&self) -> Result<Cluster> {
        self.connect_within(FIRST_CONTACT)
    }

    /// A client that rides out failures, of a cluster that has just been seen to answer.
    pub fn connect(&self) -> Result<Cluster> {
        block_on(self.connect_briefly()?.describe())?;
        self.connect_within(Duration::MAX)
    }
}
