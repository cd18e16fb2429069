//! The name of a copy that is not whole yet. It says all that a later run needs to go on with it.

use std::io::Result;

use crate::node::Node;
use crate::path::{hash, join, split};

/// The number is the version of what follows.
const PREFIX: &str = ".sluicefs-sync-1-";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Draft {
    /// A hash of the name that it is to have.
    pub name: u64,
    /// A hash of the original's state.
    version: u64,
    /// Random. A run renames a draft to take it over, so no run can publish what another is writing.
    writer: u64,
    /// All before this is durable.
    pub saved_bytes: u64,
}

impl Draft {
    pub fn new(path: &[u8], original: &Node) -> Result<Self> {
        let Node { identity, size, mtime_ns, ctime_ns, .. } = original;
        let state = [identity.inode, *size, mtime_ns.cast_unsigned(), ctime_ns.cast_unsigned()];
        let version = hash(state.map(u64::to_le_bytes).as_flattened());
        Ok(Self { name: hash(split(path).1), version, writer: getrandom::u64()?, saved_bytes: 0 })
    }

    pub fn parse(name: &[u8]) -> Option<Self> {
        let fields = str::from_utf8(name).ok()?.strip_prefix(PREFIX)?.split('-');
        let numbers: Option<Vec<u64>> = fields.map(|it| u64::from_str_radix(it, 16).ok()).collect();
        let [name_hash, version, writer, saved_bytes] = numbers?.try_into().ok()?;
        Some(Self { name: name_hash, version, writer, saved_bytes })
            .filter(|it| it.path_in(b"") == name)
    }

    pub fn path_in(self, folder: &[u8]) -> Vec<u8> {
        let Self { name, version, writer, saved_bytes } = self;
        join(folder, format!("{PREFIX}{name:x}-{version:x}-{writer:x}-{saved_bytes:x}").as_bytes())
    }

    pub fn has_original_of(self, other: Self) -> bool {
        (self.name, self.version) == (other.name, other.version)
    }
}
