//! Many opens or reads in one call, with their round trips overlapped.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use futures::{StreamExt, stream};
use sluicefs_proto::id::InodeId;

use super::connection::{is_entry, split};
use super::wait::block;
use super::{Connection, Handle, Memory};
use crate::error::Result;
use crate::file::OpenOptions;

const PARALLEL_CALLS: usize = 128;

/// Runs them some at a time, and gives their results in order. A slow one holds up no other.
async fn overlap<T>(calls: impl Iterator<Item = impl Future<Output = T>>) -> Vec<T> {
    let numbered = calls.enumerate().map(|(number, call)| async move { (number, call.await) });
    let mut results: Vec<_> =
        stream::iter(numbered).buffer_unordered(PARALLEL_CALLS).collect().await;
    results.sort_unstable_by_key(|&(number, _)| number);
    results.into_iter().map(|(_, result)| result).collect()
}

/// [`Handle::read_into`] for each handle, offset and memory, with each one's own result.
pub fn read_many(reads: &mut [(Handle, u64, Memory)]) -> Vec<Result<usize>> {
    block(async |stop| {
        overlap(
            reads.iter().map(|(handle, offset, memory)| handle.read_until(&stop, *offset, memory)),
        )
        .await
    })
}

impl Connection {
    /// Opens each file for reading, with each one's own result.
    pub fn open_many(&self, paths: &[impl AsRef<Path>]) -> Result<Vec<Result<Handle>>> {
        let paths = paths.iter().map(|path| path.as_ref().as_os_str().as_bytes());
        self.run(async |at| {
            let mut folders: BTreeMap<_, _> =
                paths.clone().map(|path| (split(path).0, None)).collect();
            let find = async |(path, found): (&&[u8], &mut Option<_>)| {
                *found = Some(at.directory(path).await)
            };
            overlap(folders.iter_mut().map(&find)).await;
            let open = async |path: &[u8]| {
                let (folder, name) = split(path);
                let folder = folders[folder].clone().expect("each has been looked for")?;
                if is_entry(name)
                    && !path.ends_with(b"/")
                    && let Some(file) = at.fs.open_entry(at.caller, folder, name).await?
                {
                    return Ok(Handle::new(at, file));
                }
                // Boxed, since it is large and rare.
                Box::pin(async {
                    at.open(InodeId(at.resolve(path, true).await?.id), OpenOptions::READ).await
                })
                .await
            };
            Ok(overlap(paths.clone().map(&open)).await)
        })
    }
}
