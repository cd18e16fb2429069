//! A node's background work. It reports the node to the cluster's leader, and frees the space of
//! stripes that nothing refers to, and makes and frees its volumes. It repairs and rebalances
//! nothing.
//!
//! A deleted file's inode is first an orphan. The keeper on the node that leads its filesystem has
//! the group reap it, which leaves its stripes dead; then it deletes their shards and has the group
//! forget them (`collect`). Shards that escape this, because their stripe was never committed or
//! their device was down, are found when each keeper lists its own devices (`sweep`).
//!
//! The keeper stores nothing and every step is safe to repeat, so it can die at any moment. Like
//! the client, it is plain `async` Rust over a client environment.

mod collect;
mod sweep;
mod volumes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::lock::Mutex;
use sluicefs_client::{Clock, Cluster, Result, StripeIo};
use sluicefs_proto::id::{FilesystemId, GroupId};
use sluicefs_proto::limits::{REPORT_INTERVAL, TICKET_TERM};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Done, NodeReport};
use sluicefs_proto::ticket::{Ticket, TicketKey};

pub use self::volumes::keep_volumes;

const TICKET_REFRESH: Duration = Duration::from_secs(TICKET_TERM.as_secs() / 5);
/// Deletes that one job has in flight.
const PARALLEL_DELETES: usize = 256;

/// One node's keeper.
pub struct Keeper {
    cluster: Cluster,
    ticket_key: TicketKey,
    report: Box<dyn Fn() -> NodeReport + Send + Sync>,
    sweep_interval: Duration,
    stripes: Mutex<BTreeMap<FilesystemId, Arc<StripeIo>>>,
}

impl Keeper {
    /// `cluster` must hold a node's credential. `report` describes the node as it is now.
    pub fn new(
        cluster: Cluster,
        ticket_key: TicketKey,
        sweep_interval: Duration,
        report: impl Fn() -> NodeReport + Send + Sync + 'static,
    ) -> Self {
        let report = Box::new(report);
        Self { cluster, ticket_key, report, sweep_interval, stripes: Mutex::default() }
    }

    /// Works until it is dropped.
    pub async fn run(self) {
        self.present_ticket();
        futures::join!(self.keep_reporting(), self.keep_collecting(), self.keep_sweeping());
    }

    fn clock(&self) -> &dyn Clock {
        self.cluster.environment().clock.as_ref()
    }

    async fn keep_reporting(&self) {
        let mut ticketed = self.clock().unix_time();
        loop {
            let report = Ask::NodeReport((self.report)());
            if let Err(error) = self.cluster.call::<Done>(GroupId::CLUSTER, report).await {
                tracing::warn!("can't report to the cluster: {error}");
            }
            if self.clock().unix_time().abs_diff(ticketed) > TICKET_REFRESH {
                ticketed = self.clock().unix_time();
                self.present_ticket();
            }
            self.clock().sleep(REPORT_INTERVAL).await;
        }
    }

    fn present_ticket(&self) {
        let expires = self.clock().unix_time() + TICKET_TERM;
        self.cluster
            .environment()
            .shards
            .present(self.ticket_key.sign(&Ticket::for_a_node(expires)));
    }

    async fn stripes(&self, filesystem: FilesystemId) -> Result<Arc<StripeIo>> {
        if let Some(stripes) = self.stripes.lock().await.get(&filesystem) {
            return Ok(Arc::clone(stripes));
        }
        let opened = StripeIo::open(&self.cluster, filesystem).await?;
        Ok(Arc::clone(self.stripes.lock().await.entry(filesystem).or_insert(opened)))
    }
}
