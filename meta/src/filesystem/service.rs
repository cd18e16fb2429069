//! A filesystem leader's service: it stamps changes with the time, times sessions and signs tickets.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::Message;
use sluicefs_proto::id::{FilesystemId, SessionId, StripeId};
use sluicefs_proto::limits::{SESSION_TERM, STRIPE_RANGE, TICKET_TERM};
use sluicefs_proto::message::filesystem_command::Change;
use sluicefs_proto::message::query::Kind;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Code, Filesystem, FilesystemCommand, RenewSession, Renewal};
use sluicefs_proto::ticket::{Rights, Ticket, TicketKey};
use sluicefs_raft::Result;

use super::{keys, query};
use crate::refusal::{Checked, require};
use crate::service::{Plan, Sender, Service, View, nodes_only, wrong_group};
use crate::table::Table;

pub struct FilesystemService {
    record: Filesystem,
    ticket_key: TicketKey,
    /// When in this term each session was last renewed, or first seen. So a new leader gives every
    /// session a whole term, and time without a leader expires none.
    renewed: BTreeMap<u64, Duration>,
}

impl FilesystemService {
    pub fn new(record: Filesystem, ticket_key: TicketKey) -> Self {
        Self { record, ticket_key, renewed: BTreeMap::new() }
    }

    fn renew(&mut self, view: &View, renew: RenewSession) -> Checked<Renewal> {
        let session = view.rows.read(&keys::sessions().number(renew.session))?;
        let session = session.ok_or(Code::SessionExpired)?;
        let renewed = self.renewed.entry(session.id).or_insert(view.tenure);
        // Its expiry may be in the log already, so it can't be promised another term.
        require(!has_lapsed(view, *renewed), Code::Busy)?;
        *renewed = view.tenure;

        let expires_unix_ms =
            u64::try_from((view.now + TICKET_TERM).as_millis()).unwrap_or(u64::MAX);
        let sign = |&first: &u64| {
            let ticket = Ticket {
                filesystem: FilesystemId(self.record.id),
                session: SessionId(session.id),
                rights: Rights::Write,
                stripes: StripeId(first)..StripeId(first + STRIPE_RANGE),
                expires_unix_ms,
            };
            self.ticket_key.sign(&ticket).0.to_vec()
        };
        Ok(Renewal {
            index: view.applied_index,
            newest_orphan: view.rows.read_linked(&keys::header())?.newest_orphan,
            tickets: session
                .stripe_ranges
                .iter()
                .filter(|_| renew.want_tickets)
                .map(sign)
                .collect(),
        })
    }
}

fn has_lapsed(view: &View, renewed: Duration) -> bool {
    view.tenure - renewed > SESSION_TERM
}

fn command(view: &View, change: Change) -> Vec<u8> {
    let unix_ns = i64::try_from(view.now.as_nanos()).unwrap_or(i64::MAX);
    FilesystemCommand { unix_ns, change: Some(change) }.encode_to_vec()
}

impl Service for FilesystemService {
    fn begin_term(&mut self) {
        self.renewed.clear();
    }

    fn plan(&mut self, view: &View, sender: Sender, ask: Ask) -> Checked<Plan> {
        let change = match ask {
            Ask::OpenSession(open) => Change::OpenSession(open),
            Ask::Batch(batch) => Change::Batch(batch),
            Ask::Upkeep(upkeep) => nodes_only(sender).map(|()| Change::Upkeep(upkeep))?,
            Ask::Query(ref query) => {
                if matches!(query.kind, Some(Kind::GetGarbage(_) | Kind::Judge(_))) {
                    nodes_only(sender)?;
                }
                return Ok(Plan::Read(ask));
            }
            Ask::RenewSession(_) => return Ok(Plan::Read(ask)),
            _ => return Err(wrong_group()),
        };
        Ok(Plan::Propose(command(view, change)))
    }

    fn read(&mut self, view: &View, ask: Ask) -> Checked<Answer> {
        match ask {
            Ask::Query(query) => query::answer(view.rows, view.leader, query),
            Ask::RenewSession(renew) => self.renew(view, renew).map(Answer::Renewal),
            _ => Err(wrong_group()),
        }
    }

    fn chores(&mut self, view: &View) -> Result<Vec<Vec<u8>>> {
        if view.rows.read(&keys::header())?.is_none() {
            return Ok(vec![command(view, Change::Found(self.record.clone()))]);
        }
        let sessions = view.rows.list(&keys::sessions().all(), usize::MAX)?;
        let renewed = |id| (id, self.renewed.get(&id).copied().unwrap_or(view.tenure));
        self.renewed = sessions.iter().map(|session| renewed(session.id)).collect();
        let lapsed = self.renewed.iter().filter(|(_, renewed)| has_lapsed(view, **renewed));
        Ok(lapsed.map(|(&id, _)| command(view, Change::ExpireSession(id))).collect())
    }
}
