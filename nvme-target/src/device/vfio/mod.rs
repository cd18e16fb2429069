//! The `vfio` device: a polled NVMe driver in this process, with no kernel on the path.
//!
//! The path of one read:
//!
//! 1. The queue finds the buffer's address as the drive sees it. Memory is mapped in the IOMMU the
//!    first time that it is used, and stays mapped until its pool frees it (`container`).
//! 2. The operation is cut into commands that the drive takes (`pair`). Each goes into the
//!    submission queue with its list of pages, and one doorbell write announces them all (`ring`).
//! 3. The drive fills the buffer and writes completions, which a later poll finds.
//! 4. If none comes in time, the drive's own thread resets it, and the operation starts again
//!    (`supervisor`).
//!
//! [`list`], [`bind`] and [`unbind`] move drives between the kernel's driver and this one.
//! `docs/drives.md` is the manual.

mod address;
mod arena;
mod binding;
mod cache;
mod container;
mod controller;
mod function;
mod health;
mod iova;
mod kernel;
mod pair;
mod queue;
mod ring;
mod supervisor;
mod sys;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

pub use address::PciAddress;
pub use binding::{Listing, State, bind, find, list, unbind};
pub use health::{Health, Identity, Monitor, Report};

use self::address::VFIO_DRIVER;
use self::controller::Controller;
use self::function::Function;
use self::queue::VfioQueue;
use self::supervisor::Supervisor;
use super::{Device, Queue};
use crate::Error;

/// How long a command may take before the drive is reset. The kernel's driver allows the same.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// An NVMe drive that is bound to `vfio-pci`. It is shut down and released once this and all its
/// queues are dropped.
pub struct VfioDevice(Arc<Supervisor>);

impl VfioDevice {
    /// Takes the drive for this process alone. It reads and writes no block.
    pub fn open(address: PciAddress, timeout: Duration) -> Result<Self, Error> {
        let (name, mut controller) = (address.device_name(), open_controller(address, timeout)?);
        warn_of_pinning_limit(&name);
        let identity = Identity::from(&controller.identify().map_err(unusable(address))?);
        let supervisor =
            Supervisor::start(name, controller, Monitor::new(address, identity), timeout);
        Ok(Self(Arc::new(supervisor.map_err(unusable(address))?)))
    }
}

impl Device for VfioDevice {
    fn name(&self) -> &str {
        &self.0.shared.name
    }

    fn blocks(&self) -> u64 {
        self.0.shared.shape.blocks
    }

    fn queue(&self) -> io::Result<Box<dyn Queue>> {
        Ok(Box::new(VfioQueue::new(Arc::clone(&self.0))?))
    }

    fn monitor(&self) -> Option<Monitor> {
        Some(self.0.shared.monitor.clone())
    }
}

/// Buffers are pinned as they are first used, so a low limit would show only under load.
fn warn_of_pinning_limit(name: &str) {
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    if let Some(bytes) = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt) {
        let mib = bytes >> 20;
        tracing::warn!("{name} fails if its buffers pass {mib} MiB; lift the limit of `ulimit -l`");
    }
}

fn open_controller(address: PciAddress, timeout: Duration) -> Result<Controller, Error> {
    let group = group_of(address)?;
    if address.driver().as_deref() != Some(VFIO_DRIVER) {
        let advice = format!("run `sluicefs device bind {address}`");
        return Err(refusal(address, "is not bound to vfio-pci", advice));
    }
    let function = Function::open(address, group).map_err(unusable(address))?;
    Controller::open(function, timeout).map_err(unusable(address))
}

fn check_is_nvme(address: PciAddress) -> Result<(), Error> {
    if address.is_nvme() {
        return Ok(());
    }
    Err(refusal(address, "is not an NVMe drive of this machine", "see `sluicefs device list`"))
}

fn group_of(address: PciAddress) -> Result<u32, Error> {
    check_is_nvme(address)?;
    let advice = "turn it on in the firmware, and on Intel boot with intel_iommu=on";
    address.iommu_group().ok_or_else(|| refusal(address, "is behind no IOMMU", advice))
}

fn refusal(address: PciAddress, fault: impl Into<String>, advice: impl Into<String>) -> Error {
    Error::Pci { address, fault: fault.into(), advice: advice.into() }
}

fn unusable(address: PciAddress) -> impl Fn(io::Error) -> Error {
    move |cause| {
        let advice = match cause.kind() {
            io::ErrorKind::ResourceBusy => return Error::InUse { device: address.device_name() },
            io::ErrorKind::PermissionDenied => "run as root, and see the kernel's log",
            _ => "see the kernel's log, or unbind it and use its block device",
        };
        refusal(address, format!("can't be driven: {cause}"), advice)
    }
}
