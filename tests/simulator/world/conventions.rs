//! What each simulated node is called, and when time begins.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use sluicefs_proto::id::NodeId;

pub const UNIX_TIME_AT_START: Duration = Duration::from_secs(1_800_000_000);

pub fn id_of(node: usize) -> NodeId {
    NodeId(node as u64 + 1)
}

/// A name only: nothing listens on it or connects to it.
pub fn address_of(node: usize) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, u16::try_from(node + 1).unwrap()).into()
}

pub fn node_at(address: SocketAddr) -> usize {
    usize::from(address.port() - 1)
}
