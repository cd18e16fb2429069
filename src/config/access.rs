//! Who may use a volume.

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result};
use sluicefs_admin::volumes::VolumeAccess;
use sluicefs_proto::message::Access;
use sluicefs_proto::nvme::chap::Secret;

use super::read_text;
use crate::text::notice;

// Secrets are in files, so that no command line shows them.
#[derive(clap::Args)]
#[group(id = "access")]
pub struct AccessFlags {
    /// Let in the host with this NQN, which is in its /etc/nvme/hostnqn; may be repeated
    #[arg(long, value_name = "NQN")]
    allow_host: Vec<String>,
    /// Let in every host that can reach the node
    #[arg(long, conflicts_with = "allow_host")]
    allow_any_host: bool,
    /// Hosts must know the secret in this file, made by `nvme gen-dhchap-key`
    #[arg(long, value_name = "FILE")]
    host_secret: Option<PathBuf>,
    /// Hosts may have the node prove that it knows the secret in this file
    #[arg(long, value_name = "FILE", requires = "host_secret")]
    controller_secret: Option<PathBuf>,
    /// Take the secrets off a volume that has them
    #[arg(long, conflicts_with = "host_secret")]
    no_secret: bool,
}

impl AccessFlags {
    pub fn request(&self) -> Result<VolumeAccess> {
        let Access { hosts, any_host, host_secret, controller_secret } = self.read()?;
        Ok(VolumeAccess {
            allowed_hosts: hosts,
            allows_any_host: any_host,
            host_secret,
            controller_secret,
            no_secret: self.no_secret,
        })
    }

    pub fn read(&self) -> Result<Access> {
        let secret = |path: &Path| {
            anyhow::ensure!(
                !path.to_string_lossy().starts_with("DHHC-1:"),
                "a secret is given in place of a file; put it in one, and name that"
            );
            let text = read_text(path)?.trim().to_owned();
            text.parse::<Secret>()
                .map_err(Error::msg)
                .with_context(|| path.display().to_string())?;
            Ok(text)
        };
        let access = Access {
            hosts: self.allow_host.iter().map(|host| host.trim().into()).collect(),
            any_host: self.allow_any_host,
            host_secret: self.host_secret.as_deref().map(secret).transpose()?,
            controller_secret: self.controller_secret.as_deref().map(secret).transpose()?,
        };
        access.check().map_err(Error::msg)?;
        if access.hosts.is_empty() && !access.any_host {
            notice("no host is allowed to connect; name one with --allow-host NQN");
        }
        Ok(access)
    }
}
