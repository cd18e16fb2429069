//! Founding a group, and bringing its log and state file into agreement after a restart.

use std::sync::Arc;

use crate::log::Head;
use crate::log::window::{BATCH_BYTES, Window};
use crate::members::Roster;
use crate::state::State;
use crate::state::table::{Header, TableWriter};
use crate::{Error, Log, LogWrite, Members, ReplicaConfig, Result, StateFiles, frame};

/// What to do with empty storage.
pub(super) enum Start {
    Refuse,
    Found(Members),
    Join,
}

pub(super) fn recover(
    config: &ReplicaConfig,
    log: &Arc<dyn Log>,
    files: &mut dyn StateFiles,
    start: Start,
) -> Result<(Window, State)> {
    let group = config.group;
    files.discard_staged()?;
    let mut head: Head = match log.head()? {
        Some(head) => frame::unseal(&head, &format!("the log of group {group}"))?,
        None if files.open()?.is_some() => {
            return Err(Error::Corrupt(format!("group {group} has a state file but no log")));
        }
        None => begin_founding(config, &**log, start)?,
    };
    if (head.group, head.node) != (group.0, config.node.0) {
        return Err(Error::Invalid(format!(
            "this is node {}'s log of group {}, opened as node {}'s of group {group}; give each \
             node its own metadata folder",
            head.node, head.group, config.node
        )));
    }
    let database = match head.founders.take() {
        Some(members) => finish_founding(&head, members, &**log, files)?,
        None => files
            .open()?
            .ok_or_else(|| Error::Corrupt(format!("group {group} has a log but no state file")))?,
    };
    let state = State::open(config, database)?;
    let members = state.header().members.without(&config.written_off).conf_state();
    let mut window = Window::load(Arc::clone(log), head, members)?;
    reconcile(&mut window, state.header(), &**log)?;
    Ok((window, state))
}

/// A stopped replica's members, as of the last entry that it knows to be committed.
pub fn stored_members(
    config: &ReplicaConfig,
    log: Arc<dyn Log>,
    mut files: Box<dyn StateFiles>,
) -> Result<Members> {
    let (window, state) = recover(config, &log, &mut *files, Start::Refuse)?;
    let (mut members, mut next) = (state.header().members.clone(), state.header().index + 1);
    while next <= window.head().commit {
        for entry in window.read(next, window.head().commit + 1, BATCH_BYTES)? {
            members = Roster::of_entry(&entry).unwrap_or(members);
            next = entry.index + 1;
        }
    }
    Ok(members.without(&config.written_off).members())
}

/// The log comes first and names the founders, so a crash at any later step is finished by the
/// next open, and a state file with no log is always a loss.
fn begin_founding(config: &ReplicaConfig, log: &dyn Log, start: Start) -> Result<Head> {
    let (group, node) = (config.group, config.node);
    let roster = match start {
        Start::Refuse => return Err(Error::Empty),
        Start::Join => Roster::default(),
        Start::Found(founders) if Roster::new(&founders).is_valid_for(node) => {
            Roster::new(&founders)
        }
        Start::Found(founders) => {
            return Err(Error::Invalid(format!(
                "group {group} can't be founded by {founders:?}; name a voter, node {node}, no \
                 node twice and no node 0"
            )));
        }
    };
    let head = Head { group: group.0, node: node.0, founders: Some(roster), ..Head::default() };
    write_head(log, &head, None)?;
    Ok(head)
}

fn finish_founding(
    head: &Head,
    members: Roster,
    log: &dyn Log,
    files: &mut dyn StateFiles,
) -> Result<redb::Database> {
    let database = files.stage()?;
    let header = Header { group: head.group, members, ..Header::default() };
    TableWriter::begin(&database)?.commit(&header)?;
    files.install_staged()?;
    write_head(log, head, None)?;
    Ok(database)
}

fn reconcile(window: &mut Window, applied: &Header, log: &dyn Log) -> Result<()> {
    let Head { group, term, vote, commit, trimmed_index, last_index, .. } = *window.head();
    if applied.index < trimmed_index {
        return Err(Error::Corrupt(format!(
            "the state file of group {group} ends at entry {}, but its log starts after entry \
             {trimmed_index}",
            applied.index
        )));
    }
    if last_index < applied.logged_index.max(commit) {
        return Err(Error::Corrupt(format!(
            "the log of group {group} ends at entry {last_index}, but once reached entry {}",
            applied.logged_index.max(commit)
        )));
    }
    // No vote was ever sent in a term that the log never recorded.
    let (term, vote) = if applied.term > term { (applied.term, 0) } else { (term, vote) };
    window.set_hard_state(term, vote, commit.max(applied.index));
    if window.term_at(applied.index) == Some(applied.term) {
        // The sync also covers whatever a killed process wrote and never synced, which this
        // replica is about to count as durable.
        return write_head(log, window.head(), None);
    }
    if applied.index <= applied.logged_index.max(commit) {
        return Err(Error::Corrupt(format!(
            "the log and state file of group {group} disagree about entry {}",
            applied.index
        )));
    }
    // A snapshot, or a last checkpoint, reached the disk ahead of the log. Its entry is committed,
    // so whatever the log has in or after its place is not.
    window.reset(applied.index, applied.term);
    write_head(log, window.head(), Some(applied.index))
}

fn write_head(log: &dyn Log, head: &Head, trim_through: Option<u64>) -> Result<()> {
    let head = frame::seal(head);
    log.write(&LogWrite { number: 0, head, trim_through, entries: Vec::new(), checkpoint: None })
}
