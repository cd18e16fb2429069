//! The flags that give a mount a cache, and have it write back.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sluicefs_client::{Claim, Local, OriginalFiles, TierOptions, WriteBack};

use crate::config::{ClientConfig, Interval, Size};

const MIN_SIZE: Size = Size(1 << 20);
/// A stripe takes an eighth of the limit, and must hold any one write.
const MIN_LIMIT: Size = Size(16 << 20);
/// A chunk must go well within the time for which others wait for a drain that shows no progress.
const MIN_RATE: Size = Size(100_000);
/// An election must not be taken for a lost host.
const MIN_GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(next_help_heading = "The local tier")]
pub struct Flags {
    /// Keep copies of what is read in this folder. Repeat it for each drive [default: the config's cache_dir]
    #[arg(long = "cache-dir", value_name = "DIR")]
    cache_dirs: Vec<PathBuf>,
    /// The most that the copies take, on all drives together [default: all but 5% of each]
    #[arg(long, value_name = "SIZE")]
    cache_size: Option<Size>,
    /// Have close and fsync return once data is safe in the cache's folders, and drain it afterwards
    #[arg(long, conflicts_with = "read_only")]
    pub write_back: bool,
    /// Writers wait while this much has not drained [default: half of the drives]
    #[arg(long, value_name = "SIZE", requires = "write_back")]
    write_back_limit: Option<Size>,
    /// The most to drain in a second
    #[arg(long, value_name = "SIZE", requires = "write_back")]
    drain_rate: Option<Size>,
    /// Land changes in one order with only the mounts that give this name [default: with all that give none]
    #[arg(long, value_name = "NAME", requires = "write_back")]
    drain_group: Option<String>,
    /// How long this host may be silent before what waits for its drain is cancelled
    #[arg(long, value_name = "TIME", default_value = "30s")]
    drain_grace: Interval,
    /// The one that a server's supervisor has claimed.
    #[arg(long, hide = true)]
    drainer: Option<u64>,
}

impl Flags {
    fn tier(&self, config: &ClientConfig) -> Result<TierOptions> {
        let (configured, given) = (config.tier(), self.cache_dirs.iter().map(std::path::absolute));
        let folders = if self.cache_dirs.is_empty() {
            configured.folders
        } else {
            given.collect::<Result<_, _>>()?
        };
        Ok(TierOptions {
            folders,
            size_bytes: self.cache_size.map(|size| size.0).or(configured.size_bytes),
        })
    }

    pub fn check(&self, config: &ClientConfig, mount_point: &Path) -> Result<()> {
        let TierOptions { folders, .. } = self.tier(config)?;
        let wants_cache = self.write_back || self.cache_size.is_some();
        ensure!(!folders.is_empty() || !wants_cache, "that needs a cache; give --cache-dir too");
        let real = |folder: &PathBuf| {
            let in_real_parent =
                || Some(folder.parent()?.canonicalize().ok()?.join(folder.file_name()?));
            folder.canonicalize().ok().or_else(in_real_parent).unwrap_or_else(|| folder.clone())
        };
        let folders: Vec<PathBuf> = folders.iter().map(real).collect();
        for (place, folder) in folders.iter().enumerate() {
            let shown = folder.display();
            ensure!(
                !folder.starts_with(mount_point),
                "the cache {shown} would be inside the mount; give a local folder"
            );
            ensure!(
                !folders[..place].contains(folder),
                "the cache {shown} is given twice; give a folder on each drive"
            );
            if !folder.parent().is_none_or(Path::is_dir) {
                crate::text::notice(format_args!(
                    "the folder above {shown} does not exist; reads go to the nodes until it does"
                ));
            }
        }
        for (flag, size, least) in [
            ("--cache-size", self.cache_size, MIN_SIZE),
            ("--write-back-limit", self.write_back_limit, MIN_LIMIT),
            ("--drain-rate", self.drain_rate, MIN_RATE),
        ] {
            ensure!(
                size.is_none_or(|size| size.0 >= least.0),
                "{flag} is too small; give at least {least}"
            );
        }
        ensure!(
            self.drain_grace.0 >= MIN_GRACE,
            "--drain-grace is too short; give at least {}",
            Interval(MIN_GRACE)
        );
        Ok(())
    }

    /// For a supervisor: the claim that it must keep, and its servers' flags. `filesystem` is the nonce of its record.
    pub fn settle(
        &self,
        config: &ClientConfig,
        filesystem: u64,
    ) -> Result<(Option<Claim>, Vec<OsString>)> {
        let (tier, mut flags) = (self.tier(config)?, Vec::<OsString>::new());
        let claim = self.write_back.then(|| Claim::take(&tier, filesystem)).transpose()?;
        flags.extend(
            tier.folders.into_iter().flat_map(|folder| ["--cache-dir".into(), folder.into()]),
        );
        flags.extend(tier.size_bytes.map(|bytes| format!("--cache-size={bytes}").into()));
        if let Some(claim) = &claim {
            claim.share_with_children()?;
            let limit_bytes = self.write_back_limit.map_or(claim.drive_bytes / 2, |limit| limit.0);
            flags.extend([
                "--write-back".into(),
                format!("--drainer={}", claim.drainer).into(),
                format!("--write-back-limit={limit_bytes}").into(),
                format!("--drain-grace={}", self.drain_grace).into(),
            ]);
            flags.extend(self.drain_rate.map(|rate| format!("--drain-rate={}", rate.0).into()));
            flags.extend(
                self.drain_group.as_ref().map(|name| format!("--drain-group={name}").into()),
            );
        }
        Ok((claim, flags))
    }

    /// For a server, which has those flags.
    pub fn local(&self, filesystem: u64) -> Result<Local> {
        let tier = TierOptions {
            folders: self.cache_dirs.clone(),
            size_bytes: self.cache_size.map(|size| size.0),
        };
        let write_back = |drainer| {
            anyhow::Ok(WriteBack {
                originals: Arc::new(OriginalFiles::new(&tier, filesystem, drainer)),
                drainer,
                group: self.drain_group.clone().unwrap_or_default(),
                host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
                grace: self.drain_grace.0,
                limit_bytes: self.write_back_limit.context("a server needs --write-back-limit")?.0,
                bytes_per_second: self.drain_rate.map(|rate| rate.0),
                cancellation: None,
            })
        };
        Ok(Local { write_back: self.drainer.map(write_back).transpose()?, tier })
    }
}
