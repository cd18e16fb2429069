//! The NVM command set, which volumes and drives speak.

use zerocopy::little_endian::{U32, U64};

use super::{Sqe, Status};

/// Opcodes of the NVM command set.
pub mod nvm_opcode {
    /// Flush.
    pub const FLUSH: u8 = 0x00;
    /// Write.
    pub const WRITE: u8 = 0x01;
    /// Read.
    pub const READ: u8 = 0x02;
    /// Write Zeroes.
    pub const WRITE_ZEROES: u8 = 0x08;
    /// Dataset Management.
    pub const DATASET_MANAGEMENT: u8 = 0x09;
}

const FORCE_UNIT_ACCESS: u32 = 1 << 30;
const DEALLOCATE_ZEROED: u32 = 1 << 25;
const DEALLOCATE: u32 = 1 << 2;

/// The most blocks that one read, write or Write Zeroes names.
pub const MAX_COMMAND_BLOCKS: u32 = 1 << 16;

/// Consecutive logical blocks of a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    /// The first.
    pub first: u64,
    /// How many.
    pub count: u32,
}

/// A command on a namespace's blocks. `durable` is Force Unit Access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant's line says what its fields are")]
pub enum BlockCommand {
    /// Reads blocks.
    Read { blocks: Blocks, durable: bool },
    /// Writes blocks.
    Write { blocks: Blocks, durable: bool },
    /// Makes blocks read as zeros. With `deallocate`, they need take no space.
    WriteZeroes { blocks: Blocks, durable: bool, deallocate: bool },
    /// Makes every completed write durable.
    Flush,
    /// Its data is 1 to 256 [`BlockRange`]s: unused ones if `deallocate`, and otherwise hints.
    Manage { ranges: u16, deallocate: bool },
}

wire_struct! {
    /// One range in the data of Dataset Management.
    pub struct BlockRange[16] {
        0 => attributes: U32,
        4 => count: U32,
        8 => first: U64,
    }
}

impl From<Blocks> for BlockRange {
    fn from(blocks: Blocks) -> Self {
        Self { attributes: 0.into(), count: blocks.count.into(), first: blocks.first.into() }
    }
}

impl From<&BlockRange> for Blocks {
    fn from(range: &BlockRange) -> Self {
        Self { first: range.first.get(), count: range.count.get() }
    }
}

impl Blocks {
    /// Whether they all lie in a namespace of `size` blocks.
    pub fn fit(self, size: u64) -> bool {
        self.first.checked_add(self.count.into()).is_some_and(|end| end <= size)
    }
}

impl BlockCommand {
    /// The command as an entry.
    ///
    /// # Panics
    /// If it names no block or range, or more than an entry can hold.
    pub fn encode(&self, nsid: u32) -> Sqe {
        let flag = |is_set, bit| if is_set { bit } else { 0 };
        let place = |Blocks { first, count }, durable| {
            assert!((1..=MAX_COMMAND_BLOCKS).contains(&count));
            let (low, high) = ((first & 0xffff_ffff) as u32, (first >> 32) as u32);
            [low, high, (count - 1) | flag(durable, FORCE_UNIT_ACCESS)]
        };
        let (opcode, dwords) = match *self {
            Self::Read { blocks, durable } => (nvm_opcode::READ, place(blocks, durable)),
            Self::Write { blocks, durable } => (nvm_opcode::WRITE, place(blocks, durable)),
            Self::WriteZeroes { blocks, durable, deallocate } => {
                let [low, high, rest] = place(blocks, durable);
                (nvm_opcode::WRITE_ZEROES, [low, high, rest | flag(deallocate, DEALLOCATE_ZEROED)])
            }
            Self::Flush => (nvm_opcode::FLUSH, [0; 3]),
            Self::Manage { ranges, deallocate } => {
                assert!((1..=256).contains(&ranges));
                let dwords = [u32::from(ranges - 1), flag(deallocate, DEALLOCATE), 0];
                (nvm_opcode::DATASET_MANAGEMENT, dwords)
            }
        };
        let mut sqe = Sqe::new(opcode, nsid);
        [sqe.cdw10, sqe.cdw11, sqe.cdw12] = dwords.map(Into::into);
        sqe
    }

    /// The command in `sqe`, or the status that refuses it. Its descriptor is not checked.
    pub fn decode(sqe: &Sqe) -> Result<Self, Status> {
        let [cdw10, cdw11, cdw12] = [sqe.cdw10, sqe.cdw11, sqe.cdw12].map(U32::get);
        let first = u64::from(cdw11) << 32 | u64::from(cdw10);
        let blocks = Blocks { first, count: (cdw12 & 0xffff) + 1 };
        let durable = cdw12 & FORCE_UNIT_ACCESS != 0;
        let command = match sqe.opcode {
            nvm_opcode::READ => Self::Read { blocks, durable },
            nvm_opcode::WRITE => Self::Write { blocks, durable },
            nvm_opcode::WRITE_ZEROES => {
                Self::WriteZeroes { blocks, durable, deallocate: cdw12 & DEALLOCATE_ZEROED != 0 }
            }
            nvm_opcode::FLUSH => Self::Flush,
            nvm_opcode::DATASET_MANAGEMENT => Self::Manage {
                ranges: u16::from(sqe.cdw10.to_bytes()[0]) + 1,
                deallocate: cdw11 & DEALLOCATE != 0,
            },
            _ => return Err(Status::INVALID_OPCODE),
        };
        if sqe.is_fused() { Err(Status::INVALID_FIELD) } else { Ok(command) }
    }

    /// The bytes that the command moves, on a namespace with blocks of `block_bytes`.
    pub fn transfer_bytes(&self, block_bytes: usize) -> usize {
        match *self {
            Self::Read { blocks, .. } | Self::Write { blocks, .. } => {
                blocks.count as usize * block_bytes
            }
            Self::Manage { ranges, .. } => usize::from(ranges) * size_of::<BlockRange>(),
            Self::WriteZeroes { .. } | Self::Flush => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn counts_are_one_less_on_the_wire_and_commands_round_trip() {
        let blocks = Blocks { first: 0x0102_0304_0506_0708, count: MAX_COMMAND_BLOCKS };
        let write = BlockCommand::Write { blocks, durable: true };
        assert_eq!(write.encode(1).as_bytes()[40..52], [8, 7, 6, 5, 4, 3, 2, 1, 255, 255, 0, 0x40]);
        for command in [
            write,
            BlockCommand::Read { blocks, durable: false },
            BlockCommand::WriteZeroes { blocks, durable: false, deallocate: true },
            BlockCommand::Flush,
            BlockCommand::Manage { ranges: 256, deallocate: true },
        ] {
            assert_eq!(BlockCommand::decode(&command.encode(1)), Ok(command));
        }
        assert!(!Blocks { first: u64::MAX, count: 2 }.fit(u64::MAX));
    }
}
