//! A mount's new process takes over from the sessions of those that served it before.

use std::collections::BTreeSet;

use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{
    Caller, Code, Lock, Outcome, ReturnWriteLeases, Session, Succeed, Succession,
};

use super::edit::Edit;
use super::{keys, locks, sessions, write_leases};
use crate::refusal::{Checked, require};
use crate::table::Table;

/// Far more than a kernel has changes under way. The newest are kept.
const MAX_APPLIED: usize = 16_384;

/// Whether a successor must be told of the operation, since making it again could do harm.
pub fn is_noted(caller: &Caller, kind: &Kind) -> bool {
    use Kind::{Create, Link, Remove, Rename, SetAttributes, SetXattr};
    caller.request != 0
        && matches!(
            kind,
            Create(_) | Link(_) | Remove(_) | Rename(_) | SetAttributes(_) | SetXattr(_)
        )
}

pub fn succeed(edit: &mut Edit, heir: &Session, op: Succeed) -> Checked<Outcome> {
    require(heir.lineage != 0, Code::Invalid)?;
    let mut earlier = edit.rows().list(&keys::sessions().below(heir.id), usize::MAX)?;
    earlier.retain(|session| session.lineage == heir.lineage);
    let (mut succession, mut applied) = (Succession::default(), Vec::new());
    let kept: BTreeSet<_> =
        op.kept.iter().map(|it| (it.inode, it.owner, it.whole_file, it.session)).collect();
    let heir_of = |inode, lock: &Lock| {
        let is_kept = |session| kept.contains(&(inode, lock.owner, lock.whole_file, session));
        (is_kept(0) || is_kept(lock.session)).then_some(heir.id)
    };
    for mut session in earlier {
        let replies = edit.rows().list(&keys::replies(session.id).all(), usize::MAX)?;
        applied
            .extend(replies.into_iter().flat_map(|reply| reply.outcomes).flat_map(|it| it.applied));
        succession.sessions.push(session.id);
        succession.locked.extend(locks::pass_on(edit, session.id, heir_of)?);
        let directories = write_leases::held_by(edit, session.id)?;
        succession.leased.extend(&directories);
        write_leases::give_back(
            edit,
            &mut session,
            &ReturnWriteLeases { directories, lost: op.may_have_lost_files },
        )?;
        sessions::end(edit, session)?;
    }
    applied.sort_by_key(|it| std::cmp::Reverse(it.request));
    applied.truncate(MAX_APPLIED);
    Ok(Outcome { succession: Some(succession), applied, ..Outcome::default() })
}
