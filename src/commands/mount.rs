//! `sluicefs mount`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use futures::executor::block_on;
use signal_hook::iterator::Signals;
use sluicefs_client::{Filesystem, Manner, MountIdentity};
use sluicefs_mount::Mount;

use crate::config;
use crate::process::{self, STOP_SIGNALS, Tether};
use crate::text::printable;

#[derive(clap::Args)]
pub struct Args {
    /// The filesystem's name
    filesystem: String,
    /// The folder to mount it on
    path: PathBuf,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
    /// Return once it is mounted, and go on in the background
    #[arg(long)]
    daemon: bool,
    /// Append the log to this file. Without it a daemon keeps none
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// This process is the daemon that --daemon starts.
    #[arg(long, hide = true)]
    detached: bool,
    #[command(flatten)]
    tether: Tether,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    if args.daemon && !args.detached {
        return start_daemon();
    }
    let (client, config_path) = (config.client()?, std::path::absolute(config.client_path()?)?);
    sluicefs_mount::check_available()?;
    let path = mount_point(&args.path)?;
    let log = args.log.as_deref().or(args.detached.then_some(Path::new("/dev/null")));
    let open = |path: &Path| {
        let file = File::options().append(true).create(true).open(path);
        file.with_context(|| format!("can't write the log {}", path.display()))
    };
    let log = log.map(open).transpose()?;
    args.tether.tie()?;
    process::raise_open_file_limit();

    let (cluster, manner) =
        (block_on(client.connect())?, Manner { leases: true, read_only: args.read_only });
    let filesystem = block_on(Filesystem::open_with(&cluster, &args.filesystem, manner))?;
    let identity = MountIdentity::new(&args.filesystem, &client, config_path);
    let served = serve(args, &filesystem, &identity, &path, log);
    block_on(filesystem.leave());
    served
}

fn serve(
    args: &Args,
    filesystem: &Filesystem,
    identity: &MountIdentity,
    path: &Path,
    log: Option<File>,
) -> Result<()> {
    let mut signals = Signals::new(STOP_SIGNALS)?;
    if args.detached {
        rustix::process::setsid()?;
        std::env::set_current_dir("/")?;
    }
    let mount = Mount::new(filesystem.clone(), identity, path)?;
    log.as_ref().map(rustix::stdio::dup2_stderr).transpose()?;
    process::start_logging()?;
    let unmounted = signals.handle();
    let server = std::thread::spawn(move || {
        let served = mount.serve();
        unmounted.close();
        served
    });
    // Whoever started this may be waiting for the line, or may have gone.
    let _ = writeln!(
        io::stdout(),
        "mounted {} on {}",
        args.filesystem,
        printable(path.as_os_str().as_encoded_bytes())
    );
    if args.detached {
        rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    }

    match signals.forever().next() {
        Some(_) => sluicefs_mount::detach(path)
            .with_context(|| format!("can't unmount {}", path.display())),
        None => Ok(server.join().expect("a panic aborts")?),
    }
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
    let mut command = Command::new(std::env::current_exe()?);
    let mut daemon = command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut line = String::new();
    if BufReader::new(daemon.stdout.take().expect("it is piped")).read_line(&mut line)? == 0 {
        daemon.wait()?;
        return Err(crate::Reported.into());
    }
    Ok(io::stdout().write_all(line.as_bytes())?)
}
