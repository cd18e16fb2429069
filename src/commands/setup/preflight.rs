//! Whether a machine is fit to be a node. It changes nothing.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::process::Resource;
use sluicefs_fabric::transport::check_rdma;
use sluicefs_target::{Drive, Error, MIN_DEVICE_BYTES};

use crate::commands::node::free_bytes;
use crate::config::NodeConfig;
use crate::text::{printable, size, table};

const SYNCS: usize = 21;
/// Every change of metadata waits for one.
const SLOW_SYNC: Duration = Duration::from_millis(5);
/// Raft's elections could not be held.
const HOPELESS_SYNC: Duration = Duration::from_millis(250);
const SLOW_ROUND_TRIP: Duration = Duration::from_millis(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_METADATA_BYTES: u64 = 1 << 30;
/// A target's buffers, with room to spare.
const ENOUGH_LOCKED_BYTES: u64 = 1 << 30;
const TMPFS_MAGIC: u64 = 0x0102_1994;

enum Finding {
    Fine(String),
    Warning(String),
    Fault(String),
}

use Finding::{Fault, Fine, Warning};

/// Prints what it finds, and fails if any of it rules the machine out.
pub fn run(config: &NodeConfig, force: bool) -> Result<()> {
    let mut findings =
        Vec::from_iter(config.devices.iter().map(|path| ("drive", drive(config, path, force))));
    let distinct = BTreeSet::from_iter(
        config.devices.iter().map(|path| path.canonicalize().unwrap_or(path.clone())),
    );
    findings.extend(
        (distinct.len() < config.devices.len())
            .then(|| ("drive", Fault("one is given twice".into()))),
    );
    findings.extend(network(config).map(|finding| ("network", finding)));
    findings.extend([("memlock", memlock()), ("metadata", metadata(&config.metadata))]);
    let faults = findings.iter().filter(|(_, finding)| matches!(finding, Fault(_))).count();
    let cells = |(check, finding): (&str, Finding)| {
        let (result, text) = match finding {
            Fine(text) => ("ok", text),
            Warning(text) => ("warning", text),
            Fault(text) => ("FAILED", text),
        };
        [check.into(), result.into(), printable(text.as_bytes())]
    };
    table(&mut io::stdout(), ["CHECK", "RESULT", "FINDING"], findings.into_iter().map(cells))?;
    writeln!(io::stdout())?;
    ensure!(faults == 0, "{faults} of the checks failed, so nothing has been changed");
    Ok(())
}

fn drive(config: &NodeConfig, path: &Path, force: bool) -> Finding {
    let (shown, found) = (path.display(), path.metadata().ok());
    let block = found.as_ref().filter(|it| it.file_type().is_block_device());
    let attribute = |name: &str| {
        let (major, minor) = (rustix::fs::major(block?.rdev()), rustix::fs::minor(block?.rdev()));
        std::fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/{name}"))
            .ok()?
            .trim()
            .parse::<u64>()
            .ok()
    };
    let file_bytes = found.as_ref().filter(|it| it.is_file() && it.len() > 0).map(|it| it.len());
    let bytes = attribute("size")
        .map(|sectors| sectors * 512)
        .or(file_bytes)
        .or(config.device_size.map(|it| it.0));
    let amount = bytes.map_or(String::new(), |bytes| format!(" ({})", size(bytes)));
    match Drive::open(path, config.cluster.0) {
        // Made in /dev, it would be RAM.
        Err(Error::Missing { .. }) if bytes.is_none() || path.starts_with("/dev") => Fault(
            format!("{shown} does not exist; see `lsblk`, or give --size to make a file elsewhere"),
        ),
        _ if bytes.is_some_and(|bytes| bytes < MIN_DEVICE_BYTES) => {
            Fault(format!("{shown}{amount} is too small; give at least {}", size(MIN_DEVICE_BYTES)))
        }
        Err(Error::Missing { .. }) => Fine(format!("{shown}{amount} will be made")),
        Err(Error::Blank { .. }) if attribute("queue/rotational") == Some(1) => {
            Warning(format!("{shown}{amount} is blank, but says that it is a hard disk; use flash"))
        }
        Err(Error::Blank { .. }) => Fine(format!("{shown}{amount} is blank")),
        Ok(drive) if drive.usage().shards == 0 => Fine(format!("{shown}{amount} is empty")),
        Err(error @ (Error::InUse { .. } | Error::Io { .. })) => Fault(error.to_string()),
        _ if force => Warning(format!("{shown}{amount} will be erased")),
        Err(error @ Error::Occupied { .. }) => Fault(error.to_string()),
        _ => Fault(format!("{shown} holds a SluiceFS store; pass --force to erase it")),
    }
}

fn network(config: &NodeConfig) -> impl Iterator<Item = Finding> {
    let own = [config.nodes[&config.id], config.fabric].into_iter().chain(config.api);
    let taken =
        own.into_iter().find_map(|address| Some((address, TcpListener::bind(address.0).err()?)));
    let ports = match taken {
        Some((address, error)) if error.kind() == io::ErrorKind::AddrNotAvailable => {
            Fault(format!("{} is no address of this machine; see `ip address`", address.0.ip()))
        }
        Some((address, error)) => {
            Fault(format!("can't listen on {address} ({error}); free that port, or choose another"))
        }
        None => Fine(format!("its ports on {} are free", config.fabric.0.ip())),
    };
    let transport = Fine(
        check_rdma()
            .map_or_else(|why| format!("data will take TCP: {why}"), |()| "it has RDMA".into()),
    );
    let peers = config.nodes.iter().filter(|(id, _)| **id != config.id).map(|(id, address)| {
        let connect = |_| {
            let began = Instant::now();
            TcpStream::connect_timeout(&address.0, CONNECT_TIMEOUT).map(|_| began.elapsed())
        };
        // The first may wait for ARP.
        match [0, 1]
            .into_iter()
            .try_fold(Duration::MAX, |best, turn| connect(turn).map(|time| time.min(best)))
        {
            Ok(time) if time < SLOW_ROUND_TRIP => Fine(format!("node {id} answers in {time:.1?}")),
            Ok(time) => Warning(format!(
                "node {id} answers in {time:.1?}; every change will wait that long"
            )),
            Err(error) => Warning(format!(
                "can't reach node {id} at {address} ({error}); start it, or open the firewall"
            )),
        }
    });
    [ports, transport].into_iter().chain(peers)
}

fn memlock() -> Finding {
    match rustix::process::getrlimit(Resource::Memlock).maximum {
        Some(bytes) if bytes < ENOUGH_LOCKED_BYTES => Warning(format!(
            "only {} can be locked, too little for RDMA or vfio; the systemd unit lifts that",
            size(bytes)
        )),
        _ => Fine("enough memory can be locked".into()),
    }
}

fn metadata(folder: &Path) -> Finding {
    let (shown, existing) =
        (folder.display(), folder.ancestors().find(|path| path.exists()).unwrap_or(folder));
    let (free, state) =
        (free_bytes(existing).unwrap_or(0), std::fs::read_dir(folder.join("state")));
    if state.is_ok_and(|mut groups| groups.next().is_some()) {
        return Fault(format!("{shown} holds a node's metadata; name another folder"));
    } else if rustix::fs::statfs(existing)
        .is_ok_and(|disk| u64::try_from(disk.f_type) == Ok(TMPFS_MAGIC))
    {
        return Fault(format!("{shown} is in RAM, which a reboot loses; name a folder on a drive"));
    } else if free < MIN_METADATA_BYTES {
        return Fault(format!(
            "{shown} has {} free; give it at least {}",
            size(free),
            size(MIN_METADATA_BYTES)
        ));
    }
    match sync_time(existing) {
        Ok(time) if time < SLOW_SYNC => {
            Fine(format!("{shown} has {} free, and fsync takes {time:.1?}", size(free)))
        }
        Ok(time) if time < HOPELESS_SYNC => Warning(format!(
            "fsync takes {time:.1?} under {shown}, and so will every change; use flash with power-loss protection"
        )),
        Ok(time) => Fault(format!(
            "fsync takes {time:.1?} under {shown}, too slow for Raft; use a flash drive"
        )),
        Err(error) => Fault(format!(
            "can't write in {} ({error}); run this as root, or name another folder",
            existing.display()
        )),
    }
}

/// The median, for appends of a page as a log makes them.
fn sync_time(folder: &Path) -> io::Result<Duration> {
    let path = folder.join(format!(".sluicefs-preflight-{}", std::process::id()));
    let file = std::fs::File::from(rustix::fs::open(
        &path,
        OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL,
        Mode::RUSR,
    )?);
    std::fs::remove_file(&path)?;
    let append = |page: usize| {
        let began = Instant::now();
        file.write_all_at(&[1; 4096], page as u64 * 4096)
            .and_then(|()| file.sync_data())
            .map(|()| began.elapsed())
    };
    let mut times = (0..SYNCS).map(append).collect::<io::Result<Vec<_>>>()?;
    times.sort_unstable();
    Ok(times[SYNCS / 2])
}
