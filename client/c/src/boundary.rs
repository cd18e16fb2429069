//! Arguments from C, and results for it.

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use sluicefs_client::library::foreign::without_panic;
use sluicefs_client::{Error, Result};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Why this thread's latest failure happened, and what to do. The text lasts until its next one.
#[unsafe(no_mangle)]
pub extern "C" fn sluicefs_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Keeps its text for `sluicefs_last_error`, and returns its errno.
pub(crate) fn record(error: &Error) -> c_int {
    let text = CString::new(error.to_string().replace('\0', "")).unwrap_or_default();
    // The thread may be ending.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
    error.library_errno()
}

pub(crate) fn count(call: impl FnOnce() -> Result<usize>) -> isize {
    without_panic(call).map(usize::cast_signed).unwrap_or_else(|error| {
        let errno = record(&error);
        drop(error);
        // SAFETY: it is this thread's own.
        unsafe { *libc::__errno_location() = errno };
        -1
    })
}

pub(crate) fn status(call: impl FnOnce() -> Result<()>) -> c_int {
    if count(|| call().map(|()| 0)) < 0 { -1 } else { 0 }
}

pub(crate) fn null() -> Error {
    Error::local(libc::EFAULT, "an argument is a null pointer")
}

/// # Safety
/// It is null, or a string that outlasts the call.
pub(crate) unsafe fn text<'a>(string: *const c_char) -> Result<&'a OsStr> {
    // SAFETY: the caller's promise.
    let string = (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) });
    Ok(OsStr::from_bytes(string.ok_or_else(null)?.to_bytes()))
}

/// # Safety
/// It is null, or room for a result that outlasts the call.
pub(crate) unsafe fn place<'a, T>(result: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    unsafe { result.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(null)
}
