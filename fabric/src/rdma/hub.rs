//! What one thread's target queues share: for each device, one receive queue, and one completion
//! queue for every few dozen connections. So an idle connection costs neither buffers nor polling.
//!
//! Admin queues have their own of both. I/O queues go unread while drives are behind, and would
//! otherwise leave no receive for a Keep Alive.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::{io, ptr};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use sluicefs_proto::nvme::{ADMIN_IN_CAPSULE_BYTES, Sqe};

use super::target::{Link, WORK_PER_REQUEST};
use super::verbs::{CompletionQueue, Device, Done, QueuePair, Receives, SharedReceives};
use super::{Incoming, Purpose, RdmaTargetQueue};
use crate::BufferPool;
use crate::target::TargetOptions;

/// Capsules that have come and not been read. When all are taken, hosts' devices wait and retry.
const SHARED_RECEIVES: usize = 512;
const ADMIN_RECEIVES: usize = 128;
/// The work requests whose completions one queue has room for, besides the receives.
const WORK_PER_GROUP: usize = 16 << 10;
const BATCHES_PER_TURN: usize = 16;
/// How long a closed pair is kept if its device never says that it has drained.
const LINGER_TICKS: u8 = 8;
/// Closed pairs count against no limit of the caller's, so they have their own.
const MAX_LINGERING: usize = 4096;

pub(crate) struct Hub {
    groups: Vec<Group>,
    registry: Registry,
    token: Token,
    pool: BufferPool,
    options: TargetOptions,
    /// The tokens of queues that have had a completion since the last `poll`.
    stirred: Vec<Token>,
    lingering_count: usize,
}

/// The pairs on one completion queue.
struct Group {
    /// By the pair's number. First, since pairs must be destroyed before their queues.
    members: HashMap<u32, Member>,
    completions: Rc<CompletionQueue>,
    receives: Rc<SharedReceives>,
    device: &'static Device,
    is_admin: bool,
    work: usize,
}

struct Member {
    link: Rc<RefCell<Link>>,
    token: Token,
    work: usize,
    lingered_ticks: u8,
}

impl Hub {
    pub(crate) fn new(
        registry: Registry,
        token: Token,
        pool: BufferPool,
        options: TargetOptions,
    ) -> Self {
        Self {
            groups: Vec::new(),
            registry,
            token,
            pool,
            options,
            stirred: Vec::new(),
            lingering_count: 0,
        }
    }

    pub(crate) fn accept(
        &mut self,
        incoming: Incoming,
        token: Token,
    ) -> io::Result<RdmaTargetQueue> {
        let entries = usize::from(incoming.request.sq_size.get()) + 1;
        let (work, queue_id) = (entries * WORK_PER_REQUEST, incoming.request.queue_id.get());
        let device = incoming.endpoint.device();
        let at = match device.and_then(|device| self.group_for(device, queue_id == 0, work)) {
            Ok(at) => at,
            Err(error) => {
                incoming.refuse();
                return Err(error);
            }
        };
        let (group, Incoming { endpoint, request, reads }) = (&mut self.groups[at], incoming);
        let responses = Link::responses(group.device, entries)?;
        let pair =
            QueuePair::new(endpoint, &group.completions, work, Receives::Shared(&group.receives))?;
        self.registry.register(&mut SourceFd(&pair.endpoint.fd()), token, Interest::READABLE)?;
        pair.accept(&request.acceptance(), reads)?;
        let number = pair.number();
        let shared = (Rc::clone(&group.completions), Rc::clone(&group.receives));
        let link = Link::new(pair, responses, shared, queue_id, entries, self.pool.clone());
        let link = Rc::new(RefCell::new(link));
        group.work += work;
        group
            .members
            .insert(number, Member { link: Rc::clone(&link), token, work, lingered_ticks: 0 });
        Ok(RdmaTargetQueue::new(link))
    }

    fn group_for(
        &mut self,
        device: &'static Device,
        is_admin: bool,
        work: usize,
    ) -> io::Result<usize> {
        if self.lingering_count >= MAX_LINGERING {
            return Err(io::Error::other("too many RDMA connections are still closing"));
        }
        let is_here = |group: &Group| ptr::eq(group.device, device) && group.is_admin == is_admin;
        if let Some(at) =
            self.groups.iter().position(|it| is_here(it) && it.work + work <= WORK_PER_GROUP)
        {
            return Ok(at);
        }
        let receives = match self.groups.iter().find(|group| is_here(group)) {
            Some(group) => Rc::clone(&group.receives),
            None => {
                let (count, data_bytes) = match is_admin {
                    true => (ADMIN_RECEIVES, ADMIN_IN_CAPSULE_BYTES),
                    false => (SHARED_RECEIVES, self.options.in_capsule_bytes),
                };
                let receives = SharedReceives::new(device, count, size_of::<Sqe>() + data_bytes)?;
                (0..count).try_for_each(|slot| receives.post(Purpose::Receive.id(slot), slot))?;
                Rc::new(receives)
            }
        };
        let completions =
            Rc::new(CompletionQueue::new(device, WORK_PER_GROUP.max(work) + SHARED_RECEIVES)?);
        self.registry.register(&mut SourceFd(&completions.fd()), self.token, Interest::READABLE)?;
        let members = HashMap::new();
        self.groups.push(Group { members, completions, receives, device, is_admin, work: 0 });
        Ok(self.groups.len() - 1)
    }

    pub(crate) fn handle_event(&mut self) {
        self.groups.iter().for_each(|group| group.completions.take_event());
    }

    pub(crate) fn poll(&mut self, stirred: impl FnMut(Token)) {
        for group in &self.groups {
            group.reap(&mut self.stirred);
        }
        self.stirred.drain(..).for_each(stirred);
    }

    pub(crate) fn may_sleep(&mut self) -> bool {
        let mut is_empty = true;
        for group in &self.groups {
            // A queue that can't be armed has lost its device. Ticks still poll it.
            if group.completions.arm().unwrap_or(false) {
                is_empty &= group.reap(&mut self.stirred);
            }
        }
        is_empty && self.stirred.is_empty()
    }

    /// Destroys closed pairs that have drained. Doing so sooner would lose the shared receives that
    /// they had taken and not yet reported.
    pub(crate) fn tick(&mut self) {
        self.lingering_count = 0;
        for group in &mut self.groups {
            let mut drained = Vec::new();
            for (&number, member) in &mut group.members {
                if Rc::strong_count(&member.link) == 1 {
                    self.lingering_count += 1;
                    member.lingered_ticks = member.lingered_ticks.saturating_add(1);
                    if group.device.take_drained(number) || member.lingered_ticks > LINGER_TICKS {
                        drained.push(number);
                    }
                }
            }
            if !drained.is_empty() && group.reap(&mut self.stirred) {
                for member in drained.iter().filter_map(|number| group.members.remove(number)) {
                    group.work -= member.work;
                }
            }
        }
    }
}

impl Group {
    /// Returns whether it emptied the queue.
    fn reap(&self, stirred: &mut Vec<Token>) -> bool {
        for _ in 0..BATCHES_PER_TURN {
            match self.completions.poll(|done| self.deliver(done, stirred)) {
                Ok(true) => {}
                Ok(false) => return true,
                Err(error) => {
                    for member in
                        self.members.values().filter(|member| member.link.borrow().is_open())
                    {
                        member.link.borrow_mut().close(io::Error::other(error.to_string()).into());
                        stirred.push(member.token);
                    }
                    return true;
                }
            }
        }
        false
    }

    fn deliver(&self, done: Done, stirred: &mut Vec<Token>) {
        match (self.members.get(&done.pair_number), Purpose::of(done.id)) {
            (Some(member), _) => {
                let mut link = member.link.borrow_mut();
                if link.is_open() && stirred.last() != Some(&member.token) {
                    stirred.push(member.token);
                }
                link.settle(done);
            }
            // It fails only if the device has gone.
            (None, (Purpose::Receive, slot)) => drop(self.receives.post(done.id, slot)),
            (None, _) => {}
        }
    }
}
