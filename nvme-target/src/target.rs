//! Starting and stopping a target.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use rustix::thread::{CpuSet, sched_setaffinity};
use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::Volume;
use sluicefs_proto::nvme::{NamespaceList, Port};

use crate::controller::Catalog;
use crate::reactor::{Attachment, Errands, Listener, Mailbox, Parts, Reactor};
use crate::volume::Manager;
use crate::{Admission, DeviceUsage, Drive, Error, TargetConfig, VolumeInfo};

/// A running target. Dropping it closes its connections, joins its threads and unlocks its drives.
pub struct Target {
    catalog: Arc<Catalog>,
    mailboxes: Arc<[Mailbox]>,
    threads: Vec<JoinHandle<()>>,
    /// `None` only while the target starts.
    volumes: Option<Mutex<Manager>>,
}

/// If a reactor panics, jobs that pass through it would hang. So the whole target stops, and its
/// devices show as failed.
struct StopOnPanic(Arc<Catalog>, Arc<[Mailbox]>);

impl Target {
    /// Serves `drives`, as namespaces 1, 2 and so on of the shard subsystem, and their volumes.
    pub fn start(config: TargetConfig, drives: Vec<Drive>) -> Result<Self, Error> {
        config.check()?;
        check_drives(&drives)?;
        let listener = Listener::bind(&config)?;
        let ports = listener.ports();
        let mut listener = Some(listener);
        let reactors = (0..config.reactors).map(|_| Parts::new(listener.take()));
        let (mut reactors, mailboxes): (Vec<_>, Vec<_>) =
            reactors.collect::<Result<_, _>>().map_err(Error::Reactor)?;
        let catalog =
            Arc::new(Catalog::new(config.ticket_key.clone(), config.stall_timeout, ports));
        catalog.gate.set(Admission { networks: config.networks.clone(), ..Admission::default() });
        for drive in drives {
            let holds = prepare(&catalog, config.reactors, drive)?;
            catalog.devices.reveal();
            for (parts, hold) in reactors.iter_mut().zip(holds) {
                parts.attach(hold).map_err(Error::Reactor)?;
            }
        }

        let (answer, answers) = mpsc::channel();
        let mut target =
            Self { catalog, mailboxes: mailboxes.into(), threads: Vec::new(), volumes: None };

        for (parts, index) in reactors.into_iter().zip(0..) {
            let (catalog, mailboxes) = (Arc::clone(&target.catalog), Arc::clone(&target.mailboxes));
            let core = config.cores.get(usize::from(index)).copied();
            let (answer, config) = (answer.clone(), config.clone());
            target.spawn(index, core, move || {
                Reactor::new(index, parts, catalog, mailboxes, answer, &config)
            })?;
        }
        let errands =
            Errands::new(Arc::clone(&target.mailboxes), Arc::clone(&target.catalog), answers);
        target.volumes = Some(Manager::start(Arc::clone(&target.catalog), errands).into());
        Ok(target)
    }

    /// Its first address.
    pub fn local_addr(&self) -> SocketAddr {
        self.ports()[0].address
    }

    /// All that it listens on.
    pub fn ports(&self) -> &[Port] {
        &self.catalog.ports
    }

    /// How full each device is, in the order they were given.
    pub fn usage(&self) -> Vec<DeviceUsage> {
        self.catalog.devices.present().map(|(_, gauge)| gauge.read()).collect()
    }

    /// Serves one more drive, and its volumes. It can be given 1,024 in its life.
    pub fn add_drive(&self, drive: Drive) -> Result<(), Error> {
        let (mut manager, devices) = (self.manager().lock(), &self.catalog.devices);
        if devices.find(drive.id()).is_some() {
            return Err(twins(drive.id()));
        }
        if devices.is_full() {
            return Err(too_many());
        }
        let attached = manager.errands.attach(prepare(&self.catalog, self.mailboxes.len(), drive)?);
        devices.reveal();
        attached.map_err(|_| Error::Config("the target has stopped".into()))?;
        manager.adopt(devices.count() - 1);
        Ok(())
    }

    /// Stops serving the drive and its volumes, and changes nothing on it. It is closed and unlocked
    /// as soon as its I/O has ended. A drive that is not here is no error.
    pub fn remove_drive(&self, device: DeviceId) {
        let _manager = self.manager().lock();
        for served in self.volumes().iter().filter(|served| served.device == device) {
            self.catalog.withdraw(served.volume.id);
        }
        self.catalog.devices.find(device).inspect(|(_, gauge)| gauge.mark_removed());
    }

    /// Refuses puts that would take the drive's use past about `bytes`, unless they come with a
    /// node's ticket. That keeps room for repair and compaction.
    pub fn limit_clients(&self, device: DeviceId, bytes: u64) {
        self.catalog.devices.find(device).inspect(|(_, gauge)| gauge.limit_clients(bytes));
    }

    /// Replaces whom it lets in. Tickets follow that from their next command, and hosts outside
    /// the networks are dropped within a tick.
    pub fn admit(&self, admission: Admission) {
        self.catalog.gate.set(admission);
    }

    /// The volumes that it serves, by name. Their sizes are rounded up to whole blocks.
    pub fn volumes(&self) -> Vec<VolumeInfo> {
        self.catalog.volumes()
    }

    /// Makes a volume of zeros on `device` and serves it, now and after every restart. If it exists,
    /// only its access changes, and hosts that this shuts out are dropped. It returns once that is
    /// durable, which for a new volume on a device that can't deallocate means writing all of it.
    pub fn put_volume(&self, device: DeviceId, volume: &Volume) -> Result<(), Error> {
        self.manager().lock().put(device, volume)
    }

    /// Drops the hosts of the volume with this id, and frees it. A missing volume is no error.
    pub fn delete_volume(&self, id: u64) -> Result<(), Error> {
        self.manager().lock().delete(id)
    }

    fn manager(&self) -> &Mutex<Manager> {
        self.volumes.as_ref().expect("the target has started")
    }

    fn spawn(
        &mut self,
        index: u16,
        core: Option<usize>,
        make: impl FnOnce() -> std::io::Result<Reactor> + Send + 'static,
    ) -> Result<(), Error> {
        let guard = StopOnPanic(Arc::clone(&self.catalog), Arc::clone(&self.mailboxes));
        let (report, pinned) = mpsc::sync_channel(1);
        let thread = thread::Builder::new().name(format!("reactor-{index}")).spawn(move || {
            let _guard = guard;
            match core.map_or(Ok(()), pin).and_then(|()| make().map_err(Error::Reactor)) {
                Ok(reactor) => {
                    drop(report.send(Ok(())));
                    reactor.run();
                }
                Err(error) => drop(report.send(Err(error))),
            }
        });
        self.threads.push(thread.map_err(Error::Reactor)?);
        pinned.recv().expect("the thread reports before it can panic")
    }
}

fn pin(core: usize) -> Result<(), Error> {
    let mut cores = CpuSet::new();
    cores.set(core);
    sched_setaffinity(None, &cores).map_err(|_| {
        Error::Config(format!(
            "cores names core {core}, which this process may not use; see `lscpu`"
        ))
    })
}

/// Enters the drive in the catalog, unrevealed, and returns each reactor's hold on it.
fn prepare(catalog: &Catalog, reactors: usize, drive: Drive) -> Result<Vec<Attachment>, Error> {
    let lanes = (0..reactors).map(|_| drive.lane()).collect::<Result<Vec<_>, _>>()?;
    let owner =
        catalog.devices.count() % u16::try_from(reactors).expect("the settings were checked");
    catalog.devices.prepare(drive.usage(), owner);
    let mut store = Some(drive.into_store());
    let hold = |(lane, index)| Attachment::new(lane, owner, store.take_if(|_| index == owner));
    Ok(lanes.into_iter().zip(0..).map(hold).collect())
}

fn too_many() -> Error {
    Error::Config(format!(
        "a target takes at most {} devices; start another",
        NamespaceList::CAPACITY
    ))
}

fn twins(id: DeviceId) -> Error {
    Error::Config(format!("two devices have the id {id}, so one is a copy of the other; remove it"))
}

fn check_drives(drives: &[Drive]) -> Result<(), Error> {
    let mut ids = BTreeSet::new();
    match drives.iter().find(|drive| !ids.insert(drive.id())) {
        _ if drives.len() > NamespaceList::CAPACITY => Err(too_many()),
        Some(twin) => Err(twins(twin.id())),
        None => Ok(()),
    }
}

impl Drop for StopOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.devices.present().for_each(|(_, gauge)| gauge.mark_failed());
            self.1.iter().for_each(Mailbox::stop);
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.mailboxes.iter().for_each(Mailbox::stop);
        for thread in self.threads.drain(..) {
            // A panic has been printed already.
            let _ = thread.join();
        }
    }
}

impl std::fmt::Debug for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Target({}, {} reactors)", self.local_addr(), self.threads.len())
    }
}
