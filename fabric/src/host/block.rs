//! A host of one block namespace, on any NVMe-oF target.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use sluicefs_proto::nvme::{
    AdminCommand, BlockCommand, Blocks, IDENTIFY_BYTES, Identify, IdentifyNamespace,
    MAX_COMMAND_BLOCKS, Nqn, Port, Status,
};
use zerocopy::FromBytes;

use super::HostOptions;
use super::context::Context;
use super::controller::{Answer, Controller};
use super::failure::Failure;
use super::route;
use crate::{Finished, Transfer};

/// The most that this host moves in one command, whatever the target allows.
const MAX_TRANSFER_BYTES: usize = 4 << 20;
const MAX_PEEKING: Duration = Duration::from_millis(1);

/// Why a [`BlockHost`] call failed.
#[derive(Debug, thiserror::Error)]
pub enum BlockError {
    /// The controller is lost, with every command that was outstanding. Connect again.
    #[error("{0}")]
    Connection(String),
    /// One command failed.
    #[error("the target answered {0}")]
    Command(Status),
    /// The call asks for something impossible.
    #[error("{0}")]
    Invalid(&'static str),
}

impl From<Failure> for BlockError {
    fn from(failure: Failure) -> Self {
        Self::Connection(failure.to_string())
    }
}

/// A controller with one I/O queue, driven by the caller's thread. `C` is the caller's context for
/// each command.
///
/// It sends Keep Alive only while it is called, so a host that rests for longer than
/// [`HostOptions::keep_alive_timeout`] is dropped. It can't authenticate.
pub struct BlockHost<C = ()> {
    poller: Poll,
    events: Events,
    /// When it last asked for events.
    polled: Instant,
    context: Context,
    /// `None` once it has failed.
    controller: Option<Controller<C>>,
    max_transfer_bytes: u64,
    port: Port,
    nsid: u32,
    blocks: u64,
    block_bytes: usize,
}

impl<C> BlockHost<C> {
    /// Connects to namespace `nsid` of the subsystem named `nqn`. A SluiceFS volume is namespace 1.
    pub fn connect(
        target: SocketAddr,
        nqn: &str,
        nsid: u32,
        options: HostOptions,
    ) -> Result<Self, BlockError> {
        let subsystem = Nqn::new(nqn).ok_or(BlockError::Invalid("an NQN has 1 to 223 bytes"))?;
        let mut failure = BlockError::Invalid("no transport is allowed");
        for port in route::usable(options.transport, &route::ports_at(target)) {
            match Self::connect_to(port, subsystem, nsid, options.clone()) {
                Err(error @ BlockError::Connection(_)) => {
                    tracing::debug!("can't use {port}: {error}");
                    failure = error;
                }
                result => return result,
            }
        }
        Err(failure)
    }

    /// The port that it has connected to.
    pub fn port(&self) -> Port {
        self.port
    }

    fn connect_to(
        port: Port,
        subsystem: Nqn,
        nsid: u32,
        options: HostOptions,
    ) -> Result<Self, BlockError> {
        let poller = Poll::new().map_err(Failure::from)?;
        let context = Context::new(poller.registry().try_clone().map_err(Failure::from)?, options);
        let controller = Controller::connect(&context, Instant::now(), port, subsystem, Token(0))?;
        let events = Events::with_capacity(8);
        let mut host = Self {
            poller,
            events,
            polled: Instant::now(),
            context,
            controller: Some(controller),
            max_transfer_bytes: 0,
            port,
            nsid,
            blocks: 0,
            block_bytes: 0,
        };
        while !host.controller()?.is_live() {
            if host.next_answer()?.is_none() && !host.controller()?.is_live() {
                host.exchange(true)?;
            }
        }
        host.identify()?;
        Ok(host)
    }

    /// The namespace's size in blocks.
    pub fn blocks(&self) -> u64 {
        self.blocks
    }

    /// The size of a block.
    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    /// The most that one read or write may move.
    pub fn max_transfer_bytes(&self) -> usize {
        let allowed = self.max_transfer_bytes.try_into().unwrap_or(usize::MAX);
        MAX_TRANSFER_BYTES.min(allowed).min(MAX_COMMAND_BLOCKS as usize * self.block_bytes)
    }

    /// Whether the queue can take another command.
    pub fn has_room(&self) -> bool {
        self.controller.as_ref().is_some_and(Controller::has_room)
    }

    /// Queues a command, which goes out when [`poll`](Self::poll) has no answer left to give.
    ///
    /// # Panics
    /// Unless it [has room](Self::has_room).
    pub fn submit(&mut self, command: BlockCommand, transfer: Transfer, context: C) {
        let controller = self.controller.as_mut().expect("a host with room has a controller");
        controller.submit(command.encode(self.nsid), transfer, context);
    }

    /// The next command that has been answered. If there is none, it sends what is queued and looks
    /// for news once, sleeping until there is some if `may_sleep`.
    pub fn poll(&mut self, may_sleep: bool) -> Result<Option<Finished<C>>, BlockError> {
        if let Some(Answer::Io(finished)) = self.next_answer()? {
            return Ok(Some(finished));
        }
        self.exchange(may_sleep).map(|()| None)
    }

    fn controller(&mut self) -> Result<&mut Controller<C>, Failure> {
        self.controller.as_mut().ok_or(Failure::Faulty("was given up after an earlier failure"))
    }

    /// A failure closes the queues before it is reported, so that no late answer is taken for a
    /// later command's, and no target can still reach a buffer.
    fn step<T>(
        &mut self,
        step: impl FnOnce(&mut Controller<C>, &Context) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.controller()?;
        let outcome = step(self.controller.as_mut().expect("it was just found"), &self.context);
        if let Some(controller) = self.controller.take_if(|_| outcome.is_err()) {
            controller.abandon(&self.context).for_each(drop);
        }
        outcome
    }

    fn next_answer(&mut self) -> Result<Option<Answer<C>>, Failure> {
        self.step(|controller, context| match controller.poll_io()? {
            None => controller.poll_admin(context, Instant::now()),
            answer => Ok(answer),
        })
    }

    fn exchange(&mut self, may_sleep: bool) -> Result<(), BlockError> {
        let now = Instant::now();
        let due = self.step(|controller, context| controller.flush(context, now))?;
        // Events are still looked at now and then, for the admin queue's sake.
        if !may_sleep && now < self.polled + MAX_PEEKING && self.controller()?.peek() {
            return Ok(());
        }
        self.polled = now;
        let timeout = if may_sleep { due.map(|due| due - now) } else { Some(Duration::ZERO) };
        match self.poller.poll(&mut self.events, timeout) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => self.events.clear(),
            polled => self.step(|_, _| Ok(polled?))?,
        }
        if let Some(controller) = &mut self.controller {
            self.events.iter().for_each(|event| controller.handle_event(event));
        }
        Ok(())
    }

    fn identify(&mut self) -> Result<(), BlockError> {
        let sqe = AdminCommand::Identify(Identify::Namespace { nsid: self.nsid }).encode();
        let mut buffer = self.context.pool.take(IDENTIFY_BYTES);
        buffer.fill(0);
        self.max_transfer_bytes = self.controller()?.max_transfer_bytes();
        self.controller()?.submit_admin(sqe, Transfer::Read(buffer));
        let buffer = loop {
            match self.next_answer()? {
                Some(Answer::Admin(Status::SUCCESS, Transfer::Read(buffer))) => break buffer,
                Some(Answer::Admin(status, _)) => return Err(BlockError::Command(status)),
                _ => self.exchange(true)?,
            }
        };
        let namespace = IdentifyNamespace::ref_from_bytes(&buffer).expect("it is that long");
        let format = namespace.lbaf[usize::from(namespace.flbas & 0xf)];
        if namespace.nsze.get() == 0 {
            return Err(BlockError::Command(Status::INVALID_NAMESPACE));
        } else if format.ms.get() != 0 || !(9..=12).contains(&format.lbads) {
            return Err(BlockError::Invalid("blocks must be 512 to 4,096 bytes, with no metadata"));
        }
        (self.blocks, self.block_bytes) = (namespace.nsze.get(), 1 << format.lbads);
        Ok(())
    }
}

/// One call at a time, for a host that has nothing else outstanding.
impl BlockHost {
    /// Fills `bytes`, which are whole blocks, from block `first` on.
    pub fn read(&mut self, first: u64, bytes: &mut [u8]) -> Result<(), BlockError> {
        let pieces = bytes.chunks_mut(self.max_transfer_bytes());
        for (piece, first) in pieces.zip(self.starts(first)) {
            let read =
                BlockCommand::Read { blocks: self.span(first, piece.len())?, durable: false };
            match self.call(read, Transfer::Read(self.context.pool.take(piece.len())))? {
                Transfer::Read(buffer) => piece.copy_from_slice(&buffer),
                _ => unreachable!("a command gets its own transfer back"),
            }
        }
        Ok(())
    }

    /// Writes `bytes`, which are whole blocks, from block `first` on. They are durable after a flush.
    pub fn write(&mut self, first: u64, bytes: &[u8]) -> Result<(), BlockError> {
        for (piece, first) in bytes.chunks(self.max_transfer_bytes()).zip(self.starts(first)) {
            let write =
                BlockCommand::Write { blocks: self.span(first, piece.len())?, durable: false };
            self.call(write, self.context.write_of(piece))?;
        }
        Ok(())
    }

    /// Makes every write so far durable.
    pub fn flush(&mut self) -> Result<(), BlockError> {
        self.call(BlockCommand::Flush, Transfer::None).map(drop)
    }

    /// Sends any command and waits for it. Success with part of a read missing is not believed.
    pub fn call(
        &mut self,
        command: BlockCommand,
        transfer: Transfer,
    ) -> Result<Transfer, BlockError> {
        if !self.controller()?.has_room() {
            return Err(BlockError::Invalid("the queue is full of earlier commands"));
        }
        self.submit(command, transfer, ());
        let Finished { transfer, completion, read_bytes, .. } = loop {
            if let Some(finished) = self.poll(true)? {
                break finished;
            }
        };
        match (completion.status, &transfer) {
            (Status::SUCCESS, Transfer::Read(buffer)) if read_bytes < buffer.len() => {
                Err(BlockError::Command(Status::DATA_TRANSFER_ERROR))
            }
            (Status::SUCCESS, _) => Ok(transfer),
            (status, _) => Err(BlockError::Command(status)),
        }
    }

    fn starts(&self, first: u64) -> impl Iterator<Item = u64> + use<> {
        let step = (self.max_transfer_bytes() / self.block_bytes) as u64;
        std::iter::successors(Some(first), move |first| Some(first.saturating_add(step)))
    }

    fn span(&self, first: u64, bytes: usize) -> Result<Blocks, BlockError> {
        let count = u32::try_from(bytes / self.block_bytes).expect("a transfer is short");
        let whole = bytes.is_multiple_of(self.block_bytes).then_some(Blocks { first, count });
        whole.ok_or(BlockError::Invalid("the length is not a whole number of blocks"))
    }
}
