//! A change to a name applies exactly once, however often it is sent.
//!
//! Each round uses new names, so an `EEXIST` or `ENOENT` could only come from a second try meeting
//! the first one's work. Nothing justifies those errors, so they fail the run.

use std::sync::Arc;

use futures::future::join_all;
use sluicefs_client::{Filesystem, InodeId};
use sluicefs_proto::message::Code;

use super::{create, new_name, next_round, unless};
use crate::world::{Event, USER, World};

const ROOT: InodeId = InodeId::ROOT;

pub async fn check(world: Arc<World>) {
    while next_round(&world).await {
        round(&world).await;
    }
}

/// Ends early, leaving its folder behind, once it can't know what has happened.
async fn round(world: &Arc<World>) -> Option<()> {
    let name = new_name(world, "names");
    let made = name.clone();
    let mkdir = |fs: Filesystem| async move { fs.make_directory(&USER, ROOT, &made, 0o755).await };
    let folder = InodeId(world.either_client().await.call("mkdir", mkdir).await?.id);

    race(world, "create", Code::Exists, move |fs| async move {
        create(&fs, folder, b"first", &[]).await.map(drop)
    })
    .await?;
    let link = |fs: Filesystem| async move { fs.make_symlink(&USER, folder, b"link", b"x").await };
    world.either_client().await.call("symlink", link).await?;
    expect(world, folder, &[b"first", b"link"]).await?;

    let rename = |fs: Filesystem| async move {
        fs.rename(&USER, (folder, b"first"), (folder, b"second"), false).await?;
        fs.unlink(&USER, folder, b"link").await
    };
    world.either_client().await.call("rename and unlink", rename).await?;
    expect(world, folder, &[b"second"]).await?;

    // A repeat of the first create or of the rename would now succeed, and show in the listing.
    race(world, "unlink", Code::NotFound, move |fs| async move {
        fs.unlink(&USER, folder, b"second").await
    })
    .await?;
    next_round(world).await;
    expect(world, folder, &[]).await?;
    let rmdir = |fs: Filesystem| async move { fs.remove_directory(&USER, ROOT, &name).await };
    world.either_client().await.call("rmdir", rmdir).await
}

/// Both clients make the same change at once. One must succeed, and the other get `loss`.
async fn race<F>(
    world: &Arc<World>,
    what: &str,
    loss: Code,
    change: impl Fn(Filesystem) -> F + Copy,
) -> Option<()>
where
    F: Future<Output = sluicefs_client::Result<()>> + Send + 'static,
{
    let tries = [0, 1].map(|side| async move {
        let attempt = |fs| futures::FutureExt::map(change(fs), move |result| unless(loss, result));
        world.client(side).await.call(what, attempt).await
    });
    let outcomes = join_all(tries).await;
    let wins = outcomes.iter().filter(|outcome| **outcome == Some(Some(()))).count();
    assert!(wins <= 1, "both clients won a race to {what}");
    outcomes.into_iter().collect::<Option<Vec<_>>>()?;
    assert_eq!(wins, 1, "both clients lost a race to {what}");
    world.count(Event::NameRaceWon);
    Some(())
}

async fn expect(world: &Arc<World>, folder: InodeId, expected: &[&[u8]]) -> Option<()> {
    let list = |fs: Filesystem| async move { fs.list_all(&USER, folder).await };
    let entries = world.either_client().await.call("list", list).await?;
    let names: Vec<&[u8]> = entries.iter().map(|(name, _)| &name[..]).collect();
    assert_eq!(names, expected, "directory {folder} has the wrong names");
    Some(())
}
