//! Hosts that misbehave, and the bounds that keep them from harming others.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use sluicefs_proto::id::Generation;
use sluicefs_proto::nvme::tcp::{Digests, Framing, IcReq, Pdu};
use sluicefs_proto::nvme::{
    AdminCommand, Completion, Configuration, Connect, ConnectData, Cqe, DYNAMIC_CONTROLLER_ID,
    FabricsCommand, Nqn, Property, SHARD_SUBSYSTEM_NQN, Sgl, ShardCommand, Sqe, Status,
};
use sluicefs_proto::shard::MAX_SHARD_BYTES;
use sluicefs_proto::ticket::Rights;
use sluicefs_target::{Error, Poll, Target, TargetConfig};
use zerocopy::{FromBytes, IntoBytes};

use crate::rig::*;

const LARGEST: u32 = 4 << 20;

/// One queue, spoken by hand.
struct RawQueue(TcpStream);

impl RawQueue {
    fn silent(target: SocketAddr) -> Self {
        let stream = TcpStream::connect(target).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        Self(stream)
    }

    fn opened(target: SocketAddr) -> Self {
        let mut queue = Self::silent(target);
        queue.send(&Pdu::IcReq(IcReq::new(Digests::default())), &[]);
        queue.0.read_exact(&mut [0; 128]).unwrap();
        queue
    }

    fn connected(
        target: SocketAddr,
        queue_id: u16,
        controller: u16,
        keep_alive_ms: u32,
    ) -> (Self, u16) {
        let [subsystem, host] = [SHARD_SUBSYSTEM_NQN, "nqn.2026-01.org.example:raw"].map(Nqn::new);
        let data = ConnectData::new([9; 16], controller, subsystem.unwrap(), host.unwrap());
        let connect = Connect { queue_id, sq_size: 31, disable_flow_control: false, keep_alive_ms };
        let mut queue = Self::opened(target);
        let completion = queue.call(FabricsCommand::Connect(connect).encode(), data.as_bytes());
        assert_eq!(completion.status, Status::SUCCESS);
        (queue, completion.result.try_into().unwrap())
    }

    /// An admin queue that has shown a node's ticket, and an I/O queue.
    fn pair(target: SocketAddr, keep_alive_ms: u32) -> (Self, Self) {
        let (mut admin, id) = Self::connected(target, 0, DYNAMIC_CONTROLLER_ID, keep_alive_ms);
        assert_eq!(admin.configure(Configuration::ENABLED.0), Completion::SUCCESS);
        let signed = key().sign(&ticket(Rights::Node));
        assert_eq!(
            admin.call(AdminCommand::PresentTicket.encode(), &signed.0),
            Completion::SUCCESS
        );
        (admin, Self::connected(target, 1, id, 0).0)
    }

    fn send(&mut self, pdu: &Pdu, data: &[u8]) {
        let mut bytes = Vec::new();
        Framing::default().write_head(pdu, data.len().try_into().unwrap(), &mut bytes);
        bytes.extend_from_slice(data);
        self.0.write_all(&bytes).unwrap();
    }

    fn response(&mut self) -> Completion {
        let mut pdu = [0; 24];
        self.0.read_exact(&mut pdu).unwrap();
        Cqe::read_from_bytes(&pdu[8..]).unwrap().completion()
    }

    fn call(&mut self, mut sqe: Sqe, data: &[u8]) -> Completion {
        if !data.is_empty() {
            sqe.sgl = Sgl::new(Sgl::IN_CAPSULE, data.len().try_into().unwrap());
        }
        self.send(&Pdu::CapsuleCmd(sqe), data);
        self.response()
    }

    fn configure(&mut self, value: u32) -> Completion {
        self.call(FabricsCommand::PropertySet(Property::Configuration, value.into()).encode(), &[])
    }

    /// Sends `count` of `command`, and moves none of their data.
    fn start(&mut self, command: ShardCommand, count: u16) {
        for id in 0..count {
            let sgl = Sgl::new(Sgl::TRANSPORT, command.transfer_bytes().try_into().unwrap());
            self.send(
                &Pdu::CapsuleCmd(Sqe { sgl, command_id: id.into(), ..command.encode(1) }),
                &[],
            );
        }
    }

    fn expect_close(mut self) {
        match std::io::copy(&mut self.0, &mut std::io::sink()) {
            Err(error) if error.kind() != ErrorKind::ConnectionReset => {
                panic!("still open: {error}")
            }
            _ => {}
        }
    }
}

fn start(config: TargetConfig) -> Target {
    Target::start(config, vec![memory_drive(256)]).unwrap()
}

fn tight() -> TargetConfig {
    TargetConfig { buffer_bytes: 16 << 20, ..config() }
}

#[test]
fn garbage_or_an_oversized_pdu_closes_that_connection_only() {
    // So that nothing but the bad bytes can be what closes a connection.
    let target = start(TargetConfig { stall_timeout: 2 * DEADLINE, ..config() });
    let (to, mut client) = (address(&target, 0), Client::node());
    let oversized = [&[4, 0, 72, 72][..], &u32::MAX.to_le_bytes(), &[0; 64]].concat();
    let http = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".repeat(8);
    for (stripe, bytes) in (0..).zip([oversized, http, vec![0xff; 999], data(1, 999)]) {
        let (admin, io) = RawQueue::pair(to.target, 0);
        for mut queue in [RawQueue::silent(to.target), RawQueue::opened(to.target), io, admin] {
            queue.0.write_all(&bytes).unwrap();
            queue.expect_close();
            client.check_round_trip(to, stripe, 100_000);
        }
    }
}

#[test]
fn mangled_commands_from_a_ticket_holder_never_stop_the_target() {
    let target = start(config());
    let (to, mut random) = (address(&target, 0), fastrand::Rng::with_seed(1));
    Client::node().check_round_trip(to, 1, 100_000);
    let (shard, generation) = (shard(1), Generation(0));
    for _ in 0..150 {
        let (mut admin, mut io) = RawQueue::pair(to.target, 0);
        for (queue, is_io) in [(&mut io, true), (&mut admin, false)] {
            let mut bytes = Vec::new();
            for _ in 0..30 {
                let command = [
                    ShardCommand::Put { shard, generation, data_bytes: random.u32(1..9000) },
                    ShardCommand::Get {
                        shard,
                        offset: random.u32(..110_000),
                        length: random.u32(1..9000),
                    },
                    ShardCommand::Delete { shard, generation },
                    ShardCommand::List { from: shard },
                ][random.usize(..4)];
                let mut sqe = if is_io { command.encode(1) } else { Sqe::new(random.u8(..16), 1) };
                let length =
                    if is_io { command.transfer_bytes().try_into().unwrap() } else { 4096 };
                let in_capsule = sqe.opcode & 3 == 1 && random.bool();
                sqe.sgl =
                    Sgl::new(if in_capsule { Sgl::IN_CAPSULE } else { Sgl::TRANSPORT }, length);
                if random.bool() {
                    sqe.as_mut_bytes()[random.usize(..64)] = random.u8(..);
                }
                let data_bytes = if in_capsule { length } else { 0 };
                Framing::default().write_head(&Pdu::CapsuleCmd(sqe), data_bytes, &mut bytes);
                bytes.resize(bytes.len() + data_bytes as usize, 0);
            }
            // The target may have closed the queue over an earlier command.
            let _ = queue.0.write_all(&bytes);
            let _ = queue.0.read(&mut [0; 24]);
        }
    }
    Client::node().check_round_trip(to, 2, MAX_SHARD_BYTES);
    assert!(!target.usage()[0].failed);
}

#[test]
fn a_host_that_connects_and_stalls_or_stops_its_keep_alives_is_dropped() {
    let target = start(TargetConfig { stall_timeout: Duration::from_secs(2), ..config() });
    let to = target.local_addr();
    let (admin, io) = RawQueue::pair(to, 2000);
    let no_ticket = RawQueue::connected(to, 0, DYNAMIC_CONTROLLER_ID, 0).0;
    let (mut kept, _kept_io) = RawQueue::pair(to, 0);
    for queue in [RawQueue::silent(to), RawQueue::opened(to), no_ticket, admin, io] {
        queue.expect_close();
    }
    assert_eq!(kept.call(AdminCommand::KeepAlive.encode(), &[]), Completion::SUCCESS);
}

#[test]
fn a_reset_aborts_held_event_requests_and_closes_the_io_queue() {
    let target = start(config());
    let (mut admin, io) = RawQueue::pair(target.local_addr(), 0);
    admin.send(&Pdu::CapsuleCmd(AdminCommand::AsyncEventRequest.encode()), &[]);
    assert_eq!(admin.call(AdminCommand::KeepAlive.encode(), &[]), Completion::SUCCESS);
    assert_eq!(admin.configure(0).status, Status::ABORTED_QUEUE_DELETED);
    assert_eq!(admin.response(), Completion::SUCCESS);
    io.expect_close();
}

#[test]
fn one_host_that_sits_on_buffers_holds_up_no_other() {
    let target = start(TargetConfig { stall_timeout: 2 * DEADLINE, ..tight() });
    let to = address(&target, 0);
    let (_admin, mut hog) = RawQueue::pair(to.target, 0);
    hog.start(
        ShardCommand::Put { shard: shard(9), generation: Generation(1), data_bytes: LARGEST },
        30,
    );
    hog.0.read_exact(&mut [0; 24]).unwrap();
    Client::node().check_round_trip(to, 1, MAX_SHARD_BYTES);
}

#[test]
fn hosts_that_take_every_buffer_and_stall_are_dropped_and_the_buffers_come_back() {
    let target = start(TargetConfig { stall_timeout: Duration::from_secs(1), ..tight() });
    let (to, mut client) = (address(&target, 0), Client::node());
    client.check_round_trip(to, 1, MAX_SHARD_BYTES);
    let unsent =
        ShardCommand::Put { shard: shard(9), generation: Generation(1), data_bytes: LARGEST };
    let unread = ShardCommand::Get { shard: shard(1), offset: 0, length: LARGEST };
    for (stripe, command) in [(2, unsent), (3, unread)] {
        let mut hogs = [0, 1].map(|_| RawQueue::pair(to.target, 0));
        for (_, io) in &mut hogs {
            io.start(command, 30);
            io.0.read_exact(&mut [0; 24]).unwrap();
        }
        client.check_round_trip(to, stripe, MAX_SHARD_BYTES);
    }
}

#[test]
fn hosts_that_want_far_more_than_the_buffers_hold_all_finish() {
    overload(Poll::Adaptive);
}

/// It reads ahead of its events, at times when full capsules keep it from taking what it has read.
#[test]
fn they_finish_on_a_reactor_that_spins_too() {
    overload(Poll::Always);
}

fn overload(poll: Poll) {
    let folder = tempfile::tempdir().unwrap();
    let drive = file_drive(&folder.path().join("device"), 512);
    let target = Target::start(TargetConfig { poll, ..tight() }, vec![drive]).unwrap();
    let to = address(&target, 0);
    std::thread::scope(|scope| {
        for (host, size, count) in
            [(0, 3 << 20, 12), (1, 3 << 20, 12), (2, 30_000, 500), (3, 30_000, 500)]
        {
            scope.spawn(move || {
                let (mut client, data) = (Client::node(), data(host, size));
                let ids = || (0..count).map(|n| shard(1000 * host + n));
                assert!(client.run(ids().map(|id| (to, put(id, &data)))).iter().all(Result::is_ok));
                let gets = client.run(ids().map(|id| (to, get(id, 0, size))));
                assert!(gets.into_iter().all(|answer| bytes_of(answer).unwrap() == data));
            });
        }
    });
}

#[test]
fn connections_beyond_the_cap_are_turned_away_until_one_closes() {
    let config =
        TargetConfig { max_connections: 4, stall_timeout: 2 * DEADLINE, reactors: 2, ..config() };
    let target = start(config);
    let (to, mut client) = (address(&target, 0), Client::node());
    client.check_round_trip(to, 1, 10);
    let others = RawQueue::pair(to.target, 0);
    RawQueue::silent(to.target).expect_close();
    client.check_round_trip(to, 2, 10);
    drop(others);
    wait_until("a new host gets in", || Client::node().call(to, get(shard(1), 0, 1)).is_ok());
}

#[test]
fn an_impossible_setting_is_named() {
    for (config, named) in [
        (TargetConfig { reactors: 0, ..config() }, "reactors is 0"),
        (TargetConfig { cores: vec![0, 1], ..config() }, "cores names 2 cores for 1"),
        (TargetConfig { cores: vec![1023], ..config() }, "core 1023"),
        (TargetConfig { cores: vec![usize::MAX], ..config() }, "does not exist"),
        (TargetConfig { reactors: 2, ..tight() }, "at least 32 MiB"),
        (TargetConfig { max_connections: 1, ..config() }, "max_connections is 1"),
        (TargetConfig { stall_timeout: Duration::ZERO, ..config() }, "stall_timeout"),
    ] {
        let error = Target::start(config, Vec::new()).unwrap_err().to_string();
        assert!(error.contains(named), "{error}");
    }
    let core = rustix::thread::sched_getcpu();
    let first = start(TargetConfig { cores: vec![core], ..config() });
    Client::node().check_round_trip(address(&first, 0), 1, 10);
    let second = Target::start(TargetConfig { listen: first.local_addr(), ..config() }, Vec::new());
    assert!(matches!(second, Err(Error::Listen { .. })));
}
