//! A short session in which a keeper puts shards and then has them recorded.
//!
//! No sweep takes a shard that was put under a shift's generation while the shift lasts. Once it has
//! ended or expired, nothing that it put can be recorded, and the sweeps clear up after it.

use std::pin::pin;

use futures::future::{Either, select};
use sluicefs_client::{Caller, Cluster, Error, Result};
use sluicefs_proto::id::{FilesystemId, Generation, GroupId, StripeId};
use sluicefs_proto::limits::SESSION_TERM;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{
    Batch, CloseSession, OpenSession, Operation, Outcomes, RenewSession, Renewal, Session,
};

pub struct Shift<'a> {
    cluster: &'a Cluster,
    group: GroupId,
    session: Session,
}

impl<'a> Shift<'a> {
    pub async fn begin(cluster: &'a Cluster, filesystem: FilesystemId) -> Result<Self> {
        let open = OpenSession {
            nonce: cluster.environment().random(),
            shift: true,
            ..OpenSession::default()
        };
        let group = filesystem.into();
        Ok(Self { cluster, group, session: cluster.call(group, Ask::OpenSession(open)).await? })
    }

    pub fn generation(&self) -> Generation {
        Generation(self.session.generation)
    }

    /// An id that only this shift can commit.
    pub fn stripe(&self) -> StripeId {
        StripeId(self.session.stripe_ranges.first().copied().unwrap_or_default())
    }

    /// Keeps it alive while `work` runs.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        let renewing = async {
            loop {
                self.cluster.environment().clock.sleep(SESSION_TERM / 6).await;
                let renew = RenewSession { session: self.session.id, ..RenewSession::default() };
                // If it has expired, its end says so.
                _ = self.cluster.call::<Renewal>(self.group, Ask::RenewSession(renew)).await;
            }
        };
        match select(pin!(work), pin!(renewing)).await {
            Either::Left((output, _)) => output,
            Either::Right((never, _)) => never,
        }
    }

    /// Makes the change, if there is one, and ends. After an error the change may have been made.
    pub async fn end(self, change: Option<Kind>) -> Result<()> {
        let kinds = change.into_iter().chain([Kind::CloseSession(CloseSession {})]);
        let operation = |kind| Operation {
            caller: Some(Caller::default()),
            kind: Some(kind),
            ..Operation::default()
        };
        let batch = Batch {
            session: self.session.id,
            operations: kinds.map(operation).collect(),
            ..Batch::default()
        };
        let answer: Outcomes = self.cluster.call(self.group, Ask::Batch(batch)).await?;
        let failure = answer.outcomes.into_iter().find_map(|outcome| outcome.failure);
        failure.map_or(Ok(()), |failure| Err(Error::from(failure)))
    }
}
