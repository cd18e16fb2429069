//! The writes to one file that have been accepted and not yet committed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use futures::channel::mpsc;
use sluicefs_proto::limits::{MAX_COMMIT_WRITES, MAX_STRIPE_BYTES, MAX_STRIPE_CHUNKS};
use sluicefs_proto::message::{Caller, Inode, Write};
use sluicefs_proto::posix::attributes;

use super::Position;
use super::chunker::{Chunker, Outgoing};
use crate::error::{Error, Result};
use crate::filesystem::Client;

#[derive(Default)]
pub struct WriteBehind {
    /// Oldest first. Only the last can be open.
    stripes: VecDeque<Uncommitted>,
    last_number: u64,
    /// How often writes have been lost, and why they last were.
    failures: u64,
    failure: Option<Error>,
    /// The writable handles opened since the last failure, and before it.
    sound_writers: usize,
    failed_writers: usize,
}

pub struct Uncommitted {
    /// Its place among this file's stripes. It gets its id when it is carried.
    number: u64,
    pub caller: Arc<Caller>,
    pub writes: Vec<Write>,
    pub length: u32,
    pub mtime_ns: i64,
    /// The highest offset written.
    end: u64,
    appends: bool,
    /// `None` once it is sealed.
    chunker: Option<Chunker>,
}

/// A stripe that needs a task to carry it.
pub struct Started {
    pub number: u64,
    /// How often files that were made in bulk had been lost by then.
    pub losses_before: u64,
    pub chunks: mpsc::UnboundedReceiver<Outgoing>,
}

impl WriteBehind {
    pub fn add(
        &mut self,
        client: &Client,
        caller: &Arc<Caller>,
        mut position: Position,
        data: &[u8],
        now_ns: i64,
    ) -> Vec<Started> {
        let chunk_bytes = client.cluster.options().chunk_bytes;
        let stripe_bytes = (MAX_STRIPE_BYTES as usize).min(chunk_bytes * MAX_STRIPE_CHUNKS);
        let full_bytes =
            client.drain.as_ref().map_or(stripe_bytes, |it| it.stripe_bytes().min(stripe_bytes));
        let mut started = Vec::new();
        // A write that fits in a stripe is never split, so that an append stays in one piece.
        for part in data.chunks(stripe_bytes) {
            let takes = |open: &Uncommitted| {
                open.chunker.is_some()
                    && open.caller == *caller
                    && open.writes.len() < MAX_COMMIT_WRITES
                    && open.length as usize + part.len() <= full_bytes
            };
            if !self.stripes.back().is_some_and(takes) {
                started.push(self.start_stripe(client, caller));
            }
            let open = self.stripes.back_mut().expect("a stripe was just found or started");
            open.add(position, part, now_ns);
            if let Position::At(offset) = &mut position {
                *offset += part.len() as u64;
            }
        }
        started
    }

    fn start_stripe(&mut self, client: &Client, caller: &Arc<Caller>) -> Started {
        let number = self.seal() + 1;
        self.last_number = number;
        let (chunker, chunks) = Chunker::new(client);
        self.stripes.push_back(Uncommitted {
            number,
            caller: Arc::clone(caller),
            writes: Vec::new(),
            length: 0,
            mtime_ns: 0,
            end: 0,
            appends: false,
            chunker: Some(chunker),
        });
        Started { number, losses_before: client.bulk.count_losses(), chunks }
    }

    /// Ends the open stripe, if there is one, and returns the number of the last stripe.
    pub fn seal(&mut self) -> u64 {
        self.seal_if_last(self.last_number);
        self.last_number
    }

    pub fn seal_if_last(&mut self, number: u64) {
        if let Some(last) = self.stripes.back_mut().filter(|last| last.number == number) {
            last.chunker = None;
        }
    }

    pub fn is_settled_through(&self, number: u64) -> bool {
        self.stripes.front().is_none_or(|oldest| oldest.number > number)
    }

    /// The stripe, if it is next to commit. `None` means that an earlier failure cancelled it.
    pub fn oldest(&self, number: u64) -> Option<&Uncommitted> {
        self.stripes.front().filter(|oldest| oldest.number == number)
    }

    pub fn committed(&mut self, number: u64) {
        self.stripes.pop_front_if(|oldest| oldest.number == number);
    }

    /// Loses the oldest stripe and all behind it, which must not land without it.
    pub fn fail(&mut self, error: Error) {
        self.stripes.clear();
        self.failures += 1;
        self.failure = Some(error);
        self.failed_writers += std::mem::take(&mut self.sound_writers);
    }

    /// Returns what the handle must pass to [`check`](Self::check).
    pub fn add_writer(&mut self) -> u64 {
        self.sound_writers += 1;
        self.failures
    }

    pub fn remove_writer(&mut self, failures_before: u64) {
        if failures_before == self.failures {
            self.sound_writers -= 1;
        } else {
            self.failed_writers -= 1;
        }
        if self.sound_writers == 0 {
            self.seal();
        }
    }

    pub fn check(&self, failures_before: u64) -> Result<()> {
        self.failure_if(failures_before != self.failures)
    }

    pub fn check_open_writers(&self) -> Result<()> {
        self.failure_if(self.failed_writers > 0)
    }

    fn failure_if(&self, affected: bool) -> Result<()> {
        self.failure.as_ref().filter(|_| affected).map_or(Ok(()), |error| Err(error.clone()))
    }

    pub fn uncommitted_stripes(&self) -> usize {
        self.stripes.len()
    }

    pub fn has_appends(&self) -> bool {
        self.stripes.iter().any(|stripe| stripe.appends)
    }

    /// Whether committing would change what a read of `range` gives.
    pub fn affects(&self, range: &Range<u64>, committed_size: u64) -> bool {
        let overlaps = |write: &Write| {
            write
                .offset
                .is_some_and(|at| at < range.end && range.start < at + u64::from(write.length))
        };
        self.stripes.iter().any(|stripe| {
            range.end > committed_size && (stripe.appends || stripe.end > committed_size)
                || stripe.writes.iter().any(overlaps)
        })
    }

    /// The committed attributes as they will be. Appends are left out.
    pub fn overlay(&self, mut inode: Inode) -> Inode {
        for stripe in &self.stripes {
            inode.size = inode.size.max(stripe.end);
            inode.stored_bytes = inode.size.min(inode.stored_bytes + u64::from(stripe.length));
            let ctime_ns = inode.ctime_ns.max(stripe.mtime_ns);
            attributes::mark_written(&stripe.caller, &mut inode, stripe.mtime_ns);
            (inode.ctime_ns, inode.lease) = (ctime_ns, 0);
        }
        inode
    }
}

impl Uncommitted {
    fn add(&mut self, position: Position, data: &[u8], now_ns: i64) {
        let length = u32::try_from(data.len()).expect("a part fits in a stripe");
        let offset = match position {
            Position::At(offset) => Some(offset),
            Position::End => None,
        };
        match self.writes.last_mut() {
            Some(last) if last.offset.map(|at| at + u64::from(last.length)) == offset => {
                last.length += length;
            }
            _ => self.writes.push(Write { offset, stripe_offset: self.length, length }),
        }
        self.length += length;
        self.mtime_ns = now_ns;
        self.end = self.end.max(offset.map_or(0, |at| at + u64::from(length)));
        self.appends |= offset.is_none();

        let chunker = self.chunker.as_mut().expect("only an open stripe is written to");
        chunker.push(data);
        if chunker.is_crowding() {
            self.chunker = None;
        }
    }
}
