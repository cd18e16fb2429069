//! Whatever is sent to a node's port ends that connection alone.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::counts::nodes;
use crate::rig::{MIB, Rig, assert_same, has_ended, pattern};

fn assert_closed_after(address: &str, bytes: &[u8]) {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    socket.set_write_timeout(Some(Duration::from_secs(30))).unwrap();
    let ended = socket.write_all(bytes).and_then(|()| socket.read_to_end(&mut Vec::new()));
    let kind = ended.err().map(|error| error.kind());
    assert!(
        matches!(kind, None | Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)),
        "{address} kept the connection: {kind:?}"
    );
}

#[test]
fn garbage_and_oversized_messages_close_their_connection_and_nothing_else() {
    let rig = Rig::started(&[]);
    let (status, data) = (rig.status(), pattern(0, 3 * MIB));
    rig.put("before", &data);

    let oversized_pdu = [&[0, 0, 128, 0, 0xff, 0xff, 0xff, 0xff][..], &[0; 120]].concat();
    let oversized_record = [&[0x16, 3, 1, 0xff, 0xff][..], &[0; 70_000]].concat();
    let http = b"GET / HTTP/1.1\r\nHost: node\r\n\r\n".repeat(8);
    let noise = (1..=16).map(|seed| pattern(seed, 100_000));
    let messages: Vec<_> =
        [oversized_pdu, oversized_record, http].into_iter().chain(noise).collect();
    for node in nodes(&status) {
        for port in ["control_address", "fabric_address"] {
            let address = node[port].as_str().unwrap();
            messages.iter().for_each(|message| assert_closed_after(address, message));
        }
    }

    assert!((1..=3).all(|node| !has_ended(rig.node_pid(node))));
    rig.put("after", &data);
    ["before", "after"].into_iter().for_each(|name| assert_same(&rig.get(name), &data));
    assert_eq!(rig.status()["healthy"], true);
}
