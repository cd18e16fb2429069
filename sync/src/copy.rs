//! Copying and comparing files' bytes.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::draft::Draft;
use crate::job::Job;
use crate::node::{Kind, Node};
use crate::path::split;
use crate::plan::Step;
use crate::tree::{Access, File, Tree};

const PIECE_BYTES: u64 = 1 << 20;
/// A run that is killed loses about this much of its work on a large file.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);

/// The source and the destination.
pub type Trees<'a> = (&'a dyn Tree, &'a dyn Tree);

fn changed() -> Error {
    Error::other("it changed while it was read")
}

/// A file of the source. Whatever becomes of it, its listed size is told as read in the end.
struct Original<'a> {
    job: &'a Job<'a>,
    file: Box<dyn File + 'a>,
    node: Node,
    told_bytes: Cell<u64>,
    listed_bytes: u64,
}

impl<'a> Original<'a> {
    fn open(job: &'a Job, tree: &'a dyn Tree, step: &Step) -> Result<Self> {
        let file = tree.open(step.path, Access::Read)?;
        let node = Some(file.stat(job.keeping.xattrs)?)
            .filter(|it| it.kind == Kind::File)
            .ok_or_else(changed)?;
        Ok(Self { job, file, node, told_bytes: Cell::new(0), listed_bytes: step.original.size })
    }

    fn tell_read_until(&self, offset: u64) {
        let offset = offset.min(self.listed_bytes);
        self.job.observer.has_read(offset - self.told_bytes.replace(offset));
    }

    fn read(&self, range: Range<u64>, into: &mut Vec<u8>) -> Result<()> {
        self.job.wait_to_read(range.end - range.start)?;
        read(self.file.as_ref(), range.clone(), into)?;
        self.tell_read_until(range.end);
        Ok(())
    }

    fn check_unchanged(&self) -> Result<()> {
        let now = self.file.stat(None)?;
        if (now.size, now.mtime_ns) == (self.node.size, self.node.mtime_ns) {
            Ok(())
        } else {
            Err(changed())
        }
    }

    /// The pieces, from `offset` on, in which any of these files has bytes stored.
    fn each_piece(
        &self,
        files: &[&dyn File],
        mut offset: u64,
        mut work: impl FnMut(Range<u64>) -> Result<()>,
    ) -> Result<()> {
        let size = self.node.size;
        while offset < size {
            let runs = files.iter().map(|file| {
                if self.node.is_small() { Ok(Some(offset..size)) } else { file.data_from(offset) }
            });
            let runs = runs.collect::<Result<Vec<_>>>()?;
            let Some(run) = runs.into_iter().flatten().min_by_key(|run| run.start) else { break };
            offset = run.end.max(run.start + 1).min(size);
            let mut starts = (run.start..offset).step_by(index(PIECE_BYTES));
            starts.try_for_each(|start| work(start..offset.min(start + PIECE_BYTES)))?;
        }
        Ok(())
    }
}

impl Drop for Original<'_> {
    fn drop(&mut self) {
        self.tell_read_until(self.listed_bytes);
    }
}

fn index(bytes: u64) -> usize {
    bytes.try_into().expect("a piece is small")
}

fn read(file: &dyn File, range: Range<u64>, into: &mut Vec<u8>) -> Result<()> {
    into.resize(index(range.end - range.start), 0);
    file.read(range.start, into)
        .map_err(|error| if error.kind() == ErrorKind::UnexpectedEof { changed() } else { error })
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
    let (original, copy) = (Original::open(job, from, step)?, to.open(step.path, Access::Read)?);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    let mut differs = !copy.stat(None)?.is_like(&original.node);
    original.each_piece(&[original.file.as_ref(), copy.as_ref()], 0, |piece| {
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
    let original = Original::open(job, from, step)?;
    let mut writer =
        Writer { job, to, path: step.path, draft: Draft::new(step.path, &original.node)? };
    let resumed = step.drafts.iter().fold(None, |resumed, &old| writer.inherit(old, resumed));
    if original.node.is_small() && step.copy.is_none() && resumed.is_none() {
        return copy_new_small_file(&original, to, step.path);
    }
    let file = resumed.map_or_else(|| to.open(&writer.place(), Access::Create), Ok)?;
    let copied = writer.fill(&original, file);
    // What has been saved is worth keeping for the next run, unless the fault is this file's.
    if copied.is_err() && (writer.draft.saved_bytes == 0 || original.check_unchanged().is_err()) {
        _ = to.remove(&writer.place(), false);
    }
    copied
}

/// It is made under its own name, since a rename would have to commit it alone, and not in a pack.
fn copy_new_small_file(original: &Original, to: &dyn Tree, path: &[u8]) -> Result<()> {
    let (job, mut bytes) = (original.job, Vec::new());
    original.read(0..original.node.size, &mut bytes)?;
    original.check_unchanged()?;
    let file = to.open(path, Access::Create)?;
    let written =
        file.write(0, &bytes).and_then(|()| finish(job, (to, path), file, &original.node));
    written.inspect_err(|_| drop(to.remove(path, false)))?;
    job.count(|summary| summary.copied_bytes += original.node.size);
    Ok(())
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
        let (mut bytes, mut saved_at, mut end) =
            (Vec::new(), Instant::now(), self.draft.saved_bytes);
        let written = original.each_piece(&[original.file.as_ref()], end, |piece| {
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
