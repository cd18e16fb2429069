//! What a sync knows of a file, a link or a folder.

use std::collections::BTreeMap;

use sluicefs_proto::limits::SMALL_FILE_BYTES;
use sluicefs_proto::message::mode;

pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Folder,
    File,
    Link(Box<[u8]>),
    /// A pipe, a socket or a device.
    Special {
        type_bits: u32,
        device: u32,
    },
}

/// Tells the names of one inode from those of others, within a tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub device: u64,
    pub inode: u64,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub kind: Kind,
    pub identity: Identity,
    pub links: u32,
    /// Zero for all but files.
    pub size: u64,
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
            && (self.kind != Kind::File || self.size == original.size && self.has_time_of(original))
    }
}
