//! A shard as a put carries it.

use sluicefs_proto::checksum::{fill_trailer, trailer_bytes};
use sluicefs_proto::shard::MAX_SHARD_BYTES;

use super::Buffer;
use crate::digest;

/// A shard's data followed by its per-block checksums. It never changes, so one `Arc<Payload>` can
/// be put to several devices at once.
#[derive(Debug)]
pub struct Payload {
    buffer: Buffer,
    data_bytes: usize,
    wire_digest: u32,
}

impl Payload {
    /// Appends the checksums of the buffer's bytes, in one pass over them. It copies only a buffer
    /// that [`Buffer::set_len`] has grown into the room kept for the trailer.
    ///
    /// # Panics
    /// If the buffer is longer than [`MAX_SHARD_BYTES`].
    pub fn seal(mut buffer: Buffer) -> Self {
        let data_bytes = buffer.len();
        assert!(data_bytes <= MAX_SHARD_BYTES, "no shard holds {data_bytes} bytes");
        let wire_bytes = data_bytes + trailer_bytes(data_bytes);
        if wire_bytes > buffer.capacity() {
            let mut larger = buffer.pool().take(data_bytes);
            larger.copy_from_slice(&buffer);
            buffer = larger;
        }
        buffer.set_len(wire_bytes);
        let (data, trailer) = buffer.split_at_mut(data_bytes);
        fill_trailer(data, trailer);
        let wire_digest = digest::of_sealed(&buffer, data_bytes);
        Self { buffer, data_bytes, wire_digest }
    }

    /// The shard's bytes.
    pub fn data(&self) -> &[u8] {
        &self.buffer[..self.data_bytes]
    }

    /// The checksums of the data's blocks.
    pub fn trailer(&self) -> &[u8] {
        &self.buffer[self.data_bytes..]
    }

    /// The data and then the trailer.
    pub fn wire_bytes(&self) -> &[u8] {
        &self.buffer
    }

    /// The memory that it holds.
    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    pub(crate) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The CRC32C of [`wire_bytes`](Self::wire_bytes).
    pub fn wire_digest(&self) -> u32 {
        self.wire_digest
    }

    /// The buffer that was sealed, with its data and without the trailer.
    pub fn into_buffer(mut self) -> Buffer {
        self.buffer.set_len(self.data_bytes);
        self.buffer
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::checksum::{crc32c, trailer_matches};

    use super::*;
    use crate::BufferPool;

    #[test]
    fn sealing_keeps_the_data_in_place_and_knows_the_digest() {
        let pool = BufferPool::new(0);
        for len in [0, 1, 4095, 4096, 4097, 8192, 100_001, MAX_SHARD_BYTES] {
            let mut buffer = pool.take(len);
            fastrand::Rng::with_seed(1).fill(&mut buffer);
            let (address, data) = (buffer.as_ptr(), buffer.to_vec());
            let payload = Payload::seal(buffer);
            assert!(payload.data() == data && payload.data().as_ptr() == address);
            assert!(trailer_matches(payload.data(), payload.trailer()));
            assert_eq!(payload.wire_digest(), crc32c(payload.wire_bytes()), "{len} bytes");
        }
    }

    #[test]
    fn a_buffer_filled_to_capacity_is_sealed_too() {
        let mut buffer = BufferPool::new(0).take(1);
        buffer.set_len(buffer.capacity());
        buffer.fill(3);
        let payload = Payload::seal(buffer);
        assert!(payload.data() == [3; 8192] && trailer_matches(payload.data(), payload.trailer()));
    }
}
