//! `sluicefs dev`: real nodes and mounts, each its own process, on files and loopback ports.

mod children;
mod folder;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::executor::block_on;
use signal_hook::consts::SIGCHLD;
use signal_hook::iterator::Signals;
use sluicefs_admin::filesystems;
use sluicefs_client::{Cluster, Error};
use sluicefs_proto::message::{Presence, Protection};

use self::children::{Child, Children};
use self::folder::{Folder, Network};
use super::{fs, mount};
use crate::config::{self, Size};
use crate::process::STOP_SIGNALS;
use crate::text::{notice, printable};

const FILESYSTEM: &str = "default";
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// While starting, signals and dead children are noticed at least this often.
const CALL_TIMEOUT: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// As in shells: the status for an end by signal N is this plus N.
const SIGNALLED: i32 = 128;

#[derive(clap::Args)]
pub struct Args {
    /// The folder for the cluster's data, config and logs. Run again on it to serve the same data
    #[arg(long, value_name = "D", default_value = "sluicefs-dev")]
    dir: PathBuf,
    /// How many nodes [default: 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=32))]
    nodes: Option<u8>,
    /// The size of each node's device, a sparse file [default: 8GiB]
    #[arg(long)]
    size: Option<Size>,
    /// Copies (1x, 2x or 3x), or data and parity slices such as 2+1 [default: 3x, or a copy on each node if there are fewer]
    #[arg(long, value_name = "P")]
    protection: Option<Protection>,
    /// Mount the filesystem here; may be repeated [default: D/mnt]
    #[arg(long = "mount", value_name = "PATH")]
    mounts: Vec<PathBuf>,
    #[command(flatten)]
    network: Network,
    /// Run this once all is ready, then stop and exit with its status
    #[arg(last = true)]
    command: Vec<OsString>,
}

/// A signal came before all was ready.
#[derive(Debug, thiserror::Error)]
#[error("stopped by signal {0}")]
struct Stopped(i32);

struct Dev {
    /// Dropped first, so the folder stays locked until they have ended.
    children: Children,
    folder: Folder,
    signals: Signals,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let signals = Signals::new(STOP_SIGNALS.into_iter().chain([SIGCHLD]))?;
    let folder = Folder::open(&args.dir, args.nodes, args.size, args.protection, &args.network)?;
    let mut dev = Dev { children: Children::default(), folder, signals };
    let mounted = dev.start_cluster(args.protection).and_then(|()| dev.start_mounts(&args.mounts));
    let mounted = match mounted.map_err(anyhow::Error::downcast) {
        Ok(mounted) => mounted,
        Err(Ok(Stopped(signal))) => return Ok(exit_code(SIGNALLED + signal)),
        Err(Err(error)) => return Err(error),
    };

    let shown = |path: &PathBuf| printable(path.as_os_str().as_encoded_bytes());
    let places = match mounted.iter().map(shown).collect::<Vec<_>>() {
        paths if paths.is_empty() => "not mounted".into(),
        paths => format!("mounted on {}", paths.join(" and ")),
    };
    let client = shown(&dev.folder.client_path());
    let console = dev
        .folder
        .console_url()?
        .map(|url| format!(", and its console is at {url}"))
        .unwrap_or_default();
    writeln!(
        io::stdout(),
        "ready: {FILESYSTEM} is {places}{console}; for other commands, export {}={client}",
        config::VARIABLE
    )?;
    dev.supervise(&args.command)
}

fn exit_code(status: i32) -> ExitCode {
    u8::try_from(status).map_or(ExitCode::FAILURE, ExitCode::from)
}

impl Dev {
    fn start_cluster(&mut self, protection: Option<Protection>) -> Result<()> {
        for (id, config) in self.folder.node_paths() {
            let log = config.with_file_name("log");
            let arguments = ["node".as_ref(), "--config".as_ref(), config.as_os_str()];
            self.children.nodes.push(Child::spawn(format!("node {id}"), &arguments, log, None)?);
        }
        let cluster = self.folder.client()?.connect_within(CALL_TIMEOUT)?;
        let count = self.children.nodes.len();
        let described = self.wait_for("the nodes", || {
            let described = patiently(block_on(cluster.describe()))?;
            let up = |all: &sluicefs_proto::message::Cluster| {
                all.nodes.iter().filter(|node| node.presence() == Presence::Up).count() == count
            };
            Ok(described.filter(up))
        })?;

        match described.filesystems.iter().find(|filesystem| filesystem.name == FILESYSTEM) {
            Some(existing)
                if protection.is_some_and(|asked| Some(asked) != existing.protection) =>
            {
                let has = existing.protection.unwrap_or_default();
                bail!(
                    "{FILESYSTEM} has protection {has}; leave out --protection, or choose another --dir"
                )
            }
            Some(_) => {}
            None => drop(filesystems::create(
                &self.folder.client()?.connect_briefly()?,
                fs::own(FILESYSTEM.into(), protection),
            )?),
        }
        self.wait_for("the filesystem", || is_served(&cluster))
    }

    /// Returns the mounts that work. Where there is no FUSE, there are none.
    fn start_mounts(&mut self, asked: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let without = |error: &dyn std::fmt::Display| {
            notice(format_args!(
                "not mounting: {error}. `sluicefs cp`, `ls` and `cat` work without"
            ));
            Ok(Vec::new())
        };
        if let Err(error) = sluicefs_mount::check_available() {
            return without(&error);
        }
        if !asked.is_empty() {
            return self.mount(asked);
        }
        // A container may have the device and still forbid mounting.
        match self.mount(&[self.folder.path().join("mnt")]) {
            Err(error) if !error.is::<Stopped>() && self.children.mounts.len() == 1 => {
                self.children.mounts.clear();
                without(&error)
            }
            result => result,
        }
    }

    fn mount(&mut self, asked: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for path in asked {
            if !sluicefs_mount::is_dead(path) && !path.exists() {
                std::fs::create_dir_all(path)
                    .with_context(|| format!("can't make {}", path.display()))?;
            }
            let path = mount::mount_point(path)?;
            let apart = |other: &Path| !other.starts_with(&path) && !path.starts_with(other);
            ensure!(
                paths.iter().map(PathBuf::as_path).all(apart),
                "two mounts overlap at {}; give each its own folder",
                path.display()
            );
            ensure!(
                !self.folder.is_hidden_by(&path),
                "a mount on {} would hide the cluster's own files; choose another",
                path.display()
            );
            paths.push(path);
        }
        let client = self.folder.client_path();
        for (number, path) in (1..).zip(&paths) {
            let arguments = [
                "mount".as_ref(),
                FILESYSTEM.as_ref(),
                path.as_os_str(),
                "--config".as_ref(),
                client.as_os_str(),
            ];
            let log = self.folder.path().join(format!("mount{number}.log"));
            let name = format!("the mount on {}", path.display());
            self.children.mounts.push(Child::spawn(name, &arguments, log, Some(path.clone()))?);
        }
        self.wait_for("the mounts", || {
            Ok(paths.iter().all(|path| sluicefs_mount::is_mounted(path)).then_some(()))
        })?;
        Ok(paths)
    }

    fn wait_for<T>(&mut self, what: &str, check: impl Fn() -> Result<Option<T>>) -> Result<T> {
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            if let Some(signal) = self.signals.pending().find(|&signal| signal != SIGCHLD) {
                return Err(Stopped(signal).into());
            }
            if let Some(child) = self.children.newly_ended().next() {
                bail!("{} did not start: {}", child.name, child.last_words());
            }
            if let Some(found) = check()? {
                return Ok(found);
            }
            let logs = self.folder.path().display();
            ensure!(
                Instant::now() < deadline,
                "{what} did not get ready in time; see the logs in {logs}"
            );
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Sleeps until the command ends or a signal says to stop.
    fn supervise(&mut self, command: &[OsString]) -> Result<ExitCode> {
        if let [program, arguments @ ..] = command {
            let mut command = Command::new(program);
            command.args(arguments).env(config::VARIABLE, self.folder.client_path());
            let running = command.env("PATH", path_with_self()?).spawn();
            self.children.command =
                Some(running.with_context(|| format!("can't run {}", program.display()))?);
        }
        for signal in self.signals.forever() {
            if signal != SIGCHLD {
                let unfinished = self.children.command.is_some();
                return Ok(if unfinished {
                    exit_code(SIGNALLED + signal)
                } else {
                    ExitCode::SUCCESS
                });
            }
            if let Some(status) =
                self.children.command.as_mut().and_then(|command| command.try_wait().ok()?)
            {
                return Ok(exit_code(
                    status.code().unwrap_or(SIGNALLED + status.signal().unwrap_or(0)),
                ));
            }
            for child in self.children.newly_ended() {
                notice(format_args!(
                    "{} has ended; its log is {}",
                    child.name,
                    child.log.display()
                ));
            }
        }
        unreachable!("nothing closes the signals")
    }
}

/// No answer yet is no failure while the nodes are starting.
fn patiently<T>(result: sluicefs_client::Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::NoAnswer { .. }) => Ok(None),
        result => Ok(Some(result?)),
    }
}

fn is_served(cluster: &Cluster) -> Result<Option<()>> {
    patiently(block_on(async {
        for filesystem in cluster.describe().await?.filesystems {
            cluster.summarize(sluicefs_proto::id::FilesystemId(filesystem.id).into()).await?;
        }
        Ok(())
    }))
}

/// Lets the command run `sluicefs` where it is not installed.
fn path_with_self() -> Result<OsString> {
    let own = std::env::current_exe()?.parent().map(Path::to_path_buf);
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    Ok(std::env::join_paths(std::env::split_paths(&path).chain(own)).unwrap_or(path))
}
