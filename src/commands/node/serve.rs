//! A target, a metadata server and a keeper in one process.

use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::FutureExt;
use signal_hook::iterator::Signals;
use sluicefs_client::{Cluster, Options};
use sluicefs_keeper::{Keeper, keep_volumes};
use sluicefs_meta::{Gate, ServerConfig};
use sluicefs_proto::id::{DeviceId, NodeId};
use sluicefs_proto::limits::FEATURE_LEVEL;
use sluicefs_proto::message::{Node, NodeProgram, NodeReport, NodeVitals, PlacedVolume};
use sluicefs_proto::ticket::TicketKey;
use sluicefs_target::Target;

use super::devices::Devices;
use super::metadata::Metadata;
use super::{admission, api, first_start, followers};
use crate::commands::bench::lender;
use crate::config::{self, NodeConfig, Size};
use crate::process::{self, STOP_SIGNALS, Tether};

/// A file in the metadata folder of a node that has been removed.
pub const REMOVED: &str = "removed";
const METADATA_CACHE: Size = Size(128 << 20);
const REPAIR_AFTER: Duration = Duration::from_secs(600);
/// The keeper's calls come round again, so they needn't wait out a long outage.
const KEEPER_TIMEOUT: Duration = Duration::from_secs(30);
const WAITING_BENCHES: usize = 16;
/// How often the disks' free space, the config and the metadata server are looked at.
const ROUND: Duration = Duration::from_millis(250);
/// How long a stopping node waits for its other threads to let go of the target.
const RELEASE_WAIT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[group(id = "serve")]
pub struct Args {
    /// On the first start of a new cluster: format the devices and found the metadata
    #[arg(long, group = "first")]
    bootstrap: bool,
    /// On a new node's first start: format its devices and join the running cluster
    #[arg(long, group = "first")]
    join: bool,
    /// Erase devices that hold something else
    #[arg(long, requires = "first")]
    force: bool,
    #[command(flatten)]
    tether: Tether,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let (config, started) = (config.node()?, Instant::now());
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
    let options = Options { timeout: KEEPER_TIMEOUT, io_threads: 1, ..config.client_options() };
    if args.bootstrap {
        first_start::bootstrap(&config, args.force)?;
    } else if args.join {
        first_start::join(&config, args.force, false)?;
    }

    let removed = config.path(&config.metadata).join(REMOVED);
    ensure!(
        !removed.exists(),
        "node {} has been removed from its cluster; see `sluicefs node add`",
        config.id
    );

    let ticket_key = TicketKey::derive(&credentials.secret);
    let (devices, drives) = Devices::open(&config)?;
    let target = Arc::new(Target::start(config.target(ticket_key.clone()), drives)?);
    devices.tend(&target, &[]);

    let (id, nodes) = (NodeId(config.id), config.control_addresses());
    let listen = nodes[&id];
    let (benches, bench_requests) = mpsc::sync_channel(WAITING_BENCHES);
    let gate = Gate::new(credentials.secret.clone(), config.networks()?);
    let server = ServerConfig {
        gate: gate.clone(),
        node: id,
        listen,
        dir: config.path(&config.metadata),
        nodes,
        credentials,
        cache_bytes_per_group: config.metadata_cache.unwrap_or(METADATA_CACHE).saturating_usize(),
        repair_after: config.repair_after.map_or(REPAIR_AFTER, |interval| interval.0),
        benches,
    };
    let mut metadata = Metadata::start(server, config.metadata_reserve_bytes())?;

    let cluster = Cluster::connect(&config.access()?, options)?;
    lender::start(cluster.clone(), id, Arc::downgrade(&target), bench_requests)?;
    let (watched, served) = (cluster.clone(), Arc::downgrade(&target));
    thread::Builder::new()
        .name("volumes".into())
        .spawn(move || keep_volumes(&watched, id, |placed| carry_out(&hold(&served), placed)))?;
    let node = describe(&config, &target);
    tracing::info!(
        "node {id} serves metadata on {listen} and shards on {}",
        node.ports.join(" and ")
    );
    let (reported, listed, is_full) =
        (Arc::downgrade(&target), Arc::clone(&devices), metadata.fullness());
    let program = Some(NodeProgram {
        version: env!("CARGO_PKG_VERSION").into(),
        feature_level: config.feature_level.unwrap_or(FEATURE_LEVEL),
        api_url: config.api_url().unwrap_or_default(),
    });
    let report = move || {
        let (devices, loads) = listed.report(&hold(&reported));
        let vitals = Some(NodeVitals {
            metadata_full: is_full(),
            cpu_ns: process::cpu_ns(),
            uptime_ms: started.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
            ..NodeVitals::default()
        });
        NodeReport {
            node: Some(Node { devices, ..node.clone() }),
            loads,
            vitals,
            led: Vec::new(),
            program: program.clone(),
        }
    };
    let clock = Arc::clone(&cluster.environment().clock);
    let keeper = Arc::new(Keeper::new(cluster.clone(), ticket_key, config.keeper(), report));
    admission::start(
        gate.clone(),
        Arc::clone(&keeper),
        Arc::downgrade(&target),
        config.file.clone(),
    )?;
    api::start(&config, &cluster, gate, Arc::clone(&keeper))?;
    let (working, leading, config_path) =
        (Arc::clone(&keeper), Arc::clone(&keeper), config.file.clone());
    thread::Builder::new()
        .name("policies".into())
        .spawn(move || followers::keep(&cluster, &leading, &config_path))?;
    clock.spawn(async move { working.run().await }.boxed());

    let (signalled, stop) = mpsc::channel();
    thread::spawn(move || signalled.send(signals.forever().next()));
    let ended = loop {
        let (heard, _) = keeper.last_heard().unwrap_or_default();
        if heard.removed_nodes.contains(&id.0) {
            tracing::info!("node {id} has been removed from the cluster, and stops");
            break std::fs::write(&removed, "").map_err(Into::into);
        }
        devices.tend(&target, &heard.removed_devices);
        if let Err(error) = metadata.tend() {
            break Err(error);
        }
        if stop.recv_timeout(ROUND).is_ok() {
            break Ok(());
        }
    };
    drop(metadata);
    // All that was acknowledged is durable either way, but a bound drive is owed its shutdown.
    let (mut target, deadline) = (target, Instant::now() + RELEASE_WAIT);
    while let Err(shared) = Arc::try_unwrap(target)
        && Instant::now() < deadline
    {
        target = shared;
        thread::sleep(RELEASE_WAIT / 500);
    }
    ended
}

/// Once the target is gone the process is ending, and this waits for that.
pub fn hold(target: &Weak<Target>) -> Arc<Target> {
    loop {
        match target.upgrade() {
            Some(target) => return target,
            None => thread::park(),
        }
    }
}

fn describe(config: &NodeConfig, target: &Target) -> Node {
    Node {
        id: config.id,
        control_address: config.nodes[&config.id].to_string(),
        fabric_address: config.fabric.to_string(),
        ports: target.ports().iter().map(ToString::to_string).collect(),
        rack: config.rack.clone().unwrap_or_default(),
        ..Node::default()
    }
}

fn carry_out(target: &Target, placed: &PlacedVolume) -> Result<(), String> {
    // Were its record forgotten, the volume would be served unlisted when the device came back.
    if target.usage().iter().all(|usage| usage.id.0 != placed.device) {
        let device = DeviceId(placed.device);
        return Err(format!(
            "device {device} is missing; put it back, or see `sluicefs device remove`"
        ));
    }
    let done = if placed.deleting {
        target.delete_volume(placed.spec().id)
    } else {
        target.put_volume(DeviceId(placed.device), &placed.spec())
    };
    done.map_err(|error| error.to_string())
}
