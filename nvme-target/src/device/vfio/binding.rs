//! Finding this machine's drives, and moving them between the kernel's driver and ours.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

use super::address::{DEVICES, VFIO_DRIVER, attribute, children, file_name};
use super::container::open_group;
use super::kernel::{KernelDrive, User};
use super::{
    COMMAND_TIMEOUT, Health, Identity, PciAddress, check_is_nvme, group_of, open_controller,
    refusal,
};
use crate::Error;
use crate::device::BLOCK_BYTES;

const KERNEL_DRIVER: &str = "nvme";
const BRIDGE_CLASS: &str = "0x0604";

/// Who has a drive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// Nobody that could be seen.
    Free,
    /// It is in use, as this says.
    InUse(String),
    /// It could not be looked at, as this says.
    Unknown(String),
}

/// One of this machine's NVMe drives. A bound drive that is in use can tell nothing about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    /// Where it is.
    pub address: PciAddress,
    /// The kernel module that has it.
    pub driver: Option<String>,
    /// What to call it in a list of devices: its block devices, or its `vfio:` name.
    pub paths: Vec<String>,
    /// Who has it.
    pub state: State,
    /// Which it is.
    pub identity: Option<Identity>,
    /// How much it holds.
    pub size_bytes: Option<u64>,
    /// How it is.
    pub health: Option<Health>,
}

fn addresses_in(folder: impl AsRef<Path>) -> impl Iterator<Item = PciAddress> {
    children(folder).into_iter().filter_map(|path| file_name(&path).parse().ok())
}

fn drives() -> impl Iterator<Item = PciAddress> {
    addresses_in(DEVICES).filter(|address| address.is_nvme())
}

fn is_bound(address: PciAddress) -> bool {
    address.driver().as_deref() == Some(VFIO_DRIVER)
}

/// Nothing tells whether a program such as SPDK is using a drive through another driver.
fn check_driver(address: PciAddress) -> Result<(), Error> {
    match address.driver().filter(|it| ![KERNEL_DRIVER, VFIO_DRIVER].contains(&it.as_str())) {
        Some(driver) => Err(refusal(
            address,
            format!("is driven by {driver}, and may be in use"),
            "release it with the tool that bound it",
        )),
        None => Ok(()),
    }
}

/// Every NVMe drive on this machine's PCI buses. One that is bound and free is started, to ask it.
pub fn list() -> Vec<Listing> {
    drives().map(describe).collect()
}

fn describe(address: PciAddress) -> Listing {
    let (driver, paths, state) = (address.driver(), Vec::new(), State::Free);
    let mut listing =
        Listing { address, driver, paths, state, identity: None, size_bytes: None, health: None };
    if let Some(drive) = KernelDrive::at(address) {
        listing.paths = drive.disks.iter().map(|disk| format!("/dev/{disk}")).collect();
        listing.state = drive.user().map_or(State::Free, |user| State::InUse(user.fault));
        listing.identity = Some(drive.identity());
        (listing.size_bytes, listing.health) = (Some(drive.size_bytes()), drive.health());
    } else if let Err(Error::Pci { fault, .. }) = check_driver(address) {
        listing.state = State::Unknown(fault);
    } else if is_bound(address) {
        listing.paths.push(address.device_name());
        match open_controller(address, COMMAND_TIMEOUT) {
            Ok(mut controller) => {
                listing.identity = controller.identify().ok().map(|it| Identity::from(&it));
                listing.health = controller.health().ok().map(|log| Health::from(&log));
                match controller.prepare() {
                    Ok(shape) => listing.size_bytes = Some(shape.blocks * BLOCK_BYTES as u64),
                    Err(error) => listing.state = State::Unknown(error.to_string()),
                }
            }
            Err(Error::InUse { .. }) => listing.state = State::InUse("a process has it".into()),
            Err(Error::Pci { fault, .. }) => listing.state = State::Unknown(fault),
            Err(error) => listing.state = State::Unknown(error.to_string()),
        }
    }
    listing
}

/// The drive that `name` means: a PCI address, with or without `vfio:`, or the path of a
/// controller or a whole disk, such as `/dev/nvme0n1`.
pub fn find(name: &str) -> Result<PciAddress, Error> {
    if !name.starts_with('/') {
        let address = PciAddress::in_path(Path::new(name)).unwrap_or(name);
        let address = address.parse().map_err(Error::Config)?;
        return check_is_nvme(address).map(|()| address);
    }
    let path = fs::canonicalize(name).ok().filter(|path| path.starts_with("/dev"));
    let node = path.map(|path| file_name(&path)).unwrap_or_default();
    let has_node = |drive: KernelDrive| drive.name() == node || drive.disks.contains(&node);
    drives().find(|&address| KernelDrive::at(address).is_some_and(has_node)).ok_or_else(|| {
        Error::Config(format!("{name} is not a whole NVMe drive; see `sluicefs device list`"))
    })
}

/// Gives drives to `vfio-pci`, until they are unbound or the machine restarts. If any is in use,
/// none is touched. It changes no block.
pub fn bind(addresses: &[PciAddress]) -> Result<(), Error> {
    let mut held = Vec::new();
    for &address in addresses {
        check_driver(address)?;
        check_group(address, addresses)?;
        let Some(drive) = KernelDrive::at(address) else { continue };
        let in_use =
            |User { fault, advice }| refusal(address, format!("is in use: {fault}"), advice);
        drive.user().map_or(Ok(()), |user| Err(in_use(user)))?;
        held.push(drive.hold().map_err(|cause| match cause.kind() {
            io::ErrorKind::ResourceBusy => in_use(User {
                fault: "the kernel holds it".into(),
                advice: "look for a mount in a container, or a pool or an array",
            }),
            _ => failed(address, "bound")(cause),
        })?);
    }
    for &address in addresses.iter().filter(|&&address| !is_bound(address)) {
        load(VFIO_DRIVER).map_err(failed(address, "bound"))?;
        if let Err(cause) = switch(address, VFIO_DRIVER) {
            // It would otherwise be left with no driver at all.
            let _ = switch(address, KERNEL_DRIVER);
            return Err(failed(address, "bound")(cause));
        }
    }
    Ok(())
}

/// Gives drives back to the kernel's driver. If a process has any, none is touched.
pub fn unbind(addresses: &[PciAddress]) -> Result<(), Error> {
    // While a group is held, no node can start on its drives.
    let mut held = std::collections::BTreeMap::new();
    for &address in addresses {
        check_is_nvme(address)?;
        check_driver(address)?;
        if let Some(group) = address.iommu_group().filter(|_| is_bound(address))
            && !held.contains_key(&group)
        {
            let file = open_group(group).map_err(|cause| match cause.kind() {
                io::ErrorKind::ResourceBusy => {
                    refusal(address, "is in use by a process", "stop the node or target first")
                }
                _ => failed(address, "unbound")(cause),
            })?;
            held.insert(group, file);
        }
    }
    for &address in addresses {
        if address.driver().as_deref() != Some(KERNEL_DRIVER) {
            let switched = load(KERNEL_DRIVER).and_then(|()| switch(address, KERNEL_DRIVER));
            switched.map_err(failed(address, "unbound"))?;
        }
    }
    Ok(())
}

/// The IOMMU can't tell the members of a group apart, so the kernel must drive none of them.
fn check_group(address: PciAddress, bound_with_it: &[PciAddress]) -> Result<(), Error> {
    let group = group_of(address)?;
    for other in addresses_in(address.sysfs().join("iommu_group/devices")) {
        let class = attribute(&other.sysfs(), "class").unwrap_or_default();
        if let Some(driver) = other.driver()
            && ![VFIO_DRIVER, "pci-stub"].contains(&&*driver)
            && !class.starts_with(BRIDGE_CLASS)
            && !bound_with_it.contains(&other)
        {
            let fault = format!("shares IOMMU group {group} with {other}, which {driver} drives");
            let advice = if other.is_nvme() { "bind both at once" } else { "use another slot" };
            return Err(refusal(address, fault, advice));
        }
    }
    Ok(())
}

fn failed(address: PciAddress, outcome: &'static str) -> impl Fn(io::Error) -> Error {
    move |cause| {
        let is_denied = cause.kind() == io::ErrorKind::PermissionDenied;
        let advice = if is_denied { "run this as root" } else { "see the kernel's log" };
        refusal(address, format!("can't be {outcome}: {cause}"), advice)
    }
}

fn load(driver: &str) -> io::Result<()> {
    let folder = Path::new("/sys/bus/pci/drivers").join(driver);
    if !folder.exists() {
        // Whatever goes wrong, the driver is then still missing.
        let _ = Command::new("modprobe").arg(driver).output();
    }
    let missing = || io::Error::other(format!("`modprobe {driver}` fails"));
    folder.exists().then_some(()).ok_or_else(missing)
}

fn switch(address: PciAddress, driver: &str) -> io::Result<()> {
    let store = |path: &Path, text: &str| {
        File::options().write(true).open(path)?.write_all(text.as_bytes())
    };
    let (folder, name) = (address.sysfs(), address.to_string());
    // A bare newline clears the override, and the kernel's driver then matches by itself.
    store(&folder.join("driver_override"), if driver == KERNEL_DRIVER { "\n" } else { driver })?;
    if address.driver().is_some() {
        store(&folder.join("driver/unbind"), &name)?;
    }
    store(&Path::new("/sys/bus/pci/drivers").join(driver).join("bind"), &name)
}
