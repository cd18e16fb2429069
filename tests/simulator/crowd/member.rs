//! A member of a group, whose two threads each take as long as their work did.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::channel::oneshot;
use futures::{FutureExt, StreamExt};
use sluicefs_meta::{Group, Output, Role, Sender};
use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_raft::{Log, LogWrite, ReplicaConfig, TICK};

use crate::conventions::{UNIX_TIME_AT_START, id_of};
use crate::doubles::Disk;
use crate::model::{LATENCY, Model};

/// These two are as in a node.
const DRIVE_INPUTS: usize = 4096;
const CACHE_BYTES: usize = 128 << 20;
const SYNC: Duration = Duration::from_micros(200);

pub enum Input {
    Request(Sender, Box<Ask>, oneshot::Sender<Answer>),
    Message(NodeId, Vec<u8>),
    Persisted(u64),
}

pub type Inbox = UnboundedSender<Input>;

struct Member {
    model: Arc<Model>,
    node: usize,
    id: GroupId,
    group: Group,
    writes: UnboundedSender<LogWrite>,
    waiting: HashMap<u64, oneshot::Sender<Answer>>,
    last_token: u64,
}

impl Model {
    pub fn start_member(self: &Arc<Self>, node: usize, id: GroupId, role: Role) {
        let config = ReplicaConfig::new(id, id_of(node), self.rng.lock().u64(..));
        let (disk, addresses) = (Disk::with_cache(CACHE_BYTES), self.addresses.clone());
        let group = Group::open(config, role, addresses, disk.log(), disk.state()).unwrap();
        let ((inbox, inputs), (writes, queued)) = (mpsc::unbounded(), mpsc::unbounded());
        self.nodes[node].groups.lock().insert(id, inbox.clone());
        let (model, waiting) = (Arc::clone(self), HashMap::new());
        let member = Member { model, node, id, group, writes, waiting, last_token: 0 };
        let process = self.nodes[node].process.lock().unwrap();
        self.executor.spawn(process, member.run(inputs).boxed());
        self.executor.spawn(process, Arc::clone(self).write_log(disk.log(), queued, inbox).boxed());
    }

    /// Returns whether the node runs that group.
    pub fn give(&self, node: usize, id: GroupId, input: Input) -> bool {
        let groups = self.nodes[node].groups.lock();
        groups.get(&id).is_some_and(|inbox| inbox.unbounded_send(input).is_ok())
    }

    async fn write_log(
        self: Arc<Self>,
        log: Arc<dyn Log>,
        mut queued: UnboundedReceiver<LogWrite>,
        inbox: Inbox,
    ) {
        while let Some(first) = queued.next().await {
            let rest = iter::from_fn(|| queued.try_recv().ok());
            let (writes, began) = (Vec::from_iter(iter::once(first).chain(rest)), Instant::now());
            log.write_all(&writes).unwrap();
            self.executor.sleep(began.elapsed() + SYNC).await;
            drop(inbox.unbounded_send(Input::Persisted(writes[writes.len() - 1].number())));
        }
    }
}

impl Member {
    async fn run(mut self, mut inputs: UnboundedReceiver<Input>) {
        let model = Arc::clone(&self.model);
        let mut tick = model.executor.sleep(TICK).boxed().fuse();
        loop {
            let (first, is_tick) = if self.group.has_work() {
                (None, (&mut tick).now_or_never().is_some())
            } else {
                futures::select_biased! { () = tick => (None, true), it = inputs.next() => (it, false) }
            };
            if is_tick {
                tick = model.executor.sleep(TICK).boxed().fuse();
            }
            let all = first.into_iter().chain(iter::from_fn(|| inputs.try_recv().ok()));
            let began = Instant::now();
            let outputs = self.drive(all.take(DRIVE_INPUTS), is_tick).unwrap();
            let busy = began.elapsed();
            if self.group.replica().is_leader() {
                let mut loads = model.loads.lock();
                let load = loads.entry(self.id).or_default();
                (load.busy, load.term) = (load.busy + busy, self.group.replica().term());
            }
            model.executor.sleep(busy).await;
            outputs.into_iter().for_each(|output| self.carry_out(output));
        }
    }

    fn drive(
        &mut self,
        inputs: impl Iterator<Item = Input>,
        is_tick: bool,
    ) -> sluicefs_raft::Result<Vec<Output>> {
        let (now, mut outputs) = (UNIX_TIME_AT_START + self.model.now(), Vec::new());
        for input in inputs {
            match input {
                Input::Request(sender, ask, responder) => {
                    self.last_token += 1;
                    self.waiting.insert(self.last_token, responder);
                    self.group.handle_request(now, self.last_token, sender, *ask)?;
                }
                Input::Message(from, message) => self.group.handle_message(now, from, &message)?,
                Input::Persisted(number) => self.group.handle_persisted(number),
            }
        }
        if is_tick {
            self.group.handle_tick(now)?;
        }
        self.group.drive(now, &mut outputs)?;
        Ok(outputs)
    }

    fn carry_out(&mut self, output: Output) {
        let (model, id) = (Arc::clone(&self.model), self.id);
        match output {
            Output::Send { to, message } => {
                let input = Input::Message(id_of(self.node), message);
                let peer = usize::try_from(to.0 - 1).unwrap();
                self.model.executor.after(LATENCY, move || _ = model.give(peer, id, input));
            }
            Output::Persist(write) => drop(self.writes.unbounded_send(write)),
            Output::Answer { token, answer } => {
                model.loads.lock().entry(id).or_default().answered_bytes += answer.encoded_len();
                drop(self.waiting.remove(&token).expect("one answer a token").send(*answer));
            }
            Output::Filesystem(record) if record.voters.contains(&id_of(self.node).0) => {
                let (id, ticket_key) = (GroupId(record.id.into()), model.ticket_key.clone());
                model.start_member(
                    self.node,
                    id,
                    Role::Filesystem { record: record.into(), ticket_key },
                );
            }
            Output::Filesystem(_) | Output::Roster(_) | Output::Survivors { .. } => {}
        }
    }
}
