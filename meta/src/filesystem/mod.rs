//! A filesystem's group: its state machine, and the service that its leader puts in front of that.
//!
//! The state machine runs on every member, and must give the same rows on each. [`apply`] takes a
//! log entry, `batches` gives each operation to the module named for what it changes, and `keys`
//! lists the records. `query` answers from the same rows and changes none.
//!
//! `service` runs only on the leader, with `admission`, `clients`, `coherence`, `read_leases`,
//! `steward` and the orders' `warden`. What they keep is in memory, and starts afresh in each term.

mod access;
mod accounts;
mod admission;
mod attributes;
pub mod audit;
mod batches;
mod clients;
mod coherence;
mod compaction;
mod edit;
mod examine;
mod expiries;
mod extents;
mod keys;
mod links;
mod locks;
mod names;
mod order;
mod orphans;
mod packs;
mod policies;
pub mod query;
mod quotas;
mod reach;
mod read_leases;
mod scope;
mod service;
mod sessions;
mod sets;
mod snapshots;
mod steward;
mod stripes;
mod succession;
#[cfg(test)]
mod tests;
mod upkeep;
mod usage;
mod write_leases;
mod xattrs;

use sluicefs_proto::id::InodeId;
use sluicefs_proto::limits::{FIRST_CURSOR, INODE_RANGE, STRIPE_RANGE};
use sluicefs_proto::message::filesystem_command::Change;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    Code, Done, Filesystem, FilesystemCommand, FilesystemHeader, Inode, SetState, mode,
};
use sluicefs_raft::{Result, RowsMut};

use self::edit::Edit;
pub use self::service::FilesystemService;
use crate::refusal::{Checked, check_feature_level, into_answer};
use crate::service::{decode_command, encode_answer, wrong_group};
use crate::table::{Table, Writer};

pub fn apply(rows: &mut dyn RowsMut, index: u64, command: &[u8]) -> Result<Vec<u8>> {
    let FilesystemCommand { unix_ns, change } = decode_command(index, command)?;
    let answer = match (rows.read(&keys::header())?, change) {
        (None, Some(Change::Found(record))) => {
            found(rows, &record, unix_ns)?;
            Answer::Done(Done {})
        }
        (None, _) => Code::Busy.into(),
        (Some(header), change) => {
            check_feature_level(header.feature_level)?;
            let mut edit = Edit::new(rows, header, index, unix_ns);
            let answer = into_answer(apply_change(&mut edit, change))?;
            edit.finish()?;
            answer
        }
    };
    Ok(encode_answer(answer))
}

fn found(rows: &mut dyn RowsMut, record: &Filesystem, now_ns: i64) -> Result<()> {
    let header = FilesystemHeader {
        feature_level: record.feature_level.max(1),
        protection: record.protection,
        quota_bytes: record.quota_bytes,
        epoch: 1,
        next_inode: INODE_RANGE,
        next_stripe: STRIPE_RANGE,
        placement_version: 1,
        last_set: record.first_sets.iter().map(|set| set.id).max().unwrap_or(0),
        ..FilesystemHeader::default()
    };
    let root = Inode {
        id: InodeId::ROOT.0,
        mode: mode::DIRECTORY | 0o755,
        uid: record.root_uid,
        gid: record.root_gid,
        links: 2,
        atime_ns: now_ns,
        mtime_ns: now_ns,
        ctime_ns: now_ns,
        parent: InodeId::ROOT.0,
        last_cursor: FIRST_CURSOR - 1,
        ..Inode::default()
    };
    let mut writer = Writer::new(rows, header.epoch, header.snapshot_epoch);
    writer.put(&keys::header(), &header)?;
    writer.put(&keys::inode(root.id), &root)?;
    record.first_sets.iter().try_for_each(|set| {
        let state = SetState { set: Some(set.clone()), ..SetState::default() };
        writer.put(&keys::sets().number(set.id.into()), &state)
    })
}

fn apply_change(edit: &mut Edit, change: Option<Change>) -> Checked<Answer> {
    match change.ok_or_else(wrong_group)? {
        Change::Found(_) => {}
        Change::OpenSession(open) => return Ok(Answer::Session(sessions::open(edit, open)?)),
        Change::ExpireSession(id) => {
            if let Some(session) = edit.rows().read(&keys::sessions().number(id))? {
                sessions::end(edit, session)?;
            }
        }
        Change::Batch(batch) => return batches::apply(edit, batch).map(Answer::Outcomes),
        Change::Upkeep(upkeep) => upkeep::apply(edit, upkeep)?,
        Change::Replan(plan) => sets::replan(edit, plan)?,
        Change::TendOrder(tend) => order::tend(edit, tend)?,
        Change::Recover(node) => sessions::start_afresh(edit, node)?,
        Change::RaiseFeatureLevel(level) => {
            check_feature_level(level)?;
            edit.header.feature_level = edit.header.feature_level.max(level);
        }
    }
    Ok(Answer::Done(Done {}))
}
