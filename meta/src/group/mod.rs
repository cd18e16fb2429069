//! One member of one group: a Raft replica and the service in front of it, with no I/O.

mod queues;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_proto::id::{GroupId, InodeId, NodeId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Code, Failure, Filesystem, Query};
use sluicefs_proto::ticket::TicketKey;
use sluicefs_proto::token::Roster;
use sluicefs_raft::{
    Apply, Log, LogWrite, Members, Refusal, Replica, ReplicaConfig, Result, Rows, StateFiles, TICK,
};

use self::queues::{Held, Queues};
use crate::access::rooting::Root;
use crate::access::{Sender, rights};
use crate::addresses::Addresses;
use crate::refusal::{Checked, settle};
use crate::relay::{self, Received, Relays};
use crate::service::{CHORE_INTERVAL, Plan, Service, View, decode_answer};
use crate::{cluster, filesystem};

/// A group's first voter stands at these ticks after it starts, if it knows no leader, so that a
/// new group needn't wait out an election timeout.
const EARLY_CAMPAIGN_TICKS: [u64; 3] = [1, 3, 6];

/// What the cluster's group does with empty storage.
pub enum Start {
    /// Fails, since the storage may have been wiped.
    Resume,
    /// Founds a new cluster of these.
    Found(Members),
    /// Waits for the leader, which has accepted this node's id as a new one.
    Join,
}

/// Which group to open.
pub enum Role {
    /// The cluster's.
    Cluster {
        /// For empty storage.
        start: Start,
        /// How long a node or device may be silent before it is taken for lost.
        repair_after: Duration,
    },
    /// A filesystem's.
    Filesystem {
        /// From [`Output::Filesystem`].
        record: Box<Filesystem>,
        /// Signs its sessions' tickets.
        ticket_key: TicketKey,
    },
}

/// What a [`Group`] needs its host to do.
pub enum Output {
    /// Pass this to the same group on another node, if that is possible.
    Send {
        /// The node.
        to: NodeId,
        /// For its [`Group::handle_message`].
        message: Vec<u8>,
    },
    /// Write this to the group's log, in order, and then call [`Group::handle_persisted`].
    Persist(LogWrite),
    /// Answer a request.
    Answer {
        /// As given to [`Group::handle_request`].
        token: u64,
        /// The answer.
        answer: Box<Answer>,
    },
    /// There is such a filesystem. Said once for each, after every start. Open its group now if the
    /// record names this node or the group has storage here, and otherwise at its first message.
    Filesystem(Filesystem),
    /// These are the tokens now. Said after every start, and whenever they change.
    Roster(Roster),
    /// Said with each roster. Every other filesystem up to `last` has been deleted: stop its group,
    /// and free its storage.
    Survivors {
        /// Their groups.
        living: Vec<GroupId>,
        /// The newest that has been made.
        last: GroupId,
    },
}

/// A query as its group will ask it, and rows that are a little older than the group's.
pub(crate) type Foreseen = (Box<dyn Rows + Send>, Query);

/// Where an answer goes.
#[derive(Clone, Copy)]
enum Asker {
    /// The host, which gave this token.
    Host(u64),
    /// A follower, which gave this id.
    Relay(NodeId, u64),
}

#[derive(Clone)]
struct Origin {
    asker: Asker,
    sender: Sender,
    /// The tenure at which the request came.
    since: Duration,
}

fn root_of(sender: &Sender) -> Option<Root> {
    sender.token().filter(|token| token.directory != 0).map(|token| Root(InodeId(token.directory)))
}

enum Waiting {
    Chore,
    /// With the tenure at which it was made.
    Proposal(Origin, Duration),
    Read(Origin, Box<Ask>),
}

/// One member of one group. Give it inputs, then call [`drive`](Self::drive). An error is fatal.
pub struct Group {
    id: GroupId,
    node: NodeId,
    replica: Replica,
    service: Box<dyn Service>,
    addresses: Addresses,
    /// In the cluster group: follows the filesystems, nodes and tokens.
    watch: Option<cluster::Watch>,
    waiting: BTreeMap<u64, Waiting>,
    last_waiting: u64,
    queues: Queues,
    answered_bytes: usize,
    relays: Relays,
    outputs: Vec<Output>,
    ticks: u64,
    /// The last term that this member led, and for how long it has.
    term: u64,
    tenure: Duration,
}

impl Group {
    /// Opens the member from its storage. `addresses` lets it point clients to the leader.
    pub fn open(
        mut config: ReplicaConfig,
        role: Role,
        addresses: Addresses,
        log: Arc<dyn Log>,
        state: Box<dyn StateFiles>,
    ) -> Result<Self> {
        let (id, node, relays) = (config.group, config.node, Relays::new(config.seed));
        let written_off = config.written_off.clone();
        let (apply, start, watch, service): (Apply, _, _, Box<dyn Service>) = match role {
            Role::Cluster { start, repair_after } => {
                let watch = Some(cluster::Watch::new(addresses.clone()));
                let service =
                    cluster::ClusterService::new(addresses.clone(), repair_after, written_off);
                (cluster::apply, start, watch, Box::new(service))
            }
            Role::Filesystem { record, ticket_key } => {
                // Nobody watches a follower's state, so it may learn of commits a heartbeat late.
                config.announce_commits = false;
                let voters: Vec<NodeId> = record.voters.iter().copied().map(NodeId).collect();
                let start = if voters.contains(&node) {
                    Start::Found(Members { voters, learners: Vec::new() })
                } else {
                    Start::Join
                };
                let service = filesystem::FilesystemService::new(*record, ticket_key, written_off);
                (filesystem::apply, start, None, Box::new(service))
            }
        };
        let replica = match start {
            Start::Resume => Replica::open(config, log, state, apply, None),
            Start::Found(founders) => Replica::open(config, log, state, apply, Some(founders)),
            Start::Join => Replica::join(config, log, state, apply),
        }?;
        Ok(Self {
            id,
            node,
            replica,
            service,
            addresses,
            watch,
            waiting: BTreeMap::new(),
            last_waiting: 0,
            queues: Queues::default(),
            answered_bytes: 0,
            relays,
            outputs: Vec::new(),
            ticks: 0,
            term: 0,
            tenure: Duration::ZERO,
        })
    }

    /// The replica, to look at.
    pub fn replica(&self) -> &Replica {
        &self.replica
    }

    /// What another thread needs to read the same pages, if this member will answer `ask` from a
    /// filesystem's rows.
    pub(crate) fn foresee(&self, sender: &Sender, ask: &Ask) -> Option<Foreseen> {
        let is_allowed = |token| rights::check_request(token, self.id, ask).is_ok();
        if self.id == GroupId::CLUSTER
            || !self.replica.is_leader()
            || !sender.token().is_none_or(is_allowed)
        {
            return None;
        }
        let mut ask = ask.clone();
        root_of(sender).inspect(|root| root.read_request(&mut ask));
        let Ask::Query(query) = ask else { return None };
        Some((self.replica.checkpointed_rows(), query))
    }

    /// Takes a request, which gets exactly one [`Output::Answer`]. `now` is Unix time.
    pub fn handle_request(
        &mut self,
        now: Duration,
        token: u64,
        sender: Sender,
        ask: Ask,
    ) -> Result<()> {
        let Ask::Relay(request) = ask else {
            return self.take_request(now, Asker::Host(token), sender, ask);
        };
        let Some(leader) = self.replica.leader().filter(|&leader| leader != self.node) else {
            return self.take_request(
                now,
                Asker::Host(token),
                sender,
                relay::unwrap(&request).unwrap_or(Ask::Relay(request)),
            );
        };
        match self.relays.begin(token, (leader, self.ticks), &sender, request) {
            Some(message) => self.outputs.push(Output::Send { to: leader, message }),
            None => self.refuse(Asker::Host(token), Refusal::Busy),
        }
        Ok(())
    }

    fn take_request(
        &mut self,
        now: Duration,
        asker: Asker,
        sender: Sender,
        mut ask: Ask,
    ) -> Result<()> {
        if let Some(Err(failure)) =
            sender.token().map(|it| rights::check_request(it, self.id, &ask))
        {
            self.send_answer(asker, Answer::Failure(failure));
            return Ok(());
        }
        if !self.leads(now)? {
            self.refuse(asker, Refusal::NotLeader(self.replica.leader()));
            return Ok(());
        }
        root_of(&sender).inspect(|root| root.read_request(&mut ask));
        let must_wait = matches!(ask, Ask::Batch(_)) && self.has_line();
        let origin = Origin { asker, sender, since: self.tenure };
        if must_wait {
            return self.join_line(now, origin, ask);
        }
        self.plan(now, origin, |service, view, sender| {
            service.receive(view, sender, &mut ask)?;
            service.plan(view, sender, ask)
        })
    }

    fn plan(
        &mut self,
        now: Duration,
        origin: Origin,
        planner: impl FnOnce(&mut dyn Service, &View, &Sender) -> Checked<Plan>,
    ) -> Result<()> {
        let (asker, overdue) = (origin.asker, self.is_overdue(&origin));
        let plan = self.serve(now, |service, view| {
            settle(planner(service, &View { overdue, ..*view }, &origin.sender))
        })?;
        let accepted = match plan.unwrap_or_else(|failure| Plan::Answer(Answer::Failure(failure))) {
            Plan::Answer(answer) => {
                self.reply(&origin, answer);
                Ok(())
            }
            Plan::Propose(command) => self
                .wait(Waiting::Proposal(origin, self.tenure), |replica, id| {
                    replica.propose(id, command)
                }),
            Plan::Read(_) if self.queues.is_full_of_reads() => Err(Refusal::Busy),
            Plan::Read(ask) => self.wait(Waiting::Read(origin, ask.into()), Replica::read),
            Plan::Hold(ask) => self.hold(origin, Held::Request(ask)),
        };
        accepted.unwrap_or_else(|refusal| self.refuse(asker, refusal));
        Ok(())
    }

    fn answer(
        &mut self,
        now: Duration,
        origin: Origin,
        mut answer: Answer,
        fresh: bool,
    ) -> Result<()> {
        let asker = origin.asker;
        if self.serve(now, |service, view| service.may_answer(view, &mut answer, fresh))? {
            self.reply(&origin, answer);
        } else if let Err(refusal) = self.hold(origin, Held::Answer(answer)) {
            self.refuse(asker, refusal);
        }
        Ok(())
    }

    /// Takes what an authenticated node's [`Output::Send`] carried.
    pub fn handle_message(&mut self, now: Duration, from: NodeId, message: &[u8]) -> Result<()> {
        match self.relays.receive(message) {
            Received::Raft(message) => self.replica.handle_message(from, message)?,
            Received::Request(id, sender, ask) => {
                self.take_request(now, Asker::Relay(from, id), sender, *ask)?
            }
            Received::Answer(token, answer) => self.outputs.push(Output::Answer { token, answer }),
            Received::Nothing => {}
        }
        Ok(())
    }

    /// Notes that messages to `peer` are being lost.
    pub fn handle_unreachable(&mut self, peer: NodeId) {
        self.replica.handle_unreachable(peer);
    }

    /// Notes that every [`Output::Persist`] up to `number` is durable.
    pub fn handle_persisted(&mut self, number: u64) {
        self.replica.handle_persisted(number);
    }

    /// Call at each [`TICK`]. Ticks missed in a pause must not be made up.
    pub fn handle_tick(&mut self, now: Duration) -> Result<()> {
        self.ticks += 1;
        self.replica.tick();
        for token in self.relays.give_up(self.replica.leader(), self.ticks) {
            self.refuse(Asker::Host(token), Refusal::NotLeader(self.replica.leader()));
        }
        if EARLY_CAMPAIGN_TICKS.contains(&self.ticks)
            && self.replica.leader().is_none()
            && self.replica.members().voters.iter().min() == Some(&self.node)
        {
            self.replica.campaign();
        }
        if self.leads(now)? {
            self.tenure += TICK;
            if self.tenure.as_millis().is_multiple_of(CHORE_INTERVAL.as_millis()) {
                self.do_chores(now)?;
                if let Some(wanted) =
                    self.serve(now, |service, view| service.wanted_members(view))?
                {
                    self.replica.steer(&wanted);
                }
            }
            if self.leads(now)? {
                self.retry_held(now)?;
            }
        }
        Ok(())
    }

    /// Does the work that the inputs so far allow, and appends what the host must do.
    pub fn drive(&mut self, now: Duration, outputs: &mut Vec<Output>) -> Result<()> {
        let mut progressed = self.service.take_progress();
        self.answered_bytes = 0;
        // Each pass after the first needs a held request to have made progress.
        loop {
            if self.leads(now)? && progressed {
                self.retry_held(now)?;
            }
            self.move_line(now)?;
            let mut events = Vec::new();
            self.replica.drive(&mut events)?;
            for event in events {
                self.handle_event(now, event)?;
            }
            self.answer_reads(now)?;
            progressed = self.service.take_progress();
            if !progressed || !self.queues.holds_any() {
                break;
            }
        }
        if let Some(watch) = &mut self.watch {
            let index = self.replica.applied_index();
            self.outputs.extend(self.replica.with_rows(|rows| watch.look(rows, index))?);
        }
        outputs.append(&mut self.outputs);
        Ok(())
    }

    /// Whether it must be driven again even if no input comes.
    pub fn has_work(&self) -> bool {
        self.replica.has_work() || self.can_move_queues()
    }

    /// Makes the applied state durable, so that the next start has no log to replay.
    pub fn checkpoint(&mut self) -> Result<()> {
        self.replica.checkpoint()
    }

    fn handle_event(&mut self, now: Duration, event: sluicefs_raft::Output) -> Result<()> {
        use sluicefs_raft::Output as Event;
        match event {
            Event::Send { to, message } => {
                self.outputs.push(Output::Send { to, message: relay::raft_message(message) })
            }
            Event::Persist(write) => self.outputs.push(Output::Persist(write)),
            Event::Applied { token: id, reply } => {
                if let Some(Waiting::Proposal(origin, _)) = self.waiting.remove(&id) {
                    self.answer(now, origin, decode_answer(&reply), true)?;
                }
            }
            Event::Readable { token: id } => {
                if let Some(Waiting::Read(origin, ask)) = self.waiting.remove(&id) {
                    self.queues.push_readable(origin, ask);
                }
            }
            Event::Aborted { token: id } => {
                if let Some(Waiting::Proposal(origin, _) | Waiting::Read(origin, _)) =
                    self.waiting.remove(&id)
                {
                    self.refuse(origin.asker, Refusal::NotLeader(self.replica.leader()));
                }
            }
        }
        Ok(())
    }

    /// Whether this member leads. The first call in a term starts the service afresh.
    fn leads(&mut self, now: Duration) -> Result<bool> {
        let leads = self.replica.is_leader();
        if !leads || self.term != self.replica.term() {
            for origin in self.queues.take_all() {
                self.refuse(origin.asker, Refusal::NotLeader(self.replica.leader()));
            }
        }
        if leads && self.term != self.replica.term() {
            self.term = self.replica.term();
            self.tenure = Duration::ZERO;
            self.service.begin_term(self.term);
            self.do_chores(now)?;
        }
        Ok(leads)
    }

    fn do_chores(&mut self, now: Duration) -> Result<()> {
        for command in self.serve(now, |service, view| service.chores(view))? {
            // A chore that is refused comes up again.
            let _ = self.wait(Waiting::Chore, |replica, id| replica.propose(id, command));
        }
        Ok(())
    }

    fn serve<T>(
        &mut self,
        now: Duration,
        call: impl FnOnce(&mut dyn Service, &View) -> Result<T>,
    ) -> Result<T> {
        let (leader, tenure, applied_index) =
            (self.node, self.tenure, self.replica.applied_index());
        let oldest = self.waiting.values().find_map(|waiting| match waiting {
            Waiting::Proposal(_, made) => Some(*made),
            _ => None,
        });
        // A change that is sent again goes through the line too.
        let waits = oldest.into_iter().chain(self.queues.line_since());
        let backlog = waits.map(|since| tenure.saturating_sub(since)).sum();
        let (service, members) = (self.service.as_mut(), &self.replica.members());
        self.replica.with_rows(|rows: &dyn Rows| {
            call(
                service,
                &View {
                    rows,
                    leader,
                    applied_index,
                    members,
                    now,
                    tenure,
                    backlog,
                    overdue: false,
                },
            )
        })
    }

    fn wait(
        &mut self,
        waiting: Waiting,
        start: impl FnOnce(&mut Replica, u64) -> std::result::Result<(), Refusal>,
    ) -> std::result::Result<(), Refusal> {
        self.last_waiting += 1;
        start(&mut self.replica, self.last_waiting)?;
        self.waiting.insert(self.last_waiting, waiting);
        Ok(())
    }

    fn refuse(&mut self, asker: Asker, refusal: Refusal) {
        let failure = match refusal {
            Refusal::Busy => Code::Busy.into(),
            Refusal::TooLarge => Failure::new(Code::Invalid, "the request is too large"),
            Refusal::NotLeader(leader) => {
                let address = leader.and_then(|leader| self.addresses.get(leader));
                let leader_address = address.map(|it| it.to_string()).unwrap_or_default();
                Failure { leader_address, ..Code::NotLeader.into() }
            }
        };
        self.send_answer(asker, Answer::Failure(failure));
    }

    fn reply(&mut self, origin: &Origin, mut answer: Answer) {
        root_of(&origin.sender).inspect(|root| root.write_answer(&mut answer));
        self.answered_bytes += answer.encoded_len();
        self.send_answer(origin.asker, answer);
    }

    fn send_answer(&mut self, asker: Asker, answer: Answer) {
        self.outputs.push(match asker {
            Asker::Host(token) => Output::Answer { token, answer: answer.into() },
            Asker::Relay(to, id) => Output::Send { to, message: relay::answer_message(id, answer) },
        });
    }
}
