//! Who may do what.

use std::time::SystemTime;

use sluicefs_fabric::{DeviceAddress, ShardOp};
use sluicefs_proto::id::FilesystemId;
use sluicefs_proto::shard::ShardError;
use sluicefs_proto::ticket::{Rights, Ticket, TicketKey};
use sluicefs_target::{Target, TargetConfig};

use crate::rig::*;

fn target_with_a_shard() -> (Target, DeviceAddress) {
    let target =
        Target::start(TargetConfig { reactors: 2, ..config() }, vec![memory_drive(16)]).unwrap();
    let to = address(&target, 0);
    Client::node().check_round_trip(to, 1, 100);
    (target, to)
}

/// Whether it may get, put a small and a large shard in the range, put outside it, list and delete.
fn rights_of(client: &mut Client, to: DeviceAddress) -> [bool; 6] {
    [
        get(shard(1), 0, 100),
        put(shard(10), b"small"),
        put(shard(19), &data(1, 1 << 20)),
        put(shard(20), b"outside"),
        ShardOp::List { from: shard(0) },
        delete(shard(1)),
    ]
    .map(|operation| match client.error(to, operation) {
        None => true,
        Some(ShardError::Denied) => false,
        Some(other) => panic!("{other:?}"),
    })
}

#[test]
fn a_missing_expired_forged_or_foreign_ticket_allows_nothing() {
    let (target, to) = target_with_a_shard();
    let mut raised = key().sign(&ticket(Rights::Read));
    raised.0[2] = Rights::Node as u8;
    assert_eq!(raised.claims().unwrap().rights, Rights::Node);
    for signed in [
        None,
        Some(key().sign(&Ticket { expires_unix_ms: 1, ..ticket(Rights::Node) })),
        Some(TicketKey::derive(b"another cluster").sign(&ticket(Rights::Node))),
        Some(raised),
        Some(key().sign(&Ticket { filesystem: FilesystemId(2), ..ticket(Rights::Write) })),
    ] {
        let mut client = Client::stranger(true);
        signed.into_iter().for_each(|signed| client.host.present(signed));
        assert_eq!(rights_of(&mut client, to), [false; 6]);
    }
    assert_eq!(target.usage()[0].shards, 1);
}

#[test]
fn each_right_reaches_as_far_as_it_says() {
    let (_target, to) = target_with_a_shard();
    for (rights, allowed) in [(Rights::Read, 1), (Rights::Write, 3), (Rights::Node, 6)] {
        let expected: [bool; 6] = std::array::from_fn(|at| at < allowed);
        assert_eq!(rights_of(&mut Client::holding(&ticket(rights)), to), expected);
    }
}

#[test]
fn a_ticket_stops_working_when_it_expires_and_a_new_one_takes_over() {
    let (_target, to) = target_with_a_shard();
    let now_ms = || u64::try_from(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis()).unwrap();
    let expires_unix_ms = now_ms() + 500;
    let mut client = Client::holding(&Ticket { expires_unix_ms, ..ticket(Rights::Read) });
    wait_until("the ticket is refused", || {
        client.error(to, get(shard(1), 0, 1)) == Some(ShardError::Denied)
    });
    assert!(now_ms() >= expires_unix_ms);
    client.host.present(key().sign(&ticket(Rights::Read)));
    assert_eq!(client.error(to, get(shard(1), 0, 1)), None);
}

#[test]
fn only_a_nodes_ticket_reaches_the_room_that_is_kept_for_repair() {
    let (target, to) = target_with_a_shard();
    target.limit_clients(to.device, target.usage()[0].used_bytes);
    let error = |rights| Client::holding(&ticket(rights)).error(to, put(shard(10), b"more"));
    assert_eq!([Rights::Write, Rights::Node].map(error), [Some(ShardError::NoSpace), None]);
}
