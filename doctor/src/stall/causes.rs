//! From measurements to causes. What another program does comes first, then what a trial has shown
//! to help, and last the limit of the storage itself.

use super::report::percent;
use super::{Cause, Epoch, Finding, MountActivity, PASS, Report, Server, Work};

/// Writes interfere if they are at least this share of what was read, and this much in a second.
const WRITE_SHARE: f64 = 0.25;
const LEAST_WRITE_RATE: f64 = 1e6;
/// Workers that spend this share of their time on cores, or in line for them, hardly wait for storage.
const CPU_SHARE: f64 = 0.7;
/// With the cores this busy, half of that share is enough: the storage's client is starved too.
const BUSY_CORES: f64 = 0.95;
/// Below this, a request costs more than its bytes do.
const SMALL_BYTES: f64 = 32_768.0;

/// The epochs that fell short, added up.
#[derive(Default)]
struct Stalls {
    seconds: f64,
    work: Work,
    written_bytes: f64,
    mount: Option<MountActivity>,
}

impl Stalls {
    fn and(mut self, epoch: &Epoch) -> Self {
        (self.seconds, self.work) = (self.seconds + epoch.seconds, self.work.and(epoch.work));
        self.written_bytes += epoch.storage.written_bytes.unwrap_or(0) as f64;
        if let Some(more) = &epoch.storage.mount {
            let sum = self.mount.get_or_insert_default();
            (sum.has_cache, sum.gets, sum.node_bytes) =
                (more.has_cache, sum.gets + more.gets, sum.node_bytes + more.node_bytes);
            sum.cache_seconds += more.cache_seconds;
            sum.get_seconds += more.get_seconds;
            sum.query_seconds += more.query_seconds;
        }
        self
    }

    fn read_rate(&self) -> f64 {
        self.work.bytes as f64 / self.seconds
    }
}

fn finding(
    cause: Cause,
    evidence: String,
    fixes: impl IntoIterator<Item = impl Into<String>>,
) -> Finding {
    Finding { cause, evidence, fixes: fixes.into_iter().map(Into::into).collect() }
}

fn rate(bytes_per_second: f64) -> String {
    format!("{:.1} MB/s", bytes_per_second / 1e6)
}

fn is_short_of_cpu(epoch: &Epoch) -> bool {
    let share = epoch.work.cpu_seconds / epoch.work.busy_seconds;
    share >= CPU_SHARE || epoch.cpu_busy >= BUSY_CORES && share >= CPU_SHARE / 2.0
}

pub fn find(report: &Report) -> Vec<Finding> {
    if report.ratio >= PASS {
        return Vec::new();
    }
    let stalled = || report.epochs.iter().filter(|epoch| epoch.ratio < PASS);
    let stalls = stalled().fold(Stalls::default(), Stalls::and);
    let waits_for_storage = !stalled().all(is_short_of_cpu);
    let mut found = Vec::from_iter(interference(&stalls).filter(|_| waits_for_storage));
    // A trial that a cache has served shows nothing of more workers.
    let was_fetched = |epoch: &Epoch| epoch.cache_hit_ratio().is_none_or(|hits| hits < 0.5);
    let trial =
        report.more_workers.as_ref().filter(|it| was_fetched(it) || !stalled().all(was_fetched));
    match trial {
        Some(trial) if trial.ratio >= PASS => {
            let evidence = format!(
                "a cold epoch with {} workers ran at {}",
                trial.workers,
                percent(trial.ratio)
            );
            found.push(finding(
                Cause::TooFewWorkers,
                evidence,
                [format!("give the loader up to {} workers", trial.workers)],
            ));
            found.extend(cold_cache(report));
        }
        _ if trial.map_or(!waits_for_storage, is_short_of_cpu) => {
            let epoch = trial.or(stalled().next()).expect("an epoch fell short");
            let share = percent(epoch.work.cpu_seconds / epoch.work.busy_seconds);
            let evidence = format!(
                "the workers spent {share} of their time on or in line for cores, which were {} busy",
                percent(epoch.cpu_busy)
            );
            let fixes = [
                "stop what else uses the cores, or give the job more of them",
                "decode less: resize ahead of time, or decode on the GPU",
            ];
            found.push(finding(Cause::Cpu, evidence, fixes));
        }
        _ => {
            let (cold, limit) = (cold_cache(report), storage_limit(report, &stalls));
            let can_stage = stalls.mount.as_ref().is_some_and(|mount| mount.has_cache);
            found.extend(
                if can_stage { [cold, Some(limit)] } else { [Some(limit), cold] }
                    .into_iter()
                    .flatten(),
            );
        }
    }
    found
}

fn interference(stalls: &Stalls) -> Option<Finding> {
    let write_rate = stalls.written_bytes / stalls.seconds;
    let evidence = format!(
        "{} was being written to the same storage, while the job read {}",
        rate(write_rate),
        rate(stalls.read_rate())
    );
    let ours =
        stalls.mount.as_ref().map(|_| "mount the writers with --write-back and a --drain-rate");
    let fixes = ours.into_iter().chain(["save checkpoints less often, or to other storage"]);
    let interferes = write_rate >= LEAST_WRITE_RATE.max(stalls.read_rate() * WRITE_SHARE);
    interferes.then(|| finding(Cause::CheckpointInterference, evidence, fixes))
}

fn cold_cache(report: &Report) -> Option<Finding> {
    let [first, later @ ..] = &report.epochs[..] else { return None };
    let slowest =
        later.iter().map(|epoch| epoch.ratio).reduce(f64::min).filter(|&ratio| ratio >= PASS)?;
    let evidence = format!(
        "the first epoch ran at {}, and the later ones at {} or more",
        percent(first.ratio),
        percent(slowest)
    );
    let fix = match &first.storage.mount {
        Some(MountActivity { has_cache: true, .. }) => "run `sluicefs stage` on it before the job",
        Some(_) => "mount with --cache-dir, and run `sluicefs stage` on it before the job",
        None => "read it once before the job, or copy it to a faster local drive",
    };
    Some(finding(Cause::ColdCache, evidence, [fix]))
}

fn storage_limit(report: &Report, stalls: &Stalls) -> Finding {
    let Work { opens, bytes, busy_seconds, open_seconds, .. } = stalls.work;
    let (speed, file_bytes) = (rate(stalls.read_rate()), bytes as f64 / opens.max(1) as f64);
    let shape = || {
        let evidence = format!(
            "it gave {:.0} files a second of {:.1} KiB each, which is only {speed}",
            opens as f64 / stalls.seconds,
            file_bytes / 1024.0
        );
        let ours = stalls
            .mount
            .as_ref()
            .map(|_| "copy the files anew through a mount, in one go, which packs them");
        finding(
            Cause::FileShape,
            evidence,
            ours.into_iter()
                .chain(["pack the samples into shards of 100 MB or more, such as WebDataset's"]),
        )
    };
    let Some(mount) = &stalls.mount else {
        let evidence = format!(
            "it gave {speed} in files of {:.0} KiB, and more workers did not feed the job",
            file_bytes / 1024.0
        );
        return match report.storage.is_local {
            _ if file_bytes < SMALL_BYTES || open_seconds > busy_seconds / 2.0 => shape(),
            true => finding(
                Cause::SlowDrive,
                evidence,
                [
                    "follow any advice on the drive",
                    "move the files to a faster drive, or stripe several",
                ],
            ),
            false => finding(
                Cause::Network,
                evidence,
                [
                    "copy the files to a local drive before the job",
                    "measure the link and the server, and give the slower more",
                ],
            ),
        };
    };
    if mount.cache_seconds > mount.get_seconds.max(mount.query_seconds) {
        let evidence = format!("most of the wait was for the cache's drives, which gave {speed}");
        return finding(
            Cause::SlowDrive,
            evidence,
            ["follow any advice on the drives", "give --cache-dir a faster drive, or several"],
        );
    }
    let get_seconds = mount.get_seconds / mount.gets.max(1) as f64;
    let device_time = |server: &Server| server.get_seconds * server.gets as f64;
    let served = report.servers.iter().map(|server| server.gets).sum::<u64>().max(1);
    let device_seconds = report.servers.iter().map(device_time).sum::<f64>() / served as f64;
    let times = format!(
        "a get took {:.1} ms, of which {:.1} on a node's drive",
        get_seconds * 1e3,
        device_seconds * 1e3
    );
    let stage = if mount.has_cache {
        "run `sluicefs stage` before the job"
    } else {
        "mount with --cache-dir, and run `sluicefs stage` before the job"
    };
    match report.servers.iter().max_by(|one, other| device_time(one).total_cmp(&device_time(other)))
    {
        _ if mount.query_seconds > mount.get_seconds
            || (mount.node_bytes as f64) < SMALL_BYTES * mount.gets as f64 =>
        {
            shape()
        }
        Some(Server { node, slowest_device: Some(device), .. })
            if device_seconds > get_seconds / 2.0 =>
        {
            let evidence =
                format!("{times}; most of that was node {node}'s, whose slowest is {device}");
            finding(
                Cause::SlowDrive,
                evidence,
                [stage, "run `sluicefs bench fabric --devices`, and drain the drive that it names"],
            )
        }
        _ => {
            let fixes = [
                stage,
                "run `sluicefs bench fabric`, and mend the link that it names",
                "give this host a faster link, or RDMA",
            ];
            finding(Cause::Network, format!("the mount gave {speed}; {times}"), fixes)
        }
    }
}
