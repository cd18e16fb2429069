//! Telling a sequential reader from a random one, and what to fetch ahead of it.
//!
//! A run may go either way. `memcpy` goes from high addresses to low ones when its two buffers lie
//! alike in their pages, so a mapped tensor is often read backwards.

use std::ops::Range;

use crate::stripe::BLOCK_BYTES;

/// Enough to keep many devices busy for one reader.
const MAX_WINDOW_BYTES: u64 = 16 << 20;
/// The kernel sends its own read-ahead from several threads, so it arrives a little out of order.
const SLACK_BYTES: u64 = 2 << 20;
/// Reading ahead starts after this many reads in a row, or sooner after this many bytes.
const RUN_READS: u64 = 3;
const RUN_BYTES: u64 = 512 << 10;
/// A mapping has a run for each thread that copies from it, and for each tensor that it has given.
const MAX_STREAMS: usize = 64;

/// One handle's reading so far.
#[derive(Default)]
pub struct Streams {
    streams: Vec<Stream>,
    reads: u64,
}

/// A stream that a read has just carried on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    place: usize,
    pub is_backward: bool,
}

#[derive(Default)]
struct Stream {
    used: u64,
    reads: u64,
    read: Range<u64>,
    /// What has been read or asked for.
    fetched: Range<u64>,
    counted: Option<u64>,
}

impl Stream {
    fn read_bytes(&self) -> u64 {
        self.read.end - self.read.start
    }

    /// One large read is a run only at the start of a file: elsewhere it may be a random one.
    fn is_run(&self) -> bool {
        let is_long = self.read_bytes() >= RUN_BYTES && (self.reads > 1 || self.read.start == 0);
        self.reads >= RUN_READS || is_long
    }

    /// How far `read` is from carrying the stream on, if it is near. Among many streams a random
    /// read is often near one, so a young stream gets little slack.
    fn gap(&self, read: &Range<u64>) -> Option<u64> {
        let gap = read.start.abs_diff(self.read.end).min(read.end.abs_diff(self.read.start));
        let bytes = self.read_bytes();
        let slack = if self.is_run() { bytes / 2 } else { bytes.min(128 << 10) };
        (gap <= slack.min(SLACK_BYTES)).then_some(gap)
    }
}

impl Streams {
    /// Takes note of a read, and says which run it carries on, if any.
    pub fn advance(&mut self, read: &Range<u64>) -> Option<Run> {
        let streams = self.streams.iter().enumerate();
        let near = streams.filter_map(|(place, it)| Some((it.gap(read)?, !it.used, place))).min();
        let place = near.map_or_else(|| self.begin(read.start), |(.., place)| place);
        self.reads += 1;
        let stream = &mut self.streams[place];
        let (is_forward, is_backward) =
            (read.end > stream.read.end, read.start < stream.read.start);
        stream.read = stream.read.start.min(read.start)..stream.read.end.max(read.end);
        stream.reads += 1;
        stream.used = self.reads;
        (stream.is_run() && (is_forward || is_backward)).then_some(Run { place, is_backward })
    }

    fn begin(&mut self, at: u64) -> usize {
        if self.streams.len() < MAX_STREAMS {
            self.streams.push(Stream::default());
        }
        let place = (0..self.streams.len()).min_by_key(|&it| self.streams[it].used).unwrap_or(0);
        let counted = self.streams[place].counted;
        self.streams[place] =
            Stream { read: at..at, fetched: at..at, counted, ..Stream::default() };
        place
    }

    /// Where the block cache notes when it last counted this run.
    pub fn counted(&mut self, run: Run) -> &mut Option<u64> {
        &mut self.streams[run.place].counted
    }

    /// The range to fetch next, inside `bounds`. The window grows with the run, so that a short one
    /// wastes little, and it stops at what another run has read, which the kernel has.
    pub fn extend(&mut self, run: Run, share_bytes: u64, mut bounds: Range<u64>) -> Range<u64> {
        let read = self.streams[run.place].read.clone();
        for other in self.streams.iter().filter(|it| it.is_run()).map(|it| &it.read) {
            if other.start >= read.end {
                bounds.end = bounds.end.min(other.start);
            } else if other.end <= read.start {
                bounds.start = bounds.start.max(other.end);
            }
        }
        let window =
            (read.end - read.start).saturating_mul(4).min(MAX_WINDOW_BYTES).min(share_bytes);
        let fetched = &mut self.streams[run.place].fetched;
        let (ahead, is_last) = if run.is_backward {
            let start = read.start.saturating_sub(window).max(bounds.start);
            (start..fetched.start.min(read.start), start == bounds.start)
        } else {
            let end = read.end.saturating_add(window).min(bounds.end);
            (fetched.end.max(read.end)..end, end == bounds.end)
        };
        let was_fetched_ahead = fetched.start < read.start || fetched.end > read.end;
        let is_sliver = ahead.end.saturating_sub(ahead.start) < u64::from(BLOCK_BYTES);
        // Small reads move the window a block at a time.
        if ahead.is_empty() || is_sliver && was_fetched_ahead && !is_last {
            return read.end..read.end;
        }
        *fetched = fetched.start.min(ahead.start)..fetched.end.max(ahead.end);
        ahead
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const FILE: Range<u64> = 0..1024 * MIB;

    /// What each read has fetched ahead.
    fn fetches(starts: impl IntoIterator<Item = u64>, length: u64) -> Vec<Range<u64>> {
        let mut streams = Streams::default();
        let fetch = |start| {
            let run = streams.advance(&(start..start + length));
            run.map_or(0..0, |run| streams.extend(run, 8 * MIB, FILE))
        };
        starts.into_iter().map(fetch).collect()
    }

    fn total(ranges: &[Range<u64>]) -> u64 {
        ranges.iter().map(|range| range.end - range.start).sum()
    }

    #[test]
    fn random_reads_and_a_peek_at_the_header_fetch_nothing_ahead() {
        assert_eq!(total(&fetches([0, 40 * MIB, 7 * MIB, 7 * MIB + 4096, 90 * MIB], 4096)), 0);
        assert_eq!(total(&fetches([40, 7, 90, 9].map(|n| n * MIB), MIB)), 0);
    }

    #[test]
    fn a_run_fetches_each_range_once_within_its_window_and_the_file() {
        let mut fetched_to = MIB;
        for (n, ahead) in (0..).zip(fetches((0..1024).map(|n| n * MIB), MIB)) {
            if !ahead.is_empty() {
                assert_eq!(ahead.start, fetched_to);
                assert!(ahead.end <= (n + 9) * MIB);
                fetched_to = ahead.end;
            }
            assert!(fetched_to >= ((n + 4) * MIB).min(FILE.end));
        }
        assert_eq!(fetched_to, FILE.end);
    }

    #[test]
    fn tensors_that_are_each_read_backwards_are_fetched_ahead_and_once() {
        let (step, steps) = (64 << 10, 256);
        let starts = (0..64 * steps).map(|n| (n / steps * steps + steps - 1 - n % steps) * step);
        let bytes = total(&fetches(starts, step));
        assert!((FILE.end * 9 / 10..=FILE.end).contains(&bytes), "{bytes}");
    }

    #[test]
    fn a_second_pass_is_fetched_ahead_like_the_first() {
        let passes = fetches((0..2048).map(|n| n % 1024 * MIB), MIB);
        assert!(total(&passes[1024..]) >= FILE.end - 8 * MIB);
    }

    #[test]
    fn interleaved_runs_are_told_apart() {
        let mut streams = Streams::default();
        let read = |n: u64| n % 3 * 100 * MIB + n / 3 * 4096;
        let place = |n| streams.advance(&(read(n)..read(n) + 4096)).map(|run| run.place);
        let runs: Vec<_> = (0..12).map(place).collect();
        assert_eq!(runs[..6], [None; 6]);
        assert_eq!(runs[6..], [0, 1, 2, 0, 1, 2].map(Some));
    }

    #[test]
    fn reads_that_arrive_a_little_out_of_order_keep_the_run() {
        let mut streams = Streams::default();
        let runs = [0, 1, 2, 4, 3, 5].map(|n| streams.advance(&(n << 17..(n + 1) << 17)).is_some());
        assert_eq!(runs, [false, false, true, true, false, true]);
    }
}
