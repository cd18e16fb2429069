//! Writes and checks the part of a PDU that comes before its data.

use zerocopy::{FromBytes, IntoBytes};

use super::{
    CommonHeader, DIGEST_BYTES, Digests, Fatal, FatalStatus, MAX_TERMINATION_DATA_BYTES, Pdu,
    offset,
};
use crate::checksum::crc32c;

/// The most bytes before a PDU's data, whose offset is one byte.
pub const MAX_HEAD_BYTES: usize = 255;

const COMMON_BYTES: usize = size_of::<CommonHeader>();

const IC_REQ: u8 = 0;
const IC_RESP: u8 = 1;
const H2C_TERM_REQ: u8 = 2;
const C2H_TERM_REQ: u8 = 3;
const CAPSULE_CMD: u8 = 4;
const CAPSULE_RESP: u8 = 5;
const H2C_DATA: u8 = 6;
const C2H_DATA: u8 = 7;
const R2T: u8 = 9;

const HEADER_DIGEST: u8 = 1;
const DATA_DIGEST: u8 = 1 << 1;
const LAST: u8 = 1 << 2;
const SUCCESS: u8 = 1 << 3;

/// The end of a connection that sent a PDU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    /// The host, whose PDU types are even.
    Host,
    /// The controller, whose PDU types are odd.
    Controller,
}

/// What ICReq and ICResp settle about the layout of later PDUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Framing {
    /// The digests in use.
    pub digests: Digests,
    /// The peer's HPDA or CPDA: the alignment of the data sent to it, in dwords, less one. At most 31.
    pub peer_alignment: u8,
}

/// Everything before a PDU's data, checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    /// The header.
    pub pdu: Pdu,
    /// The length of the header, its digest and the padding.
    pub head_bytes: usize,
    /// The length of the data that follows. The receiver must still compare it with its limits.
    pub data_bytes: usize,
    /// Whether a digest follows the data.
    pub data_digest: bool,
}

/// A whole head, `None` if more bytes are needed, or the reason to end the connection.
pub type Parsed = Result<Option<Head>, Fatal>;

impl Framing {
    /// Connection set-up and termination never carry digests or padding.
    fn for_kind(self, kind: u8) -> Self {
        if kind <= C2H_TERM_REQ { Self::default() } else { self }
    }

    /// Appends to `out` all that precedes `data_bytes` of data. If there is data and data digests
    /// are on, the caller sends one after it, except in a termination request.
    pub fn write_head(self, pdu: &Pdu, data_bytes: u32, out: &mut Vec<u8>) {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let (kind, flags, rest) = match pdu {
            Pdu::IcReq(rest) => (IC_REQ, 0, rest.as_bytes()),
            Pdu::IcResp(rest) => (IC_RESP, 0, rest.as_bytes()),
            Pdu::H2CTermReq(rest) => (H2C_TERM_REQ, 0, rest.as_bytes()),
            Pdu::C2HTermReq(rest) => (C2H_TERM_REQ, 0, rest.as_bytes()),
            Pdu::CapsuleCmd(rest) => (CAPSULE_CMD, 0, rest.as_bytes()),
            Pdu::CapsuleResp(rest) => (CAPSULE_RESP, 0, rest.as_bytes()),
            Pdu::H2CData { range, last } => (H2C_DATA, flag(*last, LAST), range.as_bytes()),
            Pdu::C2HData { range, last, success } => {
                (C2H_DATA, flag(*last, LAST) | flag(*success, SUCCESS), range.as_bytes())
            }
            Pdu::R2T(rest) => (R2T, 0, rest.as_bytes()),
        };
        let Self { digests, peer_alignment } = self.for_kind(kind);
        let byte = |bytes: usize| u8::try_from(bytes).expect("alignments are at most 128 bytes");
        let header_bytes = COMMON_BYTES + rest.len();
        let mut head_bytes = header_bytes + DIGEST_BYTES * usize::from(digests.header);
        let padded = data_bytes > 0 && kind >= CAPSULE_CMD;
        if padded {
            head_bytes = head_bytes.next_multiple_of(4 * (usize::from(peer_alignment) + 1));
        }
        let data_digest = digests.data && data_bytes > 0;
        let framing_bytes = byte(head_bytes + DIGEST_BYTES * usize::from(data_digest));
        let common = CommonHeader {
            kind,
            flags: flags | flag(digests.header, HEADER_DIGEST) | flag(data_digest, DATA_DIGEST),
            header_bytes: byte(header_bytes),
            data_start: if padded { byte(head_bytes) } else { 0 },
            pdu_bytes: (u32::from(framing_bytes) + data_bytes).into(),
        };
        let start = out.len();
        out.extend_from_slice(common.as_bytes());
        out.extend_from_slice(rest);
        if digests.header {
            let digest = crc32c(&out[start..]);
            out.extend_from_slice(&digest.to_le_bytes());
        }
        out.resize(start + head_bytes, 0);
    }

    /// Reads the head at the start of `bytes`. [`MAX_HEAD_BYTES`] are always enough for an answer.
    pub fn parse(self, bytes: &[u8], sender: Sender) -> Parsed {
        let Ok((common, _)) = CommonHeader::read_from_prefix(bytes) else { return Ok(None) };
        let digests = self.for_kind(common.kind).digests;
        check_common(&common, digests, sender)?;
        let header_bytes = usize::from(common.header_bytes);
        let digested_bytes = header_bytes + DIGEST_BYTES * usize::from(digests.header);
        let Some(digested) = bytes.get(..digested_bytes) else { return Ok(None) };
        let (header, digest) = digested.split_at(header_bytes);
        if let Ok(digest) = digest.try_into().map(u32::from_le_bytes)
            && digest != crc32c(header)
        {
            return Err(Fatal { status: FatalStatus::HEADER_DIGEST_ERROR, information: digest });
        }
        let pdu = decode(&common, &header[COMMON_BYTES..])?;
        let head = lay_out(pdu, &common, digested_bytes, digests)?;
        Ok((bytes.len() >= head.head_bytes).then_some(head))
    }
}

fn check_common(common: &CommonHeader, digests: Digests, sender: Sender) -> Result<(), Fatal> {
    let header_bytes = match common.kind {
        IC_REQ | IC_RESP => 128,
        CAPSULE_CMD => 72,
        H2C_TERM_REQ | C2H_TERM_REQ | CAPSULE_RESP | H2C_DATA | C2H_DATA | R2T => 24,
        _ => return Err(Fatal::invalid_field(offset::KIND)),
    };
    if common.kind.is_multiple_of(2) != (sender == Sender::Host) {
        Err(Fatal::invalid_field(offset::KIND))
    } else if common.header_bytes != header_bytes {
        Err(Fatal::invalid_field(offset::HEADER_LENGTH))
    } else if common.kind >= CAPSULE_CMD && (common.flags & HEADER_DIGEST != 0) != digests.header {
        Err(Fatal::invalid_field(offset::FLAGS))
    } else {
        Ok(())
    }
}

fn decode(common: &CommonHeader, rest: &[u8]) -> Result<Pdu, Fatal> {
    fn read<T: FromBytes>(rest: &[u8]) -> Result<T, Fatal> {
        T::read_from_bytes(rest).map_err(|_| Fatal::invalid_field(offset::HEADER_LENGTH))
    }
    let (last, success) = (common.flags & LAST != 0, common.flags & SUCCESS != 0);
    let pdu = match common.kind {
        IC_REQ => Pdu::IcReq(read(rest)?),
        IC_RESP => Pdu::IcResp(read(rest)?),
        H2C_TERM_REQ => Pdu::H2CTermReq(read(rest)?),
        C2H_TERM_REQ => Pdu::C2HTermReq(read(rest)?),
        CAPSULE_CMD => Pdu::CapsuleCmd(read(rest)?),
        CAPSULE_RESP => Pdu::CapsuleResp(read(rest)?),
        H2C_DATA => Pdu::H2CData { range: read(rest)?, last },
        C2H_DATA => Pdu::C2HData { range: read(rest)?, last, success },
        R2T => Pdu::R2T(read(rest)?),
        _ => return Err(Fatal::invalid_field(offset::KIND)),
    };
    match &pdu {
        Pdu::IcReq(request) => request.check()?,
        Pdu::IcResp(response) => response.check()?,
        Pdu::C2HData { .. } if success && !last => return Err(Fatal::invalid_field(offset::FLAGS)),
        Pdu::H2CData { range, .. } | Pdu::C2HData { range, .. } | Pdu::R2T(range)
            if range.length.get() == 0 =>
        {
            return Err(Fatal::invalid_field(offset::RANGE_LENGTH));
        }
        _ => {}
    }
    Ok(pdu)
}

/// Finds the data, and checks that the lengths in the header agree with each other.
fn lay_out(
    pdu: Pdu,
    common: &CommonHeader,
    digested_bytes: usize,
    digests: Digests,
) -> Result<Head, Fatal> {
    let bad_length = Fatal::invalid_field(offset::PDU_LENGTH);
    let pdu_bytes = common.pdu_bytes.get() as usize;
    let rest_bytes = pdu_bytes.checked_sub(digested_bytes).ok_or(bad_length)?;
    let bare = Head { pdu, head_bytes: digested_bytes, data_bytes: rest_bytes, data_digest: false };
    let range = match pdu {
        Pdu::H2CData { range, .. } | Pdu::C2HData { range, .. } => Some(range),
        Pdu::H2CTermReq(_) | Pdu::C2HTermReq(_) if rest_bytes <= MAX_TERMINATION_DATA_BYTES => {
            return Ok(bare);
        }
        _ if rest_bytes == 0 => return Ok(bare),
        Pdu::CapsuleCmd(_) => None,
        _ => return Err(bad_length),
    };
    if (common.flags & DATA_DIGEST != 0) != digests.data {
        return Err(Fatal::invalid_field(offset::FLAGS));
    }
    let head_bytes = usize::from(common.data_start);
    if head_bytes < digested_bytes || !head_bytes.is_multiple_of(4) {
        return Err(Fatal::invalid_field(offset::DATA_START));
    }
    let framing_bytes = head_bytes + DIGEST_BYTES * usize::from(digests.data);
    let data_bytes = pdu_bytes.checked_sub(framing_bytes).filter(|&n| n > 0).ok_or(bad_length)?;
    if range.is_some_and(|range| range.length.get() as usize != data_bytes) {
        return Err(Fatal::invalid_field(offset::RANGE_LENGTH));
    }
    Ok(Head { pdu, head_bytes, data_bytes, data_digest: digests.data })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nvme::tcp::{DataRange, IcReq, IcResp};
    use crate::nvme::{Completion, Cqe, Sqe};

    const BOTH: Digests = Digests { header: true, data: true };

    fn samples() -> [(Pdu, u32, Sender); 10] {
        let range = DataRange::new(1, 2, 8, 100);
        let termination = Fatal::invalid_field(3).into();
        [
            (Pdu::IcReq(IcReq::new(BOTH)), 0, Sender::Host),
            (Pdu::IcResp(IcResp::new(BOTH, 4096)), 0, Sender::Controller),
            (Pdu::H2CTermReq(termination), 24, Sender::Host),
            (Pdu::C2HTermReq(termination), 128, Sender::Controller),
            (Pdu::CapsuleCmd(Sqe::new(2, 1)), 0, Sender::Host),
            (Pdu::CapsuleCmd(Sqe::new(1, 1)), 7, Sender::Host),
            (Pdu::CapsuleResp(Cqe::new(Completion::SUCCESS, 1, 2, 3)), 0, Sender::Controller),
            (Pdu::H2CData { range, last: true }, 100, Sender::Host),
            (Pdu::C2HData { range, last: true, success: true }, 100, Sender::Controller),
            (Pdu::R2T(range), 0, Sender::Controller),
        ]
    }

    fn written(framing: Framing, pdu: &Pdu, data_bytes: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        framing.write_head(pdu, data_bytes, &mut bytes);
        bytes
    }

    #[test]
    fn every_head_round_trips_under_every_framing_and_no_prefix_of_it_parses() {
        for (bits, peer_alignment) in (0..4).flat_map(|bits| (0..32).map(move |at| (bits, at))) {
            let digests = Digests { header: bits & 1 != 0, data: bits & 2 != 0 };
            let framing = Framing { digests, peer_alignment };
            for (pdu, data_bytes, sender) in samples() {
                let bytes = written(framing, &pdu, data_bytes);
                let head = framing.parse(&bytes, sender).unwrap().unwrap();
                assert_eq!((head.pdu, head.data_bytes), (pdu, data_bytes as usize));
                assert_eq!(head.head_bytes, bytes.len());
                assert_eq!(bytes[3] % (4 * (peer_alignment + 1)), 0);
                assert!((0..bytes.len()).all(|n| framing.parse(&bytes[..n], sender) == Ok(None)));
            }
        }
    }

    #[test]
    fn a_data_pdu_is_laid_out_as_the_spec_draws_it() {
        let pdu = Pdu::C2HData { range: DataRange::new(5, 0, 8, 100), last: true, success: false };
        let bytes = written(Framing { digests: BOTH, peer_alignment: 3 }, &pdu, 100);
        assert_eq!(bytes[..8], [7, 0b111, 24, 32, 136, 0, 0, 0]);
        assert_eq!(bytes[8..24], [5, 0, 0, 0, 8, 0, 0, 0, 100, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(bytes[24..], [crc32c(&bytes[..24]).to_le_bytes(), [0; 4]].concat());
    }

    #[test]
    fn a_bad_field_is_named_by_its_offset() {
        let (pdu, data_bytes, sender) = samples()[7];
        for (at, value, named) in [
            (0, 7, 0),
            (0, 8, 0),
            (1, 1, 1),
            (1, 2, 1),
            (2, 25, 2),
            (3, 20, 3),
            (4, 9, 4),
            (16, 99, 16),
        ] {
            let mut bytes = written(Framing::default(), &pdu, data_bytes);
            bytes[at] = value;
            assert_eq!(Framing::default().parse(&bytes, sender), Err(Fatal::invalid_field(named)));
        }
    }

    #[test]
    fn no_changed_byte_panics_and_a_header_digest_catches_each() {
        for digests in [Digests::default(), BOTH] {
            let framing = Framing { digests, peer_alignment: 0 };
            for (pdu, data_bytes, sender) in samples() {
                let mut bytes = written(framing, &pdu, data_bytes);
                let (head_bytes, digested) = (bytes.len(), bytes[1] & HEADER_DIGEST != 0);
                bytes.resize(MAX_HEAD_BYTES, 0);
                for (at, flip) in (0..head_bytes).flat_map(|at| (1..=255).map(move |by| (at, by))) {
                    bytes[at] ^= flip;
                    let parsed = framing.parse(&bytes, sender);
                    assert_ne!(parsed, Ok(None));
                    // A changed type can make a termination request, which has no digest.
                    assert!(!digested || parsed.is_err() || bytes[0] <= C2H_TERM_REQ);
                    bytes[at] ^= flip;
                }
            }
        }
    }
}
