//! A node's metadata server, kept going when its disk fills.
//!
//! A file holds some of the disk in reserve. When the disk is nearly full the node says so, which
//! stops its groups from growing if they can't do without it, and gives the reserve up, so that there
//! is room to record deletes.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::fs::FallocateFlags;
use sluicefs_meta::{Server, ServerConfig, ServerError};

use super::devices::free_bytes;

const RESTART_DELAY: Duration = Duration::from_secs(2);

pub struct Metadata {
    config: ServerConfig,
    /// With where its failures come. Absent while it waits for room.
    server: Option<(Server, mpsc::Receiver<ServerError>)>,
    restart_at: Instant,
    reserve_bytes: u64,
    holds_reserve: bool,
    is_full: Arc<AtomicBool>,
}

impl Metadata {
    pub fn start(config: ServerConfig, reserve_bytes: u64) -> Result<Self> {
        let (server, restart_at, is_full) = (None, Instant::now(), Arc::default());
        let mut this =
            Self { config, server, restart_at, reserve_bytes, holds_reserve: false, is_full };
        this.holds_reserve = this.reserve_path().exists();
        this.tend()?;
        Ok(this)
    }

    /// Says whether the disk is down to its reserve.
    pub fn fullness(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let is_full = Arc::clone(&self.is_full);
        move || is_full.load(Ordering::Relaxed)
    }

    fn reserve_path(&self) -> PathBuf {
        self.config.dir.join("reserve")
    }

    /// Call it often. It fails if the server has stopped for any reason but a full disk.
    pub fn tend(&mut self) -> Result<()> {
        let mut failure = self.server.as_ref().and_then(|(_, failures)| failures.try_recv().ok());
        if self.server.is_none() && Instant::now() >= self.restart_at {
            failure = self.run().err();
        }
        let free_bytes = free_bytes(&self.config.dir).unwrap_or(u64::MAX);
        if let Some(error) = failure {
            self.server = None;
            // After any other failure to write, nobody knows what the disk has kept.
            let is_io = matches!(error, ServerError::Storage(sluicefs_meta::StorageError::Io(_)));
            if !is_io || free_bytes >= self.reserve_bytes / 2 {
                return Err(error.into());
            }
            tracing::warn!("the metadata server waits for room: {error}");
            self.restart_at =
                Instant::now() + if self.holds_reserve { Duration::ZERO } else { RESTART_DELAY };
        }
        if self.holds_reserve && free_bytes < self.reserve_bytes / 2 {
            self.holds_reserve = fs::remove_file(self.reserve_path()).is_err();
        } else if !self.holds_reserve && free_bytes / 2 >= self.reserve_bytes {
            self.holds_reserve = self.take_reserve().is_ok();
        }
        let is_full = !self.holds_reserve && free_bytes / 2 < self.reserve_bytes;
        match (self.is_full.swap(is_full, Ordering::Relaxed), is_full) {
            (false, true) => {
                tracing::warn!("the disk under {} is nearly full", self.config.dir.display())
            }
            (true, false) => {
                tracing::info!("the disk under {} has room again", self.config.dir.display())
            }
            _ => {}
        }
        Ok(())
    }

    fn run(&mut self) -> Result<(), ServerError> {
        let (config, (failed, failures)) = (self.config.clone(), mpsc::channel());
        // The log's library caches by thread, and must not see two lives of one folder.
        let starting =
            std::thread::spawn(|| Server::start(config, move |error| drop(failed.send(error))));
        self.server = Some((starting.join().expect("a panic aborts")?, failures));
        Ok(())
    }

    fn take_reserve(&self) -> io::Result<()> {
        let file = File::create(self.reserve_path())?;
        // Where space can't be set aside, the empty file stands for none.
        _ = rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, self.reserve_bytes);
        Ok(())
    }
}
