//! What the libraries with C's ABI share: handles that can't dangle, buffers that are known by
//! their address, and a wall against panics. It is not for other programs.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::wait::{block, bug};
use super::{Direction, Handle, Memory, Request, Use};
use crate::error::{Error, Result};
use crate::fork::Inherited;

/// No address has this bit, so a handle is never taken for another library's pointer.
const HANDLE_MARK: usize = 1 << 62;

/// Values by handle. A handle is a number that is used once, so a closed one is found out, and so
/// is one of another table. A forked child keeps them all.
pub struct Table<T>(Inherited<BTreeMap<usize, Arc<T>>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Table<T> {
    pub const fn new() -> Self {
        Self(Inherited::new(BTreeMap::new()))
    }

    pub fn add<H>(&self, value: T) -> *mut H {
        static NEXT: AtomicUsize = AtomicUsize::new(HANDLE_MARK);
        let (number, value) = (NEXT.fetch_add(16, Ordering::Relaxed), Arc::new(value));
        self.0.with(|table| table.insert(number, value));
        ptr::without_provenance_mut(number)
    }

    pub fn get<H>(&self, handle: *mut H) -> Result<Arc<T>> {
        self.0.with(|table| table.get(&handle.addr()).cloned()).ok_or(Error::Closed)
    }

    pub fn remove<H>(&self, handle: *mut H) -> Result<Arc<T>> {
        self.0.with(|table| table.remove(&handle.addr())).ok_or(Error::Closed)
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.with(|table| table.values().cloned().collect())
    }
}

/// Whether some table gave it out, though it may have been closed since.
pub fn is_handle<H>(handle: *mut H) -> bool {
    handle.addr() & HANDLE_MARK != 0
}

pub fn invalid(why: impl std::fmt::Display) -> Error {
    Error::local(libc::EINVAL, why)
}

pub fn without_panic<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err(bug()))
}

pub fn file_offset(offset: i64) -> Result<u64> {
    offset.try_into().map_err(|_| invalid("the file offset is negative"))
}

pub fn duration(time: &libc::timespec) -> Result<Duration> {
    let both = u64::try_from(time.tv_sec).ok().zip(u64::try_from(time.tv_nsec).ok());
    let (seconds, nanoseconds) = both.ok_or_else(|| invalid("the timeout is negative"))?;
    Ok(Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanoseconds)))
}

/// Waits for a stream of the calling thread's context, if there is a driver at all.
///
/// # Safety
/// It is a live `CUstream`, or the number of a default one.
pub unsafe fn wait_for_stream(stream: *mut c_void) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { crate::gpu::wait_for_stream(stream.addr()) }
}

/// By their first address.
static BUFFERS: Inherited<BTreeMap<usize, Arc<Memory>>> = Inherited::new(BTreeMap::new());

/// # Safety
/// The bytes stay valid until they are deregistered.
pub unsafe fn register(base: *mut c_void, length: usize) -> Result<()> {
    if length == 0 {
        return Err(invalid("the buffer's length is zero"));
    }
    let taken = || Error::local(libc::EEXIST, "the buffer is registered already");
    if BUFFERS.with(|buffers| buffers.contains_key(&base.addr())) {
        return Err(taken());
    }
    // SAFETY: the caller's promise. Only parts of it are used, each by one call.
    let mut memory = unsafe { Memory::at(base.cast(), length, Use::Destination) }?;
    memory.register();
    let memory = Arc::new(memory);
    let kept =
        BUFFERS.with(|all| Arc::clone(all.entry(base.addr()).or_insert(Arc::clone(&memory))));
    if Arc::ptr_eq(&kept, &memory) { Ok(()) } else { Err(taken()) }
}

pub fn deregister(base: *mut c_void) -> Result<()> {
    let removed = BUFFERS.with(|buffers| buffers.remove(&base.addr()));
    removed.map(drop).ok_or_else(|| Error::local(libc::ENOENT, "the buffer is not registered"))
}

/// `None` for a null pointer to anything.
///
/// # Safety
/// There are that many, and they outlast the call.
pub unsafe fn array<'a, T>(first: *const T, count: u32) -> Option<&'a [T]> {
    // SAFETY: the caller's promise.
    let all =
        (!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, count as usize) });
    all.or((count == 0).then_some(&[]))
}

/// The arguments of a read or a write, as cuFile has them.
#[derive(Clone, Copy)]
pub struct Transfer {
    /// It may be a registered buffer's first address.
    pub base: *mut c_void,
    pub size: usize,
    pub offset: i64,
    pub buffer_offset: i64,
}

impl Transfer {
    /// # Safety
    /// As for [`Memory::on_host`].
    pub unsafe fn request<T>(
        self,
        file: &Handle,
        direction: Direction,
        tag: T,
    ) -> Result<Request<T>> {
        let purpose = if direction == Direction::Read { Use::Destination } else { Use::Source };
        // SAFETY: the caller's promise.
        let memory = unsafe { memory(self.base, self.buffer_offset, self.size, purpose) }?;
        Ok(Request {
            handle: file.clone(),
            direction,
            offset: file_offset(self.offset)?,
            memory,
            tag,
        })
    }

    /// # Safety
    /// As for [`Memory::on_host`].
    pub unsafe fn run(self, file: &Handle, direction: Direction) -> Result<usize> {
        // SAFETY: the caller's promise.
        let request = unsafe { self.request(file, direction, ()) }?;
        block(async |stop| request.run(&stop).await)
    }
}

unsafe fn memory(base: *mut c_void, offset: i64, size: usize, purpose: Use) -> Result<Memory> {
    let offset = usize::try_from(offset).map_err(|_| invalid("the buffer offset is negative"))?;
    let end = offset.checked_add(size).filter(|&end| isize::try_from(end).is_ok());
    let end = end.ok_or_else(|| invalid("the size is larger than any buffer"))?;
    let registered = BUFFERS.with(|buffers| buffers.get(&base.addr()).cloned());
    let part = registered.map(|whole| {
        let short =
            || invalid(format!("the registered buffer has {} bytes, not {end}", whole.len()));
        // SAFETY: the caller's promise.
        unsafe { whole.part(offset..end) }.ok_or_else(short)
    });
    let part = part.transpose()?;
    let start = if base.is_null() { base } else { base.wrapping_byte_add(offset) };
    // SAFETY: the caller's promise. This looks again, since even a registered one may have been freed.
    let found = unsafe { Memory::at(start.cast(), size, purpose) }?;
    Ok(part.filter(|part| part.is_on_gpu() == found.is_on_gpu()).unwrap_or(found))
}
