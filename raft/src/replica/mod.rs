//! One member of one group, and its inputs.

mod drive;
mod election;
mod membership;
mod recovery;
mod requests;
mod transfers;

use std::collections::BTreeMap;
use std::sync::Arc;

use raft::eraftpb::{Message, MessageType};
use raft::{INVALID_ID, RawNode, StateRole};
use sluicefs_proto::id::NodeId;
use tracing::{debug, warn};

use self::election::ElectionTimer;
use self::recovery::Start;
pub use self::recovery::stored_members;
use self::requests::Requests;
use self::transfers::Laggard;
use crate::log::queue::WriteQueue;
use crate::log::window::{BATCH_BYTES, Window};
use crate::snapshot::Incoming;
use crate::state::State;
use crate::wire::{self, Body};
use crate::{
    Apply, Error, Log, MAX_COMMAND_BYTES, Members, Output, Refusal, ReplicaConfig, Result, Rows,
    StateFiles,
};

/// Appends that may await one follower's answer. Later entries then travel in larger batches.
const MAX_APPENDS_IN_FLIGHT: usize = 32;

/// The disk may fall this many times `max_pending_bytes` behind.
const MAX_UNWRITTEN_WINDOWS: usize = 4;

/// One member of one group. It has no clock, thread or socket: the host gives it inputs, then
/// calls [`drive`](Self::drive) and acts on the outputs.
///
/// Any error is fatal to it. Drop it, with its unwritten [`LogWrite`](crate::LogWrite)s, before
/// opening the group again.
pub struct Replica {
    config: ReplicaConfig,
    raft: RawNode<Window>,
    writes: WriteQueue,
    timer: ElectionTimer,
    requests: Requests,
    /// The term and leader that `requests` and `laggards` belong to.
    noted: (u64, Option<NodeId>),
    laggards: BTreeMap<NodeId, Laggard>,
    /// A departing leader's call to stand, kept until this replica's writes are done.
    summons: Option<Message>,
    last_transfer: u64,
    incoming: Option<Incoming>,
    piece_ack: Option<Output>,
    apply: Apply,
    state: State,
    files: Box<dyn StateFiles>,
    /// An error may have left a command half applied, which must never be read or stored.
    failure: Option<Error>,
}

impl Replica {
    /// Opens a group's replica. Entries after its checkpoint are applied by later drives.
    ///
    /// `founders` is used only if the storage is empty, and must be the same on every founder.
    /// Never pass it for a group that has run before: a member that has lost its storage must not
    /// vote again. Empty storage with `None` gives [`Error::Empty`].
    pub fn open(
        config: ReplicaConfig,
        log: Arc<dyn Log>,
        state: Box<dyn StateFiles>,
        apply: Apply,
        founders: Option<Members>,
    ) -> Result<Self> {
        Self::start(config, log, state, apply, founders.map_or(Start::Refuse, Start::Found))
    }

    /// The same for a node that was no founder. With empty storage it knows no members, and waits
    /// for a leader that has [added](Self::steer) it. Its id must never have had other storage.
    pub fn join(
        config: ReplicaConfig,
        log: Arc<dyn Log>,
        state: Box<dyn StateFiles>,
        apply: Apply,
    ) -> Result<Self> {
        Self::start(config, log, state, apply, Start::Join)
    }

    fn start(
        config: ReplicaConfig,
        log: Arc<dyn Log>,
        mut state: Box<dyn StateFiles>,
        apply: Apply,
        start: Start,
    ) -> Result<Self> {
        config.validate()?;
        let (window, applied) = recovery::recover(&config, &log, &mut *state, start)?;
        let term = window.head().term;
        let settings = raft::Config {
            id: config.node.0,
            applied: applied.header().index,
            heartbeat_tick: config.heartbeat_ticks,
            election_tick: config.election_ticks,
            min_election_tick: usize::MAX - 1,
            max_election_tick: usize::MAX,
            pre_vote: true,
            check_quorum: true,
            skip_bcast_commit: !config.announce_commits,
            max_size_per_msg: BATCH_BYTES as u64,
            max_committed_size_per_ready: BATCH_BYTES as u64,
            max_inflight_msgs: MAX_APPENDS_IN_FLIGHT,
            ..raft::Config::default()
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let raft = RawNode::new(&settings, window, &logger).map_err(|cause| {
            Error::Invalid(format!("Raft group {} can't start: {cause}", config.group))
        })?;
        let max_unwritten_bytes = config.max_pending_bytes.saturating_mul(MAX_UNWRITTEN_WINDOWS);
        Ok(Self {
            raft,
            writes: WriteQueue::new(term, max_unwritten_bytes),
            timer: ElectionTimer::new(&config, term),
            requests: Requests::default(),
            noted: (term, None),
            laggards: BTreeMap::new(),
            summons: None,
            last_transfer: 0,
            incoming: None,
            piece_ack: None,
            apply,
            state: applied,
            files: state,
            failure: None,
            config,
        })
    }

    /// Advances time by one [`TICK`](crate::TICK).
    pub fn tick(&mut self) {
        self.raft.tick();
        if self.is_leader() && self.writes.is_full() {
            warn!(group = %self.config.group, "stepping down: the metadata disk is far behind");
            self.raft.raft.become_follower(self.term(), INVALID_ID);
        }
        self.timer.tick(self.term(), self.leader().is_some(), !self.writes.is_empty());
        if self.timer.has_expired(self.raft.raft.election_elapsed) {
            self.campaign();
        }
        self.note_leadership();
        self.state.tick();
        self.tick_transfers();
    }

    /// Starts an election now. Members that have a live leader ignore it.
    ///
    /// It does nothing on a leader or a learner, or while this replica has writes outstanding.
    pub fn campaign(&mut self) {
        if self.can_stand() {
            self.timer.restart();
            self.raft.raft.election_elapsed = 0;
            self.raft.campaign().expect("raft-rs takes every order to campaign");
        }
    }

    fn can_stand(&self) -> bool {
        let raft = &self.raft.raft;
        let log = &raft.raft_log;
        // raft-rs panics if it wins with unwritten entries, or stands during a snapshot's reset.
        let is_settled = self.writes.is_empty()
            && log.persisted == log.last_index()
            && log.applied + 1 >= log.first_index();
        is_settled && raft.promotable() && !self.is_leader()
    }

    /// Takes a message from another replica. One that is damaged or misaddressed is dropped.
    /// The sender may be a member that this replica has yet to hear of.
    pub fn handle_message(&mut self, from: NodeId, message: &[u8]) -> Result<()> {
        self.guarded(|replica| replica.receive(from, message))
    }

    fn receive(&mut self, from: NodeId, message: &[u8]) -> Result<()> {
        self.note_leadership();
        let received = wire::receive(&self.config, from, message)
            .filter(|_| !self.config.written_off.contains(&from));
        match received {
            Some((term, Body::Step(step))) => step
                .into_message(from, self.config.node, term)
                .map_or(Ok(()), |message| self.step(message)),
            Some((term, Body::Piece(piece)))
                if self.noted == (term, Some(from)) && piece.is_plausible(&self.config, term) =>
            {
                self.handle_piece(from, &piece)
            }
            Some((term, Body::PieceAck(ack))) if term == self.term() => {
                self.handle_piece_ack(from, &ack)
            }
            _ => {
                debug!(group = %self.config.group, %from, "dropped a message");
                Ok(())
            }
        }
    }

    fn step(&mut self, message: Message) -> Result<()> {
        let last_index = self.raft.raft.raft_log.last_index();
        let is_current = message.term >= self.term();
        match message.msg_type {
            // A heartbeat names no entry beyond those that this replica has acknowledged.
            MessageType::MsgHeartbeat if is_current && message.commit > last_index => {
                return Err(Error::Corrupt(format!(
                    "the log of group {} ends at entry {last_index}, but this node once \
                     acknowledged entry {}",
                    self.config.group, message.commit
                )));
            }
            MessageType::MsgAppendResponse
                if message.term == self.term() && message.index > last_index => {}
            MessageType::MsgAppend if self.writes.is_full() => {}
            MessageType::MsgTimeoutNow if message.term == self.term() => {
                self.summons = Some(message);
            }
            MessageType::MsgTimeoutNow => {}
            _ => {
                if let Err(cause) = self.raft.step(message) {
                    debug!(group = %self.config.group, %cause, "dropped a message");
                }
            }
        }
        Ok(())
    }

    /// Reports that a message to `peer` could not be sent, so that a leader stops streaming to it.
    pub fn handle_unreachable(&mut self, peer: NodeId) {
        if peer != self.config.node {
            self.raft.report_unreachable(peer.0);
        }
    }

    /// Reports that every [`LogWrite`](crate::LogWrite) up to `number` is durable.
    ///
    /// # Panics
    /// If this replica never handed out that number.
    pub fn handle_persisted(&mut self, number: u64) {
        self.writes.mark_persisted(number);
    }

    /// Proposes a command. `token` comes back in [`Output::Applied`] or [`Output::Aborted`].
    pub fn propose(&mut self, token: u64, command: Vec<u8>) -> std::result::Result<(), Refusal> {
        if command.len() > MAX_COMMAND_BYTES {
            return Err(Refusal::TooLarge);
        }
        self.require_leadership()?;
        if self.writes.is_full() {
            return Err(Refusal::Busy);
        }
        self.requests.propose(&self.config, token, command)
    }

    /// Asks for a linearizable read. `token` comes back in [`Output::Readable`], after which
    /// [`with_rows`](Self::with_rows) serves it, or in [`Output::Aborted`].
    pub fn read(&mut self, token: u64) -> std::result::Result<(), Refusal> {
        self.require_leadership()?;
        self.requests.read(&self.config, token)
    }

    fn require_leadership(&mut self) -> std::result::Result<(), Refusal> {
        self.note_leadership();
        if self.is_leader() { Ok(()) } else { Err(Refusal::NotLeader(self.leader())) }
    }

    /// Does all the work that is ready, and adds its outputs to `out`. Call it after any inputs.
    /// Many inputs before one drive share its writes and messages.
    pub fn drive(&mut self, out: &mut Vec<Output>) -> Result<()> {
        self.guarded(|replica| replica.drive_all(out))
    }

    /// Reads the applied state, which is at least as new as every output so far.
    pub fn with_rows<T>(&self, read: impl FnOnce(&dyn Rows) -> Result<T>) -> Result<T> {
        self.check()?;
        read(self.state.view())
    }

    /// The state at the start of the last checkpoint, for any thread. It is whole but old, and never
    /// changes. The state file can't reuse its pages until it is dropped.
    pub fn checkpointed_rows(&self) -> Box<dyn Rows + Send> {
        Box::new(self.state.view().without_recent())
    }

    /// The leader, as far as this replica knows.
    pub fn leader(&self) -> Option<NodeId> {
        Some(self.raft.raft.leader_id).filter(|id| *id != INVALID_ID).map(NodeId)
    }

    /// Whether this replica believes that it leads. Only a read proves it.
    pub fn is_leader(&self) -> bool {
        self.raft.raft.state == StateRole::Leader
    }

    /// The latest term that this replica has seen.
    pub fn term(&self) -> u64 {
        self.raft.raft.term
    }

    /// Whether it must be driven again even if no input comes.
    pub fn has_work(&self) -> bool {
        self.applied_index() < self.raft.raft.raft_log.committed && !self.state.is_full()
    }

    /// The size of the proposals that it has accepted and not yet applied.
    pub fn pending_bytes(&self) -> usize {
        self.requests.proposal_bytes
    }

    /// The last entry that the rows reflect.
    pub fn applied_index(&self) -> u64 {
        self.state.header().index
    }

    /// The members as of that entry, each list ascending.
    pub fn members(&self) -> Members {
        self.state.header().members.without(&self.config.written_off).members()
    }

    /// The applied index, and a digest of all rows that is equal on replicas with equal rows.
    pub fn digest(&self) -> Result<(u64, u64)> {
        self.check()?;
        Ok((self.applied_index(), self.state.view().digest()))
    }

    /// Makes the applied state durable on this thread, so that the next open replays nothing.
    pub fn checkpoint(&mut self) -> Result<()> {
        self.guarded(|replica| replica.state.checkpoint_now(replica.writes.untouched_through()))
    }

    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn guarded(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.check()?;
        let result = work(self).and_then(|()| self.raft.store().check());
        self.failure = result.clone().err();
        result
    }
}
