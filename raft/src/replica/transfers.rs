//! How snapshot transfers start, move and end, and what raft-rs is told of them.

use raft::eraftpb::{Message, MessageType};
use raft::{ProgressState, SnapshotStatus};
use sluicefs_proto::id::NodeId;
use tracing::{info, warn};

use super::Replica;
use crate::snapshot::{Incoming, Outgoing};
use crate::state::State;
use crate::state::table::Header;
use crate::wire::{self, Body, Piece, PieceAck};
use crate::{Output, Result};

/// A follower for which the log is kept: first while it gets a snapshot, then while it gets the
/// entries made meanwhile. Trimming those would send it straight back for another snapshot.
pub(super) struct Laggard {
    /// `None` once it has the snapshot.
    outgoing: Option<Outgoing>,
    /// The log must go on from this entry.
    index: u64,
    idle_ticks: usize,
    send_due: bool,
}

impl Replica {
    pub(super) fn begin_transfer(&mut self, to: NodeId) -> Result<()> {
        // A late rejection can make raft-rs look for entries that the follower is known to have.
        let matched = self.raft.raft.prs().get(to.0).map_or(u64::MAX, |progress| progress.matched);
        if matched >= self.raft.store().head().trimmed_index {
            self.raft.report_snapshot(to.0, SnapshotStatus::Failure);
            return Ok(());
        }
        self.last_transfer += 1;
        let piece_bytes = self.config.snapshot_piece_bytes;
        let outgoing = Some(Outgoing::begin(self.last_transfer, &self.state, piece_bytes)?);
        let index = self.applied_index();
        info!(group = %self.config.group, %to, index, "sending a snapshot");
        self.laggards.insert(to, Laggard { outgoing, index, idle_ticks: 0, send_due: true });
        Ok(())
    }

    pub(super) fn send_pieces(&mut self, out: &mut Vec<Output>) {
        for (to, laggard) in &mut self.laggards {
            if let Some(outgoing) = &laggard.outgoing
                && std::mem::take(&mut laggard.send_due)
            {
                let piece = Body::Piece(outgoing.piece().clone());
                out.push(wire::send(&self.config, *to, self.raft.raft.term, piece));
            }
        }
    }

    /// The last entry that transfers allow the log to drop.
    pub(super) fn transfer_trim_limit(&self) -> u64 {
        self.laggards.values().map(|laggard| laggard.index).min().unwrap_or(u64::MAX)
    }

    pub(super) fn tick_transfers(&mut self) {
        let Self { config, raft, laggards, state, .. } = self;
        let group = config.group;
        laggards.retain(|to, laggard| {
            let Some(progress) = raft.raft.prs().get(to.0) else { return false };
            if progress.state != ProgressState::Snapshot && laggard.outgoing.take().is_some() {
                info!(%group, %to, index = progress.matched, "a snapshot transfer has ended");
            }
            laggard.idle_ticks += 1;
            if progress.matched > laggard.index {
                (laggard.index, laggard.idle_ticks) = (progress.matched, 0);
            }
            laggard.send_due |= laggard.idle_ticks.is_multiple_of(config.snapshot_retry_ticks);
            let has_timed_out = laggard.idle_ticks >= config.snapshot_timeout_ticks;
            if laggard.outgoing.is_none() {
                return !has_timed_out && progress.matched < state.checkpoint_index();
            }
            if has_timed_out {
                info!(%group, %to, "a snapshot transfer has stalled and is given up");
                raft.report_snapshot(to.0, SnapshotStatus::Failure);
            }
            !has_timed_out
        });
        if let Some(incoming) = &mut self.incoming {
            incoming.idle_ticks += 1;
        }
    }

    pub(super) fn handle_piece_ack(&mut self, from: NodeId, ack: &PieceAck) -> Result<()> {
        let Some(laggard) = self.laggards.get_mut(&from) else { return Ok(()) };
        let Some(outgoing) = &mut laggard.outgoing else { return Ok(()) };
        let Piece { transfer, sequence, is_last, .. } = *outgoing.piece();
        if ack.transfer != transfer {
            return Ok(());
        }
        if ack.next == 0 {
            info!(group = %self.config.group, to = %from, "a follower has lost its snapshot");
            self.laggards.remove(&from);
            self.raft.report_snapshot(from.0, SnapshotStatus::Failure);
        } else if ack.next == sequence + 1 && !is_last {
            outgoing.advance()?;
            (laggard.idle_ticks, laggard.send_due) = (0, true);
        }
        Ok(())
    }

    /// Takes a piece from the current leader. The last is acknowledged through Raft, as an append
    /// is, once the log has been reset.
    pub(super) fn handle_piece(&mut self, from: NodeId, piece: &Piece) -> Result<()> {
        let Header { index, term, .. } = piece.header;
        let log = &self.raft.raft.raft_log;
        if index < log.committed || log.match_term(index, term) {
            // The rows are not needed, and raft-rs answers with how far the log reaches.
            self.step_snapshot(from, &piece.header);
            return Ok(());
        }
        let id = (self.term(), piece.transfer);
        if index == log.committed || self.incoming.as_ref().is_some_and(|old| old.id > id) {
            return Ok(());
        }
        if self.incoming.as_ref().is_some_and(|old| old.id < id) {
            self.discard_incoming()?;
        }
        if self.incoming.is_none() && piece.sequence == 0 {
            info!(group = %self.config.group, %from, index, "receiving a snapshot");
            self.incoming = Some(Incoming::begin(id, &piece.header, &mut *self.files)?);
        }
        if let Some(incoming) = &mut self.incoming
            && incoming.next_sequence == piece.sequence
        {
            if !incoming.write(piece)? {
                warn!(group = %self.config.group, %from, "a snapshot fails its checks");
                self.discard_incoming()?;
            } else if piece.is_last {
                return self.install_incoming(from);
            }
        }
        let next = self.incoming.as_ref().map_or(0, |incoming| incoming.next_sequence);
        let ack = PieceAck { transfer: piece.transfer, next };
        self.piece_ack = Some(wire::send(&self.config, from, id.0, Body::PieceAck(ack)));
        Ok(())
    }

    /// The file goes in before the log is reset. A crash in between leaves a state that is ahead
    /// of the log, and the next open finishes the reset.
    fn install_incoming(&mut self, from: NodeId) -> Result<()> {
        let database = self.incoming.take().expect("its last piece was written").finish()?;
        self.files.install_staged()?;
        self.state = State::open(&self.config, database)?;
        let header = self.state.header().clone();
        self.step_snapshot(from, &header);
        let restored = self.raft.snap().map(|snapshot| snapshot.get_metadata().index);
        assert_eq!(restored, Some(header.index), "raft-rs takes a snapshot that is past its log");
        info!(group = %self.config.group, %from, index = header.index, "installed a snapshot");
        Ok(())
    }

    fn step_snapshot(&mut self, from: NodeId, header: &Header) {
        let mut message = Message {
            msg_type: MessageType::MsgSnapshot,
            from: from.0,
            to: self.config.node.0,
            term: self.term(),
            ..Message::default()
        };
        let metadata = message.mut_snapshot().mut_metadata();
        (metadata.index, metadata.term) = (header.index, header.term);
        metadata.set_conf_state(header.members.without(&self.config.written_off).conf_state());
        self.raft.step(message).expect("a follower takes its leader's snapshot message");
    }

    /// Frees a staged file whose sender has gone quiet or been deposed.
    pub(super) fn discard_stale_incoming(&mut self) -> Result<()> {
        let is_stale = self.incoming.as_ref().is_some_and(|incoming| {
            incoming.id.0 != self.term()
                || incoming.idle_ticks >= self.config.snapshot_timeout_ticks
        });
        if is_stale { self.discard_incoming() } else { Ok(()) }
    }

    fn discard_incoming(&mut self) -> Result<()> {
        info!(group = %self.config.group, "discarding an unfinished snapshot");
        self.incoming = None;
        self.files.discard_staged()
    }
}
