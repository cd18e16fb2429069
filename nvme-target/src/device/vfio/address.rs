//! PCI addresses, and what sysfs says about the function at one.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs};

pub(super) const DEVICES: &str = "/sys/bus/pci/devices";
pub(super) const VFIO_DRIVER: &str = "vfio-pci";

const PATH_PREFIX: &str = "vfio:";
const NVME_CLASS: &str = "0x010802";

/// Where a drive sits, written as `0000:5e:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    slot: u32,
    function: u32,
}

impl PciAddress {
    /// What follows `vfio:`, if `path` starts with that and so names a drive, not a file.
    pub fn in_path(path: &Path) -> Option<&str> {
        path.to_str()?.strip_prefix(PATH_PREFIX)
    }

    /// What to call the drive in a list of devices: `vfio:` and the address.
    pub fn device_name(self) -> String {
        format!("{PATH_PREFIX}{self}")
    }

    pub(super) fn sysfs(self) -> PathBuf {
        Path::new(DEVICES).join(self.to_string())
    }

    pub(super) fn is_nvme(self) -> bool {
        attribute(&self.sysfs(), "class").as_deref() == Some(NVME_CLASS)
    }

    pub(super) fn driver(self) -> Option<String> {
        Some(file_name(&fs::read_link(self.sysfs().join("driver")).ok()?))
    }

    pub(super) fn iommu_group(self) -> Option<u32> {
        file_name(&fs::read_link(self.sysfs().join("iommu_group")).ok()?).parse().ok()
    }
}

impl FromStr for PciAddress {
    type Err = String;

    /// The domain may be left out, as `lspci` does.
    fn from_str(text: &str) -> Result<Self, String> {
        let number = |digits: &str, most: u32| {
            let is_hex = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
            u32::from_str_radix(digits, 16).ok().filter(|&number| is_hex && number <= most)
        };
        let parse = || {
            let (rest, function) = text.split_once('.')?;
            let (rest, slot) = rest.rsplit_once(':')?;
            let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
            Some(Self {
                domain: number(domain, u32::MAX)?,
                bus: number(bus, 0xff)?,
                slot: number(slot, 0x1f)?,
                function: number(function, 7)?,
            })
        };
        parse().ok_or_else(|| {
            format!(
                "{text:?} is not a PCI address such as 0000:5e:00.0; see `sluicefs device list`"
            )
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.slot, self.function)
    }
}

pub(super) fn attribute(folder: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(folder.join(name)).ok()?.trim().to_owned())
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// What is in `folder`, in order. A folder that is missing holds nothing.
pub(super) fn children(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_written_as_sysfs_does_and_nothing_else_passes_for_one() {
        let written = |text: &str| text.parse::<PciAddress>().map(|address| address.to_string());
        assert_eq!(written("5E:00.1").unwrap(), "0000:5e:00.1");
        assert_eq!(written("10001:01:1f.7").unwrap(), "10001:01:1f.7");
        for text in ["", "00.0", "0:20.0", "0:0.8", "100:0.0", "+0:0.0", "0:0:0:0.0", "../0:0.0"] {
            assert!(written(text).is_err(), "{text}");
        }
        assert_eq!(PciAddress::in_path(Path::new("./vfio:00:04.0")), None);
    }
}
