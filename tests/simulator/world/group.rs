//! Hosts a real group as a node does, with tasks in place of its threads.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::sync::Arc;

use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use parking_lot::Mutex;
use sluicefs_meta::{Group, Output, Role, Sender};
use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Code, operation};
use sluicefs_raft::{LogWrite, ReplicaConfig, Result, TICK};

use super::conventions::id_of;
use super::{Event, FILESYSTEM_GROUP, Machine, World};

type Responder = Box<dyn FnOnce(Answer) + Send>;

pub enum Input {
    Request(Sender, Box<Ask>, Responder),
    Message(NodeId, Vec<u8>),
    Persisted(u64),
    Tick,
}

#[derive(Clone)]
pub struct Hosted {
    pub group: Arc<Mutex<Group>>,
    inbox: UnboundedSender<Input>,
}

/// What the members of all groups have done so far.
#[derive(Default)]
pub struct History {
    leaders: BTreeMap<(GroupId, u64), usize>,
    digests: BTreeMap<(GroupId, u64), u64>,
    answered_batches: BTreeSet<(u64, u64)>,
    expired_sessions: BTreeSet<u64>,
}

struct Runner {
    world: Arc<World>,
    node: usize,
    id: GroupId,
    group: Arc<Mutex<Group>>,
    writes: UnboundedSender<LogWrite>,
    waiting: BTreeMap<u64, (Ask, Responder)>,
    last_token: u64,
    installs: u64,
}

impl Hosted {
    pub fn give(&self, input: Input) {
        drop(self.inbox.unbounded_send(input));
    }
}

fn with_queued<T>(first: T, queue: &mut UnboundedReceiver<T>) -> Vec<T> {
    iter::once(first).chain(iter::from_fn(|| queue.try_recv().ok())).collect()
}

impl World {
    pub(super) fn start_group(self: &Arc<Self>, node: usize, id: GroupId, role: Role) {
        let config = ReplicaConfig {
            checkpoint_entries: self.settings.checkpoint_entries,
            retained_entries: self.settings.retained_entries,
            snapshot_piece_bytes: 2048,
            snapshot_timeout_ticks: 30,
            ..ReplicaConfig::new(id, id_of(node), self.pick(0..u64::MAX))
        };
        let Some(addresses) =
            self.nodes[node].running.lock().as_ref().map(|it| it.addresses.clone())
        else {
            return;
        };
        let disk = self.nodes[node].disk(id);
        let group = match Group::open(config, role, addresses, disk.log(), disk.state()) {
            Ok(group) => Arc::new(Mutex::new(group)),
            Err(error) => return self.handle_failure(node, &error),
        };
        let ((inbox, inputs), (writes, queued)) = (mpsc::unbounded(), mpsc::unbounded());
        let hosted = Hosted { group: Arc::clone(&group), inbox };
        let mut running = self.nodes[node].running.lock();
        let running = running.as_mut().expect("only a running node starts a group");
        assert!(running.groups.insert(id, hosted.clone()).is_none(), "group {id} started twice");

        let (world, installs) = (Arc::clone(self), disk.installs());
        let waiting = BTreeMap::new();
        let runner = Runner { world, node, id, group, writes, waiting, last_token: 0, installs };
        self.spawn(running.process, runner.run(inputs));
        self.spawn(running.process, Arc::clone(self).write_log(node, id, hosted.clone(), queued));
        let world = Arc::clone(self);
        self.spawn(running.process, async move {
            loop {
                hosted.give(Input::Tick);
                world.sleep_on(Machine::Node(node), TICK).await;
            }
        });
    }

    /// Does nothing if its group is running there, or the node has not heard of it.
    fn open_filesystem(self: &Arc<Self>, node: usize) {
        let record =
            self.nodes[node].running.lock().as_mut().and_then(|running| running.unopened.take());
        if let Some(record) = record.map(Box::new) {
            self.start_group(
                node,
                FILESYSTEM_GROUP,
                Role::Filesystem { record, ticket_key: self.ticket_key.clone() },
            );
        }
    }

    async fn write_log(
        self: Arc<Self>,
        node: usize,
        id: GroupId,
        hosted: Hosted,
        mut queued: UnboundedReceiver<LogWrite>,
    ) {
        let log = self.nodes[node].disk(id).log();
        while let Some(first) = queued.next().await {
            let writes = with_queued(first, &mut queued);
            self.sleep(self.disk_delay(node)).await;
            match log.write_all(&writes) {
                Ok(()) => hosted.give(Input::Persisted(writes[writes.len() - 1].number())),
                Err(error) => return self.handle_failure(node, &error),
            }
        }
    }
}

impl Runner {
    async fn run(mut self, mut inputs: UnboundedReceiver<Input>) {
        while let Some(first) = inputs.next().await {
            match self.drive(with_queued(first, &mut inputs)) {
                Ok(outputs) => outputs.into_iter().for_each(|output| self.carry_out(output)),
                Err(error) => return self.world.handle_failure(self.node, &error),
            }
        }
    }

    fn drive(&mut self, inputs: Vec<Input>) -> Result<Vec<Output>> {
        let now = self.world.unix_time(Machine::Node(self.node));
        let mut group = self.group.lock();
        for input in inputs {
            match input {
                Input::Request(sender, ask, responder) => {
                    self.last_token += 1;
                    self.waiting.insert(self.last_token, (Ask::clone(&ask), responder));
                    group.handle_request(now, self.last_token, sender, *ask)?;
                }
                Input::Message(from, message) => group.handle_message(now, from, &message)?,
                Input::Persisted(number) => group.handle_persisted(number),
                Input::Tick => group.handle_tick(now)?,
            }
        }
        let mut outputs = Vec::new();
        group.drive(now, &mut outputs)?;
        while group.has_work() {
            group.drive(now, &mut outputs)?;
        }

        let (replica, mut history) = (group.replica(), self.world.history.lock());
        let (index, digest) = replica.digest()?;
        let agreed = *history.digests.entry((self.id, index)).or_insert(digest);
        assert_eq!(agreed, digest, "members of group {} differ at entry {index}", self.id);
        if replica.is_leader() {
            let earlier = history.leaders.insert((self.id, replica.term()), self.node);
            assert!(earlier.is_none_or(|leader| leader == self.node), "a term has two leaders");
            if earlier.is_none() && replica.term() > 1 {
                self.world.count(Event::LeaderChanged);
            }
        }
        let installs = self.world.nodes[self.node].disk(self.id).installs();
        if std::mem::replace(&mut self.installs, installs) < installs {
            self.world.count(Event::SnapshotInstalled);
        }
        Ok(outputs)
    }

    fn carry_out(&mut self, output: Output) {
        match output {
            Output::Send { to, message } => self.send(to, message),
            Output::Persist(write) => drop(self.writes.unbounded_send(write)),
            Output::Answer { token, answer } => {
                let (ask, respond) = self.waiting.remove(&token).expect("one answer a token");
                self.observe(&super::link::unrelayed(&ask), &answer);
                respond(*answer);
            }
            // Its clients hold the first token, and nothing deletes its filesystem.
            Output::Roster(_) | Output::Survivors { .. } => {}
            Output::Filesystem(record) => {
                let node = &self.world.nodes[self.node];
                let is_due = record.voters.contains(&id_of(self.node).0)
                    || node.disk(FILESYSTEM_GROUP).installs() > 0;
                node.running
                    .lock()
                    .iter_mut()
                    .for_each(|running| running.unopened = Some(record.clone()));
                if is_due {
                    self.world.open_filesystem(self.node);
                }
            }
        }
    }

    fn send(&self, to: NodeId, message: Vec<u8>) {
        self.world.absorb(&message);
        let (world, id, from) = (Arc::clone(&self.world), self.id, id_of(self.node));
        let peer = usize::try_from(to.0 - 1).unwrap();
        let deliver = move || {
            if id == FILESYSTEM_GROUP {
                world.open_filesystem(peer);
            }
            if let Some(hosted) = world.nodes[peer].hosted(id) {
                hosted.give(Input::Message(from, message));
            }
        };
        let is_sent = self.world.send(Machine::Node(self.node), Machine::Node(peer), deliver);
        if (!is_sent || self.world.nodes[peer].process().is_none()) && self.world.chance(50) {
            self.group.lock().handle_unreachable(to);
        }
    }

    fn observe(&self, ask: &Ask, answer: &Answer) {
        let mut encoded = Vec::new();
        ask.encode(&mut encoded);
        answer.encode(&mut encoded);
        self.world.absorb(&encoded);
        if matches!(ask, Ask::Batch(_) | Ask::OpenSession(_) | Ask::Upkeep(_)) {
            self.world.note(format_args!("node {}: {ask:?} -> {answer:?}", self.node));
        }

        let mut history = self.world.history.lock();
        let event = match (ask, answer) {
            (Ask::Batch(batch), Answer::Outcomes(_)) => {
                if history.answered_batches.insert((batch.session, batch.sequence)) {
                    batch.operations.iter().find_map(|it| event_of(it.kind.as_ref()?))
                } else {
                    Some(Event::BatchAnsweredAgain)
                }
            }
            (Ask::Batch(_), Answer::Failure(failure)) => {
                (failure.code() == Code::Fenced).then_some(Event::BatchFenced)
            }
            (Ask::RenewSession(renew), Answer::Failure(failure)) => {
                let is_news = failure.code() == Code::SessionExpired
                    && history.expired_sessions.insert(renew.session);
                is_news.then_some(Event::SessionExpired)
            }
            (_, Answer::Verdicts(verdicts)) => {
                verdicts.garbage.contains(&false).then_some(Event::ShardSpared)
            }
            _ => None,
        };
        event.into_iter().for_each(|event| self.world.count(event));
    }
}

fn event_of(kind: &operation::Kind) -> Option<Event> {
    match kind {
        operation::Kind::Commit(commit) => {
            let stripe = commit.stripe.as_ref()?;
            stripe
                .chunks
                .iter()
                .any(|chunk| !chunk.is_settled(stripe.protection.unwrap_or_default()))
                .then_some(Event::DegradedCommit)
        }
        operation::Kind::Relocate(relocate) => {
            (!relocate.moves.is_empty()).then_some(Event::ChunkRepaired)
        }
        operation::Kind::Rewrite(rewrite)
            if rewrite.moves.iter().flat_map(|it| it.from).any(|it| it.preserved_from != 0) =>
        {
            Some(Event::PreservedExtentRewritten)
        }
        operation::Kind::Rewrite(_) => Some(Event::StripeRewritten),
        _ => None,
    }
}
