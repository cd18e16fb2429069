//! The folder that holds a `dev` cluster: a config, credentials and a device for each node.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sluicefs_meta::{Credentials, admin_token};
use sluicefs_proto::message::Protection;
use sluicefs_target::MIN_DEVICE_BYTES;

use crate::commands::node;
use crate::config::{
    self, Address, Authority, ClientConfig, ClusterId, Interval, NodeConfig, Size, TransportMode,
};
use crate::process::{claim_pid_file, lock_pid_file};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const NODES: u8 = 3;
const DEVICE_SIZE: Size = Size(8 << 30);
/// Before a silent node's data is rebuilt, before compaction, and between sweeps.
const WAIT: Interval = Interval(Duration::from_secs(10));
/// Below the ports that Linux gives to outgoing connections, so a stopped node's stay free.
const PORTS: Range<u32> = 10_000..32_000;
const PORT_TRIES: usize = 1000;
/// Exists from before the first file of a new cluster until after the last.
const UNFINISHED: &str = "unfinished";

/// How data travels. The cluster keeps each setting until it is given again.
#[derive(clap::Args)]
pub struct Network {
    /// What carries data: auto prefers RDMA, and falls back to TCP [default: auto]
    #[arg(long)]
    transport: Option<TransportMode>,
    /// Serve data on this address of this machine, as RDMA needs; may be repeated [default: 127.0.0.1]
    #[arg(long = "fabric", value_name = "IP", value_parser = own_address)]
    fabrics: Vec<IpAddr>,
}

fn own_address(text: &str) -> Result<IpAddr, &'static str> {
    let is_own = |ip: &IpAddr| !ip.is_unspecified() && TcpListener::bind((*ip, 0)).is_ok();
    text.parse().ok().filter(is_own).ok_or("it is no address of this machine; see `ip address`")
}

pub struct Folder {
    path: PathBuf,
    nodes: Vec<u64>,
    _lock: File,
}

impl Folder {
    /// Makes a cluster there, or checks that the one there agrees with what was asked for.
    pub fn open(
        path: &Path,
        nodes: Option<u8>,
        size: Option<Size>,
        protection: Option<Protection>,
        network: &Network,
    ) -> Result<Self> {
        let is_new = node_ids(path).is_empty() || path.join(UNFINISHED).exists();
        if is_new {
            check_new(path, nodes.unwrap_or(NODES), size.unwrap_or(DEVICE_SIZE), protection)?;
        }
        fs::create_dir_all(path).with_context(|| format!("can't make --dir {}", path.display()))?;
        let path = path.canonicalize()?;
        let _lock = claim_pid_file(&path.join("dev.pid"))?;
        // Another `dev` may have made it while this one waited for the lock.
        if node_ids(&path).is_empty() || path.join(UNFINISHED).exists() {
            create(&path, nodes.unwrap_or(NODES).into(), size.unwrap_or(DEVICE_SIZE))?;
        }

        let folder = Self { nodes: node_ids(&path), path, _lock };
        let first = NodeConfig::load(&node_path(&folder.path, folder.nodes[0]))?;
        let (shown, count) = (folder.path.display(), folder.nodes.len());
        if nodes.is_some_and(|asked| usize::from(asked) != count) {
            bail!(
                "the cluster in {shown} has {count} nodes; leave out --nodes, or choose another --dir"
            );
        }
        if let Some(has) = first.device_size.filter(|&has| size.is_some_and(|asked| asked != has)) {
            bail!(
                "the cluster in {shown} has devices of {has}; leave out --size, or choose another --dir"
            );
        }
        folder.prepare(network)?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn console_url(&self) -> Result<Option<String>> {
        Ok(NodeConfig::load(&node_path(&self.path, self.nodes[0]))?.api_url())
    }

    pub fn client_path(&self) -> PathBuf {
        self.path.join("client.toml")
    }

    pub fn client(&self) -> Result<ClientConfig> {
        Ok(ClientConfig::load(&self.client_path())?)
    }

    pub fn node_paths(&self) -> impl Iterator<Item = (u64, PathBuf)> {
        self.nodes.iter().map(|&id| (id, node_path(&self.path, id)))
    }

    pub fn is_hidden_by(&self, mount: &Path) -> bool {
        self.node_paths().any(|(_, path)| path.starts_with(mount))
    }

    /// Moves the cluster to other ports if its own have been taken, and writes the client's config.
    fn prepare(&self, network: &Network) -> Result<()> {
        let load = |(_, path): (u64, PathBuf)| NodeConfig::load(&path);
        let mut configs = self.node_paths().map(load).collect::<Result<Vec<_>>>()?;
        for config in &configs {
            config.pid_file.as_ref().map(|path| lock_pid_file(&config.path(path))).transpose()?;
        }
        let own = |config: &NodeConfig| (config.id, config.nodes[&config.id]);
        let controls: BTreeMap<u64, Address> = configs.iter().map(own).collect();
        let is_free = |address: &Address| TcpListener::bind(address.0).is_ok();
        let ips_of = |config: &NodeConfig| config.fabrics().map(|it| it.0.ip()).collect::<Vec<_>>();
        let ips =
            if network.fabrics.is_empty() { ips_of(&configs[0]) } else { network.fabrics.clone() };
        let usable = |config: &NodeConfig| {
            let agrees = |(id, address)| controls.get(id).is_none_or(|own| own == address);
            config.nodes.iter().all(agrees)
                && ips_of(config) == ips
                && config.fabrics().chain(&config.api).all(is_free)
        };
        if !controls.values().all(is_free) || !configs.iter().all(usable) {
            let (controls, others) = free_addresses(&self.nodes, &ips)?;
            for (config, ports) in configs.iter_mut().zip(others.chunks(1 + ips.len())) {
                (config.nodes, config.api, config.fabric, config.more_fabrics) =
                    (controls.clone(), Some(ports[0]), ports[1], ports[2..].to_vec());
                config::save(&node_path(&self.path, config.id), config)?;
            }
        }
        for config in configs.iter_mut().filter(|_| network.transport.is_some()) {
            config.transport = network.transport;
            config::save(&node_path(&self.path, config.id), config)?;
        }

        let nodes: Vec<Address> = configs.iter().map(|config| own(config).1).collect();
        let client = if self.client_path().exists() {
            match self.client()? {
                client if client.nodes == nodes && network.transport.is_none() => return Ok(()),
                client => ClientConfig { nodes, ..client },
            }
        } else {
            let credentials = configs[0].credentials()?;
            ClientConfig::new(nodes, admin_token(&credentials.secret), credentials.ca)
        };
        let transport = network.transport.or(client.transport);
        config::save(&self.client_path(), &ClientConfig { transport, ..client })
    }
}

fn node_path(folder: &Path, id: u64) -> PathBuf {
    folder.join(format!("node{id}/node.toml"))
}

/// The nodes that have a folder there, and have not been removed from the cluster.
fn node_ids(folder: &Path) -> Vec<u64> {
    let names = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut ids: Vec<u64> =
        names.filter_map(|name| name.to_str()?.strip_prefix("node")?.parse().ok()).collect();
    ids.retain(|&id| {
        let config = node_path(folder, id);
        config.exists() && !config.with_file_name("metadata").join(node::REMOVED).exists()
    });
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// Refuses before anything is written.
fn check_new(path: &Path, nodes: u8, size: Size, protection: Option<Protection>) -> Result<()> {
    let least = Size(MIN_DEVICE_BYTES);
    ensure!(size.0 >= least.0, "--size {size} is too small; give at least {least}");
    if let Some(asked) = protection.filter(|asked| asked.total_shards > nodes.into()) {
        bail!(
            "--protection {asked} needs {} nodes; raise --nodes or choose a narrower one",
            asked.total_shards
        );
    }
    let ours = (1..=nodes).map(|id| format!("node{id}")).chain(["client.toml".into()]);
    let mut taken = ours.map(|name| path.join(name)).filter(|path| path.symlink_metadata().is_ok());
    match taken.next().filter(|_| !path.join(UNFINISHED).exists()) {
        Some(taken) => bail!(
            "{} exists but is no part of a whole cluster; choose another --dir",
            taken.display()
        ),
        None => Ok(()),
    }
}

fn create(folder: &Path, nodes: u64, size: Size) -> Result<()> {
    config::write_private(&folder.join(UNFINISHED), "")?;
    let (cluster, secret) = (ClusterId(config::random()?), config::new_secret()?);
    let (authority, ca) = Authority::new()?;
    let (controls, others) = free_addresses(&Vec::from_iter(1..=nodes), &[LOOPBACK])?;
    for (id, ports) in (1..).zip(others.chunks(2)) {
        let home = folder.join(format!("node{id}"));
        // No node of an unfinished cluster has ever run, so what an earlier try left holds no data.
        if home.exists() {
            fs::remove_dir_all(&home)?;
        }
        fs::create_dir(&home)?;
        let mut config = NodeConfig {
            api: Some(ports[0]),
            devices: vec!["device0".into()],
            device_size: Some(size),
            pid_file: Some("pid".into()),
            repair_after: Some(WAIT),
            compact_after: Some(WAIT),
            sweep_interval: Some(WAIT),
            ..NodeConfig::new(node_path(folder, id), cluster, id, ports[1], controls.clone())
        };
        if id == 1 {
            config.keep(&authority)?;
        }
        let identity = authority.issue(LOOPBACK)?;
        config.save_with(&Credentials { ca: ca.clone(), identity, secret: secret.clone() })?;
        node::bootstrap(&config, false)?;
    }
    fs::remove_file(folder.join(UNFINISHED))?;
    Ok(File::open(folder)?.sync_all()?)
}

/// A control address for each node, and for each in turn an API address and a fabric address on each of `ips`.
fn free_addresses(nodes: &[u64], ips: &[IpAddr]) -> Result<(BTreeMap<u64, Address>, Vec<Address>)> {
    let mut held = Vec::new();
    let mut take = |ip: IpAddr| {
        for _ in 0..PORT_TRIES {
            let port = PORTS.start + getrandom::u32()? % (PORTS.end - PORTS.start);
            let address = SocketAddr::from((ip, u16::try_from(port)?));
            if let Ok(listener) = TcpListener::bind(address) {
                held.push(listener);
                return Ok(Address(address));
            }
        }
        bail!("no port on {ip} is free; check that its interface is up")
    };
    let controls = nodes.iter().map(|&id| Ok((id, take(LOOPBACK)?))).collect::<Result<_>>()?;
    Ok((
        controls,
        nodes
            .iter()
            .flat_map(|_| [LOOPBACK].into_iter().chain(ips.iter().copied()))
            .map(take)
            .collect::<Result<_>>()?,
    ))
}
