//! Waiting until all that has been written is durable in the cluster, a second at a time.

use std::time::Duration;

use sluicefs_proto::message::{Caller, Code, DrainMarks, Draining, GetOrder, OrderState, query};

use crate::error::{Error, Result};
use crate::filesystem::Filesystem;

const WAIT: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

impl Filesystem {
    async fn order(&self, through: u64) -> Result<OrderState> {
        self.0.query(&Caller::default(), query::Kind::GetOrder(GetOrder { through })).await
    }

    /// Waits for this client's originals and for its group's turns, as they were at the first call.
    pub(super) async fn drain(&self, marks: Option<DrainMarks>) -> Result<Draining> {
        let drain = self.0.drain.as_deref();
        let marks = match marks {
            Some(marks) => marks,
            None => {
                self.settle().await;
                let OrderState { last, cancellation, .. } = self.order(0).await?;
                let original = drain.map_or(0, |drain| drain.newest_original());
                DrainMarks {
                    turn: last,
                    original,
                    cancellation: cancellation.unwrap_or_default().index,
                }
            }
        };
        let mut answer = Draining { marks: Some(marks), ..Draining::default() };
        let is_drained = match drain {
            Some(drain) => self
                .cluster()
                .environment()
                .within(WAIT, drain.wait_through(marks.original))
                .await
                .is_some(),
            None => true,
        };
        answer.backlog = drain.map(|drain| drain.backlog());
        answer.progress = drain.map_or(0, |drain| drain.progress().1);
        if !is_drained {
            return Ok(answer);
        }
        let cancellation = match self.order(marks.turn).await {
            Err(Error::Refused(failure)) if failure.code() == Code::Draining => {
                return Ok(Draining {
                    waiting: failure.detail,
                    progress: failure.progress,
                    ..answer
                });
            }
            order => order?.cancellation.unwrap_or_default(),
        };
        // Its programs hear of it from the next renewals, and this call is to count as telling them.
        if drain.is_some_and(|drain| drain.told_cancellation() < cancellation.index) {
            self.cluster().environment().clock.sleep(WAIT / 4).await;
            return Ok(answer);
        }
        let (damaged, reported) =
            (drain.map(|it| it.take_damage()).unwrap_or_default(), self.0.bulk.report_all_losses());
        if !damaged.is_empty() {
            let names: Vec<_> = damaged.iter().map(|path| String::from_utf8_lossy(path)).collect();
            let why = format!(
                "the local tier has damaged or lost what was written to {}; write it again",
                names.join(", ")
            );
            return Err(Error::local(libc::EIO, why));
        }
        if cancellation.index != marks.cancellation {
            return Err(Error::DrainCancelled { host: cancellation.host });
        }
        reported.map(|()| Draining { is_done: true, ..answer })
    }

    /// With write-back, for a process that is ending: waits for its own originals, as long as they move.
    pub async fn finish_draining(&self) -> Result<()> {
        let Some(drain) = &self.0.drain else { return Ok(()) };
        let (environment, timeout) =
            (self.cluster().environment(), self.cluster().options().timeout);
        environment.within(timeout, self.settle()).await;
        let mut moved = (drain.progress().1, self.0.now());
        while environment
            .within(LOG_INTERVAL.min(timeout), drain.wait_through(u64::MAX))
            .await
            .is_none()
        {
            let (backlog, now) = (drain.backlog(), self.0.now());
            if moved.0 != backlog.drained_bytes {
                moved = (backlog.drained_bytes, now);
            }
            let left = bytesize::ByteSize(backlog.bytes).display().iec();
            if now > moved.1 + timeout {
                let why = format!(
                    "{left} has not drained; mount it again with the same --cache-dir and --write-back"
                );
                return Err(Error::local(libc::EIO, why));
            }
            tracing::info!("{left} has yet to drain");
        }
        Ok(())
    }
}
