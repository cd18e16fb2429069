//! Where the nodes and devices were when the cluster was last described.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_fabric::transport::check_rdma;
use sluicefs_fabric::{DeviceAddress, TransportChoice};
use sluicefs_proto::id::{DeviceId, GroupId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{self, GetCluster, Token};
use sluicefs_proto::nvme::{Port, Transport};

use super::Cluster;
use crate::error::Result;

/// A map younger than this is not fetched again just because something failed.
const FRESH_MAP: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Map {
    fetched: Option<Duration>,
    /// The description's, and the control address of each node then.
    index: u64,
    nodes: BTreeMap<u64, SocketAddr>,
    targets: BTreeMap<DeviceId, SocketAddr>,
    pub voters: BTreeMap<GroupId, Vec<SocketAddr>>,
    /// The control address of each device's node.
    pub owners: BTreeMap<DeviceId, SocketAddr>,
    removed: Vec<u64>,
    rdma_ports: Vec<Port>,
    token: Option<Token>,
}

impl Map {
    pub fn controls(&self) -> impl Iterator<Item = &SocketAddr> {
        self.nodes.values()
    }

    /// What can change while the index does not.
    fn learn_voters(&mut self, cluster: &message::Cluster) {
        let groups = cluster.filesystems.iter().map(|it| (GroupId(it.id.into()), &it.voters));
        for (group, voters) in groups.chain([(GroupId::CLUSTER, &cluster.voters)]) {
            let voters = voters.iter().filter_map(|node| self.nodes.get(node).copied());
            self.voters.insert(group, voters.collect());
        }
    }
}

impl Cluster {
    /// The nodes, their devices and the filesystems, as they are now.
    pub async fn describe(&self) -> Result<message::Cluster> {
        let cluster: message::Cluster =
            self.call(GroupId::CLUSTER, Ask::GetCluster(GetCluster::default())).await?;
        let mut map = Map { fetched: Some(self.now()), index: cluster.index, ..Map::default() };
        for node in cluster.nodes.iter().filter_map(|status| status.node.as_ref()) {
            map.nodes.extend(node.control_address.parse().map(|address| (node.id, address)));
            if let Some(&control) = map.nodes.get(&node.id) {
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
        map.learn_voters(&cluster);
        map.removed.clone_from(&cluster.removed_devices);
        map.token = cluster.token.as_deref().cloned();
        *self.0.map.lock() = Arc::new(map);
        Ok(cluster)
    }

    /// The description, perhaps with no nodes. It brings the map up to date all the same.
    pub(crate) async fn describe_briefly(&self) -> Result<message::Cluster> {
        if self.0.map.lock().fetched.is_none() {
            return self.describe().await;
        }
        let ask = Ask::GetCluster(GetCluster { without_nodes: true });
        let brief: message::Cluster = self.call(GroupId::CLUSTER, ask).await?;
        if brief.index == self.0.map.lock().index {
            let mut map = self.0.map.lock();
            let map = Arc::make_mut(&mut map);
            map.learn_voters(&brief);
            map.fetched = Some(self.now());
        } else {
            self.describe().await?;
        }
        Ok(brief)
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

    /// Where the device was when the cluster was last [described](Self::describe).
    pub fn locate(&self, device: DeviceId) -> Option<DeviceAddress> {
        let target = *self.0.map.lock().targets.get(&device)?;
        Some(DeviceAddress { target, device })
    }

    /// This client's token, as the cluster described it then. A node has none.
    pub fn token(&self) -> Option<Token> {
        self.0.map.lock().token.clone()
    }

    /// Whether the device had been removed for good by then.
    pub fn has_removed(&self, device: DeviceId) -> bool {
        self.0.map.lock().removed.contains(&device.0)
    }

    /// Looks again for where things are, unless that has just been done.
    pub(crate) async fn refresh_map(&self) -> Result<()> {
        let fetched = self.0.map.lock().fetched;
        if fetched.is_none_or(|then| self.now() > then + FRESH_MAP) {
            self.describe_briefly().await?;
        }
        Ok(())
    }
}
