//! The target's end of an NVMe/RDMA connection.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::{io, mem};

use sluicefs_proto::nvme::rdma::KeyedSgl;
use sluicefs_proto::nvme::{
    Completion, Connect, Cqe, Direction, IdentifyController, Sgl, Sqe, Status,
};
use zerocopy::{FromBytes, IntoBytes};

use super::Purpose;
use super::verbs::{CompletionQueue, Device, Done, News, QueuePair, SharedReceives, Slots, Work};
use crate::target::{Data, Event, RequestId, TargetQueue};
use crate::{Buffer, BufferPool, CloseReason};

/// A read or a write, and the response.
pub(super) const WORK_PER_REQUEST: usize = 2;

/// A [`TargetQueue`] on a queue pair. Its completions come through its thread's
/// [`Acceptor`](crate::transport::Acceptor). Dropping it closes the connection.
pub struct RdmaTargetQueue {
    link: Rc<RefCell<Link>>,
    has_news: bool,
}

/// What a queue shares with its hub, which keeps it after the queue has gone until the device has
/// let go of its buffers.
pub(super) struct Link {
    /// First, so that it is destroyed before the memory and the queues that it uses.
    pair: QueuePair,
    responses: Slots,
    _completions: Rc<CompletionQueue>,
    receives: Rc<SharedReceives>,
    pool: BufferPool,
    /// The receive slots and lengths of unread capsules. A host that has seen a response may send a
    /// new command before that response's send has completed, so they may have to wait for an id.
    capsules: VecDeque<(usize, usize)>,
    requests: Vec<Request>,
    free_ids: Vec<u16>,
    /// Requests whose data has come.
    received: VecDeque<RequestId>,
    unanswered_count: usize,
    /// Reads and responses that have not completed.
    working_count: usize,
    sending_bytes: usize,
    transferred_bytes: u64,
    queue_id: u16,
    sq_entries: usize,
    sq_head: usize,
    flow_control: bool,
    stage: Stage,
}

enum Stage {
    Accepted,
    Established,
    /// Holds the reason until it has been reported.
    Closed(Option<CloseReason>),
}

struct Request {
    command_id: u16,
    /// The host's memory, if the command has a valid descriptor of it.
    remote: Option<KeyedSgl>,
    state: State,
}

enum State {
    Free,
    /// The controller has it, and may only complete it.
    Executing,
    MayReceive(usize),
    MaySend(usize),
    Reading(Buffer),
    Received(Buffer),
    /// With the data that goes before the response, and how much of it.
    Responding(Option<Buffer>, usize),
}

impl Link {
    pub(super) fn responses(device: &'static Device, entries: usize) -> io::Result<Slots> {
        Slots::new(device, entries, size_of::<Cqe>())
    }

    pub(super) fn new(
        pair: QueuePair,
        responses: Slots,
        (completions, receives): (Rc<CompletionQueue>, Rc<SharedReceives>),
        queue_id: u16,
        entries: usize,
        pool: BufferPool,
    ) -> Self {
        let free = |_| Request { command_id: 0, remote: None, state: State::Free };
        Self {
            pair,
            responses,
            _completions: completions,
            receives,
            pool,
            capsules: VecDeque::with_capacity(entries),
            requests: (0..entries).map(free).collect(),
            free_ids: (0..u16::try_from(entries).expect("a queue has few entries")).rev().collect(),
            received: VecDeque::with_capacity(entries),
            unanswered_count: 0,
            working_count: 0,
            sending_bytes: 0,
            transferred_bytes: 0,
            queue_id,
            sq_entries: entries,
            sq_head: 0,
            flow_control: true,
            stage: Stage::Accepted,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        !matches!(self.stage, Stage::Closed(_))
    }

    /// Buffers that the device may still use stay until their completions come.
    pub(super) fn close(&mut self, reason: CloseReason) {
        if self.is_open() {
            self.stage = Stage::Closed(Some(reason));
            self.pair.stop();
            while let Some((slot, _)) = self.capsules.pop_front() {
                self.give_back(slot);
            }
            for request in self.received.drain(..) {
                self.requests[request.index()].state = State::Free;
            }
        }
    }

    fn give_back(&mut self, slot: usize) {
        if let Err(error) = self.receives.post(Purpose::Receive.id(slot), slot) {
            self.close(error.into());
        }
    }

    /// Takes note of one of its completions.
    pub(super) fn settle(&mut self, done: Done) {
        if self.is_open()
            && let Err(error) = done.result()
        {
            self.close(error.into());
        }
        let (purpose, index) = Purpose::of(done.id);
        if purpose == Purpose::Receive {
            if self.unanswered_count == self.requests.len() {
                self.close(CloseReason::RdmaViolation("more commands than the queue has entries"));
            }
            if !self.is_open() {
                return self.give_back(index);
            }
            self.unanswered_count += 1;
            self.transferred_bytes += done.bytes as u64;
            return self.capsules.push_back((index, done.bytes));
        }
        let is_open = self.is_open();
        let Some(Request { state, .. }) = self.requests.get_mut(index) else { return };
        let id = u16::try_from(index).expect("a queue has few entries");
        let moved_bytes = match (purpose, mem::replace(state, State::Free)) {
            (Purpose::Read, State::Reading(buffer)) => {
                let bytes = buffer.len();
                if is_open {
                    *state = State::Received(buffer);
                    self.received.push_back(RequestId(id));
                }
                bytes
            }
            (Purpose::Send, State::Responding(buffer, bytes)) => {
                self.sending_bytes -= buffer.map_or(0, |buffer| buffer.capacity());
                self.free_ids.push(id);
                bytes + size_of::<Cqe>()
            }
            // A failed write. Its response's completion follows.
            (_, earlier) => return *state = earlier,
        };
        self.working_count -= 1;
        self.transferred_bytes += moved_bytes as u64;
    }

    fn take_news(&mut self) {
        while self.is_open() {
            match self.pair.endpoint.poll() {
                Ok(None) => return,
                Ok(Some(News::Established)) => self.stage = Stage::Established,
                Ok(Some(News::Failed(error))) | Err(error) => self.close(error.into()),
                Ok(Some(_)) => self.close(CloseReason::PeerClosed),
            }
        }
    }

    fn next_event(&mut self) -> Option<Event> {
        loop {
            if let Stage::Closed(reason) = &mut self.stage {
                return reason.take().map(Event::Closed);
            }
            if let Some(request) = self.received.pop_front() {
                let state =
                    mem::replace(&mut self.requests[request.index()].state, State::Executing);
                let State::Received(buffer) = state else { unreachable!("its data has come") };
                return Some(Event::Received { request, buffer, result: Ok(None) });
            }
            self.free_ids.last()?;
            let (slot, bytes) = self.capsules.pop_front()?;
            // SAFETY: the slot's receive has completed, and it is posted again only after this.
            let capsule = &unsafe { self.receives.slots.get(slot) }[..bytes];
            let command = Sqe::read_from_prefix(capsule).ok();
            let command = command.map(|(sqe, rest)| (sqe, data_of(&sqe, rest, &self.pool)));
            self.give_back(slot);
            match command {
                None => {
                    self.close(CloseReason::RdmaViolation("a capsule is shorter than a command"))
                }
                Some((sqe, data)) => {
                    if let Some(event) = self.open_request(sqe, data) {
                        return Some(event);
                    }
                }
            }
        }
    }

    fn open_request(&mut self, mut sqe: Sqe, data: Result<Data, Status>) -> Option<Event> {
        let request = RequestId(self.free_ids.pop().expect("there was a free id"));
        let keyed = KeyedSgl::from(sqe.sgl);
        let (state, remote, bytes) = match data {
            Ok(Data::ToReceive(bytes)) => (State::MayReceive(bytes), Some(keyed), keyed.bytes()),
            Ok(Data::ToSend(bytes)) => (State::MaySend(bytes), Some(keyed), keyed.bytes()),
            Ok(Data::InCapsule(_)) => (State::Executing, None, sqe.sgl.length.get()),
            Ok(Data::None) | Err(_) => (State::Executing, None, 0),
        };
        self.requests[request.index()] =
            Request { command_id: sqe.command_id.get(), remote, state };
        self.sq_head = (self.sq_head + 1) % self.sq_entries;
        // The controller looks for the length where a descriptor without a key has it.
        sqe.sgl = Sgl::new(Sgl::TRANSPORT, bytes);
        match data {
            Ok(data) => Some(Event::Command { request, sqe, data }),
            Err(status) => {
                self.respond(request, None, status.into());
                None
            }
        }
    }

    fn read(&mut self, request: RequestId, into: Buffer) -> io::Result<()> {
        let index = request.index();
        let Request { remote, state, .. } = &mut self.requests[index];
        let is_offered = matches!(*state, State::MayReceive(bytes) if bytes == into.len());
        let remote = remote.filter(|_| is_offered).expect("the request offers that many bytes");
        let segment = self.pair.device.segment(&into, 0..into.len())?;
        *state = State::Reading(into);
        self.working_count += 1;
        let read =
            Work::Read { into: segment, address: remote.address.get(), key: remote.key.get() };
        // SAFETY: only the read's completion ends that state, and the link drops its pair first.
        unsafe { self.pair.push(Purpose::Read.id(index), read) };
        Ok(())
    }

    fn respond(
        &mut self,
        request: RequestId,
        data: Option<(Buffer, Range<usize>)>,
        then: Completion,
    ) {
        if !self.is_open() {
            return;
        }
        let index = request.index();
        let Request { command_id, remote, state } = &mut self.requests[index];
        assert!(
            matches!(state, State::Executing | State::MayReceive(_) | State::MaySend(_)),
            "{request:?} is not the controller's to complete"
        );
        if let Some((buffer, range)) = data {
            let is_expected = matches!(*state, State::MaySend(bytes) if bytes >= range.len());
            let remote =
                remote.filter(|_| is_expected).expect("the request expects that many bytes");
            let from = match self.pair.device.segment(&buffer, range.clone()) {
                Ok(from) => from,
                Err(error) => return self.fail(error),
            };
            self.sending_bytes += buffer.capacity();
            *state = State::Responding(Some(buffer), range.len());
            let write = Work::Write { from, address: remote.address.get(), key: remote.key.get() };
            // SAFETY: only the completion of the send that follows ends that state.
            unsafe { self.pair.push(Purpose::Silent.id(index), write) };
        } else {
            *state = State::Responding(None, 0);
        }
        let sq_head = u16::try_from(self.sq_head).ok().filter(|_| self.flow_control);
        let cqe = Cqe::new(then, *command_id, self.queue_id, sq_head.unwrap_or(Cqe::NO_SQ_HEAD));
        let head = self.responses.fill(index, cqe.as_bytes());
        let invalidate = remote.filter(|it| it.kind == KeyedSgl::INVALIDATE).map(|it| it.key.get());
        self.unanswered_count -= 1;
        self.working_count += 1;
        // SAFETY: the link drops its pair before its responses.
        unsafe {
            self.pair.push(Purpose::Send.id(index), Work::Send { head, data: None, invalidate })
        };
    }

    /// For a fault of this machine's, which its operator must hear of.
    fn fail(&mut self, error: io::Error) {
        tracing::warn!("closed an RDMA connection: {error}");
        self.close(error.into());
    }
}

/// What a command's descriptor says, given the data that followed it in its capsule. That is copied,
/// since a drive needs it aligned, and a slow one must not hold a shared receive.
fn data_of(sqe: &Sqe, capsule: &[u8], pool: &BufferPool) -> Result<Data, Status> {
    let is_keyed = matches!(sqe.sgl.kind, KeyedSgl::KEEP | KeyedSgl::INVALIDATE);
    let bytes =
        if is_keyed { KeyedSgl::from(sqe.sgl).bytes() } else { sqe.sgl.length.get() } as usize;
    match sqe.direction() {
        _ if bytes == 0 => Ok(Data::None),
        _ if !sqe.uses_sgl() => Err(Status::INVALID_FIELD),
        Direction::ToController if is_keyed => Ok(Data::ToReceive(bytes)),
        Direction::ToHost if is_keyed => Ok(Data::ToSend(bytes)),
        Direction::Both if is_keyed => Err(Status::INVALID_FIELD),
        Direction::None if is_keyed => Err(Status::SGL_LENGTH_INVALID),
        Direction::ToController if sqe.sgl.kind == Sgl::IN_CAPSULE => {
            let start = usize::try_from(sqe.sgl.address.get()).ok();
            let rest =
                start.and_then(|start| capsule.get(start..)).ok_or(Status::SGL_OFFSET_INVALID)?;
            let data = rest.get(..bytes).ok_or(Status::SGL_LENGTH_INVALID)?;
            let mut buffer = pool.take(bytes);
            buffer.copy_from_slice(data);
            Ok(Data::InCapsule(buffer))
        }
        _ => Err(Status::SGL_TYPE_INVALID),
    }
}

impl RdmaTargetQueue {
    pub(super) fn new(link: Rc<RefCell<Link>>) -> Self {
        Self { link, has_news: true }
    }

    /// Takes note that there is news of the connection. It does no I/O.
    pub fn handle_event(&mut self, _event: &mio::event::Event) {
        self.has_news = true;
    }
}

impl Drop for RdmaTargetQueue {
    fn drop(&mut self) {
        self.link.borrow_mut().close(CloseReason::PeerClosed);
    }
}

impl TargetQueue for RdmaTargetQueue {
    fn poll(&mut self) -> Option<Event> {
        let mut link = self.link.borrow_mut();
        if mem::take(&mut self.has_news) {
            link.take_news();
        }
        link.next_event()
    }

    fn descriptor_support(&self) -> u32 {
        IdentifyController::SGLS_RDMA
    }

    fn bind(&mut self, connect: &Connect) {
        let mut link = self.link.borrow_mut();
        if connect.queue_id != link.queue_id {
            return link.close(CloseReason::RdmaViolation("Connect names another queue"));
        }
        link.flow_control = !connect.disable_flow_control;
        link.sq_entries = usize::from(connect.sq_size) + 1;
        link.sq_head %= link.sq_entries;
    }

    fn receive(&mut self, request: RequestId, into: Buffer) {
        let mut link = self.link.borrow_mut();
        if link.is_open()
            && let Err(error) = link.read(request, into)
        {
            link.fail(error);
        }
    }

    fn send_with_digest(
        &mut self,
        request: RequestId,
        buffer: Buffer,
        range: Range<usize>,
        _crc32c: Option<u32>,
        then: Completion,
    ) {
        let data = (!range.is_empty()).then_some((buffer, range));
        self.link.borrow_mut().respond(request, data, then);
    }

    fn complete(&mut self, request: RequestId, completion: Completion) {
        self.link.borrow_mut().respond(request, None, completion);
    }

    fn flush(&mut self) {
        let mut link = self.link.borrow_mut();
        if let Err(error) = link.pair.post() {
            link.close(error.into());
        }
    }

    fn has_work(&self) -> bool {
        let link = self.link.borrow();
        match &link.stage {
            Stage::Closed(unreported) => unreported.is_some(),
            _ => {
                self.has_news
                    || link.pair.has_unposted()
                    || !link.received.is_empty()
                    || !link.capsules.is_empty() && !link.free_ids.is_empty()
            }
        }
    }

    fn sending_bytes(&self) -> usize {
        self.link.borrow().sending_bytes
    }

    fn waits_for_host(&self) -> bool {
        let link = self.link.borrow();
        match link.stage {
            Stage::Accepted => true,
            Stage::Established => link.working_count > 0,
            Stage::Closed(_) => false,
        }
    }

    fn transferred_bytes(&self) -> u64 {
        self.link.borrow().transferred_bytes
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::nvme::nvm_opcode::{FLUSH, READ, WRITE};

    use super::*;

    fn check(opcode: u8, sgl: impl Into<Sgl>, capsule: &[u8]) -> Result<Data, Status> {
        data_of(&Sqe { sgl: sgl.into(), ..Sqe::new(opcode, 1) }, capsule, &BufferPool::new(0))
    }

    fn in_capsule(offset: u64, bytes: u32) -> Sgl {
        let mut sgl = Sgl::new(Sgl::IN_CAPSULE, bytes);
        sgl.address = offset.into();
        sgl
    }

    #[test]
    fn descriptors_give_their_data() {
        let keyed = KeyedSgl::new(8, 4096, u32::MAX);
        assert!(matches!(check(READ, keyed, &[]), Ok(Data::ToSend(4096))));
        assert!(matches!(check(WRITE, keyed, &[]), Ok(Data::ToReceive(4096))));
        assert!(matches!(check(FLUSH, KeyedSgl::new(0, 0, 9), &[]), Ok(Data::None)));
        assert!(
            matches!(check(WRITE, in_capsule(1, 2), b"abcd"), Ok(Data::InCapsule(it)) if *it == *b"bc")
        );
    }

    #[test]
    fn bad_descriptors_get_their_statuses() {
        let keyed = Sgl::from(KeyedSgl::new(8, 4096, 1));
        for (opcode, sgl, status) in [
            (FLUSH, keyed, Status::SGL_LENGTH_INVALID),
            (3, keyed, Status::INVALID_FIELD),
            (READ, Sgl::new(Sgl::TRANSPORT, 4096), Status::SGL_TYPE_INVALID),
            (READ, in_capsule(0, 4), Status::SGL_TYPE_INVALID),
            (WRITE, in_capsule(u64::MAX, 1), Status::SGL_OFFSET_INVALID),
            (WRITE, in_capsule(1, 4), Status::SGL_LENGTH_INVALID),
            (WRITE, in_capsule(0, u32::MAX), Status::SGL_LENGTH_INVALID),
        ] {
            assert_eq!(check(opcode, sgl, b"abcd").unwrap_err(), status, "{sgl:?}");
        }
    }
}
