//! Hearing that the order has been cancelled, and telling programs.
//!
//! Any of them may be about to vouch for what was undone, even on another host, so they are told as
//! they are of [lost files](crate::bulk). The group refuses their changes until they could have been.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::{Cancellation, Outcome};

use super::Drain;
use crate::error::Error;
use crate::filesystem::Client;
use crate::session::Session;

#[derive(Default)]
pub(super) struct Turns {
    /// The last cancellation that it has heard of, and that it had a renewal ago.
    heard: Option<u64>,
    told: u64,
    /// As the last renewal had them.
    settled: u64,
    last: u64,
    /// Each file's newest turn that may not have landed, and whether that waits for bytes.
    files: BTreeMap<InodeId, (u64, bool)>,
    /// The turns that the last cancellation may have undone.
    undone: Option<(RangeInclusive<u64>, Error)>,
}

impl Turns {
    pub fn new(heard: Option<u64>) -> Self {
        Self { heard, told: heard.unwrap_or(0), ..Self::default() }
    }
}

impl Drain {
    /// A change that is made from now on has been checked for the losses of this one.
    pub fn told_cancellation(&self) -> u64 {
        self.state.lock().turns.told
    }
}

impl Client {
    pub fn follow_order(&self, session: &Session) {
        let Some((drain, order)) = self.drain.as_ref().zip(session.take_order()) else { return };
        let Cancellation { index, host, directories } = order.cancellation.unwrap_or_default();
        let (error, undone) = (Error::DrainCancelled { host }, {
            let turns = &mut drain.state.lock().turns;
            turns.told = turns.heard.unwrap_or(index);
            turns.heard = Some(index.max(turns.told));
            (index > turns.told).then(|| turns.settled + 1..=order.last)
        });
        let mut files = BTreeMap::new();
        {
            let turns = &mut drain.state.lock().turns;
            if let Some(undone) = undone.clone() {
                (files, turns.undone) =
                    (std::mem::take(&mut turns.files), Some((undone, error.clone())));
            }
            (turns.settled, turns.last) =
                (turns.settled.max(order.settled), turns.last.max(order.last));
            turns.files.retain(|_, (turn, _)| *turn > order.settled);
        }
        if undone.is_some() {
            tracing::error!("{error}");
            self.bulk.inherit_loss(error.clone(), directories);
            self.cache.reset(session.needs_fence());
            // Their handles would go on from bytes that are no longer there.
            files
                .into_keys()
                .filter_map(|id| self.files.get(id))
                .for_each(|it| it.lose(error.clone()));
        }
    }

    pub fn note_turn(&self, outcome: &Outcome) {
        // A turn that only names a file leaves its wait for bytes as it is.
        let is_about_bytes = outcome.is_open || outcome.names.is_empty();
        for file in
            outcome.inodes.iter().filter(|it| outcome.turn != 0 && is_about_bytes && it.is_file())
        {
            self.note_turn_of(InodeId(file.id), outcome.turn, outcome.is_open);
        }
    }

    /// For a file that an earlier process had open.
    pub fn note_unknown_turn(&self, id: InodeId) {
        if let Some(last) = self.drain.as_ref().map(|drain| drain.state.lock().turns.last) {
            self.note_turn_of(id, last, false);
        }
    }

    fn note_turn_of(&self, id: InodeId, turn: u64, is_open: bool) {
        let Some(drain) = &self.drain else { return };
        let undone = {
            let turns = &mut drain.state.lock().turns;
            let newest = turns.files.entry(id).or_default();
            *newest = (*newest).max((turn, is_open));
            turns.undone.clone().filter(|(undone, _)| undone.contains(&turn))
        };
        if let Some((open, (_, error))) = self.files.get(id).zip(undone) {
            open.lose(error);
        }
    }

    pub fn has_open_turn(&self, id: InodeId) -> bool {
        let is_open =
            |drain: &Drain| drain.state.lock().turns.files.get(&id).is_some_and(|it| it.1);
        self.drain.as_deref().is_some_and(is_open)
    }
}
