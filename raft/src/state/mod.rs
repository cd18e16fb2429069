//! A replica's applied state, and the files that hold it.
//!
//! Commands change rows in memory. A checkpoint moves those changes into redb in one durable
//! transaction on the host's writing thread, while commands and reads go on here.

mod checkpoint;
pub(crate) mod table;
mod view;

use std::sync::Arc;

use raft::eraftpb::EntryType;
use redb::Database;

pub(crate) use self::checkpoint::Checkpoint;
use self::checkpoint::Schedule;
use self::table::{Header, Table};
pub(crate) use self::view::View;
use crate::members::Roster;
use crate::{Apply, Error, LogEntry, ReplicaConfig, Result};

/// The context of an entry that holds a command: its format version. A new leader's first entry
/// has none, which tells it from an empty command.
pub(crate) const COMMAND_CONTEXT: &[u8] = &[1];

/// Applying pauses when a slow checkpoint has let changes grow to this many `checkpoint_bytes`.
const MAX_RECENT_CHECKPOINTS: usize = 4;

/// Where one group's redb database lives, and how another replaces it.
pub trait StateFiles: Send {
    /// Opens the database, or returns `None` if none was ever installed.
    fn open(&mut self) -> Result<Option<Database>>;

    /// Creates an empty database beside it, in place of any staged earlier.
    fn stage(&mut self) -> Result<Database>;

    /// Makes the staged database the group's own, atomically and durably. Handles on both stay
    /// usable, and what is written to the old one is lost.
    fn install_staged(&mut self) -> Result<()>;

    /// Frees the staged database, if there is one.
    fn discard_staged(&mut self) -> Result<()>;
}

pub(crate) struct State {
    config: ReplicaConfig,
    view: View,
    /// Describes `view`.
    header: Header,
    database: Arc<Database>,
    /// The last entry that the file holds durably.
    checkpoint_index: u64,
    running: Option<Arc<Checkpoint>>,
    schedule: Schedule,
}

impl State {
    pub fn open(config: &ReplicaConfig, database: Database) -> Result<Self> {
        let (table, header) = Table::open(&database)?;
        let is_joining = header.members == Roster::default();
        if header.group != config.group.0 || !(header.members.is_valid() || is_joining) {
            return Err(Error::Corrupt(format!(
                "the state file of group {} belongs to another group",
                config.group
            )));
        }
        Ok(Self {
            config: config.clone(),
            view: View::new(table, header.digest),
            database: Arc::new(database),
            checkpoint_index: header.index,
            running: None,
            schedule: Schedule::new(config, config.rng(header.index)),
            header,
        })
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    pub fn checkpoint_index(&self) -> u64 {
        self.checkpoint_index
    }

    /// Applies the next entry, and returns the reply if it is a command.
    pub fn apply(&mut self, entry: &LogEntry, apply: Apply) -> Result<Option<Vec<u8>>> {
        assert_eq!(entry.index, self.header.index + 1, "entries are applied in order");
        let is_normal = entry.entry_type == EntryType::EntryNormal;
        let reply = match &*entry.context {
            COMMAND_CONTEXT if is_normal => Some(apply(&mut self.view, entry.index, &entry.data)?),
            [] if is_normal && entry.data.is_empty() => None,
            _ if let Some(roster) = Roster::of_entry(entry) => {
                self.header.members = roster;
                None
            }
            _ => {
                let (index, group) = (entry.index, self.config.group);
                return Err(Error::NewerFormat(format!("entry {index} of group {group}")));
            }
        };
        (self.header.index, self.header.term) = (entry.index, entry.term);
        self.header.digest = self.view.digest();
        self.schedule.count_entry(entry.data.len());
        Ok(reply)
    }

    /// Whether applying must wait for the running checkpoint.
    pub fn is_full(&self) -> bool {
        self.running.is_some()
            && self.view.recent_bytes() / MAX_RECENT_CHECKPOINTS >= self.config.checkpoint_bytes
    }

    pub fn tick(&mut self) {
        self.schedule.tick();
    }

    /// Begins a checkpoint if one is due. It must run after every log write so far.
    pub fn poll_checkpoint(&mut self) -> Option<Arc<Checkpoint>> {
        let is_due =
            self.running.is_none() && self.schedule.is_due(&self.config, self.view.recent_bytes());
        is_due.then(|| self.begin_checkpoint(self.header.index))
    }

    fn begin_checkpoint(&mut self, logged_index: u64) -> Arc<Checkpoint> {
        self.schedule.restart(&self.config);
        self.header.logged_index = logged_index;
        let database = Arc::clone(&self.database);
        let checkpoint = Checkpoint::new(database, self.view.freeze(), self.header.clone());
        Arc::clone(self.running.insert(Arc::new(checkpoint)))
    }

    /// Ends `checkpoint`, which the host has run, unless it has been ended or overtaken already.
    pub fn handle_checkpointed(&mut self, checkpoint: &Arc<Checkpoint>) -> Result<()> {
        match self.running.take_if(|running| Arc::ptr_eq(running, checkpoint)) {
            Some(checkpoint) => self.finish_checkpoint(&checkpoint),
            None => Ok(()),
        }
    }

    fn finish_checkpoint(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.run()?;
        let (table, header) = Table::open(&self.database)?;
        self.view.thaw(table);
        self.checkpoint_index = header.index;
        Ok(())
    }

    /// Makes everything applied durable, on this thread. The log is durable up to `logged_index`.
    pub fn checkpoint_now(&mut self, logged_index: u64) -> Result<()> {
        let logged_index = logged_index.min(self.header.index);
        if let Some(checkpoint) = self.running.take() {
            checkpoint.limit_logged_index(logged_index);
            self.finish_checkpoint(&checkpoint)?;
        }
        if self.checkpoint_index < self.header.index {
            let checkpoint = self.begin_checkpoint(logged_index);
            self.handle_checkpointed(&checkpoint)?;
        }
        Ok(())
    }
}
