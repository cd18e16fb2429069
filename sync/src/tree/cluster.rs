//! A folder of a filesystem, reached through the client.

use std::collections::HashMap;
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::sync::Arc;

use futures::executor::block_on;
use parking_lot::Mutex;
use sluicefs_client::{
    Inode, InodeId, NewTime, OpenOptions, Position, SetAttributes, SetXattr, Sought,
};
use sluicefs_proto::message::mode;

use super::{Access, Change, Entries, File, Landmark, NEW_FILE, NEW_FOLDER, Tree, XattrChoice};
use crate::end::ClusterEnd;
use crate::node::{Identity, Kind, Node, Xattrs};
use crate::path::{join, split};

pub struct Cluster {
    end: ClusterEnd,
    /// Those that have been listed, made or looked up, and the top.
    folders: Mutex<HashMap<Vec<u8>, Arc<Folder>>>,
}

struct Folder {
    id: InodeId,
    /// Held while a file is created in it. One that came while the first asked for the folder's write lease
    /// would go without, and not be packed.
    creating: Mutex<()>,
}

struct Open<'a> {
    tree: &'a Cluster,
    file: sluicefs_client::File,
}

fn wait<T>(call: impl Future<Output = sluicefs_client::Result<T>>) -> Result<T> {
    block_on(call)
        .map_err(|error| Error::new(Error::from_raw_os_error(error.library_errno()).kind(), error))
}

fn identity(inode: &Inode) -> Identity {
    Identity { device: 0, inode: inode.id }
}

impl Cluster {
    pub fn open(end: ClusterEnd) -> Result<Self> {
        // The slash asks for a directory.
        let top = wait(end.filesystem.resolve(&end.caller, &[&end.path[..], b"/"].concat(), true))?;
        let tree = Self { end, folders: Mutex::default() };
        tree.remember(b"", &top);
        Ok(tree)
    }

    fn remember(&self, path: &[u8], inode: &Inode) -> Arc<Folder> {
        let folder = Arc::new(Folder { id: InodeId(inode.id), creating: Mutex::new(()) });
        self.folders.lock().insert(path.to_vec(), Arc::clone(&folder));
        folder
    }

    fn folder(&self, path: &[u8]) -> Result<Arc<Folder>> {
        if let Some(known) = self.folders.lock().get(path) {
            return Ok(Arc::clone(known));
        }
        let found = Some(self.find(path)?).filter(Inode::is_directory);
        Ok(self.remember(path, &found.ok_or(ErrorKind::NotADirectory)?))
    }

    fn place<'a>(&self, path: &'a [u8]) -> Result<(InodeId, &'a [u8])> {
        let (folder, name) = split(path);
        Ok((self.folder(folder)?.id, name))
    }

    fn find(&self, path: &[u8]) -> Result<Inode> {
        let (ClusterEnd { filesystem, caller, .. }, (folder, name)) =
            (&self.end, self.place(path)?);
        if name.is_empty() {
            wait(filesystem.stat(folder))
        } else {
            wait(filesystem.lookup(caller, folder, name))
        }
    }

    fn describe(&self, inode: Inode, choice: XattrChoice) -> Result<Node> {
        let (ClusterEnd { filesystem, caller, .. }, id) = (&self.end, InodeId(inode.id));
        let has_any =
            inode.xattrs > 0 || !inode.access_acl.is_empty() || !inode.default_acl.is_empty();
        let mut xattrs = Xattrs::new();
        if let Some(is_kept) = choice.filter(|_| has_any) {
            for name in
                wait(filesystem.list_xattrs(caller, id))?.into_iter().filter(|it| is_kept(it))
            {
                let value = wait(filesystem.get_xattr(caller, id, &name))?;
                xattrs.insert(name, value);
            }
        }
        Ok(Node {
            identity: identity(&inode),
            links: inode.links,
            size: if inode.is_file() { inode.size } else { 0 },
            permissions: inode.mode & mode::PERMISSIONS,
            uid: inode.uid,
            gid: inode.gid,
            atime_ns: inode.atime_ns,
            mtime_ns: inode.mtime_ns,
            ctime_ns: inode.ctime_ns,
            xattrs,
            kind: Kind::of(inode.mode, inode.device, || Result::Ok(inode.target))?,
        })
    }
}

impl Tree for Cluster {
    fn landmarks(&self) -> Vec<Landmark> {
        let above = |inode: &Inode| {
            let is_root = InodeId(inode.id) == InodeId::ROOT;
            (!is_root).then(|| wait(self.end.filesystem.stat(InodeId(inode.parent))).ok())?
        };
        std::iter::successors(self.find(b"").ok(), above)
            .map(|inode| Landmark {
                identity: identity(&inode),
                mount: Some(self.end.identity.clone()),
            })
            .collect()
    }

    fn stat(&self, path: &[u8], xattrs: XattrChoice) -> Result<Node> {
        self.describe(self.find(path)?, xattrs)
    }

    fn list(&self, folder: &[u8], xattrs: XattrChoice) -> Result<Entries> {
        let entry = |(name, inode): (Vec<u8>, Inode)| {
            // One that may not be searched for has only its type.
            if inode.links == 0 {
                return (name, Err(Error::from_raw_os_error(libc::EACCES)));
            }
            if inode.is_directory() {
                self.remember(&join(folder, &name), &inode);
            }
            (name, self.describe(inode, xattrs))
        };
        let all = wait(self.end.filesystem.list_all(&self.end.caller, self.folder(folder)?.id))?;
        Ok(all.into_iter().map(entry).collect())
    }

    fn open(&self, path: &[u8], access: Access) -> Result<Box<dyn File + '_>> {
        let (ClusterEnd { filesystem, caller, .. }, (folder, name)) = (&self.end, split(path));
        let folder = self.folder(folder)?;
        let writing = OpenOptions { write: true, ..OpenOptions::default() };
        let file = match access {
            Access::Read => wait(filesystem.open_entry(caller, folder.id, name))?
                .ok_or_else(|| Error::from_raw_os_error(libc::ELOOP))?,
            Access::Write => {
                wait(filesystem.open_file(caller, InodeId(self.find(path)?.id), writing))?
            }
            Access::Create => {
                let (_turn, options) =
                    (folder.creating.lock(), OpenOptions { exclusive: true, ..writing });
                wait(filesystem.create_file(caller, folder.id, name, NEW_FILE, options))?
            }
        };
        Ok(Box::new(Open { tree: self, file }))
    }

    fn make(&self, path: &[u8], kind: &Kind) -> Result<()> {
        let (ClusterEnd { filesystem, caller, .. }, (folder, name)) =
            (&self.end, self.place(path)?);
        match *kind {
            Kind::Folder => {
                self.remember(
                    path,
                    &wait(filesystem.make_directory(caller, folder, name, NEW_FOLDER))?,
                );
            }
            Kind::Link(ref target) => {
                drop(wait(filesystem.make_symlink(caller, folder, name, target))?)
            }
            Kind::Special { type_bits, device } => {
                wait(filesystem.make_node(caller, (folder, name), (type_bits, device), NEW_FILE))?;
            }
            Kind::File => unreachable!("a file is made by opening it"),
        }
        Ok(())
    }

    fn link(&self, existing: &[u8], path: &[u8]) -> Result<()> {
        let (id, (folder, name)) = (InodeId(self.find(existing)?.id), self.place(path)?);
        wait(self.end.filesystem.link(&self.end.caller, id, folder, name)).map(drop)
    }

    fn rename(&self, from: &[u8], to: &[u8]) -> Result<()> {
        wait(self.end.filesystem.rename(&self.end.caller, self.place(from)?, self.place(to)?, true))
    }

    fn remove(&self, path: &[u8], is_folder: bool) -> Result<()> {
        let (ClusterEnd { filesystem, caller, .. }, (folder, name)) =
            (&self.end, self.place(path)?);
        if is_folder {
            self.folders.lock().remove(path);
            wait(filesystem.remove_directory(caller, folder, name))
        } else {
            wait(filesystem.unlink(caller, folder, name))
        }
    }

    fn change(
        &self,
        path: &[u8],
        Change { uid, gid, permissions, times_ns }: Change,
    ) -> Result<()> {
        let time = |ns| NewTime { unix_ns: Some(ns) };
        let (atime, mtime) = times_ns.map(|(access, change)| (time(access), time(change))).unzip();
        let (inode, mode) = (self.find(path)?.id, permissions);
        let changes =
            SetAttributes { inode, uid, gid, mode, atime, mtime, ..SetAttributes::default() };
        wait(self.end.filesystem.set_attributes(&self.end.caller, changes)).map(drop)
    }

    fn set_xattr(&self, path: &[u8], name: &[u8], value: Option<&[u8]>) -> Result<()> {
        let (inode, name, value) = (self.find(path)?.id, name.to_vec(), value.map(<[u8]>::to_vec));
        let change = SetXattr { inode, name, value, ..SetXattr::default() };
        wait(self.end.filesystem.set_xattr(&self.end.caller, change))
    }

    fn flush(&self) -> Result<()> {
        wait(self.end.filesystem.sync(self.folder(b"")?.id))
    }
}

impl File for Open<'_> {
    fn stat(&self, xattrs: XattrChoice) -> Result<Node> {
        self.tree.describe(wait(self.tree.end.filesystem.stat(self.file.id()))?, xattrs)
    }

    fn data_from(&self, offset: u64) -> Result<Option<Range<u64>>> {
        let Some(start) = wait(self.file.seek(offset, Sought::Data))? else { return Ok(None) };
        Ok(wait(self.file.seek(start, Sought::Hole))?.map(|end| start..end))
    }

    fn read(&self, offset: u64, mut into: &mut [u8]) -> Result<()> {
        for slice in wait(self.file.read(offset, into.len()))?.slices() {
            into.split_off_mut(..slice.len())
                .expect("no more than was asked for")
                .copy_from_slice(slice);
        }
        if into.is_empty() { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        wait(self.file.write(Position::At(offset), bytes))
    }

    fn set_size(&self, size: u64) -> Result<()> {
        let (inode, size) = (self.file.id().0, Some(size));
        let changes =
            SetAttributes { inode, size, through_handle: true, ..SetAttributes::default() };
        wait(self.tree.end.filesystem.set_attributes(self.file.caller(), changes)).map(drop)
    }

    fn sync(&self) -> Result<()> {
        wait(self.file.sync())
    }

    fn close(self: Box<Self>) -> Result<()> {
        wait(self.file.close())
    }
}
