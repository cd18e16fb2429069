//! The store on the memory device.

mod damage;
mod power_cut;
mod semantics;

use std::collections::BTreeMap;

use sluicefs_proto::checksum::{crc32c, fill_trailer, trailer_bytes};
use sluicefs_proto::nvme::decode_entries;

use super::geometry::Geometry;
use super::*;
use crate::{Drive, Error, MemoryDevice};

const CLUSTER: u128 = 7;

/// Far more polls than any command needs, so that a stuck store fails a test and doesn't hang it.
const MAX_POLLS: usize = 10_000_000;

/// A store that carries out one command at a time.
struct Bench {
    device: MemoryDevice,
    store: InlineStore,
    recovery: Recovery,
}

/// So small that checkpoints span many commits and the ring wraps within a few dozen.
fn tiny_geometry() -> Geometry {
    Geometry::new(260, 64, 6, 14)
}

fn bytes_of(geometry: Geometry) -> usize {
    usize::try_from(geometry.blocks).unwrap() * BLOCK_BYTES
}

fn offset_of(block: u64) -> usize {
    usize::try_from(block).unwrap() * BLOCK_BYTES
}

fn data(seed: u64, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

fn put_of(key: u128, generation: u32, data: &[u8]) -> (ShardCommand, Vec<u8>) {
    let mut trailer = vec![0; trailer_bytes(data.len())];
    fill_trailer(data, &mut trailer);
    let (shard, generation) = (ShardId::from_key(key), Generation(generation));
    let data_bytes = u32::try_from(data.len()).unwrap();
    (ShardCommand::Put { shard, generation, data_bytes }, [data, &trailer].concat())
}

fn get_of(key: u128, offset: usize, length: usize) -> ShardCommand {
    let [offset, length] = [offset, length].map(|n| u32::try_from(n).unwrap());
    ShardCommand::Get { shard: ShardId::from_key(key), offset, length }
}

fn delete_of(key: u128, generation: u32) -> ShardCommand {
    ShardCommand::Delete { shard: ShardId::from_key(key), generation: Generation(generation) }
}

fn bytes_in(reply: Reply) -> Vec<u8> {
    let bytes = reply.buffer.unwrap()[reply.data].to_vec();
    assert!(reply.crc32c.is_none_or(|crc| crc == crc32c(&bytes)));
    bytes
}

impl Bench {
    fn new(geometry: Geometry, seed: u64) -> Self {
        Self::format(MemoryDevice::with_write_cache(bytes_of(geometry), seed), geometry, 1)
    }

    /// With the usual geometry.
    fn of_mib(mib: u64) -> Self {
        Self::new(Geometry::for_device(mib << 8), 1)
    }

    fn format(device: MemoryDevice, geometry: Geometry, id: u64) -> Self {
        let store = Store::format_with(&device, DeviceId(id), CLUSTER, geometry).unwrap();
        let drive = Drive::from_parts(store, device.clone(), Recovery::default());
        Self { device, store: InlineStore::new(drive).unwrap(), recovery: Recovery::default() }
    }

    fn open(device: &MemoryDevice) -> Result<Self, Error> {
        let drive = Drive::open_device(device.clone(), CLUSTER)?;
        let recovery = drive.recovery().clone();
        Ok(Self { device: device.clone(), store: InlineStore::new(drive)?, recovery })
    }

    fn after_power_cut(self) -> Self {
        self.device.power_cycle();
        Self::open(&self.device).unwrap()
    }

    /// Polls until the store is idle, and returns the answers by tag.
    fn drain(&mut self) -> BTreeMap<u64, Result<Reply, ShardError>> {
        let mut answers = BTreeMap::new();
        for _ in 0..MAX_POLLS {
            if self.store.is_idle() {
                return answers;
            }
            answers.extend(self.store.poll());
        }
        panic!("the store never became idle");
    }

    fn settle(&mut self) {
        self.store.settle();
        self.drain();
    }

    fn call(&mut self, command: ShardCommand, sent: &[u8]) -> Result<Reply, ShardError> {
        self.store.submit(0, command, sent);
        self.drain().remove(&0).expect("every command is answered")
    }

    fn put(&mut self, key: u128, generation: u32, data: &[u8]) -> Result<(), ShardError> {
        let (command, sent) = put_of(key, generation, data);
        self.call(command, &sent).map(drop)
    }

    fn get(&mut self, key: u128, offset: usize, length: usize) -> Result<Vec<u8>, ShardError> {
        self.call(get_of(key, offset, length), &[]).map(bytes_in)
    }

    fn delete(&mut self, key: u128, generation: u32) -> Result<(), ShardError> {
        self.call(delete_of(key, generation), &[]).map(drop)
    }

    /// Every shard's key, generation and length, page by page.
    fn list(&mut self) -> Vec<(u128, u32, usize)> {
        let mut all: Vec<(u128, u32, usize)> = Vec::new();
        loop {
            let from = ShardId::from_key(all.last().map_or(0, |last| last.0 + 1));
            let reply = self.call(ShardCommand::List { from }, &[]).unwrap();
            let count = reply.entries as usize;
            let page = decode_entries(&bytes_in(reply), count, from).unwrap();
            all.extend(page.iter().map(|e| (e.id.key(), e.generation.0, e.data_bytes as usize)));
            if count < MAX_LIST_ENTRIES {
                return all;
            }
        }
    }

    fn superblock(&self) -> superblock::Superblock {
        superblock::Superblock::decode(&self.device.contents(0..BLOCK_BYTES)).unwrap()
    }
}
