//! The NVMe controller. It knows no transport and reads no clock: it is given a command with the
//! time, and says what is to be done.
//!
//! Each connection is an [`Endpoint`], which Connect turns into an admin queue with a new
//! controller, or into an I/O queue of an existing one.

mod admin;
mod identify;
mod shared;
mod subsystem;

use std::sync::Arc;
use std::time::Duration;

use sluicefs_proto::nvme::{
    ADMIN_QUEUE_ENTRIES, Completion, Connect, ConnectData, ConnectParameter, DYNAMIC_CONTROLLER_ID,
    FabricsCommand, IDENTIFY_BYTES, SHARD_SUBSYSTEM_NQN, ShardCommand, Sqe, Status,
};
use sluicefs_proto::ticket::Action;
use zerocopy::FromBytes;

use self::admin::AdminQueue;
use self::shared::{HostName, IoQueue};
pub(crate) use self::subsystem::{Gauge, Subsystem};

/// The most data that any command but a put brings.
const MAX_CONTROL_BYTES: usize = size_of::<ConnectData>();

/// What to do about a command.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Complete(Completion),
    /// Give the queue these parameters, then complete.
    Connected(Connect, Completion),
    /// Send these bytes, then succeed.
    Send(Box<[u8; IDENTIFY_BYTES]>),
    /// Leave it outstanding.
    Hold,
    /// Abort what is held, then succeed.
    Reset,
    /// Carry it out on the device with this index. A ticket allows it.
    Shard(u16, ShardCommand),
}

impl From<Status> for Decision {
    fn from(status: Status) -> Self {
        Self::Complete(status.into())
    }
}

/// The controller's end of one queue pair. Dropping an admin queue ends its controller.
pub(crate) struct Endpoint {
    subsystem: Arc<Subsystem>,
    role: Role,
}

enum Role {
    /// For this long.
    Unconnected(Duration),
    Admin(AdminQueue),
    Io(IoQueue),
}

impl Endpoint {
    pub fn new(subsystem: Arc<Subsystem>) -> Self {
        Self { subsystem, role: Role::Unconnected(Duration::ZERO) }
    }

    pub fn is_admin(&self) -> bool {
        matches!(self.role, Role::Admin(_))
    }

    pub fn is_io(&self) -> bool {
        matches!(self.role, Role::Io(_))
    }

    /// Whether the `bytes` that a command offers must be fetched before it is handled. A put is
    /// handled first, so that only a ticket's holder is given a large buffer.
    pub fn needs_data_first(&self, bytes: usize) -> bool {
        !self.is_io() && bytes <= MAX_CONTROL_BYTES
    }

    /// `data` is what came with the command or was fetched for it.
    pub fn handle(&mut self, sqe: &Sqe, data: &[u8], now_unix_ms: u64) -> Decision {
        let fabrics = match sqe.fabrics_type().map(|_| FabricsCommand::decode(sqe)).transpose() {
            Ok(fabrics) => fabrics,
            Err(status) => return status.into(),
        };
        match (&mut self.role, fabrics) {
            (Role::Unconnected(_), Some(FabricsCommand::Connect(connect))) => {
                match self.connect(&connect, data) {
                    Ok(id) => Decision::Connected(connect, Completion::success(id.into())),
                    Err(refusal) => Decision::Complete(refusal),
                }
            }
            (Role::Unconnected(_), _) | (_, Some(FabricsCommand::Connect(_))) => {
                Status::COMMAND_SEQUENCE_ERROR.into()
            }
            (Role::Admin(admin), Some(FabricsCommand::PropertyGet(property))) => {
                Decision::Complete(Completion::success(admin.property(property)))
            }
            (Role::Admin(admin), Some(FabricsCommand::PropertySet(property, value))) => {
                admin.set_property(property, value)
            }
            (Role::Admin(admin), None) => admin.handle(sqe, data, now_unix_ms),
            (Role::Io(_), Some(_)) => Status::INVALID_OPCODE.into(),
            (Role::Io(io), None) => {
                shard_command(&self.subsystem, io, sqe, now_unix_ms).unwrap_or_else(Decision::from)
            }
        }
    }

    /// Lets `elapsed` pass. Returns why the connection must now be closed, if it must.
    pub fn tick(&mut self, elapsed: Duration) -> Option<&'static str> {
        match &mut self.role {
            Role::Unconnected(age) => {
                *age += elapsed;
                (*age > self.subsystem.stall_timeout).then_some("it sent no valid Connect in time")
            }
            Role::Admin(admin) => admin.times_out(elapsed).then_some("its keep-alive timed out"),
            Role::Io(io) => (!io.refresh()).then_some("its controller has ended or was reset"),
        }
    }

    /// Returns the controller's id.
    fn connect(&mut self, connect: &Connect, data: &[u8]) -> Result<u16, Completion> {
        let data = ConnectData::ref_from_bytes(data).map_err(|_| Status::SGL_LENGTH_INVALID)?;
        let is_admin = connect.queue_id == 0;
        let entries =
            if is_admin { ADMIN_QUEUE_ENTRIES } else { self.subsystem.queue.queue_entries };
        let check = |valid: bool, parameter: ConnectParameter| {
            valid.then_some(()).ok_or_else(|| parameter.refusal())
        };
        check(
            data.subsystem_nqn.as_str() == Some(SHARD_SUBSYSTEM_NQN),
            ConnectParameter::SubsystemNqn,
        )?;
        let nqn = data.host_nqn.as_str().ok_or(ConnectParameter::HostNqn.refusal())?;
        // The host id is the secret that keeps strangers off a controller's tickets.
        check(data.host_id != [0; 16], ConnectParameter::HostId)?;
        check((1..entries).contains(&connect.sq_size), ConnectParameter::SqSize)?;

        let (host, id) = (HostName { id: data.host_id, nqn: nqn.into() }, data.controller_id.get());
        if is_admin {
            check(id == DYNAMIC_CONTROLLER_ID, ConnectParameter::ControllerId)?;
            let admin = AdminQueue::new(&self.subsystem, host, connect.keep_alive_ms)?;
            let id = admin.controller_id();
            self.role = Role::Admin(admin);
            Ok(id)
        } else {
            // A stranger gets the same answer whether or not the controller exists.
            let controller = self.subsystem.controller(id).filter(|found| found.belongs_to(&host));
            let controller = controller.ok_or(ConnectParameter::ControllerId.refusal())?;
            self.role = Role::Io(IoQueue::attach(controller, connect.queue_id)?);
            Ok(id)
        }
    }
}

fn shard_command(
    subsystem: &Subsystem,
    io: &mut IoQueue,
    sqe: &Sqe,
    now_unix_ms: u64,
) -> Result<Decision, Status> {
    if !io.refresh() {
        return Err(Status::ABORTED_QUEUE_DELETED);
    }
    io.note_traffic();
    let command = ShardCommand::decode(sqe)?;
    let device = subsystem.device_index(sqe.nsid.get()).ok_or(Status::INVALID_NAMESPACE)?;
    let action = match command {
        ShardCommand::Put { shard, .. } => Action::Put(shard),
        ShardCommand::Get { shard, .. } => Action::Get(shard),
        ShardCommand::Delete { .. } | ShardCommand::List { .. } => Action::Manage,
    };
    if !io.tickets().iter().any(|ticket| ticket.allows(action, now_unix_ms)) {
        return Err(Status::ACCESS_DENIED);
    }
    Ok(Decision::Shard(device, command))
}

#[cfg(test)]
mod tests;
