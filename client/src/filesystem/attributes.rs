//! Reading and changing attributes, plain and extended.

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{
    Caller, Code, GetXattrs, Inode, SetAttributes, SetXattr, Xattr, Xattrs, query,
};
use sluicefs_proto::posix::acl;

use super::{Filesystem, only_inode};
use crate::error::Result;

impl Filesystem {
    /// An inode's attributes, which for a symbolic link include its target.
    pub async fn stat(&self, id: InodeId) -> Result<Inode> {
        // Held across the call, so that a commit and close meanwhile can't make the size go back.
        let _open = self.0.files.get(id);
        Ok(self.0.observe(self.0.get_inode(id).await?).await)
    }

    /// Changes the mode, owner, size or times, after this client's earlier writes to the file.
    pub async fn set_attributes(&self, caller: &Caller, changes: SetAttributes) -> Result<Inode> {
        if let Some(pending) = self.0.bulk.set_attributes(&self.0.acting(caller), &changes)? {
            return Ok(self.0.observe(pending).await);
        }
        if let Some(open) = self.0.files.get(InodeId(changes.inode)) {
            open.settle().await;
        }
        let inode = only_inode(self.0.submit(caller, Kind::SetAttributes(changes)).await?)?;
        if changes.size == Some(0) {
            self.0.losses.forget(InodeId(changes.inode));
        }
        Ok(self.0.observe(inode).await)
    }

    /// The value of an extended attribute, or an ACL.
    pub async fn get_xattr(&self, caller: &Caller, id: InodeId, name: &[u8]) -> Result<Vec<u8>> {
        let inode = self.0.get_inode(id).await?;
        let value = match acl::named(&inode, name) {
            Some(acl) => (!acl.is_empty()).then(|| acl.to_vec()),
            None => self.xattrs(caller, &inode, Some(name)).await?.pop().map(|xattr| xattr.value),
        };
        Ok(value.ok_or(Code::NoXattr)?)
    }

    /// The names of the extended attributes and ACLs that the caller may know of.
    pub async fn list_xattrs(&self, caller: &Caller, id: InodeId) -> Result<Vec<Vec<u8>>> {
        let inode = self.0.get_inode(id).await?;
        let is_set = |name: &&[u8]| acl::named(&inode, name).is_some_and(|acl| !acl.is_empty());
        let acls = [acl::ACCESS, acl::DEFAULT].into_iter().filter(is_set).map(<[u8]>::to_vec);
        let others = self.xattrs(caller, &inode, None).await?;
        Ok(acls.chain(others.into_iter().map(|xattr| xattr.name)).collect())
    }

    async fn xattrs(
        &self,
        caller: &Caller,
        inode: &Inode,
        name: Option<&[u8]>,
    ) -> Result<Vec<Xattr>> {
        if inode.xattrs == 0 {
            return Ok(Vec::new());
        }
        let get = GetXattrs { inode: inode.id, name: name.map(<[u8]>::to_vec) };
        Ok(self.0.query::<Xattrs>(caller, query::Kind::GetXattrs(get)).await?.xattrs)
    }

    /// Sets or removes an extended attribute, or an ACL.
    pub async fn set_xattr(&self, caller: &Caller, op: SetXattr) -> Result<()> {
        self.0.submit(caller, Kind::SetXattr(op)).await.map(drop)
    }
}
