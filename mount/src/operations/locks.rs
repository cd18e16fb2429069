//! flock and fcntl locks.

use std::sync::Arc;

use fuser::{Errno, FileHandle, ReplyEmpty, ReplyLock, Request};
use sluicefs_client::Lock;

use super::Operations;
use super::replies::empty;
use crate::handles::Work;

impl Operations {
    /// `kind` is `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub(super) fn set_lock(
        &self,
        request: &Request,
        handle: FileHandle,
        (kind, lock, waits): (i32, Lock, bool),
        reply: ReplyEmpty,
    ) {
        let file = match self.file(handle) {
            Ok(file) => file,
            Err(errno) => return reply.error(errno),
        };
        // Some are freed at RELEASE, which `close` doesn't wait for: flock's, a read-only handle's and
        // an open file description's. The last can't be told apart, but are mostly on all of a file.
        let lingers = lock.is_on_all_bytes() || !file.options().write;
        let lock = Lock { exclusive: kind == libc::F_WRLCK, lingers, ..lock };
        if kind == libc::F_UNLCK {
            return self.dispatcher.run(
                request,
                async move { file.unlock(lock).await },
                self.reviewed(handle, empty(reply)),
            );
        }
        let Some(answer) = self.begin(Work::Lock(handle, lock), empty(reply)) else { return };
        let (invalidator, handles, filesystem) =
            (self.invalidator.clone(), Arc::clone(&self.handles), self.filesystem.clone());
        let call = |signalled| async move {
            if waits {
                file.lock(lock, signalled).await?
            } else {
                file.try_lock(lock).await?
            }
            handles.lock().note_granted(handle, lock, filesystem.session());
            // If the last holder changed the file, its old pages are on their way out.
            invalidator.catch_up().await;
            Ok(())
        };
        let interrupted =
            move |errno| if waits && errno == Errno::EAGAIN { Errno::EINTR } else { errno };
        self.dispatcher
            .run_until_signal(request, call, move |result| answer(result.map_err(interrupted)));
    }

    pub(super) fn test_lock(
        &self,
        request: &Request,
        handle: FileHandle,
        lock: Lock,
        reply: ReplyLock,
    ) {
        let call = match self.file(handle) {
            Ok(file) => async move { file.test_lock(lock).await },
            Err(errno) => return reply.error(errno),
        };
        self.dispatcher.run(request, call, |result| match result {
            Ok(Some(Lock { first, last, exclusive, pid, .. })) => {
                reply.locked(
                    first,
                    last,
                    if exclusive { libc::F_WRLCK } else { libc::F_RDLCK },
                    pid,
                );
            }
            Ok(None) => reply.locked(0, 0, libc::F_UNLCK, 0),
            Err(errno) => reply.error(errno),
        });
    }
}
