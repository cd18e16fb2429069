//! NVMe/TCP's protocol data units.
//!
//! A PDU is a header, its digest, padding, data and the data's digest; all but the header are
//! optional. [`Framing`] writes and checks everything that comes before the data.

mod framing;
mod pdu;

pub use framing::{Framing, Head, MAX_HEAD_BYTES, Parsed, Sender};
pub use pdu::{
    CommonHeader, DataRange, Digests, Fatal, FatalStatus, IcReq, IcResp, Pdu, Termination, offset,
};

/// The length of a header digest or a data digest, each a little-endian CRC32C.
pub const DIGEST_BYTES: usize = 4;

/// The most bytes of the offending header that a termination request carries as its data.
pub const MAX_TERMINATION_DATA_BYTES: usize = 128;

/// The least that a controller may set as the most data in one H2CData.
pub const MIN_H2C_DATA_BYTES: u32 = 4096;
