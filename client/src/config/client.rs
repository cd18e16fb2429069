//! `client.toml`: all that a client needs, in one file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sluicefs_fabric::TransportChoice;

use super::{Address, Folders, Interval, SYSTEM_CONFIG, Size, VARIABLE};
use crate::cluster::Cluster;
use crate::error::{Error, Result};
use crate::options::{Access, Credential, Options, TierOptions};

/// How long a client waits for a cluster that it has not yet heard from. It covers an election.
pub const BRIEF_TIMEOUT: Duration = Duration::from_secs(8);
const MIN_MEMORY: Size = Size(32 << 20);
const MAX_IO_THREADS: usize = 64;

/// Where a cluster is, and a client's settings. Those that are absent are as in [`Options`].
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientConfig {
    /// The control addresses of some nodes.
    pub nodes: Vec<Address>,
    /// What lets the client in.
    pub token: String,
    /// The certificate of the cluster's CA, as PEM.
    pub ca: String,
    /// The most file data to hold.
    pub memory: Option<Size>,
    /// How long a call keeps trying.
    pub timeout: Option<Interval>,
    /// Threads that poll connections.
    pub io_threads: Option<usize>,
    /// Whether data on TCP carries digests.
    pub digests: Option<bool>,
    /// Which transports data may take.
    pub transport: Option<TransportMode>,
    /// The IP traffic class of data.
    pub traffic_class: Option<u8>,
    /// Folders on this host's drives, for copies of what is read.
    pub cache_dir: Option<Folders>,
    /// The most that those copies take.
    pub cache_size: Option<Size>,
}

/// The `transport` setting.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "clap would print them, and they mean what they say")]
pub enum TransportMode {
    Auto,
    Rdma,
    Tcp,
}

impl From<TransportMode> for TransportChoice {
    fn from(mode: TransportMode) -> Self {
        match mode {
            TransportMode::Auto => Self::Auto,
            TransportMode::Rdma => Self::Rdma,
            TransportMode::Tcp => Self::Tcp,
        }
    }
}

impl ClientConfig {
    /// With default settings.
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
            cache_dir: None,
            cache_size: None,
        }
    }

    /// The file that `SLUICEFS_CONFIG` names, or else the system's.
    pub fn default_path() -> Result<PathBuf> {
        let path = std::env::var_os(VARIABLE).filter(|path| !path.is_empty());
        let system = || Some(PathBuf::from(SYSTEM_CONFIG)).filter(|path| path.exists());
        path.map(PathBuf::from).or_else(system).ok_or_else(|| {
            Error::Setup(format!("no cluster is named; set {VARIABLE} to a client.toml"))
        })
    }

    /// Reads and checks a file.
    pub fn load(path: &Path) -> Result<Self> {
        let config: Self = super::load(path)?;
        let fault = if config.nodes.is_empty() {
            "`nodes` is empty; give a node's control address".into()
        } else if config.memory.is_some_and(|memory| memory.0 < MIN_MEMORY.0) {
            format!("`memory` is too small; give at least {MIN_MEMORY}")
        } else if config.io_threads.is_some_and(|count| !(1..=MAX_IO_THREADS).contains(&count)) {
            format!("`io_threads` is out of range; give 1 to {MAX_IO_THREADS}")
        } else if config.tier().folders.iter().any(|folder| folder.is_relative()) {
            "`cache_dir` must start with a slash; give the whole path".into()
        } else {
            return Ok(config);
        };
        Err(Error::Setup(format!("{}: {fault}", path.display())))
    }

    /// Its limits, with the defaults for those that it does not give.
    pub fn options(&self) -> Options {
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

    /// Its local tier, which has no folders unless it names some.
    pub fn tier(&self) -> TierOptions {
        let folders = self.cache_dir.clone().unwrap_or_default().0;
        TierOptions { folders, size_bytes: self.cache_size.map(|size| size.0) }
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
        Cluster::connect(
            &self.access(),
            Options { timeout: timeout.min(options.timeout), ..options },
        )
    }

    /// A client for a few questions, which should not hang if the cluster is down.
    pub fn connect_briefly(&self) -> Result<Cluster> {
        self.connect_within(BRIEF_TIMEOUT)
    }

    /// A client that rides out failures, of a cluster that has just been seen to answer.
    pub async fn connect(&self) -> Result<Cluster> {
        let cluster = self.connect_within(Duration::MAX)?;
        cluster.with_timeout(BRIEF_TIMEOUT).describe().await?;
        Ok(cluster)
    }
}
