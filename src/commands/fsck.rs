//! `sluicefs fsck`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use futures::executor::block_on;
use sluicefs_client::InodeId;
use sluicefs_keeper::fsck::{Depth, Fault, Totals, check};

use crate::config;
use crate::location::Remotes;
use crate::text::{printable, say, size};

#[derive(clap::Args)]
pub struct Args {
    /// Its name, or NAME@SNAPSHOT
    filesystem: String,
    /// Check that each shard is there, without reading all of it
    #[arg(long)]
    quick: bool,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let name = args.filesystem.trim_end_matches([':', '/']);
    let remote = Remotes::new(config).open(name)?;
    let root = InodeId(block_on(remote.filesystem.stat(InodeId::ROOT))?.id);
    let (mut faults, mut printed) = (0_u64, Ok(()));
    let print = |path: &[u8], fault| {
        faults += u64::from(!matches!(fault, Fault::Undrained(_)));
        let why = match fault {
            Fault::Records(why) => format!("damaged: {why}"),
            Fault::Lost(bytes) => format!("damaged: up to {} of it is lost", size(bytes)),
            Fault::OutOfReach(bytes) => {
                format!("unreadable: {} of it is on devices that are down", size(bytes))
            }
            Fault::Undrained(bytes) => {
                format!("undrained: {} of it is only on the host that wrote it", size(bytes))
            }
        };
        if printed.is_ok() {
            printed = writeln!(io::stdout(), "{name}:{}: {why}", printable(path));
        }
    };
    let depth = if args.quick { Depth::Quick } else { Depth::Full };
    let Totals { directories, files, bytes, bad_shards, unreached_shards } =
        block_on(check(remote.filesystem.cluster(), (remote.filesystem.id(), root), depth, print))?;
    printed?;
    say(format_args!(
        "checked {files} files of {} in {} folders: {bad_shards} bad shards, {unreached_shards} out of reach",
        size(bytes),
        directories + 1
    ))?;
    ensure!(
        faults == 0,
        "{faults} files can't be read whole; bring back what is down, then restore or delete the rest"
    );
    Ok(())
}
