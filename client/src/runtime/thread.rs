//! One I/O thread: it runs tasks, starts the I/O that they ask for, and sleeps on its sockets.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use async_executor::Executor;
use crossbeam::queue::SegQueue;
use futures::channel::oneshot;
use mio::{Events, Poll, Token};
use sluicefs_fabric::{DeviceAddress, Host, HostOptions, ShardOp, ShardOutput};
use sluicefs_proto::id::GroupId;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::nvme::Port;
use sluicefs_proto::shard::ShardError;
use sluicefs_proto::ticket::SignedTicket;

use super::control::{Control, Dialer, Reply};
use super::timers::Timers;

/// Control connections have the tokens below this one, and the fabric those above.
const WAKE_TOKEN: usize = usize::MAX / 4;
const EVENTS: usize = 256;

const RUNNING: u8 = 0;
const WOKEN: u8 = 1;
const SLEEPING: u8 = 2;

type ShardReply = oneshot::Sender<Result<ShardOutput, ShardError>>;

pub enum Job {
    Call { node: SocketAddr, group: GroupId, ask: Ask, reply: Reply },
    Submit { to: DeviceAddress, op: ShardOp, reply: ShardReply },
    Present(SignedTicket),
    Route(SocketAddr, Vec<Port>),
    Stop,
}

/// The way to one thread. Each job has a caller that waits for it, which bounds the queue.
pub struct Mailbox {
    jobs: SegQueue<Job>,
    state: AtomicU8,
    waker: mio::Waker,
}

impl Mailbox {
    pub fn post(self: &Arc<Self>, job: Job) {
        self.jobs.push(job);
        self.wake_by_ref();
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    /// Makes a system call only if the thread is asleep.
    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, Ordering::SeqCst) == SLEEPING {
            self.waker.wake().expect("an eventfd can be written");
        }
    }
}

struct IoThread {
    mailbox: Arc<Mailbox>,
    poll: Poll,
    control: Control,
    host: Host<ShardReply>,
    timers: Option<Arc<Timers>>,
}

pub fn spawn(
    number: usize,
    executor: Arc<Executor<'static>>,
    dialer: Dialer,
    options: HostOptions,
    timers: Option<Arc<Timers>>,
) -> io::Result<Arc<Mailbox>> {
    let poll = Poll::new()?;
    let waker = mio::Waker::new(poll.registry(), Token(WAKE_TOKEN))?;
    let mailbox = Arc::new(Mailbox { jobs: SegQueue::new(), state: AtomicU8::new(RUNNING), waker });
    let thread = IoThread {
        mailbox: Arc::clone(&mailbox),
        control: Control::new(poll.registry().try_clone()?, dialer),
        host: Host::new(poll.registry().try_clone()?, WAKE_TOKEN + 1, options),
        poll,
        timers,
    };
    std::thread::Builder::new()
        .name(format!("client-io-{number}"))
        .spawn(move || thread.run(&executor))?;
    Ok(mailbox)
}

impl IoThread {
    fn run(mut self, executor: &Executor) {
        let waker = Waker::from(Arc::clone(&self.mailbox));
        let mut tasks = pin!(executor.run(std::future::pending::<()>()));
        let mut events = Events::with_capacity(EVENTS);
        loop {
            self.mailbox.state.store(RUNNING, Ordering::SeqCst);
            let _ = tasks.as_mut().poll(&mut Context::from_waker(&waker));
            let now = Instant::now();
            while let Some(job) = self.mailbox.jobs.pop() {
                match job {
                    Job::Call { node, group, ask, reply } => {
                        self.control.call(now, node, group, ask, reply)
                    }
                    Job::Submit { to, op, reply } => self.host.submit(now, to, op, reply),
                    Job::Present(ticket) => self.host.present(ticket),
                    Job::Route(target, ports) => self.host.route(target, &ports),
                    Job::Stop => return,
                }
            }
            let deadline = self.drive(now);
            self.wait(&mut events, deadline);
        }
    }

    /// Returns when it must next be called.
    fn drive(&mut self, now: Instant) -> Option<Instant> {
        let timer = self.timers.as_ref().and_then(|timers| timers.fire(now));
        let deadlines = [timer, self.control.drive(now), self.host.drive(now)];
        self.complete();
        deadlines.into_iter().flatten().min()
    }

    fn complete(&mut self) {
        while let Some((reply, result)) = self.host.poll_completion() {
            // The caller may have stopped waiting.
            drop(reply.send(result));
        }
    }

    fn wait(&mut self, events: &mut Events, deadline: Option<Instant>) {
        let state = &self.mailbox.state;
        let idle =
            state.compare_exchange(RUNNING, SLEEPING, Ordering::SeqCst, Ordering::SeqCst).is_ok();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match self.poll.poll(events, if idle { timeout } else { Some(Duration::ZERO) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            polled => polled.expect("a valid epoll descriptor can be waited on"),
        }
        state.store(RUNNING, Ordering::SeqCst);
        let now = Instant::now();
        for event in events.iter() {
            match event.token().0 {
                WAKE_TOKEN => {}
                ..WAKE_TOKEN => self.control.handle_event(now, event.token()),
                _ => self.host.handle_event(now, event),
            }
        }
        self.complete();
    }
}
