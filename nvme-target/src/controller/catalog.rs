//! What all of a target's controllers share: its subsystems, its limits and the table of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sluicefs_fabric::target::TargetOptions;
use sluicefs_proto::message::Volume;
use sluicefs_proto::nvme::{
    Completion, ConnectParameter, DISCOVERY_NQN, MAX_CONTROLLER_ID, Port, SHARD_SUBSYSTEM_NQN,
    Status,
};
use sluicefs_proto::ticket::TicketKey;
use sluicefs_proto::volume::VOLUME_BLOCK_BYTES;

use super::devices::Devices;
use super::gate::Gate;
use super::shared::{Controller, HostName};
use crate::VolumeInfo;
use crate::volume::{Export, Namespace};

/// What a host connects to.
pub(super) enum Subsystem {
    /// A namespace for each device, for the holders of tickets.
    Shards,
    /// The list of the volumes that the host may use.
    Discovery,
    Volume(Arc<Export>),
}

pub(crate) struct Catalog {
    pub ticket_key: TicketKey,
    pub queue: TargetOptions,
    pub stall_timeout: Duration,
    pub ports: Vec<Port>,
    pub devices: Devices,
    pub gate: Gate,
    /// Locked only to connect and to disconnect.
    controllers: Mutex<Controllers>,
    /// Locked for those, and by each volume's admin queues once a tick.
    volumes: Mutex<Volumes>,
}

#[derive(Default)]
struct Volumes {
    by_nqn: BTreeMap<String, Arc<Export>>,
    /// Until the devices' volumes have been found, hosts are asked to try again.
    is_open: bool,
    generation: u64,
}

#[derive(Default)]
struct Controllers {
    by_id: BTreeMap<u16, Arc<Controller>>,
    last_id: u16,
}

impl Subsystem {
    pub fn namespace(&self) -> Option<&Arc<Namespace>> {
        match self {
            Self::Volume(export) => Some(&export.namespace),
            Self::Shards | Self::Discovery => None,
        }
    }

    /// A volume is the same only while its secrets are.
    pub fn is_the_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Shards, Self::Shards) | (Self::Discovery, Self::Discovery) => true,
            (Self::Volume(one), Self::Volume(other)) => {
                Arc::ptr_eq(&one.namespace, &other.namespace)
                    && one.host_secret == other.host_secret
                    && one.controller_secret == other.controller_secret
            }
            _ => false,
        }
    }
}

impl Catalog {
    pub fn new(ticket_key: TicketKey, stall_timeout: Duration, ports: Vec<Port>) -> Self {
        let (queue, devices, gate, controllers, volumes) = Default::default();
        Self { ticket_key, queue, stall_timeout, ports, devices, gate, controllers, volumes }
    }

    pub fn open_volumes(&self) {
        self.volumes.lock().is_open = true;
    }

    pub fn volumes(&self) -> Vec<VolumeInfo> {
        let describe = |export: &Arc<Export>| {
            let Namespace { id, name, blocks, device, backing, .. } = &*export.namespace;
            let (size_bytes, access) = (blocks * VOLUME_BLOCK_BYTES, Some(export.access.clone()));
            let volume = Volume {
                id: *id,
                name: name.clone(),
                size_bytes,
                access,
                backing: (*backing).into(),
            };
            VolumeInfo { volume, device: self.devices.get(*device).id }
        };
        self.volumes.lock().by_nqn.values().map(describe).collect()
    }

    pub fn export_of(&self, id: u64) -> Option<Arc<Export>> {
        self.volumes.lock().by_nqn.values().find(|export| export.namespace.id == id).cloned()
    }

    pub fn publish(&self, export: Export) {
        let mut volumes = self.volumes.lock();
        volumes.generation += 1;
        volumes.by_nqn.insert(export.namespace.nqn.clone(), Arc::new(export));
    }

    /// Its controllers end within two ticks.
    pub fn withdraw(&self, id: u64) -> Option<Arc<Namespace>> {
        let namespace = Arc::clone(&self.export_of(id)?.namespace);
        let mut volumes = self.volumes.lock();
        volumes.generation += 1;
        volumes.by_nqn.remove(&namespace.nqn);
        Some(namespace)
    }

    /// The volumes that the host may use, and the generation of that list.
    pub(super) fn offered_to(&self, host_nqn: &str) -> Option<(u64, Vec<Arc<Export>>)> {
        let volumes = self.volumes.lock();
        let allowed = volumes.by_nqn.values().filter(|export| export.access.allows(host_nqn));
        volumes.is_open.then(|| (volumes.generation, allowed.cloned().collect()))
    }

    /// The subsystem of that name, if the host may connect to it.
    pub(super) fn admit(&self, nqn: &str, host_nqn: &str) -> Result<Subsystem, Completion> {
        if nqn == SHARD_SUBSYSTEM_NQN {
            return Ok(Subsystem::Shards);
        }
        let volumes = self.volumes.lock();
        match volumes.by_nqn.get(nqn) {
            // Any other refusal would make a host that is reconnecting give its volume up.
            _ if !volumes.is_open => Err(Status::CONNECT_CONTROLLER_BUSY.into()),
            Some(export) if export.access.allows(host_nqn) => {
                Ok(Subsystem::Volume(Arc::clone(export)))
            }
            Some(_) => Err(Status::CONNECT_INVALID_HOST.into()),
            None if nqn == DISCOVERY_NQN => Ok(Subsystem::Discovery),
            None => Err(ConnectParameter::SubsystemNqn.refusal()),
        }
    }

    /// Ids go round, so that one is reused as late as possible.
    pub(super) fn add_controller(
        &self,
        subsystem: Subsystem,
        host: HostName,
    ) -> Option<Arc<Controller>> {
        let controllers = &mut *self.controllers.lock();
        let mut ids = (controllers.last_id + 1..=MAX_CONTROLLER_ID).chain(1..=controllers.last_id);
        let id = ids.find(|id| !controllers.by_id.contains_key(id))?;
        let controller = Arc::new(Controller::new(id, subsystem, host));
        controllers.by_id.insert(id, Arc::clone(&controller));
        controllers.last_id = id;
        Some(controller)
    }

    pub(super) fn controller(&self, id: u16) -> Option<Arc<Controller>> {
        self.controllers.lock().by_id.get(&id).cloned()
    }

    pub(super) fn remove_controller(&self, id: u16) {
        self.controllers.lock().by_id.remove(&id);
    }
}
