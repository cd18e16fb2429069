//! Of files that are made in bulk, only the last few can be lost, and none once a later one, a sync
//! or another client has vouched for them. Removals in bulk keep their order too.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::join;
use sluicefs_client::{Filesystem, InodeId, Result};

use super::{create, new_name, next_round, open_and_read, pattern};
use crate::world::{Client, Event, USER, World};

fn content(number: usize) -> Vec<u8> {
    pattern(number as u64, 1 + number * 37 % 400)
}

pub async fn check(world: Arc<World>) {
    while next_round(&world).await {
        round(&world).await;
    }
}

async fn round(world: &Arc<World>) -> Option<()> {
    let (writer, name) = (world.either_client().await, new_name(world, "bulk"));
    let mkdir =
        |fs: Filesystem| async move { fs.make_directory(&USER, InodeId::ROOT, &name, 0o755).await };
    let folder = InodeId(writer.call("mkdir", mkdir).await?.id);
    let (count, syncs, closed) =
        (40 + world.index(60), world.chance(30), Arc::<AtomicUsize>::default());
    let (progress, pace) = (Arc::clone(&closed), Arc::clone(world));
    let write = |fs: Filesystem| async move {
        for number in 0..count {
            create(&fs, folder, number.to_string().as_bytes(), &content(number))
                .await?
                .close()
                .await?;
            progress.store(number + 1, Ordering::Relaxed);
            pace.sleep(pace.millis(0..10)).await;
        }
        if syncs { fs.sync(folder).await } else { Ok(()) }
    };
    let peek = async {
        world.sleep(world.millis(0..1500)).await;
        if world.chance(30) { verify(world, &writer, folder, &closed).await } else { 0 }
    };
    let crash = || {
        if world.faults_ended().is_none() {
            world.crash_client(writer.side);
            world.start_client(writer.side);
        }
    };
    let write = async {
        let written = writer.call("create in bulk", write).await;
        // By the end of the peek most files have landed, so only a crash now is likely to lose any.
        if written.is_some() && !syncs && world.chance(20) {
            crash();
        }
        written
    };
    let (written, seen) = join!(write, peek);
    if world.chance(10) {
        crash();
    }
    let found = verify(world, &writer, folder, &closed).await;
    assert!(found >= seen, "directory {folder} has lost files that another client saw");
    assert!(
        found == count || !syncs || written.is_none(),
        "directory {folder} has lost synced files"
    );
    if found == count { empty(world, folder, count).await } else { None }
}

/// Removes the files in order. What is left must be the last of them.
async fn empty(world: &Arc<World>, folder: InodeId, count: usize) -> Option<()> {
    let remover = world.either_client().await;
    let remove = |fs: Filesystem| async move {
        fs.list_all(&USER, folder).await?;
        for number in 0..count {
            fs.unlink(&USER, folder, number.to_string().as_bytes()).await?;
        }
        Ok(())
    };
    let removed = remover.call("remove in bulk", remove).await;
    let list = |fs: Filesystem| async move { fs.list_all(&USER, folder).await };
    let left = world.client(1 - remover.side).await.call("list what is left", list).await?;
    let last = (count - left.len()..count).map(|number| number.to_string().into_bytes());
    assert!(
        left.iter().map(|(name, _)| name.clone()).eq(last),
        "directory {folder} was not emptied in order"
    );
    let is_due = removed.is_some() && !remover.may_have_lost_files().await;
    assert!(left.is_empty() || !is_due, "directory {folder} still has files that were removed");
    world.count(Event::BulkRemovalVerified);
    Some(())
}

/// How many files the other client finds whole, in order. Only the one after those can be empty.
async fn verify(
    world: &Arc<World>,
    writer: &Client,
    folder: InodeId,
    closed: &AtomicUsize,
) -> usize {
    let closed = closed.load(Ordering::Relaxed);
    let read = |fs: Filesystem| async move {
        let entries = fs.list_all(&USER, folder).await?;
        let whole = entries.iter().take_while(|(_, inode)| inode.size > 0).count();
        assert!(
            whole + 1 >= entries.len(),
            "file {whole} of directory {folder} landed without its data"
        );
        for (number, (name, inode)) in entries.iter().enumerate().take(whole) {
            assert_eq!(name, number.to_string().as_bytes(), "directory {folder} has a gap");
            if number % 8 == 7 {
                assert!(open_and_read(fs.clone(), InodeId(inode.id)).await? == content(number));
            }
        }
        Result::Ok(whole)
    };
    let found = loop {
        if let Some(found) = world.client(1 - writer.side).await.call("read in bulk", read).await {
            break found;
        }
    };
    if found < closed {
        assert!(
            writer.may_have_lost_files().await,
            "directory {folder} lacks closed files for no reason"
        );
    }
    world.count(if found < closed { Event::BulkSuffixLost } else { Event::BulkVerified });
    found
}
