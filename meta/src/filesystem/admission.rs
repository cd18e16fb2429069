//! Making a client's request say what its token allows, whatever the client put in it.

use std::borrow::Cow;

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::policy::Rule;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{Batch, Caller, Policy, Scope, SetQuota, Snapshot, Store, Token};
use sluicefs_raft::Result;

use super::keys;
use crate::access::{Sender, rights};
use crate::audit_log::amount;
use crate::service::View;
use crate::table::Table;

pub fn admit(view: &View, sender: &Sender, ask: &mut Ask) -> Result<()> {
    let Some(token) = sender.token() else { return Ok(()) };
    let scope =
        Scope { token: token.id, directory: token.directory, is_confined: token.is_confined() };
    let scope = Some(scope).filter(|_| token.id != 0);
    match ask {
        Ask::OpenSession(open) => {
            open.scope = scope;
            // A host that is lost cancels its group's changes, so another folder's must not be in that.
            open.order ^= token.directory;
        }
        Ask::Query(query) => act(token, &mut query.caller),
        Ask::Batch(batch) => {
            batch.scope = scope;
            admit_operations(view, sender, token, batch)?;
        }
        _ => {}
    }
    Ok(())
}

fn act(token: &Token, caller: &mut Option<Caller>) {
    if let Some(Cow::Owned(acting)) = caller.as_ref().map(|caller| token.acting(caller)) {
        *caller = Some(acting);
    }
}

fn admit_operations(view: &View, sender: &Sender, token: &Token, batch: &mut Batch) -> Result<()> {
    for operation in &mut batch.operations {
        act(token, &mut operation.caller);
        operation.audit = None;
        let Some(kind) = &mut operation.kind else { continue };
        let mut deleted = None;
        match kind {
            Kind::Pack(pack) => {
                pack.files.iter_mut().for_each(|file| act(token, &mut file.caller));
                pack.removals.iter_mut().for_each(|removal| act(token, &mut removal.caller));
            }
            Kind::DeleteSnapshot(delete) => {
                deleted = view.rows.read(&keys::snapshots().number(delete.epoch))?
            }
            _ => {}
        }
        let is_own =
            deleted.as_ref().is_some_and(|it| it.name.is_empty() && it.session == batch.session);
        match rights::check_operation(token, kind, is_own) {
            Ok(()) => {
                let entry = |action| Box::new(sender.audit_entry(view.unix_ns(), action));
                operation.audit = describe(kind, deleted).map(entry);
            }
            Err(failure) => *kind = Kind::Withheld(failure),
        }
    }
    Ok(())
}

/// What the audit log says of it, if it is administrative.
fn describe(kind: &Kind, deleted: Option<Snapshot>) -> Option<String> {
    match kind {
        Kind::TakeSnapshot(take) if !take.name.is_empty() => {
            Some(format!("took snapshot {}", take.name))
        }
        Kind::DeleteSnapshot(_) => deleted
            .filter(|it| !it.name.is_empty())
            .map(|it| format!("deleted snapshot {}", it.name)),
        Kind::SetPolicy(set) => set.policy.as_ref().map(of_policy),
        Kind::SetQuota(set) => Some(of_quota(set)),
        _ => None,
    }
}

fn of_policy(Policy { name, rule, .. }: &Policy) -> String {
    let place = |store: &Option<Store>| {
        let Store { bucket, prefix, endpoint_url, .. } = store.clone().unwrap_or_default();
        format!(
            "s3://{bucket}/{prefix}{}{endpoint_url}",
            if endpoint_url.is_empty() { "" } else { " at " }
        )
    };
    match rule {
        Some(Rule::Snapshots(it)) => {
            format!("set policy {name}: a snapshot every {} s, keeping {}", it.every_s, it.keep)
        }
        Some(Rule::Export(it)) => {
            format!("set policy {name}: export {} to {}", it.pattern, place(&it.store))
        }
        Some(Rule::Backup(it)) => {
            format!(
                "set policy {name}: back up to {}, keeping {}",
                place(&it.store),
                it.schedule.unwrap_or_default().keep
            )
        }
        None => format!("removed policy {name}"),
    }
}

fn of_quota(set: &SetQuota) -> String {
    let whom = match InodeId(set.directory) {
        InodeId(0) => format!("user {}", set.uid),
        InodeId::ROOT => "the filesystem".into(),
        _ => format!("folder {}", set.path),
    };
    let limits = [set.bytes.map(|it| amount(it, "bytes")), set.files.map(|it| amount(it, "files"))];
    format!("allowed {whom} {}", Vec::from_iter(limits.into_iter().flatten()).join(" and "))
}
