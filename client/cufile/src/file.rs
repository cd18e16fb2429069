//! Files: ours are opened again through the client, and the rest are NVIDIA's.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{Advice, OFlags};
use sluicefs_client::config::ClientConfig;
use sluicefs_client::library::foreign::{self, Table, Transfer, invalid, is_handle, without_panic};
use sluicefs_client::library::{Connection, Counters, Direction, Handle};
use sluicefs_client::{Error, InodeId, MountIdentity, OpenOptions, Result};

use crate::abi::{Descriptor, HANDLE_IS_FD, Opaque, Status};
use crate::nvidia::{notice, notice_absence, nvidia};

const REPORT_VARIABLE: &str = "SLUICEFS_CUFILE_REPORT";

pub static FILES: Table<File> = Table::new();
static CONNECTIONS: Table<(MountIdentity, Connection)> = Table::new();

/// The mount and this library are two clients, so this keeps the program's descriptor and its
/// handle in step.
pub struct File {
    pub handle: Handle,
    /// The program's own: closing a duplicate would drop its locks.
    fd: RawFd,
    is_writable: bool,
}

impl File {
    fn open(identity: &MountIdentity, fd: BorrowedFd<'_>) -> Result<Self> {
        let failed = |cause: rustix::io::Errno| Error::local(libc::EIO, cause);
        rustix::fs::fsync(fd).map_err(failed)?;
        let access = rustix::fs::fcntl_getfl(fd).map_err(failed)? & OFlags::ACCMODE;
        let options = OpenOptions::from_flags(access.bits().cast_signed())?;
        let inode = InodeId(rustix::fs::fstat(fd).map_err(failed)?.st_ino);
        let handle = connect(identity)?.open_inode(inode, options)?;
        Ok(Self { handle, fd: fd.as_raw_fd(), is_writable: options.write })
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: cuFile has the program keep it open. If it has not, our calls on it harm nothing.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    /// Puts what the program has written through the descriptor before the next transfer.
    pub fn catch_up(&self) -> Result<()> {
        if self.is_writable {
            rustix::fs::fsync(self.fd())
                .map_err(|cause| Error::local(cause.raw_os_error(), cause))?;
            self.handle.stat()?;
        }
        Ok(())
    }

    /// Has the mount show the descriptor a write that the handle has synced.
    pub fn publish(&self) {
        let _ = rustix::fs::fstat(self.fd());
        let _ = rustix::fs::fadvise(self.fd(), 0, None, Advice::DontNeed);
    }

    /// A write is synced, since the program's `fsync` and `close` reach only the mount.
    ///
    /// # Safety
    /// The buffer is as cuFile requires.
    unsafe fn transfer(handle: Opaque, transfer: Transfer, direction: Direction) -> isize {
        let result = without_panic(|| {
            let file = FILES.get(handle)?;
            file.catch_up()?;
            // SAFETY: the caller's promise.
            let count = unsafe { transfer.run(&file.handle, direction) }?;
            if direction != Direction::Read {
                file.publish();
            }
            Ok(count.cast_signed())
        });
        result.unwrap_or_else(|error| {
            notice(&error);
            // SAFETY: it is this thread's own.
            unsafe { *libc::__errno_location() = error.library_errno() };
            Status::of_misuse(&error).map_or(-1, |status| -(status.code as isize))
        })
    }
}

fn connect(identity: &MountIdentity) -> Result<Connection> {
    static WATCHES_EXIT: AtomicBool = AtomicBool::new(false);
    if let Some(known) = CONNECTIONS.all().iter().find(|known| known.0 == *identity) {
        return Ok(known.1.clone());
    }
    let config = ClientConfig::load(&identity.find_config()?)?;
    let connection = Connection::with_config(&identity.filesystem, config)?;
    CONNECTIONS.add::<()>((identity.clone(), connection.clone()));
    if !WATCHES_EXIT.swap(true, Ordering::Relaxed) {
        // SAFETY: this library is never unloaded.
        unsafe { libc::atexit(at_exit) };
    }
    Ok(connection)
}

extern "C" fn at_exit() {
    let _ = without_panic(|| {
        if std::env::var_os(REPORT_VARIABLE).is_some() {
            let counts =
                Counters::read().named().into_iter().map(|(name, it)| format!("{name}={it}"));
            notice(counts.collect::<Vec<_>>().join(" "));
        }
        CONNECTIONS.all().iter().for_each(|known| known.1.disconnect());
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuFileHandleRegister(
    handle: *mut Opaque,
    descriptor: *mut Descriptor,
) -> Status {
    // SAFETY: the pointers are null or valid, and a descriptor of that kind holds an open file's.
    Status::of(|| unsafe {
        let described = descriptor.as_ref().filter(|_| !handle.is_null());
        let described = described.ok_or_else(|| invalid("a null pointer"))?;
        let raw = Some(described.handle.fd).filter(|&fd| described.kind == HANDLE_IS_FD && fd >= 0);
        if let Some(fd) = raw.map(|raw| BorrowedFd::borrow_raw(raw))
            && let Some(identity) = MountIdentity::of(fd)
        {
            let file = File::open(&identity, fd).inspect_err(|error| notice(error))?;
            handle.write(FILES.add(file));
            return Ok(Status::SUCCESS);
        }
        let theirs = nvidia!(cuFileHandleRegister(handle => *mut Opaque, descriptor => *mut Descriptor) -> Status);
        Ok(theirs.unwrap_or_else(|| {
            notice_absence();
            Status::DRIVER_NOT_INITIALIZED
        }))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuFileHandleDeregister(handle: Opaque) {
    if is_handle(handle) {
        drop(without_panic(|| FILES.remove(handle)?.handle.close()));
    } else {
        // SAFETY: the types are the header's.
        unsafe { nvidia!(cuFileHandleDeregister(handle => Opaque) -> ()) };
    }
}

macro_rules! transfers {
    ($($name:ident, $on_stream:ident: $direction:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(handle: Opaque, base: *mut c_void, size: usize, offset: i64, buffer_offset: i64) -> isize {
            // SAFETY: the types are the header's, and the arguments the caller's.
            unsafe {
                if is_handle(handle) {
                    return File::transfer(handle, Transfer { base, size, offset, buffer_offset }, $direction);
                }
                nvidia!($name(handle => Opaque, base => Opaque, size => usize, offset => i64, buffer_offset => i64) -> isize)
                    .unwrap_or(-(Status::HANDLE_NOT_REGISTERED.code as isize))
            }
        }

        /// For our files it waits for the stream, and then transfers before it returns.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $on_stream(
            handle: Opaque, base: *mut c_void, size: *mut usize, offset: *mut i64,
            buffer_offset: *mut i64, count: *mut isize, stream: Opaque,
        ) -> Status {
            // SAFETY: the types are the header's, and the pointers are null or valid.
            Status::of(|| unsafe {
                if !is_handle(handle) {
                    let theirs = nvidia!($on_stream(
                        handle => Opaque, base => Opaque, size => *mut usize, offset => *mut i64,
                        buffer_offset => *mut i64, count => *mut isize, stream => Opaque
                    ) -> Status);
                    return theirs.ok_or(Error::Closed);
                }
                if size.is_null() || offset.is_null() || buffer_offset.is_null() || count.is_null() {
                    return Err(invalid("a null pointer"));
                }
                foreign::wait_for_stream(stream)?;
                count.write($name(handle, base, *size, *offset, *buffer_offset));
                Ok(Status::SUCCESS)
            })
        }
    )*};
}

transfers! {
    cuFileRead, cuFileReadAsync: Direction::Read;
    cuFileWrite, cuFileWriteAsync: Direction::WriteAndSync;
}
