//! Administering the cluster's volumes. Their data is for NVMe-oF hosts, not for this client.

use sluicefs_proto::id::GroupId;
use sluicefs_proto::message::change_volume::Change;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{
    ChangeVolume, Code, Failure, ListVolumes, PlacedVolume, Volume, Volumes,
};

use crate::cluster::Cluster;
use crate::error::{Result, malformed};

impl Cluster {
    /// Records a change, which the volume's node then carries out. `None` if the volume is gone.
    pub async fn change_volume(
        &self,
        volume: Volume,
        change: Change,
    ) -> Result<Option<PlacedVolume>> {
        let ask = Ask::ChangeVolume(ChangeVolume { volume: Some(volume), change: Some(change) });
        Ok(self.call::<Volumes>(GroupId::CLUSTER, ask).await?.volumes.pop())
    }

    /// The volume of that name.
    pub async fn volume(&self, name: &str) -> Result<PlacedVolume> {
        if name.is_empty() {
            let detail = "a volume's name can't be empty; see `sluicefs volume list`";
            return Err(Failure::new(Code::NotFound, detail).into());
        }
        let mut found = self.list(ListVolumes { name: name.into(), ..Default::default() }).await?;
        found.pop().ok_or_else(|| malformed("volume"))
    }

    /// All of them, by name.
    pub async fn volumes(&self) -> Result<Vec<PlacedVolume>> {
        let mut all = Vec::<PlacedVolume>::new();
        loop {
            let after = all.last().map(|last| last.spec().name).unwrap_or_default();
            match self.list(ListVolumes { after, ..Default::default() }).await? {
                page if page.is_empty() => return Ok(all),
                page => all.extend(page),
            }
        }
    }

    /// Some of the volumes with a change that `node` has yet to settle. Only nodes may ask.
    pub async fn volumes_waiting_for(&self, node: u64) -> Result<Vec<PlacedVolume>> {
        self.list(ListVolumes { waiting_for: node, ..Default::default() }).await
    }

    async fn list(&self, ask: ListVolumes) -> Result<Vec<PlacedVolume>> {
        Ok(self.call::<Volumes>(GroupId::CLUSTER, Ask::ListVolumes(ask)).await?.volumes)
    }
}
