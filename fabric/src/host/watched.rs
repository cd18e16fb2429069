//! A registered queue, with a clock that runs while its commands make no progress.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::{Interest, Token};
use sluicefs_proto::nvme::tcp::Digests;

use super::context::Context;
use super::failure::Failure;
use crate::tcp::TcpHostQueue;

pub(super) struct Watched<C> {
    pub(super) queue: TcpHostQueue<C>,
    /// While commands are outstanding: the queue's progress, and since when it has stood there.
    waiting: Option<(u64, Instant)>,
}

impl<C> Watched<C> {
    pub(super) fn connect(
        context: &Context,
        target: SocketAddr,
        token: Token,
        depth: u16,
    ) -> Result<Self, Failure> {
        let digests = Digests { header: context.options.digests, data: context.options.digests };
        let mut queue = TcpHostQueue::connect(target, digests, depth)?;
        context.registry.register(&mut queue, token, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self { queue, waiting: None })
    }

    /// Ends the queue's turn. Returns when it will count as stalled, if it is waiting at all.
    pub(super) fn flush(
        &mut self,
        now: Instant,
        stall_timeout: Duration,
    ) -> Result<Option<Instant>, Failure> {
        self.queue.flush()?;
        let progress = self.queue.progress();
        let unmoved = self.waiting.filter(|&(earlier, _)| earlier == progress);
        self.waiting = self.queue.is_busy().then(|| unmoved.unwrap_or((progress, now)));
        match self.waiting.and_then(|(_, since)| since.checked_add(stall_timeout)) {
            Some(deadline) if deadline <= now => Err(Failure::Stalled),
            deadline => Ok(deadline),
        }
    }

    /// Closing alone would leave the socket registered while a forked child holds a copy of it.
    pub(super) fn deregister(mut self, context: &Context) -> TcpHostQueue<C> {
        let _ = context.registry.deregister(&mut self.queue);
        self.queue
    }
}
