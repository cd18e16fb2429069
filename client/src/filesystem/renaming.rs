//! Removing and moving names.

use futures::future::join_all;
use sluicefs_proto::id::InodeId;
use sluicefs_proto::message::operation::Kind;
use sluicefs_proto::message::{Caller, Code, Inode, Remove, Rename};

use super::Filesystem;
use crate::bulk::Work;
use crate::error::Result;

fn renaming((parent, name): (InodeId, &[u8]), (new_parent, new_name): (InodeId, &[u8])) -> Rename {
    let (name, new_name) = (name.to_vec(), new_name.to_vec());
    Rename { parent: parent.0, name, new_parent: new_parent.0, new_name, ..Rename::default() }
}

impl Filesystem {
    /// Removes a name that is not a directory's. Whoever has the file open keeps it.
    pub async fn unlink(&self, caller: &Caller, parent: InodeId, name: &[u8]) -> Result<()> {
        let (client, caller) = (&self.0, &self.0.acting(caller));
        client.check_writable()?;
        let remove = Remove { parent: parent.0, name: name.to_vec(), directory: false };
        if client.works_in_bulk() {
            let session = client.session().await?;
            client.bulk.prepare(client, &session, caller, parent.0, Work::Removing).await?;
            client.bulk.report_loss_in(client, parent).await?;
            if client.bulk.remove(&client.cache, &session, caller, &remove)? {
                return Ok(());
            }
        }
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
        from: (InodeId, &[u8]),
        to: (InodeId, &[u8]),
        replace: bool,
    ) -> Result<()> {
        self.rename_as(caller, Rename { no_replace: !replace, ..renaming(from, to) })
            .await
            .map(drop)
    }

    /// A [`rename`](Self::rename) of any kind. Returns the inodes that it moved: last, the one that
    /// now has the new name.
    pub async fn rename_as(&self, caller: &Caller, op: Rename) -> Result<Vec<Inode>> {
        let moved = [(op.parent, &op.name), (op.new_parent, &op.new_name)];
        for (parent, name) in moved.into_iter().take(1 + usize::from(op.exchange)) {
            self.save_before_publishing(|| self.lookup(caller, InodeId(parent), name)).await?;
        }
        Ok(self.0.submit(caller, Kind::Rename(op)).await?.inodes)
    }

    pub(super) async fn save_before_publishing<F>(&self, find: impl FnOnce() -> F) -> Result<()>
    where
        F: Future<Output = Result<Inode>>,
    {
        let mut unsaved = self.0.files.all();
        unsaved.retain(|file| file.has_unsaved_writes());
        if unsaved.is_empty() && self.0.losses.is_empty() {
            return Ok(());
        }
        let moved = find().await?;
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
}
