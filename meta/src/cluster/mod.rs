//! The cluster group's state machine: nodes with their devices, filesystems and volumes.

mod nodes;
mod reports;
mod service;
mod volumes;

use std::collections::BTreeSet;

use sluicefs_proto::id::NodeId;
use sluicefs_proto::message::cluster_command::Change;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    ClusterCommand, ClusterHeader, Code, CreateFilesystem, Done, Duty, Failure, Filesystem, Node,
    Pointer, Protection,
};
use sluicefs_proto::standing::Standings;
use sluicefs_proto::volume::check_label;
use sluicefs_raft::{Result, Rows, RowsMut};

pub use self::service::{ClusterService, VOTERS};
use crate::addresses::Addresses;
use crate::plan::{sets, voters};
use crate::refusal::{Checked, FIRST_FEATURE_LEVEL, check_feature_level, into_answer};
use crate::service::{decode_command, encode_answer, wrong_group};
use crate::table::{Key, Table, Writer};

/// Each filesystem costs its voters two threads and a cache.
const MAX_FILESYSTEMS: u32 = 256;

fn header_key() -> Key<ClusterHeader> {
    Key::new(b'c')
}

fn nodes() -> Key<Node> {
    Key::new(b'n')
}

fn filesystems() -> Key<Filesystem> {
    Key::new(b'f')
}

fn name_key(name: &str) -> Key<Pointer> {
    Key::new(b'm').bytes(name.as_bytes())
}

pub fn apply(rows: &mut dyn RowsMut, index: u64, command: &[u8]) -> Result<Vec<u8>> {
    let command: ClusterCommand = decode_command(index, command)?;
    let first = ClusterHeader { feature_level: FIRST_FEATURE_LEVEL, last_filesystem: 0 };
    let header = rows.read(&header_key())?.unwrap_or(first);
    check_feature_level(header.feature_level)?;
    let mut writer = Writer::new(rows, 1, 0);
    let done = |()| Answer::Done(Done {});
    let answer = match command.change {
        Some(Change::RegisterNode(node)) => {
            writer.put(&header_key(), &header)?;
            nodes::register(&mut writer, node).map(done)
        }
        Some(Change::Join(join)) => nodes::join(&mut writer, join).map(done),
        Some(Change::ChangeDuty(change)) => nodes::change_duty(&mut writer, change).map(done),
        Some(Change::CreateFilesystem(create)) => {
            create_filesystem(&mut writer, header, create).map(Answer::Filesystem)
        }
        Some(Change::ChangeVolume(change)) => {
            volumes::change(&mut writer, index, change).map(Answer::Volumes)
        }
        None => Err(wrong_group()),
    };
    Ok(encode_answer(into_answer(answer)?))
}

fn create_filesystem(
    writer: &mut Writer,
    mut header: ClusterHeader,
    create: CreateFilesystem,
) -> Checked<Filesystem> {
    let CreateFilesystem { name, protection, quota_bytes, root_uid, root_gid, nonce, down } =
        create;
    check_label("filesystem", &name).map_err(invalid)?;
    if let Some(Pointer { id }) = writer.rows().read(&name_key(&name))? {
        let existing = writer.rows().read_linked(&filesystems().number(id))?;
        if existing.nonce == nonce {
            return Ok(existing);
        }
        let detail = format!("a filesystem named {name} exists; choose another name");
        return Err(Failure::new(Code::Exists, detail).into());
    }
    if header.last_filesystem >= MAX_FILESYSTEMS {
        return Err(invalid(format!("a cluster holds at most {MAX_FILESYSTEMS} filesystems")));
    }

    let serving = nodes::as_if_all_were_up(writer.rows())?;
    let standings = Standings::new(&serving);
    let stores: BTreeSet<u64> =
        standings.0.values().filter(|it| !it.is_draining).map(|it| it.node).collect();
    let store_count = u32::try_from(stores.len()).unwrap_or(u32::MAX);
    let protection =
        protection.unwrap_or(Protection::copies(store_count.clamp(1, Protection::MAX_COPIES)));
    if !protection.is_supported() {
        return Err(invalid(format!(
            "protection {protection} is not supported; use 1x to 3x, or 2+1 to 16+4"
        )));
    }
    if protection.total_shards > store_count {
        return Err(invalid(format!(
            "protection {protection} needs {} nodes with devices and the cluster has \
             {store_count}; add nodes, or choose a narrower one",
            protection.total_shards
        )));
    }

    header.last_filesystem += 1;
    let id = header.last_filesystem;
    // Filesystems start at different nodes, which spreads their leaders.
    let first_voter = serving[(id as usize - 1) % serving.len()].record().id;
    let up: Vec<_> =
        serving.iter().filter(|node| !down.contains(&node.record().id)).cloned().collect();
    if up.is_empty() {
        return Err(invalid("every node that could hold it is down; start one first".into()));
    }
    let removed = writer
        .rows()
        .list(&nodes().all(), usize::MAX)?
        .into_iter()
        .filter(|it| it.duty() == Duty::Removed);
    let filesystem = Filesystem {
        earlier_nodes: removed.map(|node| node.id).collect(),
        id,
        name,
        protection: Some(protection),
        quota_bytes,
        voters: voters::choose(&up, &[], voters::count_for(protection), first_voter),
        first_sets: sets::first(&standings, protection.total_shards as usize),
        root_uid,
        root_gid,
        nonce,
    };
    writer.put(&header_key(), &header)?;
    writer.put(&name_key(&filesystem.name), &Pointer { id: id.into() })?;
    writer.put(&filesystems().number(id.into()), &filesystem)?;
    Ok(filesystem)
}

fn invalid(detail: String) -> crate::refusal::Stop {
    Failure::new(Code::Invalid, detail).into()
}

/// Follows the lists of nodes and filesystems on one member.
pub struct Watch {
    addresses: Addresses,
    seen_index: Option<u64>,
    next_filesystem: u64,
}

impl Watch {
    pub fn new(addresses: Addresses) -> Self {
        Self { addresses, seen_index: None, next_filesystem: 0 }
    }

    /// Notes where new nodes listen, and returns the filesystems that no earlier call has.
    pub fn look(&mut self, rows: &dyn Rows, index: u64) -> Result<Vec<Filesystem>> {
        if self.seen_index.replace(index) == Some(index) {
            return Ok(Vec::new());
        }
        for node in rows.list(&nodes().all(), usize::MAX)? {
            if let Ok(address) = node.control_address.parse() {
                self.addresses.fill_in(NodeId(node.id), address);
            }
        }
        let found = rows.list(&filesystems().from(self.next_filesystem), usize::MAX)?;
        if let Some(last) = found.last() {
            self.next_filesystem = u64::from(last.id) + 1;
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use sluicefs_proto::message::{ChangeDuty, Join};

    use super::*;
    use crate::service::decode_answer;
    use crate::table::tests::MemoryRows;

    fn run(rows: &mut MemoryRows, change: Change) -> Answer {
        let command = ClusterCommand { change: Some(change) }.encode_to_vec();
        decode_answer(&apply(rows, 1, &command).unwrap())
    }

    fn cluster(size: u64) -> MemoryRows {
        let mut rows = MemoryRows::default();
        for node in crate::plan::tests::nodes(size, 1) {
            run(&mut rows, Change::RegisterNode(node.record().clone()));
        }
        rows
    }

    fn create(
        rows: &mut MemoryRows,
        name: &str,
        copies: Option<u32>,
        nonce: u64,
    ) -> std::result::Result<Filesystem, Code> {
        let protection = copies.map(Protection::copies);
        let create =
            CreateFilesystem { name: name.into(), protection, nonce, ..Default::default() };
        Filesystem::try_from(run(rows, Change::CreateFilesystem(create))).map_err(|why| why.code())
    }

    #[test]
    fn a_retried_create_finds_its_filesystem_and_another_is_refused() {
        let mut rows = cluster(3);
        let first = create(&mut rows, "data", None, 7).unwrap();
        assert_eq!(first.protection, Some(Protection::copies(3)));
        assert_eq!(create(&mut rows, "data", None, 7), Ok(first));
        assert_eq!(create(&mut rows, "data", None, 8), Err(Code::Exists));
    }

    #[test]
    fn bad_names_and_impossible_protections_change_nothing() {
        let mut rows = cluster(2);
        let before = rows.clone();
        for name in ["", "-a", "a/b", "a:b", "é", &"a".repeat(64)] {
            assert_eq!(create(&mut rows, name, None, 1), Err(Code::Invalid), "{name}");
        }
        for copies in [0, 3, u32::MAX] {
            assert_eq!(create(&mut rows, "a", Some(copies), 1), Err(Code::Invalid), "{copies}");
        }
        assert_eq!(rows, before);
    }

    #[test]
    fn a_node_is_told_once_of_each_filesystem_and_their_voters_differ() {
        let mut rows = cluster(4);
        let mut watch = Watch::new(Addresses::default());
        let made = ["a", "b", "c", "d"].map(|name| create(&mut rows, name, None, 1).unwrap());
        assert_eq!(made.iter().filter(|made| made.voters.contains(&1)).count(), 3);
        assert_eq!(watch.look(&rows, 5).unwrap(), made);
        assert_eq!(watch.look(&rows, 6).unwrap(), []);
    }

    #[test]
    fn an_id_that_has_served_never_joins_again_and_a_removal_is_final() {
        let mut rows = cluster(3);
        let mut ask =
            |change| Done::try_from(run(&mut rows, change)).map(drop).map_err(|it| it.code());
        let join = |node| Change::Join(Join { node, control_address: "10.0.0.1:1".into() });
        let set = |node, duty: Duty| {
            Change::ChangeDuty(ChangeDuty {
                node,
                duty: Some(duty.into()),
                ..ChangeDuty::default()
            })
        };
        assert_eq!(
            [4, 4, 3, 0].map(join).map(&mut ask),
            [Ok(()), Ok(()), Err(Code::Exists), Err(Code::Invalid)]
        );
        assert_eq!([set(4, Duty::Removed), set(4, Duty::Removed)].map(&mut ask), [Ok(()); 2]);
        assert_eq!(
            [join(4), set(4, Duty::Serving), set(9, Duty::Draining)].map(&mut ask),
            [Err(Code::Exists), Err(Code::NotFound), Err(Code::NotFound)]
        );
    }
}
