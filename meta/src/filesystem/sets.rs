//! A filesystem's sets: opened, closed in favour of successors, and kept for good, since a commit
//! that is on its way may name any of them.

use sluicefs_proto::message::{Chunk, Code, NewSet, Pointer, Replan, Set, SetState, Tally};
use sluicefs_raft::{Result, Rows};

use super::edit::Edit;
use super::keys;
use crate::refusal::{Checked, require};
use crate::table::Table;

/// Adds to a sorted list of tallies, or takes from it.
pub fn tally(tallies: &mut Vec<Tally>, change: Tally, adds: bool) {
    match tallies
        .binary_search_by_key(&(change.form, change.stored_on), |it| (it.form, it.stored_on))
    {
        Ok(at) if adds => tallies[at].chunks += change.chunks,
        Err(at) if adds => tallies.insert(at, change),
        Ok(at) if tallies[at].chunks == change.chunks => drop(tallies.remove(at)),
        Ok(at) => tallies[at].chunks -= change.chunks,
        Err(_) => panic!("a set has not counted one of its chunks"),
    }
}

/// Those that are open or have chunks.
pub fn in_use(rows: &dyn Rows) -> Result<Vec<SetState>> {
    let mut sets = rows.list(&keys::sets().all(), usize::MAX)?;
    sets.retain(|state| state.is_open() || !state.tallies.is_empty());
    Ok(sets)
}

pub fn retired(rows: &dyn Rows) -> Result<Vec<u64>> {
    Ok(rows.list(&keys::retired_devices().all(), usize::MAX)?.iter().map(|it| it.id).collect())
}

/// A bit for each of the set's devices that is retired.
pub fn retired_places(rows: &dyn Rows, set: u32) -> Checked<u32> {
    let state = rows.read(&keys::sets().number(set.into()))?.ok_or(Code::Invalid)?;
    let mut places = 0;
    for (place, &device) in state.devices().iter().enumerate().filter(|_| !state.is_open()) {
        places |= u32::from(rows.read(&keys::retired_devices().number(device))?.is_some()) << place;
    }
    Ok(places)
}

pub fn is_needed(sets: &[SetState], device: u64) -> bool {
    sets.iter().any(|state| {
        let holds = |(chunk, _)| Chunk::holders(chunk, state.devices()).any(|it| it.1 == device);
        state.devices().contains(&device) && (state.is_open() || state.shapes().any(holds))
    })
}

pub fn open(edit: &mut Edit, devices: Vec<u64>) -> Result<u32> {
    for &device in &devices {
        edit.writer.delete(&keys::retired_devices().number(device))?;
    }
    edit.header.last_set += 1;
    let id = edit.header.last_set;
    let state = SetState { set: Some(Set { id, devices }), ..SetState::default() };
    edit.writer.put(&keys::sets().number(id.into()), &state)?;
    Ok(id)
}

/// Only a leader proposes it, from the rows of that very version.
pub fn replan(edit: &mut Edit, plan: Replan) -> Checked<()> {
    require(plan.placement_version == edit.header.placement_version, Code::Fenced)?;
    edit.header.placement_version += 1;
    for NewSet { predecessor, devices } in plan.sets {
        let key = keys::sets().number(predecessor.into());
        let mut state = edit.rows().read_linked(&key)?;
        state.successors.push(open(edit, devices)?);
        edit.writer.put(&key, &state)?;
    }
    let sets = in_use(edit.rows())?;
    for id in plan.retire.into_iter().filter(|&device| !is_needed(&sets, device)) {
        edit.writer.put(&keys::retired_devices().number(id), &Pointer { id })?;
    }
    Ok(())
}
