//! A model of a node's target and its one device.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_proto::id::{DeviceId, Generation};
use sluicefs_proto::shard::{MAX_LIST_ENTRIES, MAX_SHARD_BYTES, ShardEntry, ShardError, ShardId};
use sluicefs_proto::ticket::{Action, Ticket};

use super::{Event, Machine, World};

const BLOCK_BYTES: usize = 4096;

#[derive(Clone)]
pub enum Command {
    Put { shard: ShardId, generation: Generation, data: Arc<[u8]> },
    Get { shard: ShardId, offset: usize, length: usize },
    Delete { shard: ShardId, generation: Generation },
    List { from: ShardId },
}

#[derive(Clone)]
pub enum Reply {
    Done,
    Data(Vec<u8>),
    Entries(Vec<ShardEntry>),
}

pub type Completion = Result<Reply, ShardError>;

#[derive(Default)]
pub struct Target {
    shards: BTreeMap<ShardId, (Generation, Arc<[u8]>)>,
    pub used_bytes: u64,
    /// When it last refused a put for lack of room.
    pub last_full: Option<Duration>,
    /// Commands that have arrived and not yet taken effect.
    running: BTreeMap<u64, Command>,
    last_command: u64,
}

pub fn device_of(node: usize) -> DeviceId {
    DeviceId(0xd0 + node as u64)
}

fn footprint_bytes(data: &[u8]) -> u64 {
    data.len().next_multiple_of(BLOCK_BYTES) as u64
}

impl Command {
    fn action(&self) -> Action {
        match *self {
            Self::Put { shard, .. } => Action::Put(shard),
            Self::Get { shard, .. } => Action::Get(shard),
            Self::Delete { .. } | Self::List { .. } => Action::Manage,
        }
    }
}

impl Target {
    pub fn shards(&self) -> Vec<ShardId> {
        self.shards.keys().copied().collect()
    }

    pub fn holds(&self, shard: ShardId) -> bool {
        self.shards.contains_key(&shard)
    }

    /// Each command that was running has reached the device, or hasn't.
    pub(super) fn cut_power(&mut self, world: &World) {
        for command in std::mem::take(&mut self.running).into_values() {
            let survives = world.chance(50);
            if matches!(command, Command::Put { .. }) {
                world.count(if survives { Event::PutSurvivedCrash } else { Event::PutLostInCrash });
            }
            if survives {
                let _ = self.execute(world, command);
            }
        }
    }

    fn execute(&mut self, world: &World, command: Command) -> Completion {
        match command {
            Command::Put { shard, generation, data } => self.put(world, shard, generation, data)?,
            Command::Get { shard, offset, length } => {
                let Some((_, data)) = self.shards.get(&shard) else {
                    // Probes ask for stripe zero.
                    if shard.stripe.0 > 0 {
                        world.count(Event::GetFoundShardGone);
                    }
                    return Err(ShardError::NotFound);
                };
                let range = data.get(offset..offset + length).filter(|range| !range.is_empty());
                return Ok(Reply::Data(range.ok_or(ShardError::Invalid)?.to_vec()));
            }
            Command::Delete { shard, generation } => {
                if self.shards.get(&shard).is_some_and(|(held, _)| *held <= generation) {
                    let (held, data) = self.shards.remove(&shard).expect("it was just found");
                    self.used_bytes -= footprint_bytes(&data);
                    // Only a sweep names the generation that it listed.
                    let was_swept = held == generation;
                    world.count(if was_swept { Event::ShardSwept } else { Event::ShardCollected });
                }
            }
            Command::List { from } => {
                let entries = self.shards.range(from..).map(|(&id, (generation, data))| {
                    let data_bytes = data.len().try_into().unwrap();
                    ShardEntry { id, generation: *generation, data_bytes }
                });
                return Ok(Reply::Entries(entries.take(MAX_LIST_ENTRIES).collect()));
            }
        }
        Ok(Reply::Done)
    }

    fn put(
        &mut self,
        world: &World,
        shard: ShardId,
        generation: Generation,
        data: Arc<[u8]>,
    ) -> Result<(), ShardError> {
        if !(1..=MAX_SHARD_BYTES).contains(&data.len()) {
            return Err(ShardError::Invalid);
        }
        match self.shards.get_mut(&shard) {
            Some((_, held)) if *held != data => return Err(ShardError::Conflict),
            Some((held, _)) => *held = generation.max(*held),
            None if self.used_bytes + footprint_bytes(&data) > world.settings.capacity_bytes => {
                self.last_full = Some(world.now());
                world.count(Event::PutFoundNoSpace);
                return Err(ShardError::NoSpace);
            }
            None => {
                self.used_bytes += footprint_bytes(&data);
                self.shards.insert(shard, (generation, data));
            }
        }
        Ok(())
    }
}

impl World {
    /// Takes a command that has reached `node`. If the node crashes meanwhile, it has no answer.
    pub(super) fn serve_command(
        self: &Arc<Self>,
        node: usize,
        tickets: &[Ticket],
        command: Command,
        complete: impl FnOnce(Completion) + Send + 'static,
    ) {
        let Some(process) = self.nodes[node].process() else {
            return complete(Err(ShardError::Unreachable));
        };
        let now_ms = self.unix_time(Machine::Node(node)).as_millis().try_into().unwrap();
        if !tickets.iter().any(|ticket| ticket.allows(command.action(), now_ms)) {
            return complete(Err(ShardError::Denied));
        }
        let number = {
            let target = &mut *self.nodes[node].target.lock();
            target.last_command += 1;
            target.running.insert(target.last_command, command);
            target.last_command
        };
        let world = Arc::clone(self);
        self.spawn(process, async move {
            world.sleep(world.disk_delay(node)).await;
            let mut target = world.nodes[node].target.lock();
            let command = target.running.remove(&number).expect("a crash ends this task");
            let completion = target.execute(&world, command);
            drop(target);
            complete(completion);
        });
    }
}
