//! Opening files and writing to them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use fuser::{Errno, FileHandle, INodeNo, ReplyCreate, ReplyOpen, ReplyWrite, Request};
use futures::future::OptionFuture;
use sluicefs_client::{Error, NewMode, Position};
use sluicefs_proto::message::Code;

use super::changes::reopen;
use super::{Operations, as_caller, id};
use crate::attributes::open_options;
use crate::caller::Process;
use crate::dispatch::errno;
use crate::handles::Work;

pub struct Write<'a> {
    pub node: INodeNo,
    pub handle: FileHandle,
    pub offset: u64,
    pub data: &'a [u8],
    /// The handle's, as they are now.
    pub flags: i32,
    /// It writes back pages of a shared mapping.
    pub is_mapped: bool,
}

impl Operations {
    pub(super) fn open_file(&self, request: &Request, node: INodeNo, flags: i32, reply: ReplyOpen) {
        let options = open_options(flags);
        let call = as_caller!(self, request, |fs, caller| fs.open_file(&caller, id(node), options));
        let (handles, opener) = (Arc::clone(&self.handles), Process::of(request));
        let answer = move |result| match result {
            Ok(file) => {
                let (handle, flags) = handles.lock().add_file(opener, file, flags);
                reply.opened(handle, flags);
            }
            Err(errno) => reply.error(errno),
        };
        if options.truncate {
            self.change(request, call, |fs, inode| reopen(fs, opener, inode, options), answer);
        } else {
            self.dispatcher.run(request, call, answer);
        }
    }

    pub(super) fn create_file(
        &self,
        request: &Request,
        (parent, name): (INodeNo, &OsStr),
        mode: NewMode,
        flags: i32,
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
        let again = |fs, inode| reopen(fs, Process::of(request), inode, options);
        self.change(request, call, again, self.created(request, (parent, name), flags, reply));
    }

    pub(super) fn write_file(&self, request: &Request, write: Write<'_>, reply: ReplyWrite) {
        let Write { node, handle, offset, data, flags, is_mapped } = write;
        // The kernel picks an append's offset from a size that another mount may have changed.
        let appends = flags & libc::O_APPEND != 0 && !is_mapped;
        let position = if appends { Position::End } else { Position::At(offset) };
        // The kernel follows such a write with FSYNC only if the handle is not direct.
        let is_synchronous = flags & libc::O_DSYNC != 0;
        let written = u32::try_from(data.len()).expect("a request's length is 32 bits");
        let answer = move |result: Result<(), Errno>| match result {
            // The bytes were taken, so a program that saw EINTR would append them twice.
            Err(Errno::EINTR) if is_synchronous => reply.error(Errno::EIO),
            Ok(()) | Err(Errno::EINTR) => reply.written(written),
            Err(errno) => reply.error(errno),
        };
        let Some(answer) = self.begin(Work::Write(handle), answer) else { return };
        let started = self
            .file(handle)
            .and_then(|file| file.start_write(position, data).map(|()| file).map_err(errno));
        let file = match started {
            Ok(file) => file,
            Err(errno) => return answer(Err(errno)),
        };
        // On our answer the kernel moves the file's end, past zeros in any page that it has cached.
        let exposes_zeros = appends && self.handles.lock().bypasses_readers(handle);
        let dropped = exposes_zeros.then(|| self.invalidator.drop_pages(node, offset));
        // A mapping that outlives its descriptor has no `close` to come.
        let is_last_word = is_mapped && self.handles.lock().was_flushed(handle);
        let call = async move {
            OptionFuture::from(dropped).await;
            match (is_synchronous, is_last_word) {
                (true, _) => file.sync().await,
                (false, true) => file.flush().await,
                (false, false) => file.wait_for_room().await,
            }
        };
        self.dispatcher.run(request, call, answer);
    }
}
