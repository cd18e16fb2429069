//! The target's end of an NVMe/TCP connection.

use std::collections::VecDeque;
use std::ops::Range;
use std::{io, mem};

use mio::net::TcpStream;
use sluicefs_proto::nvme::tcp::{
    DataRange, Fatal, FatalStatus, Framing, Head, IcResp, Pdu, Sender, offset,
};
use sluicefs_proto::nvme::{
    ADMIN_IN_CAPSULE_BYTES, Completion, Connect, Cqe, Direction, IdentifyController, Sgl, Sqe,
    Status,
};

use super::inbox::Verdict;
use super::link::{Link, event_source};
use super::outbox::Source;
use super::wire_length;
use crate::target::{Data, Event, RequestId, TargetOptions, TargetQueue};
use crate::{Buffer, BufferPool, CloseReason, MAX_BUFFER_BYTES, digest};

/// A [`TargetQueue`] on an accepted socket.
///
/// Register it with `mio` for both reading and writing, and pass its events to
/// [`handle_event`](Self::handle_event). It answers ICReq itself, with the digests that the host
/// asks for. It may move to another thread between turns. Dropping it closes the connection.
pub struct TcpTargetQueue {
    link: Link,
    pool: BufferPool,
    in_capsule_bytes: usize,
    reading: Reading,
    /// Indexed by request id, which is also the transfer tag.
    requests: Vec<Request>,
    free_ids: Vec<u16>,
    receiving_count: usize,
    /// Where in the stream each unsent response ends. Until then its command counts as outstanding,
    /// which bounds what a host that never reads can have queued.
    response_ends: VecDeque<u64>,
    queue_id: u16,
    entries: usize,
    sq_head: usize,
    flow_control: bool,
}

enum Reading {
    IcReq,
    Head,
    CapsuleData(Sqe, Buffer),
    /// The request's data, up to this offset.
    H2CData(RequestId, usize),
    /// Holds the reason until it has been reported.
    Closed(Option<CloseReason>),
}

struct Request {
    command_id: u16,
    state: State,
}

enum State {
    Free,
    /// The controller has it, and may only complete it.
    Executing,
    MayReceive(usize),
    MaySend(usize),
    Receiving {
        buffer: Buffer,
        filled_bytes: usize,
        verdict: Verdict,
    },
}

event_source!(TcpTargetQueue);

impl TcpTargetQueue {
    /// Takes over `stream`. In-capsule data goes into buffers from `pool`, at most one for each
    /// entry of the queue.
    ///
    /// # Panics
    /// If `options` are outside their stated ranges.
    pub fn new(stream: TcpStream, pool: BufferPool, options: TargetOptions) -> io::Result<Self> {
        let TargetOptions { queue_entries, in_capsule_bytes } = options;
        assert!(queue_entries >= 2, "a queue has at least two entries");
        assert!((ADMIN_IN_CAPSULE_BYTES..=MAX_BUFFER_BYTES).contains(&in_capsule_bytes));
        let free = |_| Request { command_id: 0, state: State::Free };
        Ok(Self {
            link: Link::new(stream, Sender::Host)?,
            pool,
            in_capsule_bytes,
            reading: Reading::IcReq,
            requests: (0..queue_entries).map(free).collect(),
            free_ids: (0..queue_entries).rev().collect(),
            receiving_count: 0,
            response_ends: VecDeque::with_capacity(queue_entries.into()),
            queue_id: 0,
            entries: queue_entries.into(),
            sq_head: 0,
            flow_control: true,
        })
    }

    fn next_event(&mut self) -> Result<Option<Event>, CloseReason> {
        loop {
            let event = match &mut self.reading {
                Reading::Closed(reason) => return Ok(reason.take().map(Event::Closed)),
                Reading::IcReq | Reading::Head => {
                    let Some(head) = self.link.read_head()? else { return Ok(None) };
                    self.handle_head(&head)?
                }
                Reading::CapsuleData(_, buffer) => {
                    let Some(verdict) = self.link.read_data(buffer)? else { return Ok(None) };
                    let Reading::CapsuleData(sqe, buffer) =
                        mem::replace(&mut self.reading, Reading::Head)
                    else {
                        unreachable!("matched above");
                    };
                    self.open_request(sqe, in_capsule_data(&sqe, buffer, verdict))
                }
                &mut Reading::H2CData(request, end) => {
                    let State::Receiving { buffer, filled_bytes, verdict } =
                        &mut self.requests[request.index()].state
                    else {
                        unreachable!("the controller can't end a request that is receiving");
                    };
                    let data = &mut buffer[*filled_bytes..end];
                    let Some(latest) = self.link.read_data(data)? else { return Ok(None) };
                    *verdict = join_verdicts(*verdict, latest, data.len());
                    *filled_bytes = end;
                    self.reading = Reading::Head;
                    (end == buffer.len()).then(|| self.finish_receiving(request))
                }
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    fn handle_head(&mut self, head: &Head) -> Result<Option<Event>, Fatal> {
        match (&self.reading, head.pdu) {
            (Reading::IcReq, Pdu::IcReq(request)) => {
                let digests = request.digests();
                self.link.push(&Pdu::IcResp(IcResp::new(digests, wire_length(MAX_BUFFER_BYTES))));
                self.link.framing = Framing { digests, peer_alignment: request.alignment };
                self.reading = Reading::Head;
            }
            (Reading::Head, Pdu::CapsuleCmd(sqe)) => {
                let open_count = self.requests.len() - self.free_ids.len();
                if open_count + self.response_ends.len() >= self.entries {
                    return Err(FatalStatus::SEQUENCE_ERROR.into());
                } else if head.data_bytes > self.in_capsule_bytes {
                    return Err(FatalStatus::LIMIT_EXCEEDED.into());
                } else if head.data_bytes == 0 {
                    return Ok(self.open_request(sqe, transport_data(&sqe)));
                }
                self.reading = Reading::CapsuleData(sqe, self.pool.take(head.data_bytes));
            }
            (Reading::Head, Pdu::H2CData { range, last }) => {
                let request = RequestId(range.transfer_tag.get());
                self.reading = Reading::H2CData(request, self.check_h2c_data(&range, last)?);
            }
            _ => return Err(FatalStatus::SEQUENCE_ERROR.into()),
        }
        Ok(None)
    }

    /// The offset at which the PDU's data ends, if it is the next that an R2T asked for.
    fn check_h2c_data(&self, range: &DataRange, last: bool) -> Result<usize, Fatal> {
        let Some(Request { command_id, state: State::Receiving { buffer, filled_bytes, .. } }) =
            self.requests.get(usize::from(range.transfer_tag.get()))
        else {
            return Err(Fatal::invalid_field(offset::TRANSFER_TAG));
        };
        let (start, length) = (range.offset.get() as usize, range.length.get() as usize);
        if range.command_id.get() != *command_id {
            Err(Fatal::invalid_field(offset::COMMAND_ID))
        } else if length > MAX_BUFFER_BYTES {
            Err(FatalStatus::LIMIT_EXCEEDED.into())
        } else if start != *filled_bytes || start + length > buffer.len() {
            Err(FatalStatus::DATA_OUT_OF_RANGE.into())
        } else if last != (start + length == buffer.len()) {
            Err(Fatal::invalid_field(offset::FLAGS))
        } else {
            Ok(start + length)
        }
    }

    fn open_request(&mut self, sqe: Sqe, data: Result<Data, Status>) -> Option<Event> {
        let request = RequestId(self.free_ids.pop().expect("the head was checked for room"));
        let state = match data {
            Ok(Data::ToReceive(bytes)) => State::MayReceive(bytes),
            Ok(Data::ToSend(bytes)) => State::MaySend(bytes),
            _ => State::Executing,
        };
        self.requests[request.index()] = Request { command_id: sqe.command_id.get(), state };
        self.sq_head = (self.sq_head + 1) % self.entries;
        match data {
            Ok(data) => Some(Event::Command { request, sqe, data }),
            Err(status) => {
                self.complete(request, status.into());
                None
            }
        }
    }

    fn finish_receiving(&mut self, request: RequestId) -> Event {
        let state = mem::replace(&mut self.requests[request.index()].state, State::Executing);
        let State::Receiving { buffer, verdict, .. } = state else {
            unreachable!("its data has just come");
        };
        self.receiving_count -= 1;
        let result = match verdict {
            Verdict::Unchecked => Ok(None),
            Verdict::Intact(crc) => Ok(Some(crc)),
            Verdict::Damaged => Err(Status::TRANSIENT_TRANSPORT_ERROR),
        };
        Event::Received { request, buffer, result }
    }

    /// Frees a request whose last PDU has just been queued.
    fn end_request(&mut self, request: RequestId) {
        self.requests[request.index()].state = State::Free;
        self.free_ids.push(request.0);
        self.response_ends.push_back(self.link.queued_position());
    }

    fn close(&mut self, reason: CloseReason) {
        self.link.close(&reason);
        self.requests.clear();
        self.reading = Reading::Closed(Some(reason));
    }

    fn is_closed(&self) -> bool {
        matches!(self.reading, Reading::Closed(_))
    }
}

impl TargetQueue for TcpTargetQueue {
    fn poll(&mut self) -> Option<Event> {
        match self.next_event() {
            Ok(Some(event)) => Some(event),
            Ok(None) => {
                self.link.inbox.end_turn();
                None
            }
            Err(reason) => {
                self.close(reason);
                self.poll()
            }
        }
    }

    fn descriptor_support(&self) -> u32 {
        IdentifyController::SGLS_TCP
    }

    fn bind(&mut self, connect: &Connect) {
        if self.is_closed() {
            return;
        }
        self.queue_id = connect.queue_id;
        self.entries = (usize::from(connect.sq_size) + 1).min(self.requests.len());
        self.sq_head %= self.entries;
        self.flow_control = !connect.disable_flow_control;
    }

    fn receive(&mut self, request: RequestId, into: Buffer) {
        if self.is_closed() {
            return;
        }
        let Request { command_id, state } = &mut self.requests[request.index()];
        assert!(
            matches!(*state, State::MayReceive(bytes) if bytes == into.len()),
            "{request:?} does not offer {} bytes",
            into.len()
        );
        // One R2T for the whole transfer is within any host's MAXR2T.
        let range = DataRange::new(*command_id, request.0, 0, wire_length(into.len()));
        self.link.push(&Pdu::R2T(range));
        *state = State::Receiving { buffer: into, filled_bytes: 0, verdict: Verdict::Intact(0) };
        self.receiving_count += 1;
    }

    fn send_with_digest(
        &mut self,
        request: RequestId,
        buffer: Buffer,
        range: Range<usize>,
        crc32c: Option<u32>,
        then: Completion,
    ) {
        if self.is_closed() || range.is_empty() {
            return self.complete(request, then);
        }
        let Request { command_id, state } = &self.requests[request.index()];
        assert!(
            matches!(*state, State::MaySend(bytes) if bytes >= range.len()),
            "{request:?} does not expect {} bytes",
            range.len()
        );
        // Data may stand in for the completion only where no queue head has to be reported.
        let success = !self.flow_control && then == Completion::SUCCESS;
        let whole = DataRange::new(*command_id, 0, 0, wire_length(range.len()));
        let pdu = Pdu::C2HData { range: whole, last: true, success };
        self.link.outbox.push_data(self.link.framing, &pdu, Source::Owned(buffer), range, crc32c);
        if success { self.end_request(request) } else { self.complete(request, then) }
    }

    fn complete(&mut self, request: RequestId, completion: Completion) {
        if self.is_closed() {
            return;
        }
        let Request { command_id, state } = &self.requests[request.index()];
        assert!(
            !matches!(state, State::Free | State::Receiving { .. }),
            "{request:?} is not the controller's to complete"
        );
        let sq_head = u16::try_from(self.sq_head).ok().filter(|_| self.flow_control);
        let sq_head = sq_head.unwrap_or(Cqe::NO_SQ_HEAD);
        let cqe = Cqe::new(completion, *command_id, self.queue_id, sq_head);
        self.link.push(&Pdu::CapsuleResp(cqe));
        self.end_request(request);
    }

    fn flush(&mut self) {
        if let Err(reason) = self.link.flush() {
            self.close(reason);
        }
        let written_bytes = self.link.socket.written_bytes;
        while self.response_ends.pop_front_if(|end| *end <= written_bytes).is_some() {}
    }

    fn has_work(&self) -> bool {
        match &self.reading {
            Reading::Closed(unreported) => unreported.is_some(),
            _ => self.link.has_work(),
        }
    }

    fn sending_bytes(&self) -> usize {
        self.link.outbox.owned_bytes()
    }

    fn waits_for_host(&self) -> bool {
        match self.reading {
            Reading::Closed(_) => false,
            Reading::Head => {
                self.receiving_count > 0
                    || !self.link.inbox.is_empty()
                    || self.link.outbox.unsent_bytes() > 0
            }
            _ => true,
        }
    }

    fn transferred_bytes(&self) -> u64 {
        self.link.socket.read_bytes + self.link.socket.written_bytes
    }
}

/// What the descriptor of a capsule with no data says.
fn transport_data(sqe: &Sqe) -> Result<Data, Status> {
    let bytes = sqe.sgl.length.get() as usize;
    match (sqe.sgl.kind, sqe.direction()) {
        _ if bytes == 0 => Ok(Data::None),
        _ if !sqe.uses_sgl() => Err(Status::INVALID_FIELD),
        (Sgl::TRANSPORT, Direction::ToController) => Ok(Data::ToReceive(bytes)),
        (Sgl::TRANSPORT, Direction::ToHost) => Ok(Data::ToSend(bytes)),
        (Sgl::TRANSPORT, Direction::Both) => Err(Status::INVALID_FIELD),
        (Sgl::TRANSPORT, _) | (Sgl::IN_CAPSULE, Direction::ToController) => {
            Err(Status::SGL_LENGTH_INVALID)
        }
        _ => Err(Status::SGL_TYPE_INVALID),
    }
}

/// The part of a capsule's data that its descriptor names.
fn in_capsule_data(sqe: &Sqe, mut buffer: Buffer, verdict: Verdict) -> Result<Data, Status> {
    let (start, bytes) = (sqe.sgl.address.get(), sqe.sgl.length.get() as usize);
    if matches!(verdict, Verdict::Damaged) {
        return Err(Status::TRANSIENT_TRANSPORT_ERROR);
    } else if !sqe.uses_sgl() {
        return Err(Status::INVALID_FIELD);
    } else if sqe.sgl.kind != Sgl::IN_CAPSULE || sqe.direction() != Direction::ToController {
        return Err(Status::SGL_TYPE_INVALID);
    }
    let start = usize::try_from(start).ok().filter(|&start| start < buffer.len());
    let start = start.ok_or(Status::SGL_OFFSET_INVALID)?;
    if bytes == 0 || bytes > buffer.len() - start {
        return Err(Status::SGL_LENGTH_INVALID);
    }
    if start > 0 {
        buffer.copy_within(start..start + bytes, 0);
    }
    buffer.set_len(bytes);
    Ok(Data::InCapsule(buffer))
}

fn join_verdicts(earlier: Verdict, latest: Verdict, latest_bytes: usize) -> Verdict {
    match (earlier, latest) {
        (Verdict::Damaged, _) | (_, Verdict::Damaged) => Verdict::Damaged,
        (Verdict::Intact(first), Verdict::Intact(second)) => {
            Verdict::Intact(digest::join(first, second, latest_bytes))
        }
        _ => Verdict::Unchecked,
    }
}
