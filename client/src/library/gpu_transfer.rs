//! Reads into GPU memory, and writes from it.

use std::cell::{Cell, OnceCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::handle::Open;
use super::wait::Receipt;
use super::{Memory, count};
use crate::error::Result;
use crate::file::{Destination, File, Position, Source};
use crate::gpu::{self, Export, Gpu, SLOT_BYTES, Segment, Slot};

/// The copies that a write keeps under way.
const DOWNLOADS: usize = 4;

struct Device {
    gpu: &'static Gpu,
    address: u64,
    /// Empty if nothing comes over RDMA. Each is registered when a piece first falls in it.
    segments: Vec<(Segment, OnceCell<Option<Arc<Export>>>)>,
    saw_nic: Cell<bool>,
    receipt: Receipt,
}

impl Device {
    /// `None` also for the rare piece that lies across two segments.
    fn export(&self, addresses: &Range<u64>) -> Option<&Export> {
        let at = self.segments.partition_point(|(it, _)| it.addresses.end <= addresses.start);
        let (segment, export) =
            self.segments.get(at).filter(|(it, _)| addresses.end <= it.addresses.end)?;
        export.get_or_init(|| gpu::export(segment).ok()).as_deref()
    }
}

impl Destination for Device {
    async fn fill(&self, at: usize, source: Source<'_>) -> Result<()> {
        let (address, length) = (self.address + at as u64, source.len());
        if !source.is_here()
            && let Some(export) = self.export(&(address..address + length as u64))
        {
            let start = usize::try_from(address - export.address).expect("it lies in the export");
            // SAFETY: the read has these bytes to itself until every receipt is back, and the host
            // sends such a buffer only over RDMA.
            let lend =
                || unsafe { export.memory.lend(start..start + length, self.receipt.clone()) };
            self.saw_nic.set(true);
            if source.get(lend).await.is_ok() {
                count(|counters| counters.gpu_direct_bytes += length as u64);
                return Ok(());
            }
        }
        let slot = Slot::take(self.gpu).await;
        // SAFETY: the slot's loans and its copy follow each other, and the GPU's bytes are as above.
        unsafe {
            source.get(|| slot.lend(length, self.receipt.clone())).await?;
            slot.upload(address, length, self.receipt.clone())?.await?;
        }
        count(|counters| counters.gpu_bounced_bytes += length as u64);
        Ok(())
    }

    async fn zero(&self, range: Range<usize>) -> Result<()> {
        let address = self.address + range.start as u64;
        // SAFETY: as in `fill`.
        unsafe { self.gpu.zero(address, range.len(), self.receipt.clone()) }.await?;
        count(|counters| counters.hole_bytes += range.len() as u64);
        Ok(())
    }
}

pub async fn read(open: &Open, offset: u64, memory: &Memory, receipt: Receipt) -> Result<usize> {
    let (gpu, segments) = memory.find_on_gpu()?;
    let segments = segments.into_iter().filter(|_| open.live.check_rdma().is_ok());
    let segments = segments.map(|segment| (segment, OnceCell::new())).collect();
    let device =
        Device { gpu, address: memory.address(), segments, saw_nic: Cell::new(false), receipt };
    let count = open.file.read_into(offset, memory.len(), &device).await?;
    if device.saw_nic.get() {
        gpu.flush_rdma_writes()?;
    }
    Ok(count)
}

/// The CPU must see every byte to checksum it, so a write always passes through the host.
pub async fn write(
    file: &File,
    mut position: Position,
    memory: &Memory,
    receipt: Receipt,
) -> Result<()> {
    let (gpu, _) = memory.find_on_gpu()?;
    let (mut downloads, mut started) = (VecDeque::new(), 0);
    loop {
        while started < memory.len() && downloads.len() < DOWNLOADS {
            let slot = if downloads.is_empty() {
                Some(Slot::take(gpu).await)
            } else {
                Slot::try_take(gpu)
            };
            let Some(slot) = slot else { break };
            let length = SLOT_BYTES.min(memory.len() - started);
            // SAFETY: the slot is new, and the memory lasts until every receipt is back.
            let copy = unsafe {
                slot.download(memory.address() + started as u64, length, receipt.clone())
            }?;
            downloads.push_back((slot, length, copy));
            started += length;
        }
        let Some((slot, length, copy)) = downloads.pop_front() else { return Ok(()) };
        copy.await?;
        // SAFETY: its copy has ended.
        file.write(position, unsafe { slot.bytes(length) }).await?;
        count(|counters| counters.gpu_written_bytes += length as u64);
        if let Position::At(offset) = &mut position {
            *offset += length as u64;
        }
    }
}
