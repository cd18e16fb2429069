//! All of a tree that the filter lets through.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Result;

use parking_lot::Mutex;

use crate::draft::Draft;
use crate::job::Job;
use crate::node::Node;
use crate::path::{insert_upward, join, split};
use crate::tree::{Entries, Source};

#[derive(Default)]
pub struct Listing {
    /// A folder comes before what it holds.
    pub nodes: BTreeMap<Vec<u8>, Node>,
    /// By their folder, and the hash of the name that they are to have.
    pub drafts: BTreeMap<(Vec<u8>, u64), Vec<Draft>>,
    /// What could not be listed or looked at.
    pub unknown: BTreeSet<Vec<u8>>,
    /// Folders that hold something which the filter leaves out.
    pub partial: BTreeSet<Vec<u8>>,
    /// Folders that are not included, and were entered only to find what is.
    pub passages: BTreeSet<Vec<u8>>,
    /// The top's.
    pub device: u64,
    /// The top holds nothing at all.
    pub is_bare: bool,
}

impl Listing {
    /// Only a failure to list the top is an error.
    pub fn of(tree: &dyn Source, job: &Job) -> Result<Self> {
        let (top, device) =
            (tree.list(b"", job.keeping.xattrs)?, tree.stat(b"", None)?.identity.device);
        let mut listing = Self { device, is_bare: top.is_empty(), ..Self::default() };
        let mut level = listing.add(job, b"", Ok(top));
        while !level.is_empty() {
            let shared = Mutex::new((&mut listing, Vec::new()));
            job.each(&level, |folder| {
                let entries = tree.list(folder, job.keeping.xattrs);
                let (listing, next) = &mut *shared.lock();
                next.extend(listing.add(job, folder, entries));
            });
            level = shared.into_inner().1;
        }
        Ok(listing)
    }

    /// Returns the folders to list next.
    fn add(&mut self, job: &Job, folder: &[u8], entries: Result<Entries>) -> Vec<Vec<u8>> {
        let (filter, mut folders) = (&job.options.filter, Vec::new());
        let Some(entries) = job.check("list", folder, entries) else {
            self.unknown.insert(folder.to_vec());
            return folders;
        };
        let takes_all =
            if folder.is_empty() { filter.includes_all() } else { !self.passages.contains(folder) };
        for (name, node) in entries {
            if let Some(draft) = Draft::parse(&name) {
                self.drafts.entry((folder.to_vec(), draft.name)).or_default().push(draft);
                continue;
            }
            let (path, may_be_folder) =
                (join(folder, &name), node.as_ref().map_or(true, Node::is_folder));
            // The one folder that is synced stands for the top.
            let subject = match path.iter().position(|&byte| byte == b'/') {
                _ if job.options.only.is_none() => Some(&path[..]),
                Some(slash) => Some(&path[slash + 1..]),
                None => Some(&path[..]).filter(|_| !may_be_folder),
            };
            let is_included =
                takes_all || subject.is_some_and(|it| filter.includes(it, may_be_folder));
            if subject.is_some_and(|it| filter.excludes(it, may_be_folder))
                || !is_included && !may_be_folder
            {
                self.partial.insert(folder.to_vec());
            } else if let Some(node) = job.check("look at", &path, node) {
                self.passages.extend((!is_included).then(|| path.clone()));
                folders.extend(node.is_folder().then(|| path.clone()));
                self.nodes.insert(path, node);
            } else {
                self.unknown.insert(path);
            }
        }
        folders
    }

    /// The passages that lead to nothing.
    pub fn dead_ends(&self) -> BTreeSet<&[u8]> {
        let mut needed = BTreeSet::new();
        if !self.passages.is_empty() {
            let included = self.nodes.keys().filter(|&path| !self.passages.contains(path));
            included.for_each(|path| insert_upward(&mut needed, split(path).0));
        }
        self.passages.iter().map(Vec::as_slice).filter(|path| !needed.contains(path)).collect()
    }
}
