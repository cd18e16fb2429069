//! What must hold of any bytes that come from a socket or a device. `run` fuzzes these.
//!
//! Checksums are put right after each change, or hardly any input would get past them.

use std::sync::LazyLock;

use sluicefs_proto::checksum::{crc32c, fill_trailer, trailer_bytes};
use sluicefs_proto::id::{DeviceId, Generation};
use sluicefs_proto::nvme::tcp::{Digests, Framing, MAX_HEAD_BYTES, Pdu, Sender};
use sluicefs_proto::nvme::{AdminCommand, ShardCommand, Sqe};
use sluicefs_proto::shard::{ShardError, ShardId};
use sluicefs_target::{Drive, InlineStore, MIN_DEVICE_BYTES, MemoryDevice, Reply};

/// It panics if the input shows a fault.
pub type Target = fn(&[u8]);

/// Each by its name.
pub const TARGETS: [(&str, Target); 3] =
    [("pdu", pdu), ("superblock", superblock), ("journal", journal)];

const BLOCK_BYTES: usize = 4096;
const SUPERBLOCKS: [usize; 2] = [0, 31];
/// Where a superblock has its checksum, and the length of the journal.
const SUPERBLOCK_CHECKSUM: usize = 16;
const JOURNAL_PAGES: usize = 56;
const JOURNAL_BLOCK: usize = 32;
const SHARD_LENGTHS: [usize; 5] = [1, 4096, 5000, 20_000, 300];

/// A head that is accepted says the same when it is written again.
fn pdu(input: &[u8]) {
    let Some((&settings, bytes)) = input.split_first() else { return };
    let digests = Digests { header: settings & 1 != 0, data: settings & 2 != 0 };
    let framing = Framing { digests, peer_alignment: settings >> 3 };
    let sender = if settings & 4 == 0 { Sender::Host } else { Sender::Controller };
    let mut bytes = bytes.to_vec();
    if let Some(end) = bytes
        .get(2)
        .map(|&length| usize::from(length))
        .filter(|end| digests.header && end + 4 <= bytes.len())
    {
        let digest = crc32c(&bytes[..end]);
        bytes[end..][..4].copy_from_slice(&digest.to_le_bytes());
    }
    let head = match framing.parse(&bytes, sender) {
        Ok(Some(head)) => head,
        Ok(None) => return assert!(bytes.len() < MAX_HEAD_BYTES),
        Err(_) => return,
    };
    assert!(head.head_bytes <= bytes.len().min(MAX_HEAD_BYTES));
    if let Pdu::CapsuleCmd(command) = &head.pdu {
        _ = AdminCommand::decode(command);
        if let Ok(shard) = ShardCommand::decode(command) {
            // The descriptor is the transport's to fill in.
            let again = Sqe { sgl: command.sgl, ..shard.encode(1) };
            assert_eq!(ShardCommand::decode(&again), Ok(shard));
        }
    }
    // Nobody sends more, and padding could take it past what a header can say.
    if let Some(data_bytes) = u32::try_from(head.data_bytes).ok().filter(|&bytes| bytes < 1 << 30) {
        let mut again = Vec::new();
        framing.write_head(&head.pdu, data_bytes, &mut again);
        let reread = framing.parse(&again, sender).unwrap().unwrap();
        assert_eq!((reread.pdu, reread.data_bytes), (head.pdu, head.data_bytes));
    }
}

fn superblock(input: &[u8]) {
    let device = used_device();
    for block in SUPERBLOCKS {
        change_block(&device, block, SUPERBLOCK_CHECKSUM, |bytes| {
            bytes[SUPERBLOCK_CHECKSUM + 4..]
                .iter_mut()
                .zip(input)
                .for_each(|(byte, mask)| *byte ^= mask);
        });
    }
    use_device(device);
}

/// Each three bytes name a page and its copies, a byte in that, and the bits to flip.
fn journal(input: &[u8]) {
    let device = used_device();
    let ring_pages =
        usize::from_le_bytes(device.contents(JOURNAL_PAGES..JOURNAL_PAGES + 8).try_into().unwrap());
    for &[page, offset, mask] in input.as_chunks().0.iter().take(24) {
        for copy in (0..2).filter(|copy| page >> (6 + copy) & 1 == 0) {
            let block = JOURNAL_BLOCK + copy * ring_pages + usize::from(page % 8);
            change_block(&device, block, 0, |bytes| bytes[usize::from(offset)] ^= mask);
        }
    }
    use_device(device);
}

fn change_block(
    device: &MemoryDevice,
    block: usize,
    checksum_at: usize,
    change: impl FnOnce(&mut [u8]),
) {
    let mut bytes = device.contents(block * BLOCK_BYTES..(block + 1) * BLOCK_BYTES);
    change(&mut bytes);
    let checksum = crc32c(&bytes[checksum_at + 4..]);
    bytes[checksum_at..][..4].copy_from_slice(&checksum.to_le_bytes());
    device.overwrite(block * BLOCK_BYTES, &bytes);
}

/// A store with a few shards, of which one has been deleted.
fn used_device() -> MemoryDevice {
    static BLOCKS: LazyLock<Vec<(usize, Vec<u8>)>> = LazyLock::new(|| {
        let device = MemoryDevice::new(size_bytes());
        let mut store =
            InlineStore::new(Drive::format_device(device.clone(), DeviceId(1), 0).unwrap())
                .unwrap();
        SHARD_LENGTHS.into_iter().for_each(|length| put(&mut store, length).unwrap());
        call(
            &mut store,
            ShardCommand::Delete { shard: shard_of(4096), generation: Generation(0) },
            &[],
        )
        .unwrap();
        let blocks = (0..size_bytes())
            .step_by(BLOCK_BYTES)
            .map(|at| (at, device.contents(at..at + BLOCK_BYTES)));
        blocks.filter(|(_, bytes)| bytes.iter().any(|&byte| byte != 0)).collect()
    });
    let device = MemoryDevice::new(size_bytes());
    BLOCKS.iter().for_each(|(offset, bytes)| device.overwrite(*offset, bytes));
    device
}

fn size_bytes() -> usize {
    MIN_DEVICE_BYTES.try_into().unwrap()
}

/// It is refused, or else it answers every command, and what it then takes outlives a restart.
fn use_device(device: MemoryDevice) {
    let open = || Drive::open_device(device.clone(), 0).and_then(InlineStore::new);
    let Ok(mut store) = open() else { return };
    for length in SHARD_LENGTHS {
        _ = get(&mut store, length);
    }
    _ = call(&mut store, ShardCommand::List { from: ShardId::default() }, &[]);
    _ = call(
        &mut store,
        ShardCommand::Delete { shard: shard_of(5000), generation: Generation(u32::MAX) },
        &[],
    );
    if put(&mut store, 7777).is_ok() {
        drop(store);
        assert!(get(&mut open().unwrap(), 7777).unwrap() == data_of(7777));
    }
}

fn shard_of(length: usize) -> ShardId {
    ShardId::from_key(length as u128)
}

fn data_of(length: usize) -> Vec<u8> {
    (length..2 * length).map(|at| at.to_le_bytes()[0] | 1).collect()
}

fn put(store: &mut InlineStore, length: usize) -> Result<(), ShardError> {
    let (data, mut trailer) = (data_of(length), vec![0; trailer_bytes(length)]);
    fill_trailer(&data, &mut trailer);
    let put = ShardCommand::Put {
        shard: shard_of(length),
        generation: Generation(0),
        data_bytes: length.try_into().unwrap(),
    };
    call(store, put, &[data, trailer].concat()).map(drop)
}

fn get(store: &mut InlineStore, length: usize) -> Result<Vec<u8>, ShardError> {
    let reply = call(
        store,
        ShardCommand::Get {
            shard: shard_of(length),
            offset: 0,
            length: length.try_into().unwrap(),
        },
        &[],
    )?;
    Ok(reply.buffer.unwrap()[reply.data].to_vec())
}

fn call(store: &mut InlineStore, command: ShardCommand, sent: &[u8]) -> Result<Reply, ShardError> {
    store.submit(0, command, sent);
    (0..1_000_000).find_map(|_| store.poll()).expect("the store never answers").1
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    #[test]
    fn the_device_that_is_fuzzed_opens_and_has_its_shards() {
        let mut store = InlineStore::new(Drive::open_device(used_device(), 0).unwrap()).unwrap();
        assert_eq!(
            [5000, 4096].map(|length| get(&mut store, length)),
            [Ok(data_of(5000)), Err(ShardError::NotFound)]
        );
    }

    #[test]
    fn what_the_fuzzer_has_found_and_some_random_inputs_do_no_harm() {
        let mut random = fastrand::Rng::with_seed(1);
        for (name, target) in TARGETS {
            let found =
                fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("found").join(name));
            found
                .into_iter()
                .flatten()
                .for_each(|entry| target(&fs::read(entry.unwrap().path()).unwrap()));
            for _ in 0..100 {
                target(&Vec::from_iter(
                    (0..random.usize(..90))
                        .map(|_| if random.u8(..20) == 0 { random.u8(..) } else { 0 }),
                ));
            }
        }
    }
}
