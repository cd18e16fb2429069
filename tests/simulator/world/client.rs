//! The two clients. The checks run outside them and lend them work, so they outlive their crashes.

use std::sync::Arc;
use std::time::Duration;

use sluicefs_client::{Error, Filesystem, Local, Manner, Options, WriteBack};

use super::link::Link;
use super::originals::LocalDrive;
use super::{Event, FILESYSTEM_NAME, MAX_RUN, Machine, World};

pub const DRAIN_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Slot {
    link: Option<Arc<Link>>,
    /// `None` until the process has a session.
    fs: Option<Filesystem>,
}

/// One life of one client, from the moment that it was picked.
#[derive(Clone)]
pub struct Client {
    pub world: Arc<World>,
    pub side: usize,
    pub link: Arc<Link>,
    pub picked: Duration,
    /// The session that it had then.
    pub session: u64,
    fs: Filesystem,
}

impl Client {
    /// Starts `work` in the client's process. It gives `None` if that dies first.
    pub fn start<F, W>(&self, work: W) -> impl Future<Output = Option<F::Output>> + use<F, W>
    where
        W: FnOnce(Filesystem) -> F,
        F: Future<Output: Send> + Send + 'static,
    {
        self.world.executor.start(self.link.process, work(self.fs.clone()))
    }
}

impl World {
    /// Does nothing if it is running.
    pub fn start_client(self: &Arc<Self>, side: usize) {
        let mut slot = self.clients[side].lock();
        if slot.link.is_some() {
            return;
        }
        self.note(format_args!("client {side} starts"));
        let link = Link::new(self, Machine::Client(side), self.executor.new_process());
        let cluster = link.cluster(Options {
            timeout: self.settings.timeout,
            memory_bytes: self.settings.memory_bytes,
            chunk_bytes: self.settings.chunk_bytes[side],
            ..Options::default()
        });
        let (world, manner) =
            (Arc::clone(self), Manner { leases: true, read_only: false, lineage: 1 + side as u64 });
        let write_back = self.settings.writes_back.then(|| self.write_back(side));
        let local = Local { write_back, ..Local::default() };
        self.spawn(link.process, async move {
            loop {
                match Filesystem::open_on(&cluster, FILESYSTEM_NAME, manner, local.clone()).await {
                    Ok(fs) => return world.clients[side].lock().fs = Some(fs),
                    Err(Error::NoAnswer { .. } | Error::SessionLost) => {}
                    Err(error) => panic!("client {side} can't open the filesystem: {error}"),
                }
            }
        });
        slot.link = Some(link);
    }

    fn write_back(self: &Arc<Self>, side: usize) -> WriteBack {
        let drive = self.drives[side].lock().get_or_insert_with(|| LocalDrive::new(self)).clone();
        WriteBack {
            drainer: drive.drainer,
            originals: drive,
            group: String::new(),
            host: format!("client {side}"),
            grace: if self.settings.loses_hosts { DRAIN_GRACE } else { MAX_RUN },
            limit_bytes: [2 << 20, 400 << 10][side],
            bytes_per_second: self.settings.drain_rate,
            cancellation: None,
        }
    }

    /// That of a client that is running, with or without a session.
    pub fn link(&self, side: usize) -> Arc<Link> {
        self.clients[side].lock().link.clone().expect("the client is running")
    }

    pub fn originals(&self, side: usize) -> usize {
        self.drives[side].lock().as_ref().map_or(0, |drive| drive.files.lock().len())
    }

    /// It starts again as another host, with an empty drive.
    pub fn destroy_client(&self, side: usize) {
        self.crash_client(side);
        self.count(Event::HostDestroyed);
        *self.drives[side].lock() = None;
    }

    /// Does nothing if it is down.
    pub fn crash_client(&self, side: usize) {
        let slot = std::mem::take(&mut *self.clients[side].lock());
        if let Some(link) = slot.link {
            self.note(format_args!("client {side} crashes"));
            self.executor.kill(link.process);
            link.hold.lock().caught.clear();
            self.drives[side].lock().iter().for_each(|drive| drive.cut_power());
        }
    }

    pub async fn pause_client(&self, side: usize, duration: Duration) {
        let process = self.clients[side].lock().link.as_ref().map(|link| link.process);
        if let Some(process) = process {
            self.executor.pause(process, duration).await;
        }
    }

    /// Waits until that client has a session.
    pub async fn client(self: &Arc<Self>, side: usize) -> Client {
        loop {
            if let Slot { link: Some(link), fs: Some(fs) } = &*self.clients[side].lock() {
                let (world, link, fs) = (Arc::clone(self), Arc::clone(link), fs.clone());
                return Client {
                    world,
                    side,
                    picked: self.now(),
                    session: link.session(),
                    link,
                    fs,
                };
            }
            self.sleep(Duration::from_millis(100)).await;
        }
    }

    pub async fn either_client(self: &Arc<Self>) -> Client {
        self.client(self.index(2)).await
    }
}
