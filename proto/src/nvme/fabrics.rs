//! Fabrics commands, and the controller properties that they read and write.

use zerocopy::FromZeros;
use zerocopy::little_endian::U16;

use super::{Completion, FABRICS_OPCODE, Sqe, Status};

const PROPERTY_SET: u8 = 0x00;
const CONNECT: u8 = 0x01;
const PROPERTY_GET: u8 = 0x04;
const AUTHENTICATION_SEND: u8 = 0x05;
const AUTHENTICATION_RECEIVE: u8 = 0x06;
/// Dword 10 of both: the security protocol that fabrics use, and its two fixed parameters.
const AUTHENTICATION_PROTOCOL: u32 = 0xe901_0100;
const DISABLE_FLOW_CONTROL: u32 = 1 << 2;

/// The controller id with which an admin queue asks for a new controller.
pub const DYNAMIC_CONTROLLER_ID: u16 = 0xffff;
/// The highest id that a controller may have.
pub const MAX_CONTROLLER_ID: u16 = 0xffef;
/// The entries that every admin queue supports.
pub const ADMIN_QUEUE_ENTRIES: u16 = 32;
/// The in-capsule data that every admin queue and every fabrics command may carry on TCP.
pub const ADMIN_IN_CAPSULE_BYTES: usize = 8192;

/// A fabrics command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FabricsCommand {
    /// Binds a queue to a controller. Its data is a [`ConnectData`], and its result the
    /// controller's id.
    Connect(Connect),
    /// Reads a property into the result.
    PropertyGet(Property),
    /// Writes a property.
    PropertySet(Property, u64),
    /// Carries a message of [`chap`](super::chap), of this length, to the controller.
    AuthenticationSend(u32),
    /// Fetches the controller's next message into a buffer of this length.
    AuthenticationReceive(u32),
}

/// The arguments of Connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connect {
    /// Zero for the admin queue.
    pub queue_id: u16,
    /// The entries in the submission queue, less one.
    pub sq_size: u16,
    /// Whether the host asks to do without submission queue head pointers.
    pub disable_flow_control: bool,
    /// For an admin queue, how long the controller outlives a silent host. Zero is for ever.
    pub keep_alive_ms: u32,
}

impl Connect {
    /// Set in Connect's result if the queue must authenticate before anything else.
    pub const MUST_AUTHENTICATE: u64 = 1 << 17;
}

/// The controller properties that a host needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Property {
    /// CAP: see [`Capabilities`].
    Capabilities = 0x00,
    /// VS: see [`VERSION_1_3`].
    Version = 0x08,
    /// CC: see [`Configuration`].
    Configuration = 0x14,
    /// CSTS: see [`ControllerStatus`].
    Status = 0x1c,
}

impl Property {
    /// The size attribute: one for eight bytes, zero for four.
    fn size_code(self) -> u32 {
        u32::from(self == Self::Capabilities)
    }

    fn decode(sqe: &Sqe) -> Result<Self, Status> {
        [Self::Capabilities, Self::Version, Self::Configuration, Self::Status]
            .into_iter()
            .find(|property| *property as u32 == sqe.cdw11.get())
            .filter(|property| property.size_code() == sqe.cdw10.get() & 7)
            .ok_or(Status::INVALID_FIELD)
    }
}

impl FabricsCommand {
    /// The command as an entry.
    pub fn encode(&self) -> Sqe {
        let (kind, dwords) = match *self {
            Self::Connect(connect) => {
                let attributes = DISABLE_FLOW_CONTROL * u32::from(connect.disable_flow_control);
                let queue = u32::from(connect.queue_id) << 16;
                let size = attributes << 16 | u32::from(connect.sq_size);
                (CONNECT, [queue, size, connect.keep_alive_ms, 0])
            }
            Self::PropertyGet(property) => {
                (PROPERTY_GET, [property.size_code(), property as u32, 0, 0])
            }
            Self::PropertySet(property, value) => {
                let (low, high) = ((value & 0xffff_ffff) as u32, (value >> 32) as u32);
                (PROPERTY_SET, [property.size_code(), property as u32, low, high])
            }
            Self::AuthenticationSend(bytes) => {
                (AUTHENTICATION_SEND, [AUTHENTICATION_PROTOCOL, bytes, 0, 0])
            }
            Self::AuthenticationReceive(bytes) => {
                (AUTHENTICATION_RECEIVE, [AUTHENTICATION_PROTOCOL, bytes, 0, 0])
            }
        };
        let mut sqe = Sqe::new(FABRICS_OPCODE, kind.into());
        [sqe.cdw10, sqe.cdw11, sqe.cdw12, sqe.cdw13] = dwords.map(Into::into);
        sqe
    }

    /// The command in `sqe`, or the status that refuses it.
    pub fn decode(sqe: &Sqe) -> Result<Self, Status> {
        match sqe.fabrics_type() {
            Some(CONNECT) => {
                let [format, queue_id] = halves(sqe.cdw10.get());
                let [sq_size, attributes] = halves(sqe.cdw11.get());
                if format != 0 {
                    return Err(Status::CONNECT_INCOMPATIBLE_FORMAT);
                }
                Ok(Self::Connect(Connect {
                    queue_id,
                    sq_size,
                    disable_flow_control: u32::from(attributes) & DISABLE_FLOW_CONTROL != 0,
                    keep_alive_ms: sqe.cdw12.get(),
                }))
            }
            Some(PROPERTY_GET) => Property::decode(sqe).map(Self::PropertyGet),
            Some(PROPERTY_SET) => {
                let value = u64::from(sqe.cdw13.get()) << 32 | u64::from(sqe.cdw12.get());
                Ok(Self::PropertySet(Property::decode(sqe)?, value))
            }
            Some(AUTHENTICATION_SEND | AUTHENTICATION_RECEIVE)
                if sqe.cdw10.get() >> 8 != AUTHENTICATION_PROTOCOL >> 8 =>
            {
                Err(Status::INVALID_FIELD)
            }
            Some(AUTHENTICATION_SEND) => Ok(Self::AuthenticationSend(sqe.cdw11.get())),
            Some(AUTHENTICATION_RECEIVE) => Ok(Self::AuthenticationReceive(sqe.cdw11.get())),
            _ => Err(Status::INVALID_OPCODE),
        }
    }
}

pub(super) fn halves(dword: u32) -> [u16; 2] {
    [(dword & 0xffff) as u16, (dword >> 16) as u16]
}

/// A parameter of Connect that a controller can refuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectParameter {
    /// [`Connect::queue_id`].
    QueueId,
    /// [`Connect::sq_size`].
    SqSize,
    /// [`ConnectData::host_id`].
    HostId,
    /// [`ConnectData::controller_id`].
    ControllerId,
    /// [`ConnectData::subsystem_nqn`].
    SubsystemNqn,
    /// [`ConnectData::host_nqn`].
    HostNqn,
}

impl ConnectParameter {
    /// The completion that names this parameter as the invalid one.
    pub fn refusal(self) -> Completion {
        const IN_DATA: u64 = 1 << 16;
        let result = match self {
            Self::QueueId => 42,
            Self::SqSize => 44,
            Self::HostId => IN_DATA,
            Self::ControllerId => IN_DATA | 16,
            Self::SubsystemNqn => IN_DATA | 256,
            Self::HostNqn => IN_DATA | 512,
        };
        Completion { status: Status::CONNECT_INVALID_PARAMETERS, result }
    }
}

wire_struct! {
    /// An NVMe qualified name, padded with zeros.
    pub struct Nqn[256] {
        0 => bytes: [u8; 256],
    }
}

impl Nqn {
    /// The longest name.
    pub const MAX_BYTES: usize = 223;

    /// `None` if `name` is empty, too long or holds a zero byte.
    pub fn new(name: &str) -> Option<Self> {
        let mut nqn = Self::new_zeroed();
        nqn.bytes.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
        (nqn.as_str() == Some(name)).then_some(nqn)
    }

    /// The name, unless it is empty, too long or not UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        let len = self.bytes.iter().position(|&byte| byte == 0)?;
        str::from_utf8(&self.bytes[..len]).ok().filter(|_| (1..=Self::MAX_BYTES).contains(&len))
    }
}

wire_struct! {
    /// The data of Connect.
    pub struct ConnectData[1024] {
        /// Names the host, together with its NQN.
        0 => pub host_id: [u8; 16],
        /// [`DYNAMIC_CONTROLLER_ID`] on an admin queue; on an I/O queue, the controller to join.
        16 => pub controller_id: U16,
        18 => reserved: [u8; 238],
        /// The subsystem to connect to.
        256 => pub subsystem_nqn: Nqn,
        /// The host's name.
        512 => pub host_nqn: Nqn,
        768 => reserved_end: [u8; 256],
    }
}

impl ConnectData {
    /// The data with these fields.
    pub fn new(host_id: [u8; 16], controller_id: u16, subsystem_nqn: Nqn, host_nqn: Nqn) -> Self {
        let controller_id = controller_id.into();
        Self { host_id, controller_id, subsystem_nqn, host_nqn, ..Self::new_zeroed() }
    }
}

/// NVMe 1.3, as the version property and Identify give it.
pub const VERSION_1_3: u32 = 0x0001_0300;

/// The CAP property.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities(pub u64);

impl Capabilities {
    /// A fabrics controller with the NVM command set and 4 KiB pages. `max_sq_size` is the most
    /// entries in an I/O queue, less one.
    pub fn new(max_sq_size: u16, ready_timeout_500ms: u8) -> Self {
        const CONTIGUOUS_QUEUES: u64 = 1 << 16;
        const NVM_COMMAND_SET: u64 = 1 << 37;
        let timeout = u64::from(ready_timeout_500ms) << 24;
        Self(u64::from(max_sq_size) | CONTIGUOUS_QUEUES | timeout | NVM_COMMAND_SET)
    }

    /// The most entries in an I/O queue, less one.
    pub fn max_sq_size(self) -> u16 {
        (self.0 & 0xffff) as u16
    }

    /// The smallest memory page, which is the unit of the largest transfer.
    pub fn min_page_bytes(self) -> u64 {
        4096 << (self.0 >> 48 & 0xf)
    }
}

/// The CC property.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Configuration(pub u32);

impl Configuration {
    /// Enabled, with the NVM command set, 4 KiB pages, and entries of 64 and 16 bytes.
    pub const ENABLED: Self = Self(1 | 6 << 16 | 4 << 20);

    /// Whether the host wants the controller to process commands.
    pub fn is_enabled(self) -> bool {
        self.0 & 1 != 0
    }

    /// Whether the host has announced a shutdown, normal or abrupt.
    pub fn wants_shutdown(self) -> bool {
        self.0 >> 14 & 3 != 0
    }
}

/// The CSTS property.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ControllerStatus(pub u32);

impl ControllerStatus {
    /// The controller processes commands.
    pub const READY: u32 = 1;
    /// The controller has failed.
    pub const FATAL: u32 = 1 << 1;
    /// The shutdown that the host asked for is complete.
    pub const SHUTDOWN_COMPLETE: u32 = 2 << 2;

    /// Whether [`READY`](Self::READY) is set.
    pub fn is_ready(self) -> bool {
        self.0 & Self::READY != 0
    }

    /// Whether [`FATAL`](Self::FATAL) is set.
    pub fn is_fatal(self) -> bool {
        self.0 & Self::FATAL != 0
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;
    use crate::nvme::Direction;

    #[test]
    fn fields_land_at_the_offsets_of_the_spec_and_decode_again() {
        let connect = FabricsCommand::Connect(Connect {
            queue_id: 0x0102,
            sq_size: 0x0304,
            disable_flow_control: true,
            keep_alive_ms: 0x0506_0708,
        });
        let set = FabricsCommand::PropertySet(Property::Configuration, 0x46_0001);
        let get = FabricsCommand::PropertyGet(Property::Capabilities);
        for (command, kind, direction, arguments) in [
            (connect, 1, Direction::ToController, [0, 0, 2, 1, 4, 3, 4, 0, 8, 7, 6, 5]),
            (set, 0, Direction::None, [0, 0, 0, 0, 0x14, 0, 0, 0, 1, 0, 0x46, 0]),
            (get, 4, Direction::None, [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        ] {
            let sqe = command.encode();
            assert_eq!(sqe.as_bytes()[..5], [0x7f, 0x40, 0, 0, kind]);
            assert_eq!(sqe.as_bytes()[40..52], arguments);
            assert_eq!((FabricsCommand::decode(&sqe), sqe.direction()), (Ok(command), direction));
        }
    }

    #[test]
    fn a_property_of_the_wrong_size_is_refused() {
        let mut sqe = FabricsCommand::PropertyGet(Property::Capabilities).encode();
        sqe.cdw10 = 0.into();
        assert_eq!(FabricsCommand::decode(&sqe), Err(Status::INVALID_FIELD));
    }

    #[test]
    fn a_name_must_fit_its_field() {
        assert_eq!(Nqn::new(&"n".repeat(223)).unwrap().as_str().map(str::len), Some(223));
        for name in ["", "a\0b", &"n".repeat(224), &"n".repeat(300)] {
            assert_eq!(Nqn::new(name), None);
        }
    }
}
