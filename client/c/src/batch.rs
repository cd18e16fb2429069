//! Batches.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use libc::{ssize_t, timespec};
use sluicefs_client::Result;
use sluicefs_client::library::foreign::{self, Table, Transfer, duration, invalid};
use sluicefs_client::library::{Batch, Direction, Request};

use crate::boundary::{count, null, place, record, status};
use crate::file::{FILES, sluicefs_file};

static BATCHES: Table<Batch<usize>> = Table::new();

/// A request's opcode: as sluicefs_read().
pub const SLUICEFS_READ: c_int = 0;
/// A request's opcode: as sluicefs_write().
pub const SLUICEFS_WRITE: c_int = 1;

/// Requests that run in the background, in any order. A forked child finds it empty.
pub struct sluicefs_batch;

/// One read or write, with the arguments of sluicefs_read().
#[repr(C)]
pub struct sluicefs_request {
    /// SLUICEFS_READ or SLUICEFS_WRITE.
    pub opcode: c_int,
    /// The file.
    pub file: *mut sluicefs_file,
    /// The buffer.
    pub base: *mut c_void,
    /// The bytes to move.
    pub size: usize,
    /// Where in the file.
    pub offset: i64,
    /// Where in the buffer.
    pub buffer_offset: i64,
    /// The caller's own.
    pub cookie: *mut c_void,
}

/// A request that has ended.
#[repr(C)]
pub struct sluicefs_event {
    /// The request's.
    pub cookie: *mut c_void,
    /// The bytes moved, or an errno, negated.
    pub result: ssize_t,
}

impl sluicefs_request {
    /// # Safety
    /// Its buffer is the request's until that has ended.
    unsafe fn check(&self) -> Result<Request<usize>> {
        let direction = match self.opcode {
            SLUICEFS_READ => Direction::Read,
            SLUICEFS_WRITE => Direction::Write,
            other => return Err(invalid(format_args!("{other} is no opcode"))),
        };
        let Self { file, base, size, offset, buffer_offset, cookie, .. } = *self;
        let transfer = Transfer { base, size, offset, buffer_offset };
        // SAFETY: the caller's promise.
        unsafe { transfer.request(&*FILES.get(file)?, direction, cookie.expose_provenance()) }
    }
}

/// Makes a batch for up to `depth` requests, from 1 to 65536, that have not yet been reported.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_batch_create(
    depth: c_uint,
    batch: *mut *mut sluicefs_batch,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| Ok(_ = unsafe { place(batch) }?.write(BATCHES.add(Batch::new(depth as usize)?))))
}

/// Starts all the requests, or none: EAGAIN if they exceed the depth, or the error of one that is bad.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_batch_submit(
    batch: *mut sluicefs_batch,
    count: c_uint,
    requests: *const sluicefs_request,
) -> c_int {
    status(|| {
        let batch = BATCHES.get(batch)?;
        // SAFETY: the caller's promise.
        let requests = unsafe { foreign::array(requests, count) }.ok_or_else(null)?;
        // SAFETY: the caller's promise.
        batch.submit(&mut requests.iter().map(|it| unsafe { it.check() }).collect::<Result<_>>()?)
    })
}

/// Fills up to `most` events and returns their count, once there are `least`, nothing else is
/// running, or `timeout` has passed. NULL is no timeout. A timeout cancels nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_batch_wait(
    batch: *mut sluicefs_batch,
    least: c_uint,
    most: c_uint,
    events: *mut sluicefs_event,
    timeout: *const timespec,
) -> ssize_t {
    count(|| {
        let batch = BATCHES.get(batch)?;
        // SAFETY: the caller's promise.
        let (_, timeout) = unsafe { (place(events)?, timeout.as_ref().map(duration).transpose()?) };
        let ended = batch.wait(least as usize, most as usize, timeout);
        for (at, done) in ended.iter().enumerate() {
            let failed = |error| -(record(error) as ssize_t);
            let result = done.result.as_ref().map_or_else(failed, |bytes| bytes.cast_signed());
            let cookie = ptr::with_exposed_provenance_mut(done.tag);
            // SAFETY: there is room for `most`.
            unsafe { events.add(at).write(sluicefs_event { cookie, result }) };
        }
        Ok(ended.len())
    })
}

/// Ends every running request, with -ECANCELED unless it finishes first. On return nothing touches
/// their buffers, and sluicefs_batch_wait() has their events.
#[unsafe(no_mangle)]
pub extern "C" fn sluicefs_batch_cancel(batch: *mut sluicefs_batch) -> c_int {
    status(|| BATCHES.get(batch).map(|batch| batch.cancel()))
}

/// Cancels the batch, and closes the handle.
#[unsafe(no_mangle)]
pub extern "C" fn sluicefs_batch_destroy(batch: *mut sluicefs_batch) -> c_int {
    status(|| BATCHES.remove(batch).map(|batch| batch.cancel()))
}
