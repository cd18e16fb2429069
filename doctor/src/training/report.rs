//! What is to be measured, and what was.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;

/// One kind of work that a training job gives its storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Load {
    /// A large file for each rank.
    Checkpoint,
    /// A dataset in a few large files.
    Shards,
    /// A dataset with a file for each sample.
    Loose,
    /// Empty files.
    Metadata,
}

/// What is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "String")]
pub enum Step {
    /// Write, sync and rename.
    CheckpointSave,
    /// Read all of it.
    CheckpointLoad,
    /// Read whole shards, in a shuffled order.
    ShardsStream,
    /// Read an eighth of their samples, at random.
    ShardsSample,
    /// Create, write and close, with no sync.
    LooseWrite,
    /// Open, read and close each, in a shuffled order.
    LooseFirstEpoch,
    /// The same, with whatever the first has cached.
    LooseSecondEpoch,
    /// Create and close.
    MetadataCreate,
    /// List each folder, with its files' sizes.
    MetadataWalk,
    /// Unlink each file.
    MetadataDelete,
}

/// What each host does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// In order.
    pub loads: Vec<Load>,
    /// Its threads.
    pub jobs: u32,
    /// Of its checkpoint, and of its shards together.
    pub bytes: u64,
    /// How many loose files it makes, and how many empty ones.
    pub files: u32,
    /// Of a loose file, and of a random read.
    pub sample_bytes: u64,
}

impl Plan {
    /// What one host writes. None of it is removed before the end.
    pub(super) fn written_bytes(&self) -> u64 {
        let of_load = |load: &Load| match load {
            Load::Checkpoint | Load::Shards => self.bytes,
            Load::Loose => self.sample_bytes.saturating_mul(self.files.into()),
            Load::Metadata => 0,
        };
        self.loads.iter().map(of_load).fold(0, u64::saturating_add)
    }
}

/// What one host, or one of its threads, did in a step.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tally {
    pub items: u64,
    pub bytes: u64,
    pub seconds: f64,
}

/// What all the hosts did in a step.
#[derive(Debug, Serialize)]
pub struct Row {
    /// Which.
    pub step: Step,
    /// Files, or samples.
    pub items: u64,
    /// Written or read.
    pub bytes: u64,
    /// The slowest host's.
    pub seconds: f64,
    /// Over that time.
    pub items_per_second: f64,
    /// Likewise.
    pub bytes_per_second: f64,
}

/// A whole run.
#[derive(Debug, Serialize)]
pub struct Report {
    /// Of its JSON.
    pub version: u32,
    /// How many took part.
    pub hosts: u32,
    /// What each did.
    pub plan: Plan,
    /// One for each step.
    pub rows: Vec<Row>,
}

impl Load {
    /// In the order that they run in.
    pub const ALL: [Self; 4] = [Self::Checkpoint, Self::Shards, Self::Loose, Self::Metadata];

    pub(super) fn steps(self) -> &'static [Step] {
        match self {
            Self::Checkpoint => &[Step::CheckpointSave, Step::CheckpointLoad],
            Self::Shards => &[Step::ShardsStream, Step::ShardsSample],
            Self::Loose => &[Step::LooseWrite, Step::LooseFirstEpoch, Step::LooseSecondEpoch],
            Self::Metadata => &[Step::MetadataCreate, Step::MetadataWalk, Step::MetadataDelete],
        }
    }
}

impl FromStr for Load {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_named = |load: &Self| format!("{load:?}").eq_ignore_ascii_case(text.trim());
        Self::ALL.into_iter().find(is_named).ok_or("give checkpoint, shards, loose or metadata")
    }
}

impl Step {
    /// Whether only its bytes matter, and not how many files they are in.
    pub fn is_streamed(self) -> bool {
        matches!(self, Self::CheckpointSave | Self::CheckpointLoad | Self::ShardsStream)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CheckpointSave => "checkpoint save",
            Self::CheckpointLoad => "checkpoint load",
            Self::ShardsStream => "shards stream",
            Self::ShardsSample => "shards sample",
            Self::LooseWrite => "loose write",
            Self::LooseFirstEpoch => "loose first epoch",
            Self::LooseSecondEpoch => "loose second epoch",
            Self::MetadataCreate => "metadata create",
            Self::MetadataWalk => "metadata walk",
            Self::MetadataDelete => "metadata delete",
        })
    }
}

impl From<Step> for String {
    fn from(step: Step) -> Self {
        step.to_string()
    }
}

impl Tally {
    pub fn one(bytes: u64) -> Self {
        Self { items: 1, bytes, seconds: 0.0 }
    }

    /// Of two that ran at the same time.
    pub fn beside(self, other: Self) -> Self {
        let (items, bytes) = (self.items + other.items, self.bytes + other.bytes);
        Self { items, bytes, seconds: self.seconds.max(other.seconds) }
    }
}

impl Row {
    pub(super) fn new(step: Step, hosts: &[Tally]) -> Self {
        let Tally { items, bytes, seconds } =
            hosts.iter().copied().fold(Tally::default(), Tally::beside);
        let [items_per_second, bytes_per_second] =
            [items, bytes].map(|count| count as f64 / seconds);
        Self { step, items, bytes, seconds, items_per_second, bytes_per_second }
    }
}
