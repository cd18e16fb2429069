//! Committing at exit what handles that are still open have written, as the kernel has a mount do.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use super::wait::block;
use crate::filesystem::{Client, Filesystem};
use crate::fork::PerProcess;
use crate::lock::Mutex;

static CLIENTS: PerProcess<Mutex<Vec<Weak<Client>>>> = PerProcess::new();

pub fn save_at_exit(filesystem: &Filesystem) {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    extern "C" fn at_exit() {
        let _ = std::panic::catch_unwind(save_writes);
    }
    let mut clients = CLIENTS.get().lock();
    clients.retain(|client| client.strong_count() > 0);
    clients.push(Arc::downgrade(&filesystem.0));
    if !WATCHING.swap(true, Ordering::Relaxed) {
        // SAFETY: it is a plain function, and a child inherits it with the flag.
        unsafe { libc::atexit(at_exit) };
    }
}

/// Commits all that this process has written, and says on standard error if it can't within 10 s.
/// `exit` does this by itself, so call it only before `_exit` or `exec`.
pub fn save_writes() {
    let clients: Vec<_> = CLIENTS.get().lock().iter().filter_map(Weak::upgrade).collect();
    for filesystem in clients.into_iter().map(Filesystem) {
        if let Err(why) = block(async |_| filesystem.save_soon().await) {
            let _ =
                writeln!(std::io::stderr(), "sluicefs: writes to open files may be lost: {why}");
        }
    }
}
