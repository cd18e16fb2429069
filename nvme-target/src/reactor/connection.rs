//! One queue pair on a reactor, and the state of each of its requests.
//!
//! ```text
//! command ─▶ controller ─┬─▶ answered at once
//!                        ├─▶ delete, or put in its capsule ───────────┐
//!                        └─▶ waits for a buffer ─┬─▶ get, list ───────┼─▶ job ─▶ answered
//!                                                └─▶ put: receiving ──┘
//! ```

use std::collections::VecDeque;
use std::time::Duration;

use sluicefs_fabric::target::{Data, Event, RequestId, TargetQueue};
use sluicefs_fabric::{Buffer, BufferPool, CloseReason};
use sluicefs_proto::nvme::{Completion, ShardCommand, Sqe, Status};
use sluicefs_proto::shard::ShardError;

use super::Tag;
use super::buffers::Buffers;
use crate::controller::{Decision, Endpoint};
use crate::store::{Job, Reply};

/// A host that moves less than this in a whole stall timeout of being waited for has stalled.
const LEAST_PROGRESS_BYTES: u64 = 64 << 10;

pub(super) struct Connection<Q> {
    /// Gone once closed. The rest stays until the last job has come back.
    open: Option<(Q, Endpoint)>,
    /// The reactor and connection for its jobs' tags.
    tag: Tag,
    /// By the index of their id.
    requests: Vec<Option<Request>>,
    /// The requests that wait for a buffer, oldest first.
    waiting: VecDeque<usize>,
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
    Shard(ShardRequest),
}

#[derive(Clone, Copy)]
struct ShardRequest {
    id: RequestId,
    device: u16,
    command: ShardCommand,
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

/// The capacity of the buffer that `command` is lent.
fn capacity(command: &ShardCommand) -> usize {
    BufferPool::capacity_for(Job::buffer_bytes(command))
}

impl<Q: TargetQueue> Connection<Q> {
    pub fn new(queue: Q, endpoint: Endpoint, tag: Tag, queue_entries: u16) -> Self {
        Self {
            open: Some((queue, endpoint)),
            tag,
            requests: (0..queue_entries).map(|_| None).collect(),
            waiting: VecDeque::new(),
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

    /// Reads until a command has become a job, or the turn is over.
    pub fn read(&mut self, buffers: &mut Buffers, now_unix_ms: u64) -> Option<Job> {
        loop {
            let (queue, endpoint) = self.open.as_mut()?;
            if endpoint.is_io() && buffers.capsules_are_full() {
                return None;
            }
            let job = match queue.poll()? {
                Event::Command { request, sqe, data: Data::ToReceive(bytes) }
                    if endpoint.needs_data_first(bytes) =>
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
                    if let CloseReason::Violation(_) | CloseReason::Terminated(_) = reason {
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
    ) -> Option<Job> {
        let (queue, endpoint) = self.open.as_mut()?;
        let bytes = if let Data::InCapsule(buffer) = &data { &buffer[..] } else { &[] };
        match endpoint.handle(sqe, bytes, now_unix_ms) {
            Decision::Complete(completion) => queue.complete(id, completion),
            Decision::Connected(connect, completion) => {
                queue.bind(&connect);
                queue.complete(id, completion);
            }
            Decision::Send(structure) => {
                let mut buffer = buffers.pool.take(structure.len());
                buffer.copy_from_slice(&*structure);
                queue.send(id, buffer, 0..structure.len(), Completion::SUCCESS);
            }
            Decision::Hold => self.held.push(id),
            Decision::Reset => {
                let aborted = Status::ABORTED_QUEUE_DELETED.into();
                self.held.drain(..).for_each(|held| queue.complete(held, aborted));
                queue.complete(id, Completion::SUCCESS);
            }
            Decision::Shard(device, command) => {
                let request =
                    ShardRequest { id, device, command, charge: Charge::None, is_job: false };
                match data {
                    Data::None => return Some(self.start(request, None, None)),
                    Data::InCapsule(buffer) => {
                        buffers.capsule_bytes += buffer.capacity();
                        let charge = Charge::Capsule(buffer.capacity());
                        return Some(self.start(
                            ShardRequest { charge, ..request },
                            Some(buffer),
                            None,
                        ));
                    }
                    Data::ToReceive(_) | Data::ToSend(_) => {
                        self.requests[id.index()] = Some(Request::Shard(request));
                        self.waiting.push_back(id.index());
                    }
                }
            }
        }
        None
    }

    fn received(
        &mut self,
        id: RequestId,
        buffer: Buffer,
        result: Result<Option<u32>, Status>,
        buffers: &mut Buffers,
        now_unix_ms: u64,
    ) -> Option<Job> {
        if result.is_err() {
            self.release(id.index(), buffers);
        }
        match (self.requests[id.index()].take().expect("the request asked for data"), result) {
            (Request::Control(sqe), Ok(_)) => {
                self.command(id, &sqe, Data::InCapsule(buffer), buffers, now_unix_ms)
            }
            (Request::Shard(request), Ok(crc)) => Some(self.start(request, Some(buffer), crc)),
            (_, Err(status)) => {
                self.queue()?.complete(id, status.into());
                None
            }
        }
    }

    fn start(&mut self, request: ShardRequest, buffer: Option<Buffer>, crc: Option<u32>) -> Job {
        let index = request.id.index();
        self.requests[index] = Some(Request::Shard(ShardRequest { is_job: true, ..request }));
        self.jobs += 1;
        let index = u16::try_from(index).expect("a queue has few entries");
        let tag = Tag { device: request.device, request: index, ..self.tag };
        Job::new(tag.into(), request.command, buffer, crc)
    }

    fn shard_request(&mut self, index: usize) -> Option<&mut ShardRequest> {
        match &mut self.requests[index] {
            Some(Request::Shard(request)) => Some(request),
            _ => None,
        }
    }

    /// The size of the buffer that its oldest waiting request needs, if that is within its share.
    pub fn wanted_bytes(&mut self, buffers: &Buffers) -> Option<usize> {
        let index = *self.waiting.front()?;
        let bytes = capacity(&self.shard_request(index)?.command);
        (self.lent_bytes + bytes <= buffers.share_bytes()).then_some(bytes)
    }

    /// Lends that request its buffer. All but a put then become a job.
    pub fn lend(&mut self, buffers: &mut Buffers) -> Option<Job> {
        let index = self.waiting.pop_front()?;
        let request = self.shard_request(index)?;
        let mut buffer = buffers.pool.take(Job::buffer_bytes(&request.command));
        request.charge = Charge::Lent(buffer.capacity());
        let request = *request;
        self.lent_bytes += buffer.capacity();
        buffers.lent_bytes += buffer.capacity();
        if let ShardCommand::Put { .. } = request.command {
            buffer.set_len(request.command.transfer_bytes());
            self.queue()?.receive(request.id, buffer);
            return None;
        }
        Some(self.start(request, Some(buffer), None))
    }

    /// Notes that a request's buffer is no longer in use.
    pub fn release(&mut self, index: usize, buffers: &mut Buffers) {
        let Some(request) = self.shard_request(index) else { return };
        match std::mem::replace(&mut request.charge, Charge::None) {
            Charge::None => {}
            Charge::Capsule(bytes) => buffers.capsule_bytes -= bytes,
            Charge::Lent(bytes) => {
                buffers.lent_bytes -= bytes;
                self.lent_bytes -= bytes;
            }
        }
    }

    /// Answers the request whose job has come back.
    pub fn finish(
        &mut self,
        index: usize,
        result: Result<Reply, ShardError>,
        buffers: &mut Buffers,
    ) {
        self.release(index, buffers);
        let Some(Request::Shard(ShardRequest { id, .. })) = self.requests[index].take() else {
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
            Err(error) => queue.complete(id, Status::from(error).into()),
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

    /// Lets `elapsed` pass. Returns whether that closed the connection.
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
        let Some(reason) = endpoint.tick(elapsed).or(stalled) else { return false };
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
        self.count_sending(buffers);
        for index in 0..self.requests.len() {
            if !self.shard_request(index).is_some_and(|request| request.is_job) {
                self.release(index, buffers);
                self.requests[index] = None;
            }
        }
    }
}
