//! The proposals and reads that a leader has accepted and not yet answered.

use std::collections::VecDeque;
use std::mem;

use bytes::Bytes;

use crate::state::COMMAND_CONTEXT;
use crate::{LogEntry, Output, Refusal, ReplicaConfig};

/// Reads that arrive while this many quorum checks are out share the next one.
const MAX_UNCONFIRMED_ROUNDS: usize = 2;

struct Proposal {
    index: u64,
    token: u64,
    bytes: usize,
}

/// Reads that share one check of the quorum.
struct Round {
    id: u64,
    /// Once a quorum has answered: the entry to apply before they may read.
    index: Option<u64>,
    tokens: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Requests {
    /// The term in which this replica leads. All the requests were accepted in it.
    term: Option<u64>,
    /// Accepted, and not yet in the log. They go in together, as one append to each follower.
    unlogged: Vec<(u64, Vec<u8>)>,
    logged: VecDeque<Proposal>,
    pub proposal_bytes: usize,
    unchecked_reads: Vec<u64>,
    rounds: VecDeque<Round>,
    last_round: u64,
    reads: usize,
    aborted: Vec<u64>,
}

impl Requests {
    /// Aborts everything if the term in which this replica leads has changed or ended.
    pub fn lead_in(&mut self, term: Option<u64>) {
        if self.term == term {
            return;
        }
        let old = mem::replace(self, Self { term, ..Self::default() });
        self.aborted = old.aborted;
        self.aborted.extend(old.logged.iter().map(|proposal| proposal.token));
        self.aborted.extend(old.unlogged.iter().map(|(token, _)| token));
        self.aborted.extend(old.rounds.iter().flat_map(|round| &round.tokens));
        self.aborted.extend(old.unchecked_reads);
    }

    pub fn propose(
        &mut self,
        config: &ReplicaConfig,
        token: u64,
        command: Vec<u8>,
    ) -> Result<(), Refusal> {
        if self.unlogged.len() + self.logged.len() >= config.max_pending_proposals
            || self.proposal_bytes + command.len() > config.max_pending_bytes
        {
            return Err(Refusal::Busy);
        }
        self.proposal_bytes += command.len();
        self.unlogged.push((token, command));
        Ok(())
    }

    pub fn read(&mut self, config: &ReplicaConfig, token: u64) -> Result<(), Refusal> {
        if self.reads >= config.max_pending_reads {
            return Err(Refusal::Busy);
        }
        self.reads += 1;
        self.unchecked_reads.push(token);
        Ok(())
    }

    /// The entries of the new proposals, which must go into the log from `first_index` on.
    pub fn take_entries(&mut self, first_index: u64) -> Vec<LogEntry> {
        let entries =
            self.unlogged.drain(..).zip(first_index..).map(|((token, command), index)| {
                self.logged.push_back(Proposal { index, token, bytes: command.len() });
                let context = Bytes::from_static(COMMAND_CONTEXT);
                LogEntry { context, data: command.into(), ..LogEntry::default() }
            });
        entries.collect()
    }

    /// The token of the proposal that has just been applied at `index`, if it was made here.
    pub fn take_applied(&mut self, index: u64) -> Option<u64> {
        let proposal = self.logged.pop_front_if(|proposal| proposal.index == index)?;
        self.proposal_bytes -= proposal.bytes;
        Some(proposal.token)
    }

    pub fn wants_round(&self) -> bool {
        let unconfirmed = self.rounds.iter().rev().take_while(|round| round.index.is_none());
        !self.unchecked_reads.is_empty() && unconfirmed.count() < MAX_UNCONFIRMED_ROUNDS
    }

    /// Gathers the waiting reads, and returns the context that names their check.
    pub fn begin_round(&mut self) -> Vec<u8> {
        self.last_round += 1;
        let tokens = mem::take(&mut self.unchecked_reads);
        self.rounds.push_back(Round { id: self.last_round, index: None, tokens });
        self.last_round.to_le_bytes().to_vec()
    }

    pub fn confirm_round(&mut self, context: &[u8], index: u64) {
        let mut rounds = self.rounds.iter_mut().rev();
        if let Some(round) = rounds.find(|round| round.id.to_le_bytes() == context) {
            round.index = Some(index);
        }
    }

    /// Reports what was aborted, and the reads that `applied_index` satisfies.
    pub fn report(&mut self, applied_index: u64, out: &mut Vec<Output>) {
        out.extend(self.aborted.drain(..).map(|token| Output::Aborted { token }));
        let is_ready = |round: &mut Round| round.index.is_some_and(|index| index <= applied_index);
        while let Some(round) = self.rounds.pop_front_if(is_ready) {
            self.reads -= round.tokens.len();
            out.extend(round.tokens.into_iter().map(|token| Output::Readable { token }));
        }
    }
}
