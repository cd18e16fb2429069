//! The client for C: `sluicefs_client::library` behind opaque handles and errno.
//!
//! The doc comments here are those of `include/sluicefs.h`, which a test keeps up to date.

#![expect(non_camel_case_types, reason = "these are C's names")]
#![expect(clippy::missing_safety_doc, reason = "pointers must be as their types say, as in any C")]

mod batch;
mod boundary;
mod file;
mod filesystem;

use std::ffi::{c_char, c_int};

use sluicefs_client::library::Counters;
use sluicefs_client::library::foreign::invalid;

use crate::boundary::{place, status, text};

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn sluicefs_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Reads one of this process's counters, such as "gpu_direct_bytes".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_counter(name: *const c_char, value: *mut u64) -> c_int {
    status(|| {
        // SAFETY: the caller's promise.
        let (name, value) = unsafe { (text(name)?, place(value)?) };
        let found = Counters::read().named().into_iter().find(|(known, _)| name == *known);
        value.write(found.ok_or_else(|| invalid(format_args!("there is no counter {name:?}")))?.1);
        Ok(())
    })
}
