//! Reading the journal back into an index.

use std::io;

use sluicefs_fabric::Buffer;

use super::index::Index;
use super::own_buffer;
use super::page::{self, Change, Checkpoint, PageLabel, Record};
use super::superblock::Superblock;
use crate::device::{self, BLOCK_BYTES, Io, IoKind, Queue, Span, Spans};

/// How many pages are read at once, and how far past its apparent end the journal is searched for
/// pages that show the end to be a hole.
const WINDOW_PAGES: usize = 256;

/// What the journal holds.
pub(super) struct Replay {
    pub index: Index,
    /// The page after the last whole commit.
    pub end: u64,
    pub checkpoint: Checkpoint,
    /// The shards put by the last whole commit, whose flush may not have finished.
    pub unproven: Vec<u128>,
    /// The pages of whole commits that only one copy holds, each with the copy that lacks it.
    pub lone_pages: Vec<(u64, usize)>,
    /// How many of those the last whole commit has, where a power cut may be the reason.
    pub lone_in_last_commit: usize,
    /// Whether a commit that was durable is unreadable in both copies.
    pub damaged: bool,
}

/// The pages of one commit, as they are found.
#[derive(Default)]
struct Commit {
    pages: u16,
    records: Vec<Record>,
    lone_pages: Vec<(u64, usize)>,
}

/// Some consecutive pages of one copy of the ring.
struct Window {
    bytes: Buffer,
    unreadable: Vec<bool>,
}

/// Reads or writes consecutive blocks at the start of `buffer`, and waits.
pub(super) fn transfer(
    queue: &mut dyn Queue,
    kind: IoKind,
    buffer: Buffer,
    span: Span,
) -> (Buffer, io::Result<()>) {
    let (io, result) =
        device::run(queue, Io::transfer(0, kind, buffer, Spans::from_slice(&[span])));
    (io.buffer.expect("a transfer has a buffer"), result)
}

impl Window {
    fn read(queue: &mut dyn Queue, device_block: u64, blocks: usize) -> Self {
        let span = Span { device_block, buffer_block: 0, blocks };
        let (mut bytes, whole) =
            transfer(queue, IoKind::Read, own_buffer(blocks * BLOCK_BYTES), span);
        let mut unreadable = vec![false; blocks];
        if whole.is_err() {
            for (buffer_block, unreadable) in unreadable.iter_mut().enumerate() {
                let device_block = device_block + buffer_block as u64;
                let span = Span { device_block, buffer_block, blocks: 1 };
                let result;
                (bytes, result) = transfer(queue, IoKind::Read, bytes, span);
                *unreadable = result.is_err();
            }
        }
        Self { bytes, unreadable }
    }

    fn page(&self, at: usize) -> Option<(PageLabel, &[Record])> {
        page::decode(&self.bytes[at * BLOCK_BYTES..][..BLOCK_BYTES])
            .filter(|_| !self.unreadable[at])
    }
}

impl Replay {
    /// Replays every whole commit. Writes nothing.
    pub fn run(queue: &mut dyn Queue, superblock: &Superblock) -> Self {
        let Superblock { geometry, replay_from, durable_until, .. } = *superblock;
        let mut replay = Self {
            index: Index::default(),
            end: replay_from,
            checkpoint: Checkpoint::None,
            unproven: Vec::new(),
            lone_pages: Vec::new(),
            lone_in_last_commit: 0,
            damaged: false,
        };
        let mut commit = Commit::default();
        let (mut first, mut last_found, mut last_run) = (replay_from, durable_until, 0);
        // The first page past the whole commits that neither copy could deliver.
        let mut unreadable_at = None;
        let ring_end = replay_from + geometry.journal_pages;
        while first < ring_end.min(last_found + WINDOW_PAGES as u64) {
            let left = usize::try_from(ring_end - first).unwrap_or(usize::MAX);
            let pages = geometry.pages_before_wrap(first, left.min(WINDOW_PAGES));
            let copies =
                [0, 1].map(|copy| Window::read(queue, geometry.journal_block(copy, first), pages));
            for (at, sequence) in (0..pages).zip(first..) {
                // The number rules out earlier laps, and the device id earlier formats. The run
                // rules out what an earlier power cut left beyond the end of the journal.
                let runs = if sequence < durable_until { last_run } else { superblock.run }
                    ..=superblock.run;
                let found = copies.each_ref().map(|copy| {
                    copy.page(at).filter(|(label, _)| {
                        (label.device, label.sequence) == (superblock.device, sequence)
                            && runs.contains(&label.run)
                    })
                });
                let Some(&(label, records)) = found.iter().flatten().max_by_key(|(l, _)| l.run)
                else {
                    if copies.iter().all(|copy| copy.unreadable[at]) {
                        unreadable_at =
                            unreadable_at.filter(|&at| at >= replay.end).or(Some(sequence));
                    }
                    continue;
                };
                (last_found, last_run) = (last_found.max(sequence), label.run);
                let lacking = found.iter().position(|page| page.is_none_or(|(l, _)| l != label));
                replay.add_page(superblock, &mut commit, &label, records, lacking);
            }
            first += pages as u64;
        }
        // What can't be read just where a commit would lie may have been one.
        let next_commit = replay.end..replay.end + geometry.commit_pages() as u64;
        replay.damaged |= replay.end < durable_until
            || unreadable_at.is_some_and(|sequence| next_commit.contains(&sequence));
        replay
    }

    fn add_page(
        &mut self,
        superblock: &Superblock,
        commit: &mut Commit,
        label: &PageLabel,
        records: &[Record],
        lacking_copy: Option<usize>,
    ) {
        let commit_start = label.sequence - u64::from(label.place);
        if commit_start != self.end {
            // A commit starts only when the one before is durable, so that one was not torn.
            self.damaged = true;
            self.end = commit_start;
            *commit = Commit::default();
        }
        commit.pages += 1;
        commit.records.extend_from_slice(records);
        commit.lone_pages.extend(lacking_copy.map(|copy| (label.sequence, copy)));
        if commit.pages == label.pages {
            let commit = std::mem::take(commit);
            self.end = label.sequence + 1;
            self.checkpoint = label.checkpoint;
            self.lone_in_last_commit = commit.lone_pages.len();
            self.lone_pages.extend(commit.lone_pages);
            self.damaged |= self.apply(superblock, &commit.records).is_none();
        }
    }

    /// Fails if the records are not what this code writes.
    fn apply(&mut self, superblock: &Superblock, records: &[Record]) -> Option<()> {
        let (data, most) = (superblock.geometry.data(), superblock.geometry.commit_records);
        self.unproven.clear();
        for change in Change::decode(records)? {
            if let Change::Put(_, shard) | Change::Keep(_, shard) = &change {
                let mut extents = shard.extents.as_slice().iter();
                let inside = extents.all(|run| data.start <= run.start && run.end() <= data.end);
                (inside && shard.records() <= most.into()).then_some(())?;
            }
            if let Change::Put(key, _) = change {
                self.unproven.push(key);
            }
            self.index.apply(change);
        }
        let from = match self.checkpoint {
            Checkpoint::Running { from, .. } | Checkpoint::Complete { from } => from,
            Checkpoint::None => self.end,
        };
        (self.unproven.len() <= most as usize && from >= superblock.replay_from).then_some(())
    }
}
