//! Connections, and calls by path.

use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;

use libc::mode_t;
use sluicefs_client::config::ClientConfig;
use sluicefs_client::library::Connection;
use sluicefs_client::library::foreign::Table;
use sluicefs_client::{Inode, Result};

use crate::boundary::{null, place, status, text};

pub(crate) static CONNECTIONS: Table<Connection> = Table::new();

/// A connection to a filesystem.
pub struct sluicefs_fs;

/// What a path or an open file is.
#[repr(C)]
pub struct sluicefs_attributes {
    /// As `st_ino` on a mount.
    pub inode: u64,
    /// In bytes.
    pub size: u64,
    /// Since the Unix epoch.
    pub mtime_ns: i64,
    /// As `st_mode`.
    pub mode: u32,
    /// Its names.
    pub links: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
}

impl From<Inode> for sluicefs_attributes {
    fn from(Inode { id, size, mtime_ns, mode, links, uid, gid, .. }: Inode) -> Self {
        Self { inode: id, size, mtime_ns, mode, links, uid, gid }
    }
}

/// Connects to the filesystem of that name. `config` is the path of a client.toml, or NULL for the
/// one in SLUICEFS_CONFIG. It gives ETIMEDOUT within 8 s if the cluster does not answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_connect(
    name: *const c_char,
    config: *const c_char,
    fs: *mut *mut sluicefs_fs,
) -> c_int {
    status(|| {
        // SAFETY: the caller's promise.
        let (name, config, fs) =
            unsafe { (text(name)?.to_string_lossy(), text(config), place(fs)?) };
        let connection = match config {
            Ok(path) => Connection::with_config(&name, ClientConfig::load(path.as_ref())?),
            Err(_) => Connection::connect(&name),
        };
        fs.write(CONNECTIONS.add(connection?));
        Ok(())
    })
}

/// Closes the handle. The connection ends once its files have been closed too.
#[unsafe(no_mangle)]
pub extern "C" fn sluicefs_disconnect(fs: *mut sluicefs_fs) -> c_int {
    status(|| CONNECTIONS.remove(fs).map(drop))
}

/// # Safety
/// `path` is null or a string.
pub(crate) unsafe fn at_path(
    fs: *mut sluicefs_fs,
    path: *const c_char,
    call: impl FnOnce(&Connection, &OsStr) -> Result<()>,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| call(&*CONNECTIONS.get(fs)?, unsafe { text(path) }?))
}

/// As stat(2). Paths start at the filesystem's root, or lead into a mount of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_stat(
    fs: *mut sluicefs_fs,
    path: *const c_char,
    attributes: *mut sluicefs_attributes,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        at_path(fs, path, |fs, path| Ok(_ = place(attributes)?.write(fs.stat(path, true)?.into())))
    }
}

/// Calls `visit` for each name in a directory, until that returns anything but 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_list(
    fs: *mut sluicefs_fs,
    path: *const c_char,
    visit: Option<
        unsafe extern "C" fn(
            cookie: *mut c_void,
            name: *const c_char,
            attributes: *const sluicefs_attributes,
        ) -> c_int,
    >,
    cookie: *mut c_void,
) -> c_int {
    let list = |fs: &Connection, path: &OsStr| {
        let visit = visit.ok_or_else(null)?;
        for (name, inode) in fs.list(path)? {
            let (name, attributes) =
                (CString::new(name.into_vec()).unwrap_or_default(), inode.into());
            // SAFETY: the caller's promise.
            if unsafe { visit(cookie, name.as_ptr(), &raw const attributes) } != 0 {
                break;
            }
        }
        Ok(())
    };
    // SAFETY: the caller's promise.
    unsafe { at_path(fs, path, list) }
}

/// As mkdir(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_mkdir(
    fs: *mut sluicefs_fs,
    path: *const c_char,
    mode: mode_t,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { at_path(fs, path, |fs, path| fs.make_directory(path, mode)) }
}

/// As rmdir(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_rmdir(fs: *mut sluicefs_fs, path: *const c_char) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { at_path(fs, path, |fs, path| fs.remove_directory(path)) }
}

/// As unlink(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_unlink(fs: *mut sluicefs_fs, path: *const c_char) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { at_path(fs, path, |fs, path| fs.remove_file(path)) }
}

/// As rename(2). It first commits what this connection has written there, and fails if any was lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sluicefs_rename(
    fs: *mut sluicefs_fs,
    from: *const c_char,
    to: *const c_char,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { at_path(fs, from, |fs, from| fs.rename(from, text(to)?)) }
}
