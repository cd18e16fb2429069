//! A group under virtual time, with checks that run on every output.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_raft::{
    Error, LogWrite, MAX_MESSAGE_BYTES, Members, Output, Refusal, Replica, ReplicaConfig,
};

use crate::doubles::Disk;
use crate::machine;

/// Time moves in steps. A message or a write takes at least one.
pub const STEPS_PER_TICK: u64 = 10;
const DEADLINE_STEPS: u64 = 600 * STEPS_PER_TICK;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// With the count of commands that the proposal made, or that the read saw.
    Done(u64),
    Aborted,
}

#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub loss_percent: u8,
    pub duplicate_percent: u8,
    pub max_delay_steps: u64,
    pub max_write_steps: u64,
}

pub struct Node {
    pub config: ReplicaConfig,
    pub disk: Disk,
    pub replica: Option<Replica>,
    pub is_isolated: bool,
    /// The disk does nothing before this step.
    pub disk_busy_until: u64,
    pub writes: Vec<LogWrite>,
    power_cuts: u64,
    /// For each unanswered token, the highest count that any caller had seen when it was accepted.
    requests: BTreeMap<u64, u64>,
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub faults: Faults,
    pub rng: fastrand::Rng,
    pub now: u64,
    pub outcomes: BTreeMap<u64, Outcome>,
    pub messages_sent: u64,
    /// The highest count that a caller has been told.
    pub seen_count: u64,
    members: Members,
    network: BTreeMap<(u64, u64), (usize, usize, Vec<u8>)>,
    last_token: u64,
    leaders: BTreeMap<u64, usize>,
    digests: BTreeMap<u64, u64>,
    replies: BTreeSet<u64>,
    trace: DefaultHasher,
}

pub fn id(node: usize) -> NodeId {
    NodeId(node as u64 + 1)
}

/// Settings under which a few dozen commands cause checkpoints, trims and snapshots.
pub fn tiny(config: &mut ReplicaConfig) {
    config.checkpoint_entries = 12;
    config.retained_entries = 5;
    config.snapshot_piece_bytes = 400;
    config.snapshot_timeout_ticks = 30;
}

impl Node {
    fn new(config: ReplicaConfig) -> Self {
        Self {
            config,
            disk: Disk::default(),
            replica: None,
            is_isolated: false,
            disk_busy_until: 0,
            writes: Vec::new(),
            power_cuts: 0,
            requests: BTreeMap::new(),
        }
    }
}

impl Cluster {
    /// Starts a node that is no member yet.
    pub fn add_node(&mut self) -> usize {
        let node = self.nodes.len();
        self.nodes
            .push(Node::new(ReplicaConfig { node: id(node), ..self.nodes[0].config.clone() }));
        self.start(node);
        node
    }

    pub fn new(seed: u64, voters: usize, tune: impl Fn(&mut ReplicaConfig)) -> Self {
        Self::with_learners(seed, voters, 0, tune)
    }

    pub fn with_learners(
        seed: u64,
        voters: usize,
        learners: usize,
        tune: impl Fn(&mut ReplicaConfig),
    ) -> Self {
        let nodes = (0..voters + learners).map(|node| {
            let mut config = ReplicaConfig::new(GroupId(7), id(node), seed);
            tune(&mut config);
            Node::new(config)
        });
        let mut cluster = Self {
            nodes: nodes.collect(),
            faults: Faults::default(),
            rng: fastrand::Rng::with_seed(seed),
            now: 0,
            outcomes: BTreeMap::new(),
            messages_sent: 0,
            seen_count: 0,
            members: Members {
                voters: (0..voters).map(id).collect(),
                learners: (voters..voters + learners).map(id).collect(),
            },
            network: BTreeMap::new(),
            last_token: 0,
            leaders: BTreeMap::new(),
            digests: BTreeMap::new(),
            replies: BTreeSet::new(),
            trace: DefaultHasher::new(),
        };
        (0..voters + learners).for_each(|node| cluster.start(node));
        cluster
    }

    pub fn start(&mut self, node: usize) {
        let Node { config, disk, replica: replica @ None, .. } = &mut self.nodes[node] else {
            return;
        };
        let founders = (disk.installs() == 0).then(|| self.members.clone());
        let (config, log, state) = (config.clone(), disk.log(), disk.state());
        let opened = if node < self.members.voters.len() + self.members.learners.len() {
            Replica::open(config, log, state, machine::apply, founders)
        } else {
            Replica::join(config, log, state, machine::apply)
        };
        match opened {
            Ok(opened) => *replica = Some(opened),
            Err(error) => self.handle_error(node, &error),
        }
    }

    pub fn crash(&mut self, node: usize) {
        self.nodes[node].disk.cut_power(self.rng.u64(..));
        self.take_down(node);
    }

    fn handle_error(&mut self, node: usize, error: &Error) {
        let Node { disk, power_cuts, config, .. } = &self.nodes[node];
        assert!(disk.power_cuts() > *power_cuts, "seed {}, node {node}: {error}", config.seed);
        self.take_down(node);
    }

    fn take_down(&mut self, node: usize) {
        let node = &mut self.nodes[node];
        node.power_cuts = node.disk.power_cuts();
        node.replica = None;
        node.writes.clear();
        node.requests.clear();
    }

    pub fn replica(&mut self, node: usize) -> &mut Replica {
        self.nodes[node].replica.as_mut().expect("the node is up")
    }

    /// The reachable node that leads in the highest term.
    pub fn leader(&self) -> Option<usize> {
        let up = self.nodes.iter().enumerate().filter(|(_, node)| !node.is_isolated);
        let replicas = up.filter_map(|(at, node)| Some((at, node.replica.as_ref()?)));
        replicas.filter(|(_, r)| r.is_leader()).max_by_key(|(_, r)| r.term()).map(|(at, _)| at)
    }

    pub fn await_leader(&mut self) -> usize {
        self.run_until("a leader", |cluster| cluster.leader().is_some());
        self.leader().unwrap()
    }

    pub fn propose(&mut self, node: usize, command: Vec<u8>) -> Result<u64, Refusal> {
        self.request(node, |replica, token| replica.propose(token, command))
    }

    pub fn read(&mut self, node: usize) -> Result<u64, Refusal> {
        self.request(node, Replica::read)
    }

    fn request(
        &mut self,
        node: usize,
        ask: impl FnOnce(&mut Replica, u64) -> Result<(), Refusal>,
    ) -> Result<u64, Refusal> {
        self.last_token += 1;
        let token = self.last_token;
        ask(self.replica(node), token)?;
        self.nodes[node].requests.insert(token, self.seen_count);
        Ok(token)
    }

    pub fn await_outcome(&mut self, token: u64) -> Outcome {
        self.run_until("an outcome", |cluster| cluster.outcomes.contains_key(&token));
        self.outcomes[&token]
    }

    /// Commits a command, retrying through changes of leader.
    pub fn commit(&mut self, command: &[u8]) {
        for _ in 0..20 {
            let leader = self.await_leader();
            let token = self.propose(leader, command.to_vec()).unwrap();
            if self.await_outcome(token) != Outcome::Aborted {
                return;
            }
        }
        panic!("no leader lasts long enough to commit");
    }

    pub fn commit_rows(&mut self, rows: usize) {
        for row in 0..rows {
            self.commit(&machine::put(&format!("row{row:04}"), [b'v'; 40]));
        }
    }

    /// Ends all faults, and checks that every replica comes to hold the same rows.
    pub fn heal_and_compare(&mut self) {
        self.faults = Faults::default();
        for node in &mut self.nodes {
            (node.is_isolated, node.disk_busy_until) = (false, 0);
        }
        (0..self.nodes.len()).for_each(|node| self.start(node));
        self.commit(b"");
        let count = self.seen_count;
        self.run_until("equal replicas with every token answered", |cluster| {
            let digest = |node: &Node| node.replica.as_ref().unwrap().digest().unwrap();
            let first = digest(&cluster.nodes[0]);
            cluster.nodes.iter().all(|node| digest(node) == first && node.requests.is_empty())
        });
        let rows = machine::all_rows(self.replica(0));
        for node in 0..self.nodes.len() {
            assert!(machine::all_rows(self.replica(node)) == rows, "node {node} differs");
            assert!(machine::count(self.replica(node)) >= count);
        }
    }

    pub fn run_until(&mut self, what: &str, done: impl Fn(&Self) -> bool) {
        let deadline = self.now + DEADLINE_STEPS;
        while !done(self) {
            assert!(self.now < deadline, "seed {}: waited for {what}", self.nodes[0].config.seed);
            self.step();
        }
    }

    pub fn run_ticks(&mut self, ticks: u64) {
        (0..ticks * STEPS_PER_TICK).for_each(|_| self.step());
    }

    /// A hash of every output so far, and of its time.
    pub fn trace(&self) -> u64 {
        self.trace.finish()
    }

    pub fn step(&mut self) {
        self.now += 1;
        while let Some(due) = self.network.first_entry().filter(|due| due.key().0 <= self.now) {
            let (from, to, message) = due.remove();
            if !self.nodes[to].is_isolated
                && let Some(replica) = &mut self.nodes[to].replica
                && let Err(error) = replica.handle_message(id(from), &message)
            {
                self.handle_error(to, &error);
            }
        }
        for node in 0..self.nodes.len() {
            if let Err(error) = self.step_node(node) {
                self.handle_error(node, &error);
            } else if self.nodes[node].disk.power_cuts() > self.nodes[node].power_cuts {
                self.take_down(node);
            }
        }
    }

    fn step_node(&mut self, at: usize) -> sluicefs_raft::Result<()> {
        let node = &mut self.nodes[at];
        let Some(replica) = &mut node.replica else { return Ok(()) };
        if node.disk_busy_until <= self.now && !node.writes.is_empty() {
            let writes: Vec<_> =
                node.writes.drain(..self.rng.usize(1..=node.writes.len())).collect();
            node.disk.log().write_all(&writes)?;
            replica.handle_persisted(writes[writes.len() - 1].number());
            node.disk_busy_until = self.now + self.rng.u64(0..=self.faults.max_write_steps);
        }
        if (self.now + at as u64).is_multiple_of(STEPS_PER_TICK) {
            replica.tick();
        }
        let mut out = Vec::new();
        replica.drive(&mut out)?;

        if replica.is_leader() {
            assert_eq!(*self.leaders.entry(replica.term()).or_insert(at), at, "two leaders");
        }
        let (index, digest) = replica.digest()?;
        assert_eq!(*self.digests.entry(index).or_insert(digest), digest, "entry {index} differs");
        out.into_iter().try_for_each(|output| self.handle_output(at, output))
    }

    fn handle_output(&mut self, at: usize, output: Output) -> sluicefs_raft::Result<()> {
        (self.now, at).hash(&mut self.trace);
        match output {
            Output::Send { to, message } => self.send(at, to, message),
            Output::Persist(write) => {
                (write.number(), write.head()).hash(&mut self.trace);
                self.nodes[at].writes.push(write);
            }
            Output::Applied { token, reply } => {
                let count = machine::decode_count(&reply);
                assert!(self.replies.insert(count), "two commands were number {count}");
                self.answer(at, token, Outcome::Done(count));
            }
            Output::Readable { token } => {
                let count = self.replica(at).with_rows(machine::count_in)?;
                self.answer(at, token, Outcome::Done(count));
            }
            Output::Aborted { token } => self.answer(at, token, Outcome::Aborted),
        }
        Ok(())
    }

    fn answer(&mut self, at: usize, token: u64, outcome: Outcome) {
        let seen_before = self.nodes[at].requests.remove(&token).expect("one answer a token");
        if let Outcome::Done(count) = outcome {
            assert!(count >= seen_before, "saw {count} commands after a caller saw {seen_before}");
            self.seen_count = self.seen_count.max(count);
        }
        (token, self.seen_count).hash(&mut self.trace);
        self.outcomes.insert(token, outcome);
    }

    fn send(&mut self, from: usize, to: NodeId, message: Vec<u8>) {
        assert!(message.len() <= MAX_MESSAGE_BYTES);
        message.hash(&mut self.trace);
        if self.nodes[from].is_isolated || self.rng.u8(..100) < self.faults.loss_percent {
            if self.rng.u8(..4) == 0 {
                self.replica(from).handle_unreachable(to);
            }
            return;
        }
        let to = usize::try_from(to.0 - 1).unwrap();
        let is_duplicated = self.rng.u8(..100) < self.faults.duplicate_percent;
        // A duplicate may come much later, even after a restart or an election.
        for slowness in [1, 20].into_iter().take(1 + usize::from(is_duplicated)) {
            self.messages_sent += 1;
            let due = self.now + 1 + self.rng.u64(0..=self.faults.max_delay_steps * slowness);
            self.network.insert((due, self.messages_sent), (from, to, message.clone()));
        }
    }
}
