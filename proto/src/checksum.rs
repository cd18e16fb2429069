//! CRC32C, and the per-block checksums that travel and are stored with a shard.

use crc_fast::{CrcAlgorithm, Digest};

/// Bytes of shard data under one checksum. A shard's last block may be shorter.
pub const BLOCK_BYTES: usize = 4096;

/// Bytes in one stored checksum, which is little-endian.
pub const CHECKSUM_BYTES: usize = 4;

/// The CRC32C (Castagnoli) of `bytes`.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The CRC-64/NVME of `bytes`, for making a number of a name. That of no bytes is zero.
pub fn crc64(bytes: &[u8]) -> u64 {
    crc_fast::checksum(CrcAlgorithm::Crc64Nvme, bytes)
}

/// A CRC32C over bytes that arrive in pieces.
#[derive(Clone, Copy, Debug)]
pub struct Crc32c(Digest);

impl Default for Crc32c {
    fn default() -> Self {
        Self(Digest::new(CrcAlgorithm::Crc32Iscsi))
    }
}

impl Crc32c {
    /// Adds the next piece.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// The checksum of the pieces so far.
    #[expect(clippy::cast_possible_truncation, reason = "a 32-bit CRC is returned in a u64")]
    pub fn value(&self) -> u32 {
        self.0.finalize() as u32
    }
}

/// The size of the checksums of `data_bytes` of shard data.
pub const fn trailer_bytes(data_bytes: usize) -> usize {
    data_bytes.div_ceil(BLOCK_BYTES) * CHECKSUM_BYTES
}

/// The checksum of each block of `data`.
pub fn block_checksums(data: &[u8]) -> impl Iterator<Item = u32> {
    let mut following = data.chunks(BLOCK_BYTES).skip(1);
    data.chunks(BLOCK_BYTES).map(move |block| {
        prefetch(following.next().unwrap_or_default());
        crc32c(block)
    })
}

/// What a device has just written is in no cache, and the CPU's own prefetching stops at a page's end.
#[cfg(target_arch = "x86_64")]
fn prefetch(bytes: &[u8]) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

    const CACHE_LINE_BYTES: usize = 64;
    for line in bytes.chunks(CACHE_LINE_BYTES) {
        // SAFETY: every x86-64 CPU has SSE, and a prefetch changes nothing that a program can see.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_: &[u8]) {}

/// Writes one checksum for each block of `data`.
///
/// # Panics
/// If `trailer` is not [`trailer_bytes`] long.
pub fn fill_trailer(data: &[u8], trailer: &mut [u8]) {
    assert_eq!(trailer.len(), trailer_bytes(data.len()));
    for (sum, slot) in block_checksums(data).zip(trailer.chunks_exact_mut(CHECKSUM_BYTES)) {
        slot.copy_from_slice(&sum.to_le_bytes());
    }
}

/// Whether `trailer` holds exactly the checksums of the blocks of `data`.
pub fn trailer_matches(data: &[u8], trailer: &[u8]) -> bool {
    trailer.len() == trailer_bytes(data.len())
        && block_checksums(data)
            .zip(trailer.chunks_exact(CHECKSUM_BYTES))
            .all(|(sum, stored)| sum.to_le_bytes() == stored)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_iscsi_test_vectors() {
        assert_eq!(crc32c(&[0; 32]), 0x8a91_36aa);
        assert_eq!(crc32c(&[0xff; 32]), 0x62a8_ab43);
        assert_eq!([crc64(b""), crc64(b"123456789")], [0, 0xae8b_1486_0a79_9888]);
        let mut pieces = Crc32c::default();
        pieces.update(b"1234");
        pieces.update(b"56789");
        assert_eq!(pieces.value(), 0xe306_9283);
    }

    #[test]
    fn each_block_has_its_own_checksum_and_the_last_may_be_short() {
        let data = [[0; BLOCK_BYTES].as_slice(), b"123456789"].concat();
        assert_eq!(
            Vec::from_iter(block_checksums(&data)),
            [crc32c(&[0; BLOCK_BYTES]), 0xe306_9283]
        );
        assert_eq!(block_checksums(&[]).count(), 0);
    }

    #[test]
    fn a_trailer_catches_a_flip_in_any_block_and_a_wrong_length() {
        let mut data = vec![7; 2 * BLOCK_BYTES + 5];
        let mut trailer = vec![0; trailer_bytes(data.len())];
        fill_trailer(&data, &mut trailer);
        assert!(trailer_matches(&data, &trailer));
        assert!(!trailer_matches(&data, &trailer[..8]));
        for at in [0, BLOCK_BYTES, data.len() - 1] {
            data[at] ^= 1;
            assert!(!trailer_matches(&data, &trailer));
            data[at] ^= 1;
        }
    }
}
