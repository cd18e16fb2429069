//! How full a filesystem is, and its quotas.

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{Accounts, Caller, GetQuotas, SetDetail, SetQuota, Summary, query};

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
    /// How many more a quota allows, if any limits them.
    pub free_files: Option<u64>,
}

impl Filesystem {
    /// It holds for every client once this has returned. It needs an administrator's token.
    pub async fn set_quota(&self, set: SetQuota) -> Result<()> {
        self.0.submit(&Caller::default(), Kind::SetQuota(set)).await.map(drop)
    }

    /// How full it is.
    pub async fn space(&self) -> Result<Space> {
        self.0.space().await
    }

    /// The same as the caller finds it at an inode: by the tightest quota of theirs, or of a directory above it.
    pub async fn space_at(&self, caller: &Caller, id: InodeId) -> Result<Space> {
        let (mut space, summary) = self.0.survey().await?;
        if !summary.has_quotas || self.0.rooted(id).is_frozen() {
            return Ok(space);
        }
        let ask = query::Kind::GetQuotas(GetQuotas { inode: id.0 });
        let mut room_bytes =
            space.total_bytes.saturating_sub(summary.usage.unwrap_or_default().bytes);
        for account in self.0.query::<Accounts>(caller, ask).await?.accounts {
            let (quota, usage) = (account.limits(), account.usage.unwrap_or_default());
            let (bytes, files) =
                (quota.bytes.saturating_sub(usage.bytes), quota.files.saturating_sub(usage.files));
            if quota.bytes > 0 && bytes <= room_bytes {
                (space.total_bytes, space.free_bytes, room_bytes) =
                    (quota.bytes, space.free_bytes.min(bytes), bytes);
            }
            if quota.files > 0 && space.free_files.is_none_or(|free| files <= free) {
                (space.files, space.free_files) = (usage.files, Some(files));
            }
        }
        Ok(space)
    }
}

impl Client {
    pub async fn space(&self) -> Result<Space> {
        Ok(self.survey().await?.0)
    }

    async fn survey(&self) -> Result<(Space, Summary)> {
        let cluster = &self.cluster;
        let summary = cluster.summarize_with(self.group, SetDetail::Omitted);
        let (described, summary) = futures::try_join!(cluster.describe_briefly(), summary)?;
        let protection = summary.protection.unwrap_or_default();
        let of_data = |raw_bytes: u64| {
            raw_bytes / u64::from(protection.total_shards.max(1))
                * u64::from(protection.data_shards)
        };
        let device_free_bytes =
            of_data(described.free_bytes).saturating_sub(summary.promised_bytes);
        let usage = summary.usage.unwrap_or_default();
        let quota_bytes = Some(summary.quota_bytes).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
        let total_bytes = quota_bytes.min(of_data(described.capacity_bytes));
        let free_bytes = total_bytes.saturating_sub(usage.bytes).min(device_free_bytes);
        let free_files =
            (summary.quota_files > 0).then(|| summary.quota_files.saturating_sub(usage.files));
        Ok((Space { total_bytes, free_bytes, files: usage.files, free_files }, summary))
    }
}
