//! What NVMe has only on PCIe: registers, queues in the host's memory, and lists of pages.

use std::time::Duration;

use super::{Capabilities, Configuration, ControllerStatus, Sqe};

/// Offsets in the first base address register.
pub mod register {
    /// [`Capabilities`](super::Capabilities), 64 bits.
    pub const CAPABILITIES: usize = 0x00;
    /// Each bit written masks an interrupt.
    pub const INTERRUPT_MASK_SET: usize = 0x0c;
    /// [`Configuration`](super::Configuration).
    pub const CONFIGURATION: usize = 0x14;
    /// [`ControllerStatus`](super::ControllerStatus).
    pub const STATUS: usize = 0x1c;
    /// The entries of the admin submission queue and, from bit 16, its completion queue, less one.
    pub const ADMIN_QUEUE_SIZES: usize = 0x24;
    /// The address of the admin submission queue, 64 bits.
    pub const ADMIN_SUBMISSIONS: usize = 0x28;
    /// The address of the admin completion queue, 64 bits.
    pub const ADMIN_COMPLETIONS: usize = 0x30;
    /// Each queue pair in turn has a doorbell for its submissions and one for its completions.
    pub const DOORBELLS: usize = 0x1000;
}

/// In the last dword of a completion entry, the bit that flips with each lap of its queue.
pub const PHASE_BIT: u32 = 1 << 16;

impl Capabilities {
    /// The distance between doorbells.
    pub fn doorbell_stride_bytes(self) -> usize {
        4 << (self.0 >> 32 & 0xf)
    }

    /// The longest that enabling or disabling the controller takes.
    pub fn longest_transition(self) -> Duration {
        Duration::from_millis(500 * (self.0 >> 24 & 0xff))
    }
}

impl Configuration {
    /// The same, announcing a normal shutdown.
    pub fn with_normal_shutdown(self) -> Self {
        Self(self.0 & !(3 << 14) | 1 << 14)
    }
}

impl ControllerStatus {
    /// Whether the shutdown that the host asked for is complete.
    pub fn has_shut_down(self) -> bool {
        self.0 & 3 << 2 == Self::SHUTDOWN_COMPLETE
    }

    /// Whether the read went unanswered, which on PCIe gives all ones.
    pub fn is_absent(self) -> bool {
        self.0 == u32::MAX
    }
}

impl Sqe {
    /// The same command, with its data at two physical region page entries. The second is unused,
    /// the data's second page, or a list of all the pages after the first.
    pub fn with_pages(mut self, first: u64, second: u64) -> Self {
        self.flags &= 0x3f;
        self.sgl = zerocopy::transmute!([first.to_le_bytes(), second.to_le_bytes()]);
        self
    }
}

/// An admin command on an I/O queue. Queues are contiguous and raise no interrupt, and a submission
/// queue uses the completion queue of the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are a queue's id, its size and its address")]
pub enum QueueCommand {
    CreateCompletions { id: u16, entries: u16, address: u64 },
    CreateSubmissions { id: u16, entries: u16, address: u64 },
    DeleteSubmissions { id: u16 },
    DeleteCompletions { id: u16 },
}

impl QueueCommand {
    /// The command as an entry.
    pub fn encode(&self) -> Sqe {
        const CONTIGUOUS: u32 = 1;
        let pair = |low: u16, high: u16| u32::from(high) << 16 | u32::from(low);
        let (opcode, cdw10, cdw11, address) = match *self {
            Self::DeleteSubmissions { id } => (0x00, id.into(), 0, 0),
            Self::CreateSubmissions { id, entries, address } => {
                (0x01, pair(id, entries - 1), pair(0, id) | CONTIGUOUS, address)
            }
            Self::DeleteCompletions { id } => (0x04, id.into(), 0, 0),
            Self::CreateCompletions { id, entries, address } => {
                (0x05, pair(id, entries - 1), CONTIGUOUS, address)
            }
        };
        let sqe = Sqe { cdw10: cdw10.into(), cdw11: cdw11.into(), ..Sqe::new(opcode, 0) };
        sqe.with_pages(address, 0)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn a_queue_is_named_by_its_first_page_and_no_descriptor() {
        let sqe = QueueCommand::CreateSubmissions { id: 3, entries: 256, address: 0x1_0000_2000 };
        let sqe = sqe.encode();
        assert!(!sqe.uses_sgl());
        assert_eq!(sqe.as_bytes()[24..40], [0, 0x20, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(sqe.as_bytes()[40..48], [3, 0, 255, 0, 1, 0, 3, 0]);
    }
}
