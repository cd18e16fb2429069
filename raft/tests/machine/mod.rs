//! A key-value state machine that also counts its commands.

use sluicefs_raft::{Error, Replica, Result, Rows, RowsMut};

const COUNT_KEY: &[u8] = b"#count";

/// Commands are `key=value`, or `key` to delete it. An empty one changes only the count, and `!`
/// fails halfway. The reply is the count of commands so far.
pub fn apply(rows: &mut dyn RowsMut, _index: u64, command: &[u8]) -> Result<Vec<u8>> {
    let reply = (count_in(rows)? + 1).to_le_bytes();
    rows.put(COUNT_KEY, &reply)?;
    match command.iter().position(|byte| *byte == b'=') {
        Some(at) => rows.put(&command[..at], &command[at + 1..])?,
        None if command == b"!" => return Err(Error::Corrupt("a test row".to_owned())),
        None => rows.delete(command)?,
    }
    Ok(reply.to_vec())
}

pub fn put(key: &str, value: impl AsRef<[u8]>) -> Vec<u8> {
    [key.as_bytes(), b"=", value.as_ref()].concat()
}

pub fn decode_count(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(bytes.try_into().unwrap())
}

pub fn count_in(rows: &dyn Rows) -> Result<u64> {
    Ok(rows.get(COUNT_KEY)?.map_or(0, |bytes| decode_count(&bytes)))
}

pub fn count(replica: &Replica) -> u64 {
    replica.with_rows(count_in).unwrap()
}

pub fn all_rows(replica: &Replica) -> Vec<(Vec<u8>, Vec<u8>)> {
    replica.with_rows(|rows| rows.scan(b"", &[0xff], usize::MAX)).unwrap()
}
