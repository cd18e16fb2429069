//! The host's end of an NVMe/RDMA connection.
//!
//! Each command's data is opened to the target by a window of its own, with a fresh key, for exactly
//! those bytes and one direction. The command ends only once that key has been invalidated.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::{io, mem};

use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use sluicefs_proto::nvme::rdma::{KeyedSgl, Refusal, Request};
use sluicefs_proto::nvme::{Completion, Cqe, Sgl, Sqe};
use zerocopy::{FromBytes, IntoBytes};

use super::Purpose;
use super::verbs::{
    Access, CompletionQueue, Done, Endpoint, News, QueuePair, Receives, Slots, Work,
};
use crate::{Buffer, CloseReason, Finished, PciPlace, Transfer};

/// As on TCP, an id is a slot's index below a count of its uses, and is never 0xffff.
const MAX_DEPTH: u16 = 1 << 10;
const COMMAND_ID_MASK: u16 = 0x7fff;
/// A bind, a send and an invalidation.
const WORK_PER_COMMAND: usize = 3;

/// The host's end of a queue pair. Its calls are those of [`TcpHostQueue`](crate::tcp::TcpHostQueue).
pub struct RdmaHostQueue<C> {
    /// Before `commands`, so that the queue pair is destroyed before their buffers are dropped.
    stage: Stage,
    commands: Vec<Option<Command<C>>>,
    free_ids: Vec<u16>,
    /// The slots whose commands have ended.
    ended: VecDeque<usize>,
    request: Request,
    token: Token,
    has_news: bool,
    in_capsule_bytes: usize,
    submitted_count: u64,
    answered_count: u64,
    failure: Option<CloseReason>,
}

#[expect(clippy::large_enum_variant, reason = "it is linked for nearly all its life")]
enum Stage {
    Resolving(Endpoint, Registry),
    Linked(Link),
    Closed,
}

struct Link {
    pair: QueuePair,
    completions: CompletionQueue,
    capsules: Slots,
    responses: Slots,
    is_established: bool,
}

struct Command<C> {
    id: u16,
    serial: u64,
    context: C,
    transfer: Transfer,
    /// While the target can reach the data.
    key: Option<u32>,
    is_sent: bool,
    answer: Option<Completion>,
}

impl<C> RdmaHostQueue<C> {
    /// Starts to connect a queue for `request.sq_size` commands. It registers itself under `token`
    /// and the one after.
    pub fn connect(
        registry: &Registry,
        token: Token,
        target: SocketAddr,
        request: Request,
        traffic_class: Option<u8>,
    ) -> io::Result<Self> {
        let depth = request.sq_size.get();
        assert!(depth <= MAX_DEPTH);
        let endpoint = Endpoint::new(traffic_class)?;
        endpoint.resolve_address(target)?;
        registry.register(&mut SourceFd(&endpoint.fd()), Token(token.0 + 1), Interest::READABLE)?;
        Ok(Self {
            stage: Stage::Resolving(endpoint, registry.try_clone()?),
            commands: (0..depth).map(|_| None).collect(),
            free_ids: (0..depth).rev().collect(),
            ended: VecDeque::with_capacity(depth.into()),
            request,
            token,
            has_news: true,
            in_capsule_bytes: 0,
            submitted_count: 0,
            answered_count: 0,
            failure: None,
        })
    }

    /// Takes an event with either of its tokens.
    pub fn handle_event(&mut self, event: &Event) {
        match &self.stage {
            Stage::Linked(link) if event.token() == self.token => link.completions.take_event(),
            _ => self.has_news = true,
        }
    }

    /// Has the next turn look for news of the connection, whatever events have said.
    pub fn assume_ready(&mut self) {
        self.has_news = true;
    }

    /// Sets the longest write that goes in its capsule. It starts at none.
    pub fn set_in_capsule_bytes(&mut self, bytes: usize) {
        self.in_capsule_bytes = bytes;
    }

    /// Whether it is connected, and fewer commands are outstanding than the depth.
    pub fn has_room(&self) -> bool {
        !self.free_ids.is_empty()
            && matches!(&self.stage, Stage::Linked(link) if link.is_established)
    }

    /// Whether any command is outstanding.
    pub fn is_busy(&self) -> bool {
        self.free_ids.len() < self.commands.len()
    }

    /// Whether `poll` can get on without an event.
    pub fn has_work(&self) -> bool {
        self.has_news || !self.ended.is_empty() || self.failure.is_some()
    }

    /// The responses so far. Data moves unseen.
    pub fn progress(&self) -> u64 {
        self.answered_count
    }

    /// Where its NIC is, once that is known.
    pub fn place(&self) -> Option<&'static PciPlace> {
        let Stage::Linked(link) = &self.stage else { return None };
        Some(&link.pair.device.place)
    }

    /// Whether its NIC has registered the buffer, or now does.
    pub fn can_reach(&self, buffer: &Buffer) -> bool {
        matches!(&self.stage, Stage::Linked(link) if link.pair.device.segment(buffer, 0..0).is_ok())
    }

    /// Whether `is_sought` holds for an outstanding command.
    pub fn any(&self, is_sought: impl Fn(&C, &Transfer) -> bool) -> bool {
        self.commands.iter().flatten().any(|command| is_sought(&command.context, &command.transfer))
    }

    /// Those that it owns.
    pub fn descriptors(&self) -> Vec<RawFd> {
        match &self.stage {
            Stage::Resolving(endpoint, registry) => vec![endpoint.fd(), registry.as_raw_fd()],
            Stage::Linked(link) => vec![link.pair.endpoint.fd(), link.completions.fd()],
            Stage::Closed => Vec::new(),
        }
    }

    /// Queues a command, and fills in its id and descriptor.
    ///
    /// # Panics
    /// Unless the queue [has room](Self::has_room).
    pub fn submit(&mut self, mut sqe: Sqe, transfer: Transfer, context: C) {
        assert!(self.has_room(), "the queue has no room for a command");
        let Stage::Linked(link) = &mut self.stage else { unreachable!("there is room") };
        let id = self.free_ids.pop().expect("there is room");
        sqe.command_id = id.into();
        // SAFETY: the transfer goes into `commands`, and leaves only as `settle` and `abandon` allow.
        let key = unsafe { link.send(index_of(id), sqe, &transfer, self.in_capsule_bytes) };
        let key = key.unwrap_or_else(|error| {
            self.failure.get_or_insert(error.into());
            None
        });
        self.submitted_count += 1;
        let serial = self.submitted_count;
        self.commands[index_of(id)] =
            Some(Command { id, serial, context, transfer, key, is_sent: false, answer: None });
    }

    /// The next answered command. `None` ends the turn, and an event will say when there is more.
    pub fn poll(&mut self) -> Result<Option<Finished<C>>, CloseReason> {
        if self.ended.is_empty()
            && self.failure.is_none()
            && let Err(reason) = self.reap().and_then(|()| self.take_news())
        {
            self.failure = Some(reason);
        }
        let Some(index) = self.ended.pop_front() else {
            return self.failure.take().map_or(Ok(None), Err);
        };
        let Command { id, context, transfer, answer, .. } =
            self.commands[index].take().expect("it ended");
        let completion = answer.expect("it ended");
        self.free_ids.push((id + MAX_DEPTH) & COMMAND_ID_MASK);
        // How much the target wrote can't be seen from here.
        let is_filled = matches!(transfer, Transfer::Read(_)) && completion.status.is_success();
        let read_bytes = if is_filled { transfer.bytes() } else { 0 };
        Ok(Some(Finished { context, transfer, completion, read_bytes }))
    }

    /// Posts what is queued.
    pub fn flush(&mut self) -> Result<(), CloseReason> {
        match &mut self.stage {
            Stage::Linked(link) => Ok(link.pair.post()?),
            _ => Ok(()),
        }
    }

    /// Takes its descriptors out of `registry`.
    pub fn deregister(&mut self, registry: &Registry) {
        self.descriptors().iter().for_each(|fd| drop(registry.deregister(&mut SourceFd(fd))));
    }

    /// Destroys the queue pair, and then gives back the outstanding commands in the order they came.
    pub fn abandon(self) -> impl Iterator<Item = (C, Transfer)> {
        drop(self.stage);
        let mut commands: Vec<_> = self.commands.into_iter().flatten().collect();
        commands.sort_by_key(|command| command.serial);
        commands.into_iter().map(|command| (command.context, command.transfer))
    }

    fn take_news(&mut self) -> Result<(), CloseReason> {
        while self.has_news {
            let endpoint = match &self.stage {
                Stage::Resolving(endpoint, _) => endpoint,
                Stage::Linked(link) => &link.pair.endpoint,
                Stage::Closed => return Err(CloseReason::PeerClosed),
            };
            match endpoint.poll()? {
                None => self.has_news = false,
                Some(News::AddressResolved) => endpoint.resolve_route()?,
                Some(News::RouteResolved) => {
                    if let Stage::Resolving(endpoint, registry) =
                        mem::replace(&mut self.stage, Stage::Closed)
                    {
                        let link = Link::connect(endpoint, &self.request)?;
                        let source = &mut SourceFd(&link.completions.fd());
                        registry.register(source, self.token, Interest::READABLE)?;
                        self.stage = Stage::Linked(link);
                    }
                }
                Some(News::Established) => {
                    if let Stage::Linked(link) = &mut self.stage {
                        link.is_established = true;
                    }
                }
                Some(News::Rejected { private_data }) => {
                    let why = Refusal::decode(&private_data)
                        .map_or("nothing listens there for RDMA".into(), |why| {
                            format!("rejected for {why}")
                        });
                    return Err(io::Error::new(io::ErrorKind::ConnectionRefused, why).into());
                }
                Some(News::Disconnected | News::Request { .. }) => {
                    return Err(CloseReason::PeerClosed);
                }
                Some(News::Failed(error)) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Takes completions until a command has ended, or there are none and the queue is armed.
    fn reap(&mut self) -> Result<(), CloseReason> {
        let Self { stage: Stage::Linked(link), commands, ended, answered_count, .. } = self else {
            return Ok(());
        };
        let Link { pair, completions, responses, .. } = link;
        loop {
            let mut result = Ok(());
            let has_more = completions.poll(|done| {
                if result.is_ok() {
                    result = settle(done, pair, responses, commands, answered_count)
                        .map(|it| ended.extend(it));
                }
            })?;
            result?;
            // An invalidation is all that its command still waits for, so it can't wait for a flush.
            let has_posted = pair.has_unposted();
            pair.post()?;
            if !ended.is_empty() || !has_more && !has_posted && !completions.arm()? {
                return Ok(());
            }
        }
    }
}

/// Takes note of one completion. Returns the slot of a command that it ends.
fn settle<C>(
    done: Done,
    pair: &mut QueuePair,
    responses: &Slots,
    commands: &mut [Option<Command<C>>],
    answered_count: &mut u64,
) -> Result<Option<usize>, CloseReason> {
    done.result()?;
    let (purpose, mut index) = Purpose::of(done.id);
    let command = if purpose == Purpose::Receive {
        // SAFETY: the slot's receive has completed. It is copied, and only then posted again.
        let response = unsafe {
            let response = Cqe::read_from_bytes(&responses.get(index)[..done.bytes]).ok();
            pair.receive(done.id, responses, index)?;
            response.ok_or(CloseReason::RdmaViolation("a response is not 16 bytes"))?
        };
        let id = response.command_id.get();
        index = index_of(id);
        let command = commands.get_mut(index).and_then(Option::as_mut);
        let command = command.filter(|command| command.id == id && command.answer.is_none());
        let command = command.ok_or(CloseReason::RdmaViolation("a response is to no command"))?;
        command.answer = Some(response.completion());
        *answered_count += 1;
        if let Some(key) = command.key {
            // SAFETY: it names no memory.
            unsafe { pair.push(Purpose::Invalidate.id(index), Work::Invalidate { key }) };
        }
        command
    } else {
        let command = commands[index].as_mut().expect("a command outlasts its work");
        command.is_sent |= purpose == Purpose::Send;
        command.key.take_if(|_| purpose == Purpose::Invalidate);
        command
    };
    Ok((command.is_sent && command.answer.is_some() && command.key.is_none()).then_some(index))
}

impl Link {
    fn connect(endpoint: Endpoint, request: &Request) -> io::Result<Self> {
        let (device, depth) = (endpoint.device()?, usize::from(request.sq_size.get()));
        let receives = usize::from(request.receive_entries.get());
        let completions = CompletionQueue::new(device, WORK_PER_COMMAND * depth + receives)?;
        let capsules = Slots::new(device, depth, size_of::<Sqe>())?;
        let responses = Slots::new(device, receives, size_of::<Cqe>())?;
        let pair = QueuePair::new(
            endpoint,
            &completions,
            WORK_PER_COMMAND * depth,
            Receives::Own(receives),
        )?;
        let mut link = Self { pair, completions, capsules, responses, is_established: false };
        link.pair.add_windows(depth)?;
        for slot in 0..receives {
            // SAFETY: the link drops its pair first, and `settle` reads a slot only on its completion.
            unsafe { link.pair.receive(Purpose::Receive.id(slot), &link.responses, slot) }?;
        }
        link.completions.arm()?;
        link.pair.connect(request.as_bytes())?;
        Ok(link)
    }

    /// Queues a command's work. Returns the key to its data, unless that needs none.
    ///
    /// # Safety
    /// `transfer` is kept until the send has completed and the key is invalid, or the link is dropped.
    unsafe fn send(
        &mut self,
        index: usize,
        mut sqe: Sqe,
        transfer: &Transfer,
        in_capsule_bytes: usize,
    ) -> io::Result<Option<u32>> {
        let (mut key, mut data) = (None, None);
        sqe.sgl = KeyedSgl::new(0, 0, 0).into();
        if let Some(buffer) = transfer.buffer().filter(|buffer| !buffer.is_empty()) {
            let segment = self.pair.device.segment(buffer, 0..buffer.len())?;
            let is_read = matches!(transfer, Transfer::Read(_));
            if !is_read && buffer.len() <= in_capsule_bytes {
                (sqe.sgl, data) = (Sgl::new(Sgl::IN_CAPSULE, segment.bytes), Some(segment));
            } else {
                let key = *key.insert(self.pair.next_key(index));
                sqe.sgl = KeyedSgl::new(segment.address, segment.bytes, key).into();
                let access = if is_read { Access::Write } else { Access::Read };
                let bind = Work::Bind { window: index, onto: segment, access };
                // SAFETY: the caller's promise.
                unsafe { self.pair.push(Purpose::Silent.id(index), bind) };
            }
        }
        let head = self.capsules.fill(index, sqe.as_bytes());
        // SAFETY: the caller's promise, and the link drops its pair before its capsules.
        unsafe {
            self.pair.push(Purpose::Send.id(index), Work::Send { head, data, invalidate: None })
        };
        Ok(key)
    }
}

fn index_of(command_id: u16) -> usize {
    usize::from(command_id % MAX_DEPTH)
}

#[cfg(test)]
mod tests;
