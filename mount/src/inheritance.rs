//! Making a new server's client stand where the last one's did, going by the ledger.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use fuser::FileHandle;
use futures::{StreamExt, stream};
use sluicefs_client::{Caller, Filesystem, Inheritance, InodeId, Lock, Result, Succeed};
use sluicefs_proto::message::{LockHolder, Succession};

use crate::attributes::open_options;
use crate::handles::Handles;
use crate::ledger::{FileRecord, LockRecord, Record, Slot, State};

const PARALLEL_OPENS: usize = 256;
/// So many fit in one request. With more, an upgrade loses them as a crash does.
const MAX_KEPT_LOCKS: usize = 32_768;

/// The kernel may use what the last server lent it until `loans_end`.
pub async fn inherit(
    filesystem: &Filesystem,
    handles: &mut Handles,
    (state, records): (State, &[(Slot, Record)]),
    loans_end: Instant,
) -> Result<Inheritance> {
    let (mut files, mut locks, mut held) = (Vec::new(), Vec::new(), Vec::new());
    let mut groups = HashMap::<u64, Vec<u32>>::new();
    for &(slot, record) in records {
        match record {
            Record::File(file) => {
                held.push(filesystem.hold(InodeId(file.inode))?);
                files.push((slot, file));
            }
            Record::Directory { handle, inode } => {
                handles.restore_directory(slot, handle, filesystem.hold(InodeId(inode))?)
            }
            Record::Lock(lock) => locks.push((slot, lock)),
            Record::Groups { handle, groups: some } => {
                groups.entry(handle).or_default().extend(some);
                handles.restore_groups(slot, handle);
            }
            Record::Loss(loss) => handles.restore_loss(slot, loss),
        }
    }
    let keeps_locks = state.was_handed_over && locks.len() <= MAX_KEPT_LOCKS;
    let inodes: HashMap<u64, u64> =
        files.iter().map(|(_, file)| (file.handle, file.inode)).collect();
    let holder = |&(_, LockRecord { handle, owner, whole_file, session }): &(Slot, LockRecord)| {
        Some(LockHolder { inode: *inodes.get(&handle)?, owner, whole_file, session })
    };
    let kept = locks.iter().filter(|_| keeps_locks).filter_map(holder).collect();

    filesystem
        .cluster()
        .environment()
        .clock
        .sleep(loans_end.saturating_duration_since(Instant::now()))
        .await;
    let inheritance =
        filesystem.succeed(Succeed { kept, may_have_lost_files: state.has_pending_files }).await?;
    handles.note_losses();
    // A loss fails the writers that a file has by then, so those that had saved all come after.
    let (unsaved, saved) = files.into_iter().partition(|(_, file)| file.is_unsaved);
    for files in [unsaved, saved] {
        reopen(filesystem, handles, files, &groups).await?;
    }
    restore_locks(filesystem.session(), handles, locks, &inheritance.succession, keeps_locks);
    Ok(inheritance)
}

async fn reopen(
    filesystem: &Filesystem,
    handles: &mut Handles,
    files: Vec<(Slot, FileRecord)>,
    groups: &HashMap<u64, Vec<u32>>,
) -> Result<()> {
    let reopen = async |(slot, record): (Slot, FileRecord)| {
        let groups = groups.get(&record.handle).cloned().unwrap_or_default();
        let caller = Caller { uid: record.uid, gid: record.gid, groups, request: 0 };
        let file = filesystem.reopen(&caller, InodeId(record.inode), open_options(record.flags));
        (slot, record, file.await)
    };
    let reopened: Vec<_> =
        stream::iter(files).map(reopen).buffer_unordered(PARALLEL_OPENS).collect().await;
    for (slot, record, file) in reopened {
        match file {
            Ok(file) => {
                if record.is_unsaved {
                    file.inherit_lost_writes();
                }
                handles.restore_file(slot, record, file);
            }
            Err(error) if error.errno() == libc::ESTALE => {
                handles.restore_lost(slot, record.handle)
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn restore_locks(
    own_session: u64,
    handles: &mut Handles,
    locks: Vec<(Slot, LockRecord)>,
    succession: &Succession,
    keeps_locks: bool,
) {
    let locked: HashSet<u64> = succession.locked.iter().copied().collect();
    for (slot, record) in locks {
        let kept = handles.file(FileHandle(record.handle)).ok().and_then(|file| {
            let has_expired = !succession.sessions.contains(&record.session);
            let was_freed = !keeps_locks && locked.contains(&file.id().0);
            let are_lost = record.session != 0 && (has_expired || was_freed);
            // One that is lost keeps its old session, and so stays lost.
            let session =
                if are_lost || record.session == 0 { record.session } else { own_session };
            (are_lost || keeps_locks).then(|| {
                file.inherit_locks(
                    Lock { owner: record.owner, whole_file: record.whole_file, ..Lock::default() },
                    are_lost,
                );
                LockRecord { session, ..record }
            })
        });
        handles.restore_lock(slot, kept);
    }
}
