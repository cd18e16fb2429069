//! How a local drive is set up, and what could be set better.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sluicefs_client::MountEntry;

use super::Drive;

/// The kernel's default, which starves a sequential reader of a fast drive.
const LITTLE_READ_AHEAD_KIB: u64 = 128;

/// The folder in sysfs of the block device that a path is on.
pub fn device_of(path: &Path) -> Option<PathBuf> {
    let device = path.metadata().ok()?.dev();
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    fs::canonicalize(format!("/sys/dev/block/{major}:{minor}")).ok()
}

/// `None` unless the folder is on a block device.
pub fn check(folder: &Path) -> Option<Drive> {
    let (entry, device) = (MountEntry::of(&folder.canonicalize().ok()?)?, device_of(folder)?);
    // A partition has its disk's queue.
    let disk = device.ancestors().take(2).find(|disk| disk.join("queue").exists())?;
    let setting =
        |name: &str| fs::read_to_string(disk.join("queue").join(name)).unwrap_or_default();
    let schedulers = setting("scheduler");
    let drive = Drive {
        mount_point: entry.point.to_string_lossy().into_owned(),
        device: disk.file_name()?.to_string_lossy().into_owned(),
        file_system: entry.kind,
        options: entry.options,
        scheduler: schedulers.split(['[', ']']).nth(1).unwrap_or("none").into(),
        read_ahead_kib: setting("read_ahead_kb").trim().parse().unwrap_or(0),
        advice: Vec::new(),
    };
    Some(Drive { advice: advise(&drive), ..drive })
}

fn advise(drive: &Drive) -> Vec<String> {
    let Drive { device, file_system, scheduler, read_ahead_kib, .. } = drive;
    let has = |option: &str| drive.options.iter().any(|it| it == option);
    let queue = format!("/sys/block/{device}/queue");
    let all = [
        (!matches!(&**file_system, "xfs" | "ext4"), format!("format it as XFS or ext4, which read in parallel and serve GPUDirect Storage; it is {file_system}")),
        (!has("noatime") && !has("ro"), "mount it with noatime, so that reading a file writes nothing".into()),
        (has("discard"), "mount it without discard and run fstrim between jobs, so that deletes don't hold reads up".into()),
        (has("sync"), "mount it without sync, which flushes the drive at every write".into()),
        (has("data=journal"), "mount it with data=ordered; data=journal writes everything twice".into()),
        (device.starts_with("nvme") && scheduler != "none", format!("NVMe needs no scheduler: echo none > {queue}/scheduler")),
        (*read_ahead_kib <= LITTLE_READ_AHEAD_KIB, format!("large files want more read-ahead: echo 2048 > {queue}/read_ahead_kb")),
    ];
    all.into_iter().filter_map(|(applies, advice)| applies.then_some(advice)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drive_that_is_set_well_gets_no_advice_and_each_fault_gets_one() {
        let drive = |file_system: &str, options: &str, scheduler: &str, read_ahead_kib| Drive {
            device: "nvme0n1".into(),
            file_system: file_system.into(),
            options: options.split(',').map(String::from).collect(),
            scheduler: scheduler.into(),
            read_ahead_kib,
            ..Drive::default()
        };
        assert_eq!(advise(&drive("xfs", "rw,noatime", "none", 2048)), [""; 0]);
        assert_eq!(
            advise(&drive("vfat", "rw,relatime,discard,sync,data=journal", "bfq", 128)).len(),
            7
        );
    }
}
