//! One filesystem: its names and attributes, and the session that changes them.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use sluicefs_fabric::BufferPool;
use sluicefs_proto::id::{FilesystemId, GroupId, InodeId};
use sluicefs_proto::limits::MAX_LISTING_ENTRIES;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::response::Answer;
use sluicefs_proto::message::{
    Caller, Code, Create, Failure, GetInode, Inode, List, Listing, Lookup, Outcome, Remove, Rename,
    SetAttributes, mode, query,
};

use crate::cluster::Cluster;
use crate::error::{Error, Result, malformed};
use crate::file::{BlockCache, File, Held, Losses, OpenOptions, OpenTable, WriteMemory};
use crate::lock::Mutex;
use crate::session::{RENEW_INTERVAL, Session};
use crate::stripe::StripeIo;

/// How long a process that is ending waits for its writes, and then for its session's end.
const SAVE_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// A client of one filesystem. Clones share a session.
///
/// Every call is linearizable with those of all other clients. It is checked against the
/// permissions of its `caller`.
#[derive(Clone)]
pub struct Filesystem(pub(crate) Arc<Client>);

/// What a filesystem holds and can still take, in bytes of file data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    /// The quota, or what the devices could hold.
    pub total_bytes: u64,
    /// What could be written now.
    pub free_bytes: u64,
    /// Files, directories and links.
    pub files: u64,
}

pub(crate) struct Client {
    pub cluster: Cluster,
    pub group: GroupId,
    pub stripes: Arc<StripeIo>,
    pub files: Arc<OpenTable>,
    pub losses: Losses,
    pub pool: BufferPool,
    pub blocks: BlockCache,
    pub write_memory: WriteMemory,
    /// `None` once the filesystem has been closed.
    session: Mutex<Option<Arc<Session>>>,
    maintaining: futures::lock::Mutex<()>,
}

impl Client {
    fn current_session(&self) -> Result<Arc<Session>> {
        self.session.lock().clone().ok_or(Error::SessionLost)
    }

    /// A session that is unlikely to be over. Only a change that is under way when a session is
    /// lost has to fail.
    pub async fn session(&self) -> Result<Arc<Session>> {
        if self.current_session()?.is_in_doubt() {
            let environment = self.cluster.environment();
            let waited = self.cluster.options().timeout;
            let cause = "the session could not be renewed".into();
            let renewed = environment.within(waited, self.maintain(Session::is_in_doubt)).await;
            renewed.ok_or(Error::NoAnswer { waited, cause })??;
        }
        self.current_session()
    }

    /// Renews the session, or replaces it if it has expired.
    async fn maintain(&self, is_due: fn(&Session) -> bool) -> Result<()> {
        let _maintaining = self.maintaining.lock().await;
        let session = self.current_session()?;
        if !is_due(&session) {
            return Ok(());
        }
        match session.maintain(&self.files).await {
            Err(Error::SessionLost) if self.current_session().is_ok() => {
                tracing::warn!("the session has expired; opening another");
                let fresh = Session::open(&self.cluster, self.group, &self.files).await?;
                if let Some(current) = self.session.lock().as_mut() {
                    *current = Arc::new(fresh);
                }
                Ok(())
            }
            result => result,
        }
    }

    pub async fn query<T>(&self, caller: &Caller, kind: query::Kind) -> Result<T>
    where
        T: TryFrom<Answer, Error = Failure>,
    {
        self.cluster.query(self.group, caller, kind).await
    }

    pub async fn get_inode(&self, id: InodeId) -> Result<Inode> {
        self.query(&Caller::default(), query::Kind::GetInode(GetInode { inode: id.0 })).await
    }

    async fn submit(&self, caller: &Caller, kind: Kind) -> Result<Outcome> {
        self.session().await?.submit(caller, kind).await
    }

    /// Adds what this client has written and not yet committed.
    async fn observe(&self, inode: Inode) -> Inode {
        match self.files.get(InodeId(inode.id)) {
            Some(open) => open.observe(inode).await,
            None => inode,
        }
    }
}

async fn keep_alive(client: Weak<Client>) {
    let pause = |client: Arc<Client>| client.cluster.environment().clock.sleep(RENEW_INTERVAL);
    while let Some(sleep) = client.upgrade().map(pause) {
        sleep.await;
        let Some(client) = client.upgrade() else { return };
        match client.maintain(|_| true).await {
            Err(_) if client.current_session().is_err() => return,
            Err(error) => tracing::warn!("can't renew the session: {error}"),
            Ok(()) => {}
        }
    }
}

pub fn only_inode(mut outcome: Outcome) -> Result<Inode> {
    outcome.inodes.pop().ok_or_else(|| malformed("inode"))
}

impl Filesystem {
    /// Opens a session with the filesystem of that name.
    pub async fn open(cluster: &Cluster, name: &str) -> Result<Self> {
        let filesystems = cluster.describe().await?.filesystems;
        let Some(record) = filesystems.iter().find(|record| record.name == name) else {
            let detail = format!("there is no filesystem named {name:?}; see `sluicefs fs list`");
            return Err(Failure::new(Code::NotFound, detail).into());
        };
        let id = FilesystemId(record.id);
        let share_bytes = cluster.options().memory_share_bytes();
        let files = Arc::<OpenTable>::default();
        let stripes = StripeIo::open(cluster, id).await?;
        let session = Session::open(cluster, id.into(), &files).await?;
        let client = Arc::new(Client {
            cluster: cluster.clone(),
            group: id.into(),
            stripes,
            files,
            losses: Losses::default(),
            pool: BufferPool::new(share_bytes),
            blocks: BlockCache::new(share_bytes),
            write_memory: WriteMemory::new(share_bytes),
            session: Mutex::new(Some(Arc::new(session))),
            maintaining: futures::lock::Mutex::default(),
        });
        cluster.environment().clock.spawn(keep_alive(Arc::downgrade(&client)).boxed());
        Ok(Self(client))
    }

    /// Commits what has been written and ends the session, for every clone. Without this, the
    /// session holds back the freeing of deleted files until it expires.
    pub async fn close(&self) -> Result<()> {
        let open = self.0.files.all();
        join_all(open.iter().map(|file| file.settle())).await;
        let session = self.0.session.lock().take();
        match session.ok_or(Error::SessionLost)?.close().await {
            Ok(()) | Err(Error::SessionLost) => {}
            Err(error) => return Err(error),
        }
        open.iter().try_for_each(|file| file.check_saved())
    }

    /// [Closes](Self::close) it for a process that is ending. If the cluster does not answer soon,
    /// the session is left to expire.
    pub async fn leave(&self) {
        if let Err(error) = self.save_soon().await {
            tracing::error!("writes that were not synced may be lost: {error}");
        }
        self.0.cluster.environment().within(CLOSE_TIMEOUT, self.close()).await;
    }

    /// Commits what has been written, for a process that is ending and can't wait long.
    pub(crate) async fn save_soon(&self) -> Result<()> {
        let open = self.0.files.all();
        let settling = join_all(open.iter().map(|file| file.settle()));
        let late = || Error::NoAnswer { waited: SAVE_TIMEOUT, cause: "a commit is waiting".into() };
        self.0.cluster.environment().within(SAVE_TIMEOUT, settling).await.ok_or_else(late)?;
        open.iter().try_for_each(|file| file.check_saved())
    }

    /// The cluster that it is in.
    pub fn cluster(&self) -> &Cluster {
        &self.0.cluster
    }

    /// What `name` in the directory `parent` is. A symbolic link is not followed.
    pub async fn lookup(&self, caller: &Caller, parent: InodeId, name: &[u8]) -> Result<Inode> {
        let lookup = query::Kind::Lookup(Lookup { parent: parent.0, name: name.to_vec() });
        Ok(self.0.observe(self.0.query(caller, lookup).await?).await)
    }

    /// An inode's attributes, which for a symbolic link include its target.
    pub async fn stat(&self, id: InodeId) -> Result<Inode> {
        // Held across the call, so that a commit and close meanwhile can't make the size go back.
        let _open = self.0.files.get(id);
        Ok(self.0.observe(self.0.get_inode(id).await?).await)
    }

    /// Up to `limit` entries whose cursors follow `after`, oldest first. Start from zero.
    pub async fn list(
        &self,
        caller: &Caller,
        directory: InodeId,
        after: u64,
        limit: u32,
    ) -> Result<Listing> {
        let list = List { directory: directory.0, after, limit, with_maps: false };
        self.0.query(caller, query::Kind::List(list)).await
    }

    /// All the entries of a directory, with their committed attributes.
    pub async fn list_all(
        &self,
        caller: &Caller,
        directory: InodeId,
    ) -> Result<Vec<(Vec<u8>, Inode)>> {
        let (mut found, mut after) = (Vec::new(), 0);
        loop {
            let page = self.list(caller, directory, after, MAX_LISTING_ENTRIES).await?;
            for listed in page.entries {
                let both = listed.entry.zip(listed.map.and_then(|map| map.inode));
                let (entry, inode) = both.ok_or_else(|| malformed("entry"))?;
                after = entry.cursor;
                found.push((entry.name, inode));
            }
            if page.complete {
                return Ok(found);
            }
        }
    }

    /// Holds a directory, with no call to the cluster.
    pub fn hold(&self, id: InodeId) -> Result<Held> {
        self.0.files.register(id).map(|_inode| Held { _inode })
    }

    /// For a caller that caches the bytes of files that it opens from now on: `changed` is called
    /// whenever this client learns that one's bytes may not be what it has read and written. It is
    /// called with locks held, so it must only take note.
    pub fn watch_open_files(&self, changed: impl Fn(InodeId) + Send + Sync + 'static) {
        self.0.files.watch(Arc::new(changed));
    }

    /// Opens an existing file.
    pub async fn open_file(
        &self,
        caller: &Caller,
        id: InodeId,
        options: OpenOptions,
    ) -> Result<File> {
        let file = File::open(&self.0, caller, id, options).await?;
        if options.truncate {
            let truncate = SetAttributes { inode: id.0, size: Some(0), ..SetAttributes::default() };
            self.set_attributes(caller, truncate).await?;
        }
        Ok(file)
    }

    /// Makes a file with the given permission bits and opens it. If the name is taken, this opens
    /// that file instead, unless `options` are exclusive. It follows no symbolic link.
    pub async fn create_file(
        &self,
        caller: &Caller,
        parent: InodeId,
        name: &[u8],
        permissions: u32,
        options: OpenOptions,
    ) -> Result<File> {
        let mut retry = self.0.cluster.retry();
        loop {
            let session = self.0.session().await?;
            let mode = mode::FILE | permissions & mode::PERMISSIONS;
            let create = new_entry(&session, parent, name, mode).await?;
            let open = self.0.files.register(InodeId(create.inode))?;
            match session.submit(caller, Kind::Create(create)).await {
                Ok(outcome) => {
                    return Ok(File::created(&self.0, caller, open, only_inode(outcome)?, options));
                }
                Err(error) if error.code() == Some(Code::Exists) && !options.exclusive => {}
                Err(error) => return Err(error),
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

    /// Makes a directory with the given permission bits.
    pub async fn make_directory(
        &self,
        caller: &Caller,
        parent: InodeId,
        name: &[u8],
        permissions: u32,
    ) -> Result<Inode> {
        let session = self.0.session().await?;
        let mode = mode::DIRECTORY | permissions & mode::PERMISSIONS;
        let create = new_entry(&session, parent, name, mode).await?;
        only_inode(session.submit(caller, Kind::Create(create)).await?)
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
        let create = new_entry(&session, parent, name, mode::SYMLINK).await?;
        let create = Create { target: target.to_vec(), ..create };
        only_inode(session.submit(caller, Kind::Create(create)).await?)
    }

    /// Removes a name that is not a directory's. Whoever has the file open keeps it.
    pub async fn unlink(&self, caller: &Caller, parent: InodeId, name: &[u8]) -> Result<()> {
        let remove = Remove { parent: parent.0, name: name.to_vec(), directory: false };
        self.0.submit(caller, Kind::Remove(remove)).await.map(drop)
    }

    /// Removes an empty directory.
    pub async fn remove_directory(
        &self,
        caller: &Caller,
        parent: InodeId,
        name: &[u8],
    ) -> Result<()> {
        let remove = Remove { parent: parent.0, name: name.to_vec(), directory: true };
        self.0.submit(caller, Kind::Remove(remove)).await.map(drop)
    }

    /// Moves a name. What this client has written to the file, or beneath the directory, is
    /// committed first. If any of it was lost, the rename fails: for as long as a handle that lost
    /// it is open, and otherwise once, unless the file has been cut to nothing since.
    pub async fn rename(
        &self,
        caller: &Caller,
        (parent, name): (InodeId, &[u8]),
        (new_parent, new_name): (InodeId, &[u8]),
        replace: bool,
    ) -> Result<()> {
        self.save_before_rename(caller, parent, name).await?;
        let rename = Rename {
            parent: parent.0,
            name: name.to_vec(),
            new_parent: new_parent.0,
            new_name: new_name.to_vec(),
            no_replace: !replace,
        };
        self.0.submit(caller, Kind::Rename(rename)).await.map(drop)
    }

    async fn save_before_rename(
        &self,
        caller: &Caller,
        parent: InodeId,
        name: &[u8],
    ) -> Result<()> {
        let mut unsaved = self.0.files.all();
        unsaved.retain(|file| file.has_unsaved_writes());
        if unsaved.is_empty() && self.0.losses.is_empty() {
            return Ok(());
        }
        let moved = self.lookup(caller, parent, name).await?;
        let may_move = |id: InodeId| moved.is_directory() || id.0 == moved.id;
        unsaved.retain(|file| may_move(file.id));
        join_all(unsaved.iter().map(|file| file.settle())).await;

        let mut losses = self.0.losses.all();
        losses.extend(unsaved.iter().filter_map(|file| Some((file.id, file.check_saved().err()?))));
        let mut within = Vec::new();
        for (id, cause) in losses.into_iter().filter(|(id, _)| may_move(*id)) {
            match self.is_within(id, InodeId(moved.id)).await? {
                Some(true) => within.push((id, cause)),
                Some(false) => {}
                None => self.0.losses.forget(id),
            }
        }
        // Only now, since a rename that is dropped half-way has reported nothing.
        within.iter().for_each(|(id, _)| self.0.losses.forget(*id));
        within.pop().map_or(Ok(()), |(_, cause)| Err(cause))
    }

    /// `None` if it has no name any more.
    async fn is_within(&self, mut id: InodeId, ancestor: InodeId) -> Result<Option<bool>> {
        while id != ancestor && id != InodeId::ROOT {
            match self.0.get_inode(id).await {
                Ok(inode) if inode.links > 0 => id = InodeId(inode.parent),
                Err(error) if error.code() != Some(Code::Stale) => return Err(error),
                _ => return Ok(None),
            }
        }
        Ok(Some(id == ancestor))
    }

    /// Changes the mode, owner, size or times, after this client's earlier writes to the file.
    pub async fn set_attributes(&self, caller: &Caller, changes: SetAttributes) -> Result<Inode> {
        if let Some(open) = self.0.files.get(InodeId(changes.inode)) {
            open.settle().await;
        }
        let inode = only_inode(self.0.submit(caller, Kind::SetAttributes(changes)).await?)?;
        if changes.size == Some(0) {
            self.0.losses.forget(InodeId(changes.inode));
        }
        Ok(self.0.observe(inode).await)
    }

    /// How full it is.
    pub async fn space(&self) -> Result<Space> {
        let cluster = &self.0.cluster;
        let (described, summary) =
            futures::try_join!(cluster.describe(), cluster.summarize(self.0.group))?;
        let nodes = described.nodes.iter();
        let devices = nodes.clone().flat_map(|status| &status.node).flat_map(|node| &node.devices);
        let raw_bytes: u64 = devices.map(|device| device.capacity_bytes).sum();
        let raw_used_bytes: u64 =
            nodes.flat_map(|node| &node.loads).map(|load| load.used_bytes).sum();

        let copies = u64::from(summary.protection.unwrap_or_default().total_shards.max(1));
        let usage = summary.usage.unwrap_or_default();
        let quota_bytes = Some(summary.quota_bytes).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
        let total_bytes = quota_bytes.min(raw_bytes / copies);
        let device_free_bytes = raw_bytes.saturating_sub(raw_used_bytes) / copies;
        let free_bytes = total_bytes.saturating_sub(usage.bytes).min(device_free_bytes);
        Ok(Space { total_bytes, free_bytes, files: usage.files })
    }
}

async fn new_entry(session: &Session, parent: InodeId, name: &[u8], mode: u32) -> Result<Create> {
    let inode = session.new_inode().await?.0;
    Ok(Create { parent: parent.0, name: name.to_vec(), inode, mode, target: Vec::new() })
}
