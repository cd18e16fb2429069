//! Who is in a group.

use std::collections::BTreeSet;

use raft::eraftpb::ConfState;
use sluicefs_proto::id::NodeId;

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

    pub fn members(&self) -> Members {
        let nodes = |ids: &[u64]| ids.iter().copied().map(NodeId).collect();
        Members { voters: nodes(&self.voters), learners: nodes(&self.learners) }
    }

    pub fn contains(&self, node: NodeId) -> bool {
        self.voters.contains(&node.0) || self.learners.contains(&node.0)
    }

    /// Whether it has a voter, includes `node`, and names no id twice and none that is zero.
    pub fn is_valid_for(&self, node: NodeId) -> bool {
        let mut seen = BTreeSet::from([0]);
        !self.voters.is_empty()
            && self.contains(node)
            && self.voters.iter().chain(&self.learners).all(|id| seen.insert(*id))
    }

    pub fn conf_state(&self) -> ConfState {
        ConfState::from((self.voters.clone(), self.learners.clone()))
    }
}
