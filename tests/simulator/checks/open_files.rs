//! An open file outlives its name, for as long as its holder's session lives.
//!
//! A read of a file that has been freed gives `ESTALE`, which only a lost session justifies.

use std::sync::Arc;

use sluicefs_client::{Filesystem, InodeId, OpenOptions, Position};

use super::{create, new_name, next_round, pattern, read_all};
use crate::world::{Event, USER, World};

const ROOT: InodeId = InodeId::ROOT;

pub async fn check(world: Arc<World>) {
    while next_round(&world).await {
        round(&world).await;
    }
}

async fn round(world: &Arc<World>) -> Option<()> {
    let name = new_name(world, "held");
    let mut expected = pattern(world.pick(0..u64::MAX), 1 + world.index(20_000));
    let (made, bytes) = (name.clone(), expected.clone());
    let make = |fs| async move {
        let file = create(&fs, ROOT, &made, &bytes).await?;
        file.sync().await.map(|()| file.id())
    };
    let id = world.either_client().await.call("make a file to hold", make).await?;

    let holder = world.either_client().await;
    let open = |fs: Filesystem| async move { fs.open_file(&USER, id, OpenOptions::UPDATE).await };
    let file = Arc::new(holder.call("hold a file", open).await?);

    let usurper = world.chance(50).then(|| new_name(world, "usurper"));
    let remove = |fs: Filesystem| async move {
        let Some(usurper) = usurper else { return fs.unlink(&USER, ROOT, &name).await };
        create(&fs, ROOT, &usurper, b"other bytes").await?.close().await?;
        fs.rename(&USER, (ROOT, &usurper), (ROOT, &name), true).await
    };
    world.client(1 - holder.side).await.call("take a held file's name", remove).await?;

    for _ in 0..2 {
        // Often long enough for both sessions to pass the orphan, and for a keeper to free it.
        world.sleep(world.millis(0..4000)).await;
        let more = pattern(world.pick(0..u64::MAX), world.index(2) * 3000);
        expected.extend(&more);
        let file = Arc::clone(&file);
        let reread = |_| async move {
            file.write(Position::End, &more).await?;
            read_all(&file).await
        };
        let found = holder.call("use a held file", reread).await?;
        assert!(found == expected, "inode {id} changed when it lost its name");
        world.count(Event::OrphanVerified);
    }
    Some(())
}
