//! A registered queue, with a clock that runs while its commands make no progress.

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::{Interest, Token};
use sluicefs_proto::nvme::rdma::Request;
use sluicefs_proto::nvme::tcp::Digests;
use sluicefs_proto::nvme::{Port, Sqe, Transport};

use super::context::Context;
use super::failure::Failure;
#[cfg(feature = "rdma")]
use crate::rdma::RdmaHostQueue;
use crate::tcp::TcpHostQueue;
use crate::transport::either;
use crate::{Buffer, CloseReason, Finished, PciPlace, Transfer};

/// RDMA has one descriptor for completions and one for the connection.
pub(super) const TOKENS_PER_QUEUE: usize = 2;

#[allow(clippy::large_enum_variant, reason = "boxing would add a hop to every call")]
pub(super) enum Queue<C> {
    Tcp(TcpHostQueue<C>),
    #[cfg(feature = "rdma")]
    Rdma(RdmaHostQueue<C>),
}

impl<C> Queue<C> {
    pub(super) fn handle_event(&mut self, event: &Event) {
        either!(Self, self, queue => queue.handle_event(event))
    }

    pub(super) fn peek(&mut self) -> bool {
        match self {
            Self::Tcp(queue) => queue.peek(),
            #[cfg(feature = "rdma")]
            Self::Rdma(_) => false,
        }
    }

    pub(super) fn assume_ready(&mut self) {
        either!(Self, self, queue => queue.assume_ready())
    }

    pub(super) fn set_in_capsule_bytes(&mut self, bytes: usize) {
        either!(Self, self, queue => queue.set_in_capsule_bytes(bytes))
    }

    pub(super) fn has_room(&self) -> bool {
        either!(Self, self, queue => queue.has_room())
    }

    pub(super) fn has_work(&self) -> bool {
        either!(Self, self, queue => queue.has_work())
    }

    pub(super) fn progress(&self) -> u64 {
        either!(Self, self, queue => queue.progress())
    }

    pub(super) fn place(&self) -> Option<&'static PciPlace> {
        match self {
            Self::Tcp(_) => None,
            #[cfg(feature = "rdma")]
            Self::Rdma(queue) => queue.place(),
        }
    }

    pub(super) fn can_reach(&self, buffer: &Buffer) -> bool {
        either!(Self, self, queue => queue.can_reach(buffer))
    }

    pub(super) fn any(&self, is_sought: impl Fn(&C, &Transfer) -> bool) -> bool {
        either!(Self, self, queue => queue.any(is_sought))
    }

    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        either!(Self, self, queue => queue.descriptors())
    }

    pub(super) fn submit(&mut self, sqe: Sqe, transfer: Transfer, context: C) {
        either!(Self, self, queue => queue.submit(sqe, transfer, context))
    }

    pub(super) fn poll(&mut self) -> Result<Option<Finished<C>>, CloseReason> {
        either!(Self, self, queue => queue.poll())
    }
}

pub(super) struct Watched<C> {
    pub(super) queue: Queue<C>,
    /// While commands are outstanding: the queue's progress, and since when it has stood there.
    waiting: Option<(u64, Instant)>,
}

impl<C> Watched<C> {
    pub(super) fn connect(
        context: &Context,
        port: Port,
        token: Token,
        request: Request,
    ) -> Result<Self, Failure> {
        let (registry, options) = (&context.registry, &context.options);
        let queue = match port.transport {
            Transport::Tcp => {
                let digests = Digests { header: options.digests, data: options.digests };
                let mut queue =
                    TcpHostQueue::connect(port.address, digests, request.sq_size.get())?;
                if let Some(class) = options.traffic_class {
                    queue.set_traffic_class(port.address, class)?;
                }
                registry.register(&mut queue, token, Interest::READABLE | Interest::WRITABLE)?;
                Queue::Tcp(queue)
            }
            #[cfg(feature = "rdma")]
            Transport::Rdma => Queue::Rdma(RdmaHostQueue::connect(
                registry,
                token,
                port.address,
                request,
                options.traffic_class,
            )?),
            #[cfg(not(feature = "rdma"))]
            Transport::Rdma => return Err(crate::transport::not_built().into()),
        };
        Ok(Self { queue, waiting: None })
    }

    /// Ends the queue's turn. Returns when it will count as stalled, if it is waiting at all.
    pub(super) fn flush(
        &mut self,
        now: Instant,
        stall_timeout: Duration,
    ) -> Result<Option<Instant>, Failure> {
        either!(Queue, &mut self.queue, queue => queue.flush())?;
        let progress = self.queue.progress();
        let unmoved = self.waiting.filter(|&(earlier, _)| earlier == progress);
        let is_busy = either!(Queue, &self.queue, queue => queue.is_busy());
        self.waiting = is_busy.then(|| unmoved.unwrap_or((progress, now)));
        match self.waiting.and_then(|(_, since)| since.checked_add(stall_timeout)) {
            Some(deadline) if deadline <= now => Err(Failure::Stalled),
            deadline => Ok(deadline),
        }
    }

    /// Gives back the outstanding commands, once the target can no longer reach their data.
    /// Closing alone would leave the socket registered while a forked child holds a copy of it.
    pub(super) fn abandon(self, context: &Context) -> Vec<(C, Transfer)> {
        match self.queue {
            Queue::Tcp(mut queue) => {
                let _ = context.registry.deregister(&mut queue);
                queue.abandon().collect()
            }
            #[cfg(feature = "rdma")]
            Queue::Rdma(mut queue) => {
                queue.deregister(&context.registry);
                queue.abandon().collect()
            }
        }
    }
}
