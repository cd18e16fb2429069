//! The state machine on rows in memory. The rig audits the rows after every entry, and checks that
//! a refused operation changed none of them.

mod batches;
mod examine;
mod expiries;
mod extents;
mod links;
mod listings;
mod model;
mod names;
mod order;
mod orphans;
mod packs;
mod permissions;
mod policies;
mod snapshots;
mod usage;

use prost::Message;
use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::filesystem_command::Change;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::query::Kind as Question;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::*;

use super::audit::audit;
use super::{apply, keys};
use crate::refusal::into_answer;
use crate::service::decode_answer;
use crate::table::Table;
use crate::table::tests::MemoryRows;

type Answered<T> = Result<T, Code>;

const ROOT: u64 = InodeId::ROOT.0;
const PROTECTION: Protection = Protection::copies(3);
/// The devices of the only set.
const DEVICES: [u64; 3] = [11, 12, 13];
const CHUNK_BYTES: u32 = 4096;

static SUPERUSER: Caller = Caller { uid: 0, gid: 0, groups: Vec::new(), request: 0 };
/// Owns the root directory.
static ALICE: Caller = Caller { uid: 1000, gid: 100, groups: Vec::new(), request: 0 };
/// In Alice's group.
static BOB: Caller = Caller { uid: 1001, gid: 100, groups: Vec::new(), request: 0 };
static CAROL: Caller = Caller { uid: 1002, gid: 200, groups: Vec::new(), request: 0 };

/// A filesystem with one session, through which `caller` acts.
struct Rig {
    rows: MemoryRows,
    index: u64,
    caller: Caller,
    session: Session,
    last_sequence: u64,
    last_inode: u64,
    last_stripe: u64,
    /// The last that it has heard of.
    cancellation: u64,
    scope: Option<Scope>,
}

fn typed<T: TryFrom<Answer, Error = Failure>>(answer: Answer) -> Answered<T> {
    T::try_from(answer).map_err(|failure| failure.code())
}

fn remove(parent: u64, name: &str, directory: bool) -> Kind {
    Kind::Remove(Remove { parent, name: name.into(), directory })
}

fn rename((parent, name): (u64, &str), (new_parent, new_name): (u64, &str)) -> Rename {
    Rename { parent, name: name.into(), new_parent, new_name: new_name.into(), ..Rename::default() }
}

impl Rig {
    fn new() -> Self {
        Self::with_quota(0)
    }

    fn with_quota(quota_bytes: u64) -> Self {
        let mut rig = Self {
            rows: MemoryRows::default(),
            index: 0,
            caller: ALICE.clone(),
            session: Session::default(),
            last_sequence: 0,
            last_inode: 0,
            last_stripe: 0,
            cancellation: 0,
            scope: None,
        };
        rig.apply(Change::Found(Filesystem {
            protection: Some(PROTECTION),
            quota_bytes,
            first_sets: vec![Set { id: 1, devices: DEVICES.into() }],
            root_uid: ALICE.uid,
            root_gid: ALICE.gid,
            feature_level: sluicefs_proto::limits::FEATURE_LEVEL,
            ..Filesystem::default()
        }));
        rig.session = rig.open_session(1);
        (rig.last_inode, rig.last_stripe) =
            (rig.session.inode_ranges[0], rig.session.stripe_ranges[0]);
        rig
    }

    fn by(&mut self, caller: &Caller) -> &mut Self {
        self.caller = caller.clone();
        self
    }

    /// The leader's time for the newest entry.
    fn now_ns(&self) -> i64 {
        i64::try_from(self.index).unwrap() * 1000
    }

    fn apply(&mut self, change: Change) -> Answer {
        self.index += 1;
        let command = FilesystemCommand { unix_ns: self.now_ns(), change: Some(change) };
        let reply = apply(&mut self.rows, self.index, &command.encode_to_vec()).unwrap();
        audit(&self.rows).unwrap();
        decode_answer(&reply)
    }

    fn open_session(&mut self, nonce: u64) -> Session {
        typed(self.apply(Change::OpenSession(OpenSession { nonce, ..OpenSession::default() })))
            .unwrap()
    }

    /// The next batch of the rig's session. It settles all before it.
    fn batch(&mut self, kinds: impl IntoIterator<Item = Kind>) -> Batch {
        self.last_sequence += 1;
        let operation = |kind| Operation {
            caller: Some(self.caller.clone()),
            kind: Some(kind),
            cancellation: self.cancellation,
            audit: None,
        };
        Batch {
            session: self.session.id,
            sequence: self.last_sequence,
            settled_below: self.last_sequence,
            stripe_floor: 0,
            kept: 0,
            scope: self.scope,
            operations: kinds.into_iter().map(operation).collect(),
        }
    }

    fn submit(&mut self, batch: &Batch) -> Answered<Vec<Answered<Outcome>>> {
        let Outcomes { outcomes, .. } = typed(self.apply(Change::Batch(batch.clone())))?;
        let split = |outcome: Outcome| match &outcome.failure {
            Some(failure) => Err(failure.code()),
            None => Ok(outcome),
        };
        Ok(outcomes.into_iter().map(split).collect())
    }

    /// The rows, without the sessions and their replies, which even a refused batch changes.
    fn contents(&self) -> MemoryRows {
        let mut rows = self.rows.clone();
        rows.0.retain(|key, _| !matches!(key[0], b's' | b'y'));
        rows
    }

    fn run(&mut self, kind: Kind) -> Answered<Outcome> {
        let (before, batch) = (self.contents(), self.batch([kind]));
        let outcome = self.submit(&batch)?.remove(0);
        assert!(outcome.is_ok() || self.contents() == before, "{outcome:?} changed the rows");
        outcome
    }

    fn ask<T: TryFrom<Answer, Error = Failure>>(&self, question: Question) -> Answered<T> {
        let query = Query {
            snapshot_epoch: 0,
            caller: Some(self.caller.clone()),
            kind: Some(question),
            session: self.session.id,
        };
        typed(into_answer(super::query::answer(&self.rows, query)).unwrap())
    }

    fn creation(&mut self, parent: u64, name: &str, mode: u32) -> Create {
        self.last_inode += 1;
        Create { parent, name: name.into(), inode: self.last_inode, mode, ..Create::default() }
    }

    fn create(&mut self, parent: u64, name: &str, mode: u32) -> Answered<Inode> {
        let create = self.creation(parent, name, mode);
        Ok(self.run(Kind::Create(create))?.inodes.remove(0))
    }

    fn file(&mut self, parent: u64, name: &str) -> u64 {
        self.create(parent, name, mode::FILE | 0o644).unwrap().id
    }

    fn directory(&mut self, parent: u64, name: &str) -> u64 {
        self.create(parent, name, mode::DIRECTORY | 0o755).unwrap().id
    }

    fn unlink(&mut self, parent: u64, name: &str) -> Answered<()> {
        self.run(remove(parent, name, false)).map(drop)
    }

    fn rmdir(&mut self, parent: u64, name: &str) -> Answered<()> {
        self.run(remove(parent, name, true)).map(drop)
    }

    fn rename(&mut self, from: (u64, &str), to: (u64, &str)) -> Answered<()> {
        self.run(Kind::Rename(rename(from, to))).map(drop)
    }

    fn set(&mut self, inode: u64, fill: impl FnOnce(&mut SetAttributes)) -> Answered<Inode> {
        let mut changes = SetAttributes { inode, ..SetAttributes::default() };
        fill(&mut changes);
        Ok(self.run(Kind::SetAttributes(changes))?.inodes.remove(0))
    }

    fn chmod(&mut self, inode: u64, mode: u32) -> Answered<Inode> {
        self.set(inode, |set| set.mode = Some(mode))
    }

    fn truncate(&mut self, inode: u64, size: u64) -> Answered<Inode> {
        self.set(inode, |set| set.size = Some(size))
    }

    /// A new stripe that holds the writes, given as offset and length, end to end.
    fn commit(&mut self, inode: u64, ranges: &[(Option<u64>, u32)]) -> Commit {
        let (mut writes, mut stripe_offset) = (Vec::new(), 0);
        for &(offset, length) in ranges {
            writes.push(Write { offset, stripe_offset, length });
            stripe_offset += length;
        }
        self.last_stripe += 1;
        let chunks = stripe_offset.div_ceil(CHUNK_BYTES) as usize;
        let stripe = Stripe {
            id: self.last_stripe,
            length: stripe_offset,
            chunk_bytes: CHUNK_BYTES,
            protection: Some(PROTECTION),
            chunks: vec![Chunk { set: 1, stored_on: 0b111, ..Chunk::default() }; chunks],
            ..Stripe::default()
        };
        Commit { stripe: Some(stripe), files: vec![FileWrites { inode, writes, mtime_ns: 7 }] }
    }

    /// Returns the new stripe.
    fn write(&mut self, inode: u64, offset: u64, length: u32) -> Answered<u64> {
        let commit = self.commit(inode, &[(Some(offset), length)]);
        self.run(Kind::Commit(commit)).map(|_| self.last_stripe)
    }

    fn stat(&self, inode: u64) -> Answered<Inode> {
        self.ask(Question::GetInode(GetInode { inode }))
    }

    fn lookup(&self, parent: u64, name: &str) -> Answered<u64> {
        let found: Box<Found> = self.ask(Question::Lookup(Lookup { parent, name: name.into() }))?;
        Ok(found.entry.ok_or(Code::NotFound)?.inode)
    }

    fn list(&self, directory: u64, after: u64, limit: u32) -> Answered<Listing> {
        self.ask(Question::List(List {
            directory,
            after,
            limit,
            with_maps: true,
            is_speculative: false,
        }))
    }

    fn names(&self, directory: u64) -> Vec<String> {
        names_in(&self.list(directory, 0, u32::MAX).unwrap())
    }

    /// All of them, from as many pages as it takes.
    fn extents(&self, inode: u64) -> Vec<Extent> {
        let (mut extents, mut offset) = (Vec::new(), 0);
        while offset < u64::MAX {
            let map: FileMap = self.ask(Question::GetMap(GetMap { inode, offset })).unwrap();
            extents.extend(map.extents);
            offset = map.end;
        }
        extents
    }

    fn garbage(&self) -> Garbage {
        self.ask(Question::GetGarbage(GetGarbage {})).unwrap()
    }

    fn dead_stripes(&self) -> Vec<u64> {
        self.garbage().dead.iter().map(|stripe| stripe.id).collect()
    }

    /// Has the session say that it has seen the whole log, and has these open.
    fn claim(&mut self, session: u64, open: &[u64]) -> Vec<u64> {
        let claim = Kind::Claim(Claim { passed: self.index, open: open.into() });
        let batch = Batch { session, ..self.batch([claim]) };
        self.submit(&batch).unwrap().remove(0).unwrap().claimed
    }

    fn reap(&mut self) {
        self.apply(Change::Upkeep(Upkeep { reap: true, ..Upkeep::default() }));
    }

    /// Bytes and files beneath the directory.
    fn tree_usage(&self, directory: u64) -> (u64, u64) {
        let usage = self.rows.read(&keys::tree_usage(directory)).unwrap().unwrap_or_default();
        (usage.bytes, usage.files)
    }
}

fn names_in(listing: &Listing) -> Vec<String> {
    let entries = listing.entries.iter().flat_map(|listed| &listed.entry);
    entries.map(|entry| String::from_utf8(entry.name.clone()).unwrap()).collect()
}
