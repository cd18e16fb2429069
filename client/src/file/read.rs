//! Reads: from the extent map to blocks that were read ahead, or to exact ranges of shards.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use sluicefs_fabric::Buffer;
use sluicefs_proto::message::{Code, FileMap, GetMap, query};

use super::File;
use super::arrivals::Arrivals;
use super::block_cache::Arrival;
use super::fetch::Fetched;
use super::map::{Page, Piece};
use super::read_ahead::Run;
use crate::error::{Error, Result, malformed};
use crate::stripe::{BLOCK_BYTES, Span};

/// An open file is checked for other clients' changes this often, and at each read of its end.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A read waits for another's check for this part of its timeout, and then makes its own.
const TIMEOUT_TO_RECHECK_WAIT: u32 = 12;
/// The most that one [`File::read`] returns.
const MAX_READ_BYTES: usize = 16 << 20;
/// The first may have come from an old map, and the second from one that a keeper then outdated.
const HOPELESS_FAILURES: u32 = 3;

/// The bytes of one read, still in the buffers that they arrived in.
#[derive(Debug, Default)]
pub struct Data {
    len: usize,
    /// In order. What lies between them is zeros.
    segments: Vec<Segment>,
}

#[derive(Debug)]
struct Segment {
    at: usize,
    buffer: Arc<Buffer>,
    range: Range<usize>,
}

impl Data {
    /// How many bytes were read.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the read began at or past the end of the file.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes, in the pieces that they lie in.
    pub fn slices(&self) -> Vec<&[u8]> {
        static ZEROS: [u8; 64 << 10] = [0; _];
        let zeros = |hole: Range<usize>| {
            hole.clone()
                .step_by(ZEROS.len())
                .map(move |at| &ZEROS[..ZEROS.len().min(hole.end - at)])
        };
        let (mut slices, mut at) = (Vec::with_capacity(self.segments.len()), 0);
        for segment in &self.segments {
            slices.extend(zeros(at..segment.at));
            slices.push(&segment.buffer[segment.range.clone()]);
            at = segment.at + segment.range.len();
        }
        slices.extend(zeros(at..self.len));
        slices
    }

    /// The bytes in one piece. They are copied only if they are in several.
    pub fn bytes(&self) -> Cow<'_, [u8]> {
        match self.slices()[..] {
            [only] => Cow::Borrowed(only),
            ref slices => Cow::Owned(slices.concat()),
        }
    }
}

pub(super) fn distance(from: u64, to: u64) -> usize {
    usize::try_from(to - from).expect("both lie within one read")
}

impl File {
    /// Reads `length` bytes, or fewer at the end of the file or past 16 MiB.
    pub async fn read(&self, offset: u64, length: usize) -> Result<Data> {
        if !self.options.read {
            return Err(Error::WrongAccess);
        }
        let range = offset..offset.saturating_add(length.min(MAX_READ_BYTES) as u64);
        let began = self.client.now();
        self.catch_up(&range).await?;
        let run = self.streams.lock().advance(&range);
        let arrivals = Arrivals::new();
        let attempt = || self.read_range(range.clone(), run, &arrivals);
        let data = self.persevere(offset, &arrivals, attempt).await?;
        self.client.meter.note_read(self.client.now() - began, data.len);
        self.meter.note_read(data.len);
        Ok(data)
    }

    /// Tries a read at `offset` for as long as that could help. The timeout runs from the last try
    /// that brought it nearer its end.
    pub(super) async fn persevere<T, F>(
        &self,
        offset: u64,
        arrivals: &Arrivals<impl Sized>,
        attempt: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (mut retry, mut failures) = (self.client.cluster.retry(), BTreeMap::new());
        let mut missing = None;
        loop {
            let (error, shard) = match attempt().await {
                Err(error @ Error::NotRead { shard, .. }) => (error, shard),
                Err(error @ Error::Undrained(stripe)) => {
                    (error, self.client.stripes.shard(stripe, 0, 0))
                }
                Ok(_)
                    if self.frozen.is_some_and(|(_, it)| {
                        it != self.inode.state.lock().map.inode().data_version
                    }) =>
                {
                    return Err(Code::Stale.into());
                }
                result => return result,
            };
            let fewest = arrivals.fewest_missing();
            if missing.replace(fewest).is_some_and(|before| fewest < before) {
                retry = self.client.cluster.retry();
            }
            // The stripe may have drained, or have been replaced and freed, or its shards may have moved.
            self.inode.state.lock().map.forget_pages();
            self.load_page(offset).await?;
            self.client.stripes.refresh().await?;
            let is_passing = error.is_passing_read_failure();
            let count = failures.entry(shard).or_insert(0);
            *count += u32::from(!is_passing);
            // Only a wait for a device runs out of time: an old map is replaced however late it is.
            if *count == HOPELESS_FAILURES || is_passing && !retry.pause().await {
                return Err(error);
            }
        }
    }

    /// Makes the map include this client's writes to `range`, and other clients' recent commits.
    pub(super) async fn catch_up(&self, range: &Range<u64>) -> Result<()> {
        if self.was_pending {
            self.client.bulk.settle_file(self.id().0).await;
        }
        let since = self.client.now().saturating_sub(RECHECK_INTERVAL);
        let (is_dirty, is_at_end, is_old) = {
            let state = self.inode.state.lock();
            let size = state.map.inode().size;
            (state.writes.affects(range, size), range.start >= size, state.map.is_older_than(since))
        };
        if is_dirty {
            self.inode.settle().await;
        } else if is_at_end {
            self.refresh().await?;
        } else if is_old {
            self.recheck(since).await?;
        }
        // The old bytes of a range whose write was lost would be wrong ones.
        self.check_saved()
    }

    /// One read asks for all. If each did, a leader that was slow would be kept so by their asking.
    async fn recheck(&self, since: Duration) -> Result<()> {
        let (cluster, rechecking) = (&self.client.cluster, &self.inode.rechecking);
        let patience = cluster.options().timeout / TIMEOUT_TO_RECHECK_WAIT;
        let _turn = match rechecking.try_lock() {
            Some(turn) => Some(turn),
            None => cluster.environment().within(patience, rechecking.lock()).await,
        };
        let is_old = self.inode.state.lock().map.is_older_than(since);
        if is_old { self.refresh().await } else { Ok(()) }
    }

    pub(super) async fn refresh(&self) -> Result<()> {
        let asked = self.client.now();
        let inode = self.client.get_inode(self.id()).await?;
        let map = &mut self.inode.state.lock().map;
        map.confirm(&inode, asked);
        map.note_detours(self.client.stripes.detours());
        Ok(())
    }

    pub(super) async fn page(&self, offset: u64) -> Result<Arc<Page>> {
        let cached = self.inode.state.lock().map.page(offset);
        match cached {
            Some(page) => Ok(page),
            None => self.load_page(offset).await,
        }
    }

    async fn load_page(&self, offset: u64) -> Result<Arc<Page>> {
        let asked = self.client.now();
        let ask = query::Kind::GetMap(GetMap { inode: self.id().0, offset });
        let map: FileMap = self.client.query(&self.caller, ask).await?;
        let page = self.inode.state.lock().map.add(map, asked)?;
        if page.range.contains(&offset) { Ok(page) } else { Err(malformed("extent map")) }
    }

    /// The stored parts of `range`, and where it or the file ends.
    pub(super) async fn plan(
        &self,
        range: Range<u64>,
        run: Option<Run>,
    ) -> Result<(Vec<Piece>, u64)> {
        let (mut pieces, mut at) = (Vec::new(), range.start);
        while at < range.end {
            let page = self.page(at).await?;
            let end = range.end.min(page.range.end).min(page.file_bytes).max(at);
            let first = pieces.len();
            pieces.extend(page.pieces(at..end));
            if let Some(run) = run {
                self.read_ahead(run, &page, &pieces[first..]);
            }
            at = end;
            if at >= page.file_bytes {
                break;
            }
        }
        Ok((pieces, at))
    }

    async fn read_range(
        &self,
        range: Range<u64>,
        run: Option<Run>,
        arrivals: &Arrivals<Segment>,
    ) -> Result<Data> {
        let (pieces, end) = self.plan(range.clone(), run).await?;
        let segments = arrivals.gather(pieces, |piece| self.read_piece(range.start, piece)).await?;
        Ok(Data { len: distance(range.start, end), segments })
    }

    fn read_ahead(&self, run: Run, page: &Page, wanted_now: &[Piece]) {
        let now = self.client.now();
        let ahead = {
            let mut streams = self.streams.lock();
            let share_bytes = self.client.blocks.share_bytes(now, streams.counted(run));
            if share_bytes < u64::from(BLOCK_BYTES) {
                return;
            }
            streams.extend(run, share_bytes, page.range.start..page.range.end.min(page.file_bytes))
        };
        let mut ahead = page.pieces(ahead);
        if run.is_backward {
            ahead.reverse();
        }
        for Piece { block, .. } in wanted_now.iter().chain(&ahead).filter(|piece| piece.is_dense) {
            if let Some(arrival) = self.client.blocks.admit(block) {
                self.fetch(*block, arrival);
            }
        }
    }

    fn fetch(&self, block: Span, arrival: Arrival) {
        let client = Arc::clone(&self.client);
        let task = async move {
            match client.fetch(block).await {
                Ok(whole) => drop(arrival.send(whole.buffer)),
                // Whoever needs the bytes asks for them again, and gets the error.
                Err(_) => {
                    client.blocks.remove(&block);
                    client.packed.remove(&block);
                }
            }
        };
        self.client.cluster.spawn(task);
    }

    async fn read_piece(&self, read_start: u64, piece: Piece) -> Result<Segment> {
        let Piece { file_offset, span, block, is_dense } = piece;
        let cached = if is_dense {
            self.client.blocks.take(&block, span.length)
        } else {
            let now = self.client.now();
            self.client.packed.read(now, &block, span.length, |arrival| self.fetch(block, arrival))
        };
        let Fetched { buffer, range } = match OptionFuture::from(cached).await {
            Some(Ok(buffer)) => Fetched::part(buffer, &block, &span),
            _ => self.client.fetch(span).await?,
        };
        Ok(Segment { at: distance(read_start, file_offset), buffer, range })
    }
}
