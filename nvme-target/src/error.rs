//! Why a drive could not be opened, or a target started.

use std::io;
use std::net::SocketAddr;

use sluicefs_proto::shard::ShardError;

use crate::device::vfio::PciAddress;
use crate::drive::MIN_DEVICE_BYTES;
use crate::store::FORMAT_VERSION;

/// Why a drive could not be opened, or a target started. `device` is the device's path.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's message says what its fields are")]
pub enum Error {
    /// Nothing exists at the path.
    #[error("{device} does not exist; check the path, or give a size to create it as a file")]
    Missing { device: String },
    /// The device holds nothing.
    #[error("{device} is blank; format it first")]
    Blank { device: String },
    /// The device holds something that would be lost.
    #[error("{device} holds {contents}; pass --force to erase it")]
    Occupied { device: String, contents: &'static str },
    /// Neither copy of the superblock is usable.
    #[error(
        "{device} holds a SluiceFS store whose superblock is destroyed; pass --force to erase it"
    )]
    NoSuperblock { device: String },
    /// The store belongs to another cluster.
    #[error(
        "{device} belongs to cluster {cluster:032x}; check the path, or pass --force to erase it"
    )]
    OtherCluster { device: String, cluster: u128 },
    /// The store has a format that this release does not know.
    #[error(
        "{device} has store format {version} and this release reads {FORMAT_VERSION}; upgrade SluiceFS"
    )]
    Version { device: String, version: u32 },
    /// The device is shorter than when it was formatted.
    #[error(
        "{device} has {size_bytes} bytes but was formatted with {formatted_bytes}; restore it, or pass --force to erase it"
    )]
    Shrunk { device: String, size_bytes: u64, formatted_bytes: u64 },
    /// The device is below [`MIN_DEVICE_BYTES`].
    #[error("{device} has only {size_bytes} bytes; a device needs at least {} MiB", MIN_DEVICE_BYTES >> 20)]
    TooSmall { device: String, size_bytes: u64 },
    /// Another process has the device.
    #[error("{device} is mounted or open in another process; stop that, or choose another device")]
    InUse { device: String },
    /// The path is a folder or some other thing.
    #[error("{device} is neither a block device nor a regular file; check the path")]
    NotADevice { device: String },
    /// A drive on the PCI bus can't be driven, bound or unbound as it is.
    #[error("{address} {fault}; {advice}")]
    Pci { address: PciAddress, fault: String, advice: String },
    /// The system refused, or the device failed.
    #[error("cannot {action} {device}: {cause}; check the path, its permissions and the drive")]
    Io { device: String, action: &'static str, cause: io::Error },
    /// The port could not be bound.
    #[error("cannot listen on {address}: {cause}; free that port or choose another address")]
    Listen { address: SocketAddr, cause: io::Error },
    /// A volume could not be made, changed or freed.
    #[error("volume {name}: {cause}")]
    Volume { name: String, cause: ShardError },
    /// A setting is impossible.
    #[error("{0}")]
    Config(String),
    /// A thread or descriptor could not be made.
    #[error("cannot start a reactor: {0}; check the limits on threads and open files")]
    Reactor(io::Error),
}

impl Error {
    pub(crate) fn io(device: &str, action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { device: device.into(), action, cause }
    }
}
