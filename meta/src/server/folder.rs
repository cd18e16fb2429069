//! What is done to a node's metadata while the node is stopped.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_raft::{Error, Members, ReplicaConfig, Storage};

use super::ServerError;
use crate::addresses::Addresses;
use crate::cluster::VOTERS;
use crate::group::{Group, Role, Start};

const CACHE_BYTES: usize = 1 << 20;
const WRITTEN_OFF: &str = "written-off";
const WRITTEN_OFF_HEADING: &str = "sluicefs written-off nodes format 1";

/// A node's metadata folder, locked.
pub struct Folder {
    dir: PathBuf,
    node: NodeId,
    storage: Storage,
}

impl Folder {
    /// Fails unless it has never been part of a cluster. It is made if it is missing.
    pub fn empty(dir: &Path, node: NodeId) -> Result<Self, ServerError> {
        let storage = Storage::open(dir, CACHE_BYTES)?;
        if !storage.groups()?.is_empty() {
            return Err(ServerError::NotEmpty(dir.into()));
        }
        Ok(Self { dir: dir.into(), node, storage })
    }

    /// Fails unless it is part of a cluster.
    pub fn existing(dir: &Path, node: NodeId) -> Result<Self, ServerError> {
        let storage = dir.exists().then(|| Storage::open(dir, CACHE_BYTES)).transpose()?;
        match storage {
            Some(storage) if storage.groups()?.contains(&GroupId::CLUSTER) => {
                Ok(Self { dir: dir.into(), node, storage })
            }
            _ => Err(ServerError::Empty(dir.into())),
        }
    }

    /// Makes it a founding member of a new cluster of `nodes`.
    pub fn found(self, nodes: &[NodeId]) -> Result<(), ServerError> {
        let mut voters = nodes.to_vec();
        voters.sort_unstable();
        let learners = voters.split_off(VOTERS.min(voters.len()));
        self.begin(Start::Found(Members { voters, learners }))
    }

    /// Makes it a member of the cluster whose leader has just accepted its id.
    pub fn join(self) -> Result<(), ServerError> {
        self.begin(Start::Join)
    }

    fn begin(self, start: Start) -> Result<(), ServerError> {
        let (id, role) = (GroupId::CLUSTER, Role::Cluster { start, repair_after: Duration::MAX });
        let (config, log) = (ReplicaConfig::new(id, self.node, 0), self.storage.log(id));
        Ok(Group::open(config, role, Addresses::default(), log, self.storage.state(id))?
            .checkpoint()?)
    }

    /// Each group that it has, with its members at the end of the log that is known to be committed.
    pub fn members(&self) -> Result<Vec<(GroupId, Members)>, ServerError> {
        let mut all = Vec::new();
        for id in self.storage.groups()? {
            let mut config = ReplicaConfig::new(id, self.node, 0);
            config.written_off = written_off(&self.dir)?;
            all.push((
                id,
                sluicefs_raft::stored_members(
                    &config,
                    self.storage.log(id),
                    self.storage.state(id),
                )?,
            ));
        }
        Ok(all)
    }

    /// From its next start, the node takes these for no members of any group, and never hears them.
    pub fn write_off(&self, nodes: &[NodeId]) -> Result<(), ServerError> {
        let all: BTreeSet<NodeId> =
            written_off(&self.dir)?.into_iter().chain(nodes.iter().copied()).collect();
        let path = self.dir.join(WRITTEN_OFF);
        let draft = path.with_extension("new");
        let mut file = File::create(&draft)?;
        writeln!(file, "{WRITTEN_OFF_HEADING}")?;
        all.iter().try_for_each(|node| writeln!(file, "{node}"))?;
        file.sync_all()?;
        fs::rename(&draft, &path)?;
        Ok(File::open(&self.dir)?.sync_all()?)
    }
}

pub fn written_off(dir: &Path) -> Result<Vec<NodeId>, ServerError> {
    let path = dir.join(WRITTEN_OFF);
    let text = match fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        text => text?,
    };
    let mut lines = text.lines();
    let is_known = lines.next() == Some(WRITTEN_OFF_HEADING);
    let nodes: Option<Vec<NodeId>> = lines.map(|line| line.parse().ok().map(NodeId)).collect();
    Ok(nodes
        .filter(|_| is_known)
        .ok_or_else(|| Error::Corrupt(format!("{} is no list of nodes", path.display())))?)
}
