//! `sluicefs top`.

mod cluster;
mod mount;

use std::path::PathBuf;

use anyhow::Result;

use crate::config::{self, Interval};

#[derive(clap::Args)]
pub struct Args {
    /// Any place in a mount
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Rank the whole cluster's clients and users by their load instead. It needs an administrator's token
    #[arg(long, conflicts_with = "path")]
    cluster: bool,
    /// The time between looks
    #[arg(long, value_name = "TIME", default_value = "1s")]
    interval: Interval,
    /// Stop after this many
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Print a line of JSON for each
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    if args.cluster { cluster::run(args, config) } else { mount::run(args) }
}
