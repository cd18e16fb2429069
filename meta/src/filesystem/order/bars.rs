//! After a cancellation, the users whose turns it undid take no more until they accept the loss.
//!
//! Nothing tells a job that still counts on those turns from one that has started afresh. An error
//! that is given once may go to another program, and one that a client keeps is lost with it.

use sluicefs_proto::message::{Bar, Caller, Code, Failure, Session};
use sluicefs_raft::{Result, Rows};

use super::super::edit::Edit;
use super::super::{access, keys};
use crate::refusal::Checked;
use crate::table::Table;

/// A job that has lost a host is long over by then.
const TERM_NS: i64 = 3600 * 1_000_000_000;

pub fn of(rows: &dyn Rows, order: u64, uid: u32) -> Result<Option<Bar>> {
    rows.read(&keys::bars(order).number(uid.into()))
}

pub(super) fn impose(edit: &mut Edit, order: u64, uid: u32, host: &str) -> Result<()> {
    let bar = Bar { host: host.into(), until_ns: edit.now_ns.saturating_add(TERM_NS) };
    edit.writer.put(&keys::bars(order).number(uid.into()), &bar)
}

pub(super) fn check(edit: &Edit, order: u64, caller: &Caller) -> Checked<()> {
    match of(edit.rows(), order, caller.uid)?.filter(|bar| edit.now_ns < bar.until_ns) {
        Some(Bar { host, .. }) => Err(refusal(&host).into()),
        None => Ok(()),
    }
}

pub(super) fn refusal(host: &str) -> Failure {
    let next = "restart the job from a checkpoint, after `sluicefs drain --accept-loss`";
    Failure::new(Code::Lost, format!("its group has lost what {host:?} had not drained; {next}"))
}

pub fn lift(edit: &mut Edit, session: &Session, caller: &Caller) -> Checked<()> {
    let all = keys::bars(session.member.ok_or(Code::NotPermitted)?.order);
    if access::is_root(caller) {
        return Ok(edit.writer.delete_all(&all.all())?);
    }
    Ok(edit.writer.delete(&all.number(caller.uid.into()))?)
}
