//! A drive as the kernel's driver shows it, and who is using it.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, major, minor};

use super::address::{attribute, children, file_name};
use super::{Health, Identity, PciAddress, sys};

const BLOCK_CLASS: &str = "/sys/class/block";

pub(super) struct KernelDrive {
    /// Its controller's folder in sysfs.
    controller: PathBuf,
    /// The block device of each namespace, such as `nvme0n1`.
    pub disks: Vec<String>,
}

/// A file in `/dev` that leads to the drive.
struct Node {
    name: String,
    is_block: bool,
    /// Such as `259:0`.
    number: String,
    folder: PathBuf,
}

/// Something that would break if the drive went away.
pub(super) struct User {
    pub fault: String,
    pub advice: &'static str,
}

impl KernelDrive {
    pub fn at(address: PciAddress) -> Option<Self> {
        let controller = children(address.sysfs().join("nvme")).pop()?;
        let names = children(&controller).into_iter().map(|path| file_name(&path));
        let disks = names.filter_map(|name| disk_of(&name)).collect();
        Some(Self { controller, disks })
    }

    pub fn name(&self) -> String {
        file_name(&self.controller)
    }

    pub fn identity(&self) -> Identity {
        let text = |name| fs::read(self.controller.join(name)).unwrap_or_default();
        Identity::new(&text("serial"), &text("model"))
    }

    pub fn size_bytes(&self) -> u64 {
        let sectors =
            |disk| attribute(&Path::new(BLOCK_CLASS).join(disk), "size")?.parse::<u64>().ok();
        self.disks.iter().filter_map(sectors).sum::<u64>() * 512
    }

    /// It needs root.
    pub fn health(&self) -> Option<Health> {
        let controller = File::open(Path::new("/dev").join(self.name())).ok()?;
        sys::kernel_health(&controller).ok().map(|log| Health::from(&log))
    }

    fn nodes(&self) -> Vec<Node> {
        let mut folders = vec![(self.controller.clone(), false)];
        for disk in &self.disks {
            let folder = Path::new(BLOCK_CLASS).join(disk);
            let parts = children(&folder).into_iter().filter(|it| it.join("partition").exists());
            folders.extend(parts.chain([folder]).map(|folder| (folder, true)));
            let generic = disk.replacen("nvme", "ng", 1);
            folders.push((Path::new("/sys/class/nvme-generic").join(generic), false));
        }
        let node = |(folder, is_block): (PathBuf, bool)| {
            let number = attribute(&folder, "dev")?;
            Some(Node { name: file_name(&folder), is_block, number, folder })
        };
        folders.into_iter().filter_map(node).collect()
    }

    /// The first user that can be named. Only root sees every process.
    pub fn user(&self) -> Option<User> {
        let nodes = self.nodes();
        let in_kernel = nodes.iter().filter(|node| node.is_block).find_map(Node::kernel_user);
        in_kernel.or_else(|| process_user(&nodes))
    }

    /// Opens every disk exclusively. That keeps it from being mounted, and fails with `ResourceBusy`
    /// if it is, even in another mount namespace.
    pub fn hold(&self) -> io::Result<Vec<File>> {
        let mut options = File::options();
        options.read(true).custom_flags(OFlags::EXCL.bits().cast_signed());
        self.disks.iter().map(|disk| options.open(Path::new("/dev").join(disk))).collect()
    }
}

/// The disk that an entry of a controller's folder stands for. With multipathing, `nvme2c5n1` is a
/// hidden path to `nvme2n1`.
fn disk_of(entry: &str) -> Option<String> {
    let (path, namespace) = entry.strip_prefix("nvme")?.split_once('n')?;
    let subsystem: u32 = path.split('c').next()?.parse().ok()?;
    Some(format!("nvme{subsystem}n{}", namespace.parse::<u32>().ok()?))
}

impl Node {
    fn is(&self, file: &Metadata) -> bool {
        let kind = file.file_type();
        (if self.is_block { kind.is_block_device() } else { kind.is_char_device() })
            && format!("{}:{}", major(file.rdev()), minor(file.rdev())) == self.number
    }

    fn is_at(&self, path: &str) -> bool {
        path.starts_with("/dev/") && fs::metadata(path).is_ok_and(|file| self.is(&file))
    }

    fn kernel_user(&self) -> Option<User> {
        let user = |what: String, advice| User { fault: format!("{} {what}", self.name), advice };
        let table =
            |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        for line in table("/proc/self/mountinfo").lines() {
            // Btrfs gives a number of its own, so the source is looked at too.
            let source = line.split_once(" - ").and_then(|(_, rest)| rest.split(' ').nth(1));
            if let [_, _, number, _, point, ..] = line.split(' ').collect::<Vec<_>>()[..]
                && (number == self.number || source.is_some_and(|path| self.is_at(path)))
            {
                return Some(user(format!("is mounted on {point}"), "unmount it first"));
            }
        }
        let swaps = table("/proc/swaps");
        if swaps.lines().filter_map(|line| line.split(' ').next()).any(|path| self.is_at(path)) {
            return Some(user("is swap space".into(), "run swapoff first"));
        }
        let backs = |disk: &PathBuf| {
            attribute(disk, "loop/backing_file").is_some_and(|path| self.is_at(&path))
        };
        let holder = children(self.folder.join("holders")).pop();
        let holder = holder.or_else(|| children(BLOCK_CLASS).into_iter().find(backs))?;
        Some(user(format!("is held by {}", file_name(&holder)), "remove that device first"))
    }
}

fn process_user(nodes: &[Node]) -> Option<User> {
    children("/proc").into_iter().find_map(|process| {
        let id: u32 = file_name(&process).parse().ok()?;
        // Looking at any other file could hang on a dead mount.
        let in_dev = |link: &PathBuf| fs::read_link(link).is_ok_and(|it| it.starts_with("/dev"));
        let links = children(process.join("fd")).into_iter().filter(in_dev);
        let mut files = links.filter_map(|link| fs::metadata(link).ok());
        let node = files.find_map(|file| nodes.iter().find(|node| node.is(&file)))?;
        let program = attribute(&process, "comm").unwrap_or_default();
        let fault = format!("{} is open in process {id} ({program})", node.name);
        Some(User { fault, advice: "stop that first" })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_path_stands_for_its_shared_disk() {
        assert_eq!(disk_of("nvme10n2").unwrap(), "nvme10n2");
        assert_eq!(disk_of("nvme2c15n1").unwrap(), "nvme2n1");
        assert_eq!(["ng0n1", "numa_node", "nvme0"].map(disk_of), [None, None, None]);
    }
}
