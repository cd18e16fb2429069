//! Taking answers into the cache, unless a recall or a later change has overtaken them.

use std::collections::BTreeMap;

use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Entry, FileMap, Inode, Outcome, Pack, PackedRemoval, Query, query};

use super::{Cache, State};

/// An answer that takes longer than this many disturbances, or up to twice as many, is not kept.
const GENERATION: usize = 8192;

/// When a request was sent, among the cache's disturbances.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

#[derive(Default)]
pub(super) struct Disturbances {
    now: Moment,
    /// Nothing is remembered from before this.
    floor: Moment,
    newer_since: Moment,
    /// The newer generation, and the older.
    recent: [BTreeMap<u64, Disturbance>; 2],
}

#[derive(Default)]
struct Disturbance {
    recalled: Moment,
    /// The newest that this client's own operations have left.
    version: u64,
}

impl Disturbances {
    pub fn everything(&mut self) {
        let now = Moment(self.now.0 + 1);
        *self = Self { now, floor: now, newer_since: now, ..Self::default() };
    }

    fn note(&mut self, id: u64) -> &mut Disturbance {
        if self.recent[0].len() >= GENERATION {
            self.recent[1] = std::mem::take(&mut self.recent[0]);
            self.floor = std::mem::replace(&mut self.newer_since, self.now);
        }
        self.now.0 += 1;
        self.recent[0].entry(id).or_default()
    }

    pub fn recall(&mut self, id: u64) {
        self.note(id).recalled = Moment(self.now.0 + 1);
    }

    fn change(&mut self, inode: &Inode) {
        let noted = self.note(inode.id);
        noted.version = noted.version.max(inode.version);
    }

    fn overtook(&self, asked: Moment, inode: &Inode) -> bool {
        let of = |id| self.recent.iter().filter_map(move |generation| generation.get(&id));
        asked < self.floor
            || of(inode.id).any(|it| it.recalled > asked || it.version > inode.version)
            || of(inode.cover()).any(|it| it.recalled > asked)
    }
}

impl State {
    /// Returns whether the inode was kept.
    fn offer(&mut self, asked: Moment, inode: &Inode, map: Option<&FileMap>) -> bool {
        let is_good = inode.lease != 0
            && inode.lease == self.progress.epoch
            && !self.suspended
            && !self.disturbances.overtook(asked, inode)
            && self.store.get(inode.id).is_none_or(|kept| kept.version <= inode.version);
        if is_good {
            self.store.keep(inode, map);
        }
        is_good
    }

    fn offer_map(&mut self, asked: Moment, map: Option<&FileMap>) {
        if let Some(inode) = map.and_then(|map| map.inode.as_ref()) {
            self.offer(asked, inode, map);
        }
    }

    /// The directory's id, if its names may be kept too.
    fn offer_directory(&mut self, asked: Moment, directory: Option<&Inode>) -> Option<u64> {
        directory.filter(|inode| self.offer(asked, inode, None)).map(|inode| inode.id)
    }

    fn remove_packed(&mut self, removal: &PackedRemoval, version: u64) {
        self.store.forget(removal.inode);
        self.disturbances.change(&Inode { id: removal.inode, version, ..Inode::default() });
        if self.store.get(removal.parent).is_some() {
            self.store
                .name(removal.parent, &Entry { name: removal.name.clone(), ..Entry::default() });
        }
    }

    /// Each file was given the next cursor of its directory.
    fn add_pack(&mut self, asked: Moment, pack: &Pack, directories: &[Inode]) {
        let mut places: BTreeMap<u64, (&Inode, u64)> =
            directories.iter().map(|it| (it.id, (it, it.last_cursor + 1))).collect();
        let stripes: BTreeMap<_, _> = pack.stripes.iter().map(|it| (it.id, it)).collect();
        for file in pack.files.iter().rev() {
            let Some((directory, cursor)) = places.get_mut(&file.attributes().parent) else {
                continue;
            };
            *cursor -= 1;
            if self.store.get(directory.id).is_none() {
                continue;
            }
            let (inode, extent) = file.recorded(directory.version);
            let entry = Entry { name: file.name.clone(), inode: inode.id, cursor: *cursor };
            self.store.name(directory.id, &entry);
            let map = FileMap {
                inode: Some(Inode { lease: directory.lease, ..inode }),
                start: 0,
                end: u64::MAX,
                stripes: extent.iter().map(|extent| stripes[&extent.stripe].clone()).collect(),
                extents: extent.into_iter().collect(),
            };
            self.offer_map(asked, Some(&map));
        }
    }
}

impl Cache {
    /// To be taken just before a request is sent.
    pub fn moment(&self) -> Moment {
        self.state.lock().disturbances.now
    }

    pub fn take_answer(&self, asked: Moment, query: &Query, answer: &Answer) {
        let mut state = self.state.lock();
        match (&query.kind, answer) {
            (_, Answer::Inode(inode)) => _ = state.offer(asked, inode, None),
            (_, Answer::Map(map)) => state.offer_map(asked, Some(map)),
            (Some(query::Kind::Lookup(lookup)), Answer::Found(found)) => {
                if let Some(directory) = state.offer_directory(asked, found.directory.as_ref()) {
                    let free = || Entry { name: lookup.name.clone(), ..Entry::default() };
                    state.store.name(directory, &found.entry.clone().unwrap_or_else(free));
                }
                state.offer_map(asked, found.map.as_ref());
            }
            (Some(query::Kind::List(list)), Answer::Listing(listing)) => {
                if let Some(directory) = state.offer_directory(asked, listing.directory.as_ref()) {
                    let entries = listing.entries.iter().flat_map(|listed| &listed.entry);
                    entries.clone().for_each(|entry| state.store.name(directory, entry));
                    let last = entries.map(|entry| entry.cursor).next_back().unwrap_or(list.after);
                    state.store.mark_listed(
                        directory,
                        list.after,
                        (!listing.complete).then_some(last),
                    );
                }
                listing.entries.iter().for_each(|it| state.offer_map(asked, it.map.as_ref()));
            }
            _ => {}
        }
        state.store.trim(self.limit_files);
    }

    /// A batch's outcomes must be given in order.
    pub fn take_outcome(&self, asked: Moment, kind: &Kind, outcome: &Outcome) {
        let mut state = self.state.lock();
        for inode in outcome.inodes.iter().chain(&outcome.changed) {
            if !state.offer(asked, inode, None) {
                state.store.forget(inode.id);
            }
            state.disturbances.change(inode);
        }
        for naming in &outcome.names {
            if let Some(entry) = &naming.entry
                && state.store.get(naming.directory).is_some()
            {
                state.store.name(naming.directory, entry);
            }
        }
        if let Kind::Pack(pack) = kind {
            state.add_pack(asked, pack, &outcome.changed);
            let version = outcome.changed.first().map_or(u64::MAX, |directory| directory.version);
            pack.removals.iter().for_each(|removal| state.remove_packed(removal, version));
        }
        state.store.trim(self.limit_files);
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::mode;

    use super::*;

    fn file(version: u64) -> Inode {
        Inode { id: 20, parent: 9, mode: mode::FILE, links: 1, version, ..Inode::default() }
    }

    #[test]
    fn an_answer_is_overtaken_by_a_recall_of_it_or_its_cover_and_by_a_newer_outcome() {
        for recalled in [20, 9] {
            let mut noted = Disturbances::default();
            let before = noted.now;
            noted.recall(77);
            assert!(!noted.overtook(before, &file(1)));
            noted.recall(recalled);
            assert!(noted.overtook(before, &file(1)) && !noted.overtook(noted.now, &file(1)));
        }
        let mut noted = Disturbances::default();
        noted.change(&file(5));
        assert_eq!([4, 5].map(|it| noted.overtook(Moment(0), &file(it))), [true, false]);
    }

    #[test]
    fn a_disturbance_that_has_been_forgotten_still_counts() {
        let mut noted = Disturbances::default();
        let before = noted.now;
        noted.recall(20);
        for id in 100..100 + 3 * GENERATION as u64 {
            let recent = noted.now;
            noted.recall(id);
            assert!(noted.overtook(before, &file(1)) && !noted.overtook(recent, &file(1)));
        }
        assert!(noted.recent.iter().all(|generation| generation.len() <= GENERATION));
    }
}
