//! Turns everything that inputs have made possible into outputs.

use raft::eraftpb::{EntryType, Message, MessageType};
use sluicefs_proto::id::NodeId;
use tracing::info;

use super::Replica;
use crate::log::queue::Change;
use crate::{Output, Result, wire};

/// One drive applies about this much, so that a backlog never keeps a member from its heartbeats.
const DRIVE_APPLY_BYTES: usize = 64 << 10;

impl Replica {
    pub(super) fn drive_all(&mut self, out: &mut Vec<Output>) -> Result<()> {
        self.note_leadership();
        self.discard_stale_incoming()?;
        self.finish_writes(out)?;
        self.submit_proposals();
        let mut room_bytes = DRIVE_APPLY_BYTES;
        // A pass leaves work only if it began a round of reads, or if raft-rs has more of the
        // committed entries to go through, so the log's length bounds the passes.
        loop {
            if self.can_begin_round() {
                self.begin_round();
            }
            if self.raft.has_ready() {
                self.handle_ready(out)?;
                continue;
            }
            // A change of members can send messages, and commit more.
            self.apply_committed(&mut room_bytes, out)?;
            self.answer_summons();
            if !self.raft.has_ready() {
                break;
            }
        }
        self.requests.report(self.applied_index(), out);
        self.checkpoint_and_trim(out);
        self.send_pieces(out);
        out.extend(self.piece_ack.take());
        Ok(())
    }

    /// Drops what belonged to a leadership that has ended. It must run before anything is done as
    /// leader.
    pub(super) fn note_leadership(&mut self) {
        let seen = (self.term(), self.leader());
        if self.noted == seen {
            return;
        }
        if seen.1.is_some() || self.noted.1.is_some() {
            let (group, node, leader) = (self.config.group, self.config.node, seen.1);
            let leader = leader.map(|leader| leader.0);
            info!(%group, %node, term = seen.0, leader, "the leader has changed");
        }
        self.noted = seen;
        self.requests.lead_in(self.is_leader().then_some(seen.0));
        self.laggards.clear();
        self.raft.raft.read_states.clear();
    }

    fn finish_writes(&mut self, out: &mut Vec<Output>) -> Result<()> {
        let Some(released) = self.writes.release() else { return Ok(()) };
        self.raft.on_persist_ready(self.writes.durable_ready());
        self.raft.mut_store().evict(self.writes.untouched_through());
        out.extend(released.messages.into_iter().map(|held| wire::send_step(&self.config, held)));
        released.checkpoints.iter().try_for_each(|done| self.state.handle_checkpointed(done))
    }

    fn submit_proposals(&mut self) {
        let entries = self.requests.take_entries(self.raft.raft.raft_log.last_index() + 1);
        if !entries.is_empty() {
            let message = Message {
                msg_type: MessageType::MsgPropose,
                from: self.config.node.0,
                entries: entries.into(),
                ..Message::default()
            };
            self.raft.step(message).expect("a leader takes every proposal");
        }
    }

    /// raft-rs drops a read that comes before a new leader's first commit, so reads wait here.
    fn can_begin_round(&self) -> bool {
        self.requests.wants_round() && self.raft.raft.commit_to_current_term()
    }

    /// A learner's word confirms no read, and a large cluster has hundreds, so only voters are asked.
    /// A tick's heartbeats still go to all.
    fn begin_round(&mut self) {
        let earlier = self.raft.raft.msgs.len();
        self.raft.read_index(self.requests.begin_round());
        let raft = &mut self.raft.raft;
        let mut asked = raft.msgs.split_off(earlier);
        asked.retain(|message| raft.prs().conf().voters().contains(message.to));
        raft.msgs.append(&mut asked);
    }

    fn handle_ready(&mut self, out: &mut Vec<Output>) -> Result<()> {
        let mut ready = self.raft.ready();
        self.raft.store().check()?;
        for read in ready.take_read_states() {
            self.requests.confirm_round(&read.request_ctx, read.index);
        }

        let hard = self.raft.raft.hard_state();
        let window = self.raft.mut_store();
        let mut change = Change { entries: ready.take_entries(), ..Change::default() };
        if !ready.snapshot().is_empty() {
            let metadata = ready.snapshot().get_metadata();
            window.reset(metadata.index, metadata.term);
            (change.trim_through, change.resets) = (Some(metadata.index), true);
        }
        window.append(&change.entries);
        window.set_hard_state(hard.term, hard.vote, hard.commit);
        if ready.must_sync() {
            out.push(Output::Persist(self.writes.push(window.head(), change)));
        }
        self.writes.cover_ready(ready.number());

        let mut messages = ready.take_messages();
        messages.append(&mut ready.take_persisted_messages());
        self.raft.advance_append_async(ready);
        if self.writes.is_empty() {
            self.raft.on_persist_ready(self.writes.durable_ready());
        }
        messages.into_iter().try_for_each(|message| self.route(message, out))
    }

    fn route(&mut self, message: Message, out: &mut Vec<Output>) -> Result<()> {
        let may_skip_writes = match message.msg_type {
            MessageType::MsgSnapshot if self.is_leader() && message.term == self.term() => {
                return self.begin_transfer(NodeId(message.to));
            }
            MessageType::MsgSnapshot => return Ok(()),
            // These vouch for the sender's term alone, never for what is on its disk.
            MessageType::MsgAppend
            | MessageType::MsgHeartbeat
            | MessageType::MsgHeartbeatResponse => message.term <= self.writes.durable_term(),
            _ => false,
        };
        let message = if may_skip_writes { Some(message) } else { self.writes.hold(message) };
        out.extend(message.map(|message| wire::send_step(&self.config, message)));
        Ok(())
    }

    /// raft-rs hands out an entry only once this node's disk has it too. A quorum's disks are
    /// enough, so entries are taken from the log instead, and a slow local disk delays nobody.
    fn apply_committed(&mut self, room_bytes: &mut usize, out: &mut Vec<Output>) -> Result<()> {
        let committed = self.raft.raft.raft_log.committed;
        while *room_bytes > 0 && self.applied_index() < committed && !self.state.is_full() {
            let from = self.applied_index() + 1;
            for entry in self.raft.store().read(from, committed + 1, *room_bytes)? {
                *room_bytes = room_bytes.saturating_sub(entry.data.len());
                if let Some(reply) = self.state.apply(&entry, self.apply)?
                    && let Some(token) = self.requests.take_applied(entry.index)
                {
                    out.push(Output::Applied { token, reply });
                }
                if entry.entry_type == EntryType::EntryConfChange {
                    self.adopt_members();
                }
                self.begin_checkpoint_if_due(out);
                if self.state.is_full() {
                    break;
                }
            }
        }
        let log = &self.raft.raft.raft_log;
        let settled = self.applied_index().min(log.persisted);
        if settled > log.applied {
            self.raft.advance_apply_to(settled);
        }
        Ok(())
    }

    fn begin_checkpoint_if_due(&mut self, out: &mut Vec<Output>) {
        if let Some(checkpoint) = self.state.poll_checkpoint() {
            let change = Change { checkpoint: Some(checkpoint), ..Change::default() };
            out.push(Output::Persist(self.writes.push(self.raft.store().head(), change)));
        }
    }

    fn checkpoint_and_trim(&mut self, out: &mut Vec<Output>) {
        self.begin_checkpoint_if_due(out);
        let (entries, bytes) = (self.config.retained_entries, self.config.retained_bytes);
        let index = self
            .raft
            .store()
            .trim_point(self.state.checkpoint_index(), entries, bytes)
            .min(self.raft.raft.raft_log.applied)
            .min(self.transfer_trim_limit());
        let window = self.raft.mut_store();
        if index > window.head().trimmed_index {
            window.trim_through(index);
            let change = Change { trim_through: Some(index), ..Change::default() };
            out.push(Output::Persist(self.writes.push(window.head(), change)));
        }
    }
}
