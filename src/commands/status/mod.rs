//! `sluicefs status`.

mod tables;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sluicefs_admin::status::{NodeRow, Status, gather};
use sluicefs_proto::limits::REPORT_INTERVAL;

use self::tables::print;
pub use self::tables::{print_filesystems, print_nodes};
use crate::config::{self, Interval};
use crate::text::JsonFlag;

/// Time for every node to report.
const SHORTEST_WAIT: Duration = REPORT_INTERVAL.saturating_mul(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    json: JsonFlag,
    /// First wait until the cluster is healthy and no data is on the move. Fail if that takes longer than this
    #[arg(long, value_name = "TIME")]
    wait: Option<Interval>,
}

pub fn run(args: &Args, config: &config::Flag) -> Result<()> {
    let cluster = config.client()?.connect_briefly()?;
    let (began, mut status) = (Instant::now(), gather(&cluster));
    let is_at_rest = |status: &Status| status.healthy && status.misplaced_chunks == 0;
    // A node that has just been stopped counts as up for a while, by its last report.
    let first_nodes = status.iter().flat_map(|status| &status.nodes);
    let mut first_uptimes = BTreeMap::from_iter(first_nodes.map(|node| (node.id, node.uptime_ms)));
    let mut is_stale =
        |node: &&NodeRow| *first_uptimes.entry(node.id).or_insert(node.uptime_ms) == node.uptime_ms;
    let mut is_current = |status: &Status| status.nodes.iter().filter(&mut is_stale).count() == 0;
    let mut has_healed = false;
    while !has_healed && args.wait.is_some_and(|wait| began.elapsed() < wait.0.max(SHORTEST_WAIT)) {
        std::thread::sleep(REPORT_INTERVAL / 2);
        status = gather(&cluster);
        has_healed = status.as_ref().is_ok_and(|status| is_current(status) && is_at_rest(status));
    }
    let status = status?;
    args.json.print(&status, |status| Ok(print(status)?))?;
    ensure!(args.wait.is_none() || has_healed, "the cluster has not healed in that time");
    Ok(())
}
