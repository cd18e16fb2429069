//! A device with its store: found by path, locked, checked, and formatted or recovered.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use sluicefs_proto::id::DeviceId;

use crate::contents::Contents;
use crate::device::vfio::{COMMAND_TIMEOUT, Monitor, PciAddress, VfioDevice};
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

/// A device that nothing else can have, and that has not been written to.
enum Locked {
    File { file: File, size_bytes: u64 },
    Vfio(VfioDevice),
}

impl Drive {
    /// Makes an empty store at `path`. A device that is too small, in use, or holds anything (unless
    /// `options.force`) is refused untouched. Here and in [`open`](Self::open), a path such as
    /// `vfio:0000:5e:00.0` names a bound drive by its PCI address.
    pub fn format(path: &Path, options: &FormatOptions) -> Result<Self, Error> {
        let name = path.display().to_string();
        let failed = Error::io(&name, "format");
        if let Some(size_bytes) = options.create_bytes
            && PciAddress::in_path(path).is_none()
            && !path.try_exists().map_err(&failed)?
        {
            check_size(&name, size_bytes)?;
            let mut create = OpenOptions::new();
            create.write(true).create(true).truncate(false).mode(0o600);
            create.open(path).map_err(Error::io(&name, "create"))?;
        }
        let mut locked = Locked::take(path, &name)?;
        if !options.force
            && let Some(contents) = locked.contents().map_err(&failed)?.name()
        {
            return Err(Error::Occupied { device: name.clone(), contents });
        }
        if let (Locked::File { file, size_bytes: size_bytes @ 0 }, Some(create_bytes)) =
            (&mut locked, options.create_bytes)
        {
            check_size(&name, create_bytes)?;
            *size_bytes = create_bytes;
            file.set_len(create_bytes).and_then(|()| sync_name(path, file)).map_err(&failed)?;
        }
        check_size(&name, locked.size_bytes())?;
        let device = locked.into_device(&name, FileIo::Uring).map_err(&failed)?;
        let store = Store::format(&*device, random_id()?, options.cluster, options.force)?;
        Ok(Self { store, device, recovery: Recovery::default() })
    }

    /// Recovers the store at `path`, which must belong to `cluster`. Anything else is refused
    /// untouched: with [`Error::Missing`] or [`Error::Blank`] if there is nothing to lose.
    pub fn open(path: &Path, cluster: u128) -> Result<Self, Error> {
        Self::open_with(path, cluster, FileIo::Uring)
    }

    /// As [`open`](Self::open), but chooses how a file or a block device is driven.
    pub fn open_with(path: &Path, cluster: u128, io: FileIo) -> Result<Self, Error> {
        let name = path.display().to_string();
        let locked = Locked::take(path, &name)?;
        let size_bytes = locked.size_bytes();
        // A store can outlive a bad sector, and the store itself reports one that it can't.
        let contents = locked.contents().unwrap_or(Contents::Store);
        match contents {
            Contents::Blank => return Err(Error::Blank { device: name }),
            Contents::Foreign(contents) => return Err(Error::Occupied { device: name, contents }),
            Contents::Store | Contents::Unknown => {}
        }
        let device = locked.into_device(&name, io).map_err(Error::io(&name, "open"))?;
        let is_unknown = contents == Contents::Unknown;
        match (Store::open(&*device, cluster), contents.name()) {
            (Ok((store, recovery)), _) => Ok(Self { store, device, recovery }),
            (Err(error), Some(contents))
                if is_unknown
                    && (size_bytes < MIN_DEVICE_BYTES
                        || matches!(error, Error::NoSuperblock { .. })) =>
            {
                Err(Error::Occupied { device: name, contents })
            }
            (Err(error), _) => Err(error),
        }
    }

    /// An empty store in `size_bytes` of RAM.
    pub fn memory(size_bytes: usize) -> Result<Self, Error> {
        let machine = rustix::system::sysinfo();
        let ram_mib = (u128::from(machine.totalram) * u128::from(machine.mem_unit)) >> 20;
        if size_bytes as u128 >> 20 > ram_mib {
            let problem = format!("this machine has {ram_mib} MiB of RAM; ask for less memory");
            return Err(Error::Config(problem));
        }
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

    /// Its health, if it is a bound drive. The monitor goes on working while a target has it.
    pub fn monitor(&self) -> Option<Monitor> {
        self.device.monitor()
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

impl Locked {
    /// Takes `path` for this process alone.
    fn take(path: &Path, name: &str) -> Result<Self, Error> {
        let deadline = Instant::now() + LOCK_WAIT;
        loop {
            let taken = match PciAddress::in_path(path) {
                Some(address) => {
                    let address = address.parse().map_err(Error::Config)?;
                    VfioDevice::open(address, COMMAND_TIMEOUT).map(Self::Vfio)
                }
                None => lock_file(path, name),
            };
            match taken {
                Err(Error::InUse { .. }) if Instant::now() < deadline => thread::sleep(LOCK_RETRY),
                taken => return taken,
            }
        }
    }

    fn size_bytes(&self) -> u64 {
        match self {
            Self::File { size_bytes, .. } => *size_bytes,
            Self::Vfio(device) => device.blocks() * BLOCK_BYTES as u64,
        }
    }

    fn contents(&self) -> io::Result<Contents> {
        match self {
            Self::File { file, size_bytes } => Contents::of_file(file, *size_bytes),
            Self::Vfio(device) => Contents::of_device(device),
        }
    }

    fn into_device(self, name: &str, io: FileIo) -> io::Result<Box<dyn Device>> {
        Ok(match self {
            Self::File { file, size_bytes } => {
                Box::new(FileDevice::new(name.into(), file, size_bytes, io)?)
            }
            Self::Vfio(device) => Box::new(device),
        })
    }
}

fn lock_file(path: &Path, name: &str) -> Result<Locked, Error> {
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
    let in_use = || Error::InUse { device: name.into() };
    let mut file = options.open(path).map_err(|error| match error.kind() {
        io::ErrorKind::ResourceBusy => in_use(),
        _ => failed(error),
    })?;
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => in_use(),
        TryLockError::Error(error) => failed(error),
    })?;
    let size_bytes = file.seek(SeekFrom::End(0)).map_err(&failed)?;
    Ok(Locked::File { file, size_bytes })
}
