//! Turning a call's result into the kernel's answer, with the loans that it carries.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use fuser::{
    Errno, Generation, INodeNo, ReplyAttr, ReplyCreate, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyStatfs, ReplyXattr, Request,
};
use sluicefs_client::{File, Inode, InodeId, Listing, Space};
use sluicefs_proto::limits::MAX_NAME_BYTES;

use super::{Operations, id};
use crate::attributes::file_attr;
use crate::caller::Process;
use crate::loans::Lender;

const STATFS_BLOCK_BYTES: u32 = 4096;
/// There is no limit on files, but `df -i` wants a number.
const STATFS_FREE_FILES: u64 = 1 << 32;

/// Only a snapshot's inode numbers are ever used again.
fn generation(inode: &Inode) -> Generation {
    Generation(inode.snapshot_epoch)
}

pub fn empty(reply: ReplyEmpty) -> impl FnOnce(Result<(), Errno>) {
    |result| match result {
        Ok(()) => reply.ok(),
        Err(errno) => reply.error(errno),
    }
}

pub fn space(reply: ReplyStatfs) -> impl FnOnce(Result<Space, Errno>) {
    |result| match result {
        Ok(space) => {
            let block = STATFS_BLOCK_BYTES;
            let [total, free] =
                [space.total_bytes, space.free_bytes].map(|bytes| bytes / u64::from(block));
            let free_files = space.free_files.unwrap_or(STATFS_FREE_FILES);
            let (files, name_bytes) = (space.files + free_files, MAX_NAME_BYTES.try_into());
            let name_bytes = name_bytes.expect("names are short");
            reply.statfs(total, free, free, files, free_files, block, name_bytes, block);
        }
        Err(errno) => reply.error(errno),
    }
}

/// With no `room`, the caller wants only the length.
pub fn xattr(reply: ReplyXattr, room: u32) -> impl FnOnce(Result<Vec<u8>, Errno>) {
    move |result| match result.map(|bytes| (u32::try_from(bytes.len()).unwrap_or(u32::MAX), bytes))
    {
        Ok((length, _)) if room == 0 => reply.size(length),
        Ok((length, bytes)) if length <= room => reply.data(&bytes),
        Ok(_) => reply.error(Errno::ERANGE),
        Err(errno) => reply.error(errno),
    }
}

/// Sends the entries that follow `offset`, up to the cursor `end`.
pub fn send_listing(
    mut reply: ReplyDirectoryPlus,
    mut lender: Lender,
    listing: &Listing,
    (offset, end): (u64, u64),
) {
    let directory = listing.directory.clone().unwrap_or_default();
    // The kernel takes only the number and the type of these two.
    let (attributes, none) = (file_attr(&directory), &Duration::ZERO);
    for (inode, cursor, name) in [(directory.id, 1, "."), (directory.parent, 2, "..")] {
        let attributes = fuser::FileAttr { ino: INodeNo(inode), ..attributes };
        if cursor > offset
            && reply.add(INodeNo(inode), cursor, name, none, &attributes, generation(&directory))
        {
            return reply.ok();
        }
    }
    let entries = listing
        .entries
        .iter()
        .filter_map(|it| it.entry.as_ref().zip(it.map.as_ref()?.inode.as_ref()));
    for (entry, inode) in entries.take_while(|(entry, _)| entry.cursor <= end) {
        let times =
            (lender.attributes(inode), lender.name(InodeId(directory.id), &entry.name, inode));
        let (node, name) = (INodeNo(inode.id), OsStr::from_bytes(&entry.name));
        if reply.add_with_ttls(
            node,
            entry.cursor,
            name,
            &times.0,
            &times.1,
            &file_attr(inode),
            generation(inode),
        ) {
            break;
        }
    }
    reply.ok();
}

impl Operations {
    pub(super) fn entry(
        &self,
        request: &Request,
        (parent, name): (INodeNo, &OsStr),
        reply: ReplyEntry,
    ) -> impl FnOnce(Result<Inode, Errno>) + use<> {
        let (loans, thread, name) =
            (Arc::clone(&self.loans), request.pid(), name.as_bytes().to_vec());
        move |result| match result {
            Ok(inode) => {
                let mut lender = loans.lender(thread);
                let times = (lender.attributes(&inode), lender.name(id(parent), &name, &inode));
                reply.entry_with_ttls(&times.0, &times.1, &file_attr(&inode), generation(&inode));
            }
            // The kernel never keeps a miss: only the client can drop one without a directory's lock.
            Err(errno) => reply.error(errno),
        }
    }

    pub(super) fn created(
        &self,
        request: &Request,
        (parent, name): (INodeNo, &OsStr),
        flags: i32,
        reply: ReplyCreate,
    ) -> impl FnOnce(Result<File, Errno>) + use<> {
        let (loans, thread, name) =
            (Arc::clone(&self.loans), request.pid(), name.as_bytes().to_vec());
        let (handles, opener) = (Arc::clone(&self.handles), Process::of(request));
        move |result| match result {
            Ok(file) => {
                let inode = file.attributes();
                let (handle, flags) = handles.lock().add_file(opener, file, flags);
                let mut lender = loans.lender(thread);
                let times = (lender.attributes(&inode), lender.name(id(parent), &name, &inode));
                reply.created_with_ttls(
                    &times.0,
                    &times.1,
                    &file_attr(&inode),
                    generation(&inode),
                    handle,
                    flags,
                );
            }
            Err(errno) => reply.error(errno),
        }
    }

    pub(super) fn attributes(
        &self,
        request: &Request,
        reply: ReplyAttr,
    ) -> impl FnOnce(Result<Inode, Errno>) + use<> {
        let (loans, thread) = (Arc::clone(&self.loans), request.pid());
        move |result| match result {
            Ok(inode) => {
                let mut lender = loans.lender(thread);
                reply.attr(&lender.attributes(&inode), &file_attr(&inode));
            }
            Err(errno) => reply.error(errno),
        }
    }
}
