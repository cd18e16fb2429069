//! A node's metadata server: the control port, a link to each peer, and a thread for each group.

mod connection;
mod credentials;
mod host;
mod link;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_proto::limits::MAX_FRAME_BYTES;
use sluicefs_proto::message::Bench;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::ticket::TicketKey;
use sluicefs_proto::tls;
use sluicefs_raft::{Members, ReplicaConfig, Storage};
use tokio::runtime::Runtime;
use tokio_util::codec::LengthDelimitedCodec;

pub use self::credentials::{Credentials, admin_token};
use self::host::Host;
use crate::group::{Group, Role};

/// The cluster group's other members follow it as learners.
const CLUSTER_VOTERS: usize = 5;
const BOOTSTRAP_CACHE_BYTES: usize = 1 << 20;

/// What a metadata server needs.
pub struct ServerConfig {
    /// This node.
    pub node: NodeId,
    /// The control port.
    pub listen: SocketAddr,
    /// Holds the Raft log and each group's state.
    pub dir: PathBuf,
    /// The control address of every node, this one included.
    pub nodes: BTreeMap<NodeId, SocketAddr>,
    /// How nodes and clients know each other.
    pub credentials: Credentials,
    /// The most memory that one group's state is cached in.
    pub cache_bytes_per_group: usize,
    /// Takes the requests that are for this node and no group, each with the way to answer it.
    pub benches: SyncSender<BenchRequest>,
}

/// A request of a benchmark, and where its answer goes.
pub type BenchRequest = (Bench, Box<dyn FnOnce(Answer) + Send>);

/// Why a metadata server can't start or go on.
#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    /// The control port is not to be had.
    #[error("can't listen on {address}: {cause}; free that port or give this node another address")]
    Listen {
        /// What was asked for.
        address: SocketAddr,
        /// The system's answer.
        cause: io::Error,
    },
    /// The folder has never been part of a cluster, or has been wiped.
    #[error(
        "{0} holds no metadata; pass --bootstrap only if the whole cluster is new, since a node \
         that has lost its metadata must not vote again"
    )]
    Empty(PathBuf),
    /// The folder is part of a cluster already.
    #[error("{0} already holds metadata; start the node without --bootstrap")]
    NotEmpty(PathBuf),
    /// The log or a group's state has failed.
    #[error(transparent)]
    Storage(#[from] sluicefs_raft::Error),
    /// A certificate or key is unusable.
    #[error(transparent)]
    Tls(#[from] tls::TlsError),
    /// The system refused a thread or a descriptor.
    #[error("can't start the metadata server: {0}")]
    System(#[from] io::Error),
}

/// Makes empty storage a founding member of a new cluster of `nodes`. `prepare` runs once the
/// storage is known to be empty, and if it fails the storage stays so.
pub fn bootstrap<E: From<ServerError>>(
    dir: &Path,
    node: NodeId,
    nodes: &[NodeId],
    prepare: impl FnOnce() -> Result<(), E>,
) -> Result<(), E> {
    let storage = Storage::open(dir, BOOTSTRAP_CACHE_BYTES).map_err(ServerError::from)?;
    if !storage.groups().map_err(ServerError::from)?.is_empty() {
        return Err(ServerError::NotEmpty(dir.into()).into());
    }
    prepare()?;
    Ok(found(&storage, node, nodes)?)
}

fn found(storage: &Storage, node: NodeId, nodes: &[NodeId]) -> Result<(), ServerError> {
    let mut voters = nodes.to_vec();
    voters.sort_unstable();
    let learners = voters.split_off(CLUSTER_VOTERS.min(voters.len()));
    let role = Role::Cluster { founders: Some(Members { voters, learners }) };
    let id = GroupId::CLUSTER;
    let config = ReplicaConfig::new(id, node, 0);
    Ok(Group::open(config, role, Arc::default(), storage.log(id), storage.state(id))?
        .checkpoint()?)
}

/// A running metadata server. Dropping it stops it cleanly.
pub struct Server {
    host: Arc<Host>,
    runtime: Option<Runtime>,
}

impl Server {
    /// Starts serving. `on_failure` is called if a group must stop; the node should then exit.
    pub fn start(
        config: ServerConfig,
        on_failure: impl Fn(ServerError) + Send + Sync + 'static,
    ) -> Result<Self, ServerError> {
        let Credentials { ca, identity, secret } = &config.credentials;
        let acceptor = tls::server_config(ca, identity)?.into();
        let connector: tokio_rustls::TlsConnector = tls::client_config(ca, Some(identity))?.into();
        let storage = Storage::open(&config.dir, config.cache_bytes_per_group)?;
        if !storage.groups()?.contains(&GroupId::CLUSTER) {
            return Err(ServerError::Empty(config.dir));
        }

        // Workers only move frames, and each one more costs wake-ups on every call.
        let workers = std::thread::available_parallelism()?.get().div_ceil(8).min(4);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(workers)
            .thread_name("control")
            .enable_all()
            .build()?;
        let listener = runtime
            .block_on(tokio::net::TcpListener::bind(config.listen))
            .map_err(|cause| ServerError::Listen { address: config.listen, cause })?;

        let peers = config.nodes.iter().filter(|(id, _)| **id != config.node);
        let start_link = |(&peer, &address)| {
            let (link, task) = link::open(config.node, peer, address, connector.clone());
            runtime.spawn(task);
            (peer, link)
        };
        let host = Arc::new(Host {
            node: config.node,
            links: peers.map(start_link).collect(),
            addresses: Arc::new(config.nodes),
            storage,
            ticket_key: TicketKey::derive(secret),
            groups: parking_lot::RwLock::default(),
            benches: config.benches,
            on_failure: Box::new(on_failure),
        });
        host.start_group(GroupId::CLUSTER, Role::Cluster { founders: None })?;
        runtime.spawn(connection::accept(listener, acceptor, secret.clone(), Arc::clone(&host)));
        Ok(Self { host, runtime: Some(runtime) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.runtime.take());
        self.host.stop();
    }
}

fn frames() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME_BYTES).new_codec()
}
