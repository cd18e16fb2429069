//! A node's one device: the real shard store on memory that tears and rots, behind a model of the
//! controller, which checks tickets and keeps clients to their share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_proto::id::DeviceId;
use sluicefs_proto::nvme::{ShardCommand, decode_entries};
use sluicefs_proto::shard::{ShardEntry, ShardError};
use sluicefs_proto::ticket::{Action, Ticket};
use sluicefs_target::device::IoKind;
use sluicefs_target::{DeviceUsage, Drive, InlineStore, MemoryDevice};

use super::{Event, Machine, World};

const DEVICE_BYTES: usize = 64 << 20;
const BLOCK_BYTES: u64 = 4096;
/// Far more than any command needs.
const MAX_POLLS: usize = 100_000;

#[derive(Clone)]
pub enum Reply {
    Done,
    Data(Vec<u8>),
    Entries(Vec<ShardEntry>),
}

pub type Completion = Result<Reply, ShardError>;

pub struct Target {
    device: MemoryDevice,
    /// `None` while the power is off.
    store: Option<InlineStore>,
    /// As of the last command.
    pub usage: DeviceUsage,
    /// When it last refused a put for lack of room.
    pub last_full: Option<Duration>,
    /// The commands that have arrived, each with its completion once it has one.
    running: BTreeMap<u64, (ShardCommand, Option<Completion>)>,
    last_command: u64,
}

impl Target {
    pub fn format(id: DeviceId, seed: u64) -> Self {
        let device = MemoryDevice::with_write_cache(DEVICE_BYTES, seed);
        let store = InlineStore::new(Drive::format_device(device.clone(), id, 0).unwrap()).unwrap();
        Self {
            device,
            usage: store.usage(),
            store: Some(store),
            last_full: None,
            running: BTreeMap::new(),
            last_command: 0,
        }
    }

    pub(super) fn cut_power(&mut self, world: &World) {
        for (command, completion) in std::mem::take(&mut self.running).into_values() {
            if matches!(command, ShardCommand::Put { .. }) {
                world.count(if completion.is_some() {
                    Event::PutSurvivedCrash
                } else {
                    Event::PutTornInCrash
                });
            }
        }
        self.device.power_cycle();
        self.store = None;
    }

    /// A device that has failed stays out of use.
    pub(super) fn power_on(&mut self) {
        if self.store.is_none() && !self.usage.failed {
            let store = self.store.insert(
                InlineStore::new(Drive::open_device(self.device.clone(), 0).unwrap()).unwrap(),
            );
            self.usage = store.usage();
            assert!(!self.usage.failed, "a power cut has ruined a store");
        }
    }

    /// Inverts a byte somewhere in the part that shards are put in first.
    pub fn rot(&self, world: &World) {
        let start = DEVICE_BYTES as u64 - self.usage.capacity_bytes;
        let offset = start + world.pick(0..self.usage.used_bytes + BLOCK_BYTES);
        self.device.flip_byte(offset.try_into().unwrap());
    }

    pub fn fail(&mut self) {
        self.usage.failed = true;
        for kind in [IoKind::Read, IoKind::Write, IoKind::Flush] {
            self.device.fail(kind, Some(std::io::ErrorKind::Other));
        }
    }

    /// Carries a command out at once, for a check.
    pub fn execute(&mut self, command: ShardCommand) -> Completion {
        let number = self.submit(command, &[]);
        self.finish(number)
    }

    fn submit(&mut self, command: ShardCommand, sent: &[u8]) -> u64 {
        self.last_command += 1;
        self.running.insert(
            self.last_command,
            (command, self.store.is_none().then_some(Err(ShardError::DeviceFailed))),
        );
        self.store.iter_mut().for_each(|store| store.submit(self.last_command, command, sent));
        self.last_command
    }

    fn poll(&mut self) {
        let Some(store) = &mut self.store else { return };
        if let Some((number, result)) = store.poll() {
            let (command, completion) = self.running.get_mut(&number).expect("it was submitted");
            *completion = Some(result.map(|reply| match (*command, &reply.buffer) {
                (ShardCommand::Get { .. }, Some(buffer)) => {
                    Reply::Data(buffer[reply.data].to_vec())
                }
                (ShardCommand::List { from }, Some(buffer)) => Reply::Entries(
                    decode_entries(&buffer[reply.data], reply.entries as usize, from).unwrap(),
                ),
                _ => Reply::Done,
            }));
        }
        self.usage =
            DeviceUsage { failed: self.usage.failed || store.usage().failed, ..store.usage() };
    }

    fn finish(&mut self, number: u64) -> Completion {
        for _ in 0..MAX_POLLS {
            if self.running[&number].1.is_some() {
                return self
                    .running
                    .remove(&number)
                    .and_then(|(_, completion)| completion)
                    .expect("it was just seen");
            }
            self.poll();
        }
        panic!("the store never answers {:?}", self.running[&number].0);
    }
}

impl World {
    /// What clients may yet put on the node's device.
    pub(super) fn free_bytes(&self, usage: DeviceUsage) -> u64 {
        self.capacity_bytes.lock().saturating_sub(usage.used_bytes)
    }

    /// Takes a command that has reached `node`. If the node crashes meanwhile, it has no answer.
    pub(super) fn serve_command(
        self: &Arc<Self>,
        (node, device): (usize, DeviceId),
        tickets: &[Ticket],
        (command, sent): (ShardCommand, &[u8]),
        complete: impl FnOnce(Completion) + Send + 'static,
    ) {
        let mut target = self.nodes[node].target.lock();
        let Some(process) = self.nodes[node].process().filter(|_| target.usage.id == device) else {
            return complete(Err(ShardError::Unreachable));
        };
        let now_ms = self.unix_time(Machine::Node(node)).as_millis().try_into().unwrap();
        let may = |action| tickets.iter().any(|ticket| ticket.allows(action, now_ms));
        let (action, put_bytes) = match command {
            ShardCommand::Put { shard, data_bytes, .. } => (Action::Put(shard), data_bytes),
            ShardCommand::Get { shard, .. } => (Action::Get(shard), 0),
            ShardCommand::Delete { .. } | ShardCommand::List { .. } => (Action::Manage, 0),
        };
        if !may(action) {
            return complete(Err(ShardError::Denied));
        }
        if u64::from(put_bytes) > self.free_bytes(target.usage) && !may(Action::Manage) {
            target.last_full = Some(self.now());
            self.count(Event::PutFoundNoSpace);
            return complete(Err(ShardError::NoSpace));
        }
        // A crash may find it at any step.
        let number = target.submit(command, sent);
        (0..self.pick(0..12)).for_each(|_| target.poll());
        let world = Arc::clone(self);
        self.spawn(process, async move {
            world.sleep(world.disk_delay(node)).await;
            let completion = {
                let mut target = world.nodes[node].target.lock();
                if target.usage.id == device {
                    target.finish(number)
                } else {
                    Err(ShardError::Unreachable)
                }
            };
            event_of(command, &completion).into_iter().for_each(|event| world.count(event));
            complete(completion);
        });
    }
}

fn event_of(command: ShardCommand, completion: &Completion) -> Option<Event> {
    Some(match (command, completion) {
        // Probes ask for stripe zero.
        (ShardCommand::Get { shard, .. }, Err(ShardError::NotFound)) if shard.stripe.0 > 0 => {
            Event::GetFoundShardGone
        }
        (ShardCommand::Get { .. }, Err(ShardError::Corrupt)) => Event::GetFoundRot,
        (ShardCommand::Put { shard, .. }, Ok(_)) if shard.slice > 0 => Event::SliceStored,
        // Only a sweep names the generation that it listed.
        (ShardCommand::Delete { generation, .. }, Ok(_)) if generation.0 < u32::MAX => {
            Event::ShardSwept
        }
        (ShardCommand::Delete { .. }, Ok(_)) => Event::ShardCollected,
        _ => return None,
    })
}
