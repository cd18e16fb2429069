//! The records of filesystems. All else about one is in its own group.

use std::collections::BTreeSet;

use sluicefs_proto::limits::MAX_FILESYSTEMS;
use sluicefs_proto::message::{
    ClusterHeader, Code, CreateFilesystem, Duty, Failure, Filesystem, Pointer, Protection,
};
use sluicefs_proto::standing::Standings;
use sluicefs_proto::volume::check_label;

use super::{filesystems, invalid, nodes, tokens};
use crate::plan::{sets, voters};
use crate::refusal::{Checked, require_sharing_level};
use crate::table::{Key, Table, Writer};

fn name_key(name: &str) -> Key<Pointer> {
    Key::new(b'm').bytes(name.as_bytes())
}

pub fn create(
    writer: &mut Writer,
    header: &mut ClusterHeader,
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
    if writer.rows().list_tails(filesystems(), &[], MAX_FILESYSTEMS)?.len() == MAX_FILESYSTEMS {
        return Err(invalid(format!(
            "a cluster holds at most {MAX_FILESYSTEMS} filesystems; delete one"
        )));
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

    let up: Vec<_> =
        serving.iter().filter(|node| !down.contains(&node.record().id)).cloned().collect();
    if up.is_empty() {
        return Err(invalid("every node that could hold it is down; start one first".into()));
    }

    // The header is stored even after a refusal, so every check comes before this.
    header.last_filesystem += 1;
    let id = header.last_filesystem;
    // Filesystems start at different nodes, which spreads their leaders.
    let first_voter = serving[(id as usize - 1) % serving.len()].record().id;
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
        feature_level: if header.feature_level > 1 { header.feature_level } else { 0 },
    };
    writer.put(&name_key(&filesystem.name), &Pointer { id: id.into() })?;
    writer.put(&filesystems().number(id.into()), &filesystem)?;
    Ok(filesystem)
}

/// One that is gone already is no error, so that a retry succeeds.
pub fn delete(writer: &mut Writer, header: &mut ClusterHeader, index: u64, id: u32) -> Checked<()> {
    require_sharing_level(header.feature_level)?;
    let key = filesystems().number(id.into());
    if let Some(filesystem) = writer.rows().read(&key)? {
        writer.delete(&key)?;
        writer.delete(&name_key(&filesystem.name))?;
        tokens::revoke_all(writer, header, |token| token.filesystem == id)?;
        header.access_index = index;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::tests::MemoryRows;

    #[test]
    fn a_create_that_finds_every_node_down_uses_up_no_id() {
        let (mut rows, mut header) = (MemoryRows::default(), ClusterHeader::default());
        let mut writer = Writer::new(&mut rows, 1, 0);
        let node = crate::plan::tests::nodes(1, 1)[0].record().clone();
        let mut ask =
            CreateFilesystem { name: "a".into(), down: vec![node.id], ..Default::default() };
        assert!(nodes::register(&mut writer, node).is_ok());
        assert!(create(&mut writer, &mut header, ask.clone()).is_err());
        ask.down.clear();
        assert_eq!(create(&mut writer, &mut header, ask).ok().map(|made| made.id), Some(1));
    }
}
