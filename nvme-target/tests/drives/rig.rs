//! What every back end must do, and the means to ask it.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sluicefs_fabric::{Buffer, BufferPool};
use sluicefs_target::device::{BLOCK_BYTES, Device, Io, IoKind, Queue, Span};

const PATIENCE: Duration = Duration::from_secs(120);

/// The words of an environment variable.
pub fn named(variable: &str) -> Vec<String> {
    let text = std::env::var(variable).unwrap_or_default();
    let words: Vec<_> = text.split_whitespace().map(String::from).collect();
    assert!(!words.is_empty(), "{variable} names no drive; run this by tests/guest/run");
    words
}

pub fn noise(pool: &BufferPool, blocks: usize, seed: u64) -> Buffer {
    let mut buffer = pool.take(blocks * BLOCK_BYTES);
    fastrand::Rng::with_seed(seed).fill(&mut buffer);
    buffer
}

/// The whole buffer, at `device_block`.
pub fn whole(kind: IoKind, device_block: u64, buffer: Buffer) -> Io {
    let span = Span { device_block, buffer_block: 0, blocks: buffer.len() / BLOCK_BYTES };
    Io::transfer(0, kind, buffer, [span].into_iter().collect())
}

/// Sleeps whenever the queue says that it may, as a reactor does.
pub fn next(queue: &mut dyn Queue) -> (Io, io::Result<()>) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(finished) = queue.poll() {
            return finished;
        }
        if let Some(fd) = queue.readiness() {
            let limit = Timespec::try_from(PATIENCE).unwrap();
            let _ = poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit));
        }
        assert!(Instant::now() < deadline, "an operation never finished");
    }
}

pub fn attempt(queue: &mut dyn Queue, io: Io) -> io::Result<Option<Buffer>> {
    queue.submit(io);
    let (io, result) = next(queue);
    result.map(|()| io.buffer)
}

pub fn transfer(queue: &mut dyn Queue, kind: IoKind, device_block: u64, buffer: Buffer) -> Buffer {
    attempt(queue, whole(kind, device_block, buffer)).unwrap().unwrap()
}

/// Every buffer here is fresh, so addresses are reused for other memory all the time.
pub fn read(queue: &mut dyn Queue, device_block: u64, blocks: usize) -> Buffer {
    transfer(queue, IoKind::Read, device_block, noise(&BufferPool::new(0), blocks, u64::MAX))
}

pub fn write(queue: &mut dyn Queue, device_block: u64, blocks: usize, seed: u64) -> Buffer {
    transfer(queue, IoKind::Write, device_block, noise(&BufferPool::new(0), blocks, seed))
}

pub fn check_everything(device: &dyn Device) {
    let (mut first, mut second) = (device.queue().unwrap(), device.queue().unwrap());
    check_lengths(&mut *first, &mut *second, device.blocks());
    check_spans(&mut *first, &mut *second);
    check_burst(&mut *first);
    check_zeroing(&mut *second);
}

/// One page, two, a list of them, and either side of each drive's longest command.
fn check_lengths(writer: &mut dyn Queue, reader: &mut dyn Queue, end: u64) {
    for (blocks, seed) in [1, 2, 3, 4, 5, 127, 128, 129, 1027].into_iter().zip(0..) {
        let at = end - blocks as u64;
        let written = write(writer, at, blocks, seed);
        attempt(reader, Io::flush(0)).unwrap();
        assert!(*read(reader, at, blocks) == *written, "{blocks} blocks");
        assert!(*read(reader, end - 1, 1) == written[written.len() - BLOCK_BYTES..]);
    }
    let past_the_end = whole(IoKind::Read, end - 1, BufferPool::new(0).take(2 * BLOCK_BYTES));
    assert!(attempt(reader, past_the_end).is_err());
}

fn check_spans(writer: &mut dyn Queue, reader: &mut dyn Queue) {
    const SPANS: usize = 600;
    let span =
        |at: usize| Span { device_block: (SPANS - 1 - at) as u64, buffer_block: at, blocks: 1 };
    let buffer = noise(&BufferPool::new(0), SPANS, 1);
    let io = Io::transfer(0, IoKind::Write, buffer, (0..SPANS).map(span).collect());
    let written = attempt(writer, io).unwrap().unwrap();
    assert!(read(reader, 0, SPANS).chunks(BLOCK_BYTES).rev().eq(written.chunks(BLOCK_BYTES)));
}

fn check_burst(queue: &mut dyn Queue) {
    const BURST: usize = 700;
    let pool = BufferPool::new(0);
    for tag in 0..BURST {
        queue.submit(Io { tag, ..whole(IoKind::Write, tag as u64, noise(&pool, 1, tag as u64)) });
    }
    let mut finished: Vec<_> = (0..BURST).map(|_| next(queue)).collect();
    assert!(queue.poll().is_none());
    finished.sort_by_key(|(io, _)| io.tag);
    let stored = read(queue, 0, BURST);
    for (tag, ((io, result), block)) in finished.iter().zip(stored.chunks(BLOCK_BYTES)).enumerate()
    {
        assert!(result.is_ok() && io.tag == tag && io.buffer.as_deref() == Some(block));
    }
}

fn check_zeroing(queue: &mut dyn Queue) {
    let mut expected = write(queue, 0, 400, 2);
    let span = |device_block, blocks| Span { device_block, buffer_block: 0, blocks };
    let spans = [span(1, 1), span(50, 300)].into_iter().collect();
    attempt(queue, Io { tag: 0, kind: IoKind::Zero, buffer: None, spans }).unwrap();
    attempt(queue, Io::flush(0)).unwrap();
    expected[BLOCK_BYTES..2 * BLOCK_BYTES].fill(0);
    expected[50 * BLOCK_BYTES..350 * BLOCK_BYTES].fill(0);
    assert!(*read(queue, 0, 400) == *expected);
}
