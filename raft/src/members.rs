//! Who is in a group.

use std::collections::BTreeSet;

use prost::Message;
use raft::eraftpb::{ConfState, EntryType};
use sluicefs_proto::id::NodeId;

use crate::LogEntry;

/// The first byte of the context of an entry that changes the members. All the new ones follow, so
/// a joiner needn't know who the founders were.
const ROSTER_CONTEXT: u8 = 2;

/// A group's members.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    /// Those that elect a leader and count towards a quorum.
    pub voters: Vec<NodeId>,
    /// Those that only follow the log.
    pub learners: Vec<NodeId>,
}

/// Members as stored and sent. The tags are those of raft-rs's `ConfState`, which leaves 3 to 5
/// for a joint configuration.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Roster {
    #[prost(uint64, repeated, tag = "1")]
    voters: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    learners: Vec<u64>,
}

impl Roster {
    pub fn new(members: &Members) -> Self {
        let sorted = |nodes: &[NodeId]| {
            let mut ids: Vec<u64> = nodes.iter().map(|node| node.0).collect();
            ids.sort_unstable();
            ids
        };
        Self { voters: sorted(&members.voters), learners: sorted(&members.learners) }
    }

    pub fn context(&self) -> Vec<u8> {
        [vec![ROSTER_CONTEXT], self.encode_to_vec()].concat()
    }

    /// The members that the entry makes, if it is one of that kind.
    pub fn of_entry(entry: &LogEntry) -> Option<Self> {
        let encoded = entry.context.strip_prefix(&[ROSTER_CONTEXT])?;
        let roster = Self::decode(encoded).ok().filter(Self::is_valid);
        roster.filter(|_| entry.entry_type == EntryType::EntryConfChange)
    }

    pub fn members(&self) -> Members {
        let nodes = |ids: &[u64]| ids.iter().copied().map(NodeId).collect();
        Members { voters: nodes(&self.voters), learners: nodes(&self.learners) }
    }

    pub fn contains(&self, node: NodeId) -> bool {
        self.voters.contains(&node.0) || self.learners.contains(&node.0)
    }

    /// Whether it has a voter, and names no id twice and none that is zero.
    pub fn is_valid(&self) -> bool {
        let mut seen = BTreeSet::from([0]);
        !self.voters.is_empty()
            && self.voters.iter().chain(&self.learners).all(|id| seen.insert(*id))
    }

    pub fn is_valid_for(&self, node: NodeId) -> bool {
        self.is_valid() && self.contains(node)
    }

    /// The same without those nodes, unless that would leave no voter.
    pub fn without(&self, nodes: &[NodeId]) -> Self {
        let keep = |ids: &[u64]| {
            ids.iter().copied().filter(|&id| !nodes.contains(&NodeId(id))).collect::<Vec<_>>()
        };
        let rest = Self { voters: keep(&self.voters), learners: keep(&self.learners) };
        if rest.voters.is_empty() { self.clone() } else { rest }
    }

    pub fn conf_state(&self) -> ConfState {
        ConfState::from((self.voters.clone(), self.learners.clone()))
    }
}
