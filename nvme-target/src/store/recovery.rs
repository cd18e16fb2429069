//! Formatting a device, and opening it after a stop or a crash. Both wait for the device.

use std::io;

use sluicefs_proto::id::DeviceId;
use sluicefs_proto::shard::ShardId;

use super::allocator::Allocator;
use super::geometry::{Geometry, SUPERBLOCK_BLOCKS};
use super::journal::Journal;
use super::page::{Change, Checkpoint};
use super::replay::{Replay, transfer};
use super::shard::stored_bytes;
use super::superblock::{Superblock, Unusable};
use super::{Store, own_buffer};
use crate::Error;
use crate::device::{self, BLOCK_BYTES, Device, Io, IoKind, Queue, Span};

/// Other formats mark both ends of a device. Erasing this much of each removes their marks.
const ERASED_BLOCKS: usize = 256;

/// What opening a store found wrong. All of it is logged too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recovery {
    /// Shards of the last commit whose data does not verify, and which were dropped. A power cut
    /// before the commit's flush does this, and then they were never acknowledged.
    pub dropped: Vec<ShardId>,
    /// Superblocks and journal pages that had rotted, and were rewritten from their other copy.
    pub mended_blocks: usize,
    /// Both copies of part of the journal are lost, so shards may be missing. The store has failed.
    pub journal_damaged: bool,
}

fn one_block(device_block: u64) -> Span {
    Span { device_block, buffer_block: 0, blocks: 1 }
}

fn flush(queue: &mut dyn Queue) -> io::Result<()> {
    device::run(queue, Io::flush(0)).1
}

/// The newest superblock, the copy that is no better than the other, and whether that is damaged.
fn read_superblock(name: &str, queue: &mut dyn Queue) -> Result<(Superblock, usize, bool), Error> {
    let [(first, first_read), (second, second_read)] = SUPERBLOCK_BLOCKS
        .map(|block| transfer(queue, IoKind::Read, own_buffer(BLOCK_BYTES), one_block(block)));
    let decode = |block: &[u8], read: &io::Result<()>| match read {
        Ok(()) => Superblock::decode(block),
        Err(_) => Err(Unusable::Invalid),
    };
    let age = |superblock: &Superblock| (superblock.run, superblock.replay_from);
    match (decode(&first, &first_read), decode(&second, &second_read)) {
        (Err(Unusable::Version(version)), _) => {
            Err(Error::Version { device: name.into(), version })
        }
        (Ok(first), Ok(second)) if first.device == second.device && age(&second) > age(&first) => {
            Ok((second, 0, false))
        }
        (Ok(first), second) => Ok((first, 1, second.is_err())),
        (_, Ok(second)) if first_read.is_err() || second.resembles(&first) => Ok((second, 0, true)),
        _ => match first_read {
            Ok(()) => Err(Error::NoSuperblock { device: name.into() }),
            Err(error) => Err(Error::io(name, "read")(error)),
        },
    }
}

impl Store {
    /// Makes an empty store, whatever the device held. With `erase`, its ends are zeroed first.
    pub fn format(
        device: &dyn Device,
        id: DeviceId,
        cluster: u128,
        erase: bool,
    ) -> Result<Self, Error> {
        if erase {
            erase_ends(device).map_err(Error::io(device.name(), "erase"))?;
        }
        Self::format_with(device, id, cluster, Geometry::for_device(device.blocks()))
    }

    pub(super) fn format_with(
        device: &dyn Device,
        id: DeviceId,
        cluster: u128,
        geometry: Geometry,
    ) -> Result<Self, Error> {
        assert!(geometry.is_sound(), "the device is too small");
        let failed = Error::io(device.name(), "format");
        // A journal that can't be written fails the device, and then nothing can be deleted.
        device.allocate(geometry.data().start).map_err(&failed)?;
        let superblock =
            Superblock { device: id, cluster, geometry, run: 1, replay_from: 0, durable_until: 0 };
        let journal =
            Journal::start(device.queue().map_err(&failed)?, superblock, 0, Checkpoint::None);
        let allocator = Allocator::new(geometry.data(), Vec::new()).expect("nothing is used");
        let mut store = Self::new(device.name(), Default::default(), allocator, journal);
        store.journal.finish(&store.index).map_err(&failed)?;
        Ok(store)
    }

    /// Recovers the store of `cluster`. It writes nothing to a device that it refuses.
    pub fn open(device: &dyn Device, cluster: u128) -> Result<(Self, Recovery), Error> {
        let name = device.name();
        let failed = Error::io(name, "recover");
        let mut queue = device.queue().map_err(&failed)?;
        let (superblock, worse_copy, copy_damaged) = read_superblock(name, &mut *queue)?;
        if superblock.cluster != cluster {
            return Err(Error::OtherCluster { device: name.into(), cluster: superblock.cluster });
        }
        if device.blocks() < superblock.geometry.blocks {
            return Err(Error::Shrunk {
                device: name.into(),
                size_bytes: device.blocks() * BLOCK_BYTES as u64,
                formatted_bytes: superblock.geometry.blocks * BLOCK_BYTES as u64,
            });
        }

        let mut replay = Replay::run(&mut *queue, &superblock);
        let torn = drop_torn_puts(&mut *queue, &mut replay);
        let mut recovery = Recovery {
            dropped: torn.iter().copied().map(ShardId::from_key).collect(),
            ..Recovery::default()
        };
        let shards = replay.index.from(0);
        let mut used = Vec::with_capacity(usize::try_from(replay.index.shards()).unwrap_or(0));
        shards.for_each(|(_, shard)| used.extend_from_slice(shard.extents.as_slice()));
        let allocator = Allocator::new(superblock.geometry.data(), used);
        let Some(allocator) = allocator.filter(|_| !replay.damaged) else {
            // A lost delete leaves two shards on the same blocks. Their checksums tell them apart,
            // so gets are safe, but no block is known to be free.
            let journal = Journal::start(queue, superblock, worse_copy, Checkpoint::None);
            let mut store = Self::new(name, replay.index, Allocator::full(), journal);
            (store.failed, recovery.journal_damaged) = (true, true);
            recovery.log(name);
            return Ok((store, recovery));
        };

        // What was just read may lie only in the drive's cache, if a process died and not the
        // machine. It must be durable, in both copies, before the superblock says so.
        mend_pages(&mut *queue, &superblock.geometry, &replay.lone_pages).map_err(&failed)?;
        flush(&mut *queue).map_err(&failed)?;
        recovery.mended_blocks =
            replay.lone_pages.len() - replay.lone_in_last_commit + usize::from(copy_damaged);

        let (replay_from, checkpoint) = match replay.checkpoint {
            Checkpoint::Complete { from } => (from, Checkpoint::None),
            other => (superblock.replay_from, other),
        };
        let superblock = Superblock {
            run: superblock.run + 1,
            replay_from,
            durable_until: replay.end,
            ..superblock
        };
        let mut journal = Journal::start(queue, superblock, worse_copy, checkpoint);
        // Until this commit is durable, the next recovery checks the same puts again. So their
        // blocks are not given away before that.
        torn.into_iter().for_each(|key| journal.append(&Change::Delete(key)));
        if !replay.unproven.is_empty() {
            journal.want_commit();
        }
        journal.finish(&replay.index).map_err(&failed)?;
        recovery.log(name);
        Ok((Self::new(name, replay.index, allocator, journal), recovery))
    }
}

/// Removes from the index, and returns, the last commit's puts whose data did not arrive.
fn drop_torn_puts(queue: &mut dyn Queue, replay: &mut Replay) -> Vec<u128> {
    let mut torn = Vec::new();
    for &key in &replay.unproven {
        let Some(shard) = replay.index.get(key) else { continue };
        let buffer = own_buffer(stored_bytes(shard.data_bytes as usize));
        let (io, read) = device::run(queue, Io::transfer(0, IoKind::Read, buffer, shard.spans()));
        // An unreadable shard may have been acknowledged. It stays, and every get verifies it.
        if read.is_ok()
            && !shard.plan_all().verify(key, &shard, io.buffer.as_deref().unwrap_or_default())
        {
            replay.index.apply(Change::Delete(key));
            torn.push(key);
        }
    }
    torn
}

fn mend_pages(
    queue: &mut dyn Queue,
    geometry: &Geometry,
    pages: &[(u64, usize)],
) -> io::Result<()> {
    for &(sequence, lacking) in pages {
        let [from, to] = [1 - lacking, lacking].map(|copy| geometry.journal_block(copy, sequence));
        let (page, read) = transfer(queue, IoKind::Read, own_buffer(BLOCK_BYTES), one_block(from));
        read?;
        transfer(queue, IoKind::Write, page, one_block(to)).1?;
    }
    Ok(())
}

fn erase_ends(device: &dyn Device) -> io::Result<()> {
    let mut queue = device.queue()?;
    for device_block in [0, device.blocks() - ERASED_BLOCKS as u64] {
        let mut zeros = own_buffer(ERASED_BLOCKS * BLOCK_BYTES);
        zeros.fill(0);
        let span = Span { device_block, buffer_block: 0, blocks: ERASED_BLOCKS };
        transfer(&mut *queue, IoKind::Write, zeros, span).1?;
    }
    flush(&mut *queue)
}

impl Recovery {
    fn log(&self, name: &str) {
        for shard in &self.dropped {
            tracing::warn!(
                "{name} dropped shard {shard}: it was being put at a crash, and is not whole"
            );
        }
        if self.mended_blocks > 0 {
            tracing::warn!(
                "{name} had {} damaged metadata blocks, now mended; check the drive",
                self.mended_blocks
            );
        }
        if self.journal_damaged {
            tracing::error!(
                "{name} has lost part of its journal, so shards may be missing, and it serves \
                 only gets; replace the drive"
            );
        }
    }
}
