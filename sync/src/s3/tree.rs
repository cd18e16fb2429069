//! A prefix as a source. Its folders are what its keys imply.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::time::SystemTime;

use aws_sdk_s3::primitives::DateTime;
use parking_lot::Mutex;

use super::bucket::{Bucket, Metadata, Object};
use super::keys::check_path;
use super::object::Reader;
use super::{S3End, Version};
use crate::job::Job;
use crate::listing::Listing;
use crate::node::{Identity, Kind, Node};
use crate::path::{hash, join, split, upward};
use crate::tree::{Checker, Entries, Source, SourceFile, XattrChoice};

/// As rclone has them: seconds with a fraction, and octal.
const MTIME_KEY: &str = "mtime";
const MODE_KEY: &str = "mode";
const NANOSECONDS: i64 = 1_000_000_000;

/// What an object remembers of its file.
pub fn metadata_of(node: &Node) -> Metadata {
    let (sign, ns) = (if node.mtime_ns < 0 { "-" } else { "" }, node.mtime_ns.unsigned_abs());
    let mtime = format!("{sign}{}.{:09}", ns / 1_000_000_000, ns % 1_000_000_000);
    [(MTIME_KEY.into(), mtime), (MODE_KEY.into(), format!("100{:03o}", node.permissions & 0o777))]
        .into()
}

/// That of its file, or else of its upload.
pub fn mtime_ns(object: &Object) -> i64 {
    let parse = |text: &String| {
        let (sign, digits) = text.strip_prefix('-').map_or((1, &text[..]), |digits| (-1, digits));
        let (seconds, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let fraction: u32 = format!("{fraction:0<9}").get(..9)?.parse().ok()?;
        seconds
            .parse::<i64>()
            .ok()?
            .checked_mul(NANOSECONDS)?
            .checked_add(fraction.into())?
            .checked_mul(sign)
    };
    object
        .metadata
        .get(MTIME_KEY)
        .and_then(parse)
        .unwrap_or(object.modified_s.saturating_mul(NANOSECONDS))
}

pub struct Objects<'a> {
    bucket: &'a Bucket,
    job: &'a Job<'a>,
    checks: bool,
    umask: u32,
    files: BTreeMap<Vec<u8>, Object>,
    /// The names in each.
    folders: BTreeMap<Vec<u8>, BTreeSet<Vec<u8>>>,
}

fn umask() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    field.and_then(|it| u32::from_str_radix(it.trim(), 8).ok()).unwrap_or(0o022)
}

fn find_versions(bucket: &Bucket, job: &Job, versions: &[Version]) -> Vec<Object> {
    let found = Mutex::new(Vec::new());
    job.each(versions, |Version { path, version_id, etag }| {
        let is_it = |it: Object| match etag {
            Some(etag) if etag != it.etag.trim_matches('"') => {
                Err(Error::other("it has been replaced since"))
            }
            _ => Ok(Object { version: version_id.clone(), ..it }),
        };
        // Only the answer to a GET can say that the keys or the bucket are wrong.
        let explain = |vague| {
            let object = Object {
                key: path.clone(),
                size: 2,
                version: version_id.clone(),
                ..Object::default()
            };
            bucket.runtime.block_on(bucket.get(&object, 0..1)).err().unwrap_or(vague)
        };
        let object = check_path(path.trim_end_matches('/').as_bytes())
            .and_then(|()| bucket.head(path, version_id.clone(), None).map_err(explain))
            .and_then(is_it);
        let object = job.check("find", path.as_bytes(), object);
        found.lock().extend(object);
    });
    found.into_inner()
}

impl<'a> Objects<'a> {
    /// Reports the keys that can't be paths.
    pub fn list(bucket: &'a Bucket, end: &S3End, job: &'a Job) -> Result<Self> {
        let all = match &end.versions {
            Some(versions) => find_versions(bucket, job, versions),
            None => Some(bucket.list("")?).filter(|all| !all.is_empty()).ok_or_else(|| {
                Error::new(
                    ErrorKind::NotFound,
                    "no key has that prefix; for one object, give its folder and --include",
                )
            })?,
        };
        let (files, folders) = (BTreeMap::new(), [(Vec::new(), BTreeSet::new())].into());
        let mut tree =
            Self { bucket, job, checks: !end.ignores_etags, umask: umask(), files, folders };
        let skip = |key: &[u8], why| {
            if job.options.filter.takes(key, false) {
                job.check::<()>("use the key", key, Err(why));
            }
        };
        for object in all.into_iter().filter(|it| !it.key.is_empty()) {
            let is_marker = object.size == 0 && object.key.ends_with('/');
            let path = object.key.as_bytes()[..object.key.len() - usize::from(is_marker)].to_vec();
            if let Err(why) = check_path(&path) {
                skip(object.key.as_bytes(), why);
                continue;
            }
            for (folder, name) in upward(&path).map(split) {
                if !tree.folders.entry(folder.to_vec()).or_default().insert(name.to_vec()) {
                    break;
                }
            }
            if is_marker {
                tree.folders.entry(path).or_default();
            } else {
                tree.files.insert(path, object);
            }
        }
        for (path, _) in tree.files.extract_if(.., |path, _| tree.folders.contains_key(path)) {
            skip(&path, Error::other("a folder has the same name"));
        }
        Ok(tree)
    }

    /// A listing has only the times of upload. Where a copy could be right all the same, this asks for
    /// its file's.
    pub fn learn_times(&self, wanted: &mut Listing, found: &Listing) {
        let is_in_doubt = |(path, node): (&Vec<u8>, &Node)| {
            let copy = found
                .nodes
                .get(path)
                .filter(|it| it.kind == Kind::File && node.kind == Kind::File)?;
            (copy.size == node.size && !copy.has_time_of(node))
                .then(|| (path.clone(), copy.mtime_ns))
        };
        let (doubts, wanted) =
            (Vec::from_iter(wanted.nodes.iter().filter_map(is_in_doubt)), Mutex::new(wanted));
        self.job.each(&doubts, |(path, copy_ns)| {
            let Object { key, version, .. } = &self.files[path];
            // A comparison of bytes needs no times.
            let time = if self.job.options.compares_bytes {
                Ok(*copy_ns)
            } else {
                self.bucket.head(key, version.clone(), None).map(|it| mtime_ns(&it))
            };
            if let Some(time) = self.job.check("look at", path, time) {
                wanted.lock().nodes.entry(path.clone()).and_modify(|node| node.mtime_ns = time);
            }
        });
    }

    /// Whoever can write to a bucket must not be able to make a set-id or a world-writable file.
    fn describe(&self, object: Option<&Object>) -> Node {
        let mode = object.and_then(|it| u32::from_str_radix(it.metadata.get(MODE_KEY)?, 8).ok());
        let now_s = DateTime::from(SystemTime::now()).secs();
        let mtime_ns = object.map_or(now_s * NANOSECONDS, mtime_ns);
        Node {
            kind: if object.is_some() { Kind::File } else { Kind::Folder },
            identity: Identity {
                device: 0,
                inode: object.map_or(0, |it| hash(it.etag.as_bytes())),
            },
            links: 1,
            size: object.map_or(0, |it| it.size),
            permissions: mode.unwrap_or(if object.is_some() { 0o666 } else { 0o777 })
                & 0o777
                & !self.umask,
            atime_ns: mtime_ns,
            mtime_ns,
            ..Node::default()
        }
    }
}

impl Source for Objects<'_> {
    fn stat(&self, path: &[u8], _: XattrChoice) -> Result<Node> {
        Ok(self.describe(self.files.get(path)))
    }

    fn list(&self, folder: &[u8], _: XattrChoice) -> Result<Entries> {
        let entry = |name: &Vec<u8>| (name.clone(), self.stat(&join(folder, name), None));
        Ok(self.folders[folder].iter().map(entry).collect())
    }

    fn read(&self, path: &[u8]) -> Result<Box<dyn SourceFile + '_>> {
        Ok(Box::new(Open {
            tree: self,
            reader: Reader::open(self.bucket, &self.files[path], self.checks)?,
        }))
    }
}

struct Open<'a> {
    tree: &'a Objects<'a>,
    reader: Reader,
}

impl SourceFile for Open<'_> {
    fn stat(&self, _: XattrChoice) -> Result<Node> {
        Ok(self.tree.describe(Some(&self.reader.object)))
    }

    fn data_from(&self, offset: u64) -> Result<Option<Range<u64>>> {
        Ok(Some(offset..self.reader.object.size))
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.reader.read(offset, into)?;
        let is_last = offset + into.len() as u64 == self.reader.object.size;
        if is_last && !self.reader.is_verified() {
            self.tree.job.count(|summary| summary.unchecked += 1);
        }
        Ok(())
    }

    fn checker(&self) -> Option<Checker<'_>> {
        Some(Box::new(|bytes| self.reader.skip(bytes)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_survives_as_metadata_and_other_tools_forms_are_read() {
        let time_of = |metadata| mtime_ns(&Object { metadata, modified_s: 7, ..Object::default() });
        for mtime_ns in [0, -1, -1_500_000_000, 1_700_000_000_000_000_001] {
            assert_eq!(time_of(metadata_of(&Node { mtime_ns, ..Node::default() })), mtime_ns);
        }
        let read = ["12", "1.5", "1.0000000019", "soon", "1e30"]
            .map(|it| time_of([("mtime".into(), it.into())].into()));
        assert_eq!(
            read,
            [12_000_000_000, 1_500_000_000, 1_000_000_001, 7_000_000_000, 7_000_000_000]
        );
    }
}
