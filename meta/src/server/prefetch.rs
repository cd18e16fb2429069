//! Keeps several reads of the disk in flight for a leader whose rows are cold.
//!
//! A group answers on one thread, which waits for each page that is not cached. So while its queries
//! go to the disk, other threads run them too, as they arrive, and throw the answers away. The group
//! then finds the pages cached or on their way. Nothing depends on this work being done.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once, Weak};
use std::thread;

use crossbeam::channel::{self, Receiver, Sender};
use nix::sys::resource::{UsageWho, getrusage};
use prost::Message;
use sluicefs_proto::message::Query;
use sluicefs_proto::message::query::Kind;
use sluicefs_raft::Rows;

use crate::filesystem;
use crate::group::Foreseen;
use crate::refusal::Stop;

/// A node's most reads in flight, besides each group's own.
const THREADS: usize = 16;
/// Queries past these are left to their groups.
const QUEUED_QUERIES: usize = 1024;
/// So are larger ones, which bounds the queue's memory.
const MAX_QUERY_BYTES: usize = 4096;
/// Whether a group is cold is judged again after this many queries.
const WINDOW_QUERIES: u64 = 64;
/// It is, if they read a page for every fourth. With fewer reads there is little to overlap.
const COLD_BYTES: u64 = WINDOW_QUERIES / 4 * 4096;

struct Job {
    rows: Box<dyn Rows + Send>,
    query: Query,
    report: Weak<Report>,
}

/// What the pool tells one group.
struct Report {
    /// In this window.
    fetched_bytes: AtomicU64,
    failure: Once,
}

/// A node's threads. They end when this and all its prefetchers are dropped.
pub struct Pool(Sender<Job>);

impl Pool {
    pub fn start() -> io::Result<Self> {
        let (jobs, queued) = channel::bounded(QUEUED_QUERIES);
        for _ in 0..THREADS {
            let queued = queued.clone();
            thread::Builder::new().name("prefetch".to_owned()).spawn(move || work(queued))?;
        }
        Ok(Self(jobs))
    }

    /// Call this, and use the result, on the group's thread.
    pub fn prefetcher(&self) -> Prefetcher {
        Prefetcher {
            jobs: self.0.clone(),
            meter: DiskMeter::default(),
            report: Arc::new(Report { fetched_bytes: AtomicU64::new(0), failure: Once::new() }),
            queries: 0,
            is_cold: false,
        }
    }
}

fn work(queued: Receiver<Job>) {
    let mut meter = DiskMeter::default();
    for Job { rows, query, report } in queued {
        let answer = filesystem::query::answer(rows.as_ref(), query);
        let bytes = meter.take_bytes();
        // A group that has stopped has closed its file, which fails these reads.
        let Some(report) = report.upgrade() else { continue };
        report.fetched_bytes.fetch_add(bytes, Ordering::Relaxed);
        // The group will stop too, but redb tells only the first reader why.
        if let Err(Stop::Fatal(error)) = answer {
            report.failure.call_once(|| tracing::error!("can't prefetch metadata: {error}"));
        }
    }
}

/// One group's use of the pool.
pub struct Prefetcher {
    jobs: Sender<Job>,
    meter: DiskMeter,
    report: Arc<Report>,
    queries: u64,
    is_cold: bool,
}

impl Prefetcher {
    /// Takes a query before the group does. If it is worth running, `foresee` says how.
    pub fn offer(&mut self, query: &Query, foresee: impl FnOnce() -> Option<Foreseen>) {
        if !query.kind.as_ref().is_some_and(is_about_one_file) {
            return;
        }
        self.queries += 1;
        if self.queries.is_multiple_of(WINDOW_QUERIES) {
            let fetched_bytes = self.report.fetched_bytes.swap(0, Ordering::Relaxed);
            self.is_cold = self.meter.take_bytes() + fetched_bytes >= COLD_BYTES;
        }
        if self.is_cold
            && query.encoded_len() <= MAX_QUERY_BYTES
            && let Some((rows, query)) = foresee()
        {
            let _ = self.jobs.try_send(Job { rows, query, report: Arc::downgrade(&self.report) });
        }
    }
}

/// The others cost too much to run twice, and mostly read pages that lie together.
fn is_about_one_file(kind: &Kind) -> bool {
    use Kind::{GetInode, GetMap, GetXattrs, Lookup, Open};
    matches!(kind, Lookup(_) | GetInode(_) | Open(_) | GetMap(_) | GetXattrs(_))
}

/// Counts what the calling thread reads from disks, which leaves out what the page cache had.
#[derive(Default)]
struct DiskMeter {
    sectors: u64,
}

impl DiskMeter {
    /// Since the last call.
    fn take_bytes(&mut self) -> u64 {
        let usage = getrusage(UsageWho::RUSAGE_THREAD);
        let sectors = usage.map_or(self.sectors, |usage| usage.block_reads().unsigned_abs());
        (sectors - std::mem::replace(&mut self.sectors, sectors)) * 512
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use sluicefs_proto::message::{List, Lookup};
    use sluicefs_raft::{Error, Result};

    use super::*;

    const DEADLINE: Duration = Duration::from_secs(30);

    /// A disk that says when a read begins, and fails it once `release` has no sender.
    #[derive(Clone)]
    struct Stuck {
        begun: Sender<()>,
        release: Receiver<()>,
    }

    impl Rows for Stuck {
        fn get(&self, _: &[u8]) -> Result<Option<Vec<u8>>> {
            let _ = (self.begun.send(()), self.release.recv());
            Err(Error::Io("the disk has failed".to_owned()))
        }

        fn scan(&self, from: &[u8], _: &[u8], _: usize) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
            self.get(from).map(|_| Vec::new())
        }
    }

    /// Offers a window's queries, which read that much, and returns how many it wanted to run.
    fn window(prefetcher: &mut Prefetcher, kind: &Kind, bytes: u64, rows: &Stuck) -> u64 {
        let (query, mut run) = (Query { kind: Some(kind.clone()), ..Query::default() }, 0);
        prefetcher.report.fetched_bytes.store(bytes, Ordering::Relaxed);
        for _ in 0..WINDOW_QUERIES {
            // This thread reads the disk too, for the test's own code.
            prefetcher.meter.take_bytes();
            prefetcher.offer(&query, || {
                run += 1;
                Some((Box::new(rows.clone()), query.clone()))
            });
        }
        run
    }

    #[test]
    fn only_short_queries_are_run_twice_and_only_while_they_read_the_disk() {
        let rows = Stuck { begun: channel::unbounded().0, release: channel::never() };
        let mut prefetcher = Pool(channel::bounded(0).0).prefetcher();
        let (lookup, list) = (Kind::Lookup(Lookup::default()), Kind::List(List::default()));
        let huge = Kind::Lookup(Lookup { parent: 1, name: vec![0; MAX_QUERY_BYTES] });
        let (warm, cold) = ((&lookup, 0), (&lookup, COLD_BYTES));
        let runs = [cold, (&list, 0), (&huge, COLD_BYTES), warm, warm]
            .map(|(kind, bytes)| window(&mut prefetcher, kind, bytes, &rows));
        assert_eq!(runs, [1, 0, 0, WINDOW_QUERIES - 1, 0]);
    }

    #[test]
    fn a_stuck_disk_holds_every_thread_and_never_the_group() {
        let ((begun, begins), (holding, release)) = (channel::unbounded(), channel::bounded(0));
        let (rows, lookup) = (Stuck { begun, release }, Kind::Lookup(Lookup::default()));
        let mut prefetcher = Pool::start().unwrap().prefetcher();
        window(&mut prefetcher, &lookup, COLD_BYTES, &rows);
        window(&mut prefetcher, &lookup, COLD_BYTES, &rows);
        (0..THREADS).for_each(|_| begins.recv_timeout(DEADLINE).unwrap());
        for _ in 0..2 * QUEUED_QUERIES as u64 / WINDOW_QUERIES {
            window(&mut prefetcher, &lookup, COLD_BYTES, &rows);
        }
        drop((holding, prefetcher, rows));
        let mut later = 0;
        while begins.recv_timeout(DEADLINE).is_ok() {
            later += 1;
        }
        assert_eq!(later, QUEUED_QUERIES);
    }
}
