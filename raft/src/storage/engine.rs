//! Every group's log, in one raft-engine.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use raft_engine::{Command, Config, Engine, LogBatch, MessageExt, ReadableSize};
use sluicefs_proto::id::GroupId;

use super::Folder;
use crate::{Error, Log, LogEntry, LogWrite, Result};

const HEAD_KEY: &[u8] = b"head";
const FILE_BYTES: u64 = 16 << 20;

/// Files are freed once they add up to this. A restart reads all that are left.
const PURGE_BYTES: u64 = 64 << 20;

/// raft-engine looks up where this many entries are, however few bytes are asked for.
const MAX_ENTRIES_PER_READ: u64 = 8192;

struct Entries;

impl MessageExt for Entries {
    type Entry = LogEntry;

    fn index(entry: &LogEntry) -> u64 {
        entry.index
    }
}

pub(super) fn open(dir: &Path) -> Result<Engine> {
    let name = dir.to_str().ok_or_else(|| {
        Error::Invalid(format!("{} is not valid UTF-8; choose another folder", dir.display()))
    })?;
    let config = Config {
        dir: name.to_owned(),
        target_file_size: ReadableSize(FILE_BYTES),
        purge_threshold: ReadableSize(PURGE_BYTES),
        recovery_threads: 1,
        ..Config::default()
    };
    call(name, || Engine::open(config))
}

pub(super) fn groups(engine: &Engine) -> impl Iterator<Item = GroupId> {
    let groups = engine.raft_groups().into_iter();
    groups.filter(|group| engine.get(*group, HEAD_KEY).is_some()).map(GroupId)
}

pub(super) fn remove(engine: &Engine, group: GroupId) -> Result<()> {
    call(engine.path(), || {
        let mut batch = LogBatch::default();
        batch.add_command(group.0, Command::Clean);
        engine.write(&mut batch, true).map(drop)
    })
}

/// Runs raft-engine on the log in `dir`. It reports a failed sync, and some damage, by a panic.
fn call<T>(dir: &str, work: impl FnOnce() -> raft_engine::Result<T>) -> Result<T> {
    use raft_engine::Error::{Codec, Corruption, EntryCompacted, EntryNotFound, Io, Protobuf};
    let failed = |cause: String| Error::Io(format!("the Raft log in {dir} can't be used: {cause}"));
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(
            cause @ (Corruption(_) | Codec(_) | Protobuf(_) | EntryCompacted | EntryNotFound),
        )) => Err(Error::Corrupt(format!("the Raft log in {dir} is not whole ({cause})"))),
        Ok(Err(Io(cause))) => Err(failed(cause.to_string())),
        Ok(Err(cause)) => Err(failed(cause.to_string())),
        Err(_) => Err(failed("raft-engine panicked".to_owned())),
    }
}

pub(super) struct EngineLog {
    pub folder: Arc<Folder>,
    pub group: GroupId,
}

impl Log for EngineLog {
    fn head(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.folder.engine.get(self.group.0, HEAD_KEY))
    }

    fn entries(&self, from: u64, to: u64, max_bytes: usize) -> Result<Vec<LogEntry>> {
        let (engine, group) = (&self.folder.engine, self.group.0);
        let to = to.min(from.saturating_add(MAX_ENTRIES_PER_READ));
        let fetch = || {
            let mut entries = Vec::new();
            engine.fetch_entries_to::<Entries>(group, from, to, Some(max_bytes), &mut entries)?;
            Ok(entries)
        };
        // A purge on another thread can move entries between finding and reading them.
        call(engine.path(), || fetch().or_else(|_: raft_engine::Error| fetch()))
    }

    fn store(&self, writes: &[LogWrite]) -> Result<()> {
        let Some(last) = writes.last() else { return Ok(()) };
        let (engine, group) = (&self.folder.engine, self.group.0);
        call(engine.path(), || {
            let mut batch = LogBatch::default();
            for write in writes {
                if let Some(index) = write.trim_through() {
                    batch.add_command(group, Command::Compact { index: index + 1 });
                }
                batch.add_entries::<Entries>(group, write.entries())?;
            }
            batch.put(group, HEAD_KEY.to_vec(), last.head().to_vec())?;
            engine.write(&mut batch, true)?;
            if writes.iter().any(|write| write.trim_through().is_some()) {
                // It names groups whose old entries pin files. Trimming them is not ours to
                // order, and raft-engine moves their entries after a few more purges.
                engine.purge_expired_files()?;
            }
            Ok(())
        })
    }
}
