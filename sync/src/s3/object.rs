//! Reading an object from start to end: several ranges at once, checked against its ETag.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;

use bytes::{Buf, Bytes};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinHandle;

use super::bucket::{Bucket, Object};
use super::etag::{self, Hasher, Md5};
use super::multipart::PART_BYTES_KEY;

const RANGE_BYTES: u64 = 16 << 20;
/// Parts within this are fetched as they are, and so are hashed side by side.
const WHOLE_PART_BYTES: Range<u64> = 5 << 20..65 << 20;
const RANGES_AHEAD: usize = 8;
/// What the common tools cut files into.
const USUAL_PART_MIB: [u64; 8] = [8, 5, 16, 15, 64, 10, 32, 100];

/// How an object's bytes can be checked.
#[derive(Clone, Copy)]
pub struct Check {
    pub digest: Md5,
    pub part_bytes: Option<u64>,
    /// The parts' size is a guess, so another digest shows nothing.
    is_guess: bool,
}

impl Check {
    /// `object` must come from a HEAD or a GET.
    pub fn of(bucket: &Bucket, object: &Object) -> Option<Self> {
        let (digest, parts) = etag::parse(&object.etag).filter(|_| !object.has_opaque_etag)?;
        let Some(parts) = parts else {
            return Some(Self { digest, part_bytes: None, is_guess: false });
        };
        let fits = |bytes: &u64| *bytes > 0 && object.size.div_ceil(*bytes) == parts;
        let stated =
            object.metadata.get(PART_BYTES_KEY).and_then(|it| it.parse().ok()).filter(fits);
        let first = || {
            bucket
                .head(&object.key, object.version.clone(), Some(1))
                .ok()
                .map(|it| it.size)
                .filter(fits)
        };
        let usual = || USUAL_PART_MIB.map(|mib| mib << 20).into_iter().find(fits);
        Some(Self {
            digest,
            part_bytes: Some(stated.or_else(first).or_else(usual)?),
            is_guess: stated.is_none(),
        })
    }
}

struct Fetch {
    task: JoinHandle<Result<(Bytes, Option<Md5>)>>,
    memory: Option<OwnedSemaphorePermit>,
}

impl Drop for Fetch {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub struct Reader {
    bucket: Bucket,
    pub object: Object,
    check: Option<Check>,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    /// Of the next byte to give, and of the next to ask for.
    given: u64,
    asked: u64,
    ready: Bytes,
    memory: Option<OwnedSemaphorePermit>,
    coming: VecDeque<Fetch>,
    /// `None` if there is nothing to check, or that has been done.
    hasher: Option<Hasher>,
    is_verified: bool,
}

impl Reader {
    pub fn open(bucket: &Bucket, listed: &Object, checks: bool) -> Result<Self> {
        let mut state = State::default();
        let object = if listed.size <= RANGE_BYTES {
            state.memory = Some(bucket.reserve(listed.size));
            let (object, bytes) = bucket.runtime.block_on(bucket.get(listed, 0..listed.size))?;
            (state.ready, state.asked) = (bytes, listed.size);
            object
        } else {
            bucket.head(&listed.key, listed.version.clone(), None)?
        };
        let check = checks.then(|| Check::of(bucket, &object)).flatten();
        state.hasher = check.map(|it| Hasher::new(it.part_bytes));
        state.hasher.iter_mut().for_each(|hasher| hasher.add(&state.ready));
        // Reading by version takes a right of its own.
        let object = Object { version: listed.version.clone(), ..object };
        Ok(Self { bucket: bucket.clone(), object, check, state: state.into() })
    }

    pub fn is_verified(&self) -> bool {
        self.state.borrow().is_verified
    }

    /// Takes the next bytes from whoever has them already.
    pub fn skip(&self, bytes: &[u8]) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        let ready = state.ready.len().min(bytes.len());
        if state.ready.split_to(ready) != bytes[..ready] {
            return Err(damaged());
        }
        state.hasher.iter_mut().for_each(|hasher| hasher.add(&bytes[ready..]));
        state.given += bytes.len() as u64;
        state.asked = state.asked.max(state.given);
        self.check_at_end(state)
    }

    pub fn read(&self, offset: u64, mut into: &mut [u8]) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        assert_eq!(offset, state.given, "an object is read in order");
        while !into.is_empty() {
            if state.ready.is_empty() {
                self.take_next(state)?;
            }
            let part = into
                .split_off_mut(..into.len().min(state.ready.len()))
                .expect("it is no longer than that");
            state.ready.copy_to_slice(part);
            state.given += part.len() as u64;
        }
        self.check_at_end(state)
    }

    fn check_at_end(&self, state: &mut State) -> Result<()> {
        let hasher = state.hasher.take_if(|_| state.given == self.object.size);
        let Some((hasher, check)) = hasher.zip(self.check) else { return Ok(()) };
        state.is_verified = hasher.finish() == check.digest;
        if state.is_verified || check.is_guess { Ok(()) } else { Err(damaged()) }
    }

    fn take_next(&self, state: &mut State) -> Result<()> {
        state.memory = None;
        let part_bytes =
            self.check.and_then(|it| it.part_bytes).filter(|it| WHOLE_PART_BYTES.contains(it));
        let step = part_bytes.unwrap_or(RANGE_BYTES);
        while state.asked < self.object.size && state.coming.len() < RANGES_AHEAD {
            let range = state.asked..self.object.size.min((state.asked / step + 1) * step);
            let (length, is_part) =
                (range.end - range.start, part_bytes.is_some() && range.start % step == 0);
            let memory = if state.coming.is_empty() {
                Some(self.bucket.reserve(length))
            } else {
                self.bucket.try_reserve(length)
            };
            if memory.is_none() {
                break;
            }
            state.asked = range.end;
            let (bucket, object) = (self.bucket.clone(), self.object.clone());
            let fetch = async move {
                let (_, bytes) = bucket.get(&object, range).await?;
                let digest = is_part.then(|| Md5::of(&bytes));
                Ok((bytes, digest))
            };
            state.coming.push_back(Fetch { task: self.bucket.runtime.spawn(fetch), memory });
        }
        let mut next = state.coming.pop_front().ok_or(ErrorKind::UnexpectedEof)?;
        let (bytes, digest) = self.bucket.runtime.block_on(&mut next.task)??;
        match (&mut state.hasher, digest) {
            (Some(hasher), Some(digest)) => hasher.add_part(digest),
            (Some(hasher), None) => hasher.add(&bytes),
            (None, _) => {}
        }
        (state.ready, state.memory) = (bytes, next.memory.take());
        Ok(())
    }
}

fn damaged() -> Error {
    let why = "its bytes don't match its ETag; if this store's ETags are not MD5 digests, pass --ignore-etags";
    Error::new(ErrorKind::InvalidData, why)
}
