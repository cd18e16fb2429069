//! `sluicefs status`.

use std::io::{self, Write};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use futures::executor::block_on;
use futures::future::join_all;
use serde::Serialize;
use sluicefs_client::Cluster;
use sluicefs_proto::id::{DeviceId, FilesystemId};
use sluicefs_proto::limits::REPORT_INTERVAL;
use sluicefs_proto::message::{self, Duty, NodeStatus, Presence};
use sluicefs_proto::standing::Standings;

use super::device::{DriveRow, print_drives};
use crate::config::{self, Interval};
use crate::text::{printable, size, table};

/// A new leader needs this long to hear from every node that is up.
pub const PRESENCE_WAIT: Duration = REPORT_INTERVAL.saturating_mul(5);

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// First wait until the cluster is healthy and no data is on the move. Fail if that takes longer than this
    #[arg(long, value_name = "TIME")]
    wait: Option<Interval>,
}

#[derive(Serialize)]
struct Status {
    healthy: bool,
    degraded_chunks: u64,
    misplaced_chunks: u64,
    used_bytes: u64,
    capacity_bytes: u64,
    /// Null while nodes serve no REST API.
    api_url: Option<String>,
    leader: u64,
    voters: Vec<u64>,
    nodes: Vec<NodeRow>,
    filesystems: Vec<FilesystemRow>,
}

#[derive(Serialize)]
struct NodeRow {
    id: u64,
    up: bool,
    /// It has been down for so long that the others take over.
    lost: bool,
    draining: bool,
    /// In Unix seconds. Null unless it is in maintenance.
    maintenance_until: Option<u64>,
    metadata_full: bool,
    rack: Option<String>,
    /// Its keeper's work since it started.
    repaired_bytes: u64,
    scrubbed_bytes: u64,
    compacted_bytes: u64,
    mended_shards: u64,
    control_address: String,
    fabric_address: String,
    /// Each with its transport.
    ports: Vec<String>,
    devices: Vec<DeviceRow>,
}

#[derive(Serialize)]
struct DeviceRow {
    id: String,
    path: String,
    capacity_bytes: u64,
    used_bytes: u64,
    /// What clients may yet put there.
    free_bytes: u64,
    /// Its node is up, and can't use it or find it.
    failed: bool,
    draining: bool,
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
    voters: Vec<u64>,
    degraded_chunks: Option<u64>,
    unreadable_chunks: Option<u64>,
    misplaced_chunks: Option<u64>,
    /// How many more nodes can be lost, whichever they are, with no data lost and a quorum left.
    spare_failures: Option<u32>,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let cluster = config.client()?.connect_briefly()?;
    let (began, mut status) = (Instant::now(), gather(&cluster));
    let is_at_rest = |status: &Status| status.healthy && status.misplaced_chunks == 0;
    while !status.as_ref().is_ok_and(is_at_rest)
        && args.wait.is_some_and(|wait| began.elapsed() < wait.0)
    {
        std::thread::sleep(REPORT_INTERVAL / 2);
        status = gather(&cluster);
    }
    let status = status?;
    if args.json {
        print_json(&status)?
    } else {
        print(&status)?
    }
    ensure!(args.wait.is_none() || is_at_rest(&status), "the cluster has not healed in that time");
    Ok(())
}

fn gather(cluster: &Cluster) -> Result<Status> {
    let described = describe_settled(cluster)?;
    let filesystems = filesystem_rows(cluster, &described);
    let nodes: Vec<NodeRow> = described.nodes.iter().map(node_row).collect();
    let devices = || nodes.iter().flat_map(|node| &node.devices);
    Ok(Status {
        healthy: nodes.iter().all(|node| node.up)
            && devices().all(|device| !device.failed)
            && filesystems.iter().all(|row| row.degraded_chunks == Some(0)),
        degraded_chunks: filesystems.iter().filter_map(|row| row.degraded_chunks).sum(),
        misplaced_chunks: filesystems.iter().filter_map(|row| row.misplaced_chunks).sum(),
        used_bytes: devices().map(|device| device.used_bytes).sum(),
        capacity_bytes: devices().map(|device| device.capacity_bytes).sum(),
        api_url: None,
        leader: described.leader,
        voters: described.voters,
        nodes,
        filesystems,
    })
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
    let (node, vitals) = (status.record().clone(), status.vitals.unwrap_or_default());
    let device_row = |device: &message::Device| {
        let load = status.loads.iter().find(|load| load.id == device.id);
        let failed = load.map_or(status.is_up(), |load| load.failed);
        let load = load.cloned().unwrap_or_default();
        DeviceRow {
            id: DeviceId(device.id).to_string(),
            path: device.path.clone(),
            capacity_bytes: device.capacity_bytes,
            used_bytes: load.used_bytes,
            free_bytes: load.free_bytes,
            failed,
            draining: [node.duty(), device.duty()].contains(&Duty::Draining),
            drive: load.drive.map(DriveRow::from),
        }
    };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    NodeRow {
        id: node.id,
        up: status.is_up(),
        lost: status.lost,
        draining: node.duty() == Duty::Draining,
        maintenance_until: Some(node.maintenance_until).filter(|&until| until > now),
        metadata_full: vitals.metadata_full,
        repaired_bytes: vitals.repaired_bytes,
        scrubbed_bytes: vitals.scrubbed_bytes,
        compacted_bytes: vitals.compacted_bytes,
        mended_shards: vitals.mended_shards,
        devices: node.devices.iter().map(device_row).collect(),
        rack: Some(node.rack).filter(|rack| !rack.is_empty()),
        control_address: node.control_address,
        fabric_address: node.fabric_address,
        ports: node.ports,
    }
}

pub fn filesystem_rows(cluster: &Cluster, described: &message::Cluster) -> Vec<FilesystemRow> {
    let standings = Standings::new(&described.nodes);
    let spare_voters = |voters: &[u64]| {
        let up = described.nodes.iter().filter(|it| it.is_up() && voters.contains(&it.record().id));
        u32::try_from(up.count().saturating_sub(voters.len() / 2 + 1)).unwrap_or(u32::MAX)
    };
    let row = async |filesystem: &message::Filesystem| {
        let summary = cluster.summarize(FilesystemId(filesystem.id).into()).await.ok();
        let usage = summary.as_ref().and_then(|summary| summary.usage);
        let safety = summary.as_ref().map(|summary| standings.safety(summary));
        let voters = summary.as_ref().map_or(&filesystem.voters, |summary| &summary.voters);
        let spare_votes = spare_voters(voters).min(spare_voters(&described.voters));
        FilesystemRow {
            name: filesystem.name.clone(),
            protection: filesystem.protection.unwrap_or_default().to_string(),
            quota_bytes: Some(filesystem.quota_bytes).filter(|&bytes| bytes > 0),
            leader: summary.as_ref().map(|summary| summary.leader),
            bytes: usage.map(|usage| usage.bytes),
            files: usage.map(|usage| usage.files),
            voters: voters.clone(),
            degraded_chunks: safety.map(|it| it.degraded_chunks),
            unreadable_chunks: safety.map(|it| it.unreadable_chunks),
            misplaced_chunks: safety.map(|it| it.misplaced_chunks),
            spare_failures: safety.map(|it| it.spare_nodes.min(spare_votes)),
        }
    };
    block_on(join_all(described.filesystems.iter().map(row)))
}

fn print(status: &Status) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let up = status.nodes.iter().filter(|node| node.up).count();
    writeln!(
        out,
        "{}: {up} of {} nodes up, {} degraded chunks, {} of {} raw used",
        if status.healthy { "healthy" } else { "NOT HEALTHY" },
        status.nodes.len(),
        status.degraded_chunks,
        size(status.used_bytes),
        size(status.capacity_bytes),
    )?;
    if status.degraded_chunks + status.misplaced_chunks > 0 {
        writeln!(
            out,
            "repair: {} chunks to rebuild and {} to move; {} put since the nodes started",
            status.degraded_chunks,
            status.misplaced_chunks,
            size(status.nodes.iter().map(|node| node.repaired_bytes).sum()),
        )?;
    }
    writeln!(out)?;
    let rows =
        status.nodes.iter().flat_map(|node| node.devices.iter().map(move |device| (node, device)));
    let cells = status.nodes.iter().flat_map(node_cells);
    table(
        &mut out,
        ["NODE", "STATE", "CONTROL", "FABRIC", "DEVICE", "PATH", "USED", "CAPACITY"],
        cells,
    )?;
    writeln!(out)?;
    let drives = rows.filter_map(|(node, it)| Some((node.id, &*it.id, it.drive.as_ref()?)));
    print_drives(&mut out, drives)?;
    print_filesystems(&mut out, &status.filesystems)
}

/// A line for each device or port, and at least one.
fn node_cells(node: &NodeRow) -> impl Iterator<Item = [String; 8]> {
    (0..node.devices.len().max(node.ports.len()).max(1)).map(|line| {
        let device = node.devices.get(line);
        let of_device = |cell: fn(&DeviceRow) -> String| device.map_or_else(|| "-".into(), cell);
        let state = match device {
            _ if node.devices.is_empty() => "not joined",
            _ if node.maintenance_until.is_some() && !node.up => "down for maintenance",
            _ if node.lost => "lost",
            _ if !node.up => "down",
            Some(DeviceRow { failed: true, .. }) => "failed",
            Some(DeviceRow { draining: true, .. }) => "draining",
            _ if node.metadata_full => "metadata disk full",
            _ if node.maintenance_until.is_some() => "maintenance",
            _ => "up",
        };
        [
            node.id.to_string(),
            state.into(),
            node.control_address.clone(),
            node.ports.get(line).map_or_else(|| "-".into(), String::clone),
            of_device(|it| it.id.clone()),
            of_device(|it| printable(it.path.as_bytes())),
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
            or_dash(row.degraded_chunks.map(|chunks| chunks.to_string())),
            or_dash(row.spare_failures.zip(row.unreadable_chunks).map(|safety| match safety {
                (1, 0) => "1 more node".into(),
                (spare, 0) => format!("{spare} more nodes"),
                (_, unreadable) => format!("none: {unreadable} chunks are unreadable"),
            })),
        ]
    });
    table(
        out,
        ["FILESYSTEM", "PROTECTION", "DATA", "FILES", "QUOTA", "LEADER", "DEGRADED", "CAN LOSE"],
        cells,
    )
}
