//! Sending files. Each part is a task of its own, so one large file keeps every thread busy.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Result};
use std::ops::Range;

use bytes::Bytes;
use parking_lot::Mutex;

use super::super::bucket::{Metadata, Object};
use super::super::etag::{self, Md5};
use super::super::multipart::{PART_BYTES_KEY, Upload, part_bytes};
use super::super::tree::{metadata_of, mtime_ns};
use super::{Item, Uploading};
use crate::original::Original;

pub struct Sender<'a> {
    uploading: &'a Uploading<'a>,
    /// By key: what earlier runs have left.
    unfinished: BTreeMap<&'a str, &'a Upload>,
}

/// A file that goes in parts.
struct Parted<'a> {
    item: &'a Item<'a>,
    part_bytes: u64,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    upload: Option<Upload>,
    /// The ETags of the parts that an earlier run sent, and of those that are known to be right.
    inherited: BTreeMap<i32, String>,
    done: BTreeMap<i32, String>,
    has_failed: bool,
    /// Trying again could finish it.
    is_worth_keeping: bool,
}

enum Task<'a> {
    Whole(&'a Item<'a>),
    Part(&'a Parted<'a>, i32),
}

impl Parted<'_> {
    fn count(&self) -> i32 {
        self.item.node.size.div_ceil(self.part_bytes).try_into().expect("there are at most 10,000")
    }

    fn range(&self, number: i32) -> Range<u64> {
        let end = u64::from(number.unsigned_abs()) * self.part_bytes;
        end - self.part_bytes..end.min(self.item.node.size)
    }
}

/// An upload that was taken over may have been begun before its file changed. Only its object shows that.
fn is_mislabelled(object: &Object, item: &Item) -> bool {
    let is_wrong =
        |(key, value): (&String, &String)| object.metadata.get(key).is_some_and(|it| it != value);
    metadata_of(item.node).iter().any(is_wrong)
}

fn is_digest_of(etag: &str, digest: Md5) -> bool {
    etag::parse(etag) == Some((digest, None))
}

impl<'a> Sender<'a> {
    pub fn new(uploading: &'a Uploading, unfinished: &'a [Upload]) -> Self {
        Self {
            uploading,
            unfinished: unfinished.iter().map(|upload| (&upload.key[..], upload)).collect(),
        }
    }

    /// Returns the keys whose uploads a later run should go on with.
    pub fn send(&self, items: &[&Item]) -> BTreeSet<String> {
        let (job, mut tasks, mut parted) = (self.uploading.job, Vec::new(), Vec::new());
        for &item in items {
            match job.check("upload", item.path, part_bytes(item.node.size)) {
                Some(part_bytes) if item.node.size > part_bytes => {
                    parted.push(Parted { item, part_bytes, progress: Mutex::default() });
                }
                Some(_) => tasks.push(Task::Whole(item)),
                None => {}
            }
        }
        tasks.extend(
            parted
                .iter()
                .flat_map(|file| (1..=file.count()).map(move |number| Task::Part(file, number))),
        );
        let again = Mutex::new(Vec::new());
        job.each(&tasks, |task| match *task {
            Task::Whole(item) => self.conclude(item, self.send_whole(item)),
            Task::Part(file, number) => match self.send_part(file, number) {
                Ok(None) => {}
                Ok(Some(object)) if is_mislabelled(&object, file.item) => {
                    again.lock().push(file.item)
                }
                Ok(Some(object)) => self.conclude(file.item, Ok(object)),
                Err(error) => {
                    let mut progress = file.progress.lock();
                    if !std::mem::replace(&mut progress.has_failed, true) {
                        progress.is_worth_keeping =
                            !matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::NotFound);
                        self.conclude(file.item, Err(error));
                    }
                }
            },
        });
        let mut kept = BTreeSet::new();
        for file in parted.iter().filter(|file| file.progress.lock().is_worth_keeping) {
            kept.insert(file.item.key.clone());
        }
        let again = again.into_inner();
        if !again.is_empty() {
            kept.extend(Sender::new(self.uploading, &[]).send(&again));
        }
        kept
    }

    fn conclude(&self, item: &Item, sent: Result<Object>) {
        let job = self.uploading.job;
        if let Some(object) = job.check("upload", item.path, sent) {
            job.record(item.action(), item.path);
            if !item.node.is_folder() {
                job.observer.stored((&object).into());
            }
        }
    }

    /// The file must be as it was listed, both before and after.
    fn read(&self, item: &Item, range: Range<u64>) -> Result<Bytes> {
        let Uploading { job, from, .. } = *self.uploading;
        Original::read_part(job, from, item.path, item.node, range).map(Bytes::from)
    }

    fn send_whole(&self, item: &Item) -> Result<Object> {
        let (Uploading { job, bucket, end, .. }, size) = (*self.uploading, item.node.size);
        if item.node.is_folder() {
            return bucket.put(&item.key, &Bytes::new(), Metadata::new(), None);
        }
        let _memory = bucket.reserve(size);
        let object = bucket.put(
            &item.key,
            &self.read(item, 0..size)?,
            metadata_of(item.node),
            end.retention,
        )?;
        job.count(|summary| summary.copied_bytes += size);
        Ok(object)
    }

    /// One that was plainly begun for other bytes is not taken over.
    fn inherit(&self, file: &Parted) -> Result<Option<(Upload, BTreeMap<i32, String>)>> {
        let bucket = self.uploading.bucket;
        let Some(&upload) = self.unfinished.get(&file.item.key[..]) else { return Ok(None) };
        let parts = match upload.parts(bucket) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) =>
            {
                return Ok(None);
            }
            parts => parts?,
        };
        let Some((&number, etag)) =
            parts.iter().next().filter(|(number, _)| (1..=file.count()).contains(number))
        else {
            return Ok(None);
        };
        let _memory = bucket.reserve(file.part_bytes);
        let is_same = is_digest_of(etag, Md5::of(&self.read(file.item, file.range(number))?));
        Ok(is_same.then(|| (upload.clone(), parts)))
    }

    /// The upload, and the ETag that it has for the part already. `None` once the file has failed.
    fn join(&self, file: &Parted, number: i32) -> Result<Option<(Upload, Option<String>)>> {
        let (Uploading { bucket, end, .. }, mut progress) = (*self.uploading, file.progress.lock());
        if progress.upload.is_none() && !progress.has_failed {
            let mut metadata = metadata_of(file.item.node);
            metadata.insert(PART_BYTES_KEY.into(), file.part_bytes.to_string());
            let (upload, parts) = match self.inherit(file)? {
                Some(inherited) => inherited,
                None => (
                    Upload::begin(bucket, &file.item.key, metadata, end.retention)?,
                    BTreeMap::new(),
                ),
            };
            (progress.upload, progress.inherited) = (Some(upload), parts);
        }
        let upload = progress.upload.clone().filter(|_| !progress.has_failed);
        Ok(upload.map(|upload| (upload, progress.inherited.get(&number).cloned())))
    }

    /// Returns the object, if this was its last part.
    fn send_part(&self, file: &Parted, number: i32) -> Result<Option<Object>> {
        let Uploading { job, bucket, .. } = *self.uploading;
        let Some((upload, inherited)) = self.join(file, number)? else { return Ok(None) };
        let etag = {
            let (_memory, body) =
                (bucket.reserve(file.part_bytes), self.read(file.item, file.range(number))?);
            let digest = Md5::of(&body);
            match inherited.filter(|etag| is_digest_of(etag, digest)) {
                Some(etag) => etag,
                None => {
                    let etag = upload.put(bucket, number, &body, digest)?;
                    job.count(|summary| summary.copied_bytes += body.len() as u64);
                    etag
                }
            }
        };
        let mut progress = file.progress.lock();
        progress.done.insert(number, etag);
        let is_whole = progress.done.len() == file.count().unsigned_abs() as usize;
        is_whole.then(|| self.complete(file.item, &upload, &progress)).transpose()
    }

    fn complete(&self, item: &Item, upload: &Upload, progress: &Progress) -> Result<Object> {
        let Uploading { bucket, end, .. } = *self.uploading;
        let object = match upload.complete(bucket, item.node.size, &progress.done) {
            // A try whose answer was lost may have ended the upload.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let is_it =
                    |it: &Object| (it.size, mtime_ns(it)) == (item.node.size, item.node.mtime_ns);
                bucket.head(&item.key, None, None).ok().filter(is_it).ok_or(error)?
            }
            completed => completed?,
        };
        if progress.inherited.is_empty() {
            return Ok(object);
        }
        // The run that began it may have asked for no lock.
        let object = bucket.head(&item.key, None, None)?;
        end.retention
            .and_then(|it| object.lacks(it))
            .map(|it| bucket.lock(&object, it))
            .transpose()?;
        Ok(object)
    }
}
