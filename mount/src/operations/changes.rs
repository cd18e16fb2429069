//! Requests that leave something behind, and so must be in the ledger and happen only once.

use std::sync::Arc;

use fuser::{Errno, FileHandle, Request};
use futures::future::Either;
use sluicefs_client::{Error, File, Filesystem, Inode, InodeId, OpenOptions};

use super::Operations;
use crate::caller::Process;
use crate::handles::Work;

/// What to answer with if an earlier server has made the change: nothing, or its inode, or that open.
pub async fn done(_: Filesystem, _: InodeId) -> Result<(), Error> {
    Ok(())
}

pub async fn stat(filesystem: Filesystem, inode: InodeId) -> Result<Inode, Error> {
    filesystem.stat(inode).await
}

pub async fn reopen(
    filesystem: Filesystem,
    opener: Process,
    inode: InodeId,
    options: OpenOptions,
) -> Result<File, Error> {
    filesystem.reopen(&opener.with_groups(), inode, options).await
}

impl Operations {
    /// Wraps `answer` so that it ends the work. `None` if the request is left, unanswered, for the
    /// next server.
    pub(super) fn begin<T, A: FnOnce(T)>(
        &self,
        work: Work,
        answer: A,
    ) -> Option<impl FnOnce(T) + use<T, A>> {
        if !self.handles.lock().begin(work) {
            // A reply that is dropped sends EIO.
            std::mem::forget(answer);
            return None;
        }
        let handles = Arc::clone(&self.handles);
        Some(move |result| {
            answer(result);
            handles.lock().end(work);
        })
    }

    /// Runs a change of names or attributes, or `again` if an earlier server has made it.
    pub(super) fn change<
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    >(
        &self,
        request: &Request,
        call: impl Future<Output = Result<T, Error>> + Send + 'static,
        again: impl FnOnce(Filesystem, InodeId) -> F,
        answer: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        let Some(answer) = self.begin(Work::Change, answer) else { return };
        let number = Process::of(request).request;
        if self.applied.is_none() && number != request.request_id().0 {
            tracing::warn!(
                "a call fails with EIO: the last server may or may not have carried it out"
            );
            return answer(Err(Errno::EIO));
        }
        let call = match self.applied.as_ref().and_then(|applied| applied.get(&number)) {
            Some(&inode) => Either::Left(again(self.filesystem.clone(), inode)),
            None => Either::Right(call),
        };
        let kept = self.filesystem.keep_outcomes();
        self.dispatcher.run(request, call, move |result| {
            answer(result);
            drop(kept);
        });
    }

    /// Runs a call that changes an open file's bytes.
    pub(super) fn change_file<
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    >(
        &self,
        request: &Request,
        handle: FileHandle,
        call: impl FnOnce(Arc<File>) -> F,
        answer: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        if let Some(answer) = self.begin(Work::Write(handle), answer) {
            self.on_file(request, handle, call, answer);
        }
    }

    /// Wraps the answer to a call that saves a handle's writes, or frees its locks.
    pub(super) fn reviewed<T, A: FnOnce(T)>(
        &self,
        handle: FileHandle,
        answer: A,
    ) -> impl FnOnce(T) + use<T, A> {
        let handles = Arc::clone(&self.handles);
        move |result| {
            handles.lock().review_file(handle);
            answer(result);
        }
    }
}
