//! What must be done to make one listing like another. It touches neither tree.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Error;

use crate::draft::Draft;
use crate::job::Job;
use crate::listing::Listing;
use crate::node::{Identity, Kind, Node};
use crate::path::{hash, insert_upward, is_within, split, upward};

/// A change to the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    /// Of a folder that is missing.
    MakeFolder,
    /// Of a file, a symbolic link or a special file that is missing or differs.
    Copy,
    /// Another name for one of those.
    Link,
    /// Of its owner, permissions, time or extended attributes.
    Update,
    /// Of what the source lacks.
    Delete,
}

impl Action {
    /// One word for it.
    pub fn verb(self) -> &'static str {
        match self {
            Self::MakeFolder => "make",
            Self::Copy => "copy",
            Self::Link => "link",
            Self::Update => "update",
            Self::Delete => "delete",
        }
    }
}

/// A path of the source, and what the destination has there that is not to be deleted first.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub path: &'a [u8],
    pub original: &'a Node,
    pub copy: Option<&'a Node>,
    /// What earlier runs have left of it.
    pub drafts: &'a [Draft],
}

pub struct Plan<'a> {
    pub wanted: &'a Listing,
    pub found: &'a Listing,
    /// To be deleted first: a folder where the source has a file, with all that it holds, or the reverse.
    pub obstacles: Vec<&'a [u8]>,
    /// Those that must stay, and why.
    conflicts: Vec<(&'a [u8], &'static str)>,
    pub new_folders: Vec<&'a [u8]>,
    pub stale_folders: BTreeSet<&'a [u8]>,
    pub copies: Vec<Step<'a>>,
    /// Each with the first name of its file.
    pub links: Vec<(Step<'a>, &'a [u8])>,
    pub updates: Vec<Step<'a>>,
    pub extras: Vec<&'a [u8]>,
    /// Each with its folder. Nothing will go on with them.
    pub stale_drafts: Vec<(&'a [u8], Draft)>,
    /// The files that it takes to hold the same bytes.
    pub alike: Vec<Step<'a>>,
    pub unchanged: u64,
}

/// What planning must remember as it goes down the source's listing.
struct Planner<'a, 'b> {
    plan: Plan<'a>,
    job: &'b Job<'b>,
    /// The files whose bytes are known to differ.
    differing: &'b BTreeSet<&'a [u8]>,
    /// Of the destination: what no deletion may reach.
    spared: BTreeSet<&'a [u8]>,
    /// Nothing is planned at or beneath these.
    blocked: BTreeSet<&'a [u8]>,
    /// For each original with several names.
    firsts: BTreeMap<Identity, First<'a>>,
    /// The copies with several names that stand for some original.
    claimed: BTreeSet<Identity>,
}

#[derive(Clone, Copy)]
struct First<'a> {
    path: &'a [u8],
    is_ours: bool,
    /// Its copy, if that stays.
    kept: Option<Identity>,
}

impl<'a> Plan<'a> {
    pub fn new(
        job: &Job,
        wanted: &'a Listing,
        found: &'a Listing,
        differing: &BTreeSet<&'a [u8]>,
    ) -> Self {
        let plan = Self {
            wanted,
            found,
            obstacles: Vec::new(),
            conflicts: Vec::new(),
            new_folders: Vec::new(),
            stale_folders: BTreeSet::new(),
            copies: Vec::new(),
            links: Vec::new(),
            updates: Vec::new(),
            extras: Vec::new(),
            stale_drafts: Vec::new(),
            alike: Vec::new(),
            unchanged: 0,
        };
        let blocked = wanted.unknown.iter().chain(&found.unknown).map(Vec::as_slice).collect();
        let (spared, firsts, claimed) = (spared(wanted, found), BTreeMap::new(), BTreeSet::new());
        let mut planner = Planner { plan, job, differing, spared, blocked, firsts, claimed };
        let (dead_ends, mut ours) = (wanted.dead_ends(), BTreeSet::new());
        for (path, original) in
            wanted.nodes.iter().filter(|(path, _)| !dead_ends.contains(&path[..]))
        {
            if !is_within(path, &planner.blocked) {
                ours.extend(planner.add(path, original));
            }
        }
        planner.add_extras(&ours);
        planner.plan
    }

    pub fn report_conflicts(&self, job: &Job) {
        for &(path, why) in &self.conflicts {
            job.check::<()>("replace", path, Err(Error::other(why)));
        }
    }

    /// Records every action as if it had been done.
    pub fn tell(&self, job: &Job) {
        let tell = |action, paths: &mut dyn Iterator<Item = &[u8]>| {
            paths.for_each(|it| job.record(action, it))
        };
        tell(Action::Delete, &mut self.obstacles.iter().rev().copied());
        tell(Action::MakeFolder, &mut self.new_folders.iter().copied());
        tell(Action::Copy, &mut self.copies.iter().map(|step| step.path));
        tell(Action::Link, &mut self.links.iter().map(|(step, _)| step.path));
        tell(Action::Update, &mut self.updates.iter().map(|step| step.path));
        tell(Action::Update, &mut self.stale_folders.iter().copied());
        if job.summary().failed == 0 {
            tell(Action::Delete, &mut self.extras.iter().rev().copied());
        } else {
            job.count(|summary| summary.withheld = self.extras.len() as u64);
        }
        job.count(|summary| summary.copied_bytes = self.copied_bytes());
    }

    pub fn copied_bytes(&self) -> u64 {
        self.copies.iter().fold(0, |sum, step| sum.saturating_add(step.original.size))
    }
}

/// Folders that the filter does not cover whole, other mounts that the source has no folder for, and all above those.
fn spared<'a>(wanted: &Listing, found: &'a Listing) -> BTreeSet<&'a [u8]> {
    let (mut all, mut mounts) = (BTreeSet::new(), BTreeSet::new());
    found.partial.iter().chain(&found.passages).for_each(|path| insert_upward(&mut all, path));
    for (path, node) in &found.nodes {
        let above = || found.nodes.get(split(path).0).map_or(found.device, |it| it.identity.device);
        if node.is_folder()
            && node.identity.device != above()
            && !wanted.nodes.get(path).is_some_and(Node::is_folder)
        {
            mounts.insert(&path[..]);
        }
        if is_within(path, &mounts) {
            insert_upward(&mut all, path);
        }
    }
    all
}

impl<'a> Planner<'a, '_> {
    fn may_delete(&self) -> bool {
        self.job.options.deletes
            && self.plan.wanted.unknown.is_empty()
            && self.plan.found.unknown.is_empty()
    }

    /// Returns the key of its drafts, if it has any and they are this shard's.
    fn add(&mut self, path: &'a [u8], original: &'a Node) -> Option<&'a (Vec<u8>, u64)> {
        let first = self.firsts.get(&original.identity).copied();
        let is_ours = original.is_folder()
            || first.map_or_else(|| self.job.options.shard.has(path, original), |it| it.is_ours);
        let mut step = Step { path, original, copy: self.plan.found.nodes.get(path), drafts: &[] };
        if step.copy.take_if(|copy| copy.is_folder() != original.is_folder()).is_some()
            && !self.clear(path, is_ours)
        {
            self.blocked.insert(path);
        }
        let is_planned = is_ours && !self.blocked.contains(path);
        if original.is_folder() {
            if is_planned {
                self.add_folder(step);
            }
            return None;
        }
        let ((folder, name), all) = (split(path), &self.plan.found.drafts);
        let drafts = (is_planned && !all.is_empty())
            .then(|| all.get_key_value(&(folder.to_vec(), hash(name))))
            .flatten();
        step.drafts = drafts.map_or(&[], |(_, drafts)| drafts);
        let (copies, mut kept) = (self.plan.copies.len(), None);
        match first {
            _ if !is_planned => {}
            Some(first)
                if first.kept.is_some() && first.kept == step.copy.map(|it| it.identity) =>
            {
                self.plan.unchanged += 1
            }
            Some(first) => self.plan.links.push((step, first.path)),
            None => kept = self.add_file(step),
        }
        // A name that can't be copied leaves its place to the next, unless it is only another shard's.
        if original.links > 1 && (is_planned || !is_ours) {
            self.firsts.entry(original.identity).or_insert(First { path, is_ours, kept });
        }
        if self.plan.copies.len() == copies {
            self.plan.stale_drafts.extend(step.drafts.iter().map(|&draft| (folder, draft)));
        }
        drafts.map(|(key, _)| key)
    }

    /// Plans to delete what is at the path, if it may.
    fn clear(&mut self, path: &'a [u8], is_ours: bool) -> bool {
        let refusal = if !self.job.options.deletes {
            "only one of the two is a folder; --delete would replace it"
        } else if !self.may_delete() {
            "only one of the two is a folder, and nothing is deleted after a listing has failed"
        } else if self.spared.contains(path) {
            "it is a folder, and holds what is excluded or on another mount"
        } else {
            let (inside, found) = ([path, b"/"].concat(), self.plan.found);
            let beneath = found.nodes.range(inside.clone()..).map(|(path, _)| &path[..]);
            let all = [path].into_iter().chain(beneath.take_while(|it| it.starts_with(&inside)));
            self.plan.obstacles.extend(all.filter(|_| is_ours));
            return is_ours;
        };
        self.plan.conflicts.extend(is_ours.then_some((path, refusal)));
        false
    }

    fn add_folder(&mut self, Step { path, original, copy, .. }: Step<'a>) {
        match copy {
            None => self.plan.new_folders.push(path),
            Some(copy) if self.job.keeping.differ(copy, original) => {
                _ = self.plan.stale_folders.insert(path)
            }
            Some(_) => self.plan.unchanged += 1,
        }
    }

    /// Returns its copy, if that stays.
    fn add_file(&mut self, step: Step<'a>) -> Option<Identity> {
        let is_strict = self.job.options.is_restore && self.job.shares_stripes;
        let stays = |copy: &&Node| {
            copy.is_like(step.original)
                && !self.differing.contains(step.path)
                && !(is_strict
                    && copy.kind == Kind::File
                    && copy.identity.inode != step.original.identity.inode)
                && (copy.links == 1 || self.claimed.insert(copy.identity))
        };
        let Some(copy) = step.copy.filter(stays) else {
            self.plan.copies.push(step);
            return None;
        };
        if self.job.options.compares_bytes && copy.kind == Kind::File {
            self.plan.alike.push(step);
        }
        if self.job.keeping.differ(copy, step.original) {
            self.plan.updates.push(step);
        } else {
            self.plan.unchanged += 1;
        }
        Some(copy.identity)
    }

    /// `handled` are the drafts that some file of the source has been matched with.
    fn add_extras(&mut self, handled: &BTreeSet<&(Vec<u8>, u64)>) {
        let (Plan { wanted, found, .. }, options) = (&self.plan, self.job.options);
        let (wanted, found) = (*wanted, *found);
        if !options.deletes {
            return;
        }
        // What is beneath an obstacle or a conflict goes or stays with it.
        let is_extra = |path: &[u8]| {
            let nearest = upward(path).find_map(|above| wanted.nodes.get(above));
            !wanted.nodes.contains_key(path)
                && nearest.is_none_or(Node::is_folder)
                && !is_within(path, &self.blocked)
        };
        for (path, node) in found
            .nodes
            .iter()
            .filter(|(path, _)| !self.spared.contains(&path[..]) && is_extra(path))
        {
            // Whichever shard ends last finds a folder empty.
            self.plan
                .extras
                .extend((node.is_folder() || options.shard.has(path, node)).then_some(&path[..]));
        }
        // In a folder that stays, another shard or another filter may have a use for them.
        let is_alone = options.shard.count == 1 && options.filter.is_empty();
        let goes = |folder: &[u8]| {
            !folder.is_empty()
                && !self.spared.contains(folder)
                && !wanted.nodes.get(folder).is_some_and(Node::is_folder)
        };
        for (key @ (folder, _), drafts) in &found.drafts {
            if self.may_delete() && !handled.contains(key) && (is_alone || goes(folder)) {
                self.plan.stale_drafts.extend(drafts.iter().map(|&draft| (&folder[..], draft)));
            }
        }
    }
}
