//! The paths to one node, one for each of its ports that the host may use.

use std::net::SocketAddr;
use std::time::Instant;

use sluicefs_proto::nvme::{Port, Transport};

use super::node::Node;
use crate::TransportChoice;

/// An operation notes the paths that have failed it in this many bits.
const MAX_PATHS: usize = u32::BITS as usize;

#[derive(Default)]
pub(super) struct Route {
    /// All that the node has, as far as is known.
    pub(super) ports: Vec<Port>,
    /// Indices of the host's paths.
    pub(super) paths: Vec<usize>,
    turn: usize,
}

/// The ports to try at an address about which nothing else is known, the better first.
pub(super) fn ports_at(address: SocketAddr) -> [Port; 2] {
    [Transport::Rdma, Transport::Tcp].map(|transport| Port { transport, address })
}

pub(super) fn usable(choice: TransportChoice, ports: &[Port]) -> Vec<Port> {
    let is_allowed = |port: &Port| {
        choice.allows(*port).unwrap_or_else(|why| {
            tracing::info!("not using {port}: {why}");
            false
        })
    };
    ports.iter().copied().filter(is_allowed).take(MAX_PATHS).collect()
}

impl Route {
    /// A path that is not in `tried`, which it joins. Paths that work take turns, and RDMA's come
    /// before TCP's. Those that are down are the last resort, and are probed meanwhile.
    pub(super) fn pick<C>(
        &mut self,
        nodes: &mut [Node<C>],
        tried: &mut u32,
        now: Instant,
    ) -> Option<usize> {
        self.paths.iter().for_each(|&path| nodes[path].probe_if_due(now));
        let count = self.paths.len();
        let untried =
            (1..=count).map(|step| (self.turn + step) % count).filter(|at| *tried >> at & 1 == 0);
        self.turn = untried.min_by_key(|&at| nodes[self.paths[at]].rank())?;
        *tried |= 1 << self.turn;
        Some(self.paths[self.turn])
    }
}
