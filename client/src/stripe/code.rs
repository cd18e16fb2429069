//! The erasure code: cutting a chunk into slices, and rebuilding one from the others.
//!
//! A single parity slice is the XOR of the data slices. More are Reed-Solomon's over GF(2^16), as
//! `reed-solomon-simd` 3 computes them. Both work on each run of 64 bytes by itself, so part of a
//! slice can be rebuilt from the same part of the others.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};
use sluicefs_fabric::{Buffer, BufferPool, Payload};
use sluicefs_proto::message::Protection;

/// Slices shorter than this cost more in blocks and gets than the code saves.
const SHORTEST_SLICE_BYTES: usize = 32 << 10;
const SUPPORTED: &str = "the counts and lengths are those of a supported protection";

/// A chunk's bytes, ready to be put.
pub struct Encoded {
    protection: Protection,
    length: usize,
    /// Empty if it is not coded.
    slices: Vec<Arc<Payload>>,
    /// Of a coded chunk: made only if it is needed as a stopgap.
    whole: OnceLock<Arc<Payload>>,
}

impl Encoded {
    /// Codes it if the protection is a code, unless it is short of both the length at which that
    /// pays and `chunk_bytes`.
    pub fn new(
        protection: Protection,
        chunk: Buffer,
        chunk_bytes: usize,
        pool: &BufferPool,
    ) -> Self {
        let pays = chunk_bytes.min(protection.data_shards as usize * SHORTEST_SLICE_BYTES);
        let is_coded = protection.is_code() && chunk.len() >= pays;
        Self::in_form(protection, chunk, is_coded, pool)
    }

    /// Codes it or not, as told.
    pub fn in_form(
        protection: Protection,
        chunk: Buffer,
        is_coded: bool,
        pool: &BufferPool,
    ) -> Self {
        let (length, seal) = (chunk.len(), |buffer| Arc::new(Payload::seal(buffer)));
        if is_coded {
            let slices = encode(protection, &chunk, pool).into_iter().map(seal).collect();
            Self { protection, length, slices, whole: OnceLock::new() }
        } else {
            Self { protection, length, slices: Vec::new(), whole: seal(chunk).into() }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.length
    }

    pub(super) fn is_coded(&self) -> bool {
        !self.slices.is_empty()
    }

    /// About how much memory it holds.
    pub fn held_bytes(&self) -> usize {
        let payloads = self.slices.iter().chain(self.whole.get());
        payloads.map(|payload| payload.capacity()).sum()
    }

    /// The shard with this `slice` in its id.
    pub fn shard(&self, slice: u16) -> Arc<Payload> {
        let join = || {
            let mut whole = BufferPool::new(0).take(self.length);
            let data = &self.slices[..self.protection.data_shards as usize];
            for (part, slice) in whole.chunks_mut(data[0].data().len()).zip(data) {
                part.copy_from_slice(&slice.data()[..part.len()]);
            }
            Arc::new(Payload::seal(whole))
        };
        Arc::clone(match usize::from(slice).checked_sub(1) {
            Some(place) => &self.slices[place],
            None => self.whole.get_or_init(join),
        })
    }
}

fn xor<'a>(mut slices: impl Iterator<Item = &'a Buffer>, pool: &BufferPool) -> Buffer {
    let (first, second) = slices.next().zip(slices.next()).expect("a code has two data slices");
    let mut sum = pool.take(first.len());
    sum.iter_mut()
        .zip(first.iter().zip(second.iter()))
        .for_each(|(sum, (one, other))| *sum = one ^ other);
    slices.for_each(|slice| sum.iter_mut().zip(slice.iter()).for_each(|(sum, byte)| *sum ^= byte));
    sum
}

fn copy(bytes: &[u8], length: usize, pool: &BufferPool) -> Buffer {
    let mut buffer = pool.take(length);
    buffer[..bytes.len()].copy_from_slice(bytes);
    buffer[bytes.len()..].fill(0);
    buffer
}

fn encode(protection: Protection, chunk: &[u8], pool: &BufferPool) -> Vec<Buffer> {
    thread_local! {
        /// It keeps its working memory, which would otherwise be faulted in for each chunk.
        static ENCODER: Cell<Option<ReedSolomonEncoder>> = const { Cell::new(None) };
    }
    let (data, parity) = (protection.data_shards as usize, protection.spare_shards() as usize);
    let length = protection.slice_bytes(chunk.len().try_into().expect("a chunk is short")) as usize;
    let parts = chunk.chunks(length).chain(std::iter::repeat(&[][..])).take(data);
    let mut slices: Vec<Buffer> = parts.map(|part| copy(part, length, pool)).collect();
    if parity == 1 {
        slices.push(xor(slices.iter(), pool));
        return slices;
    }
    let mut encoder = ENCODER
        .take()
        .unwrap_or_else(|| ReedSolomonEncoder::new(data, parity, length).expect(SUPPORTED));
    encoder.reset(data, parity, length).expect(SUPPORTED);
    slices.iter().for_each(|slice| encoder.add_original_shard(slice).expect(SUPPORTED));
    slices.extend(
        encoder.encode().expect(SUPPORTED).recovery_iter().map(|it| copy(it, length, pool)),
    );
    ENCODER.set(Some(encoder));
    slices
}

/// Part of the data slice at `wanted`, from the same whole runs of enough others, each with its place.
pub fn rebuild(
    protection: Protection,
    others: &[(usize, Buffer)],
    wanted: usize,
    pool: &BufferPool,
) -> Buffer {
    let (data, parity) = (protection.data_shards as usize, protection.spare_shards() as usize);
    if parity == 1 {
        return xor(others.iter().map(|(_, slice)| slice), pool);
    }
    let length = others[0].1.len();
    let mut decoder = ReedSolomonDecoder::new(data, parity, length).expect(SUPPORTED);
    for (place, slice) in others {
        match place.checked_sub(data) {
            Some(index) => decoder.add_recovery_shard(index, slice),
            None => decoder.add_original_shard(*place, slice),
        }
        .expect(SUPPORTED);
    }
    let decoded = decoder.decode().expect(SUPPORTED);
    copy(decoded.restored_original(wanted).expect("it was not among the others"), length, pool)
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::checksum::crc32c;

    use super::*;

    #[test]
    fn any_part_of_any_data_slice_comes_back_from_any_of_the_others() {
        let (mut rng, pool) = (fastrand::Rng::with_seed(1), BufferPool::new(0));
        for (data, parity) in (2..=16).flat_map(|data| (1..=4).map(move |parity| (data, parity))) {
            let (protection, mut chunk) =
                (Protection::code(data, parity), pool.take(rng.usize(1..9000)));
            rng.fill(&mut chunk);
            let bytes = chunk.to_vec();
            let encoded = Encoded::in_form(protection, chunk, true, &pool);
            assert!(encoded.shard(0).data() == bytes);

            let (wanted, runs) = (rng.usize(..data as usize), encoded.slices[0].data().len() / 64);
            let first = rng.usize(..runs);
            let range = first * 64..rng.usize(first + 1..=runs) * 64;
            let mut places: Vec<usize> =
                (0..encoded.slices.len()).filter(|&it| it != wanted).collect();
            rng.shuffle(&mut places);
            let part = |place: usize| {
                copy(&encoded.slices[place].data()[range.clone()], range.len(), &pool)
            };
            let others: Vec<_> = places[..data as usize].iter().map(|&it| (it, part(it))).collect();
            assert!(*rebuild(protection, &others, wanted, &pool) == *part(wanted), "{protection}");
        }
    }

    /// Stored parity must decode under every later version of the library.
    #[test]
    fn parity_is_what_it_has_always_been() {
        let chunk: Vec<u8> =
            (0..10_000_u32).map(|at| at.wrapping_mul(2_654_435_761).to_be_bytes()[0]).collect();
        let sums = [(2, 1), (2, 4), (4, 2), (8, 3), (16, 4)].map(|(data, parity)| {
            let slices = encode(Protection::code(data, parity), &chunk, &BufferPool::new(0));
            crc32c(&slices.iter().flat_map(|slice| slice.to_vec()).collect::<Vec<u8>>())
        });
        assert_eq!(
            sums,
            [4_054_359_520, 2_664_047_451, 3_606_582_868, 3_895_692_976, 3_243_482_780]
        );
    }
}
