//! A handle on a cluster, and the calls that need no session.

mod delegation;
mod leaders;
mod map;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_proto::id::{FilesystemId, GroupId};
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    self, Caller, Code, CreateFilesystem, Failure, GetSummary, Query, SetDetail, Summary, query,
};
use sluicefs_proto::shard::MAX_SHARD_BYTES;

use self::leaders::Leaders;
use self::map::Map;
use crate::environment::{Environment, Retry};
use crate::error::{Error, Result};
use crate::filesystem::split_name;
use crate::lock::Mutex;
use crate::options::{Access, Options};
use crate::runtime;

const MIN_CHUNK_BYTES: usize = 4 << 10;

/// A handle on a cluster. Clones share their connections.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    environment: Environment,
    options: Options,
    seeds: Vec<SocketAddr>,
    leaders: Arc<Leaders>,
    map: Mutex<Arc<Map>>,
}

impl Cluster {
    /// Starts the client's I/O threads, which end with its last handle. Connections open lazily.
    pub fn connect(access: &Access, options: Options) -> Result<Self> {
        Self::new(runtime::start(access, &options)?, access.nodes.clone(), options)
    }

    /// A client in the given environment. `nodes` are control addresses.
    pub fn new(environment: Environment, nodes: Vec<SocketAddr>, options: Options) -> Result<Self> {
        if nodes.is_empty() {
            return Err(Error::Setup("no node's address is given; name at least one".into()));
        }
        if !(MIN_CHUNK_BYTES..=MAX_SHARD_BYTES).contains(&options.chunk_bytes) {
            return Err(Error::Setup("a chunk must be from 4 KiB to 4 MiB".into()));
        }
        let (leaders, map) = Default::default();
        Ok(Self(Arc::new(Shared { environment, options, seeds: nodes, leaders, map })))
    }

    /// A client on the same connections whose calls give up sooner.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        let options =
            Options { timeout: timeout.min(self.options().timeout), ..self.options().clone() };
        let shorter = Self::new(self.environment().share(), self.0.seeds.clone(), options);
        shorter.expect("these settings have been checked")
    }

    /// What it runs on.
    pub fn environment(&self) -> &Environment {
        &self.0.environment
    }

    /// Its limits.
    pub fn options(&self) -> &Options {
        &self.0.options
    }

    pub(crate) fn now(&self) -> Duration {
        self.environment().clock.now()
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.environment().clock.spawn(Box::pin(task));
    }

    pub(crate) fn retry(&self) -> Retry<'_> {
        Retry::new(self.environment().clock.as_ref(), self.options().timeout)
    }

    /// The id of the filesystem of that name.
    pub async fn find_filesystem(&self, name: &str) -> Result<FilesystemId> {
        Ok(FilesystemId(self.describe_filesystem(name).await?.id))
    }

    /// Its record. A snapshot's name after it makes no difference.
    pub async fn describe_filesystem(&self, name: &str) -> Result<message::Filesystem> {
        let (name, _) = split_name(name);
        let message::Cluster { filesystems, token, .. } = self.describe_briefly().await?;
        let found = filesystems.iter().find(|record| record.name == name).cloned();
        let detail = || match filesystems
            .first()
            .filter(|_| token.is_some_and(|it| !it.is_administrators()))
        {
            Some(own) => format!("the token is for {}, not {name:?}; use another config", own.name),
            None => format!("there is no filesystem named {name:?}; see `sluicefs fs list`"),
        };
        Ok(found.ok_or_else(|| Failure::new(Code::NotFound, detail()))?)
    }

    /// Makes a filesystem. The request's nonce is filled in here.
    pub async fn create_filesystem(&self, create: CreateFilesystem) -> Result<message::Filesystem> {
        let create = CreateFilesystem { nonce: self.environment().random(), ..create };
        self.call(GroupId::CLUSTER, Ask::CreateFilesystem(create)).await
    }

    /// A filesystem's usage and placement.
    pub async fn summarize(&self, group: GroupId) -> Result<Summary> {
        self.summarize_with(group, SetDetail::Counted).await
    }

    /// The same with less of its sets, which cost its leader much in a large cluster.
    pub async fn summarize_with(&self, group: GroupId, sets: SetDetail) -> Result<Summary> {
        let ask = query::Kind::GetSummary(GetSummary { sets: sets.into() });
        self.query(group, &Caller::default(), ask).await
    }

    /// A linearizable read of a filesystem.
    pub async fn query<T>(&self, group: GroupId, caller: &Caller, kind: query::Kind) -> Result<T>
    where
        T: TryFrom<Answer, Error = Failure>,
    {
        let query = Query { caller: Some(caller.clone()), kind: Some(kind), ..Query::default() };
        self.call(group, Ask::Query(query)).await
    }

    /// Asks the group's leader, wherever it is, until it answers or the timeout passes. The request
    /// may arrive more than once, so it must be safe to repeat.
    pub async fn call<T>(&self, group: GroupId, ask: Ask) -> Result<T>
    where
        T: TryFrom<Answer, Error = Failure>,
    {
        Ok(T::try_from(self.ask(group, ask).await?)?)
    }
}
