//! Admin commands.

use super::fabrics::halves;
use super::{Sqe, Status, admin_opcode};

/// Feature ids.
pub mod feature {
    /// Whether writes may be cached until a flush.
    pub const VOLATILE_WRITE_CACHE: u8 = 0x06;
    /// The numbers of I/O queues: see [`QueueCounts`](super::QueueCounts).
    pub const NUMBER_OF_QUEUES: u8 = 0x07;
    /// Which asynchronous events the host wants.
    pub const ASYNC_EVENT_CONFIGURATION: u8 = 0x0b;
    /// The keep-alive timeout in milliseconds.
    pub const KEEP_ALIVE_TIMER: u8 = 0x0f;
}

/// An admin command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdminCommand {
    /// Reads [`IDENTIFY_BYTES`](super::IDENTIFY_BYTES) about the controller or its namespaces.
    Identify(Identify),
    /// Changes a feature.
    SetFeatures {
        /// One of [`feature`].
        feature: u8,
        /// Its new value.
        value: u32,
        /// Whether the value should outlive the controller.
        save: bool,
    },
    /// Reads a feature's current value into the result.
    GetFeatures {
        /// One of [`feature`].
        feature: u8,
    },
    /// Reads part of a log page.
    GetLogPage {
        /// One of [`log_page`](super::log_page).
        page: u8,
        /// The first byte.
        offset: u64,
        /// How many bytes: a multiple of four, and not zero.
        bytes: u64,
    },
    /// Restarts the keep-alive timer.
    KeepAlive,
    /// Stays outstanding until the controller has an event to report.
    AsyncEventRequest,
    /// Ours. The data is one [`SignedTicket`](crate::ticket::SignedTicket). A ticket that does not
    /// verify gets [`Status::ACCESS_DENIED`].
    PresentTicket,
}

/// What Identify asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identify {
    /// An [`IdentifyNamespace`](super::IdentifyNamespace).
    Namespace {
        /// The namespace.
        nsid: u32,
    },
    /// An [`IdentifyController`](super::IdentifyController).
    Controller,
    /// A [`NamespaceList`](super::NamespaceList).
    ActiveNamespaces {
        /// The list holds only greater ids.
        after: u32,
    },
    /// A [`DescriptorList`](super::DescriptorList).
    Descriptors {
        /// The namespace.
        nsid: u32,
    },
    /// The [`BlockLimits`](super::BlockLimits) of the NVM command set.
    BlockLimits,
}

impl AdminCommand {
    /// The command as an entry.
    pub fn encode(&self) -> Sqe {
        let (opcode, nsid, cdw10, cdw11) = match *self {
            Self::Identify(what) => {
                let (structure, nsid) = match what {
                    Identify::Namespace { nsid } => (0, nsid),
                    Identify::Controller => (1, 0),
                    Identify::ActiveNamespaces { after } => (2, after),
                    Identify::Descriptors { nsid } => (3, nsid),
                    Identify::BlockLimits => (6, 0),
                };
                (admin_opcode::IDENTIFY, nsid, structure, 0)
            }
            Self::SetFeatures { feature, value, save } => {
                (admin_opcode::SET_FEATURES, 0, u32::from(save) << 31 | u32::from(feature), value)
            }
            Self::GetFeatures { feature } => (admin_opcode::GET_FEATURES, 0, feature.into(), 0),
            Self::GetLogPage { page, offset, bytes } => {
                let [low, high] = halves(((bytes / 4 - 1) & 0xffff_ffff) as u32).map(u32::from);
                let mut sqe = Sqe::new(admin_opcode::GET_LOG_PAGE, u32::MAX);
                let (first, second) = ((offset & 0xffff_ffff) as u32, (offset >> 32) as u32);
                [sqe.cdw10, sqe.cdw11, sqe.cdw12, sqe.cdw13] =
                    [low << 16 | u32::from(page), high, first, second].map(Into::into);
                return sqe;
            }
            Self::KeepAlive => (admin_opcode::KEEP_ALIVE, 0, 0, 0),
            Self::AsyncEventRequest => (admin_opcode::ASYNC_EVENT_REQUEST, 0, 0, 0),
            Self::PresentTicket => (admin_opcode::PRESENT_TICKET, 0, 0, 0),
        };
        Sqe { cdw10: cdw10.into(), cdw11: cdw11.into(), ..Sqe::new(opcode, nsid) }
    }

    /// The command in `sqe`, or the status that refuses it.
    pub fn decode(sqe: &Sqe) -> Result<Self, Status> {
        if sqe.is_fused() {
            return Err(Status::INVALID_FIELD);
        }
        let (nsid, selector) = (sqe.nsid.get(), sqe.cdw10.to_bytes()[0]);
        Ok(match sqe.opcode {
            admin_opcode::IDENTIFY => Self::Identify(match selector {
                0 => Identify::Namespace { nsid },
                1 => Identify::Controller,
                2 if nsid >= 0xffff_fffe => return Err(Status::INVALID_NAMESPACE),
                2 => Identify::ActiveNamespaces { after: nsid },
                3 => Identify::Descriptors { nsid },
                // The top byte names the command set.
                6 if sqe.cdw11.get() >> 24 == 0 => Identify::BlockLimits,
                _ => return Err(Status::INVALID_FIELD),
            }),
            admin_opcode::SET_FEATURES => Self::SetFeatures {
                feature: selector,
                value: sqe.cdw11.get(),
                save: sqe.cdw10.get() >> 31 == 1,
            },
            admin_opcode::GET_FEATURES => Self::GetFeatures { feature: selector },
            admin_opcode::KEEP_ALIVE => Self::KeepAlive,
            admin_opcode::ASYNC_EVENT_REQUEST => Self::AsyncEventRequest,
            admin_opcode::PRESENT_TICKET => Self::PresentTicket,
            admin_opcode::GET_LOG_PAGE => {
                let ([_, low], [high, _]) = (halves(sqe.cdw10.get()), halves(sqe.cdw11.get()));
                Self::GetLogPage {
                    page: selector,
                    offset: u64::from(sqe.cdw13.get()) << 32 | u64::from(sqe.cdw12.get()),
                    bytes: ((u64::from(high) << 16 | u64::from(low)) + 1) * 4,
                }
            }
            _ => return Err(Status::INVALID_OPCODE),
        })
    }
}

/// The value and the result of [`feature::NUMBER_OF_QUEUES`]. Each count is one less than the
/// number of queues, and `u16::MAX` is invalid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueCounts {
    /// I/O submission queues, less one.
    pub submission: u16,
    /// I/O completion queues, less one.
    pub completion: u16,
}

impl From<u32> for QueueCounts {
    fn from(value: u32) -> Self {
        let [submission, completion] = halves(value);
        Self { submission, completion }
    }
}

impl From<QueueCounts> for u32 {
    fn from(counts: QueueCounts) -> Self {
        Self::from(counts.completion) << 16 | Self::from(counts.submission)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nvme::Direction;

    #[test]
    fn commands_round_trip() {
        for command in [
            AdminCommand::Identify(Identify::Namespace { nsid: 1 }),
            AdminCommand::Identify(Identify::Controller),
            AdminCommand::Identify(Identify::ActiveNamespaces { after: 2 }),
            AdminCommand::Identify(Identify::Descriptors { nsid: 3 }),
            AdminCommand::Identify(Identify::BlockLimits),
            AdminCommand::SetFeatures { feature: 7, value: 0x3_0004, save: true },
            AdminCommand::GetFeatures { feature: 0x0f },
            AdminCommand::GetLogPage { page: 0x70, offset: 5 << 32 | 1024, bytes: 3 << 20 },
            AdminCommand::KeepAlive,
            AdminCommand::AsyncEventRequest,
            AdminCommand::PresentTicket,
        ] {
            assert_eq!(AdminCommand::decode(&command.encode()), Ok(command));
        }
        assert_eq!(AdminCommand::PresentTicket.encode().direction(), Direction::ToController);
        assert_eq!(AdminCommand::decode(&Sqe::new(0x80, 0)), Err(Status::INVALID_OPCODE));
    }
}
