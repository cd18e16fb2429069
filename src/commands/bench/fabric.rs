//! `sluicefs bench fabric`.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sluicefs_doctor::fabric::load::{self, TimedHost};
use sluicefs_doctor::fabric::node::MAX_DURATION;
use sluicefs_doctor::fabric::{End, Row, baseline, survey};
use sluicefs_fabric::HostOptions;
use sluicefs_proto::message::{Access, Load, Measurement, Presence, Volume};
use sluicefs_proto::nvme::{Nqn, Transport};
use sluicefs_proto::ticket::TicketKey;
use sluicefs_target::{Drive, Poll, Target, TargetConfig};

use super::report::Report;
use crate::config::{self, Address, Interval, Size, TransportMode};
use crate::text::notice;
use sluicefs_admin::status::describe_settled;

/// Each block size with its depth, unless flags say otherwise.
const SHAPES: [(u32, u32); 3] = [(4 << 10, 1), (4 << 10, 64), (128 << 10, 16)];
const MAX_BLOCK: Size = Size(4 << 20);
/// Far more than a processor's cache holds.
const LOOPBACK_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The sizes to try, each at every depth [default: 4K at 1 and 64, and 128K at 16]
    #[arg(long = "block-size", value_name = "SIZE,...", value_delimiter = ',')]
    block_sizes: Vec<Size>,
    /// The numbers of outstanding commands to try
    #[arg(long = "depth", value_name = "N,...", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..128))]
    depths: Vec<u32>,
    /// How long each row runs, up to 5 s
    #[arg(long, value_name = "TIME", default_value = "1s")]
    duration: Interval,
    /// auto is every port of a cluster's nodes, and RDMA before TCP on another target
    #[arg(long, default_value = "auto", conflicts_with = "loopback")]
    transport: TransportMode,
    /// Never sleep here, which takes a core and gives the lowest latency
    #[arg(long)]
    spin: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Only these nodes
    #[arg(long = "node", value_name = "N,...", value_delimiter = ',', help_heading = "A cluster")]
    nodes: Vec<u64>,
    /// Measure each device too, on this much of its free space
    #[arg(long, value_name = "SIZE", num_args = 0..=1, default_missing_value = "256MiB", help_heading = "A cluster")]
    devices: Option<Size>,

    /// Measure a target in this process, on RAM, beside a bare socket. The default with no config
    #[arg(long, conflicts_with_all = ["nodes", "devices", "target"], help_heading = "No cluster")]
    loopback: bool,
    /// Measure any NVMe-oF target
    #[arg(long, value_name = "HOST:PORT", requires = "nqn", conflicts_with_all = ["nodes", "devices"], help_heading = "No cluster")]
    target: Option<Address>,
    /// Its subsystem
    #[arg(long, requires = "target", help_heading = "No cluster")]
    nqn: Option<String>,
    /// Its namespace
    #[arg(
        long,
        value_name = "N",
        default_value_t = 1,
        requires = "target",
        help_heading = "No cluster"
    )]
    namespace: u32,
    /// The name that it allows this host by
    #[arg(long, value_name = "NQN", requires = "target", help_heading = "No cluster")]
    host_nqn: Option<String>,
    /// Write to it too, which DESTROYS what the namespace holds
    #[arg(long, requires = "target", help_heading = "No cluster")]
    overwrite: bool,
    /// Turn on NVMe/TCP's digests, as a cluster's clients do
    #[arg(long, help_heading = "No cluster")]
    digests: bool,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let mut report = Report::new(args.json);
    let wants_cluster = config.is_given() || !args.nodes.is_empty() || args.devices.is_some();
    match args.target {
        Some(target) => other_target(args, target, &mut report)?,
        None if wants_cluster && !args.loopback => cluster(args, config, &mut report)?,
        None => loopback(args, &mut report)?,
    }
    report.finish()
}

impl Args {
    fn loads(&self, with_writes: bool) -> Result<Vec<Load>> {
        let duration = self.duration.0;
        ensure!(
            (Duration::from_millis(10)..=MAX_DURATION).contains(&duration),
            "--duration {} is out of range; give 10ms to 5s",
            self.duration
        );
        let fitting = |size: &Size| {
            let bytes =
                u32::try_from(size.0).ok().filter(|_| (512..=MAX_BLOCK.0).contains(&size.0));
            bytes.with_context(|| {
                format!("--block-size {size} is out of range; give 512 to {MAX_BLOCK}")
            })
        };
        let sizes = self.block_sizes.iter().map(fitting).collect::<Result<Vec<_>>>()?;
        let or =
            |given: &[u32], usual: &[u32]| if given.is_empty() { usual } else { given }.to_vec();
        let shapes = if sizes.is_empty() && self.depths.is_empty() {
            SHAPES.to_vec()
        } else {
            let depths = or(&self.depths, &[1, 16]);
            let sizes = or(&sizes, &[4 << 10, 128 << 10]).into_iter();
            sizes.flat_map(|size| depths.iter().map(move |&depth| (size, depth))).collect()
        };
        let duration_ms = duration.as_millis().try_into()?;
        let kinds = [false, true].into_iter().filter(|writes| with_writes || !writes);
        let of_kind = |writes| {
            shapes.iter().map(move |&(block_bytes, depth)| Load {
                writes,
                block_bytes,
                depth,
                duration_ms,
            })
        };
        Ok(kinds.flat_map(of_kind).collect())
    }

    fn host_options(&self) -> Result<HostOptions> {
        let named = |name| Nqn::new(name).context("--host-nqn must have 1 to 223 bytes");
        let host_nqn = self.host_nqn.as_deref().map(named).transpose()?;
        Ok(HostOptions {
            host_nqn,
            transport: self.transport.into(),
            digests: self.digests,
            ..HostOptions::default()
        })
    }
}

fn row(to: impl ToString, transport: &str, load: Load, measured: Measurement) -> Row {
    let (from, to) = (End::Client, End::Other(to.to_string()));
    Row { from, to, device: None, transport: transport.into(), load, outcome: Ok(measured) }
}

fn cluster(args: &Args, config: &config::Flag, report: &mut Report) -> Result<()> {
    let device_bytes = args.devices.map(|size| size.0);
    let transport = match args.transport {
        TransportMode::Auto => None,
        TransportMode::Rdma => Some(Transport::Rdma),
        TransportMode::Tcp => Some(Transport::Tcp),
    };
    let plan = survey::Plan { loads: args.loads(true)?, device_bytes, transport, spins: args.spin };
    let cluster = config.client()?.connect_briefly()?;
    let (mut nodes, mut unknown) = (Vec::new(), args.nodes.clone());
    for status in describe_settled(&cluster)?.nodes {
        let is_up = status.presence() == Presence::Up;
        let Some(node) =
            status.node.filter(|it| args.nodes.is_empty() || args.nodes.contains(&it.id))
        else {
            continue;
        };
        unknown.retain(|id| *id != node.id);
        if is_up {
            nodes.push(node);
        } else {
            notice(format_args!("node {} is down, and is left out", node.id));
        }
    }
    ensure!(unknown.is_empty(), "the cluster has no node {}; see `sluicefs status`", unknown[0]);
    Ok(survey::run(&cluster, &nodes, &plan, &mut |row| report.add(row))?)
}

fn other_target(args: &Args, target: Address, report: &mut Report) -> Result<()> {
    let (loads, nqn) = (args.loads(args.overwrite)?, args.nqn.as_deref().unwrap_or_default());
    let host = TimedHost::connect(target.0, nqn, args.namespace, args.host_options()?);
    let mut host = host.with_context(|| format!("can't connect to {target}"))?;
    for load in loads {
        let measured =
            load::run(&mut host, &load, args.spin).with_context(|| target.to_string())?;
        report.add(row(target, &host.port().transport.to_string(), load, measured));
    }
    Ok(())
}

/// The target runs only for its own rows, so that each of the two has both cores to itself.
fn loopback(args: &Args, report: &mut Report) -> Result<()> {
    let access = Some(Access { any_host: true, ..Access::default() });
    let size_bytes = LOOPBACK_BYTES as u64;
    let volume = Volume { id: 1, name: "ram".into(), size_bytes, access, ..Volume::default() };
    let key = TicketKey::derive(&getrandom::u64()?.to_le_bytes());
    let config = TargetConfig::new((Ipv4Addr::LOCALHOST, 0).into(), key);
    let memory = vec![1; LOOPBACK_BYTES];
    for load in args.loads(false)? {
        let drives = vec![Drive::memory(LOOPBACK_BYTES / 4 * 5)?];
        let target = Target::start(TargetConfig { poll: Poll::Always, ..config.clone() }, drives)?;
        target.put_volume(target.usage()[0].id, &volume)?;
        let mut host =
            TimedHost::connect(target.local_addr(), &volume.nqn(), 1, args.host_options()?)?;
        load::fill(&mut host)?;
        let measured = load::run(&mut host, &load, true)?;
        drop(target);
        let bare = row("bare socket", "tcp", load, baseline::run(&load, &memory)?);
        report.add_beside(row("RAM volume", "tcp", load, measured), bare);
    }
    Ok(())
}
