//! Open files, and the buffers that they are read into.

use std::ffi::{OsStr, c_char, c_int, c_void};

use libc::{mode_t, ssize_t};
use sluicefs_client::OpenOptions;
use sluicefs_client::library::foreign::{self, Table, Transfer, file_offset};
use sluicefs_client::library::{Connection, Direction, Handle};

use crate::boundary::{count, place, status};
use crate::filesystem::{at_path, sluicefs_attributes, sluicefs_fs};

pub(crate) static FILES: Table<Handle> = Table::new();

/// An open file. It has no position.
pub struct sluicefs_file;

/// As open(2), with O_RDONLY, O_WRONLY or O_RDWR, and O_CREAT, O_EXCL and O_TRUNC. O_CLOEXEC,
/// O_DIRECT and O_NOATIME always hold, and any other flag gives EINVAL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_open(
    fs: *mut sluicefs_fs,
    path: *const c_char,
    flags: c_int,
    mode: mode_t,
    file: *mut *mut sluicefs_file,
) -> c_int {
    let open = |fs: &Connection, path: &OsStr| {
        // SAFETY: the caller's promise.
        let file = unsafe { place(file) }?;
        let create = (flags & libc::O_CREAT != 0).then_some(mode);
        file.write(FILES.add(fs.open_with(path, OpenOptions::from_flags(flags)?, create)?));
        Ok(())
    };
    // SAFETY: the caller's promise.
    unsafe { at_path(fs, path, open) }
}

/// Syncs a file that is open for writing, and closes the handle whatever the result.
#[unsafe(no_mangle)]
pub extern "C" fn sluicefs_close(file: *mut sluicefs_file) -> c_int {
    status(|| FILES.remove(file)?.close())
}

/// Returns once the writes so far are durable, and visible to every client.
#[unsafe(no_mangle)]
pub extern "C" fn sluicefs_sync(file: *mut sluicefs_file) -> c_int {
    status(|| FILES.get(file)?.sync())
}

/// As fstat(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_fstat(
    file: *mut sluicefs_file,
    attributes: *mut sluicefs_attributes,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| Ok(_ = unsafe { place(attributes) }?.write(FILES.get(file)?.stat()?.into())))
}

/// As ftruncate(2).
#[unsafe(no_mangle)]
pub extern "C" fn sluicefs_truncate(file: *mut sluicefs_file, size: i64) -> c_int {
    status(|| FILES.get(file)?.set_len(file_offset(size)?))
}

/// Registers writable host or GPU memory with the RDMA devices once, not for each read. Calls that
/// name `base` are then held to `length`. Registering is optional. Deregister before freeing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_buffer_register(base: *mut c_void, length: usize) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe { foreign::register(base, length) })
}

/// Ends a registration, once the requests that are using it have ended.
#[unsafe(no_mangle)]
pub extern "C" fn sluicefs_buffer_deregister(base: *mut c_void) -> c_int {
    status(|| foreign::deregister(base))
}

/// Reads into host or GPU memory at `base + buffer_offset`, with any alignment. Returns the count,
/// which is short only at the end of the file. It waits for no CUDA stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_read(
    file: *mut sluicefs_file,
    base: *mut c_void,
    size: usize,
    offset: i64,
    buffer_offset: i64,
) -> ssize_t {
    let transfer = Transfer { base, size, offset, buffer_offset };
    // SAFETY: the caller's promise.
    count(|| unsafe { transfer.run(&*FILES.get(file)?, Direction::Read) })
}

/// Writes all `size` bytes from host or GPU memory. sluicefs_sync() or sluicefs_close() says
/// whether they were saved.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_write(
    file: *mut sluicefs_file,
    base: *const c_void,
    size: usize,
    offset: i64,
    buffer_offset: i64,
) -> ssize_t {
    let transfer = Transfer { base: base.cast_mut(), size, offset, buffer_offset };
    // SAFETY: the caller's promise, and a write only reads the buffer.
    count(|| unsafe { transfer.run(&*FILES.get(file)?, Direction::Write) })
}
