//! A filesystem leader's service: it stamps changes with the time, times sessions, signs tickets
//! and holds requests that must wait for a lease, a lock or a drain.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::Message;
use sluicefs_proto::id::{FilesystemId, NodeId, SessionId, StripeId, TokenId};
use sluicefs_proto::limits::{MAX_BATCH_OPERATIONS, SESSION_TERM, STRIPE_RANGE, TICKET_TERM};
use sluicefs_proto::message::filesystem_command::Change;
use sluicefs_proto::message::query::Kind;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    Clients as ClientList, Code, Done, Filesystem, FilesystemCommand, Lock, Query, RenewSession,
    Renewal, Scope, Session, SetDetail, Watch,
};
use sluicefs_proto::ticket::{Holder, Rights, Ticket, TicketKey};
use sluicefs_raft::{Members, Result};

use super::clients::Clients;
use super::coherence::{Coherence, Wait, header};
use super::order::{self, promises};
use super::steward::{Steward, withhold_growth};
use super::{admission, keys, locks, query, scope, sessions};
use crate::access::{Sender, rooting};
use crate::audit_log;
use crate::refusal::{Checked, require};
use crate::service::{Plan, Service, View, wrong_group};
use crate::table::Table;

pub struct FilesystemService {
    record: Filesystem,
    ticket_key: TicketKey,
    /// When in this term each session was last renewed, or first seen. So a new leader gives every
    /// session a whole term, and time without a leader expires none.
    renewed: BTreeMap<u64, Duration>,
    coherence: Coherence,
    steward: Steward,
    clients: Clients,
    /// The nodes that this one has been told to write off, and that the filesystem has known.
    written_off: Vec<NodeId>,
}

impl FilesystemService {
    pub fn new(record: Filesystem, ticket_key: TicketKey, mut written_off: Vec<NodeId>) -> Self {
        let (renewed, coherence, steward, clients) = Default::default();
        written_off.retain(|node| !record.earlier_nodes.contains(&node.0));
        Self { record, ticket_key, renewed, coherence, steward, clients, written_off }
    }

    fn session(&mut self, view: &View, id: u64) -> Checked<Session> {
        let session = view.rows.read(&keys::sessions().number(id))?.ok_or(Code::SessionExpired)?;
        self.coherence.admit(&session);
        Ok(session)
    }

    /// The state machine does the same for a batch, since the session may be newer than these rows.
    fn check_holder(&self, view: &View, sender: &Sender, ask: &Ask) -> Checked<()> {
        let Some(asker) = sender.token().filter(|token| token.id != 0) else { return Ok(()) };
        let session = match ask {
            Ask::Batch(batch) => batch.session,
            Ask::Query(query) if query.session != 0 => query.session,
            Ask::RenewSession(renew) => renew.session,
            Ask::Watch(watch) => watch.session,
            _ => return Ok(()),
        };
        let token = match self.clients.token_of(session) {
            Some(token) => Some(token),
            None => view.rows.read(&keys::sessions().number(session))?.map(|it| it.token),
        };
        let scope = Some(Scope { token: asker.id, ..Scope::default() });
        token.map_or(Ok(()), |token| sessions::check_holder(token, scope))
    }

    /// It only takes leases away, so it needs no quorum.
    fn watch(&mut self, view: &View, watch: Watch) -> Checked<Plan> {
        if !self.coherence.leases.knows(watch.session) {
            self.session(view, watch.session)?;
        }
        let (recalls, is_news) = self.coherence.leases.watch(&watch).ok_or(Code::Invalid)?;
        Ok(if is_news || view.overdue {
            Plan::Answer(Answer::Recalls(recalls))
        } else {
            Plan::Hold(Ask::Watch(watch))
        })
    }

    fn wait_of(&mut self, view: &View, query: &Query) -> Result<Option<Wait>> {
        if let Some(Kind::TestLock(test)) = &query.kind {
            let wanted = Lock { session: query.session, ..test.lock.unwrap_or_default() };
            let waits = test.wait
                && !view.overdue
                && locks::rival(view.rows, test.inode, &wanted)?.is_some();
            return Ok(waits.then_some(Wait::Holder));
        }
        self.coherence.clear_query(view, query)
    }

    fn hold(&mut self, view: &View, wait: Wait, ask: Ask) -> Checked<Plan> {
        if let Wait::Order(order) | Wait::Snapshot(order) = wait {
            let is_speculative = matches!(
                &ask,
                Ask::Query(Query { kind: Some(Kind::List(list)), .. }) if list.is_speculative
            );
            require(!is_speculative, Code::Contended)?;
            let insists = matches!(wait, Wait::Order(_));
            if let Some(failure) = self.coherence.warden.await_order(view, order, insists)? {
                return Err(failure.into());
            }
        }
        Ok(Plan::Hold(ask))
    }

    fn answer(&mut self, view: &View, sender: &Sender, mut query: Query) -> Checked<Plan> {
        if let Some(wait) = self.wait_of(view, &query)? {
            return self.hold(view, wait, Ask::Query(query));
        }
        let root = sender.token().map_or(0, |token| token.directory);
        if let Some(subject) = query.kind.as_mut().and_then(rooting::subject) {
            scope::check(view.rows, root, *subject)?;
        }
        let (session, mut answer) = (query.session, query::answer(view.rows, query.clone())?);
        match &mut answer {
            Answer::Summary(summary) => {
                (summary.leader, summary.voters) = (view.leader.0, view.voters());
                if matches!(query.kind, Some(Kind::GetSummary(ask)) if ask.sets() == SetDetail::Placed)
                {
                    summary.sets = self.steward.placement(view, summary.placement_version)?;
                }
            }
            Answer::Expiries(page) if root != 0 => {
                for expiry in std::mem::take(&mut page.expiries) {
                    page.expiries
                        .extend(scope::contains(view.rows, root, expiry.parent)?.then_some(expiry));
                }
            }
            Answer::Listing(listing) => {
                let warden = &mut self.coherence.warden;
                if let Some(order) = warden.check_listing(view, &header(view)?, session, listing)? {
                    return self.hold(view, Wait::Order(order), Ask::Query(query));
                }
            }
            _ => {}
        }
        self.coherence.grant_answer(view, session, &mut answer)?;
        Ok(Plan::Answer(answer))
    }

    fn renew(&mut self, view: &View, sender: &Sender, renew: RenewSession) -> Checked<Renewal> {
        let session = self.session(view, renew.session)?;
        let renewed = self.renewed.entry(session.id).or_insert(view.tenure);
        // Its expiry may be in the log already, so it can't be promised another term.
        require(!has_lapsed(view, *renewed), Code::Busy)?;
        *renewed = view.tenure;
        self.clients.renew(view.now, sender, &session, &renew);

        let token = sender.token().filter(|token| token.id != 0);
        let holder = token
            .map_or(Holder::Session(SessionId(session.id)), |it| Holder::Token(TokenId(it.id)));
        let rights =
            if token.is_some_and(|token| token.read_only) { Rights::Read } else { Rights::Write };
        let expires_unix_ms =
            u64::try_from((view.now + TICKET_TERM).as_millis()).unwrap_or(u64::MAX);
        let sign = |&first: &u64| {
            let ticket = Ticket {
                filesystem: FilesystemId(self.record.id),
                holder,
                rights,
                stripes: StripeId(first)..StripeId(first + STRIPE_RANGE),
                expires_unix_ms,
            };
            self.ticket_key.sign(&ticket).0.to_vec()
        };
        let header = view.rows.read_linked(&keys::header())?;
        let (mut ranges, mut order) = (session.stripe_ranges.clone(), None);
        if let Some(member) = session.member {
            self.coherence.warden.hear(view, member.drainer, renew.drained_bytes);
            order = Some(order::state(view.rows, &header, member.order)?);
            let promise = promises::find(view.rows, member.drainer, renew.draining)?;
            ranges.extend(promise.map(|_| renew.draining - renew.draining % STRIPE_RANGE));
        }
        Ok(Renewal {
            order,
            bytes_per_second: self.clients.share(
                view.now,
                &session,
                token.map_or(0, |it| it.bytes_per_second),
            ),
            index: view.applied_index,
            newest_orphan: header.newest_orphan,
            placement_version: header.placement_version,
            tickets: ranges.iter().filter(|_| renew.want_tickets).map(sign).collect(),
            recalls: self.coherence.leases.renew(session.id, view.tenure),
        })
    }
}

fn has_lapsed(view: &View, renewed: Duration) -> bool {
    view.tenure - renewed > SESSION_TERM
}

fn command(view: &View, change: Change) -> Vec<u8> {
    FilesystemCommand { unix_ns: view.unix_ns(), change: Some(change) }.encode_to_vec()
}

impl Service for FilesystemService {
    fn begin_term(&mut self, term: u64) {
        self.renewed.clear();
        self.coherence = Coherence::new(term);
        self.steward = Steward::default();
        self.clients = Clients::default();
    }

    fn receive(&mut self, view: &View, sender: &Sender, ask: &mut Ask) -> Checked<()> {
        self.check_holder(view, sender, ask)?;
        admission::admit(view, sender, ask)?;
        match ask {
            Ask::Query(Query { session, caller: Some(caller), .. }) => {
                self.clients.count_operation(*session, caller.uid)
            }
            Ask::Batch(batch) => {
                let callers = batch.operations.iter().flat_map(|operation| &operation.caller);
                callers.for_each(|caller| self.clients.count_operation(batch.session, caller.uid));
            }
            _ => {}
        }
        Ok(())
    }

    fn plan(&mut self, view: &View, _: &Sender, ask: Ask) -> Checked<Plan> {
        let change = match ask {
            Ask::OpenSession(open) => Change::OpenSession(open),
            Ask::Batch(mut batch) => {
                require(batch.operations.len() <= MAX_BATCH_OPERATIONS, Code::Invalid)?;
                if self.steward.is_full(view) {
                    withhold_growth(&mut batch);
                }
                if let Some(wait) = self.coherence.clear_batch(view, &mut batch)? {
                    return self.hold(view, wait, Ask::Batch(batch));
                }
                Change::Batch(batch)
            }
            Ask::Watch(watch) => return self.watch(view, watch),
            Ask::Upkeep(upkeep) => Change::Upkeep(upkeep),
            // Neither needs a quorum: they only set work going, which makes its own checks.
            Ask::Tend(tend) => {
                let header = view.rows.read(&keys::header())?.ok_or(Code::Busy)?;
                let duties = self.steward.tend(view, self.record.id, &header, tend)?;
                return Ok(Plan::Answer(Answer::Duties(duties)));
            }
            Ask::Damage(damage) => {
                self.steward.report(damage);
                return Ok(Plan::Answer(Answer::Done(Done {})));
            }
            Ask::Query(ref query) => {
                return match self.wait_of(view, query)? {
                    Some(wait) => self.hold(view, wait, ask),
                    None => Ok(Plan::Read(ask)),
                };
            }
            Ask::RenewSession(_) | Ask::ListAudit(_) | Ask::ListClients(_) => {
                return Ok(Plan::Read(ask));
            }
            _ => return Err(wrong_group()),
        };
        Ok(Plan::Propose(command(view, change)))
    }

    fn read(&mut self, view: &View, sender: &Sender, ask: Ask) -> Checked<Plan> {
        self.check_holder(view, sender, &ask)?;
        Ok(Plan::Answer(match ask {
            Ask::Query(query) => return self.answer(view, sender, query),
            Ask::RenewSession(renew) => Answer::Renewal(self.renew(view, sender, renew)?),
            Ask::ListAudit(list) => {
                Answer::AuditEntries(audit_log::list(view.rows, header(view)?.audit_entries, list)?)
            }
            Ask::ListClients(_) => {
                let sessions = sessions::all(view.rows)?;
                Answer::Clients(ClientList { clients: self.clients.list(view.now, &sessions) })
            }
            _ => return Err(wrong_group()),
        }))
    }

    fn may_answer(&mut self, view: &View, answer: &mut Answer, fresh: bool) -> Result<bool> {
        self.coherence.clear_answer(view, answer, fresh)
    }

    fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.coherence.leases.progressed)
    }

    fn chores(&mut self, view: &View) -> Result<Vec<Vec<u8>>> {
        let mut recoveries = Vec::new();
        for &NodeId(node) in &self.written_off {
            if view.rows.read(&keys::written_off(node))?.is_none() {
                recoveries.push(command(view, Change::Recover(node)));
            }
        }
        let Some(header) = view.rows.read(&keys::header())? else {
            return Ok(
                [vec![command(view, Change::Found(self.record.clone()))], recoveries].concat()
            );
        };
        if !recoveries.is_empty() {
            return Ok(recoveries);
        }
        if self.steward.is_full(view) {
            let leases = view.rows.list(&keys::write_leases().all(), usize::MAX)?;
            for lease in leases.into_iter().filter(|lease| lease.session != 0) {
                self.coherence.recall_write_lease(view, lease);
            }
        }
        let replan = self.steward.replan(view, &header)?.map(Change::Replan);
        let sessions = sessions::all(view.rows)?;
        let renewed = |id| (id, self.renewed.get(&id).copied().unwrap_or(view.tenure));
        self.renewed = sessions.iter().map(|session| renewed(session.id)).collect();
        self.coherence.tidy(view, &header, |session| self.renewed.contains_key(&session))?;
        self.clients.retain(|session| self.renewed.contains_key(&session));
        let raise = self.steward.new_feature_level(&header).map(Change::RaiseFeatureLevel);
        let lapsed = self.renewed.iter().filter(|(_, renewed)| has_lapsed(view, **renewed));
        let steps = self.coherence.warden.chores(view, &header)?.into_iter().map(Change::TendOrder);
        let changes = lapsed
            .map(|(&id, _)| Change::ExpireSession(id))
            .chain(replan)
            .chain(raise)
            .chain(steps);
        Ok(changes.map(|change| command(view, change)).collect())
    }

    fn wanted_members(&mut self, view: &View) -> Result<Option<Members>> {
        let header = view.rows.read(&keys::header())?;
        Ok(header.and_then(|header| self.steward.wanted_members(view, &header)))
    }
}
