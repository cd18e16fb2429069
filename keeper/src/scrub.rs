//! Reading every shard that the records place on this node's devices, so that rot and loss are found
//! while the other shards are still good. How far it has got is kept in each filesystem's group.

use std::collections::BTreeMap;
use std::time::Duration;

use sluicefs_client::Result;
use sluicefs_proto::id::FilesystemId;
use sluicefs_proto::message::{GetScrubMark, ListStripes, ScrubMark, Stripes, Upkeep, query};

use crate::mend::is_damage;
use crate::{IDLE, Keeper};

/// One device's scrub of one filesystem gives way to the others, and records its mark, after this.
const TURN: Duration = Duration::from_secs(10);

impl Keeper {
    pub(crate) async fn keep_scrubbing(&self) {
        let mut marks = BTreeMap::<(FilesystemId, u64), ScrubMark>::new();
        loop {
            let mut is_busy = false;
            let devices = (self.describe_node)().loads.into_iter().filter(|load| !load.failed);
            let devices: Vec<u64> = devices.map(|load| load.id).collect();
            for filesystem in &self.survey().cluster.filesystems {
                for &device in &devices {
                    let key = (FilesystemId(filesystem.id), device);
                    match self.scrub(key.0, device, marks.get(&key).copied()).await {
                        Ok(mark) => {
                            is_busy |= mark.set != 0;
                            marks.insert(key, mark);
                        }
                        Err(error) => tracing::debug!("the scrub will be tried again: {error}"),
                    }
                }
            }
            if !is_busy {
                self.clock().sleep((self.settings.scrub_interval / 8).clamp(IDLE, IDLE * 60)).await;
            }
        }
    }

    async fn scrub(
        &self,
        filesystem: FilesystemId,
        device: u64,
        known: Option<ScrubMark>,
    ) -> Result<ScrubMark> {
        let mark = match known {
            Some(mark) => mark,
            None => {
                self.query(filesystem, query::Kind::GetScrubMark(GetScrubMark { device })).await?
            }
        };
        let now = self.clock().unix_time().as_secs();
        let finished = ScrubMark { device, set: 0, stripe: 0, finished: now };
        let mark = match mark {
            // What a new device or filesystem holds has only just been written.
            ScrubMark { finished: 0, .. } => finished,
            ScrubMark { set: 0, finished, .. }
                if now.abs_diff(finished) < self.settings.scrub_interval.as_secs() =>
            {
                return Ok(mark);
            }
            _ => match self.scrub_on(filesystem, mark).await? {
                Some(mark) => mark,
                None => ScrubMark { finished: self.clock().unix_time().as_secs(), ..finished },
            },
        };
        self.record(filesystem, Upkeep { scrubbed: Some(mark), ..Upkeep::default() }).await?;
        Ok(mark)
    }

    /// Goes on for a turn. `None` if it reaches the end.
    async fn scrub_on(
        &self,
        filesystem: FilesystemId,
        mut mark: ScrubMark,
    ) -> Result<Option<ScrubMark>> {
        let io = self.stripe_io(filesystem).await?;
        let (summary, began, mut bytes) = (self.summary(filesystem).await?, self.clock().now(), 0);
        for set in summary.sets.iter().filter(|set| set.chunks() > 0) {
            let place = set.devices().iter().position(|&device| device == mark.device);
            let Some(place) = place.filter(|_| set.id() >= mark.set) else { continue };
            if set.id() > mark.set {
                (mark.set, mark.stripe) = (set.id(), 0);
            }
            loop {
                let list =
                    ListStripes { set: mark.set, after: mark.stripe, ..ListStripes::default() };
                let page: Stripes = self.query(filesystem, query::Kind::ListStripes(list)).await?;
                for stripe in &page.stripes {
                    for (index, chunk) in (0..).zip(&stripe.chunks) {
                        if chunk.set != mark.set || !chunk.is_stored_on(place) {
                            continue;
                        }
                        match self.get_shard(&io, stripe, index, (place, mark.device)).await {
                            Ok(_) => {}
                            Err(error) if is_damage(error) => {
                                self.mend(filesystem, stripe.id, index.into()).await
                            }
                            Err(_) => {
                                self.clock().sleep(IDLE).await;
                                return Ok(Some(mark));
                            }
                        }
                        bytes += u64::from(stripe.shard_length(index));
                        self.state.lock().vitals.scrubbed_bytes +=
                            u64::from(stripe.shard_length(index));
                        self.throttle(began, bytes, self.settings.scrub_bytes_per_second).await;
                    }
                    mark.stripe = stripe.id;
                    if self.clock().now() > began + TURN {
                        return Ok(Some(mark));
                    }
                }
                if page.next == 0 {
                    break;
                }
            }
        }
        Ok(None)
    }
}
