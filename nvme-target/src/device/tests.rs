use sluicefs_fabric::BufferPool;

use super::*;

const BLOCKS: usize = 2048;

fn block_io(kind: IoKind, blocks: &[u64], fill: u8) -> Io {
    let mut buffer = BufferPool::new(0).take(blocks.len() * BLOCK_BYTES);
    for (block, step) in buffer.chunks_mut(BLOCK_BYTES).zip((0..=u8::MAX).cycle()) {
        block.fill(fill.wrapping_add(step));
    }
    let spans = blocks.iter().enumerate();
    let spans =
        spans.map(|(buffer_block, &device_block)| Span { device_block, buffer_block, blocks: 1 });
    Io::transfer(fill.into(), kind, buffer, spans.collect())
}

fn every_back_end() -> Vec<Box<dyn Device>> {
    let mut devices: Vec<Box<dyn Device>> = vec![
        Box::new(MemoryDevice::new(BLOCKS * BLOCK_BYTES)),
        Box::new(MemoryDevice::with_write_cache(BLOCKS * BLOCK_BYTES, 1)),
    ];
    for io in [FileIo::Uring, FileIo::Threads, FileIo::BufferedThreads] {
        let (file, size_bytes) = (tempfile::tempfile().unwrap(), (BLOCKS * BLOCK_BYTES) as u64);
        file.set_len(size_bytes).unwrap();
        devices.push(Box::new(FileDevice::new(format!("{io:?}"), file, size_bytes, io).unwrap()));
    }
    devices
}

#[test]
fn what_one_queue_writes_another_reads_even_with_more_spans_than_a_ring_holds() {
    let scattered: Vec<u64> = (0..1000).rev().map(|block| 2 * block).collect();
    for device in every_back_end() {
        let (mut writer, mut reader) = (device.queue().unwrap(), device.queue().unwrap());
        let (written, result) = run(&mut *writer, block_io(IoKind::Write, &scattered, 7));
        result.unwrap();
        run(&mut *reader, Io::flush(0)).1.unwrap();
        let (read, result) = run(&mut *reader, block_io(IoKind::Read, &scattered, 0));
        result.unwrap();
        assert!(read.buffer.as_deref() == written.buffer.as_deref(), "{}", device.name());
    }
}

#[test]
fn every_operation_of_a_burst_comes_back_once_and_wakes_a_sleeper() {
    for device in every_back_end() {
        let mut queue = device.queue().unwrap();
        (0..200).for_each(|at| queue.submit(block_io(IoKind::Write, &[at.into(), 1000], at)));
        let mut tags = Vec::new();
        while tags.len() < 200 {
            match queue.poll() {
                Some((io, result)) => tags.push(result.map(|()| io.tag).unwrap()),
                None => wait(&*queue),
            }
        }
        tags.sort_unstable();
        assert!(tags.into_iter().eq(0..200) && queue.poll().is_none(), "{}", device.name());
    }
}

#[test]
fn zeroing_clears_its_spans_and_no_other_block() {
    for device in every_back_end() {
        let mut queue = device.queue().unwrap();
        run(&mut *queue, block_io(IoKind::Write, &[0, 1, 2, 3], 1)).1.unwrap();
        run(&mut *queue, Io { buffer: None, ..block_io(IoKind::Zero, &[1, 3], 0) }).1.unwrap();
        let read = run(&mut *queue, block_io(IoKind::Read, &[0, 1, 2, 3], 9)).0.buffer.unwrap();
        assert!(*read == *[1, 0, 3, 0].map(|fill| [fill; BLOCK_BYTES]).as_flattened());
    }
}

#[test]
fn reading_past_the_end_is_an_error() {
    for device in every_back_end() {
        let io = block_io(IoKind::Read, &[0, BLOCKS as u64], 0);
        assert!(run(&mut *device.queue().unwrap(), io).1.is_err(), "{}", device.name());
    }
}

#[test]
fn a_power_cut_loses_tears_and_reorders_only_what_no_flush_covered() {
    let (mut lost, mut torn, mut reordered) = (false, false, false);
    for seed in 0..100 {
        let device = MemoryDevice::with_write_cache(2 * BLOCK_BYTES, seed);
        let (mut queue, mut flusher) = (device.queue().unwrap(), device.queue().unwrap());
        run(&mut *queue, block_io(IoKind::Write, &[0], 1)).1.unwrap();
        flusher.submit(Io::flush(0));
        run(&mut *queue, block_io(IoKind::Write, &[1], 2)).1.unwrap();
        run(&mut *queue, block_io(IoKind::Write, &[1], 3)).1.unwrap();
        while flusher.poll().is_none() {}
        device.power_cycle();

        assert_eq!(device.contents(0..BLOCK_BYTES), [1; BLOCK_BYTES]);
        let block = device.contents(BLOCK_BYTES..2 * BLOCK_BYTES);
        assert!(block.chunks(512).all(|sector| sector == [sector[0]; 512]));
        lost |= block == [0; BLOCK_BYTES];
        reordered |= block == [2; BLOCK_BYTES];
        torn |= block.contains(&0) && block.contains(&3);
        assert!(run(&mut *queue, Io::flush(0)).1.is_err(), "a queue outlived the power cut");
    }
    assert!(lost && torn && reordered);
}
