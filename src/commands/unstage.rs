//! `sluicefs unstage`.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use sluicefs_proto::message::Unstage;
use sluicefs_proto::message::host_request::Kind;

use crate::config;
use crate::host::Host;
use crate::text::say;

#[derive(clap::Args)]
pub struct Args {
    /// What was staged. Without it, the job's pins in all this host's mounts are released
    #[arg(required_unless_present_any = ["job", "all"])]
    path: Option<OsString>,
    /// Only the pins of this job. It may have none
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    job: Option<String>,
    /// Whatever they are on. A PATH then only says which filesystem
    #[arg(long)]
    all: bool,
    /// Delete the copies too. Otherwise they stay until their room is needed
    #[arg(long)]
    evict: bool,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let hosts = match &args.path {
        Some(path) => vec![Host::of(path, config)?],
        None => Host::all_with_caches(),
    };
    let (mut released, mut failure) = (0, Ok(()));
    for host in hosts {
        let inode = if args.path.is_some() && !args.all { host.inode()? } else { 0 };
        let which = Unstage { inode, job: args.job.clone().unwrap_or_default(), evict: args.evict };
        failure =
            failure.and(host.ask(Kind::Unstage(which)).map(|answer| released += answer.released));
    }
    failure?;
    let may_be_none = args.job.is_some() || args.all;
    ensure!(released > 0 || may_be_none, "you have no pin on that; see `sluicefs cache status`");
    say(format_args!("released {released} {}", if released == 1 { "pin" } else { "pins" }))
}
