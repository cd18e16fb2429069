//! A path: the shard operations bound for one port of a node, and the controller that carries them
//! while there is one.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use mio::Token;
use mio::event::Event;
use sluicefs_proto::nvme::{
    AdminCommand, LIST_BYTES, Nqn, Port, SHARD_SUBSYSTEM_NQN, ShardCommand, Status, Transport,
    device_uuid,
};
use sluicefs_proto::shard::ShardError;

use super::context::Context;
use super::controller::{Answer, Controller};
use super::failure::Failure;
use super::operation::{Operation, ShardOutput, output};
use super::tickets::Tickets;
use crate::{Finished, PciPlace, Transfer};

pub(super) type Completions<C> = VecDeque<(C, Result<ShardOutput, ShardError>)>;

/// How long a path that is down rests before it is probed.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

type Unsent<C> = (Operation<C>, Transfer);

pub(super) struct Path<C> {
    target: Port,
    token: Token,
    controller: Option<Controller<Operation<C>>>,
    presented: Presented,
    waiting: VecDeque<Unsent<C>>,
    /// Operations whose device is unknown stand aside, so that they hold up no others: first until a
    /// scan can start, and then until it ends.
    before_scan: Vec<Unsent<C>>,
    during_scan: Vec<Unsent<C>>,
    /// Whether anything has happened since the last turn.
    stirred: bool,
    deadline: Option<Instant>,
    /// A node that stays down is logged once.
    reported_down: bool,
    reported_up: bool,
    /// While it is down: when to see whether it is back.
    probe_at: Option<Instant>,
    is_probing: bool,
    /// Operations that this path has failed, for the host to give to another.
    pub(super) stranded: Vec<Unsent<C>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub(super) is_down: bool,
    pub(super) transport: Transport,
}

/// How far the controller's tickets are up to date. They go in batches, one at a time.
#[derive(Default)]
struct Presented {
    settled_serial: u64,
    batch_serial: u64,
    unanswered_count: usize,
}

impl<C> Path<C> {
    /// It uses a controller's tokens, from `token` up.
    pub(super) fn new(target: Port, token: Token) -> Self {
        Self {
            target,
            token,
            controller: None,
            presented: Presented::default(),
            waiting: VecDeque::new(),
            before_scan: Vec::new(),
            during_scan: Vec::new(),
            stirred: false,
            deadline: None,
            reported_down: false,
            reported_up: false,
            probe_at: None,
            is_probing: false,
            stranded: Vec::new(),
        }
    }

    /// The lower, the better a path it is.
    pub(super) fn rank(&self) -> Rank {
        Rank { is_down: self.probe_at.is_some(), transport: self.target.transport }
    }

    /// Where the NIC is that it leaves this host by, while it is connected over RDMA.
    pub(super) fn place(&self) -> Option<&'static PciPlace> {
        self.controller.as_ref()?.place()
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.controller.iter().flat_map(Controller::descriptors)
    }

    /// Drops the operations on lent buffers that are not wanted. If one has been sent, only the
    /// connection's end can stop its data, and the others then wait for a new one.
    pub(super) fn withdraw(&mut self, context: &Context, is_wanted: impl Fn(&C) -> bool) {
        let goes = |operation: &Operation<C>, transfer: &Transfer| {
            transfer.loan().is_some() && !is_wanted(&operation.context)
        };
        if self.controller.as_ref().is_some_and(|controller| controller.any(goes)) {
            let again = |(operation, transfer)| {
                (Operation { progress_at_submit: None, ..operation }, transfer)
            };
            self.waiting = self.disconnect(context).into_iter().map(again).collect();
        }
        let stays = |(operation, transfer): &Unsent<C>| !goes(operation, transfer);
        self.waiting.retain(stays);
        self.before_scan.retain(stays);
        self.during_scan.retain(stays);
        self.stir();
    }

    /// Connects with no operation waiting, so that none is held up if the path is still down.
    pub(super) fn probe_if_due(&mut self, now: Instant) {
        if self.controller.is_none() && self.probe_at.is_some_and(|due| due <= now) {
            self.is_probing = true;
            self.stir();
        }
    }

    pub(super) fn stir(&mut self) {
        self.stirred = true;
    }

    pub(super) fn submit(&mut self, mut operation: Operation<C>, transfer: Transfer) {
        let live = self.controller.as_ref().filter(|controller| controller.is_live());
        operation.progress_at_submit = live.map(Controller::io_progress);
        self.waiting.push_back((operation, transfer));
        self.stir();
    }

    pub(super) fn handle_event(&mut self, event: &Event) {
        if let Some(controller) = &mut self.controller {
            controller.handle_event(event);
            self.stir();
        }
    }

    /// Takes a turn if there is cause. Returns when the next is due.
    pub(super) fn drive(
        &mut self,
        context: &Context,
        tickets: &Tickets,
        now: Instant,
        completions: &mut Completions<C>,
    ) -> Option<Instant> {
        if !std::mem::take(&mut self.stirred) && self.deadline.is_none_or(|due| now < due) {
            return self.deadline;
        }
        let mut turn = self.turn(context, tickets, now, completions);
        if matches!(turn, Err(Failure::Stalled | Failure::ConnectTimeout))
            && let Some(controller) = &mut self.controller
        {
            // If this process was the one that paused, answers are waiting whose events are unread.
            controller.assume_ready();
            turn = self.turn(context, tickets, now, completions);
        }
        self.deadline = turn.unwrap_or_else(|failure| {
            self.fail(context, &failure, now);
            (!self.waiting.is_empty()).then_some(now)
        });
        self.deadline
    }

    fn turn(
        &mut self,
        context: &Context,
        tickets: &Tickets,
        now: Instant,
        completions: &mut Completions<C>,
    ) -> Result<Option<Instant>, Failure> {
        if self.controller.is_none() {
            if !std::mem::take(&mut self.is_probing) && self.waiting.is_empty() {
                return Ok(None);
            }
            let subsystem = Nqn::new(SHARD_SUBSYSTEM_NQN).expect("the name is valid");
            let controller = Controller::connect(context, now, self.target, subsystem, self.token)?;
            (self.controller, self.presented) = (Some(controller), Presented::default());
        }
        // The I/O queue goes first: what it has been told holds even if the admin queue has broken.
        while let Some(answer) = self.controller().poll_io()? {
            self.take_answer(answer, completions);
        }
        while let Some(answer) = self.controller().poll_admin(context, now)? {
            self.take_answer(answer, completions);
        }
        if self.controller().is_live() {
            (self.reported_down, self.probe_at) = (false, None);
            if !std::mem::replace(&mut self.reported_up, true) {
                tracing::info!("using {}", self.target);
            }
            self.present(context, tickets);
            self.dispatch(context, completions);
        }
        self.controller().flush(context, now)
    }

    fn controller(&mut self) -> &mut Controller<Operation<C>> {
        self.controller.as_mut().expect("a turn starts by making a controller")
    }

    fn take_answer(&mut self, answer: Answer<Operation<C>>, completions: &mut Completions<C>) {
        match answer {
            Answer::Io(Finished { context: operation, transfer, completion, read_bytes }) => {
                if completion.status == Status::INVALID_NAMESPACE && !operation.rescanned {
                    self.controller().forget_namespace(&device_uuid(operation.device));
                    self.before_scan.push((operation, transfer));
                } else {
                    let result = output(operation.command, completion, transfer, read_bytes);
                    completions.push_back((operation.context, result));
                }
            }
            Answer::Admin(status, _) => {
                if !status.is_success() {
                    tracing::warn!(node = %self.target, %status, "the node refused a ticket");
                }
                self.presented.unanswered_count -= 1;
                if self.presented.unanswered_count == 0 {
                    self.presented.settled_serial = self.presented.batch_serial;
                }
            }
            Answer::Scanned { is_denied } => {
                if is_denied {
                    let denied = |(it, _): Unsent<C>| (it.context, Err(ShardError::Denied));
                    completions.extend(self.during_scan.drain(..).map(denied));
                }
                // This scan may have found their device too, and later operations must not pass them.
                for unsent in self.before_scan.drain(..).rev() {
                    self.waiting.push_front(unsent);
                }
                for (operation, transfer) in self.during_scan.drain(..).rev() {
                    self.waiting.push_front((Operation { rescanned: true, ..operation }, transfer));
                }
            }
        }
    }

    fn present(&mut self, context: &Context, tickets: &Tickets) {
        if self.presented.unanswered_count > 0 {
            return;
        }
        self.presented.batch_serial = tickets.newest_serial();
        for ticket in tickets.after(self.presented.settled_serial) {
            let (sqe, data) = (AdminCommand::PresentTicket.encode(), context.write_of(&ticket.0));
            self.controller().submit_admin(sqe, data);
            self.presented.unanswered_count += 1;
        }
    }

    fn dispatch(&mut self, context: &Context, completions: &mut Completions<C>) {
        let controller = self.controller.as_mut().expect("a turn starts by making a controller");
        let settled_serial = self.presented.settled_serial;
        while controller.has_room()
            && let Some((operation, mut transfer)) = self
                .waiting
                .pop_front_if(|(operation, _)| operation.ticket_serial <= settled_serial)
        {
            let Some(nsid) = controller.nsid(&device_uuid(operation.device)) else {
                if operation.rescanned {
                    completions.push_back((operation.context, Err(ShardError::DeviceFailed)));
                } else {
                    self.before_scan.push((operation, transfer));
                }
                continue;
            };
            if operation.command.transfer_bytes() as u64 > controller.max_transfer_bytes() {
                completions.push_back((operation.context, Err(ShardError::Invalid)));
                continue;
            }
            if transfer.loan().is_some_and(|buffer| !controller.can_reach(buffer)) {
                self.stranded.push((operation, transfer));
                continue;
            }
            if matches!(operation.command, ShardCommand::List { .. }) {
                transfer = Transfer::Read(context.pool.take(LIST_BYTES));
            }
            controller.submit(operation.command.encode(nsid), transfer, operation);
        }
        if !self.before_scan.is_empty() && !controller.is_scanning() {
            self.during_scan.append(&mut self.before_scan);
            controller.scan(context);
        }
    }

    /// Gives up the controller, and takes out every operation in the order they came.
    fn disconnect(&mut self, context: &Context) -> Vec<Unsent<C>> {
        let sent = self.controller.take().into_iter().flat_map(|it| it.abandon(context));
        let aside = self.during_scan.drain(..).chain(self.before_scan.drain(..));
        sent.chain(aside).chain(self.waiting.drain(..)).collect()
    }

    /// Strands every operation, except those that found the connection already dead: they came to a
    /// controller that was up, and nothing was heard from it afterwards. Those wait for a new one.
    fn fail(&mut self, context: &Context, failure: &Failure, now: Instant) {
        let was_live = self.controller.as_ref().is_some_and(Controller::is_live);
        let progress = self.controller.as_ref().map_or(0, Controller::io_progress);
        let mut failed_count = 0;
        for (operation, transfer) in self.disconnect(context) {
            if failure.is_disconnection() && operation.progress_at_submit == Some(progress) {
                let operation = Operation { progress_at_submit: None, ..operation };
                self.waiting.push_back((operation, transfer));
            } else {
                failed_count += 1;
                self.stranded.push((operation, transfer));
            }
        }
        // A connection that merely closed says nothing about the next.
        if failed_count > 0 || !was_live || !failure.is_disconnection() {
            (self.probe_at, self.reported_up) = (Some(now + PROBE_INTERVAL), false);
        }
        if failed_count > 0 && !std::mem::replace(&mut self.reported_down, true) {
            tracing::warn!(node = %self.target, %failure, "the node is unreachable");
        } else {
            tracing::debug!(node = %self.target, %failure, "gave up a controller");
        }
    }
}
