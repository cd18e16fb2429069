//! The FUSE mount. It turns the kernel's requests into client calls and holds no file-system logic.
//!
//! A request is read by one of several threads and handed to `operations`. If the client can answer
//! from memory, that thread replies; if not, `dispatch` moves the call to the client's I/O thread,
//! so no FUSE thread ever waits for the network.
//!
//! The kernel may cache a name or attributes only as `loans` under the client's leases, which makes
//! mounts coherent with each other. It keeps a file's pages from one open to the next only if the
//! file is unchanged (`page_cache`), and drops them when the client learns of another's write
//! (`invalidation`). Node ids are inode numbers and directory offsets are the cluster's cursors, so
//! neither depends on this process.

mod attributes;
mod caller;
mod dispatch;
mod handles;
mod invalidation;
mod loans;
mod operations;
mod page_cache;

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use fuser::{Config, MountOption, Session, SessionACL};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use sluicefs_client::{Filesystem, MountIdentity};

use self::loans::Loans;
use self::operations::Operations;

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
}

/// A filesystem that is mounted and waits to be [served](Self::serve).
pub struct Mount(Session<Operations>);

/// Whether this process could mount anything.
pub fn check_available() -> Result<(), Error> {
    std::fs::File::options().read(true).write(true).open(DEVICE).map_err(Error::NoDevice)?;
    let runs = |helper: &&str| Command::new(helper).arg("-V").output().is_ok();
    if is_root() || HELPERS.iter().any(runs) { Ok(()) } else { Err(Error::NoHelper) }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

impl Mount {
    /// Mounts `filesystem`. Root's mount serves every user, and anyone else's
    /// serves that user alone.
    pub fn new(
        filesystem: Filesystem,
        identity: &MountIdentity,
        path: &Path,
    ) -> Result<Self, Error> {
        check_available()?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut config = Config::default();
        config.acl = if is_root() { SessionACL::All } else { SessionACL::Owner };
        config.n_threads = Some(cores.clamp(2, 16));
        config.mount_options = vec![
            MountOption::FSName(identity.filesystem.clone()),
            MountOption::Subtype(SUBTYPE.into()),
            MountOption::DefaultPermissions,
            MountOption::NoAtime,
            MountOption::NoDev,
            MountOption::NoSuid,
        ];
        config.mount_options.extend(filesystem.manner().read_only.then_some(MountOption::RO));
        if is_root() {
            // fuser passes the subtype on only when it mounts through the helper.
            config.mount_options.push(MountOption::CUSTOM(format!("subtype={SUBTYPE}")));
        }
        let refused = |error: io::Error| Error::Refused {
            path: path.into(),
            cause: error.to_string().split_whitespace().collect::<Vec<_>>().join(" "),
        };
        // Once it is mounted, a path through it, such as `mnt/.`, would wait for us.
        let path = &path.canonicalize().map_err(refused)?;
        let (invalidator, orders) = invalidation::channel();
        let (loans, recalls) = Loans::new(&filesystem);
        let operations = Operations::new(filesystem, identity.encode(), invalidator, loans);
        let session = Session::new(operations, path, &config).map_err(refused)?;
        if let Err(error) = page_cache::raise_read_ahead(path) {
            tracing::debug!("the kernel keeps its own read-ahead: {error}");
        }
        orders.carry_out(session.notifier()).map_err(refused)?;
        recalls.carry_out(&session.notifier()).map_err(refused)?;
        Ok(Self(session))
    }

    /// Serves requests until the mount is gone.
    pub fn serve(self) -> io::Result<()> {
        self.0.run()
    }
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
