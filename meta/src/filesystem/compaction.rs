//! Noting what may be worth compacting, and pointing files at the keeper's copy of their bytes.

use std::collections::BTreeMap;

use sluicefs_proto::limits::{MAX_COMMIT_WRITES, SHORT_EXTENT_BYTES};
use sluicefs_proto::message::{
    Candidate, Code, Extent, ExtentMove, Inode, ListReferences, Reference, References, Rewrite,
    Session,
};
use sluicefs_raft::{Result, Rows};

use super::edit::Edit;
use super::{extents, keys, sessions, stripes};
use crate::refusal::{Checked, require};
use crate::table::{Key, Table};

/// With fewer, a file is quick to read however short they are.
const MANY_EXTENTS: u32 = 32;
/// Overwrites may have cut up an extent since the keeper saw it. This many parts are looked at.
const PARTS: usize = 4;
const PAGE_REFERENCES: usize = 2048;

pub fn nominate(edit: &mut Edit, table: Key<Candidate>, id: u64) -> Result<()> {
    let key = table.number(id);
    let first_ns = edit.rows().read(&key)?.map_or(edit.now_ns, |earlier| earlier.first_ns);
    edit.writer.put(&key, &Candidate { id, index: edit.index, first_ns, last_ns: edit.now_ns })
}

pub fn note_written(edit: &mut Edit, inode: &Inode) -> Result<()> {
    let is_fragmented = inode.extents >= MANY_EXTENTS
        && inode.stored_bytes / u64::from(inode.extents) < SHORT_EXTENT_BYTES.into();
    if is_fragmented { nominate(edit, keys::fragmented_files(), inode.id) } else { Ok(()) }
}

/// One that has been nominated again since the keeper looked starts a new wait.
pub fn dismiss(edit: &mut Edit, table: Key<Candidate>, seen: &Candidate) -> Result<()> {
    let key = table.number(seen.id);
    match edit.rows().read(&key)? {
        Some(now) if now.index != seen.index => {
            edit.writer.put(&key, &Candidate { first_ns: edit.now_ns, ..now })
        }
        _ => edit.writer.delete(&key),
    }
}

pub fn references(rows: &dyn Rows, ask: &ListReferences) -> Result<References> {
    let mut tails = rows.list_tails(keys::references(ask.stripe), &ask.after, PAGE_REFERENCES)?;
    let mut references = Vec::new();
    for tail in &tails {
        let [inode, end, _born] = tail.as_chunks().0 else {
            panic!("a reference has three numbers")
        };
        let [inode, end] = [*inode, *end].map(u64::from_be_bytes);
        let extent = rows.read(&keys::extents(inode).number(end))?;
        if extent.is_some_and(|extent| extent.stripe == ask.stripe) {
            references.push(Reference { inode, extent });
        }
    }
    let is_full = tails.len() == PAGE_REFERENCES;
    Ok(References { references, next: tails.pop().filter(|_| is_full).unwrap_or_default() })
}

/// The files' bytes stay as they were, so their versions do, and no lease is recalled.
pub fn rewrite(edit: &mut Edit, session: &Session, op: Rewrite) -> Checked<()> {
    let mut stripe = op.stripe.ok_or(Code::Invalid)?;
    require(sessions::may_commit(session, stripe.id), Code::Fenced)?;
    require(op.moves.len() <= MAX_COMMIT_WRITES, Code::Invalid)?;
    stripes::admit(edit, &mut stripe)?;
    let mut by_file = BTreeMap::<u64, Vec<Extent>>::new();
    for ExtentMove { from, stripe_offset } in op.moves {
        let Some(Reference { inode, extent: Some(old) }) = from else {
            return Err(Code::Invalid.into());
        };
        let inside = stripe_offset.checked_add(old.length).is_some_and(|end| end <= stripe.length);
        require(inside, Code::Invalid)?;
        let new = Extent { stripe: stripe.id, stripe_offset, ..old };
        for now in
            edit.rows().list(&keys::extents(inode).from(old.offset.saturating_add(1)), PARTS)?
        {
            if let Some(part) = now.clip(old.offset, old.end())
                && old.clip(part.offset, part.end()) == Some(part)
            {
                by_file.entry(inode).or_default().extend(new.clip(part.offset, part.end()));
            }
        }
    }

    stripes::add(edit, &stripe)?;
    for (id, mut parts) in by_file {
        // An orphan that is being reaped has lost its inode already.
        let Some(mut inode) = edit.rows().read(&keys::inode(id))? else { continue };
        if extents::check_room(&inode, parts.len() * 2).is_err() {
            continue;
        }
        parts.sort_by_key(|part| part.offset);
        parts.dedup_by(|next, last| {
            let follows =
                (last.end(), last.stripe_offset + last.length) == (next.offset, next.stripe_offset);
            last.length += if follows { next.length } else { 0 };
            follows
        });
        parts.iter().try_for_each(|part| extents::overwrite(edit, &mut inode, part))?;
        edit.writer.put(&keys::inode(id), &inode)?;
    }
    Ok(())
}
