//! `node.toml`. Its paths are relative to its own folder.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sluicefs_meta::Credentials;
use sluicefs_proto::id::NodeId;
use sluicefs_proto::ticket::TicketKey;
use sluicefs_proto::tls::Identity;
use sluicefs_target::{Poll, TargetConfig};

use super::{Address, ClusterId, Interval, Size, TransportMode, read_secret, read_text};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeConfig {
    pub id: u64,
    pub cluster: ClusterId,
    pub fabric: Address,
    /// Its fabric addresses on other NICs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_fabrics: Vec<Address>,
    pub transport: Option<TransportMode>,
    pub traffic_class: Option<u8>,
    pub metadata: PathBuf,
    pub devices: Vec<PathBuf>,
    pub device_size: Option<Size>,
    pub ca: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub secret: PathBuf,
    pub pid_file: Option<PathBuf>,
    pub reactors: Option<usize>,
    pub cores: Option<Vec<usize>>,
    pub poll: Option<PollMode>,
    pub buffer_memory: Option<Size>,
    pub max_connections: Option<usize>,
    pub metadata_cache: Option<Size>,
    pub sweep_interval: Option<Interval>,
    /// Each node's id and control address.
    pub nodes: BTreeMap<u64, Address>,
    #[serde(skip)]
    pub folder: PathBuf,
}

#[derive(Clone, Copy, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum PollMode {
    Adaptive,
    Always,
}

impl From<PollMode> for Poll {
    fn from(mode: PollMode) -> Self {
        match mode {
            PollMode::Adaptive => Self::Adaptive,
            PollMode::Always => Self::Always,
        }
    }
}

impl NodeConfig {
    pub fn load(path: &Path) -> Result<Self> {
        let mut config: Self = super::load(path)?;
        config.folder = std::path::absolute(path)?.parent().unwrap_or(path).into();
        config.check().with_context(|| path.display().to_string())?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        let id = self.id;
        ensure!(!self.nodes.contains_key(&0), "[nodes] has a node 0; number them from 1");
        ensure!(
            self.nodes.contains_key(&id),
            "[nodes] lacks this node; add `{id} = \"HOST:PORT\"`"
        );
        let mut seen = BTreeSet::new();
        for Address(address) in self.nodes.values().chain(self.fabrics()) {
            ensure!(
                seen.insert(address),
                "{address} is given twice; each port needs its own address"
            );
        }
        ensure!(!self.devices.is_empty(), "`devices` is empty; name a block device or a file");
        Ok(())
    }

    pub fn fabrics(&self) -> impl Iterator<Item = &Address> {
        [&self.fabric].into_iter().chain(&self.more_fabrics)
    }

    /// For what the node does as a client of the others.
    pub fn client_options(&self) -> sluicefs_client::Options {
        let transport = self.transport.map(Into::into).unwrap_or_default();
        sluicefs_client::Options {
            transport,
            traffic_class: self.traffic_class,
            ..Default::default()
        }
    }

    pub fn path(&self, path: &Path) -> PathBuf {
        self.folder.join(path)
    }

    pub fn control_addresses(&self) -> BTreeMap<NodeId, SocketAddr> {
        self.nodes.iter().map(|(&id, address)| (NodeId(id), address.0)).collect()
    }

    pub fn credentials(&self) -> Result<Credentials> {
        let read = |path| read_text(&self.path(path));
        let secret = read_secret(&self.path(&self.secret))?;
        let identity = Identity { certificate: read(&self.certificate)?, key: read(&self.key)? };
        Ok(Credentials { ca: read(&self.ca)?, identity, secret })
    }

    pub fn target(&self, ticket_key: TicketKey) -> TargetConfig {
        let cores = self.cores.clone().unwrap_or_default();
        let reactors = self.reactors.unwrap_or(cores.len().max(1));
        let defaults = TargetConfig::new(self.fabric.0, ticket_key).with_reactors(reactors);
        TargetConfig {
            also_listen: self.more_fabrics.iter().map(|address| address.0).collect(),
            transport: self.transport.map_or(defaults.transport, Into::into),
            traffic_class: self.traffic_class,
            max_connections: self.max_connections.unwrap_or(defaults.max_connections),
            cores,
            poll: self.poll.map_or(defaults.poll, Poll::from),
            buffer_bytes: self.buffer_memory.map_or(defaults.buffer_bytes, Size::saturating_usize),
            ..defaults
        }
    }
}
