//! The settings of a host.

use std::time::Duration;

use sluicefs_proto::nvme::Nqn;

use crate::TransportChoice;

/// How a [`Host`](super::Host) connects, and how long it waits.
#[derive(Clone, Debug)]
pub struct HostOptions {
    /// The name that a volume allows. Without one, the host makes one up.
    pub host_nqn: Option<Nqn>,
    /// Which transports it may use. By default only TCP, which pins no memory.
    pub transport: TransportChoice,
    /// The IP traffic class of its packets: four times their DSCP.
    pub traffic_class: Option<u8>,
    /// Whether headers and data carry digests, on TCP.
    pub digests: bool,
    /// How long a controller may take to come up, from the first connect to its first I/O queue.
    pub connect_timeout: Duration,
    /// How long a queue with outstanding commands may go without progress.
    pub stall_timeout: Duration,
    /// How long a target keeps the controller of a silent host. Keep Alive is sent three times as
    /// often. Zero turns both off.
    pub keep_alive_timeout: Duration,
    /// The most commands outstanding at one target, if the target allows that many.
    pub queue_depth: u16,
}

impl Default for HostOptions {
    fn default() -> Self {
        Self {
            host_nqn: None,
            transport: TransportChoice::Tcp,
            traffic_class: None,
            digests: true,
            connect_timeout: Duration::from_secs(2),
            stall_timeout: Duration::from_secs(10),
            keep_alive_timeout: Duration::from_secs(30),
            queue_depth: 127,
        }
    }
}
