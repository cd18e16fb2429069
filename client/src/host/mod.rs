//! What a host's commands ask of a client: to stage, to drain, and how it is doing. A mount passes
//! their requests on from its `channel`, so that they need no token, and no right to its cache.

pub mod channel;
mod draining;
mod meter;
mod staging;
mod tree;

use prost::Message;
use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::host_request::Kind as Ask;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{
    Caller, DeviceLoad, Expire, Expiries, GetLoads, HostRequest, HostResponse, ListExpiries, Loads,
    Node, NodeStatus, NodeVitals, SetExpiry, Statistics, query,
};

pub use self::meter::{Meter, UserMeter};
pub use self::staging::Stagings;
use crate::error::{Error, Result};
use crate::filesystem::{Client, Filesystem};
use crate::tier::Tier;

/// What one answer has room for.
const PAGE_OF_LOADS_BYTES: usize = 10 << 10;

impl Client {
    fn tier(&self) -> Result<&Tier> {
        let why =
            "there is no cache here; mount with --cache-dir, or set `cache_dir` in the config";
        self.tier.as_ref().ok_or_else(|| Error::Setup(why.into()))
    }
}

impl Filesystem {
    /// Carries out a request that was made on the file or directory `at`, which `caller` has open.
    pub async fn serve(
        &self,
        caller: &Caller,
        at: InodeId,
        request: HostRequest,
    ) -> Result<HostResponse> {
        let (client, at, mut response) = (&self.0, self.0.rooted(at), HostResponse::default());
        let unknown =
            || Error::local(libc::EOPNOTSUPP, "the mount is too old for that; upgrade it");
        match request.kind.ok_or_else(unknown)? {
            Ask::Stage(stage) => response.staging = Some(self.stage(caller, at, stage).await?),
            Ask::Unstage(which) => {
                response.released = client.tier()?.release(caller, which).await?
            }
            Ask::GetTier(get) => {
                response.tier = Some(client.tier()?.describe(caller.uid, get.skipped_pins).await)
            }
            Ask::Drain(drain) if drain.accepts_loss => self.accept_loss(caller).await?,
            Ask::Drain(drain) => response.draining = Some(self.drain(caller, drain.marks).await?),
            Ask::GetStatistics(_) => response.statistics = Some(self.statistics(caller)),
            Ask::GetLoads(get) => response.loads = Some(self.loads(get).await?),
            Ask::Expire(expire) => response.expires = self.expire(caller, at, expire).await?,
        }
        Ok(response)
    }

    async fn expire(
        &self,
        caller: &Caller,
        parent: InodeId,
        Expire { name, expires }: Expire,
    ) -> Result<u64> {
        if let Some(expires) = expires {
            let set = Kind::SetExpiry(SetExpiry { parent: parent.0, name, expires });
            return self.0.submit(caller, set).await.map(|_| expires);
        }
        let directory = self.lookup(caller, parent, &name).await?.id;
        let list = query::Kind::ListExpiries(ListExpiries { after: directory - 1 });
        let Expiries { expiries, .. } = self.0.query(&Caller::default(), list).await?;
        Ok(expiries.first().filter(|it| it.directory == directory).map_or(0, |it| it.expires))
    }

    /// What it has done since it was opened.
    pub fn statistics(&self, caller: &Caller) -> Statistics {
        let Client { meter, stripes, tier, drain, .. } = &*self.0;
        Statistics {
            traffic: Some(stripes.traffic()),
            has_tier: tier.is_some(),
            backlog: drain.as_ref().map(|drain| drain.backlog(caller)),
            ..meter.read()
        }
    }

    async fn loads(&self, GetLoads { after_node }: GetLoads) -> Result<Loads> {
        let (mut page, mut bytes) = (Loads::default(), 0);
        let mut nodes = self.cluster().describe().await?.nodes;
        nodes.sort_by_key(|status| status.record().id);
        for status in nodes.iter().filter(|status| status.record().id > after_node) {
            let traffic = |load: &DeviceLoad| DeviceLoad {
                id: load.id,
                traffic: load.traffic,
                ..DeviceLoad::default()
            };
            let brief = NodeStatus {
                node: Some(Node { id: status.record().id, ..Node::default() }),
                presence: status.presence,
                loads: status.loads.iter().map(traffic).collect(),
                vitals: status
                    .vitals
                    .map(|it| NodeVitals { cpu_ns: it.cpu_ns, ..NodeVitals::default() }),
                ..NodeStatus::default()
            };
            bytes += brief.encoded_len() + 4;
            page.has_more = bytes > PAGE_OF_LOADS_BYTES && !page.nodes.is_empty();
            if page.has_more {
                break;
            }
            page.nodes.push(brief);
        }
        Ok(page)
    }
}
