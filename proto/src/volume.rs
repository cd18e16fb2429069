//! What makes a volume valid, and the name that hosts know it by.

use crate::message::{Access, Backing, PlacedVolume, Volume};
use crate::nvme::Nqn;
use crate::nvme::chap::Secret;

/// The size of a volume's logical blocks.
pub const VOLUME_BLOCK_BYTES: u64 = 4096;
/// The most volumes of one target.
pub const MAX_VOLUMES: usize = 1024;
/// The most hosts that one volume names.
pub const MAX_ALLOWED_HOSTS: usize = 256;
/// The longest name of a filesystem or a volume.
pub const MAX_LABEL_BYTES: usize = 63;
/// The name of every volume that is not stored starts with this.
pub const SCRATCH_NQN_PREFIX: &str = "nqn.2026-01.org.sluicefs:scratch:";

/// Whether `name` can name a `thing` such as a volume. It must be safe in an NQN, a path and a URL.
pub fn check_label(thing: &str, name: &str) -> Result<(), String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    if name.len() <= MAX_LABEL_BYTES
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(plain)
    {
        return Ok(());
    }
    let shown: String = name.chars().take(MAX_LABEL_BYTES + 1).collect();
    Err(format!(
        "{shown:?} can't name a {thing}; use up to {MAX_LABEL_BYTES} letters, digits, '-', '_' \
         and '.', starting with a letter or digit"
    ))
}

impl Volume {
    /// Its subsystem. The id keeps a host from taking a later volume of the same name for it.
    pub fn nqn(&self) -> String {
        let prefix = match self.backing() {
            Backing::Stored => "nqn.2026-01.org.sluicefs:volume:",
            Backing::Scratch | Backing::Nothing => SCRATCH_NQN_PREFIX,
        };
        format!("{prefix}{}:{:016x}", self.name, self.id)
    }

    /// Its size in blocks, rounded up.
    pub fn blocks(&self) -> u64 {
        self.size_bytes.div_ceil(VOLUME_BLOCK_BYTES)
    }

    /// Says what is wrong with it, if anything is.
    pub fn check(&self) -> Result<(), String> {
        check_label("volume", &self.name)?;
        if self.size_bytes == 0 {
            return Err("a volume can't be empty; give a size such as 10GiB".into());
        }
        self.access.as_ref().map_or(Ok(()), Access::check)
    }
}

impl PlacedVolume {
    /// The volume itself.
    pub fn spec(&self) -> Volume {
        self.volume.clone().unwrap_or_default()
    }

    /// Whether its node has dealt with the latest change.
    pub fn is_settled(&self) -> bool {
        self.settled_revision == self.revision
    }
}

impl Access {
    /// Whether it lets in the host of this name, secrets aside.
    pub fn allows(&self, host_nqn: &str) -> bool {
        self.any_host || self.hosts.iter().any(|allowed| allowed == host_nqn)
    }

    /// The secret that hosts must know, and the one that they may ask the controller to prove.
    pub fn secrets(&self) -> Result<[Option<Secret>; 2], &'static str> {
        let parse = |text: &Option<String>| text.as_deref().map(str::parse).transpose();
        Ok([parse(&self.host_secret)?, parse(&self.controller_secret)?])
    }

    /// Says what is wrong with it, if anything is.
    pub fn check(&self) -> Result<(), String> {
        if self.hosts.len() > MAX_ALLOWED_HOSTS {
            return Err(format!("a volume allows at most {MAX_ALLOWED_HOSTS} hosts by name"));
        }
        let is_nqn = |host: &&String| {
            host.starts_with("nqn.") && Nqn::new(host).is_some() && !host.contains(char::is_control)
        };
        if let Some(host) = self.hosts.iter().find(|host| !is_nqn(host)) {
            let shown: String = host.chars().take(Nqn::MAX_BYTES + 1).collect();
            return Err(format!("{shown:?} is no host NQN; a host's is in its /etc/nvme/hostnqn"));
        }
        match self.secrets()? {
            [None, Some(_)] => Err("a controller's secret needs a host's secret too".into()),
            [Some(host), Some(controller)] if host == controller => {
                Err("the host's and the controller's secrets are the same; make two".into())
            }
            _ => Ok(()),
        }
    }
}

/// Leaves the secrets out.
impl std::fmt::Debug for Access {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Access");
        fields.field("hosts", &self.hosts).field("any_host", &self.any_host).finish_non_exhaustive()
    }
}
