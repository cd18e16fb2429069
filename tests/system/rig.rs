//! A `dev` cluster in a temporary folder, and the commands that tests run against it.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::machine::{NO_MOUNTS, can_mount};

pub const BINARY: &str = env!("CARGO_BIN_EXE_sluicefs");
pub const MIB: usize = 1 << 20;
const DEADLINE: Duration = Duration::from_secs(60);
/// A test that is still going then has its mounts killed, which ends any call that hangs in one.
pub const WATCHDOG: Duration = Duration::from_secs(300);

/// A process that another test starts inherits this one's open files, and flushes them as it
/// execs. With this test's nodes down that would hang, so tests take turns.
static TURN: Mutex<()> = Mutex::new(());

pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + DEADLINE;
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "waited {DEADLINE:?} for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Writes a whole file, and syncs it.
pub fn save(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = fs::File::create(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}

/// Compares without printing megabytes.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    let differs = || found.iter().zip(expected).position(|(one, other)| one != other);
    let lengths = (found.len(), expected.len());
    assert!(found == expected, "lengths {lengths:?}, first difference at {:?}", differs());
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).unwrap();
}

/// Whether it has ended, reaped or not.
pub fn has_ended(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

/// From a `status` file in `/proc`.
pub fn proc_field(path: &str, name: &str) -> String {
    let text = fs::read_to_string(path).unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().trim().into()
}

pub fn children(pid: u32) -> Vec<u32> {
    let parent = format!("\nPPid:\t{pid}\n");
    let is_child = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|it| it.contains(&parent))
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_child).collect()
}

/// Its children, and then theirs.
pub fn descendants(pid: u32) -> Vec<u32> {
    let children = children(pid);
    let further: Vec<u32> = children.iter().copied().flat_map(descendants).collect();
    [children, further].concat()
}

/// A cluster that is mounted on `a` and `b`, unless the machine can't mount.
pub fn mounted() -> Option<Rig> {
    can_mount().then(|| Rig::started(&[]))
}

/// A process that is killed if the test ends first.
pub struct Running(pub Child);

impl Running {
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("a process to end", || self.0.try_wait().unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Rig {
    folder: TempDir,
    dev: Option<Running>,
    /// Nodes that were started by hand.
    nodes: BTreeMap<u64, Running>,
    watched: Arc<Mutex<Option<u32>>>,
    _watchdog: mpsc::Sender<()>,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    /// An empty folder, with no cluster yet.
    pub fn new() -> Self {
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let (_watchdog, finished) = mpsc::channel();
        let watched = Arc::<Mutex<Option<u32>>>::default();
        let dev = Arc::clone(&watched);
        std::thread::spawn(move || {
            if finished.recv_timeout(WATCHDOG) == Err(RecvTimeoutError::Timeout) {
                let processes = dev.lock().unwrap().map(descendants).unwrap_or_default();
                processes.into_iter().for_each(|pid| signal(pid, Signal::KILL));
            }
        });
        let folder = TempDir::new().unwrap();
        Self { folder, dev: None, nodes: BTreeMap::new(), watched, _watchdog, _turn }
    }

    /// A cluster that is mounted on `a` and `b`, where the machine allows.
    pub fn started(flags: &[&str]) -> Self {
        // Finding that out takes a turn of its own.
        LazyLock::force(&NO_MOUNTS);
        let mut rig = Self::new();
        rig.start(flags);
        rig
    }

    pub fn start(&mut self, flags: &[&str]) {
        let mounts = if NO_MOUNTS.is_none() { &["--mount", "a", "--mount", "b"][..] } else { &[] };
        self.start_with(self.command(&[&["dev", "--dir", "d"], mounts, flags].concat()));
    }

    /// Runs a command that becomes `dev` or a target, until it is ready. Its output goes to `out` and `err`.
    pub fn start_with(&mut self, mut command: Command) {
        let file = |name| fs::File::create(self.path(name)).unwrap();
        let mut dev = Running(command.stdout(file("out")).stderr(file("err")).spawn().unwrap());
        *self.watched.lock().unwrap() = Some(dev.0.id());
        wait_for("dev to be ready", || {
            assert!(dev.0.try_wait().unwrap().is_none(), "dev ended: {}", self.text("err"));
            self.text("out").lines().any(|line| line.starts_with("ready")).then_some(())
        });
        self.dev = Some(dev);
    }

    pub fn dev_pid(&self) -> u32 {
        self.dev.as_ref().unwrap().0.id()
    }

    pub fn stop_with(&mut self, how: Signal) -> ExitStatus {
        *self.watched.lock().unwrap() = None;
        signal(self.dev_pid(), how);
        let status = self.dev.take().unwrap().wait();
        self.nodes.clear();
        status
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Any program, run in the folder and told where the cluster is.
    pub fn program(&self, program: impl AsRef<Path>, arguments: &[&str]) -> Command {
        let mut command = Command::new(program.as_ref());
        command.args(arguments).current_dir(self.folder.path()).stdin(Stdio::null());
        command.env("SLUICEFS_CONFIG", self.path("d/client.toml")).env_remove("SLUICEFS_LOG");
        // SAFETY: the closure makes two system calls, and allocates nothing.
        unsafe {
            command.pre_exec(|| {
                // A shell has what it starts in the background ignore this.
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?)
            });
        }
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        self.program(BINARY, arguments)
    }

    pub fn output(&self, mut command: Command) -> Output {
        let [out, err] = ["stdout", "stderr"].map(|name| self.path(name));
        let create = |path| fs::File::create(path).unwrap();
        let child = command.stdout(create(&out)).stderr(create(&err)).spawn().unwrap();
        let status = Running(child).wait();
        Output { status, stdout: fs::read(out).unwrap(), stderr: fs::read(err).unwrap() }
    }

    /// The output of a command that must succeed.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Vec<u8> {
        let Output { status, stdout, stderr } = self.output(self.command(arguments));
        assert!(status.success(), "{arguments:?}: {status}: {}", String::from_utf8_lossy(&stderr));
        stdout
    }

    #[track_caller]
    pub fn say(&self, arguments: &[&str]) -> String {
        String::from_utf8(self.run(arguments)).unwrap()
    }

    /// The command must fail with one line, which has all of `words`.
    #[track_caller]
    pub fn assert_refused(&self, arguments: &[&str], words: &[&str]) {
        let Output { status, stderr, .. } = self.output(self.command(arguments));
        let said = String::from_utf8(stderr).unwrap();
        assert!(matches!(status.code(), Some(1 | 2)), "{arguments:?}: {status}: {said}");
        assert_eq!(said.lines().count(), 1, "{arguments:?}: {said}");
        assert!(words.iter().all(|word| said.contains(word)), "{arguments:?}: {said}");
    }

    /// Stores `bytes` as `default:/name`, with no mount.
    #[track_caller]
    pub fn put(&self, name: &str, bytes: &[u8]) {
        fs::write(self.path("upload"), bytes).unwrap();
        self.run(&["cp", "upload", &format!("default:/{name}")]);
    }

    #[track_caller]
    pub fn get(&self, name: &str) -> Vec<u8> {
        self.run(&["cat", &format!("default:/{name}")])
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_slice(&self.run(&[arguments, &["--json"]].concat())).unwrap()
    }

    pub fn status(&self) -> Value {
        self.json(&["status"])
    }

    pub fn wait_for_status(&self, what: &str, mut holds: impl FnMut(&Value) -> bool) -> Value {
        wait_for(what, || {
            std::thread::sleep(Duration::from_millis(100));
            Some(self.status()).filter(&mut holds)
        })
    }

    pub fn node_pid(&self, node: u64) -> u32 {
        self.text(&format!("d/node{node}/pid")).trim().parse().unwrap()
    }

    /// The process that serves `a` or `b`, or is about to.
    pub fn mount_pid(&self, mount: &str) -> u32 {
        let supervisor = self.supervisor_pid(mount);
        wait_for("a server", || children(supervisor).into_iter().find(|&pid| !has_ended(pid)))
    }

    /// The process that holds that mount.
    pub fn supervisor_pid(&self, mount: &str) -> u32 {
        let serves = |pid: &u32| {
            let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            line.contains("\0mount\0") && line.contains(&format!("/{mount}\0"))
        };
        children(self.dev_pid()).into_iter().find(serves).unwrap()
    }

    /// Kills them all at the same moment.
    pub fn kill_nodes(&mut self, nodes: &[u64]) {
        let pids: Vec<u32> = nodes.iter().map(|&node| self.node_pid(node)).collect();
        pids.iter().for_each(|&pid| signal(pid, Signal::KILL));
        wait_for("the nodes to die", || pids.iter().copied().all(has_ended).then_some(()));
    }

    /// Returns once every node is up.
    pub fn restart_nodes(&mut self, nodes: &[u64]) {
        self.start_nodes(nodes, &[]);
        self.wait_until_up();
    }

    /// Puts a line at the top of a config.
    pub fn configure(&self, file: &str, line: &str) {
        fs::write(self.path(file), format!("{line}\n{}", self.text(file))).unwrap();
    }

    /// Restarts the nodes, each with one more line in its config.
    pub fn reconfigure(&mut self, nodes: &[u64], line: impl Fn(u64) -> String) {
        self.kill_nodes(nodes);
        for &node in nodes {
            self.configure(&format!("d/node{node}/node.toml"), &line(node));
        }
        self.restart_nodes(nodes);
    }

    pub fn start_nodes(&mut self, nodes: &[u64], flags: &[&str]) {
        for &node in nodes {
            let log = fs::File::create(self.path(format!("d/node{node}/log"))).unwrap();
            let mut command =
                self.command(&["node", "--config", &format!("d/node{node}/node.toml")]);
            self.nodes.insert(node, Running(command.args(flags).stderr(log).spawn().unwrap()));
        }
        wait_for("the nodes to serve", || {
            let serves = |node| self.text(&format!("d/node{node}/log")).contains("serves metadata");
            nodes.iter().all(serves).then_some(())
        });
    }

    pub fn wait_until_up(&self) {
        wait_for("the nodes to be up", || {
            self.status()["nodes"].as_array()?.iter().all(|node| node["up"] == true).then_some(())
        });
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if self.dev.is_some() {
            self.stop_with(Signal::TERM);
        }
        let mounts = fs::read_to_string("/proc/mounts").unwrap();
        let points = mounts.lines().filter_map(|line| line.split(' ').nth(1)).map(Path::new);
        for point in points.filter(|point| point.starts_with(self.folder.path())) {
            let _ = sluicefs_mount::detach(point);
        }
        if std::thread::panicking() {
            for log in ["d/mount1.log", "d/mount2.log", "d/node1/log", "d/node2/log", "d/node3/log"]
            {
                eprintln!("{log}:\n{}", fs::read_to_string(self.path(log)).unwrap_or_default());
            }
        }
    }
}
