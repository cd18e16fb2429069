//! Starting a node's REST API, and doing for it what only the node can.

use std::net::IpAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use sluicefs_admin::{Made, api};
use sluicefs_client::Cluster;
use sluicefs_client::config::BRIEF_TIMEOUT;
use sluicefs_keeper::Keeper;
use sluicefs_meta::{Credentials, Gate};
use sluicefs_proto::id::DeviceId;
use sluicefs_proto::message::NodeReport;
use sluicefs_proto::tls::{self, Identity};
use sluicefs_target::device::vfio::PciAddress;

use crate::commands::device_add;
use crate::config::{Invitation, NodeConfig, read_text};

struct Node {
    cluster: Cluster,
    keeper: Arc<Keeper>,
    /// Locked while it is rewritten.
    config: Mutex<PathBuf>,
}

pub fn start(
    config: &NodeConfig,
    cluster: &Cluster,
    gate: Gate,
    keeper: Arc<Keeper>,
) -> Result<()> {
    let Some((address, url)) = config.api.zip(config.api_url()) else { return Ok(()) };
    let Credentials { ca, mut identity, .. } = config.credentials()?;
    if let Some((certificate, key)) = config.api_certificate.as_ref().zip(config.api_key.as_ref()) {
        identity = Identity {
            certificate: read_text(&config.path(certificate))?,
            key: read_text(&config.path(key))?,
        };
    }
    let tls = url.starts_with("https").then(|| tls::web_config(&identity)).transpose()?;
    let cluster = cluster.with_timeout(BRIEF_TIMEOUT);
    let node =
        Box::new(Node { cluster: cluster.clone(), keeper, config: config.file.clone().into() });
    api::serve(api::Config { listen: address.0, tls, gate, cluster, ca, node }).with_context(
        || format!("can't listen on {address}; free that port or give `api` another"),
    )?;
    tracing::info!("the REST API and the console are at {url}");
    Ok(())
}

impl Node {
    /// A caller must not have the node write to just any file.
    fn add(&self, path: &Path) -> Result<Made<DeviceId>> {
        let file = self.config.lock();
        let served = self.keeper.report().node.unwrap_or_default().devices;
        if let Some(device) = served.iter().find(|device| Path::new(&device.path) == path) {
            return Ok(Made { record: DeviceId(device.id), is_new: false });
        }
        let is_block =
            path.is_absolute() && path.metadata().is_ok_and(|it| it.file_type().is_block_device());
        ensure!(
            is_block || PciAddress::in_path(path).is_some(),
            "that is no block device of this node, nor vfio:ADDRESS"
        );
        Ok(Made {
            record: device_add::add(&NodeConfig::load(&file)?, path, None, false)?,
            is_new: true,
        })
    }
}

impl api::Node for Node {
    fn report(&self) -> NodeReport {
        self.keeper.report()
    }

    fn add_device(&self, path: &str) -> Result<Made<DeviceId>, String> {
        self.add(path.as_ref()).map_err(|error| format!("{error:#}"))
    }

    fn invite(&self, address: IpAddr) -> Result<String, String> {
        let config = NodeConfig::load(&self.config.lock());
        let invitation =
            config.and_then(|config| Invitation::issue(&config, &self.cluster, address)?.to_text());
        invitation
            .inspect(|_| tracing::info!("invited a node at {address}"))
            .map_err(|error| format!("{error:#}"))
    }
}
