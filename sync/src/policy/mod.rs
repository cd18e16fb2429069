//! Following one of a filesystem's policies that copy to a bucket: its backups, or an `export`.
//!
//! The node that leads the filesystem has a process do it. What has been done is recorded in the
//! filesystem's group, and every step is safe to repeat, so another node can take over at any moment.

mod export;

use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::executor::block_on;
use parking_lot::Mutex;
use sluicefs_client::{Cluster, Filesystem, Manner};
use sluicefs_proto::id::FilesystemId;
use sluicefs_proto::message::policy::Rule;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{BackupRule, Done, Policy, PolicyReport, Receipt, Upkeep};

pub use self::export::check_rule;
use crate::job::Job;
use crate::tree::cluster::wait;
use crate::{Action, ClusterEnd, Error, Observer, Options, backup};

const ROUND: Duration = Duration::from_millis(250);
/// After a failure it waits this long, and twice as long after each further one.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
const MAX_FAULT_CHARACTERS: usize = 1000;

/// What a run says of itself: a summary if it did anything, or a fault.
type Outcome = Result<Option<String>, String>;

/// Keeps the first failure of a run.
#[derive(Default)]
struct Log(Mutex<Option<String>>);

impl Observer for Log {
    fn will_read(&self, _: u64) {}

    fn has_read(&self, _: u64) {}

    fn acted(&self, _: Action, _: &[u8]) {}

    fn failed(&self, verb: &str, path: &[u8], cause: &io::Error) {
        let path =
            if path.is_empty() { "the bucket".into() } else { String::from_utf8_lossy(path) };
        self.0.lock().get_or_insert_with(|| format!("can't {verb} {path}: {cause}"));
    }
}

impl Log {
    fn conclude<T>(&self, ended: Result<T, Error>) -> Result<T, String> {
        let value = ended.map_err(|error| match error {
            Error::Source(cause) => format!("can't read the filesystem: {cause}"),
            Error::Destination(cause) | Error::Halted(cause) => cause.to_string(),
            error => error.to_string(),
        })?;
        self.0.lock().take().map_or(Ok(value), Err)
    }
}

/// One try at a policy.
struct Run<'a> {
    policy: &'a Policy,
    root: ClusterEnd,
    options: Options,
    interrupt: &'a Arc<AtomicBool>,
}

/// Tells the group how a policy stands. `cluster` must hold a node's credential.
pub fn report(
    cluster: &Cluster,
    filesystem: FilesystemId,
    policy: &Policy,
    report: PolicyReport,
    receipts: Vec<Receipt>,
) -> io::Result<()> {
    let fault = report.fault.chars().take(MAX_FAULT_CHARACTERS).collect();
    let report = Some(Box::new(PolicyReport {
        name: policy.name.clone(),
        index: policy.index,
        fault,
        ..report
    }));
    let upkeep = Upkeep { report, receipts, ..Upkeep::default() };
    wait(cluster.call::<Done>(filesystem.into(), Ask::Upkeep(upkeep))).map(drop)
}

/// Works until the policy is removed, or `interrupt` is set. `cluster` must hold a node's credential.
pub fn follow(
    cluster: &Cluster,
    id: FilesystemId,
    name: &str,
    interrupt: &Arc<AtomicBool>,
) -> io::Result<()> {
    let filesystem =
        wait(Filesystem::open_id(cluster, id, Manner { leases: true, ..Manner::default() }))?;
    let ended = keep_following(&filesystem, name, interrupt);
    block_on(filesystem.leave());
    ended
}

fn keep_following(
    filesystem: &Filesystem,
    name: &str,
    interrupt: &Arc<AtomicBool>,
) -> io::Result<()> {
    let (mut pause, mut rest, mut seen) = (FIRST_PAUSE, Instant::now(), 0);
    let clock = &filesystem.cluster().environment().clock;
    while let Some(policy) = wait(filesystem.policies())?.into_iter().find(|it| it.name == name) {
        if std::mem::replace(&mut seen, policy.index) != policy.index || Instant::now() >= rest {
            let root = ClusterEnd {
                filesystem: filesystem.clone(),
                caller: policy.caller(),
                identity: None,
                path: Vec::new(),
            };
            let options = Options {
                bytes_per_second: NonZeroU64::new(policy.bytes_per_second),
                ..Options::default()
            };
            let (run, began_ns) =
                (Run { policy: &policy, root, options, interrupt }, clock.unix_ns());
            let last = policy.report.clone().unwrap_or_default();
            // Setting a policy, even to what it was, asks for a run.
            let is_owed = last.index != policy.index || !last.fault.is_empty();
            let outcome = match &policy.rule {
                Some(Rule::Backup(rule))
                    if is_owed
                        || rule
                            .schedule
                            .unwrap_or_default()
                            .is_due(last.succeeded_ns, began_ns) =>
                {
                    run.back_up(rule)
                }
                Some(Rule::Export(rule)) => run.export(rule, &mut rest),
                _ => Ok(None),
            };
            let next = match outcome {
                _ if interrupt.load(Ordering::Relaxed) => break,
                Ok(Some(summary)) => {
                    tracing::info!("policy {name}: {summary:?}");
                    Some(PolicyReport {
                        succeeded_ns: began_ns,
                        summary,
                        ..PolicyReport::default()
                    })
                }
                Ok(None) => is_owed.then(|| PolicyReport { fault: String::new(), ..last }),
                Err(fault) => {
                    tracing::warn!(
                        "policy {name} has failed, and is tried again in {pause:?}: {fault:?}"
                    );
                    (rest, pause) = (Instant::now() + pause, LONGEST_PAUSE.min(pause * 2));
                    Some(PolicyReport { fault, ..last })
                }
            };
            if let Some(next) = next {
                pause = if next.fault.is_empty() { FIRST_PAUSE } else { pause };
                report(filesystem.cluster(), filesystem.id(), &policy, next, Vec::new())?;
            }
        }
        if interrupt.load(Ordering::Relaxed) {
            break;
        }
        std::thread::sleep(ROUND);
    }
    Ok(())
}

impl Run<'_> {
    fn back_up(&self, rule: &BackupRule) -> Outcome {
        let (log, filesystem) = (Log::default(), &self.root.filesystem);
        let all =
            wait(filesystem.cluster().describe()).map_err(|error| error.to_string())?.filesystems;
        let record =
            all.iter().find(|it| it.id == filesystem.id().0).ok_or("the filesystem is gone")?;
        let job = Job::new(&self.options, &log, self.interrupt);
        let index = log
            .conclude(backup::take(&job, &self.root, record, rule))?
            .ok_or("a file could not be read")?;
        Ok(Some(format!(
            "took {}, and uploaded {}",
            index.id,
            bytesize::ByteSize(index.uploaded_bytes).display().iec()
        )))
    }
}
