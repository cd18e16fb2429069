//! A host and a target, driven by real readiness events and a clock that the test holds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Poll};
use sluicefs_fabric::{
    BufferPool, DeviceAddress, Host, HostOptions, Payload, ShardOp, ShardOutput,
};
use sluicefs_proto::id::{FilesystemId, Generation, SessionId, StripeId};
use sluicefs_proto::shard::{ShardError, ShardId};
use sluicefs_proto::ticket::{Holder, Rights, SignedTicket, Ticket};

use crate::controller::{DEVICE, Target, key};
use crate::relay::Relay;

const FIRST_HOST_TOKEN: usize = 1 << 20;

pub type Outcome = Result<ShardOutput, ShardError>;

pub struct Rig {
    pub host: Host<u64>,
    pub target: Target,
    pub relay: Option<Relay>,
    pub to: DeviceAddress,
    pub now: Instant,
    /// What the latest `drive` returned.
    pub due: Option<Instant>,
    pub pool: BufferPool,
    poll: Poll,
    events: Events,
}

/// Repeats `step` until it gives a value.
pub fn wait_for<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = step() {
            return value;
        }
        assert!(Instant::now() < deadline, "the condition never came about");
    }
}

pub fn shard(stripe: u64) -> ShardId {
    ShardId { filesystem: FilesystemId(1), stripe: StripeId(stripe), chunk: 0, slice: 0 }
}

pub fn ticket(rights: Rights, stripe: u64, expires_unix_ms: u64) -> SignedTicket {
    let (filesystem, holder) = (FilesystemId(1), Holder::Session(SessionId(1)));
    let stripes = StripeId(stripe)..StripeId(stripe + 1);
    key().sign(&Ticket { filesystem, holder, rights, stripes, expires_unix_ms })
}

/// The bytes of the shard of `stripe`.
pub fn content(stripe: u64, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(stripe).fill(&mut data);
    data
}

pub fn data(outcome: Outcome) -> Vec<u8> {
    match outcome {
        Ok(ShardOutput::Data(buffer)) => buffer.to_vec(),
        other => panic!("expected data, got {other:?}"),
    }
}

impl Rig {
    pub fn without_ticket(options: HostOptions) -> Self {
        let (poll, target) = (Poll::new().unwrap(), Target::new());
        Self {
            host: Host::new(poll.registry().try_clone().unwrap(), FIRST_HOST_TOKEN, options),
            to: DeviceAddress { target: target.address, device: DEVICE },
            target,
            relay: None,
            now: Instant::now(),
            due: None,
            pool: BufferPool::new(64 << 20),
            poll,
            events: Events::with_capacity(64),
        }
    }

    pub fn new(digests: bool) -> Self {
        let mut rig = Self::without_ticket(HostOptions { digests, ..HostOptions::default() });
        rig.host.present(ticket(Rights::Node, 0, 1));
        rig
    }

    pub fn relayed(digests: bool, step_bytes: usize) -> Self {
        let mut rig = Self::new(digests);
        let relay = rig.relay.insert(Relay::new(rig.target.address, step_bytes));
        rig.to.target = relay.address;
        rig
    }

    pub fn turn(&mut self) {
        self.due = self.host.drive(self.now);
        self.relay.iter_mut().for_each(Relay::turn);
        self.target.turn(self.poll.registry());
        self.poll.poll(&mut self.events, Some(Duration::ZERO)).unwrap();
        for event in &self.events {
            self.host.handle_event(event);
            if let Some(Some(connection)) = self.target.connections.get_mut(event.token().0) {
                connection.queue.handle_event(event);
            }
        }
    }

    pub fn turn_until(&mut self, condition: impl Fn(&Self) -> bool) {
        wait_for(|| {
            self.turn();
            condition(self).then_some(())
        });
    }

    pub fn payload(&self, stripe: u64, bytes: usize) -> Arc<Payload> {
        let mut buffer = self.pool.take(bytes);
        buffer.copy_from_slice(&content(stripe, bytes));
        Arc::new(Payload::seal(buffer))
    }

    pub fn put(&self, stripe: u64, bytes: usize) -> ShardOp {
        let payload = self.payload(stripe, bytes);
        ShardOp::Put { shard: shard(stripe), generation: Generation(2), payload }
    }

    pub fn get(&self, stripe: u64, offset: u32, bytes: usize) -> ShardOp {
        ShardOp::Get { shard: shard(stripe), offset, into: self.pool.take(bytes) }
    }

    pub fn submit(&mut self, op: ShardOp, context: u64) {
        self.host.submit(self.now, self.to, op, context);
    }

    pub fn next_completion(&mut self) -> (u64, Outcome) {
        wait_for(|| {
            self.host.poll_completion().or_else(|| {
                self.turn();
                None
            })
        })
    }

    pub fn run(&mut self, op: ShardOp) -> Outcome {
        self.submit(op, u64::MAX);
        let (context, outcome) = self.next_completion();
        assert_eq!(context, u64::MAX);
        outcome
    }

    pub fn controller_count(&self) -> usize {
        self.target.tickets.len() - 1
    }
}
