//! Owners of libibverbs' and librdmacm's objects. Nothing here knows NVMe.

mod completions;
mod device;
mod library;
mod manager;
mod memory;
mod pair;

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::NonNull;

pub(super) use completions::{CompletionQueue, Done};
pub(super) use device::Device;
pub(crate) use device::{check_available, register_everywhere};
pub(super) use manager::{Endpoint, News};
pub(super) use memory::{Segment, Slots};
pub(super) use pair::{Access, QueuePair, Receives, SharedReceives, Work};

fn failure(action: &str, cause: &io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("can't {action}: {cause}"))
}

/// For a call that returns null and sets `errno`.
fn made<T>(action: &str, object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| failure(action, &io::Error::last_os_error()))
}

/// For a call that returns an error's number, or -1 and sets `errno`.
fn done(action: &str, code: i32) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(failure(action, &io::Error::last_os_error())),
        code => Err(failure(action, &io::Error::from_raw_os_error(code.abs()))),
    }
}

/// # Safety
/// `fd` is open.
unsafe fn never_block(fd: RawFd) -> io::Result<()> {
    // SAFETY: the caller's promise.
    Ok(rustix::io::ioctl_fionbio(unsafe { BorrowedFd::borrow_raw(fd) }, true)?)
}
