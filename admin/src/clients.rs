//! Who is connected, and how hard each works.

use std::cmp::Reverse;

use futures::executor::block_on;
use futures::future::join_all;
use serde::Serialize;
use sluicefs_client::{Cluster, Result};
use sluicefs_proto::id::FilesystemId;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::{self, Code, Effort, ListClients};
use utoipa::ToSchema;

/// In a ranking, an operation weighs as much as this many bytes.
const OPERATION_BYTES: u64 = 64 << 10;

/// For one second, over the last second or so.
#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct Load {
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// Questions and changes that reached the metadata's leader.
    pub operations: u64,
}

#[derive(Serialize, ToSchema)]
pub struct Client {
    pub filesystem: String,
    pub session: u64,
    /// Its token's name. These four are empty for a moment after a change of leader.
    pub token: String,
    pub address: String,
    /// The client's own word, as are its bytes.
    pub host: String,
    pub program: String,
    pub load: Load,
    /// Those who are busy. Their bytes include what a cache served.
    pub users: Vec<UserLoad>,
}

#[derive(Serialize, ToSchema)]
pub struct UserLoad {
    pub uid: u32,
    pub load: Load,
}

impl From<Option<Effort>> for Load {
    fn from(effort: Option<Effort>) -> Self {
        let Effort { read_bytes, written_bytes, operations } = effort.unwrap_or_default();
        Self { read_bytes, written_bytes, operations }
    }
}

impl Load {
    fn weight(self) -> u64 {
        self.read_bytes
            .saturating_add(self.written_bytes)
            .saturating_add(self.operations.saturating_mul(OPERATION_BYTES))
    }
}

pub(crate) async fn of(cluster: &Cluster, id: FilesystemId) -> Result<Vec<message::Client>> {
    Ok(cluster.call::<message::Clients>(id.into(), Ask::ListClients(ListClients {})).await?.clients)
}

/// The busiest first. A filesystem that has no quorum has none.
pub fn list(cluster: &Cluster) -> Result<Vec<Client>> {
    let filesystems = block_on(cluster.describe())?.filesystems;
    let answers = block_on(join_all(filesystems.iter().map(|it| of(cluster, FilesystemId(it.id)))));
    let mut all = Vec::new();
    for (filesystem, answer) in filesystems.iter().zip(answers) {
        let clients = match answer {
            Err(error) if error.code().is_none_or(|code| code == Code::Stale) => continue,
            answer => answer?,
        };
        all.extend(clients.into_iter().map(|it| {
            Client {
                filesystem: filesystem.name.clone(),
                session: it.session,
                token: it.token,
                address: it.address,
                host: it.host,
                program: it.program,
                load: it.effort.into(),
                users: it
                    .users
                    .into_iter()
                    .map(|user| UserLoad { uid: user.uid, load: user.effort.into() })
                    .collect(),
            }
        }));
    }
    all.sort_by_key(|client| Reverse(client.load.weight()));
    Ok(all)
}

/// Each user's load on all of them, the busiest first.
pub fn users(clients: &[Client]) -> Vec<UserLoad> {
    let mut sums = std::collections::BTreeMap::<u32, Effort>::new();
    for &UserLoad { uid, load: Load { read_bytes, written_bytes, operations } } in
        clients.iter().flat_map(|it| &it.users)
    {
        let sum = sums.entry(uid).or_default();
        *sum = sum.each(Effort { read_bytes, written_bytes, operations }, u64::saturating_add);
    }
    let mut users =
        Vec::from_iter(sums.into_iter().map(|(uid, sum)| UserLoad { uid, load: Some(sum).into() }));
    users.sort_by_key(|user| Reverse(user.load.weight()));
    users
}
