//! What one chunk needs: where it should be, and which shards must be put for that.

use std::collections::BTreeMap;

use sluicefs_proto::message::{Chunk, Form, Protection, SetState, Summary};
use sluicefs_proto::standing::Standings;

/// A filesystem's sets and their devices, at one moment.
pub struct Situation<'a> {
    pub protection: Protection,
    pub standings: &'a Standings,
    sets: BTreeMap<u32, &'a SetState>,
}

/// What is known to be wrong with a chunk, beyond what its record says.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// A bit for each place whose shard is bad.
    pub bad: u32,
    /// Devices that have not taken a shard of it.
    pub refusing: Vec<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Remedy {
    /// Its record, once the puts are done.
    pub to: Chunk,
    /// Places in the new set, each with its device.
    pub puts: Vec<(usize, u64)>,
}

impl<'a> Situation<'a> {
    pub fn new(summary: &'a Summary, standings: &'a Standings) -> Self {
        let sets = summary.sets.iter().map(|set| (set.id(), set)).collect();
        Self { protection: summary.protection.unwrap_or_default(), standings, sets }
    }

    /// None if the set is unknown.
    pub fn devices(&self, set: u32) -> &'a [u64] {
        self.sets.get(&set).map_or(&[], |set| set.devices())
    }

    /// How many more of its shards can be lost.
    pub fn spare_shards(&self, chunk: Chunk) -> u32 {
        let working = self.standings.count(chunk, self.devices(chunk.set), |it| it.is_working);
        working.saturating_sub(self.protection.needed_shards(chunk.form()))
    }

    /// The open set that a chunk belongs on. `lot` picks among successors.
    fn destination(&self, from: &'a SetState, mut lot: u64) -> Option<&'a SetState> {
        let mut at = from;
        while !at.is_open() {
            let count = at.successors.len() as u64;
            let next = at.successors.iter().zip(0..).find(|(_, number)| *number == lot % count)?.0;
            lot /= count;
            match self.sets.get(next) {
                Some(next) => at = next,
                // It has closed in its turn, and is empty.
                None => {
                    let shared = |set: &&&SetState| {
                        let both = set.devices().iter().zip(from.devices());
                        (both.filter(|(new, old)| new == old).count(), !set.chunks())
                    };
                    return self
                        .sets
                        .values()
                        .filter(|set| set.is_open())
                        .max_by_key(shared)
                        .copied();
                }
            }
        }
        Some(at)
    }

    /// `None` if there is nothing to be done for now. A remedy never leaves a chunk with fewer
    /// shards that can be read, and drops one that can't only for one that can.
    pub fn remedy(&self, chunk: Chunk, lot: u64, findings: &Findings) -> Option<Remedy> {
        let from = *self.sets.get(&chunk.set)?;
        // A move to a set that can't take every shard would leave good ones behind, so a bad one may
        // be better replaced where it is.
        let in_place = (findings.bad != 0).then_some(from);
        let sets = in_place.into_iter().chain(self.destination(from, lot));
        sets.filter_map(|to| self.remedy_on(chunk, (from, to), findings))
            .max_by_key(|it| self.margin(it.to))
    }

    /// How many more shards it has than it needs: of those that can be read, and of all.
    fn margin(&self, chunk: Chunk) -> (i64, i64) {
        let needed = i64::from(self.protection.needed_shards(chunk.form()));
        let readable = self.standings.count(chunk, self.devices(chunk.set), |it| it.is_readable);
        (i64::from(readable) - needed, i64::from(chunk.stored_on.count_ones()) - needed)
    }

    fn remedy_on(
        &self,
        chunk: Chunk,
        (from, to): (&SetState, &SetState),
        findings: &Findings,
    ) -> Option<Remedy> {
        let (protection, standings) = (self.protection, self.standings);
        let good = Chunk { stored_on: chunk.stored_on & !findings.bad, ..chunk };
        let takes = |device: u64| {
            standings.is(device, |it| it.is_working)
                && !findings.refusing.contains(&device)
                && (to.is_open()
                    || chunk.holders(from.devices()).any(|(_, holder)| holder == device))
        };
        let is_coded_now =
            chunk.form() == Form::Stopgap && to.devices().iter().all(|&device| takes(device));
        let form = if is_coded_now { Form::Coded } else { chunk.form() };

        let mut new = Chunk { set: to.id(), stored_on: 0, form: form.into() };
        let has = |&(place, device): &(usize, u64)| {
            good.holders(from.devices())
                .any(|(old, holder)| holder == device && good.slice_at(old) == new.slice_at(place))
        };
        let mut places: Vec<(usize, u64)> = to.devices().iter().copied().enumerate().collect();
        places.retain(|place| has(place) || takes(place.1));
        // Where not every place is needed: shards that are there, then new ones, then lost ones.
        places.sort_by_key(|place| (!standings.is(place.1, |it| it.is_expected), !has(place)));
        places.truncate(protection.wanted_shards(form) as usize);
        let puts: Vec<(usize, u64)> = places.iter().copied().filter(|place| !has(place)).collect();
        new.stored_on = places.iter().map(|(place, _)| 1 << place).sum();

        let has_source = self.margin(chunk).0 >= 0 && self.margin(new).0 >= 0;
        let changes = new != chunk || !puts.is_empty();
        (has_source && changes && self.margin(new) >= self.margin(good))
            .then_some(Remedy { to: new, puts })
    }
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::Set;
    use sluicefs_proto::standing::Standing;

    use super::*;

    const THREE: Protection = Protection::copies(3);
    const CODE: Protection = Protection::code(2, 1);

    /// Set 1 is closed in favour of 2. `states` has a letter for each of devices 1 to 4: up, down or
    /// lost. Returns the new set and places, and the devices that are put to.
    fn remedy(
        protection: Protection,
        (set, stored_on, form): (u32, u32, Form),
        states: &str,
        bad: u32,
    ) -> Option<(u32, u32, Vec<u64>)> {
        let state = |id, devices: [u64; 3], successors| SetState {
            set: Some(Set { id, devices: devices.into() }),
            tallies: Vec::new(),
            successors,
        };
        let sets = vec![state(1, [1, 2, 3], vec![2]), state(2, [1, 4, 3], Vec::new())];
        let summary = Summary { protection: Some(protection), sets, ..Summary::default() };
        let standing = |state| Standing {
            is_readable: state == 'u',
            is_working: state == 'u',
            is_expected: state != 'l',
            ..Standing::default()
        };
        let standings = Standings((1..).zip(states.chars().map(standing)).collect());
        let (chunk, findings) =
            (Chunk { set, stored_on, form: form.into() }, Findings { bad, refusing: Vec::new() });
        let Remedy { to, puts } =
            Situation::new(&summary, &standings).remedy(chunk, 0, &findings)?;
        Some((to.set, to.stored_on, puts.iter().map(|put| put.1).collect()))
    }

    #[test]
    fn only_the_shards_that_are_missing_or_bad_are_put() {
        assert_eq!(remedy(THREE, (2, 0b111, Form::Copied), "uuuu", 0), None);
        assert_eq!(remedy(THREE, (2, 0b101, Form::Copied), "uuud", 0), None);
        assert_eq!(remedy(THREE, (2, 0b101, Form::Copied), "uuuu", 0), Some((2, 0b111, vec![4])));
        assert_eq!(
            remedy(THREE, (2, 0b111, Form::Copied), "uuuu", 0b100),
            Some((2, 0b111, vec![3]))
        );
        assert_eq!(remedy(CODE, (1, 0b111, Form::Coded), "uluu", 0), Some((2, 0b111, vec![4])));
    }

    #[test]
    fn a_chunk_leaves_no_shard_behind_that_it_cant_replace() {
        for states in ["uuud", "udud"] {
            assert_eq!(remedy(THREE, (1, 0b111, Form::Copied), states, 0), None, "{states}");
        }
        assert_eq!(remedy(CODE, (1, 0b111, Form::Coded), "dluu", 0), None);
        assert_eq!(remedy(THREE, (1, 0b111, Form::Copied), "dluu", 0), Some((2, 0b111, vec![4])));
    }

    #[test]
    fn a_bad_shard_is_replaced_where_it_is_unless_a_move_is_as_safe() {
        let mend = |states| remedy(THREE, (1, 0b111, Form::Copied), states, 0b001);
        assert_eq!(mend("uuud"), Some((1, 0b111, vec![1])));
        assert_eq!(mend("uduu"), Some((2, 0b111, vec![1, 4])));
        assert_eq!(mend("uuuu"), Some((2, 0b111, vec![1, 4])));
    }

    #[test]
    fn copies_under_a_code_use_the_sets_other_places_and_a_stopgap_waits_for_all() {
        assert_eq!(remedy(CODE, (2, 0b011, Form::Copied), "uuud", 0), None);
        assert_eq!(remedy(CODE, (2, 0b011, Form::Copied), "uuul", 0), Some((2, 0b101, vec![3])));
        assert_eq!(remedy(CODE, (2, 0b011, Form::Stopgap), "uudu", 0), None);
        assert_eq!(
            remedy(CODE, (2, 0b011, Form::Stopgap), "uuuu", 0),
            Some((2, 0b111, vec![1, 4, 3]))
        );
    }
}
