//! One I/O thread: it runs tasks, starts the I/O that they ask for, and sleeps on its sockets.

use std::io;
use std::net::SocketAddr;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::{AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::process::abort;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use async_executor::Executor;
use crossbeam::queue::SegQueue;
use futures::channel::oneshot;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::event::{EventfdFlags, eventfd};
use sluicefs_fabric::{DeviceAddress, Host, HostOptions, ShardOp, ShardOutput};
use sluicefs_proto::id::GroupId;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::nvme::Port;
use sluicefs_proto::shard::ShardError;
use sluicefs_proto::ticket::SignedTicket;

use super::control::{Control, Dialer, Reply};
use super::timers::Timers;
use crate::fork::{between_forks, close_in_children};
use crate::lock::Mutex;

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
    Withdraw,
    Stop,
}

/// The way to one thread. Each job has a caller that waits for it, which bounds the queue.
pub struct Mailbox {
    jobs: SegQueue<Job>,
    state: AtomicU8,
    /// An eventfd that is never read: each write is an edge, and its count can't be used up.
    waker: OwnedFd,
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
            rustix::io::write(&self.waker, &1u64.to_ne_bytes()).expect("an eventfd can be written");
        }
    }
}

/// All that a thread owns descriptors through. It is locked only [`between_forks`].
struct Sockets {
    control: Control,
    host: Host<ShardReply>,
}

struct IoThread {
    mailbox: Arc<Mailbox>,
    poll: Poll,
    sockets: Arc<Mutex<Sockets>>,
    timers: Option<Arc<Timers>>,
}

/// Call it [`between_forks`].
pub fn spawn(
    number: usize,
    executor: Arc<Executor<'static>>,
    dialer: Dialer,
    options: HostOptions,
    timers: Option<Arc<Timers>>,
) -> io::Result<Arc<Mailbox>> {
    let poll = Poll::new()?;
    let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let fixed = [poll.as_raw_fd(), waker.as_raw_fd()];
    poll.registry().register(&mut SourceFd(&fixed[1]), Token(WAKE_TOKEN), Interest::READABLE)?;
    let mailbox = Arc::new(Mailbox { jobs: SegQueue::new(), state: AtomicU8::new(RUNNING), waker });
    let sockets = Arc::new(Mutex::new(Sockets {
        control: Control::new(poll.registry().try_clone()?, dialer),
        host: Host::new(poll.registry().try_clone()?, WAKE_TOKEN + 1, options),
    }));
    let watched = Arc::downgrade(&sockets);
    close_in_children(move || {
        let sockets = watched.upgrade()?;
        let Sockets { control, host } = &*sockets.lock();
        Some(control.descriptors().chain(host.descriptors()).chain(fixed).collect())
    });
    let mut thread = IoThread { mailbox: Arc::clone(&mailbox), poll, sockets, timers };
    std::thread::Builder::new().name(format!("client-io-{number}")).spawn(move || {
        // Without this thread every call would wait for ever, its timeout included.
        catch_unwind(AssertUnwindSafe(|| thread.run(&executor))).unwrap_or_else(|_| abort());
        between_forks(|| drop(thread));
    })?;
    Ok(mailbox)
}

impl IoThread {
    fn run(&mut self, executor: &Executor) {
        let waker = Waker::from(Arc::clone(&self.mailbox));
        let mut tasks = pin!(executor.run(std::future::pending::<()>()));
        let mut events = Events::with_capacity(EVENTS);
        loop {
            self.mailbox.state.store(RUNNING, Ordering::SeqCst);
            let _ = tasks.as_mut().poll(&mut Context::from_waker(&waker));
            let now = Instant::now();
            let timer = self.timers.as_ref().and_then(|timers| timers.fire(now));
            let turn = between_forks(|| self.sockets.lock().turn(now, &events, &self.mailbox));
            let Continue(deadline) = turn else { return };
            self.wait(&mut events, deadline.into_iter().chain(timer).min());
        }
    }

    fn wait(&mut self, events: &mut Events, deadline: Option<Instant>) {
        let state = &self.mailbox.state;
        let idle =
            state.compare_exchange(RUNNING, SLEEPING, Ordering::SeqCst, Ordering::SeqCst).is_ok();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match self.poll.poll(events, if idle { timeout } else { Some(Duration::ZERO) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => events.clear(),
            polled => polled.expect("a valid epoll descriptor can be waited on"),
        }
    }
}

impl Sockets {
    /// Goes on with when it must next be called.
    fn turn(
        &mut self,
        now: Instant,
        events: &Events,
        mailbox: &Mailbox,
    ) -> ControlFlow<(), Option<Instant>> {
        let Self { control, host } = self;
        for event in events {
            match event.token().0 {
                WAKE_TOKEN => {}
                ..WAKE_TOKEN => control.handle_event(now, event.token()),
                _ => host.handle_event(event),
            }
        }
        while let Some(job) = mailbox.jobs.pop() {
            match job {
                Job::Call { node, group, ask, reply } => control.call(now, node, group, ask, reply),
                Job::Submit { to, op, reply } => host.submit(now, to, op, reply),
                Job::Present(ticket) => host.present(ticket),
                Job::Route(target, ports) => host.route(target, &ports),
                Job::Withdraw => host.withdraw(|reply| !reply.is_canceled()),
                Job::Stop => return Break(()),
            }
        }
        let deadlines = [control.drive(now), host.drive(now)];
        while let Some((reply, result)) = host.poll_completion() {
            // The caller may have stopped waiting.
            drop(reply.send(result));
        }
        Continue(deadlines.into_iter().flatten().min())
    }
}
