//! Records that are added at the end of a file under a lock never overwrite each other, even when a
//! holder is cut off and comes back.

use std::sync::Arc;

use futures::future::{join_all, pending};
use sluicefs_client::{Filesystem, InodeId, Lock, OpenOptions, Position};

use super::{create_empty, next_round, open_and_read, read_all};
use crate::world::{Event, USER, World};

pub async fn check(world: Arc<World>) {
    let id = create_empty(&world, "locked").await;
    let added = join_all([0, 1].map(|side| add_records(&world, side, id))).await.concat();
    let bytes = loop {
        if let Some(bytes) =
            world.either_client().await.call("read", |fs| open_and_read(fs, id)).await
        {
            break bytes;
        }
    };
    for (offset, tag) in added {
        assert_eq!(bytes[offset..][..8], tag.to_le_bytes(), "a lock had two holders at {offset}");
        world.count(Event::LockedRecordVerified);
    }
}

/// Returns the offset and the tag of each that was acknowledged.
async fn add_records(world: &Arc<World>, side: usize, id: InodeId) -> Vec<(usize, u64)> {
    let mut added = Vec::new();
    while next_round(world).await {
        let (tag, think) = (world.pick(0..u64::MAX), (Arc::clone(world), world.millis(0..300)));
        let add = |fs: Filesystem| async move {
            let file = fs.open_file(&USER, id, OpenOptions::UPDATE).await?;
            let lock = Lock { owner: tag, exclusive: true, last: u64::MAX, ..Lock::default() };
            file.lock(lock, pending()).await?;
            let offset = read_all(&file).await?.len();
            think.0.sleep(think.1).await;
            file.write(Position::At(offset as u64), &tag.to_le_bytes()).await?;
            file.unlock(lock).await.map(|()| (offset, tag))
        };
        added.extend(world.client(side).await.call("add under a lock", add).await);
    }
    added
}
