//! Being `mount.sluicefs`, which `mount` runs for a line of fstab.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use clap::Parser;

pub const NAME: &str = "mount.sluicefs";
/// These are for `mount` and systemd, or ask for what every mount of ours does anyway.
const PASSED_OVER: [&str; 14] = [
    "", "defaults", "rw", "auto", "noauto", "nofail", "_netdev", "nouser", "exec", "async",
    "noatime", "relatime", "nosuid", "nodev",
];

/// Mount a SluiceFS filesystem. Each option is a flag of `sluicefs mount`, without its dashes
#[derive(Parser)]
#[command(name = NAME)]
struct Args {
    /// FILESYSTEM:/ or FILESYSTEM
    source: String,
    path: String,
    #[arg(short = 'o', value_delimiter = ',')]
    options: Vec<String>,
    /// Do nothing
    #[arg(short = 'f')]
    is_fake: bool,
    #[arg(short = 's', hide = true)]
    _is_sloppy: bool,
    #[arg(short = 'n', hide = true)]
    _skips_mtab: bool,
    #[arg(short = 'v', hide = true)]
    _is_verbose: bool,
    #[arg(short = 't', hide = true)]
    _kind: Option<String>,
}

fn flag(option: &str) -> Option<String> {
    if PASSED_OVER.contains(&option) || option.starts_with("x-") || option.starts_with("comment=") {
        return None;
    }
    let (name, value) = option.split_at(option.find('=').unwrap_or(option.len()));
    Some(if name == "ro" {
        "--read-only".into()
    } else {
        format!("--{}{value}", name.replace('_', "-"))
    })
}

/// `mount` turns a bare name into a whole path, if there is a file of that name where it runs.
fn filesystem(source: &str) -> &str {
    match source.rsplit_once('/') {
        Some((_, name)) if source.starts_with('/') => name,
        _ => source.strip_suffix(":/").unwrap_or(source),
    }
}

fn is_mounted(filesystem: &str, path: &str) -> bool {
    let start = format!("{filesystem} {} fuse.sluicefs ", path.replace(' ', "\\040"));
    let mounts = std::fs::read("/proc/self/mounts").unwrap_or_default();
    String::from_utf8_lossy(&mounts).lines().any(|line| line.starts_with(&start))
        && !sluicefs_mount::is_dead(path.as_ref())
}

/// Returns only if it fails, or has nothing to do.
pub fn run() -> Result<()> {
    let Args { source, path, options, is_fake, .. } = Args::parse();
    let filesystem = filesystem(&source);
    // `mount -a` looks for the source as it spells it, and so would mount this again.
    if is_fake || filesystem != source && is_mounted(filesystem, &path) {
        return Ok(());
    }
    let mut flags = Vec::from_iter(options.iter().filter_map(|option| flag(option)));
    flags.dedup();
    let mut command = Command::new(std::env::current_exe()?);
    Err(command.args(["mount", "--daemon"]).args(flags).arg("--").args([filesystem, &path]).exec())
        .context("can't run sluicefs")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_become_flags_and_those_of_mount_itself_are_passed_over() {
        let options =
            "ro,_netdev,x-systemd.automount,cache_dir=/my_nvme/a=b,write-back,noexec".split(',');
        assert_eq!(
            Vec::from_iter(options.filter_map(flag)),
            ["--read-only", "--cache-dir=/my_nvme/a=b", "--write-back", "--noexec"]
        );
    }

    #[test]
    fn a_source_names_its_filesystem_even_if_mount_took_it_for_a_path() {
        assert_eq!(["data", "data:/", "/srv/data"].map(filesystem), ["data"; 3]);
        // A folder can't be mounted, and must not be taken for a filesystem.
        assert_eq!(filesystem("data:/runs"), "data:/runs");
    }
}
