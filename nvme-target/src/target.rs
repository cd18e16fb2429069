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

use crate::controller::{Catalog, Gauge};
use crate::reactor::{Attachment, Errands, Listener, Mailbox, Parts, Reactor};
use crate::volume::Manager;
use crate::{DeviceUsage, Drive, Error, TargetConfig, VolumeInfo};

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
        let gauges = drives.iter().map(|drive| Gauge::new(drive.usage())).collect();
        let count = u16::try_from(config.reactors).expect("the settings were checked");
        let owners: Vec<u16> = (0..count).cycle().take(drives.len()).collect();
        for (drive, &owner) in drives.into_iter().zip(&owners) {
            let lanes = reactors.iter().map(|_| drive.lane()).collect::<Result<Vec<_>, _>>()?;
            let mut store = Some(drive.into_store());
            for ((parts, lane), index) in reactors.iter_mut().zip(lanes).zip(0..) {
                let device = Attachment::new(lane, owner, store.take_if(|_| index == owner));
                parts.attach(device).map_err(Error::Reactor)?;
            }
        }

        let (answer, answers) = mpsc::channel();
        let catalog =
            Arc::new(Catalog::new(config.ticket_key.clone(), config.stall_timeout, ports, gauges));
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
        let errands = Errands::new(Arc::clone(&target.mailboxes), owners, answers);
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
        self.catalog.devices.iter().map(Gauge::read).collect()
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

fn check_drives(drives: &[Drive]) -> Result<(), Error> {
    let mut ids = BTreeSet::new();
    let problem = if drives.len() > NamespaceList::CAPACITY {
        format!("a target takes at most {} devices; start another", NamespaceList::CAPACITY)
    } else if let Some(twin) = drives.iter().find(|drive| !ids.insert(drive.id())) {
        format!("two devices have the id {}, so one is a copy of the other; remove it", twin.id())
    } else {
        return Ok(());
    };
    Err(Error::Config(problem))
}

impl Drop for StopOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.devices.iter().for_each(Gauge::mark_failed);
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
