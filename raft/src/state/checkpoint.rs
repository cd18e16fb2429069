//! Checkpoints: when one is due, and writing one on whichever thread gets to it first.

use std::sync::{Arc, Mutex};

use redb::Database;

use super::table::{Header, TableWriter};
use super::view::Changes;
use crate::{Error, ReplicaConfig, Result};

/// Frozen changes on their way into the state file.
pub(crate) struct Checkpoint(Mutex<Progress>);

enum Progress {
    Waiting { database: Arc<Database>, changes: Arc<Changes>, header: Header },
    Finished(Result<()>),
}

impl Checkpoint {
    pub(super) fn new(database: Arc<Database>, changes: Arc<Changes>, header: Header) -> Self {
        Self(Mutex::new(Progress::Waiting { database, changes, header }))
    }

    /// Prepares it to run ahead of the log writes that it was queued behind.
    pub(super) fn limit_logged_index(&self, logged_index: u64) {
        if let Ok(Progress::Waiting { header, .. }) = self.0.lock().as_deref_mut() {
            header.logged_index = header.logged_index.min(logged_index);
        }
    }

    /// Returns once the changes are durable. Only the first call writes them.
    pub fn run(&self) -> Result<()> {
        let interrupted = |_| Error::Io("a checkpoint was interrupted by a panic".to_owned());
        let mut progress = self.0.lock().map_err(interrupted)?;
        let result = match &*progress {
            Progress::Waiting { database, changes, header } => write(database, changes, header),
            Progress::Finished(result) => result.clone(),
        };
        *progress = Progress::Finished(result.clone());
        result
    }
}

fn write(database: &Database, changes: &Changes, header: &Header) -> Result<()> {
    let mut writer = TableWriter::begin(database)?;
    writer.write(changes.iter().map(|(key, change)| (&**key, change.row())))?;
    writer.commit(header)
}

/// Counts what has been applied since the last checkpoint began.
pub(super) struct Schedule {
    entries: u64,
    command_bytes: usize,
    ticks: usize,
    /// Thresholds are drawn from the upper half of their settings. Members then checkpoint at
    /// different times, and a quorum goes on committing while one of them does.
    due_entries: u64,
    due_bytes: usize,
    rng: fastrand::Rng,
}

impl Schedule {
    pub fn new(config: &ReplicaConfig, mut rng: fastrand::Rng) -> Self {
        let (entries, bytes) = (config.checkpoint_entries, config.checkpoint_bytes);
        Self {
            entries: 0,
            command_bytes: 0,
            ticks: 0,
            due_entries: rng.u64(entries.div_ceil(2)..=entries),
            due_bytes: rng.usize(bytes.div_ceil(2)..=bytes),
            rng,
        }
    }

    pub fn restart(&mut self, config: &ReplicaConfig) {
        *self = Self::new(config, self.rng.fork());
    }

    pub fn count_entry(&mut self, command_bytes: usize) {
        self.entries += 1;
        self.command_bytes += command_bytes;
    }

    pub fn tick(&mut self) {
        self.ticks += usize::from(self.entries > 0);
    }

    pub fn is_due(&self, config: &ReplicaConfig, row_bytes: usize) -> bool {
        self.entries > 0
            && (self.entries >= self.due_entries
                || self.command_bytes.max(row_bytes) >= self.due_bytes
                || self.ticks >= config.checkpoint_ticks)
    }
}
