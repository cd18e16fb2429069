//! The life of a stripe: committed once, live while an extent refers to it, then dead for good.

use std::collections::BTreeMap;

use sluicefs_proto::limits::MAX_CHUNK_MOVES;
use sluicefs_proto::message::{
    Chunk, ChunkMove, Code, FilesystemHeader, Pointer, Relocate, Stripe, Suspect, Tally,
};
use sluicefs_raft::{Result, Rows};

use super::edit::Edit;
use super::order::promises;
use super::{keys, sessions, sets};
use crate::refusal::{Checked, require};
use crate::table::{Table, Writer};

fn check_new(edit: &Edit, id: u64) -> Checked<()> {
    for table in [keys::stripes(), keys::dead_stripes()] {
        require(edit.rows().read(&table.number(id))?.is_none(), Code::Fenced)?;
    }
    Ok(())
}

pub fn admit(edit: &Edit, stripe: &mut Stripe) -> Checked<()> {
    check_new(edit, stripe.id)?;
    check_stored(edit, stripe)
}

pub fn admit_promised(edit: &Edit, stripe: &Stripe) -> Checked<()> {
    check_new(edit, stripe.id)?;
    require(stripe.is_sound(), Code::Invalid)
}

/// Also strikes out the shards on retired devices, which a commit that was slow may name.
pub fn check_stored(edit: &Edit, stripe: &mut Stripe) -> Checked<()> {
    let (rows, protection) = (edit.rows(), stripe.protection.unwrap_or_default());
    let is_enough =
        |chunk: &Chunk| chunk.stored_on.count_ones() >= protection.minimum_shards(chunk.form());
    let is_whole =
        stripe.is_sound() && !stripe.is_promised() && stripe.chunks.iter().all(is_enough);
    require(is_whole && stripe.protection == edit.header.protection, Code::Invalid)?;
    for set in tallies(stripe).into_keys() {
        let retired = sets::retired_places(rows, set)?;
        stripe.chunks.iter_mut().filter(|it| it.set == set).for_each(|it| it.stored_on &= !retired);
    }
    require(stripe.is_sound(), Code::Fenced)
}

/// What the stripe adds to each of its sets.
pub fn tallies(stripe: &Stripe) -> BTreeMap<u32, Vec<Tally>> {
    let mut by_set = BTreeMap::<u32, Vec<Tally>>::new();
    for &Chunk { set, stored_on, form } in &stripe.chunks {
        sets::tally(by_set.entry(set).or_default(), Tally { stored_on, form, chunks: 1 }, true);
    }
    by_set
}

pub fn is_unsettled_on(stripe: &Stripe, set: u32) -> bool {
    let protection = stripe.protection.unwrap_or_default();
    stripe.chunks.iter().any(|chunk| chunk.set == set && !chunk.is_settled(protection))
}

/// Replaces a live stripe's record, and what its sets and their indexes say of it.
pub fn replace(writer: &mut Writer, old: Option<&Stripe>, new: Option<&Stripe>) -> Result<()> {
    let [before, after] = [old, new].map(|stripe| stripe.map(tallies).unwrap_or_default());
    let id = old.or(new).expect("one is given").id;
    for &set in before.keys().chain(after.keys().filter(|set| !before.contains_key(set))) {
        if before.get(&set) == after.get(&set) {
            continue;
        }
        let key = keys::sets().number(set.into());
        let mut state = writer.rows().read_linked(&key)?;
        for (tallies, adds) in [(&before, false), (&after, true)] {
            tallies
                .get(&set)
                .into_iter()
                .flatten()
                .for_each(|&it| sets::tally(&mut state.tallies, it, adds));
        }
        writer.put(&key, &state)?;
        let is_unsettled =
            [old, new].map(|stripe| stripe.is_some_and(|it| is_unsettled_on(it, set)));
        for (index, listed) in [
            (keys::set_stripes(set), [&before, &after].map(|it| it.contains_key(&set))),
            (keys::unsettled_stripes(set), is_unsettled),
        ] {
            match listed {
                [false, true] => writer.put(&index.number(id), &Pointer { id })?,
                [true, false] => writer.delete(&index.number(id))?,
                _ => {}
            }
        }
    }
    match new {
        Some(stripe) => writer.put(&keys::stripes().number(id), stripe),
        None => writer.delete(&keys::stripes().number(id)),
    }
}

/// It dies with this entry unless an extent has come to refer to it.
pub fn add(edit: &mut Edit, stripe: &Stripe) -> Result<()> {
    edit.released.entry(stripe.id).or_insert(false);
    replace(&mut edit.writer, None, Some(stripe))
}

/// Returns whether it has died.
pub fn bury_if_unreferenced(edit: &mut Edit, id: u64) -> Result<bool> {
    let writer = &mut edit.writer;
    if writer.rows().any(&keys::references(id).all())? {
        return Ok(false);
    }
    let stripe = writer.rows().read_linked(&keys::stripes().number(id))?;
    replace(writer, Some(&stripe), None)?;
    writer.put(&keys::dead_stripes().number(id), &stripe)?;
    if stripe.is_promised() {
        promises::remove(edit, &stripe)?;
    }
    Ok(true)
}

pub fn relocate(edit: &mut Edit, op: &Relocate) -> Checked<()> {
    require(op.moves.len() <= MAX_CHUNK_MOVES, Code::Invalid)?;
    let protection = edit.header.protection.unwrap_or_default();
    let mut moves = Vec::new();
    for &ChunkMove { stripe, index, from, to } in &op.moves {
        let to = to.filter(|to| to.fits(protection)).ok_or(Code::Invalid)?;
        if sets::retired_places(edit.rows(), to.set)? & to.stored_on == 0 {
            moves.push((stripe, index as usize, from, to));
        }
    }
    for of_one in moves.chunk_by(|one, next| one.0 == next.0) {
        let Some(old) = edit.rows().read(&keys::stripes().number(of_one[0].0))? else { continue };
        let mut new = old.clone();
        for &(_, index, from, to) in of_one {
            if let Some(chunk) = new.chunks.get_mut(index).filter(|chunk| Some(**chunk) == from) {
                *chunk = to;
            }
        }
        replace(&mut edit.writer, Some(&old), Some(&new))?;
    }
    Ok(())
}

/// Whether committed state proves that a shard on `device` can never be live. That no record names
/// it is no proof, since a commit or a delivery may be on its way, or the relocation of a shift from
/// `oldest_shift` on.
pub fn is_garbage(
    rows: &dyn Rows,
    header: &FilesystemHeader,
    oldest_shift: u32,
    device: u64,
    shard: &Suspect,
) -> Result<bool> {
    let Some(stripe) = rows.read(&keys::stripes().number(shard.stripe))? else {
        return sessions::is_fenced(rows, header, shard.stripe);
    };
    let Some(chunk) = stripe.chunks.get(shard.chunk as usize) else {
        return Ok(!stripe.is_promised());
    };
    let state = rows.read_linked(&keys::sets().number(chunk.set.into()))?;
    let is_it =
        |(place, holder)| holder == device && u32::from(chunk.slice_at(place)) == shard.slice;
    Ok(!chunk.holders(state.devices()).any(is_it) && shard.generation < oldest_shift)
}
