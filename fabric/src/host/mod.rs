//! The host's end: shard operations on any number of nodes, from one thread.

mod block;
mod context;
mod controller;
mod failure;
mod operation;
mod options;
mod path;
mod route;
mod tickets;
mod watched;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Instant;

use mio::event::Event;
use mio::{Registry, Token};
use sluicefs_proto::nvme::Port;
use sluicefs_proto::shard::ShardError;
use sluicefs_proto::ticket::SignedTicket;

pub use block::{BlockError, BlockHost};
use context::Context;
use operation::Operation;
pub use operation::{DeviceAddress, ShardOp, ShardOutput};
pub use options::HostOptions;
use path::{Completions, Path};
use route::Route;
use tickets::Tickets;

use crate::{Buffer, Transfer};

/// For the admin queue and the I/O queue.
const TOKENS_PER_PATH: usize = 2 * watched::TOKENS_PER_QUEUE;

/// Carries shard operations to their nodes. `C` is the caller's context for each operation.
///
/// It has no thread, and only [`drive`](Self::drive) does I/O. Its owner's loop is:
///
/// 1. [`present`](Self::present) tickets and [`submit`](Self::submit) operations;
/// 2. call `drive`, and then [`poll_completion`](Self::poll_completion) until `None`;
/// 3. unless that led to more submissions, wait on the `mio::Poll` until the time `drive` gave;
/// 4. pass each event to [`handle_event`](Self::handle_event).
///
/// Every operation that is not withdrawn completes exactly once. The caller bounds how many it has submitted.
pub struct Host<C> {
    context: Context,
    first_token: usize,
    tickets: Tickets,
    /// One for each port ever used. Without a controller it is a few words.
    paths: Vec<Path<C>>,
    path_indices: HashMap<Port, usize>,
    routes: Vec<Route>,
    route_indices: HashMap<SocketAddr, usize>,
    completions: Completions<C>,
}

impl<C> Host<C> {
    /// A host that registers its sockets with `registry`, under tokens from `first_token` up.
    pub fn new(registry: Registry, first_token: usize, options: HostOptions) -> Self {
        Self {
            context: Context::new(registry, options),
            first_token,
            tickets: Tickets::default(),
            paths: Vec::new(),
            path_indices: HashMap::new(),
            routes: Vec::new(),
            route_indices: HashMap::new(),
            completions: Completions::new(),
        }
    }

    /// Presents `ticket` to every controller, now and in future, until a ticket for the same grant
    /// replaces it or [`MAX_TICKETS`](sluicefs_proto::nvme::MAX_TICKETS) newer grants displace it.
    /// An operation submitted after this call is not sent before its node has the ticket.
    pub fn present(&mut self, ticket: SignedTicket) {
        self.tickets.add(ticket);
        self.paths.iter_mut().for_each(Path::stir);
    }

    /// Names all the ports of the node at `target`. Operations are spread over those of the best
    /// transport that works, and one that a port fails is tried on each of the others.
    pub fn route(&mut self, target: SocketAddr, ports: &[Port]) {
        let index = *self.route_indices.entry(target).or_insert_with(|| {
            self.routes.push(Route::default());
            self.routes.len() - 1
        });
        if self.routes[index].ports == ports {
            return;
        }
        let usable = route::usable(self.context.options.transport, ports);
        if usable.is_empty() {
            tracing::warn!(
                "the node at {target} serves no transport that this host may use; check `transport`"
            );
        }
        let path = |port| {
            *self.path_indices.entry(port).or_insert_with(|| {
                let token = Token(self.first_token + TOKENS_PER_PATH * self.paths.len());
                self.paths.push(Path::new(port, token));
                self.paths.len() - 1
            })
        };
        self.routes[index].path_indices = usable.into_iter().map(path).collect();
        self.routes[index].ports = ports.to_vec();
    }

    /// Queues an operation. Those on one path are sent in order, and may complete in any. Its
    /// timeouts run from the `drive` that takes it up.
    pub fn submit(&mut self, now: Instant, to: DeviceAddress, op: ShardOp, context: C) {
        let (command, transfer) = op.into_command();
        if !command.is_valid() {
            return self.completions.push_back((context, Err(ShardError::Invalid)));
        }
        if !self.route_indices.contains_key(&to.target) {
            self.route(to.target, &route::ports_at(to.target));
        }
        let operation = Operation {
            context,
            device: to.device,
            route: self.route_indices[&to.target],
            tried: 0,
            command,
            ticket_serial: self.tickets.newest_serial(),
            progress_at_submit: None,
            rescanned: false,
        };
        self.dispatch(now, operation, transfer);
    }

    fn dispatch(&mut self, now: Instant, mut operation: Operation<C>, transfer: Transfer) {
        let gpu = transfer.loan().and_then(Buffer::device).map(|device| &device.place);
        let lack = if gpu.is_some() { ShardError::NoDirectPath } else { ShardError::Unreachable };
        match self.routes[operation.route].pick(&mut self.paths, &mut operation.tried, gpu, now) {
            Some(index) => self.paths[index].submit(operation, transfer),
            None => self.completions.push_back((operation.context, Err(lack))),
        }
    }

    /// Drops each get into [the caller's memory](crate::CallerMemory) that is no longer wanted, and
    /// with it the buffer. It ends the connections that any has been sent on, so call it only once
    /// they have had time to complete.
    pub fn withdraw(&mut self, is_wanted: impl Fn(&C) -> bool) {
        self.paths.iter_mut().for_each(|path| path.withdraw(&self.context, &is_wanted));
    }

    /// All that it owns, for a forked child to close.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.paths.iter().flat_map(Path::descriptors).chain([self.context.registry.as_raw_fd()])
    }

    /// Takes note of a socket's readiness. It ignores an event whose token is not the host's.
    pub fn handle_event(&mut self, event: &Event) {
        let index = event.token().0.checked_sub(self.first_token).map(|at| at / TOKENS_PER_PATH);
        if let Some(path) = index.and_then(|index| self.paths.get_mut(index)) {
            path.handle_event(event);
        }
    }

    /// Gives each path that has work a turn at its sockets, and runs the timers. Returns when to call
    /// again if no event comes first: `now`, if a path stopped early to be fair to the others.
    pub fn drive(&mut self, now: Instant) -> Option<Instant> {
        let Self { context, tickets, completions, .. } = self;
        let paths = self.paths.iter_mut();
        let mut due = paths.filter_map(|path| path.drive(context, tickets, now, completions)).min();
        for index in 0..self.paths.len() {
            for (operation, transfer) in std::mem::take(&mut self.paths[index].stranded) {
                self.dispatch(now, operation, transfer);
                due = Some(now);
            }
        }
        due
    }

    /// The next operation that has completed.
    pub fn poll_completion(&mut self) -> Option<(C, Result<ShardOutput, ShardError>)> {
        self.completions.pop_front()
    }
}
