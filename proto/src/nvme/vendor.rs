//! Shard commands, which are vendor-specific I/O commands, and how a host finds a device.

use zerocopy::little_endian::{U32, U128};
use zerocopy::{FromBytes, IntoBytes};

use super::{Sqe, Status};
use crate::checksum::trailer_bytes;
use crate::id::{DeviceId, Generation};
use crate::shard::{MAX_LIST_ENTRIES, MAX_SHARD_BYTES, ShardEntry, ShardError, ShardId};

/// The subsystem in which every node exports its devices, each as one namespace.
pub const SHARD_SUBSYSTEM_NQN: &str = "nqn.2026-01.org.sluicefs:shards";

/// The most tickets that a controller holds. One more displaces the one presented longest ago.
pub const MAX_TICKETS: usize = 16;

/// The largest transfer of any shard command.
pub const MAX_TRANSFER_BYTES: usize = MAX_SHARD_BYTES + trailer_bytes(MAX_SHARD_BYTES);

/// The transfer of a list command, however many entries it finds.
pub const LIST_BYTES: usize = MAX_LIST_ENTRIES * size_of::<WireEntry>();

const PUT: u8 = 0x81;
const GET: u8 = 0x82;
const DELETE: u8 = 0x84;
const LIST: u8 = 0x86;

/// Where dwords 10 to 13, which hold the key, lie in an entry.
const KEY: std::ops::Range<usize> = 40..56;

/// A command on the shards of one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShardCommand {
    /// Stores a shard. The transfer is its data and then its checksum trailer.
    Put {
        /// Its name.
        shard: ShardId,
        /// The placement that it is put under.
        generation: Generation,
        /// The length of the data alone: at least one, and at most [`MAX_SHARD_BYTES`].
        data_bytes: u32,
    },
    /// Reads a range of a shard, at any alignment. The transfer is the bare bytes.
    Get {
        /// Its name.
        shard: ShardId,
        /// The first byte.
        offset: u32,
        /// How many bytes: at least one.
        length: u32,
    },
    /// Removes a shard unless it was put under a later generation. A missing shard is no error.
    Delete {
        /// Its name.
        shard: ShardId,
        /// The latest generation to remove.
        generation: Generation,
    },
    /// Lists shards in ascending order. The transfer is [`LIST_BYTES`] from [`encode_entries`], and
    /// the completion's result is the number of entries.
    List {
        /// The lowest id to list.
        from: ShardId,
    },
}

impl ShardCommand {
    /// The command as an entry, for the device that is namespace `nsid`.
    pub fn encode(&self, nsid: u32) -> Sqe {
        let (opcode, shard, cdw14, cdw15) = match *self {
            Self::Put { shard, generation, data_bytes } => (PUT, shard, generation.0, data_bytes),
            Self::Get { shard, offset, length } => (GET, shard, offset, length),
            Self::Delete { shard, generation } => (DELETE, shard, generation.0, 0),
            Self::List { from } => (LIST, from, 0, 0),
        };
        let mut sqe = Sqe { cdw14: cdw14.into(), cdw15: cdw15.into(), ..Sqe::new(opcode, nsid) };
        sqe.as_mut_bytes()[KEY].copy_from_slice(&shard.key().to_le_bytes());
        sqe
    }

    /// The command in `sqe`, or the status that refuses it. A command that decodes
    /// [is valid](Self::is_valid), and its descriptor is [as long](Self::transfer_bytes) as it needs.
    pub fn decode(sqe: &Sqe) -> Result<Self, Status> {
        let key = U128::read_from_bytes(&sqe.as_bytes()[KEY]).expect("a key is 16 bytes");
        let (shard, cdw14, cdw15) =
            (ShardId::from_key(key.get()), sqe.cdw14.get(), sqe.cdw15.get());
        let command = match sqe.opcode {
            PUT => Self::Put { shard, generation: Generation(cdw14), data_bytes: cdw15 },
            GET => Self::Get { shard, offset: cdw14, length: cdw15 },
            DELETE => Self::Delete { shard, generation: Generation(cdw14) },
            LIST => Self::List { from: shard },
            _ => return Err(Status::INVALID_OPCODE),
        };
        if sqe.is_fused() || !command.is_valid() {
            Err(Status::INVALID_FIELD)
        } else if sqe.sgl.length.get() as usize != command.transfer_bytes() {
            Err(Status::SGL_LENGTH_INVALID)
        } else {
            Ok(command)
        }
    }

    /// The shard that it names, or lists from.
    pub fn shard(&self) -> ShardId {
        let (Self::Put { shard, .. }
        | Self::Get { shard, .. }
        | Self::Delete { shard, .. }
        | Self::List { from: shard }) = *self;
        shard
    }

    /// Whether some shard could have the length or hold the range.
    pub fn is_valid(&self) -> bool {
        let (offset, length) = match *self {
            Self::Put { data_bytes, .. } => (0, data_bytes),
            Self::Get { offset, length, .. } => (offset, length),
            Self::Delete { .. } | Self::List { .. } => return true,
        };
        length > 0 && u64::from(offset) + u64::from(length) <= MAX_SHARD_BYTES as u64
    }

    /// The bytes that the command moves.
    pub fn transfer_bytes(&self) -> usize {
        match *self {
            Self::Put { data_bytes, .. } => {
                data_bytes as usize + trailer_bytes(data_bytes as usize)
            }
            Self::Get { length, .. } => length as usize,
            Self::Delete { .. } => 0,
            Self::List { .. } => LIST_BYTES,
        }
    }
}

wire_struct! {
    struct WireEntry[24] {
        0 => key: U128,
        16 => generation: U32,
        20 => data_bytes: U32,
    }
}

/// Writes a list command's data: the entries, then zeros.
///
/// # Panics
/// If `data` is too short for the entries.
pub fn encode_entries(entries: &[ShardEntry], data: &mut [u8]) {
    let (used, rest) = data.split_at_mut(entries.len() * size_of::<WireEntry>());
    for (entry, slot) in entries.iter().zip(used.chunks_exact_mut(size_of::<WireEntry>())) {
        let wire = WireEntry {
            key: entry.id.key().into(),
            generation: entry.generation.0.into(),
            data_bytes: entry.data_bytes.into(),
        };
        slot.copy_from_slice(wire.as_bytes());
    }
    rest.fill(0);
}

/// The first `count` entries of a list command's data. `None` if there are not that many, or if
/// they don't ascend from `from`: a caller that pages through such a list might never finish.
pub fn decode_entries(data: &[u8], count: usize, from: ShardId) -> Option<Vec<ShardEntry>> {
    let (wire, _) = <[WireEntry]>::ref_from_prefix_with_elems(data, count).ok()?;
    let entry = |wire: &WireEntry| ShardEntry {
        id: ShardId::from_key(wire.key.get()),
        generation: Generation(wire.generation.get()),
        data_bytes: wire.data_bytes.get(),
    };
    let entries: Vec<_> = wire.iter().map(entry).collect();
    let ascends = entries.first().is_none_or(|first| first.id >= from)
        && entries.is_sorted_by(|a, b| a.id < b.id);
    ascends.then_some(entries)
}

impl From<ShardError> for Status {
    fn from(error: ShardError) -> Self {
        match error {
            ShardError::NotFound => Self::SHARD_NOT_FOUND,
            ShardError::Conflict => Self::SHARD_CONFLICT,
            ShardError::NoSpace => Self::CAPACITY_EXCEEDED,
            ShardError::Corrupt => Self::GUARD_CHECK_ERROR,
            ShardError::Denied => Self::ACCESS_DENIED,
            ShardError::Throttled => Self::SHARD_THROTTLED,
            ShardError::Invalid => Self::INVALID_FIELD,
            ShardError::DeviceFailed => Self::INTERNAL_ERROR,
            ShardError::Unreachable | ShardError::NoDirectPath => Self::HOST_PATH_ERROR,
        }
    }
}

impl Status {
    /// What the status means as the answer to a shard command.
    pub fn shard_result(self) -> Result<(), ShardError> {
        Err(match self {
            Self::SUCCESS => return Ok(()),
            Self::SHARD_NOT_FOUND => ShardError::NotFound,
            Self::SHARD_CONFLICT => ShardError::Conflict,
            Self::CAPACITY_EXCEEDED => ShardError::NoSpace,
            Self::GUARD_CHECK_ERROR | Self::TRANSIENT_TRANSPORT_ERROR => ShardError::Corrupt,
            Self::ACCESS_DENIED => ShardError::Denied,
            Self::SHARD_THROTTLED => ShardError::Throttled,
            Self::INVALID_FIELD | Self::INVALID_OPCODE | Self::SGL_LENGTH_INVALID => {
                ShardError::Invalid
            }
            Self::HOST_PATH_ERROR | Self::ABORTED_QUEUE_DELETED => ShardError::Unreachable,
            _ => ShardError::DeviceFailed,
        })
    }
}

/// The middle of every device's UUID. It sets version 8 (custom) and the standard variant.
const UUID_MARK: [u8; 8] = *b"\x80S\x80luice";

/// The UUID of the namespace that is `device`: six bytes of its id, a mark, and the other two.
pub fn device_uuid(device: DeviceId) -> [u8; 16] {
    let id = device.0.to_be_bytes();
    let mut uuid = [0; 16];
    uuid[..6].copy_from_slice(&id[..6]);
    uuid[6..14].copy_from_slice(&UUID_MARK);
    uuid[14..].copy_from_slice(&id[6..]);
    uuid
}

/// The device that a namespace is, or `None` if its UUID is not from [`device_uuid`].
pub fn device_of_uuid(uuid: [u8; 16]) -> Option<DeviceId> {
    let [a, b, c, d, e, f, mark @ .., g, h] = uuid;
    (mark == UUID_MARK).then(|| DeviceId(u64::from_be_bytes([a, b, c, d, e, f, g, h])))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nvme::Direction;

    fn sent(command: ShardCommand) -> Sqe {
        let mut sqe = command.encode(3);
        sqe.sgl.length = u32::try_from(command.transfer_bytes()).unwrap().into();
        sqe
    }

    #[test]
    fn commands_round_trip_and_their_opcodes_give_the_direction() {
        let (shard, generation) = (ShardId::from_key(u128::MAX / 7), Generation(5));
        for (command, direction) in [
            (ShardCommand::Put { shard, generation, data_bytes: 4097 }, Direction::ToController),
            (ShardCommand::Get { shard, offset: 3, length: 9 }, Direction::ToHost),
            (ShardCommand::Delete { shard, generation }, Direction::None),
            (ShardCommand::List { from: shard }, Direction::ToHost),
        ] {
            let sqe = sent(command);
            assert_eq!((ShardCommand::decode(&sqe), sqe.direction()), (Ok(command), direction));
        }
    }

    #[test]
    fn impossible_ranges_and_mismatched_descriptors_are_refused() {
        let get = |offset, length| ShardCommand::Get { shard: ShardId::default(), offset, length };
        for command in [get(0, 0), get(u32::MAX, 2), get(1, 4 << 20)] {
            assert_eq!(ShardCommand::decode(&sent(command)), Err(Status::INVALID_FIELD));
        }
        assert_eq!(ShardCommand::decode(&get(0, 8).encode(1)), Err(Status::SGL_LENGTH_INVALID));
    }

    #[test]
    fn a_listing_must_fit_its_data_and_ascend() {
        let entry = |key| ShardEntry {
            id: ShardId::from_key(key),
            generation: Generation(2),
            data_bytes: 9,
        };
        let (entries, mut data) = ([entry(4), entry(1 << 100)], vec![0xff; LIST_BYTES]);
        encode_entries(&entries, &mut data);
        assert_eq!(decode_entries(&data, 2, entries[0].id), Some(entries.to_vec()));
        assert_eq!(decode_entries(&data, 2, ShardId::from_key(5)), None);
        for count in [3, MAX_LIST_ENTRIES + 1, usize::MAX] {
            assert_eq!(decode_entries(&data, count, ShardId::default()), None);
        }
    }

    #[test]
    fn every_error_survives_the_wire() {
        use ShardError::*;
        for error in [
            NotFound,
            Conflict,
            NoSpace,
            Corrupt,
            Denied,
            Throttled,
            Invalid,
            DeviceFailed,
            Unreachable,
        ] {
            assert_eq!(Status::from(error).shard_result(), Err(error));
        }
    }

    #[test]
    fn a_uuid_names_its_device_and_a_foreign_one_names_none() {
        let device = DeviceId(0x0123_4567_89ab_cdef);
        assert_eq!(device_of_uuid(device_uuid(device)), Some(device));
        assert_eq!(device_of_uuid([0x42; 16]), None);
    }
}
