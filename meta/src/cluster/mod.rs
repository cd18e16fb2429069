//! The cluster group's state machine: nodes with their devices, filesystems and volumes.

mod placement;
mod service;
mod volumes;

use sluicefs_proto::id::NodeId;
use sluicefs_proto::message::cluster_command::Change;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    ClusterCommand, ClusterHeader, Code, CreateFilesystem, Done, Failure, Filesystem, Node,
    Pointer, Protection,
};
use sluicefs_proto::volume::check_label;
use sluicefs_raft::{Result, Rows, RowsMut};

pub use self::service::ClusterService;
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
    let answer = match command.change {
        Some(Change::RegisterNode(node)) => {
            writer.put(&header_key(), &header)?;
            writer.put(&nodes().number(node.id), &node)?;
            Ok(Answer::Done(Done {}))
        }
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
    let CreateFilesystem { name, protection, quota_bytes, root_uid, root_gid, nonce } = create;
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

    let members = writer.rows().list(&nodes().all(), usize::MAX)?;
    let stores: Vec<&Node> = members.iter().filter(|node| !node.devices.is_empty()).collect();
    let store_count = u32::try_from(stores.len()).unwrap_or(u32::MAX);
    let protection =
        protection.unwrap_or(Protection::copies(store_count.clamp(1, Protection::MAX_COPIES)));
    if !protection.is_supported() {
        return Err(invalid(format!("protection {protection} is not supported; use 1x, 2x or 3x")));
    }
    if protection.total_shards > store_count {
        return Err(invalid(format!(
            "protection {protection} needs {} nodes with devices and the cluster has \
             {store_count}; choose fewer copies",
            protection.total_shards
        )));
    }

    header.last_filesystem += 1;
    let id = header.last_filesystem;
    let filesystem = Filesystem {
        id,
        name,
        protection: Some(protection),
        quota_bytes,
        voters: placement::voters(&members, id),
        first_sets: placement::sets(&stores, protection.total_shards as usize),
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

/// Follows the list of filesystems on one member.
pub struct Watch {
    node: NodeId,
    seen_index: Option<u64>,
    next_filesystem: u64,
}

impl Watch {
    pub fn new(node: NodeId) -> Self {
        Self { node, seen_index: None, next_filesystem: 0 }
    }

    /// Those that name this node as a voter, and that no earlier call returned.
    pub fn new_filesystems(&mut self, rows: &dyn Rows, index: u64) -> Result<Vec<Filesystem>> {
        if self.seen_index.replace(index) == Some(index) {
            return Ok(Vec::new());
        }
        let mut found = rows.list(&filesystems().from(self.next_filesystem), usize::MAX)?;
        if let Some(last) = found.last() {
            self.next_filesystem = u64::from(last.id) + 1;
        }
        found.retain(|filesystem| filesystem.voters.contains(&self.node.0));
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::service::decode_answer;
    use crate::table::tests::MemoryRows;

    fn run(rows: &mut MemoryRows, change: Change) -> Answer {
        let command = ClusterCommand { change: Some(change) }.encode_to_vec();
        decode_answer(&apply(rows, 1, &command).unwrap())
    }

    fn cluster(size: u64) -> MemoryRows {
        let mut rows = MemoryRows::default();
        for node in placement::tests::nodes(size, 1) {
            run(&mut rows, Change::RegisterNode(node));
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
    fn a_node_is_told_once_of_each_filesystem_that_it_votes_in() {
        let mut rows = cluster(4);
        let mut watch = Watch::new(NodeId(1));
        let made = ["a", "b", "c", "d"].map(|name| create(&mut rows, name, None, 1).unwrap());
        let hosted: Vec<_> = made.into_iter().filter(|made| made.voters.contains(&1)).collect();
        assert_eq!(hosted.len(), 3);
        assert_eq!(watch.new_filesystems(&rows, 5).unwrap(), hosted);
        assert_eq!(watch.new_filesystems(&rows, 6).unwrap(), []);
    }
}
