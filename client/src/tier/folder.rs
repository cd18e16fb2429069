//! A folder of the tier, and who may use it.
//!
//! Whoever can read it can read what it holds, and whoever can write it can change what others read.
//! So it is its owner's alone, unless the folder above it gives its group every right.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, Stat};
use rustix::io::Errno;

const OWNER: u32 = 0o700;
const GROUP: u32 = 0o070;
const SETGID: u32 = 0o2000;
const WORLD: u32 = 0o007;
const LOOKING: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub struct Folder {
    fd: OwnedFd,
    /// Of what is made in it.
    mode: u32,
}

/// How full a drive is, for one who is not root.
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

pub fn taken_bytes(stat: &Stat) -> u64 {
    u64::try_from(stat.st_blocks).unwrap_or(0) * 512
}

/// `None` for what does not exist.
pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

impl Folder {
    /// The folder that was named for the tier. Only its last part is made, since a drive that is not
    /// mounted must not have the disk beneath its mount point filled in its place.
    pub fn top(path: &Path, makes: bool) -> io::Result<Self> {
        if makes {
            _ = rustix::fs::mkdir(path, Mode::from_raw_mode(OWNER));
        }
        let fd = rustix::fs::openat(CWD, path, LOOKING, Mode::empty())?;
        let mode = rustix::fs::fstat(&fd)?.st_mode;
        let is_shared = mode & GROUP == GROUP && mode & 0o002 == 0;
        Ok(Self { fd, mode: if is_shared { SETGID | OWNER | GROUP } else { OWNER } })
    }

    /// For what only this process's user may have.
    pub fn private(self) -> Self {
        Self { mode: OWNER, ..self }
    }

    /// A folder in it that nobody untrusted can have made, or can enter.
    pub fn enter(&self, name: &str, makes: bool) -> io::Result<Self> {
        let made = if makes { self.make(name) } else { Ok(()) };
        let fd = rustix::fs::openat(&self.fd, name, LOOKING | OFlags::NOFOLLOW, Mode::empty());
        let fd = fd.map_err(|error| made.err().unwrap_or(error.into()))?;
        let (found, above) = (rustix::fs::fstat(&fd)?, rustix::fs::fstat(&self.fd)?);
        let trusted = [0, above.st_uid, rustix::process::geteuid().as_raw()];
        if found.st_mode & WORLD != 0 || self.mode & GROUP == 0 && !trusted.contains(&found.st_uid)
        {
            let why = format!("other users own its folder {name} or can enter it; remove that");
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        }
        Ok(Self { fd, mode: self.mode })
    }

    /// It may exist.
    pub fn make(&self, name: &str) -> io::Result<()> {
        match rustix::fs::mkdirat(&self.fd, name, Mode::from_raw_mode(OWNER)) {
            Ok(()) if self.mode & GROUP != 0 => {
                let made =
                    rustix::fs::openat(&self.fd, name, LOOKING | OFlags::NOFOLLOW, Mode::empty())?;
                let group = rustix::fs::Gid::from_raw(rustix::fs::fstat(&self.fd)?.st_gid);
                rustix::fs::fchown(&made, None, Some(group))?;
                Ok(rustix::fs::fchmod(&made, Mode::from_raw_mode(self.mode))?)
            }
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// A pipe in a file's place can't make it wait.
    pub fn open(&self, name: &str, access: OFlags) -> io::Result<File> {
        let flags = access | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        Ok(rustix::fs::openat(&self.fd, name, flags, Mode::from_raw_mode(0o600))?.into())
    }

    /// Opens a file for writing, and says whether it had to be made.
    pub fn open_or_make(&self, name: &str) -> io::Result<(File, bool)> {
        if let Some(file) = unless_missing(self.open(name, OFlags::RDWR))? {
            return Ok((file, false));
        }
        match self.open(name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL) {
            Ok(file) => {
                rustix::fs::fchmod(&file, Mode::from_raw_mode(self.mode & 0o660))?;
                Ok((file, true))
            }
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Ok((self.open(name, OFlags::RDWR)?, false))
            }
            Err(error) => Err(error),
        }
    }

    /// The names in it, or in a folder beneath it. One that is missing has none.
    pub fn list(&self, name: &str) -> io::Result<Vec<String>> {
        let Some(fd) = unless_missing(self.open(name, LOOKING))? else { return Ok(Vec::new()) };
        let names = rustix::fs::Dir::new(fd)?.map(|entry| Ok(CString::from(entry?.file_name())));
        let names = names.collect::<io::Result<Vec<_>>>()?.into_iter();
        Ok(names
            .filter_map(|name| name.into_string().ok())
            .filter(|name| !name.starts_with('.'))
            .collect())
    }

    pub fn stat(&self, name: &str) -> io::Result<Option<Stat>> {
        unless_missing(
            rustix::fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW).map_err(Into::into),
        )
    }

    /// Returns whether it was there.
    pub fn remove(&self, name: &str) -> io::Result<bool> {
        let removed = rustix::fs::unlinkat(&self.fd, name, AtFlags::empty());
        Ok(unless_missing(removed.map_err(Into::into))?.is_some())
    }

    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.fd, from, &self.fd, to)?)
    }

    pub fn sync(&self) -> io::Result<()> {
        Ok(rustix::fs::fsync(&self.fd)?)
    }

    pub fn space(&self) -> io::Result<Space> {
        let drive = rustix::fs::fstatvfs(&self.fd)?;
        let bytes = |blocks: u64| blocks.saturating_mul(drive.f_frsize);
        Ok(Space { total_bytes: bytes(drive.f_blocks), free_bytes: bytes(drive.f_bavail) })
    }
}

impl Space {
    /// What copies leave free, for whatever else uses the drive.
    pub fn reserve_bytes(&self) -> u64 {
        (self.total_bytes / 20).min(16 << 30)
    }
}

/// Has reads and writes pass the page cache by, where the file system can.
pub fn go_direct(file: &File, is_direct: bool) {
    _ = rustix::fs::fcntl_setfl(file, if is_direct { OFlags::DIRECT } else { OFlags::empty() });
}
