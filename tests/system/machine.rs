//! What a test needs of the machine. Where that is missing it says so, and under CI it fails.

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::LazyLock;

use rustix::fs::Advice;

use crate::rig::proc_field;

fn has(what: &str, lack: Option<String>) -> bool {
    let Some(lack) = lack else { return true };
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    assert!(std::env::var_os("CI").is_none(), "{test} needs {what}: {lack}");
    // Straight to the descriptor, since the harness hides what a passing test prints.
    let line = format!("SKIPPED {test}, which needs {what}: {lack}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    false
}

/// Why mounting is impossible, if it is. A container may have the device and still forbid it.
pub static NO_MOUNTS: LazyLock<Option<String>> = LazyLock::new(|| {
    let rig = crate::rig::Rig::new();
    let probe = rig.output(rig.command(&["dev", "--dir", "d", "--nodes", "1", "--", "true"]));
    let said = String::from_utf8_lossy(&probe.stderr);
    said.lines().find(|line| line.contains("not mounting")).map(String::from)
});

pub fn can_mount() -> bool {
    has("FUSE", NO_MOUNTS.clone())
}

pub fn is_root() -> bool {
    has("root", (!rustix::process::geteuid().is_root()).then(|| "it is not run as root".into()))
}

/// Whether the kernel counts a thread's reads of a temporary file that is not cached.
pub fn counts_disk_reads() -> bool {
    let read_bytes = || proc_field("/proc/thread-self/io", "read_bytes");
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[1; 4096]).and_then(|()| file.sync_all()).unwrap();
    rustix::fs::fadvise(&file, 0, None, Advice::DontNeed).unwrap();
    let before = read_bytes();
    file.read_exact_at(&mut [0], 0).unwrap();
    let lack = (read_bytes() == before).then(|| "its reads are not counted".into());
    has("a temporary folder on a disk", lack)
}

/// Whether this command line works.
pub fn can_run(command: &[&str]) -> bool {
    let lack = match Command::new(command[0]).args(&command[1..]).output() {
        Ok(output) if output.status.success() => None,
        Ok(output) => Some(String::from_utf8_lossy(&output.stderr).trim().to_owned()),
        Err(error) => Some(error.to_string()),
    };
    has(&format!("`{}`", command.join(" ")), lack)
}
