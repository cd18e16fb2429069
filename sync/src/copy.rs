//! Copying and comparing files' bytes.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Result};
use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::draft::Draft;
use crate::job::Job;
use crate::node::{Kind, Node};
use crate::original::{Original, PIECE_BYTES, cut_short, index, pieces};
use crate::path::split;
use crate::plan::Step;
use crate::tree::cluster::wait;
use crate::tree::{Access, File, Source, SourceFile, Tree};

/// A run that is killed loses about this much of its work on a large file.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);

/// The source and the destination.
pub type Trees<'a> = (&'a dyn Source, &'a dyn Tree);

fn read(file: &dyn SourceFile, range: Range<u64>, into: &mut Vec<u8>) -> Result<()> {
    into.resize(index(range.end - range.start), 0);
    file.read(range.start, into).map_err(cut_short)
}

/// Returns the paths of the files whose copies have other bytes.
pub fn compare_all<'a>(job: &Job, trees: Trees, steps: &[Step<'a>]) -> BTreeSet<&'a [u8]> {
    job.observer
        .will_read(steps.iter().fold(0, |sum, step| sum.saturating_add(step.original.size)));
    let differing = Mutex::new(BTreeSet::new());
    job.each(steps, |step| {
        if job.check("compare", step.path, differs(job, trees, step)) == Some(true) {
            differing.lock().insert(step.path);
        }
    });
    differing.into_inner()
}

fn differs(job: &Job, (from, to): Trees, step: &Step) -> Result<bool> {
    let (original, copy) =
        (Original::open(job, from, step.path, step.original)?, to.read(step.path)?);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    let found = copy.stat(None)?;
    let mut differs = if job.keeping.is_plain {
        found.size != original.node.size
    } else {
        !found.is_like(&original.node)
    };
    original.each_piece(Some(copy.as_ref()), 0, |piece| {
        if !differs {
            original.read(piece.clone(), &mut ours)?;
            read(copy.as_ref(), piece, &mut theirs)?;
            differs = ours != theirs;
        }
        Ok(())
    })?;
    Ok(differs)
}

/// Copies the file as it is now, which may not be as it was listed.
pub fn copy_file(job: &Job, (from, to): Trees, step: &Step) -> Result<()> {
    let original = Original::open(job, from, step.path, step.original)?;
    let mut writer =
        Writer { job, to, path: step.path, draft: Draft::new(step.path, &original.node)? };
    let resumed = step.drafts.iter().fold(None, |resumed, &old| writer.inherit(old, resumed));
    if original.node.is_small() && step.copy.is_none() && resumed.is_none() {
        return copy_new_small_file(&original, to, step.path);
    }
    let file = resumed.map_or_else(|| to.open(&writer.place(), Access::Create), Ok)?;
    let copied = writer.fill(&original, file);
    // What has been saved is worth keeping for the next run, unless the fault is this file's.
    let is_spoilt = |error: &std::io::Error| {
        writer.draft.saved_bytes == 0
            || error.kind() == ErrorKind::InvalidData
            || original.check_unchanged().is_err()
    };
    if copied.as_ref().is_err_and(is_spoilt) {
        _ = to.remove(&writer.place(), false);
    }
    copied
}

/// It is made under its own name, since a rename would have to commit it alone, and not in a pack.
fn copy_new_small_file(original: &Original, to: &dyn Tree, path: &[u8]) -> Result<()> {
    let (job, mut runs) = (original.job, Vec::new());
    if !job.shares_stripes {
        original.each_piece(None, 0, |piece| {
            let mut bytes = Vec::new();
            original.read(piece.clone(), &mut bytes).map(|()| runs.push((piece, bytes)))
        })?;
        original.check_unchanged()?;
    }
    let file = to.open(path, Access::Create)?;
    let write = || {
        let mut end = share(original, file.as_ref())?;
        for (run, bytes) in &runs {
            file.write(run.start, bytes)?;
            job.count(|summary| summary.copied_bytes += run.end - run.start);
            end = run.end;
        }
        if end < original.node.size { file.set_size(original.node.size) } else { Ok(()) }
    };
    let written = write().and_then(|()| finish(job, (to, path), file, &original.node));
    written.inspect_err(|_| drop(to.remove(path, false)))
}

/// Within one filesystem, gives the copy its original's stripes. Returns how far that went.
fn share(original: &Original, copy: &dyn File) -> Result<u64> {
    let handles = original.file.handle().zip(copy.handle()).filter(|_| original.job.shares_stripes);
    let (Some((from, to)), mut end) = (handles, 0) else { return Ok(0) };
    while end < original.node.size {
        match wait(to.copy_from(from, end, end, original.node.size - end))? {
            0 => return Err(cut_short(ErrorKind::UnexpectedEof.into())),
            bytes => end += bytes,
        }
    }
    original.job.count(|summary| summary.shared_bytes += end);
    original.check_unchanged().map(|()| end)
}

fn finish(
    job: &Job,
    (to, path): (&dyn Tree, &[u8]),
    file: Box<dyn File + '_>,
    original: &Node,
) -> Result<()> {
    job.keeping.apply(to, path, &file.stat(job.keeping.xattrs)?, original)?;
    file.close()
}

/// Writes a draft, and gives it its name once it is whole and durable.
struct Writer<'a> {
    job: &'a Job<'a>,
    to: &'a dyn Tree,
    path: &'a [u8],
    draft: Draft,
}

impl<'a> Writer<'a> {
    fn place(&self) -> Vec<u8> {
        self.draft.path_in(split(self.path).0)
    }

    /// Goes on with an earlier run's draft, or else removes it.
    fn inherit(
        &mut self,
        old: Draft,
        resumed: Option<Box<dyn File + 'a>>,
    ) -> Option<Box<dyn File + 'a>> {
        let mut place = old.path_in(split(self.path).0);
        if resumed.is_none() && old.saved_bytes > 0 && old.has_original_of(self.draft) {
            self.draft.saved_bytes = old.saved_bytes;
            // Anyone who can write to the folder could have put something else there.
            let is_ours = |it: Node| {
                it.kind == Kind::File
                    && it.links == 1
                    && it.size >= old.saved_bytes
                    && it.uid == self.job.keeping.caller.uid
            };
            if self.to.rename(&place, &self.place()).is_ok() {
                place = self.place();
                match self.to.open(&place, Access::Write) {
                    Ok(file) if file.stat(None).is_ok_and(is_ours) => return Some(file),
                    _ => {}
                }
            }
            self.draft.saved_bytes = 0;
        }
        _ = self.to.remove(&place, false);
        resumed
    }

    fn save(&mut self, file: &dyn File, saved_bytes: u64) -> Result<()> {
        file.sync()?;
        let mut saved = self.draft;
        saved.saved_bytes = saved_bytes;
        self.to.rename(&self.place(), &saved.path_in(split(self.path).0))?;
        self.draft = saved;
        Ok(())
    }

    fn fill(&mut self, original: &Original, file: Box<dyn File + '_>) -> Result<()> {
        let (mut bytes, mut saved_at) = (Vec::new(), Instant::now());
        if let Some(check) = original.file.checker().filter(|_| self.draft.saved_bytes > 0) {
            let saved = self.to.read(&self.place())?;
            for piece in pieces(0..self.draft.saved_bytes, PIECE_BYTES) {
                read(saved.as_ref(), piece, &mut bytes).and_then(|()| check(&bytes))?;
            }
        }
        let mut end = share(original, file.as_ref())?.max(self.draft.saved_bytes);
        let written = original.each_piece(None, end, |piece| {
            original.read(piece.clone(), &mut bytes)?;
            file.write(piece.start, &bytes)?;
            self.job.count(|summary| summary.copied_bytes += piece.end - piece.start);
            end = piece.end;
            if saved_at.elapsed() >= SAVE_INTERVAL {
                self.save(file.as_ref(), end)?;
                saved_at = Instant::now();
            }
            Ok(())
        });
        if written.as_ref().is_err_and(|it| it.kind() == ErrorKind::Interrupted) {
            self.save(file.as_ref(), end)?;
        }
        written.and_then(|()| original.check_unchanged())?;
        if end < original.node.size {
            file.set_size(original.node.size)?;
        }
        file.sync()?;
        finish(self.job, (self.to, &self.place()), file, &original.node)?;
        self.to.rename(&self.place(), self.path)
    }
}
