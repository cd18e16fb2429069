//! The headers of the PDUs, and the errors that end a connection.

use zerocopy::FromZeros;
use zerocopy::little_endian::{U16, U32};

use super::MIN_H2C_DATA_BYTES;
use crate::nvme::{Cqe, Sqe};

/// Where fields lie in a header, for [`Fatal::invalid_field`].
pub mod offset {
    /// The PDU's type.
    pub const KIND: u32 = 0;
    /// Its flags.
    pub const FLAGS: u32 = 1;
    /// The length of its header.
    pub const HEADER_LENGTH: u32 = 2;
    /// Where its data starts.
    pub const DATA_START: u32 = 3;
    /// Its whole length.
    pub const PDU_LENGTH: u32 = 4;
    /// The format version in ICReq and ICResp.
    pub const VERSION: u32 = 8;
    /// The data alignment in ICReq and ICResp.
    pub const ALIGNMENT: u32 = 10;
    /// The digests in ICReq and ICResp.
    pub const DIGESTS: u32 = 11;
    /// The most data in one H2CData, in ICResp.
    pub const MAX_H2C_DATA: u32 = 12;
    /// The command id in a data PDU or R2T.
    pub const COMMAND_ID: u32 = 8;
    /// The transfer tag in H2CData.
    pub const TRANSFER_TAG: u32 = 10;
    /// The length of the range in a data PDU or R2T.
    pub const RANGE_LENGTH: u32 = 16;
    /// The command id in CapsuleResp.
    pub const RESPONSE_COMMAND_ID: u32 = 20;
}

wire_struct! {
    /// The start of every PDU.
    pub struct CommonHeader[8] {
        /// The PDU's type.
        0 => pub kind: u8,
        /// Which digests follow, and whether data is the last of its transfer.
        1 => pub flags: u8,
        /// HLEN: the length of the header, without its digest.
        2 => pub header_bytes: u8,
        /// PDO: where the data starts, or zero if there is none.
        3 => pub data_start: u8,
        /// PLEN: the length of the whole PDU.
        4 => pub pdu_bytes: U32,
    }
}

/// The digests that a connection uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digests {
    /// Whether headers have one.
    pub header: bool,
    /// Whether data has one.
    pub data: bool,
}

impl Digests {
    fn from_bits(bits: u8) -> Self {
        Self { header: bits & 1 != 0, data: bits & 2 != 0 }
    }

    fn bits(self) -> u8 {
        u8::from(self.header) | u8::from(self.data) << 1
    }
}

wire_struct! {
    /// The rest of the header of a host's first PDU.
    pub struct IcReq[120] {
        /// PFV: zero.
        0 => pub version: U16,
        /// HPDA: the alignment of data sent to the host, in dwords, less one.
        2 => pub alignment: u8,
        3 => digests: u8,
        /// MAXR2T: the R2Ts that one command may have outstanding, less one.
        4 => pub max_r2t: U32,
        8 => reserved: [u8; 112],
    }
}

impl IcReq {
    /// A request for `digests`, with no padding and one R2T at a time.
    pub fn new(digests: Digests) -> Self {
        Self { digests: digests.bits(), ..Self::new_zeroed() }
    }

    /// The digests that the host asks for.
    pub fn digests(&self) -> Digests {
        Digests::from_bits(self.digests)
    }

    pub(super) fn check(&self) -> Result<(), Fatal> {
        check_setup(self.version.get(), self.alignment)
    }
}

wire_struct! {
    /// The rest of the header of a controller's first PDU.
    pub struct IcResp[120] {
        /// PFV: zero.
        0 => pub version: U16,
        /// CPDA: the alignment of data sent to the controller, in dwords, less one.
        2 => pub alignment: u8,
        3 => digests: u8,
        /// MAXH2CDATA: the most data in one H2CData.
        4 => pub max_h2c_data_bytes: U32,
        8 => reserved: [u8; 112],
    }
}

impl IcResp {
    /// An answer that turns `digests` on and asks for no padding.
    pub fn new(digests: Digests, max_h2c_data_bytes: u32) -> Self {
        let max_h2c_data_bytes = max_h2c_data_bytes.into();
        Self { digests: digests.bits(), max_h2c_data_bytes, ..Self::new_zeroed() }
    }

    /// The digests that are on.
    pub fn digests(&self) -> Digests {
        Digests::from_bits(self.digests)
    }

    pub(super) fn check(&self) -> Result<(), Fatal> {
        check_setup(self.version.get(), self.alignment)?;
        let bytes = self.max_h2c_data_bytes.get();
        if bytes < MIN_H2C_DATA_BYTES || !bytes.is_multiple_of(4) {
            return Err(Fatal::invalid_field(offset::MAX_H2C_DATA));
        }
        Ok(())
    }
}

fn check_setup(version: u16, alignment: u8) -> Result<(), Fatal> {
    if version != 0 {
        Err(Fatal { status: FatalStatus::UNSUPPORTED_PARAMETER, information: offset::VERSION })
    } else if alignment > 31 {
        Err(Fatal::invalid_field(offset::ALIGNMENT))
    } else {
        Ok(())
    }
}

wire_struct! {
    /// The rest of the header of H2CData, C2HData and R2T: a range of one command's data.
    pub struct DataRange[16] {
        /// The command.
        0 => pub command_id: U16,
        /// The controller's name for an R2T, which H2CData repeats. Zero in C2HData.
        2 => pub transfer_tag: U16,
        /// The range's first byte.
        4 => pub offset: U32,
        /// Its length.
        8 => pub length: U32,
        12 => reserved: [u8; 4],
    }
}

impl DataRange {
    /// The range with these fields.
    pub fn new(command_id: u16, transfer_tag: u16, offset: u32, length: u32) -> Self {
        Self {
            command_id: command_id.into(),
            transfer_tag: transfer_tag.into(),
            offset: offset.into(),
            length: length.into(),
            reserved: [0; 4],
        }
    }
}

wire_struct! {
    /// The rest of the header of H2CTermReq and C2HTermReq.
    pub struct Termination[16] {
        0 => status: U16,
        2 => information: U32,
        6 => reserved: [u8; 10],
    }
}

impl From<Fatal> for Termination {
    fn from(fatal: Fatal) -> Self {
        let (status, information) = (fatal.status.0.into(), fatal.information.into());
        Self { status, information, reserved: [0; 10] }
    }
}

impl From<Termination> for Fatal {
    fn from(termination: Termination) -> Self {
        let status = FatalStatus(termination.status.get());
        Self { status, information: termination.information.get() }
    }
}

/// A PDU's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pdu {
    /// Opens the connection.
    IcReq(IcReq),
    /// Answers [`IcReq`].
    IcResp(IcResp),
    /// The host ends the connection. The data is the header that it objects to.
    H2CTermReq(Termination),
    /// The controller ends the connection. The data is the header that it objects to.
    C2HTermReq(Termination),
    /// A command, with or without its data.
    CapsuleCmd(Sqe),
    /// A completion.
    CapsuleResp(Cqe),
    /// Data that an R2T asked for.
    H2CData {
        /// Which data.
        range: DataRange,
        /// Whether it is the last for its R2T.
        last: bool,
    },
    /// Data that a command reads.
    C2HData {
        /// Which data.
        range: DataRange,
        /// Whether it is the command's last.
        last: bool,
        /// Whether the command has succeeded, and no completion will follow.
        success: bool,
    },
    /// The controller is ready for a range of a command's data.
    R2T(DataRange),
}

/// FES: the kind of error that ends a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FatalStatus(pub u16);

impl FatalStatus {
    /// A header's field is invalid. The information is its offset.
    pub const INVALID_HEADER_FIELD: Self = Self(1);
    /// The PDU is not one that could come now.
    pub const SEQUENCE_ERROR: Self = Self(2);
    /// A header does not match its digest. The information is the digest that came.
    pub const HEADER_DIGEST_ERROR: Self = Self(3);
    /// Data lies outside the range that was asked for.
    pub const DATA_OUT_OF_RANGE: Self = Self(4);
    /// There is more data in a PDU, or there are more R2Ts, than was agreed.
    pub const LIMIT_EXCEEDED: Self = Self(5);
    /// A field has a value that the receiver does not support. The information is its offset.
    pub const UNSUPPORTED_PARAMETER: Self = Self(6);

    fn text(self) -> &'static str {
        match self {
            Self::INVALID_HEADER_FIELD => "invalid PDU header field",
            Self::SEQUENCE_ERROR => "PDU out of sequence",
            Self::HEADER_DIGEST_ERROR => "header digest mismatch",
            Self::DATA_OUT_OF_RANGE => "data out of range",
            Self::LIMIT_EXCEEDED => "transfer limit exceeded",
            Self::UNSUPPORTED_PARAMETER => "unsupported parameter",
            _ => "unknown error",
        }
    }
}

/// An error that ends a connection, as a termination request reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} (FES {}, FEI {information:#x})", status.text(), status.0)]
pub struct Fatal {
    /// What kind.
    pub status: FatalStatus,
    /// FEI, whose meaning depends on the kind.
    pub information: u32,
}

impl Fatal {
    /// The header's field at `offset` is invalid.
    pub fn invalid_field(offset: u32) -> Self {
        Self { status: FatalStatus::INVALID_HEADER_FIELD, information: offset }
    }
}

impl From<FatalStatus> for Fatal {
    fn from(status: FatalStatus) -> Self {
        Self { status, information: 0 }
    }
}
