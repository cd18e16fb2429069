//! One replica's storage in memory, which loses what was not synced when its power is cut.
//!
//! This file uses only `std` and the public API of `sluicefs_raft`, so that other crates' tests
//! can include it by path.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sluicefs_raft::redb::{BackendError, Database, StorageBackend};
use sluicefs_raft::{Error, Log, LogEntry, LogWrite, Result, StateFiles};

const SECTOR_BYTES: usize = 512;

/// Small, so that redb spills unfinished transactions to the file.
const CACHE_BYTES: usize = 128 << 10;

/// The log and state files of one group on one node. Clones share them.
///
/// To crash a replica, cut the power first and drop it second, since redb syncs when it is
/// dropped. Logs and state files that were handed out before a cut fail ever after.
#[derive(Clone, Debug, Default)]
pub struct Disk(Arc<Mutex<Contents>>);

#[derive(Debug, Default)]
struct Contents {
    power_cuts: u64,
    /// Steps left before the power fails, and the seed of that cut.
    fuse: Option<(u64, u64)>,
    head: Option<Vec<u8>>,
    entries: BTreeMap<u64, LogEntry>,
    log_syncs: u64,
    files: BTreeMap<u64, File>,
    last_file: u64,
    current: Option<u64>,
    staged: Option<u64>,
    installs: u64,
    cache_bytes: Option<usize>,
}

#[derive(Debug, Default)]
struct File {
    visible: Vec<u8>,
    durable: Vec<u8>,
    /// Offsets and lengths of the writes since the last sync.
    unsynced: Vec<(usize, usize)>,
}

impl File {
    /// Makes durable the unsynced sectors that `keeps` chooses.
    fn settle(&mut self, keeps: impl Fn(usize) -> bool) {
        self.durable.resize(self.visible.len(), 0);
        for (offset, len) in self.unsynced.drain(..) {
            let sectors = offset / SECTOR_BYTES..(offset + len).div_ceil(SECTOR_BYTES);
            for sector in sectors.filter(|sector| keeps(*sector)) {
                let end = self.visible.len().min((sector + 1) * SECTOR_BYTES);
                let start = end.min(sector * SECTOR_BYTES);
                self.durable[start..end].copy_from_slice(&self.visible[start..end]);
            }
        }
    }
}

impl Contents {
    fn cut_power(&mut self, seed: u64) {
        let coin = |toss: usize| {
            let mut hasher = DefaultHasher::new();
            (seed, toss).hash(&mut hasher);
            hasher.finish().is_multiple_of(2)
        };
        self.power_cuts += 1;
        self.fuse = None;
        self.files.retain(|id, _| [self.current, self.staged].contains(&Some(*id)));
        let keeps_some = coin(usize::MAX);
        for file in self.files.values_mut() {
            file.settle(|sector| keeps_some && coin(sector));
            file.visible.clone_from(&file.durable);
        }
    }
}

#[allow(dead_code, reason = "each test crate uses a different part")]
impl Disk {
    /// With that much for redb's cache.
    pub fn with_cache(bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(Contents { cache_bytes: Some(bytes), ..Contents::default() })))
    }

    /// The log, until the next power cut.
    pub fn log(&self) -> Arc<dyn Log> {
        Arc::new(self.handle())
    }

    /// The state files, until the next power cut.
    pub fn state(&self) -> Box<dyn StateFiles> {
        Box::new(self.handle())
    }

    /// Loses all unsynced writes or, as `seed` decides, only some of their sectors.
    pub fn cut_power(&self, seed: u64) {
        self.lock().cut_power(seed);
    }

    /// Cuts the power once `steps` more writes, syncs or renames have succeeded.
    pub fn cut_power_after(&self, steps: u64, seed: u64) {
        self.lock().fuse = Some((steps, seed));
    }

    /// How often the power has been cut. An error from a replica is expected only if this grew.
    pub fn power_cuts(&self) -> u64 {
        self.lock().power_cuts
    }

    /// How many entries the log holds.
    pub fn log_entries(&self) -> usize {
        self.lock().entries.len()
    }

    /// How often the log has been synced.
    pub fn log_syncs(&self) -> u64 {
        self.lock().log_syncs
    }

    /// How many state files have been installed: one by founding, and one by each snapshot.
    pub fn installs(&self) -> u64 {
        self.lock().installs
    }

    /// Whether a state file is being staged.
    pub fn is_staging(&self) -> bool {
        self.lock().staged.is_some()
    }

    fn handle(&self) -> Handle {
        Handle { disk: self.clone(), power_cuts: self.power_cuts() }
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Debug)]
struct Handle {
    disk: Disk,
    power_cuts: u64,
}

impl Handle {
    fn powered(&self) -> Result<MutexGuard<'_, Contents>> {
        let contents = self.disk.lock();
        if contents.power_cuts != self.power_cuts {
            return Err(Error::Io("the power was cut".to_owned()));
        }
        Ok(contents)
    }

    /// Begins a change, unless the power fails first.
    fn step(&self) -> Result<MutexGuard<'_, Contents>> {
        let mut contents = self.powered()?;
        match &mut contents.fuse {
            Some((0, seed)) => {
                let seed = *seed;
                contents.cut_power(seed);
            }
            Some((steps, _)) => *steps -= 1,
            None => {}
        }
        drop(contents);
        self.powered()
    }

    fn database(&self, file: u64) -> Result<Database> {
        let cache_bytes = self.disk.lock().cache_bytes.unwrap_or(CACHE_BYTES);
        Database::builder()
            .set_cache_size(cache_bytes)
            .create_with_backend(Backend { handle: self.clone(), file })
            .map_err(|cause| Error::Io(cause.to_string()))
    }
}

impl Log for Handle {
    fn head(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.powered()?.head.clone())
    }

    fn entries(&self, from: u64, to: u64, max_bytes: usize) -> Result<Vec<LogEntry>> {
        let contents = self.powered()?;
        let mut bytes = 0;
        let entries = contents.entries.range(from..to).take_while(|(index, entry)| {
            bytes += entry.data.len();
            **index == from || bytes <= max_bytes
        });
        Ok(entries.map(|(_, entry)| entry.clone()).collect())
    }

    fn store(&self, writes: &[LogWrite]) -> Result<()> {
        for write in writes {
            let mut contents = self.step()?;
            if let Some(index) = write.trim_through() {
                contents.entries = contents.entries.split_off(&(index + 1));
            }
            if let Some(first) = write.entries().first() {
                contents.entries.split_off(&first.index);
            }
            contents.entries.extend(write.entries().iter().map(|e| (e.index, e.clone())));
            contents.head = Some(write.head().to_vec());
        }
        self.step()?.log_syncs += 1;
        Ok(())
    }
}

impl StateFiles for Handle {
    fn open(&mut self) -> Result<Option<Database>> {
        let current = self.powered()?.current;
        current.map(|file| self.database(file)).transpose()
    }

    fn stage(&mut self) -> Result<Database> {
        let mut contents = self.step()?;
        contents.last_file += 1;
        let file = contents.last_file;
        contents.files.insert(file, File::default());
        contents.staged = Some(file);
        drop(contents);
        self.database(file)
    }

    fn install_staged(&mut self) -> Result<()> {
        let mut contents = self.step()?;
        contents.current = Some(contents.staged.take().expect("a file is staged"));
        contents.installs += 1;
        drop(contents);
        // The power can also fail once the rename has landed.
        self.step().map(drop)
    }

    fn discard_staged(&mut self) -> Result<()> {
        self.step()?.staged = None;
        Ok(())
    }
}

#[derive(Debug)]
struct Backend {
    handle: Handle,
    file: u64,
}

type BackendResult<T> = std::result::Result<T, BackendError>;

impl Backend {
    fn with_file<T>(
        &self,
        contents: Result<MutexGuard<'_, Contents>>,
        work: impl FnOnce(&mut File) -> Option<T>,
    ) -> BackendResult<T> {
        let mut contents = contents.map_err(io::Error::other)?;
        let done = contents.files.get_mut(&self.file).and_then(work);
        Ok(done.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?)
    }
}

impl StorageBackend for Backend {
    fn len(&self) -> BackendResult<u64> {
        self.with_file(self.handle.powered(), |file| Some(file.visible.len() as u64))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> BackendResult<()> {
        self.with_file(self.handle.powered(), |file| {
            let offset = usize::try_from(offset).ok()?;
            out.copy_from_slice(file.visible.get(offset..offset + out.len())?);
            Some(())
        })
    }

    fn set_len(&self, len: u64) -> BackendResult<()> {
        self.with_file(self.handle.step(), |file| {
            let len = usize::try_from(len).ok()?;
            file.visible.resize(len, 0);
            file.durable.truncate(len);
            Some(())
        })
    }

    fn sync_data(&self) -> BackendResult<()> {
        self.with_file(self.handle.step(), |file| {
            file.settle(|_| true);
            Some(())
        })
    }

    fn write(&self, offset: u64, data: &[u8]) -> BackendResult<()> {
        self.with_file(self.handle.step(), |file| {
            let offset = usize::try_from(offset).ok()?;
            file.visible.get_mut(offset..offset + data.len())?.copy_from_slice(data);
            file.unsynced.push((offset, data.len()));
            Some(())
        })
    }

    fn close(&self) -> BackendResult<()> {
        let mut contents = self.handle.disk.lock();
        if ![contents.current, contents.staged].contains(&Some(self.file)) {
            contents.files.remove(&self.file);
        }
        Ok(())
    }
}
