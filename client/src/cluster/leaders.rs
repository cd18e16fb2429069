//! Getting a call to its group's leader, wherever that is now.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use event_listener::Event;
use futures::future::{Either, select};
use prost::Message;
use sluicefs_proto::id::{DeviceId, GroupId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Code, Query, Request, query};

use super::Cluster;
use crate::environment::LinkError;
use crate::error::{Error, Result};
use crate::lock::Mutex;

/// How long one node gets to answer before another is tried. It grows, in case the leader is slow.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE_STEP: Duration = Duration::from_millis(500);
/// How long calls go through a follower before the leader is tried again.
const RELAY_FOR: Duration = Duration::from_secs(20);
/// How long a node that has left a call unanswered is passed over, where another will do.
const SUSPECT_FOR: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Leaders {
    known: Mutex<BTreeMap<GroupId, SocketAddr>>,
    /// The followers that stand in `known` for one that is out of reach, and until when.
    relays: Mutex<BTreeMap<(GroupId, SocketAddr), Duration>>,
    /// When each node last left a call unanswered.
    silences: Mutex<BTreeMap<SocketAddr, Duration>>,
    /// Fires when `known` gains an address.
    leader_found: Event,
}

impl Cluster {
    pub(crate) async fn ask(&self, group: GroupId, ask: Ask) -> Result<Answer> {
        let (mut retry, mut patience) = (self.retry(), FIRST_PATIENCE);
        let (mut next, mut failed, mut turn) = (None, None, 0);
        // The nodes that this call has failed to reach, and a follower that named one as the leader.
        let (mut unreached, mut relay) = (BTreeSet::new(), None);
        let (mut held_up, mut drained) = (Duration::ZERO, None);
        let asks_for_news =
            matches!(ask, Ask::Query(Query { kind: Some(query::Kind::GetOrder(_)), .. }));
        loop {
            let node = self.leader(group).or(next.take());
            let node = node.unwrap_or_else(|| self.next_candidate(group, &mut turn, failed));
            let is_new_relay = relay.take() == Some(node);
            let is_relayed = is_new_relay || self.is_relay(group, node);
            let relayed = || {
                Ask::Relay(Request { ask: Some(ask.clone()), ..Request::default() }.encode_to_vec())
            };
            let asked = self.now();
            let mut is_busy = false;
            let cause = match self
                .ask_once(node, group, if is_relayed { relayed() } else { ask.clone() }, patience)
                .await
            {
                Some(Ok(Answer::Failure(failure))) if failure.code() == Code::NotLeader => {
                    next = failure.leader_address.parse().ok();
                    let is_out_of_reach =
                        |leader| unreached.contains(&leader) || self.is_suspect(leader);
                    if !is_relayed && next.is_some_and(is_out_of_reach) {
                        (next, relay) = (Some(node), Some(node));
                    }
                    "it knows no leader that answers".into()
                }
                Some(Ok(Answer::Failure(failure))) if failure.code() == Code::Busy => {
                    (next, relay) = (Some(node), is_new_relay.then_some(node));
                    is_busy = true;
                    "it is busy, or waiting for another client's lease".into()
                }
                Some(Ok(Answer::Failure(failure)))
                    if failure.code() == Code::Draining && !asks_for_news =>
                {
                    (next, relay) = (Some(node), is_new_relay.then_some(node));
                    // A drain can take any time, so only one that stands still runs this call's out.
                    if drained.replace(failure.progress) != Some(failure.progress) {
                        retry = self.retry();
                    }
                    is_busy = true;
                    failure.detail
                }
                Some(Ok(answer)) => {
                    if is_new_relay {
                        self.0.leaders.relays.lock().insert((group, node), self.now() + RELAY_FOR);
                    }
                    if self.0.leaders.known.lock().insert(group, node) != Some(node) {
                        self.0.leaders.leader_found.notify(usize::MAX);
                    }
                    return Ok(answer);
                }
                Some(Err(LinkError::Refused(failure))) => return Err(failure.into()),
                Some(Err(LinkError::Broken(cause))) => {
                    unreached.insert(node);
                    cause
                }
                None => {
                    unreached.insert(node);
                    patience += PATIENCE_STEP;
                    self.note_silence(node, asked);
                    "it is silent".into()
                }
            };
            if next != Some(node) {
                failed = Some(node);
                self.0.leaders.known.lock().retain(|led, leader| (*led, *leader) != (group, node));
            }
            if !retry.pause().await {
                let (waited, mut cause) = (self.options().timeout, format!("{node}: {cause}"));
                // The last try alone would blame the nodes for a wait that was another client's doing.
                if !is_busy && held_up >= FIRST_PATIENCE {
                    let holder = if drained.is_some() {
                        "another host to drain"
                    } else {
                        "a busy leader or another client's lease"
                    };
                    let seconds = held_up.as_secs_f64();
                    cause = format!("{cause}, after {seconds:.1} s of waiting for {holder}");
                }
                return Err(Error::NoAnswer { waited, cause });
            }
            if is_busy {
                held_up += self.now().saturating_sub(asked);
            }
        }
    }

    /// No other group waits for that node either. A call that was soon overtaken shows nothing.
    fn note_silence(&self, node: SocketAddr, asked: Duration) {
        let now = self.now();
        if now >= asked + FIRST_PATIENCE / 2 {
            self.0.leaders.silences.lock().insert(node, now);
            self.0.leaders.known.lock().retain(|_, leader| *leader != node);
        }
    }

    fn is_suspect(&self, node: SocketAddr) -> bool {
        let silence = self.0.leaders.silences.lock().get(&node).copied();
        silence.is_some_and(|then| self.now() < then + SUSPECT_FOR)
    }

    fn is_relay(&self, group: GroupId, node: SocketAddr) -> bool {
        self.0.leaders.relays.lock().get(&(group, node)).is_some_and(|&until| self.now() < until)
    }

    /// The node that last answered for the group, unless it has failed to since.
    fn leader(&self, group: GroupId) -> Option<SocketAddr> {
        self.0.leaders.known.lock().get(&group).copied()
    }

    /// `None` if the node is silent for `patience`, or until another call finds a leader elsewhere.
    async fn ask_once(
        &self,
        node: SocketAddr,
        group: GroupId,
        ask: Ask,
        patience: Duration,
    ) -> Option<std::result::Result<Answer, LinkError>> {
        let overtaken = async {
            loop {
                let found = self.0.leaders.leader_found.listen();
                if self.leader(group).is_some_and(|leader| leader != node) {
                    return;
                }
                found.await;
            }
        };
        let call = self.environment().metadata.call(node, group, ask);
        match self.environment().within(patience, select(call, pin!(overtaken))).await? {
            Either::Left((result, _)) => Some(result),
            Either::Right(_) => None,
        }
    }

    /// The group's voters come first. The other nodes follow, in case the votes have moved.
    fn next_candidate(
        &self,
        group: GroupId,
        turn: &mut usize,
        failed: Option<SocketAddr>,
    ) -> SocketAddr {
        let map = Arc::clone(&self.0.map.lock());
        let mut all = map.voters.get(&group).cloned().unwrap_or_default();
        for node in self.0.seeds.iter().chain(map.controls()) {
            if !all.contains(node) {
                all.push(*node);
            }
        }
        // An election takes less time than a second wait for the leader that it replaces.
        let is_worth_it = |turn: &usize| {
            let node = all[turn % all.len()];
            Some(node) != failed && !self.is_suspect(node)
        };
        let chosen = (*turn..*turn + all.len()).find(is_worth_it).unwrap_or(*turn);
        *turn = chosen + 1;
        all[chosen % all.len()]
    }

    /// Whether the device's node has just left a call unanswered. Whoever has waited that out should
    /// not wait as long again to learn the same of the device.
    pub(crate) fn suspects(&self, device: DeviceId) -> bool {
        let owner = self.0.map.lock().owners.get(&device).copied();
        owner.is_some_and(|owner| self.is_suspect(owner))
    }
}
