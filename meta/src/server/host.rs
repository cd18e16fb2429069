//! The threads of each group on a node: one that runs it, and one that writes its log, so that
//! reads and heartbeats never wait for a sync.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use crossbeam::channel::{self, Receiver, RecvTimeoutError, TrySendError};
use parking_lot::{Mutex, RwLock};
use sluicefs_proto::id::{FilesystemId, GroupId, NodeId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Code, Failure, Filesystem};
use sluicefs_proto::ticket::TicketKey;
use sluicefs_raft::{Log, LogWrite, ReplicaConfig, Storage, TICK};

use super::connection::Responder;
use super::link::Links;
use super::{BenchRequest, Gate, ServerError};
use crate::access::{Sender, rights};
use crate::addresses::Addresses;
use crate::group::{Group, Output, Role};

const INBOX_INPUTS: usize = 4096;
/// Inputs that share one drive, and so one log write and one round of heartbeats.
const DRIVE_INPUTS: usize = 256;

enum Input {
    Request(Sender, Box<Ask>, Responder),
    Message(NodeId, Vec<u8>),
    Persisted(u64),
    Failed(sluicefs_raft::Error),
    Stop,
    /// Stop with no checkpoint.
    Discard,
}

pub struct Running {
    inbox: channel::Sender<Input>,
    thread: JoinHandle<()>,
}

pub struct Host {
    pub node: NodeId,
    pub addresses: Addresses,
    pub links: Links,
    pub written_off: Vec<NodeId>,
    /// The filesystems whose groups this node has had no part in.
    pub unopened: Mutex<BTreeMap<GroupId, Filesystem>>,
    /// As in [`Output::Survivors`].
    pub survivors: Mutex<(Vec<GroupId>, GroupId)>,
    pub gate: Gate,
    pub storage: Storage,
    pub ticket_key: TicketKey,
    pub groups: RwLock<BTreeMap<GroupId, Running>>,
    pub benches: mpsc::SyncSender<BenchRequest>,
    pub on_failure: Box<dyn Fn(ServerError) + Send + Sync>,
}

impl Host {
    pub fn start_group(self: &Arc<Self>, id: GroupId, role: Role) -> Result<(), ServerError> {
        let mut config =
            ReplicaConfig::new(id, self.node, getrandom::u64().map_err(std::io::Error::from)?);
        config.written_off.clone_from(&self.written_off);
        let (log, state) = (self.storage.log(id), self.storage.state(id));
        let group = Group::open(config, role, self.addresses.clone(), Arc::clone(&log), state)?;

        let (inbox, inputs) = channel::bounded(INBOX_INPUTS);
        // The replica bounds what it has not yet persisted.
        let (writes, queued) = channel::unbounded();
        let persisted = inbox.clone();
        let writer = thread::Builder::new()
            .name(format!("log-{id}"))
            .spawn(move || write_log(log.as_ref(), &queued, &persisted))?;
        let host = Arc::clone(self);
        let thread = thread::Builder::new().name(format!("group-{id}")).spawn(move || {
            let runner = Runner {
                host: &host,
                id,
                group,
                writes,
                responders: HashMap::new(),
                last_token: 0,
            };
            if let Err(error) = runner.run(inputs) {
                (host.on_failure)(error);
            }
            writer.join().expect("the log's thread does not panic");
        })?;
        self.groups.write().insert(id, Running { inbox, thread });
        Ok(())
    }

    fn start_filesystem(self: &Arc<Self>, record: Filesystem) -> Result<(), ServerError> {
        let (id, ticket_key) = (FilesystemId(record.id).into(), self.ticket_key.clone());
        self.start_group(id, Role::Filesystem { record: Box::new(record), ticket_key })
    }

    pub fn request(&self, group: GroupId, sender: Sender, ask: Ask, responder: Responder) {
        if let (Ask::Bench(_), Some(token)) = (&ask, sender.token())
            && let Err(failure) = rights::check_request(token, group, &ask)
        {
            return responder.respond(Answer::Failure(failure));
        }
        if let Ask::Bench(bench) = ask {
            let sent = self.benches.try_send((bench, Box::new(|answer| responder.respond(answer))));
            if let Err(
                mpsc::TrySendError::Full(refused) | mpsc::TrySendError::Disconnected(refused),
            ) = sent
            {
                refused.1(Code::Busy.into());
            }
            return;
        }
        let groups = self.groups.read();
        let Some(running) = groups.get(&group) else {
            let deleted = Failure::new(Code::Stale, "the filesystem has been deleted");
            return responder.respond(if self.has_deleted(group) {
                Answer::Failure(deleted)
            } else {
                Code::NotLeader.into()
            });
        };
        let sent = running.inbox.try_send(Input::Request(sender, Box::new(ask), responder));
        if let Err(Input::Request(.., responder)) = sent.map_err(TrySendError::into_inner) {
            responder.respond(Code::Busy.into());
        }
    }

    pub fn deliver(self: &Arc<Self>, group: GroupId, from: NodeId, message: Vec<u8>) {
        // Held while the group starts, so that it can't be missed by a deletion.
        let mut unopened = self.unopened.lock();
        if let Some(Err(error)) =
            unopened.remove(&group).map(|record| self.start_filesystem(record))
        {
            (self.on_failure)(error);
        }
        drop(unopened);
        if let Some(running) = self.groups.read().get(&group) {
            // Raft sends again what is lost.
            let _ = running.inbox.try_send(Input::Message(from, message));
        }
    }

    fn has_deleted(&self, group: GroupId) -> bool {
        let (living, last) = &*self.survivors.lock();
        group != GroupId::CLUSTER && group <= *last && !living.contains(&group)
    }

    fn discard_deleted(&self) -> Result<(), ServerError> {
        self.unopened.lock().retain(|&group, _| !self.has_deleted(group));
        let running: Vec<_> =
            self.groups.write().extract_if(.., |&id, _| self.has_deleted(id)).collect();
        for (_, Running { inbox, thread }) in running {
            let _ = inbox.send(Input::Discard);
            thread.join().expect("a group's thread does not panic");
        }
        for group in self.storage.groups()?.into_iter().filter(|&group| self.has_deleted(group)) {
            self.storage.remove(group)?;
            tracing::info!("the metadata of filesystem {group}, which has been deleted, is freed");
        }
        Ok(())
    }

    /// The cluster group stops first, since it starts the others.
    pub fn stop(&self) {
        let next = || self.groups.write().pop_first();
        while let Some((_, Running { inbox, thread })) = next() {
            // A group that has failed is gone already.
            let _ = inbox.send(Input::Stop);
            thread.join().expect("a group's thread does not panic");
        }
    }
}

fn write_log(log: &dyn Log, queued: &Receiver<LogWrite>, inbox: &channel::Sender<Input>) {
    while let Ok(first) = queued.recv() {
        let writes: Vec<LogWrite> = [first].into_iter().chain(queued.try_iter()).collect();
        let last = writes[writes.len() - 1].number();
        let (input, failed) = match log.write_all(&writes) {
            Ok(()) => (Input::Persisted(last), false),
            Err(error) => (Input::Failed(error), true),
        };
        if inbox.send(input).is_err() || failed {
            return;
        }
    }
}

fn unix_time() -> Duration {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

struct Runner<'a> {
    host: &'a Arc<Host>,
    id: GroupId,
    group: Group,
    writes: channel::Sender<LogWrite>,
    responders: HashMap<u64, Responder>,
    last_token: u64,
}

impl Runner<'_> {
    fn run(mut self, inputs: Receiver<Input>) -> Result<(), ServerError> {
        let mut next_tick = Instant::now();
        let mut outputs = Vec::new();
        loop {
            let first = match inputs.recv_deadline(next_tick) {
                Ok(input) => Some(input),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => Some(Input::Stop),
            };
            let now = unix_time();
            for input in first.into_iter().chain(inputs.try_iter()).take(DRIVE_INPUTS) {
                match input {
                    Input::Request(sender, ask, responder) => {
                        self.last_token += 1;
                        self.responders.insert(self.last_token, responder);
                        self.group.handle_request(now, self.last_token, sender, *ask)?;
                    }
                    Input::Message(from, message) => {
                        self.group.handle_message(now, from, &message)?
                    }
                    Input::Persisted(number) => self.group.handle_persisted(number),
                    Input::Failed(error) => return Err(error.into()),
                    Input::Stop => return Ok(self.group.checkpoint()?),
                    Input::Discard => return Ok(()),
                }
            }
            if Instant::now() >= next_tick {
                next_tick = Instant::now() + TICK;
                self.group.handle_tick(now)?;
            }
            self.group.drive(now, &mut outputs)?;
            outputs.drain(..).try_for_each(|output| self.carry_out(output))?;
        }
    }

    fn carry_out(&mut self, output: Output) -> Result<(), ServerError> {
        match output {
            Output::Send { to, message } => {
                let link =
                    self.host.addresses.get(to).map(|address| self.host.links.to(to, address));
                if !link.is_some_and(|link| link.send(self.id, message)) {
                    self.group.handle_unreachable(to);
                }
            }
            // If the log's thread has ended, its error is in the inbox.
            Output::Persist(write) => drop(self.writes.send(write)),
            Output::Answer { token, answer } => {
                self.responders.remove(&token).expect("a token is answered once").respond(*answer);
            }
            Output::Roster(roster) => self.host.gate.set_roster(roster),
            Output::Survivors { living, last } => {
                *self.host.survivors.lock() = (living, last);
                self.host.discard_deleted()?;
            }
            Output::Filesystem(record) => {
                let id = FilesystemId(record.id).into();
                if record.voters.contains(&self.host.node.0)
                    || self.host.storage.groups()?.contains(&id)
                {
                    self.host.start_filesystem(record)?;
                } else {
                    self.host.unopened.lock().insert(id, record);
                }
            }
        }
        Ok(())
    }
}
