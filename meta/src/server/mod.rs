//! A node's metadata server: the control port, a link to each peer, and a thread for each group.

mod connection;
mod credentials;
mod folder;
mod gate;
mod host;
mod link;
mod prefetch;
mod runner;
mod visitor;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use sluicefs_proto::id::{GroupId, NodeId};
use sluicefs_proto::limits::MAX_FRAME_BYTES;
use sluicefs_proto::message::Bench;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::ticket::TicketKey;
use sluicefs_proto::tls;
use sluicefs_raft::Storage;
use tokio::runtime::Runtime;
use tokio_util::codec::LengthDelimitedCodec;

pub use self::credentials::{Credentials, admin_token};
pub use self::folder::Folder;
pub use self::gate::{Gate, Refused};
use self::host::Host;
use crate::addresses::Addresses;
use crate::group::{Role, Start};

/// What a metadata server needs.
#[derive(Clone)]
pub struct ServerConfig {
    /// This node.
    pub node: NodeId,
    /// The control port.
    pub listen: SocketAddr,
    /// Holds the Raft log and each group's state.
    pub dir: PathBuf,
    /// The control addresses of some nodes. The cluster's records have the others.
    pub nodes: BTreeMap<NodeId, SocketAddr>,
    /// How nodes and clients know each other.
    pub credentials: Credentials,
    /// Whom it lets in. It keeps that up to date with the cluster's tokens.
    pub gate: Gate,
    /// The most memory that one group's state is cached in.
    pub cache_bytes_per_group: usize,
    /// How long a node or device may be silent before it is taken for lost.
    pub repair_after: Duration,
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
        "{0} holds no metadata; pass --bootstrap if the whole cluster is new, or --join if this node \
         is. One that has lost its metadata needs a new id: see `sluicefs node add`"
    )]
    Empty(PathBuf),
    /// The folder is part of a cluster already.
    #[error("{0} already holds metadata; start the node without --bootstrap or --join")]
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

        let addresses = Addresses::default();
        config.nodes.iter().for_each(|(&node, &address)| addresses.set(node, address));
        let host = Arc::new(Host {
            node: config.node,
            links: link::Links::new(
                config.node,
                config.listen,
                connector,
                runtime.handle().clone(),
            ),
            addresses,
            written_off: folder::written_off(&config.dir)?,
            unopened: parking_lot::Mutex::default(),
            survivors: parking_lot::Mutex::default(),
            storage,
            prefetch: prefetch::Pool::start()?,
            ticket_key: TicketKey::derive(secret),
            groups: parking_lot::RwLock::default(),
            gate: config.gate,
            benches: config.benches,
            on_failure: Box::new(on_failure),
        });
        host.start_group(
            GroupId::CLUSTER,
            Role::Cluster { start: Start::Resume, repair_after: config.repair_after },
        )?;
        runtime.spawn(connection::accept(listener, acceptor, Arc::clone(&host)));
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
