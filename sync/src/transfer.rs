//! Carries a plan out.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Result};

use parking_lot::RwLock;

use crate::copy::{Trees, copy_file};
use crate::draft::Draft;
use crate::job::Job;
use crate::node::Kind;
use crate::path::{by_depth, is_within, split};
use crate::plan::{Action, Plan, Step};
use crate::tree::{Change, Source, Tree};

/// What a folder's owner needs to change its names.
const OWNER_CHANGES: u32 = 0o300;

pub struct Transfer<'a> {
    job: &'a Job<'a>,
    from: &'a dyn Source,
    to: &'a dyn Tree,
    plan: &'a Plan<'a>,
    /// Nothing more is tried at or beneath these.
    failed: RwLock<BTreeSet<&'a [u8]>>,
}

impl<'a> Transfer<'a> {
    pub fn new(job: &'a Job, (from, to): Trees<'a>, plan: &'a Plan) -> Self {
        Self { job, from, to, plan, failed: RwLock::default() }
    }

    pub fn run(&self) {
        let (job, plan, touched) = (self.job, self.plan, self.touched_folders());
        job.observer.will_read(plan.copied_bytes());
        self.unlock(&touched);
        job.each(&plan.stale_drafts, |&(folder, draft)| {
            _ = self.to.remove(&draft.path_in(folder), false)
        });
        self.delete(&plan.obstacles);
        for level in by_depth(plan.new_folders.iter().copied()) {
            job.each(&level, |path| {
                self.attempt(Action::MakeFolder, path, || self.make_folder(path))
            });
        }
        // Renames and the like end a pack, so the files that need none go first.
        let (packed, others): (Vec<&Step>, Vec<&Step>) = plan.copies.iter().partition(|it| {
            it.original.kind == Kind::File && it.original.is_small() && it.copy.is_none()
        });
        for steps in [packed, others] {
            job.each(&steps, |step| self.attempt(Action::Copy, step.path, || self.copy(step)));
        }
        job.each(&plan.links, |(step, first)| {
            if !is_within(first, &self.failed.read()) {
                self.attempt(Action::Link, step.path, || {
                    self.put(step, |place| self.to.link(first, place))
                });
            }
        });
        job.each(&plan.updates, |&Step { path, original, copy, .. }| {
            let copy = copy.expect("only a copy is updated");
            self.attempt(Action::Update, path, || job.keeping.apply(self.to, path, copy, original));
        });
        // What the source has renamed must be safe under its new name before the old one goes.
        if !plan.extras.is_empty() && !job.is_stopping() {
            job.check("save", b"", self.to.flush());
            match job.summary().failed {
                0 => self.delete(&plan.extras),
                _ => job.count(|summary| summary.withheld = plan.extras.len() as u64),
            }
        }
        self.finish_folders(touched);
        let summary = job.summary();
        if summary.copied + summary.updated + summary.deleted > 0 && !job.is_stopping() {
            job.check("save", b"", self.to.flush());
        }
    }

    /// Those whose names change, but for the top.
    fn touched_folders(&self) -> BTreeSet<&'a [u8]> {
        let Plan { obstacles, new_folders, copies, links, extras, stale_drafts, .. } = self.plan;
        let steps = copies.iter().chain(links.iter().map(|(step, _)| step)).map(|step| step.path);
        let paths = steps.chain([obstacles, new_folders, extras].into_iter().flatten().copied());
        let folders =
            paths.map(|path| split(path).0).chain(stale_drafts.iter().map(|&(folder, _)| folder));
        folders.filter(|folder| !folder.is_empty()).collect()
    }

    /// Opens read-only folders to their owner. If that fails, so will the change, which says more.
    fn unlock(&self, folders: &BTreeSet<&[u8]>) {
        for &path in
            folders.iter().filter(|_| !self.job.keeping.is_root() && !self.job.keeping.is_plain)
        {
            let found = self.plan.found.nodes.get(path).filter(|it| it.is_folder());
            if let Some(folder) = found.filter(|it| it.permissions & OWNER_CHANGES != OWNER_CHANGES)
            {
                let permissions = Some(folder.permissions | OWNER_CHANGES);
                _ = self.to.change(path, Change { permissions, ..Change::default() });
            }
        }
    }

    fn attempt(&self, action: Action, path: &'a [u8], work: impl FnOnce() -> Result<()>) {
        if is_within(path, &self.failed.read()) {
            return;
        }
        match self.job.check(action.verb(), path, work()) {
            Some(()) => self.job.record(action, path),
            None => _ = self.failed.write().insert(path),
        }
    }

    fn delete(&self, paths: &[&'a [u8]]) {
        let is_shared = self.job.options.shard.count > 1;
        for level in by_depth(paths.iter().copied()).iter().rev() {
            self.job.each(level, |&path| {
                match self.to.remove(path, self.plan.found.nodes[path].is_folder()) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    // Another shard has yet to empty it, or has put a folder in its place.
                    Err(error)
                        if is_shared
                            && matches!(
                                error.kind(),
                                ErrorKind::DirectoryNotEmpty | ErrorKind::IsADirectory
                            ) => {}
                    removed => self.attempt(Action::Delete, path, || removed),
                }
            });
        }
    }

    /// Another shard may make it first.
    fn make_folder(&self, path: &[u8]) -> Result<()> {
        match self.to.make(path, &Kind::Folder) {
            Err(error)
                if error.kind() == ErrorKind::AlreadyExists
                    && self.to.stat(path, None)?.is_folder() =>
            {
                Ok(())
            }
            Ok(()) if self.job.keeping.is_plain => {
                let permissions = Some(self.plan.wanted.nodes[path].permissions);
                self.to.change(path, Change { permissions, ..Change::default() })
            }
            made => made,
        }
    }

    fn copy(&self, step: &Step) -> Result<()> {
        if step.original.kind == Kind::File {
            return copy_file(self.job, (self.from, self.to), step);
        }
        for draft in step.drafts {
            _ = self.to.remove(&draft.path_in(split(step.path).0), false);
        }
        let keeping = &self.job.keeping;
        self.put(step, |place| {
            self.to.make(place, &step.original.kind)?;
            keeping.apply(self.to, place, &self.to.stat(place, keeping.xattrs)?, step.original)
        })
    }

    /// Has `make` work under the step's own name if that is free, and otherwise under a draft's.
    fn put(&self, step: &Step, make: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        if step.copy.is_none() {
            return make(step.path);
        }
        let place = Draft::new(step.path, step.original)?.path_in(split(step.path).0);
        make(&place)
            .and_then(|()| self.to.rename(&place, step.path))
            .inspect_err(|_| drop(self.to.remove(&place, false)))
    }

    /// Last and innermost first, since filling a folder changes its time and may need its rights.
    fn finish_folders(&self, mut all: BTreeSet<&'a [u8]>) {
        let (Plan { wanted, found, new_folders, stale_folders, .. }, keeping) =
            (self.plan, &self.job.keeping);
        all.extend(new_folders.iter().chain(stale_folders));
        for level in by_depth(all).iter().rev() {
            self.job.each(level, |&path| {
                // One that only the destination has gets back what it had, if it is still there.
                let original = match wanted.nodes.get(path) {
                    Some(original) => Some(original).filter(|it| it.is_folder()),
                    None => found.nodes.get(path).filter(|_| self.to.stat(path, None).is_ok()),
                };
                let Some(original) = original.filter(|_| !is_within(path, &self.failed.read()))
                else {
                    return;
                };
                let finished = self.to.stat(path, keeping.xattrs).and_then(|copy| {
                    if keeping.differ(&copy, original) {
                        keeping.apply(self.to, path, &copy, original)
                    } else {
                        Ok(())
                    }
                });
                if self.job.check(Action::Update.verb(), path, finished).is_some()
                    && stale_folders.contains(path)
                {
                    self.job.record(Action::Update, path);
                }
            });
        }
    }
}
