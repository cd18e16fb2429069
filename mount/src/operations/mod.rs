//! The one implementation of `fuser`'s trait, which turns each request into a client call. What
//! takes more than that is in the modules below.

mod changes;
mod files;
mod locks;
mod names;
mod replies;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, CopyFileRangeFlags, Errno, FileHandle, FopenFlags, INodeNo, IoctlFlags,
    KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLock, ReplyLseek, ReplyOpen,
    ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};
use futures::future::OptionFuture;
use parking_lot::Mutex;
use sluicefs_client::{
    Allocate, Caller, Error, File, Filesystem, InodeId, Lock, MountIdentity, NewMode, Rename,
    SetAttributes, SetXattr, Sought, channel,
};

use self::changes::{done, stat};
use self::files::Write;
use self::replies::{empty, space, xattr};
use crate::attributes::new_time;
use crate::caller::Process;
use crate::dispatch::{Dispatcher, errno};
use crate::handles::Handles;
use crate::invalidation::Invalidator;
use crate::loans::Loans;

/// The answer to a copy has 32 bits for its length.
const MAX_COPY_BYTES: u64 = 1 << 31;
/// None of these is stored, and the kernel asks for one before most writes.
const SECURITY_XATTRS: &[u8] = b"security.";

pub struct Operations {
    filesystem: Filesystem,
    identity: Vec<u8>,
    dispatcher: Dispatcher,
    handles: Arc<Mutex<Handles>>,
    invalidator: Invalidator,
    loans: Arc<Loans>,
    /// The requests whose changes earlier servers have made, each with the inode that it was about.
    /// `None` if their sessions have expired, and left no word.
    applied: Option<HashMap<u64, InodeId>>,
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
use as_caller;

fn id(node: INodeNo) -> InodeId {
    InodeId(node.0)
}

impl Operations {
    pub fn new(
        filesystem: Filesystem,
        identity: Vec<u8>,
        (invalidator, loans): (Invalidator, Arc<Loans>),
        handles: Arc<Mutex<Handles>>,
        applied: Option<HashMap<u64, InodeId>>,
    ) -> Self {
        let dispatcher = Dispatcher::new(Arc::clone(&filesystem.cluster().environment().clock));
        Self { filesystem, identity, dispatcher, handles, invalidator, loans, applied }
    }

    fn file(&self, handle: FileHandle) -> Result<Arc<File>, Errno> {
        self.handles.lock().file(handle)
    }

    /// Runs a call on an open file.
    fn on_file<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        &self,
        request: &Request,
        handle: FileHandle,
        call: impl FnOnce(Arc<File>) -> F,
        answer: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        match self.file(handle) {
            Ok(file) => self.dispatcher.run(request, call(file), answer),
            Err(errno) => answer(Err(errno)),
        }
    }

    fn serve_host(&self, request: &Request, node: INodeNo, data: &[u8], reply: ReplyIoctl) {
        let Some(asked) = channel::decode_request(data) else { return reply.error(Errno::EINVAL) };
        let (fs, caller) = (self.filesystem.clone(), Process::of(request).with_groups());
        let call =
            async move { Ok(channel::encode_response(fs.serve(&caller, id(node), asked).await)) };
        self.dispatcher.run(request, call, |result| match result {
            Ok(answer) => reply.ioctl(0, &answer),
            Err(errno) => reply.error(errno),
        });
    }

    fn change_xattr(&self, request: &Request, op: SetXattr, reply: ReplyEmpty) {
        let (fs, caller) = (self.filesystem.clone(), Process::of(request).with_groups());
        self.change(request, async move { fs.set_xattr(&caller, op).await }, done, empty(reply));
    }
}

impl fuser::Filesystem for Operations {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        crate::connection::negotiate(config)
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), Errno> {
        self.dispatcher.interrupt(request)
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let call =
            as_caller!(self, request, |fs, caller, name| fs.lookup(&caller, id(parent), &name));
        self.dispatcher.run(request, call, self.entry(request, (parent, name), reply));
    }

    fn forget(&self, _: &Request, node: INodeNo, _lookups: u64) {
        self.handles.lock().page_cache.forget(node.0);
    }

    fn getattr(&self, request: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let fs = self.filesystem.clone();
        self.dispatcher.run(
            request,
            async move { fs.stat(id(node)).await },
            self.attributes(request, reply),
        );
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
        let file = handle.and_then(|handle| self.file(handle).ok());
        let call = async move {
            OptionFuture::from(file.as_deref().map(File::check)).await.transpose()?;
            fs.set_attributes(&caller, changes).await
        };
        self.change(request, call, stat, self.attributes(request, reply));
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
        umask: u32,
        device: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let new_mode = NewMode { permissions: mode, umask };
        let call = as_caller!(self, request, |fs, caller, name| {
            fs.make_node(&caller, (id(parent), &name), (mode, device), new_mode)
        });
        self.change(request, call, stat, self.entry(request, (parent, name), reply));
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let call = as_caller!(self, request, |fs, caller, name| {
            fs.make_directory(&caller, id(parent), &name, NewMode { permissions: mode, umask })
        });
        self.change(request, call, stat, self.entry(request, (parent, name), reply));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let call =
            as_caller!(self, request, |fs, caller, name| fs.unlink(&caller, id(parent), &name));
        self.change(request, call, done, empty(reply));
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let call = as_caller!(self, request, |fs, caller, name| {
            fs.remove_directory(&caller, id(parent), &name)
        });
        self.change(request, call, done, empty(reply));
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
        self.change(request, call, stat, self.entry(request, (parent, name), reply));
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
        if flags.contains(RenameFlags::RENAME_WHITEOUT) {
            return reply.error(Errno::EINVAL);
        }
        let op = Rename {
            parent: parent.0,
            name: name.as_bytes().to_vec(),
            new_parent: new_parent.0,
            new_name: new_name.as_bytes().to_vec(),
            no_replace: flags.contains(RenameFlags::RENAME_NOREPLACE),
            exchange: flags.contains(RenameFlags::RENAME_EXCHANGE),
        };
        self.move_name(request, op, reply);
    }

    fn link(
        &self,
        request: &Request,
        node: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        let call = as_caller!(self, request, |fs, caller, name| fs.link(
            &caller,
            id(node),
            id(parent),
            &name
        ));
        self.change(request, call, stat, self.entry(request, (parent, name), reply));
    }

    fn open(&self, request: &Request, node: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        self.open_file(request, node, flags.0, reply);
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _kill_suid_gid: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.create_file(
            request,
            (parent, name),
            NewMode { permissions: mode, umask },
            flags,
            reply,
        );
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
        let file = self.handles.lock().file_to_read(handle, offset, size);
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
        let is_mapped = write_flags.contains(WriteFlags::FUSE_WRITE_CACHE);
        self.write_file(
            request,
            Write { node, handle, offset, data, flags: flags.0, is_mapped },
            reply,
        );
    }

    /// It comes for every close of a writable handle, and so makes `close` durable.
    fn flush(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        self.handles.lock().mark_flushed(handle);
        let call =
            |file: Arc<File>| async move { file.flush().await.and(file.unlock_all(owner.0).await) };
        self.on_file(request, handle, call, self.reviewed(handle, empty(reply)));
    }

    fn fsync(&self, request: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        self.on_file(
            request,
            handle,
            |file| async move { file.sync().await },
            self.reviewed(handle, empty(reply)),
        );
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let zeroing = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE;
        if mode & !(zeroing | libc::FALLOC_FL_KEEP_SIZE) != 0 {
            return reply.error(Errno::EOPNOTSUPP);
        }
        let (punch, keep_size) = (mode & zeroing != 0, mode & libc::FALLOC_FL_KEEP_SIZE != 0);
        let op = Allocate { offset, length, punch, keep_size, ..Allocate::default() };
        self.change_file(
            request,
            handle,
            |file| async move { file.allocate(op).await },
            empty(reply),
        );
    }

    fn lseek(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let sought = match whence {
            libc::SEEK_DATA => Sought::Data,
            libc::SEEK_HOLE => Sought::Hole,
            _ => return reply.error(Errno::EINVAL),
        };
        let call = |file: Arc<File>| async move { file.seek(offset.cast_unsigned(), sought).await };
        self.on_file(request, handle, call, |result| match result {
            Ok(Some(found)) => reply.offset(found.cast_signed()),
            Ok(None) => reply.error(Errno::ENXIO),
            Err(errno) => reply.error(errno),
        });
    }

    fn copy_file_range(
        &self,
        request: &Request,
        _: INodeNo,
        source: FileHandle,
        from: u64,
        _: INodeNo,
        target: FileHandle,
        to: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let (source, length) = match self.file(source) {
            Ok(source) => (source, length.min(MAX_COPY_BYTES)),
            Err(errno) => return reply.error(errno),
        };
        let call = |file: Arc<File>| async move { file.copy_from(&source, from, to, length).await };
        self.change_file(request, target, call, |result| match result {
            Ok(copied) => reply.written(copied.try_into().expect("no more than was asked")),
            Err(errno) => reply.error(errno),
        });
    }

    fn getlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        _pid: u32,
        reply: ReplyLock,
    ) {
        let lock = Lock {
            owner: owner.0,
            exclusive: kind == libc::F_WRLCK,
            first,
            last,
            ..Lock::default()
        };
        self.test_lock(request, handle, lock, reply);
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let lock = Lock { owner: owner.0, first, last, pid, ..Lock::default() };
        self.set_lock(request, handle, (kind, lock, waits), reply);
    }

    /// The kernel's own name for the owner may be used again before the RELEASE that frees it.
    fn flock(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let lock =
            Lock { owner: handle.0, whole_file: true, last: u64::MAX, pid, ..Lock::default() };
        self.set_lock(request, handle, (kind, lock, waits), reply);
    }

    fn getxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        room: u32,
        reply: ReplyXattr,
    ) {
        if name.as_bytes().starts_with(SECURITY_XATTRS) {
            return reply.error(Errno::ENODATA);
        }
        let call =
            as_caller!(self, request, |fs, caller, name| fs.get_xattr(&caller, id(node), &name));
        self.dispatcher.run(request, call, xattr(reply, room));
    }

    fn listxattr(&self, request: &Request, node: INodeNo, room: u32, reply: ReplyXattr) {
        let call = as_caller!(self, request, |fs, caller| async {
            let names = fs.list_xattrs(&caller, id(node)).await?;
            Ok(names.into_iter().flat_map(|name| name.into_iter().chain([0])).collect())
        });
        self.dispatcher.run(request, call, xattr(reply, room));
    }

    fn setxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _position: u32,
        reply: ReplyEmpty,
    ) {
        let op = SetXattr {
            inode: node.0,
            name: name.as_bytes().to_vec(),
            value: Some(value.to_vec()),
            must_be_new: flags & libc::XATTR_CREATE != 0,
            must_exist: flags & libc::XATTR_REPLACE != 0,
        };
        self.change_xattr(request, op, reply);
    }

    fn removexattr(&self, request: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let op = SetXattr { inode: node.0, name: name.as_bytes().to_vec(), ..SetXattr::default() };
        self.change_xattr(request, op, reply);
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

    fn opendir(&self, request: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        match self.filesystem.hold(id(node)) {
            Ok(held) => {
                let handle = self.handles.lock().add_directory(Process::of(request), node.0, held);
                reply.opened(handle, FopenFlags::empty());
            }
            Err(error) => reply.error(errno(error)),
        }
    }

    fn readdirplus(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        self.list(request, node, handle, offset, reply);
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

    fn fsyncdir(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let fs = self.filesystem.clone();
        self.dispatcher.run(request, async move { fs.sync(id(node)).await }, empty(reply));
    }

    fn ioctl(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        command: u32,
        data: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        match command {
            MountIdentity::IOCTL => reply.ioctl(0, &self.identity),
            channel::IOCTL => self.serve_host(request, node, data, reply),
            _ => reply.error(Errno::ENOTTY),
        }
    }

    fn statfs(&self, request: &Request, inode: INodeNo, reply: ReplyStatfs) {
        let (fs, caller) = (
            self.filesystem.clone(),
            Caller { uid: Process::of(request).uid, ..Caller::default() },
        );
        self.dispatcher.run(
            request,
            async move { fs.space_at(&caller, InodeId(inode.0)).await },
            space(reply),
        );
    }
}
