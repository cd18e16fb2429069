//! A small controller that keeps shards in memory.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use mio::net::TcpListener;
use mio::{Interest, Registry, Token};
use sluicefs_fabric::target::{Data, Event, RequestId, TargetOptions, TargetQueue};
use sluicefs_fabric::tcp::TcpTargetQueue;
use sluicefs_fabric::{Buffer, BufferPool, digest};
use sluicefs_proto::checksum::trailer_matches;
use sluicefs_proto::id::{DeviceId, Generation};
use sluicefs_proto::nvme::*;
use sluicefs_proto::shard::{MAX_LIST_ENTRIES, ShardEntry, ShardError, ShardId};
use sluicefs_proto::ticket::{Action, SignedTicket, Ticket, TicketKey};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub const DEVICE: DeviceId = DeviceId(0xd1);

pub fn key() -> TicketKey {
    TicketKey::derive(b"loopback")
}

pub struct Target {
    pub address: SocketAddr,
    pub options: TargetOptions,
    pub devices: BTreeMap<u32, DeviceId>,
    pub shards: BTreeMap<(u32, ShardId), (Generation, Vec<u8>)>,
    /// Each controller's tickets, by controller id.
    pub tickets: Vec<Vec<Ticket>>,
    pub keep_alive_count: usize,
    /// Whether shard commands go unanswered.
    pub stalled: bool,
    /// If set, gathers the shard of each get.
    pub log: Option<Vec<ShardId>>,
    pub connections: Vec<Option<Connection>>,
    listener: TcpListener,
    pool: BufferPool,
}

pub struct Connection {
    pub queue: TcpTargetQueue,
    controller: usize,
    is_admin: bool,
    receiving: Vec<Sqe>,
}

impl Target {
    pub fn new() -> Self {
        let listener = TcpListener::bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self {
            address: listener.local_addr().unwrap(),
            options: TargetOptions::default(),
            devices: [(1, DeviceId(7)), (5, DEVICE)].into(),
            shards: BTreeMap::new(),
            tickets: vec![Vec::new()],
            keep_alive_count: 0,
            stalled: false,
            log: None,
            connections: Vec::new(),
            listener,
            pool: BufferPool::new(64 << 20),
        }
    }

    pub fn drop_connections(&mut self) {
        self.connections.fill_with(|| None);
    }

    /// A connection's token is its index.
    pub fn turn(&mut self, registry: &Registry) {
        while let Ok((stream, _)) = self.listener.accept() {
            let mut queue = TcpTargetQueue::new(stream, self.pool.clone(), self.options).unwrap();
            let token = Token(self.connections.len());
            registry.register(&mut queue, token, Interest::READABLE | Interest::WRITABLE).unwrap();
            let receiving = vec![Sqe::new_zeroed(); self.options.queue_entries.into()];
            self.connections.push(Some(Connection {
                queue,
                controller: 0,
                is_admin: true,
                receiving,
            }));
        }
        for index in 0..self.connections.len() {
            let connection = self.connections[index].take();
            self.connections[index] = connection.and_then(|connection| self.serve(connection));
        }
    }

    fn serve(&mut self, mut connection: Connection) -> Option<Connection> {
        if !connection.queue.has_work() {
            return Some(connection);
        }
        while let Some(event) = connection.queue.poll() {
            let (request, outcome) = match event {
                Event::Closed(_) => return None,
                Event::Command { request, sqe, data } => {
                    (request, self.execute(&mut connection, request, &sqe, data))
                }
                Event::Received { request, buffer, result } => {
                    let sqe = connection.receiving[request.index()];
                    let stored = result.and_then(|crc| self.store(&sqe, &buffer, crc));
                    (request, stored.map(|()| Some(Completion::SUCCESS)))
                }
            };
            if let Some(completion) = outcome.unwrap_or_else(|status| Some(status.into())) {
                connection.queue.complete(request, completion);
            }
        }
        connection.queue.flush();
        Some(connection)
    }

    /// The completion, unless the request has been dealt with otherwise.
    fn execute(
        &mut self,
        connection: &mut Connection,
        request: RequestId,
        sqe: &Sqe,
        data: Data,
    ) -> Result<Option<Completion>, Status> {
        if sqe.fabrics_type().is_some() {
            return self.fabrics(connection, sqe, data).map(|n| Some(Completion::success(n)));
        } else if !connection.is_admin {
            return self.shard(connection, request, sqe, data);
        }
        match (AdminCommand::decode(sqe)?, data) {
            (AdminCommand::Identify(what), Data::ToSend(IDENTIFY_BYTES)) => {
                let buffer = self.identify(what)?;
                connection.queue.send(request, buffer, 0..IDENTIFY_BYTES, Completion::SUCCESS);
                return Ok(None);
            }
            (AdminCommand::PresentTicket, Data::InCapsule(bytes)) => {
                let signed = SignedTicket(bytes[..].try_into().or(Err(Status::INVALID_FIELD))?);
                let ticket = key().verify(&signed).ok_or(Status::ACCESS_DENIED)?;
                self.tickets[connection.controller].push(ticket);
            }
            (AdminCommand::KeepAlive, _) => self.keep_alive_count += 1,
            (AdminCommand::SetFeatures { .. }, _) => {}
            _ => return Err(Status::INVALID_FIELD),
        }
        Ok(Some(Completion::SUCCESS))
    }

    fn fabrics(
        &mut self,
        connection: &mut Connection,
        sqe: &Sqe,
        data: Data,
    ) -> Result<u64, Status> {
        Ok(match (FabricsCommand::decode(sqe)?, data) {
            (FabricsCommand::Connect(connect), Data::InCapsule(bytes)) => {
                let data = ConnectData::ref_from_bytes(&bytes).or(Err(Status::INVALID_FIELD))?;
                if connect.queue_id == 0 {
                    self.tickets.push(Vec::new());
                }
                let joined = usize::from(data.controller_id.get());
                let id = if connect.queue_id == 0 { self.tickets.len() - 1 } else { joined };
                if id >= self.tickets.len()
                    || data.subsystem_nqn.as_str() != Some(SHARD_SUBSYSTEM_NQN)
                {
                    return Err(Status::CONNECT_INVALID_PARAMETERS);
                }
                (connection.controller, connection.is_admin) = (id, connect.queue_id == 0);
                connection.queue.bind(&connect);
                id as u64
            }
            (FabricsCommand::PropertyGet(Property::Capabilities), _) => {
                Capabilities::new(self.options.queue_entries - 1, 1).0
            }
            (FabricsCommand::PropertyGet(Property::Status), _) => ControllerStatus::READY.into(),
            (FabricsCommand::PropertySet(..), _) => 0,
            _ => return Err(Status::INVALID_FIELD),
        })
    }

    fn identify(&self, what: Identify) -> Result<Buffer, Status> {
        let mut buffer = self.pool.take(IDENTIFY_BYTES);
        match what {
            Identify::Controller => {
                let mut identity = IdentifyController::new_zeroed();
                identity.set_in_capsule_bytes(self.options.in_capsule_bytes);
                buffer.copy_from_slice(identity.as_bytes());
            }
            Identify::ActiveNamespaces { .. } => {
                buffer.copy_from_slice(NamespaceList::new(self.devices.keys().copied()).as_bytes());
            }
            Identify::Descriptors { nsid } => {
                let device = *self.devices.get(&nsid).ok_or(Status::INVALID_NAMESPACE)?;
                buffer.copy_from_slice(DescriptorList::with_uuid(device_uuid(device)).as_bytes());
            }
            Identify::Namespace { .. } | Identify::BlockLimits => {
                return Err(Status::INVALID_FIELD);
            }
        }
        Ok(buffer)
    }

    fn shard(
        &mut self,
        connection: &mut Connection,
        request: RequestId,
        sqe: &Sqe,
        data: Data,
    ) -> Result<Option<Completion>, Status> {
        let (command, nsid) = (ShardCommand::decode(sqe)?, sqe.nsid.get());
        let action = match command {
            ShardCommand::Put { shard, .. } => Action::Put(shard),
            ShardCommand::Get { shard, .. } => Action::Get(shard),
            _ => Action::Manage,
        };
        if self.stalled {
            return Ok(None);
        } else if !self.devices.contains_key(&nsid) {
            return Err(Status::INVALID_NAMESPACE);
        } else if !self.tickets[connection.controller].iter().any(|held| held.allows(action, 0)) {
            return Err(ShardError::Denied.into());
        }
        match (command, data) {
            (ShardCommand::Put { .. }, Data::ToReceive(bytes)) => {
                connection.receiving[request.index()] = *sqe;
                connection.queue.receive(request, self.pool.take(bytes));
                return Ok(None);
            }
            (ShardCommand::Put { .. }, Data::InCapsule(buffer)) => {
                self.store(sqe, &buffer, None)?
            }
            (ShardCommand::Get { shard, offset, .. }, Data::ToSend(bytes)) => {
                self.log.iter_mut().for_each(|log| log.push(shard));
                let (_, data) = self.shards.get(&(nsid, shard)).ok_or(ShardError::NotFound)?;
                let range = offset as usize..offset as usize + bytes;
                let wanted = data.get(range.clone()).ok_or(ShardError::Invalid)?;
                let mut buffer = self.pool.take(range.end);
                buffer[range.clone()].copy_from_slice(wanted);
                connection.queue.send(request, buffer, range, Completion::SUCCESS);
                return Ok(None);
            }
            (ShardCommand::Delete { shard, generation }, _) => {
                self.shards
                    .retain(|key, (stored, _)| *key != (nsid, shard) || *stored > generation);
            }
            (ShardCommand::List { from }, Data::ToSend(bytes)) => {
                let entries = self.list(nsid, from);
                let mut buffer = self.pool.take(bytes);
                encode_entries(&entries, &mut buffer);
                let count = Completion::success(entries.len() as u64);
                connection.queue.send(request, buffer, 0..bytes, count);
                return Ok(None);
            }
            _ => return Err(Status::INVALID_FIELD),
        }
        Ok(Some(Completion::SUCCESS))
    }

    fn list(&self, nsid: u32, from: ShardId) -> Vec<ShardEntry> {
        let stored = self.shards.range((nsid, from)..(nsid + 1, ShardId::default()));
        let entries = stored.map(|(&(_, id), (generation, data))| ShardEntry {
            id,
            generation: *generation,
            data_bytes: data.len().try_into().unwrap(),
        });
        entries.take(MAX_LIST_ENTRIES).collect()
    }

    fn store(&mut self, sqe: &Sqe, wire: &[u8], crc: Option<u32>) -> Result<(), Status> {
        let ShardCommand::Put { shard, generation, data_bytes } = ShardCommand::decode(sqe)? else {
            unreachable!("only puts receive");
        };
        let (data, trailer) = wire.split_at(data_bytes as usize);
        if !trailer_matches(data, trailer) {
            return Err(ShardError::Corrupt.into());
        }
        assert!(crc.is_none_or(|crc| crc == digest::of_sealed(wire, data.len())));
        let stored = self.shards.entry((sqe.nsid.get(), shard));
        let (_, held) = stored.or_insert_with(|| (generation, data.to_vec()));
        if held == data { Ok(()) } else { Err(ShardError::Conflict.into()) }
    }
}
