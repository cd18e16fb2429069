//! Opening files, and making inodes and names.

use std::sync::Arc;

use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{Caller, Code, Create, Inode, Link, SetAttributes, mode};

use super::{Filesystem, only_inode};
use crate::bulk::Work;
use crate::error::{Error, Result};
use crate::file::{File, Held, OpenOptions, unnumbered};
use crate::session::Session;

/// The mode that is asked for a new inode.
#[derive(Clone, Copy, Debug)]
pub struct NewMode {
    /// Its permission bits.
    pub permissions: u32,
    /// The bits that it does not get, unless its directory has a default ACL.
    pub umask: u32,
}

impl From<u32> for NewMode {
    fn from(permissions: u32) -> Self {
        Self { permissions, umask: 0 }
    }
}

async fn new_entry(
    session: &Arc<Session>,
    (parent, name): (InodeId, &[u8]),
    kind: u32,
    NewMode { permissions, umask }: NewMode,
) -> Result<Create> {
    // The group would say so too, but only once a whole pack depended on it.
    if parent.hides(name) {
        return Err(Code::Exists.into());
    }
    let (inode, mode) = (session.new_inode().await?.0, kind | permissions & mode::PERMISSIONS);
    Ok(Create { parent: parent.0, name: name.to_vec(), inode, mode, umask, ..Create::default() })
}

impl Filesystem {
    /// Holds a directory, with no call to the cluster.
    pub fn hold(&self, id: InodeId) -> Result<Held> {
        self.0.files.register(id).map(|_inode| Held { _inode })
    }

    /// Opens an existing file.
    pub async fn open_file(
        &self,
        caller: &Caller,
        id: InodeId,
        options: OpenOptions,
    ) -> Result<File> {
        if options.write || options.truncate {
            self.0.check_writable()?;
            if id.is_frozen() {
                return Err(Code::ReadOnly.into());
            }
        }
        let file = File::open(&self.0, caller, id, options, None).await?;
        if options.write {
            self.0.bulk.report_loss_in(&self.0, InodeId(file.attributes().parent)).await?;
        }
        if options.truncate {
            let truncate = SetAttributes { inode: id.0, size: Some(0), ..SetAttributes::default() };
            self.set_attributes(caller, truncate).await?;
        }
        Ok(file)
    }

    /// Makes a file and opens it. If the name is taken, this opens that file instead, unless
    /// `options` are exclusive. It follows no symbolic link.
    pub async fn create_file(
        &self,
        caller: &Caller,
        parent: InodeId,
        name: &[u8],
        mode: impl Into<NewMode>,
        options: OpenOptions,
    ) -> Result<File> {
        let (mut retry, mode) = (self.0.cluster.retry(), mode.into());
        loop {
            match self.create_new(caller, (parent, name), mode, options).await {
                Err(error) if error.code() == Some(Code::Exists) && !options.exclusive => {}
                result => return result,
            }
            let existing = async {
                let inode = self.lookup(caller, parent, name).await?;
                if inode.is_symlink() {
                    return Err(Error::LinkLoop);
                }
                self.open_file(caller, InodeId(inode.id), options).await
            };
            let result = existing.await;
            let code = result.as_ref().err().and_then(Error::code);
            if !matches!(code, Some(Code::NotFound | Code::Stale)) || !retry.pause().await {
                return result;
            }
        }
    }

    async fn create_new(
        &self,
        caller: &Caller,
        place: (InodeId, &[u8]),
        mode: NewMode,
        options: OpenOptions,
    ) -> Result<File> {
        let (client, numbered) = (&self.0, &self.0.acting(caller));
        let caller = Arc::new(unnumbered(numbered));
        client.check_writable()?;
        let session = client.session().await?;
        if client.works_in_bulk() {
            client.bulk.prepare(client, &session, &caller, place.0.0, Work::Creating).await?;
            client.bulk.report_loss_in(client, place.0).await?;
        }
        let create = new_entry(&session, place, mode::FILE, mode).await?;
        // Open before it exists, so that it hears if it is lost.
        let file = File::unborn(client, &caller, InodeId(create.inode), options)?;
        let inode = match client.bulk.create(&client.cache, &session, &caller, &create)? {
            Some(pending) => pending,
            None => only_inode(client.submit_in(&session, numbered, Kind::Create(create)).await?)?,
        };
        Ok(file.born(&inode))
    }

    /// Makes a directory.
    pub async fn make_directory(
        &self,
        caller: &Caller,
        parent: InodeId,
        name: &[u8],
        mode: impl Into<NewMode>,
    ) -> Result<Inode> {
        let client = &self.0;
        client.check_writable()?;
        let session = client.session().await?;
        let create = new_entry(&session, (parent, name), mode::DIRECTORY, mode.into()).await?;
        let asking = client.bulk.ask(&session, create.inode, Work::Creating);
        let reserve_bytes = asking.as_ref().map_or(0, |asking| asking.reserve_bytes);
        let kind = Kind::Create(Create { reserve_bytes, ..create });
        // An empty directory promises nothing, so it needn't wait for the files that are pending.
        let changing = client.cache.begin(&kind);
        if client.bulk.lookup(parent.0, name).is_some() {
            client.bulk.flush().await?;
        }
        let outcome = session.submit_begun(caller, changing, kind).await;
        asking.into_iter().for_each(|asking| asking.answer(&outcome));
        only_inode(outcome?)
    }

    /// Makes a symbolic link to `target`.
    pub async fn make_symlink(
        &self,
        caller: &Caller,
        parent: InodeId,
        name: &[u8],
        target: &[u8],
    ) -> Result<Inode> {
        let session = self.0.session().await?;
        let create = new_entry(&session, (parent, name), mode::SYMLINK, 0.into()).await?;
        let create = Create { target: target.to_vec(), ..create };
        only_inode(self.0.submit_in(&session, caller, Kind::Create(create)).await?)
    }

    /// Makes an empty file, a pipe, a socket or a device, as the type bits in `kind` say.
    pub async fn make_node(
        &self,
        caller: &Caller,
        place: (InodeId, &[u8]),
        (kind, device): (u32, u32),
        mode: impl Into<NewMode>,
    ) -> Result<Inode> {
        let session = self.0.session().await?;
        let create =
            Create { device, ..new_entry(&session, place, kind & mode::TYPE, mode.into()).await? };
        only_inode(self.0.submit_in(&session, caller, Kind::Create(create)).await?)
    }

    /// Gives an inode another name. That can publish it, so this client's writes to it are
    /// committed first, as for a rename.
    pub async fn link(
        &self,
        caller: &Caller,
        id: InodeId,
        parent: InodeId,
        name: &[u8],
    ) -> Result<Inode> {
        self.save_before_publishing(|| self.0.get_inode(id)).await?;
        let link = Link { inode: id.0, parent: parent.0, name: name.to_vec() };
        Ok(self.0.observe(only_inode(self.0.submit(caller, Kind::Link(link)).await?)?).await)
    }
}
