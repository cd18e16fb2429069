//! Showing a directory as the root, to the holder of a token for it.
//!
//! The two trade inode numbers in each request and answer, so clients need know nothing of it. That
//! only names things. The filesystem's `scope` is what keeps the holder inside.

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::query::Kind as Question;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{FileMap, Inode, OrderState, Outcome, Recalls};

/// The existing inodes that an operation names, and whether it acts on them. If not, it only lets
/// go of them, or has been checked when its lease was taken.
pub fn named_by(kind: &mut Kind) -> (Vec<&mut u64>, bool) {
    let acted_on = match kind {
        Kind::Create(op) => vec![&mut op.parent],
        Kind::Link(op) => vec![&mut op.inode, &mut op.parent],
        Kind::Remove(op) => vec![&mut op.parent],
        Kind::Rename(op) => vec![&mut op.parent, &mut op.new_parent],
        Kind::SetAttributes(op) => vec![&mut op.inode],
        Kind::SetXattr(op) => vec![&mut op.inode],
        Kind::Allocate(op) => vec![&mut op.inode],
        Kind::Commit(op) => op.files.iter_mut().map(|file| &mut file.inode).collect(),
        Kind::CopyRange(op) => vec![&mut op.source, &mut op.target],
        Kind::TakeWriteLease(op) => vec![&mut op.directory],
        Kind::SetExpiry(op) => vec![&mut op.parent],
        Kind::Seal(op) => vec![&mut op.inode],
        Kind::SetQuota(op) => vec![&mut op.directory],
        Kind::SetLock(op) => return (vec![&mut op.inode], !op.unlock),
        Kind::Claim(op) => return (op.open.iter_mut().collect(), false),
        Kind::ReturnWriteLeases(op) => return (op.directories.iter_mut().collect(), false),
        Kind::Succeed(op) => return (op.kept.iter_mut().map(|it| &mut it.inode).collect(), false),
        Kind::Pack(op) => {
            let made =
                op.files.iter_mut().flat_map(|file| &mut file.inode).map(|it| &mut it.parent);
            return (made.chain(op.removals.iter_mut().map(|it| &mut it.parent)).collect(), false);
        }
        Kind::Grant(_)
        | Kind::CloseSession(_)
        | Kind::Withheld(_)
        | Kind::Relocate(_)
        | Kind::Rewrite(_)
        | Kind::Deliver(_)
        | Kind::Forfeit(_)
        | Kind::AcceptLoss(_)
        | Kind::TakeSnapshot(_)
        | Kind::DeleteSnapshot(_)
        | Kind::SetPolicy(_) => Vec::new(),
    };
    (acted_on, true)
}

/// The inode that a question is about.
pub fn subject(question: &mut Question) -> Option<&mut u64> {
    match question {
        Question::Lookup(ask) => Some(&mut ask.parent),
        Question::GetInode(ask) => Some(&mut ask.inode),
        Question::Open(ask) => Some(&mut ask.inode),
        Question::GetMap(ask) => Some(&mut ask.inode),
        Question::GetXattrs(ask) => Some(&mut ask.inode),
        Question::TestLock(ask) => Some(&mut ask.inode),
        Question::GetQuotas(ask) => Some(&mut ask.inode),
        Question::List(ask) => Some(&mut ask.directory),
        Question::Examine(ask) => Some(&mut ask.directory),
        Question::GetUsage(ask) => Some(&mut ask.directory),
        Question::GetSummary(_)
        | Question::ListPromises(_)
        | Question::GetOrder(_)
        | Question::ListExpiries(_)
        | Question::ListSnapshots(_)
        | Question::ListPolicies(_)
        | Question::ListOwners(_)
        | Question::ListQuotas(_)
        | Question::GetGarbage(_)
        | Question::Judge(_)
        | Question::ListStripes(_)
        | Question::GetStripe(_)
        | Question::ListCandidates(_)
        | Question::ListReferences(_)
        | Question::GetScrubMark(_)
        | Question::ListReceipts(_) => None,
    }
}

/// The directory that stands for the root.
#[derive(Clone, Copy)]
pub struct Root(pub InodeId);

impl Root {
    fn trade(self, id: &mut u64) {
        let other = match InodeId(*id).live() {
            InodeId::ROOT => self.0,
            live if live == self.0 => InodeId::ROOT,
            _ => return,
        };
        *id = other.in_snapshot(InodeId(*id).tag().unwrap_or(0)).0;
    }

    fn trade_all<'a>(self, ids: impl IntoIterator<Item = &'a mut u64>) {
        ids.into_iter().for_each(|id| self.trade(id));
    }

    pub fn read_request(self, ask: &mut Ask) {
        match ask {
            Ask::Query(query) => self.trade_all(query.kind.as_mut().and_then(subject)),
            Ask::Batch(batch) => {
                let kinds = batch.operations.iter_mut().flat_map(|operation| &mut operation.kind);
                self.trade_all(kinds.flat_map(|kind| named_by(kind).0));
            }
            _ => {}
        }
    }

    pub fn write_answer(self, answer: &mut Answer) {
        match answer {
            Answer::Inode(inode) => self.inodes([inode]),
            Answer::Map(map) => self.maps([map]),
            Answer::Found(found) => {
                self.inodes(&mut found.directory);
                self.maps(&mut found.map);
            }
            Answer::Listing(listing) => {
                self.inodes(&mut listing.directory);
                self.maps(listing.entries.iter_mut().flat_map(|listed| &mut listed.map));
            }
            Answer::Outcomes(all) => all.outcomes.iter_mut().for_each(|it| self.outcome(it)),
            Answer::Recalls(recalls) => self.recalls(recalls),
            Answer::Renewal(renewal) => {
                renewal.recalls.iter_mut().for_each(|recalls| self.recalls(recalls));
                renewal.order.iter_mut().for_each(|order| self.order(order));
            }
            Answer::OrderState(order) => self.order(order),
            Answer::Expiries(page) => {
                self.trade_all(page.expiries.iter_mut().map(|it| &mut it.parent))
            }
            Answer::Accounts(page) => {
                let quotas = page.accounts.iter_mut().flat_map(|account| &mut account.quota);
                self.trade_all(quotas.map(|quota| &mut quota.directory));
            }
            _ => {}
        }
    }

    fn inodes<'a>(self, inodes: impl IntoIterator<Item = &'a mut Inode>) {
        for inode in inodes {
            self.trade_all([&mut inode.id, &mut inode.parent]);
            if InodeId(inode.id).live() == InodeId::ROOT {
                let is_frozen = InodeId(inode.id).is_frozen();
                inode.parent = if is_frozen { InodeId::SNAPSHOTS } else { InodeId::ROOT }.0;
            }
        }
    }

    fn maps<'a>(self, maps: impl IntoIterator<Item = &'a mut FileMap>) {
        self.inodes(maps.into_iter().flat_map(|map| &mut map.inode));
    }

    fn outcome(self, outcome: &mut Outcome) {
        self.inodes(
            outcome.inodes.iter_mut().chain(&mut outcome.changed).chain(&mut outcome.locked),
        );
        self.trade_all(outcome.names.iter_mut().map(|naming| &mut naming.directory));
        self.trade_all(outcome.applied.iter_mut().map(|applied| &mut applied.inode));
        self.trade_all(outcome.succession.iter_mut().flat_map(|it| &mut it.leased));
        self.trade_all(&mut outcome.claimed);
    }

    fn recalls(self, recalls: &mut Recalls) {
        self.trade_all(recalls.recalls.iter_mut().map(|recall| &mut recall.subject));
    }

    fn order(self, order: &mut OrderState) {
        self.trade_all(order.cancellation.iter_mut().flat_map(|it| &mut it.directories));
    }
}
