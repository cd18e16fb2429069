//! The environment of one client or keeper. Data takes its time in each pipe on its way.

use std::fmt;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use prost::Message;
use sluicefs_client::{
    Clock, Cluster, DeviceAddress, Environment, LinkError, Metadata, Options, ShardOp, ShardOutput,
    Shards,
};
use sluicefs_meta::Sender;
use sluicefs_proto::id::GroupId;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Code, Query, Request};
use sluicefs_proto::shard::ShardError;
use sluicefs_proto::ticket::SignedTicket;

use crate::conventions::{UNIX_TIME_AT_START, address_of, node_at};
use crate::executor::Process;
use crate::member::Input;
use crate::model::{LATENCY, Model, Pipe, Port, SHRINK};

/// How many nodes a client's config names.
const SEEDS: usize = 5;

#[derive(Clone)]
pub struct Link {
    model: Arc<Model>,
    sender: Sender,
    process: Process,
    port: Arc<Port>,
}

/// The name of its variant.
fn variant(value: &dyn fmt::Debug) -> String {
    let mut start = [0; 24];
    // It stops when the buffer is full, so a large request costs no more than a small one.
    _ = write!(&mut start[..], "{value:?}");
    start.into_iter().map(char::from).take_while(char::is_ascii_alphabetic).collect()
}

fn kind_of(ask: &Ask) -> String {
    match ask {
        Ask::Query(Query { kind: Some(kind), .. }) => variant(kind),
        Ask::Batch(batch) => match batch.operations.first().and_then(|it| it.kind.as_ref()) {
            Some(kind) => variant(kind),
            None => variant(ask),
        },
        Ask::Relay(request) => {
            format!("relayed {}", kind_of(&Request::decode(&request[..]).unwrap().ask.unwrap()))
        }
        _ => variant(ask),
    }
}

impl Link {
    pub fn connect(
        model: &Arc<Model>,
        sender: Sender,
        process: Process,
        port: Arc<Port>,
    ) -> Cluster {
        let link = Arc::new(Self { model: Arc::clone(model), sender, process, port });
        let seed = model.rng.lock().u64(..);
        let environment = Environment::new(link.clone(), link.clone(), link, seed);
        let mut options = Options::default();
        options.chunk_bytes /= SHRINK;
        options.memory_bytes /= SHRINK;
        let seeds = (0..SEEDS.min(model.shape.nodes)).map(address_of).collect();
        Cluster::new(environment, seeds, options).unwrap()
    }

    async fn carry(&self, pipes: [&Pipe; 3], bytes: usize) {
        for pipe in pipes {
            let now = self.model.now();
            self.model.executor.sleep(pipe.take(now, bytes * SHRINK) - now).await;
        }
    }
}

impl Metadata for Link {
    fn call(
        &self,
        node: SocketAddr,
        group: GroupId,
        ask: Ask,
    ) -> BoxFuture<'static, Result<Answer, LinkError>> {
        let (model, node, (respond, answer)) =
            (Arc::clone(&self.model), node_at(node), oneshot::channel());
        *model.asked.lock().entry(kind_of(&ask)).or_default() += 1;
        let request = Input::Request(self.sender.clone(), ask.into(), respond);
        self.model.executor.after(LATENCY, move || _ = model.give(node, group, request));
        let model = Arc::clone(&self.model);
        let answered = async move {
            let answer = answer.await.unwrap_or(Code::NotLeader.into());
            model.executor.sleep(LATENCY).await;
            let is_alive = model.nodes[node].process.lock().is_some();
            if is_alive { Ok(answer) } else { Err(LinkError::Broken("it is down".into())) }
        };
        answered.boxed()
    }
}

impl Shards for Link {
    fn present(&self, _: SignedTicket) {}

    fn submit(
        &self,
        to: DeviceAddress,
        op: ShardOp,
    ) -> BoxFuture<'static, Result<ShardOutput, ShardError>> {
        let this = self.clone();
        let served = async move {
            let node = &this.model.nodes[node_at(to.target)];
            let drive = &node.drives[usize::from(to.device.0.to_le_bytes()[0])];
            this.model.executor.sleep(LATENCY * 2).await;
            node.process.lock().ok_or(ShardError::Unreachable)?;
            Ok(match op {
                ShardOp::Put { payload, .. } => {
                    let bytes = payload.data().len();
                    this.carry([&this.port.sending, &node.port.receiving, &drive.pipe], bytes)
                        .await;
                    *drive.put_bytes.lock() += (bytes * SHRINK) as u64;
                    ShardOutput::Done
                }
                ShardOp::Get { into, .. } => {
                    let pipes = [&drive.pipe, &node.port.sending, &this.port.receiving];
                    this.carry(pipes, into.len()).await;
                    ShardOutput::Data(into)
                }
                ShardOp::Delete { .. } => ShardOutput::Done,
                ShardOp::List { .. } => ShardOutput::Entries(Vec::new()),
            })
        };
        served.boxed()
    }
}

impl Clock for Link {
    fn now(&self) -> Duration {
        self.model.now()
    }

    fn unix_time(&self) -> Duration {
        UNIX_TIME_AT_START + self.model.now()
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        self.model.executor.sleep(duration).boxed()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.model.executor.spawn(self.process, task);
    }
}
