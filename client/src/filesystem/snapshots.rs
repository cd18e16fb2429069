//! Snapshots, and the policies that take them.

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{
    Caller, Code, DeleteSnapshot, Failure, ListPolicies, ListSnapshots, Policies, Policy,
    SetPolicy, Snapshot, Snapshots, TakeSnapshot, query,
};

use super::{Client, Filesystem};
use crate::error::{Error, Result, malformed};

/// The filesystem and the snapshot that `NAME` or `NAME@SNAPSHOT` stands for.
pub fn split_name(name: &str) -> (&str, Option<&str>) {
    name.split_once('@').map_or((name, None), |(filesystem, snapshot)| (filesystem, Some(snapshot)))
}

impl Client {
    /// A client that was opened on a snapshot has that one's root for its own.
    pub fn rooted(&self, id: InodeId) -> InodeId {
        if id == InodeId::ROOT { self.snapshot.get().map_or(id, Snapshot::root) } else { id }
    }
}

impl Filesystem {
    /// Freezes the whole filesystem, with every file that any client has closed. One with no name is
    /// transient: anyone may take it, nothing lists it, and it ends with this client's session.
    pub async fn take_snapshot(&self, caller: &Caller, take: TakeSnapshot) -> Result<Snapshot> {
        let (client, mut retry) = (&self.0, self.0.cluster.retry());
        if !take.name.is_empty() {
            client.check_writable()?;
        }
        loop {
            client.bulk.flush().await?;
            let outcome =
                client.session().await?.submit(caller, Kind::TakeSnapshot(take.clone())).await?;
            let snapshot = outcome.snapshot.ok_or_else(|| malformed("snapshot"))?;
            // This waits for what hosts had yet to drain. If some of that is lost, so is the snapshot.
            match client.get_inode(snapshot.root()).await {
                Err(error) if error.code() == Some(Code::Stale) && retry.pause().await => {}
                Ok(_) => return Ok(snapshot),
                Err(error) => {
                    // It would hold space that the drain may be waiting for.
                    _ = self.delete_snapshot(caller, &snapshot).await;
                    return Err(error);
                }
            }
        }
    }

    /// Those with names, oldest first. One that is pending can't be read yet.
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>> {
        let list = query::Kind::ListSnapshots(ListSnapshots {});
        let Snapshots { snapshots } = self.0.query(&Caller::default(), list).await?;
        Ok(snapshots.into_iter().filter(|snapshot| !snapshot.name.is_empty()).collect())
    }

    /// The snapshot of that name.
    pub async fn snapshot(&self, name: &str) -> Result<Snapshot> {
        let found = self.snapshots().await?.into_iter().find(|snapshot| snapshot.name == name);
        let detail =
            || format!("there is no snapshot named {name:?}; see `sluicefs snapshot list`");
        found.ok_or_else(|| Error::from(Failure::new(Code::NotFound, detail())))
    }

    /// Its space comes back in the background. Files that are open in it fail with `ESTALE`.
    pub async fn delete_snapshot(&self, caller: &Caller, snapshot: &Snapshot) -> Result<()> {
        if !snapshot.name.is_empty() {
            self.0.check_writable()?;
        }
        let delete = Kind::DeleteSnapshot(DeleteSnapshot { epoch: snapshot.epoch });
        self.0.session().await?.submit(caller, delete).await.map(drop)
    }

    /// In the order of their names.
    pub async fn policies(&self) -> Result<Vec<Policy>> {
        let list = query::Kind::ListPolicies(ListPolicies {});
        Ok(self.0.query::<Policies>(&Caller::default(), list).await?.policies)
    }

    /// Adds or replaces a policy. One with no rule removes that of its name.
    pub async fn set_policy(&self, caller: &Caller, policy: Policy) -> Result<()> {
        self.0
            .submit(caller, Kind::SetPolicy(Box::new(SetPolicy { policy: Some(policy) })))
            .await
            .map(drop)
    }
}
