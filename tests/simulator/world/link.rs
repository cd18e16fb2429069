//! The environment of one client or keeper: its three traits, over the simulated network.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::channel::mpsc;
use futures::future::{BoxFuture, pending};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use prost::Message;
use sluicefs_client::{
    Clock, Cluster, DeviceAddress, Environment, LinkError, Metadata, Options, ShardOp, ShardOutput,
    Shards,
};
use sluicefs_meta::Sender;
use sluicefs_proto::id::GroupId;
use sluicefs_proto::message::Request;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::nvme::{MAX_TICKETS, ShardCommand};
use sluicefs_proto::shard::ShardError;
use sluicefs_proto::ticket::{SignedTicket, Ticket};

use super::conventions::{address_of, node_at};
use super::network::MAX_LATENESS_MS;
use super::target::{Completion, Reply};
use super::{Event, Machine, Process, World};

/// A call's timeout is this many times that of one command, as it is by default.
const COMMAND_TIMEOUTS_PER_CALL: u32 = 12;
const CATCH_WITHIN: Duration = Duration::from_secs(5);

pub struct Link {
    world: Arc<World>,
    machine: Machine,
    pub process: Process,
    tickets: Mutex<Arc<Vec<Ticket>>>,
    /// The newest session that it has been given.
    session: Arc<AtomicU64>,
    /// How many queries it has sent.
    pub queries: AtomicU64,
    pub hold: Mutex<Hold>,
}

/// Keeps chosen requests and puts on their way for as long as a scenario wants.
#[derive(Default)]
pub struct Hold {
    pub catches: Option<fn(&Ask) -> bool>,
    /// A node.
    pub catches_puts_to: Option<usize>,
    pub caught: Vec<Box<dyn FnOnce() + Send>>,
}

/// What the leader is asked in the end.
pub fn unrelayed(ask: &Ask) -> Cow<'_, Ask> {
    match ask {
        Ask::Relay(request) => Cow::Owned(Request::decode(&request[..]).unwrap().ask.unwrap()),
        ask => Cow::Borrowed(ask),
    }
}

impl Link {
    pub fn new(world: &Arc<World>, machine: Machine, process: Process) -> Arc<Self> {
        let (tickets, session, queries, hold) = Default::default();
        Arc::new(Self {
            world: Arc::clone(world),
            machine,
            process,
            tickets,
            session,
            queries,
            hold,
        })
    }

    pub fn cluster(self: &Arc<Self>, options: Options) -> Cluster {
        let seed = self.world.pick(0..u64::MAX);
        let environment = Environment::new(self.clone(), self.clone(), self.clone(), seed);
        let nodes = (0..self.world.settings.nodes).map(address_of).collect();
        Cluster::new(environment, nodes, options).unwrap()
    }

    pub fn session(&self) -> u64 {
        self.session.load(Ordering::Relaxed)
    }

    pub async fn wait_for_catch(&self, what: &str) {
        self.world.wait_for(what, CATCH_WITHIN, || !self.hold.lock().caught.is_empty()).await;
    }

    /// Stops catching, and delivers what was caught.
    pub fn release(&self) {
        std::mem::take(&mut *self.hold.lock()).caught.into_iter().for_each(|deliver| deliver());
    }

    /// Whether the connection breaks as the message leaves, which doesn't stop the message.
    fn breaks(&self, node: usize) -> bool {
        let weather = self.world.weather_between(self.machine, Machine::Node(node));
        self.world.pick(0..1000) < weather.loss
    }
}

impl Metadata for Link {
    fn call(
        &self,
        node: SocketAddr,
        group: GroupId,
        ask: Ask,
    ) -> BoxFuture<'static, Result<Answer, LinkError>> {
        let (world, from, node) = (Arc::clone(&self.world), self.machine, node_at(node));
        let sender =
            if matches!(from, Machine::Client(_)) { Sender::administrator() } else { Sender::Node };
        self.queries.fetch_add(matches!(ask, Ask::Query(_)).into(), Ordering::Relaxed);
        if matches!(ask, Ask::Relay(_)) {
            world.count(Event::RequestRelayed);
        }
        let is_caught = self.hold.lock().catches.is_some_and(|catches| catches(&unrelayed(&ask)));
        let (answer, mut answers) = mpsc::unbounded();
        if self.breaks(node) {
            let _ = answer.unbounded_send(Err(LinkError::Broken("it was reset".into())));
        }
        let deliver = move || {
            let back = Arc::clone(&world);
            world.serve_request(node, group, sender, ask, move |result| {
                back.send(Machine::Node(node), from, move || drop(answer.unbounded_send(result)));
            });
        };
        if is_caught {
            self.hold.lock().caught.push(Box::new(deliver));
        } else {
            self.world.send(from, Machine::Node(node), deliver);
        }
        let session = Arc::clone(&self.session);
        async move {
            let Some(result) = answers.next().await else { return pending().await };
            if let Ok(Answer::Session(opened)) = &result {
                session.store(opened.id, Ordering::Relaxed);
            }
            result
        }
        .boxed()
    }
}

impl Shards for Link {
    fn present(&self, ticket: SignedTicket) {
        let ticket = self.world.ticket_key.verify(&ticket).expect("nodes sign every ticket");
        let mut tickets = self.tickets.lock();
        let tickets = Arc::make_mut(&mut tickets);
        tickets.retain(|held| !held.same_grant(&ticket));
        if tickets.len() == MAX_TICKETS {
            tickets.remove(0);
        }
        tickets.push(ticket);
    }

    fn submit(
        &self,
        to: DeviceAddress,
        op: ShardOp,
    ) -> BoxFuture<'static, Result<ShardOutput, ShardError>> {
        let (world, from, node) = (Arc::clone(&self.world), self.machine, node_at(to.target));
        let length = |bytes: &[u8]| u32::try_from(bytes.len()).unwrap();
        let (mut sent, mut buffer) = (Arc::<[u8]>::default(), None);
        let command = match op {
            ShardOp::Put { shard, generation, payload } => {
                world.absorb(payload.trailer());
                sent = [payload.data(), payload.trailer()].concat().into();
                ShardCommand::Put { shard, generation, data_bytes: length(payload.data()) }
            }
            ShardOp::Get { shard, offset, into } => {
                ShardCommand::Get { shard, offset, length: length(buffer.insert(into)) }
            }
            ShardOp::Delete { shard, generation } => ShardCommand::Delete { shard, generation },
            ShardOp::List { from } => ShardCommand::List { from },
        };
        let (complete, mut completions) = mpsc::unbounded::<Completion>();
        let (give_up, breaks) = (complete.clone(), self.breaks(node));
        let stall = world.settings.timeout / COMMAND_TIMEOUTS_PER_CALL;
        let timeout = if breaks { Duration::ZERO } else { stall };
        world.executor.after(timeout, move || {
            drop(give_up.unbounded_send(Err(ShardError::Unreachable)));
        });

        let (tickets, given_up) = (Arc::clone(&self.tickets.lock()), world.now() + timeout);
        let is_put = matches!(command, ShardCommand::Put { .. });
        let is_caught = is_put && self.hold.lock().catches_puts_to == Some(node);
        let deliver = move || {
            let back = Arc::clone(&world);
            world.serve_command((node, to.device), &tickets, (command, &sent), move |completion| {
                if is_put && completion.is_ok() && back.now() > given_up {
                    back.count(Event::PutLandedLate);
                }
                let deliver = move || drop(complete.unbounded_send(completion));
                back.send(Machine::Node(node), from, deliver);
            });
        };
        if is_caught {
            self.hold.lock().caught.push(Box::new(deliver));
        } else if breaks {
            self.world.executor.after(self.world.millis(0..MAX_LATENESS_MS), deliver);
        } else {
            self.world.send(from, Machine::Node(node), deliver);
        }
        async move {
            Ok(match completions.next().await.expect("its timeout completes it")? {
                Reply::Done => ShardOutput::Done,
                Reply::Entries(entries) => ShardOutput::Entries(entries),
                Reply::Data(data) => {
                    let mut buffer = buffer.expect("only a get gives data");
                    buffer.copy_from_slice(&data);
                    ShardOutput::Data(buffer)
                }
            })
        }
        .boxed()
    }
}

impl Clock for Link {
    fn now(&self) -> Duration {
        self.world.clock_of(self.machine)
    }

    fn unix_time(&self) -> Duration {
        self.world.unix_time(self.machine)
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        self.world.sleep_on(self.machine, duration).boxed()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.world.executor.spawn(self.process, task);
    }
}
