//! `sluicefs cp`. It lists the whole source first, so that it knows the total and so that a folder
//! can be copied into itself. Each file gets its name only once it is whole.

pub mod destination;
pub mod source;

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;

use self::destination::{Destination, Folder};
use self::source::{Item, Kind};
use crate::config;
use crate::location::{Location, Remotes};
use crate::text::{notice, printable, progress_bar};

#[derive(clap::Args)]
pub struct Args {
    /// Files or folders, each a local path or FILESYSTEM:/path
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<OsString>,
    /// The copy's name, or a folder to put it in
    destination: OsString,
    /// How many files to copy at once
    #[arg(short, long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: u16,
    /// Folders are always copied with all that they hold.
    #[arg(short, short_alias = 'R', long, hide = true)]
    recursive: bool,
}

/// The progress of a copy, and the count of what has failed.
pub struct Report {
    bar: ProgressBar,
    failures: AtomicUsize,
}

impl Report {
    pub fn new() -> Self {
        Self { bar: progress_bar(), failures: AtomicUsize::new(0) }
    }

    pub fn fail(&self, error: &anyhow::Error) {
        self.failures.fetch_add(1, Ordering::Relaxed);
        self.bar.suspend(|| notice(format_args!("{error:#}")));
    }

    pub fn check<T>(&self, item: &Item, result: Result<T>) -> Option<T> {
        let named = result.with_context(|| format!("can't copy {}", printable(&item.path)));
        named.inspect_err(|error| self.fail(error)).ok()
    }

    pub fn conclude(self, items: usize) -> Result<()> {
        self.bar.finish_and_clear();
        match self.failures.into_inner() {
            0 => Ok(()),
            // Its own line has said it all.
            1 if items == 1 => Err(crate::Reported.into()),
            failures => anyhow::bail!("{failures} files or folders were not copied; the rest were"),
        }
    }
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let mut remotes = Remotes::new(config);
    let target = Location::from(args.destination.clone());
    let Destination { folder, name } = Destination::find(&mut remotes, &target)?;
    ensure!(name.is_none() || args.sources.len() == 1, "{target} is not a folder; make it first");

    let (report, mut items) = (Report::new(), Vec::new());
    for source in args.sources.iter().cloned().map(Location::from) {
        let listed =
            source::list(&mut remotes, &source, name.as_deref(), &|error| report.fail(&error))?;
        items.extend(listed);
    }
    let mut taken = HashSet::new();
    let mut files = items.iter().filter(|item| item.kind != Kind::Folder);
    if let Some(twice) = files.find(|item| !taken.insert(&item.path)) {
        anyhow::bail!("two sources would both become {}; copy them apart", printable(&twice.path));
    }
    copy(&items, folder, args.jobs, &report);
    report.conclude(items.len())
}

/// Each folder comes before what it holds.
pub fn copy(items: &[Item], top: Folder, jobs: u16, report: &Report) {
    report.bar.set_length(items.iter().map(|item| item.size).sum());
    report.bar.reset();
    let (folder_items, others): (Vec<&Item>, _) =
        items.iter().partition(|item| item.kind == Kind::Folder);
    let mut folders: HashMap<&[u8], Folder> = HashMap::from([(&[][..], top)]);
    let mut made = Vec::new();
    for item in folder_items {
        // What lies beneath a folder that failed is left out with it.
        let Some(parent) = folders.get(item.parent()) else { continue };
        if let Some((folder, is_new)) = report.check(item, parent.enter(item.name())) {
            made.extend(is_new.then(|| (item, folder.clone())));
            folders.insert(&item.path, folder);
        }
    }

    let next = AtomicUsize::new(0);
    let work = || {
        while let Some(item) = others.get(next.fetch_add(1, Ordering::Relaxed)) {
            if let Some(folder) = folders.get(item.parent()) {
                report.check(item, folder.put(item, &|bytes| report.bar.inc(bytes)));
            }
        }
    };
    std::thread::scope(|scope| (0..jobs).for_each(|_| drop(scope.spawn(work))));

    // Last and innermost first, since filling a folder changes its time and may need its rights.
    for (item, folder) in made.into_iter().rev() {
        report.check(item, folder.finish(item));
    }
}
