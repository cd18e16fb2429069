//! The journal's writer: group commit, and checkpoints that ride along with commits.
//!
//! One commit is under way at a time: its pages are written to both copies of the ring, then one
//! flush makes them durable, with the data that they name. Meanwhile the next commit collects.
//!
//! A checkpoint copies the index into the journal itself, a few pages with each commit. When it has
//! passed the last key, the pages before its start are history, and the superblock is told so.

use std::io;
use std::os::fd::BorrowedFd;

use sluicefs_fabric::Buffer;

use super::geometry::SUPERBLOCK_BLOCKS;
use super::index::Index;
use super::own_buffer;
use super::page::{self, Change, Checkpoint, PAGE_RECORDS, PageLabel, Record};
use super::superblock::Superblock;
use crate::device::{self, BLOCK_BYTES, Io, IoKind, Queue, Span, Spans};

/// Commits are numbered from one in each run.
pub(super) type CommitNumber = u64;

pub(super) struct Journal {
    queue: Box<dyn Queue>,
    superblock: Superblock,
    /// Away while a write is under way.
    buffer: Option<Buffer>,
    next_page: u64,
    checkpoint: Checkpoint,
    /// The records of the commit that is collecting.
    collecting: Vec<Record>,
    /// Whether that commit is needed even with no records.
    commit_wanted: bool,
    started: CommitNumber,
    durable: CommitNumber,
    /// What is being written, or flushed after being written.
    writing: Option<Writing>,
    /// The copies of the superblock that are out of date. The last is written first.
    stale_superblocks: Vec<u64>,
}

#[derive(Clone, Copy)]
enum Writing {
    Commit,
    Superblock,
}

impl Journal {
    /// Starts a run at `superblock.durable_until`. The superblock goes to the device before any
    /// commit does, starting with the copy `worse_copy`, so that a whole one always exists.
    pub fn start(
        queue: Box<dyn Queue>,
        superblock: Superblock,
        worse_copy: usize,
        checkpoint: Checkpoint,
    ) -> Self {
        let commit_pages = superblock.geometry.commit_pages();
        Self {
            queue,
            superblock,
            buffer: Some(own_buffer(commit_pages * BLOCK_BYTES)),
            next_page: superblock.durable_until,
            checkpoint,
            collecting: Vec::with_capacity(commit_pages * PAGE_RECORDS),
            commit_wanted: false,
            started: 0,
            durable: 0,
            writing: None,
            stale_superblocks: vec![
                SUPERBLOCK_BLOCKS[1 - worse_copy],
                SUPERBLOCK_BLOCKS[worse_copy],
            ],
        }
    }

    pub fn superblock(&self) -> &Superblock {
        &self.superblock
    }

    pub fn disconnect(&mut self) {
        self.queue = Box::new(device::Gone::default());
    }

    pub fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.queue.readiness()
    }

    /// Whether the collecting commit can take `records` more.
    pub fn has_room(&self, records: u64) -> bool {
        self.collecting.len() as u64 + records <= self.superblock.geometry.commit_records.into()
    }

    pub fn append(&mut self, change: &Change) {
        change.encode(&mut self.collecting);
        assert!(self.has_room(0), "a commit took more records than the ring is sized for");
    }

    /// Asks for a commit, and so a flush, even if nothing is appended.
    pub fn want_commit(&mut self) {
        self.commit_wanted = true;
    }

    /// The commit that makes everything so far durable.
    pub fn latest(&self) -> CommitNumber {
        self.started + u64::from(self.commit_wanted || !self.collecting.is_empty())
    }

    pub fn durable(&self) -> CommitNumber {
        self.durable
    }

    pub fn is_idle(&self) -> bool {
        self.writing.is_none() && self.stale_superblocks.is_empty() && !self.needs_commit()
    }

    fn needs_commit(&self) -> bool {
        self.latest() > self.started || matches!(self.checkpoint, Checkpoint::Running { .. })
    }

    /// Moves on as far as the device allows, but stops when a commit has become durable. `index`
    /// must hold exactly what has been appended. After an error the journal is of no further use.
    pub fn advance(&mut self, index: &Index) -> io::Result<()> {
        loop {
            let writing = match self.writing {
                Some(writing) => writing,
                None if !self.stale_superblocks.is_empty() => self.write_superblock(),
                None if self.needs_commit() => self.write_commit(index)?,
                None => return Ok(()),
            };
            self.writing = Some(writing);
            let Some((io, result)) = self.queue.poll() else { return Ok(()) };
            result?;
            if io.kind == IoKind::Write {
                self.buffer = io.buffer;
                self.queue.submit(Io::flush(0));
                continue;
            }
            self.writing = None;
            if let Writing::Commit = writing {
                self.finish_commit();
                return Ok(());
            }
        }
    }

    /// Waits until the superblock and everything appended are durable. A checkpoint may go on.
    pub fn finish(&mut self, index: &Index) -> io::Result<()> {
        let latest = self.latest();
        loop {
            let durable = self.durable;
            self.advance(index)?;
            let superblock_durable = self.stale_superblocks.is_empty()
                && !matches!(self.writing, Some(Writing::Superblock));
            if self.durable >= latest && superblock_durable {
                return Ok(());
            }
            if self.durable == durable {
                device::wait(&*self.queue);
            }
        }
    }

    fn write_superblock(&mut self) -> Writing {
        let device_block = self.stale_superblocks.pop().expect("a copy is out of date");
        let mut buffer = self.buffer.take().expect("nothing else is being written");
        self.superblock.encode(&mut buffer);
        let spans = Spans::from_slice(&[Span { device_block, buffer_block: 0, blocks: 1 }]);
        self.queue.submit(Io::transfer(0, IoKind::Write, buffer, spans));
        Writing::Superblock
    }

    fn write_commit(&mut self, index: &Index) -> io::Result<Writing> {
        self.copy_index(index);
        let Superblock { device, run, geometry, replay_from, .. } = self.superblock;
        let pages = self.collecting.len().div_ceil(PAGE_RECORDS).max(1);
        let first = self.next_page;
        self.next_page += pages as u64;
        if self.next_page - replay_from > geometry.journal_pages {
            // The geometry rules this out for any journal that this code wrote.
            return Err(io::Error::other("the journal is full"));
        }

        let mut buffer = self.buffer.take().expect("nothing else is being written");
        let mut records = self.collecting.chunks(PAGE_RECORDS);
        let count = u16::try_from(pages).expect("a commit has few pages");
        for (place, page) in (0..count).zip(buffer.chunks_exact_mut(BLOCK_BYTES)) {
            let (sequence, checkpoint) = (first + u64::from(place), self.checkpoint);
            let label = PageLabel { device, run, sequence, place, pages: count, checkpoint };
            page::encode(&label, records.next().unwrap_or_default(), page);
        }
        let before_wrap = geometry.pages_before_wrap(first, pages);
        let mut spans = Spans::new();
        for copy in 0..2 {
            for (buffer_block, blocks) in [(0, before_wrap), (before_wrap, pages - before_wrap)] {
                let device_block = geometry.journal_block(copy, first + buffer_block as u64);
                spans.extend((blocks > 0).then_some(Span { device_block, buffer_block, blocks }));
            }
        }
        self.queue.submit(Io::transfer(0, IoKind::Write, buffer, spans));
        self.collecting.clear();
        self.commit_wanted = false;
        self.started += 1;
        Ok(Writing::Commit)
    }

    /// Adds this commit's share of a checkpoint, if one is running or due.
    fn copy_index(&mut self, index: &Index) {
        let Superblock { geometry, replay_from, .. } = self.superblock;
        let due = self.next_page - replay_from >= geometry.checkpoint_due_pages(index.records());
        let (from, next_key) = match self.checkpoint {
            Checkpoint::Running { from, next_key } => (from, next_key),
            _ if due => (self.next_page, 0),
            _ => return,
        };
        let enough = self.collecting.len() + geometry.sweep_records as usize;
        self.checkpoint = Checkpoint::Complete { from };
        for (key, shard) in index.from(next_key) {
            if self.collecting.len() >= enough {
                self.checkpoint = Checkpoint::Running { from, next_key: key };
                break;
            }
            Change::Keep(key, shard).encode(&mut self.collecting);
        }
    }

    fn finish_commit(&mut self) {
        self.durable = self.started;
        if let Checkpoint::Complete { from } = self.checkpoint {
            self.checkpoint = Checkpoint::None;
            self.superblock.replay_from = from;
            self.superblock.durable_until = self.next_page;
            self.stale_superblocks.extend(SUPERBLOCK_BLOCKS);
        }
    }
}
