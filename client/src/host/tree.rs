//! The parts of stripes that a tree's files are made of.

use std::collections::BTreeMap;
use std::ops::Range;

use futures::{StreamExt, stream};
use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::{
    Caller, Code, FileMap, GetMap, Listed, Listing, Stripe, mode, query,
};
use sluicefs_proto::posix::access;

use crate::error::{Error, Result, malformed};
use crate::filesystem::{Filesystem, long_page};
use crate::stripe::{PAGE_BYTES, Span};

const PARALLEL_MAPS: usize = 32;

#[derive(Default)]
pub struct Parts {
    pub files: u64,
    stripes: BTreeMap<u64, (Stripe, Vec<Range<u32>>)>,
}

fn join_neighbours(ranges: &mut Vec<Range<u32>>) {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        // No page is then fetched twice, and none that holds nothing of theirs.
        let is_near = next.start < last.end + PAGE_BYTES;
        last.end = last.end.max(if is_near { next.end } else { 0 });
        is_near
    });
}

impl Parts {
    fn add(&mut self, map: FileMap) -> Result<()> {
        for stripe in map.stripes {
            if !stripe.is_sound() {
                return Err(malformed("stripe"));
            }
            self.stripes.entry(stripe.id).or_insert((stripe, Vec::new()));
        }
        for extent in map.extents {
            let range = extent.stripe_offset..extent.stripe_offset.saturating_add(extent.length);
            let known = self.stripes.get_mut(&extent.stripe).filter(|it| range.end <= it.0.length);
            let (_, ranges) = known.ok_or_else(|| malformed("extent map"))?;
            if ranges.len() == ranges.capacity() {
                join_neighbours(ranges);
                ranges.reserve(ranges.len());
            }
            ranges.push(range);
        }
        Ok(())
    }

    /// Whole pages, a block at most at a time. What has not drained is on this host already, or out of reach.
    pub fn pages(&self) -> impl Iterator<Item = Span> + Send {
        self.stripes.values().filter(|(stripe, _)| !stripe.is_promised()).flat_map(pages_of)
    }
}

fn pages_of((stripe, ranges): &(Stripe, Vec<Range<u32>>)) -> Vec<Span> {
    let spans = ranges.iter().flat_map(|it| Span::cut(stripe, it.start, it.end - it.start));
    spans.map(|(span, _)| span.pages()).collect()
}

/// What has been deleted meanwhile is passed over.
fn unless_gone<T>(result: Result<T>, name: &[u8]) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.code(), Some(Code::NotFound | Code::Stale)) => Ok(None),
        Err(error) if error.code().is_some() => Err(Error::local(
            error.errno(),
            format_args!("{}: {error}", String::from_utf8_lossy(name)),
        )),
        result => result.map(Some),
    }
}

impl Filesystem {
    /// Takes every `shards`th file from `shard` on, depth first and by name. A relative link to a file
    /// counts as that file, and other links are passed over.
    pub(super) async fn parts_of(
        &self,
        caller: &Caller,
        top: InodeId,
        (shard, shards): (u32, u32),
    ) -> Result<Parts> {
        let (mut parts, mut place) = (Parts::default(), 0);
        let top = FileMap { inode: Some(self.stat(top).await?), ..FileMap::default() };
        let mut pending = vec![(b".".to_vec(), top)];
        while !pending.is_empty() {
            let mut files = Vec::new();
            while let Some((path, map)) =
                pending.pop_if(|(_, map)| map.inode.as_ref().is_none_or(|it| !it.is_directory()))
            {
                let Some(map) = self.as_file(caller, &path, map).await? else { continue };
                files
                    .extend((place % u64::from(shards) == u64::from(shard)).then_some((path, map)));
                place += 1;
            }
            let loads: Vec<_> =
                files.into_iter().map(|(path, map)| self.whole_map(caller, path, map)).collect();
            let mut loads = stream::iter(loads).buffer_unordered(PARALLEL_MAPS);
            while let Some(maps) = loads.next().await {
                parts.files += 1;
                maps?.into_iter().try_for_each(|map| parts.add(map))?;
            }
            if let Some((path, FileMap { inode: Some(directory), .. })) = pending.pop() {
                let entries =
                    unless_gone(self.list_with_maps(caller, InodeId(directory.id)).await, &path)?;
                let beneath =
                    |(name, map): (Vec<u8>, FileMap)| ([&path, &b"/"[..], &name].concat(), map);
                pending.extend(entries.into_iter().flatten().rev().map(beneath));
            }
        }
        parts.stripes.values_mut().for_each(|(_, ranges)| join_neighbours(ranges));
        Ok(parts)
    }

    async fn list_with_maps(
        &self,
        caller: &Caller,
        directory: InodeId,
    ) -> Result<BTreeMap<Vec<u8>, FileMap>> {
        self.0.bulk.settle_directory(directory.0).await;
        let (mut entries, mut after) = (BTreeMap::new(), 0);
        loop {
            let page: Listing =
                self.0.query(caller, query::Kind::List(long_page(directory, after))).await?;
            access::check(caller, &page.directory.unwrap_or_default(), mode::EXECUTE)?;
            for Listed { entry, map } in page.entries {
                let (entry, map) = entry.zip(map).ok_or_else(|| malformed("entry"))?;
                after = entry.cursor;
                entries.insert(entry.name, map);
            }
            if page.complete {
                return Ok(entries);
            }
        }
    }

    async fn as_file(&self, caller: &Caller, path: &[u8], map: FileMap) -> Result<Option<FileMap>> {
        let Some(link) =
            map.inode.as_ref().filter(|it| it.is_symlink() && !it.target.starts_with(b"/"))
        else {
            return Ok(Some(map).filter(|map| map.inode.as_ref().is_some_and(|it| it.is_file())));
        };
        let Some(directory) = unless_gone(self.stat(InodeId(link.parent)).await, path)? else {
            return Ok(None);
        };
        match self.resolve_from(caller, Some(directory), &link.target, true).await {
            Ok(file) => {
                Ok(file.is_file().then(|| FileMap { inode: Some(file), ..FileMap::default() }))
            }
            Err(error) if error.code().is_some() || error == Error::LinkLoop => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// `first` may have only the attributes.
    async fn whole_map(
        &self,
        caller: &Caller,
        path: Vec<u8>,
        first: FileMap,
    ) -> Result<Vec<FileMap>> {
        let file = first.inode.clone().unwrap_or_default();
        unless_gone(access::check(caller, &file, mode::READ).map_err(Error::from), &path)?;
        let (mut offset, mut maps) = (first.end, vec![first]);
        while offset < file.size {
            let ask = query::Kind::GetMap(GetMap { inode: file.id, offset });
            let Some(map): Option<FileMap> = unless_gone(self.0.query(caller, ask).await, &path)?
            else {
                break;
            };
            offset = map.end.max(offset + 1);
            maps.push(map);
        }
        Ok(maps)
    }
}
