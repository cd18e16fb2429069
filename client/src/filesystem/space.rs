//! How full a filesystem is.

use super::{Client, Filesystem};
use crate::error::Result;

/// What a filesystem holds and can still take, in bytes of file data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    /// The quota, or what the devices could hold.
    pub total_bytes: u64,
    /// What could be written now.
    pub free_bytes: u64,
    /// Files, directories and links.
    pub files: u64,
}

impl Filesystem {
    /// How full it is.
    pub async fn space(&self) -> Result<Space> {
        self.0.space().await
    }
}

impl Client {
    pub async fn space(&self) -> Result<Space> {
        let cluster = &self.cluster;
        let (described, summary) =
            futures::try_join!(cluster.describe(), cluster.summarize(self.group))?;
        let nodes = described.nodes.iter();
        let devices = nodes.clone().flat_map(|status| &status.node).flat_map(|node| &node.devices);
        let raw_bytes: u64 = devices.map(|device| device.capacity_bytes).sum();
        let raw_used_bytes: u64 =
            nodes.flat_map(|node| &node.loads).map(|load| load.used_bytes).sum();

        let copies = u64::from(summary.protection.unwrap_or_default().total_shards.max(1));
        let usage = summary.usage.unwrap_or_default();
        let quota_bytes = Some(summary.quota_bytes).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
        let total_bytes = quota_bytes.min(raw_bytes / copies);
        let device_free_bytes = raw_bytes.saturating_sub(raw_used_bytes) / copies;
        let free_bytes = total_bytes.saturating_sub(usage.bytes).min(device_free_bytes);
        Ok(Space { total_bytes, free_bytes, files: usage.files })
    }
}
