//! What the commands that run a sync share: their flags, their progress and their last line.

use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use parking_lot::Mutex;
use sluicefs_sync::s3::Version;
use sluicefs_sync::{Action, End, Filter, Observer, Options, Pattern, Summary};

use crate::config::Size;
use crate::text::{notice, printable, progress_bar, say, size};

const MIN_RATE: Size = Size(100_000);

#[derive(clap::Args)]
pub struct RateFlag {
    /// Read at most this much a second
    #[arg(long, value_name = "SIZE")]
    rate: Option<Size>,
}

impl RateFlag {
    pub fn bytes_per_second(&self) -> Result<Option<NonZeroU64>> {
        ensure!(
            self.rate.is_none_or(|rate| rate.0 >= MIN_RATE.0),
            "--rate is too low; give at least {MIN_RATE}"
        );
        Ok(self.rate.and_then(|rate| NonZeroU64::new(rate.0)))
    }
}

#[derive(clap::Args)]
#[group(id = "transfer")]
pub struct Flags {
    /// Take only what matches one of these, such as '*.safetensors' or /train/
    #[arg(long, value_name = "PATTERN")]
    include: Vec<Pattern>,
    /// Leave out what matches, and never delete it
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<Pattern>,
    /// Print what would be done, and change nothing
    #[arg(short = 'n', long, alias = "dryrun")]
    dry_run: bool,
    /// How many files to work on at once
    #[arg(short, long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: u16,
    /// Print each thing that is done
    #[arg(short, long)]
    verbose: bool,
}

impl Flags {
    pub fn options(&self) -> Result<Options> {
        let filter = Filter::new(self.include.clone(), self.exclude.clone());
        Ok(Options {
            filter,
            is_dry: self.dry_run,
            threads: usize::from(self.jobs).try_into()?,
            ..Options::default()
        })
    }

    pub fn terminal(&self, options: &Options) -> Terminal {
        Terminal { prints_actions: self.verbose || options.is_dry, ..Terminal::new() }
    }

    /// Runs a sync, and prints how it went. `what` ends a sentence that starts with "can't".
    pub fn run(&self, ends: (&End, &End), options: &Options, what: String) -> Result<()> {
        let terminal = self.terminal(options);
        let summary =
            terminal.watch(|interrupt| sluicefs_sync::run(ends, options, &terminal, interrupt));
        terminal.conclude(options, summary.with_context(|| format!("can't {what}"))?)
    }
}

pub struct Terminal {
    bar: ProgressBar,
    prints_actions: bool,
    began: Instant,
    /// Of the objects that hold the source's files, if they are wanted.
    pub versions: Option<Mutex<Vec<Version>>>,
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

    fn stored(&self, version: Version) {
        if let Some(all) = &self.versions {
            all.lock().push(version);
        }
    }
}

impl Terminal {
    pub fn new() -> Self {
        Self { bar: progress_bar(), prints_actions: false, began: Instant::now(), versions: None }
    }

    pub fn watch<T>(
        &self,
        work: impl FnOnce(&Arc<AtomicBool>) -> Result<T, sluicefs_sync::Error>,
    ) -> Result<T> {
        let ended = work(&crate::process::interrupt_flag()?);
        self.bar.finish_and_clear();
        Ok(ended?)
    }

    pub fn conclude(&self, options: &Options, summary: Summary) -> Result<()> {
        let Summary {
            copied,
            copied_bytes,
            shared_bytes,
            unchecked,
            updated,
            deleted,
            unchanged,
            failed,
            withheld,
        } = summary;
        let bytes = if shared_bytes > 0 {
            format!("{}, shared", size(shared_bytes))
        } else {
            size(copied_bytes)
        };
        if options.is_dry {
            say(format_args!(
                "would copy {copied} ({bytes}), update {updated} and delete {deleted}; {unchanged} unchanged"
            ))?;
        } else {
            let seconds = self.began.elapsed().as_secs_f64();
            say(format_args!(
                "copied {copied} ({bytes}), updated {updated} and deleted {deleted} in {seconds:.1} s; {unchanged} unchanged"
            ))?;
        }
        if unchecked > 0 {
            notice(format_args!(
                "{unchecked} of the objects had no digest to check them by; --verify reads both ends again"
            ));
        }
        ensure!(
            withheld == 0,
            "{failed} failed, so the {withheld} that the source lacks were not deleted"
        );
        ensure!(failed == 0, "{failed} failed");
        Ok(())
    }
}
