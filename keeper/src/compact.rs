//! Choosing what to rewrite: runs of short extents in a file, and what is left of a stripe that is
//! mostly dead. The node that leads the filesystem does it.

use std::collections::BTreeMap;
use std::time::Duration;

use sluicefs_client::Result;
use sluicefs_proto::id::FilesystemId;
use sluicefs_proto::limits::SHORT_EXTENT_BYTES;
use sluicefs_proto::message::{
    Candidate, Candidates, Code, Extent, FileMap, GetMap, ListCandidates, ListReferences,
    Reference, References, Stripe, Upkeep, query,
};

use crate::rewrite::{Rewriter, unknown_stripe};
use crate::sweep::is_nearly_full;
use crate::{IDLE, Keeper};

/// What is never left alone is compacted after this many times `compact_after`.
const PATIENCE: u32 = 10;
/// The shortest run that is worth joining.
const RUN_EXTENTS: usize = 8;
/// Less than this would free no block.
const FEWEST_DEAD_BYTES: u32 = 8 << 10;
/// A stripe with more is left alone, which bounds the keeper's memory.
const MAX_REFERENCES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Work {
    FragmentedFiles,
    ThinnedStripes,
}

impl Keeper {
    pub(crate) async fn keep_compacting(&self) {
        let mut due = Duration::ZERO;
        loop {
            self.clock().sleep(IDLE).await;
            let is_urgent = is_nearly_full(&(self.describe_node)());
            if !is_urgent && self.clock().now() < due {
                continue;
            }
            for filesystem in self.led() {
                // A fragmented file's rewrite leaves many stripes dead that are now only thin.
                for work in [Work::FragmentedFiles, Work::ThinnedStripes] {
                    let is_urgent = is_urgent && work == Work::ThinnedStripes;
                    if let Err(error) = self.compact(filesystem, work, is_urgent).await {
                        tracing::warn!("can't compact filesystem {filesystem} for now: {error}");
                    }
                }
            }
            due = self.clock().now() + self.settings.compact_after / 2;
        }
    }

    fn is_due(&self, candidate: &Candidate, is_urgent: bool) -> bool {
        let age = |then_ns: i64| Duration::from_nanos(self.clock().unix_ns().abs_diff(then_ns));
        let wait = if is_urgent {
            IDLE.min(self.settings.compact_after)
        } else {
            self.settings.compact_after
        };
        age(candidate.last_ns) >= wait || age(candidate.first_ns) >= wait.saturating_mul(PATIENCE)
    }

    async fn compact(&self, filesystem: FilesystemId, work: Work, is_urgent: bool) -> Result<()> {
        let (files, mut after) = (work == Work::FragmentedFiles, 0);
        while self.led().contains(&filesystem) {
            let list = query::Kind::ListCandidates(ListCandidates { files, after });
            let Candidates { mut candidates } = self.query(filesystem, list).await?;
            let Some(last) = candidates.last() else { break };
            after = last.id;
            candidates.retain(|candidate| self.is_due(candidate, is_urgent));
            let mut rewriter = Rewriter::new(self, filesystem, is_urgent);
            for &Candidate { id, .. } in &candidates {
                match work {
                    Work::FragmentedFiles => {
                        self.gather_runs(filesystem, id, &mut rewriter).await?
                    }
                    Work::ThinnedStripes => {
                        self.gather_remains(filesystem, id, &mut rewriter).await?
                    }
                }
            }
            rewriter.flush().await?;
            if !candidates.is_empty() && !rewriter.has_skipped {
                let mut upkeep = Upkeep::default();
                match work {
                    Work::FragmentedFiles => upkeep.compacted_files = candidates,
                    Work::ThinnedStripes => upkeep.compacted_stripes = candidates,
                }
                self.record(filesystem, upkeep).await?;
            }
        }
        Ok(())
    }

    async fn gather_runs(
        &self,
        filesystem: FilesystemId,
        inode: u64,
        rewriter: &mut Rewriter<'_>,
    ) -> Result<()> {
        // The start of a run is held back until the run is known to be long enough.
        let (mut held, mut length, mut end) = (Vec::<(Extent, Stripe)>::new(), 0, 0);
        let mut offset = 0;
        while offset != u64::MAX {
            let map: FileMap = match self
                .query(filesystem, query::Kind::GetMap(GetMap { inode, offset }))
                .await
            {
                Err(error) if matches!(error.code(), Some(Code::Stale | Code::NotFound)) => break,
                map => map?,
            };
            for (extent, stripe) in extents_from(&map, offset)? {
                let is_short = extent.length < SHORT_EXTENT_BYTES && !stripe.is_promised();
                if !is_short || extent.offset != end {
                    (held, length) = (Vec::new(), 0);
                }
                end = extent.end();
                if is_short {
                    held.push((extent, stripe.clone()));
                    length += 1;
                }
                if length >= RUN_EXTENTS {
                    for (extent, stripe) in std::mem::take(&mut held) {
                        // Joining extents changes their keys, so snapshots keep the old ones.
                        for part in rewriter.cut(Reference {
                            inode,
                            extent: Some(extent),
                            preserved_from: 0,
                        }) {
                            rewriter.push(part, &stripe).await?;
                        }
                    }
                }
            }
            offset = map.end;
        }
        Ok(())
    }

    async fn gather_remains(
        &self,
        filesystem: FilesystemId,
        id: u64,
        rewriter: &mut Rewriter<'_>,
    ) -> Result<()> {
        let found = self.find_stripe(filesystem, id).await?;
        let Some(stripe) = found.as_ref().filter(|it| !it.is_promised()) else {
            return Ok(());
        };
        let (mut parts, mut after) = (Vec::new(), Vec::new());
        loop {
            let list = query::Kind::ListReferences(ListReferences { stripe: id, after });
            let References { references, next } = self.query(filesystem, list).await?;
            parts.extend(references.into_iter().flat_map(|whole| rewriter.cut(whole)));
            if parts.len() > MAX_REFERENCES {
                return Ok(());
            }
            if next.is_empty() {
                break;
            }
            after = next;
        }
        parts.sort_by_key(|part| part.extent.map(|it| it.stripe_offset));
        let (mut live_bytes, mut end) = (0, 0);
        for part in parts.iter().filter_map(|part| part.extent) {
            let part_end = part.stripe_offset + part.length;
            live_bytes += part_end.saturating_sub(part.stripe_offset.max(end));
            end = end.max(part_end);
        }
        if stripe.length.saturating_sub(live_bytes) >= live_bytes.max(FEWEST_DEAD_BYTES) {
            for part in parts {
                rewriter.push(part, stripe).await?;
            }
        }
        Ok(())
    }
}

/// The map's extents from `offset` on, each with its stripe.
fn extents_from(map: &FileMap, offset: u64) -> Result<Vec<(Extent, &Stripe)>> {
    let stripes: BTreeMap<u64, &Stripe> = map.stripes.iter().map(|it| (it.id, it)).collect();
    let with_stripe = |extent: Extent| {
        Ok((extent, *stripes.get(&extent.stripe).ok_or_else(|| unknown_stripe(extent))?))
    };
    map.extents.iter().filter_map(|extent| extent.clip(offset, u64::MAX)).map(with_stripe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_that_lacks_an_extents_stripe_is_an_error() {
        let extent = Extent { offset: 0, length: 10, stripe: 7, stripe_offset: 0 };
        let mut map = FileMap { extents: vec![extent], ..FileMap::default() };
        assert!(extents_from(&map, 0).is_err());
        map.stripes.push(Stripe { id: 7, ..Stripe::default() });
        assert_eq!(extents_from(&map, 0).unwrap(), [(extent, &map.stripes[0])]);
    }
}
