//! What the driver says of itself.

use tonic::{Request, Response};

use crate::schema::identity_server::Identity;
use crate::schema::plugin_capabilities::{Capability, capability};
use crate::schema::{Kind, Nothing, PluginCapabilities, PluginInfo};
use crate::{Reply, Service};

const NAME: &str = "csi.sluicefs.org";
const CONTROLLER_SERVICE: Kind = Kind { number: 1 };
const ONLINE_EXPANSION: Kind = Kind { number: 1 };

#[tonic::async_trait]
impl Identity for Service {
    async fn get_plugin_info(&self, _: Request<Nothing>) -> Reply<PluginInfo> {
        Ok(Response::new(PluginInfo {
            name: NAME.into(),
            vendor_version: env!("CARGO_PKG_VERSION").into(),
        }))
    }

    async fn get_plugin_capabilities(&self, _: Request<Nothing>) -> Reply<PluginCapabilities> {
        let kinds = [
            capability::Kind::Service(CONTROLLER_SERVICE),
            capability::Kind::VolumeExpansion(ONLINE_EXPANSION),
        ];
        Ok(Response::new(PluginCapabilities {
            capabilities: kinds.map(|kind| Capability { kind: Some(kind) }).into(),
        }))
    }

    /// It does not ask the cluster: a failure would get the driver's pod restarted, and its mounts with it.
    async fn probe(&self, _: Request<Nothing>) -> Reply<Nothing> {
        Ok(Response::new(Nothing {}))
    }
}
