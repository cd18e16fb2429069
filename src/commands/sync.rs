//! `sluicefs sync`.

use std::ffi::OsString;
use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use sluicefs_client::MountIdentity;
use sluicefs_sync::{Action, ClusterEnd, End, Filter, Observer, Options, Pattern, Shard, Summary};

use crate::config::{self, Size};
use crate::location::{Location, Remotes};
use crate::process::STOP_SIGNALS;
use crate::text::{notice, printable, progress_bar, say, size};

const MIN_RATE: Size = Size(100_000);

#[derive(clap::Args)]
pub struct Args {
    /// The folder to read: a local path, or FILESYSTEM:/path
    source: OsString,
    /// The folder that is to hold the same. It is made if it is missing
    destination: OsString,
    /// Take only what matches one of these, such as '*.safetensors' or /train/
    #[arg(long, value_name = "PATTERN")]
    include: Vec<Pattern>,
    /// Leave out what matches, and never delete it
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<Pattern>,
    /// Delete what the source lacks, once all else has succeeded
    #[arg(long)]
    delete: bool,
    /// Print what would be done, and change nothing
    #[arg(short = 'n', long, alias = "dryrun")]
    dry_run: bool,
    /// Compare both ends byte for byte, change nothing, and fail if they differ
    #[arg(long)]
    verify: bool,
    /// Compare the bytes of files that have the same size and time, and copy those that differ
    #[arg(short, long)]
    checksum: bool,
    /// Do only part I of N, from 0. Other hosts do the other parts
    #[arg(long, value_name = "I/N", default_value = "0/1", hide_default_value = true)]
    shard: Shard,
    /// Read at most this much a second
    #[arg(long, value_name = "SIZE")]
    rate: Option<Size>,
    /// How many files to work on at once
    #[arg(short, long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: u16,
    /// Leave copies with your own user and group
    #[arg(long)]
    no_owners: bool,
    /// Leave extended attributes and ACLs alone
    #[arg(long)]
    no_xattrs: bool,
    /// Print each thing that is done
    #[arg(short, long)]
    verbose: bool,
}

struct Terminal {
    bar: ProgressBar,
    prints_actions: bool,
}

impl Observer for Terminal {
    fn will_read(&self, bytes: u64) {
        self.bar.set_length(bytes);
        self.bar.reset();
    }

    fn has_read(&self, bytes: u64) {
        self.bar.inc(bytes);
    }

    fn acted(&self, action: Action, path: &[u8]) {
        if self.prints_actions {
            // The last line fails too, and says why.
            _ = self.bar.suspend(|| say(format_args!("{:6} {}", action.verb(), printable(path))));
        }
    }

    fn failed(&self, verb: &str, path: &[u8], cause: &io::Error) {
        let path = if path.is_empty() { "the destination".into() } else { printable(path) };
        self.bar.suspend(|| notice(format_args!("can't {verb} {path}: {cause}")));
    }
}

fn end(location: &Location, remotes: &mut Remotes, config: &config::Flag) -> Result<End> {
    Ok(match location {
        Location::Local(path) => {
            End::Local(std::path::absolute(path).context("a folder's path is empty")?)
        }
        Location::Remote { path, .. } if path.starts_with(b"//") => {
            bail!("{location} is a URL; give a local folder or FILESYSTEM:/path")
        }
        Location::Remote { filesystem, path } => {
            let remote = remotes.open(filesystem)?;
            End::Cluster(ClusterEnd {
                filesystem: remote.filesystem.clone(),
                caller: remote.caller.clone(),
                identity: MountIdentity::new(
                    filesystem,
                    &config.client()?,
                    config.client_path()?.into(),
                ),
                path: path.clone(),
            })
        }
    })
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    ensure!(
        args.rate.is_none_or(|rate| rate.0 >= MIN_RATE.0),
        "--rate is too low; give at least {MIN_RATE}"
    );
    let options = Options {
        filter: Filter::new(args.include.clone(), args.exclude.clone()),
        shard: args.shard,
        deletes: args.delete,
        compares_bytes: args.checksum || args.verify,
        is_dry: args.dry_run || args.verify,
        keeps_owners: !args.no_owners,
        keeps_xattrs: !args.no_xattrs,
        bytes_per_second: args.rate.and_then(|rate| NonZeroU64::new(rate.0)),
        threads: usize::from(args.jobs).try_into()?,
    };
    let [source, destination] =
        [&args.source, &args.destination].map(|it| Location::from(it.clone()));
    let (mut remotes, began) = (Remotes::new(config), Instant::now());
    remotes.manner.leases = true;
    let (from, to) =
        (end(&source, &mut remotes, config)?, end(&destination, &mut remotes, config)?);

    // The first signal lets it save its work and give its leases back. A second ends it at once.
    let interrupt = Arc::new(AtomicBool::new(false));
    for signal in STOP_SIGNALS.into_iter().filter(|&signal| !crate::process::is_ignored(signal)) {
        signal_hook::flag::register_conditional_default(signal, Arc::clone(&interrupt))?;
        signal_hook::flag::register(signal, Arc::clone(&interrupt))?;
    }
    let terminal = Terminal { bar: progress_bar(), prints_actions: args.verbose || options.is_dry };
    let summary = sluicefs_sync::run((&from, &to), &options, &terminal, &interrupt);
    terminal.bar.finish_and_clear();
    conclude(args, summary.with_context(|| format!("can't sync {source} to {destination}"))?, began)
}

fn conclude(args: &Args, summary: Summary, began: Instant) -> Result<()> {
    let Summary { copied, copied_bytes, updated, deleted, unchanged, failed, withheld } = summary;
    let (bytes, differences) = (size(copied_bytes), copied + updated + deleted + withheld);
    if args.verify {
        ensure!(differences == 0, "the ends differ in {differences} of their paths");
        ensure!(failed == 0, "{failed} of the paths could not be compared, or differ in kind");
        return say(format_args!("the ends are the same: {unchanged} compared"));
    } else if args.dry_run {
        say(format_args!(
            "would copy {copied} ({bytes}), update {updated} and delete {deleted}; {unchanged} unchanged"
        ))?;
    } else {
        let seconds = began.elapsed().as_secs_f64();
        say(format_args!(
            "copied {copied} ({bytes}), updated {updated} and deleted {deleted} in {seconds:.1} s; {unchanged} unchanged"
        ))?;
    }
    ensure!(
        withheld == 0,
        "{failed} failed, so the {withheld} that the source lacks were not deleted"
    );
    ensure!(failed == 0, "{failed} failed");
    Ok(())
}
