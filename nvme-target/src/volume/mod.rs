//! Volumes: fixed-size block namespaces, each on one device.
//!
//! All of a volume's blocks are taken and zeroed when it is made, and never move. So its reads and
//! writes go straight from any reactor to the device, and only a flush involves the store.

mod fence;
mod keys;
mod manager;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::{Access, Backing, Volume};
use sluicefs_proto::nvme::chap::Secret;
use sluicefs_proto::nvme::{BlockCommand, BlockRange, Blocks, Sqe, Status};
use sluicefs_proto::volume::VOLUME_BLOCK_BYTES;
use zerocopy::FromBytes;

use self::fence::Fence;
pub(crate) use self::fence::Writes;
pub(crate) use self::manager::Manager;
use crate::device::{BLOCK_BYTES, Span, Spans};

const _: () = assert!(VOLUME_BLOCK_BYTES == BLOCK_BYTES as u64);

/// The most that one read or write moves.
pub(crate) const MAX_TRANSFER_BYTES: usize = 1 << 20;
/// The most that one Deallocate does, so that none outlasts a host's patience: 1 GiB.
pub(crate) const MAX_DISCARD_BLOCKS: u32 = 1 << 18;
/// Keeps every span's length in bytes within 32 bits.
const MAX_RUN_BLOCKS: u64 = 1 << 18;

/// A volume that a target serves.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumeInfo {
    /// What it is, and who may use it.
    pub volume: Volume,
    /// Where it is.
    pub device: DeviceId,
}

/// A volume's blocks. Whoever has I/O under way on them holds it, which keeps them from being freed.
pub(crate) struct Namespace {
    pub id: u64,
    pub name: String,
    pub nqn: String,
    /// The index of its device.
    pub device: u16,
    pub blocks: u64,
    pub backing: Backing,
    runs: Vec<Run>,
    pub fence: Fence,
    pub reads: Tally,
    pub writes: Tally,
    pub media_errors: AtomicU64,
}

/// Blocks that are consecutive both in the volume and on the device.
struct Run {
    first: u64,
    device_block: u64,
    blocks: u64,
}

#[derive(Default)]
pub(crate) struct Tally {
    pub commands: AtomicU64,
    pub blocks: AtomicU64,
}

/// A volume as hosts are offered it. A change of access makes a new one.
pub(crate) struct Export {
    pub namespace: Arc<Namespace>,
    pub access: Access,
    pub host_secret: Option<Secret>,
    pub controller_secret: Option<Secret>,
}

impl Export {
    pub fn new(namespace: Arc<Namespace>, access: Access) -> Result<Self, &'static str> {
        let [host_secret, controller_secret] = access.secrets()?;
        Ok(Self { namespace, access, host_secret, controller_secret })
    }
}

impl Namespace {
    /// `extents` are the first block and length of each of its parts on the device, in order.
    /// `None` if they are too few.
    pub fn new(
        volume: &Volume,
        device: u16,
        extents: impl IntoIterator<Item = (u64, u64)>,
    ) -> Option<Self> {
        let (mut runs, mut first) = (Vec::<Run>::new(), 0);
        for (device_block, blocks) in extents {
            match runs.last_mut() {
                Some(last)
                    if last.device_block + last.blocks == device_block
                        && last.blocks + blocks <= MAX_RUN_BLOCKS =>
                {
                    last.blocks += blocks;
                }
                _ => runs.push(Run { first, device_block, blocks }),
            }
            first += blocks;
        }
        (first >= volume.blocks() || volume.backing() == Backing::Nothing).then(|| Self {
            id: volume.id,
            name: volume.name.clone(),
            nqn: volume.nqn(),
            device,
            blocks: volume.blocks(),
            backing: volume.backing(),
            runs,
            fence: Fence::default(),
            reads: Tally::default(),
            writes: Tally::default(),
            media_errors: AtomicU64::default(),
        })
    }

    /// The command in `sqe` if it is sound, or the status that refuses it. `data` is its ranges.
    pub fn admit(&self, sqe: &Sqe, data: &[u8]) -> Result<BlockCommand, Status> {
        let command = BlockCommand::decode(sqe)?;
        let (nsid, offered) = (sqe.nsid.get(), sqe.sgl.length.get() as usize);
        let needed = command.transfer_bytes(BLOCK_BYTES);
        if nsid != 1 && (nsid, command) != (u32::MAX, BlockCommand::Flush) {
            return Err(Status::INVALID_NAMESPACE);
        } else if needed > MAX_TRANSFER_BYTES {
            return Err(Status::INVALID_FIELD);
        }
        let (is_whole, fits) = match command {
            BlockCommand::Read { blocks, .. }
            | BlockCommand::Write { blocks, .. }
            | BlockCommand::WriteZeroes { blocks, .. } => {
                (offered == needed, blocks.fit(self.blocks))
            }
            BlockCommand::Flush => (offered == 0, true),
            // Hosts may send a longer list than they use.
            BlockCommand::Manage { ranges, .. } => {
                (data.len() >= needed, listed(data, ranges).all(|it| it.fit(self.blocks)))
            }
        };
        match (is_whole, fits) {
            (false, _) => Err(Status::SGL_LENGTH_INVALID),
            (_, false) => Err(Status::LBA_OUT_OF_RANGE),
            _ => Ok(command),
        }
    }

    /// Adds the spans of `blocks`, which fit, as they would lie in a buffer of their own.
    pub fn map(&self, blocks: Blocks, spans: &mut Spans) {
        let (start, end) = (blocks.first, blocks.first + u64::from(blocks.count));
        let first_run = self.runs.partition_point(|run| run.first + run.blocks <= start);
        for run in self.runs[first_run..].iter().take_while(|run| run.first.max(start) < end) {
            let (from, to) = (start.max(run.first), end.min(run.first + run.blocks));
            let short = |blocks| usize::try_from(blocks).expect("a count has 32 bits");
            spans.push(Span {
                device_block: run.device_block + (from - run.first),
                buffer_block: short(from - start),
                blocks: short(to - from),
            });
        }
    }
}

/// The ranges in the data of Dataset Management.
pub(crate) fn listed(data: &[u8], ranges: u16) -> impl Iterator<Item = Blocks> {
    let (all, _) = <[BlockRange]>::ref_from_prefix(data).expect("any length has a prefix");
    all.iter().take(ranges.into()).map(Blocks::from)
}

impl Tally {
    pub fn count(&self, blocks: Blocks) {
        self.commands.fetch_add(1, Relaxed);
        self.blocks.fetch_add(blocks.count.into(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_map_across_runs_and_neighbouring_extents_merge() {
        let volume = Volume { size_bytes: 20 << 12, ..Volume::default() };
        let extents = [(100, 5), (105, 5), (40, 2), (70, 9)];
        assert!(Namespace::new(&volume, 0, extents[..3].iter().copied()).is_none());
        let namespace = Namespace::new(&volume, 0, extents).unwrap();
        let map = |first, count| {
            let mut spans = Spans::new();
            namespace.map(Blocks { first, count }, &mut spans);
            spans.iter().map(|it| (it.device_block, it.buffer_block, it.blocks)).collect::<Vec<_>>()
        };
        assert_eq!(map(3, 10), [(103, 0, 7), (40, 7, 2), (70, 9, 1)]);
        assert_eq!((map(10, 2), map(3, 0), map(20, 0)), (vec![(40, 0, 2)], vec![], vec![]));
    }
}
