//! The file that takes a cluster's credentials to a new node's machine.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Result, ensure};
use futures::executor::block_on;
use serde::{Deserialize, Serialize};
use sluicefs_client::Cluster;

use super::{Address, Authority, ClusterId, NodeConfig, read_text};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Invitation {
    invitation_format: u32,
    /// Of the new node.
    pub address: IpAddr,
    pub cluster: ClusterId,
    pub allow: Vec<String>,
    pub secret: String,
    pub ca: String,
    /// Absent if the operator brings the certificates.
    pub certificate: Option<String>,
    pub key: Option<String>,
    pub nodes: BTreeMap<u64, Address>,
}

impl Invitation {
    /// `cluster` is a client of the node that `config` describes.
    pub fn issue(config: &NodeConfig, cluster: &Cluster, address: IpAddr) -> Result<Self> {
        ensure!(
            !address.is_unspecified() && !address.is_multicast(),
            "{address} is no machine's address"
        );
        ensure!(
            config.networks()?.contains(address),
            "{address} is outside `allow`; add it to that list in every node's node.toml first"
        );
        let (credentials, described) = (config.credentials()?, block_on(cluster.describe())?);
        let authority =
            config.ca_key.as_ref().map(|path| Authority::with_key(&read_text(&config.path(path))?));
        let identity =
            authority.transpose()?.map(|authority| authority.issue(address)).transpose()?;
        let (certificate, key) = identity.map(|it| (it.certificate, it.key)).unzip();
        let records = described.nodes.iter().map(|status| status.record());
        Ok(Self {
            invitation_format: FORMAT,
            address,
            cluster: config.cluster,
            allow: config.allow.clone(),
            secret: String::from_utf8(credentials.secret)?,
            ca: credentials.ca,
            certificate,
            key,
            nodes: records
                .filter_map(|node| Some((node.id, node.control_address.parse().ok()?)))
                .collect(),
        })
    }

    pub fn load(path: &Path) -> Result<Self> {
        let invitation: Self = super::load(path)?;
        let format = invitation.invitation_format;
        ensure!(
            format == FORMAT,
            "{} has format {format}; upgrade this machine's sluicefs",
            path.display()
        );
        Ok(invitation)
    }

    pub fn to_text(&self) -> Result<String> {
        Ok(toml::to_string(self)?)
    }
}
