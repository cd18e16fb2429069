//! `sluicefs node recover`: going on after a quorum has been lost for good.

use std::collections::BTreeSet;
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use sluicefs_meta::Folder;
use sluicefs_proto::id::{GroupId, NodeId};

use crate::config;
use crate::text::say;

const KNOCK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The nodes that will never come back. Give every survivor the same list
    #[arg(long, value_name = "ID,ID", value_delimiter = ',', required = true)]
    lost: Vec<u64>,
    /// Do it, accepting that changes which only those nodes had recorded are lost
    #[arg(long)]
    accept_data_loss: bool,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let config = config.node()?;
    let lost: BTreeSet<NodeId> = args.lost.iter().copied().map(NodeId).collect();
    ensure!(
        !lost.contains(&NodeId(config.id)),
        "--lost names node {}, whose config this is",
        config.id
    );
    let folder = Folder::existing(&config.path(&config.metadata), NodeId(config.id))?;
    let groups = folder.members()?;
    for node in &lost {
        let is_member =
            groups.iter().any(|(_, it)| it.voters.contains(node) || it.learners.contains(node));
        ensure!(
            is_member,
            "node {node} is no member of this cluster, or has been written off already"
        );
        let Some(address) = config.nodes.get(&node.0) else {
            bail!(
                "[nodes] lacks node {node}; add `{node} = \"HOST:PORT\"`, so that it can be seen to be gone"
            );
        };
        let is_there = TcpStream::connect_timeout(&address.0, KNOCK_TIMEOUT).is_ok();
        ensure!(
            !is_there,
            "node {node} answers at {address}; stop it for good, or leave it out of --lost"
        );
    }

    let mut is_needed = false;
    for (group, members) in groups.iter().filter(|(_, members)| !members.voters.is_empty()) {
        let name = if *group == GroupId::CLUSTER {
            "the cluster".into()
        } else {
            format!("filesystem {group}")
        };
        let (left, all) =
            (members.voters.iter().filter(|it| !lost.contains(it)).count(), members.voters.len());
        ensure!(
            left > 0 || *group != GroupId::CLUSTER,
            "every voter of the cluster is in --lost, so it can't be recovered"
        );
        is_needed |= left <= all / 2;
        say(format_args!(
            "{name}: {left} of {all} voters left{}",
            if left <= all / 2 { ", no quorum" } else { "" }
        ))?;
    }
    if !args.accept_data_loss {
        ensure!(
            is_needed,
            "no group here has lost its quorum; use `sluicefs node remove`, unless another survivor's has"
        );
        bail!(
            "nothing was changed; stop every client and node, then run this on each survivor with --accept-data-loss"
        );
    }
    folder.write_off(&lost.into_iter().collect::<Vec<_>>())?;
    say(format_args!(
        "node {} will go on without them; start the survivors, then run `sluicefs fsck`",
        config.id
    ))
}
