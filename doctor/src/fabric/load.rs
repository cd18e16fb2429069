//! Putting a load on a block namespace, and timing each command.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use sluicefs_fabric::{BlockError, BlockHost, BufferPool, Transfer};
use sluicefs_proto::message::{Load, Measurement};
use sluicefs_proto::nvme::{BlockCommand, Blocks, Status};

use super::{Error, outstanding_bytes};

/// A host whose commands carry the moment at which they were queued.
pub type TimedHost = BlockHost<Instant>;

/// Bounds the memory of one load.
const MAX_OUTSTANDING_BYTES: u64 = 256 << 20;
/// Latencies above this count as this.
const LONGEST_NS: u64 = 60_000_000_000;
const FILL_DEPTH: u32 = 8;

/// The latencies of the commands that are answered in a window of time. A tenth as long comes first
/// and is not counted, since buffers and TCP's windows start cold.
pub(super) struct Stopwatch {
    start: Instant,
    end: Instant,
    latencies: Histogram<u64>,
}

impl Stopwatch {
    pub fn start(load: &Load) -> Self {
        let duration = Duration::from_millis(load.duration_ms.into());
        let start = Instant::now() + duration / 10;
        let latencies = Histogram::new_with_bounds(1, LONGEST_NS, 3).expect("the bounds are valid");
        Self { start, end: start + duration, latencies }
    }

    /// Notes a command that was answered at `now`. Returns whether to send another.
    pub fn note(&mut self, sent: Instant, now: Instant) -> bool {
        if now >= self.end && self.latencies.is_empty() {
            // A target that is slower than the window still gets a figure.
            self.end = now;
        }
        if (self.start..=self.end).contains(&now) {
            self.latencies.saturating_record(nanoseconds(now - sent));
        }
        now < self.end
    }

    pub fn finish(self) -> Measurement {
        let [p50_ns, p99_ns, p999_ns, max_ns] =
            [0.5, 0.99, 0.999, 1.0].map(|quantile| self.latencies.value_at_quantile(quantile));
        let (commands, elapsed_ns) = (self.latencies.len(), nanoseconds(self.end - self.start));
        Measurement { commands, elapsed_ns, p50_ns, p99_ns, p999_ns, max_ns }
    }
}

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// Runs `load` at random places of the namespace. With `spins` it never sleeps, which takes a core.
pub fn run(host: &mut TimedHost, load: &Load, spins: bool) -> Result<Measurement, Error> {
    let (count, mut random) = (check(host, load)?, fastrand::Rng::new());
    let places = host.blocks() / u64::from(count);
    let mut stopwatch = Stopwatch::start(load);
    drive(host, load, spins, |answered| {
        let goes_on = answered.is_none_or(|(sent, now)| stopwatch.note(sent, now));
        goes_on.then(|| Blocks { first: random.u64(..places) * u64::from(count), count })
    })?;
    Ok(stopwatch.finish())
}

/// Writes the whole namespace. Blocks that were never written read faster than any real ones.
pub fn fill(host: &mut TimedHost) -> Result<(), Error> {
    let block_bytes = u32::try_from(most_bytes(host)).expect("a transfer is short");
    let load = Load { writes: true, block_bytes, depth: FILL_DEPTH, duration_ms: 0 };
    let count = check(host, &load)?;
    let mut firsts = (0..host.blocks() / u64::from(count)).map(|place| place * u64::from(count));
    drive(host, &load, false, |_| firsts.next().map(|first| Blocks { first, count }))
}

/// The most that one command can move.
fn most_bytes(host: &TimedHost) -> usize {
    let blocks = usize::try_from(host.blocks()).unwrap_or(usize::MAX);
    host.max_transfer_bytes().min(blocks.saturating_mul(host.block_bytes()))
}

/// The blocks in each of the load's commands.
fn check(host: &TimedHost, load: &Load) -> Result<u32, Error> {
    let (bytes, block) = (load.block_bytes as usize, host.block_bytes());
    let most = most_bytes(host);
    if !(block..=most).contains(&bytes) || !bytes.is_multiple_of(block) {
        return Err(Error::Load(format!(
            "it can't move {bytes} bytes at once; give a --block-size that is a multiple of {block}, up to {most}"
        )));
    } else if load.depth == 0 || outstanding_bytes(load) > MAX_OUTSTANDING_BYTES {
        return Err(Error::Load("--depth times --block-size must be from 1 to 256 MiB".into()));
    }
    Ok(u32::try_from(bytes / block).expect("it is no more than the bytes"))
}

/// `next` is told when a command was sent and answered, unless it is asked for one of the first.
fn drive(
    host: &mut TimedHost,
    load: &Load,
    spins: bool,
    mut next: impl FnMut(Option<(Instant, Instant)>) -> Option<Blocks>,
) -> Result<(), Error> {
    let (bytes, pool) = (load.block_bytes as usize, BufferPool::new(4 << 20));
    let command = |blocks| match load.writes {
        true => BlockCommand::Write { blocks, durable: false },
        false => BlockCommand::Read { blocks, durable: false },
    };
    let mut data = pool.take(bytes);
    // Some drives compress what they can.
    fastrand::fill(&mut data);
    let (data, mut outstanding) = (Arc::new(data), 0);
    while outstanding < load.depth {
        if !host.has_room() {
            return Err(Error::Load(format!(
                "it takes {outstanding} commands at once; lower --depth"
            )));
        }
        let Some(blocks) = next(None) else { break };
        let transfer = match load.writes {
            true => Transfer::Write(Arc::clone(&data)),
            false => Transfer::Read(pool.take(bytes)),
        };
        host.submit(command(blocks), transfer, Instant::now());
        outstanding += 1;
    }
    while outstanding > 0 {
        let Some(answer) = host.poll(!spins)? else { continue };
        match answer.completion.status {
            Status::SUCCESS if load.writes || answer.read_bytes == bytes => {}
            Status::SUCCESS => return Err(BlockError::Command(Status::DATA_TRANSFER_ERROR).into()),
            status => return Err(BlockError::Command(status).into()),
        }
        let now = Instant::now();
        match next(Some((answer.context, now))) {
            Some(blocks) => host.submit(command(blocks), answer.transfer, now),
            None => outstanding -= 1,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn only_answers_within_the_window_count() {
        let mut stopwatch = Stopwatch::start(&Load { duration_ms: 100, ..Load::default() });
        let start = stopwatch.start;
        let answers = [(start - MS, 7), (start + MS, 1), (start + MS, 1), (start + 2 * MS, 4)];
        assert!(answers.iter().all(|&(now, took)| stopwatch.note(now - took * MS, now)));
        assert!(!stopwatch.note(start, start + 101 * MS));
        let Measurement { commands, elapsed_ns, p50_ns, max_ns, .. } = stopwatch.finish();
        assert_eq!(
            [commands, elapsed_ns, p50_ns / 10_000, max_ns / 10_000],
            [3, 100_000_000, 100, 400]
        );
    }

    #[test]
    fn the_window_stretches_to_a_first_answer_that_is_late() {
        let mut stopwatch = Stopwatch::start(&Load { duration_ms: 100, ..Load::default() });
        let start = stopwatch.start;
        assert!(!stopwatch.note(start, start + 250 * MS));
        let Measurement { commands, elapsed_ns, .. } = stopwatch.finish();
        assert_eq!((commands, elapsed_ns), (1, 250_000_000));
    }
}
