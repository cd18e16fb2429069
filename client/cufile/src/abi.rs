//! The layouts and numbers of `cufile.h` that this library looks into.

use std::ffi::{c_int, c_void};

use sluicefs_client::Error;

/// `CUfileHandle_t`, `CUfileBatchHandle_t` or `CUstream`.
pub type Opaque = *mut c_void;

/// `CUfileError_t`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status {
    pub code: c_int,
    cuda_error: c_int,
}

impl Status {
    pub const SUCCESS: Self = Self::new(0);
    pub const DRIVER_NOT_INITIALIZED: Self = Self::new(5001);
    pub const CUDA_POINTER_INVALID: Self = Self::new(5012);
    pub const INVALID_FILE_TYPE: Self = Self::new(5018);
    pub const INVALID_VALUE: Self = Self::new(5022);
    pub const MEMORY_ALREADY_REGISTERED: Self = Self::new(5023);
    pub const MEMORY_NOT_REGISTERED: Self = Self::new(5024);
    pub const PERMISSION_DENIED: Self = Self::new(5025);
    pub const HANDLE_NOT_REGISTERED: Self = Self::new(5027);
    pub const INTERNAL_ERROR: Self = Self::new(5030);
    pub const BATCH_FULL: Self = Self::new(5037);

    const fn new(code: c_int) -> Self {
        Self { code, cuda_error: 0 }
    }

    /// `None` for a failure of the file system's, which cuFile reports by errno.
    pub fn of_misuse(error: &Error) -> Option<Self> {
        match error {
            Error::Closed => Some(Self::HANDLE_NOT_REGISTERED),
            Error::Local { errno: libc::EFAULT, .. } => Some(Self::CUDA_POINTER_INVALID),
            Error::Local { errno: libc::EINVAL, .. } => Some(Self::INVALID_VALUE),
            Error::Local { errno: libc::EEXIST, .. } => Some(Self::MEMORY_ALREADY_REGISTERED),
            Error::Local { errno: libc::ENOENT, .. } => Some(Self::MEMORY_NOT_REGISTERED),
            Error::Local { errno: libc::EAGAIN, .. } => Some(Self::BATCH_FULL),
            _ => None,
        }
    }

    pub fn of(call: impl FnOnce() -> Result<Self, Error>) -> Self {
        sluicefs_client::library::foreign::without_panic(call).unwrap_or_else(|error| {
            Self::of_misuse(&error).unwrap_or(match error.errno() {
                libc::EACCES | libc::EPERM => Self::PERMISSION_DENIED,
                libc::EISDIR => Self::INVALID_FILE_TYPE,
                _ => Self::INTERNAL_ERROR,
            })
        })
    }
}

pub const HANDLE_IS_FD: c_int = 1;

/// The start of `CUfileDescr_t`.
#[repr(C)]
pub struct Descriptor {
    pub kind: c_int,
    pub handle: DescriptorHandle,
}

#[repr(C)]
pub union DescriptorHandle {
    pub fd: c_int,
    _pointer: Opaque,
}

pub const MODE_BATCH: c_int = 1;
pub const OPCODE_READ: c_int = 0;
pub const OPCODE_WRITE: c_int = 1;

/// `CUfileIOParams_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Parameters {
    pub mode: c_int,
    pub base: *mut c_void,
    pub offset: i64,
    pub buffer_offset: i64,
    pub size: usize,
    pub file: Opaque,
    pub opcode: c_int,
    pub cookie: *mut c_void,
}

pub const EVENT_CANCELED: c_int = 0x08;
pub const EVENT_COMPLETE: c_int = 0x10;
pub const EVENT_FAILED: c_int = 0x40;

/// `CUfileIOEvents_t`.
#[repr(C)]
pub struct Event {
    pub cookie: *mut c_void,
    pub status: c_int,
    pub result: isize,
}
