//! A node's metadata folder: the real [`Log`] and [`StateFiles`] of all its groups.

mod engine;
mod files;

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sluicefs_proto::id::GroupId;

use self::engine::EngineLog;
use self::files::GroupFiles;
use crate::{Error, Log, Result, StateFiles};

const FORMAT_PREFIX: &str = "sluicefs metadata format ";
const FORMAT_VERSION: u32 = 1;

/// A node's metadata folder: one raft-engine for all groups, and a redb file for each.
///
/// The folder stays locked until this and every log and state that it gave out are dropped.
pub struct Storage(Arc<Folder>);

struct Folder {
    engine: raft_engine::Engine,
    state_dir: PathBuf,
    cache_bytes_per_group: usize,
    /// Last, so that it outlives the engine.
    _lock: File,
}

impl Storage {
    /// Opens the folder, and makes it if it is missing.
    pub fn open(dir: &Path, cache_bytes_per_group: usize) -> Result<Self> {
        let (log_dir, state_dir) = (dir.join("log"), dir.join("state"));
        create_dir_durably(dir)?;
        let lock = lock(dir)?;
        check_format(dir, log_dir.exists() || state_dir.exists())?;
        create_dir_durably(&log_dir)?;
        create_dir_durably(&state_dir)?;
        let engine = engine::open(&log_dir)?;
        Ok(Self(Arc::new(Folder { engine, state_dir, cache_bytes_per_group, _lock: lock })))
    }

    /// The groups that have been founded here, ascending. One that has lost its log or its state
    /// file is listed too, so that opening it reports the loss.
    pub fn groups(&self) -> Result<Vec<GroupId>> {
        let mut groups = BTreeSet::from_iter(engine::groups(&self.0.engine));
        groups.extend(files::groups(&self.0.state_dir)?);
        Ok(groups.into_iter().collect())
    }

    /// Frees a group's log and state for good. Nothing may have them open. If this is cut short,
    /// the group is still listed.
    pub fn remove(&self, group: GroupId) -> Result<()> {
        engine::remove(&self.0.engine, group)?;
        GroupFiles { folder: Arc::clone(&self.0), group }.remove()
    }

    /// A group's log.
    pub fn log(&self, group: GroupId) -> Arc<dyn Log> {
        Arc::new(EngineLog { folder: Arc::clone(&self.0), group })
    }

    /// A group's state files.
    pub fn state(&self, group: GroupId) -> Box<dyn StateFiles> {
        Box::new(GroupFiles { folder: Arc::clone(&self.0), group })
    }
}

fn io_failure(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io(format!("can't {action} {}: {cause}", path.display()))
}

fn sync_dir(dir: &Path) -> Result<()> {
    File::open(dir).and_then(|dir| dir.sync_all()).map_err(io_failure("sync", dir))
}

/// A folder that a power cut could take away would take its synced files with it.
fn create_dir_durably(dir: &Path) -> Result<()> {
    let dir = std::path::absolute(dir).map_err(io_failure("find", dir))?;
    let missing = dir.ancestors().take_while(|path| !path.exists()).count();
    // Its owner's alone, since rows hold secrets and the libraries choose their files' modes.
    let mut builder = fs::DirBuilder::new();
    builder.recursive(true).mode(0o700).create(&dir).map_err(io_failure("create", &dir))?;
    dir.ancestors().skip(1).take(missing).try_for_each(sync_dir)
}

fn lock(dir: &Path) -> Result<File> {
    let path = dir.join("lock");
    let file = File::create(&path).map_err(io_failure("create", &path))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::InUse(dir.to_owned())),
        Err(TryLockError::Error(cause)) => Err(io_failure("lock", &path)(cause)),
    }
}

fn check_format(dir: &Path, has_data: bool) -> Result<()> {
    let path = dir.join("format");
    let text = match fs::read(&path) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(cause) if cause.kind() != ErrorKind::NotFound => {
            return Err(io_failure("read", &path)(cause));
        }
        Err(_) if has_data => return Err(Error::Corrupt(format!("{} is missing", path.display()))),
        Err(_) => return write_format(dir, &path),
    };
    match text.trim_end().strip_prefix(FORMAT_PREFIX).and_then(|version| version.parse().ok()) {
        Some(FORMAT_VERSION) => Ok(()),
        Some(version) if version > FORMAT_VERSION => {
            Err(Error::NewerFormat(format!("{} (format {version})", dir.display())))
        }
        _ => Err(Error::Corrupt(format!("{} names no known format", path.display()))),
    }
}

fn write_format(dir: &Path, path: &Path) -> Result<()> {
    let staged = path.with_extension("new");
    let write = || {
        let mut file = File::create(&staged)?;
        writeln!(file, "{FORMAT_PREFIX}{FORMAT_VERSION}")?;
        file.sync_all()?;
        fs::rename(&staged, path)
    };
    write().map_err(io_failure("write", path))?;
    sync_dir(dir)
}
