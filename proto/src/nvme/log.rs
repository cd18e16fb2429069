//! Log pages: a controller's health, and what a discovery controller offers.

use std::fmt;
use std::net::SocketAddr;

use zerocopy::FromZeros;
use zerocopy::little_endian::{U16, U32, U64, U128};

use super::{ADMIN_QUEUE_ENTRIES, DYNAMIC_CONTROLLER_ID, Nqn, ascii_field};

/// The subsystem that every host asks for a list of the others.
pub const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";

/// Log page ids.
pub mod log_page {
    /// Error Information: entries of 64 bytes.
    pub const ERRORS: u8 = 0x01;
    /// A [`HealthLog`](super::HealthLog).
    pub const HEALTH: u8 = 0x02;
    /// Firmware Slot Information.
    pub const FIRMWARE: u8 = 0x03;
    /// Commands Supported and Effects: a dword for each admin opcode, then for each I/O opcode.
    pub const EFFECTS: u8 = 0x05;
    /// A [`DiscoveryHeader`](super::DiscoveryHeader), then its entries.
    pub const DISCOVERY: u8 = 0x70;
}

/// What carries a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Transport {
    /// Reliable connected queue pairs, set up by `rdma_cm`.
    Rdma,
    /// NVMe/TCP.
    Tcp,
}

/// Where a target listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    /// On what.
    pub transport: Transport,
    /// At which address.
    pub address: SocketAddr,
}

impl Port {
    /// The inverse of its `Display`, such as `rdma://10.0.0.1:4420`.
    pub fn parse(text: &str) -> Option<Self> {
        let (name, address) = text.split_once("://")?;
        let transport =
            [Transport::Rdma, Transport::Tcp].into_iter().find(|it| it.to_string() == name)?;
        Some(Self { transport, address: address.parse().ok()? })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.transport, self.address)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        })
    }
}

wire_struct! {
    /// The SMART / Health Information page.
    pub struct HealthLog[512] {
        /// Bits for low spare, temperature, degraded reliability (2) and read-only media.
        0 => pub critical_warning: u8,
        /// In kelvins.
        1 => pub temperature: U16,
        /// The percentage of spare capacity that is left.
        3 => pub available_spare: u8,
        /// Below this percentage, the spare is low.
        4 => pub spare_threshold: u8,
        /// The percentage of its rated life that is used. It can pass 100.
        5 => pub percentage_used: u8,
        6 => unused_6: [u8; 26],
        /// In units of [`Self::DATA_UNIT_BYTES`], rounded up.
        32 => pub data_units_read: U128,
        /// The same, for writes.
        48 => pub data_units_written: U128,
        /// Read commands.
        64 => pub host_reads: U128,
        /// Write commands.
        80 => pub host_writes: U128,
        96 => unused_96: [u8; 32],
        /// Hours with the power on.
        128 => pub power_on_hours: U128,
        /// Losses of power with no shutdown first.
        144 => pub unsafe_shutdowns: U128,
        /// Unrecovered errors of data integrity.
        160 => pub media_errors: U128,
        176 => unused_176: [u8; 336],
    }
}

impl HealthLog {
    /// The bytes in one data unit.
    pub const DATA_UNIT_BYTES: u64 = 512_000;
    /// The warning that errors have made it unreliable.
    pub const DEGRADED: u8 = 1 << 2;
}

wire_struct! {
    /// The start of the discovery page.
    pub struct DiscoveryHeader[1024] {
        /// Grows with each change, so that a host which reads in pieces can notice one.
        0 => pub generation: U64,
        /// How many entries follow.
        8 => pub entries: U64,
        16 => unused_16: [u8; 1008],
    }
}

wire_struct! {
    /// One way to one subsystem.
    pub struct DiscoveryEntry[1024] {
        0 => transport: u8,
        1 => address_family: u8,
        2 => subsystem_type: u8,
        3 => requirements: u8,
        4 => port_id: U16,
        6 => controller_id: U16,
        8 => admin_queue_entries: U16,
        10 => unused_10: [u8; 22],
        32 => service: [u8; 32],
        64 => unused_64: [u8; 192],
        /// The subsystem.
        256 => pub subsystem_nqn: Nqn,
        512 => address: [u8; 256],
        768 => transport_options: U32,
        772 => unused_772: [u8; 252],
    }
}

impl DiscoveryEntry {
    const NVM_SUBSYSTEM: u8 = 2;
    /// A secure channel is not required, and a host may turn flow control off.
    const REQUIREMENTS: u8 = 2 | 1 << 2;
    /// A reliable connected queue pair, any provider, and `rdma_cm`.
    const RDMA_OPTIONS: [u8; 4] = [1, 1, 1, 0];

    /// The entry for a subsystem with dynamic controllers.
    pub fn new(subsystem_nqn: Nqn, port_id: u16, port: Port) -> Self {
        let (transport, options) = match port.transport {
            Transport::Rdma => (1, Self::RDMA_OPTIONS),
            Transport::Tcp => (3, [0; 4]),
        };
        Self {
            transport,
            address_family: if port.address.is_ipv4() { 1 } else { 2 },
            subsystem_type: Self::NVM_SUBSYSTEM,
            requirements: Self::REQUIREMENTS,
            port_id: port_id.into(),
            controller_id: DYNAMIC_CONTROLLER_ID.into(),
            admin_queue_entries: ADMIN_QUEUE_ENTRIES.into(),
            service: ascii_field(&port.address.port().to_string()),
            subsystem_nqn,
            address: ascii_field(&port.address.ip().to_string()),
            transport_options: U32::from_bytes(options),
            ..Self::new_zeroed()
        }
    }
}
