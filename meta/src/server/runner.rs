//! The threads of each group on a node: one that runs it, and one that writes its log, so that
//! reads and heartbeats never wait for a sync.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use crossbeam::channel::{self, Receiver, RecvTimeoutError};
use sluicefs_proto::id::{FilesystemId, GroupId, NodeId};
use sluicefs_proto::message::request::Ask;
use sluicefs_raft::{Log, LogWrite, TICK};

use super::ServerError;
use super::connection::Responder;
use super::host::Host;
use super::prefetch::Prefetcher;
use crate::access::Sender;
use crate::group::{Group, Output};

/// All that are here share one drive. So requests wait in the group, which knows for how long, and
/// no heartbeat waits behind them.
const INBOX_INPUTS: usize = 4096;

pub enum Input {
    Request(Sender, Box<Ask>, Responder),
    Message(NodeId, Vec<u8>),
    Persisted(u64),
    Failed(sluicefs_raft::Error),
    Stop,
    /// Stop with no checkpoint.
    Discard,
}

pub struct Running {
    pub inbox: channel::Sender<Input>,
    thread: JoinHandle<()>,
}

impl Running {
    pub fn start(
        host: Arc<Host>,
        id: GroupId,
        group: Group,
        log: Arc<dyn Log>,
    ) -> io::Result<Self> {
        let (inbox, inputs) = channel::bounded(INBOX_INPUTS);
        // The replica bounds what it has not yet persisted.
        let (writes, queued) = channel::unbounded();
        let persisted = inbox.clone();
        let writer = thread::Builder::new()
            .name(format!("log-{id}"))
            .spawn(move || write_log(log.as_ref(), &queued, &persisted))?;
        let thread = thread::Builder::new().name(format!("group-{id}")).spawn(move || {
            let runner = Runner {
                host: &host,
                id,
                group,
                writes,
                prefetcher: host.prefetch.prefetcher(),
                responders: HashMap::new(),
                last_token: 0,
            };
            if let Err(error) = runner.run(inputs) {
                (host.on_failure)(error);
            }
            writer.join().expect("the log's thread does not panic");
        })?;
        Ok(Self { inbox, thread })
    }

    /// Sends [`Input::Stop`] or [`Input::Discard`], and waits for both threads.
    pub fn end(self, last: Input) {
        // A group that has failed is gone already.
        let _ = self.inbox.send(last);
        self.thread.join().expect("a group's thread does not panic");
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
    /// Before the group, so that it is dropped first.
    prefetcher: Prefetcher,
    group: Group,
    writes: channel::Sender<LogWrite>,
    responders: HashMap<u64, Responder>,
    last_token: u64,
}

impl Runner<'_> {
    fn run(mut self, inputs: Receiver<Input>) -> Result<(), ServerError> {
        let mut next_tick = Instant::now();
        let (mut batch, mut outputs) = (Vec::new(), Vec::new());
        loop {
            let deadline = if self.group.has_work() { Instant::now() } else { next_tick };
            let first = match inputs.recv_deadline(deadline) {
                Ok(input) => Some(input),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => Some(Input::Stop),
            };
            batch.extend(first.into_iter().chain(inputs.try_iter()).take(INBOX_INPUTS));
            self.prefetch(&batch);
            let now = unix_time();
            for input in batch.drain(..) {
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

    /// Comes before any of the batch is handled, since even planning a query may wait for the disk.
    fn prefetch(&mut self, batch: &[Input]) {
        for input in batch {
            if let Input::Request(sender, ask, _) = input
                && let Ask::Query(query) = ask.as_ref()
            {
                self.prefetcher.offer(query, || self.group.foresee(sender, ask));
            }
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
