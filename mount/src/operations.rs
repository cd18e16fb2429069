//! Each FUSE operation as a client call.

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileHandle, FileType, FopenFlags, Generation, INodeNo, InitFlags,
    IoctlFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate,
    ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyOpen, ReplyStatfs,
    ReplyWrite, Request, RequestId, TimeOrNow, WriteFlags,
};
use futures::future::OptionFuture;
use parking_lot::Mutex;
use sluicefs_client::{
    Error, Filesystem, Inode, InodeId, Listing, MountIdentity, Position, SetAttributes,
};
use sluicefs_proto::limits::MAX_NAME_BYTES;
use sluicefs_proto::message::Code;

use crate::attributes::{file_attr, kind, new_time, open_options};
use crate::caller::Process;
use crate::dispatch::{Dispatcher, errno};
use crate::handles::Handles;
use crate::invalidation::Invalidator;

/// Another mount may change any name or attribute at any moment.
const TTL: Duration = Duration::ZERO;
/// Inode numbers are never reused.
const GENERATION: Generation = Generation(0);
const MAX_WRITE_BYTES: u32 = 1 << 20;
const MAX_BACKGROUND_REQUESTS: u16 = 256;
const MIN_DIRENT_BYTES: usize = 32;
const STATFS_BLOCK_BYTES: u32 = 4096;
/// There is no limit on files, but `df -i` wants a number.
const STATFS_FREE_FILES: u64 = 1 << 32;

pub struct Operations {
    filesystem: Filesystem,
    identity: Vec<u8>,
    dispatcher: Dispatcher,
    handles: Arc<Mutex<Handles>>,
    invalidator: Invalidator,
}

/// Builds the future of `$call`, made in the name of the request's process. `$owned` are cloned
/// for each try.
macro_rules! as_caller {
    ($self:ident, $request:ident, |$fs:ident, $caller:ident $(, $owned:ident)*| $call:expr) => {{
        let $fs = $self.filesystem.clone();
        $(let $owned = OsStr::new($owned).as_bytes().to_vec();)*
        Process::of($request).call(move |$caller| {
            let $fs = $fs.clone();
            $(let $owned = $owned.clone();)*
            async move { $call.await }
        })
    }};
}

fn id(node: INodeNo) -> InodeId {
    InodeId(node.0)
}

fn entry(reply: ReplyEntry) -> impl FnOnce(Result<Inode, Errno>) {
    |result| match result {
        Ok(inode) => reply.entry(&TTL, &file_attr(&inode), GENERATION),
        Err(errno) => reply.error(errno),
    }
}

fn attributes(reply: ReplyAttr) -> impl FnOnce(Result<Inode, Errno>) {
    |result| match result {
        Ok(inode) => reply.attr(&TTL, &file_attr(&inode)),
        Err(errno) => reply.error(errno),
    }
}

fn empty(reply: ReplyEmpty) -> impl FnOnce(Result<(), Errno>) {
    |result| match result {
        Ok(()) => reply.ok(),
        Err(errno) => reply.error(errno),
    }
}

fn send_listing(mut reply: ReplyDirectory, listing: &Listing, offset: u64, end: u64) {
    let directory = listing.directory.clone().unwrap_or_default();
    let dots = [(directory.id, 1, &b"."[..]), (directory.parent, 2, b"..")];
    let dots =
        dots.into_iter().map(|(inode, cursor, name)| (inode, cursor, FileType::Directory, name));
    let named = listing.entries.iter().filter_map(|listed| {
        let (entry, inode) = (listed.entry.as_ref()?, listed.map.as_ref()?.inode.as_ref()?);
        Some((entry.inode, entry.cursor, kind(inode), entry.name.as_slice()))
    });
    for (inode, cursor, kind, name) in dots.chain(named).skip_while(|entry| entry.1 <= offset) {
        if cursor > end || reply.add(INodeNo(inode), cursor, kind, OsStr::from_bytes(name)) {
            break;
        }
    }
    reply.ok();
}

impl Operations {
    pub fn new(filesystem: Filesystem, identity: Vec<u8>, invalidator: Invalidator) -> Self {
        let dispatcher = Dispatcher::new(Arc::clone(&filesystem.cluster().environment().clock));
        let watching = invalidator.clone();
        filesystem.watch_open_files(move |inode| drop(watching.drop_pages(INodeNo(inode.0), 0)));
        let handles = Arc::new(Mutex::new(Handles::new()));
        Self { filesystem, identity, dispatcher, handles, invalidator }
    }

    /// FLUSH comes for every close of a writable handle, and so makes `close` durable.
    fn sync(&self, request: &Request, handle: FileHandle, reply: ReplyEmpty) {
        let file = self.handles.lock().file(handle);
        match file {
            Ok(file) => {
                self.dispatcher.run(request, async move { file.sync().await }, empty(reply))
            }
            Err(errno) => reply.error(errno),
        }
    }
}

impl fuser::Filesystem for Operations {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Never WRITEBACK_CACHE: it writes whole pages, and so would undo other mounts' writes.
        let wanted = InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_ASYNC_DIO
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        let granted = wanted & config.capabilities();
        let refused = |what| io::Error::other(format!("the kernel's FUSE refused our {what}"));
        config.add_capabilities(granted).map_err(|_| refused("features"))?;
        config.set_max_write(MAX_WRITE_BYTES).map_err(|_| refused("request size"))?;
        config.set_max_background(MAX_BACKGROUND_REQUESTS).map_err(|_| refused("queue depth"))?;
        self.handles.lock().page_cache.allows_direct =
            granted.contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP);
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), Errno> {
        self.dispatcher.interrupt(request)
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let call =
            as_caller!(self, request, |fs, caller, name| fs.lookup(&caller, id(parent), &name));
        self.dispatcher.run(request, call, entry(reply));
    }

    fn forget(&self, _: &Request, node: INodeNo, _lookups: u64) {
        self.handles.lock().page_cache.forget(node.0);
    }

    fn getattr(&self, request: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let fs = self.filesystem.clone();
        self.dispatcher.run(request, async move { fs.stat(id(node)).await }, attributes(reply));
    }

    fn setattr(
        &self,
        request: &Request,
        node: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        handle: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _flags: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let (atime, mtime) = (atime.map(new_time), mtime.map(new_time));
        let through_handle = handle.is_some();
        let changes =
            SetAttributes { inode: node.0, mode, uid, gid, size, atime, mtime, through_handle };
        // Groups decide whether chmod keeps the set-group-id bit, which no refusal would reveal.
        let (fs, caller) = (self.filesystem.clone(), Process::of(request).with_groups());
        let call = async move { fs.set_attributes(&caller, changes).await };
        self.dispatcher.run(request, call, attributes(reply));
    }

    fn readlink(&self, request: &Request, node: INodeNo, reply: ReplyData) {
        let fs = self.filesystem.clone();
        self.dispatcher.run(
            request,
            async move { fs.stat(id(node)).await },
            |result| match result {
                Ok(link) => reply.data(&link.target),
                Err(errno) => reply.error(errno),
            },
        );
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        _device: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        if mode & libc::S_IFMT != libc::S_IFREG {
            return reply.error(Errno::EPERM);
        }
        let options = open_options(libc::O_RDONLY | libc::O_EXCL);
        let call = as_caller!(self, request, |fs, caller, name| async {
            Ok(fs.create_file(&caller, id(parent), &name, mode, options).await?.attributes())
        });
        self.dispatcher.run(request, call, entry(reply));
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let call = as_caller!(self, request, |fs, caller, name| {
            fs.make_directory(&caller, id(parent), &name, mode)
        });
        self.dispatcher.run(request, call, entry(reply));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let call =
            as_caller!(self, request, |fs, caller, name| fs.unlink(&caller, id(parent), &name));
        self.dispatcher.run(request, call, empty(reply));
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let call = as_caller!(self, request, |fs, caller, name| {
            fs.remove_directory(&caller, id(parent), &name)
        });
        self.dispatcher.run(request, call, empty(reply));
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let call = as_caller!(self, request, |fs, caller, name, target| {
            fs.make_symlink(&caller, id(parent), &name, &target)
        });
        self.dispatcher.run(request, call, entry(reply));
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(Errno::EINVAL);
        }
        let call = as_caller!(self, request, |fs, caller, name, new_name| {
            fs.rename(&caller, (id(parent), &name), (id(new_parent), &new_name), flags.is_empty())
        });
        self.dispatcher.run(request, call, empty(reply));
    }

    fn open(&self, request: &Request, node: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let options = open_options(flags.0);
        let call = as_caller!(self, request, |fs, caller| fs.open_file(&caller, id(node), options));
        let handles = Arc::clone(&self.handles);
        self.dispatcher.run(request, call, move |result| match result {
            Ok(file) => {
                let (handle, flags) = handles.lock().add_file(file, flags.0);
                reply.opened(handle, flags);
            }
            Err(errno) => reply.error(errno),
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        flags: i32,
        _kill_suid_gid: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let options = open_options(flags);
        let call = as_caller!(self, request, |fs, caller, name| async {
            match fs.create_file(&caller, id(parent), &name, mode, options).await {
                // Another mount has just put a link there. ESTALE makes the kernel look again.
                Err(Error::LinkLoop) => Err(Code::Stale.into()),
                result => result,
            }
        });
        let handles = Arc::clone(&self.handles);
        self.dispatcher.run(request, call, move |result| match result {
            Ok(file) => {
                let attributes = file_attr(&file.attributes());
                let (handle, flags) = handles.lock().add_file(file, flags);
                reply.created(&TTL, &attributes, GENERATION, handle, flags);
            }
            Err(errno) => reply.error(errno),
        });
    }

    fn read(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let file = self.handles.lock().file(handle);
        let call = match file {
            Ok(file) => async move { file.read(offset, size as usize).await },
            Err(errno) => return reply.error(errno),
        };
        self.dispatcher.run(request, call, |result| match result {
            Ok(data) => {
                reply.data_vectored(&Vec::from_iter(data.slices().into_iter().map(IoSlice::new)))
            }
            Err(errno) => reply.error(errno),
        });
    }

    fn write(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        write_flags: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        // The kernel picks an append's offset from a size that another mount may have changed.
        let appends =
            flags.0 & libc::O_APPEND != 0 && !write_flags.contains(WriteFlags::FUSE_WRITE_CACHE);
        let position = if appends { Position::End } else { Position::At(offset) };
        let file = self.handles.lock().file(handle);
        let started =
            file.and_then(|file| file.start_write(position, data).map(|()| file).map_err(errno));
        let file = match started {
            Ok(file) => file,
            Err(errno) => return reply.error(errno),
        };
        // On our answer the kernel moves the file's end, past zeros in any page that it has cached.
        let exposes_zeros = appends && self.handles.lock().bypasses_readers(handle);
        let dropped = exposes_zeros.then(|| self.invalidator.drop_pages(node, offset));
        let call = async move {
            OptionFuture::from(dropped).await;
            file.wait_for_room().await
        };
        let written = u32::try_from(data.len()).expect("a request's length is 32 bits");
        self.dispatcher.run(request, call, move |result| match result {
            // The bytes were taken, so a program that saw EINTR would append them twice.
            Ok(()) | Err(Errno::EINTR) => reply.written(written),
            Err(errno) => reply.error(errno),
        });
    }

    fn flush(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        reply: ReplyEmpty,
    ) {
        self.sync(request, handle, reply);
    }

    fn fsync(&self, request: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        self.sync(request, handle, reply);
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _flush: bool,
        reply: ReplyEmpty,
    ) {
        let file = self.handles.lock().remove_file(handle);
        drop(file);
        reply.ok();
    }

    fn opendir(&self, _: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        match self.filesystem.hold(id(node)) {
            Ok(held) => reply.opened(self.handles.lock().add_directory(held), FopenFlags::empty()),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn readdir(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectory,
    ) {
        let limit =
            u32::try_from(reply.remaining_capacity() / MIN_DIRENT_BYTES).unwrap_or(u32::MAX);
        let call =
            as_caller!(self, request, |fs, caller| fs.list(&caller, id(node), offset, limit));
        let handles = Arc::clone(&self.handles);
        self.dispatcher.run(request, call, move |result| match result {
            Ok(listing) => {
                let last_cursor = listing.directory.as_ref().map_or(0, |inode| inode.last_cursor);
                let end = handles.lock().listing_end(handle, offset, last_cursor);
                send_listing(reply, &listing, offset, end);
            }
            Err(errno) => reply.error(errno),
        });
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.handles.lock().remove_directory(handle);
        reply.ok();
    }

    /// A change to a directory is durable before its call returns.
    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }

    fn ioctl(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        command: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        match command {
            MountIdentity::IOCTL => reply.ioctl(0, &self.identity),
            _ => reply.error(Errno::ENOTTY),
        }
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        let fs = self.filesystem.clone();
        self.dispatcher.run(request, async move { fs.space().await }, |result| match result {
            Ok(space) => {
                let block = STATFS_BLOCK_BYTES;
                let [total, free] =
                    [space.total_bytes, space.free_bytes].map(|bytes| bytes / u64::from(block));
                let (files, name_bytes) =
                    (space.files + STATFS_FREE_FILES, MAX_NAME_BYTES.try_into());
                let name_bytes = name_bytes.expect("names are short");
                reply.statfs(total, free, free, files, STATFS_FREE_FILES, block, name_bytes, block);
            }
            Err(errno) => reply.error(errno),
        });
    }
}
