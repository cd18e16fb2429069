//! A sync whose destination is a bucket: what differs there, and the order in which that is put right.

mod sender;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Error, ErrorKind, Result};

use parking_lot::Mutex;

use self::sender::Sender;
use super::S3End;
use super::bucket::{Bucket, Object};
use super::etag::Hasher;
use super::keys::{check_path, key_of};
use super::multipart::Upload;
use super::object::{Check, Reader};
use super::tree::mtime_ns;
use crate::job::Job;
use crate::listing::Listing;
use crate::node::{Kind, Node};
use crate::original::Original;
use crate::path::{is_within, split, upward};
use crate::plan::Action;
use crate::tree::Source;

/// A file, or a folder that is empty and so needs a marker.
struct Item<'a> {
    path: &'a [u8],
    node: &'a Node,
    key: String,
}

#[derive(Clone, Copy)]
struct Uploading<'a> {
    job: &'a Job<'a>,
    from: &'a dyn Source,
    bucket: &'a Bucket,
    end: &'a S3End,
}

pub fn run(
    job: &Job,
    from: &dyn Source,
    bucket: &Bucket,
    end: &S3End,
) -> std::result::Result<(), crate::Error> {
    let start = job
        .options
        .only
        .as_ref()
        .map(|(_, name)| String::from_utf8_lossy(name))
        .unwrap_or_default();
    let found = bucket.list(&start).map_err(crate::Error::Destination)?;
    end.retention.map(|_| bucket.check_locks()).transpose().map_err(crate::Error::Destination)?;
    let wanted = Listing::of(from, job).map_err(crate::Error::Source)?;
    job.check_running()?;
    if job.options.deletes && wanted.is_bare && !found.is_empty() {
        return Err(crate::Error::EmptySource);
    }
    if end.last.is_some() && !wanted.drafts.is_empty() {
        return Err(crate::Error::Halted(Error::other("a sync into it has not ended")));
    }
    let found = found.into_iter().map(|object| (object.key.clone(), object)).collect();
    Uploading { job, from, bucket, end }.carry_out(&wanted, &found);
    job.check_running()
}

impl<'a> Uploading<'a> {
    fn carry_out(&self, wanted: &'a Listing, found: &BTreeMap<String, Object>) {
        let (job, mut items) = (self.job, self.items(wanted));
        items.retain(|item| {
            job.options.deletes
                || job.check("upload", item.path, check_place(item, found)).is_some()
        });
        let mut due = self.select(&items, found);
        let last = items.iter().find(|item| {
            self.end.last.as_deref() == Some(item.path) && found.contains_key(&item.key)
        });
        // It would vouch for a mixture of old files and new.
        if let Some(last) = last.filter(|last| due.iter().any(|item| item.path != last.path)) {
            if job.check("withdraw", last.path, self.bucket.delete(&last.key)).is_none() {
                return;
            }
            due.push(last);
        }
        due.sort_by_key(|item| item.path);
        due.dedup_by_key(|item| item.path);
        let extras =
            Vec::from_iter(found.keys().filter(|key| self.is_extra(wanted, key, found[*key].size)));
        if job.options.is_dry {
            due.iter().for_each(|item| job.record(item.action(), item.path));
            job.count(|summary| summary.copied_bytes = due.iter().map(|item| item.node.size).sum());
        } else {
            self.send(wanted, &items, due);
        }
        if job.summary().failed > 0 {
            return job.count(|summary| summary.withheld = extras.len() as u64);
        }
        job.each(&extras, |key| {
            let deleted = if job.options.is_dry { Ok(()) } else { self.bucket.delete(key) };
            job.check("delete", key.as_bytes(), deleted)
                .inspect(|()| job.record(Action::Delete, key.as_bytes()));
        });
    }

    /// This shard's.
    fn items(&self, wanted: &'a Listing) -> Vec<Item<'a>> {
        let parents: BTreeSet<&[u8]> = wanted.nodes.keys().map(|path| split(path).0).collect();
        let is_implied = |path: &Vec<u8>| {
            parents.contains(&path[..])
                || [&wanted.passages, &wanted.partial, &wanted.unknown]
                    .iter()
                    .any(|it| it.contains(path))
        };
        let mut items = Vec::new();
        for (path, node) in
            wanted.nodes.iter().filter(|(path, node)| self.job.options.shard.has(path, node))
        {
            let key = match node.kind {
                Kind::Folder if is_implied(path) => continue,
                Kind::Folder | Kind::File => key_of(&self.bucket.store, path, node.is_folder()),
                _ if self.end.skips_links => continue,
                _ => {
                    Err(Error::other("a bucket holds only files; --skip-links leaves the rest out"))
                }
            };
            items.extend(self.job.check("upload", path, key).map(|key| Item { path, node, key }));
        }
        items
    }

    /// Those that the bucket lacks, or has otherwise.
    fn select<'b>(
        &self,
        items: &'b [Item<'a>],
        found: &BTreeMap<String, Object>,
    ) -> Vec<&'b Item<'a>> {
        let (alike, due): (Vec<_>, Vec<_>) = items
            .iter()
            .partition(|item| found.get(&item.key).is_some_and(|it| it.size == item.node.size));
        let (job, due) = (self.job, Mutex::new(due));
        job.observer.will_read(alike.iter().map(|item| item.node.size).sum());
        job.each(&alike, |item| {
            if job.check("compare", item.path, self.keep(item, &found[&item.key])) == Some(false) {
                due.lock().push(item);
            }
        });
        due.into_inner()
    }

    /// Whether the object can stay. If so, it is given the lock that it lacks.
    fn keep(&self, item: &Item, listed: &Object) -> Result<bool> {
        let job = self.job;
        if !item.node.is_folder() {
            let object = self.bucket.head(&item.key, None, None)?;
            if job.options.compares_bytes {
                if !self.has_same_bytes(item, listed)? {
                    return Ok(false);
                }
            } else if mtime_ns(&object) == item.node.mtime_ns {
                job.observer.has_read(item.node.size);
            } else if !self.has_same_digest(item, &object)? {
                return Ok(false);
            }
            job.observer.stored((&object).into());
            if let Some(retention) = self.end.retention.and_then(|it| object.lacks(it)) {
                (!job.options.is_dry).then(|| self.bucket.lock(&object, retention)).transpose()?;
                job.record(Action::Update, item.path);
                return Ok(true);
            }
        }
        job.count(|summary| summary.unchanged += 1);
        Ok(true)
    }

    /// So what another tool has uploaded, or a `touch`, costs only a read.
    fn has_same_digest(&self, item: &Item, object: &Object) -> Result<bool> {
        let check = (!self.end.ignores_etags).then(|| Check::of(self.bucket, object)).flatten();
        let Some(check) = check else { return Ok(false) };
        let mut hasher = Hasher::new(check.part_bytes);
        Original::open(self.job, self.from, item.path, item.node)?.read_all(|_, bytes| {
            hasher.add(bytes);
            Ok(())
        })?;
        Ok(hasher.finish() == check.digest)
    }

    fn has_same_bytes(&self, item: &Item, object: &Object) -> Result<bool> {
        let (reader, mut theirs) = (Reader::open(self.bucket, object, false)?, Vec::new());
        let original = Original::open(self.job, self.from, item.path, item.node)?;
        let mut is_same = original.node.size == reader.object.size;
        original.read_all(|offset, ours| {
            theirs.resize(ours.len(), 0);
            is_same = is_same && reader.read(offset, &mut theirs).map(|()| ours == theirs)?;
            Ok(())
        })?;
        Ok(is_same)
    }

    /// A key that no path could have was not put there by a sync, and stays.
    fn is_extra(&self, wanted: &Listing, key: &str, size: u64) -> bool {
        let (options, path) = (self.job.options, key.strip_suffix('/').unwrap_or(key).as_bytes());
        let is_marker = path.len() < key.len();
        options.deletes
            && options.only.as_ref().is_none_or(|(_, name)| upward(path).last() == Some(name))
            && check_path(path).is_ok()
            && wanted.nodes.get(path).is_none_or(|node| node.is_folder() != is_marker)
            && !is_within(path, &wanted.unknown)
            && options.filter.takes(path, is_marker)
            && options.shard.has(path, &Node { size, ..Node::default() })
    }

    /// Not everyone who may upload may list uploads. They then start afresh.
    fn unfinished(&self) -> Vec<Upload> {
        match Upload::unfinished(self.bucket) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Vec::new(),
            listed => self.job.check("list the uploads in", b"", listed).unwrap_or_default(),
        }
    }

    fn send(&self, wanted: &Listing, items: &[Item], due: Vec<&Item>) {
        let (job, unfinished) = (self.job, self.unfinished());
        job.observer.will_read(due.iter().map(|item| item.node.size).sum());
        let (last, first): (Vec<_>, Vec<_>) =
            due.into_iter().partition(|it| self.end.last.as_deref() == Some(it.path));
        let sender = Sender::new(self, &unfinished);
        let mut resumable = sender.send(&first);
        if job.summary().failed == 0 {
            resumable.extend(sender.send(&last));
        }
        if job.is_stopping() {
            return;
        }
        // A request that was made twice can have begun an upload that nobody has heard of.
        let ours: BTreeSet<&str> = items.iter().map(|item| &item.key[..]).collect();
        let is_stray = |upload: &Upload| {
            ours.contains(&upload.key[..]) && !resumable.contains(&upload.key[..])
                || job.summary().failed == 0 && self.is_extra(wanted, &upload.key, u64::MAX)
        };
        job.each(&Vec::from_iter(self.unfinished().into_iter().filter(is_stray)), |upload| {
            job.check("abort an upload of", upload.key.as_bytes(), upload.abort(self.bucket));
        });
    }
}

/// A bucket would take both, but no sync could then fetch them.
fn check_place(item: &Item, found: &BTreeMap<String, Object>) -> Result<()> {
    let (key, inside) = (&item.key, format!("{}/", item.key));
    let is_folder =
        found.range(inside.clone()..).next().is_some_and(|(it, _)| it.starts_with(&inside));
    if !item.node.is_folder() && is_folder
        || key.match_indices('/').any(|(end, _)| found.contains_key(&key[..end]))
    {
        return Err(Error::other(
            "the bucket has a folder where this has a file, or the reverse; --delete would replace it",
        ));
    }
    Ok(())
}

impl Item<'_> {
    fn action(&self) -> Action {
        if self.node.is_folder() { Action::MakeFolder } else { Action::Copy }
    }
}
