//! `sluicefs target`: volumes and objects, with no cluster.

use std::collections::BinaryHeap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use signal_hook::iterator::Signals;
use sluicefs_proto::message::{Access, Volume};
use sluicefs_proto::nvme::Port;
use sluicefs_proto::ticket::TicketKey;
use sluicefs_proto::volume::VOLUME_BLOCK_BYTES;
use sluicefs_target::{
    DeviceUsage, Drive, Error, FormatOptions, Poll, Target, TargetConfig, VolumeInfo,
};

use crate::config::{self, AccessFlags, Address, PollMode, Size, TransportMode};
use crate::process::{self, STOP_SIGNALS};
use crate::text::size;

/// Marks a device as belonging to no cluster.
const NO_CLUSTER: u128 = 0;

#[derive(clap::Args)]
#[command(mut_group("access", |group| group.requires("volumes")))]
pub struct Args {
    /// Serve here; may be repeated, for each NIC
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:4420")]
    listen: Vec<Address>,
    /// What to serve: auto is TCP, and RDMA too where it works
    #[arg(long, default_value = "auto")]
    transport: TransportMode,
    /// The IP traffic class of its packets: four times their DSCP
    #[arg(long, value_name = "0..255")]
    traffic_class: Option<u8>,
    /// A block device, a file or vfio:ADDRESS, which is formatted if it is blank; may be repeated
    #[arg(long = "device", value_name = "PATH", required_unless_present = "memory")]
    devices: Vec<PathBuf>,
    /// Make each device that is missing as a sparse file of this size
    #[arg(long, value_name = "SIZE")]
    device_size: Option<Size>,
    /// Erase devices that hold something other than a target's store
    #[arg(long)]
    force: bool,
    /// Use this much RAM as a device. What it holds is lost when the target stops
    #[arg(long, value_name = "SIZE", conflicts_with = "devices")]
    memory: Option<Size>,
    /// Make this volume unless it exists, and give it the hosts and secrets below; may be repeated
    #[arg(long = "volume", value_name = "NAME=SIZE")]
    volumes: Vec<Wanted>,
    #[command(flatten)]
    access: AccessFlags,
    /// First free this volume, whose data is lost; may be repeated
    #[arg(long = "delete-volume", value_name = "NAME")]
    deletions: Vec<String>,
    /// Serve objects to programs that know the secret in this file
    #[arg(long, value_name = "FILE")]
    object_secret: Option<PathBuf>,
    /// Run a reactor on each of these cores [default: one reactor, on any]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    cores: Vec<usize>,
    /// Whether idle reactors sleep
    #[arg(long, default_value = "adaptive")]
    poll: PollMode,
    /// For data on its way [default: 256MiB, or 16MiB a reactor]
    #[arg(long, value_name = "SIZE")]
    buffer_memory: Option<Size>,
    /// A host has one for each of its queues [default: 4096]
    #[arg(long, value_name = "N")]
    max_connections: Option<usize>,
}

#[derive(Clone)]
struct Wanted {
    name: String,
    size: Size,
}

impl FromStr for Wanted {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, size) = text.split_once('=').ok_or("write NAME=SIZE, such as scratch=10GiB")?;
        let (name, size) = (name.trim().to_owned(), size.parse::<Size>()?);
        Volume { name: name.clone(), size_bytes: size.0, ..Volume::default() }.check()?;
        Ok(Self { name, size })
    }
}

pub fn run(args: Args) -> Result<()> {
    let access = if args.volumes.is_empty() { Access::default() } else { args.access.read()? };
    let mut secret = vec![0; 32];
    match &args.object_secret {
        Some(path) => secret = config::read_secret(path)?,
        None => getrandom::fill(&mut secret)?,
    }
    process::start_logging()?;
    process::raise_open_file_limit();

    let create_bytes = args.device_size.map(|size| size.0);
    let format = FormatOptions { cluster: NO_CLUSTER, create_bytes, force: args.force };
    let drives = args.devices.iter().map(|path| open(path, &format));
    let in_memory = args.memory.map(|size| Drive::memory(size.saturating_usize()));
    let defaults = TargetConfig::new(args.listen[0].0, TicketKey::derive(&secret))
        .with_reactors(args.cores.len().max(1));
    let config = TargetConfig {
        cores: args.cores.clone(),
        buffer_bytes: args.buffer_memory.map_or(defaults.buffer_bytes, Size::saturating_usize),
        max_connections: args.max_connections.unwrap_or(defaults.max_connections),
        poll: Poll::from(args.poll),
        also_listen: args.listen[1..].iter().map(|address| address.0).collect(),
        transport: args.transport.into(),
        traffic_class: args.traffic_class,
        ..defaults
    };
    let target = Target::start(config, drives.chain(in_memory).collect::<Result<_, _>>()?)?;
    for doomed in check_changes(&target, &args)? {
        target.delete_volume(doomed.volume.id)?;
    }
    args.volumes.into_iter().try_for_each(|wanted| provide(&target, wanted, access.clone()))?;
    // Until now a signal ends the process at once, since zeroing a volume can take minutes.
    let mut signals = Signals::new(STOP_SIGNALS)?;
    announce(&target)?;
    signals.forever().next();
    Ok(())
}

fn open(path: &Path, format: &FormatOptions) -> Result<Drive, Error> {
    use Error::{Blank, Missing, NoSuperblock, Occupied, OtherCluster, Shrunk};
    match Drive::open(path, NO_CLUSTER) {
        Err(Missing { .. } | Blank { .. }) => Drive::format(path, format),
        Err(Occupied { .. } | OtherCluster { .. } | NoSuperblock { .. } | Shrunk { .. })
            if format.force =>
        {
            Drive::format(path, format)
        }
        opened => opened,
    }
}

fn find(target: &Target, name: &str) -> Result<Option<VolumeInfo>> {
    let mut named = target.volumes().into_iter().filter(|served| served.volume.name == name);
    match (named.next(), named.next()) {
        (Some(one), Some(other)) => bail!(
            "devices {} and {} both hold a volume named {name}; start with one alone, and delete its",
            one.device,
            other.device
        ),
        (found, _) => Ok(found),
    }
}

/// Finds what is wrong with the volumes asked for before any is deleted. Returns those to delete.
fn check_changes(target: &Target, args: &Args) -> Result<Vec<VolumeInfo>> {
    let mut doomed = Vec::new();
    for name in &args.deletions {
        let missing = || format!("there is no volume named {name:?}; leave out --delete-volume");
        doomed.push(find(target, name)?.with_context(missing)?);
    }
    let room = |usage: &DeviceUsage| {
        let freed = doomed.iter().filter(|served| served.device == usage.id);
        usage.capacity_bytes - usage.used_bytes + freed.map(|it| it.volume.size_bytes).sum::<u64>()
    };
    let mut rooms: BinaryHeap<u64> = target.usage().iter().map(room).collect();
    for Wanted { name, size: Size(bytes) } in &args.volumes {
        if let Some(VolumeInfo { volume: old, .. }) =
            find(target, name)?.filter(|served| !doomed.contains(served))
        {
            args.access.request()?.check_may_replace(&old)?;
            ensure!(
                old.blocks() == bytes.div_ceil(VOLUME_BLOCK_BYTES),
                "volume {name} has {}, and can't change in size",
                Size(old.size_bytes)
            );
        } else {
            let most = rooms.pop().unwrap_or_default();
            ensure!(*bytes <= most, "volume {name} does not fit; the most room is {}", size(most));
            rooms.push(most - bytes);
        }
    }
    Ok(doomed)
}

fn provide(target: &Target, Wanted { name, size }: Wanted, access: Access) -> Result<()> {
    let (id, device) = match find(target, &name)? {
        Some(served) => (served.volume.id, served.device),
        None => {
            let working = target.usage().into_iter().filter(|usage| !usage.failed);
            let roomiest = working.max_by_key(|usage| usage.capacity_bytes - usage.used_bytes);
            (getrandom::u64()?, roomiest.context("every device has failed; see the log")?.id)
        }
    };
    let volume = Volume { id, name, size_bytes: size.0, access: Some(access), ..Volume::default() };
    Ok(target.put_volume(device, &volume)?)
}

fn announce(target: &Target) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for usage in target.usage() {
        let free = size(usage.capacity_bytes - usage.used_bytes);
        writeln!(out, "device {} has {free} free", usage.id)?;
    }
    for served in target.volumes() {
        writeln!(out, "volume {} is {}", served.volume.name, served.volume.nqn())?;
    }
    let named = |port: &Port| {
        format!("NVMe/{} on {}", port.transport.to_string().to_uppercase(), port.address)
    };
    let ports: Vec<String> = target.ports().iter().map(named).collect();
    writeln!(out, "ready: serving {}", ports.join(" and "))
}
