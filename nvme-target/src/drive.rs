//! A device with its store: found by path, locked, checked, and formatted or recovered.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use sluicefs_proto::id::DeviceId;

use crate::contents::Contents;
use crate::device::{BLOCK_BYTES, Device, FileDevice, FileIo, MemoryDevice};
use crate::store::{Lane, Store};
use crate::{DeviceUsage, Error, Recovery};

/// The smallest device that can be formatted.
pub const MIN_DEVICE_BYTES: u64 = 16 << 20;

/// The kernel keeps a killed process's lock until its last I/O has ended.
const LOCK_WAIT: Duration = Duration::from_secs(3);
const LOCK_RETRY: Duration = Duration::from_millis(10);

/// How to format a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FormatOptions {
    /// The cluster that the store will belong to.
    pub cluster: u128,
    /// If the path is missing, or is an empty file, make it a sparse file of this size.
    pub create_bytes: Option<u64>,
    /// Erase whatever the device holds.
    pub force: bool,
}

/// An opened, recovered and exclusively locked device with its store, ready to give to a target.
pub struct Drive {
    store: Store,
    device: Box<dyn Device>,
    recovery: Recovery,
}

impl Drive {
    /// Makes an empty store at `path`. A device that is too small, in use, or holds anything (unless
    /// `options.force`) is refused untouched.
    pub fn format(path: &Path, options: &FormatOptions) -> Result<Self, Error> {
        let name = path.display().to_string();
        let failed = Error::io(&name, "format");
        if let Some(size_bytes) = options.create_bytes
            && !path.try_exists().map_err(&failed)?
        {
            check_size(&name, size_bytes)?;
            let mut create = OpenOptions::new();
            create.write(true).create(true).truncate(false).mode(0o600);
            create.open(path).map_err(Error::io(&name, "create"))?;
        }
        let (file, mut size_bytes) = lock(path, &name)?;
        if !options.force
            && let Some(contents) = Contents::of(&file, size_bytes).map_err(&failed)?.name()
        {
            return Err(Error::Occupied { device: name.clone(), contents });
        }
        if let (0, Some(create_bytes)) = (size_bytes, options.create_bytes) {
            check_size(&name, create_bytes)?;
            size_bytes = create_bytes;
            file.set_len(size_bytes).and_then(|()| sync_name(path, &file)).map_err(&failed)?;
        }
        check_size(&name, size_bytes)?;
        let device =
            FileDevice::new(name.clone(), file, size_bytes, FileIo::Uring).map_err(&failed)?;
        let store = Store::format(&device, random_id()?, options.cluster, options.force)?;
        Ok(Self { store, device: Box::new(device), recovery: Recovery::default() })
    }

    /// Recovers the store at `path`, which must belong to `cluster`. Anything else is refused
    /// untouched: with [`Error::Missing`] or [`Error::Blank`] if there is nothing to lose.
    pub fn open(path: &Path, cluster: u128) -> Result<Self, Error> {
        Self::open_with(path, cluster, FileIo::Uring)
    }

    /// As [`open`](Self::open), but chooses how the device is driven.
    pub fn open_with(path: &Path, cluster: u128, io: FileIo) -> Result<Self, Error> {
        let device = path.display().to_string();
        let (file, size_bytes) = lock(path, &device)?;
        // A store can outlive a bad sector, and the store itself reports one that it can't.
        let contents = Contents::of(&file, size_bytes).unwrap_or(Contents::Store);
        match contents {
            Contents::Blank => return Err(Error::Blank { device }),
            Contents::Foreign(contents) => return Err(Error::Occupied { device, contents }),
            Contents::Store | Contents::Unknown => {}
        }
        let opened = FileDevice::new(device.clone(), file, size_bytes, io);
        match (
            Self::open_device(opened.map_err(Error::io(&device, "open"))?, cluster),
            contents.name(),
        ) {
            (Err(_), Some(name))
                if contents == Contents::Unknown && size_bytes < MIN_DEVICE_BYTES =>
            {
                Err(Error::Occupied { device, contents: name })
            }
            (Err(Error::NoSuperblock { .. }), Some(name)) if contents == Contents::Unknown => {
                Err(Error::Occupied { device, contents: name })
            }
            (result, _) => result,
        }
    }

    /// An empty store in `size_bytes` of RAM.
    pub fn memory(size_bytes: usize) -> Result<Self, Error> {
        Self::format_device(MemoryDevice::new(size_bytes), random_id()?, 0)
    }

    /// Makes an empty store on any device, whatever it holds. `id` must differ from that of every
    /// store that the device has held.
    pub fn format_device(
        device: impl Device + 'static,
        id: DeviceId,
        cluster: u128,
    ) -> Result<Self, Error> {
        check_size(device.name(), device.blocks() * BLOCK_BYTES as u64)?;
        let store = Store::format(&device, id, cluster, false)?;
        Ok(Self::from_parts(store, device, Recovery::default()))
    }

    /// Recovers the store on any device.
    pub fn open_device(device: impl Device + 'static, cluster: u128) -> Result<Self, Error> {
        let (store, recovery) = Store::open(&device, cluster)?;
        Ok(Self::from_parts(store, device, recovery))
    }

    /// The id that the device was given when it was formatted.
    pub fn id(&self) -> DeviceId {
        self.usage().id
    }

    /// How full it is.
    pub fn usage(&self) -> DeviceUsage {
        self.store.usage()
    }

    /// What opening it found wrong.
    pub fn recovery(&self) -> &Recovery {
        &self.recovery
    }

    pub(crate) fn from_parts(
        store: Store,
        device: impl Device + 'static,
        recovery: Recovery,
    ) -> Self {
        Self { store, device: Box::new(device), recovery }
    }

    pub(crate) fn lane(&self) -> Result<Lane, Error> {
        Lane::new(&*self.device).map_err(Error::io(self.device.name(), "open a queue to"))
    }

    /// The store's queue, like every lane's, keeps the device open and locked.
    pub(crate) fn into_store(self) -> Store {
        self.store
    }
}

impl std::fmt::Debug for Drive {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Drive({} at {})", self.id(), self.device.name())
    }
}

fn check_size(name: &str, size_bytes: u64) -> Result<(), Error> {
    if size_bytes < MIN_DEVICE_BYTES {
        return Err(Error::TooSmall { device: name.into(), size_bytes });
    }
    Ok(())
}

fn random_id() -> Result<DeviceId, Error> {
    let drawn = getrandom::u64().map_err(|error| io::Error::other(error.to_string()));
    drawn.map(DeviceId).map_err(Error::io("the kernel's random source", "read"))
}

/// Makes a new file's size and name durable.
fn sync_name(path: &Path, file: &File) -> io::Result<()> {
    file.sync_all()?;
    path.canonicalize()?.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}

/// Opens `path` for this process alone, and returns its size.
fn lock(path: &Path, name: &str) -> Result<(File, u64), Error> {
    let failed = Error::io(name, "open");
    let kind = match path.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err(Error::Missing { device: name.into() });
        }
        other => other.map_err(&failed)?.file_type(),
    };
    let mut options = OpenOptions::new();
    options.read(true).write(true);
    if kind.is_block_device() {
        // The kernel then refuses a device that is mounted, or is part of an array or a volume.
        options.custom_flags(rustix::fs::OFlags::EXCL.bits().cast_signed());
    } else if !kind.is_file() {
        return Err(Error::NotADevice { device: name.into() });
    }
    let deadline = Instant::now() + LOCK_WAIT;
    loop {
        match options.open(path) {
            Ok(mut file) => match file.try_lock() {
                Ok(()) => {
                    let size_bytes = file.seek(SeekFrom::End(0)).map_err(&failed)?;
                    return Ok((file, size_bytes));
                }
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(failed(error)),
            },
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            Err(error) => return Err(failed(error)),
        }
        if Instant::now() >= deadline {
            return Err(Error::InUse { device: name.into() });
        }
        std::thread::sleep(LOCK_RETRY);
    }
}
