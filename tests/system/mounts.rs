//! Mounts beside those of `dev`, with flags of their own.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::mpsc::{self, RecvTimeoutError};

use rustix::process::Signal;

use crate::rig::{Rig, Running, WATCHDOG, children, has_ended, signal, wait_for};

/// Dropping it kills its processes, as a power cut would.
pub struct Mount {
    supervisor: Running,
    point: PathBuf,
    _watchdog: mpsc::Sender<()>,
}

fn kill_with_server(supervisor: u32) {
    if !has_ended(supervisor) {
        signal(supervisor, Signal::STOP);
        let all = [children(supervisor), vec![supervisor]].concat();
        all.iter().for_each(|&pid| signal(pid, Signal::KILL));
        wait_for("a mount to die", || all.iter().copied().all(has_ended).then_some(()));
    }
}

impl Rig {
    /// Mounts on `name`, with the log in `name.log`.
    pub fn mount(&self, name: &str, flags: &[&str]) -> Mount {
        let (point, log) = (self.path(name), format!("{name}.log"));
        fs::create_dir_all(&point).unwrap();
        let mut command = self.command(&[&["mount", "default", name], flags].concat());
        command.stdout(Stdio::null()).stderr(File::create(self.path(&log)).unwrap());
        let mut supervisor = Running(command.spawn().unwrap());
        let ((_watchdog, finished), pid) = (mpsc::channel(), supervisor.0.id());
        std::thread::spawn(move || {
            if finished.recv_timeout(WATCHDOG) == Err(RecvTimeoutError::Timeout) {
                kill_with_server(pid);
            }
        });
        wait_for("a mount", || {
            assert!(supervisor.0.try_wait().unwrap().is_none(), "{}", self.text(&log));
            sluicefs_mount::is_mounted(&point).then_some(())
        });
        Mount { supervisor, point, _watchdog }
    }
}

impl Mount {
    pub fn kill_server(&self) {
        children(self.supervisor.0.id()).into_iter().for_each(|pid| signal(pid, Signal::KILL));
    }

    /// Asks it to stop, and waits for it.
    pub fn stop(mut self) {
        signal(self.supervisor.0.id(), Signal::TERM);
        assert!(self.supervisor.wait().success());
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.point.with_extension("log")).unwrap());
        }
        kill_with_server(self.supervisor.0.id());
        _ = sluicefs_mount::detach(&self.point);
    }
}

/// All the files in or beneath a folder.
pub fn files_in(folder: PathBuf) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut all =
        Vec::from_iter(paths.flat_map(|it| if it.is_dir() { files_in(it) } else { vec![it] }));
    all.sort();
    all
}
