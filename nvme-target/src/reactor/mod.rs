//! A reactor: one thread that owns some connections, a lane to every device, the stores of some
//! devices, and its buffers. It runs each piece of work to completion and never waits inside one.

mod buffers;
mod connection;
mod errands;
mod listener;
mod mailbox;
mod pacer;
mod parts;
mod request;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use mio::{Events, Token};
use slab::Slab;
use sluicefs_fabric::Buffer;
use sluicefs_fabric::target::TargetQueue;
use sluicefs_fabric::transport::{Acceptor, Incoming, Queue};
use sluicefs_proto::nvme::ShardCommand;
use sluicefs_proto::shard::ShardError;

use self::buffers::Buffers;
pub(crate) use self::buffers::MIN_BUFFER_BYTES;
use self::connection::Connection;
pub(crate) use self::errands::Errands;
use self::errands::NO_CONNECTION;
pub(crate) use self::listener::Listener;
pub(crate) use self::mailbox::Mailbox;
use self::mailbox::{MAILBOX_MESSAGES, Message, Post};
use self::pacer::Pacer;
pub(crate) use self::parts::{Attachment, Parts};
use self::request::Work;
use crate::TargetConfig;
use crate::controller::{Catalog, Endpoint};
use crate::device::IoKind;
use crate::store::{ChecksumCache, Finished, Job, Reply, Stop, Store};

/// Timers count ticks, not the clock, so a target that was paused does not blame its hosts.
const TICK: Duration = Duration::from_millis(250);

/// The longest that one busy connection keeps a spinning reactor from the events of the others.
const MAX_PEEKING: Duration = Duration::from_micros(50);

/// How much a lane finishes before the sockets get their turn. Less makes sends too short.
const LANE_TURN_BYTES: usize = 512 << 10;

/// A reactor has this many bytes of buffers for each that it has of cached checksums.
const BUFFERS_TO_CHECKSUMS: usize = 8;

/// Connections have their keys as tokens. The mailbox and the devices need only end a sleep.
const LISTENER: Token = Token(usize::MAX - 1);
const WAKE: Token = Token(usize::MAX - 2);
const ACCEPTOR: Token = Token(usize::MAX - 3);

/// Says where a job's answer goes, and which device it is for.
#[derive(Clone, Copy)]
struct Tag {
    reactor: u16,
    connection: u16,
    request: u16,
    device: u16,
}

impl From<Tag> for u64 {
    fn from(tag: Tag) -> Self {
        zerocopy::transmute!([tag.reactor, tag.connection, tag.request, tag.device])
    }
}

impl From<u64> for Tag {
    fn from(word: u64) -> Self {
        let [reactor, connection, request, device]: [u16; 4] = zerocopy::transmute!(word);
        Self { reactor, connection, request, device }
    }
}

pub(crate) struct Reactor {
    index: u16,
    catalog: Arc<Catalog>,
    poller: mio::Poll,
    listener: Option<Listener>,
    devices: Vec<Attachment>,
    post: Post,
    /// Takes the answers of jobs that belong to no connection.
    errands: mpsc::Sender<Result<Reply, ShardError>>,
    connections: Slab<Connection<Queue>>,
    acceptor: Acceptor,
    /// The connections that are due a turn.
    scheduled: VecDeque<usize>,
    /// The connections that wait for a buffer. Each gets one, then goes to the back.
    line: VecDeque<usize>,
    buffers: Buffers,
    checksums: ChecksumCache,
    pacer: Pacer,
    /// The connection that last had a turn, and so the likeliest to bring more.
    latest: usize,
}

impl Reactor {
    /// Call it on the reactor's own thread, once that is pinned, so that its memory is local.
    pub fn new(
        index: u16,
        parts: Parts,
        catalog: Arc<Catalog>,
        mailboxes: Arc<[Mailbox]>,
        errands: mpsc::Sender<Result<Reply, ShardError>>,
        config: &TargetConfig,
    ) -> io::Result<Self> {
        let buffer_bytes = config.buffer_bytes / config.reactors;
        let buffers = Buffers::new(buffer_bytes, !config.cores.is_empty());
        let acceptor =
            Acceptor::new(parts.poller.registry(), ACCEPTOR, buffers.pool.clone(), catalog.queue)?;
        Ok(Self {
            acceptor,
            index,
            catalog,
            poller: parts.poller,
            listener: parts.listener,
            devices: parts.devices,
            post: Post::new(mailboxes),
            errands,
            connections: Slab::new(),
            scheduled: VecDeque::new(),
            line: VecDeque::new(),
            buffers,
            checksums: ChecksumCache::new(buffer_bytes / BUFFERS_TO_CHECKSUMS),
            latest: 0,
            pacer: Pacer::new(config.poll),
        })
    }

    /// Serves until it is told to stop.
    pub fn run(mut self) {
        let mut events = Events::with_capacity(256);
        let mut next_tick = Instant::now() + TICK;
        let (mut busy, mut polled) = (true, Instant::now());
        while !self.mailbox().is_stopping() {
            let now = Instant::now();
            let sleeps = !busy
                && !self.pacer.should_spin(now)
                && self.acceptor.may_sleep()
                && self.mailbox().may_sleep();
            let timeout =
                if sleeps { next_tick.saturating_duration_since(now) } else { Duration::ZERO };
            if !busy && !sleeps && now < polled + MAX_PEEKING && self.peek() {
                events.clear();
            } else {
                polled = now;
                match self.poller.poll(&mut events, Some(timeout)) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => events.clear(),
                    result => result.expect("a reactor's epoll set is valid"),
                }
            }
            self.mailbox().woke();
            let now = if sleeps { Instant::now() } else { now };
            events.iter().for_each(|event| self.handle_event(event));
            if now >= next_tick {
                next_tick = now + TICK;
                self.tick();
            }
            if self.turn() {
                self.pacer.note_work(now);
            }
            busy = self.post.deliver() || self.has_work();
        }
        self.listener = None;
        self.connections.clear();
        self.devices.drain(..).filter_map(|device| device.store).for_each(Store::close);
    }

    /// Returns whether the latest connection has news, and is now scheduled.
    fn peek(&mut self) -> bool {
        let queue = self.connections.get_mut(self.latest).and_then(Connection::queue);
        let has_news = queue.is_some_and(|queue| queue.peek());
        if has_news {
            self.schedule(self.latest);
        }
        has_news
    }

    fn mailbox(&self) -> &Mailbox {
        &self.post.mailboxes[usize::from(self.index)]
    }

    fn has_work(&self) -> bool {
        (!self.scheduled.is_empty() && !self.buffers.capsules_are_full())
            || self.listener.as_ref().is_some_and(|listener| listener.ready)
            || self.devices.iter().any(Attachment::must_be_polled)
    }

    fn handle_event(&mut self, event: &mio::event::Event) {
        match (event.token(), &mut self.listener) {
            (LISTENER, Some(listener)) => listener.ready = true,
            (ACCEPTOR, _) => self.acceptor.handle_event(),
            (Token(key), _) => {
                if let Some(queue) = self.connections.get_mut(key).and_then(Connection::queue) {
                    queue.handle_event(event);
                    self.schedule(key);
                }
            }
        }
    }

    /// Does a bounded share of every kind of work. Returns whether there was any.
    fn turn(&mut self) -> bool {
        if let Some(listener) = self.listener.as_mut().filter(|listener| listener.ready) {
            listener.accept(self.catalog.queue, &mut self.post);
        }
        self.acceptor.poll(|Token(key)| {
            if let Some(connection) = self.connections.get_mut(key)
                && !std::mem::replace(&mut connection.scheduled, true)
            {
                self.scheduled.push_back(key);
            }
        });
        let mut worked = false;
        for _ in 0..MAILBOX_MESSAGES {
            match self.mailbox().take() {
                Some(Message::Job(job)) => self.route(job),
                Some(Message::Connection(incoming)) => self.adopt(incoming),
                Some(Message::Inspect(device, look)) => {
                    look(
                        self.devices[usize::from(device)].store.as_ref().expect("it is the owner"),
                    );
                }
                Some(Message::Attach(device, done)) => {
                    if let Err(error) = device.register(self.poller.registry()) {
                        tracing::error!("a reactor can't wait on a new device: {error}");
                        self.catalog.devices.get(self.catalog.devices.count()).mark_failed();
                    }
                    self.devices.push(*device);
                    _ = done.send(());
                }
                None => break,
            }
            worked = true;
        }
        worked |= self.poll_devices();
        for at in 0..self.scheduled.len() {
            self.read(self.scheduled[at]);
        }
        worked |= !self.scheduled.is_empty();
        for _ in 0..self.scheduled.len() {
            let key = self.scheduled.pop_front().expect("it was counted");
            self.write(key);
        }
        // Another connection reads first next time, in case capsules fill up before the last.
        self.scheduled.rotate_left(self.scheduled.len().min(1));
        self.lend_buffers();
        worked
    }

    fn adopt(&mut self, incoming: Incoming) {
        let (key, options) = (self.connections.vacant_key(), self.catalog.queue);
        let Some(entrant) = incoming.peer().and_then(|peer| self.catalog.gate.enter(peer)) else {
            self.mailbox().connections.fetch_sub(1, Relaxed);
            return;
        };
        match self.acceptor.accept(incoming, Token(key)) {
            Ok(queue) => {
                let connection = u16::try_from(key).expect("connections are capped");
                let tag = Tag { reactor: self.index, connection, request: 0, device: 0 };
                let endpoint =
                    Endpoint::new(Arc::clone(&self.catalog), entrant, queue.descriptor_support());
                self.connections.insert(Connection::new(
                    queue,
                    endpoint,
                    tag,
                    options.queue_entries,
                ));
                self.schedule(key);
            }
            Err(error) => {
                tracing::info!("could not take a host's connection: {error}");
                self.mailbox().connections.fetch_sub(1, Relaxed);
            }
        }
    }

    fn schedule(&mut self, key: usize) {
        if !std::mem::replace(&mut self.connections[key].scheduled, true) {
            self.scheduled.push_back(key);
        }
    }

    fn read(&mut self, key: usize) {
        self.latest = key;
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let now_unix_ms = u64::try_from(since_epoch.as_millis()).unwrap_or(u64::MAX);
        while let Some(work) = self.connections[key].read(&mut self.buffers, now_unix_ms) {
            self.begin(work);
        }
        self.join_line(key);
        self.lend_buffers();
        // The devices start on this connection's commands while the next connection is read.
        if self.devices.iter().any(|device| device.store_stirred || device.lane_stirred) {
            self.poll_devices();
        }
    }

    fn write(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        let mailbox = &self.post.mailboxes[usize::from(self.index)];
        if connection.is_admin() && !std::mem::replace(&mut connection.counted_as_admin, true) {
            mailbox.admin_queues.fetch_add(1, Relaxed);
        }
        connection.flush(&mut self.buffers);
        if connection.is_finished() {
            mailbox.admin_queues.fetch_sub(connection.counted_as_admin.into(), Relaxed);
            mailbox.connections.fetch_sub(1, Relaxed);
            self.connections.remove(key);
            return self.line.retain(|waiting| *waiting != key);
        }
        connection.scheduled = false;
        if connection.has_work() {
            self.schedule(key);
        }
        self.join_line(key);
    }

    fn join_line(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        if !connection.in_line && connection.wanted_bytes(&self.buffers).is_some() {
            connection.in_line = true;
            self.line.push_back(key);
        }
    }

    /// Nobody passes the head of the line, so small requests cannot starve a large one.
    fn lend_buffers(&mut self) {
        while let Some(&key) = self.line.front() {
            let connection = &mut self.connections[key];
            match connection.wanted_bytes(&self.buffers) {
                Some(bytes) if !self.buffers.can_lend(bytes) => return,
                Some(_) => {
                    let work = connection.lend(&mut self.buffers);
                    self.line.rotate_left(1);
                    self.schedule(key);
                    work.into_iter().for_each(|work| self.begin(work));
                }
                None => {
                    connection.in_line = false;
                    self.line.pop_front();
                }
            }
        }
    }

    fn begin(&mut self, work: Work) {
        match work {
            Work::Job(job) => {
                let is_get = matches!(job.command, ShardCommand::Get { .. });
                self.pacer.note_command(is_get.then(|| job.command.transfer_bytes()));
                self.route(job);
            }
            Work::Block(io) if io.spans.is_empty() => {
                self.finish_block(io.tag, io.kind, io.buffer, Ok(()))
            }
            Work::Block(io) => {
                let read = io.buffer.as_ref().filter(|_| io.kind == IoKind::Read);
                self.pacer.note_command(read.map(|buffer| buffer.len()));
                let device = &mut self.devices[usize::from(Tag::from(io.tag).device)];
                device.lane.submit_block(io);
                device.lane_stirred = true;
            }
        }
    }

    fn finish_block(
        &mut self,
        tag: u64,
        kind: IoKind,
        buffer: Option<Buffer>,
        result: io::Result<()>,
    ) {
        let (tag, buffers) = (Tag::from(tag), &mut self.buffers);
        let key = usize::from(tag.connection);
        match self.connections[key].finish_block(tag, kind, buffer, result, buffers) {
            Some(flush) => self.route(flush),
            None => self.schedule(key),
        }
    }

    fn route(&mut self, job: Job) {
        let (tag, stop) = (Tag::from(job.tag), job.next_stop());
        let device = &mut self.devices[usize::from(tag.device)];
        let (key, request) = (usize::from(tag.connection), usize::from(tag.request));
        let reactor = if stop == Stop::Store { device.owner } else { tag.reactor };
        if reactor != self.index {
            return self.post.send(reactor.into(), Message::Job(job));
        }
        match stop {
            Stop::Store => {
                device.had_put |= matches!(job.command, ShardCommand::Put { .. });
                device.store.as_mut().expect("a device's owner has its store").submit(job);
            }
            Stop::Lane => device.lane.submit(job, &self.checksums),
            Stop::Pool if tag.connection == NO_CONNECTION => return,
            // If nobody listens, the target is stopping.
            Stop::Submitter if tag.connection == NO_CONNECTION => {
                return drop(self.errands.send(job.into_result()));
            }
            Stop::Pool => self.connections[key].release(request, &mut self.buffers),
            Stop::Submitter => {
                let result = job.into_result().map_err(Into::into);
                self.connections[key].finish(request, result, &mut self.buffers);
            }
        }
        match stop {
            Stop::Store => device.store_stirred = true,
            Stop::Lane => device.lane_stirred = true,
            Stop::Pool | Stop::Submitter => self.schedule(key),
        }
    }

    /// Polls every lane and store once. Returns whether any job moved.
    fn poll_devices(&mut self) -> bool {
        let mut worked = false;
        for index in 0..self.devices.len() {
            // Stores go first and last: for the jobs that need a lane, and for those that had one.
            worked |= self.poll_store(index);
            worked |= self.poll_lane(index);
            worked |= self.poll_store(index);
        }
        worked
    }

    fn poll_store(&mut self, index: usize) -> bool {
        let mut worked = false;
        while let Some(store) = &mut self.devices[index].store {
            let job = store.poll();
            store.time_reads();
            self.catalog
                .devices
                .get(index.try_into().expect("devices are few"))
                .publish(store.usage());
            let Some(job) = job else { break };
            worked = true;
            self.route(job);
        }
        self.devices[index].store_stirred = false;
        worked
    }

    fn poll_lane(&mut self, index: usize) -> bool {
        let (mut worked, mut handled_bytes) = (false, 0);
        while let Some(finished) = self.devices[index].lane.poll(&mut self.checksums) {
            worked = true;
            match finished {
                Finished::Job(job) => {
                    if job.next_stop() == Stop::Submitter {
                        handled_bytes += job.command.transfer_bytes();
                    }
                    self.route(job);
                }
                Finished::Block { tag, kind, buffer, result } => {
                    handled_bytes += buffer.as_ref().map_or(0, |buffer| buffer.len());
                    self.finish_block(tag, kind, buffer, result);
                }
            }
            if handled_bytes >= LANE_TURN_BYTES {
                self.devices[index].lane_stirred = true;
                return true;
            }
        }
        self.devices[index].lane_stirred = false;
        worked
    }

    fn tick(&mut self) {
        self.acceptor.tick();
        if let Some(listener) = &mut self.listener {
            listener.ready = true;
        }
        for (device, index) in self.devices.iter_mut().zip(0..) {
            if self.catalog.devices.get(index).is_removed() {
                device.let_go();
            }
            if let (false, Some(store)) = (std::mem::take(&mut device.had_put), &mut device.store) {
                store.settle();
            }
        }
        for (key, connection) in &mut self.connections {
            if connection.tick(TICK, self.catalog.stall_timeout, &mut self.buffers)
                && !std::mem::replace(&mut connection.scheduled, true)
            {
                self.scheduled.push_back(key);
            }
        }
    }
}
