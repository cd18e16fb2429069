//! The cluster group's state machine: nodes with their devices, filesystems, volumes and tokens.

mod actions;
mod filesystems;
mod nodes;
mod reports;
mod service;
#[cfg(test)]
mod tests;
mod tokens;
mod volumes;
mod watch;

use sluicefs_proto::limits::SHARING_LEVEL;
use sluicefs_proto::message::cluster_command::Change;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    ClusterCommand, ClusterHeader, Code, Done, Failure, Filesystem, Node,
};
use sluicefs_raft::{Result, Rows, RowsMut};

pub use self::service::{ClusterService, VOTERS};
pub use self::watch::Watch;
use crate::audit_log;
use crate::refusal::{check_feature_level, into_answer};
use crate::service::{decode_command, encode_answer, wrong_group};
use crate::table::{Key, Table, Writer};

fn header_key() -> Key<ClusterHeader> {
    Key::new(b'c')
}

fn header(rows: &dyn Rows) -> Result<ClusterHeader> {
    Ok(rows.read(&header_key())?.unwrap_or_default())
}

fn nodes() -> Key<Node> {
    Key::new(b'n')
}

fn filesystems() -> Key<Filesystem> {
    Key::new(b'f')
}

pub fn apply(rows: &mut dyn RowsMut, index: u64, command: &[u8]) -> Result<Vec<u8>> {
    let ClusterCommand { change, audit, first_feature_level } = decode_command(index, command)?;
    let first =
        ClusterHeader { feature_level: first_feature_level.max(1), ..ClusterHeader::default() };
    let before = rows.read(&header_key())?.unwrap_or(first);
    check_feature_level(before.feature_level)?;
    let (mut writer, mut header) = (Writer::new(rows, 1, 0), before);
    let done = |()| Answer::Done(Done {});
    let answer = match change {
        Some(Change::RegisterNode(node)) => {
            writer.put(&header_key(), &header)?;
            nodes::register(&mut writer, node).map(done)
        }
        Some(Change::Join(join)) => nodes::join(&mut writer, &header, join).map(done),
        Some(Change::ChangeDuty(change)) => nodes::change_duty(&mut writer, change).map(done),
        Some(Change::CreateFilesystem(create)) => {
            filesystems::create(&mut writer, &mut header, create).map(Answer::Filesystem)
        }
        Some(Change::DeleteFilesystem(delete)) => {
            filesystems::delete(&mut writer, &mut header, index, delete.id).map(done)
        }
        Some(Change::ChangeVolume(change)) => {
            volumes::change(&mut writer, index, change).map(Answer::Volumes)
        }
        Some(Change::ChangeToken(change)) => {
            tokens::change(&mut writer, &mut header, index, change).map(Answer::Tokens)
        }
        Some(Change::Finalize(finalize)) => {
            check_feature_level(finalize.feature_level)?;
            header.feature_level = header.feature_level.max(finalize.feature_level);
            Ok(done(()))
        }
        None => Err(wrong_group()),
    };
    if let Some(entry) = audit.filter(|_| answer.is_ok() && header.feature_level >= SHARING_LEVEL) {
        audit_log::append(&mut writer, &mut header.audit_entries, entry)?;
    }
    if header != before {
        writer.put(&header_key(), &header)?;
    }
    Ok(encode_answer(into_answer(answer)?))
}

fn invalid(detail: String) -> crate::refusal::Stop {
    Failure::new(Code::Invalid, detail).into()
}
