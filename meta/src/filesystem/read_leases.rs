//! Who may be caching what, and the recalls that are out. Only the leader knows, in memory.
//!
//! A lease's subject is an inode. It covers that inode's attributes and, for a directory, its
//! entries and the attributes and maps of the files whose only name is there. All of a session's
//! leases last a term from its last renewal. Times are the leader's tenure.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use sluicefs_proto::limits::LEASE_TERM;
use sluicefs_proto::message::{Inode, Recall, Recalls, Watch};
use sluicefs_raft::TICK;

use super::reach::Touch;
use crate::service::View;

/// A term as the leader counts it. The margin covers a tick's rounding and the clocks' drift.
pub const LEASE_WAIT: Duration = LEASE_TERM.saturating_add(TICK.saturating_mul(2));
/// What has changed is leased to nobody but its only changer until it has been left alone this long.
const QUIET: Duration = Duration::from_millis(600);
/// A session with more leases or unanswered recalls than this starts afresh.
const MAX_SESSION_LEASES: usize = 1 << 19;
const MAX_SESSION_RECALLS: usize = 4096;
/// Beyond this many in all, none is granted.
const MAX_LEASES: usize = 1 << 22;
/// The subject of a recall of everything.
const EVERYTHING: u64 = 0;

#[derive(Default)]
pub struct ReadLeases {
    last_epoch: u64,
    holders: BTreeMap<u64, Holder>,
    /// Subject and session.
    held: BTreeSet<(u64, u64)>,
    /// By inode and session: the number of a recall that is not done, and when it won't matter.
    owed: BTreeMap<(u64, u64), (u64, Duration)>,
    changing: BTreeMap<u64, Change>,
    /// Something that a held request may be waiting for has happened.
    pub progressed: bool,
}

#[derive(Default)]
struct Holder {
    epoch: u64,
    expires: Duration,
    subjects: BTreeSet<u64>,
    recalls: VecDeque<Recall>,
    last_number: u64,
}

impl Holder {
    fn outstanding(&self) -> Recalls {
        Recalls { epoch: self.epoch, recalls: self.recalls.iter().copied().collect() }
    }
}

struct Change {
    until: Duration,
    /// `None` if more than one session is changing it.
    by: Option<u64>,
}

impl Change {
    /// Time does not count toward quiet while a change may yet be applied.
    fn is_recent(&self, now: Moment) -> bool {
        self.until + now.backlog > now.tenure
    }
}

/// The times of a [`View`].
#[derive(Clone, Copy)]
pub struct Moment {
    tenure: Duration,
    backlog: Duration,
}

impl From<&View<'_>> for Moment {
    fn from(view: &View) -> Self {
        Self { tenure: view.tenure, backlog: view.backlog }
    }
}

fn sessions_of(inode: u64) -> RangeInclusive<(u64, u64)> {
    (inode, 0)..=(inode, u64::MAX)
}

impl ReadLeases {
    /// Epochs of a later Raft term are greater.
    pub fn new(term: u64) -> Self {
        Self { last_epoch: term << 32, ..Self::default() }
    }

    pub fn knows(&self, session: u64) -> bool {
        self.holders.contains_key(&session)
    }

    /// Starts to track a session, whose leases from an earlier leader may last until `expires`.
    pub fn admit(&mut self, session: u64, expires: Duration) {
        if !self.knows(session) {
            self.restart(session, expires);
        }
    }

    fn restart(&mut self, session: u64, expires: Duration) {
        self.dismiss(session);
        self.last_epoch += 1;
        self.holders
            .insert(session, Holder { epoch: self.last_epoch, expires, ..Holder::default() });
        self.recall(session, Recall { subject: EVERYTHING, ..Recall::default() });
    }

    /// Recalls everything from everybody.
    pub fn restart_all(&mut self) {
        let all: Vec<_> = self.holders.iter().map(|(&session, it)| (session, it.expires)).collect();
        all.into_iter().for_each(|(session, expires)| self.restart(session, expires));
    }

    pub fn first_subject_from(&self, first: u64) -> Option<u64> {
        self.held.range((first, 0)..).next().map(|&(subject, _)| subject)
    }

    /// Recalls everything from those who have a lease on any of these.
    pub fn restart_holders(&mut self, subjects: Range<u64>) {
        while let Some(&(_, session)) =
            self.held.range((subjects.start, 0)..(subjects.end, 0)).next()
        {
            self.restart(session, self.holders[&session].expires);
        }
    }

    /// For a session that has ended.
    pub fn dismiss(&mut self, session: u64) {
        let Some(holder) = self.holders.remove(&session) else { return };
        for subject in holder.subjects {
            self.held.remove(&(subject, session));
        }
        self.owed.retain(|&(_, debtor), _| debtor != session);
        self.progressed = true;
    }

    /// The quorum has been confirmed since the client asked.
    pub fn renew(&mut self, session: u64, now: Duration) -> Option<Recalls> {
        let holder = self.holders.get_mut(&session)?;
        holder.expires = now + LEASE_WAIT;
        Some(holder.outstanding())
    }

    /// Takes the client's word on what it has done. Returns its recalls, and whether any is news.
    pub fn watch(&mut self, watch: &Watch) -> Option<(Recalls, bool)> {
        let holder = self.holders.get_mut(&watch.session)?;
        let is_current = watch.epoch == holder.epoch;
        while let Some(done) =
            holder.recalls.pop_front_if(|it| is_current && it.number <= watch.done)
        {
            let key = (done.subject_or_file(), watch.session);
            if self.owed.get(&key).is_some_and(|&(number, _)| number == done.number) {
                self.owed.remove(&key);
                self.progressed = true;
            }
        }
        Some((holder.outstanding(), !is_current || holder.last_number > watch.seen))
    }

    /// A client that renews from now on is told of the recall, so only its current term can delay
    /// a change.
    pub fn recall(&mut self, session: u64, recall: Recall) {
        let Some(holder) = self.holders.get_mut(&session) else { return };
        if holder.recalls.len() >= MAX_SESSION_RECALLS {
            let expires = holder.expires;
            return self.restart(session, expires);
        }
        holder.last_number += 1;
        holder.recalls.push_back(Recall { number: holder.last_number, ..recall });
        if !recall.write {
            let debt = (holder.last_number, holder.expires);
            self.owed.insert((recall.subject_or_file(), session), debt);
        }
        self.progressed = true;
    }

    fn recent_change(&self, inode: u64, now: Moment) -> Option<&Change> {
        self.changing.get(&inode).filter(|change| change.is_recent(now))
    }

    fn rivals(&self, subject: u64, changer: u64) -> Vec<u64> {
        let holders = self.held.range(sessions_of(subject)).map(|&(_, session)| session);
        holders.filter(|&session| session != changer).collect()
    }

    /// Recalls what covers the inode from all but its changer, who learns of the change from its
    /// outcome. Returns whether none of them can still be using it.
    pub fn touch(&mut self, changer: u64, touch: Touch, now: Moment) -> bool {
        let Touch { inode, directory } = touch;
        let earlier = self.recent_change(inode, now).map(|it| it.by);
        let by = earlier.is_none_or(|by| by == Some(changer)).then_some(changer);
        self.changing.insert(inode, Change { until: now.tenure + QUIET, by });

        for session in self.rivals(inode, changer) {
            self.held.remove(&(inode, session));
            self.holders.entry(session).and_modify(|holder| _ = holder.subjects.remove(&inode));
            self.recall(session, Recall { subject: inode, ..Recall::default() });
        }
        // If the same sessions were changing it before, nobody else has been given it since.
        if let Some(subject) = directory.filter(|_| earlier != Some(by)) {
            for session in self.rivals(subject, changer) {
                self.recall(session, Recall { subject, file: inode, ..Recall::default() });
            }
        }
        let debts = [EVERYTHING, inode].into_iter().chain(directory);
        let mut debts = debts.flat_map(|id| self.owed.range(sessions_of(id)));
        debts.all(|(&(_, debtor), &(_, expires))| debtor == changer || expires <= now.tenure)
    }

    /// Marks the inode as leased to the session, if it can be.
    pub fn grant(&mut self, session: u64, inode: &mut Inode, now: Moment) {
        let subject = inode.cover();
        let is_busy = |id| self.recent_change(id, now).is_some_and(|it| it.by != Some(session));
        // An orphan is freed with no recall.
        if inode.links == 0 || is_busy(inode.id) || is_busy(subject) {
            return;
        }
        // A growing backlog could make a lapsed change look recent again, and `touch` skip a recall.
        if self.recent_change(inode.id, now).is_none() {
            self.changing.remove(&inode.id);
        }
        let Some(holder) = self.holders.get_mut(&session) else { return };
        if !holder.subjects.contains(&subject) {
            if holder.subjects.len() >= MAX_SESSION_LEASES {
                let expires = holder.expires;
                return self.restart(session, expires);
            }
            if self.held.len() >= MAX_LEASES {
                return;
            }
            holder.subjects.insert(subject);
            self.held.insert((subject, session));
        }
        inode.lease = holder.epoch;
    }

    /// Forgets what no longer matters, and the sessions that have ended.
    pub fn tidy(&mut self, now: Moment, is_live: impl Fn(u64) -> bool) {
        self.changing.retain(|_, change| change.is_recent(now));
        self.owed.retain(|_, (_, expires)| *expires > now.tenure);
        let ended: Vec<u64> = self.holders.keys().copied().filter(|&id| !is_live(id)).collect();
        ended.into_iter().for_each(|session| self.dismiss(session));
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::mode;

    use super::*;

    const READER: u64 = 1;
    const WRITER: u64 = 2;
    const NOW: Moment = after(Duration::ZERO);

    const fn after(time: Duration) -> Moment {
        Moment { tenure: Duration::from_secs(10).saturating_add(time), backlog: Duration::ZERO }
    }

    fn file(id: u64) -> Inode {
        Inode { id, mode: mode::FILE, links: 1, parent: 9, ..Inode::default() }
    }

    fn is_granted(leases: &mut ReadLeases, session: u64, mut inode: Inode, now: Moment) -> bool {
        leases.grant(session, &mut inode, now);
        inode.lease != 0
    }

    /// Has the session carry out all its recalls, and returns their subjects and files.
    fn answer(leases: &mut ReadLeases, session: u64) -> Vec<(u64, u64)> {
        let (Recalls { epoch, recalls }, _) =
            leases.watch(&Watch { session, ..Watch::default() }).unwrap();
        let done = recalls.last().map_or(0, |recall| recall.number);
        leases.watch(&Watch { session, epoch, seen: done, done });
        recalls.iter().map(|recall| (recall.subject, recall.file)).collect()
    }

    fn with_a_reader() -> ReadLeases {
        let mut leases = ReadLeases::new(1);
        for session in [READER, WRITER] {
            leases.admit(session, Duration::ZERO);
            leases.renew(session, NOW.tenure);
            answer(&mut leases, session);
        }
        assert!(is_granted(&mut leases, READER, file(20), NOW));
        leases
    }

    #[test]
    fn a_file_that_keeps_changing_is_recalled_once_and_its_directory_stays_leased() {
        let (mut leases, touch) = (with_a_reader(), Touch::of(&file(20)));
        assert!(!leases.touch(WRITER, touch, NOW) && !leases.touch(WRITER, touch, NOW));
        assert_eq!(answer(&mut leases, READER), [(9, 20)]);
        assert!(leases.touch(WRITER, touch, NOW));
        assert!(!is_granted(&mut leases, READER, file(20), NOW));
        assert!(is_granted(&mut leases, READER, file(21), NOW));
        assert!(is_granted(&mut leases, WRITER, file(20), NOW));
        // Now the first changer is in the second's way.
        assert!(!leases.touch(READER, touch, NOW));
        assert!(is_granted(&mut leases, READER, file(20), after(QUIET)));
    }

    #[test]
    fn a_holder_that_renews_but_never_answers_delays_a_change_by_one_term() {
        let (mut leases, touch) = (with_a_reader(), Touch::of_directory(9));
        assert!(!leases.touch(WRITER, touch, NOW));
        assert_eq!(leases.renew(READER, NOW.tenure + LEASE_TERM).unwrap().recalls.len(), 1);
        // The directory's recall also stands for its files.
        assert!(!leases.touch(WRITER, Touch::of(&file(20)), after(LEASE_TERM)));
        assert!(leases.touch(WRITER, touch, after(LEASE_WAIT)));
    }

    #[test]
    fn nothing_is_leased_while_a_change_to_it_is_slow_to_commit() {
        let (mut leases, later) = (with_a_reader(), after(QUIET * 3));
        assert!(leases.touch(WRITER, Touch::of_directory(77), NOW));
        let behind = Moment { backlog: QUIET * 3, ..later };
        leases.tidy(behind, |_| true);
        let changed = Inode { parent: 77, ..file(30) };
        assert!(!is_granted(&mut leases, READER, changed.clone(), behind));
        assert!(is_granted(&mut leases, READER, changed, later));
    }

    #[test]
    fn what_was_leased_in_a_lull_is_recalled_however_long_the_backlog_then_is() {
        let (mut leases, touch) = (with_a_reader(), Touch::of(&file(20)));
        leases.touch(WRITER, touch, NOW);
        answer(&mut leases, READER);
        assert!(is_granted(&mut leases, READER, file(20), after(QUIET)));
        assert!(!leases.touch(WRITER, touch, Moment { backlog: TICK * 2, ..after(QUIET + TICK) }));
        assert_eq!(answer(&mut leases, READER), [(9, 20)]);
    }

    #[test]
    fn too_many_recalls_become_one_of_everything() {
        let mut leases = with_a_reader();
        for id in 100..=100 + MAX_SESSION_RECALLS as u64 {
            assert!(!leases.touch(WRITER, Touch::of(&file(id)), NOW));
        }
        assert!(!leases.touch(WRITER, Touch::of_directory(77), NOW));
        assert_eq!(answer(&mut leases, READER), [(EVERYTHING, 0)]);
        assert!(leases.touch(WRITER, Touch::of_directory(9), NOW));
    }
}
