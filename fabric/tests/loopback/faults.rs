//! Shard operations when the target or the network misbehaves.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use sluicefs_fabric::target::TargetQueue;
use sluicefs_fabric::{DeviceAddress, ShardOutput};
use sluicefs_proto::shard::ShardError;
use socket2::{Domain, Socket, Type};

use crate::rig::{Rig, content, data, wait_for};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_refused_connection_fails_at_once_and_spares_other_nodes() {
    // A port that is held, so nobody else has it, but not listened on.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let target = socket.local_addr().unwrap().as_socket().unwrap();
    let mut rig = Rig::new(true);
    for _ in 0..3 {
        rig.host.submit(rig.now, DeviceAddress { target, ..rig.to }, rig.put(1, 10), 0);
        assert_eq!(rig.next_completion().1.unwrap_err(), ShardError::Unreachable);
        rig.run(rig.put(1, 10)).unwrap();
    }
}

#[test]
fn a_node_that_accepts_and_says_nothing_fails_at_the_connect_timeout() {
    let (silent, mut rig) = (TcpListener::bind("127.0.0.1:0").unwrap(), Rig::new(true));
    rig.to.target = silent.local_addr().unwrap();
    rig.submit(rig.put(1, 10), 0);
    rig.turn_until(|rig| rig.due == Some(rig.now + 2 * SECOND));
    assert!(rig.host.poll_completion().is_none());
    rig.now += 2 * SECOND;
    assert_eq!(rig.next_completion().1.unwrap_err(), ShardError::Unreachable);
    assert_eq!(rig.host.drive(rig.now), None);
}

#[test]
fn a_stall_fails_everything_on_time_however_many_commands_follow() {
    let mut rig = Rig::new(true);
    rig.run(rig.put(1, 10)).unwrap();
    rig.target.stalled = true;
    for context in 0..10 {
        assert!(rig.host.poll_completion().is_none());
        rig.submit(rig.put(2, 10), context);
        rig.turn();
        rig.now += SECOND;
    }
    for expected in 0..10 {
        let (context, outcome) = rig.next_completion();
        assert_eq!((context, outcome.unwrap_err()), (expected, ShardError::Unreachable));
    }
    rig.target.stalled = false;
    assert_eq!(data(rig.run(rig.get(1, 0, 10))), content(1, 10));
}

#[test]
fn a_slow_transfer_is_no_stall() {
    let mut rig = Rig::relayed(true, 8192);
    rig.run(rig.put(1, 200_000)).unwrap();
    rig.submit(rig.get(1, 0, 200_000), 0);
    let start = rig.now;
    let (_, outcome) = wait_for(|| {
        rig.turn();
        rig.now += SECOND;
        rig.host.poll_completion()
    });
    assert!(data(outcome) == content(1, 200_000) && rig.now > start + 20 * SECOND);
}

#[test]
fn a_host_that_was_paused_reads_its_answers_before_it_blames_the_target() {
    let mut rig = Rig::new(true);
    rig.run(rig.put(1, 10)).unwrap();
    rig.submit(rig.get(1, 0, 10), 0);
    rig.host.drive(rig.now);
    rig.target.log = Some(Vec::new());
    let unwatched = mio::Poll::new().unwrap();
    wait_for(|| {
        rig.target.connections[1].as_mut().unwrap().queue.assume_ready();
        rig.target.turn(unwatched.registry());
        rig.target.log.as_mut().unwrap().pop()
    });
    rig.now += 20 * SECOND;
    assert_eq!(data(rig.next_completion().1), content(1, 10));
}

#[test]
fn an_operation_that_finds_its_connection_dead_is_retried_on_a_new_one() {
    let mut rig = Rig::new(true);
    rig.run(rig.put(0, 10)).unwrap();
    for stripe in 1..=3 {
        rig.target.drop_connections();
        rig.run(rig.put(stripe, 100_000)).unwrap();
    }
    assert_eq!(rig.controller_count(), 4);
}

#[test]
fn an_operation_is_retried_only_once() {
    let mut rig = Rig::new(true);
    rig.run(rig.put(0, 10)).unwrap();
    rig.target.stalled = true;
    rig.target.drop_connections();
    rig.submit(rig.get(0, 0, 10), 0);
    rig.turn_until(|rig| rig.target.tickets.get(2).is_some_and(|tickets| !tickets.is_empty()));
    rig.target.drop_connections();
    assert_eq!(rig.next_completion().1.unwrap_err(), ShardError::Unreachable);
    assert_eq!(rig.controller_count(), 2);
}

#[test]
fn a_connection_that_drops_in_mid_transfer_fails_its_operations_and_frees_their_payloads() {
    let mut rig = Rig::relayed(true, 8192);
    let payload = rig.payload(1, 4 << 20);
    for context in 0..200 {
        let (shard, generation) = Default::default();
        let put = sluicefs_fabric::ShardOp::Put { shard, generation, payload: payload.clone() };
        rig.submit(put, context);
    }
    rig.turn_until(|rig| {
        rig.target.connections.iter().flatten().any(|open| open.queue.transferred_bytes() > 100_000)
    });
    rig.target.drop_connections();
    for expected in 0..200 {
        let (context, outcome) = rig.next_completion();
        assert_eq!((context, outcome.unwrap_err()), (expected, ShardError::Unreachable));
    }
    assert_eq!(std::sync::Arc::strong_count(&payload), 1);
}

#[test]
fn damaged_data_fails_only_its_own_operation() {
    let mut rig = Rig::relayed(true, 8192);
    rig.run(rig.put(1, 50_000)).unwrap();
    for bytes in [2000, 50_000] {
        rig.relay.as_mut().unwrap().damage_to_target = Some((1000, 1));
        assert_eq!(rig.run(rig.put(2, bytes)).unwrap_err(), ShardError::Corrupt);
        rig.relay.as_mut().unwrap().damage_to_host = Some((1000, 1));
        assert_eq!(rig.run(rig.get(1, 0, bytes)).unwrap_err(), ShardError::Corrupt);
    }
    assert!(data(rig.run(rig.get(1, 0, 50_000))) == content(1, 50_000));
    assert_eq!(rig.controller_count(), 1);
}

#[test]
fn seeded_damage_in_either_direction_completes_every_operation_and_digests_keep_bytes_right() {
    let mut failed_count = 0;
    for seed in 0..600 {
        let (mut random, digests) = (fastrand::Rng::with_seed(seed), seed % 4 < 2);
        let mut rig = Rig::relayed(digests, 8192);
        rig.target.options.in_capsule_bytes = 8192;
        // Heads are a small part of the stream, so the damage is aimed near its start, and a third
        // of the time at that of the admin queue.
        if seed % 3 != 0 {
            rig.run(rig.put(1, 9)).unwrap();
        }
        let relay = rig.relay.as_mut().unwrap();
        let damage =
            if seed % 2 == 0 { &mut relay.damage_to_host } else { &mut relay.damage_to_target };
        *damage = Some((random.usize(..400), random.u8(1..)));
        for (context, op) in (0..).zip([rig.put(1, 9), rig.put(2, 9000), rig.get(1, 0, 9)]) {
            rig.submit(op, context);
        }
        let mut open = vec![0, 1, 2];
        while !open.is_empty() {
            let (context, outcome) = wait_for(|| {
                rig.turn();
                rig.now += SECOND / 50;
                rig.host.poll_completion()
            });
            open.remove(open.binary_search(&context).expect("it completes only once"));
            match outcome {
                Ok(ShardOutput::Data(bytes)) if digests => assert_eq!(*bytes, content(1, 9)),
                Ok(_) => {}
                Err(_) => failed_count += 1,
            }
        }
    }
    assert!(failed_count > 300, "only {failed_count} operations met the damage");
}
