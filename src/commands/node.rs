//! `sluicefs node`: a target, a metadata server and a keeper in one process.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures::FutureExt;
use signal_hook::iterator::Signals;
use sluicefs_client::{Access, Cluster, Credential, Options};
use sluicefs_keeper::{Keeper, keep_volumes};
use sluicefs_meta::{Server, ServerConfig};
use sluicefs_proto::id::{DeviceId, NodeId};
use sluicefs_proto::message::{Device, DeviceLoad, Node, NodeReport, PlacedVolume};
use sluicefs_proto::ticket::TicketKey;
use sluicefs_target::device::vfio::{Monitor, PciAddress};
use sluicefs_target::{Drive, FormatOptions, Target};

use super::bench::lender;
use super::device::drive_report;
use crate::config::{self, NodeConfig, Size};
use crate::process::{self, STOP_SIGNALS, Tether};

const METADATA_CACHE: Size = Size(128 << 20);
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
/// The keeper's calls come round again, so they needn't wait out a long outage.
const KEEPER_TIMEOUT: Duration = Duration::from_secs(30);
const WAITING_BENCHES: usize = 16;
/// How long a stopping node waits for its other threads to let go of the target.
const RELEASE_WAIT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// On the first start of a new cluster: format the devices and found the metadata
    #[arg(long)]
    bootstrap: bool,
    /// Erase devices that hold something else
    #[arg(long, requires = "bootstrap")]
    force: bool,
    #[command(flatten)]
    tether: Tether,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let config = config.node()?;
    let credentials = config.credentials()?;
    let mut signals = Signals::new(STOP_SIGNALS)?;
    args.tether.tie()?;
    process::start_logging()?;
    process::raise_open_file_limit();
    let _pid_file = config
        .pid_file
        .as_ref()
        .map(|path| process::claim_pid_file(&config.path(path)))
        .transpose()?;
    if args.bootstrap {
        bootstrap(&config, args.force)?;
    }

    let ticket_key = TicketKey::derive(&credentials.secret);
    let drives = config.devices.iter().map(|path| open_drive(&config, path));
    let drives = drives.collect::<Result<Vec<_>>>()?;
    let monitors: Vec<_> = drives.iter().map(Drive::monitor).collect();
    let target = Arc::new(Target::start(config.target(ticket_key.clone()), drives)?);

    let (id, nodes) = (NodeId(config.id), config.control_addresses());
    let access = Access {
        nodes: nodes.values().copied().collect(),
        ca: credentials.ca.clone(),
        credential: Credential::Node(credentials.identity.clone()),
    };
    let listen = nodes[&id];
    let cache_bytes_per_group = config.metadata_cache.unwrap_or(METADATA_CACHE).saturating_usize();
    let dir = config.path(&config.metadata);
    let (failed, failure) = std::sync::mpsc::channel();
    let (benches, bench_requests) = std::sync::mpsc::sync_channel(WAITING_BENCHES);
    let stop = signals.handle();
    let server = Server::start(
        ServerConfig { node: id, listen, dir, nodes, credentials, cache_bytes_per_group, benches },
        move |error| {
            drop(failed.send(error));
            stop.close();
        },
    )?;

    let options = Options { timeout: KEEPER_TIMEOUT, io_threads: 1, ..config.client_options() };
    let cluster = Cluster::connect(&access, options)?;
    let clock = Arc::clone(&cluster.environment().clock);
    let node = Node {
        id: id.0,
        control_address: listen.to_string(),
        fabric_address: config.fabric.to_string(),
        ports: target.ports().iter().map(ToString::to_string).collect(),
        devices: Vec::new(),
    };
    let sweep_interval = config.sweep_interval.map_or(SWEEP_INTERVAL, |interval| interval.0);
    lender::start(cluster.clone(), id, Arc::downgrade(&target), bench_requests)?;
    let (watched, served) = (cluster.clone(), Arc::downgrade(&target));
    thread::Builder::new()
        .name("volumes".into())
        .spawn(move || keep_volumes(&watched, id, |placed| carry_out(&hold(&served), placed)))?;
    let ports = node.ports.join(" and ");
    let reported = Arc::downgrade(&target);
    let report = move || report(&node, &hold(&reported), &monitors);
    let keeper = Keeper::new(cluster, ticket_key, sweep_interval, report);
    clock.spawn(keeper.run().boxed());
    tracing::info!("node {id} serves metadata on {listen} and shards on {ports}");

    signals.forever().next();
    drop(server);
    // All that was acknowledged is durable either way, but a bound drive is owed its shutdown.
    let (mut target, deadline) = (target, Instant::now() + RELEASE_WAIT);
    while let Err(shared) = Arc::try_unwrap(target)
        && Instant::now() < deadline
    {
        target = shared;
        thread::sleep(RELEASE_WAIT / 500);
    }
    failure.try_recv().map_or(Ok(()), |error| Err(error.into()))
}

/// Once the target is gone the process is ending, and this waits for that.
pub(super) fn hold(target: &Weak<Target>) -> Arc<Target> {
    loop {
        match target.upgrade() {
            Some(target) => return target,
            None => thread::park(),
        }
    }
}

fn device_path(config: &NodeConfig, path: &Path) -> PathBuf {
    if PciAddress::in_path(path).is_some() { path.into() } else { config.path(path) }
}

/// Formats the devices and founds the metadata, unless the node has been part of a cluster.
pub fn bootstrap(config: &NodeConfig, force: bool) -> Result<()> {
    let nodes: Vec<NodeId> = config.control_addresses().into_keys().collect();
    let (cluster, create_bytes) = (config.cluster.0, config.device_size.map(|size| size.0));
    sluicefs_meta::bootstrap(&config.path(&config.metadata), NodeId(config.id), &nodes, || {
        for path in config.devices.iter().map(|path| device_path(config, path)) {
            // An interrupted bootstrap may have formatted it already.
            if !Drive::open(&path, cluster).is_ok_and(|drive| drive.usage().shards == 0) {
                Drive::format(&path, &FormatOptions { cluster, create_bytes, force })?;
            }
        }
        Ok(())
    })
}

fn open_drive(config: &NodeConfig, path: &Path) -> Result<Drive> {
    use sluicefs_target::Error::{Blank, Missing, NoSuperblock, Occupied, OtherCluster, Shrunk};
    // These errors suggest formatting, which is no cure for a node that has been running.
    Drive::open(&device_path(config, path), config.cluster.0).map_err(|error| match error {
        Blank { .. }
        | Missing { .. }
        | Occupied { .. }
        | OtherCluster { .. }
        | NoSuperblock { .. }
        | Shrunk { .. } => {
            let message = error.to_string();
            let fault = message.rsplit_once("; ").map_or(message.as_str(), |(fault, _)| fault);
            if config.path(&config.metadata).exists() {
                anyhow!("{fault}; check `devices`, since a lost device can't be replaced yet")
            } else {
                anyhow!("{fault}; check `devices`, or for a new cluster pass --bootstrap")
            }
        }
        error => error.into(),
    })
}

fn carry_out(target: &Target, placed: &PlacedVolume) -> Result<(), String> {
    // Were its record forgotten, the volume would be served unlisted when the device came back.
    if target.usage().iter().all(|usage| usage.id.0 != placed.device) {
        return Err(format!(
            "device {} is missing; put it back in `devices`",
            DeviceId(placed.device)
        ));
    }
    let done = if placed.deleting {
        target.delete_volume(placed.spec().id)
    } else {
        target.put_volume(DeviceId(placed.device), &placed.spec())
    };
    done.map_err(|error| error.to_string())
}

fn report(node: &Node, target: &Target, monitors: &[Option<Monitor>]) -> NodeReport {
    let (devices, loads) = target
        .usage()
        .into_iter()
        .zip(monitors)
        .map(|(usage, monitor)| {
            let id = usage.id.0;
            let drive = monitor.as_ref().map(|monitor| drive_report(monitor.report()));
            let load = DeviceLoad { id, used_bytes: usage.used_bytes, failed: usage.failed, drive };
            (Device { id, capacity_bytes: usage.capacity_bytes }, load)
        })
        .unzip();
    NodeReport { node: Some(Node { devices, ..node.clone() }), loads }
}
