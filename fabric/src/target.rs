//! The target's end of a queue pair, as a controller sees it on any transport.
//!
//! The queue parses capsules and moves data. The controller decides what commands mean and where
//! their data goes. Each [`Event::Command`] opens a request, which the controller holds for as long
//! as it likes (while it waits for a buffer or a device, say) and then ends exactly once:
//!
//! ```text
//!               ┌─ Data::None, Data::InCapsule ──────────────────────────▶ complete
//! Event::Command┼─ Data::ToReceive ─▶ receive ─▶ Event::Received ────────▶ complete
//!               └─ Data::ToSend ─────────────────────────────────────────▶ send
//! ```
//!
//! [`complete`](TargetQueue::complete) may also end a request in place of `receive` or `send`, to
//! refuse it. A command with a bad descriptor, or in-capsule data with a bad digest, is refused by
//! the queue and never reaches the controller.
//!
//! One turn of a reactor, for one queue:
//!
//! ```
//! use sluicefs_fabric::target::{Event, TargetQueue};
//! use sluicefs_proto::nvme::Status;
//!
//! /// Returns whether the queue is still open.
//! fn turn(queue: &mut impl TargetQueue) -> bool {
//!     while let Some(event) = queue.poll() {
//!         match event {
//!             Event::Command { request, .. } | Event::Received { request, .. } => {
//!                 queue.complete(request, Status::INVALID_OPCODE.into());
//!             }
//!             Event::Closed(_) => return false,
//!         }
//!     }
//!     queue.flush();
//!     true
//! }
//! ```
//!
//! The reactor may sleep only while no queue [has work](TargetQueue::has_work). A queue reads no
//! clock: keep-alive and dropping a [stalled](TargetQueue::waits_for_host) host are the reactor's.

use std::ops::Range;

use sluicefs_proto::nvme::{Completion, Connect, Sqe, Status};

use crate::{Buffer, CloseReason};

/// Names a request on its queue, until the request ends. Then the id is reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) u16);

impl RequestId {
    /// A number below [`TargetOptions::queue_entries`], to index a table of requests.
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// The limits of a queue. The controller advertises the same ones.
#[derive(Clone, Copy, Debug)]
pub struct TargetOptions {
    /// The most entries in a queue, and so the most open requests: CAP.MQES plus one, and MAXCMD.
    pub queue_entries: u16,
    /// The most data in a command capsule (IOCCSZ): a multiple of 16, and at least 8 KiB.
    pub in_capsule_bytes: usize,
}

impl Default for TargetOptions {
    /// 128 entries, and capsules that hold a put of 32 KiB.
    fn default() -> Self {
        Self { queue_entries: 128, in_capsule_bytes: (32 << 10) + 32 }
    }
}

/// What a queue has for its controller.
#[derive(Debug)]
pub enum Event {
    /// A command has opened a request.
    Command {
        /// The request.
        request: RequestId,
        /// The command. Its descriptor's length is that of `data`.
        sqe: Sqe,
        /// Its data, or what the host offers or expects.
        data: Data,
    },
    /// All the data that [`TargetQueue::receive`] asked for has come.
    Received {
        /// The request, which is still open.
        request: RequestId,
        /// The buffer that was given.
        buffer: Buffer,
        /// If the data failed its digest, the status to complete the request with. Otherwise its
        /// CRC32C where the transport worked that out, which
        /// [`digest::of_sealed`](crate::digest::of_sealed) can put to use.
        result: Result<Option<u32>, Status>,
    },
    /// The connection has ended, and every request with it. It is reported once. The queue has
    /// dropped its buffers, and ignores further calls.
    Closed(CloseReason),
}

/// A command's data.
#[derive(Debug)]
pub enum Data {
    /// The command transfers nothing.
    None,
    /// It came with the command, intact, in a buffer from the queue's pool.
    InCapsule(Buffer),
    /// The host sends this many bytes once [`TargetQueue::receive`] asks. The number is not zero,
    /// and is the host's word: check it before taking a buffer.
    ToReceive(usize),
    /// The host expects this many bytes from [`TargetQueue::send`]. The same caution applies.
    ToSend(usize),
}

/// The target's end of a queue pair. No call blocks.
///
/// # Panics
/// While the queue is open, a call that does not fit its request's state is the controller's bug,
/// and panics. Nothing that a host sends can bring that about.
pub trait TargetQueue {
    /// The next event. `None` ends the turn: nothing more has come, or the queue has had its share.
    fn poll(&mut self) -> Option<Event>;

    /// The descriptors that it takes, as Identify's SGLS field gives them.
    fn descriptor_support(&self) -> u32;

    /// Gives the queue the id, size and flow control of a Connect that the controller accepts.
    /// Call it before completing that Connect.
    fn bind(&mut self, connect: &Connect);

    /// Asks the host for the data of a [`Data::ToReceive`] request. `into` is exactly that long. The
    /// controller leaves the request alone until [`Event::Received`].
    fn receive(&mut self, request: RequestId, into: Buffer);

    /// Ends a [`Data::ToSend`] request: sends `buffer[range]`, which is no longer than the host
    /// expects, and then the completion. The buffer is dropped once it has been sent.
    fn send(&mut self, request: RequestId, buffer: Buffer, range: Range<usize>, then: Completion) {
        self.send_with_digest(request, buffer, range, None, then);
    }

    /// As [`send`](Self::send). Given the range's CRC32C, perhaps from
    /// [`digest::of_blocks`](crate::digest::of_blocks), the queue need not read the data itself.
    fn send_with_digest(
        &mut self,
        request: RequestId,
        buffer: Buffer,
        range: Range<usize>,
        crc32c: Option<u32>,
        then: Completion,
    );

    /// Ends a request with no further transfer.
    fn complete(&mut self, request: RequestId, completion: Completion);

    /// Sends, up to one turn's share, what the calls above have queued. They send nothing
    /// themselves, so that many responses go out together. A failure shows in the next `poll`.
    fn flush(&mut self);

    /// Whether `poll` or `flush` can get on without new readiness.
    fn has_work(&self) -> bool;

    /// The capacity of the buffers that `send` was given and has not yet dropped.
    fn sending_bytes(&self) -> usize;

    /// Whether the host owes the next step: to open the connection, finish a PDU, send data that
    /// was asked for, or take what is queued for it.
    fn waits_for_host(&self) -> bool;

    /// Bytes moved so far, in both directions. A host has stalled if this stands still while the
    /// queue waits for it.
    fn transferred_bytes(&self) -> u64;
}
