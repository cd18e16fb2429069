//! What a folder is on, and what that storage does while the loader runs.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use sluicefs_client::{MountEntry, MountIdentity, channel};
use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::host_request::Kind;
use sluicefs_proto::message::{GetStatistics, GetTier, NodeStatus, Statistics, Traffic};

use super::{Activity, Error, MountActivity, Server, StorageKind, drives, on};

/// These have no block device of their own, and are local all the same.
const LOCAL_KINDS: [&str; 6] = ["tmpfs", "ramfs", "overlay", "btrfs", "zfs", "bcachefs"];
const SECTOR_BYTES: u64 = 512;

pub struct Storage {
    path: PathBuf,
    entry: Option<MountEntry>,
    /// Its folder in sysfs.
    device: Option<PathBuf>,
    /// The path, open, if it is in one of our mounts.
    ours: Option<File>,
}

pub struct Reading {
    written_bytes: Option<u64>,
    statistics: Option<Statistics>,
}

fn traffic(node: &NodeStatus) -> Traffic {
    node.loads.iter().filter_map(|load| load.traffic).fold(Traffic::default(), Traffic::and)
}

fn mean_get_seconds(traffic: Traffic) -> f64 {
    traffic.get_ns as f64 / 1e9 / traffic.gets.max(1) as f64
}

/// The sixth number of an NFS mount's `bytes:` line is what it has sent to its server.
fn nfs_written_bytes(mountstats: &str, point: &Path) -> Option<u64> {
    let heading = format!(" mounted on {} with fstype nfs", point.display());
    let lines = mountstats.lines().skip_while(|line| !line.contains(&heading)).skip(1);
    let bytes = lines
        .take_while(|line| !line.starts_with("device "))
        .find_map(|line| line.trim().strip_prefix("bytes:"))?;
    bytes.split_whitespace().nth(5)?.parse().ok()
}

impl Storage {
    pub fn of(path: &Path) -> Result<Self, Error> {
        let ours = Some(File::open(path).map_err(on(path))?)
            .filter(|file| MountIdentity::of(file.as_fd()).is_some());
        Ok(Self {
            path: path.into(),
            entry: MountEntry::of(path),
            device: drives::device_of(path),
            ours,
        })
    }

    pub fn kind(&self) -> StorageKind {
        let file_system = self.entry.as_ref().map(|entry| entry.kind.clone()).unwrap_or_default();
        StorageKind {
            is_local: self.device.is_some() || LOCAL_KINDS.contains(&&*file_system),
            file_system,
        }
    }

    fn ask(&self, kind: Kind) -> Option<sluicefs_proto::message::HostResponse> {
        channel::ask(self.ours.as_ref()?.as_fd(), kind).ok()
    }

    /// The folder itself, or its mount's caches.
    pub fn local_folders(&self) -> Vec<PathBuf> {
        let tier = self.ask(Kind::GetTier(GetTier::default())).and_then(|answer| answer.tier);
        let caches = tier
            .unwrap_or_default()
            .drives
            .into_iter()
            .map(|drive| OsString::from_vec(drive.path).into());
        caches.chain([self.path.clone()]).collect()
    }

    pub fn servers(&self) -> (Instant, Vec<NodeStatus>) {
        let nodes = self.ours.as_ref().and_then(|file| channel::loads(file.as_fd()).ok());
        (Instant::now(), nodes.unwrap_or_default())
    }

    pub fn look(&self) -> Reading {
        let statistics =
            self.ask(Kind::GetStatistics(GetStatistics {})).and_then(|answer| answer.statistics);
        let written_bytes = match (&self.device, &self.entry) {
            _ if self.ours.is_some() => {
                Some(self.servers().1.iter().map(|node| traffic(node).written_bytes).sum())
            }
            (Some(device), _) => {
                let fields = fs::read_to_string(device.join("stat")).unwrap_or_default();
                fields
                    .split_whitespace()
                    .nth(6)
                    .and_then(|sectors| sectors.parse::<u64>().ok())
                    .map(|it| it * SECTOR_BYTES)
            }
            (None, entry) => {
                let mountstats = fs::read_to_string("/proc/self/mountstats").unwrap_or_default();
                entry.as_ref().and_then(|entry| nfs_written_bytes(&mountstats, &entry.point))
            }
        };
        Reading { written_bytes, statistics }
    }

    pub fn since(&self, before: &Reading) -> Activity {
        let now = self.look();
        let written_bytes =
            now.written_bytes.zip(before.written_bytes).map(|(now, then)| now.saturating_sub(then));
        let Some((now, then)) = now.statistics.as_ref().zip(before.statistics.as_ref()) else {
            return Activity { written_bytes, mount: None };
        };
        let gain = |count: fn(&Statistics) -> u64| count(now).saturating_sub(count(then));
        let traffic = now.traffic.unwrap_or_default().since(then.traffic.unwrap_or_default());
        let mount = MountActivity {
            has_cache: now.has_tier,
            cache_bytes: gain(|it| it.local_bytes),
            cache_seconds: gain(|it| it.local_ns) as f64 / 1e9,
            node_bytes: traffic.read_bytes,
            gets: traffic.gets,
            get_seconds: traffic.get_ns as f64 / 1e9,
            query_seconds: gain(|it| it.query_ns) as f64 / 1e9,
        };
        // What is written back reaches the nodes only later.
        Activity {
            written_bytes: written_bytes.max(Some(gain(|it| it.written_bytes))),
            mount: Some(mount),
        }
    }

    /// Nodes report once a second, so each end of this is up to that much early.
    pub fn servers_since(&self, (began, before): (Instant, Vec<NodeStatus>)) -> Vec<Server> {
        let (ended, nodes) = self.servers();
        let seconds = (ended - began).as_secs_f64();
        let server = |now: &NodeStatus| {
            let then = before.iter().find(|then| then.record().id == now.record().id)?;
            let of_device = |load: &sluicefs_proto::message::DeviceLoad| {
                let earlier = then.loads.iter().find(|it| it.id == load.id)?.traffic?;
                Some((DeviceId(load.id), load.traffic?.since(earlier))).filter(|it| it.1.gets > 0)
            };
            let slowest =
                now.loads.iter().filter_map(of_device).max_by(|one, other| {
                    mean_get_seconds(one.1).total_cmp(&mean_get_seconds(other.1))
                });
            let gained = traffic(now).since(traffic(then));
            Some(Server {
                node: now.record().id,
                cores: now.vitals?.cpu_ns.saturating_sub(then.vitals?.cpu_ns) as f64
                    / 1e9
                    / seconds,
                read_bytes_per_second: gained.read_bytes as f64 / seconds,
                written_bytes_per_second: gained.written_bytes as f64 / seconds,
                gets: gained.gets,
                get_seconds: mean_get_seconds(gained),
                slowest_device: slowest.map(|(device, _)| device.to_string()),
            })
        };
        nodes.iter().filter_map(server).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_nfs_mounts_writes_are_read_from_its_own_part_of_the_table() {
        let table = "device a:/ mounted on /one with fstype nfs4 statvers=1.1\n\topts:\trw\n\
                     device b:/ mounted on /two with fstype nfs statvers=1.1\n\tbytes:\t1 2 3 4 5 6 7 8\n";
        assert_eq!(
            ["/one", "/two", "/"].map(|point| nfs_written_bytes(table, point.as_ref())),
            [None, Some(6), None]
        );
    }
}
