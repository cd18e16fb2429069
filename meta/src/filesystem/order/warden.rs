//! What a leader does about orders: it makes requests wait for them, moves them on, and cancels
//! those that wait for a host that is lost. It keeps only times, which a new leader starts afresh.

use std::collections::BTreeMap;
use std::time::Duration;

use sluicefs_proto::limits::MAX_ORDER_TURNS;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::query::Kind as Question;
use sluicefs_proto::message::{
    Code, Failure, FilesystemHeader, Hold, Listing, Member, Order, Query, TendOrder, Turn,
};
use sluicefs_raft::Result;

use super::super::keys;
use super::super::reach::Reach;
use super::holds::Rivals;
use super::{STEP_TURNS, has_landable, head, is_ready, promises, read, state, turns};
use crate::service::View;
use crate::table::Table;

/// Whoever waits asks again within this time.
const WANTED_FOR: Duration = Duration::from_secs(2);
/// After so long a wait for a file or a directory, those who keep writing back there wait too.
const STARVED_AFTER: Duration = Duration::from_secs(300);
/// The most steps that an order is given in one round of chores.
const MAX_STEPS: u64 = 64;

#[derive(Default)]
pub struct Warden {
    /// When each drainer was last heard from, and how much it had drained.
    heard: BTreeMap<u64, (Duration, u64)>,
    /// When a request last waited for each order.
    awaited: BTreeMap<u64, Duration>,
    /// Since when requests have waited for each inode, and when one last did.
    wanted: BTreeMap<u64, (Duration, Duration)>,
}

fn member_of(view: &View, session: u64) -> Result<Option<Member>> {
    Ok(view.rows.read(&keys::sessions().number(session))?.and_then(|session| session.member))
}

/// Nodes have no session, and see the rows as they are.
fn rivals<'a>(
    view: &View<'a>,
    header: &FilesystemHeader,
    session: u64,
) -> Result<Option<Rivals<'a>>> {
    if header.turns == 0 || session == 0 {
        return Ok(None);
    }
    Ok(Rivals::of(view.rows, header, member_of(view, session)?))
}

impl Warden {
    pub fn hear(&mut self, view: &View, drainer: u64, drained_bytes: u64) {
        self.heard.insert(drainer, (view.tenure, drained_bytes));
    }

    /// Returns the order that it waits for.
    fn wait_for(&mut self, view: &View, hold: Hold) -> u64 {
        let wanted = self.wanted.entry(hold.inode).or_insert((view.tenure, view.tenure));
        wanted.1 = view.tenure;
        hold.member.unwrap_or_default().order
    }

    /// The order that the operation must wait for, if any.
    pub fn check_change(
        &mut self,
        view: &View,
        header: &FilesystemHeader,
        session: u64,
        (kind, reach): (&Kind, &Reach),
    ) -> Result<Option<u64>> {
        let Some(rivals) = rivals(view, header, session)? else { return Ok(None) };
        if let Some(hold) = rivals.of_change(kind, reach)? {
            return Ok(Some(self.wait_for(view, hold)));
        }
        let Some(Member { order, .. }) = member_of(view, session)? else { return Ok(None) };
        let is_starved = |id| self.wanted.get(&id).is_some_and(|it| it.0 + STARVED_AFTER < it.1);
        let mut touched =
            reach.touches.iter().flat_map(|it| it.directory.into_iter().chain([it.inode]));
        let is_crowded =
            touched.any(is_starved) || read(view.rows, order)?.turns >= MAX_ORDER_TURNS;
        Ok((is_crowded && turns::needs_turn(view.rows, kind)?).then_some(order))
    }

    /// The same for a query.
    pub fn check_query(
        &mut self,
        view: &View,
        header: &FilesystemHeader,
        query: &Query,
    ) -> Result<Option<u64>> {
        let (Some(rivals), Some(question)) = (rivals(view, header, query.session)?, &query.kind)
        else {
            return Ok(None);
        };
        if let Question::GetOrder(get) = question {
            let order = member_of(view, query.session)?.unwrap_or_default().order;
            return Ok((state(view.rows, header, order)?.settled < get.through).then_some(order));
        }
        Ok(rivals.of_question(question)?.map(|hold| self.wait_for(view, hold)))
    }

    /// The same for the answer to one.
    pub fn check_listing(
        &mut self,
        view: &View,
        header: &FilesystemHeader,
        session: u64,
        listing: &Listing,
    ) -> Result<Option<u64>> {
        let Some(rivals) = rivals(view, header, session)? else { return Ok(None) };
        Ok(rivals.of_listing(listing)?.map(|hold| self.wait_for(view, hold)))
    }

    /// Notes that a request waits for the order, if it `insists`. Returns what to tell it if it can be held no longer.
    pub fn await_order(&mut self, view: &View, id: u64, insists: bool) -> Result<Option<Failure>> {
        self.awaited.extend(insists.then_some((id, view.tenure)));
        if !view.overdue {
            return Ok(None);
        }
        let turn = head(view.rows, &read(view.rows, id)?)?.unwrap_or_default();
        let host = view.rows.read(&keys::drainer(turn.drainer))?.unwrap_or_default().host;
        let drained_bytes = self.heard.get(&turn.drainer).map_or(0, |heard| heard.1);
        let failure = Failure::new(Code::Draining, format!("it waits for {host:?} to drain"));
        Ok(Some(Failure { progress: turn.number.wrapping_add(drained_bytes), ..failure }))
    }

    pub fn chores(&mut self, view: &View, header: &FilesystemHeader) -> Result<Vec<TendOrder>> {
        self.awaited.retain(|_, then| *then + WANTED_FOR > view.tenure);
        self.wanted.retain(|_, (_, last)| *last + WANTED_FOR > view.tenure);
        for id in Vec::from_iter(self.heard.keys().copied()) {
            if view.rows.read(&keys::drainer(id))?.is_none() {
                self.heard.remove(&id);
            }
        }
        let (mut steps, now_ns) = (Vec::new(), i64::try_from(view.now.as_nanos()).unwrap_or(0));
        let limit = if header.turns == 0 { 0 } else { usize::MAX };
        for order in view.rows.list(&keys::orders().all(), limit)? {
            let cancel = match head(view.rows, &order)? {
                _ if order.cancelling || has_landable(view.rows, &order)? => 0,
                Some(turn) if is_ready(view.rows, &turn, now_ns)? => 0,
                Some(turn) if self.is_hopeless(view, &order, &turn)? => turn.number,
                _ => continue,
            };
            let count = order.turns.div_ceil(STEP_TURNS as u64).min(MAX_STEPS);
            steps.extend((0..count).map(|_| TendOrder { order: order.id, cancel }));
        }
        Ok(steps)
    }

    /// A silent host that is in nobody's way may be rebooting, and then loses nothing.
    fn is_hopeless(&self, view: &View, order: &Order, turn: &Turn) -> Result<bool> {
        let Some(promise) = promises::find(view.rows, turn.drainer, turn.stripe)? else {
            return Ok(false);
        };
        let grace_s = view.rows.read_linked(&keys::drainer(turn.drainer))?.grace_s;
        let heard = self.heard.get(&turn.drainer).map_or(Duration::ZERO, |heard| heard.0);
        let is_silent = view.tenure > heard + Duration::from_secs(grace_s.into());
        let newest = view.rows.read_linked(&keys::turns(order.id).number(order.last))?;
        let is_in_the_way = self.awaited.contains_key(&order.id) || newest.drainer != turn.drainer;
        Ok(promise.forfeited || is_silent && is_in_the_way)
    }
}
