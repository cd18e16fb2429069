//! Which of an original's attributes its copy gets, and giving it those.

use std::io::{Error, ErrorKind, Result};

use sluicefs_client::Caller;
use sluicefs_proto::message::mode;
use sluicefs_proto::posix::{access, acl};

use crate::Options;
use crate::node::{Kind, Node};
use crate::tree::{Change, Tree, XattrChoice};

const OWNER_WRITES: u32 = 0o200;

pub struct Keeping {
    pub caller: Caller,
    /// For a bucket's objects: copies get a mode and a time when they are made, and are left alone later.
    pub is_plain: bool,
    keeps_owners: bool,
    pub xattrs: XattrChoice,
}

/// The others belong to one host's security policy, or to one kind of file system.
fn is_portable(name: &[u8]) -> bool {
    name.starts_with(b"user.")
        || name.starts_with(b"trusted.")
        || [acl::ACCESS, acl::DEFAULT].contains(&name)
}

/// Says which flag gets past a refusal.
fn with_way_out(error: Error, what: &str, flag: &str) -> Error {
    match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::Unsupported | ErrorKind::InvalidInput => {
            Error::new(
                error.kind(),
                format!("its {what} can't be set ({error}); {flag} does without"),
            )
        }
        _ => error,
    }
}

impl Keeping {
    pub fn new(options: &Options) -> Self {
        let (keeps_owners, xattrs) =
            (options.keeps_owners, options.keeps_xattrs.then_some(is_portable as _));
        Self { is_plain: false, keeps_owners, xattrs, ..Self::plain() }
    }

    pub fn plain() -> Self {
        Self {
            caller: sluicefs_client::this_process(),
            is_plain: true,
            keeps_owners: false,
            xattrs: None,
        }
    }

    pub fn is_root(&self) -> bool {
        access::is_root(&self.caller)
    }

    /// The user, group and permissions that the copy should have.
    fn ownership(&self, copy: &Node, original: &Node) -> (u32, u32, u32) {
        let may_give = self.keeps_owners && self.is_root();
        let may_join =
            may_give || self.keeps_owners && access::in_group(&self.caller, original.gid);
        let uid = if may_give { original.uid } else { copy.uid };
        let gid = if may_join { original.gid } else { copy.gid };
        // A program must not come to run as somebody else.
        let unless = |is_kept: bool, bit| if is_kept { 0 } else { bit };
        let dropped = unless(uid == original.uid, mode::SETUID) | unless(may_join, mode::SETGID);
        let is_link = matches!(copy.kind, Kind::Link(_));
        (uid, gid, if is_link { copy.permissions } else { original.permissions & !dropped })
    }

    pub fn differ(&self, copy: &Node, original: &Node) -> bool {
        !self.is_plain
            && (self.ownership(copy, original) != (copy.uid, copy.gid, copy.permissions)
                || !copy.has_time_of(original)
                || copy.xattrs != original.xattrs)
    }

    /// The time comes last, so a copy that has it is whole.
    pub fn apply(&self, tree: &dyn Tree, path: &[u8], copy: &Node, original: &Node) -> Result<()> {
        let (uid, gid, permissions) = self.ownership(copy, original);
        let (uid, gid) = ((uid != copy.uid).then_some(uid), (gid != copy.gid).then_some(gid));
        // An ACL's rights go to the owners of the moment, so they change first.
        let owners = Change { uid, gid, ..Change::default() };
        if owners != Change::default() {
            tree.change(path, owners)
                .map_err(|error| with_way_out(error, "owner", "--no-owners"))?;
        }
        if copy.xattrs != original.xattrs {
            if !self.is_root() && copy.permissions & OWNER_WRITES == 0 {
                let permissions = Some(copy.permissions | OWNER_WRITES);
                tree.change(path, Change { permissions, ..Change::default() })?;
            }
            set_xattrs(tree, path, copy, original)
                .map_err(|error| with_way_out(error, "extended attributes", "--no-xattrs"))?;
        }
        let permissions = (!matches!(copy.kind, Kind::Link(_))).then_some(permissions);
        let times_ns = Some((original.atime_ns, original.mtime_ns));
        tree.change(path, Change { permissions, times_ns, ..Change::default() })
    }
}

/// ACLs come last, since one can take away the owner's right to set the others.
fn set_xattrs(tree: &dyn Tree, path: &[u8], copy: &Node, original: &Node) -> Result<()> {
    for name in copy.xattrs.keys().rev().filter(|&name| !original.xattrs.contains_key(name)) {
        tree.set_xattr(path, name, None)?;
    }
    let mut changed =
        original.xattrs.iter().rev().filter(|&(name, value)| copy.xattrs.get(name) != Some(value));
    changed.try_for_each(|(name, value)| tree.set_xattr(path, name, Some(value)))
}
