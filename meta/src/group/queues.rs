//! Where requests wait at a leader, and how much of them one drive takes on.

use std::collections::VecDeque;
use std::time::Duration;

use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_raft::{Refusal, Result};

use super::{Group, Origin};
use crate::refusal::settle;

/// Well within the time that a client gives a silent node.
const HOLD_FOR: Duration = Duration::from_secs(1);
const MAX_HELD: usize = 1 << 16;
/// One drive answers reads until it has made this much. A crowd's listings would otherwise keep a
/// leader from its heartbeats for long enough to be deposed.
const DRIVE_ANSWER_BYTES: usize = 1 << 20;
/// Batches wait in line while this much is proposed. Each read waits for what has been committed to
/// be applied, so a longer backlog would make a busy leader look silent.
const PROPOSED_BYTES: usize = 256 << 10;

/// What the service is not ready for.
pub(super) enum Held {
    Request(Ask),
    Answer(Answer),
}

#[derive(Default)]
pub(super) struct Queues {
    held: Vec<(Origin, Held)>,
    /// Batches that wait for room among the proposals.
    line: VecDeque<(Origin, Ask)>,
    /// Reads that a quorum has confirmed.
    readable: VecDeque<(Origin, Box<Ask>)>,
}

impl Queues {
    pub(super) fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    pub(super) fn is_full_of_reads(&self) -> bool {
        self.readable.len() >= MAX_HELD
    }

    /// The tenure at which the first batch in line came.
    pub(super) fn line_since(&self) -> Option<Duration> {
        self.line.front().map(|(origin, _)| origin.since)
    }

    pub(super) fn push_readable(&mut self, origin: Origin, ask: Box<Ask>) {
        // Leases and sessions must outlast a crowd's other reads.
        match *ask {
            Ask::RenewSession(_) => self.readable.push_front((origin, ask)),
            _ => self.readable.push_back((origin, ask)),
        }
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Origin> + use<> {
        let Self { held, line, readable } = std::mem::take(self);
        let held = held.into_iter().map(|(origin, _)| origin);
        let line = line.into_iter().map(|(origin, _)| origin);
        held.chain(line).chain(readable.into_iter().map(|(origin, _)| origin))
    }
}

impl Group {
    pub(super) fn can_move_queues(&self) -> bool {
        !self.queues.readable.is_empty() || !self.queues.line.is_empty() && self.has_room()
    }

    /// Whether a new batch must wait its turn.
    pub(super) fn has_line(&self) -> bool {
        !(self.queues.line.is_empty() && self.has_room())
    }

    pub(super) fn join_line(&mut self, now: Duration, origin: Origin, mut ask: Ask) -> Result<()> {
        match self
            .serve(now, |service, view| settle(service.receive(view, &origin.sender, &mut ask)))?
        {
            Err(failure) => self.reply(&origin, Answer::Failure(failure)),
            Ok(()) if self.queues.line.len() >= MAX_HELD => {
                self.refuse(origin.asker, Refusal::Busy)
            }
            Ok(()) => self.queues.line.push_back((origin, ask)),
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.replica.pending_bytes() < PROPOSED_BYTES
    }

    /// One that has waited too long is refused, so that its client knows that there is a leader.
    pub(super) fn move_line(&mut self, now: Duration) -> Result<()> {
        while self.leads(now)?
            && self
                .queues
                .line
                .front()
                .is_some_and(|(it, _)| self.has_room() || self.is_overdue(it))
            && let Some((origin, ask)) = self.queues.line.pop_front()
        {
            if self.has_room() {
                self.plan(now, origin, |service, view, sender| service.plan(view, sender, ask))?;
            } else {
                self.refuse(origin.asker, Refusal::Busy);
            }
        }
        Ok(())
    }

    pub(super) fn is_overdue(&self, origin: &Origin) -> bool {
        self.tenure >= origin.since + HOLD_FOR
    }

    pub(super) fn hold(&mut self, origin: Origin, held: Held) -> std::result::Result<(), Refusal> {
        if self.is_overdue(&origin) || self.queues.held.len() >= MAX_HELD {
            return Err(Refusal::Busy);
        }
        self.queues.held.push((origin, held));
        Ok(())
    }

    pub(super) fn retry_held(&mut self, now: Duration) -> Result<()> {
        for (origin, held) in std::mem::take(&mut self.queues.held) {
            match held {
                Held::Request(ask) => {
                    self.plan(now, origin, |service, view, sender| {
                        service.plan(view, sender, ask)
                    })?;
                }
                Held::Answer(answer) => self.answer(now, origin, answer, false)?,
            }
        }
        Ok(())
    }

    pub(super) fn answer_reads(&mut self, now: Duration) -> Result<()> {
        while self.answered_bytes < DRIVE_ANSWER_BYTES
            && self.leads(now)?
            && let Some((origin, ask)) = self.queues.readable.pop_front()
        {
            self.plan(now, origin, |service, view, sender| service.read(view, sender, *ask))?;
        }
        // Its client would soon ask again, and the answer would be made twice.
        while self.queues.readable.front().is_some_and(|(origin, _)| self.is_overdue(origin))
            && let Some((origin, _)) = self.queues.readable.pop_front()
        {
            self.refuse(origin.asker, Refusal::Busy);
        }
        Ok(())
    }
}
