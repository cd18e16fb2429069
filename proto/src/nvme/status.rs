//! Status codes.

use std::fmt;

/// A completion's status: its type in bits 8 to 10, and its code in the low byte.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Status(pub u16);

macro_rules! statuses {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        impl Status {
            $(#[doc = concat!("Status: ", $text, ".")] pub const $name: Self = Self($code);)*

            fn text(self) -> &'static str {
                match self.0 {
                    $($code => $text,)*
                    _ => "unknown status",
                }
            }
        }
    };
}

statuses! {
    SUCCESS = 0x000, "successful completion";
    INVALID_OPCODE = 0x001, "invalid command opcode";
    INVALID_FIELD = 0x002, "invalid field in command";
    COMMAND_ID_CONFLICT = 0x003, "command id conflict";
    DATA_TRANSFER_ERROR = 0x004, "data transfer error";
    INTERNAL_ERROR = 0x006, "internal error";
    ABORT_REQUESTED = 0x007, "command abort requested";
    ABORTED_QUEUE_DELETED = 0x008, "command aborted by deletion of its queue";
    INVALID_NAMESPACE = 0x00b, "invalid namespace or format";
    COMMAND_SEQUENCE_ERROR = 0x00c, "command sequence error";
    SGL_LENGTH_INVALID = 0x00f, "data SGL length invalid";
    SGL_TYPE_INVALID = 0x011, "SGL descriptor type invalid";
    SGL_OFFSET_INVALID = 0x016, "SGL offset invalid";
    KEEP_ALIVE_INVALID = 0x01a, "keep alive timeout invalid";
    COMMAND_INTERRUPTED = 0x021, "command interrupted";
    TRANSIENT_TRANSPORT_ERROR = 0x022, "transient transport error";
    LBA_OUT_OF_RANGE = 0x080, "LBA out of range";
    CAPACITY_EXCEEDED = 0x081, "capacity exceeded";
    NAMESPACE_NOT_READY = 0x082, "namespace not ready";
    ASYNC_EVENT_LIMIT_EXCEEDED = 0x105, "asynchronous event request limit exceeded";
    INVALID_LOG_PAGE = 0x109, "invalid log page";
    FEATURE_NOT_SAVEABLE = 0x10d, "feature not saveable";
    FEATURE_NOT_CHANGEABLE = 0x10e, "feature not changeable";
    CONNECT_INCOMPATIBLE_FORMAT = 0x180, "connect: incompatible format";
    CONNECT_CONTROLLER_BUSY = 0x181, "connect: controller busy";
    CONNECT_INVALID_PARAMETERS = 0x182, "connect: invalid parameters";
    CONNECT_INVALID_HOST = 0x184, "connect: invalid host";
    AUTHENTICATION_REQUIRED = 0x191, "authentication required";
    SHARD_NOT_FOUND = 0x1c0, "no such shard (vendor specific)";
    SHARD_CONFLICT = 0x1c1, "the shard holds other bytes (vendor specific)";
    SHARD_THROTTLED = 0x1c2, "over the bandwidth limit (vendor specific)";
    WRITE_FAULT = 0x280, "write fault";
    UNRECOVERED_READ_ERROR = 0x281, "unrecovered read error";
    GUARD_CHECK_ERROR = 0x282, "end-to-end guard check error";
    ACCESS_DENIED = 0x286, "access denied";
    HOST_PATH_ERROR = 0x370, "host pathing error";
}

impl Status {
    /// Whether the command worked.
    pub fn is_success(self) -> bool {
        self == Self::SUCCESS
    }

    /// Whether the same command may work if it is sent again.
    pub fn is_transient(self) -> bool {
        matches!(
            self,
            Self::ABORT_REQUESTED
                | Self::ABORTED_QUEUE_DELETED
                | Self::COMMAND_INTERRUPTED
                | Self::SHARD_THROTTLED
                | Self::TRANSIENT_TRANSPORT_ERROR
                | Self::NAMESPACE_NOT_READY
                | Self::CONNECT_CONTROLLER_BUSY
                | Self::HOST_PATH_ERROR
        )
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:#05x})", self.text(), self.0)
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
