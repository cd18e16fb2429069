//! Following one of a filesystem's policies that copy to a bucket: its backups, or an `export`.
//!
//! The node that leads the filesystem has a process do it. What has been done is recorded in the
//! filesystem's group, and every step is safe to repeat, so another node can take over at any moment.

mod export;
mod pace;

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
use self::pace::Pace;
use crate::job::Job;
use crate::tree::cluster::wait;
use crate::{Action, ClusterEnd, Error, Observer, Options, backup};

const ROUND: Duration = Duration::from_millis(250);
const MAX_FAULT_CHARACTERS: usize = 1000;

/// What a run says of itself: a summary if it did anything, or a fault.
type Outcome = Result<Option<String>, String>;

fn shorten(fault: &str) -> String {
    fault.chars().take(MAX_FAULT_CHARACTERS).collect()
}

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
    let fault = shorten(&report.fault);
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
    let (mut seen, mut pace) = (0, Pace::new());
    while let Some(policy) = wait(filesystem.policies())?.into_iter().find(|it| it.name == name) {
        if std::mem::replace(&mut seen, policy.index) != policy.index {
            pace = Pace::new();
        }
        if Instant::now() >= pace.rest_until {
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
            if let Some(news) = (Run { policy: &policy, root, options, interrupt }).go(&mut pace) {
                report(filesystem.cluster(), filesystem.id(), &policy, news, Vec::new())?;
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
    /// Does what is due. Returns a report if the group's is out of date.
    fn go(&self, pace: &mut Pace) -> Option<PolicyReport> {
        let (Policy { name, index, rule, .. }, last) =
            (self.policy, self.policy.report.clone().unwrap_or_default());
        let began_ns = self.root.filesystem.cluster().environment().clock.unix_ns();
        // Setting a policy, even to what it was, asks for a run.
        let is_owed = last.index != *index || !last.fault.is_empty();
        let is_due = |rule: &BackupRule| {
            is_owed || rule.schedule.unwrap_or_default().is_due(last.succeeded_ns, began_ns)
        };
        let outcome = match rule {
            Some(Rule::Backup(rule)) if is_due(rule) => {
                let outcome = self.back_up(rule);
                pace.rest_until = pace.note(b"", outcome.as_ref().err());
                outcome
            }
            Some(Rule::Export(rule)) => self.export(rule, pace),
            _ => Ok(None),
        };
        match outcome {
            _ if self.interrupt.load(Ordering::Relaxed) => None,
            Ok(Some(summary)) => {
                tracing::info!("policy {name}: {summary:?}");
                Some(PolicyReport { succeeded_ns: began_ns, summary, ..PolicyReport::default() })
            }
            Ok(None) => is_owed.then(|| PolicyReport { fault: String::new(), ..last }),
            Err(fault) if last.index == *index && last.fault == shorten(&fault) => None,
            Err(fault) => {
                tracing::warn!("policy {name} has failed, and will be tried again: {fault:?}");
                Some(PolicyReport { fault, ..last })
            }
        }
    }

    /// One that is whole has succeeded, even if old ones could not be dropped. Were it tried again, each
    /// try would push out an older backup.
    fn back_up(&self, rule: &BackupRule) -> Outcome {
        let (log, filesystem) = (Log::default(), &self.root.filesystem);
        let all =
            wait(filesystem.cluster().describe()).map_err(|error| error.to_string())?.filesystems;
        let record =
            all.iter().find(|it| it.id == filesystem.id().0).ok_or("the filesystem is gone")?;
        let job = Job::new(&self.options, &log, self.interrupt);
        let index = match backup::take(&job, &self.root, record, rule) {
            Ok(Some(index)) => index,
            failed => return log.conclude(failed).and(Err("a file could not be read".into())),
        };
        let but = log
            .conclude(Ok(()))
            .err()
            .map(|why| format!("; but {}", shorten(&why)))
            .unwrap_or_default();
        Ok(Some(format!(
            "took {}, and uploaded {}{but}",
            index.id,
            bytesize::ByteSize(index.uploaded_bytes).display().iec()
        )))
    }
}
