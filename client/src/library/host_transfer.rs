//! Reads into host memory, and writes from it.

use std::ops::Range;

use super::wait::Receipt;
use super::{Memory, count};
use crate::error::Result;
use crate::file::{Destination, File, Position, Source};

struct Host<'a> {
    memory: &'a Memory,
    receipt: Receipt,
}

impl Destination for Host<'_> {
    async fn fill(&self, at: usize, source: Source<'_>) -> Result<()> {
        let (lender, range) = self.memory.lender(at..at + source.len());
        // SAFETY: the read has the memory to itself until every receipt is back, its pieces are
        // apart, and one piece's buffers follow each other.
        source.get(|| unsafe { lender.lend(range.clone(), self.receipt.clone()) }).await?;
        count(|counters| {
            let path = if source.is_here() {
                &mut counters.host_copied_bytes
            } else {
                &mut counters.host_direct_bytes
            };
            *path += source.len() as u64;
        });
        Ok(())
    }

    async fn zero(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: as above.
        unsafe { self.memory.pointer(&range).write_bytes(0, range.len()) };
        count(|counters| counters.hole_bytes += range.len() as u64);
        Ok(())
    }
}

pub async fn read(file: &File, offset: u64, memory: &Memory, receipt: Receipt) -> Result<usize> {
    file.read_into(offset, memory.len(), &Host { memory, receipt }).await
}

pub async fn write(file: &File, position: Position, bytes: &[u8]) -> Result<()> {
    file.write(position, bytes).await?;
    count(|counters| counters.host_written_bytes += bytes.len() as u64);
    Ok(())
}
