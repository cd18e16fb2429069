//! The calls that a sync makes on an end. None follows a symbolic link, at any step of its path.

pub mod cluster;
pub mod local;
pub mod single;

use std::io::Result;
use std::ops::Range;

use sluicefs_client::MountIdentity;

use crate::node::{Identity, Kind, Node};

/// Until a copy is whole, only its owner may use it.
const NEW_FILE: u32 = 0o600;
const NEW_FOLDER: u32 = 0o700;

/// Says which extended attributes to read. `None`: ask for none.
pub type XattrChoice = Option<fn(&[u8]) -> bool>;

/// A folder's names, each with what it is, or why that is unknown.
pub type Entries = Vec<(Vec<u8>, Result<Node>)>;

/// Made in this order.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Change {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub permissions: Option<u32>,
    /// Of the last access, and of the last change.
    pub times_ns: Option<(i64, i64)>,
}

/// A folder, as any process of this host could reach it.
pub struct Landmark {
    identity: Identity,
    /// If it is in a filesystem, which has another device number on each mount.
    mount: Option<MountIdentity>,
}

/// What can be read.
pub trait Source: Sync {
    fn stat(&self, path: &[u8], xattrs: XattrChoice) -> Result<Node>;
    fn list(&self, folder: &[u8], xattrs: XattrChoice) -> Result<Entries>;
    fn read(&self, path: &[u8]) -> Result<Box<dyn SourceFile + '_>>;
}

/// What can be changed too, as a POSIX file system can.
pub trait Tree: Source {
    /// Its top, and then the folders above that, up to the root of its snapshot if it is in one.
    fn landmarks(&self) -> Vec<Landmark>;
    fn open(&self, path: &[u8], access: Access) -> Result<Box<dyn File + '_>>;
    /// Makes anything but a file.
    fn make(&self, path: &[u8], kind: &Kind) -> Result<()>;
    fn link(&self, existing: &[u8], path: &[u8]) -> Result<()>;
    fn rename(&self, from: &[u8], to: &[u8]) -> Result<()>;
    fn remove(&self, path: &[u8], is_folder: bool) -> Result<()>;
    fn change(&self, path: &[u8], change: Change) -> Result<()>;
    /// `None` removes it.
    fn set_xattr(&self, path: &[u8], name: &[u8], value: Option<&[u8]>) -> Result<()>;
    /// Returns once all that has been done is durable.
    fn flush(&self) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Write,
    /// The name must be free.
    Create,
}

/// Takes a file's bytes from its start, and fails if they are wrong.
pub type Checker<'a> = Box<dyn Fn(&[u8]) -> Result<()> + 'a>;

pub trait SourceFile {
    fn stat(&self, xattrs: XattrChoice) -> Result<Node>;
    /// The first run of stored bytes from `offset` on. The rest are holes.
    fn data_from(&self, offset: u64) -> Result<Option<Range<u64>>>;
    /// Fills all of `into`, or fails with `UnexpectedEof`.
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()>;
    /// For one that is checked as a whole: it must be given whatever is not read from it.
    fn checker(&self) -> Option<Checker<'_>> {
        None
    }
    /// The file, if it is in a filesystem.
    fn handle(&self) -> Option<&sluicefs_client::File> {
        None
    }
}

pub trait File: SourceFile {
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()>;
    fn set_size(&self, size: u64) -> Result<()>;
    fn sync(&self) -> Result<()>;
    fn close(self: Box<Self>) -> Result<()>;
}

impl dyn Tree + '_ {
    /// Whether its top is the other's, or beneath that.
    pub fn is_in(&self, other: &dyn Tree) -> bool {
        let is_same = |one: &Landmark, top: &Landmark| match (&one.mount, &top.mount) {
            (Some(mount), Some(other)) => {
                mount.has_filesystem_of(other) && one.identity.inode == top.identity.inode
            }
            _ => one.identity == top.identity,
        };
        other
            .landmarks()
            .first()
            .is_some_and(|top| self.landmarks().iter().any(|it| is_same(it, top)))
    }
}
