//! Carrying news: of this node to the cluster, and of the cluster to the filesystems that it leads.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_proto::id::{FilesystemId, GroupId};
use sluicefs_proto::limits::{REPORT_INTERVAL, TICKET_TERM};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Done, Duties, NodeStatus, Tend};
use sluicefs_proto::standing::Standings;
use sluicefs_proto::ticket::Ticket;

use crate::{IDLE, Keeper, MAX_REPORTS, Survey};

const TICKET_REFRESH: Duration = Duration::from_secs(TICKET_TERM.as_secs() / 5);
/// The description may be wrong about who votes, so every filesystem is tried after so many rounds.
const FULL_ROUNDS: u64 = 5;

impl Keeper {
    pub(crate) async fn keep_reporting(&self) {
        let (mut ticketed, mut complaint) = (self.clock().unix_time(), None);
        loop {
            let call =
                self.cluster.call::<Done>(GroupId::CLUSTER, Ask::NodeReport(self.report().into()));
            let failure = call.await.err().map(|error| error.to_string());
            if let Some(error) = failure.as_ref().filter(|_| failure != complaint) {
                tracing::warn!("can't report to the cluster: {error}");
            }
            complaint = failure;
            if self.clock().unix_time().abs_diff(ticketed) > TICKET_REFRESH {
                ticketed = self.clock().unix_time();
                self.present_ticket();
            }
            self.clock().sleep(REPORT_INTERVAL).await;
        }
    }

    pub(crate) fn present_ticket(&self) {
        let ticket = Ticket::for_a_node(self.clock().unix_time() + TICKET_TERM);
        self.cluster.environment().shards.present(self.ticket_key.sign(&ticket));
    }

    pub(crate) async fn keep_surveying(&self) {
        loop {
            let (mut is_calm, asked) = (false, self.clock().now());
            if let Ok(cluster) = self.cluster.describe().await {
                is_calm = cluster.needing_repair.is_empty()
                    && !cluster.filesystems.is_empty()
                    && cluster.nodes.iter().all(NodeStatus::is_up);
                let state = &mut *self.state.lock();
                state.led.retain(|&id, _| !cluster.has_deleted(id));
                state.stripe_ios.retain(|&id, _| !cluster.has_deleted(id));
                state.summaries.retain(|&id, _| !cluster.has_deleted(id));
                state.reported.retain(|&(id, ..)| !cluster.has_deleted(id));
                state.postponed.retain(|&(id, ..)| !cluster.has_deleted(id));
                let standings = Standings::new(&cluster.nodes);
                state.survey = Arc::new(Survey { standings, cluster: cluster.into(), asked });
            }
            self.clock().sleep(if is_calm { IDLE * 2 } else { IDLE }).await;
        }
    }

    pub(crate) async fn keep_tending(&self) {
        let node = (self.describe_node)().node.unwrap_or_default();
        let own: SocketAddr = node.control_address.parse().expect("a node knows its own address");
        let environment = self.cluster.environment();
        for round in 0_u64.. {
            let (survey, led) = (self.survey(), self.led());
            for filesystem in &survey.cluster.filesystems {
                let id = FilesystemId(filesystem.id);
                if !round.is_multiple_of(FULL_ROUNDS)
                    && !filesystem.voters.contains(&node.id)
                    && !led.contains(&id)
                {
                    continue;
                }
                let tend = Ask::Tend(Tend {
                    index: survey.cluster.index,
                    nodes: survey.cluster.nodes.clone(),
                    feature_level: survey.cluster.feature_level,
                });
                let answer =
                    environment.within(IDLE, environment.metadata.call(own, id.into(), tend)).await;
                let duties = answer.and_then(|answer| Duties::try_from(answer.ok()?).ok());
                let mut state = self.state.lock();
                let Some(Duties { led: Some(led), reports }) = duties else {
                    state.led.remove(&id);
                    continue;
                };
                state.led.insert(id, led);
                let room = MAX_REPORTS.saturating_sub(state.reported.len());
                state
                    .reported
                    .extend(reports.iter().take(room).map(|it| (id, it.stripe, it.chunk)));
            }
            self.clock().sleep(IDLE).await;
        }
    }
}
