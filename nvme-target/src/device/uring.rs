//! A queue on io_uring.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use io_uring::{IoUring, Probe, opcode, squeue, types};
use slab::Slab;

use super::file::PUNCH_HOLE;
use super::{Io, IoKind, Queue};

/// Requests in the kernel at once. The completion ring is twice this, so it cannot overflow.
const DEPTH: u32 = 256;

/// How often a read or write that the kernel turned away unstarted is offered again.
const MAX_RETRIES: u8 = 8;

pub(super) struct UringQueue {
    ring: IoUring,
    /// For reads and writes, if the drive can be polled. Such a ring takes no flush or zeroing.
    polled: Option<IoUring>,
    /// How many of the started requests are on that ring.
    polled_count: usize,
    file: Arc<File>,
    operations: Slab<Operation>,
    /// Requests that the kernel has been given, by their `user_data`.
    started: Slab<Request>,
    /// Requests that wait for room in the ring.
    backlog: VecDeque<Request>,
}

struct Operation {
    io: Io,
    requests_left: usize,
    result: io::Result<()>,
}

/// What is left of one span, or a flush.
struct Request {
    operation: usize,
    /// Points into the operation's buffer, whose memory does not move when the buffer does.
    memory: *mut u8,
    bytes: u32,
    device_offset: u64,
    retries: u8,
}

// SAFETY: the raw pointers lead only into buffers that the queue owns, and buffers are `Send`.
unsafe impl Send for UringQueue {}

/// Whether this process may use io_uring, with the operations that a queue needs.
pub(super) fn check_available() -> io::Result<()> {
    let ring = IoUring::new(2)?;
    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe)?;
    let needed =
        [opcode::Read::CODE, opcode::Write::CODE, opcode::Fsync::CODE, opcode::Fallocate::CODE];
    if needed.into_iter().all(|code| probe.is_supported(code)) {
        ring.submit().map(drop)
    } else {
        Err(io::ErrorKind::Unsupported.into())
    }
}

fn enter(ring: &IoUring) {
    if let Err(error) = ring.submit() {
        // The kernel is short of memory or was interrupted. The entries stay in the ring.
        tracing::debug!(%error, "io_uring took no requests; they go with the next poll");
    }
}

impl UringQueue {
    pub(super) fn new(file: Arc<File>, is_polled: bool) -> io::Result<Self> {
        Ok(Self {
            ring: IoUring::new(DEPTH)?,
            polled: is_polled
                .then(|| IoUring::builder().setup_iopoll().build(DEPTH))
                .transpose()?,
            polled_count: 0,
            file,
            operations: Slab::new(),
            started: Slab::new(),
            backlog: VecDeque::new(),
        })
    }

    fn entry(&self, request: &Request) -> squeue::Entry {
        let fd = types::Fd(self.file.as_raw_fd());
        let Request { memory, bytes, device_offset, .. } = *request;
        match self.operations[request.operation].io.kind {
            IoKind::Read => opcode::Read::new(fd, memory, bytes).offset(device_offset).build(),
            IoKind::Write => opcode::Write::new(fd, memory, bytes).offset(device_offset).build(),
            IoKind::Zero => opcode::Fallocate::new(fd, bytes.into())
                .offset(device_offset)
                .mode(PUNCH_HOLE.bits().cast_signed())
                .build(),
            IoKind::Flush => opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
        }
    }

    fn start_backlog(&mut self) {
        while self.started.len() < DEPTH as usize
            && let Some(request) = self.backlog.pop_front()
        {
            let kind = self.operations[request.operation].io.kind;
            let may_poll = matches!(kind, IoKind::Read | IoKind::Write) && request.retries == 0;
            let entry = self.entry(&request).user_data(self.started.insert(request) as u64);
            let polled = self.polled.as_mut().filter(|_| may_poll);
            self.polled_count += usize::from(polled.is_some());
            // SAFETY: the memory lies in a buffer that stays in `operations`, untouched, until
            // this request completes. `drop` waits for that, and keeps the file open till then.
            let pushed = unsafe { polled.unwrap_or(&mut self.ring).submission().push(&entry) };
            pushed.expect("the ring has a slot for every started request");
        }
        if !self.ring.submission().is_empty() {
            enter(&self.ring);
        }
        // The kernel looks for a polled ring's completions only when it is entered.
        if let Some(ring) = self.polled.as_mut().filter(|_| self.polled_count > 0)
            && (!ring.submission().is_empty() || ring.completion().is_empty())
        {
            enter(ring);
        }
    }

    /// A request that has ended, and its result.
    fn reap(&mut self) -> Option<(Request, i32)> {
        let ordinary = self.ring.completion().next();
        let is_polled = ordinary.is_none();
        let completion = ordinary.or_else(|| self.polled.as_mut()?.completion().next())?;
        self.polled_count -= usize::from(is_polled);
        let key = usize::try_from(completion.user_data()).expect("user data is a slab key");
        // If the driver has lost its poll queues, the retry goes by the ordinary ring.
        let is_refused = is_polled && completion.result() == -libc::EOPNOTSUPP;
        Some((
            self.started.remove(key),
            if is_refused { -libc::EAGAIN } else { completion.result() },
        ))
    }

    /// Accounts for one completion, and returns its operation if that was the last part of it.
    fn complete(&mut self, mut request: Request, result: i32) -> Option<Operation> {
        let index = request.operation;
        let operation = &mut self.operations[index];
        match u32::try_from(result) {
            Ok(bytes) if bytes >= request.bytes || operation.io.kind == IoKind::Zero => {}
            Ok(0) => operation.result = Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(bytes) => {
                request.memory = request.memory.wrapping_add(bytes as usize);
                request.bytes -= bytes;
                request.device_offset += u64::from(bytes);
                self.backlog.push_front(request);
                return None;
            }
            Err(_) => {
                let error = io::Error::from_raw_os_error(-result);
                let unstarted =
                    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted);
                if unstarted && operation.io.kind != IoKind::Flush && request.retries < MAX_RETRIES
                {
                    request.retries += 1;
                    self.backlog.push_back(request);
                    return None;
                }
                operation.result = Err(error);
            }
        }
        operation.requests_left -= 1;
        (operation.requests_left == 0).then(|| self.operations.remove(index))
    }
}

impl Queue for UringQueue {
    fn submit(&mut self, mut io: Io) {
        let operation = self.operations.vacant_key();
        let request = |memory, bytes: usize, device_offset| Request {
            operation,
            memory,
            bytes: u32::try_from(bytes).expect("a span is at most 1 GiB"),
            device_offset,
            retries: 0,
        };
        let before = self.backlog.len();
        if io.kind == IoKind::Flush {
            self.backlog.push_back(request(std::ptr::null_mut(), 0, 0));
        } else if io.kind == IoKind::Zero {
            assert!(!io.spans.is_empty(), "a zeroing has a span");
            self.backlog.extend(io.spans.iter().map(|span| {
                request(std::ptr::null_mut(), span.buffer_range().len(), span.device_offset())
            }));
        } else {
            let (spans, buffer) = io.parts();
            let inside = spans.iter().all(|span| span.buffer_range().end <= buffer.len());
            assert!(inside && !spans.is_empty(), "spans must lie inside their buffer");
            let base = buffer.as_mut_ptr();
            self.backlog.extend(spans.iter().map(|span| {
                let range = span.buffer_range();
                request(base.wrapping_add(range.start), range.len(), span.device_offset())
            }));
        }
        let requests_left = self.backlog.len() - before;
        self.operations.insert(Operation { io, requests_left, result: Ok(()) });
    }

    fn poll(&mut self) -> Option<(Io, io::Result<()>)> {
        while !self.operations.is_empty() {
            self.start_backlog();
            let (request, result) = self.reap()?;
            if let Some(operation) = self.complete(request, result) {
                return Some((operation.io, operation.result));
            }
        }
        None
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        (self.polled_count == 0).then(|| self.ring.as_fd())
    }
}

impl Drop for UringQueue {
    fn drop(&mut self) {
        let polled = self.polled.as_mut().map(|ring| (ring, self.polled_count));
        let ordinary = (&mut self.ring, self.started.len() - self.polled_count);
        for (ring, mut outstanding) in polled.into_iter().chain([ordinary]) {
            while outstanding > 0 {
                match ring.submit_and_wait(1) {
                    Ok(_) => outstanding -= ring.completion().count(),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(_) => {
                        // The kernel may still write to these buffers, so they are never reused.
                        std::mem::forget(std::mem::take(&mut self.operations));
                        return;
                    }
                }
            }
        }
    }
}
