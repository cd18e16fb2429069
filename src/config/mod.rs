//! The `--config` flag, and the config files that only commands read or write.

mod access;
mod node;

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
pub use sluicefs_client::config::{
    Address, ClientConfig, ClusterId, Interval, Size, TransportMode, VARIABLE,
};
use sluicefs_client::config::{load, read_text};

pub use self::access::AccessFlags;
pub use self::node::{CREDENTIAL_FILES, NodeConfig, PollMode};

const MIN_SECRET_BYTES: usize = 32;

#[derive(clap::Args)]
pub struct Flag {
    /// A client's config, such as the client.toml that `dev` writes; to run or change one node, its node.toml
    #[arg(long, global = true, env = VARIABLE, value_name = "FILE", hide_env_values = true)]
    config: Option<PathBuf>,
}

impl Flag {
    pub fn is_given(&self) -> bool {
        self.config.is_some()
    }

    pub fn client_path(&self) -> Result<&Path> {
        self.config.as_deref().with_context(|| {
            format!("no cluster is named; pass --config FILE or set {VARIABLE} to a client.toml")
        })
    }

    pub fn client(&self) -> Result<ClientConfig> {
        Ok(ClientConfig::load(self.client_path()?)?)
    }

    pub fn node(&self) -> Result<NodeConfig> {
        NodeConfig::load(self.config.as_ref().context("a node needs --config FILE, its node.toml")?)
    }
}

/// The text of a file, without the white space around it.
pub fn read_secret(path: &Path) -> Result<Vec<u8>> {
    let secret = read_text(path)?.trim().as_bytes().to_vec();
    ensure!(
        secret.len() >= MIN_SECRET_BYTES,
        "{} is too short for a secret; give at least {MIN_SECRET_BYTES} random characters",
        path.display()
    );
    Ok(secret)
}

/// Replaces a file, whole and durably, with one that only its owner can read.
pub fn write_private(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_added_extension("new");
    let write = || {
        let mut file =
            fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        fs::File::open(path.parent().unwrap_or(path))?.sync_all()
    };
    write().with_context(|| format!("can't write {}", path.display()))
}

pub fn save(path: &Path, config: &impl Serialize) -> Result<()> {
    write_private(path, &toml::to_string(config)?)
}
