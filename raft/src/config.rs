//! A replica's settings.

use std::time::Duration;

use sluicefs_proto::id::{GroupId, NodeId};

use crate::{Error, Result};

/// How often the host calls `Replica::tick`. The defaults assume it.
pub const TICK: Duration = Duration::from_millis(100);

/// The most bytes in one proposed command.
pub const MAX_COMMAND_BYTES: usize = 2 << 20;

/// The most bytes in one message between replicas.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;

const MAX_PIECE_BYTES: usize = 2 << 20;
const MAX_ELECTION_TICKS: usize = 1 << 20;

/// Who a replica is, its timing and its bounds.
#[derive(Clone, Debug)]
pub struct ReplicaConfig {
    /// The group that this replica belongs to.
    pub group: GroupId,
    /// This replica's member id.
    pub node: NodeId,
    /// The source of all its randomness. It is mixed with `group` and `node`, so replicas may
    /// share one.
    pub seed: u64,
    /// Ticks between a leader's heartbeats.
    pub heartbeat_ticks: usize,
    /// An election timeout is drawn from `election_ticks..2 * election_ticks`.
    pub election_ticks: usize,
    /// Whether a leader tells followers of each commit at once. If not, they learn of it with the
    /// next append or heartbeat, which halves the messages that a lone proposal costs.
    pub announce_commits: bool,
    /// A checkpoint starts after at most this many applied entries.
    pub checkpoint_entries: u64,
    /// A checkpoint starts after at most this many bytes of commands, or of changed rows.
    pub checkpoint_bytes: usize,
    /// A checkpoint starts at most this many ticks after an entry is applied.
    pub checkpoint_ticks: usize,
    /// Entries kept in the log behind the checkpoint, for followers that lag a little.
    pub retained_entries: u64,
    /// The most bytes that those entries may take.
    pub retained_bytes: usize,
    /// A snapshot's piece ends with the row that reaches this size.
    pub snapshot_piece_bytes: usize,
    /// Ticks before an unacknowledged piece is sent again.
    pub snapshot_retry_ticks: usize,
    /// Ticks without progress before either end gives a transfer up.
    pub snapshot_timeout_ticks: usize,
    /// The most proposals that may await their outcome.
    pub max_pending_proposals: usize,
    /// The most bytes in those proposals.
    pub max_pending_bytes: usize,
    /// The most reads that may await their outcome.
    pub max_pending_reads: usize,
    /// Nodes that are gone for good, and are taken to be no members whatever the log says. This
    /// brings back a group that has lost its quorum, with whatever its survivors hold. Every
    /// survivor must be given the same list.
    pub written_off: Vec<NodeId>,
}

impl ReplicaConfig {
    /// The defaults, for a tick of [`TICK`].
    pub fn new(group: GroupId, node: NodeId, seed: u64) -> Self {
        Self {
            group,
            node,
            seed,
            heartbeat_ticks: 2,
            election_ticks: 8,
            announce_commits: true,
            checkpoint_entries: 8192,
            checkpoint_bytes: 4 << 20,
            checkpoint_ticks: 300,
            retained_entries: 16_384,
            retained_bytes: 32 << 20,
            snapshot_piece_bytes: 1 << 20,
            snapshot_retry_ticks: 5,
            snapshot_timeout_ticks: 100,
            max_pending_proposals: 4096,
            max_pending_bytes: 16 << 20,
            max_pending_reads: 16_384,
            written_off: Vec::new(),
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let rules = [
            (self.node.0 > 0, "node above 0"),
            (self.heartbeat_ticks > 0, "heartbeat_ticks above 0"),
            (
                self.heartbeat_ticks < self.election_ticks
                    && self.election_ticks <= MAX_ELECTION_TICKS,
                "election_ticks above heartbeat_ticks, and at most 1048576",
            ),
            (
                self.checkpoint_entries > 0 && self.checkpoint_bytes > 0,
                "checkpoint_entries and checkpoint_bytes above 0",
            ),
            (
                (1..=MAX_PIECE_BYTES).contains(&self.snapshot_piece_bytes),
                "snapshot_piece_bytes between 1 and 2 MiB",
            ),
            (
                (1..self.snapshot_timeout_ticks).contains(&self.snapshot_retry_ticks),
                "snapshot_retry_ticks above 0 and below snapshot_timeout_ticks",
            ),
            (self.max_pending_bytes >= MAX_COMMAND_BYTES, "max_pending_bytes to at least 2 MiB"),
        ];
        match rules.iter().find(|(holds, _)| !holds) {
            None => Ok(()),
            Some((_, fix)) => Err(Error::Invalid(format!(
                "a setting of Raft group {} is out of range; set {fix}",
                self.group
            ))),
        }
    }

    /// A generator that differs between replicas, and between one replica's `purpose`s.
    pub(crate) fn rng(&self, purpose: u64) -> fastrand::Rng {
        let mix = |seed: u64, part: u64| fastrand::Rng::with_seed(seed ^ part).u64(..);
        let parts = [0, self.group.0, self.node.0, purpose];
        fastrand::Rng::with_seed(parts.into_iter().fold(self.seed, mix))
    }
}
