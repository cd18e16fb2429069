//! The operations of one queue pair: cut into commands, sent, and put together again.

use std::collections::VecDeque;
use std::io;

use slab::Slab;
use sluicefs_fabric::BufferPool;
use sluicefs_proto::nvme::{BlockCommand, Blocks, Status};

use super::cache::Cache;
use super::controller::Shape;
use super::ring::Ring;
use crate::device::{BLOCK_BYTES, Io, IoKind, Span};

/// How often an operation is started before a reset or a passing fault is the end of it.
const MAX_ATTEMPTS: u8 = 3;

/// The commands that one operation sends before the next has a turn, so that a long zeroing does
/// not hold up a read.
const TURN_COMMANDS: usize = 32;

const LOST_WRITES: &str = "the drive was reset with writes in its cache, and may have lost them";

pub(super) struct Pair {
    pub ring: Ring,
    shape: Shape,
    operations: Slab<Operation>,
    /// The operations with commands left to send.
    waiting: VecDeque<usize>,
    /// What the drive has, by command id.
    commands: Slab<Command>,
    finished: VecDeque<(Io, io::Result<()>)>,
    /// The drive is out of service.
    closed: bool,
}

struct Operation {
    io: Io,
    iova: u64,
    /// The span that is sent next, and how many of its blocks have been.
    next: (usize, usize),
    is_waiting: bool,
    outstanding: usize,
    attempts: u8,
    flush_number: u64,
    /// The first failure of this attempt, or the first that would only repeat.
    status: Status,
}

struct Command {
    operation: usize,
    sent_tick: u64,
}

impl Pair {
    pub fn new(ring: Ring, shape: Shape) -> Self {
        let commands = Slab::with_capacity(ring.entries.into());
        let (operations, waiting, finished) = Default::default();
        Self { ring, shape, operations, waiting, commands, finished, closed: false }
    }

    /// Takes an operation, and where the drive finds its buffer.
    pub fn accept(&mut self, io: Io, iova: io::Result<u64>) {
        let blocks = self.shape.blocks;
        let fits = |span: &Span| {
            span.device_block.checked_add(span.blocks as u64).is_some_and(|end| end <= blocks)
        };
        let result = match (io.kind, iova) {
            _ if self.closed => Err(out_of_service()),
            _ if !io.spans.iter().all(fits) => Err(io::ErrorKind::UnexpectedEof.into()),
            (_, Err(error)) => Err(error),
            (IoKind::Flush, _) if !self.shape.has_write_cache => Ok(()),
            (IoKind::Zero, _) if !self.shape.has_write_zeroes => {
                Err(io::ErrorKind::Unsupported.into())
            }
            (_, Ok(iova)) => {
                return self.waiting.push_back(self.operations.insert(Operation {
                    io,
                    iova,
                    next: (0, 0),
                    is_waiting: true,
                    outstanding: 0,
                    attempts: 1,
                    flush_number: 0,
                    status: Status::SUCCESS,
                }));
            }
        };
        self.finished.push_back((io, result));
    }

    pub fn take_finished(&mut self) -> Option<(Io, io::Result<()>)> {
        self.finished.pop_front()
    }

    /// When the oldest command that the drive has was sent.
    pub fn oldest_tick(&self) -> Option<u64> {
        self.commands.iter().map(|(_, command)| command.sent_tick).min()
    }

    fn has_room(&self) -> bool {
        self.commands.len() + 1 < self.ring.entries.into()
    }

    /// Queues as many commands as there is room for. The ring is left to be announced.
    pub fn send(&mut self, cache: &Cache, tick: u64) {
        while self.has_room()
            && let Some(key) = self.waiting.pop_front()
        {
            if cache.has_lost_writes() {
                self.finish(key, Err(io::Error::other(LOST_WRITES)));
                continue;
            } else if self.operations[key].io.kind == IoKind::Flush {
                self.operations[key].flush_number = cache.begin_flush();
            }
            for _ in 0..TURN_COMMANDS {
                if !self.has_room() || !self.operations[key].is_waiting {
                    break;
                }
                let (command, iova, pages) = self.operations[key].next_command(&self.shape);
                let id = self.commands.insert(Command { operation: key, sent_tick: tick });
                let id = u16::try_from(id).expect("ids are fewer than a ring's entries");
                self.ring.push(command.encode(self.shape.nsid), id, iova, pages);
            }
            if self.operations[key].is_waiting {
                self.waiting.push_back(key);
            }
        }
    }

    /// Takes the drive's answers. Returns false if one is to a command that it doesn't have.
    pub fn reap(&mut self, cache: &Cache) -> bool {
        while !self.commands.is_empty()
            && let Some(cqe) = self.ring.pop()
        {
            let Some(command) = self.commands.try_remove(cqe.command_id.get().into()) else {
                return false;
            };
            let (operation, status) =
                (&mut self.operations[command.operation], cqe.completion().status);
            if operation.status.is_success()
                || (operation.status.is_transient() && !status.is_success())
            {
                operation.status = status;
            }
            operation.outstanding -= 1;
            if operation.outstanding == 0 && !operation.is_waiting {
                self.conclude(command.operation, cache);
            }
        }
        true
    }

    fn conclude(&mut self, key: usize, cache: &Cache) {
        let operation = &mut self.operations[key];
        let result = match (operation.status, operation.io.kind) {
            (Status::SUCCESS, kind) => {
                match kind {
                    IoKind::Read => {}
                    IoKind::Flush => cache.finish_flush(operation.flush_number),
                    IoKind::Write | IoKind::Zero => cache.note_write(),
                }
                Ok(())
            }
            (status, _) if status.is_transient() && operation.attempts < MAX_ATTEMPTS => {
                operation.rewind();
                return self.waiting.push_back(key);
            }
            (Status::INVALID_OPCODE, IoKind::Zero) => Err(io::ErrorKind::Unsupported.into()),
            (status, _) => Err(io::Error::other(format!("the drive answered: {status}"))),
        };
        self.finish(key, result);
    }

    fn finish(&mut self, key: usize, result: io::Result<()>) {
        self.finished.push_back((self.operations.remove(key).io, result));
    }

    /// After the drive has stopped. Operations start again from their first block, since the parts
    /// that it had answered may have gone with its cache.
    pub fn restart(&mut self) {
        self.commands.clear();
        self.waiting.clear();
        for key in self.operations.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            let operation = &mut self.operations[key];
            if operation.is_started() && operation.attempts == MAX_ATTEMPTS {
                let cause = format!("the drive was reset {MAX_ATTEMPTS} times and never answered");
                self.finish(key, Err(io::Error::new(io::ErrorKind::TimedOut, cause)));
                continue;
            } else if operation.is_started() {
                operation.rewind();
            }
            self.waiting.push_back(key);
        }
    }

    /// Fails every operation, now and from now on. A drive that has not `stopped` may still use the
    /// buffers that it was given, so those are never freed, and copies go back in their place.
    pub fn close(&mut self, stopped: bool) {
        self.closed = true;
        self.commands.clear();
        self.waiting.clear();
        for Operation { mut io, outstanding, .. } in self.operations.drain() {
            if let Some(buffer) = io.buffer.as_mut().filter(|_| !stopped && outstanding > 0) {
                let mut copy = BufferPool::new(0).take(buffer.len());
                if io.kind == IoKind::Write {
                    copy.copy_from_slice(buffer);
                }
                std::mem::forget(std::mem::replace(buffer, copy));
            }
            self.finished.push_back((io, Err(out_of_service())));
        }
    }
}

pub(super) fn out_of_service() -> io::Error {
    io::Error::other("the drive did not come back from a reset")
}

impl Operation {
    fn is_started(&self) -> bool {
        self.next != (0, 0) || !self.is_waiting
    }

    fn rewind(&mut self) {
        (self.next, self.is_waiting, self.outstanding) = ((0, 0), true, 0);
        (self.attempts, self.status) = (self.attempts + 1, Status::SUCCESS);
    }

    /// Counts it as sent, and returns it with the address and the number of its pages.
    fn next_command(&mut self, shape: &Shape) -> (BlockCommand, u64, usize) {
        self.outstanding += 1;
        if self.io.kind == IoKind::Flush {
            self.is_waiting = false;
            return (BlockCommand::Flush, 0, 0);
        }
        let (index, done) = self.next;
        let span = self.io.spans[index];
        // Zeroing moves no data, but some drives hold it to the limit on transfers all the same.
        let count = shape.command_blocks.min(span.blocks - done);
        self.next =
            if done + count == span.blocks { (index + 1, 0) } else { (index, done + count) };
        self.is_waiting = self.next.0 < self.io.spans.len();
        let blocks = Blocks {
            first: (span.device_block + done as u64) << shape.sector_shift,
            count: u32::try_from(count << shape.sector_shift).expect("a command is short"),
        };
        let iova = self.iova + ((span.buffer_block + done) * BLOCK_BYTES) as u64;
        match self.io.kind {
            IoKind::Read => (BlockCommand::Read { blocks, durable: false }, iova, count),
            IoKind::Write => (BlockCommand::Write { blocks, durable: false }, iova, count),
            _ => (BlockCommand::WriteZeroes { blocks, durable: false, deallocate: true }, 0, 0),
        }
    }
}
