//! Reading a file of the source: at the job's rate, past its holes, and only while it stays the same.

use std::cell::Cell;
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;

use crate::job::Job;
use crate::node::{Kind, Node};
use crate::tree::{Source, SourceFile};

pub const PIECE_BYTES: u64 = 1 << 20;

fn changed() -> Error {
    Error::new(ErrorKind::InvalidData, "it changed while it was read")
}

fn is_same(one: &Node, other: &Node) -> bool {
    (one.size, one.mtime_ns) == (other.size, other.mtime_ns)
}

/// Whatever becomes of it, all that it was opened for is told as read in the end.
pub struct Original<'a> {
    pub job: &'a Job<'a>,
    pub file: Box<dyn SourceFile + 'a>,
    /// As it is now, which may not be as it was listed.
    pub node: Node,
    untold: Cell<(u64, u64)>,
}

impl<'a> Original<'a> {
    pub fn open(job: &'a Job, tree: &'a dyn Source, path: &[u8], listed: &Node) -> Result<Self> {
        Self::open_for(job, tree, path, 0..listed.size)
    }

    pub fn open_for(
        job: &'a Job,
        tree: &'a dyn Source,
        path: &[u8],
        range: Range<u64>,
    ) -> Result<Self> {
        let file = tree.read(path)?;
        let node = Some(file.stat(job.keeping.xattrs)?)
            .filter(|it| it.kind == Kind::File)
            .ok_or_else(changed)?;
        Ok(Self { job, file, node, untold: Cell::new((range.start, range.end)) })
    }

    /// Fails unless the file is as it was listed, both before and after.
    pub fn read_part(
        job: &'a Job,
        tree: &'a dyn Source,
        path: &[u8],
        listed: &Node,
        range: Range<u64>,
    ) -> Result<Vec<u8>> {
        let original = Self::open_for(job, tree, path, range.clone())?;
        if !is_same(&original.node, listed) || original.node.identity != listed.identity {
            return Err(changed());
        }
        let mut bytes = vec![0; index(range.end - range.start)];
        for (piece, into) in pieces(range, PIECE_BYTES).zip(bytes.chunks_mut(index(PIECE_BYTES))) {
            original.read_exactly(piece.start, into)?;
        }
        original.check_unchanged().map(|()| bytes)
    }

    fn tell_read_until(&self, offset: u64) {
        let (start, end) = self.untold.get();
        let offset = offset.clamp(start, end);
        self.untold.set((offset, end));
        self.job.observer.has_read(offset - start);
    }

    fn read_exactly(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.job.wait_to_read(into.len() as u64)?;
        self.file.read(offset, into).map_err(cut_short)?;
        self.tell_read_until(offset + into.len() as u64);
        Ok(())
    }

    pub fn read(&self, range: Range<u64>, into: &mut Vec<u8>) -> Result<()> {
        into.resize(index(range.end - range.start), 0);
        self.read_exactly(range.start, into)
    }

    /// Passes on each piece with its offset. Holes come as zeros.
    pub fn read_all(&self, mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let mut bytes = Vec::new();
        for piece in pieces(0..self.node.size, PIECE_BYTES) {
            self.read(piece.clone(), &mut bytes)?;
            take(piece.start, &bytes)?;
        }
        self.check_unchanged()
    }

    pub fn check_unchanged(&self) -> Result<()> {
        if is_same(&self.file.stat(None)?, &self.node) { Ok(()) } else { Err(changed()) }
    }

    /// The runs within `range` where it has bytes stored, or `other` does.
    pub fn each_run(
        &self,
        other: Option<&dyn SourceFile>,
        range: Range<u64>,
        mut work: impl FnMut(Range<u64>) -> Result<()>,
    ) -> Result<()> {
        let (mut offset, end) = (range.start, range.end.min(self.node.size));
        let is_one_run = self.node.is_small() && !self.node.is_sparse;
        while offset < end {
            let files = [self.file.as_ref()].into_iter().chain(other);
            let runs =
                files.map(
                    |file| if is_one_run { Ok(Some(offset..end)) } else { file.data_from(offset) },
                );
            let runs = runs.collect::<Result<Vec<_>>>()?;
            let Some(run) = runs
                .into_iter()
                .flatten()
                .min_by_key(|run| run.start)
                .filter(|run| run.start < end)
            else {
                break;
            };
            offset = run.end.max(run.start + 1).min(end);
            work(run.start..offset)?;
        }
        Ok(())
    }

    /// The same from `offset` on, in pieces.
    pub fn each_piece(
        &self,
        other: Option<&dyn SourceFile>,
        offset: u64,
        mut work: impl FnMut(Range<u64>) -> Result<()>,
    ) -> Result<()> {
        self.each_run(other, offset..u64::MAX, |run| {
            pieces(run, PIECE_BYTES).try_for_each(&mut work)
        })
    }
}

impl Drop for Original<'_> {
    fn drop(&mut self) {
        self.tell_read_until(u64::MAX);
    }
}

/// Cuts the range at each multiple of `step`.
pub fn pieces(range: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
    let from = move |start: u64| {
        (start < range.end).then(|| start..range.end.min((start / step + 1) * step))
    };
    std::iter::successors(from(range.start), move |last| from(last.end))
}

pub fn index(bytes: u64) -> usize {
    bytes.try_into().expect("a piece fits in memory")
}

/// A read of a file that has become shorter.
pub fn cut_short(error: Error) -> Error {
    if error.kind() == ErrorKind::UnexpectedEof { changed() } else { error }
}
