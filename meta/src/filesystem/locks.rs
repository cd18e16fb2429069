//! flock and fcntl locks. They last until they are freed or their session ends.

use sluicefs_proto::limits::MAX_FILE_LOCKS;
use sluicefs_proto::message::{Code, Lock, Locks, Outcome, Pointer, SetLock};
use sluicefs_raft::{Result, Rows};

use super::edit::Edit;
use super::keys;
use super::snapshots::frozen;
use crate::refusal::{Checked, require};
use crate::table::Table;

fn of(rows: &dyn Rows, inode: u64) -> Result<Vec<Lock>> {
    Ok(rows.read(&keys::locks(inode))?.unwrap_or_default().locks)
}

pub fn rival(rows: &dyn Rows, inode: u64, wanted: &Lock) -> Result<Option<Lock>> {
    Ok(of(rows, inode)?.into_iter().find(|held| held.excludes(wanted)))
}

pub fn set(edit: &mut Edit, session: u64, op: SetLock) -> Checked<Outcome> {
    let mut wanted = Lock { session, ..op.lock.ok_or(Code::Invalid)? };
    require(wanted.first <= wanted.last, Code::Invalid)?;
    let held = of(edit.rows(), op.inode)?;
    let mut outcome = Outcome::default();
    if !op.unlock {
        if let Some(&rival) = held.iter().find(|held| held.excludes(&wanted)) {
            return Ok(Outcome { rival: Some(rival), ..outcome });
        }
        outcome.locked = Some(frozen::inode(edit.rows(), op.inode)?);
    }

    let (first, last, mut locks) = (wanted.first, wanted.last, Vec::with_capacity(held.len() + 2));
    for lock in held {
        let meets = lock.first <= last.saturating_add(1) && first <= lock.last.saturating_add(1);
        if !meets || !lock.has_owner_of(&wanted) {
            locks.push(lock);
        } else if !op.unlock && lock.exclusive == wanted.exclusive {
            (wanted.first, wanted.last) =
                (wanted.first.min(lock.first), wanted.last.max(lock.last));
        } else {
            locks.extend((lock.first < first).then(|| Lock { last: first - 1, ..lock }));
            locks.extend((lock.last > last).then(|| Lock { first: last + 1, ..lock }));
        }
    }
    locks.extend((!op.unlock).then_some(wanted));
    require(locks.len() <= MAX_FILE_LOCKS, Code::TooManyLocks)?;
    store(edit, session, op.inode, locks)?;
    Ok(outcome)
}

/// Gives each of a session's locks to the session that `heir_of` names for it and its file, or frees
/// it. Returns the files that they were on.
pub fn pass_on(
    edit: &mut Edit,
    session: u64,
    heir_of: impl Fn(u64, &Lock) -> Option<u64>,
) -> Result<Vec<u64>> {
    let files = edit.rows().list(&keys::session_locks(session).all(), usize::MAX)?;
    for &Pointer { id } in &files {
        let passed = |lock: Lock| {
            if lock.session == session {
                heir_of(id, &lock).map(|session| Lock { session, ..lock })
            } else {
                Some(lock)
            }
        };
        let held = of(edit.rows(), id)?;
        let heir =
            held.iter().filter(|lock| lock.session == session).find_map(|lock| heir_of(id, lock));
        let locks = held.into_iter().filter_map(passed).collect();
        edit.writer.delete(&keys::session_locks(session).number(id))?;
        store(edit, heir.unwrap_or(session), id, locks)?;
    }
    Ok(files.iter().map(|file| file.id).collect())
}

fn store(edit: &mut Edit, session: u64, inode: u64, locks: Vec<Lock>) -> Result<()> {
    let index = keys::session_locks(session).number(inode);
    if locks.iter().any(|lock| lock.session == session) {
        edit.writer.put(&index, &Pointer { id: inode })?;
    } else {
        edit.writer.delete(&index)?;
    }
    if locks.is_empty() {
        edit.writer.delete(&keys::locks(inode))
    } else {
        edit.writer.put(&keys::locks(inode), &Locks { locks })
    }
}
