//! The writes that the host has not yet finished, and the messages that wait for them.

use std::collections::VecDeque;
use std::sync::Arc;

use raft::eraftpb::{Message, MessageType};

use super::window::entry_bytes;
use super::{Head, LogEntry, LogWrite};
use crate::frame;
use crate::state::Checkpoint;

/// The most messages that wait for one write. Raft makes up for the loss of any more.
const MAX_HELD_MESSAGES: usize = 256;

const MAX_WRITES: usize = 1 << 14;

/// raft-rs keeps a small record of every `Ready` behind an unfinished write.
const MAX_READIES: u64 = 1 << 20;

/// What one write changes, besides the head.
#[derive(Default)]
pub(crate) struct Change {
    pub trim_through: Option<u64>,
    /// Whether the trim is a snapshot's, which replaces the whole log.
    pub resets: bool,
    pub entries: Vec<LogEntry>,
    pub checkpoint: Option<Arc<Checkpoint>>,
}

struct Pending {
    number: u64,
    /// The last `Ready` that is durable once this write is.
    ready: u64,
    term: u64,
    /// The write leaves the log as it was up to this index.
    untouched_through: u64,
    bytes: usize,
    checkpoint: Option<Arc<Checkpoint>>,
    held: Vec<Message>,
}

/// What finished writes have set free.
#[derive(Default)]
pub(crate) struct Released {
    pub messages: Vec<Message>,
    pub checkpoints: Vec<Arc<Checkpoint>>,
}

pub(crate) struct WriteQueue {
    pending: VecDeque<Pending>,
    bytes: usize,
    max_bytes: usize,
    issued: u64,
    persisted: u64,
    last_ready: u64,
    durable_ready: u64,
    durable_term: u64,
}

impl WriteQueue {
    pub fn new(durable_term: u64, max_bytes: usize) -> Self {
        Self {
            pending: VecDeque::new(),
            bytes: 0,
            max_bytes,
            issued: 0,
            persisted: 0,
            last_ready: 0,
            durable_ready: 0,
            durable_term,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Whether the disk is so far behind that the replica must take on no more.
    pub fn is_full(&self) -> bool {
        self.bytes > self.max_bytes
            || self.pending.len() > MAX_WRITES
            || self.last_ready - self.durable_ready > MAX_READIES
    }

    pub fn durable_term(&self) -> u64 {
        self.durable_term
    }

    pub fn durable_ready(&self) -> u64 {
        self.durable_ready
    }

    /// The index up to which no unfinished write changes the log. raft-rs's `persisted` is not
    /// that: it counts an entry that one queued write replaces and a later one puts back.
    pub fn untouched_through(&self) -> u64 {
        self.pending.iter().map(|write| write.untouched_through).min().unwrap_or(u64::MAX)
    }

    pub fn push(&mut self, head: &Head, change: Change) -> LogWrite {
        let Change { trim_through, resets, entries, checkpoint } = change;
        let before_entries = entries.first().map_or(u64::MAX, |entry| entry.index - 1);
        let bytes = entries.iter().map(entry_bytes).sum();
        self.bytes += bytes;
        self.issued += 1;
        self.pending.push_back(Pending {
            number: self.issued,
            ready: self.last_ready,
            term: head.term,
            untouched_through: if resets { 0 } else { before_entries },
            bytes,
            checkpoint: checkpoint.clone(),
            held: Vec::new(),
        });
        LogWrite { number: self.issued, head: frame::seal(head), trim_through, entries, checkpoint }
    }

    /// Notes that all of a `Ready` that needs writing has been pushed.
    pub fn cover_ready(&mut self, ready: u64) {
        self.last_ready = ready;
        match self.pending.back_mut() {
            Some(write) => write.ready = ready,
            None => self.durable_ready = ready,
        }
    }

    /// Keeps `message` until every write so far is durable, or returns it if they are.
    pub fn hold(&mut self, message: Message) -> Option<Message> {
        let Some(Pending { held, .. }) = self.pending.back_mut() else { return Some(message) };
        held.pop_if(|earlier| supersedes(&message, earlier));
        if held.len() < MAX_HELD_MESSAGES {
            held.push(message);
        }
        None
    }

    pub fn mark_persisted(&mut self, number: u64) {
        assert!(number <= self.issued, "write {number} was never handed out");
        self.persisted = self.persisted.max(number);
    }

    pub fn release(&mut self) -> Option<Released> {
        let mut released = None::<Released>;
        while let Some(write) = self.pending.pop_front_if(|write| write.number <= self.persisted) {
            self.bytes -= write.bytes;
            self.durable_ready = write.ready;
            self.durable_term = write.term;
            let released = released.get_or_insert_default();
            released.messages.extend(write.held);
            released.checkpoints.extend(write.checkpoint);
        }
        released
    }
}

fn supersedes(later: &Message, earlier: &Message) -> bool {
    let accepts = |m: &Message| m.msg_type == MessageType::MsgAppendResponse && !m.reject;
    accepts(later)
        && accepts(earlier)
        && (later.to, later.term) == (earlier.to, earlier.term)
        && later.index >= earlier.index
}
