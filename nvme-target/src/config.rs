//! The settings of a target.

use std::net::SocketAddr;
use std::time::Duration;

use rustix::thread::CpuSet;
use sluicefs_proto::network::Networks;
use sluicefs_proto::ticket::TicketKey;

use crate::reactor::MIN_BUFFER_BYTES;
use crate::{Error, TransportChoice};

const MAX_REACTORS: usize = 256;
const MAX_ADDRESSES: usize = 16;
const MAX_CONNECTIONS: usize = 65_000;

/// What a reactor does when it has nothing to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Poll {
    /// Spins briefly while small gets come in quick succession, and otherwise sleeps in the kernel.
    #[default]
    Adaptive,
    /// Spins. For cores that run nothing else.
    Always,
}

/// The settings of a target.
#[derive(Clone, Debug)]
pub struct TargetConfig {
    /// Where to listen. Port zero picks a free one.
    pub listen: SocketAddr,
    /// Its addresses on other NICs.
    pub also_listen: Vec<SocketAddr>,
    /// What to serve at each address.
    pub transport: TransportChoice,
    /// The IP traffic class of its packets: four times their DSCP.
    pub traffic_class: Option<u8>,
    /// The key that tickets must be signed with.
    pub ticket_key: TicketKey,
    /// Where hosts may connect from, until [`Target::admit`](crate::Target::admit) says otherwise.
    pub networks: Networks,
    /// How many reactor threads.
    pub reactors: usize,
    /// The core of each reactor. Empty: they are not pinned.
    pub cores: Vec<usize>,
    /// Whether idle reactors sleep.
    pub poll: Poll,
    /// The memory for data on its way, shared out evenly. Each reactor needs at least 16 MiB.
    pub buffer_bytes: usize,
    /// The most connections. A host has one for its admin queue and one for each I/O queue.
    pub max_connections: usize,
    /// How long a host may take to connect, or hold up a transfer, before it is dropped.
    pub stall_timeout: Duration,
}

impl TargetConfig {
    /// One adaptive reactor, 256 MiB of buffers, 40,000 connections and 5 s for a stall.
    pub fn new(listen: SocketAddr, ticket_key: TicketKey) -> Self {
        Self {
            listen,
            ticket_key,
            networks: Networks::default(),
            reactors: 1,
            also_listen: Vec::new(),
            transport: TransportChoice::Auto,
            traffic_class: None,
            cores: Vec::new(),
            poll: Poll::Adaptive,
            buffer_bytes: 256 << 20,
            max_connections: 40_000,
            stall_timeout: Duration::from_secs(5),
        }
    }

    /// With that many reactors, and buffers enough for them.
    pub fn with_reactors(self, reactors: usize) -> Self {
        let buffer_bytes = self.buffer_bytes.max(reactors.saturating_mul(MIN_BUFFER_BYTES));
        Self { reactors, buffer_bytes, ..self }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { reactors, cores, buffer_bytes, max_connections, .. } = self;
        let problem = if !(1..=MAX_REACTORS).contains(reactors) {
            format!("reactors is {reactors}; give a number from 1 to {MAX_REACTORS}")
        } else if !cores.is_empty() && cores.len() != *reactors {
            format!(
                "cores names {} cores for {reactors} reactors; name one for each, or none",
                cores.len()
            )
        } else if let Some(core) = cores.iter().find(|&&core| core >= CpuSet::MAX_CPU) {
            format!("cores names core {core}, which does not exist; see `lscpu`")
        } else if buffer_bytes / reactors < MIN_BUFFER_BYTES {
            let least_mib = (reactors * MIN_BUFFER_BYTES) >> 20;
            format!(
                "the buffer memory is {buffer_bytes} bytes; with {reactors} reactors, give at least {least_mib} MiB"
            )
        } else if !(2..=MAX_CONNECTIONS).contains(max_connections) {
            format!(
                "max_connections is {max_connections}; give a number from 2 to {MAX_CONNECTIONS}"
            )
        } else if self.also_listen.len() >= MAX_ADDRESSES {
            format!("a target listens on at most {MAX_ADDRESSES} addresses; give fewer")
        } else if self.stall_timeout < Duration::from_millis(500) {
            format!("stall_timeout is {:?}; give at least 500 ms", self.stall_timeout)
        } else {
            return Ok(());
        };
        Err(Error::Config(problem))
    }
}
