//! What a filesystem's leader makes of how the cluster stands: its sets, its voters, and whether
//! its metadata has room to grow. Its node's keeper tells it every second.

use std::collections::BTreeSet;
use std::time::Duration;

use sluicefs_proto::id::NodeId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{
    Batch, Code, Damage, Duties, Failure, FilesystemHeader, LedFilesystem, Presence, Replan, Set,
    SetState, Tend,
};
use sluicefs_proto::standing::Standings;
use sluicefs_raft::{Members, Result};

use super::sets;
use crate::plan;
use crate::service::View;

/// Reports beyond this many are dropped. The scrub finds what they were about.
const MAX_REPORTS: usize = 1024;
const STUCK_AFTER: Duration = Duration::from_secs(20);
/// Keeps a plan within one log entry. The rest follows in the next.
const MAX_NEW_SETS: usize = 4096;

#[derive(Default)]
pub struct Steward {
    cluster: Option<Tend>,
    reports: BTreeSet<(u64, u32)>,
    /// What the last plan that changed nothing was made from.
    settled: Option<(u64, bool, Standings)>,
    /// The placement's version and how many chunks have yet to move, and since when they are so.
    progress: ((u64, u64), Duration),
    /// Every client asks for a new version at once, so it is read only for the first.
    placement: Option<(u64, Vec<SetState>)>,
}

impl Steward {
    pub fn tend(
        &mut self,
        view: &View,
        id: u32,
        header: &FilesystemHeader,
        tend: Tend,
    ) -> Result<Duties> {
        // A new leader of the cluster has yet to hear from everyone.
        let is_known = tend.nodes.iter().all(|node| node.presence() != Presence::Unknown);
        if is_known && self.cluster.as_ref().is_none_or(|last| last.index <= tend.index) {
            self.cluster = Some(tend);
        }
        let protection = header.protection.unwrap_or_default();
        let needs_repair = sets::in_use(view.rows)?.iter().any(|set| set.needs_repair(protection));
        let reports = std::mem::take(&mut self.reports).into_iter();
        Ok(Duties {
            led: Some(LedFilesystem { id, voters: view.voters(), needs_repair }),
            reports: reports.map(|(stripe, chunk)| Damage { stripe, chunk }).collect(),
        })
    }

    /// The sets of the current `version`, without their tallies.
    pub fn placement(&mut self, view: &View, version: u64) -> Result<Vec<SetState>> {
        if let Some((_, sets)) = self.placement.as_ref().filter(|(known, _)| *known == version) {
            return Ok(sets.clone());
        }
        let mut sets = sets::in_use(view.rows)?;
        sets.iter_mut().for_each(|set| set.tallies.clear());
        Ok(self.placement.insert((version, sets)).1.clone())
    }

    /// The cluster's, if the group has yet to follow it.
    pub fn new_feature_level(&self, header: &FilesystemHeader) -> Option<u32> {
        Some(self.cluster.as_ref()?.feature_level).filter(|&level| level > header.feature_level)
    }

    pub fn report(&mut self, damage: Damage) {
        if self.reports.len() < MAX_REPORTS {
            self.reports.insert((damage.stripe, damage.chunk));
        }
    }

    pub fn replan(&mut self, view: &View, header: &FilesystemHeader) -> Result<Option<Replan>> {
        let Some(cluster) = &self.cluster else { return Ok(None) };
        let (standings, in_use) = (Standings::new(&cluster.nodes), sets::in_use(view.rows)?);
        let retired = sets::retired(view.rows)?;
        let draining =
            standings.0.iter().filter(|(_, it)| it.is_draining).map(|(&device, _)| device);
        let retire: Vec<u64> =
            draining.filter(|it| !retired.contains(it) && !sets::is_needed(&in_use, *it)).collect();

        // Chunks that can't be rebuilt, or find no room, stay on their sets, and must not block all else.
        let moving = in_use.iter().filter(|set| !set.is_open()).map(SetState::chunks).sum();
        let progress = (header.placement_version, moving);
        if self.progress.0 != progress {
            self.progress = (progress, view.tenure);
        }
        let is_at_rest = moving == 0 || view.tenure >= self.progress.1 + STUCK_AFTER;
        let basis = (header.placement_version, is_at_rest, standings);
        let mut sets = Vec::new();
        if self.settled.as_ref() != Some(&basis) {
            let open: Vec<Set> =
                in_use.into_iter().filter(|it| it.is_open()).filter_map(|it| it.set).collect();
            sets = plan::sets::successors(&basis.2, &open, is_at_rest);
            sets.sort_by_key(|set| set.predecessor);
            sets.truncate(MAX_NEW_SETS);
            self.settled = sets.is_empty().then_some(basis);
        }
        let changes = !sets.is_empty() || !retire.is_empty();
        Ok(changes.then_some(Replan { placement_version: header.placement_version, sets, retire }))
    }

    pub fn wanted_members(&self, view: &View, header: &FilesystemHeader) -> Option<Members> {
        let most = plan::voters::count_for(header.protection.unwrap_or_default());
        let voters = plan::voters::choose(
            &self.cluster.as_ref()?.nodes,
            &view.voters(),
            most,
            view.leader.0,
        );
        Some(Members { voters: voters.into_iter().map(NodeId).collect(), learners: Vec::new() })
    }

    /// Whether the group has no quorum without a voter whose metadata disk is full.
    pub fn is_full(&self, view: &View) -> bool {
        let (nodes, voters) = (self.cluster.iter().flat_map(|it| &it.nodes), view.voters());
        let up = nodes.filter(|node| node.is_up() && voters.contains(&node.record().id));
        let (full, roomy): (Vec<_>, Vec<_>) = up.partition(|node| node.is_metadata_full());
        !full.is_empty() && roomy.len() <= voters.len() / 2
    }
}

/// Refuses what would add records. A pack's files have been closed already, so it goes through.
pub fn withhold_growth(batch: &mut Batch) {
    for kind in batch.operations.iter_mut().filter_map(|operation| operation.kind.as_mut()) {
        let failure = match kind {
            Kind::TakeWriteLease(_) => Code::Contended.into(),
            Kind::SetXattr(set) if set.value.is_none() => continue,
            // It lets files be copied out.
            Kind::TakeSnapshot(take) if take.name.is_empty() => continue,
            Kind::Create(_)
            | Kind::Link(_)
            | Kind::Commit(_)
            | Kind::CopyRange(_)
            | Kind::TakeSnapshot(_)
            | Kind::SetXattr(_) => Failure::new(
                Code::NoSpace,
                "the nodes' metadata disks are full; see `sluicefs status`",
            ),
            _ => continue,
        };
        *kind = Kind::Withheld(failure);
    }
}
