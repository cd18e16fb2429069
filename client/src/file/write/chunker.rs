//! Cuts an open stripe's bytes into chunks.

use std::sync::Arc;

use futures::channel::mpsc;
use sluicefs_fabric::{Buffer, BufferPool};
use sluicefs_proto::message::Protection;

use crate::drain::Sealed;
use crate::file::write_memory::{Account, Charge};
use crate::filesystem::Client;
use crate::stripe::Encoded;

/// A stripe's first buffer starts small and grows by this factor, since most files are small.
const GROWTH: usize = 4;

/// A chunk on its way to the devices.
pub struct Outgoing {
    pub chunk: Prepared,
    _charge: Charge,
}

pub enum Prepared {
    ForNodes(Encoded),
    /// With write-back.
    ForHost(Sealed),
}

impl Outgoing {
    /// Counts as memory in use until `work` has ended.
    pub async fn spend<F: Future>(self, work: impl FnOnce(Prepared) -> F) -> F::Output {
        let Self { chunk, _charge } = self;
        work(chunk).await
    }
}

impl Prepared {
    pub fn for_nodes(self, client: &Client) -> Encoded {
        let (protection, options) =
            (client.stripes.placement().protection, client.cluster.options());
        match self {
            Self::ForNodes(encoded) => encoded,
            Self::ForHost(sealed) => {
                Encoded::new(protection, sealed.into_data(), options.chunk_bytes, &client.pool)
            }
        }
    }
}

/// Dropping it sends the last chunk off, and ends the stream of them.
pub struct Chunker {
    pool: BufferPool,
    /// `None` with write-back.
    protection: Option<Protection>,
    chunk_bytes: usize,
    filling: Arc<Account>,
    putting: Arc<Account>,
    /// The chunk being filled, and how much it can take before it must grow.
    current: Option<(Buffer, usize, Charge)>,
    sent_any: bool,
    /// How many bytes have not been sent, if all that will come are known.
    expected: Option<usize>,
    chunks: mpsc::UnboundedSender<Outgoing>,
}

impl Chunker {
    pub fn new(client: &Client) -> (Self, mpsc::UnboundedReceiver<Outgoing>) {
        let (chunks, outgoing) = mpsc::unbounded();
        let chunker = Self {
            pool: client.pool.clone(),
            protection: client.drain.is_none().then(|| client.stripes.placement().protection),
            chunk_bytes: client.cluster.options().chunk_bytes,
            filling: Arc::clone(&client.write_memory.filling),
            putting: Arc::clone(&client.write_memory.putting),
            current: None,
            sent_any: false,
            expected: None,
            chunks,
        };
        (chunker, outgoing)
    }

    /// Says how long the stripe will be, so that no buffer has to grow.
    pub fn expect(&mut self, bytes: usize) {
        self.expected = Some(bytes);
    }

    pub fn push(&mut self, mut data: &[u8]) {
        while !data.is_empty() {
            let filled = self.current.as_ref().map_or(0, |(buffer, ..)| buffer.len());
            let (part, rest) = data.split_at(data.len().min(self.chunk_bytes - filled));
            let buffer = self.buffer_with_room(filled + part.len());
            buffer.set_len(filled + part.len());
            buffer[filled..].copy_from_slice(part);
            if buffer.len() == self.chunk_bytes {
                self.send();
            }
            data = rest;
        }
    }

    /// Whether it holds a part-filled chunk while the client's files together hold too many.
    pub fn is_crowding(&self) -> bool {
        self.current.is_some() && self.filling.is_overdrawn()
    }

    fn buffer_with_room(&mut self, bytes: usize) -> &mut Buffer {
        let old = self.current.take_if(|(_, room, _)| *room < bytes);
        let (buffer, ..) = self.current.get_or_insert_with(|| {
            let wanted =
                if self.sent_any { usize::MAX } else { (bytes * GROWTH).next_power_of_two() };
            let room = self.expected.unwrap_or(wanted).min(self.chunk_bytes);
            let mut buffer = self.pool.take(room);
            let kept = old.as_ref().map_or(&[][..], |(old, ..)| old);
            buffer.set_len(kept.len());
            buffer.copy_from_slice(kept);
            let charge = self.filling.charge(buffer.capacity());
            (buffer, room, charge)
        });
        buffer
    }

    fn send(&mut self) {
        if let Some((buffer, ..)) = self.current.take() {
            self.sent_any = true;
            self.expected = self.expected.map(|bytes| bytes - buffer.len());
            let (held_bytes, chunk) = match self.protection {
                Some(protection) => {
                    let encoded = Encoded::new(protection, buffer, self.chunk_bytes, &self.pool);
                    (encoded.held_bytes(), Prepared::ForNodes(encoded))
                }
                None => (buffer.capacity(), Prepared::ForHost(Sealed::new(buffer))),
            };
            let _charge = self.putting.charge(held_bytes);
            // If the stripe has failed, nobody wants its chunks.
            let _ = self.chunks.unbounded_send(Outgoing { chunk, _charge });
        }
    }
}

impl Drop for Chunker {
    fn drop(&mut self) {
        self.send();
    }
}
