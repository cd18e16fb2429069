//! Extended attributes. ACLs are kept in the inode, where every check of access finds them.

use sluicefs_proto::limits::{MAX_INODE_XATTR_BYTES, MAX_NAME_BYTES, MAX_XATTR_BYTES, MAX_XATTRS};
use sluicefs_proto::message::{Caller, Code, GetXattrs, Inode, SetXattr, Xattr, Xattrs, mode};
use sluicefs_proto::posix::acl;
use sluicefs_raft::Rows;

use super::edit::Edit;
use super::{access, keys};
use crate::refusal::{Checked, require};
use crate::table::Table;

const USER: &[u8] = b"user.";
const TRUSTED: &[u8] = b"trusted.";

fn check(caller: &Caller, inode: &Inode, name: &[u8], wanted: u32) -> Checked<()> {
    require((1..=MAX_NAME_BYTES).contains(&name.len()), Code::XattrNameRange)?;
    require(!name.contains(&0) && name != USER && name != TRUSTED, Code::Invalid)?;
    let out_of_reach = if wanted == mode::WRITE { Code::NotPermitted } else { Code::NoXattr };
    if name.starts_with(TRUSTED) {
        return require(access::is_root(caller), out_of_reach);
    }
    require(name.starts_with(USER), Code::Unsupported)?;
    require(inode.is_file() || inode.is_directory(), out_of_reach)?;
    let guarded = wanted == mode::WRITE && inode.is_directory() && inode.mode & mode::STICKY != 0;
    require(!guarded || access::owns(caller, inode), Code::NotPermitted)?;
    Ok(access::check(caller, inode, wanted)?)
}

pub fn set(edit: &mut Edit, caller: &Caller, op: SetXattr) -> Checked<Inode> {
    let mut inode = access::inode(edit.rows(), op.inode)?;
    if acl::named(&inode, &op.name).is_some() {
        acl::set(caller, &mut inode, &op.name, op.value.as_deref())?;
        edit.save(&mut inode)?;
        return Ok(inode);
    }
    check(caller, &inode, &op.name, mode::WRITE)?;
    require(op.value.as_ref().map_or(0, Vec::len) <= MAX_XATTR_BYTES, Code::XattrTooLarge)?;
    let key = keys::xattrs(inode.id).bytes(&op.name);
    let old = edit.rows().read(&key)?;
    require(old.is_none() || !op.must_be_new, Code::Exists)?;
    require(old.is_some() || !op.must_exist && op.value.is_some(), Code::NoXattr)?;
    let new = op.value.map(|value| Xattr { name: op.name, value });
    let bytes = |it: &Option<Xattr>| it.as_ref().map_or(0, |it| it.name.len() + it.value.len());
    let total_bytes = inode.xattr_bytes as usize - bytes(&old) + bytes(&new);
    inode.xattrs = inode.xattrs - u32::from(old.is_some()) + u32::from(new.is_some());
    require(inode.xattrs <= MAX_XATTRS && total_bytes <= MAX_INODE_XATTR_BYTES, Code::XattrsFull)?;

    inode.xattr_bytes = total_bytes.try_into().expect("it is within the limit");
    match new {
        Some(xattr) => edit.writer.put(&key, &xattr)?,
        None => edit.writer.delete(&key)?,
    }
    edit.save(&mut inode)?;
    Ok(inode)
}

/// Leaves out ACLs.
pub fn get(rows: &dyn Rows, caller: &Caller, request: &GetXattrs) -> Checked<Xattrs> {
    let inode = access::inode(rows, request.inode)?;
    if let Some(name) = &request.name {
        check(caller, &inode, name, mode::READ)?;
        let xattr = rows.read(&keys::xattrs(inode.id).bytes(name))?.ok_or(Code::NoXattr)?;
        return Ok(Xattrs { xattrs: vec![xattr] });
    }
    let mut xattrs = rows.list(&keys::xattrs(inode.id).all(), usize::MAX)?;
    xattrs.retain(|xattr| access::is_root(caller) || !xattr.name.starts_with(TRUSTED));
    xattrs.iter_mut().for_each(|xattr| xattr.value = Vec::new());
    Ok(Xattrs { xattrs })
}
