//! Answers to who uses the space. They read the sums that are kept, and walk nothing.

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::{Account, Accounts, Caller, FilesystemHeader, GetUsage, Quota, mode};
use sluicefs_raft::{Error, Result, Rows};

use super::{access, keys, quotas};
use crate::refusal::Checked;
use crate::table::Table;

const PAGE: usize = 1024;

pub fn of_directory(
    rows: &dyn Rows,
    header: &FilesystemHeader,
    caller: &Caller,
    ask: GetUsage,
) -> Checked<Accounts> {
    let directory = access::directory(rows, ask.directory)?;
    access::check(caller, &directory, mode::READ | mode::EXECUTE)?;
    let mut page =
        Accounts { accounts: vec![quotas::account(rows, header, directory.id, 0)?], next: 0 };
    // Each subdirectory adds a link, so a folder of a million files needs no look at them.
    if directory.links > 2 {
        let entries =
            rows.list(&keys::listing(directory.id).from(ask.after.saturating_add(1)), PAGE)?;
        page.next = entries.get(PAGE - 1).map_or(0, |last| last.cursor);
        for entry in entries {
            if rows.read_linked(&keys::inode(entry.inode))?.is_directory() {
                page.accounts.push(Account {
                    name: entry.name,
                    ..quotas::account(rows, header, entry.inode, 0)?
                });
            }
        }
    }
    Ok(without_paths(page))
}

pub fn of_owners(rows: &dyn Rows, header: &FilesystemHeader, from: u64) -> Result<Accounts> {
    let before = from.checked_sub(1).map(u64::to_be_bytes);
    let mut page = Accounts::default();
    for tail in rows.list_tails(keys::owner_usage(), before.as_ref().map_or(&[], |it| it), PAGE)? {
        let uid = tail.try_into().ok().and_then(|it| u32::try_from(u64::from_be_bytes(it)).ok());
        let uid = uid.ok_or_else(|| Error::Corrupt("an owner's key has no uid".into()))?;
        page.accounts.push(quotas::account(rows, header, 0, uid)?);
        page.next = if page.accounts.len() == PAGE { u64::from(uid) + 1 } else { 0 };
    }
    Ok(page)
}

/// The filesystem's own comes first, whether or not it has a limit.
pub fn with_quotas(rows: &dyn Rows, header: &FilesystemHeader) -> Result<Accounts> {
    let others = rows.list(&keys::quotas().all(), usize::MAX)?.into_iter();
    let others = others
        .map(|Quota { directory, uid, .. }| (directory, uid))
        .filter(|it| it.0 != InodeId::ROOT.0);
    let all = [(InodeId::ROOT.0, 0)].into_iter().chain(others);
    let accounts = all.map(|(directory, uid)| quotas::account(rows, header, directory, uid));
    Ok(Accounts { accounts: accounts.collect::<Result<_>>()?, next: 0 })
}

pub fn applying(rows: &dyn Rows, caller: &Caller, id: u64) -> Checked<Accounts> {
    let inode = access::inode(rows, id)?;
    let directory = if inode.is_directory() { inode.id } else { inode.parent };
    Ok(without_paths(Accounts {
        accounts: quotas::applying(rows, Some(caller.uid), Some(directory))?,
        next: 0,
    }))
}

/// A path could name what is above a token's directory.
fn without_paths(mut page: Accounts) -> Accounts {
    page.accounts
        .iter_mut()
        .flat_map(|account| &mut account.quota)
        .for_each(|quota| quota.path.clear());
    page
}
