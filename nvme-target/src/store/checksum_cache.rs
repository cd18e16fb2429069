//! Blocks of checksums that gets have read lately, so that the next get of a shard costs one read
//! of the device and not two.
//!
//! Nothing here is trusted or ever invalidated. Data is checked against these as against the stored
//! ones, and if they disagree the stored ones are read.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::device::BLOCK_BYTES;

/// A shard's key and digest, and which of its blocks.
pub(super) type BlockName = (u128, u32, usize);

/// Each block has one slot that it may be in, and takes that from whichever has it.
pub(crate) struct ChecksumCache {
    names: Vec<Option<BlockName>>,
    blocks: Vec<u8>,
}

impl ChecksumCache {
    pub fn new(bytes: usize) -> Self {
        let slots = (bytes / BLOCK_BYTES).max(1);
        Self { names: vec![None; slots], blocks: vec![0; slots * BLOCK_BYTES] }
    }

    fn slot(&self, name: BlockName) -> usize {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(name);
        usize::try_from(hash % self.names.len() as u64).expect("it is less than a length")
    }

    pub(super) fn get(&self, name: BlockName) -> Option<&[u8]> {
        let slot = self.slot(name);
        (self.names[slot] == Some(name)).then(|| &self.blocks[slot * BLOCK_BYTES..][..BLOCK_BYTES])
    }

    pub(super) fn insert(&mut self, name: BlockName, block: &[u8]) {
        let slot = self.slot(name);
        self.names[slot] = Some(name);
        self.blocks[slot * BLOCK_BYTES..][..BLOCK_BYTES].copy_from_slice(block);
    }
}
