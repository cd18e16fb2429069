//! Ending a rolling upgrade.

use std::time::{Duration, Instant};

use futures::executor::block_on;
use serde::Serialize;
use sluicefs_client::{Cluster, Error, Result};
use sluicefs_proto::id::GroupId;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Done, Finalize};
use utoipa::ToSchema;

use crate::status::{self, Status};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const FOLLOW_WITHIN: Duration = Duration::from_secs(20);

#[derive(Serialize, ToSchema)]
pub struct Upgrade {
    /// The cluster's. A node whose version has it can be started, so until it is raised an upgrade can be rolled back.
    pub feature_level: u32,
    /// The highest that any node has, which finalizing raises it to.
    pub next_feature_level: u32,
    /// The nodes that are down or lack that level.
    pub waiting_for: Vec<u64>,
    /// The filesystems that have yet to follow the cluster's level.
    pub filesystems_behind: Vec<String>,
}

impl From<&Status> for Upgrade {
    fn from(Status { feature_level, nodes, filesystems, .. }: &Status) -> Self {
        let next =
            nodes.iter().filter_map(|node| node.feature_level).fold(*feature_level, u32::max);
        let lacking =
            nodes.iter().filter(|node| !node.up || node.feature_level.unwrap_or(1) < next);
        let behind = filesystems
            .iter()
            .filter(|it| it.feature_level.is_none_or(|level| level < *feature_level));
        Self {
            feature_level: *feature_level,
            next_feature_level: next,
            waiting_for: lacking.map(|node| node.id).collect(),
            filesystems_behind: behind.map(|it| it.name.clone()).collect(),
        }
    }
}

pub fn get(cluster: &Cluster) -> Result<Upgrade> {
    status::gather(cluster).map(|status| Upgrade::from(&status))
}

/// Returns once every filesystem has followed.
pub fn finalize(cluster: &Cluster) -> Result<Upgrade> {
    let (began, before) = (Instant::now(), get(cluster)?);
    let finalize = Finalize { feature_level: before.next_feature_level };
    block_on(cluster.call::<Done>(GroupId::CLUSTER, Ask::Finalize(finalize)))?;
    loop {
        let upgrade = get(cluster)?;
        match upgrade.filesystems_behind.first() {
            None => return Ok(upgrade),
            Some(name) if began.elapsed() > FOLLOW_WITHIN => {
                return Err(Error::NoAnswer {
                    waited: FOLLOW_WITHIN,
                    cause: format!("{name} has yet to follow"),
                });
            }
            Some(_) => std::thread::sleep(POLL_INTERVAL),
        }
    }
}
