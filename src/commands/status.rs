//! `sluicefs status`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::executor::block_on;
use futures::future::join_all;
use serde::Serialize;
use sluicefs_client::Cluster;
use sluicefs_proto::id::{DeviceId, FilesystemId};
use sluicefs_proto::limits::REPORT_INTERVAL;
use sluicefs_proto::message::{self, NodeStatus, Presence, Summary};

use super::device::{DriveRow, print_drives};
use crate::config;
use crate::text::{size, table};

/// A new leader needs this long to hear from every node that is up.
const PRESENCE_WAIT: Duration = REPORT_INTERVAL.saturating_mul(5);

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Status {
    healthy: bool,
    degraded_chunks: u64,
    used_bytes: u64,
    capacity_bytes: u64,
    /// Null while nodes serve no REST API.
    api_url: Option<String>,
    leader: u64,
    nodes: Vec<NodeRow>,
    filesystems: Vec<FilesystemRow>,
}

#[derive(Serialize)]
struct NodeRow {
    id: u64,
    up: bool,
    control_address: String,
    fabric_address: String,
    /// Each with its transport.
    ports: Vec<String>,
    devices: Vec<DeviceRow>,
}

#[derive(Serialize)]
struct DeviceRow {
    id: String,
    capacity_bytes: u64,
    used_bytes: u64,
    failed: bool,
    /// Null unless the userspace driver has it.
    drive: Option<DriveRow>,
}

/// What only the filesystem's own group knows is null while that has no quorum.
#[derive(Serialize)]
pub struct FilesystemRow {
    name: String,
    protection: String,
    quota_bytes: Option<u64>,
    leader: Option<u64>,
    bytes: Option<u64>,
    files: Option<u64>,
    degraded_chunks: Option<u64>,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let cluster = config.client()?.connect_briefly()?;
    let described = describe_settled(&cluster)?;
    let filesystems = filesystem_rows(&cluster, &described);
    let nodes: Vec<NodeRow> = described.nodes.iter().map(node_row).collect();
    let devices = || nodes.iter().flat_map(|node| &node.devices);
    let status = Status {
        healthy: nodes.iter().all(|node| node.up)
            && devices().all(|device| !device.failed)
            && filesystems.iter().all(|row| row.degraded_chunks == Some(0)),
        degraded_chunks: filesystems.iter().filter_map(|row| row.degraded_chunks).sum(),
        used_bytes: devices().map(|device| device.used_bytes).sum(),
        capacity_bytes: devices().map(|device| device.capacity_bytes).sum(),
        api_url: None,
        leader: described.leader,
        nodes,
        filesystems,
    };
    if args.json { print_json(&status) } else { Ok(print(&status)?) }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

pub fn describe_settled(cluster: &Cluster) -> Result<message::Cluster> {
    let deadline = Instant::now() + PRESENCE_WAIT;
    loop {
        let described = block_on(cluster.describe())?;
        let known = |node: &NodeStatus| node.presence() != Presence::Unknown;
        if described.nodes.iter().all(known) || Instant::now() > deadline {
            return Ok(described);
        }
        std::thread::sleep(REPORT_INTERVAL / 10);
    }
}

fn node_row(status: &NodeStatus) -> NodeRow {
    let node = status.node.clone().unwrap_or_default();
    let device_row = |device: &message::Device| {
        let load =
            status.loads.iter().find(|load| load.id == device.id).cloned().unwrap_or_default();
        DeviceRow {
            id: DeviceId(device.id).to_string(),
            capacity_bytes: device.capacity_bytes,
            used_bytes: load.used_bytes,
            failed: load.failed,
            drive: load.drive.map(DriveRow::from),
        }
    };
    NodeRow {
        id: node.id,
        up: status.presence() == Presence::Up,
        devices: node.devices.iter().map(device_row).collect(),
        control_address: node.control_address,
        fabric_address: node.fabric_address,
        ports: node.ports,
    }
}

pub fn filesystem_rows(cluster: &Cluster, described: &message::Cluster) -> Vec<FilesystemRow> {
    let up = described.nodes.iter().filter(|node| node.presence() == Presence::Up);
    let working = up.flat_map(|node| &node.loads).filter(|load| !load.failed);
    let working: BTreeSet<u64> = working.map(|load| load.id).collect();
    let row = async |filesystem: &message::Filesystem| {
        let summary = cluster.summarize(FilesystemId(filesystem.id).into()).await.ok();
        let usage = summary.as_ref().and_then(|summary| summary.usage);
        FilesystemRow {
            name: filesystem.name.clone(),
            protection: filesystem.protection.unwrap_or_default().to_string(),
            quota_bytes: Some(filesystem.quota_bytes).filter(|&bytes| bytes > 0),
            leader: summary.as_ref().map(|summary| summary.leader),
            bytes: usage.map(|usage| usage.bytes),
            files: usage.map(|usage| usage.files),
            degraded_chunks: summary.map(|summary| degraded_chunks(&summary, &working)),
        }
    };
    block_on(join_all(described.filesystems.iter().map(row)))
}

fn degraded_chunks(summary: &Summary, working: &BTreeSet<u64>) -> u64 {
    let degraded = |state: &message::SetState| {
        let whole = state.set.iter().flat_map(|set| &set.devices).all(|id| working.contains(id));
        if whole { state.incomplete_chunks } else { state.chunks }
    };
    summary.sets.iter().map(degraded).sum()
}

fn print(status: &Status) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let up = status.nodes.iter().filter(|node| node.up).count();
    writeln!(
        out,
        "{}: {up} of {} nodes up, {} degraded chunks, {} of {} raw used\n",
        if status.healthy { "healthy" } else { "NOT HEALTHY" },
        status.nodes.len(),
        status.degraded_chunks,
        size(status.used_bytes),
        size(status.capacity_bytes),
    )?;
    let rows =
        status.nodes.iter().flat_map(|node| node.devices.iter().map(move |device| (node, device)));
    let cells = status.nodes.iter().flat_map(node_cells);
    table(&mut out, ["NODE", "STATE", "CONTROL", "FABRIC", "DEVICE", "USED", "CAPACITY"], cells)?;
    writeln!(out)?;
    let drives = rows.filter_map(|(node, it)| Some((node.id, &*it.id, it.drive.as_ref()?)));
    print_drives(&mut out, drives)?;
    print_filesystems(&mut out, &status.filesystems)
}

/// A line for each device or port, and at least one.
fn node_cells(node: &NodeRow) -> impl Iterator<Item = [String; 7]> {
    (0..node.devices.len().max(node.ports.len()).max(1)).map(|line| {
        let device = node.devices.get(line);
        let of_device = |cell: fn(&DeviceRow) -> String| device.map_or_else(|| "-".into(), cell);
        let state = match device {
            _ if node.devices.is_empty() => "not joined",
            _ if !node.up => "down",
            Some(DeviceRow { failed: true, .. }) => "failed",
            _ => "up",
        };
        [
            node.id.to_string(),
            state.into(),
            node.control_address.clone(),
            node.ports.get(line).map_or_else(|| "-".into(), String::clone),
            of_device(|it| it.id.clone()),
            of_device(|it| size(it.used_bytes)),
            of_device(|it| size(it.capacity_bytes)),
        ]
    })
}

pub fn print_filesystems(out: &mut impl Write, rows: &[FilesystemRow]) -> io::Result<()> {
    let cells = rows.iter().map(|row| {
        let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
        [
            row.name.clone(),
            row.protection.clone(),
            or_dash(row.bytes.map(size)),
            or_dash(row.files.map(|files| files.to_string())),
            or_dash(row.quota_bytes.map(size)),
            row.leader.map_or_else(|| "no quorum".into(), |node| format!("node {node}")),
        ]
    });
    table(out, ["FILESYSTEM", "PROTECTION", "DATA", "FILES", "QUOTA", "LEADER"], cells)
}
