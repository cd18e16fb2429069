//! Originals as files, and the lock by which one mount at a time drains them.
//!
//! On each drive a drainer has a folder named for its user, its filesystem and its id, with a file for
//! each stripe and a lock. Nothing but the drain removes those.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use rustix::fs::OFlags;
use sluicefs_fabric::Buffer;
use sluicefs_proto::id::StripeId;

use super::drive::Drive;
use super::drives_of;
use super::folder::{Folder, go_direct, taken_bytes, unless_missing};
use crate::drain::Originals;
use crate::error::{Error, Result};
use crate::lock::Mutex;
use crate::options::TierOptions;

/// The number is the version of all that is in such a folder.
const PREFIX: &str = "originals-1-";
const LOCK: &str = "lock";

fn prefix_of(filesystem: u64) -> String {
    format!("{PREFIX}{}-{filesystem:016x}-", rustix::process::geteuid().as_raw())
}

fn name_of(StripeId(stripe): StripeId) -> String {
    format!("{stripe:016x}")
}

fn stripes_in(folder: &Folder) -> io::Result<Vec<StripeId>> {
    let names = folder.list(".")?.into_iter();
    Ok(names.filter_map(|name| u64::from_str_radix(&name, 16).ok()).map(StripeId).collect())
}

/// What the originals on a drive take, and those of them that no mount is draining. It sees only
/// those that this user may.
pub(super) fn measure(top: &Folder) -> io::Result<(u64, u64)> {
    let (mut all_bytes, mut idle_bytes) = (0, 0);
    for name in top.list(".")?.into_iter().filter(|name| name.starts_with(PREFIX)) {
        let mut bytes = 0;
        for file in top.list(&name).unwrap_or_default() {
            bytes += top.stat(&format!("{name}/{file}"))?.as_ref().map_or(0, taken_bytes);
        }
        let lock = top.open(&format!("{name}/{LOCK}"), OFlags::RDONLY);
        all_bytes += bytes;
        idle_bytes +=
            if bytes > 0 && lock.is_ok_and(|it| it.try_lock_shared().is_ok()) { bytes } else { 0 };
    }
    Ok((all_bytes, idle_bytes))
}

/// The right to a drainer's originals. It lasts while its files are open, here or in a child.
pub struct Claim {
    /// The drainer's id.
    pub drainer: u64,
    /// The size of the drives that can be used.
    pub drive_bytes: u64,
    locks: Vec<File>,
}

impl Claim {
    /// Takes the drainer that has most left to drain and no mount, or else a new one.
    pub fn take(options: &TierOptions, filesystem: u64) -> Result<Self> {
        let (prefix, mut tops, mut failure) = (prefix_of(filesystem), Vec::new(), None);
        let mut left = BTreeMap::<u64, usize>::new();
        for path in &options.folders {
            let survey = |top: Folder| {
                for name in top.list(".")? {
                    if let Some(id) =
                        name.strip_prefix(&prefix).and_then(|id| u64::from_str_radix(id, 16).ok())
                    {
                        *left.entry(id).or_default() +=
                            stripes_in(&top.enter(&name, false)?)?.len();
                    }
                }
                io::Result::Ok(top)
            };
            match Folder::top(path, true).map(Folder::private).and_then(survey) {
                Ok(top) => tops.push(top),
                Err(cause) => {
                    failure = Some(Error::of_system(
                        format_args!("can't write back to {}", path.display()),
                        &cause,
                    ))
                }
            }
        }
        let mut known = Vec::from_iter(left);
        known.sort_by_key(|&(_, stripes)| std::cmp::Reverse(stripes));
        let new = getrandom::u64().map_err(|cause| Error::Setup(cause.to_string()))?.max(1);
        'drainers: for drainer in known.into_iter().map(|(id, _)| id).chain([new]) {
            let mut claim = Self { drainer, drive_bytes: 0, locks: Vec::new() };
            for top in &tops {
                let lock = || {
                    let folder = top.enter(&format!("{prefix}{drainer:016x}"), true)?;
                    io::Result::Ok((folder.open_or_make(LOCK)?.0, top.space()?.total_bytes))
                };
                match lock() {
                    Ok((lock, _)) if lock.try_lock().is_err() => continue 'drainers,
                    Ok((lock, bytes)) => {
                        claim.drive_bytes += bytes;
                        claim.locks.push(lock);
                    }
                    Err(cause) => {
                        failure = Some(Error::of_system("can't write back to the cache", &cause))
                    }
                }
            }
            if !claim.locks.is_empty() {
                return Ok(claim);
            }
        }
        Err(failure
            .unwrap_or_else(|| Error::Setup("write-back needs a cache; give --cache-dir".into())))
    }

    /// Has the processes that this one starts keep the claim too, should they outlive it.
    pub fn share_with_children(&self) -> io::Result<()> {
        self.locks
            .iter()
            .try_for_each(|lock| Ok(rustix::io::fcntl_setfd(lock, rustix::io::FdFlags::empty())?))
    }
}

/// The originals of a drainer that has been [claimed](Claim).
pub struct OriginalFiles {
    drives: Vec<Arc<Drive>>,
    folder: Arc<str>,
    /// The drive of each stripe that has been written or listed.
    homes: Arc<Mutex<BTreeMap<StripeId, usize>>>,
    /// Those of the drives that were mounted after the claim was taken.
    late_locks: Arc<Mutex<Vec<File>>>,
}

impl OriginalFiles {
    /// `filesystem` is the nonce of its record.
    pub fn new(options: &TierOptions, filesystem: u64, drainer: u64) -> Self {
        let folder = format!("{}{drainer:016x}", prefix_of(filesystem)).into();
        Self {
            drives: drives_of(options),
            folder,
            homes: Arc::default(),
            late_locks: Arc::default(),
        }
    }

    /// Stripes take the drives in turn.
    fn home(&self, stripe: StripeId) -> usize {
        let in_turn = usize::try_from(stripe.0 % self.drives.len() as u64).expect("drives are few");
        self.homes.lock().get(&stripe).copied().unwrap_or(in_turn)
    }

    /// Each piece of work finds the folder anew, so that none is done in one that has been removed.
    fn on<T: Send + 'static>(
        &self,
        drive: usize,
        work: impl FnOnce(&Drive, io::Result<(Folder, Folder)>) -> T + Send + 'static,
    ) -> BoxFuture<'static, T> {
        let (drive, name) = (Arc::clone(&self.drives[drive]), Arc::clone(&self.folder));
        let workers = drive.workers.clone();
        let enter = move |top: Folder| Ok((top.enter(&name, false)?, top));
        workers
            .run(move || {
                work(&drive, Folder::top(&drive.path, false).map(Folder::private).and_then(enter))
            })
            .boxed()
    }
}

fn on_drive(drive: &Drive, cause: &io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("{}: {cause}", drive.path.display()))
}

impl Originals for OriginalFiles {
    fn write(
        &self,
        stripe: StripeId,
        offset: u64,
        bytes: Buffer,
    ) -> BoxFuture<'static, (Buffer, io::Result<()>)> {
        self.on(self.home(stripe), move |drive, folders| {
            let write = |(folder, _): (Folder, Folder)| {
                let space = folder.space()?;
                if space.free_bytes < space.reserve_bytes() {
                    drive.make_way();
                    if folder.space()?.free_bytes < space.reserve_bytes() / 4 {
                        return Err(io::ErrorKind::StorageFull.into());
                    }
                }
                let (file, _) = folder.open_or_make(&name_of(stripe))?;
                go_direct(&file, true);
                file.write_all_at(&bytes, offset)
            };
            let written = folders.and_then(write).map_err(|cause| on_drive(drive, &cause));
            (bytes, written)
        })
    }

    fn sync(&self, stripe: StripeId) -> BoxFuture<'static, io::Result<()>> {
        self.on(self.home(stripe), move |drive, folders| {
            let sync = |(folder, top): (Folder, Folder)| {
                folder.open(&name_of(stripe), OFlags::RDWR)?.sync_data()?;
                // Neither takes any time when it has nothing new.
                folder.sync().and_then(|()| top.sync())
            };
            folders.and_then(sync).map_err(|cause| on_drive(drive, &cause))
        })
    }

    fn read(
        &self,
        stripe: StripeId,
        offset: u64,
        mut into: Buffer,
    ) -> BoxFuture<'static, io::Result<Buffer>> {
        self.on(self.home(stripe), move |drive, folders| {
            let read = |(folder, _): (Folder, Folder)| {
                let file = folder.open(&name_of(stripe), OFlags::RDONLY)?;
                go_direct(&file, true);
                file.read_exact_at(&mut into, offset)
            };
            folders.and_then(read).map_err(|cause| on_drive(drive, &cause)).map(|()| into)
        })
    }

    fn remove(&self, stripe: StripeId) -> BoxFuture<'static, ()> {
        let home = self.home(stripe);
        self.homes.lock().remove(&stripe);
        self.on(home, move |drive, folders| {
            if let Err(cause) =
                unless_missing(folders.and_then(|(folder, _)| folder.remove(&name_of(stripe))))
            {
                tracing::warn!(
                    "can't remove an original that has drained: {}",
                    on_drive(drive, &cause)
                );
            }
        })
    }

    fn list(&self) -> BoxFuture<'static, Vec<StripeId>> {
        let list = |drive| {
            let late_locks = Arc::clone(&self.late_locks);
            self.on(drive, move |_, folders| {
                let (folder, _) = folders?;
                let lock = folder.open(LOCK, OFlags::RDWR).ok().filter(|it| it.try_lock().is_ok());
                late_locks.lock().extend(lock);
                stripes_in(&folder)
            })
        };
        let (lists, homes) = (join_all((0..self.drives.len()).map(list)), Arc::clone(&self.homes));
        async move {
            let mut all = BTreeSet::new();
            for (drive, stripes) in lists.await.into_iter().enumerate() {
                let stripes = stripes.unwrap_or_default();
                homes.lock().extend(stripes.iter().map(|&stripe| (stripe, drive)));
                all.extend(stripes);
            }
            all.into_iter().collect()
        }
        .boxed()
    }
}
