//! One queue pair on a reactor, and the state of each of its requests.
//!
//! ```text
//! command ─▶ controller ─┬─▶ answered at once
//!                        ├─▶ has no data, or has it in its capsule ─────────┐
//!                        └─▶ waits for a buffer ─┬─▶ get, list, read ───────┼─▶ work ─▶ answered
//!                                                └─▶ put, write: receiving ─┘
//! ```

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_fabric::target::{Data, Event, RequestId, TargetQueue};
use sluicefs_fabric::{Buffer, CloseReason};
use sluicefs_proto::nvme::{BlockCommand, Completion, Sqe, Status};

use super::Tag;
use super::buffers::Buffers;
use super::request::{self, Command, Work};
use crate::controller::{Decision, Endpoint};
use crate::device::IoKind;
use crate::store::{Job, Reply};
use crate::volume::{Namespace, Writes};

/// A host that moves less than this in a whole stall timeout of being waited for has stalled.
const LEAST_PROGRESS_BYTES: u64 = 64 << 10;

/// Anyone may ask for logs, so a host that leaves more than this of them unread is told to retry.
const MAX_UNREAD_ANSWER_BYTES: usize = 256 << 10;

pub(super) struct Connection<Q> {
    /// Gone once closed. The rest stays until the last job has come back.
    open: Option<(Q, Endpoint)>,
    /// Its volume, which can't be freed while this has I/O under way on it.
    namespace: Option<Arc<Namespace>>,
    writes: Arc<Writes>,
    /// The reactor and connection for its jobs' tags.
    tag: Tag,
    /// By the index of their id.
    requests: Vec<Option<Request>>,
    /// The requests that wait for a buffer, oldest first.
    waiting: VecDeque<usize>,
    /// The writes that wait for the volume's fence, with their data.
    fenced: VecDeque<(DataRequest, Option<Buffer>)>,
    /// Asynchronous Event Requests.
    held: Vec<RequestId>,
    jobs: usize,
    /// Its part of [`Buffers::lent_bytes`], and how much of that is being sent.
    lent_bytes: usize,
    sending_bytes: usize,
    stalled_for: Duration,
    transferred_at_stall: u64,
    /// The reactor's marks: whether it is due a turn, is in line for a buffer, and has been counted
    /// as an admin queue.
    pub scheduled: bool,
    pub in_line: bool,
    pub counted_as_admin: bool,
}

enum Request {
    /// A command for the controller, whose data is being received.
    Control(Sqe),
    Data(DataRequest),
}

#[derive(Clone, Copy)]
struct DataRequest {
    id: RequestId,
    device: u16,
    command: Command,
    charge: Charge,
    is_job: bool,
}

/// What a request's buffer counts against.
#[derive(Clone, Copy)]
enum Charge {
    None,
    Lent(usize),
    Capsule(usize),
}

impl<Q: TargetQueue> Connection<Q> {
    pub fn new(queue: Q, endpoint: Endpoint, tag: Tag, queue_entries: u16) -> Self {
        Self {
            open: Some((queue, endpoint)),
            namespace: None,
            writes: Arc::default(),
            tag,
            requests: (0..queue_entries).map(|_| None).collect(),
            waiting: VecDeque::new(),
            fenced: VecDeque::new(),
            held: Vec::new(),
            jobs: 0,
            lent_bytes: 0,
            sending_bytes: 0,
            stalled_for: Duration::ZERO,
            transferred_at_stall: 0,
            scheduled: false,
            in_line: false,
            counted_as_admin: false,
        }
    }

    pub fn queue(&mut self) -> Option<&mut Q> {
        self.open.as_mut().map(|(queue, _)| queue)
    }

    pub fn is_admin(&self) -> bool {
        self.open.as_ref().is_some_and(|(_, endpoint)| endpoint.is_admin())
    }

    pub fn has_work(&self) -> bool {
        self.open.as_ref().is_some_and(|(queue, _)| queue.has_work())
    }

    /// Whether it is closed and nothing refers to it.
    pub fn is_finished(&self) -> bool {
        self.open.is_none() && self.jobs == 0
    }

    /// Reads until a command has become work, or the turn is over.
    pub fn read(&mut self, buffers: &mut Buffers, now_unix_ms: u64) -> Option<Work> {
        while !self.fenced.is_empty() && !self.is_fenced() {
            let (request, buffer) = self.fenced.pop_front()?;
            if let Some(work) = self.start(request, buffer, None, buffers) {
                return Some(work);
            }
        }
        loop {
            let (queue, endpoint) = self.open.as_mut()?;
            if endpoint.is_io() && buffers.capsules_are_full() {
                return None;
            }
            let job = match queue.poll()? {
                Event::Command { request, sqe, data: Data::ToReceive(bytes) }
                    if endpoint.needs_data_first(&sqe, bytes) =>
                {
                    self.requests[request.index()] = Some(Request::Control(sqe));
                    queue.receive(request, buffers.pool.take(bytes));
                    None
                }
                Event::Command { request, sqe, data } => {
                    self.command(request, &sqe, data, buffers, now_unix_ms)
                }
                Event::Received { request, buffer, result } => {
                    self.received(request, buffer, result, buffers, now_unix_ms)
                }
                Event::Closed(reason) => {
                    if let CloseReason::Violation(_)
                    | CloseReason::RdmaViolation(_)
                    | CloseReason::Terminated(_) = reason
                    {
                        tracing::info!("closed a host's connection: {reason}");
                    }
                    self.close(buffers);
                    None
                }
            };
            if job.is_some() {
                return job;
            }
        }
    }

    fn command(
        &mut self,
        id: RequestId,
        sqe: &Sqe,
        data: Data,
        buffers: &mut Buffers,
        now_unix_ms: u64,
    ) -> Option<Work> {
        let (queue, endpoint) = self.open.as_mut()?;
        let bytes = if let Data::InCapsule(buffer) = &data { &buffer[..] } else { &[] };
        let (device, command) = match endpoint.handle(sqe, bytes, now_unix_ms) {
            Decision::Shard(device, command) => (device, Command::Shard(command)),
            Decision::Flush(device) => (device, Command::Block(BlockCommand::Flush)),
            Decision::Block(command) => {
                let namespace =
                    self.namespace.as_ref().expect("a volume's queue has its namespace");
                (namespace.device, Command::Block(command))
            }
            Decision::Complete(completion) => {
                queue.complete(id, completion);
                return None;
            }
            Decision::Connected(connect, completion) => {
                if let Some((namespace, writes)) = endpoint.volume() {
                    (self.namespace, self.writes) = (Some(namespace), writes);
                }
                queue.bind(&connect);
                queue.complete(id, completion);
                return None;
            }
            Decision::Send(_) if queue.sending_bytes() > MAX_UNREAD_ANSWER_BYTES => {
                queue.complete(id, Status::COMMAND_INTERRUPTED.into());
                return None;
            }
            Decision::Send(bytes) => {
                let expected = if let Data::ToSend(expected) = data { expected } else { 0 };
                let mut buffer = buffers.pool.take(expected);
                let (used, padding) = buffer.split_at_mut(expected.min(bytes.len()));
                used.copy_from_slice(&bytes[..used.len()]);
                padding.fill(0);
                queue.send(id, buffer, 0..expected, Completion::SUCCESS);
                return None;
            }
            Decision::Hold => {
                self.held.push(id);
                return None;
            }
            Decision::Reset => {
                let aborted = Status::ABORTED_QUEUE_DELETED.into();
                self.held.drain(..).for_each(|held| queue.complete(held, aborted));
                queue.complete(id, Completion::SUCCESS);
                return None;
            }
        };
        let request = DataRequest { id, device, command, charge: Charge::None, is_job: false };
        match data {
            Data::InCapsule(buffer) => {
                buffers.capsule_bytes += buffer.capacity();
                let charge = Charge::Capsule(buffer.capacity());
                self.start(DataRequest { charge, ..request }, Some(buffer), None, buffers)
            }
            Data::ToReceive(_) | Data::ToSend(_) if command.transfer_bytes() > 0 => {
                self.requests[id.index()] = Some(Request::Data(request));
                self.waiting.push_back(id.index());
                None
            }
            _ => self.start(request, None, None, buffers),
        }
    }

    fn received(
        &mut self,
        id: RequestId,
        buffer: Buffer,
        result: Result<Option<u32>, Status>,
        buffers: &mut Buffers,
        now_unix_ms: u64,
    ) -> Option<Work> {
        if result.is_err() {
            self.release(id.index(), buffers);
        }
        match (self.requests[id.index()].take().expect("the request asked for data"), result) {
            (Request::Control(sqe), Ok(_)) => {
                self.command(id, &sqe, Data::InCapsule(buffer), buffers, now_unix_ms)
            }
            (Request::Data(request), Ok(crc)) => self.start(request, Some(buffer), crc, buffers),
            (_, Err(status)) => {
                self.queue()?.complete(id, status.into());
                None
            }
        }
    }

    fn is_fenced(&self) -> bool {
        self.namespace.as_ref().is_some_and(|namespace| namespace.fence.is_up())
    }

    fn start(
        &mut self,
        request: DataRequest,
        buffer: Option<Buffer>,
        crc: Option<u32>,
        buffers: &mut Buffers,
    ) -> Option<Work> {
        let index = request.id.index();
        if request.command.changes_blocks() && self.is_fenced() {
            self.requests[index] = Some(Request::Data(request));
            self.fenced.push_back((request, buffer));
            return None;
        }
        self.requests[index] = Some(Request::Data(DataRequest { is_job: true, ..request }));
        self.jobs += 1;
        if request.command.changes_blocks() && !self.writes.begin() {
            self.finish(index, Err(Status::ABORTED_QUEUE_DELETED), buffers);
            return None;
        }
        let index = u16::try_from(index).expect("a queue has few entries");
        let tag = Tag { device: request.device, request: index, ..self.tag };
        Some(match (request.command, &self.namespace) {
            (Command::Shard(command), _) => Work::Job(Job::new(tag.into(), command, buffer, crc)),
            (Command::Block(command), Some(namespace)) => {
                request::block_work(tag, namespace, command, buffer)
            }
            // An admin queue's only work is the flush of a shutdown.
            (Command::Block(_), None) => Work::Job(Job::flush(tag.into(), None)),
        })
    }

    fn data_request(&mut self, index: usize) -> Option<&mut DataRequest> {
        match &mut self.requests[index] {
            Some(Request::Data(request)) => Some(request),
            _ => None,
        }
    }

    /// The size of the buffer that its oldest waiting request needs, if that is within its share.
    pub fn wanted_bytes(&mut self, buffers: &Buffers) -> Option<usize> {
        let index = *self.waiting.front()?;
        let bytes = self.data_request(index)?.command.capacity();
        (self.lent_bytes + bytes <= buffers.share_bytes()).then_some(bytes)
    }

    /// Lends that request its buffer. All but a put or a write then become work.
    pub fn lend(&mut self, buffers: &mut Buffers) -> Option<Work> {
        let index = self.waiting.pop_front()?;
        let request = self.data_request(index)?;
        let mut buffer = buffers.pool.take(request.command.buffer_bytes());
        request.charge = Charge::Lent(buffer.capacity());
        let request = *request;
        self.lent_bytes += buffer.capacity();
        buffers.lent_bytes += buffer.capacity();
        if request.command.receives() {
            buffer.set_len(request.command.transfer_bytes());
            self.queue()?.receive(request.id, buffer);
            return None;
        }
        self.start(request, Some(buffer), None, buffers)
    }

    /// Notes that a request's buffer is no longer in use.
    pub fn release(&mut self, index: usize, buffers: &mut Buffers) {
        let Some(request) = self.data_request(index) else { return };
        match std::mem::replace(&mut request.charge, Charge::None) {
            Charge::None => {}
            Charge::Capsule(bytes) => buffers.capsule_bytes -= bytes,
            Charge::Lent(bytes) => {
                buffers.lent_bytes -= bytes;
                self.lent_bytes -= bytes;
            }
        }
    }

    /// Answers the request whose I/O on the volume has ended, or returns the flush that it needs.
    pub fn finish_block(
        &mut self,
        tag: Tag,
        kind: IoKind,
        buffer: Option<Buffer>,
        result: io::Result<()>,
        buffers: &mut Buffers,
    ) -> Option<Job> {
        let (index, buffer) = (tag.request.into(), buffer.filter(|_| kind == IoKind::Read));
        if kind != IoKind::Read {
            self.writes.finish();
        }
        let is_durable = matches!(
            self.data_request(index)?.command,
            Command::Block(command) if request::is_durable(command)
        );
        let outcome = match result {
            Ok(()) if is_durable => return Some(Job::flush(tag.into(), buffer)),
            Ok(()) => {
                let data = 0..buffer.as_ref().map_or(0, |buffer| buffer.len());
                Ok(Reply { buffer, data, ..Reply::default() })
            }
            Err(error) => Err(request::failure(self.namespace.as_ref()?, kind, &error)),
        };
        self.finish(index, outcome, buffers);
        None
    }

    /// Answers the request whose job has come back.
    pub fn finish(&mut self, index: usize, result: Result<Reply, Status>, buffers: &mut Buffers) {
        self.release(index, buffers);
        let Some(Request::Data(DataRequest { id, .. })) = self.requests[index].take() else {
            panic!("a job came back to a request that had none");
        };
        self.jobs -= 1;
        let Some(queue) = self.queue() else { return };
        match result {
            Ok(Reply { buffer: Some(buffer), data, crc32c, entries }) if !data.is_empty() => {
                queue.send_with_digest(
                    id,
                    buffer,
                    data,
                    crc32c,
                    Completion::success(entries.into()),
                );
            }
            Ok(_) => queue.complete(id, Completion::SUCCESS),
            Err(error) => queue.complete(id, error.into()),
        }
        self.count_sending(buffers);
    }

    pub fn flush(&mut self, buffers: &mut Buffers) {
        if let Some(queue) = self.queue() {
            queue.flush();
            self.count_sending(buffers);
        }
    }

    /// Identify's replies are left out, or hosts with no ticket could use up the reactor's buffers.
    fn count_sending(&mut self, buffers: &mut Buffers) {
        let io = self.open.as_ref().filter(|(_, endpoint)| endpoint.is_io());
        let now = io.map_or(0, |(queue, _)| queue.sending_bytes());
        let before = std::mem::replace(&mut self.sending_bytes, now);
        self.lent_bytes = self.lent_bytes + now - before;
        buffers.lent_bytes = buffers.lent_bytes + now - before;
    }

    /// Lets `elapsed` pass. Returns whether it is due a turn: it has closed, or waits for a fence.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        stall_timeout: Duration,
        buffers: &mut Buffers,
    ) -> bool {
        let Some((queue, endpoint)) = &mut self.open else { return false };
        let moved_bytes = queue.transferred_bytes() - self.transferred_at_stall;
        if !queue.waits_for_host() || moved_bytes >= LEAST_PROGRESS_BYTES {
            (self.stalled_for, self.transferred_at_stall) =
                (Duration::ZERO, queue.transferred_bytes());
        } else if !buffers.capsules_are_full() {
            self.stalled_for += elapsed;
        }
        let stalled = (self.stalled_for > stall_timeout).then_some("it stalled in a transfer");
        // On RDMA, I/O queues that the target leaves unread can crowd out another's Connect.
        let is_crowded = buffers.capsules_are_full() && !endpoint.is_admin();
        let elapsed = if is_crowded { Duration::ZERO } else { elapsed };
        let Some(reason) = endpoint.tick(elapsed).or(stalled) else {
            return !self.fenced.is_empty();
        };
        // An I/O queue that merely follows its controller is no news.
        if !endpoint.is_io() || stalled.is_some() {
            tracing::info!("dropped a host's connection: {reason}");
        }
        self.close(buffers);
        true
    }

    fn close(&mut self, buffers: &mut Buffers) {
        self.open = None;
        self.waiting.clear();
        self.fenced.clear();
        self.count_sending(buffers);
        for index in 0..self.requests.len() {
            if !self.data_request(index).is_some_and(|request| request.is_job) {
                self.release(index, buffers);
                self.requests[index] = None;
            }
        }
    }
}
