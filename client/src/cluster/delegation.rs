//! A node's client whose requests count as those of someone who has shown the node a token.

use std::net::SocketAddr;
use std::sync::Arc;

use futures::future::BoxFuture;
use prost::Message;
use sluicefs_proto::id::GroupId;
use sluicefs_proto::message::request::Ask;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{Delegated, Permit, Request};

use super::{Cluster, Shared};
use crate::environment::{LinkError, Metadata};
use crate::lock::Mutex;

struct Delegate {
    node: Arc<dyn Metadata>,
    permit: Permit,
}

impl Metadata for Delegate {
    fn call(
        &self,
        node: SocketAddr,
        group: GroupId,
        ask: Ask,
    ) -> BoxFuture<'static, Result<Answer, LinkError>> {
        let request = Request { ask: Some(ask), ..Request::default() }.encode_to_vec();
        self.node.call(
            node,
            group,
            Ask::Delegated(Delegated { permit: Some(self.permit.clone().into()), request }),
        )
    }
}

impl Cluster {
    /// A client on the same connections, with only the permit's rights. This one must be a node's.
    pub fn on_behalf_of(&self, permit: Permit) -> Self {
        let Shared { environment, options, seeds, leaders, map } = &*self.0;
        let mut environment = environment.share();
        environment.metadata = Arc::new(Delegate { node: environment.metadata, permit });
        let (leaders, map) = (Arc::clone(leaders), Mutex::new(Arc::clone(&map.lock())));
        Self(Arc::new(Shared {
            environment,
            options: options.clone(),
            seeds: seeds.clone(),
            leaders,
            map,
        }))
    }
}
