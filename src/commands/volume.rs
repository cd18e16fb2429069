//! `sluicefs volume`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::executor::block_on;
use serde::Serialize;
use sluicefs_client::Cluster;
use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::change_volume::{Change, Site};
use sluicefs_proto::message::{self, Code, NodeStatus, PlacedVolume, Presence, Volume};
use sluicefs_proto::nvme::Port;
use sluicefs_proto::volume::VOLUME_BLOCK_BYTES;

use super::status::describe_settled;
use crate::config::{self, AccessFlags, Size};
use crate::text::{print_json, size, table};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create an unreplicated block volume of zeros, for NVMe-oF hosts
    Create {
        /// Letters, digits, '-', '_' and '.'
        name: String,
        /// All of it is taken from one device at once
        #[arg(long)]
        size: Size,
        /// Put it on this node [default: the one with the most room]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
        node: Option<u64>,
        #[command(flatten)]
        access: AccessFlags,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Replace a volume's hosts and secrets. Hosts that this shuts out are dropped
    Update {
        name: String,
        #[command(flatten)]
        access: AccessFlags,
    },
    /// List the volumes
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Drop a volume's hosts, and free it. Its data is lost
    Delete { name: String },
}

#[derive(Serialize)]
struct Row {
    name: String,
    nqn: String,
    address: Option<String>,
    port: Option<u16>,
    /// Those served at that address. TCP, which any host has, is last.
    transports: Vec<String>,
    size_bytes: u64,
    node: u64,
    device: String,
    state: String,
    allowed_hosts: Vec<String>,
    allows_any_host: bool,
    has_secret: bool,
}

pub fn run(command: Command, config: &config::Flag) -> Result<()> {
    let cluster = config.client()?.connect_briefly()?;
    match command {
        Command::Create { name, size, node, access, json } => {
            let access = Some(access.read()?);
            let volume = Volume {
                id: getrandom::u64()?,
                name,
                size_bytes: size.0,
                access,
                ..Volume::default()
            };
            let placed = create(&cluster, volume, node)?;
            let row = row(&placed, &block_on(cluster.describe())?);
            if json {
                return print_json(&row);
            }
            let Row { name, nqn, address, port, transports, node, has_secret, .. } = row;
            let transport = transports.last().map_or("tcp", String::as_str);
            let secret = if has_secret { " --dhchap-secret \"$(cat KEY_FILE)\"" } else { "" };
            let (address, port) = address.zip(port).context("its node has no address")?;
            Ok(writeln!(
                io::stdout(),
                "created {name} on node {node}; on a host, run\n  nvme connect -t {transport} -a {address} -s {port} -n {nqn}{secret}"
            )?)
        }
        Command::Update { name, access } => {
            let old = block_on(cluster.volume(&name))?.spec();
            access.check_may_replace(&old)?;
            let volume = Volume { access: Some(access.read()?), ..old };
            succeeded(change(&cluster, volume, Change::Update(true))?.as_ref())
        }
        Command::Delete { name } => {
            let Volume { id, name, .. } = block_on(cluster.volume(&name))?.spec();
            let volume = Volume { id, name, ..Volume::default() };
            succeeded(change(&cluster, volume, Change::Delete(true))?.as_ref())
        }
        Command::List { json } => {
            let described = describe_settled(&cluster)?;
            let volumes = block_on(cluster.volumes())?;
            let rows: Vec<Row> = volumes.iter().map(|placed| row(placed, &described)).collect();
            if json { print_json(&rows) } else { Ok(print(&rows)?) }
        }
    }
}

fn create(cluster: &Cluster, volume: Volume, node: Option<u64>) -> Result<PlacedVolume> {
    volume.check().map_err(anyhow::Error::msg)?;
    let site = roomiest(&describe_settled(cluster)?, node, volume.size_bytes)?;
    let placed = change(cluster, volume.clone(), Change::Create(site))?;
    if let Err(error) = succeeded(placed.as_ref()) {
        change(cluster, volume, Change::Delete(true))?;
        return Err(error);
    }
    placed.context("the volume was deleted while it was being made")
}

fn roomiest(described: &message::Cluster, only: Option<u64>, size_bytes: u64) -> Result<Site> {
    let up = described.nodes.iter().filter(|status| status.presence() == Presence::Up);
    let rooms = up.flat_map(|status| {
        let devices =
            status.node.iter().flat_map(|node| node.devices.iter().map(|it| (node.id, it)));
        devices.zip(&status.loads).filter(|(_, load)| !load.failed).map(|((node, device), load)| {
            (
                device.capacity_bytes.saturating_sub(load.used_bytes),
                Site { node, device: device.id },
            )
        })
    });
    let allowed = rooms.filter(|(_, site)| only.is_none_or(|node| node == site.node));
    let Some((free_bytes, site)) = allowed.max_by_key(|(free_bytes, _)| *free_bytes) else {
        let place = only.map_or("the cluster".into(), |node| format!("node {node}"));
        bail!("{place} has no device that is up; see `sluicefs status`");
    };
    ensure!(
        size_bytes <= free_bytes,
        "no device has {} free, only {}; choose a smaller --size",
        size(size_bytes),
        size(free_bytes)
    );
    Ok(site)
}

/// Waits until the volume's node has dealt with the change. `None` if the volume is then gone.
fn change(cluster: &Cluster, volume: Volume, change: Change) -> Result<Option<PlacedVolume>> {
    let (name, id) = (volume.name.clone(), volume.id);
    let mut latest = block_on(cluster.change_volume(volume, change))?;
    while let Some(placed) = latest.take_if(|placed| !placed.is_settled()) {
        let described = block_on(cluster.describe())?;
        ensure!(
            status_of(&placed, &described).is_some_and(|it| it.presence() != Presence::Down),
            "node {} is down; the change to {name} will be made when it is back",
            placed.node
        );
        std::thread::sleep(POLL_INTERVAL);
        latest = match block_on(cluster.volume(&name)) {
            Err(error) if error.code() == Some(Code::NotFound) => None,
            found => Some(found?).filter(|placed| placed.spec().id == id),
        };
    }
    Ok(latest)
}

fn succeeded(placed: Option<&PlacedVolume>) -> Result<()> {
    match placed.filter(|placed| !placed.failure.is_empty()) {
        Some(PlacedVolume { node, failure, .. }) => bail!("node {node}: {failure}"),
        None => Ok(()),
    }
}

fn status_of<'a>(placed: &PlacedVolume, described: &'a message::Cluster) -> Option<&'a NodeStatus> {
    described.nodes.iter().find(|it| it.node.as_ref().is_some_and(|node| node.id == placed.node))
}

fn row(placed: &PlacedVolume, described: &message::Cluster) -> Row {
    let (volume, status) = (placed.spec(), status_of(placed, described));
    let node = status.and_then(|status| status.node.as_ref());
    let address = node.and_then(|node| node.fabric_address.parse::<SocketAddr>().ok());
    let ports = node.iter().flat_map(|node| &node.ports).filter_map(|port| Port::parse(port));
    let transports: BTreeSet<_> =
        ports.filter(|port| Some(port.address) == address).map(|port| port.transport).collect();
    let state = match status.map(NodeStatus::presence) {
        Some(Presence::Down) | None => "node down".into(),
        _ if placed.is_settled() && !placed.failure.is_empty() => {
            format!("failed: {}", placed.failure)
        }
        _ if placed.deleting => "deleting".into(),
        _ if placed.settled_revision == 0 => "creating".into(),
        _ => "ready".into(),
    };
    let access = volume.access.clone().unwrap_or_default();
    Row {
        nqn: volume.nqn(),
        size_bytes: volume.blocks() * VOLUME_BLOCK_BYTES,
        name: volume.name,
        address: address.map(|address| address.ip().to_string()),
        port: address.map(|address| address.port()),
        transports: transports.iter().map(ToString::to_string).collect(),
        node: placed.node,
        device: DeviceId(placed.device).to_string(),
        state,
        allows_any_host: access.any_host,
        has_secret: access.host_secret.is_some(),
        allowed_hosts: access.hosts,
    }
}

fn print(rows: &[Row]) -> io::Result<()> {
    let cells = rows.iter().map(|row| {
        let hosts =
            if row.allows_any_host { "any".into() } else { row.allowed_hosts.len().to_string() };
        [
            row.name.clone(),
            size(row.size_bytes),
            row.node.to_string(),
            row.state.clone(),
            if row.has_secret { hosts + ", by secret" } else { hosts },
            row.nqn.clone(),
        ]
    });
    table(&mut io::stdout(), ["VOLUME", "SIZE", "NODE", "STATE", "HOSTS", "NQN"], cells)
}
