//! A filesystem's policies, how their runs have gone, and what they have exported. Its leader's node
//! carries them out.

use prost::Message;
use sluicefs_proto::limits::{MAX_NAMED_SNAPSHOTS, MAX_POLICIES};
use sluicefs_proto::message::policy::Rule;
use sluicefs_proto::message::{
    Caller, Code, Failure, ListReceipts, Policies, Policy, PolicyReport, Receipt, Receipts,
    SetPolicy,
};
use sluicefs_proto::volume::{MAX_LABEL_BYTES, check_label};
use sluicefs_raft::{Result, Rows};

use super::edit::Edit;
use super::{keys, snapshots};
use crate::refusal::Checked;
use crate::table::Table;

/// Of a policy, a report or a receipt.
const MAX_RECORD_BYTES: usize = 16 << 10;
/// A scheduled snapshot is named for its policy and this much of a time.
const STAMP_BYTES: usize = "-20260101T000000Z".len();
const PAGE: usize = 256;

fn check(policy: &Policy) -> std::result::Result<(), String> {
    check_label("policy", &policy.name)?;
    let (schedule, most_bytes) = match &policy.rule {
        Some(Rule::Snapshots(schedule)) => (Some(*schedule), MAX_LABEL_BYTES - STAMP_BYTES),
        Some(Rule::Backup(rule)) => (Some(rule.schedule.unwrap_or_default()), MAX_LABEL_BYTES),
        _ => (None, MAX_LABEL_BYTES),
    };
    let most = MAX_NAMED_SNAPSHOTS - 1;
    if policy.name.len() > most_bytes {
        Err(format!("a schedule's name is too long; use up to {most_bytes} characters"))
    } else if schedule.is_some_and(|it| it.every_s == 0 || !(1..=most).contains(&it.keep)) {
        Err(format!("a schedule must run at most once a second, and keep from 1 to {most}"))
    } else if policy.encoded_len() > MAX_RECORD_BYTES {
        Err(format!("the policy is too long; the limit is {MAX_RECORD_BYTES} bytes"))
    } else {
        Ok(())
    }
}

/// Whether what one has done counts for the other.
fn continues(old: &Policy, new: &Policy) -> bool {
    match (&old.rule, &new.rule) {
        (Some(Rule::Export(old)), Some(Rule::Export(new))) => old.store == new.store,
        (Some(Rule::Backup(old)), Some(Rule::Backup(new))) => old.store == new.store,
        (Some(Rule::Snapshots(_)), Some(Rule::Snapshots(_))) => true,
        _ => false,
    }
}

pub fn set(edit: &mut Edit, caller: &Caller, op: SetPolicy) -> Checked<()> {
    snapshots::check_owner(edit.rows(), caller)?;
    let Caller { uid, gid, groups, .. } = caller.clone();
    let mut new = Policy {
        uid,
        gid,
        groups,
        index: edit.index,
        report: None,
        ..op.policy.ok_or(Code::Invalid)?
    };
    let refuse = |code, detail: String| Err(Failure::new(code, detail).into());
    if let Err(why) = check(&new) {
        return refuse(Code::Invalid, why);
    }
    let (key, all) = (keys::policies().bytes(new.name.as_bytes()), list(edit.rows())?.policies);
    match (all.iter().find(|it| it.name == new.name), &new.rule) {
        (None, None) => {
            return refuse(Code::NotFound, format!("there is no policy named {}", new.name));
        }
        (None, _) if all.len() >= MAX_POLICIES => {
            return refuse(
                Code::TooManyLinks,
                format!("the filesystem has its limit of {MAX_POLICIES} policies"),
            );
        }
        (Some(Policy { rule: Some(old), .. }), Some(rule))
            if std::mem::discriminant(old) != std::mem::discriminant(rule) =>
        {
            return refuse(
                Code::Exists,
                format!("{} names another kind of policy; remove that first", new.name),
            );
        }
        (Some(old), _) if continues(old, &new) => new.report.clone_from(&old.report),
        _ => edit.writer.delete_all(&keys::receipts(&new.name).all())?,
    }
    Ok(if new.rule.is_some() { edit.writer.put(&key, &new) } else { edit.writer.delete(&key) }?)
}

pub fn list(rows: &dyn Rows) -> Result<Policies> {
    Ok(Policies { policies: rows.list(&keys::policies().all(), usize::MAX)? })
}

/// What is told of a policy that has been changed since is passed over.
pub fn record(edit: &mut Edit, report: PolicyReport, receipts: &[Receipt]) -> Result<()> {
    let key = keys::policies().bytes(report.name.as_bytes());
    let is_current =
        |it: &Policy| it.index == report.index && report.encoded_len() <= MAX_RECORD_BYTES;
    let Some(policy) = edit.rows().read(&key)?.filter(is_current) else { return Ok(()) };
    for receipt in receipts.iter().filter(|it| it.encoded_len() <= MAX_RECORD_BYTES) {
        let key = keys::receipts(&policy.name).bytes(&receipt.path);
        if receipt.inode == 0 { edit.writer.delete(&key) } else { edit.writer.put(&key, receipt) }?;
    }
    edit.writer.put(&key, &Policy { report: Some(report), ..policy })
}

pub fn receipts(rows: &dyn Rows, ask: &ListReceipts) -> Result<Receipts> {
    Ok(Receipts { receipts: rows.list(&keys::receipts(&ask.policy).after(&ask.after), PAGE)? })
}
