//! Setting quotas.

use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{Caller, SetQuota};

use super::Filesystem;
use crate::error::Result;

impl Filesystem {
    /// It holds for every client once this has returned. It needs an administrator's token.
    pub async fn set_quota(&self, set: SetQuota) -> Result<()> {
        self.0.submit(&Caller::default(), Kind::SetQuota(set)).await.map(drop)
    }
}
