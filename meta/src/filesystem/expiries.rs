//! When directories are due to be deleted. A keeper does that, as their owner would.

use sluicefs_proto::message::{Caller, Code, Expiries, Expiry, ListExpiries, SetExpiry};
use sluicefs_raft::{Result, Rows};

use super::edit::Edit;
use super::{access, keys, names};
use crate::refusal::{Checked, require};
use crate::table::Table;

const PAGE: usize = 1024;
/// More of a caller's groups than this are left out.
const MAX_GROUPS: usize = 256;

pub fn set(edit: &mut Edit, caller: &Caller, op: SetExpiry) -> Checked<()> {
    let parent = access::parent(edit.rows(), caller, op.parent, &op.name)?;
    let (_, directory) = names::find(edit.rows(), parent.id, &op.name)?.ok_or(Code::NotFound)?;
    require(directory.is_directory(), Code::NotDirectory)?;
    require(access::is_root(caller) || caller.uid == directory.uid, Code::NotPermitted)?;
    if op.expires == 0 {
        return Ok(forget(edit, directory.id)?);
    }
    let expiry = Expiry {
        directory: directory.id,
        parent: parent.id,
        name: op.name,
        expires: op.expires,
        uid: caller.uid,
        gid: caller.gid,
        groups: caller.groups.iter().copied().take(MAX_GROUPS).collect(),
    };
    Ok(edit.writer.put(&keys::expiries().number(directory.id), &expiry)?)
}

/// For a directory that is removed, or renamed: that is how scratch results are kept.
pub fn forget(edit: &mut Edit, directory: u64) -> Result<()> {
    edit.writer.delete(&keys::expiries().number(directory))
}

pub fn void(edit: &mut Edit, seen: &Expiry) -> Result<()> {
    let now = edit.rows().read(&keys::expiries().number(seen.directory))?;
    if now.as_ref() == Some(seen) { forget(edit, seen.directory) } else { Ok(()) }
}

pub fn list(rows: &dyn Rows, caller: &Caller, ask: ListExpiries) -> Result<Expiries> {
    let mut expiries = rows.list(&keys::expiries().from(ask.after.saturating_add(1)), PAGE)?;
    let next = expiries.get(PAGE - 1).map_or(0, |last| last.directory);
    expiries.retain(|expiry| access::is_root(caller) || expiry.uid == caller.uid);
    Ok(Expiries { expiries, next })
}
