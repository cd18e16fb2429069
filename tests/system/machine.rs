//! What a test needs of the machine. Where that is missing it says so, and under CI it fails.

use std::io::Write;
use std::process::Command;
use std::sync::LazyLock;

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

/// Whether this command line works.
pub fn can_run(command: &[&str]) -> bool {
    let lack = match Command::new(command[0]).args(&command[1..]).output() {
        Ok(output) if output.status.success() => None,
        Ok(output) => Some(String::from_utf8_lossy(&output.stderr).trim().to_owned()),
        Err(error) => Some(error.to_string()),
    };
    has(&format!("`{}`", command.join(" ")), lack)
}
