//! A host that tests can block on, and the targets that it talks to.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluicefs_fabric::{
    BufferPool, DeviceAddress, Host, HostOptions, Payload, ShardOp, ShardOutput,
};
use sluicefs_proto::id::{FilesystemId, Generation, SessionId, StripeId};
use sluicefs_proto::shard::{ShardEntry, ShardError, ShardId};
use sluicefs_proto::ticket::{Holder, Rights, Ticket, TicketKey};
use sluicefs_target::{Drive, FormatOptions, Target, TargetConfig};

pub const CLUSTER: u128 = 0xc1;
pub const DEADLINE: Duration = Duration::from_secs(60);

pub type Answer = Result<ShardOutput, ShardError>;

pub fn key() -> TicketKey {
    TicketKey::derive(b"the cluster's secret")
}

pub fn config() -> TargetConfig {
    TargetConfig::new(SocketAddr::from(([127, 0, 0, 1], 0)), key())
}

pub fn memory_drive(mib: usize) -> Drive {
    Drive::memory(mib << 20).unwrap()
}

pub fn creating(bytes: u64) -> FormatOptions {
    FormatOptions { cluster: CLUSTER, create_bytes: Some(bytes), force: false }
}

pub fn file_drive(path: &Path, mib: u64) -> Drive {
    Drive::format(path, &creating(mib << 20)).unwrap()
}

pub fn address(target: &Target, device: usize) -> DeviceAddress {
    DeviceAddress { target: target.local_addr(), device: target.usage()[device].id }
}

/// For filesystem 1 and stripes 10 to 19.
pub fn ticket(rights: Rights) -> Ticket {
    Ticket {
        filesystem: FilesystemId(1),
        holder: Holder::Session(SessionId(1)),
        rights,
        stripes: StripeId(10)..StripeId(20),
        expires_unix_ms: u64::MAX,
    }
}

pub fn shard(stripe: u64) -> ShardId {
    ShardId { filesystem: FilesystemId(1), stripe: StripeId(stripe), chunk: 0, slice: 0 }
}

pub fn data(seed: u64, bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

pub fn payload(data: &[u8]) -> Arc<Payload> {
    let mut buffer = BufferPool::new(0).take(data.len());
    buffer.copy_from_slice(data);
    Arc::new(Payload::seal(buffer))
}

pub fn put(shard: ShardId, data: &[u8]) -> ShardOp {
    ShardOp::Put { shard, generation: Generation(1), payload: payload(data) }
}

pub fn get(shard: ShardId, offset: usize, length: usize) -> ShardOp {
    ShardOp::Get {
        shard,
        offset: offset.try_into().unwrap(),
        into: BufferPool::new(0).take(length),
    }
}

pub fn delete(shard: ShardId) -> ShardOp {
    ShardOp::Delete { shard, generation: Generation(1) }
}

pub fn bytes_of(answer: Answer) -> Result<Vec<u8>, ShardError> {
    answer.map(|output| match output {
        ShardOutput::Data(buffer) => buffer.to_vec(),
        other => panic!("a get gave {other:?}"),
    })
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub struct Client {
    poller: mio::Poll,
    pub host: Host<usize>,
}

impl Client {
    /// With no ticket.
    pub fn stranger(digests: bool) -> Self {
        let poller = mio::Poll::new().unwrap();
        let options = HostOptions {
            digests,
            connect_timeout: DEADLINE,
            stall_timeout: DEADLINE,
            ..HostOptions::default()
        };
        Self { host: Host::new(poller.registry().try_clone().unwrap(), 0, options), poller }
    }

    pub fn holding(ticket: &Ticket) -> Self {
        let mut client = Self::stranger(true);
        client.host.present(key().sign(ticket));
        client
    }

    pub fn node() -> Self {
        Self::holding(&ticket(Rights::Node))
    }

    /// Submits all at once, and returns the answers in the same order.
    pub fn run(
        &mut self,
        operations: impl IntoIterator<Item = (DeviceAddress, ShardOp)>,
    ) -> Vec<Answer> {
        let mut answers = Vec::new();
        for (to, operation) in operations {
            self.host.submit(Instant::now(), to, operation, answers.len());
            answers.push(None);
        }
        let (deadline, mut events) = (Instant::now() + DEADLINE, mio::Events::with_capacity(16));
        loop {
            let now = Instant::now();
            assert!(now < deadline, "the operations did not finish");
            let due = self.host.drive(now).map_or(deadline, |due| due.min(deadline));
            while let Some((at, answer)) = self.host.poll_completion() {
                answers[at] = Some(answer);
            }
            if answers.iter().all(Option::is_some) {
                return answers.into_iter().flatten().collect();
            }
            if self.poller.poll(&mut events, Some(due.saturating_duration_since(now))).is_ok() {
                events.iter().for_each(|event| self.host.handle_event(event));
            }
        }
    }

    pub fn call(&mut self, to: DeviceAddress, operation: ShardOp) -> Answer {
        self.run([(to, operation)]).remove(0)
    }

    pub fn error(&mut self, to: DeviceAddress, operation: ShardOp) -> Option<ShardError> {
        self.call(to, operation).err()
    }

    pub fn list(&mut self, to: DeviceAddress, from: ShardId) -> Vec<ShardEntry> {
        match self.call(to, ShardOp::List { from }) {
            Ok(ShardOutput::Entries(entries)) => entries,
            other => panic!("a list gave {other:?}"),
        }
    }

    /// Puts a shard of `bytes`, and reads it back.
    pub fn check_round_trip(&mut self, to: DeviceAddress, stripe: u64, bytes: usize) {
        let data = data(stripe, bytes);
        self.call(to, put(shard(stripe), &data)).unwrap();
        assert!(bytes_of(self.call(to, get(shard(stripe), 0, bytes))).unwrap() == data);
    }
}
