//! What a group's leader does with a request, apart from replicating it.

use std::time::Duration;

use prost::Message;
use sluicefs_proto::id::NodeId;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Code, Failure, Response};
use sluicefs_raft::{Error, Members, Result, Rows, TICK};

use crate::access::Sender;
use crate::refusal::{Checked, Stop};

/// A leader's view at one moment.
pub struct View<'a> {
    pub rows: &'a dyn Rows,
    pub leader: NodeId,
    pub applied_index: u64,
    pub members: &'a Members,
    /// Since the Unix epoch. For timestamps and tickets only.
    pub now: Duration,
    /// How long this term has lasted, counted in ticks so that a pause of the node adds nothing.
    pub tenure: Duration,
    /// How much of that has passed since the oldest proposal that has not been applied was made,
    /// and as long again as batches wait in line.
    pub backlog: Duration,
    /// The request has been held for as long as it can be.
    pub overdue: bool,
}

impl View<'_> {
    pub fn unix_ns(&self) -> i64 {
        self.now.as_nanos().try_into().unwrap_or(i64::MAX)
    }

    pub fn voters(&self) -> Vec<u64> {
        self.members.voters.iter().map(|voter| voter.0).collect()
    }
}

pub enum Plan {
    Answer(Answer),
    /// Replicate this command, and answer with what applying it returns.
    Propose(Vec<u8>),
    /// Call [`Service::read`] once a quorum has confirmed the leader.
    Read(Ask),
    /// Plan it again after some progress, or a tick. One that is overdue is told `BUSY` instead.
    Hold(Ask),
}

/// A service keeps only what a new leader can do without.
pub trait Service: Send {
    /// Forgets what was learnt in an earlier term.
    fn begin_term(&mut self, term: u64);

    /// Sees each request once, before it is first planned.
    fn receive(&mut self, _view: &View, _sender: &Sender, _ask: &mut Ask) -> Checked<()> {
        Ok(())
    }

    fn plan(&mut self, view: &View, sender: &Sender, ask: Ask) -> Checked<Plan>;

    fn read(&mut self, view: &View, sender: &Sender, ask: Ask) -> Checked<Plan>;

    /// Whether what a command returned can be sent yet. It is `fresh` at the first asking.
    fn may_answer(&mut self, _view: &View, _answer: &mut Answer, _fresh: bool) -> Result<bool> {
        Ok(true)
    }

    /// Whether anything has happened, since the last call, that what is held may be waiting for.
    fn take_progress(&mut self) -> bool {
        false
    }

    /// Commands that the leader proposes by itself. Called at each [`CHORE_INTERVAL`] from zero.
    fn chores(&mut self, view: &View) -> Result<Vec<Vec<u8>>>;

    /// Who should be in the group, if it knows enough to say. Called as often.
    fn wanted_members(&mut self, view: &View) -> Result<Option<Members>>;
}

pub const CHORE_INTERVAL: Duration = TICK.saturating_mul(10);

pub fn wrong_group() -> Stop {
    Failure::new(Code::Unsupported, "this group takes no such request; is the node older?").into()
}

pub fn decode_command<C: Message + Default>(index: u64, command: &[u8]) -> Result<C> {
    C::decode(command).map_err(|error| Error::Corrupt(format!("log entry {index}: {error}")))
}

/// The form in which a state machine returns an answer.
pub fn encode_answer(answer: Answer) -> Vec<u8> {
    Response { id: 0, answer: Some(answer) }.encode_to_vec()
}

pub fn decode_answer(reply: &[u8]) -> Answer {
    let response = Response::decode(reply).ok().and_then(|response| response.answer);
    response.expect("state machines reply through encode_answer")
}
