//! The FUSE mount. It turns the kernel's requests into client calls and holds no file-system logic.
//!
//! A request is read by a FUSE thread and handed to `operations`. If the client can answer
//! from memory, that thread replies; if not, `dispatch` moves the call to the client's I/O thread,
//! so no FUSE thread ever waits for the network.
//!
//! The kernel may cache a name or attributes only as `loans` under the client's leases, which makes
//! mounts coherent with each other. It keeps a file's pages from one open to the next only if the
//! file is unchanged (`page_cache`), and drops them when the client learns of another's write
//! (`invalidation`). Large reads go past them (`streaming`). Node ids are inode numbers and directory offsets are the cluster's cursors, so
//! neither depends on this process.
//!
//! One process holds the `connection`, and another is its `server`. When that dies or is upgraded,
//! the next finds what is open in the `ledger`, and has the kernel send its unanswered requests again.

mod attributes;
mod caller;
mod connection;
mod dispatch;
mod handles;
mod inheritance;
mod invalidation;
mod ledger;
mod loans;
mod operations;
mod page_cache;
mod server;
mod shared_words;
mod streaming;

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use sluicefs_client::MountIdentity;

pub use self::connection::Connection;
pub use self::server::{Server, Serving, Successor, Tenure};

const DEVICE: &str = "/dev/fuse";
const HELPERS: [&str; 2] = ["fusermount3", "fusermount"];
const SUBTYPE: &str = MountIdentity::SUBTYPE;

/// Why there is no mount.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// This process can't use FUSE at all.
    #[error("can't use {DEVICE}: {0}; in a container pass `--device /dev/fuse`")]
    NoDevice(io::Error),
    /// An ordinary user needs a helper to mount.
    #[error("mounting without root needs fusermount3; install the fuse3 package")]
    NoHelper,
    /// The kernel or the helper said no.
    #[error("can't mount on {}: {cause}", path.display())]
    Refused {
        /// The mount point.
        path: PathBuf,
        /// Their reason.
        cause: String,
    },
    /// A server can't reach the filesystem.
    #[error(transparent)]
    Client(#[from] sluicefs_client::Error),
    /// The system refused a server something.
    #[error("can't serve the mount: {0}")]
    System(#[from] io::Error),
}

/// Whether this process could mount anything.
pub fn check_available() -> Result<(), Error> {
    std::fs::File::options().read(true).write(true).open(DEVICE).map_err(Error::NoDevice)?;
    let runs = |helper: &&str| Command::new(helper).arg("-V").output().is_ok();
    if is_root() || HELPERS.iter().any(runs) { Ok(()) } else { Err(Error::NoHelper) }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Whether `path` is a FUSE mount whose daemon has died.
pub fn is_dead(path: &Path) -> bool {
    rustix::fs::stat(path).err() == Some(Errno::NOTCONN)
}

/// Whether the folder `path` is the root of a FUSE mount.
pub fn is_mounted(path: &Path) -> bool {
    let device = |path: &Path| rustix::fs::stat(path).map(|stat| stat.st_dev);
    device(path) != device(&path.join(".."))
        && rustix::fs::statfs(path).is_ok_and(|statfs| statfs.f_type == libc::FUSE_SUPER_MAGIC)
}

/// Takes a mount out of the tree at once, even if it is in use or its daemon has died.
pub fn detach(path: &Path) -> io::Result<()> {
    match rustix::mount::unmount(path, UnmountFlags::DETACH) {
        Err(Errno::PERM) => {}
        result => return Ok(result?),
    }
    let run = |helper| Command::new(helper).args(["-u", "-z", "--"]).arg(path).output().ok();
    match HELPERS.into_iter().find_map(run) {
        Some(output) if output.status.success() => Ok(()),
        Some(output) => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim())),
        None => Err(Errno::PERM.into()),
    }
}
