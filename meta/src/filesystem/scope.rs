//! Keeping the holder of a token inside that token's directory.

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{Code, Failure};
use sluicefs_raft::{Result, Rows};

use super::keys;
use super::snapshots::frozen;
use crate::access::rooting;
use crate::refusal::Checked;
use crate::table::Table;

/// `root` is zero for the whole filesystem. An inode that is not there is left for the caller to miss.
pub fn check(rows: &dyn Rows, root: u64, id: u64) -> Checked<()> {
    if root == 0
        || InodeId(id) != InodeId::SNAPSHOTS
            && frozen::read(rows, id, |rows, id| Ok(contains(rows, root, id)?))?
    {
        return Ok(());
    }
    Err(Failure::new(Code::AccessDenied, "that is outside the token's folder").into())
}

pub fn check_operation(rows: &dyn Rows, root: u64, kind: &mut Kind) -> Checked<()> {
    if root == 0 {
        return Ok(());
    }
    let (named, acts_on_them) = rooting::named_by(kind);
    named.into_iter().filter(|_| acts_on_them).try_for_each(|id| check(rows, root, *id))
}

/// Whether it has a name beneath `root`, or had its last one there.
pub fn contains(rows: &dyn Rows, root: u64, id: u64) -> Result<bool> {
    let Some(inode) = rows.read(&keys::inode(id))?.filter(|_| id != root) else { return Ok(true) };
    if leads_to(rows, root, inode.parent)? {
        return Ok(true);
    }
    if inode.links > 1 && !inode.is_directory() {
        for more in rows.list(&keys::more_names(id).all(), usize::MAX)? {
            if leads_to(rows, root, more.directory)? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// An open file must outlive the directories that it was in. Once they are freed nothing says where
/// they were, so it counts as inside.
fn leads_to(rows: &dyn Rows, root: u64, mut directory: u64) -> Result<bool> {
    while directory != root && directory > InodeId::ROOT.0 {
        match rows.read(&keys::inode(directory))? {
            Some(inode) => directory = inode.parent,
            None => return Ok(true),
        }
    }
    Ok(directory == root)
}
