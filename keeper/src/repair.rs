//! Finding the chunks that lack a shard or are on a closed set, the most endangered first. Each
//! set has a crew of keepers whose nodes are up, and each of those takes its own share of the stripes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_client::Result;
use sluicefs_proto::id::{FilesystemId, lot};
use sluicefs_proto::limits::MAX_CHUNK_MOVES;
use sluicefs_proto::message::{ListStripes, Stripes, Summary, query};

use crate::mend::Patient;
use crate::remedy::{Findings, Situation};
use crate::{IDLE, Keeper, Survey};

/// About the most that one shift puts. Priorities are looked at again after each.
const SHIFT_BYTES: u64 = 64 << 20;
/// Passes that help nothing come further and further apart, up to this.
const LONGEST_REST: Duration = Duration::from_secs(16);

/// The most keepers for one set. Each goes through all its index, and all put to the same few devices.
const CREW: u32 = 16;

/// A keeper's place among those whose nodes are up.
#[derive(Clone, Copy)]
struct Place {
    keeper: u32,
    keepers: u32,
}

impl Place {
    /// Its place in the set's crew, if it has one.
    fn in_crew(self, set: u32) -> Option<Self> {
        let turned = (u64::from(self.keeper) + lot(set.into())) % u64::from(self.keepers);
        let keeper = u32::try_from(turned).ok().filter(|&keeper| keeper < CREW)?;
        Some(Self { keeper, keepers: self.keepers.min(CREW) })
    }
}

/// Some of a set's chunks. Jobs sort with the most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Job {
    spare_shards: u32,
    /// Whether it takes in the settled ones too.
    is_whole_set: bool,
    /// The keeper's place in the crew. So its members start on different sets, and different devices.
    keeper: u32,
    keepers: u32,
    filesystem: FilesystemId,
    set: u32,
}

/// One go through all the jobs.
#[derive(Default)]
struct Pass {
    /// The last stripe that each has dealt with. `None` once it is through.
    cursors: BTreeMap<Job, Option<u64>>,
    has_helped: bool,
    has_failed: bool,
}

fn jobs(filesystem: FilesystemId, summary: &Summary, survey: &Survey, own: Place) -> Vec<Job> {
    let (situation, mut jobs) = (Situation::new(summary, &survey.standings), Vec::new());
    for (chunk, _) in summary.sets.iter().flat_map(|set| set.shapes()) {
        if let Some(Place { keeper, keepers }) = own.in_crew(chunk.set)
            && (0..2).any(|lot| situation.remedy(chunk, lot, &Findings::default()).is_some())
        {
            let (spare_shards, is_whole_set) =
                (situation.spare_shards(chunk), chunk.is_settled(situation.protection));
            jobs.push(Job {
                spare_shards,
                is_whole_set,
                keeper,
                keepers,
                filesystem,
                set: chunk.set,
            });
        }
    }
    jobs
}

impl Keeper {
    pub(crate) async fn keep_repairing(&self) {
        let (mut pass, mut rest) = (Pass::default(), IDLE);
        loop {
            match self.repair_some(&mut pass).await {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => tracing::debug!("repair will be tried again: {error}"),
            }
            let Pass { has_helped, has_failed, .. } = std::mem::take(&mut pass);
            rest = if has_failed && !has_helped { LONGEST_REST.min(rest * 2) } else { IDLE };
            self.clock().sleep(rest).await;
        }
    }

    /// Returns false once the pass is over.
    async fn repair_some(&self, pass: &mut Pass) -> Result<bool> {
        let (survey, own) = (self.survey(), (self.describe_node)().node.unwrap_or_default().id);
        let up = || survey.cluster.nodes.iter().filter(|node| node.is_up());
        let Some((_, keeper)) = up().zip(0..).find(|(node, _)| node.record().id == own) else {
            return Ok(false);
        };
        let place = Place { keeper, keepers: up().count().try_into().unwrap_or(u32::MAX) };

        // Under a code, a whole chunk's copy on a lost device can go to another place of its set.
        let has_loss = survey.standings.0.values().any(|it| !it.is_expected);
        let mut first: Option<(Job, Arc<Summary>)> = None;
        for filesystem in &survey.cluster.filesystems {
            let is_coded = filesystem.protection.is_some_and(|it| it.is_code());
            if survey.cluster.needing_repair.contains(&filesystem.id) || has_loss && is_coded {
                let id = FilesystemId(filesystem.id);
                // One that has lost its quorum must not hold up the others.
                let summary = self.summary(id);
                let Some(Ok(summary)) = self.cluster.environment().within(IDLE * 5, summary).await
                else {
                    continue;
                };
                let due = jobs(id, &summary, &survey, place)
                    .into_iter()
                    .filter(|job| pass.cursors.get(job) != Some(&None))
                    .min();
                if let Some(job) =
                    due.filter(|job| first.as_ref().is_none_or(|(other, _)| job < other))
                {
                    first = Some((job, summary));
                }
            }
        }
        let Some((job, summary)) = first else { return Ok(false) };

        let after = pass.cursors.get(&job).copied().flatten().unwrap_or(0);
        let Job { set, keeper, keepers, .. } = job;
        let list = ListStripes { set, after, unsettled: !job.is_whole_set, keeper, keepers };
        let page: Stripes = self.query(job.filesystem, query::Kind::ListStripes(list)).await?;
        let situation = Situation::new(&summary, &survey.standings);
        let (rate, mut next) = (self.settings.repair_bytes_per_second, page.next);
        let (mut patients, mut bytes) = (Vec::new(), 0);
        for stripe in &page.stripes {
            let indices = (0..).zip(&stripe.chunks).filter(|(_, chunk)| chunk.set == job.set);
            let of_stripe =
                indices.map(|(index, _)| Patient { stripe, index, findings: Findings::default() });
            let needy: Vec<Patient> =
                of_stripe.filter(|it| it.remedy(&situation).is_some()).collect();
            let is_full =
                bytes >= SHIFT_BYTES.min(rate) || patients.len() + needy.len() > MAX_CHUNK_MOVES;
            if is_full && !patients.is_empty() {
                next = stripe.id - 1;
                break;
            }
            bytes += needy.iter().map(|it| u64::from(stripe.chunk_length(it.index))).sum::<u64>();
            patients.extend(needy);
        }
        pass.cursors.insert(job, Some(next).filter(|&next| next != 0));
        if !patients.is_empty() {
            let (began, count) = (self.clock().now(), patients.len());
            let (helped, put_bytes) = self.treat(job.filesystem, &situation, patients).await?;
            pass.has_helped |= helped > 0;
            pass.has_failed |= helped < count;
            self.throttle(began, put_bytes, rate).await;
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::{Protection, Set, SetState, Tally};
    use sluicefs_proto::standing::{Standing, Standings};

    use super::*;

    #[test]
    fn every_place_in_a_sets_crew_is_taken_once() {
        for (keepers, set) in [(1, 1), (3, 2), (16, 3), (17, 4), (200, 9000)] {
            let places = (0..keepers).filter_map(|keeper| Place { keeper, keepers }.in_crew(set));
            let mut crew = Vec::from_iter(places.map(|it| (it.keeper, it.keepers)));
            crew.sort_unstable();
            let size = keepers.min(CREW);
            assert_eq!(crew, Vec::from_iter((0..size).map(|keeper| (keeper, size))));
        }
    }

    #[test]
    fn the_chunks_with_the_fewest_shards_come_first() {
        let set = |(id, stored_on)| SetState {
            set: Some(Set { id, devices: vec![1, 2, 3] }),
            tallies: vec![Tally { stored_on, chunks: 1, ..Tally::default() }],
            successors: Vec::new(),
        };
        let sets = [(1, 0b111), (2, 0b011), (3, 0b100), (4, 0b110)].map(set).into();
        let summary =
            Summary { protection: Some(Protection::copies(3)), sets, ..Summary::default() };
        let up = Standing {
            is_readable: true,
            is_working: true,
            is_expected: true,
            ..Standing::default()
        };
        let standings = Standings((1..=3).map(|device| (device, up.clone())).collect());
        let survey = Survey { standings, ..Survey::default() };
        let mut due = jobs(FilesystemId(1), &summary, &survey, Place { keeper: 0, keepers: 1 });
        due.sort();
        assert_eq!(Vec::from_iter(due.iter().map(|job| job.set)), [3, 2, 4]);
    }
}
