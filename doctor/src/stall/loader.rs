//! A data loader and its trainer. As in PyTorch, each worker makes whole batches and may be two ahead,
//! and the trainer takes them from each in turn. The workers are threads, and only read.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{Advice, OFlags};

use super::survey::Entry;
use super::{Epoch, Error, Job, Work, host, on};

/// An epoch is cut short when it has taken this many times as long as it should, and at least so long.
const SLOWEST: f64 = 4.0;
const LEAST_TIME: Duration = Duration::from_secs(5);
const MAX_READ_BYTES: u64 = 4 << 20;

/// Samples that follow each other in one file.
#[derive(Clone, Copy)]
pub struct Run {
    pub file: usize,
    pub first: u64,
    pub samples: u64,
    pub sample_bytes: u64,
}

pub struct Loader<'a> {
    pub files: &'a [Entry],
    pub job: Job,
}

/// It leaves the time of access alone, where its user may.
fn open(path: &Path) -> std::io::Result<File> {
    let unseen =
        File::options().read(true).custom_flags(OFlags::NOATIME.bits().cast_signed()).open(path);
    unseen.or_else(|_| File::open(path))
}

impl Loader<'_> {
    pub fn drop_cached_pages(&self, runs: &[Run]) {
        // Pages that have just been written would stay.
        _ = runs.first().map(|run| open(&self.files[run.file].path).map(rustix::fs::syncfs));
        for run in runs.chunk_by(|one, next| one.file == next.file).map(|runs| runs[0]) {
            _ = open(&self.files[run.file].path)
                .map(|file| rustix::fs::fadvise(file, 0, None, Advice::DontNeed));
        }
    }

    pub fn synthetic(&self, runs: &[Run]) -> Epoch {
        self.run(runs, false).expect("it reads nothing")
    }

    pub fn real(&self, runs: &[Run], seed: u64) -> Result<Epoch, Error> {
        let mut runs = runs.to_vec();
        fastrand::Rng::with_seed(seed).shuffle(&mut runs);
        self.run(&runs, true)
    }

    /// Each worker gets whole batches' worth, the first ones one more than the last.
    fn deal(&self, runs: &[Run]) -> Vec<Vec<Run>> {
        let (batch, workers) = (u64::from(self.job.batch), u64::from(self.job.workers));
        let batches = runs.iter().map(|run| run.samples).sum::<u64>().div_ceil(batch);
        let mut rest: Vec<Run> = runs.iter().rev().copied().collect();
        let hand = |worker| {
            let (mut wanted, mut hand) =
                ((batches + workers - 1 - worker) / workers * batch, Vec::new());
            while wanted > 0
                && let Some(run) = rest.pop()
            {
                let samples = run.samples.min(wanted);
                hand.push(Run { samples, ..run });
                rest.extend((samples < run.samples).then_some(Run {
                    first: run.first + samples,
                    samples: run.samples - samples,
                    ..run
                }));
                wanted -= samples;
            }
            hand
        };
        (0..workers).map(hand).collect()
    }

    fn run(&self, runs: &[Run], is_real: bool) -> Result<Epoch, Error> {
        let (hands, stops) = (self.deal(runs), &AtomicBool::new(false));
        let steps = runs.iter().map(|run| run.samples).sum::<u64>().div_ceil(self.job.batch.into());
        let limit =
            Duration::from_secs_f64(self.job.step_seconds * steps as f64 * SLOWEST).max(LEAST_TIME);
        let (began, cpu_before) = (Instant::now(), host::CpuTimes::now());
        thread::scope(|scope| {
            let start = |hand| {
                let (sender, batches) = mpsc::sync_channel(1);
                (batches, scope.spawn(move || self.work(hand, is_real, &sender, stops)))
            };
            let (queues, workers): (Vec<_>, Vec<_>) =
                hands.iter().map(Vec::as_slice).map(start).unzip();
            let mut epoch = Epoch { workers: self.job.workers, ..Epoch::default() };
            for queue in queues.iter().cycle() {
                let asked = Instant::now();
                // Nothing is left, or that worker has failed.
                if began.elapsed() > limit || queue.recv().is_err() {
                    break;
                }
                epoch.waits_seconds.push(asked.elapsed().as_secs_f64());
                thread::sleep(Duration::from_secs_f64(self.job.step_seconds));
            }
            (epoch.seconds, epoch.cpu_busy) =
                (began.elapsed().as_secs_f64(), host::CpuTimes::now().busy_since(cpu_before));
            stops.store(true, Ordering::Relaxed);
            drop(queues);
            for worker in workers {
                epoch.work = epoch.work.and(worker.join().expect("a worker does not panic")?);
            }
            Ok(epoch)
        })
    }

    fn work(
        &self,
        hand: &[Run],
        is_real: bool,
        batches: &SyncSender<()>,
        stops: &AtomicBool,
    ) -> Result<Work, Error> {
        let (mut work, mut in_batch, mut buffer) = (Work::default(), 0, Vec::new());
        let (began, cpu_before, mut idle) =
            (Instant::now(), host::thread_cpu_and_wait(), Duration::ZERO);
        'runs: for run in hand {
            let (Entry { path, bytes }, opening) = (&self.files[run.file], Instant::now());
            let file = is_real.then(|| open(path)).transpose().map_err(on(path))?;
            (work.opens, work.open_seconds) =
                (work.opens + 1, work.open_seconds + opening.elapsed().as_secs_f64());
            for start in
                (run.first..run.first + run.samples).map(|sample| sample * run.sample_bytes)
            {
                if stops.load(Ordering::Relaxed) {
                    break 'runs;
                }
                if let Some(file) = &file {
                    work.bytes +=
                        read(file, start, (start + run.sample_bytes).min(*bytes), &mut buffer)
                            .map_err(on(path))?;
                    host::spin(Duration::from_secs_f64(self.job.decode_seconds));
                }
                in_batch = (in_batch + 1) % self.job.batch;
                if in_batch == 0 {
                    let offered = Instant::now();
                    _ = batches.send(());
                    idle += offered.elapsed();
                }
            }
            let closing = Instant::now();
            drop(file);
            work.open_seconds += closing.elapsed().as_secs_f64();
        }
        work.busy_seconds = began.elapsed().saturating_sub(idle).as_secs_f64();
        work.cpu_seconds = host::thread_cpu_and_wait()
            .saturating_sub(cpu_before)
            .as_secs_f64()
            .min(work.busy_seconds);
        if in_batch > 0 {
            _ = batches.send(());
        }
        Ok(work)
    }
}

/// Returns how much there was.
fn read(file: &File, start: u64, end: u64, buffer: &mut Vec<u8>) -> std::io::Result<u64> {
    let mut at = start;
    while at < end {
        let length = usize::try_from((end - at).min(MAX_READ_BYTES)).expect("it has been bounded");
        buffer.resize(buffer.len().max(length), 0);
        match file.read_at(&mut buffer[..length], at)? {
            0 => break,
            count => at += count as u64,
        }
    }
    Ok(at - start)
}

impl Work {
    pub(super) fn and(self, other: Self) -> Self {
        Self {
            opens: self.opens + other.opens,
            bytes: self.bytes + other.bytes,
            busy_seconds: self.busy_seconds + other.busy_seconds,
            open_seconds: self.open_seconds + other.open_seconds,
            cpu_seconds: self.cpu_seconds + other.cpu_seconds,
        }
    }
}
