//! The cached names, attributes and maps, grouped by the subject of the lease that covers them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::Arc;

use prost::Message;
use sluicefs_proto::limits::{FIRST_CURSOR, MAX_LISTING_ENTRIES};
use sluicefs_proto::message::{Entry, FileMap, Inode, Listed};

/// A map with more extents than this is not kept.
const MAX_EXTENTS: usize = 4;
/// Lookups that miss before a directory's first page is fetched, before each later one, and before
/// one is asked for again.
const MISSES_FOR_PAGE: [u32; 3] = [2, 8, 256];
/// Lookups may fetch this many entries more than they have earned. A shuffled epoch of more files
/// than the cache holds would otherwise fetch a page for every few.
const MAX_DEBT_ENTRIES: u64 = 1 << 17;
/// What a file that is found here earns, and what a miss does.
const HIT_ENTRIES: u64 = 8;
const MISS_ENTRIES: u64 = 2;
/// An inode with a long ACL or target counts as one for each this many bytes.
const ENCODED_BYTES: usize = 200;
/// How many directories are fetched ahead of a walk, and how many entries are searched for the next.
const WALK_AHEAD: usize = 4;
const WALK_SEARCH: usize = 64;
/// The `listed_through` of a directory whose entries are all known.
const ALL: u64 = u64::MAX;

/// Nothing may depend on the order of its hash maps, or a simulation would not repeat.
#[derive(Default)]
pub struct Store {
    subjects: HashMap<u64, Subject>,
    inodes: HashMap<u64, Cached>,
    names: usize,
    encoded_bytes: usize,
    uses: u64,
    debt_entries: u64,
}

pub struct Cached {
    pub cover: u64,
    pub version: u64,
    /// A `FileMap`, which is a third of the size when encoded.
    encoded: Box<[u8]>,
}

/// The part of a `FileMap` that most callers want.
#[derive(Message)]
struct Attributes {
    #[prost(message, required, tag = "1")]
    inode: Inode,
}

#[derive(Default)]
struct Subject {
    covered: BTreeSet<u64>,
    /// Inode and cursor. Inode zero stands for a name that is known to be free.
    names: HashMap<Arc<[u8]>, (u64, u64)>,
    /// Name and inode.
    by_cursor: BTreeMap<u64, (Arc<[u8]>, u64)>,
    /// Every entry up to this cursor is known.
    listed_through: u64,
    misses: u32,
    page_asked: Option<u64>,
    /// How many of its directories have been listed, and the cursor up to which they have been
    /// fetched ahead.
    children_listed: usize,
    walked_through: u64,
    used: u64,
}

impl Cached {
    pub fn map(&self) -> FileMap {
        FileMap::decode(&*self.encoded).expect("it was encoded here")
    }

    pub fn inode(&self) -> Inode {
        Attributes::decode(&*self.encoded).expect("it was encoded here").inode
    }
}

impl Store {
    pub fn get(&self, id: u64) -> Option<&Cached> {
        self.inodes.get(&id)
    }

    fn subject(&mut self, id: u64) -> &mut Subject {
        self.uses += 1;
        let subject = self.subjects.entry(id).or_default();
        subject.used = self.uses;
        subject
    }

    /// Keeps the attributes, and `map` if that is whole and short. An earlier map of the same data
    /// stays.
    pub fn keep(&mut self, inode: &Inode, map: Option<&FileMap>) {
        let is_whole = |map: &&FileMap| (map.start, map.end) == (0, u64::MAX);
        let encoded = match map.filter(is_whole).filter(|map| map.extents.len() <= MAX_EXTENTS) {
            Some(map) => map.encode_to_vec(),
            None => {
                let same_data = |old: &FileMap| {
                    old.inode.as_ref().is_some_and(|old| old.data_version == inode.data_version)
                };
                let old = self.get(inode.id).map(Cached::map).filter(same_data);
                FileMap { inode: Some(inode.clone()), ..old.unwrap_or_default() }.encode_to_vec()
            }
        };
        let (id, cover) = (inode.id, inode.cover());
        self.encoded_bytes += encoded.len();
        let old = self
            .inodes
            .insert(id, Cached { cover, version: inode.version, encoded: encoded.into() });
        self.encoded_bytes -= old.as_ref().map_or(0, |old| old.encoded.len());
        if let Some(old) = old.filter(|old| old.cover != cover) {
            self.uncover(old.cover, id);
        }
        let subject = self.subject(cover);
        subject.covered.insert(id);
        // It has never had an entry.
        if inode.is_directory() && inode.last_cursor < FIRST_CURSOR {
            subject.listed_through = ALL;
        }
    }

    fn remove(&mut self, id: u64) -> Option<Cached> {
        self.inodes.remove(&id).inspect(|old| self.encoded_bytes -= old.encoded.len())
    }

    fn uncover(&mut self, cover: u64, id: u64) {
        let Some(subject) = self.subjects.get_mut(&cover) else { return };
        subject.covered.remove(&id);
        if subject.covered.is_empty() && subject.names.is_empty() {
            self.subjects.remove(&cover);
        }
    }

    /// Drops the inode and, if it is a subject, all that it covers.
    pub fn forget(&mut self, id: u64) {
        if let Some(subject) = self.subjects.remove(&id) {
            self.names -= subject.names.len();
            subject.covered.iter().for_each(|id| _ = self.remove(*id));
        }
        if let Some(old) = self.remove(id) {
            self.uncover(old.cover, id);
        }
    }

    /// What the name is, if that is known. Zero means that it is free.
    pub fn find(&mut self, directory: u64, name: &[u8]) -> Option<u64> {
        let subject = self.subjects.get_mut(&directory)?;
        self.uses += 1;
        subject.used = self.uses;
        let known = subject.names.get(name).map(|&(inode, _)| inode);
        known.or((subject.listed_through == ALL).then_some(0))
    }

    /// An entry with inode zero says that the name is free.
    pub fn name(&mut self, directory: u64, entry: &Entry) {
        let subject = self.subject(directory);
        let before = subject.names.len();
        if let Some((_, cursor)) = subject.names.remove(entry.name.as_slice()) {
            subject.by_cursor.remove(&cursor);
        }
        let name = Arc::from(entry.name.as_slice());
        if entry.inode != 0 {
            subject.by_cursor.insert(entry.cursor, (Arc::clone(&name), entry.inode));
            subject.names.insert(name, (entry.inode, entry.cursor));
        } else if subject.listed_through != ALL {
            subject.names.insert(name, (0, 0));
        }
        let after = subject.names.len();
        // Only names count against the limit, so a directory that is emptied must not keep its room.
        if subject.names.capacity() > 4 * after + 8 {
            subject.names.shrink_to(2 * after);
        }
        self.names = self.names + after - before;
    }

    /// Notes that every entry after one cursor is known, up to another or to the end.
    pub fn mark_listed(&mut self, directory: u64, after: u64, through: Option<u64>) {
        let subject = self.subject(directory);
        if after <= subject.listed_through.max(FIRST_CURSOR - 1) {
            subject.listed_through = subject.listed_through.max(through.unwrap_or(ALL));
        }
    }

    /// Whether a page that follows this cursor would add to what is known without a gap.
    pub fn would_extend(&self, directory: u64, after: u64) -> bool {
        let through = self.subjects.get(&directory).map_or(0, |subject| subject.listed_through);
        through.max(FIRST_CURSOR - 1) == after.max(FIRST_CURSOR - 1)
    }

    /// Up to `limit` entries, and whether they are the last. `None` unless `inode` gives each one.
    pub fn list(
        &self,
        directory: u64,
        (after, limit): (u64, usize),
        inode: impl Fn(u64) -> Option<Inode>,
    ) -> Option<(Vec<Listed>, bool)> {
        let subject = self.subjects.get(&directory)?;
        let through = Some(subject.listed_through).filter(|&through| through > after)?;
        let mut known = subject.by_cursor.range((Bound::Excluded(after), Bound::Included(through)));
        let listed = |(&cursor, (name, id)): (&u64, &(Arc<[u8]>, u64))| {
            let entry = Entry { name: name.to_vec(), inode: *id, cursor };
            let map = FileMap { inode: Some(inode(entry.inode)?), ..FileMap::default() };
            Some(Listed { entry: Some(entry), map: Some(map) })
        };
        let entries: Vec<Listed> = known.by_ref().take(limit).map(listed).collect::<Option<_>>()?;
        let complete = through == ALL && known.next().is_none();
        (complete || !entries.is_empty()).then_some((entries, complete))
    }

    /// Counts a page of a listing. Returns the next one, if that will soon be wanted, and the first
    /// of some siblings if they are being listed in turn.
    pub fn pages_ahead(&mut self, directory: &Inode, after: u64) -> Vec<(u64, u64)> {
        let through =
            |store: &Self, id| store.subjects.get(&id).map_or(ALL, |it| it.listed_through);
        let known = through(self, directory.id);
        let is_near = (after.saturating_add(1)..=after.saturating_add(MAX_LISTING_ENTRIES.into()))
            .contains(&known);
        let mut pages =
            Vec::from_iter((after > 0 && known != ALL && is_near).then_some((directory.id, known)));
        let Some(parent) = self.subjects.get(&directory.parent).filter(|_| after == 0) else {
            return pages;
        };
        let wanted = [0, WALK_AHEAD].get(parent.children_listed).copied().unwrap_or(1);
        let mut walked_through = parent.walked_through;
        for (&cursor, &(_, id)) in parent.by_cursor.range(walked_through + 1..).take(WALK_SEARCH) {
            if pages.len() == wanted {
                break;
            }
            let is_unlisted =
                through(self, id) == 0 && self.get(id).is_some_and(|it| it.inode().is_directory());
            pages.extend(is_unlisted.then_some((id, 0)));
            walked_through = cursor;
        }
        let parent = self.subject(directory.parent);
        (parent.children_listed, parent.walked_through) =
            (parent.children_listed + 1, walked_through);
        pages
    }

    pub fn count_hit(&mut self) {
        self.debt_entries = self.debt_entries.saturating_sub(HIT_ENTRIES);
    }

    /// Counts a lookup that missed. Once enough have, it returns the cursor to list from.
    pub fn count_miss(&mut self, directory: &Inode) -> Option<u64> {
        self.debt_entries = self.debt_entries.saturating_sub(MISS_ENTRIES);
        let subject = self.subjects.get_mut(&directory.id).filter(|it| it.listed_through != ALL)?;
        let [first, next, again] = MISSES_FOR_PAGE;
        let needed = match subject.page_asked {
            None => first,
            Some(asked) if asked < subject.listed_through => next,
            Some(_) => again,
        };
        subject.misses += 1;
        (subject.misses >= needed && self.debt_entries < MAX_DEBT_ENTRIES).then(|| {
            let unlisted = directory.last_cursor.saturating_sub(subject.listed_through);
            self.debt_entries += unlisted.min(MAX_LISTING_ENTRIES.into());
            (subject.misses, subject.page_asked) = (0, Some(subject.listed_through));
            subject.listed_through
        })
    }

    /// Past `limit` names or inodes, drops the subjects that were used longest ago.
    pub fn trim(&mut self, limit: usize) {
        let size = |store: &Self| {
            store.names.max(store.inodes.len()).max(store.encoded_bytes / ENCODED_BYTES)
        };
        if size(self) <= limit {
            return;
        }
        let mut by_use: Vec<_> = self.subjects.iter().map(|(&id, it)| (it.used, id)).collect();
        by_use.sort_unstable();
        for (_, id) in by_use {
            if size(self) <= limit - limit / 8 {
                break;
            }
            self.forget(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::mode;

    use super::*;

    fn add_file(store: &mut Store, parent: u64, cursor: u64) {
        let id = parent * 100 + cursor;
        store.keep(&Inode { id, parent, mode: mode::FILE, links: 1, ..Inode::default() }, None);
        store.name(parent, &Entry { name: cursor.to_string().into(), inode: id, cursor });
    }

    #[test]
    fn a_name_is_known_to_be_free_only_once_every_page_is_in() {
        let mut store = Store::default();
        (3..7).for_each(|cursor| add_file(&mut store, 1, cursor));
        store.mark_listed(1, 4, None);
        assert_eq!((store.find(1, b"5"), store.find(1, b"x")), (Some(105), None));
        store.mark_listed(1, 0, Some(4));
        let page = |store: &Store, after| {
            let listed = store.list(1, (after, 3), |id| store.get(id).map(Cached::inode));
            listed.map(|(entries, complete)| (entries.len(), complete))
        };
        assert_eq!([page(&store, 0), page(&store, 4)], [Some((2, false)), None]);
        store.mark_listed(1, 4, None);
        assert_eq!([page(&store, 0), page(&store, 5)], [Some((3, false)), Some((1, true))]);
        assert_eq!(store.find(1, b"x"), Some(0));
        store.forget(104);
        assert_eq!(page(&store, 0), None);
    }

    #[test]
    fn a_directory_that_is_emptied_gives_its_room_back() {
        let mut store = Store::default();
        (3..5000).for_each(|cursor| add_file(&mut store, 1, cursor));
        store.mark_listed(1, 0, None);
        for cursor in 3..5000 {
            store.name(1, &Entry { name: cursor.to_string().into(), ..Entry::default() });
        }
        assert_eq!(store.names, 0);
        assert!(store.subjects[&1].names.capacity() <= 8);
    }

    #[test]
    fn a_second_directory_that_is_listed_starts_a_walk_of_its_siblings() {
        let mut store = Store::default();
        let folder = |id| Inode {
            id,
            parent: 1,
            mode: mode::DIRECTORY,
            links: 2,
            last_cursor: 9,
            ..Inode::default()
        };
        add_file(&mut store, 1, 3);
        for id in 10..20 {
            store.keep(&folder(id), None);
            store.name(1, &Entry { name: id.to_string().into(), inode: id, cursor: id });
        }
        let mut list = |id| {
            store.mark_listed(id, 0, None);
            store.pages_ahead(&folder(id), 0).into_iter().map(|(id, _)| id).collect::<Vec<_>>()
        };
        assert_eq!([list(10), list(11), list(12)], [vec![], vec![12, 13, 14, 15], vec![16]]);
    }

    #[test]
    fn lookups_fetch_pages_only_while_those_are_used() {
        let pages = |hits_each| {
            let mut store = Store::default();
            let fetched = (10..10_010).filter(|&id| {
                let folder =
                    Inode { id, mode: mode::DIRECTORY, last_cursor: 1000, ..Inode::default() };
                store.keep(&folder, None);
                let page = (0..2).find_map(|_| store.count_miss(&folder));
                page.inspect(|_| (0..hits_each).for_each(|_| store.count_hit())).is_some()
            });
            fetched.count()
        };
        // What 20,000 misses earn, and the debt.
        assert_eq!(pages(0), 40 + 132);
        assert_eq!(pages(125), 10_000);
    }

    #[test]
    fn the_directory_that_was_used_longest_ago_makes_way_with_its_files() {
        let mut store = Store::default();
        (1..=3).for_each(|parent| (3..13).for_each(|cursor| add_file(&mut store, parent, cursor)));
        store.find(1, b"3");
        store.trim(25);
        assert_eq!([103, 203, 303].map(|id| store.get(id).is_some()), [true, false, true]);
        assert_eq!((store.names, store.inodes.len(), store.subjects.len()), (20, 20, 2));
    }
}
