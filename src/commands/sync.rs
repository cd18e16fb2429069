//! `sluicefs sync`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use sluicefs_sync::s3::{self, S3End, Version};
use sluicefs_sync::{End, Options, Shard, Summary};

use crate::bucket::{LockFlags, StoreFlags};
use crate::config;
use crate::location::{Location, Remotes};
use crate::text::say;
use crate::transfer::{self, RateFlag};

#[derive(clap::Args)]
pub struct Args {
    /// The folder to read: a local path, FILESYSTEM:/path or s3://BUCKET/PREFIX
    source: OsString,
    /// The folder that is to hold the same. It is made if it is missing
    destination: OsString,
    #[command(flatten)]
    transfer: transfer::Flags,
    /// Delete what the source lacks, once all else has succeeded
    #[arg(long)]
    delete: bool,
    /// Compare both ends byte for byte, change nothing, and fail if they differ
    #[arg(long)]
    verify: bool,
    /// Compare the bytes of files that have the same size and time, and copy those that differ
    #[arg(short, long)]
    checksum: bool,
    /// Do only part I of N, from 0. Other hosts do the other parts
    #[arg(long, value_name = "I/N", default_value = "0/1", hide_default_value = true)]
    shard: Shard,
    #[command(flatten)]
    rate: RateFlag,
    /// Leave copies with your own user and group
    #[arg(long)]
    no_owners: bool,
    /// Leave extended attributes and ACLs alone
    #[arg(long)]
    no_xattrs: bool,
    /// Read a filesystem as it changes, and not from a snapshot
    #[arg(long)]
    no_snapshot: bool,
    #[command(flatten)]
    store: StoreFlags,
    #[command(flatten)]
    lock: LockFlags,
    /// After an upload, write each object's path, version id and ETag to this file
    #[arg(long, value_name = "FILE", conflicts_with = "dry_run")]
    versions: Option<PathBuf>,
    /// Fetch the versions that such a file names, and not the newest
    #[arg(long, value_name = "FILE")]
    from_versions: Option<PathBuf>,
    /// Fetch this version of the one object that the source names
    #[arg(long, value_name = "ID", conflicts_with_all = ["from_versions", "delete"])]
    version_id: Option<String>,
    /// Leave symbolic links and special files out of an upload, with no complaint
    #[arg(long)]
    skip_links: bool,
    /// Don't check objects by their ETags, for a store where those are not MD5 digests
    #[arg(long)]
    ignore_etags: bool,
}

fn is_url(text: &OsStr) -> bool {
    text.as_bytes().get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"s3://"))
}

impl Args {
    fn check_flags(&self) -> Result<()> {
        let (fetches, uploads) = (is_url(&self.source), is_url(&self.destination));
        let is_for_uploads =
            self.lock.retention().is_some() || self.versions.is_some() || self.skip_links;
        ensure!(
            uploads || !is_for_uploads,
            "--retain, --versions and --skip-links need an s3:// destination"
        );
        ensure!(
            fetches || self.from_versions.is_none() && self.version_id.is_none(),
            "--from-versions and --version-id need an s3:// source"
        );
        ensure!(
            fetches || uploads || self.store == StoreFlags::default(),
            "neither end is in a bucket; write s3://BUCKET/PREFIX"
        );
        Ok(())
    }

    fn bucket(&self, url: &OsStr) -> Result<S3End> {
        let mut store = self.store.store(url.to_str().context("a key must be UTF-8")?)?;
        let read = |path: &PathBuf| {
            let all = File::open(path).and_then(|file| Version::decode_all(BufReader::new(file)));
            all.with_context(|| format!("can't read {}", path.display()))
        };
        let mut versions = self.from_versions.as_ref().map(read).transpose()?;
        if self.version_id.is_some() {
            ensure!(
                !store.prefix.is_empty() && !url.as_bytes().ends_with(b"/"),
                "--version-id needs one object's URL"
            );
            store.prefix.pop();
            let path = store.prefix.split_off(store.prefix.rfind('/').map_or(0, |slash| slash + 1));
            versions =
                Some(vec![Version { path, version_id: self.version_id.clone(), etag: None }]);
        }
        let (retention, ignores_etags, skips_links) =
            (self.lock.retention(), self.ignore_etags, self.skip_links);
        Ok(S3End { store, versions, retention, ignores_etags, skips_links, last: None })
    }

    /// Returns it with its name.
    fn end(&self, text: &OsStr, remotes: &mut Remotes) -> Result<(End, String)> {
        if is_url(text) {
            return self.bucket(text).map(|end| (End::S3(end.clone()), s3::url(&end.store)));
        }
        let mut location = Location::from(text.to_owned());
        let name = location.to_string();
        if is_url(&self.destination) && !self.no_snapshot {
            location = remotes
                .see_through(location, true)
                .context("can't take a snapshot to upload from; --no-snapshot does without")?;
        }
        Ok((remotes.end(&location)?, name))
    }
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    args.check_flags()?;
    let common = args.transfer.options()?;
    let options = Options {
        reads_live: args.no_snapshot,
        shard: args.shard,
        deletes: args.delete,
        compares_bytes: args.checksum || args.verify,
        is_dry: common.is_dry || args.verify,
        keeps_owners: !args.no_owners,
        keeps_xattrs: !args.no_xattrs,
        bytes_per_second: args.rate.bytes_per_second()?,
        ..common
    };
    let (mut remotes, mut terminal) =
        (Remotes::with_leases(config), args.transfer.terminal(&options));
    let (from, source) = args.end(&args.source, &mut remotes)?;
    let (to, destination) = args.end(&args.destination, &mut remotes)?;
    // An earlier record stays until there is a whole new one.
    let unwritable =
        || format!("can't write {}", args.versions.clone().unwrap_or_default().display());
    let record =
        args.versions.as_ref().map(|path| File::options().append(true).create(true).open(path));
    let record = record.transpose().with_context(unwritable)?;
    terminal.versions = record.is_some().then(Default::default);

    let summary = terminal
        .watch(|interrupt| sluicefs_sync::run((&from, &to), &options, &terminal, interrupt));
    let summary = summary.with_context(|| format!("can't sync {source} to {destination}"))?;
    if args.verify { judge(summary) } else { terminal.conclude(&options, summary) }?;
    if let Some((mut file, all)) = record.zip(terminal.versions) {
        // A pipe has no length.
        _ = file.set_len(0);
        file.write_all(Version::encode_all(all.into_inner()).as_bytes())
            .with_context(unwritable)?;
    }
    Ok(())
}

fn judge(
    Summary { copied, updated, deleted, unchanged, failed, withheld, .. }: Summary,
) -> Result<()> {
    let differences = copied + updated + deleted + withheld;
    ensure!(differences == 0, "the ends differ in {differences} of their paths");
    ensure!(failed == 0, "{failed} of the paths could not be compared, or differ in kind");
    say(format_args!("the ends are the same: {unchanged} compared"))
}
