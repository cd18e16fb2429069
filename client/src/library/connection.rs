//! A filesystem, by path.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use sluicefs_fabric::transport::check_rdma;
use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::{Caller, Code, Inode, SetAttributes};

use super::Handle;
use super::exit::save_at_exit;
use super::lazy::Lazy;
use super::wait::{block, call};
use crate::config::{ClientConfig, TransportMode};
use crate::error::{Error, Result};
use crate::file::OpenOptions;
use crate::filesystem::{Filesystem, NewMode, Space};
use crate::mounts::Mounted;
use crate::options::{Local, Manner};
use crate::path::this_process;

/// A filesystem, used in this process's own name. Clones share a session, which ends with the last
/// of them and of their handles.
///
/// Paths start at the filesystem's root, with or without a slash. An absolute path that leads into
/// a mount of this filesystem names what it names there, unless the filesystem itself has the
/// mount point's path.
#[derive(Clone)]
pub struct Connection(Arc<Shared>);

struct Shared {
    name: String,
    config: ClientConfig,
    live: Lazy<Live>,
}

/// One process's session.
pub(super) struct Live {
    pub filesystem: Filesystem,
    rdma: OnceLock<std::result::Result<(), String>>,
}

impl Live {
    pub fn check_rdma(&self) -> &std::result::Result<(), String> {
        self.rdma.get_or_init(|| self.filesystem.cluster().check_rdma())
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        block(async |_| self.filesystem.leave().await);
    }
}

/// A path's folder and its last name.
pub(super) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let end = path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1);
    let start = path[..end].iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
    (&path[..start], &path[start..end])
}

pub(super) fn is_entry(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
}

fn bytes(path: &impl AsRef<Path>) -> &[u8] {
    path.as_ref().as_os_str().as_bytes()
}

/// Asking the kernel would change the mask for a moment, under other threads.
fn new_mode(permissions: u32) -> NewMode {
    let status = std::fs::read("/proc/self/status").unwrap_or_default();
    let field = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"Umask:"));
    let mask = field.and_then(|it| u32::from_str_radix(str::from_utf8(it).ok()?.trim(), 8).ok());
    NewMode { permissions, umask: mask.unwrap_or(0o022) }
}

impl Connection {
    /// To the filesystem of that name, in the cluster that `SLUICEFS_CONFIG` names.
    pub fn connect(filesystem: &str) -> Result<Self> {
        Self::with_config(filesystem, ClientConfig::load(&ClientConfig::default_path()?)?)
    }

    /// To the filesystem of that name. It fails within 8 s if the cluster does not answer.
    pub fn with_config(filesystem: &str, config: ClientConfig) -> Result<Self> {
        let this =
            Self(Arc::new(Shared { name: filesystem.into(), config, live: Lazy::new(None) }));
        call(this.live())?;
        Ok(this)
    }

    pub(super) async fn live(&self) -> Result<Arc<Live>> {
        let Shared { name, config, live } = &*self.0;
        let open = || async {
            if config.transport == Some(TransportMode::Rdma) {
                check_rdma()
                    .map_err(|why| Error::Setup(format!("`transport` is rdma, but {why}")))?;
            }
            let (cluster, local) =
                (config.connect().await?, Local { tier: config.tier(), write_back: None });
            let filesystem = Filesystem::open_on(&cluster, name, Manner::default(), local).await?;
            save_at_exit(&filesystem);
            Ok(Live { filesystem, rdma: OnceLock::new() })
        };
        live.get_or_open(open).await
    }

    /// Ends this process's session once its handles have closed. A later call starts another.
    pub fn disconnect(&self) {
        drop(block(async |_| self.0.live.take().await));
    }

    /// Blocks on `work`.
    pub(super) fn run<T>(&self, work: impl AsyncFnOnce(Walker<'_>) -> Result<T>) -> Result<T> {
        call(async {
            let (live, caller) = (self.live().await?, this_process());
            work(Walker {
                connection: self,
                live: &live,
                fs: &live.filesystem,
                caller: &caller,
                changes: false,
            })
            .await
        })
    }

    /// Opens a file for reading.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Handle> {
        self.open_with(path, OpenOptions::READ, None)
    }

    /// Opens a file for writing, from empty, and makes it if it is missing.
    pub fn create(&self, path: impl AsRef<Path>) -> Result<Handle> {
        self.open_with(path, OpenOptions::OVERWRITE, Some(0o666))
    }

    /// Opens a file. With permission bits in `create`, which the umask trims, it makes a missing one.
    pub fn open_with(
        &self,
        path: impl AsRef<Path>,
        options: OpenOptions,
        create: Option<u32>,
    ) -> Result<Handle> {
        let path = bytes(&path);
        self.run(async |at| {
            if let Some(permissions) =
                create.filter(|_| !path.ends_with(b"/") && is_entry(split(path).1))
            {
                let (parent, name) = at.entry(path).await?;
                match at
                    .fs
                    .create_file(at.caller, parent, name, new_mode(permissions), options)
                    .await
                {
                    Err(Error::LinkLoop) => {}
                    created => return Ok(Handle::new(at, created?)),
                }
            }
            let at = Walker { changes: options.write || options.truncate, ..at };
            at.open(InodeId(at.resolve(path, true).await?.id), options).await
        })
    }

    /// Opens the file that has this inode number, which on a mount is its `st_ino`.
    pub fn open_inode(&self, id: InodeId, options: OpenOptions) -> Result<Handle> {
        self.run(async |at| at.open(id, options).await)
    }

    /// What the path names. A symbolic link at its end is followed only if `follow`.
    pub fn stat(&self, path: impl AsRef<Path>, follow: bool) -> Result<Inode> {
        self.run(async |at| at.resolve(bytes(&path), follow).await)
    }

    /// A directory's names and their attributes, oldest first.
    pub fn list(&self, path: impl AsRef<Path>) -> Result<Vec<(OsString, Inode)>> {
        self.run(async |at| {
            let directory = InodeId(at.resolve(bytes(&path), true).await?.id);
            let entries = at.fs.list_all(at.caller, directory).await?;
            Ok(entries.into_iter().map(|(name, inode)| (OsString::from_vec(name), inode)).collect())
        })
    }

    /// Makes a directory with the permission bits that the umask leaves.
    pub fn make_directory(&self, path: impl AsRef<Path>, permissions: u32) -> Result<()> {
        self.run(async |at| {
            let made = async {
                let (parent, name) = at.entry(bytes(&path)).await?;
                at.fs.make_directory(at.caller, parent, name, new_mode(permissions)).await
            };
            match made.await {
                // The root, a mount point, or a path that ends in a dot.
                Err(error)
                    if matches!(error.errno(), libc::EINVAL | libc::ENOENT | libc::EROFS)
                        && at.resolve(bytes(&path), true).await.is_ok() =>
                {
                    Err(Code::Exists.into())
                }
                made => made.map(drop),
            }
        })
    }

    /// Makes a symbolic link at `path`.
    pub fn make_symlink(&self, target: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
        self.run(async |at| {
            let (parent, name) = at.entry(bytes(&path)).await?;
            at.fs.make_symlink(at.caller, parent, name, bytes(&target)).await.map(drop)
        })
    }

    /// Removes a name that is not a directory's. Whoever has the file open keeps it.
    pub fn remove_file(&self, path: impl AsRef<Path>) -> Result<()> {
        self.run(async |at| {
            if bytes(&path).ends_with(b"/") {
                at.resolve(bytes(&path), false).await?;
            }
            let (parent, name) = at.entry(bytes(&path)).await?;
            at.fs.unlink(at.caller, parent, name).await
        })
    }

    /// Removes an empty directory.
    pub fn remove_directory(&self, path: impl AsRef<Path>) -> Result<()> {
        self.run(async |at| {
            let (parent, name) = at.entry(bytes(&path)).await?;
            at.fs.remove_directory(at.caller, parent, name).await
        })
    }

    /// Moves a name, over whatever has the new one. What this process has written to the file, or
    /// beneath the directory, is committed first, and the rename fails if any of it was lost.
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.run(async |at| {
            if [bytes(&from), bytes(&to)].iter().any(|path| path.ends_with(b"/")) {
                let (folder, name) = split(bytes(&from));
                if !at.resolve(&[folder, name].concat(), false).await?.is_directory() {
                    return Err(Code::NotDirectory.into());
                }
            }
            let (from, to) = futures::try_join!(at.entry(bytes(&from)), at.entry(bytes(&to)))?;
            at.fs.rename(at.caller, from, to, true).await
        })
    }

    /// Changes the mode, owner, size or times. The inode in `changes` is ignored.
    pub fn set_attributes(&self, path: impl AsRef<Path>, changes: SetAttributes) -> Result<Inode> {
        self.run(async |at| {
            let inode = Walker { changes: true, ..at }.resolve(bytes(&path), true).await?.id;
            at.fs.set_attributes(at.caller, SetAttributes { inode, ..changes }).await
        })
    }

    /// How full the filesystem is.
    pub fn space(&self) -> Result<Space> {
        self.run(async |at| at.fs.space().await)
    }

    /// The same within the quotas that apply to this user at `path`.
    pub fn space_at(&self, path: impl AsRef<Path>) -> Result<Space> {
        self.run(async |at| {
            let inode = at.resolve(bytes(&path), true).await?.id;
            at.fs.space_at(at.caller, InodeId(inode)).await
        })
    }
}

/// What one call needs to follow paths.
#[derive(Clone, Copy)]
pub(super) struct Walker<'a> {
    pub connection: &'a Connection,
    pub live: &'a Arc<Live>,
    pub fs: &'a Filesystem,
    pub caller: &'a Caller,
    /// Whether what it finds will be changed.
    changes: bool,
}

impl Walker<'_> {
    pub async fn resolve(self, path: &[u8], follow: bool) -> Result<Inode> {
        let Shared { name, config, .. } = &*self.connection.0;
        let is_missing =
            |found: &Result<_>| matches!(found, Err(error) if error.code() == Some(Code::NotFound));
        let found = self.fs.resolve(self.caller, path, follow).await;
        if is_missing(&found)
            && path.starts_with(b"/")
            && let Some(mounted) = Mounted::find(OsStr::from_bytes(path).as_ref(), follow)
            && mounted.identity.is_of(name, config)
            && is_missing(&self.fs.resolve(self.caller, bytes(&mounted.point), true).await)
        {
            if self.changes {
                mounted.check_writable()?;
            }
            let end: &[u8] = if path.ends_with(b"/") { b"/" } else { b"" };
            return self
                .fs
                .resolve(self.caller, &[bytes(&mounted.path), end].concat(), follow)
                .await;
        }
        found
    }

    pub async fn directory(self, path: &[u8]) -> Result<InodeId> {
        if path.iter().all(|&byte| byte == b'/') {
            return Ok(InodeId::ROOT);
        }
        Ok(InodeId(self.resolve(path, true).await?.id))
    }

    /// The directory that has, or would have, the path's last name.
    async fn entry(self, path: &[u8]) -> Result<(InodeId, &[u8])> {
        let (parent, name) = split(path);
        if !is_entry(name) {
            return Err(Error::local(libc::EINVAL, "the path does not end in a name"));
        }
        Ok((Self { changes: true, ..self }.directory(parent).await?, name))
    }

    pub async fn open(self, id: InodeId, options: OpenOptions) -> Result<Handle> {
        Ok(Handle::new(self, self.fs.open_file(self.caller, id, options).await?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_splits_before_its_last_name() {
        for (path, folder, name) in
            [("a", "", "a"), ("/a/b//", "/a/", "b"), ("//", "", ""), ("a/..", "a/", "..")]
        {
            assert_eq!(split(path.as_bytes()), (folder.as_bytes(), name.as_bytes()));
        }
    }
}
