//! What NVMe/RDMA adds: the private data of `rdma_cm`'s messages, and keyed descriptors.

use std::fmt;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros};

use super::{ADMIN_QUEUE_ENTRIES, Sgl};

wire_struct! {
    /// What a host sends with its request for a connection.
    pub struct Request[32] {
        0 => format: U16,
        /// Zero for the admin queue.
        2 => pub queue_id: U16,
        /// The responses that the host has room for.
        4 => pub receive_entries: U16,
        /// The entries in the submission queue, less one.
        6 => pub sq_size: U16,
        8 => controller_id: U16,
        10 => reserved: [u8; 22],
    }
}

impl Request {
    /// The request for a queue of `sq_size + 1` entries.
    pub fn new(queue_id: u16, sq_size: u16, controller_id: u16) -> Self {
        Self {
            queue_id: queue_id.into(),
            receive_entries: sq_size.saturating_add(1).into(),
            sq_size: sq_size.into(),
            controller_id: controller_id.into(),
            ..Self::new_zeroed()
        }
    }

    /// The request in `private_data`, if it suits a target whose I/O queues have `io_entries`.
    pub fn check(private_data: &[u8], io_entries: u16) -> Result<Self, Refusal> {
        let (request, _) = Self::read_from_prefix(private_data).map_err(|_| Refusal::LENGTH)?;
        let most = if request.queue_id == 0 { ADMIN_QUEUE_ENTRIES } else { io_entries };
        if request.format != 0 {
            Err(Refusal::FORMAT)
        } else if !(1..most).contains(&request.sq_size.get()) {
            Err(Refusal::SEND_QUEUE_SIZE)
        } else if request.receive_entries.get() < request.sq_size.get() {
            Err(Refusal::RECEIVE_QUEUE_SIZE)
        } else {
            Ok(request)
        }
    }

    /// What a target sends when it accepts.
    pub fn acceptance(&self) -> [u8; 32] {
        let mut data = [0; 32];
        data[2..4].copy_from_slice(&self.sq_size.get().saturating_add(1).to_le_bytes());
        data
    }
}

/// Why a target rejects a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal(u16);

impl Refusal {
    /// The private data is too short.
    pub const LENGTH: Self = Self(1);
    /// Its format is unknown.
    pub const FORMAT: Self = Self(2);
    /// The submission queue is too small or too large.
    pub const SEND_QUEUE_SIZE: Self = Self(4);
    /// The host has no room for all its responses.
    pub const RECEIVE_QUEUE_SIZE: Self = Self(5);
    /// The target is full.
    pub const NO_RESOURCES: Self = Self(6);
    /// The host would serve no RDMA read.
    pub const READ_DEPTH: Self = Self(7);

    /// As a rejection's private data.
    pub fn encode(self) -> [u8; 4] {
        (u32::from(self.0) << 16).to_le_bytes()
    }

    /// `None` if the rejection did not come from an NVMe target.
    pub fn decode(private_data: &[u8]) -> Option<Self> {
        match *private_data {
            [0, 0, code @ 1..=255, 0, ..] => Some(Self(code.into())),
            _ => None,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::SEND_QUEUE_SIZE | Self::RECEIVE_QUEUE_SIZE => f.write_str("a bad queue size"),
            Self::NO_RESOURCES => f.write_str("a lack of resources"),
            Self(code) => write!(f, "NVMe/RDMA status {code}"),
        }
    }
}

wire_struct! {
    /// A descriptor of the host's memory, which the target reads or writes itself.
    pub struct KeyedSgl[16] {
        /// Where the data starts.
        0 => pub address: U64,
        8 => length: [u8; 3],
        /// Opens that memory to the target.
        11 => pub key: U32,
        /// [`Self::KEEP`] or [`Self::INVALIDATE`], if it is a keyed descriptor at all.
        15 => pub kind: u8,
    }
}

impl KeyedSgl {
    /// The host invalidates the key.
    pub const KEEP: u8 = 0x40;
    /// The response is to invalidate the key.
    pub const INVALIDATE: u8 = 0x4f;

    /// # Panics
    /// If `bytes` is 16 MiB or more.
    pub fn new(address: u64, bytes: u32, key: u32) -> Self {
        let [length @ .., 0] = bytes.to_le_bytes() else {
            panic!("no descriptor holds {bytes} bytes")
        };
        Self { address: address.into(), length, key: key.into(), kind: Self::KEEP }
    }

    /// The bytes that the command transfers.
    pub fn bytes(&self) -> u32 {
        let [low, middle, high] = self.length;
        u32::from_le_bytes([low, middle, high, 0])
    }
}

impl From<Sgl> for KeyedSgl {
    fn from(sgl: Sgl) -> Self {
        zerocopy::transmute!(sgl)
    }
}

impl From<KeyedSgl> for Sgl {
    fn from(sgl: KeyedSgl) -> Self {
        zerocopy::transmute!(sgl)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn a_keyed_descriptor_has_a_length_of_three_bytes() {
        let sgl = KeyedSgl::new(0x0102, 0x03_0405, 0x0607_0809);
        assert_eq!(sgl.as_bytes(), [2, 1, 0, 0, 0, 0, 0, 0, 5, 4, 3, 9, 8, 7, 6, 0x40]);
        assert_eq!(KeyedSgl::from(Sgl::from(sgl)).bytes(), 0x03_0405);
    }

    #[test]
    fn each_fault_in_a_request_has_its_refusal() {
        let check = |request: Request| Request::check(request.as_bytes(), 128);
        let good = Request::new(1, 127, 7);
        assert_eq!(check(good), Ok(good));
        assert_eq!(Request::check(&good.as_bytes()[..31], 128), Err(Refusal::LENGTH));
        assert_eq!(check(Request { format: 1.into(), ..good }), Err(Refusal::FORMAT));
        for (queue_id, sq_size) in [(1, 128), (1, 0), (0, 32), (1, u16::MAX)] {
            assert_eq!(check(Request::new(queue_id, sq_size, 7)), Err(Refusal::SEND_QUEUE_SIZE));
        }
        let cramped = Request { receive_entries: 1.into(), ..good };
        assert_eq!(check(cramped), Err(Refusal::RECEIVE_QUEUE_SIZE));
        assert_eq!(Refusal::decode(&Refusal::FORMAT.encode()), Some(Refusal::FORMAT));
        assert_eq!(Refusal::decode(&[0; 148]), None);
    }
}
