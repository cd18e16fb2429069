//! Waiting until all that has been written is durable in the cluster, a second at a time.

use std::time::Duration;

use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{
    AcceptLoss, Caller, Code, DrainMarks, Draining, GetOrder, OrderState, query,
};

use crate::error::{Error, Result};
use crate::filesystem::Filesystem;

const WAIT: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

impl Filesystem {
    async fn order(&self, caller: &Caller, through: u64) -> Result<OrderState> {
        self.0.query(caller, query::Kind::GetOrder(GetOrder { through })).await
    }

    /// With write-back, lets the caller make changes again after a cancellation. It is their word
    /// that none of their programs still counts on what was undone.
    pub async fn accept_loss(&self, caller: &Caller) -> Result<()> {
        let Some(drain) = &self.0.drain else { return Ok(()) };
        let last = self.order(caller, 0).await?.cancellation.unwrap_or_default().index;
        // Or this client would hear of it afterwards.
        while drain.told_cancellation() < last {
            self.order(caller, 0).await?;
            self.cluster().environment().clock.sleep(WAIT / 4).await;
        }
        self.0.session().await?.submit(caller, Kind::AcceptLoss(AcceptLoss {})).await?;
        self.0.bulk.forget_losses();
        drain.take_damage(caller);
        Ok(())
    }

    /// Waits for this client's originals and for its group's turns, as they were at the first call.
    pub(super) async fn drain(
        &self,
        caller: &Caller,
        marks: Option<DrainMarks>,
    ) -> Result<Draining> {
        let drain = self.0.drain.as_deref();
        let marks = match marks {
            Some(marks) => marks,
            None => {
                self.settle().await;
                let OrderState { last, cancellation, .. } = self.order(caller, 0).await?;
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
        answer.backlog = drain.map(|drain| drain.backlog(caller));
        answer.progress = drain.map_or(0, |drain| drain.progress().1);
        if !is_drained {
            return Ok(answer);
        }
        let OrderState { cancellation, bar, .. } = match self.order(caller, marks.turn).await {
            Err(Error::Refused(failure)) if failure.code() == Code::Draining => {
                return Ok(Draining {
                    waiting: failure.detail,
                    progress: failure.progress,
                    ..answer
                });
            }
            order => order?,
        };
        let cancellation = cancellation.unwrap_or_default();
        // Its programs hear of it from the next renewals, and this call is to count as telling them.
        if drain.is_some_and(|drain| drain.told_cancellation() < cancellation.index) {
            self.cluster().environment().clock.sleep(WAIT / 4).await;
            return Ok(answer);
        }
        let (damaged, reported) =
            (drain.map(|it| it.take_damage(caller)).unwrap_or_default(), self.0.bulk.report_loss());
        if !damaged.is_empty() {
            let names: Vec<_> = damaged.iter().map(|path| String::from_utf8_lossy(path)).collect();
            let why = format!(
                "the local tier has damaged or lost what was written to {}; write it again, \
                 after `sluicefs drain --accept-loss`",
                names.join(", ")
            );
            return Err(Error::local(libc::EIO, why));
        }
        if let Some(bar) =
            bar.filter(|it| self.cluster().environment().clock.unix_ns() < it.until_ns)
        {
            return Err(Error::DrainCancelled { host: bar.host });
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
            let (backlog, now) = (drain.backlog(&Caller::default()), self.0.now());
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
