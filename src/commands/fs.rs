//! `sluicefs fs`.

use std::collections::BTreeSet;
use std::io::{self, Write};

use anyhow::Result;
use futures::executor::block_on;
use sluicefs_client::Cluster;
use sluicefs_proto::id::FilesystemId;
use sluicefs_proto::message::{CreateFilesystem, Filesystem, Protection};
use sluicefs_proto::standing::Standings;

use super::status::{describe_settled, filesystem_rows, print_filesystems};
use crate::config::{self, Size};
use crate::text::{notice, print_json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a filesystem, whose root belongs to you
    Create {
        /// Letters, digits, '-', '_' and '.'
        name: String,
        /// The most file data that it may hold
        #[arg(long, value_name = "SIZE")]
        quota: Option<Size>,
        /// Copies (1x, 2x or 3x), or data and parity slices (2+1 up to 16+4) [default: 3x, or a copy on each node if there are fewer]
        #[arg(long, value_name = "P")]
        protection: Option<Protection>,
    },
    /// List the filesystems
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(command: Command, config: &config::Flag) -> Result<()> {
    let cluster = config.client()?.connect_briefly()?;
    match command {
        Command::Create { name, quota, protection } => {
            let made = create(&cluster, name, quota, protection)?;
            block_on(cluster.summarize(FilesystemId(made.id).into()))?;
            let protection = made.protection.unwrap_or_default();
            let standings = Standings::new(&block_on(cluster.describe())?.nodes);
            let staying = standings.0.values().filter(|it| it.is_staying());
            let nodes: BTreeSet<u64> = staying.map(|it| it.node).collect();
            if protection.spare_shards() > 0 && nodes.len() <= protection.total_shards as usize {
                notice(format_args!(
                    "protection {protection} uses all {} nodes, so none is spare to rebuild a lost one on; see `sluicefs node add`",
                    nodes.len()
                ));
            }
            Ok(writeln!(io::stdout(), "created {} with protection {protection}", made.name)?)
        }
        Command::List { json } => {
            let rows = filesystem_rows(&cluster, &describe_settled(&cluster)?);
            if json { print_json(&rows) } else { Ok(print_filesystems(&mut io::stdout(), &rows)?) }
        }
    }
}

pub fn create(
    cluster: &Cluster,
    name: String,
    quota: Option<Size>,
    protection: Option<Protection>,
) -> sluicefs_client::Result<Filesystem> {
    block_on(cluster.create_filesystem(CreateFilesystem {
        name,
        protection,
        quota_bytes: quota.map_or(0, |quota| quota.0),
        root_uid: rustix::process::geteuid().as_raw(),
        root_gid: rustix::process::getegid().as_raw(),
        ..CreateFilesystem::default()
    }))
}
