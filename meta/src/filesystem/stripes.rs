//! The life of a stripe: committed once, live while an extent refers to it, then dead for good.

use std::collections::BTreeMap;

use sluicefs_proto::limits::{MAX_STRIPE_BYTES, MAX_STRIPE_CHUNKS};
use sluicefs_proto::message::{Code, FilesystemHeader, Stripe, Suspect};
use sluicefs_proto::shard::MAX_SHARD_BYTES;
use sluicefs_raft::{Result, Rows};

use super::edit::Edit;
use super::{keys, sessions};
use crate::refusal::{Checked, require};
use crate::table::{Table, Writer};

pub fn check_new(edit: &Edit, stripe: &Stripe) -> Checked<()> {
    let rows = edit.rows();
    for table in [keys::stripes(), keys::dead_stripes()] {
        require(rows.read(&table.number(stripe.id))?.is_none(), Code::Fenced)?;
    }
    let protection = stripe.protection.unwrap_or_default();
    let well_formed = stripe.protection == edit.header.protection
        && stripe.generation <= edit.header.generation
        && (1..=MAX_STRIPE_BYTES).contains(&stripe.length)
        && (1..=MAX_SHARD_BYTES).contains(&(stripe.chunk_bytes as usize))
        && stripe.chunks.len() == stripe.length.div_ceil(stripe.chunk_bytes) as usize
        && stripe.chunks.len() <= MAX_STRIPE_CHUNKS
        && stripe.chunks.iter().all(|chunk| {
            chunk.stored_on >> protection.total_shards == 0
                && chunk.stored_on.count_ones() >= protection.minimum_shards()
        });
    require(well_formed, Code::Invalid)?;
    for set in chunks_by_set(stripe).into_keys() {
        require(rows.read(&keys::sets().number(set.into()))?.is_some(), Code::Invalid)?;
    }
    Ok(())
}

/// For each set: how many of the stripe's chunks it has, and how many of those lack a shard.
pub fn chunks_by_set(stripe: &Stripe) -> BTreeMap<u32, (u64, u64)> {
    let total_shards = stripe.protection.unwrap_or_default().total_shards;
    let mut counts = BTreeMap::<u32, (u64, u64)>::new();
    for chunk in &stripe.chunks {
        let (chunks, incomplete) = counts.entry(chunk.set).or_default();
        *chunks += 1;
        *incomplete += u64::from(chunk.stored_on.count_ones() < total_shards);
    }
    counts
}

pub fn add(writer: &mut Writer, stripe: &Stripe) -> Result<()> {
    writer.put(&keys::stripes().number(stripe.id), stripe)?;
    for (set, (chunks, incomplete)) in chunks_by_set(stripe) {
        let key = keys::sets().number(set.into());
        let mut state = writer.rows().read_linked(&key)?;
        state.chunks += chunks;
        state.incomplete_chunks += incomplete;
        writer.put(&key, &state)?;
        writer.put(&keys::set_stripes(set).number(stripe.id), &())?;
    }
    Ok(())
}

pub fn bury_if_unreferenced(writer: &mut Writer, id: u64) -> Result<()> {
    if writer.rows().any(&keys::references(id).all())? {
        return Ok(());
    }
    let stripe = writer.rows().read_linked(&keys::stripes().number(id))?;
    writer.delete(&keys::stripes().number(id))?;
    writer.put(&keys::dead_stripes().number(id), &stripe)?;
    for (set, (chunks, incomplete)) in chunks_by_set(&stripe) {
        let key = keys::sets().number(set.into());
        let mut state = writer.rows().read_linked(&key)?;
        state.chunks -= chunks;
        state.incomplete_chunks -= incomplete;
        writer.put(&key, &state)?;
        writer.delete(&keys::set_stripes(set).number(id))?;
    }
    Ok(())
}

/// Whether committed state proves that a shard on `device` can never be live. That its stripe has
/// no record is no proof, since the commit may be on its way.
pub fn is_garbage(
    rows: &dyn Rows,
    header: &FilesystemHeader,
    device: u64,
    shard: &Suspect,
) -> Result<bool> {
    let Some(stripe) = rows.read(&keys::stripes().number(shard.stripe))? else {
        return sessions::is_fenced(rows, header, shard.stripe);
    };
    let Some(chunk) = stripe.chunks.get(shard.chunk as usize) else { return Ok(true) };
    let set = rows.read_linked(&keys::sets().number(chunk.set.into()))?.set.unwrap_or_default();
    // A later generation belongs to a change of placement that has not been committed yet.
    Ok(!set.devices.contains(&device) && shard.generation <= header.generation)
}
