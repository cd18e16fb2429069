//! The tickets that a host presents to every controller.

use std::collections::VecDeque;

use sluicefs_proto::nvme::MAX_TICKETS;
use sluicefs_proto::ticket::SignedTicket;

/// The newest ticket of each of the newest grants, numbered from one in the order they came.
#[derive(Default)]
pub(super) struct Tickets(VecDeque<(u64, SignedTicket)>);

impl Tickets {
    pub(super) fn add(&mut self, ticket: SignedTicket) {
        if self.0.back().is_some_and(|(_, newest)| *newest == ticket) {
            return;
        }
        let serial = self.newest_serial() + 1;
        let claims = ticket.claims();
        self.0.retain(|(_, held)| match (held.claims(), &claims) {
            (Some(held), Some(claims)) => !held.same_grant(claims),
            _ => *held != ticket,
        });
        if self.0.len() == MAX_TICKETS {
            self.0.pop_front();
        }
        self.0.push_back((serial, ticket));
    }

    /// Zero while there is no ticket.
    pub(super) fn newest_serial(&self) -> u64 {
        self.0.back().map_or(0, |(serial, _)| *serial)
    }

    /// Oldest first, so that a controller displaces the same ones as this does.
    pub(super) fn after(&self, serial: u64) -> impl Iterator<Item = &SignedTicket> {
        self.0.iter().filter(move |(held, _)| *held > serial).map(|(_, ticket)| ticket)
    }
}
