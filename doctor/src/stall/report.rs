//! What an examination has found. These records are `doctor --json`, and a saved baseline.

use serde::{Deserialize, Serialize};

pub(super) const VERSION: u32 = 1;
/// A figure that has fallen by more than this share of a baseline's has regressed.
const REGRESSION: f64 = 0.1;

/// The training job that is imitated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// How long the trainer takes over a batch.
    pub step_seconds: f64,
    /// The samples in a batch.
    pub batch: u32,
    /// Each makes whole batches.
    pub workers: u32,
    /// The time on a core that a worker spends on a sample.
    pub decode_seconds: f64,
    /// A small file is one sample. A large one is read in samples of this size.
    pub sample_bytes: u64,
    /// An epoch has no more.
    pub steps: u32,
}

/// The sizes of the files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// Those that are not empty.
    pub files: u64,
    /// Their sum.
    pub bytes: u64,
    /// Their median.
    pub median_bytes: u64,
    /// Entry N counts the files from 4^N KiB to four times that. The first and the last have all beyond.
    pub sizes: Vec<u64>,
    /// False if there were too many to list.
    pub is_whole: bool,
    /// The files and folders that could not be looked at.
    pub skipped: u64,
}

/// One pass of the loader.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Epoch {
    /// The kernel's copies of the files were dropped first.
    pub is_cold: bool,
    /// How many it had.
    pub workers: u32,
    /// Its speed as a share of the synthetic one.
    pub ratio: f64,
    /// From the workers' start to the end of the last step.
    pub seconds: f64,
    /// How long the trainer waited for each batch.
    pub waits_seconds: Vec<f64>,
    /// What the workers did, added up.
    pub work: Work,
    /// The share of this process's cores that was busy, with anything.
    pub cpu_busy: f64,
    /// What the storage did meanwhile, for anyone.
    pub storage: Activity,
}

/// What workers have done.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Work {
    /// How often they opened a file.
    pub opens: u64,
    /// What they read.
    pub bytes: u64,
    /// Their time, apart from waiting for the trainer.
    pub busy_seconds: f64,
    /// The part of it in opening and closing files.
    pub open_seconds: f64,
    /// The part of it on a core, or in line for one.
    pub cpu_seconds: f64,
}

/// What a folder's storage has done.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    /// Written to it: on SluiceFS by any host, and otherwise by this one. Null where that can't be seen.
    pub written_bytes: Option<u64>,
    /// Null unless it is a SluiceFS mount.
    pub mount: Option<MountActivity>,
}

/// What a SluiceFS mount has done.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MountActivity {
    /// Whether it has one.
    pub has_cache: bool,
    /// Read from that.
    pub cache_bytes: u64,
    /// The time that those reads took, added up.
    pub cache_seconds: f64,
    /// Read from the nodes.
    pub node_bytes: u64,
    /// In so many gets.
    pub gets: u64,
    /// The time that those took, added up.
    pub get_seconds: f64,
    /// The same for questions about names and maps.
    pub query_seconds: f64,
}

/// What a node did during the real epochs, for all its clients.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Server {
    /// Its id.
    pub node: u64,
    /// How many it kept busy.
    pub cores: f64,
    /// What its devices gave.
    pub read_bytes_per_second: f64,
    /// What they took.
    pub written_bytes_per_second: f64,
    /// How many gets they served.
    pub gets: u64,
    /// The mean time that a device took over one.
    pub get_seconds: f64,
    /// The device with the longest such mean, if any served one.
    pub slowest_device: Option<String>,
}

/// A local drive under the files, or under their cache.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Drive {
    /// Where it is mounted.
    pub mount_point: String,
    /// The kernel's name for it.
    pub device: String,
    /// Its type.
    pub file_system: String,
    /// Its mount options.
    pub options: Vec<String>,
    /// Its I/O scheduler.
    pub scheduler: String,
    /// How far the kernel reads ahead on it.
    pub read_ahead_kib: u64,
    /// What could be set better.
    pub advice: Vec<String>,
}

/// What kind of file system a folder is on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StorageKind {
    /// As `/proc/mounts` has it.
    pub file_system: String,
    /// Whether it is on this host's own drives or memory.
    pub is_local: bool,
}

/// Why a trainer waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each has its name, and its finding has the rest")]
pub enum Cause {
    CheckpointInterference,
    TooFewWorkers,
    Cpu,
    ColdCache,
    FileShape,
    SlowDrive,
    Network,
}

/// A cause that the measurements bear out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    /// Which.
    pub cause: Cause,
    /// What shows it.
    pub evidence: String,
    /// What to do, cheapest first.
    pub fixes: Vec<String>,
}

/// One host's result, among a fleet's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    /// Its name.
    pub host: String,
    /// As in its report.
    pub ratio: f64,
    /// Over the three epochs.
    pub bytes_per_second: f64,
    /// As in its report.
    pub cause: Option<Cause>,
}

/// A figure beside a baseline's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    /// What it is. More is better.
    pub what: String,
    /// The baseline's.
    pub before: f64,
    /// This run's.
    pub now: f64,
    /// It has fallen by over a tenth.
    pub has_regressed: bool,
}

/// A run beside an earlier one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparison {
    /// Whether both imitated one job, on as many hosts.
    pub is_alike: bool,
    /// The figures.
    pub changes: Vec<Change>,
}

/// The whole of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Of this form.
    pub version: u32,
    /// Where it ran.
    pub host: String,
    /// What it read.
    pub path: String,
    /// What that is on.
    pub storage: StorageKind,
    /// What it imitated.
    pub job: Job,
    /// What it found there.
    pub survey: Survey,
    /// The speed with no reading and no decoding.
    pub synthetic_steps_per_second: f64,
    /// With the real files.
    pub epochs: Vec<Epoch>,
    /// A further, cold one, if it did not pass.
    pub more_workers: Option<Epoch>,
    /// The speed of the three as a share of the synthetic one.
    pub ratio: f64,
    /// Whether that is at least [`PASS`](super::PASS), on every host.
    pub passed: bool,
    /// The first finding's.
    pub cause: Option<Cause>,
    /// Why this host fell short, the likeliest first.
    pub findings: Vec<Finding>,
    /// Empty unless it read a SluiceFS mount.
    pub servers: Vec<Server>,
    /// Those that it read from.
    pub drives: Vec<Drive>,
    /// Every host, if it ran on several.
    pub fleet: Vec<Summary>,
    /// With a baseline, if one was given.
    pub comparison: Option<Comparison>,
}

pub(super) fn steps_per_second(epochs: &[Epoch]) -> f64 {
    epochs.iter().map(|it| it.waits_seconds.len() as f64).sum::<f64>()
        / epochs.iter().map(|it| it.seconds).sum::<f64>()
}

/// Rounded down, so that a share just short of the mark does not seem to reach it.
pub(super) fn percent(share: f64) -> String {
    format!("{}%", (share * 100.0).floor())
}

impl Cause {
    /// As people say it.
    pub fn name(self) -> &'static str {
        match self {
            Self::CheckpointInterference => "checkpoint interference",
            Self::TooFewWorkers => "too few workers",
            Self::Cpu => "CPU",
            Self::ColdCache => "a cold cache",
            Self::FileShape => "file shape",
            Self::SlowDrive => "a slow drive",
            Self::Network => "the network",
        }
    }
}

impl Survey {
    /// Each class of sizes, by name, with its count.
    pub fn classes(&self) -> impl Iterator<Item = (String, u64)> {
        let bound = |class: usize| {
            bytesize::ByteSize(1024 << (2 * class)).display().iec().to_string().replace(".0", "")
        };
        let name = move |class| {
            if class + 1 < self.sizes.len() {
                format!("< {}", bound(class + 1))
            } else {
                format!("≥ {}", bound(class))
            }
        };
        self.sizes.iter().enumerate().map(move |(class, &count)| (name(class), count))
    }
}

impl Epoch {
    /// What its workers read in a second.
    pub fn bytes_per_second(&self) -> f64 {
        self.work.bytes as f64 / self.seconds
    }

    /// The mean time for which the trainer waited for a batch.
    pub fn mean_wait_seconds(&self) -> f64 {
        self.waits_seconds.iter().sum::<f64>() / self.waits_seconds.len().max(1) as f64
    }

    /// The share of the bytes that a mount's cache gave.
    pub fn cache_hit_ratio(&self) -> Option<f64> {
        let mount = self
            .storage
            .mount
            .as_ref()
            .filter(|it| it.has_cache && it.cache_bytes + it.node_bytes > 0)?;
        Some(mount.cache_bytes as f64 / (mount.cache_bytes + mount.node_bytes) as f64)
    }
}

impl Report {
    /// `None` unless the text is a report that this version can read.
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok().filter(|report: &Self| report.version == VERSION)
    }

    /// The three epochs and any further one, each with a name.
    pub fn named_epochs(&self) -> impl Iterator<Item = (String, &Epoch)> {
        let name = |(epoch, number): (&Epoch, u32)| {
            format!("epoch {number}{}", if epoch.is_cold { ", cold" } else { "" })
        };
        let more = self
            .more_workers
            .iter()
            .map(|epoch| (format!("{} workers, cold", epoch.workers), epoch));
        self.epochs.iter().zip(1..).map(name).zip(&self.epochs).chain(more)
    }

    /// The verdict, on a line.
    pub fn headline(&self) -> String {
        let slowest = self.fleet.iter().min_by(|one, other| one.ratio.total_cmp(&other.ratio));
        let (ratio, cause) = slowest.map_or((self.ratio, self.cause), |it| (it.ratio, it.cause));
        let percent = percent(ratio);
        let whose = slowest.map_or("the job".into(), |it| {
            format!("the slowest of {} hosts, {},", self.fleet.len(), it.host)
        });
        let verdict = if self.passed { "PASS" } else { "FAIL" };
        let why = cause.map_or(String::new(), |cause| format!("; the cause is {}", cause.name()));
        format!("{verdict}: {whose} runs at {percent} of its speed on synthetic data{why}")
    }

    pub(super) fn summary(&self) -> Summary {
        let bytes: u64 = self.epochs.iter().map(|epoch| epoch.work.bytes).sum();
        let bytes_per_second =
            bytes as f64 / self.epochs.iter().map(|epoch| epoch.seconds).sum::<f64>();
        Summary { host: self.host.clone(), ratio: self.ratio, bytes_per_second, cause: self.cause }
    }

    fn figures(&self) -> Vec<(String, f64)> {
        let of_epochs = self
            .epochs
            .iter()
            .zip(1..)
            .map(|(it, number)| (format!("epoch {number}, MB/s"), it.bytes_per_second() / 1e6));
        [("% of synthetic".into(), self.ratio * 100.0)].into_iter().chain(of_epochs).collect()
    }

    /// Sets its comparison.
    pub fn compare_with(&mut self, baseline: &Self) {
        let change = |((what, now), (_, before)): ((String, f64), (String, f64))| Change {
            what,
            before,
            now,
            has_regressed: now < before * (1.0 - REGRESSION),
        };
        let changes = self.figures().into_iter().zip(baseline.figures()).map(change).collect();
        let is_alike = self.job == baseline.job && self.fleet.len() == baseline.fleet.len();
        self.comparison = Some(Comparison { is_alike, changes });
    }
}
