//! Taking and deleting snapshots by a filesystem's schedules. The node that leads it does it.

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, select_biased};
use sluicefs_client::{Filesystem, InodeId, Manner, Result};
use sluicefs_proto::id::FilesystemId;
use sluicefs_proto::message::policy::Rule;
use sluicefs_proto::message::{
    Code, ListPolicies, Policies, Policy, PolicyReport, Schedule, Snapshot, TakeSnapshot, Upkeep,
    query,
};

use crate::{IDLE, Keeper};

/// A schedule's run that has failed is tried again after this many rounds.
const RETRY_ROUNDS: u32 = 10;

/// It sorts by time, and every try within one period gives the same.
fn name_at(policy: &str, schedule: Schedule, now: Duration) -> String {
    let start = Duration::from_secs(now.as_secs() - now.as_secs() % schedule.every_s);
    let stamp = humantime::format_rfc3339_seconds(UNIX_EPOCH + start).to_string();
    format!("{policy}-{}", stamp.replace(['-', ':'], ""))
}

impl Keeper {
    /// A snapshot can wait long for a drain, which must not hold up another filesystem's.
    pub(crate) async fn keep_scheduling(&self) {
        let (mut busy, mut rounds) = (BTreeSet::new(), FuturesUnordered::new());
        loop {
            let mut pause = self.clock().sleep(IDLE).fuse();
            loop {
                select_biased! {
                    filesystem = rounds.select_next_some() => _ = busy.remove(&filesystem),
                    () = pause => break,
                }
            }
            rounds.extend(
                self.led()
                    .into_iter()
                    .filter(|&it| busy.insert(it))
                    .map(|it| self.schedule_round(it)),
            );
        }
    }

    async fn schedule_round(&self, filesystem: FilesystemId) -> FilesystemId {
        if let Err(error) = self.follow_schedules(filesystem).await {
            tracing::warn!("can't follow a schedule of snapshots for now: {error}");
            self.clock().sleep(IDLE * RETRY_ROUNDS).await;
        }
        filesystem
    }

    async fn follow_schedules(&self, filesystem: FilesystemId) -> Result<()> {
        let Policies { policies } =
            self.query(filesystem, query::Kind::ListPolicies(ListPolicies {})).await?;
        let mut ended = Ok(());
        for policy in &policies {
            let Some(Rule::Snapshots(schedule)) = policy.rule else { continue };
            let mut report = policy.report.clone().unwrap_or_default();
            let began_ns = self.clock().unix_ns();
            if !schedule.is_due(report.succeeded_ns, began_ns) {
                continue;
            }
            let fs = Filesystem::open_id(&self.cluster, filesystem, Manner::default()).await?;
            match self.run_schedule(&fs, policy, schedule).await {
                Ok(name) => {
                    report = PolicyReport {
                        succeeded_ns: began_ns,
                        summary: format!("took {name}"),
                        ..PolicyReport::default()
                    };
                }
                Err(error) => (report.fault, ended) = (error.to_string(), Err(error)),
            }
            fs.leave().await;
            let report = Some(Box::new(PolicyReport {
                name: policy.name.clone(),
                index: policy.index,
                ..report
            }));
            self.record(filesystem, Upkeep { report, ..Upkeep::default() }).await?;
        }
        ended
    }

    /// Old snapshots go only once the new one can be read. Returns its name.
    async fn run_schedule(
        &self,
        fs: &Filesystem,
        policy: &Policy,
        schedule: Schedule,
    ) -> Result<String> {
        let (name, caller) =
            (name_at(&policy.name, schedule, self.clock().unix_time()), policy.caller());
        match fs
            .take_snapshot(
                &caller,
                TakeSnapshot { name: name.clone(), policy: policy.name.clone() },
            )
            .await
        {
            // An earlier try, or an earlier leader, has taken it.
            Err(error) if error.code() == Some(Code::Exists) => {
                fs.lookup(&caller, InodeId::SNAPSHOTS, name.as_bytes()).await?;
            }
            taken => drop(taken?),
        }
        let own: Vec<Snapshot> =
            fs.snapshots().await?.into_iter().filter(|it| it.policy == policy.name).collect();
        for old in own.iter().rev().skip(schedule.keep as usize) {
            match fs.delete_snapshot(&caller, old).await {
                Err(error) if error.code() == Some(Code::NotFound) => {}
                deleted => deleted?,
            }
        }
        Ok(name)
    }
}
