//! The kernel's end of a mount, which outlives the servers that answer it.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::mpsc;

use fuser::{Config, InitFlags, KernelConfig, MountOption, Request, Session, SessionACL};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::ledger::{Ledger, Terms, split};
use crate::{Error, SUBTYPE, check_available, is_root, page_cache};

const MAX_WRITE_BYTES: u32 = 1 << 20;
const MAX_BACKGROUND_REQUESTS: u16 = 256;
const MAJOR_VERSION: u32 = 7;
/// The first protocol version with `NOTIFY_RESEND`: Linux 6.9's.
const RESENDING_VERSION: u32 = 40;
const INIT: u32 = 26;
const NOTIFY_RESEND: u32 = 7;

/// A filesystem that is mounted. Its calls wait while no [`Server`](crate::Server) answers them.
pub struct Connection {
    /// Dropping it would unmount whatever is on the path by then.
    session: ManuallyDrop<Session<Greeter>>,
    ledger: OwnedFd,
    can_resend: bool,
}

/// Answers INIT, and says what the kernel offered.
struct Greeter(mpsc::Sender<(InitFlags, u32)>);

impl fuser::Filesystem for Greeter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        _ = self.0.send((config.capabilities(), config.kernel_abi().1));
        negotiate(config)
    }
}

pub fn negotiate(config: &mut KernelConfig) -> io::Result<()> {
    // Never WRITEBACK_CACHE: it writes whole pages, and so would undo other mounts' writes.
    let wanted = InitFlags::FUSE_PARALLEL_DIROPS
        | InitFlags::FUSE_ATOMIC_O_TRUNC
        | InitFlags::FUSE_CACHE_SYMLINKS
        | InitFlags::FUSE_ASYNC_DIO
        | InitFlags::FUSE_DO_READDIRPLUS
        | InitFlags::FUSE_POSIX_ACL
        | InitFlags::FUSE_DONT_MASK
        | InitFlags::FUSE_POSIX_LOCKS
        | InitFlags::FUSE_FLOCK_LOCKS
        | InitFlags::FUSE_HANDLE_KILLPRIV_V2
        | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
    let refused = |what| io::Error::other(format!("the kernel's FUSE refused our {what}"));
    config.add_capabilities(wanted & config.capabilities()).map_err(|_| refused("features"))?;
    config.set_max_write(MAX_WRITE_BYTES).map_err(|_| refused("request size"))?;
    config.set_max_background(MAX_BACKGROUND_REQUESTS).map_err(|_| refused("queue depth"))?;
    Ok(())
}

/// Root's mount serves every user, and anyone else's serves that user alone.
fn config() -> Config {
    let mut config = Config::default();
    config.acl = if is_root() { SessionACL::All } else { SessionACL::Owner };
    // Each request wakes an idle thread if there is one, which costs more than most answers. But
    // one thread alone leaves its callers' cores idle whenever it waits for its own.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    config.n_threads = Some((cores / 2).clamp(2, 16));
    config
}

impl Connection {
    /// Mounts the filesystem of that name. `lineage` is a random number, for its servers' sessions.
    pub fn new(name: &str, path: &Path, read_only: bool, lineage: u64) -> Result<Self, Error> {
        check_available()?;
        let mut config = config();
        config.mount_options = vec![
            MountOption::FSName(name.into()),
            MountOption::Subtype(SUBTYPE.into()),
            MountOption::DefaultPermissions,
            MountOption::NoAtime,
            MountOption::NoDev,
            MountOption::NoSuid,
        ];
        config.mount_options.extend(read_only.then_some(MountOption::RO));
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
        let (offer, offered) = mpsc::channel();
        let session = Session::new(Greeter(offer), path, &config).map_err(refused)?;
        let (capabilities, minor_version) =
            offered.try_recv().expect("a new session has had its INIT");
        let ledger =
            Ledger::create(Terms { lineage, capabilities: capabilities.bits(), minor_version })
                .map_err(refused)?;
        if let Err(error) = page_cache::raise_read_ahead(path) {
            tracing::debug!("the kernel keeps its own read-ahead: {error}");
        }
        Ok(Self {
            session: ManuallyDrop::new(session),
            ledger,
            can_resend: minor_version >= RESENDING_VERSION,
        })
    }

    /// What each [`Successor`](crate::Successor) must be given.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.session.as_fd(), self.ledger.as_fd()]
    }

    /// Whether this kernel lets one server take over from another.
    pub fn can_change_servers(&self) -> bool {
        self.can_resend
    }

    /// Queues again the requests that a dead server had taken. Until then their callers can't be killed.
    pub fn resend(&self) -> io::Result<()> {
        resend(self.session.as_fd())
    }

    /// Whether it has been unmounted, and nothing uses it any more.
    pub fn has_ended(&self) -> bool {
        let mut watched = [PollFd::from_borrowed_fd(self.session.as_fd(), PollFlags::empty())];
        rustix::event::poll(&mut watched, Some(&Timespec::default())).is_ok()
            && watched[0].revents().contains(PollFlags::ERR)
    }
}

pub fn resend(device: BorrowedFd) -> io::Result<()> {
    // A bare header: its length, the code, and a request id of zero.
    rustix::io::write(device, [16, NOTIFY_RESEND, 0, 0].map(u32::to_ne_bytes).as_flattened())?;
    Ok(())
}

/// A session on a device that has had its INIT. fuser wants to answer one, so it is given the like
/// over a socket, whose descriptor then becomes the device's.
pub fn resume<F: fuser::Filesystem>(
    operations: F,
    device: &OwnedFd,
    terms: Terms,
) -> io::Result<Session<F>> {
    let (kernel, socket) = UnixDatagram::pair()?;
    let [flags, more_flags] = split(terms.capabilities | InitFlags::FUSE_INIT_EXT.bits());
    // A header of ten words, and then the versions, the read-ahead and the flags.
    let mut init = [0; 26];
    init[..3].copy_from_slice(&[26 * 4, INIT, 2]);
    init[10..15].copy_from_slice(&[
        MAJOR_VERSION,
        terms.minor_version,
        MAX_WRITE_BYTES,
        flags,
        more_flags,
    ]);
    kernel.send(init.map(u32::to_ne_bytes).as_flattened())?;
    let session = Session::from_fd(operations, socket.into(), config().acl, config())?;
    // SAFETY: both descriptors are open. The session owns the second, has no thread yet, and goes
    // on owning what takes its place.
    if unsafe { libc::dup3(device.as_raw_fd(), session.as_fd().as_raw_fd(), libc::O_CLOEXEC) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(session)
}
