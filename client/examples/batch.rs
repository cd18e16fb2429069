//! Reads a file's records into parts of one registered buffer, all at once.
//! Run it with: sluicefs dev -- cargo run -p sluicefs-client --example batch

use sluicefs_client::library::{Batch, Connection, Direction, Memory, Request};

const RECORD_BYTES: usize = 100_000;

/// Needs `SLUICEFS_CONFIG`.
pub fn main() -> sluicefs_client::Result<()> {
    let fs = Connection::connect("default")?;
    let records = fs.create("records")?;
    records.write_at(0, &(0..16).flat_map(|n| [n; RECORD_BYTES]).collect::<Vec<u8>>())?;
    records.close()?;

    let (handle, mut buffer) = (fs.open("records")?, Memory::zeroed(16 * RECORD_BYTES));
    buffer.register();
    let request = |tag: u8| {
        let offset = usize::from(tag) * RECORD_BYTES;
        let (handle, memory) = (handle.clone(), buffer.split_off(offset));
        Request { handle, direction: Direction::Read, offset: offset as u64, memory, tag }
    };
    let batch = Batch::new(16)?;
    batch.submit(&mut (0..16).rev().map(request).collect())?;

    while batch.outstanding() > 0 {
        for done in batch.wait(1, 16, None) {
            assert_eq!(done.result?, RECORD_BYTES);
            assert!(done.memory.as_slice() == Some(&[done.tag; RECORD_BYTES]));
        }
    }
    fs.remove_file("records")
}
