//! `sluicefs stage`.

mod plain;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use sluicefs_proto::message::host_request::Kind;
use sluicefs_proto::message::{Pin, Stage, Staging};
use sluicefs_sync::Shard;

use crate::config::{self, Interval};
use crate::host::Host;
use crate::location::Location;
use crate::text::{moment, printable, progress_bar, say, size};

const DEFAULT_TTL: &str = "24h";

#[derive(clap::Args)]
pub struct Args {
    /// A folder or a file in a mount that has a cache, or FILESYSTEM:/path
    path: OsString,
    /// Pin it until `unstage --job` with this name
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    job: Option<String>,
    /// Pin it for this long [default: 24h, unless a job is named]
    #[arg(long, value_name = "TIME")]
    ttl: Option<Interval>,
    /// Take only every Nth file, in the order of their names, starting with number I, from 0
    #[arg(long, value_name = "I/N", default_value = "0/1", hide_default_value = true)]
    shard: Shard,
    /// Write plain files into this folder, and leave the cache alone
    #[arg(long, value_name = "DIR", conflicts_with_all = ["job", "ttl"])]
    to: Option<PathBuf>,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let location = Location::from(args.path.clone());
    if let Some(to) = &args.to {
        return plain::run(&location, to, args.shard, config);
    }
    let (host, began) = (Host::of(&args.path, config)?, Instant::now());
    let ttl = args.ttl.or(args.job.is_none().then(|| DEFAULT_TTL.parse().expect("it is a time")));
    let path = match &location {
        Location::Local(path) => std::path::absolute(path)?.into_os_string(),
        Location::Remote { .. } => args.path.clone(),
    };
    let pin = Pin {
        path: path.into_vec(),
        job: args.job.clone().unwrap_or_default(),
        expires: ttl.map_or(0, Interval::end_from_now),
        shard: args.shard.index,
        shards: args.shard.count,
        ..Pin::default()
    };
    let (stage, bar) = (Stage { id: getrandom::u64()?, pin: Some(pin.clone()) }, progress_bar());
    let staged = loop {
        let answer = host.ask(Kind::Stage(stage.clone())).map(|it| it.staging.unwrap_or_default());
        let Ok(Staging { is_done: false, bytes, found_bytes, fetched_bytes, .. }) = answer else {
            break answer;
        };
        bar.set_length(bytes);
        bar.set_position(found_bytes + fetched_bytes);
    };
    bar.finish_and_clear();
    let Staging { files, bytes, fetched_bytes, .. } =
        staged.with_context(|| format!("can't stage {location}"))?;
    let until = match pin.expires {
        0 => format!("`sluicefs unstage --job {}`", printable(pin.job.as_bytes())),
        expires => moment(expires),
    };
    say(format_args!(
        "staged {files} files of {}, of which {} was fetched, in {:.1} s; pinned until {until}",
        size(bytes),
        size(fetched_bytes),
        began.elapsed().as_secs_f64()
    ))
}
