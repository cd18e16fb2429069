//! Where a GPU or a NIC sits, so that a read can take the NIC nearest its GPU.

use std::fs;
use std::path::{Path, PathBuf};

/// More than any two devices of one socket are apart.
const OTHER_SOCKET: usize = 1000;

/// A device's place in the PCI tree. All devices whose place is unknown are equally far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PciPlace {
    /// Its folder in sysfs, which names each bridge above it.
    path: PathBuf,
    numa_node: Option<u32>,
}

impl PciPlace {
    /// Of the device that this link in sysfs leads to.
    pub fn of(device: &Path) -> Self {
        let node = fs::read_to_string(device.join("numa_node")).unwrap_or_default();
        Self {
            path: device.canonicalize().unwrap_or_default(),
            numa_node: node.trim().parse().ok(),
        }
    }

    /// The bridges that data climbs from here to reach `other`, and many more across sockets.
    pub fn distance_to(&self, other: &Self) -> usize {
        let shared = self.path.iter().zip(&other.path).take_while(|(own, its)| own == its).count();
        let crosses = self.numa_node.zip(other.numa_node).is_some_and(|(own, its)| own != its);
        self.path.iter().count() - shared + if crosses { OTHER_SOCKET } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_switch_is_nearer_than_the_same_root_the_same_socket_and_another() {
        let at = |path: &str, node| PciPlace { path: path.into(), numa_node: Some(node) };
        let gpu = at("/sys/devices/pci0000:16/16:01.0/17:00.0/18:00.0/19:00.0", 0);
        let nics = [
            at("/sys/devices/pci0000:16/16:01.0/17:00.0/18:01.0/1a:00.0", 0),
            at("/sys/devices/pci0000:16/16:02.0/1b:00.0", 0),
            at("/sys/devices/pci0000:38/38:01.0/39:00.0", 0),
            at("/sys/devices/pci0000:97/97:01.0/98:00.0", 1),
        ];
        assert_eq!(nics.map(|nic| gpu.distance_to(&nic)), [2, 4, 5, 5 + OTHER_SOCKET]);
    }
}
