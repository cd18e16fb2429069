//! Each group's state file, `GROUP.redb`, and the `GROUP.staged` that may replace it.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use redb::{Builder, Database, DatabaseError, StorageError};
use sluicefs_proto::id::GroupId;

use super::{Folder, io_failure, sync_dir};
use crate::state::table::contain_panic;
use crate::{Error, Result, StateFiles};

const CURRENT: &str = ".redb";
const STAGED: &str = ".staged";

pub(super) fn groups(dir: &Path) -> Result<Vec<GroupId>> {
    let mut groups = Vec::new();
    for entry in fs::read_dir(dir).map_err(io_failure("list", dir))? {
        let name = entry.map_err(io_failure("list", dir))?.file_name();
        let group = name.to_str().and_then(|name| name.strip_suffix(CURRENT)?.parse().ok());
        groups.extend(group.map(GroupId));
    }
    Ok(groups)
}

pub(super) struct GroupFiles {
    pub folder: Arc<Folder>,
    pub group: GroupId,
}

impl GroupFiles {
    fn path(&self, suffix: &str) -> PathBuf {
        self.folder.state_dir.join(format!("{}{suffix}", self.group))
    }

    pub(super) fn remove(&self) -> Result<()> {
        [STAGED, CURRENT].into_iter().try_for_each(|suffix| self.remove_file(suffix))?;
        sync_dir(&self.folder.state_dir)
    }

    fn remove_file(&self, suffix: &str) -> Result<()> {
        let path = self.path(suffix);
        match fs::remove_file(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            result => result.map_err(io_failure("remove", &path)),
        }
    }

    fn builder(&self) -> Builder {
        let mut builder = Database::builder();
        builder.set_cache_size(self.folder.cache_bytes_per_group);
        builder
    }
}

fn open_failure(path: &Path, cause: DatabaseError) -> Error {
    let damaged = |cause| Error::Corrupt(format!("{} is not whole ({cause})", path.display()));
    match cause {
        DatabaseError::DatabaseAlreadyOpen => Error::InUse(path.to_owned()),
        DatabaseError::Storage(StorageError::Corrupted(cause)) => damaged(cause),
        DatabaseError::Storage(StorageError::Io(cause))
            if matches!(cause.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) =>
        {
            damaged(cause.to_string())
        }
        cause => Error::Io(format!("can't open {}: {cause}", path.display())),
    }
}

impl StateFiles for GroupFiles {
    fn open(&mut self) -> Result<Option<Database>> {
        let path = self.path(CURRENT);
        if !path.try_exists().map_err(io_failure("find", &path))? {
            return Ok(None);
        }
        // A process that was killed inside `install_staged` may have left its rename unsynced.
        sync_dir(&self.folder.state_dir)?;
        contain_panic(|| self.builder().open(&path).map_err(|cause| open_failure(&path, cause)))
            .map(Some)
    }

    fn stage(&mut self) -> Result<Database> {
        self.discard_staged()?;
        let path = self.path(STAGED);
        self.builder().create(&path).map_err(|cause| open_failure(&path, cause))
    }

    fn install_staged(&mut self) -> Result<()> {
        let path = self.path(CURRENT);
        fs::rename(self.path(STAGED), &path).map_err(io_failure("replace", &path))?;
        sync_dir(&self.folder.state_dir)
    }

    fn discard_staged(&mut self) -> Result<()> {
        self.remove_file(STAGED)
    }
}
