//! chmod, chown, truncate and utimes.

use sluicefs_proto::message::{Caller, Inode, SetAttributes};
use sluicefs_proto::posix::attributes;

use super::edit::Edit;
use super::{access, extents};
use crate::refusal::Checked;

pub fn set(edit: &mut Edit, caller: &Caller, op: &SetAttributes) -> Checked<Inode> {
    let mut inode = access::inode(edit.rows(), op.inode)?;
    attributes::check(caller, &inode, op)?;

    if let Some(size) = op.size {
        extents::punch(edit, &mut inode, size, u64::MAX)?;
        inode.size = size;
        extents::mark_written(edit, caller, &mut inode, edit.now_ns);
    }
    if let Some(uid) = op.uid {
        edit.ledger.change_owner(&inode, uid);
    }
    attributes::change(caller, &mut inode, op, edit.now_ns);
    edit.save(&mut inode)?;
    Ok(inode)
}
