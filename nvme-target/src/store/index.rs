//! The index in RAM: every shard of a device, in key order.

use std::collections::BTreeMap;
use std::sync::Arc;

use sluicefs_proto::id::Generation;

use super::extent::{Extent, Extents, pack, unpack};
use super::page::Change;
use super::shard::Shard;

#[derive(Default)]
pub(super) struct Index {
    entries: BTreeMap<u128, Entry>,
    /// The extents of the few shards that are stored in pieces.
    pieces: BTreeMap<u128, Arc<[Extent]>>,
    records: u64,
}

/// Sixteen bytes, as the key is.
#[derive(Clone, Copy)]
struct Entry {
    /// Whether it is in pieces, its data length and its first block.
    place: u64,
    digest: u32,
    generation: Generation,
}

impl Index {
    pub fn shards(&self) -> u64 {
        self.entries.len() as u64
    }

    /// How many journal records it takes to write out.
    pub fn records(&self) -> u64 {
        self.records
    }

    pub fn get(&self, key: u128) -> Option<Shard> {
        self.entries.get(&key).map(|entry| self.expand(key, *entry))
    }

    /// The shards whose key is `first` or above.
    pub fn from(&self, first: u128) -> impl Iterator<Item = (u128, Shard)> {
        self.entries.range(first..).map(|(&key, &entry)| (key, self.expand(key, entry)))
    }

    pub fn apply(&mut self, change: Change) {
        let (key, old) = match &change {
            Change::Delete(key) => (*key, self.entries.remove(key)),
            Change::Put(key, shard) | Change::Keep(key, shard) => {
                let in_pieces = matches!(shard.extents, Extents::Pieces(_));
                let place = pack(in_pieces.into(), shard.data_bytes, shard.extents.first_block());
                let entry = Entry { place, digest: shard.digest, generation: shard.generation };
                self.records += shard.records();
                (*key, self.entries.insert(*key, entry))
            }
        };
        if let Some(old) = old {
            self.records -= self.expand(key, old).records();
            self.pieces.remove(&key);
        }
        if let Change::Put(_, shard) | Change::Keep(_, shard) = change
            && let Extents::Pieces(pieces) = shard.extents
        {
            self.pieces.insert(key, pieces);
        }
    }

    fn expand(&self, key: u128, Entry { place, digest, generation }: Entry) -> Shard {
        let (in_pieces, data_bytes, start) = unpack(place);
        let extents = match in_pieces {
            0 => Extents::Whole(Extent { start, blocks: Shard::blocks_for(data_bytes) }),
            _ => Extents::Pieces(Arc::clone(&self.pieces[&key])),
        };
        Shard { data_bytes, digest, generation, extents }
    }
}
