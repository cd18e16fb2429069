//! The seeded faults, and a record of whom they hindered and when.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use sluicefs_proto::limits::{LEASE_TERM, SESSION_TERM};

use crate::world::{FILESYSTEM_GROUP, GROUPS, Machine, Weather, World};

/// New faults start for this long.
const SEASON: Duration = Duration::from_secs(40);
/// What an election, or noticing that a node is back, may add to a fault.
const RECOVERY: Duration = Duration::from_secs(2);
const SAMPLE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Faults {
    /// When the last fault ended. `None` while there may be more.
    ended: Option<Duration>,
    episodes: Vec<(Range<Duration>, Vec<Machine>)>,
    /// When each fault began that struck the filesystem's leader.
    depositions: Vec<Duration>,
}

impl World {
    pub fn faults_ended(&self) -> Option<Duration> {
        self.faults.lock().ended
    }

    /// From now on no call is cancelled, and the checks begin no new round.
    pub fn end_faults(&self) {
        self.note(format_args!("the faults are over"));
        self.faults.lock().ended = Some(self.now());
    }

    /// For how long since `since` the client was owed no service: it was at fault itself, or more
    /// than one node was.
    pub fn hindered(&self, side: usize, since: Duration) -> Duration {
        let (faults, now) = (self.faults.lock(), self.now());
        let is_hindered = |moment: &Duration| {
            let active = faults.episodes.iter().filter(|(time, _)| time.contains(moment));
            let mut nodes = BTreeSet::new();
            active.flat_map(|(_, machines)| machines).any(|machine| match *machine {
                Machine::Node(node) => nodes.insert(node) && nodes.len() > 1,
                other => other == Machine::Client(side),
            })
        };
        let moments = (0..).map(|step| since + SAMPLE * step).take_while(|moment| *moment < now);
        moments.filter(is_hindered).map(|_| SAMPLE).sum()
    }

    /// What the loss of leaders since `since` may have cost: for each an election, and then a wait for the
    /// leases of any client that has died.
    pub fn cost_of_depositions(&self, since: Duration) -> Duration {
        self.faults
            .lock()
            .depositions
            .iter()
            .filter(|&&then| then >= since)
            .map(|_| RECOVERY + LEASE_TERM)
            .sum()
    }

    pub fn begin_episode(&self, what: &str, machines: Vec<Machine>, duration: Duration) {
        self.note(format_args!("FAULT for {duration:?}: {what} {machines:?}"));
        let now = self.now();
        if self.leader(FILESYSTEM_GROUP).is_some_and(|node| machines.contains(&Machine::Node(node)))
        {
            self.faults.lock().depositions.push(now);
        }
        self.faults.lock().episodes.push((now..now + duration + RECOVERY, machines));
    }

    pub fn begin_lasting_episode(&self, what: &str, node: usize) {
        self.begin_episode(what, vec![Machine::Node(node)], Duration::from_secs(1 << 30));
    }

    /// Usually a leader, since followers are seldom missed.
    pub fn victim(&self) -> usize {
        let leader = self.leader(FILESYSTEM_GROUP).filter(|_| self.chance(50));
        leader.unwrap_or_else(|| {
            self.members().nth(self.index(self.members().count())).expect("it was counted")
        })
    }
}

/// Returns once the last fault is over and everything runs again.
pub async fn inflict(world: &Arc<World>) {
    // On a slower network a client never makes files fast enough to write them behind.
    let delays = if world.settings.is_bulk() { [200, 500, 1000] } else { [500, 5000, 20_000] };
    let usual = Weather {
        loss: world.pick(0..3) * 3,
        duplication: world.pick(0..3) * 20,
        stragglers: world.pick(0..3) * 2,
        max_delay_us: delays[world.index(3)],
    };
    world.network.lock().weather = usual;
    let end = world.now() + SEASON;
    // With one lane faults never overlap, so most of them excuse no failure.
    let lanes = (0..world.pick(1..4)).map(|_| async move {
        while world.now() < end {
            world.sleep(world.millis(0..3000)).await;
            strike(world, usual).await;
        }
    });
    join_all(lanes).await;
    world.network.lock().weather = Weather::FAIR;
    world.end_faults();
}

async fn strike(world: &Arc<World>, usual: Weather) {
    let brief = world.millis(50..5000);
    let past_term = SESSION_TERM + world.millis(0..8000);
    let duration = if world.chance(6) { past_term } else { brief };
    let (node, side) = (world.victim(), world.index(2));
    match world.pick(0..if world.settings.loses_hosts { 120 } else { 100 }) {
        100.. => {
            world.destroy_client(side);
            world.sleep(world.millis(0..1500)).await;
            world.start_client(side);
        }
        0..22 => crash_nodes(world, vec![node], duration).await,
        22..30 => crash_nodes(world, (0..world.nodes.len()).collect(), duration).await,
        30..38 => {
            let disk = world.nodes[node].disk(GROUPS[usize::from(world.chance(90))]);
            let fuse_time = Duration::from_secs(2);
            world.begin_episode("a fuse in", vec![Machine::Node(node)], fuse_time);
            disk.cut_power_after(world.pick(0..60), world.pick(0..u64::MAX));
            world.sleep(fuse_time).await;
            crash_nodes(world, vec![node], brief).await;
        }
        38..46 => {
            world.begin_episode("slow disks in", vec![Machine::Node(node)], brief);
            *world.nodes[node].slowdowns.lock() += 1;
            world.sleep(brief).await;
            *world.nodes[node].slowdowns.lock() -= 1;
        }
        46..51 => {
            if let Some(process) = world.nodes[node].process() {
                world.begin_episode("a pause of", vec![Machine::Node(node)], duration);
                world.executor.pause(process, duration).await;
            }
        }
        51..61 => isolate(world, Machine::Node(node), duration).await,
        61..68 => isolate(world, Machine::Client(side), duration).await,
        68..71 => {
            let (client, node) = (Machine::Client(side), Machine::Node(node));
            world.begin_episode("a cut between a client and", vec![node], duration);
            world.cut(&[(client, node), (node, client)][..1 + world.index(2)], duration).await;
        }
        71..76 => split(world, duration).await,
        76..85 => {
            world.begin_episode("a storm over", world.machines(), brief);
            let (loss, max_delay_us) = (world.pick(20..250), world.pick(1000..200_000));
            world.network.lock().weather =
                Weather { loss, duplication: 200, stragglers: 50, max_delay_us };
            world.sleep(brief).await;
            world.network.lock().weather = usual;
        }
        85..94 => {
            world.crash_client(side);
            world.sleep(world.millis(0..1500)).await;
            world.start_client(side);
        }
        _ => {
            let duration = if world.chance(50) { past_term } else { brief };
            world.begin_episode("a pause of", vec![Machine::Client(side)], duration);
            world.pause_client(side, duration).await;
        }
    }
}

async fn crash_nodes(world: &Arc<World>, nodes: Vec<usize>, duration: Duration) {
    world.begin_episode("a crash of", nodes.iter().copied().map(Machine::Node).collect(), duration);
    for &node in &nodes {
        world.crash_node(node);
        // A fuse that was set while the node was down must not outlast the fault.
        GROUPS.iter().for_each(|&group| world.nodes[node].disk(group).cut_power(0));
    }
    world.sleep(duration).await;
    nodes.iter().for_each(|&node| world.start_node(node));
}

/// Cuts one machine off: in both directions, or in one.
async fn isolate(world: &Arc<World>, machine: Machine, duration: Duration) {
    let mut directions = world.directions_of(machine);
    match world.index(3) {
        0 => directions.retain(|(from, _)| *from == machine),
        1 => directions.retain(|(_, to)| *to == machine),
        _ => {}
    }
    world.begin_episode("the isolation of", vec![machine], duration);
    world.cut(&directions, duration).await;
}

/// Parts all the machines in two, or cuts directions at random.
async fn split(world: &Arc<World>, duration: Duration) {
    let machines = world.machines();
    let half: Vec<Machine> = machines.iter().copied().filter(|_| world.chance(50)).collect();
    let is_clean = world.chance(50);
    let mut directions: Vec<_> =
        machines.iter().flat_map(|&from| machines.iter().map(move |&to| (from, to))).collect();
    directions.retain(|(from, to)| {
        from != to
            && if is_clean { half.contains(from) != half.contains(to) } else { world.chance(25) }
    });
    world.begin_episode("a partition among", machines, duration);
    world.cut(&directions, duration).await;
}
