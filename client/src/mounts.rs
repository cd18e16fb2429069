//! Telling which filesystem of which cluster a path or a descriptor of this host belongs to.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use sluicefs_proto::checksum::crc32c;
use sluicefs_proto::token;

use crate::config::{ClientConfig, VARIABLE};
use crate::error::{Error, Result};
use crate::filesystem::split_name;

const IDENTITY_BYTES: usize = 8192;
const VERSION: &[u8] = b"sluicefs 1";

/// What a mount says of itself, so that a library can reach the same files without it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MountIdentity {
    /// The filesystem's name.
    pub filesystem: String,
    /// Tells clusters and roots apart, against mistakes only.
    cluster: String,
    /// As the daemon sees it.
    config: PathBuf,
}

/// A path of this host that lies in a mount.
#[derive(Debug)]
pub struct Mounted {
    /// The mount's.
    pub identity: MountIdentity,
    /// Where it is mounted.
    pub point: PathBuf,
    /// The same path, from the filesystem's root and with no leading slash.
    pub path: PathBuf,
    /// Whether it is mounted read-only, as a container's volume may be.
    pub is_read_only: bool,
}

fn cluster_of(config: &ClientConfig) -> String {
    let cluster = crc32c(config.ca.split_whitespace().collect::<String>().as_bytes());
    // A path means another file to the holder of a token for a directory.
    let root =
        token::directory_of(&config.token).map(|root| format!("/{root}")).unwrap_or_default();
    format!("{cluster:08x}{root}")
}

impl MountIdentity {
    /// A mount's type in `/proc/mounts` is `fuse.` and this.
    pub const SUBTYPE: &str = "sluicefs";
    /// The ioctl that any of its files or folders answers with [`encode`](Self::encode).
    pub const IOCTL: u32 = rustix::ioctl::opcode::read::<[u8; IDENTITY_BYTES]>(0xf5, 0x53);

    /// For a mount that was given the config at `path`, which is absolute.
    pub fn new(filesystem: &str, config: &ClientConfig, path: PathBuf) -> Self {
        Self { filesystem: filesystem.into(), cluster: cluster_of(config), config: path }
    }

    /// A version and then the fields, each ended by a NUL.
    pub fn encode(&self) -> Vec<u8> {
        let config = self.config.as_os_str().as_bytes();
        [VERSION, self.filesystem.as_bytes(), self.cluster.as_bytes(), config, b""].join(&0)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = bytes.split(|&byte| byte == 0);
        fields.next().filter(|&version| version == VERSION)?;
        let mut text = || String::from_utf8(fields.next()?.to_vec()).ok();
        let (filesystem, cluster) = (text()?, text()?);
        Some(Self { filesystem, cluster, config: OsStr::from_bytes(fields.next()?).into() })
    }

    /// `None` unless the file is on one of our mounts.
    pub fn of(file: BorrowedFd<'_>) -> Option<Self> {
        // Any other driver could give the number a meaning of its own.
        rustix::fs::fstatfs(file).ok().filter(|found| found.f_type == libc::FUSE_SUPER_MAGIC)?;
        let mut answer = [0u8; IDENTITY_BYTES];
        // SAFETY: FUSE writes no more than the size that the number holds.
        let code =
            unsafe { libc::ioctl(file.as_raw_fd(), Self::IOCTL.into(), answer.as_mut_ptr()) };
        if code == 0 { Self::decode(&answer) } else { None }
    }

    /// Whether both show one filesystem or its snapshots, by whichever configs.
    pub fn has_filesystem_of(&self, other: &Self) -> bool {
        (split_name(&self.filesystem).0, &self.cluster)
            == (split_name(&other.filesystem).0, &other.cluster)
    }

    pub(crate) fn is_of(&self, filesystem: &str, config: &ClientConfig) -> bool {
        self.filesystem == filesystem && self.cluster == cluster_of(config)
    }

    /// A config for its cluster: the one that `SLUICEFS_CONFIG` names, or else the mount's own.
    pub fn find_config(&self) -> Result<PathBuf> {
        let fits = |path: &PathBuf| {
            ClientConfig::load(path).is_ok_and(|config| self.cluster == cluster_of(&config))
        };
        let mut known = ClientConfig::default_path().into_iter().chain([self.config.clone()]);
        known.find(fits).ok_or_else(|| Error::Local {
            errno: libc::EACCES,
            message: format!(
                "can't use the mount's config, {}; set {VARIABLE} to a client.toml of its cluster",
                self.config.display()
            ),
        })
    }
}

impl Mounted {
    /// For a call that would change something at the path.
    pub fn check_writable(&self) -> Result<()> {
        let refusal = || Error::local(libc::EROFS, "the path is in a read-only mount");
        if self.is_read_only { Err(refusal()) } else { Ok(()) }
    }

    /// Where each of our mounts on this host is.
    pub fn points() -> Vec<PathBuf> {
        Entry::all().into_iter().filter(|mount| mount.is_ours).map(|mount| mount.point).collect()
    }

    /// `None` unless `path`, which need not exist, leads into one of our mounts. A symbolic link at
    /// its end is followed only if `follow`.
    pub fn find(path: &Path, follow: bool) -> Option<Self> {
        let mounts = Entry::all();
        if !mounts.iter().any(|mount| mount.is_ours) {
            return None;
        }
        let path = std::path::absolute(path).ok()?;
        let real = path.ancestors().skip(usize::from(!follow)).find_map(|known| {
            let rest = path.strip_prefix(known).ok()?;
            Some(known.canonicalize().ok()?.join(rest))
        })?;
        let mount = Entry::above(mounts, &real)?;
        let top = mount.is_ours.then(|| fs::File::open(&mount.point).ok())??;
        let inside = mount.root.iter().skip(1).chain(real.strip_prefix(&mount.point).ok()?);
        let (identity, path) = (MountIdentity::of(top.as_fd())?, inside.collect());
        Some(Self { identity, point: mount.point, path, is_read_only: mount.is_read_only })
    }
}

/// A mount of any file system: a line of `mountinfo`.
#[derive(Debug, PartialEq)]
pub struct Entry {
    /// The folder of its filesystem that it shows.
    root: PathBuf,
    /// Where it is mounted.
    pub point: PathBuf,
    /// Its file system's type.
    pub kind: String,
    /// Its own, and its file system's.
    pub options: Vec<String>,
    /// For one of ours, the filesystem's name.
    source: String,
    is_ours: bool,
    /// Whether it, or its file system, is.
    pub is_read_only: bool,
}

impl Entry {
    /// The one that a path with no links in it lies in.
    pub fn of(real: &Path) -> Option<Self> {
        Self::above(Self::all(), real)
    }

    /// The top one that is mounted on exactly that path.
    pub fn at(real: &Path) -> Option<Self> {
        Self::all().into_iter().rfind(|mount| mount.point == real)
    }

    /// Whether it is a mount of ours, of the filesystem of that name.
    pub fn is_of(&self, filesystem: &str) -> bool {
        self.is_ours && self.source == filesystem
    }

    fn all() -> Vec<Self> {
        let table = fs::read("/proc/self/mountinfo").unwrap_or_default();
        table.split(|&byte| byte == b'\n').filter_map(Self::parse).collect()
    }

    /// Of those at one point, the last listed is on top.
    fn above(mounts: Vec<Self>, real: &Path) -> Option<Self> {
        let above = mounts.into_iter().filter(|mount| real.starts_with(&mount.point));
        above.max_by_key(|mount| mount.point.as_os_str().len())
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ').skip(3);
        let (root, point) = (unescape(fields.next()?), unescape(fields.next()?));
        let own_options = fields.next()?;
        let mut filesystem = fields.skip_while(|&field| field != b"-").skip(1);
        let (kind, source, options) = (filesystem.next()?, filesystem.next()?, filesystem.next()?);
        let is_read_only = own_options.starts_with(b"ro") || options.starts_with(b"ro");
        let is_ours = kind.strip_prefix(b"fuse.") == Some(MountIdentity::SUBTYPE.as_bytes());
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let options =
            [own_options, options].into_iter().flat_map(|it| it.split(|&byte| byte == b','));
        Some(Self {
            root,
            point,
            kind: text(kind),
            source: text(source),
            options: options.map(text).collect(),
            is_ours,
            is_read_only,
        })
    }
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut plain = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        plain.extend(str::from_utf8(digits).ok().and_then(|it| u8::from_str_radix(it, 8).ok()));
        plain.extend(rest);
    }
    OsString::from_vec(plain).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bind_mount_with_odd_names_is_read_from_the_table() {
        let line =
            br"90 31 0:52 /a\134b /mnt/my\040data ro,nodev shared:7 master:2 - fuse.sluicefs d rw";
        let entry = Entry {
            root: r"/a\b".into(),
            point: "/mnt/my data".into(),
            kind: "fuse.sluicefs".into(),
            source: "d".into(),
            options: ["ro", "nodev", "rw"].map(String::from).into(),
            is_ours: true,
            is_read_only: true,
        };
        assert_eq!(Entry::parse(line), Some(entry));
        assert!(!Entry::parse(b"1 0 8:1 / / rw - fuse.sshfs fuse.sluicefs rw").unwrap().is_ours);
    }

    #[test]
    fn an_identity_survives_its_padding_and_another_answer_is_none() {
        let config = ClientConfig::new(Vec::new(), String::new(), "A B\n".into());
        let identity = MountIdentity::new("data", &config, "/etc/a b.toml".into());
        let padded = [identity.encode(), vec![0; 9]].concat();
        assert_eq!(MountIdentity::decode(&padded).as_ref(), Some(&identity));
        assert_eq!(MountIdentity::decode(&[0; 64]), None);
        assert!(identity.is_of("data", &ClientConfig { ca: "A B\r\n".into(), ..config.clone() }));
        assert!(!identity.is_of("data", &ClientConfig { ca: "C".into(), ..config }));
    }
}
