//! Immutable objects on one device of a target, by blocking calls.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use mio::{Events, Poll};
use sluicefs_proto::id::Generation;
use sluicefs_proto::limits::TICKET_TERM;
use sluicefs_proto::shard::{MAX_SHARD_BYTES, ShardError, ShardId};
use sluicefs_proto::ticket::{Ticket, TicketKey};

use crate::{BufferPool, DeviceAddress, Host, HostOptions, Payload, ShardOp, ShardOutput};

const TICKET_REFRESH: Duration = Duration::from_secs(TICKET_TERM.as_secs() / 5);
/// Objects are never moved, so they need no generations.
const GENERATION: Generation = Generation(0);

/// An object is 1 byte to 4 MiB under a 128-bit id below [`ShardId::RESERVED_KEYS`]. It is a shard
/// that belongs to no filesystem, so use this only on a target that is no node of a cluster: a node
/// frees the shards that no file has. For many operations at once, use a [`Host`].
pub struct Objects {
    poller: Poll,
    events: Events,
    host: Host<()>,
    device: DeviceAddress,
    key: TicketKey,
    ticketed: Option<Instant>,
    pool: BufferPool,
}

impl Objects {
    /// `secret` is the target's. It connects at the first call, and again after a failure.
    pub fn new(device: DeviceAddress, secret: &[u8], options: HostOptions) -> io::Result<Self> {
        let poller = Poll::new()?;
        Ok(Self {
            host: Host::new(poller.registry().try_clone()?, 0, options),
            poller,
            events: Events::with_capacity(8),
            device,
            key: TicketKey::derive(secret),
            ticketed: None,
            pool: BufferPool::new(2 * MAX_SHARD_BYTES),
        })
    }

    /// Returns once it is durable. The same bytes may be put again; others give `Conflict`.
    pub fn put(&mut self, id: u128, bytes: &[u8]) -> Result<(), ShardError> {
        let mut buffer = self.pool.take(checked(bytes.len())?);
        buffer.copy_from_slice(bytes);
        let (shard, payload) = (ShardId::from_key(id), Arc::new(Payload::seal(buffer)));
        self.call(ShardOp::Put { shard, generation: GENERATION, payload }).map(drop)
    }

    /// The bytes in `range`, which must lie within the object. The target verifies them.
    pub fn get(&mut self, id: u128, range: Range<u32>) -> Result<Vec<u8>, ShardError> {
        let into = self.pool.take(checked(range.len())?);
        match self.call(ShardOp::Get { shard: ShardId::from_key(id), offset: range.start, into })? {
            ShardOutput::Data(buffer) => Ok(buffer.to_vec()),
            _ => unreachable!("a get gives data"),
        }
    }

    /// A missing object is no error.
    pub fn delete(&mut self, id: u128) -> Result<(), ShardError> {
        self.call(ShardOp::Delete { shard: ShardId::from_key(id), generation: GENERATION })
            .map(drop)
    }

    /// Up to 1,024 ids from `first` up, each with its object's length. Fewer means no more.
    pub fn list(&mut self, first: u128) -> Result<Vec<(u128, u32)>, ShardError> {
        match self.call(ShardOp::List { from: ShardId::from_key(first) })? {
            ShardOutput::Entries(all) => {
                Ok(all.iter().map(|it| (it.id.key(), it.data_bytes)).collect())
            }
            _ => unreachable!("a list gives entries"),
        }
    }

    fn call(&mut self, operation: ShardOp) -> Result<ShardOutput, ShardError> {
        if self.ticketed.is_none_or(|then| then.elapsed() > TICKET_REFRESH) {
            self.ticketed = Some(Instant::now());
            let expires = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + TICKET_TERM;
            self.host.present(self.key.sign(&Ticket::for_a_node(expires)));
        }
        self.host.submit(Instant::now(), self.device, operation, ());
        loop {
            let now = Instant::now();
            let due = self.host.drive(now);
            if let Some(((), result)) = self.host.poll_completion() {
                return result;
            }
            // An interrupted wait only brings the next turn sooner.
            if self.poller.poll(&mut self.events, due.map(|due| due - now)).is_ok() {
                self.events.iter().for_each(|event| self.host.handle_event(event));
            }
        }
    }
}

fn checked(bytes: usize) -> Result<usize, ShardError> {
    Some(bytes).filter(|bytes| (1..=MAX_SHARD_BYTES).contains(bytes)).ok_or(ShardError::Invalid)
}
