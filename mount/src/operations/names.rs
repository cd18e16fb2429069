//! Renames and listings, whose answers lend the kernel several names.

use std::sync::Arc;

use fuser::{FileHandle, INodeNo, ReplyDirectoryPlus, ReplyEmpty, Request};
use sluicefs_client::{Caller, InodeId, Rename};

use super::replies::send_listing;
use super::{Operations, id};
use crate::caller::Process;

/// Of an entry with its attributes.
const MIN_DIRENT_BYTES: usize = 160;

impl Operations {
    pub(super) fn move_name(&self, request: &Request, op: Rename, reply: ReplyEmpty) {
        let places =
            [(InodeId(op.new_parent), op.new_name.clone()), (InodeId(op.parent), op.name.clone())];
        let (fs, loans, thread) = (self.filesystem.clone(), Arc::clone(&self.loans), request.pid());
        let call = Process::of(request).call(move |caller| {
            let (fs, op) = (fs.clone(), op.clone());
            async move { fs.rename_as(&caller, op).await }
        });
        // The kernel holds no loan of an earlier server's, so there is none to move.
        let again = |_, _| async { Ok(Vec::new()) };
        self.change(request, call, again, move |result| match result {
            Ok(moved) => {
                let mut lender = loans.lender(thread);
                for (inode, (parent, name)) in moved.iter().rev().zip(&places) {
                    lender.moved(*parent, name, inode);
                }
                reply.ok();
            }
            Err(errno) => reply.error(errno),
        });
    }

    pub(super) fn list(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        let limit =
            u32::try_from(reply.remaining_capacity() / MIN_DIRENT_BYTES).unwrap_or(u32::MAX);
        // The kernel checked the caller at the open, and checks whoever uses the attributes.
        let (fs, superuser) = (self.filesystem.clone(), Caller::default());
        let call = async move { fs.list(&superuser, id(node), offset, limit).await };
        let (handles, loans, thread) =
            (Arc::clone(&self.handles), Arc::clone(&self.loans), request.pid());
        self.dispatcher.run(request, call, move |result| match result {
            Ok(listing) => {
                let last_cursor = listing.directory.as_ref().map_or(0, |inode| inode.last_cursor);
                let end = handles.lock().listing_end(handle, offset, last_cursor);
                send_listing(reply, loans.lender(thread), &listing, (offset, end));
            }
            Err(errno) => reply.error(errno),
        });
    }
}
