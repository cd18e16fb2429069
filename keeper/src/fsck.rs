//! Checking a filesystem that is in use: its names against its inodes and extents, and those against
//! the shards. It changes nothing, but has the keepers mend the bad shards that it finds.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::{BoxFuture, Shared, join_all};
use futures::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use sluicefs_client::{BufferPool, Caller, Cluster, Error, InodeId, Result, ShardOp, StripeIo};
use sluicefs_proto::id::{FilesystemId, StripeId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    Code, Damage, Done, Examination, Examine, Examined, Extent, Failure, FileMap, GetMap,
    GetStripe, Stripe, Stripes, query,
};
use sluicefs_proto::shard::ShardError;

use crate::FREE_BUFFER_BYTES;
use crate::mend::is_damage;
use crate::rewrite::cut;

const PARALLEL_FILES: usize = 8;
const PARALLEL_CHUNKS: usize = 4;
/// Files that share a chunk are usually neighbours, so it is read once.
const REMEMBERED_CHUNKS: usize = 1 << 16;

/// How much of each shard is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Its last block, which shows that it is there.
    Quick,
    /// All of it.
    Full,
}

/// What is wrong with a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Its records disagree, in this way.
    Records(String),
    /// This many of its bytes are on no working device in good order.
    Lost(u64),
    /// This many can't be read until a device is back.
    OutOfReach(u64),
    /// This many are only on a host that writes back. That is a fault only if the host is lost.
    Undrained(u64),
}

/// What a check has been through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Not counting the root.
    pub directories: u64,
    /// Every other name.
    pub files: u64,
    /// What those files store.
    pub bytes: u64,
    /// Shards that are missing or fail their checksums.
    pub bad_shards: u64,
    /// Shards on devices that don't answer.
    pub unreached_shards: u64,
}

type ChunkCheck = Shared<BoxFuture<'static, Result<bool>>>;

struct Checker {
    cluster: Cluster,
    filesystem: FilesystemId,
    io: Arc<StripeIo>,
    depth: Depth,
    pool: BufferPool,
    totals: Mutex<Totals>,
}

#[derive(Default)]
struct Remembered(Mutex<BTreeMap<(u64, u16), ChunkCheck>>);

/// Calls `found` with the path of each file that has a fault, beneath the root of the filesystem or
/// of a snapshot. The cluster's environment must hold a ticket to read the filesystem.
pub async fn check(
    cluster: &Cluster,
    (filesystem, root): (FilesystemId, InodeId),
    depth: Depth,
    mut found: impl FnMut(&[u8], Fault),
) -> Result<Totals> {
    let (io, pool) =
        (StripeIo::open(cluster, filesystem).await?, BufferPool::new(FREE_BUFFER_BYTES));
    cluster.describe().await?;
    let checker = Arc::new(Checker {
        cluster: cluster.clone(),
        filesystem,
        io,
        depth,
        pool,
        totals: Mutex::default(),
    });
    let remembered = Remembered::default();
    // Depth first, so that only a page of each level waits here.
    let mut pages = vec![(Vec::new(), Examine { directory: root.0, after: 0 })];
    while let Some((parent, ask)) = pages.pop() {
        let Some(page) =
            unless_gone::<Examination>(checker.query(query::Kind::Examine(ask)).await)?
        else {
            continue;
        };
        if let Some(last) =
            page.entries.last().and_then(|it| it.entry.as_ref()).filter(|_| !page.complete)
        {
            pages.push((parent.clone(), Examine { after: last.cursor, ..ask }));
        }
        let checks: Vec<_> = page.entries.iter().map(|it| checker.entry(it, &remembered)).collect();
        let faults: Vec<_> = stream::iter(checks).buffered(PARALLEL_FILES).collect().await;
        for (examined, fault) in page.entries.iter().zip(faults) {
            let name = examined.entry.as_ref().map_or(&[][..], |entry| &entry.name);
            let path = [&parent[..], b"/", name].concat();
            fault?.into_iter().for_each(|fault| found(&path, fault));
            let mut totals = checker.totals.lock();
            match &examined.inode {
                Some(inode) if inode.is_directory() => {
                    totals.directories += 1;
                    pages.push((path, Examine { directory: inode.id, after: 0 }));
                }
                inode => {
                    totals.files += 1;
                    totals.bytes += inode.as_ref().map_or(0, |inode| inode.stored_bytes);
                }
            }
        }
    }
    Ok(*checker.totals.lock())
}

/// `None` if it has been deleted since it was listed.
fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.code(), Some(Code::NotFound | Code::Stale)) => Ok(None),
        result => result.map(Some),
    }
}

impl Checker {
    async fn query<T: TryFrom<Answer, Error = Failure>>(&self, kind: query::Kind) -> Result<T> {
        self.cluster.query(self.filesystem.into(), &Caller::default(), kind).await
    }

    async fn map(&self, inode: u64, offset: u64) -> Result<Option<FileMap>> {
        unless_gone(self.query(query::Kind::GetMap(GetMap { inode, offset })).await)
    }

    async fn entry(
        self: &Arc<Self>,
        examined: &Examined,
        remembered: &Remembered,
    ) -> Result<Option<Fault>> {
        if !examined.fault.is_empty() {
            return Ok(Some(Fault::Records(examined.fault.clone())));
        }
        let Some(inode) = examined.inode.as_ref().filter(|inode| inode.extents > 0) else {
            return Ok(None);
        };
        let (mut offset, mut lost, mut out_of_reach, mut undrained) = (0, 0, 0, 0);
        while offset < inode.size
            && let Some(map) = self.map(inode.id, offset).await?
        {
            let mut checks = Vec::new();
            for extent in map.extents.iter().filter_map(|extent| extent.clip(offset, map.end)) {
                let stripe = map
                    .stripes
                    .iter()
                    .find(|stripe| stripe.id == extent.stripe && stripe.is_sound());
                let Some(stripe) = stripe else {
                    return Ok(Some(Fault::Records("an extent has no stripe".into())));
                };
                if stripe.is_promised() {
                    undrained += u64::from(extent.length);
                    continue;
                }
                checks.extend(
                    cut(extent, stripe.chunk_bytes)
                        .map(|part| self.part(inode.id, part, stripe, remembered)),
                );
            }
            for fault in stream::iter(checks).buffered(PARALLEL_CHUNKS).collect::<Vec<_>>().await {
                match fault? {
                    Some(Fault::Lost(bytes)) => lost += bytes,
                    Some(Fault::OutOfReach(bytes)) => out_of_reach += bytes,
                    _ => {}
                }
            }
            offset = map.end;
        }
        Ok((lost > 0)
            .then_some(Fault::Lost(lost))
            .or((out_of_reach > 0).then_some(Fault::OutOfReach(out_of_reach)))
            .or((undrained > 0).then_some(Fault::Undrained(undrained))))
    }

    /// `part` of the file lies in one chunk.
    async fn part(
        self: &Arc<Self>,
        inode: u64,
        part: Extent,
        stripe: &Stripe,
        remembered: &Remembered,
    ) -> Result<Option<Fault>> {
        let index = u16::try_from(part.stripe_offset / stripe.chunk_bytes)
            .expect("a sound stripe has few chunks");
        let check = {
            let mut all = remembered.0.lock();
            if all.len() >= REMEMBERED_CHUNKS {
                all.clear();
            }
            all.entry((stripe.id, index))
                .or_insert_with(|| Arc::clone(self).chunk(stripe.clone(), index).boxed().shared())
                .clone()
        };
        if check.await? {
            return Ok(None);
        }
        // No shard need be whole for these bytes to be readable, and the file may have changed.
        let mut remains = self.remains(inode, part).await?;
        while let Some((stripe, extents)) = &remains
            && let Some(fault) = self.read(stripe, extents).await?
        {
            // A failure shows nothing if those shards were freed or moved before they were read.
            let now = self.remains(inode, part).await?;
            if now == remains {
                return Ok(Some(fault));
            }
            remains = now;
        }
        Ok(None)
    }

    /// The stripe of `part` as it is now, and the extents that the file still has of `part`.
    async fn remains(&self, inode: u64, part: Extent) -> Result<Option<(Stripe, Vec<Extent>)>> {
        let map = self.map(inode, part.offset).await?.unwrap_or_default();
        let of_stripe = map.extents.iter().filter(|it| it.stripe == part.stripe);
        let extents = of_stripe.filter_map(|it| it.clip(part.offset, part.end())).collect();
        Ok(map.stripes.into_iter().find(|it| it.id == part.stripe).map(|it| (it, extents)))
    }

    async fn read(&self, stripe: &Stripe, extents: &[Extent]) -> Result<Option<Fault>> {
        self.io.refresh().await?;
        let (mut bytes, mut is_lost) = (0, false);
        for extent in extents {
            if let Err(error) =
                self.io.get_range(stripe, extent.stripe_offset, extent.length, &self.pool).await
            {
                bytes += u64::from(extent.length);
                is_lost |= !matches!(
                    error,
                    Error::NotRead { cause: ShardError::Unreachable | ShardError::Denied, .. }
                );
            }
        }
        Ok((bytes > 0).then_some(if is_lost {
            Fault::Lost(bytes)
        } else {
            Fault::OutOfReach(bytes)
        }))
    }

    /// Whether the chunk has enough good shards to be read, or has been deleted.
    async fn chunk(self: Arc<Self>, mut stripe: Stripe, index: u16) -> Result<bool> {
        loop {
            let chunk = stripe.chunks[usize::from(index)];
            let length = stripe.shard_length(index);
            let offset = if self.depth == Depth::Quick { length - 1 } else { 0 };
            let placement = self.io.placement_of([chunk]).await?;
            let (reached, down): (Vec<_>, Vec<_>) =
                placement.holders(chunk).partition(|it| !self.io.is_down(it.1));
            let gets = reached.into_iter().map(|(place, device)| {
                let shard = self.io.shard(StripeId(stripe.id), index, chunk.slice_at(place));
                self.io.command(
                    device,
                    ShardOp::Get {
                        shard,
                        offset,
                        into: self.pool.take((length - offset) as usize),
                    },
                )
            });
            let errors: Vec<ShardError> =
                join_all(gets).await.into_iter().filter_map(|it| it.err()).collect();
            let bad = errors.iter().filter(|&&error| is_damage(error)).count();
            if bad > 0 {
                let now: Stripes =
                    self.query(query::Kind::GetStripe(GetStripe { stripe: stripe.id })).await?;
                let Some(now) = now.stripes.into_iter().next() else { return Ok(true) };
                if now.chunks[usize::from(index)] != chunk {
                    stripe = now;
                    continue;
                }
                let damage = Ask::Damage(Damage { stripe: stripe.id, chunk: index.into() });
                self.cluster.call::<Done>(self.filesystem.into(), damage).await?;
            }
            let mut totals = self.totals.lock();
            totals.bad_shards += bad as u64;
            totals.unreached_shards += (errors.len() - bad + down.len()) as u64;
            let good = chunk.stored_on.count_ones() as usize - errors.len() - down.len();
            return Ok(
                good >= stripe.protection.unwrap_or_default().needed_shards(chunk.form()) as usize
            );
        }
    }
}
