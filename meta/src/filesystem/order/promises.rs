//! Drainers, and the stripes that they have committed and have yet to store.

use sluicefs_proto::message::{
    Code, Deliver, Drainer, Failure, ListPromises, Member, Promise, Promises, Scope, Session,
    Stripe, TendOrder,
};
use sluicefs_raft::{Result, Rows};

use super::super::edit::Edit;
use super::super::{compaction, keys, stripes};
use crate::refusal::{Checked, require};
use crate::table::Table;

const PAGE: usize = 1024;
const MAX_HOST_BYTES: usize = 255;

/// A dead process's request can arrive after its successor's, and must not take the drainer from that.
pub fn check_drainer(rows: &dyn Rows, drainer: &Drainer, scope: Option<Scope>) -> Checked<()> {
    require(drainer.id != 0 && drainer.host.len() <= MAX_HOST_BYTES, Code::Invalid)?;
    let Some(Drainer { session, token, .. }) = rows.read(&keys::drainer(drainer.id))? else {
        return Ok(());
    };
    // Whoever has the drainer supplies the bytes of its files, which may be beyond a confined token.
    if scope.is_some_and(|scope| scope.is_confined && scope.token != token) {
        let detail = "what is left to drain was written with another token; mount once with that, \
                      or with one that is bound to no user or folder";
        return Err(Failure::new(Code::NotPermitted, detail).into());
    }
    if session != drainer.session && rows.read(&keys::sessions().number(session))?.is_some() {
        let refusal = Failure::new(Code::Contended, "the drainer has another session");
        return Err(Failure { progress: session, ..refusal }.into());
    }
    Ok(())
}

/// The drainer's earlier sessions can take no more turns.
pub fn enrol(edit: &mut Edit, session: &mut Session, drainer: Drainer, order: u64) -> Result<()> {
    session.member = Some(Member { drainer: drainer.id, order });
    edit.writer.put(
        &keys::drainer(drainer.id),
        &Drainer { session: session.id, token: session.token, ..drainer },
    )
}

/// A drainer's record lasts while it has a session or a promise.
pub fn drop_if_idle(edit: &mut Edit, id: u64) -> Result<()> {
    let rows = edit.rows();
    if let Some(drainer) = rows.read(&keys::drainer(id))?
        && rows.read(&keys::sessions().number(drainer.session))?.is_none()
        && !rows.any(&keys::promises(id).all())?
    {
        edit.writer.delete(&keys::drainer(id))?;
    }
    Ok(())
}

pub fn find(rows: &dyn Rows, drainer: u64, stripe: u64) -> Result<Option<Promise>> {
    rows.read(&keys::promises(drainer).number(stripe))
}

pub fn add(edit: &mut Edit, stripe: &Stripe, inode: u64) -> Result<()> {
    edit.header.promised_bytes += u64::from(stripe.length);
    let promise = Promise { stripe: Some(stripe.clone()), inode, forfeited: false };
    edit.writer.put(&keys::promises(stripe.drainer).number(stripe.id), &promise)
}

/// For one that is delivered, or has died.
pub fn remove(edit: &mut Edit, stripe: &Stripe) -> Result<()> {
    edit.header.promised_bytes -= u64::from(stripe.length);
    edit.writer.delete(&keys::promises(stripe.drainer).number(stripe.id))?;
    drop_if_idle(edit, stripe.drainer)
}

/// The delivery of a stripe that is no longer promised does nothing.
pub fn deliver(edit: &mut Edit, session: &Session, op: Deliver) -> Checked<()> {
    let member = session.member.ok_or(Code::NotPermitted)?;
    let mut stored = op.stripe.ok_or(Code::Invalid)?;
    if let Some(promised) = find(edit.rows(), member.drainer, stored.id)?.and_then(|it| it.stripe) {
        let shape = |it: &Stripe| (it.length, it.chunk_bytes, it.written_ns);
        require(shape(&stored) == shape(&promised), Code::Invalid)?;
        stripes::check_stored(edit, &mut stored)?;
        stripes::replace(&mut edit.writer, Some(&promised), Some(&stored))?;
        remove(edit, &promised)?;
        // No keeper could compact it, if it lost extents while it was promised.
        compaction::nominate(edit, keys::thinned_stripes(), stored.id)?;
    }
    Ok(super::tend(edit, TendOrder { order: member.order, cancel: 0 })?)
}

/// It can still be delivered, should its original turn up.
pub fn forfeit(edit: &mut Edit, session: &Session, stripe: u64) -> Checked<()> {
    let member = session.member.ok_or(Code::NotPermitted)?;
    if let Some(promise) = find(edit.rows(), member.drainer, stripe)? {
        let key = keys::promises(member.drainer).number(stripe);
        edit.writer.put(&key, &Promise { forfeited: true, ..promise })?;
    }
    Ok(())
}

pub fn list(rows: &dyn Rows, session: u64, ask: ListPromises) -> Checked<Promises> {
    let session = rows.read(&keys::sessions().number(session))?.ok_or(Code::SessionExpired)?;
    let all = keys::promises(session.member.ok_or(Code::NotPermitted)?.drainer);
    Ok(Promises { promises: rows.list(&all.from(ask.after.saturating_add(1)), PAGE)? })
}
