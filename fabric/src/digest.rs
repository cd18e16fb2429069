//! Data digests worked out from checksums that are already known, with no pass over the data.
//!
//! A digest and a shard's block checksums are both CRC32C, and a CRC is linear: that of `a` then
//! `b` is `crc(a) * x^(8 * b.len()) + crc(b)`, modulo the polynomial.

use sluicefs_proto::checksum::{BLOCK_BYTES, CHECKSUM_BYTES, crc32c};

/// Castagnoli's polynomial. As in the CRC itself, the top bit stands for x^0.
const POLYNOMIAL: u32 = 0x82f6_3b78;
const ONE: u32 = 1 << 31;

/// What each byte of a CRC contributes once a block has been appended.
static PAST_BLOCK: [[u32; 256]; 4] = {
    let factor = append_zeros(ONE, BLOCK_BYTES);
    let mut table = [[0; 256]; 4];
    let mut at: u32 = 0;
    while at < 4 * 256 {
        let (place, byte) = (at / 256, at % 256);
        table[place as usize][byte as usize] = multiply(byte << (8 * place), factor);
        at += 1;
    }
    table
};

const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    while left != 0 {
        product ^= right * (left >> 31);
        right = (right >> 1) ^ (POLYNOMIAL * (right & 1));
        left <<= 1;
    }
    product
}

const fn append_zeros(mut crc: u32, mut bytes: usize) -> u32 {
    let mut factor = ONE >> 8;
    while bytes != 0 && crc != 0 {
        if bytes & 1 == 1 {
            crc = multiply(crc, factor);
        }
        factor = multiply(factor, factor);
        bytes >>= 1;
    }
    crc
}

/// The CRC32C of two runs of bytes, one after the other, from that of each.
pub fn join(first: u32, second: u32, second_bytes: usize) -> u32 {
    append_zeros(first, second_bytes) ^ second
}

/// The CRC32C of whole blocks followed by `tail`, from the blocks' part of a trailer.
pub fn of_blocks(checksums: &[u8], tail: &[u8]) -> u32 {
    let (checksums, rest) = checksums.as_chunks::<CHECKSUM_BYTES>();
    assert!(rest.is_empty(), "a trailer holds whole checksums");
    let blocks = checksums.iter().fold(0, |crc: u32, checksum| {
        let terms = PAST_BLOCK.iter().zip(crc.to_le_bytes());
        terms.fold(u32::from_le_bytes(*checksum), |sum, (row, byte)| sum ^ row[usize::from(byte)])
    });
    if tail.is_empty() { blocks } else { join(blocks, crc32c(tail), tail.len()) }
}

/// The CRC32C that `wire_bytes` (data, then trailer) has if the trailer is right about each whole
/// block. A last, partial block is read, so its checksum is not put to the test.
pub fn of_sealed(wire_bytes: &[u8], data_bytes: usize) -> u32 {
    let blocks = data_bytes / BLOCK_BYTES;
    let checksums = &wire_bytes[data_bytes..][..blocks * CHECKSUM_BYTES];
    of_blocks(checksums, &wire_bytes[blocks * BLOCK_BYTES..])
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::checksum::fill_trailer;

    use super::*;

    #[test]
    fn derived_digests_equal_computed_ones() {
        let mut data = vec![0; 5 * BLOCK_BYTES + 77];
        fastrand::Rng::with_seed(2).fill(&mut data);
        for at in [0, 1, 4096, 9999, data.len()] {
            let (first, second) = data.split_at(at);
            assert_eq!(join(crc32c(first), crc32c(second), second.len()), crc32c(&data));
        }
        let (blocks, tail) = data.split_at(5 * BLOCK_BYTES);
        let mut checksums = [0; 5 * CHECKSUM_BYTES];
        fill_trailer(blocks, &mut checksums);
        assert_eq!(of_blocks(&checksums, &[]), crc32c(blocks));
        assert_eq!(of_blocks(&checksums, tail), crc32c(&data));
    }
}
