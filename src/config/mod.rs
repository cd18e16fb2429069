//! The `--config` flag, and the config files that only commands read or write.

mod access;
mod certificates;
mod invitation;
mod node;
#[cfg(test)]
mod tests;

use std::fs;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
pub use sluicefs_client::config::read_text;
pub use sluicefs_client::config::{
    Address, ClientConfig, ClusterId, Interval, Size, TransportMode, VARIABLE,
};
use sluicefs_client::config::{SYSTEM_CONFIG, load};

pub use self::access::AccessFlags;
pub use self::certificates::Authority;
pub use self::invitation::Invitation;
pub use self::node::{NodeConfig, PollMode};

pub const SYSTEM_FOLDER: &str = "/etc/sluicefs";
const SYSTEM_NODE: &str = "/etc/sluicefs/node.toml";
const MIN_SECRET_BYTES: usize = 32;

#[derive(clap::Args)]
pub struct Flag {
    /// A client's config, such as the client.toml that `dev` writes; to run or change one node, its node.toml [default: the one in /etc/sluicefs]
    #[arg(long, global = true, env = VARIABLE, value_name = "FILE", hide_env_values = true)]
    config: Option<PathBuf>,
}

impl Flag {
    pub fn is_given(&self) -> bool {
        self.client_path().is_ok()
    }

    fn path_or<'a>(&'a self, system: &'a str) -> Option<&'a Path> {
        self.config.as_deref().or_else(|| Some(Path::new(system)).filter(|path| path.exists()))
    }

    pub fn client_path(&self) -> Result<&Path> {
        self.path_or(SYSTEM_CONFIG).with_context(|| {
            format!("no cluster is named; pass --config FILE or set {VARIABLE} to a client.toml")
        })
    }

    pub fn client(&self) -> Result<ClientConfig> {
        Ok(ClientConfig::load(self.client_path()?)?)
    }

    pub fn node(&self) -> Result<NodeConfig> {
        NodeConfig::load(
            self.path_or(SYSTEM_NODE).context("a node needs --config FILE, its node.toml")?,
        )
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

/// 128 random bits.
pub fn random() -> Result<u128> {
    Ok(u128::from(getrandom::u64()?) << 64 | u128::from(getrandom::u64()?))
}

/// A new cluster's secret.
pub fn new_secret() -> Result<Vec<u8>> {
    Ok(format!("{:032x}{:032x}", random()?, random()?).into())
}

/// Replaces a file, whole and durably, with one that only its owner can read.
pub fn write_private(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_added_extension("new");
    let write = || {
        // One that is there could be a link, or have another owner or mode.
        _ = fs::remove_file(&draft);
        let mut file = fs::File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        fs::File::open(std::path::absolute(path)?.with_file_name(""))?.sync_all()
    };
    write().with_context(|| format!("can't write {}", path.display()))
}

pub fn save(path: &Path, config: &impl Serialize) -> Result<()> {
    write_private(path, &toml::to_string(config)?)
}
