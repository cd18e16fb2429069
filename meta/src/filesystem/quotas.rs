//! Limits on the bytes and files of a directory's tree, or of an owner.
//!
//! The root's limit on bytes is in the header, where sessions reserve parts of it. The others have no
//! reserves. Near one, no write lease is granted for making files, so each is checked as it is made.

use std::collections::BTreeSet;

use sluicefs_proto::id::InodeId;
use sluicefs_proto::limits::{MAX_PENDING_FILES, MAX_QUOTAS, SHARING_LEVEL};
use sluicefs_proto::message::{
    Account, Code, Failure, FilesystemHeader, Inode, Quota, SetQuota, Usage,
};
use sluicefs_proto::token::MAX_SHOWN_PATH_BYTES;
use sluicefs_raft::{Result, Rows};

use super::edit::Edit;
use super::{access, keys};
use crate::refusal::{Checked, require, require_sharing_level};
use crate::table::{Key, Table};

/// The most files that a session can pack after it has been told that a quota is near.
pub const MAX_LATE_FILES: usize = 2 * MAX_PENDING_FILES;
/// What a client reserves, unless it has little memory.
const USUAL_RESERVE_BYTES: u64 = 64 << 20;

fn key(directory: u64, uid: u32) -> Key<Quota> {
    keys::quotas().number(directory).number(uid.into())
}

pub fn set(edit: &mut Edit, op: SetQuota) -> Checked<()> {
    require_sharing_level(edit.header.feature_level)?;
    let SetQuota { directory, uid, bytes, files, path } = op;
    require(path.len() <= MAX_SHOWN_PATH_BYTES, Code::NameTooLong)?;
    if directory != 0 {
        require(uid == 0, Code::Invalid)?;
        access::directory(edit.rows(), directory)?;
    }
    let old = account(edit.rows(), &edit.header, directory, uid)?.quota.unwrap_or_default();
    let mut new =
        Quota { bytes: bytes.unwrap_or(old.bytes), files: files.unwrap_or(old.files), path, ..old };
    let is_root = directory == InodeId::ROOT.0;
    let total_bytes =
        if is_root { std::mem::take(&mut new.bytes) } else { edit.header.quota_bytes };
    let (was_stored, is_stored) =
        (edit.rows().read(&key(directory, uid))?.is_some(), new.bytes > 0 || new.files > 0);
    if is_stored && !was_stored && edit.header.quotas >= MAX_QUOTAS {
        let detail = format!("the filesystem has its limit of {MAX_QUOTAS} quotas; remove some");
        return Err(Failure::new(Code::TooManyLinks, detail).into());
    }

    edit.header.quota_bytes = total_bytes;
    edit.header.quotas = edit.header.quotas + u32::from(is_stored) - u32::from(was_stored);
    let key = key(directory, uid);
    Ok(if is_stored { edit.writer.put(&key, &new) } else { edit.writer.delete(&key) }?)
}

/// For a directory that is removed.
pub fn forget(edit: &mut Edit, directory: u64) -> Result<()> {
    if edit.header.quotas > 0 && edit.rows().read(&key(directory, 0))?.is_some() {
        edit.header.quotas -= 1;
        edit.writer.delete(&key(directory, 0))?;
    }
    Ok(())
}

/// Of a directory or, if that is zero, of `uid`.
pub fn account(
    rows: &dyn Rows,
    header: &FilesystemHeader,
    directory: u64,
    uid: u32,
) -> Result<Account> {
    let stored = if header.quotas > 0 { rows.read(&key(directory, uid))? } else { None };
    let mut quota = stored.unwrap_or(Quota { directory, uid, ..Quota::default() });
    if directory == InodeId::ROOT.0 {
        quota.bytes = header.quota_bytes;
    }
    with_usage(rows, quota)
}

fn with_usage(rows: &dyn Rows, quota: Quota) -> Result<Account> {
    let key = match quota.directory {
        0 => keys::owner_usage().number(quota.uid.into()),
        directory => keys::tree_usage(directory),
    };
    Ok(Account {
        quota: Some(quota),
        usage: Some(rows.read(&key)?.unwrap_or_default()),
        name: Vec::new(),
    })
}

/// The stored quotas of the owner, and of the directory and those above it.
pub fn applying(rows: &dyn Rows, uid: Option<u32>, directory: Option<u64>) -> Result<Vec<Account>> {
    let mut found = Vec::from_iter(uid.map(|uid| rows.read(&key(0, uid))).transpose()?.flatten());
    let mut next = directory;
    while let Some(directory) = next {
        found.extend(rows.read(&key(directory, 0))?);
        let above = || Ok(rows.read(&keys::inode(directory))?.map(|inode| inode.parent));
        next = if directory == InodeId::ROOT.0 { Result::Ok(None) } else { above() }?;
    }
    found.into_iter().map(|quota| with_usage(rows, quota)).collect()
}

/// The same in the middle of an entry, whose changes so far count.
fn current(edit: &mut Edit, uid: Option<u32>, directory: Option<u64>) -> Result<Vec<Account>> {
    if edit.header.quotas == 0 {
        return Ok(Vec::new());
    }
    edit.ledger.post(&mut edit.writer)?;
    applying(edit.rows(), uid, directory)
}

fn has_room(account: &Account, added: Usage) -> bool {
    let (quota, usage) = (account.limits(), account.usage.unwrap_or_default());
    let fits = |limit: u64, used: u64, added: u64| {
        limit == 0 || added == 0 || used.saturating_add(added) <= limit
    };
    fits(quota.bytes, usage.bytes, added.bytes) && fits(quota.files, usage.files, added.files)
}

fn check_all(accounts: &[Account], added: Usage) -> Checked<()> {
    let Some(full) = accounts.iter().find(|account| !has_room(account, added)) else {
        return Ok(());
    };
    let whose = match InodeId(full.limits().directory) {
        InodeId(0) => format!("user {}", full.limits().uid),
        InodeId::ROOT => "the filesystem".into(),
        _ => "a folder above it".into(),
    };
    let detail = format!("that would exceed the quota of {whose}; see `sluicefs usage`");
    Err(Failure::new(Code::QuotaExceeded, detail).into())
}

/// For bytes that files would gain, or for a new inode. An orphan counts in no tree, so it is held to
/// its owner's quota, and by itself to what the filesystem and the folders that it was in have left.
pub fn check(edit: &mut Edit, inodes: &[Inode], added: Usage) -> Checked<()> {
    if added.bytes > 0 {
        let holds_orphans = edit.header.feature_level >= SHARING_LEVEL;
        let orphans = || inodes.iter().filter(|inode| holds_orphans && inode.orphaned_at != 0);
        let bytes = added.bytes.saturating_add(orphans().map(|inode| inode.stored_bytes).sum());
        require(bytes <= edit.free_quota_bytes()?, Code::QuotaExceeded)?;
        for orphan in orphans() {
            check_all(&current(edit, None, Some(orphan.parent))?, Usage { bytes, files: 0 })?;
        }
    }
    if edit.header.quotas == 0 {
        return Ok(());
    }
    let places: BTreeSet<_> =
        inodes.iter().map(|it| (it.uid, (it.orphaned_at == 0).then_some(it.parent))).collect();
    places
        .into_iter()
        .try_for_each(|(uid, parent)| check_all(&current(edit, Some(uid), parent)?, added))
}

/// For an inode that would come to count toward `to`, with all beneath it.
pub fn check_move(edit: &mut Edit, moved: &Inode, to: u64) -> Checked<()> {
    if edit.header.quotas == 0 || moved.parent == to {
        return Ok(());
    }
    let (mut entered, left) =
        (current(edit, None, Some(to))?, current(edit, None, Some(moved.parent))?);
    entered.retain(|account| !left.contains(account));
    let beneath = edit.rows().read(&keys::tree_usage(moved.id))?.unwrap_or_default();
    check_all(
        &entered,
        Usage { bytes: beneath.bytes + moved.stored_bytes, files: beneath.files + 1 },
    )
}

/// Whether what all sessions may have pending, and one more, could exceed a quota of that user or there.
pub fn is_near(edit: &mut Edit, uid: u32, directory: u64, reserve_bytes: u64) -> Result<bool> {
    let bytes = edit.header.reserved_bytes.saturating_add(reserve_bytes.max(USUAL_RESERVE_BYTES));
    let files = bytes.div_ceil(USUAL_RESERVE_BYTES).saturating_mul(MAX_LATE_FILES as u64);
    let accounts = current(edit, Some(uid), Some(directory))?;
    Ok(!accounts.iter().all(|account| has_room(account, Usage { bytes, files })))
}
