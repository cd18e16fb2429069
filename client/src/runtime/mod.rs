//! The real environment: the client's own I/O threads. A forked child has none of them.
//!
//! Each thread polls its own fabric connections and runs tasks from a shared executor. The first
//! also has the control connections and the timers. They end when the environment is dropped.

mod control;
mod thread;
mod timers;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use async_executor::Executor;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use sluicefs_fabric::{DeviceAddress, HostOptions, ShardOp, ShardOutput};
use sluicefs_proto::checksum::crc32c;
use sluicefs_proto::id::GroupId;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::nvme::Port;
use sluicefs_proto::shard::ShardError;
use sluicefs_proto::ticket::SignedTicket;

use self::control::Dialer;
use self::thread::{Job, Mailbox};
use self::timers::Timers;
use crate::environment::{Clock, Environment, LinkError, Metadata, Shards};
use crate::error::Error;
use crate::fork::between_forks;
use crate::options::{Access, Options};

struct Runtime {
    mailboxes: Vec<Arc<Mailbox>>,
    next_thread: AtomicUsize,
    /// The threads own it, so that its tasks, which may hold this, go when they do.
    executor: Weak<Executor<'static>>,
    timers: Arc<Timers>,
    started: Instant,
}

pub fn start(access: &Access, options: &Options) -> Result<Environment, Error> {
    // Libraries set themselves up on first use, under locks that a child must not inherit.
    between_forks(|| {
        std::hint::black_box(crc32c(&[0]));
        start_threads(access, options)
    })
}

fn start_threads(access: &Access, options: &Options) -> Result<Environment, Error> {
    let failed = |error: std::io::Error| Error::Setup(format!("can't start the client: {error}"));
    let dialer = Dialer::new(access).map_err(|error| Error::Setup(error.to_string()))?;
    let executor = Arc::new(Executor::new());
    let mut runtime = Runtime {
        mailboxes: Vec::new(),
        next_thread: AtomicUsize::new(0),
        executor: Arc::downgrade(&executor),
        timers: Arc::default(),
        started: Instant::now(),
    };
    let host = HostOptions {
        digests: options.digests,
        transport: options.transport,
        traffic_class: options.traffic_class,
        ..HostOptions::default()
    };
    for number in 0..options.io_threads.max(1) {
        let timers = (number == 0).then(|| Arc::clone(&runtime.timers));
        let spawned =
            thread::spawn(number, Arc::clone(&executor), dialer.clone(), host.clone(), timers);
        runtime.mailboxes.push(spawned.map_err(failed)?);
    }
    let seed = getrandom::u64().map_err(|error| failed(error.into()))?;
    let runtime = Arc::new(runtime);
    Ok(Environment::new(runtime.clone(), runtime.clone(), runtime, seed))
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.mailboxes.iter().for_each(|mailbox| mailbox.post(Job::Stop));
    }
}

impl Metadata for Runtime {
    fn call(
        &self,
        node: SocketAddr,
        group: GroupId,
        ask: Ask,
    ) -> BoxFuture<'static, Result<Answer, LinkError>> {
        let (reply, answer) = oneshot::channel();
        self.mailboxes[0].post(Job::Call { node, group, ask, reply });
        let stopped = |_| Err(LinkError::Broken("the client has stopped".into()));
        answer.map(move |answer| answer.unwrap_or_else(stopped)).boxed()
    }
}

impl Shards for Runtime {
    fn present(&self, ticket: SignedTicket) {
        self.mailboxes.iter().for_each(|mailbox| mailbox.post(Job::Present(ticket)));
    }

    fn route(&self, target: SocketAddr, ports: &[Port]) {
        self.mailboxes.iter().for_each(|mailbox| mailbox.post(Job::Route(target, ports.to_vec())));
    }

    fn withdraw(&self) {
        self.mailboxes.iter().for_each(|mailbox| mailbox.post(Job::Withdraw));
    }

    fn submit(
        &self,
        to: DeviceAddress,
        op: ShardOp,
    ) -> BoxFuture<'static, Result<ShardOutput, ShardError>> {
        let (reply, output) = oneshot::channel();
        let thread = self.next_thread.fetch_add(1, Ordering::Relaxed) % self.mailboxes.len();
        self.mailboxes[thread].post(Job::Submit { to, op, reply });
        output.map(|output| output.unwrap_or(Err(ShardError::Unreachable))).boxed()
    }
}

impl Clock for Runtime {
    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn unix_time(&self) -> Duration {
        SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
    }

    fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        self.timers.sleep_until(Instant::now() + duration, Arc::clone(&self.mailboxes[0])).boxed()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        if let Some(executor) = self.executor.upgrade() {
            executor.spawn(task).detach();
        }
    }
}
