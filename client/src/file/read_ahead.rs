//! Telling a sequential reader from a random one, and how far to fetch ahead of it.

use std::ops::Range;

use super::map::BLOCK_BYTES;

/// Enough to keep many devices busy for one reader.
const MAX_WINDOW_BYTES: u64 = 16 << 20;
/// The kernel sends its own read-ahead from several threads, so it arrives a little out of order.
const SLACK_BYTES: u64 = 256 << 10;
/// Reading ahead starts after this many reads in a row, or this many bytes.
const RUN_READS: u64 = 3;
const RUN_BYTES: u64 = 512 << 10;

/// A mapping that several threads copy from has as many runs.
const MAX_STREAMS: usize = 16;

/// One handle's reading so far.
#[derive(Default)]
pub struct Streams(pub Vec<Stream>, u64);

impl Streams {
    /// Takes note of a read, and says which stream's sequential run it carries on, if any.
    pub fn advance(&mut self, read: &Range<u64>) -> Option<usize> {
        let Self(streams, reads) = self;
        let distance = |place: &usize| read.start.abs_diff(streams[*place].next);
        let nearest =
            (0..streams.len()).min_by_key(distance).filter(|&it| streams[it].is_near(read));
        let place = nearest.unwrap_or_else(|| {
            if streams.len() < MAX_STREAMS {
                streams.push(Stream::default());
            }
            (0..streams.len()).min_by_key(|&place| streams[place].used).unwrap_or(0)
        });
        *reads += 1;
        streams[place].used = *reads;
        streams[place].advance(read).then_some(place)
    }
}

#[derive(Default)]
pub struct Stream {
    used: u64,
    next: u64,
    run_reads: u64,
    run_bytes: u64,
    fetched_to: u64,
    pub counted: Option<u64>,
}

impl Stream {
    /// Among many streams a random read is often near one, so a new stream gets little slack.
    fn is_near(&self, read: &Range<u64>) -> bool {
        read.start.abs_diff(self.next) <= SLACK_BYTES.min(2 * self.run_bytes)
    }

    fn advance(&mut self, read: &Range<u64>) -> bool {
        if !self.is_near(read) {
            *self = Self {
                next: read.start,
                counted: self.counted,
                used: self.used,
                ..Self::default()
            };
        }
        let late = read.start < self.next;
        self.next = self.next.max(read.end);
        self.run_reads += 1;
        self.run_bytes += read.end - read.start;
        !late && (self.run_reads >= RUN_READS || self.run_bytes >= RUN_BYTES)
    }

    /// The range to fetch next, up to `limit`. The window grows with the run, so that a short one
    /// wastes little.
    pub fn extend(&mut self, share_bytes: u64, limit: u64) -> Range<u64> {
        let block = u64::from(BLOCK_BYTES);
        let window = (self.run_bytes * 4).min(MAX_WINDOW_BYTES).min(share_bytes);
        let start = self.fetched_to.max(self.next);
        let end = (self.next + window).min(limit);
        // Small reads move the window a block at a time.
        if end < limit && end < self.fetched_to + block {
            return start..start;
        }
        self.fetched_to = start.max(end);
        start..self.fetched_to
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn random_reads_and_a_peek_at_the_header_fetch_nothing_ahead() {
        let mut stream = Stream::default();
        for start in [0, 40 * MIB, 7 * MIB, 7 * MIB + 4096, 90 * MIB] {
            assert!(!stream.advance(&(start..start + 4096)), "{start}");
        }
    }

    #[test]
    fn a_run_fetches_each_range_once_within_its_window_and_the_file() {
        let (mut stream, mut fetched_to) = (Stream::default(), MIB);
        for start in (0..100).map(|n| n * MIB) {
            assert!(stream.advance(&(start..start + MIB)));
            let ahead = stream.extend(8 * MIB, 100 * MIB);
            assert_eq!(ahead.start, fetched_to);
            assert!(ahead.end <= (start + 9 * MIB).min(100 * MIB));
            fetched_to = ahead.end;
        }
        assert_eq!(fetched_to, 100 * MIB);
    }

    #[test]
    fn interleaved_runs_are_told_apart() {
        let mut streams = Streams::default();
        let read = |n: u64| n % 3 * 100 * MIB + n / 3 * 4096;
        let runs: Vec<_> = (0..12).map(|n| streams.advance(&(read(n)..read(n) + 4096))).collect();
        assert_eq!(runs[..6], [None; 6]);
        assert_eq!(runs[6..], [0, 1, 2, 0, 1, 2].map(Some));
    }

    #[test]
    fn reads_that_arrive_a_little_out_of_order_keep_the_run() {
        let mut stream = Stream::default();
        let sequential = [0, 1, 2, 4, 3, 5].map(|n| stream.advance(&(n << 17..(n + 1) << 17)));
        assert_eq!(sequential, [false, false, true, true, false, true]);
    }
}
