//! What a leader knows of its sessions' clients: who they are, and how hard they work.

use std::collections::BTreeMap;
use std::time::Duration;

use sluicefs_proto::limits::MAX_METERED_USERS;
use sluicefs_proto::message::{Client, Effort, RenewSession, Session, UserEffort};

use crate::access::Sender;

/// A rate is taken over at least this long, since a renewal can come out of turn.
const SHORTEST_PERIOD: Duration = Duration::from_millis(500);
/// A rate, and a client's claim on its token's bandwidth, last this long.
const LASTS: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Clients(BTreeMap<u64, Seen>);

#[derive(Default)]
struct Seen {
    token: u64,
    is_node: bool,
    client: Client,
    /// Counts, under `None` for the whole session: as they are, and as they were when the rates were taken.
    counts: BTreeMap<Option<u32>, Effort>,
    earlier: BTreeMap<Option<u32>, Effort>,
    taken: Option<Duration>,
    last_moved: Option<Duration>,
}

impl Seen {
    fn counts(&mut self, uid: Option<u32>) -> Option<&mut Effort> {
        let has_room = self.counts.len() <= MAX_METERED_USERS
            || uid.is_none()
            || self.counts.contains_key(&uid);
        has_room.then(|| self.counts.entry(uid).or_default())
    }

    fn take_rates(&mut self, now: Duration) {
        if let Some(period) = self.taken.replace(now).map(|then| now.abs_diff(then)) {
            let rate = |now: u64, then: u64| {
                u64::try_from(u128::from(now.saturating_sub(then)) * 1000 / period.as_millis())
                    .unwrap_or(u64::MAX)
            };
            let rates = self.counts.iter().map(|(uid, counts)| {
                (*uid, counts.each(self.earlier.get(uid).copied().unwrap_or_default(), rate))
            });
            self.client.users.clear();
            for (uid, effort) in rates {
                match uid {
                    None => self.client.effort = Some(effort),
                    Some(_) if effort == Effort::default() => {}
                    Some(uid) => self.client.users.push(UserEffort { uid, effort: Some(effort) }),
                }
            }
        }
        if self.client.effort.is_some_and(|it| it.read_bytes > 0 || it.written_bytes > 0) {
            self.last_moved = Some(now);
        }
        self.earlier.clone_from(&self.counts);
    }
}

fn is_recent(then: Option<Duration>, now: Duration) -> bool {
    then.is_some_and(|then| now.abs_diff(then) <= LASTS)
}

impl Clients {
    /// Of a session that has been renewed in this term.
    pub fn token_of(&self, session: u64) -> Option<u64> {
        self.0.get(&session).map(|seen| seen.token)
    }

    pub fn count_operation(&mut self, session: u64, uid: u32) {
        if let Some(seen) = self.0.get_mut(&session) {
            for whose in [None, Some(uid)] {
                seen.counts(whose).into_iter().for_each(|counts| counts.operations += 1);
            }
        }
    }

    pub fn renew(
        &mut self,
        now: Duration,
        sender: &Sender,
        session: &Session,
        renew: &RenewSession,
    ) {
        let seen = self.0.entry(session.id).or_insert_with(|| {
            let permit = sender.permit().cloned().unwrap_or_default();
            let client = Client {
                session: session.id,
                token: permit.token.unwrap_or_default().name,
                address: permit.address,
                host: permit.host,
                program: permit.program,
                ..Client::default()
            };
            Seen {
                token: session.token,
                is_node: *sender == Sender::Node,
                client,
                ..Seen::default()
            }
        });
        let users =
            renew.users.iter().take(MAX_METERED_USERS).map(|user| (Some(user.uid), user.effort));
        for (whose, said) in [(None, renew.effort)].into_iter().chain(users) {
            if let Some(counts) = seen.counts(whose) {
                *counts = Effort { operations: counts.operations, ..said.unwrap_or_default() };
            }
        }
        if seen.taken.is_none_or(|then| now.abs_diff(then) >= SHORTEST_PERIOD) {
            seen.take_rates(now);
        }
    }

    /// A session's part of its token's bandwidth, which those that are moving data share evenly.
    pub fn share(&self, now: Duration, session: &Session, bytes_per_second: u64) -> u64 {
        if bytes_per_second == 0 {
            return 0;
        }
        let is_rival = |(id, seen): &(&u64, &Seen)| {
            **id != session.id && seen.token == session.token && is_recent(seen.last_moved, now)
        };
        bytes_per_second.div_ceil(1 + self.0.iter().filter(is_rival).count() as u64)
    }

    /// One that has not renewed in this term is listed with only its session.
    pub fn list(&self, now: Duration, sessions: &[Session]) -> Vec<Client> {
        let describe = |session: &Session| match self.0.get(&session.id) {
            Some(seen) if seen.is_node => None,
            Some(seen) if is_recent(seen.taken, now) => Some(seen.client.clone()),
            Some(seen) => Some(Client { effort: None, users: Vec::new(), ..seen.client.clone() }),
            None => Some(Client { session: session.id, ..Client::default() }),
        };
        sessions.iter().filter(|session| session.generation == 0).filter_map(describe).collect()
    }

    pub fn retain(&mut self, is_live: impl Fn(u64) -> bool) {
        self.0.retain(|&session, _| is_live(session));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_for_a_second_and_only_busy_sessions_share_a_tokens_bandwidth() {
        let (mut clients, at) = (Clients::default(), Duration::from_secs);
        let sessions =
            [(1, 7), (2, 7), (3, 8)].map(|(id, token)| Session { id, token, ..Session::default() });
        let mut renew = |now, session: usize, read_bytes| {
            let effort = Some(Effort { read_bytes, ..Effort::default() });
            let renew = RenewSession {
                effort,
                users: vec![UserEffort { uid: 5, effort }],
                ..RenewSession::default()
            };
            clients.renew(at(now), &Sender::administrator(), &sessions[session], &renew);
            (0..6).for_each(|_| clients.count_operation(sessions[session].id, 5));
        };
        for (session, read_bytes) in [1500, 500, 900].into_iter().enumerate() {
            renew(10, session, 500);
            renew(12, session, read_bytes);
        }
        let effort = Some(Effort { read_bytes: 500, written_bytes: 0, operations: 3 });
        let first = clients.list(at(12), &sessions).remove(0);
        assert_eq!((first.effort, first.users), (effort, vec![UserEffort { uid: 5, effort }]));
        assert_eq!(sessions.each_ref().map(|it| clients.share(at(12), it, 100)), [100, 50, 100]);
        assert_eq!(clients.share(at(16), &sessions[1], 100), 100);
        assert_eq!(clients.list(at(16), &sessions)[0].effort, None);
    }
}
