//! The host's queue against a scripted target, with ordinary Read and Write.

use std::net::TcpListener;
use std::sync::Arc;

use sluicefs_fabric::tcp::TcpHostQueue;
use sluicefs_fabric::{BufferPool, CloseReason, Finished, Payload, Transfer};
use sluicefs_proto::nvme::tcp::{
    DataRange, Digests, Fatal, FatalStatus, Head, IcResp, Pdu, Sender, offset,
};
use sluicefs_proto::nvme::{Completion, Cqe, Sgl, Sqe};

use crate::peer::{DIGESTS, Peer};
use crate::rig::{content, wait_for};

struct Pair {
    queue: TcpHostQueue<()>,
    target: Peer,
}

fn success(id: u16) -> Pdu {
    Pdu::CapsuleResp(Cqe::new(Completion::SUCCESS, id, 1, 0))
}

fn read_data(id: u16, start: u32, bytes: u32, last: bool) -> Pdu {
    Pdu::C2HData { range: DataRange::new(id, 0, start, bytes), last, success: false }
}

fn r2t(id: u16, start: u32, bytes: u32) -> Pdu {
    Pdu::R2T(DataRange::new(id, 7, start, bytes))
}

impl Pair {
    fn unopened() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let queue = TcpHostQueue::connect(listener.local_addr().unwrap(), DIGESTS, 4).unwrap();
        let mut pair =
            Self { queue, target: Peer::new(listener.accept().unwrap().0, Sender::Host) };
        assert!(matches!(pair.sent().0.pdu, Pdu::IcReq(_)));
        pair
    }

    /// The target wants data aligned to 32 bytes, and at most 4096 in a PDU.
    fn open() -> Self {
        let (mut pair, mut response) = (Self::unopened(), IcResp::new(DIGESTS, 4096));
        response.alignment = 7;
        pair.target.send(&Pdu::IcResp(response), &[]);
        wait_for(|| {
            assert!(pair.turn().unwrap().is_none());
            pair.queue.has_room().then_some(())
        });
        pair
    }

    fn turn(&mut self) -> Result<Option<Finished<()>>, CloseReason> {
        self.queue.assume_ready();
        let finished = self.queue.poll()?;
        self.queue.flush().map(|()| finished)
    }

    fn sent(&mut self) -> (Head, Vec<u8>) {
        wait_for(|| {
            assert!(self.turn().unwrap().is_none());
            self.target.try_receive()
        })
    }

    fn outcome(&mut self) -> Result<Finished<()>, CloseReason> {
        wait_for(|| self.turn().transpose())
    }

    fn submit(&mut self, opcode: u8, transfer: Transfer) -> (Sqe, Vec<u8>) {
        self.queue.submit(Sqe::new(opcode, 1), transfer, ());
        let (Head { pdu: Pdu::CapsuleCmd(sqe), .. }, data) = self.sent() else {
            panic!("expected a command");
        };
        (sqe, data)
    }

    fn read(&mut self, bytes: usize) -> u16 {
        self.submit(2, Transfer::Read(BufferPool::new(0).take(bytes))).0.command_id.get()
    }

    fn write(&mut self, bytes: usize) -> (Sqe, Vec<u8>) {
        let mut buffer = BufferPool::new(0).take(bytes);
        buffer.copy_from_slice(&content(1, bytes));
        self.submit(1, Transfer::Write(Arc::new(buffer)))
    }
}

#[test]
fn a_write_goes_in_its_capsule_only_up_to_the_advertised_size() {
    let mut pair = Pair::open();
    pair.queue.set_in_capsule_bytes(512);
    let (sqe, data) = pair.write(512);
    assert_eq!((sqe.sgl, data), (Sgl::new(Sgl::IN_CAPSULE, 512), content(1, 512)));
    let (sqe, data) = pair.write(513);
    assert_eq!((sqe.sgl, data), (Sgl::new(Sgl::TRANSPORT, 513), vec![]));
}

#[test]
fn write_data_follows_each_r2t_within_the_targets_size_and_alignment() {
    let (mut pair, mut buffer) = (Pair::open(), BufferPool::new(0).take(9988));
    buffer.copy_from_slice(&content(1, 9988));
    let payload = Arc::new(Payload::seal(buffer));
    let id = pair.submit(1, Transfer::WritePayload(payload.clone())).0.command_id.get();
    let mut received = Vec::new();
    for (grant, pieces) in [
        (r2t(id, 0, 9000), &[(0, 4096, false), (4096, 4096, false), (8192, 808, true)][..]),
        (r2t(id, 9000, 1000), &[(9000, 1000, true)]),
    ] {
        pair.target.send(&grant, &[]);
        for &(start, bytes, last) in pieces {
            let (head, data) = pair.sent();
            let range = DataRange::new(id, 7, start, bytes);
            assert_eq!((head.pdu, head.head_bytes), (Pdu::H2CData { range, last }, 32));
            received.extend(data);
        }
    }
    pair.target.send(&success(id), &[]);
    assert_eq!(pair.outcome().unwrap().completion, Completion::SUCCESS);
    assert_eq!(received, payload.wire_bytes());
}

#[test]
fn read_data_may_come_in_pieces_and_stand_in_for_the_completion() {
    let (mut pair, data) = (Pair::open(), content(1, 100));
    let id = pair.read(100);
    pair.target.send(&read_data(id, 0, 60, false), &data[..60]);
    let range = DataRange::new(id, 0, 60, 40);
    pair.target.send(&Pdu::C2HData { range, last: true, success: true }, &data[60..]);
    let finished = pair.outcome().unwrap();
    assert_eq!((finished.completion, finished.read_bytes), (Completion::SUCCESS, 100));
    assert!(matches!(finished.transfer, Transfer::Read(buffer) if *buffer == data));
}

#[test]
fn a_read_that_succeeds_short_says_how_much_came() {
    let mut pair = Pair::open();
    let id = pair.read(100);
    pair.target.send(&read_data(id, 0, 60, true), &[0; 60]);
    pair.target.send(&success(id), &[]);
    assert_eq!(pair.outcome().unwrap().read_bytes, 60);
}

#[test]
fn each_breach_of_the_protocol_gets_its_termination_request_and_returns_the_commands() {
    let (read, write) = (0, 1);
    let sequence_error = Fatal::from(FatalStatus::SEQUENCE_ERROR);
    let out_of_range = Fatal::from(FatalStatus::DATA_OUT_OF_RANGE);
    for (pdus, fatal) in [
        (vec![read_data(read, 0, 101, true)], out_of_range),
        (vec![read_data(read, u32::MAX, 2, true)], out_of_range),
        (vec![read_data(read, 0, 60, false), read_data(read, 0, 60, true)], out_of_range),
        (vec![read_data(read, 0, 60, true), read_data(read, 60, 40, true)], sequence_error),
        (vec![read_data(write, 0, 8, true)], sequence_error),
        (vec![read_data(900, 0, 8, true)], Fatal::invalid_field(offset::COMMAND_ID)),
        (vec![r2t(read, 0, 8)], sequence_error),
        (vec![r2t(write, 0, 10_001)], out_of_range),
        (vec![r2t(write, 0, 8), r2t(write, 8, 8)], FatalStatus::LIMIT_EXCEEDED.into()),
        (vec![success(write)], sequence_error),
        (vec![success(read + 1024)], Fatal::invalid_field(offset::RESPONSE_COMMAND_ID)),
        (vec![Pdu::IcResp(IcResp::new(DIGESTS, 4096))], sequence_error),
    ] {
        let mut pair = Pair::open();
        assert_eq!((pair.read(100), pair.write(10_000).0.command_id.get()), (read, write));
        let encode = |pdu: &Pdu| match pdu {
            Pdu::C2HData { range, .. } => {
                pair.target.encode(pdu, &vec![0; range.length.get() as usize])
            }
            _ => pair.target.encode(pdu, &[]),
        };
        let bytes: Vec<_> = pdus.iter().flat_map(encode).collect();
        pair.target.send_bytes(&bytes);
        assert!(matches!(pair.outcome(), Err(CloseReason::Violation(_))), "{pdus:?}");
        assert_eq!(pair.target.termination().0, fatal, "{pdus:?}");
        assert!(pair.queue.abandon().map(|((), transfer)| transfer.bytes()).eq([100, 10_000]));
    }
}

#[test]
fn a_target_that_declines_digests_or_allows_no_data_is_refused() {
    for (response, field) in [
        (IcResp::new(Digests::default(), 4096), offset::DIGESTS),
        (IcResp::new(DIGESTS, 0), offset::MAX_H2C_DATA),
    ] {
        let mut pair = Pair::unopened();
        pair.target.send(&Pdu::IcResp(response), &[]);
        assert!(pair.outcome().is_err());
        assert_eq!(pair.target.termination().0.information, field);
    }
}

#[test]
fn a_termination_request_is_reported_with_its_reason() {
    let (mut pair, sent) = (Pair::open(), Fatal::invalid_field(3));
    pair.target.send(&Pdu::C2HTermReq(sent.into()), &[]);
    assert!(matches!(pair.outcome(), Err(CloseReason::Terminated(fatal)) if fatal == sent));
}

#[test]
fn seeded_garbage_ends_the_connection() {
    for seed in 0..200 {
        let mut pair = if seed % 2 == 0 { Pair::unopened() } else { Pair::open() };
        pair.target.send_bytes(&content(seed, 300));
        assert!(pair.outcome().is_err());
    }
}
