//! Write-back: turns land in order, and a cancellation undoes exactly those that have not.

use std::collections::BTreeMap;

use super::model::{Model, collect};
use super::*;

const SEEDS: u64 = 60;
const STEPS: usize = 120;

/// A session that the rig can act through.
struct Seat {
    session: Session,
    counters: [u64; 3],
}

impl Rig {
    /// Drainer 0 does not write back.
    fn seat(&mut self, drainer: u64, order: u64) -> Seat {
        let known = self.rows.read(&keys::drainer(drainer)).unwrap().unwrap_or_default();
        let drainer = (drainer != 0).then_some(Drainer { id: drainer, ..known });
        let open = OpenSession { nonce: 100 + self.index, drainer, order, ..Default::default() };
        let session: Session = typed(self.apply(Change::OpenSession(open))).unwrap();
        Seat { counters: [0, session.inode_ranges[0], session.stripe_ranges[0]], session }
    }

    fn through<T>(&mut self, seat: &mut Seat, work: impl FnOnce(&mut Self) -> T) -> T {
        let mut swap = |rig: &mut Self| {
            std::mem::swap(&mut rig.session, &mut seat.session);
            let own = [rig.last_sequence, rig.last_inode, rig.last_stripe];
            [rig.last_sequence, rig.last_inode, rig.last_stripe] =
                std::mem::replace(&mut seat.counters, own);
        };
        swap(self);
        let output = work(self);
        swap(self);
        output
    }

    fn promise(&self, commit: &mut Commit) {
        let stripe = commit.stripe.as_mut().unwrap();
        (stripe.drainer, stripe.chunks) = (self.session.member.unwrap().drainer, Vec::new());
    }

    /// Makes a file whose bytes have not drained.
    fn save(&mut self, parent: u64, name: &str) -> u64 {
        let file = self.file(parent, name);
        let mut commit = self.commit(file, &[(Some(0), 100)]);
        self.promise(&mut commit);
        self.run(Kind::Commit(commit)).map(|_| file).unwrap()
    }

    fn promised(&self) -> Vec<Stripe> {
        let all: Answered<Promises> = self.ask(Question::ListPromises(ListPromises { after: 0 }));
        all.into_iter().flat_map(|all| all.promises).filter_map(|it| it.stripe).collect()
    }

    fn deliver(&mut self, promised: Stripe) {
        let chunk = Chunk { set: 1, stored_on: 0b111, ..Chunk::default() };
        let stripe = Stripe { drainer: 0, chunks: vec![chunk; promised.chunk_count()], ..promised };
        self.run(Kind::Deliver(Deliver { stripe: Some(stripe) })).unwrap();
    }

    fn drain(&mut self) {
        self.promised().into_iter().for_each(|stripe| self.deliver(stripe));
    }

    fn order(&self, id: u64) -> Order {
        self.rows.read(&keys::orders().number(id)).unwrap().unwrap_or_default()
    }

    fn turns(&self, order: u64) -> Vec<u64> {
        let all = self.rows.list(&keys::turns(order).all(), usize::MAX).unwrap();
        all.iter().map(|turn| turn.number).collect()
    }

    /// Cancels the order's first turn that is not ready, and all behind it.
    fn cancel(&mut self, order: u64) {
        let checked = self.order(order).checked;
        let cancel = self.turns(order).into_iter().find(|&turn| turn > checked).unwrap_or(0);
        self.apply(Change::TendOrder(TendOrder { order, cancel }));
        assert_eq!(self.turns(order), []);
    }
}

#[test]
fn a_marker_that_drains_first_waits_for_the_shard_and_is_lost_with_it() {
    let mut rig = Rig::new();
    let old = rig.file(ROOT, "old");
    rig.write(old, 0, 10).unwrap();
    let [mut first, mut second] = [1, 2].map(|drainer| rig.seat(drainer, 7));
    rig.through(&mut second, |rig| rig.save(ROOT, "shard"));
    rig.through(&mut first, |rig| {
        rig.save(ROOT, "marker");
        rig.unlink(ROOT, "old").unwrap();
        rig.drain();
    });
    assert_eq!(rig.turns(7).len(), 5);
    assert_eq!(rig.unlink(ROOT, "marker"), Err(Code::Recalling));
    // What was unlinked outlasts every session's word that it is not open.
    for seat in [&mut first, &mut second] {
        rig.through(seat, |rig| rig.claim(rig.session.id, &[]));
    }
    rig.claim(rig.session.id, &[]);
    rig.reap();

    rig.cancel(7);
    assert_eq!(rig.names(ROOT), ["old", ".marker.recovered-3", ".shard.recovered-1"]);
    assert_eq!((rig.lookup(ROOT, "old"), rig.extents(old).len()), (Ok(old), 1));
    assert_eq!(rig.through(&mut first, |rig| rig.unlink(ROOT, "old")), Err(Code::Lost));

    // Having been told is not enough, and neither is a new mount, or another user's word.
    rig.cancellation = rig.index;
    let mut remounted = rig.seat(3, 7);
    rig.chmod(ROOT, 0o777).unwrap();
    rig.through(&mut remounted, |rig| {
        rig.by(&BOB).run(Kind::AcceptLoss(AcceptLoss {})).unwrap();
        rig.file(ROOT, "bystander");
        assert_eq!(rig.by(&ALICE).unlink(ROOT, "old"), Err(Code::Lost));
        rig.run(Kind::AcceptLoss(AcceptLoss {})).unwrap();
        rig.unlink(ROOT, "old").unwrap();
        rig.cancel(7);
        assert_eq!(rig.unlink(ROOT, "old"), Err(Code::Lost));
        // An hour passes.
        rig.index += 3_600_000_000;
        rig.cancellation = rig.index;
        rig.unlink(ROOT, "old").unwrap();
    });
}

#[test]
fn groups_dont_wait_for_each_other_and_a_drainers_old_session_is_fenced() {
    let mut rig = Rig::new();
    let [mut slow, mut other] = [1, 2].map(|id| rig.seat(id, id));
    rig.through(&mut slow, |rig| rig.save(ROOT, "slow"));
    rig.through(&mut other, |rig| {
        rig.save(ROOT, "quick");
        rig.drain();
    });
    assert_eq!((rig.turns(1).len(), rig.turns(2).len()), (2, 0));
    let mut restarted = rig.seat(1, 1);
    assert_eq!(rig.through(&mut slow, |rig| rig.unlink(ROOT, "slow")), Err(Code::Fenced));
    rig.through(&mut restarted, Rig::drain);
    assert_eq!(rig.turns(1), []);
}

/// `before` is the tree as it was before the first turn that was undone, and `latest` after the last.
fn check_undone(before: &Model, latest: &Model, now: &Model) {
    for (path, node) in &before.0 {
        assert_eq!(now.0.get(path), Some(node), "{path:?} is not as it was");
    }
    for (path, node) in now.0.iter().filter(|(path, _)| !before.0.contains_key(*path)) {
        let is_recovered = path.iter().any(|name| name.contains(".recovered-"));
        assert!(is_recovered || node.bytes.is_none(), "{path:?} has outlasted its turn");
    }
    for (path, node) in &latest.0 {
        assert!(now.0.values().any(|it| it.bytes == node.bytes), "{path:?} has not been kept");
    }
}

/// In odd seeds another group and a plain session work in the same tree, so only the audit can judge.
#[test]
fn random_cancellations_restore_the_tree_keep_what_was_written_and_leak_nothing() {
    let mut undone = 0;
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let (mut rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let members = &[(1, 7), (2, 7), (3, 8), (0, 0)][..[2, 4][usize::from(seed % 2 == 1)]];
        let mut seats: Vec<Seat> = members.iter().map(|it| rig.seat(it.0, it.1)).collect();
        let mut before_turn = BTreeMap::new();
        for _ in 0..STEPS {
            let (seat, before) = (rng.choice(&mut seats).unwrap(), Model::read(&rig));
            rig.cancellation = rig.index;
            rig.through(seat, |rig| match (rng.u8(..20), rig.session.member) {
                (0, Some(Member { order, .. })) => {
                    let first = rig.turns(order).first().copied();
                    rig.cancel(order);
                    rig.run(Kind::AcceptLoss(AcceptLoss {})).unwrap();
                    if let Some(first) = first.filter(|_| members.len() == 2) {
                        check_undone(&before_turn[&first], &before, &Model::read(rig));
                        undone += 1;
                    }
                }
                (1..4, Some(_)) => {
                    rng.choice(rig.promised()).into_iter().for_each(|it| rig.deliver(it))
                }
                (4..7, Some(_)) => {
                    let inode = rng.choice(before.0.values()).unwrap().id;
                    rig.run(Kind::Seal(Seal { inode })).unwrap();
                }
                (7, _) => {
                    rig.claim(rig.session.id, &[]);
                    rig.reap();
                }
                (_, member) => {
                    let (mut kind, _) = Model::read(rig).draw(rig, &mut rng);
                    if let (Kind::Commit(commit), Some(_)) = (&mut kind, member) {
                        rig.promise(commit);
                    }
                    let batch = rig.batch([kind]);
                    let outcome = rig.submit(&batch).unwrap().remove(0);
                    before_turn.extend(outcome.map(|outcome| (outcome.turn, before)));
                }
            });
        }
        [7, 8].into_iter().for_each(|order| rig.cancel(order));
        for seat in &mut seats {
            rig.through(seat, |rig| {
                rig.drain();
                let close = rig.batch([Kind::CloseSession(CloseSession::default())]);
                rig.submit(&close).unwrap();
            });
        }
        let left = Model::read(&rig);
        collect(&mut rig, &left);
        assert!(!rig.rows.any(&keys::orphans().all()).unwrap());
        assert!((1..=3).all(|id| rig.rows.read(&keys::drainer(id)).unwrap().is_none()));
    }
    assert!(undone > SEEDS, "only {undone} cancellations undid anything");
}

#[test]
fn a_snapshot_waits_for_the_turns_before_it_alone_and_goes_if_one_is_undone() {
    let mut rig = Rig::new();
    let mut host = rig.seat(1, 7);
    rig.through(&mut host, |rig| rig.save(ROOT, "drained"));
    let (promised, first) =
        (rig.through(&mut host, |rig| rig.promised()), rig.freeze("first").unwrap());
    rig.through(&mut host, |rig| rig.save(ROOT, "lost"));
    let second = rig.freeze("second").unwrap();
    let faults = |rig: &Rig| [&first, &second].map(|it| rig.stat(it.root().0).err());
    assert_eq!(faults(&rig), [Some(Code::Recalling); 2]);
    rig.through(&mut host, |rig| rig.deliver(promised[0].clone()));
    assert_eq!(faults(&rig), [None, Some(Code::Recalling)]);
    rig.cancel(7);
    assert_eq!(
        (faults(&rig), rig.names(first.root().0)),
        ([None, Some(Code::Stale)], vec!["drained".into()])
    );
}
