//! An open file.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::{Inode, SetAttributes};

use super::connection::{Live, Walker};
use super::lazy::Lazy;
use super::wait::{Receipt, Stop, block, call};
use super::{Connection, Memory, count, gpu_transfer, host_transfer};
use crate::error::{Error, Result};
use crate::file::{File, OpenOptions, Position};
use crate::path::this_process;

/// From this length a stream's read is long enough to keep devices busy with nothing read ahead.
const LONG_READ_BYTES: usize = 4 << 20;

/// An open file, which has no position. Clones are the same handle.
///
/// Writes are durable, and visible everywhere, after [`sync`](Self::sync) or [`close`](Self::close),
/// which say whether they were saved. Dropping a handle commits them in the background. A forked
/// child opens the file again for itself, and never commits its parent's writes.
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    connection: Connection,
    id: InodeId,
    options: OpenOptions,
    is_closed: AtomicBool,
    open: Lazy<Open>,
}

/// One process's hold on the file.
pub(super) struct Open {
    pub file: File,
    pub live: Arc<Live>,
}

impl Open {
    pub async fn read(&self, offset: u64, memory: &Memory, receipt: Receipt) -> Result<usize> {
        if memory.is_on_gpu() {
            gpu_transfer::read(self, offset, memory, receipt).await
        } else {
            host_transfer::read(&self.file, offset, memory, receipt).await
        }
    }

    async fn write(&self, position: Position, memory: &Memory, receipt: Receipt) -> Result<()> {
        if !self.file.options().write {
            return Err(Error::WrongAccess);
        }
        match memory.as_slice() {
            Some(bytes) => host_transfer::write(&self.file, position, bytes).await,
            None => gpu_transfer::write(&self.file, position, memory, receipt).await,
        }
    }
}

impl Handle {
    pub(super) fn new(at: Walker<'_>, file: File) -> Self {
        let (id, options) = (file.id(), OpenOptions { truncate: false, ..file.options() });
        let open = Lazy::new(Some(Open { file, live: Arc::clone(at.live) }));
        let (connection, is_closed) = (at.connection.clone(), AtomicBool::new(false));
        Self(Arc::new(Shared { connection, id, options, is_closed, open }))
    }

    pub(super) async fn opened(&self) -> Result<Arc<Open>> {
        let Shared { connection, id, options, is_closed, open } = &*self.0;
        let reopen = || async {
            if is_closed.load(Ordering::SeqCst) {
                return Err(Error::Closed);
            }
            let live = connection.live().await?;
            let file = live.filesystem.open_file(&this_process(), *id, *options).await?;
            Ok(Open { file, live })
        };
        open.get_or_open(reopen).await
    }

    pub(super) async fn read_until(
        &self,
        stop: &Stop,
        offset: u64,
        memory: &Memory,
    ) -> Result<usize> {
        let open = stop.race(self.opened()).await?;
        let environment = open.live.filesystem.cluster().environment();
        stop.race_lending(environment, async |receipt| open.read(offset, memory, receipt).await)
            .await
    }

    pub(super) async fn write_until(
        &self,
        stop: &Stop,
        position: Position,
        memory: &Memory,
        sync: bool,
    ) -> Result<()> {
        let open = stop.race(self.opened()).await?;
        let write = async |receipt| {
            open.write(position, memory, receipt).await?;
            if sync { open.file.sync().await } else { Ok(()) }
        };
        stop.race_lending(open.live.filesystem.cluster().environment(), write).await
    }

    /// Fills `memory` from `offset`, straight from the network. Returns the count, which is short
    /// only at the end of the file. Nothing is read ahead.
    pub fn read_into(&self, offset: u64, memory: &mut Memory) -> Result<usize> {
        block(async |stop| self.read_until(&stop, offset, memory).await)
    }

    /// [`read_into`](Self::read_into) a slice.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        // SAFETY: the slice is borrowed exclusively until the read has given it back.
        self.read_into(offset, &mut unsafe { Memory::on_host(buffer.as_mut_ptr(), buffer.len()) })
    }

    /// As [`read_into`](Self::read_into), for a program that reads a file in order and in short
    /// pieces. Those are copied from blocks that are read ahead.
    pub fn read_streaming(&self, offset: u64, memory: &mut Memory) -> Result<usize> {
        let Some(buffer) =
            memory.as_mut_slice().filter(|it| (1..LONG_READ_BYTES).contains(&it.len()))
        else {
            return self.read_into(offset, memory);
        };
        let data = call(async { self.opened().await?.file.read(offset, buffer.len()).await })?;
        let mut at = 0;
        for slice in data.slices() {
            buffer[at..at + slice.len()].copy_from_slice(slice);
            at += slice.len();
        }
        count(|counters| counters.host_copied_bytes += at as u64);
        Ok(at)
    }

    /// Writes all of `memory`, which is the caller's again on return.
    pub fn write_from(&self, position: Position, memory: &Memory) -> Result<()> {
        block(async |stop| self.write_until(&stop, position, memory, false).await)
    }

    /// Writes all of `bytes` at `offset`.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: a write only reads the slice, and has done so when it returns.
        let memory = unsafe { Memory::on_host(bytes.as_ptr().cast_mut(), bytes.len()) };
        self.write_from(Position::At(offset), &memory)
    }

    /// Its attributes as this process last knew them, with no call to the cluster.
    pub fn attributes(&self) -> Result<Inode> {
        call(async { Ok(self.opened().await?.file.attributes()) })
    }

    /// Its attributes as they are now. Later reads see all that other clients had committed.
    pub fn stat(&self) -> Result<Inode> {
        call(async { self.opened().await?.live.filesystem.stat(self.0.id).await })
    }

    /// Cuts it short, or extends it with a hole.
    pub fn set_len(&self, bytes: u64) -> Result<()> {
        call(async {
            let open = self.opened().await?;
            if !self.0.options.write {
                return Err(Error::WrongAccess);
            }
            let (inode, size) = (self.0.id.0, Some(bytes));
            let changes = SetAttributes { inode, size, through_handle: true, ..Default::default() };
            open.live.filesystem.set_attributes(&this_process(), changes).await.map(drop)
        })
    }

    /// Returns once all that this process has written to the file is durable and visible everywhere.
    pub fn sync(&self) -> Result<()> {
        call(async { self.opened().await?.file.sync().await })
    }

    /// Syncs a file that is open for writing. The handle is closed whatever the result.
    pub fn close(&self) -> Result<()> {
        if self.0.is_closed.swap(true, Ordering::SeqCst) {
            return Err(Error::Closed);
        }
        match block(async |_| self.0.open.take().await) {
            Some(open) if self.0.options.write => call(open.file.sync()),
            _ => Ok(()),
        }
    }
}
