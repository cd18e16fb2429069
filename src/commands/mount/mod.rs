//! `sluicefs mount`: a supervisor that holds the mount, and a server that it replaces when need be.

pub mod helper;
mod local;
mod server;
mod supervisor;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use futures::executor::block_on;
use signal_hook::consts::SIGUSR2;
use signal_hook::iterator::Signals;
use sluicefs_mount::Connection;

use self::supervisor::Supervisor;
use crate::config::{self, Size};
use crate::process::{self, STOP_SIGNALS, Tether};
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    /// The filesystem's name, or NAME@SNAPSHOT for one of its snapshots
    filesystem: String,
    /// The folder to mount it on
    path: PathBuf,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
    /// Read files of this size and more past the kernel's page cache. Large reads gain, and small ones lose
    #[arg(long, value_name = "SIZE")]
    direct_reads: Option<Size>,
    /// Serve Prometheus metrics at this address, to anyone who can reach it
    #[arg(long, value_name = "IP:PORT")]
    metrics: Option<SocketAddr>,
    /// Return once it is mounted, and go on in the background
    #[arg(long)]
    daemon: bool,
    /// Append the log to this file. Without it a daemon keeps none
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// This process is the daemon that --daemon starts.
    #[arg(long, hide = true)]
    detached: bool,
    /// This process is a supervisor's server.
    #[arg(long, hide = true)]
    serve: bool,
    #[command(flatten)]
    tether: Tether,
    #[command(flatten)]
    local: local::Flags,
}

pub fn run(mut args: Args, config: &config::Flag) -> Result<()> {
    let is_snapshot = sluicefs_client::split_name(&args.filesystem).1.is_some();
    ensure!(
        !is_snapshot || !args.local.write_back,
        "a snapshot is read-only; leave --write-back out"
    );
    args.read_only |= is_snapshot;
    if args.serve {
        return server::run(&args, config);
    }
    if args.daemon && !args.detached {
        return start_daemon();
    }
    let (client, config_path) = (config.client()?, std::path::absolute(config.client_path()?)?);
    sluicefs_mount::check_available()?;
    let path = mount_point(&args.path)?;
    args.local.check(&client, &path)?;
    let log = args.log.as_deref().or(args.detached.then_some(Path::new("/dev/null")));
    let open = |path: &Path| {
        let file = File::options().append(true).create(true).open(path);
        file.with_context(|| format!("can't write the log {}", path.display()))
    };
    let log = log.map(open).transpose()?;
    args.tether.tie()?;
    let is_lasting =
        config_path.canonicalize().is_ok_and(|real| real.is_file() && !real.starts_with(&path));
    ensure!(
        is_lasting,
        "the mount reads {} again whenever its server is replaced; give a file outside the mount point",
        config_path.display()
    );
    let (program, cluster) = (program()?, client.connect_briefly()?);
    let record = block_on(cluster.describe_filesystem(&args.filesystem))?;
    args.read_only |= cluster.token().is_some_and(|token| token.read_only);
    ensure!(
        !args.read_only || !args.local.write_back,
        "the token is read-only; leave --write-back out"
    );
    drop(cluster);
    if let Some(address) = args.metrics {
        TcpListener::bind(address).with_context(|| format!("can't serve metrics on {address}"))?;
    }
    let (claim, local_flags) = args.local.settle(&client, record.nonce)?;

    let signals = Signals::new(STOP_SIGNALS.into_iter().chain([SIGUSR2]))?;
    if args.detached {
        rustix::process::setsid()?;
        std::env::set_current_dir("/")?;
    }
    process::start_logging()?;
    let mut arguments =
        vec!["mount".into(), "--serve".into(), "--config".into(), config_path.into_os_string()];
    arguments.extend(args.read_only.then(|| "--read-only".into()));
    arguments.extend(args.direct_reads.map(|size| format!("--direct-reads={}", size.0).into()));
    arguments.extend(args.metrics.map(|address| format!("--metrics={address}").into()));
    arguments.extend(local_flags);
    arguments.extend(["--".into(), args.filesystem.clone().into(), path.clone().into()]);
    let connection =
        Connection::new(&args.filesystem, &path, args.read_only, getrandom::u64()?.max(1))?;
    let announce = || {
        log.as_ref().map(rustix::stdio::dup2_stderr).transpose()?;
        // Whoever started this may be waiting for the line, or may have gone.
        _ = writeln!(
            io::stdout(),
            "mounted {} on {}",
            args.filesystem,
            printable(path.as_os_str().as_encoded_bytes())
        );
        if args.detached {
            rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
        }
        Ok(())
    };
    let (patience, drains) = (client.options().timeout, claim.is_some());
    Supervisor { connection, path: &path, program, arguments, log: log.as_ref(), patience, drains }
        .run(signals, announce)
}

/// This program by the name that it was run by, so that an upgrade can be a change of a symbolic link.
fn program() -> Result<PathBuf> {
    let (real, name) = (std::env::current_exe()?, std::env::args_os().next().unwrap_or_default());
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let folders = [PathBuf::new()].into_iter().chain(std::env::split_paths(&folders));
    let mut paths = folders.filter_map(|folder| std::path::absolute(folder.join(&name)).ok());
    Ok(paths.find(|path| path.canonicalize().is_ok_and(|found| found == real)).unwrap_or(real))
}

/// Clears away a dead mount, and returns the folder's real path.
pub fn mount_point(path: &Path) -> Result<PathBuf> {
    let shown = path.display();
    if sluicefs_mount::is_dead(path) {
        sluicefs_mount::detach(path)
            .with_context(|| format!("can't clear the dead mount on {shown}"))?;
    }
    match path.canonicalize() {
        Ok(real) => {
            ensure!(real.is_dir(), "{shown} is not a folder; name a folder to mount on");
            ensure!(
                !sluicefs_mount::is_mounted(&real),
                "{shown} has a mount on it already; unmount that first"
            );
            Ok(real)
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("{shown} does not exist; make the folder first")
        }
        Err(error) => Err(error).with_context(|| format!("can't mount on {shown}")),
    }
}

/// Runs this same command again, detached, and waits for its first line. Until then its errors
/// come here.
fn start_daemon() -> Result<()> {
    let mut arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let end_of_flags = arguments.iter().position(|word| word == "--").unwrap_or(arguments.len());
    arguments.insert(end_of_flags, "--detached".into());
    let mut command = Command::new(program()?);
    let mut daemon = command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut line = String::new();
    if BufReader::new(daemon.stdout.take().expect("it is piped")).read_line(&mut line)? == 0 {
        daemon.wait()?;
        return Err(crate::Reported.into());
    }
    Ok(io::stdout().write_all(line.as_bytes())?)
}
