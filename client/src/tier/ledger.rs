//! What a drive's copies take, and may take. Each process changes it under a lock.
//!
//! It is five little-endian words and their checksum. Every scan puts the count right again.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, OFlags};
use sluicefs_proto::checksum::crc32c;

use super::folder::{Folder, unless_missing};
use crate::fork::PerProcess;
use crate::lock::Mutex;

const NAME: &str = "ledger";
/// A process that has been stopped while it holds the lock keeps others from storing, and no more.
const LOCK_WAIT: Duration = Duration::from_secs(1);

/// A child does not inherit fcntl's locks, but they are the whole process's, and any close frees them.
static TURN: PerProcess<Mutex<()>> = PerProcess::new();

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ledger {
    pub used_bytes: u64,
    /// Zero: only the drive's size limits them.
    pub limit_bytes: u64,
    /// In Unix milliseconds: when the last scan began, and a time since which every copy with no pin
    /// has been used. Both are zero if the ledger was missing or damaged.
    pub scanned_ms: u64,
    pub oldest_ms: u64,
    /// Grows whenever a pin comes or goes.
    pub pins: u64,
}

impl Ledger {
    fn from_file(file: &File) -> io::Result<Self> {
        let mut bytes = [[0; 8]; 6];
        file.read_at(bytes.as_flattened_mut(), 0)?;
        let [used_bytes, limit_bytes, scanned_ms, oldest_ms, pins, sum] =
            bytes.map(u64::from_le_bytes);
        let is_whole = sum == u64::from(crc32c(bytes[..5].as_flattened()));
        Ok(if is_whole {
            Self { used_bytes, limit_bytes, scanned_ms, oldest_ms, pins }
        } else {
            Self::default()
        })
    }

    fn store(self, file: &File) -> io::Result<()> {
        let Self { used_bytes, limit_bytes, scanned_ms, oldest_ms, pins } = self;
        let mut bytes =
            [used_bytes, limit_bytes, scanned_ms, oldest_ms, pins, 0].map(u64::to_le_bytes);
        bytes[5] = u64::from(crc32c(bytes[..5].as_flattened())).to_le_bytes();
        file.write_all_at(bytes.as_flattened(), 0)
    }

    /// With no lock, so a change that is under way may make it seem damaged.
    pub fn peek(folder: &Folder) -> io::Result<Self> {
        let _turn = TURN.get().lock();
        let file = unless_missing(folder.open(NAME, OFlags::RDONLY))?;
        file.as_ref().map_or(Ok(Self::default()), Self::from_file)
    }

    pub fn change<T>(folder: &Folder, change: impl FnOnce(&mut Self) -> T) -> io::Result<T> {
        let began = Instant::now();
        loop {
            {
                let _turn = TURN.get().lock();
                let (file, _) = folder.open_or_make(NAME)?;
                if rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive).is_ok() {
                    let before = Self::from_file(&file)?;
                    let mut after = before;
                    let output = change(&mut after);
                    return if after == before {
                        Ok(output)
                    } else {
                        after.store(&file).map(|()| output)
                    };
                }
            }
            if began.elapsed() > LOCK_WAIT {
                return Err(io::Error::other("another process keeps its ledger locked"));
            }
            std::thread::sleep(LOCK_WAIT / 10_000);
        }
    }
}
