//! The target's queue against a scripted host.

use std::net::{TcpListener, TcpStream};

use sluicefs_fabric::target::{Data, Event, RequestId, TargetOptions, TargetQueue};
use sluicefs_fabric::tcp::TcpTargetQueue;
use sluicefs_fabric::{BufferPool, CloseReason};
use sluicefs_proto::checksum::crc32c;
use sluicefs_proto::nvme::tcp::{DataRange, Fatal, FatalStatus, Head, IcReq, Pdu, Sender, offset};
use sluicefs_proto::nvme::{Completion, Connect, Cqe, Sgl, Sqe, Status};

use crate::peer::{DIGESTS, Peer};
use crate::rig::{content, wait_for};

const FLUSH: u8 = 0;
const WRITE: u8 = 1;
const READ: u8 = 2;

struct Pair {
    queue: TcpTargetQueue,
    host: Peer,
    pool: BufferPool,
}

fn command(opcode: u8, kind: u8, bytes: u32) -> Sqe {
    Sqe { command_id: 9.into(), sgl: Sgl::new(kind, bytes), ..Sqe::new(opcode, 1) }
}

fn capsule(opcode: u8, bytes: u32) -> Pdu {
    Pdu::CapsuleCmd(command(opcode, Sgl::TRANSPORT, bytes))
}

impl Pair {
    fn unopened() -> Self {
        let (listener, pool) = (TcpListener::bind("127.0.0.1:0").unwrap(), BufferPool::new(0));
        let host = Peer::new(
            TcpStream::connect(listener.local_addr().unwrap()).unwrap(),
            Sender::Controller,
        );
        let (stream, _) = listener.accept().unwrap();
        stream.set_nonblocking(true).unwrap();
        let stream = mio::net::TcpStream::from_std(stream);
        let queue = TcpTargetQueue::new(stream, pool.clone(), TargetOptions::default()).unwrap();
        Self { queue, host, pool }
    }

    /// Queue 3, with four entries.
    fn open(alignment: u8, disable_flow_control: bool) -> Self {
        let (mut pair, mut request) = (Self::unopened(), IcReq::new(DIGESTS));
        request.alignment = alignment;
        pair.host.send(&Pdu::IcReq(request), &[]);
        assert!(matches!(pair.reply().0.pdu, Pdu::IcResp(answer) if answer.digests() == DIGESTS));
        pair.queue.bind(&Connect {
            queue_id: 3,
            sq_size: 3,
            disable_flow_control,
            keep_alive_ms: 0,
        });
        pair
    }

    fn event(&mut self) -> Event {
        wait_for(|| {
            self.queue.assume_ready();
            self.queue.poll()
        })
    }

    fn reply(&mut self) -> (Head, Vec<u8>) {
        wait_for(|| {
            self.queue.assume_ready();
            assert!(self.queue.poll().is_none());
            self.queue.flush();
            self.host.try_receive()
        })
    }

    fn request(&mut self, opcode: u8, bytes: u32) -> RequestId {
        self.host.send(&capsule(opcode, bytes), &[]);
        let Event::Command { request, .. } = self.event() else { panic!("expected a command") };
        request
    }

    /// Starts a write of 100 bytes, and returns its transfer tag.
    fn solicit(&mut self) -> u16 {
        let request = self.request(WRITE, 100);
        self.queue.receive(request, self.pool.take(100));
        let Pdu::R2T(range) = self.reply().0.pdu else { panic!("expected R2T") };
        assert_eq!(range, DataRange::new(9, range.transfer_tag.get(), 0, 100));
        range.transfer_tag.get()
    }

    fn termination(&mut self) -> (Fatal, Vec<u8>) {
        assert!(matches!(self.event(), Event::Closed(CloseReason::Violation(_))));
        assert!(self.queue.poll().is_none() && !self.queue.has_work());
        self.host.termination()
    }
}

/// A reactor leaves a queue unread while its capsules are full, and the socket is empty by then.
#[test]
fn a_command_that_a_peek_has_read_keeps_the_queue_due_until_it_is_polled() {
    let mut pair = Pair::open(0, false);
    assert!(!pair.queue.peek() && !pair.queue.has_work());
    pair.host.send(&capsule(READ, 100), &[]);
    wait_for(|| pair.queue.peek().then_some(()));
    pair.queue.flush();
    assert!(pair.queue.has_work());
    assert!(matches!(pair.queue.poll(), Some(Event::Command { .. })));
    assert!(pair.queue.poll().is_none() && !pair.queue.has_work());
}

#[test]
fn completions_report_a_queue_head_that_wraps() {
    let mut pair = Pair::open(0, false);
    for head in [1, 2, 3, 0, 1] {
        let request = pair.request(FLUSH, 0);
        pair.queue.complete(request, Completion::success(7));
        assert_eq!(
            pair.reply().0.pdu,
            Pdu::CapsuleResp(Cqe::new(Completion::success(7), 9, 3, head))
        );
    }
}

#[test]
fn read_data_is_padded_as_the_host_asked_and_implies_success_only_without_flow_control() {
    for no_flow_control in [false, true] {
        let mut pair = Pair::open(15, no_flow_control);
        let (request, mut buffer) = (pair.request(READ, 10), pair.pool.take(20));
        buffer.copy_from_slice(&content(1, 20));
        pair.queue.send(request, buffer, 5..15, Completion::SUCCESS);
        assert!(pair.queue.sending_bytes() > 0);
        let (head, data) = pair.reply();
        let range = DataRange::new(9, 0, 0, 10);
        assert_eq!(head.pdu, Pdu::C2HData { range, last: true, success: no_flow_control });
        assert_eq!((head.head_bytes, &data[..]), (64, &content(1, 20)[5..15]));
        assert_eq!(pair.host.try_receive().is_none(), no_flow_control);
        assert!(pair.queue.sending_bytes() == 0 && !pair.queue.waits_for_host());
    }
}

#[test]
fn a_write_may_come_in_padded_pieces_and_damage_to_any_fails_it() {
    for damaged in [false, true] {
        let (mut pair, data) = (Pair::open(0, false), content(1, 100));
        let tag = pair.solicit();
        assert!(pair.queue.waits_for_host());
        pair.host.framing.peer_alignment = 31;
        let first = Pdu::H2CData { range: DataRange::new(9, tag, 0, 60), last: false };
        let mut bytes = pair.host.encode(&first, &data[..60]);
        bytes[150] ^= u8::from(damaged);
        pair.host.send_bytes(&bytes);
        let second = Pdu::H2CData { range: DataRange::new(9, tag, 60, 40), last: true };
        pair.host.send(&second, &data[60..]);
        let Event::Received { buffer, result, .. } = pair.event() else { panic!("expected data") };
        if damaged {
            assert_eq!(result, Err(Status::TRANSIENT_TRANSPORT_ERROR));
        } else {
            assert_eq!((result, &buffer[..]), (Ok(Some(crc32c(&data))), &data[..]));
        }
    }
}

#[test]
fn a_bad_descriptor_fails_its_command_and_no_other() {
    let mut pair = Pair::open(0, false);
    let at = |address: u64, bytes| {
        let mut sqe = command(WRITE, Sgl::IN_CAPSULE, bytes);
        sqe.sgl.address = address.into();
        sqe
    };
    for (sqe, data_bytes, status) in [
        (command(READ, 0x40, 8), 0, Status::SGL_TYPE_INVALID),
        (command(READ, Sgl::IN_CAPSULE, 8), 8, Status::SGL_TYPE_INVALID),
        (command(WRITE, Sgl::TRANSPORT, 8), 8, Status::SGL_TYPE_INVALID),
        (command(FLUSH, Sgl::TRANSPORT, 8), 0, Status::SGL_LENGTH_INVALID),
        (Sqe { flags: 0, ..command(READ, Sgl::TRANSPORT, 8) }, 0, Status::INVALID_FIELD),
        (at(0, 8), 0, Status::SGL_LENGTH_INVALID),
        (at(1, 8), 8, Status::SGL_LENGTH_INVALID),
        (at(u64::MAX, 8), 8, Status::SGL_OFFSET_INVALID),
    ] {
        pair.host.send(&Pdu::CapsuleCmd(sqe), &content(1, data_bytes));
        let Pdu::CapsuleResp(cqe) = pair.reply().0.pdu else { panic!("expected a completion") };
        assert_eq!(cqe.completion().status, status, "{sqe:?}");
    }
    pair.host.send(&Pdu::CapsuleCmd(at(2, 3)), b"abcdefgh");
    assert!(
        matches!(pair.event(), Event::Command { data: Data::InCapsule(data), .. } if *data == *b"cde")
    );
}

#[test]
fn data_that_no_r2t_asked_for_ends_the_connection() {
    let out_of_range = Fatal::from(FatalStatus::DATA_OUT_OF_RANGE);
    for (id, tag_error, start, bytes, last, fatal) in [
        (9, 1, 0, 100, true, Fatal::invalid_field(offset::TRANSFER_TAG)),
        (9, 60_000, 0, 100, true, Fatal::invalid_field(offset::TRANSFER_TAG)),
        (8, 0, 0, 100, true, Fatal::invalid_field(offset::COMMAND_ID)),
        (9, 0, 0, 101, true, out_of_range),
        (9, 0, u32::MAX, 4, true, out_of_range),
        (9, 0, 0, 40, true, Fatal::invalid_field(offset::FLAGS)),
        (9, 0, 0, 100, false, Fatal::invalid_field(offset::FLAGS)),
    ] {
        let mut pair = Pair::open(0, false);
        let range = DataRange::new(id, pair.solicit() + tag_error, start, bytes);
        let sent = pair.host.encode(&Pdu::H2CData { range, last }, &content(1, bytes as usize));
        pair.host.send_bytes(&sent);
        assert_eq!(pair.termination(), (fatal, sent[..24].to_vec()));
    }
}

#[test]
fn each_breach_of_the_protocol_gets_its_termination_request() {
    let sequence_error = Fatal::from(FatalStatus::SEQUENCE_ERROR);
    let mut pair = Pair::unopened();
    pair.host.framing = Default::default();
    pair.host.send(&capsule(FLUSH, 0), &[]);
    assert_eq!(pair.termination().0, sequence_error);

    let (mut pair, mut request) = (Pair::unopened(), IcReq::new(DIGESTS));
    request.version = 1.into();
    pair.host.send(&Pdu::IcReq(request), &[]);
    assert_eq!(pair.termination().0.status, FatalStatus::UNSUPPORTED_PARAMETER);

    let mut pair = Pair::open(0, false);
    pair.host.send(&Pdu::IcReq(IcReq::new(DIGESTS)), &[]);
    assert_eq!(pair.termination().0, sequence_error);

    let (mut pair, mut head) = (Pair::open(0, false), Vec::new());
    pair.host.framing.write_head(&capsule(WRITE, 0), u32::MAX - 100, &mut head);
    pair.host.send_bytes(&head);
    assert_eq!(pair.termination().0, FatalStatus::LIMIT_EXCEEDED.into());

    let mut pair = Pair::open(0, false);
    let mut bytes = pair.host.encode(&capsule(FLUSH, 0), &[]);
    bytes[72..].copy_from_slice(&5_u32.to_le_bytes());
    pair.host.send_bytes(&bytes);
    assert_eq!(
        pair.termination().0,
        Fatal { status: FatalStatus::HEADER_DIGEST_ERROR, information: 5 }
    );
}

#[test]
fn commands_beyond_the_queue_end_the_connection_even_if_answers_are_queued() {
    let mut pair = Pair::open(0, false);
    let requests = [(); 4].map(|()| pair.request(FLUSH, 0));
    pair.queue.complete(requests[0], Completion::SUCCESS);
    pair.host.send(&capsule(FLUSH, 0), &[]);
    assert_eq!(pair.termination().0, FatalStatus::SEQUENCE_ERROR.into());
    pair.queue.complete(requests[1], Completion::SUCCESS);
    assert!(!pair.queue.has_work());
}

#[test]
fn a_turn_ends_while_commands_are_still_coming() {
    let mut pair = Pair::open(0, false);
    pair.host.send_bytes(&pair.host.encode(&capsule(FLUSH, 0), &[]).repeat(600));
    let mut turns = Vec::new();
    pair.queue.assume_ready();
    while pair.queue.has_work() {
        let answer = || {
            let Event::Command { request, .. } = pair.queue.poll()? else { panic!("it closed") };
            pair.queue.complete(request, Completion::SUCCESS);
            pair.queue.flush();
            Some(())
        };
        turns.push(std::iter::from_fn(answer).count());
    }
    assert!(turns.iter().sum::<usize>() == 600 && turns[0] < 600, "{turns:?}");
}

#[test]
fn seeded_garbage_ends_the_connection() {
    for seed in 0..200 {
        let mut pair = if seed % 2 == 0 { Pair::unopened() } else { Pair::open(0, false) };
        pair.host.send_bytes(&content(seed, 300));
        assert!(matches!(pair.event(), Event::Closed(_)));
    }
}
