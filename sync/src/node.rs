//! What a sync knows of a file, a link or a folder.

use std::collections::BTreeMap;
use std::convert::Infallible;

use sluicefs_proto::id::InodeId;
use sluicefs_proto::limits::SMALL_FILE_BYTES;
use sluicefs_proto::message::{Inode, mode};

pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    Folder,
    #[default]
    File,
    Link(Box<[u8]>),
    /// A pipe, a socket or a device.
    Special {
        type_bits: u32,
        device: u32,
    },
}

/// Tells the names of one inode from those of others, within a tree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub device: u64,
    pub inode: u64,
}

/// Names the state of a file's bytes in a filesystem, with its inode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Content {
    pub filesystem: u32,
    pub data_version: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub kind: Kind,
    pub identity: Identity,
    pub links: u32,
    /// Zero for all but files.
    pub size: u64,
    /// It may have holes.
    pub is_sparse: bool,
    pub content: Option<Content>,
    pub permissions: u32,
    pub uid: u32,
    pub gid: u32,
    pub atime_ns: i64,
    pub mtime_ns: i64,
    pub ctime_ns: i64,
    /// Only those that the sync keeps.
    pub xattrs: Xattrs,
}

impl Kind {
    /// From `st_mode`. `target` is asked only of a symbolic link.
    pub fn of<E>(
        mode: u32,
        device: u32,
        target: impl FnOnce() -> Result<Vec<u8>, E>,
    ) -> Result<Self, E> {
        Ok(match mode & mode::TYPE {
            mode::DIRECTORY => Self::Folder,
            mode::FILE => Self::File,
            mode::SYMLINK => Self::Link(target()?.into()),
            type_bits => Self::Special { type_bits, device },
        })
    }
}

impl Node {
    /// All that an inode's record says. Its snapshot stands for its device.
    pub fn of(inode: Inode, xattrs: Xattrs) -> Self {
        let id = InodeId(inode.id);
        Self {
            identity: Identity { device: id.tag().unwrap_or(0).into(), inode: id.live().0 },
            links: inode.links,
            size: if inode.is_file() { inode.size } else { 0 },
            is_sparse: inode.stored_bytes < inode.size,
            content: None,
            permissions: inode.mode & mode::PERMISSIONS,
            uid: inode.uid,
            gid: inode.gid,
            atime_ns: inode.atime_ns,
            mtime_ns: inode.mtime_ns,
            ctime_ns: inode.ctime_ns,
            xattrs,
            kind: Kind::of(inode.mode, inode.device, || Ok::<_, Infallible>(inode.target))
                .unwrap_or_else(|never| match never {}),
        }
    }

    /// The reverse, but for its snapshot and its stored bytes.
    pub fn to_inode(&self) -> Inode {
        let (type_bits, device, target) = match &self.kind {
            Kind::Folder => (mode::DIRECTORY, 0, Vec::new()),
            Kind::File => (mode::FILE, 0, Vec::new()),
            Kind::Link(target) => (mode::SYMLINK, 0, target.to_vec()),
            &Kind::Special { type_bits, device } => (type_bits, device, Vec::new()),
        };
        let Self { links, size, uid, gid, atime_ns, mtime_ns, ctime_ns, .. } = *self;
        let (id, mode) = (self.identity.inode, type_bits | self.permissions);
        let data_version = self.content.unwrap_or_default().data_version;
        Inode {
            id,
            mode,
            uid,
            gid,
            links,
            size,
            atime_ns,
            mtime_ns,
            ctime_ns,
            data_version,
            target,
            device,
            ..Inode::default()
        }
    }

    pub fn is_folder(&self) -> bool {
        self.kind == Kind::Folder
    }

    /// A filesystem packs such files together.
    pub fn is_small(&self) -> bool {
        self.size < SMALL_FILE_BYTES
    }

    /// Whether this copy has the original's time, as nearly as its file system keeps times.
    pub fn has_time_of(&self, original: &Self) -> bool {
        const UNITS_NS: [i64; 6] = [1, 100, 1000, 1_000_000, 10_000_000, 1_000_000_000];
        let cut = |unit| original.mtime_ns.saturating_sub(original.mtime_ns.rem_euclid(unit));
        UNITS_NS.map(cut).contains(&self.mtime_ns)
    }

    /// Whether, as far as one can tell without reading it, this copy holds what the original does.
    pub fn is_like(&self, original: &Self) -> bool {
        self.kind == original.kind
            && (self.kind != Kind::File
                || self.size == original.size
                    && self.has_time_of(original)
                    && !self.is_rewritten_since(original))
    }

    /// Whether the original is this very file in a snapshot, which has been written to since.
    fn is_rewritten_since(&self, original: &Self) -> bool {
        let is_other =
            |(now, then): (Content, Content)| now.filesystem == then.filesystem && now != then;
        self.identity.inode == original.identity.inode
            && self.content.zip(original.content).is_some_and(is_other)
    }
}
