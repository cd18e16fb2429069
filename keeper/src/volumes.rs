//! Carrying out the changes to this node's volumes that the cluster has recorded.

use std::time::Duration;

use futures::executor::block_on;
use sluicefs_client::{Cluster, Result};
use sluicefs_proto::id::NodeId;
use sluicefs_proto::message::PlacedVolume;
use sluicefs_proto::message::change_volume::{Change, Settle};

const INTERVAL: Duration = Duration::from_secs(1);

/// Never returns. `carry_out` makes the device agree with a record, and may block for minutes, so
/// this needs a thread of its own. It is called again if the node dies before the change is settled.
pub fn keep_volumes(
    cluster: &Cluster,
    node: NodeId,
    carry_out: impl Fn(&PlacedVolume) -> std::result::Result<(), String>,
) -> ! {
    let round = || -> Result<bool> {
        let waiting = block_on(cluster.volumes_waiting_for(node.0))?;
        for placed in &waiting {
            let failure = carry_out(placed).err().unwrap_or_default();
            let settle = Change::Settle(Settle { revision: placed.revision, failure });
            block_on(cluster.change_volume(placed.spec(), settle))?;
        }
        Ok(!waiting.is_empty())
    };
    loop {
        match round() {
            Ok(true) => continue,
            Ok(false) => {}
            Err(error) => tracing::debug!("can't look after volumes for now: {error}"),
        }
        std::thread::sleep(INTERVAL);
    }
}
