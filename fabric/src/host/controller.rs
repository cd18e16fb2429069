//! A host's view of one controller of any subsystem: bringing it up, finding its namespaces and
//! keeping it alive. It has an admin queue and one I/O queue.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use mio::Token;
use mio::event::Event;
use sluicefs_proto::nvme::rdma::Request;
use sluicefs_proto::nvme::{
    ADMIN_QUEUE_ENTRIES, AdminCommand, Capabilities, Configuration, Connect, ConnectParameter,
    ControllerStatus, DYNAMIC_CONTROLLER_ID, DescriptorList, FabricsCommand, IDENTIFY_BYTES,
    Identify, IdentifyController, NamespaceList, Nqn, Port, Property, QueueCounts, Sqe, Status,
    feature,
};
use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::context::Context;
use super::failure::Failure;
use super::watched::{TOKENS_PER_QUEUE, Watched};
use crate::tcp::TcpHostQueue;
use crate::{Buffer, Finished, PciPlace, Transfer};

/// How soon to ask again a controller that is not yet ready.
const READY_POLL: Duration = Duration::from_millis(10);

/// What an admin command is for. Bringing a controller up takes the first eight, in this order.
#[derive(Clone, Copy, Debug)]
enum Step {
    Connect,
    Capabilities,
    Enable,
    AwaitReady,
    Identify,
    SetQueues,
    ListNamespaces,
    Describe {
        nsid: u32,
    },
    KeepAlive,
    /// The caller's own.
    Caller,
}

impl Step {
    fn name(self) -> &'static str {
        match self {
            Self::Connect => "Connect",
            Self::Capabilities | Self::AwaitReady => "Property Get",
            Self::Enable => "Property Set",
            Self::Identify | Self::ListNamespaces | Self::Describe { .. } => "Identify",
            Self::SetQueues => "Set Features",
            Self::KeepAlive => "Keep Alive",
            Self::Caller => "an admin command",
        }
    }
}

/// What a controller has for its caller.
pub(super) enum Answer<C> {
    /// To [`Controller::submit_admin`].
    Admin(Status, Transfer),
    /// To [`Controller::submit`].
    Io(Finished<C>),
    /// A look at the namespaces has finished. A host with no ticket is denied it.
    Scanned { is_denied: bool },
}

pub(super) struct Controller<C> {
    target: Port,
    subsystem: Nqn,
    /// The admin queue's. The I/O queue's come next.
    token: Token,
    admin: Watched<Step>,
    /// Each step here queues at most one more, and the caller bounds its own.
    admin_backlog: VecDeque<(Sqe, Transfer, Step)>,
    /// Its Connect is the one command with no context.
    io: Option<Watched<Option<C>>>,
    io_connect: Option<Connect>,
    is_live: bool,
    connect_deadline: Option<Instant>,
    ready_poll_at: Option<Instant>,
    keep_alive_at: Option<Instant>,
    id: u16,
    capabilities: Capabilities,
    depth: u16,
    in_capsule_bytes: usize,
    max_transfer_bytes: u64,
    namespaces: HashMap<[u8; 16], u32>,
    scan: Option<Scan>,
}

#[derive(Default)]
struct Scan {
    undescribed: Vec<u32>,
    found: HashMap<[u8; 16], u32>,
    is_denied: bool,
}

impl<C> Controller<C> {
    /// Starts to bring a controller up. It uses the tokens of two queues, from `token` up.
    pub(super) fn connect(
        context: &Context,
        now: Instant,
        target: Port,
        subsystem: Nqn,
        token: Token,
    ) -> Result<Self, Failure> {
        let options = &context.options;
        let connect = FabricsCommand::Connect(Connect {
            queue_id: 0,
            sq_size: ADMIN_QUEUE_ENTRIES - 1,
            disable_flow_control: false,
            keep_alive_ms: options.keep_alive_timeout.as_millis().try_into().unwrap_or(u32::MAX),
        });
        let data = context.connect_data(subsystem, DYNAMIC_CONTROLLER_ID);
        Ok(Self {
            target,
            subsystem,
            token,
            admin: Watched::connect(
                context,
                target,
                token,
                Request::new(0, ADMIN_QUEUE_ENTRIES - 1, 0),
            )?,
            admin_backlog: VecDeque::from([(connect.encode(), data, Step::Connect)]),
            io: None,
            io_connect: None,
            is_live: false,
            connect_deadline: now.checked_add(options.connect_timeout),
            ready_poll_at: None,
            keep_alive_at: None,
            id: 0,
            capabilities: Capabilities(0),
            depth: options.queue_depth.clamp(1, TcpHostQueue::<C>::MAX_DEPTH),
            in_capsule_bytes: 0,
            max_transfer_bytes: 0,
            namespaces: HashMap::new(),
            scan: None,
        })
    }

    pub(super) fn handle_event(&mut self, event: &Event) {
        if event.token().0 < self.token.0 + TOKENS_PER_QUEUE {
            self.admin.queue.handle_event(event);
        } else if let Some(io) = &mut self.io {
            io.queue.handle_event(event);
        }
    }

    /// Whether a look past the events found news on the I/O queue.
    pub(super) fn peek(&mut self) -> bool {
        self.io.as_mut().is_some_and(|io| io.queue.peek())
    }

    pub(super) fn assume_ready(&mut self) {
        self.admin.queue.assume_ready();
        if let Some(io) = &mut self.io {
            io.queue.assume_ready();
        }
    }

    /// Whether the namespaces are known and the I/O queue is connected.
    pub(super) fn is_live(&self) -> bool {
        self.is_live
    }

    pub(super) fn has_room(&self) -> bool {
        self.is_live && self.io.as_ref().is_some_and(|io| io.queue.has_room())
    }

    /// A count that grows whenever the target shows life on the I/O queue.
    pub(super) fn io_progress(&self) -> u64 {
        self.io.as_ref().map_or(0, |io| io.queue.progress())
    }

    /// Where its NIC is, on RDMA.
    pub(super) fn place(&self) -> Option<&'static PciPlace> {
        self.admin.queue.place()
    }

    pub(super) fn can_reach(&self, buffer: &Buffer) -> bool {
        self.io.as_ref().is_some_and(|io| io.queue.can_reach(buffer))
    }

    /// Whether `is_sought` holds for an outstanding I/O command.
    pub(super) fn any(&self, is_sought: impl Fn(&C, &Transfer) -> bool) -> bool {
        let is_sought = |context: &Option<C>, transfer: &Transfer| {
            context.as_ref().is_some_and(|context| is_sought(context, transfer))
        };
        self.io.as_ref().is_some_and(|io| io.queue.any(is_sought))
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let io = self.io.iter().flat_map(|io| io.queue.descriptors());
        io.chain(self.admin.queue.descriptors())
    }

    pub(super) fn max_transfer_bytes(&self) -> u64 {
        self.max_transfer_bytes
    }

    /// The namespace that had this UUID at the latest look.
    pub(super) fn nsid(&self, uuid: &[u8; 16]) -> Option<u32> {
        self.namespaces.get(uuid).copied()
    }

    pub(super) fn forget_namespace(&mut self, uuid: &[u8; 16]) {
        self.namespaces.remove(uuid);
    }

    pub(super) fn is_scanning(&self) -> bool {
        self.scan.is_some()
    }

    /// Looks at the namespaces afresh.
    pub(super) fn scan(&mut self, context: &Context) {
        assert!(!self.is_scanning());
        self.scan = Some(Scan::default());
        self.identify(context, Identify::ActiveNamespaces { after: 0 }, Step::ListNamespaces);
    }

    pub(super) fn submit_admin(&mut self, sqe: Sqe, transfer: Transfer) {
        assert!(self.is_live);
        self.admin_backlog.push_back((sqe, transfer, Step::Caller));
    }

    pub(super) fn submit(&mut self, sqe: Sqe, transfer: Transfer, context: C) {
        let io = self.io.as_mut().expect("a controller with room has an I/O queue");
        io.queue.submit(sqe, transfer, Some(context));
    }

    /// The next answer on the I/O queue. `None` ends its turn.
    pub(super) fn poll_io(&mut self) -> Result<Option<Answer<C>>, Failure> {
        let Some(io) = &mut self.io else { return Ok(None) };
        while let Some(Finished { context, transfer, completion, read_bytes }) = io.queue.poll()? {
            if let Some(context) = context {
                return Ok(Some(Answer::Io(Finished {
                    context,
                    transfer,
                    completion,
                    read_bytes,
                })));
            }
            require_success(completion.status, Step::Connect)?;
            io.queue.set_in_capsule_bytes(self.in_capsule_bytes);
            (self.is_live, self.connect_deadline) = (true, None);
        }
        Ok(None)
    }

    /// The next answer on the admin queue. `None` ends its turn.
    pub(super) fn poll_admin(
        &mut self,
        context: &Context,
        now: Instant,
    ) -> Result<Option<Answer<C>>, Failure> {
        while let Some(finished) = self.admin.queue.poll()? {
            if let Step::Caller = finished.context {
                return Ok(Some(Answer::Admin(finished.completion.status, finished.transfer)));
            } else if let Some(answer) = self.advance(context, now, &finished)? {
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }

    /// Runs the timers and sends what is queued. Returns when the controller next needs a turn.
    pub(super) fn flush(
        &mut self,
        context: &Context,
        now: Instant,
    ) -> Result<Option<Instant>, Failure> {
        if self.connect_deadline.is_some_and(|deadline| deadline <= now) {
            return Err(Failure::ConnectTimeout);
        }
        if self.ready_poll_at.take_if(|at| *at <= now).is_some() {
            self.fabrics(FabricsCommand::PropertyGet(Property::Status), Step::AwaitReady);
        }
        if self.keep_alive_at.take_if(|at| *at <= now).is_some() {
            self.admin(AdminCommand::KeepAlive, Step::KeepAlive);
        }
        while self.admin.queue.has_room()
            && let Some((sqe, transfer, step)) = self.admin_backlog.pop_front()
        {
            self.admin.queue.submit(sqe, transfer, step);
        }
        let stall_timeout = context.options.stall_timeout;
        let admin_stall = self.admin.flush(now, stall_timeout)?;
        let mut has_work = self.admin.queue.has_work();
        let mut io_stall = None;
        if let Some(io) = &mut self.io {
            if let Some(connect) = self.io_connect.take_if(|_| io.queue.has_room()) {
                let data = context.connect_data(self.subsystem, self.id);
                io.queue.submit(FabricsCommand::Connect(connect).encode(), data, None);
            }
            io_stall = io.flush(now, stall_timeout)?;
            has_work |= io.queue.has_work();
        }
        let timers = [self.connect_deadline, self.ready_poll_at, self.keep_alive_at];
        let queues = [admin_stall, io_stall, has_work.then_some(now)];
        Ok(timers.into_iter().chain(queues).flatten().min())
    }

    /// Closes both queues, and gives back the outstanding I/O commands in the order they came.
    pub(super) fn abandon(self, context: &Context) -> impl Iterator<Item = (C, Transfer)> + use<C> {
        self.admin.abandon(context);
        let commands = self.io.map(|io| io.abandon(context)).into_iter().flatten();
        commands.filter_map(|(context, transfer)| Some((context?, transfer)))
    }

    fn advance(
        &mut self,
        context: &Context,
        now: Instant,
        finished: &Finished<Step>,
    ) -> Result<Option<Answer<C>>, Failure> {
        let (step, status) = (finished.context, finished.completion.status);
        let dword = (finished.completion.result & 0xffff_ffff) as u32;
        match step {
            // It went away after it was listed.
            Step::Describe { .. } if status == Status::INVALID_NAMESPACE => {
                return self.describe_next(context);
            }
            Step::ListNamespaces | Step::Describe { .. } if status == Status::ACCESS_DENIED => {
                self.scan = Some(Scan { is_denied: true, ..Scan::default() });
                return self.describe_next(context);
            }
            Step::Connect if finished.completion == ConnectParameter::SubsystemNqn.refusal() => {
                return Err(Failure::NoSubsystem);
            }
            _ => require_success(status, step)?,
        }
        match step {
            Step::Connect => {
                self.id = (dword & 0xffff) as u16;
                self.fabrics(
                    FabricsCommand::PropertyGet(Property::Capabilities),
                    Step::Capabilities,
                );
            }
            Step::Capabilities => {
                self.capabilities = Capabilities(finished.completion.result);
                let enabled = Configuration::ENABLED.0.into();
                self.fabrics(
                    FabricsCommand::PropertySet(Property::Configuration, enabled),
                    Step::Enable,
                );
            }
            Step::Enable => self.ready_poll_at = Some(now),
            Step::AwaitReady if ControllerStatus(dword).is_fatal() => {
                return Err(Failure::Faulty("reports a fatal controller error"));
            }
            Step::AwaitReady if !ControllerStatus(dword).is_ready() => {
                self.ready_poll_at = Some(now + READY_POLL);
            }
            Step::AwaitReady => {
                self.schedule_keep_alive(context, now);
                self.identify(context, Identify::Controller, Step::Identify);
            }
            Step::Identify => {
                self.take_limits(structure(finished)?)?;
                let value = QueueCounts { submission: 0, completion: 0 }.into();
                let feature = feature::NUMBER_OF_QUEUES;
                self.admin(
                    AdminCommand::SetFeatures { feature, value, save: false },
                    Step::SetQueues,
                );
            }
            Step::SetQueues => self.scan(context),
            Step::ListNamespaces => {
                let undescribed = structure::<NamespaceList>(finished)?.ids().collect();
                self.scan = Some(Scan { undescribed, ..Scan::default() });
                return self.describe_next(context);
            }
            Step::Describe { nsid } => {
                let uuid = structure::<DescriptorList>(finished)?.uuid();
                let scan = self.scan.as_mut().expect("namespaces are described during a scan");
                scan.found.extend(uuid.map(|uuid| (uuid, nsid)));
                return self.describe_next(context);
            }
            Step::KeepAlive => self.schedule_keep_alive(context, now),
            Step::Caller => unreachable!("the caller's commands are no steps"),
        }
        Ok(None)
    }

    fn take_limits(&mut self, identity: &IdentifyController) -> Result<(), Failure> {
        self.depth = self.depth.min(self.capabilities.max_sq_size());
        if self.depth == 0 {
            return Err(Failure::Faulty("allows no command on an I/O queue"));
        }
        if identity.maxcmd.get() != 0 {
            self.depth = self.depth.min(identity.maxcmd.get());
        }
        // TCP has no use for an offset, and R2T works with a controller that wants one.
        self.in_capsule_bytes =
            if identity.icdoff.get() == 0 { identity.in_capsule_bytes() } else { 0 };
        self.max_transfer_bytes = identity.max_transfer_bytes(self.capabilities.min_page_bytes());
        Ok(())
    }

    /// Asks about the scan's next namespace, or ends the scan. The first to end opens the I/O queue.
    fn describe_next(&mut self, context: &Context) -> Result<Option<Answer<C>>, Failure> {
        let scan = self.scan.as_mut().expect("namespaces are described during a scan");
        if let Some(nsid) = scan.undescribed.pop() {
            self.identify(context, Identify::Descriptors { nsid }, Step::Describe { nsid });
            return Ok(None);
        }
        let is_denied = scan.is_denied;
        if !is_denied {
            self.namespaces = mem::take(&mut scan.found);
        }
        self.scan = None;
        if self.io.is_none() {
            let token = Token(self.token.0 + TOKENS_PER_QUEUE);
            self.io = Some(Watched::connect(
                context,
                self.target,
                token,
                Request::new(1, self.depth, self.id),
            )?);
            self.io_connect = Some(Connect {
                queue_id: 1,
                sq_size: self.depth,
                // Its depth alone keeps it from overflowing, and a read is then one PDU, not two.
                disable_flow_control: true,
                keep_alive_ms: 0,
            });
        }
        Ok(Some(Answer::Scanned { is_denied }))
    }

    fn schedule_keep_alive(&mut self, context: &Context, now: Instant) {
        let timeout = context.options.keep_alive_timeout;
        self.keep_alive_at = now.checked_add(timeout / 3).filter(|_| !timeout.is_zero());
    }

    fn fabrics(&mut self, command: FabricsCommand, step: Step) {
        self.admin_backlog.push_back((command.encode(), Transfer::None, step));
    }

    fn admin(&mut self, command: AdminCommand, step: Step) {
        self.admin_backlog.push_back((command.encode(), Transfer::None, step));
    }

    fn identify(&mut self, context: &Context, what: Identify, step: Step) {
        let transfer = Transfer::Read(context.pool.take(IDENTIFY_BYTES));
        self.admin_backlog.push_back((AdminCommand::Identify(what).encode(), transfer, step));
    }
}

fn require_success(status: Status, step: Step) -> Result<(), Failure> {
    status.is_success().then_some(()).ok_or(Failure::Refused { command: step.name(), status })
}

/// What Identify returned.
fn structure<T>(finished: &Finished<Step>) -> Result<&T, Failure>
where
    T: FromBytes + KnownLayout + Immutable,
{
    let Transfer::Read(buffer) = &finished.transfer else { unreachable!("Identify reads") };
    T::ref_from_bytes(&buffer[..finished.read_bytes])
        .map_err(|_| Failure::Faulty("sent only part of an Identify structure"))
}
