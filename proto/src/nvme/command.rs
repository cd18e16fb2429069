//! Submission and completion queue entries, and the descriptor that locates a command's data.

use zerocopy::FromZeros;
use zerocopy::little_endian::{U16, U32, U64};

use super::Status;

/// Opcodes of the admin command set.
pub mod admin_opcode {
    /// Get Log Page.
    pub const GET_LOG_PAGE: u8 = 0x02;
    /// Identify.
    pub const IDENTIFY: u8 = 0x06;
    /// Abort.
    pub const ABORT: u8 = 0x08;
    /// Set Features.
    pub const SET_FEATURES: u8 = 0x09;
    /// Get Features.
    pub const GET_FEATURES: u8 = 0x0a;
    /// Asynchronous Event Request.
    pub const ASYNC_EVENT_REQUEST: u8 = 0x0c;
    /// Keep Alive.
    pub const KEEP_ALIVE: u8 = 0x18;
    /// Ours: the data is one signed ticket.
    pub const PRESENT_TICKET: u8 = 0xc1;
}

/// The opcode of every fabrics command, on any queue.
pub const FABRICS_OPCODE: u8 = 0x7f;

/// Which way a command's data moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// It has none.
    None,
    /// A write.
    ToController,
    /// A read.
    ToHost,
    /// Both ways, which no fabric carries.
    Both,
}

wire_struct! {
    /// A scatter-gather descriptor. On a fabric a command has exactly one.
    pub struct Sgl[16] {
        /// For in-capsule data, its offset there.
        0 => pub address: U64,
        /// The bytes that the command transfers.
        8 => pub length: U32,
        12 => reserved: [u8; 3],
        /// The descriptor's type in the high four bits and its subtype in the low four.
        15 => pub kind: u8,
    }
}

impl Sgl {
    /// A data block at an offset in the command's capsule.
    pub const IN_CAPSULE: u8 = 0x01;
    /// A data block that the transport moves: on TCP, in data PDUs.
    pub const TRANSPORT: u8 = 0x5a;

    /// A descriptor of `kind` for `length` bytes at offset zero.
    pub fn new(kind: u8, length: u32) -> Self {
        Self { kind, length: length.into(), ..Self::new_zeroed() }
    }
}

wire_struct! {
    /// A submission queue entry: one command.
    pub struct Sqe[64] {
        /// What to do. The low two bits give the direction of the data.
        0 => pub opcode: u8,
        /// Fusing in the low two bits, and the kind of data pointer in the high two.
        1 => pub flags: u8,
        /// The host's name for the command, unique among those outstanding on its queue.
        2 => pub command_id: U16,
        /// The namespace. A fabrics command keeps its type in the low byte.
        4 => pub nsid: U32,
        /// Command dwords 2 and 3.
        8 => pub cdw2: [U32; 2],
        /// The metadata pointer.
        16 => pub metadata: U64,
        /// Where the data is.
        24 => pub sgl: Sgl,
        /// Command dword 10.
        40 => pub cdw10: U32,
        /// Command dword 11.
        44 => pub cdw11: U32,
        /// Command dword 12.
        48 => pub cdw12: U32,
        /// Command dword 13.
        52 => pub cdw13: U32,
        /// Command dword 14.
        56 => pub cdw14: U32,
        /// Command dword 15.
        60 => pub cdw15: U32,
    }
}

impl Sqe {
    const USES_SGL: u8 = 0x40;

    /// A command with no arguments. The queue that sends it fills in its id and descriptor.
    pub fn new(opcode: u8, nsid: u32) -> Self {
        let sgl = Sgl::new(Sgl::TRANSPORT, 0);
        Self { opcode, flags: Self::USES_SGL, nsid: nsid.into(), sgl, ..Self::new_zeroed() }
    }

    /// The type of a fabrics command, or `None` for any other command.
    pub fn fabrics_type(&self) -> Option<u8> {
        (self.opcode == FABRICS_OPCODE).then(|| self.nsid.to_bytes()[0])
    }

    /// Which way the opcode says that data moves, if there is any.
    pub fn direction(&self) -> Direction {
        match self.fabrics_type().unwrap_or(self.opcode) & 3 {
            0 => Direction::None,
            1 => Direction::ToController,
            2 => Direction::ToHost,
            _ => Direction::Both,
        }
    }

    /// Whether the data pointer is a descriptor, as fabrics require, and not a list of pages.
    pub fn uses_sgl(&self) -> bool {
        self.opcode == FABRICS_OPCODE || matches!(self.flags >> 6, 1 | 2)
    }

    /// Whether the command is half of a fused pair.
    pub fn is_fused(&self) -> bool {
        self.flags & 3 != 0
    }
}

wire_struct! {
    /// A completion queue entry: the answer to one command.
    pub struct Cqe[16] {
        /// Dwords 0 and 1, whose meaning depends on the command.
        0 => pub result: U64,
        /// How far the controller has consumed the submission queue.
        8 => pub sq_head: U16,
        /// The queue that the command came on.
        10 => pub sq_id: U16,
        /// The command's id.
        12 => pub command_id: U16,
        14 => status: U16,
    }
}

/// What a controller says about a command. Its queue adds the rest of the [`Cqe`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// Whether it worked.
    pub status: Status,
    /// Dwords 0 and 1 of the entry.
    pub result: u64,
}

impl Completion {
    /// Success, with nothing more to say.
    pub const SUCCESS: Self = Self::success(0);

    /// Success, with a result.
    pub const fn success(result: u64) -> Self {
        Self { status: Status::SUCCESS, result }
    }
}

impl From<Status> for Completion {
    fn from(status: Status) -> Self {
        Self { status, result: 0 }
    }
}

impl Cqe {
    /// The `sq_head` of a queue whose flow control is off.
    pub const NO_SQ_HEAD: u16 = 0xffff;

    const DO_NOT_RETRY: u16 = 1 << 15;

    /// An entry that tells the host not to retry any failure that would only repeat.
    pub fn new(completion: Completion, command_id: u16, sq_id: u16, sq_head: u16) -> Self {
        let Completion { status, result } = completion;
        let lasting = !status.is_success() && !status.is_transient();
        Self {
            result: result.into(),
            sq_head: sq_head.into(),
            sq_id: sq_id.into(),
            command_id: command_id.into(),
            status: (status.0 << 1 | if lasting { Self::DO_NOT_RETRY } else { 0 }).into(),
        }
    }

    /// The status and result.
    pub fn completion(&self) -> Completion {
        Completion { status: Status(self.status.get() >> 1 & 0x7ff), result: self.result.get() }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn only_lasting_failures_forbid_a_retry() {
        let field = |status: Status| Cqe::new(status.into(), 1, 2, 3).as_bytes()[14..].to_vec();
        assert_eq!(field(Status::SUCCESS), [0, 0]);
        assert_eq!(field(Status::INVALID_FIELD), [0x04, 0x80]);
        assert_eq!(field(Status::TRANSIENT_TRANSPORT_ERROR), [0x44, 0]);
        let denied = Completion { status: Status::ACCESS_DENIED, result: 9 };
        assert_eq!(Cqe::new(denied, 1, 2, 3).completion(), denied);
    }
}
