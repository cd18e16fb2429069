//! A cluster as a client sees it: who leads each group, and where the devices are.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;
use futures::future::{Either, select};
use prost::Message;
use sluicefs_fabric::transport::check_rdma;
use sluicefs_fabric::{DeviceAddress, TransportChoice};
use sluicefs_proto::id::{DeviceId, FilesystemId, GroupId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    self, Caller, Code, CreateFilesystem, Failure, GetCluster, GetSummary, Query, Request, Summary,
    query,
};
use sluicefs_proto::nvme::{Port, Transport};
use sluicefs_proto::shard::MAX_SHARD_BYTES;

use crate::environment::{Environment, LinkError, Retry};
use crate::error::{Error, Result};
use crate::lock::Mutex;
use crate::options::{Access, Options};
use crate::runtime;

/// How long one node gets to answer before another is tried. It grows, in case the leader is slow.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE_STEP: Duration = Duration::from_millis(500);
/// A map younger than this is not fetched again just because something failed.
const FRESH_MAP: Duration = Duration::from_secs(1);
/// How long calls go through a follower before the leader is tried again.
const RELAY_FOR: Duration = Duration::from_secs(20);
/// How long a node that has left a call unanswered is given no new chunks.
const SUSPECT_FOR: Duration = Duration::from_secs(3);
const MIN_CHUNK_BYTES: usize = 4 << 10;

/// A handle on a cluster. Clones share their connections.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    environment: Environment,
    options: Options,
    seeds: Vec<SocketAddr>,
    leaders: Mutex<BTreeMap<GroupId, SocketAddr>>,
    /// The followers that stand in `leaders` for one that is out of reach, and until when.
    relays: Mutex<BTreeMap<(GroupId, SocketAddr), Duration>>,
    /// When each node last left a call unanswered.
    silences: Mutex<BTreeMap<SocketAddr, Duration>>,
    /// Fires when `leaders` gains an address.
    leader_found: Event,
    map: Mutex<Arc<Map>>,
}

#[derive(Default)]
struct Map {
    fetched: Option<Duration>,
    targets: BTreeMap<DeviceId, SocketAddr>,
    voters: BTreeMap<GroupId, Vec<SocketAddr>>,
    controls: Vec<SocketAddr>,
    /// The control address of each device's node.
    owners: BTreeMap<DeviceId, SocketAddr>,
    removed: Vec<u64>,
    rdma_ports: Vec<Port>,
}

impl Cluster {
    /// Starts the client's I/O threads, which end with its last handle. Connections open lazily.
    pub fn connect(access: &Access, options: Options) -> Result<Self> {
        Self::new(runtime::start(access, &options)?, access.nodes.clone(), options)
    }

    /// A client in the given environment. `nodes` are control addresses.
    pub fn new(environment: Environment, nodes: Vec<SocketAddr>, options: Options) -> Result<Self> {
        if nodes.is_empty() {
            return Err(Error::Setup("no node's address is given; name at least one".into()));
        }
        if !(MIN_CHUNK_BYTES..=MAX_SHARD_BYTES).contains(&options.chunk_bytes) {
            return Err(Error::Setup("a chunk must be from 4 KiB to 4 MiB".into()));
        }
        let (leaders, relays, silences, leader_found, map) = Default::default();
        Ok(Self(Arc::new(Shared {
            environment,
            options,
            seeds: nodes,
            leaders,
            relays,
            silences,
            leader_found,
            map,
        })))
    }

    /// A client on the same connections whose calls give up sooner.
    pub(crate) fn with_timeout(&self, timeout: Duration) -> Self {
        let options =
            Options { timeout: timeout.min(self.options().timeout), ..self.options().clone() };
        let shorter = Self::new(self.environment().share(), self.0.seeds.clone(), options);
        shorter.expect("these settings have been checked")
    }

    /// Why no data will come over RDMA, going by the cluster's last description.
    pub fn check_rdma(&self) -> std::result::Result<(), String> {
        let (choice, map) = (self.options().transport, Arc::clone(&self.0.map.lock()));
        if choice == TransportChoice::Tcp {
            return Err("the client's config has `transport = \"tcp\"`; remove that".into());
        }
        check_rdma().map_err(|why| why.to_string())?;
        if map.rdma_ports.iter().any(|&port| choice.allows(port).unwrap_or(false)) {
            Ok(())
        } else {
            Err("no node serves RDMA; give each a `fabric` address on an RDMA device".into())
        }
    }

    /// What it runs on.
    pub fn environment(&self) -> &Environment {
        &self.0.environment
    }

    /// Its limits.
    pub fn options(&self) -> &Options {
        &self.0.options
    }

    pub(crate) fn retry(&self) -> Retry<'_> {
        Retry::new(self.environment().clock.as_ref(), self.options().timeout)
    }

    /// The nodes, their devices and the filesystems, as they are now.
    pub async fn describe(&self) -> Result<message::Cluster> {
        let cluster: message::Cluster =
            self.call(GroupId::CLUSTER, Ask::GetCluster(GetCluster {})).await?;
        let mut map = Map { fetched: Some(self.environment().clock.now()), ..Map::default() };
        let mut controls = BTreeMap::<u64, SocketAddr>::new();
        for node in cluster.nodes.iter().filter_map(|status| status.node.as_ref()) {
            controls.extend(node.control_address.parse().map(|address| (node.id, address)));
            if let Some(&control) = controls.get(&node.id) {
                map.owners.extend(node.devices.iter().map(|device| (DeviceId(device.id), control)));
            }
            if let Ok(target) = node.fabric_address.parse::<SocketAddr>() {
                let ports: Vec<Port> =
                    node.ports.iter().filter_map(|port| Port::parse(port)).collect();
                if !ports.is_empty() {
                    self.environment().shards.route(target, &ports);
                }
                map.rdma_ports.extend(ports.iter().filter(|it| it.transport == Transport::Rdma));
                map.targets.extend(node.devices.iter().map(|device| (DeviceId(device.id), target)));
            }
        }
        for filesystem in &cluster.filesystems {
            let voters = filesystem.voters.iter().filter_map(|node| controls.get(node).copied());
            map.voters.insert(GroupId(filesystem.id.into()), voters.collect());
        }
        let voters = cluster.voters.iter().filter_map(|node| controls.get(node).copied());
        map.voters.insert(GroupId::CLUSTER, voters.collect());
        map.removed.clone_from(&cluster.removed_devices);
        map.controls = controls.into_values().collect();
        *self.0.map.lock() = Arc::new(map);
        Ok(cluster)
    }

    /// The id of the filesystem of that name.
    pub async fn find_filesystem(&self, name: &str) -> Result<FilesystemId> {
        let found =
            self.describe().await?.filesystems.into_iter().find(|record| record.name == name);
        let detail = || format!("there is no filesystem named {name:?}; see `sluicefs fs list`");
        Ok(FilesystemId(found.ok_or_else(|| Failure::new(Code::NotFound, detail()))?.id))
    }

    /// Makes a filesystem. The request's nonce is filled in here.
    pub async fn create_filesystem(&self, create: CreateFilesystem) -> Result<message::Filesystem> {
        let create = CreateFilesystem { nonce: self.environment().random(), ..create };
        self.call(GroupId::CLUSTER, Ask::CreateFilesystem(create)).await
    }

    /// A filesystem's usage and placement.
    pub async fn summarize(&self, group: GroupId) -> Result<Summary> {
        self.query(group, &Caller::default(), query::Kind::GetSummary(GetSummary {})).await
    }

    /// A linearizable read of a filesystem.
    pub async fn query<T>(&self, group: GroupId, caller: &Caller, kind: query::Kind) -> Result<T>
    where
        T: TryFrom<Answer, Error = Failure>,
    {
        let query = Query { caller: Some(caller.clone()), kind: Some(kind), session: 0 };
        self.call(group, Ask::Query(query)).await
    }

    /// Asks the group's leader, wherever it is, until it answers or the timeout passes. The request
    /// may arrive more than once, so it must be safe to repeat.
    pub async fn call<T>(&self, group: GroupId, ask: Ask) -> Result<T>
    where
        T: TryFrom<Answer, Error = Failure>,
    {
        Ok(T::try_from(self.ask(group, ask).await?)?)
    }

    pub(crate) async fn ask(&self, group: GroupId, ask: Ask) -> Result<Answer> {
        let (mut retry, mut patience) = (self.retry(), FIRST_PATIENCE);
        let (mut next, mut failed, mut turn) = (None, None, 0);
        // The nodes that this call has failed to reach, and a follower that named one as the leader.
        let (mut unreached, mut relay) = (Vec::new(), None);
        loop {
            let node = self.leader(group).or(next.take()).unwrap_or_else(|| {
                // The first voter usually leads, so it is often the node that has just failed.
                turn += 1 + usize::from(Some(self.candidate(group, turn)) == failed);
                self.candidate(group, turn - 1)
            });
            let is_new_relay = relay.take() == Some(node);
            let is_relayed = is_new_relay || self.is_relay(group, node);
            let relayed = || {
                Ask::Relay(Request { ask: Some(ask.clone()), ..Request::default() }.encode_to_vec())
            };
            let cause = match self
                .ask_once(node, group, if is_relayed { relayed() } else { ask.clone() }, patience)
                .await
            {
                Some(Ok(Answer::Failure(failure))) if failure.code() == Code::NotLeader => {
                    next = failure.leader_address.parse().ok();
                    if !is_relayed && next.is_some_and(|leader| unreached.contains(&leader)) {
                        (next, relay) = (Some(node), Some(node));
                    }
                    "it knows no leader that answers".into()
                }
                Some(Ok(Answer::Failure(failure))) if failure.code() == Code::Busy => {
                    (next, relay) = (Some(node), is_new_relay.then_some(node));
                    "it is busy, or waiting for another client's lease".into()
                }
                Some(Ok(answer)) => {
                    if is_new_relay {
                        self.0
                            .relays
                            .lock()
                            .insert((group, node), self.environment().clock.now() + RELAY_FOR);
                    }
                    if self.0.leaders.lock().insert(group, node) != Some(node) {
                        self.0.leader_found.notify(usize::MAX);
                    }
                    return Ok(answer);
                }
                Some(Err(LinkError::Refused(failure))) => return Err(failure.into()),
                Some(Err(LinkError::Broken(cause))) => {
                    unreached.extend((!unreached.contains(&node)).then_some(node));
                    cause
                }
                None => {
                    unreached.extend((!unreached.contains(&node)).then_some(node));
                    patience += PATIENCE_STEP;
                    self.0.silences.lock().insert(node, self.environment().clock.now());
                    "it is silent".into()
                }
            };
            if next != Some(node) {
                failed = Some(node);
                self.0.leaders.lock().retain(|led, leader| (*led, *leader) != (group, node));
            }
            if !retry.pause().await {
                let cause = format!("{node}: {cause}");
                return Err(Error::NoAnswer { waited: self.options().timeout, cause });
            }
        }
    }

    fn is_relay(&self, group: GroupId, node: SocketAddr) -> bool {
        self.0
            .relays
            .lock()
            .get(&(group, node))
            .is_some_and(|&until| self.environment().clock.now() < until)
    }

    /// The node that last answered for the group, unless it has failed to since.
    fn leader(&self, group: GroupId) -> Option<SocketAddr> {
        self.0.leaders.lock().get(&group).copied()
    }

    /// `None` if the node is silent for `patience`, or until another call finds a leader elsewhere.
    async fn ask_once(
        &self,
        node: SocketAddr,
        group: GroupId,
        ask: Ask,
        patience: Duration,
    ) -> Option<std::result::Result<Answer, LinkError>> {
        let overtaken = async {
            loop {
                let found = self.0.leader_found.listen();
                if self.leader(group).is_some_and(|leader| leader != node) {
                    return;
                }
                found.await;
            }
        };
        let call = self.environment().metadata.call(node, group, ask);
        match self.environment().within(patience, select(call, pin!(overtaken))).await? {
            Either::Left((result, _)) => Some(result),
            Either::Right(_) => None,
        }
    }

    /// The group's voters come first. The other nodes follow, in case the votes have moved.
    fn candidate(&self, group: GroupId, turn: usize) -> SocketAddr {
        let map = Arc::clone(&self.0.map.lock());
        let mut all = map.voters.get(&group).cloned().unwrap_or_default();
        for node in self.0.seeds.iter().chain(&map.controls) {
            if !all.contains(node) {
                all.push(*node);
            }
        }
        all[turn % all.len()]
    }

    /// Where the device was when the cluster was last [described](Self::describe).
    pub fn locate(&self, device: DeviceId) -> Option<DeviceAddress> {
        let target = *self.0.map.lock().targets.get(&device)?;
        Some(DeviceAddress { target, device })
    }

    /// Whether the device's node has just left a call unanswered. Whoever has waited that out should
    /// not wait as long again to learn the same of the device.
    pub(crate) fn suspects(&self, device: DeviceId) -> bool {
        let owner = self.0.map.lock().owners.get(&device).copied();
        let silence = owner.and_then(|owner| self.0.silences.lock().get(&owner).copied());
        silence.is_some_and(|then| self.environment().clock.now() < then + SUSPECT_FOR)
    }

    /// Whether the device had been removed for good by then.
    pub fn has_removed(&self, device: DeviceId) -> bool {
        self.0.map.lock().removed.contains(&device.0)
    }

    /// Looks again for where things are, unless that has just been done.
    pub(crate) async fn refresh_map(&self) -> Result<()> {
        let fetched = self.0.map.lock().fetched;
        if fetched.is_none_or(|then| self.environment().clock.now() > then + FRESH_MAP) {
            self.describe().await?;
        }
        Ok(())
    }
}
