//! The groups that a node runs: starting them, passing them what arrives, and ending them.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use crossbeam::channel::TrySendError;
use parking_lot::{Mutex, RwLock};
use sluicefs_proto::id::{FilesystemId, GroupId, NodeId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Code, Failure, Filesystem};
use sluicefs_proto::ticket::TicketKey;
use sluicefs_raft::{ReplicaConfig, Storage};

use super::connection::Responder;
use super::link::Links;
use super::prefetch::Pool;
use super::runner::{Input, Running};
use super::{BenchRequest, Gate, ServerError};
use crate::access::{Sender, rights};
use crate::addresses::Addresses;
use crate::group::{Group, Role};

pub struct Host {
    pub node: NodeId,
    pub addresses: Addresses,
    pub links: Links,
    pub written_off: Vec<NodeId>,
    /// The filesystems whose groups this node has had no part in.
    pub unopened: Mutex<BTreeMap<GroupId, Filesystem>>,
    /// As in [`Output::Survivors`](crate::Output::Survivors).
    pub survivors: Mutex<(Vec<GroupId>, GroupId)>,
    pub gate: Gate,
    pub storage: Storage,
    pub prefetch: Pool,
    pub ticket_key: TicketKey,
    pub groups: RwLock<BTreeMap<GroupId, Running>>,
    pub benches: mpsc::SyncSender<BenchRequest>,
    pub on_failure: Box<dyn Fn(ServerError) + Send + Sync>,
}

impl Host {
    pub fn start_group(self: &Arc<Self>, id: GroupId, role: Role) -> Result<(), ServerError> {
        let mut config =
            ReplicaConfig::new(id, self.node, getrandom::u64().map_err(std::io::Error::from)?);
        config.written_off.clone_from(&self.written_off);
        let (log, state) = (self.storage.log(id), self.storage.state(id));
        let group = Group::open(config, role, self.addresses.clone(), Arc::clone(&log), state)?;

        let running = Running::start(Arc::clone(self), id, group, log)?;
        self.groups.write().insert(id, running);
        Ok(())
    }

    pub fn start_filesystem(self: &Arc<Self>, record: Filesystem) -> Result<(), ServerError> {
        let (id, ticket_key) = (FilesystemId(record.id).into(), self.ticket_key.clone());
        self.start_group(id, Role::Filesystem { record: Box::new(record), ticket_key })
    }

    pub fn request(&self, group: GroupId, sender: Sender, ask: Ask, responder: Responder) {
        if let (Ask::Bench(_), Some(token)) = (&ask, sender.token())
            && let Err(failure) = rights::check_request(token, group, &ask)
        {
            return responder.respond(Answer::Failure(failure));
        }
        if let Ask::Bench(bench) = ask {
            let sent = self.benches.try_send((bench, Box::new(|answer| responder.respond(answer))));
            if let Err(
                mpsc::TrySendError::Full(refused) | mpsc::TrySendError::Disconnected(refused),
            ) = sent
            {
                refused.1(Code::Busy.into());
            }
            return;
        }
        let groups = self.groups.read();
        let Some(running) = groups.get(&group) else {
            let deleted = Failure::new(Code::Stale, "the filesystem has been deleted");
            return responder.respond(if self.has_deleted(group) {
                Answer::Failure(deleted)
            } else {
                Code::NotLeader.into()
            });
        };
        let sent = running.inbox.try_send(Input::Request(sender, Box::new(ask), responder));
        if let Err(Input::Request(.., responder)) = sent.map_err(TrySendError::into_inner) {
            responder.respond(Code::Busy.into());
        }
    }

    pub fn deliver(self: &Arc<Self>, group: GroupId, from: NodeId, message: Vec<u8>) {
        // Held while the group starts, so that it can't be missed by a deletion.
        let mut unopened = self.unopened.lock();
        if let Some(Err(error)) =
            unopened.remove(&group).map(|record| self.start_filesystem(record))
        {
            (self.on_failure)(error);
        }
        drop(unopened);
        if let Some(running) = self.groups.read().get(&group) {
            // Raft sends again what is lost.
            let _ = running.inbox.try_send(Input::Message(from, message));
        }
    }

    fn has_deleted(&self, group: GroupId) -> bool {
        let (living, last) = &*self.survivors.lock();
        group != GroupId::CLUSTER && group <= *last && !living.contains(&group)
    }

    pub fn discard_deleted(&self) -> Result<(), ServerError> {
        self.unopened.lock().retain(|&group, _| !self.has_deleted(group));
        let running: Vec<_> =
            self.groups.write().extract_if(.., |&id, _| self.has_deleted(id)).collect();
        for (_, running) in running {
            running.end(Input::Discard);
        }
        for group in self.storage.groups()?.into_iter().filter(|&group| self.has_deleted(group)) {
            self.storage.remove(group)?;
            tracing::info!("the metadata of filesystem {group}, which has been deleted, is freed");
        }
        Ok(())
    }

    /// The cluster group stops first, since it starts the others.
    pub fn stop(&self) {
        let next = || self.groups.write().pop_first();
        while let Some((_, running)) = next() {
            running.end(Input::Stop);
        }
    }
}
