//! Snapshot transfer: a leader streams its rows to a follower that its log can no longer reach.
//!
//! One piece is in flight at a time, and is sent again until it is acknowledged. Neither end keeps
//! anything of an unfinished transfer across a restart or a change of term: the leader starts anew.

mod incoming;
mod outgoing;

pub(crate) use self::incoming::Incoming;
pub(crate) use self::outgoing::Outgoing;
