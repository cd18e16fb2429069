//! Deleting the directories whose time is up. The node that leads the filesystem does it, as a
//! client and in the name of whoever set the time, so it deletes nothing that they could not.

use futures::{StreamExt, stream};
use sluicefs_client::{Caller, Error, Filesystem, InodeId, Manner, Result};
use sluicefs_proto::id::FilesystemId;
use sluicefs_proto::limits::MAX_LISTING_ENTRIES;
use sluicefs_proto::message::{Code, Expiries, Expiry, ListExpiries, Upkeep, query};

use crate::Keeper;

const PARALLEL_UNLINKS: usize = 64;
/// It looks for work once in so many times `collect_interval`.
const ROUND_INTERVALS: u32 = 5;

/// A directory that is being emptied.
struct Level {
    id: InodeId,
    name: Vec<u8>,
    /// The cursor that its listing has reached, until that is complete.
    after: Option<u64>,
    /// Those of the last page that are directories.
    beneath: Vec<(Vec<u8>, InodeId)>,
}

impl Level {
    fn new((name, id): (Vec<u8>, InodeId)) -> Self {
        Self { id, name, after: Some(0), beneath: Vec::new() }
    }
}

/// Whether trying again could not help: the owner may not do it, or it has been done.
fn is_final(error: &Error) -> bool {
    use Code::{AccessDenied, IsDirectory, NotDirectory, NotEmpty, NotFound, NotPermitted};
    matches!(
        error.code(),
        Some(AccessDenied | NotPermitted | NotFound | NotEmpty | NotDirectory | IsDirectory)
    )
}

fn pass_over(result: Result<()>) -> Result<()> {
    result.or_else(|error| if is_final(&error) { Ok(()) } else { Err(error) })
}

impl Keeper {
    pub(crate) async fn keep_expiring(&self) {
        loop {
            self.clock()
                .sleep(self.settings.collect_interval.saturating_mul(ROUND_INTERVALS))
                .await;
            for filesystem in self.led() {
                if let Err(error) = self.expire(filesystem).await {
                    tracing::warn!(
                        "can't expire folders in filesystem {filesystem} for now: {error}"
                    );
                }
            }
        }
    }

    async fn expiries(&self, filesystem: FilesystemId, after: u64) -> Result<Expiries> {
        self.query(filesystem, query::Kind::ListExpiries(ListExpiries { after })).await
    }

    async fn expire(&self, filesystem: FilesystemId) -> Result<()> {
        let mut after = 0;
        loop {
            let Expiries { expiries, next } = self.expiries(filesystem, after).await?;
            let now = self.clock().unix_time().as_secs();
            for expiry in expiries.into_iter().filter(|expiry| expiry.expires <= now) {
                // It may have been given more time while those before it were deleted.
                let current = self.expiries(filesystem, expiry.directory - 1).await?;
                if current.expiries.first() != Some(&expiry) {
                    continue;
                }
                let fs = Filesystem::open_id(&self.cluster, filesystem, Manner::default()).await?;
                let deleted = delete(&fs, &expiry).await;
                fs.leave().await;
                if let Err(error) = &deleted {
                    let name = expiry.name.escape_ascii();
                    tracing::warn!(
                        "the folder \"{name}\" has expired, and is not all gone: {error}"
                    );
                }
                if deleted.is_err_and(|error| is_final(&error)) {
                    let upkeep = Upkeep { void_expiries: vec![expiry], ..Upkeep::default() };
                    self.record(filesystem, upkeep).await?;
                }
            }
            if next == 0 {
                return Ok(());
            }
            after = next;
        }
    }
}

/// Symbolic links are removed, never followed.
async fn delete(fs: &Filesystem, expiry: &Expiry) -> Result<()> {
    let caller =
        &Caller { uid: expiry.uid, gid: expiry.gid, groups: expiry.groups.clone(), request: 0 };
    let mut levels = vec![Level::new((expiry.name.clone(), InodeId(expiry.directory)))];
    let mut parents = vec![InodeId(expiry.parent)];
    while let (Some(level), Some(&parent)) = (levels.last_mut(), parents.last()) {
        // One that has been moved since it was found is no longer scratch.
        let page = match fs.lookup(caller, parent, &level.name).await {
            Ok(found) if found.id != level.id.0 => Err(Code::NotFound.into()),
            Ok(_) => match (level.beneath.pop(), level.after) {
                (Some(child), _) => {
                    parents.push(level.id);
                    levels.push(Level::new(child));
                    continue;
                }
                (None, Some(after)) => {
                    fs.list(caller, level.id, after, MAX_LISTING_ENTRIES).await.map(Some)
                }
                (None, None) => {
                    fs.remove_directory(caller, parent, &level.name).await.map(|()| None)
                }
            },
            Err(error) => Err(error),
        };
        let Ok(Some(page)) = page else {
            levels.pop();
            parents.pop();
            if levels.is_empty() { page.map(drop) } else { pass_over(page.map(drop)) }?;
            continue;
        };
        let mut unlinks = Vec::new();
        for listed in page.entries {
            let Some((entry, inode)) = listed.entry.zip(listed.map.and_then(|it| it.inode)) else {
                continue;
            };
            let directory = level.id;
            level.after = Some(entry.cursor);
            if inode.is_directory() {
                level.beneath.push((entry.name, InodeId(inode.id)));
            } else {
                unlinks.push(async move { fs.unlink(caller, directory, &entry.name).await });
            }
        }
        level.after = level.after.filter(|_| !page.complete);
        let results: Vec<_> =
            stream::iter(unlinks).buffer_unordered(PARALLEL_UNLINKS).collect().await;
        results.into_iter().try_for_each(pass_over)?;
    }
    Ok(())
}
