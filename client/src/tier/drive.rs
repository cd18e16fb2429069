//! One drive's copies, and doing without it for a while when it fails.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use futures::future::{Either, select};
use sluicefs_fabric::Buffer;
use sluicefs_proto::message::{Pin, TierDrive};

use super::copy::{Found, Place};
use super::folder::Folder;
use super::ledger::Ledger;
use super::room::{ANY_TIME, Room, now_ms};
use super::workers::Workers;
use super::{ghosts, originals, pins};
use crate::environment::Clock;
use crate::error::{Error, Result};
use crate::lock::Mutex;

/// The number is the version of all that is in it.
const COPIES: &str = "copies-1";
/// A read that takes longer goes to the nodes.
const PATIENCE: Duration = Duration::from_secs(2);
/// For how long a drive that has failed is not read, or not written.
const REST: Duration = Duration::from_secs(5);
/// What waits to be stored. Beyond this, a drive that is slower than the network goes without.
const MAX_OFFERED_BYTES: usize = 64 << 20;

pub struct Drive {
    pub path: PathBuf,
    pub workers: Workers,
    limit_bytes: Option<u64>,
    room: Room,
    offered_bytes: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    copies: Option<Arc<Folder>>,
    /// Until when it is not read, and not written.
    rests: [Option<Instant>; 2],
    fault: Option<String>,
    /// The reads that have been given up, and have not ended.
    stuck: usize,
}

#[derive(Clone, Copy)]
enum Use {
    Read,
    Write,
}

pub enum Look {
    Found(Buffer),
    /// The drive lacks them, and would like them.
    Wanted(Offer),
    Unwanted,
}

pub struct Offer {
    drive: Arc<Drive>,
    place: Place,
    /// The copies that have been idle since then may make way.
    since_ms: u64,
}

impl Offer {
    /// Has them stored in the background.
    pub fn make(self, bytes: Arc<Buffer>) {
        let Self { drive, place, since_ms } = self;
        let (workers, held_bytes) = (drive.workers.clone(), bytes.capacity());
        let grow =
            |offered: usize| Some(offered + held_bytes).filter(|_| offered < MAX_OFFERED_BYTES);
        if drive.offered_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow).is_ok() {
            workers.run_spare(move || {
                if !drive.is_resting(Use::Write) {
                    _ = drive
                        .store(&place, &bytes, since_ms)
                        .inspect_err(|it| drive.fail(Use::Write, it));
                }
                drive.offered_bytes.fetch_sub(held_bytes, Ordering::Relaxed);
            });
        }
    }
}

impl Drive {
    pub fn new(path: PathBuf, limit_bytes: Option<u64>) -> Arc<Self> {
        let (workers, room, offered_bytes, state) = Default::default();
        Arc::new(Self { path, workers, limit_bytes, room, offered_bytes, state })
    }

    /// On a worker only, as are all that use what it gives.
    fn copies(&self) -> io::Result<Arc<Folder>> {
        if let Some(copies) = self.state.lock().copies.clone() {
            return Ok(copies);
        }
        let copies = Arc::new(Folder::top(&self.path, true)?.enter(COPIES, true)?);
        if let Some(limit_bytes) = self.limit_bytes {
            // One that can't be written still gives what it has.
            _ = Ledger::change(&copies, |ledger| ledger.limit_bytes = limit_bytes.max(1));
        }
        self.state.lock().copies = Some(Arc::clone(&copies));
        Ok(copies)
    }

    fn is_resting(&self, from: Use) -> bool {
        let state = self.state.lock();
        state.stuck > 0 || state.rests[from as usize].is_some_and(|until| Instant::now() < until)
    }

    fn fail(&self, at: Use, cause: &io::Error) {
        let (mut state, verb) = (self.state.lock(), ["read", "write"][at as usize]);
        // It may have been removed, or have had a drive mounted on it.
        (state.copies, state.rests[at as usize]) = (None, Some(Instant::now() + REST));
        if state.fault.replace(format!("can't {verb} it: {cause}")).is_none() {
            tracing::warn!(
                "can't {verb} the cache in {:?}: {cause}; reads go to the nodes",
                self.path
            );
        }
    }

    fn store(&self, place: &Place, bytes: &[u8], since_ms: u64) -> io::Result<bool> {
        let copies = self.copies()?;
        if !self.room.take(&copies, place.missing_bytes(&copies)?, since_ms)? {
            return Ok(false);
        }
        place.write(&copies, bytes)?;
        self.state.lock().fault = None;
        Ok(true)
    }

    /// Since when a copy must have been idle to make way for these pages, if any has been.
    fn want(&self, copies: &Folder, place: &Place) -> io::Result<Option<u64>> {
        let (ledger, space) = (Ledger::peek(copies)?, copies.space()?);
        let most_bytes = Some(ledger.limit_bytes).filter(|&it| it > 0).unwrap_or(space.total_bytes);
        let since_ms = ghosts::miss(copies, place, most_bytes, now_ms())?;
        Ok(ledger.may_have_room(&space, place.room_bytes(), since_ms).then_some(since_ms))
    }

    fn look_now(self: Arc<Self>, place: Place, mut into: Buffer) -> Look {
        let read = self.copies().and_then(|copies| Ok((place.read(&copies, &mut into)?, copies)));
        let wanted = match read {
            Ok((Found::Whole, _)) => return Look::Found(into),
            Ok(_) if self.is_resting(Use::Write) => return Look::Unwanted,
            // It has its room already.
            Ok((Found::Corrupt, _)) => Ok(Some(0)),
            Ok((Found::Absent, copies)) => self.want(&copies, &place),
            Err(cause) => {
                self.fail(Use::Read, &cause);
                return Look::Unwanted;
            }
        };
        match wanted.inspect_err(|cause| self.fail(Use::Write, cause)) {
            Ok(Some(since_ms)) => Look::Wanted(Offer { drive: self, place, since_ms }),
            _ => Look::Unwanted,
        }
    }

    pub async fn look(self: &Arc<Self>, clock: &dyn Clock, place: Place, into: Buffer) -> Look {
        if self.is_resting(Use::Read) {
            return Look::Unwanted;
        }
        let this = Arc::clone(self);
        let looking = Box::pin(self.workers.run(move || this.look_now(place, into)));
        match select(looking, pin!(clock.sleep(PATIENCE))).await {
            Either::Left((look, _)) => look,
            Either::Right(((), looking)) => {
                self.fail(Use::Read, &io::Error::new(io::ErrorKind::TimedOut, "it takes too long"));
                self.state.lock().stuck += 1;
                let this = Arc::clone(self);
                clock.spawn(Box::pin(async move {
                    looking.await;
                    this.state.lock().stuck -= 1;
                }));
                Look::Unwanted
            }
        }
    }

    /// For work whose failure somebody is told of.
    async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &Folder) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = Arc::clone(self);
        let result = self.workers.run(move || work(&this, &*this.copies()?)).await;
        result.map_err(|cause| {
            self.state.lock().copies = None;
            Error::of_system(format_args!("can't use the cache in {}", self.path.display()), &cause)
        })
    }

    pub async fn has(self: &Arc<Self>, place: Place, mut into: Buffer) -> Result<bool> {
        self.run(move |_, copies| Ok(matches!(place.read(copies, &mut into)?, Found::Whole))).await
    }

    pub async fn insist(self: &Arc<Self>, place: Place, bytes: Buffer) -> Result<()> {
        if self.run(move |this, _| this.store(&place, &bytes, ANY_TIME)).await? {
            return Ok(());
        }
        let why = format!(
            "the cache in {} has run out of room; see `sluicefs cache status`",
            self.path.display()
        );
        Err(Error::local(libc::ENOSPC, why))
    }

    /// Fails unless these copies, each with its size, fit beside those that have pins.
    pub async fn check_room(self: &Arc<Self>, wanted: BTreeMap<u64, u64>) -> Result<()> {
        let bytes: u64 = wanted.values().sum();
        let measured = self.run(move |this, copies| {
            // A folder that has been removed lists as empty, but takes no ledger.
            this.room.measure_for(copies, &wanted).or_else(|_| {
                this.state.lock().copies = None;
                this.room.measure_for(&*this.copies()?, &wanted)
            })
        });
        let (room_bytes, space) = measured.await?;
        let [needs, has, free, reserve] =
            [bytes, room_bytes, space.free_bytes, space.reserve_bytes()]
                .map(|bytes| ByteSize(bytes).display().iec());
        let why = format!(
            "it needs {needs} in {}, which has room for {has} (its drive has {free} free, and keeps {reserve} \
             in reserve); stage a part with --shard, or unstage something",
            self.path.display()
        );
        if bytes <= room_bytes { Ok(()) } else { Err(Error::local(libc::ENOSPC, why)) }
    }

    pub async fn pin(self: &Arc<Self>, pin: Pin) -> Result<()> {
        self.run(move |_, copies| pins::store(copies, &pin)).await
    }

    pub async fn release(
        self: &Arc<Self>,
        matches: impl Fn(&Pin) -> bool + Send + 'static,
        evicts: bool,
    ) -> Result<u64> {
        self.run(move |this, copies| {
            let mut released = pins::load(copies, now_ms())?;
            released.retain(matches);
            released.iter().try_for_each(|pin| pins::remove(copies, pin))?;
            let names = released.iter().filter(|_| evicts).flat_map(|pin| &pin.copies);
            this.room.evict(copies, names.copied()).map(|()| released.len() as u64)
        })
        .await
    }

    /// Evicts copies until the drive has its reserve free again. On a worker only.
    pub fn make_way(&self) {
        _ = self.copies().and_then(|copies| self.room.take(&copies, 0, ANY_TIME));
    }

    /// It makes nothing, so it can be asked about any folder. The pins lack their copies.
    pub async fn describe(self: &Arc<Self>) -> (TierDrive, Vec<Pin>) {
        let path = self.path.as_os_str().as_bytes().to_vec();
        let failed = |fault| TierDrive { path: path.clone(), fault, ..TierDrive::default() };
        let (fault, is_stuck) = {
            let state = self.state.lock();
            (state.fault.clone().unwrap_or_default(), state.stuck > 0)
        };
        if is_stuck {
            return (failed(fault), Vec::new());
        }
        let (this, mut row) = (Arc::clone(self), failed(fault));
        let described = self.workers.run(move || {
            let top = Folder::top(&this.path, false)?;
            (row.original_bytes, row.idle_original_bytes) = originals::measure(&top)?;
            let (mut ledger, mut pins) = (Ledger::default(), Vec::new());
            if let Some(copies) = super::folder::unless_missing(top.enter(COPIES, false))? {
                (ledger, pins) = (Ledger::peek(&copies)?, pins::load(&copies, now_ms())?);
            }
            ledger.limit_bytes = this.limit_bytes.unwrap_or(ledger.limit_bytes);
            (row.copy_bytes, row.room_bytes) =
                (ledger.used_bytes, ledger.room_bytes(&top.space()?));
            pins.iter_mut().for_each(|pin| pin.copies = Vec::new());
            io::Result::Ok((row, pins))
        });
        described.await.unwrap_or_else(|cause| (failed(cause.to_string()), Vec::new()))
    }
}
